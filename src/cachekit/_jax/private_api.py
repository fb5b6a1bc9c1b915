"""Looks up JAX's private names, and records those that are missing."""

import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import jax

IS_TESTED_JAX_VERSION = (0, 12, 1) <= jax.__version_info__[:3] <= (0, 12, 2)

MISSING_SYMBOLS: list[str] = []
"""If not empty, every subfunction is inlined."""
MISSING_FOR_MANIFESTS: list[str] = []
"""If not empty, stored traces are not used, so every function is traced."""
MISSING_FOR_PROGRAMS: list[str] = []
"""If not empty, whole programs are not cached."""


def find_symbol(path: str, missing: list[str] | None = MISSING_SYMBOLS) -> Any:
    """Return the object at the dotted `path`, or append `path` to `missing` and return `None`.

    `path` may end with the arguments that cachekit passes, as in `f(x, y=)`. A function that does
    not accept them counts as missing.
    """
    dotted_name, _, argument_list = path.removesuffix(")").partition("(")
    module_name, _, name = dotted_name.rpartition(".")
    try:
        symbol = getattr(importlib.import_module(module_name), name)
        if argument_list and inspect.isfunction(symbol):
            arguments = argument_list.split(", ")
            keywords = dict.fromkeys(
                arg.removesuffix("=") for arg in arguments if arg.endswith("=")
            )
            positional_count = len(arguments) - len(keywords)
            inspect.signature(symbol).bind(*range(positional_count), **keywords)
    except ImportError, AttributeError, TypeError:
        if missing is not None:
            missing.append(path)
        return None
    return symbol


def find_private_symbol(path: str, missing: list[str] | None = MISSING_SYMBOLS) -> Any:
    """Call `find_symbol` with a `path` relative to `jax._src`."""
    return find_symbol(f"jax._src.{path}", missing)


def find_whole_program_symbol(path: str) -> Any:
    """Look up a private symbol that the caching of whole programs requires."""
    return find_private_symbol(path, MISSING_FOR_PROGRAMS)


def find_jax_incompatibility(extra_missing_symbols: Sequence[str] = ()) -> str | None:
    """Describe the first item of `MISSING_SYMBOLS` or `extra_missing_symbols`, if there is one."""
    missing = [*MISSING_SYMBOLS, *extra_missing_symbols]
    return f"JAX {jax.__version__} has no {missing[0]}, which cachekit needs" if missing else None
