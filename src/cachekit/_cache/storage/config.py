"""The configuration of a store. The precedence is: argument, environment variable, default."""

import functools
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from cachekit import _run_context, _settings
from cachekit._errors import CachekitError
from cachekit._settings import STORE_SETTINGS


@dataclass(frozen=True)
class StoreConfig:
    """The settings that were passed as arguments. Each other setting is read on every use."""

    path: Path | None = None
    chosen: tuple[tuple[str, Any], ...] = field(default=(), repr=False)
    """The name and parsed value of each setting that was passed."""

    @classmethod
    def from_arguments(cls, directory: Any, **settings: Any) -> StoreConfig:
        if directory is not None and not isinstance(directory, str | os.PathLike):
            raise TypeError(f"A cache is a Cache or the path of a directory, not {directory!r}.")
        if directory == "":
            raise ValueError("The cache directory is an empty string. Pass None for the default.")
        overrides = tuple(
            (name, STORE_SETTINGS[name].parse(value, name))
            for name, value in settings.items()
            if value is not None
        )
        path = None if directory is None else _to_absolute_path(os.fspath(directory))
        return cls(path, overrides)

    def __getitem__(self, name: str) -> Any:
        return self.get_setting_with_source(name)[0]

    def get_setting_with_source(self, name: str) -> tuple[Any, str]:
        overrides = dict(self.chosen)
        if name in overrides:
            return overrides[name], "argument"
        return STORE_SETTINGS[name].read_with_source()

    @property
    def directory(self) -> Path:
        return self.get_directory_with_source()[0]

    def get_directory_with_source(self) -> tuple[Path, str]:
        if self.path:
            return self.path, "argument"
        base_directory = _run_context.current.working_directory
        if directory := _settings.DIRECTORY.read_text():
            return _to_absolute_path(directory, base_directory), _settings.DIRECTORY.variable
        if jax_directory := find_jax_cache_directory():
            path = _to_absolute_path(f"{jax_directory}/cachekit", base_directory)
            return path, "jax_compilation_cache_dir"
        env = _run_context.current.frozen_variables if base_directory else os.environ
        return _get_user_cache_directory(env.get("XDG_CACHE_HOME"), env.get("HOME")), "default"


_default_store = StoreConfig()


def get_default_store_config() -> StoreConfig:
    """Return the configuration for whole programs, and for subfunctions without `cache=`."""
    return _default_store


def set_default_store_config(config: StoreConfig) -> None:
    global _default_store
    _default_store = config


def find_jax_cache_directory() -> str | None:
    """Return the directory of JAX's persistent compilation cache, if it is set to a local path."""
    if config := getattr(sys.modules.get("jax"), "config", None):
        directory = config.jax_compilation_cache_dir
    else:
        directory = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    return str(directory) if directory and "://" not in str(directory) else None


def _to_absolute_path(path: str, base_directory: str = "") -> Path:
    if "://" in path:
        raise CachekitError(
            f"The cache directory must be a local path, not {path.partition('://')[0]}://…. "
            f"Put a URL in {_settings.REMOTE.variable}."
        )
    return _as_path(os.path.abspath(os.path.join(base_directory, os.path.expanduser(path))))


# The directory is looked up on every eager call, and building a `Path` is slow.
_as_path = functools.lru_cache(maxsize=16)(Path)


@functools.lru_cache(maxsize=1)
def _get_user_cache_directory(*_memoization_key: str | None) -> Path:
    try:
        path = platformdirs.user_cache_path("cachekit")
    except RuntimeError:
        path = Path()
    # With no home directory, use a path that cannot be created, so that the first write warns.
    return path if path.is_absolute() else Path(os.devnull, "no-home-directory")
