"""Collects the versions and settings that `cachekit info` reports."""

import importlib.metadata
import platform
from typing import Any

import jax

import cachekit._jax  # noqa: F401  This must be imported before `jax.extend`.
from cachekit import _jax, _runtime, _settings
from cachekit._cache.storage import StoreConfig, TieredStore
from cachekit._cache.storage.remote import redact_credentials
from cachekit._errors import CachekitError


def collect_info(config: StoreConfig, self_test: bool) -> dict[str, Any]:
    directory, directory_source = config.get_directory_with_source()
    settings: dict[str, tuple[Any, str]] = {"directory": (str(directory), directory_source)}
    settings |= {name: config.get_setting_with_source(name) for name in _settings.STORE_SETTINGS}
    settings["secret"] = "set" if config["secret"] else "", settings["secret"][1]
    settings["remote"] = redact_credentials(config["remote"]), settings["remote"][1]
    for name, setting in _settings.PROCESS_SETTINGS.items():
        settings[name] = setting.read_with_source()
    for name, setting in _settings.SUBFUNCTION_SETTINGS.items():
        try:
            settings[name] = setting.read_with_source()
        except CachekitError:  # Only a call that uses the invalid value raises the error.
            settings[name] = setting.read_text(), setting.variable
    boundary, reason, has_self_test_failed = _get_active_boundary(config, self_test)
    packages = ("jax-cachekit", "jax", "jaxlib", "equinox")
    return {
        "versions": {
            "python": platform.python_version(),
            **{package: _get_package_version(package) for package in packages},
        },
        "settings": {
            name: {"value": value, "source": source} for name, (value, source) in settings.items()
        },
        "platform": jax.default_backend(),
        "boundary": boundary,
        "reason": reason,
        "self_test_failed": has_self_test_failed,
        "warning": TieredStore(config).untrusted_reason,
    }


def _get_active_boundary(config: StoreConfig, self_test: bool) -> tuple[str, str, bool]:
    """Return the default boundary, the reason for it, and whether the self-test failed."""
    if _settings.DISABLE.read():
        return "inline", f"{_settings.DISABLE.variable} is set", False
    if incompatibility := _runtime.find_split_incompatibility(config, self_test):
        return "inline", incompatibility, not _jax.MISSING_SYMBOLS
    return _runtime.describe_default_boundary(config, self_test)


def _get_package_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
