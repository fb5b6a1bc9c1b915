"""Classifies code by origin.

User code can change at any time. Other code changes only when a package is installed.
"""

import contextlib
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from enum import StrEnum

# Packages that are keyed by version, and not by bytecode.
_FRAMEWORK_PACKAGES = {
    "cachekit",
    "jax",
    "jaxlib",
    "ml_dtypes",
    "numpy",
    "opt_einsum",
    "pandas",
    "scipy",
}


class CodeOrigin(StrEnum):
    USER = "user"
    THIRD_PARTY = "library"
    FRAMEWORK = "platform"
    """The standard library and `_FRAMEWORK_PACKAGES`."""


@functools.cache
def get_site_directories() -> list[str]:
    return [site.getusersitepackages(), *site.getsitepackages()]


@functools.cache
def _get_install_directories() -> tuple[str, ...]:
    paths = sysconfig.get_path("stdlib"), *get_site_directories(), os.path.dirname(__file__)
    return tuple(os.path.join(path, "") for path in paths)


@functools.cache
def list_installed_distributions() -> list[str]:
    """List each distribution as `name-version`. This is much faster than `importlib.metadata`."""
    return sorted(set(list_distributions(get_site_directories())))


def list_distributions(directories: Iterable[str]) -> list[str]:
    names: list[str] = []
    for directory in directories:
        with contextlib.suppress(OSError):
            filenames = os.listdir(directory)
            names += (name.rpartition(".")[0] for name in filenames if name.endswith("-info"))
    return names


def is_user_file(file: str | None) -> bool:
    """Return whether `file` is user code: a script, a notebook cell or an editable install."""
    return file is not None and not file.startswith(("<frozen", *_get_install_directories()))


@functools.cache
def find_package_name(file: str) -> str | None:
    """Return the third-party package of `file`, "" for user code, or `None` for framework code."""
    if file.startswith(("<frozen", "<string>")):
        return None
    if is_user_file(file):
        return ""
    for directory in get_site_directories():
        if file.startswith(os.path.join(directory, "")):
            package = os.path.relpath(file, directory).split(os.sep)[0].removesuffix(".py")
            if package not in _FRAMEWORK_PACKAGES:
                return package
    return None


def is_framework_module(module: str) -> bool:
    package = module.partition(".")[0]
    return package != "cachekit" and (
        package in _FRAMEWORK_PACKAGES or package in sys.stdlib_module_names
    )


def get_code_origin(module: str | None, file: str | None) -> CodeOrigin:
    package = (module or "").partition(".")[0]
    if package in _FRAMEWORK_PACKAGES:
        return CodeOrigin.FRAMEWORK
    if package == "__main__" or is_user_file(file):
        return CodeOrigin.USER
    if package in sys.stdlib_module_names:
        return CodeOrigin.FRAMEWORK
    return CodeOrigin.THIRD_PARTY if file else CodeOrigin.USER
