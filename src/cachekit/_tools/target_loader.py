"""Imports a command-line target: an object given as `script.py:name` or `module:name`."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

from cachekit._errors import CachekitError

type CallSpec = tuple[Callable[..., object], Sequence[object]]
"""A function and its arguments."""


def load_target(target: str) -> object:
    """Import and return the object named by `script.py:name` or `package.module:name`."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise CachekitError(f"Expected script.py:name or package.module:name, not {target!r}.")
    value: object = _import_file(source) if source.endswith(".py") else _import_module(source)
    for attribute in name.split("."):
        if not hasattr(value, attribute):
            raise CachekitError(f"{source} defines no {name!r}.")
        value = getattr(value, attribute)
    return value


def as_call_spec(value: object) -> CallSpec | None:
    """Convert `(outer, args)` or `(outer, *args)` to a `CallSpec`. Return `None` otherwise."""
    if not isinstance(value, tuple) or not value or not callable(value[0]):
        return None
    is_packed = len(value) == 2 and type(value[1]) is tuple
    return value[0], value[1] if is_packed else value[1:]


def resolve_script_path(script: str) -> Path:
    if not os.path.isfile(script):
        raise CachekitError(f"There is no file {script}.")
    return Path(script).resolve()


def _import_file(script: str) -> ModuleType:
    path = resolve_script_path(script)
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"_cachekit_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def check_module_name(name: str) -> None:
    if not all(map(str.isidentifier, name.split("."))):
        raise CachekitError(f"{name!r} is neither a module, as in package.module, nor a .py file.")


def _import_module(name: str) -> ModuleType:
    check_module_name(name)
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise CachekitError(f"There is no module {name!r}.") from None
        raise
