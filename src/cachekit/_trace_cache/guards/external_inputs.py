"""Inputs of a trace outside the Python heap, such as files, that can be read again to compare."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import locale
import os
import pickle
import re
import stat
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cachekit import _files, _settings
from cachekit._cache.keys import compute_digest
from cachekit._jax.lowering_rules import describe_third_party_rules
from cachekit._trace_cache.guards import origins, python_readers

# Hashing this many bytes takes about half a second. A larger file is identified by its inode, size
# and timestamps.
_MAX_HASHED_BYTES = 256 << 20
# A second write within the timestamp resolution of the file system leaves the timestamps unchanged.
# FAT has the coarsest resolution.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9

_PROCESS_TOKEN = os.urandom(16)

NOT_REPEATABLE = "not repeatable"
"""The digest of a pipe or a device, which returns different data on each read."""


class ExternalInput(NamedTuple):
    """An input outside the Python heap. `kind` is a key of `_READERS_BY_KIND`."""

    kind: str
    name: str = ""
    """A path is stored as the trace passed it, so it may be relative to the working directory."""

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}".rstrip()

    def read_digest(self) -> str:
        """Return a digest of the value, which may be a secret, or the name of the read error."""
        try:
            value = _READERS_BY_KIND[self.kind](self.name)
        except (OSError, ValueError) as error:
            return type(error).__name__
        return NOT_REPEATABLE if value is NOT_REPEATABLE else compute_digest(ascii(value))[:32]


def find_changed_input(inputs: Mapping[ExternalInput, str]) -> ExternalInput | None:
    """Return the first key of `inputs` whose current digest differs from the recorded one."""
    for external_input, expected_digest in list(inputs.items()):
        if external_input.read_digest() != expected_digest:
            return external_input
    return None


def _read_file_digest(path: str) -> object:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode) or path == os.devnull:
        return stat.S_IFMT(status.st_mode)
    if not stat.S_ISREG(status.st_mode):
        return NOT_REPEATABLE
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if status.st_size > _MAX_HASHED_BYTES:
        return version
    # Do not memoize small files: those in /proc report size 0 and change without new timestamps.
    can_memoize = (
        status.st_size > 1 << 16 and time.time_ns() - status.st_ctime_ns > _TIMESTAMP_RESOLUTION_NS
    )
    hash_file = _hash_file if can_memoize else _hash_file.__wrapped__
    return hash_file(path, version)


@functools.lru_cache(maxsize=1024)
def _hash_file(path: str, _version: object) -> str:
    with _files.open_for_reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_directory_listing(path: str) -> object:
    """Return the entries of `path` in file system order, on which code may depend."""
    with os.scandir(path) as entries:
        return [
            (entry.name, entry.is_dir(), entry.is_file(), entry.is_symlink())
            for entry in entries
            if entry.name != "__pycache__"
        ]


def _read_path_existence(path: str) -> object:
    link_target = stat.S_ISLNK(os.lstat(path).st_mode) and os.readlink(path)
    with contextlib.suppress(OSError):
        return link_target, stat.S_IFMT(os.stat(path).st_mode)
    return link_target


def _read_file_status(path: str) -> object:
    status = os.stat(path)
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _get_raw_environment() -> dict[bytes, bytes]:
    """Return the environment, bypassing the methods that a `Recording` monitors."""
    return os.environ._data  # type: ignore[attr-defined]


def _read_decimal_context(_: str) -> object:
    """Return the `decimal` context, or its defaults if the module has not been imported."""
    module = sys.modules.get("decimal")
    context = module and module.getcontext()
    return (context.prec, context.rounding) if context else (28, "ROUND_HALF_EVEN")


def _read_lowering_rules(primitive_name: str) -> object:
    description = describe_third_party_rules(primitive_name)
    return NOT_REPEATABLE if description is None else description


def _read_memoized_result(call: str) -> object:
    """Return the pickled result of a third-party `functools.cache` function, without filling it.

    `call` is the repr of a tuple of the module name, the function name and the arguments.
    """
    module, name, arguments = ast.literal_eval(call)
    function: Any = origins.resolve_qualified_name(module, name)
    try:
        is_cached = arguments in python_readers.list_cached_arguments(function)
        return pickle.dumps((function if is_cached else function.__wrapped__)(*arguments))
    except Exception as error:  # Raised by the function, or by pickling its result.
        return type(error).__name__


# Manifests store these keys.
_READERS_BY_KIND: dict[str, Callable[[str], object]] = {
    "file": _read_file_digest,
    "directory": _read_directory_listing,
    "presence of": _read_path_existence,
    "size or time of": _read_file_status,
    "working directory": lambda _: os.getcwd(),
    "environment variable": lambda name: _get_raw_environment().get(os.fsencode(name)),
    "environment": lambda _: sorted(_get_raw_environment().items()),
    "presence of the module": lambda name: (
        name in sys.modules or bool(importlib.util.find_spec(name))
    ),
    "lowering rule of": _read_lowering_rules,
    "remembered answer of": _read_memoized_result,
    "seed of Python's hashes": lambda _: hash("cachekit"),
    "order of a set of objects": lambda _: _settings.HAS_DEFAULT_HASH_SEED and _PROCESS_TOKEN,
    "command line": lambda _: sys.argv,
    "decimal context": _read_decimal_context,
    "locale": lambda _: locale.setlocale(locale.LC_NUMERIC),
    "print options of NumPy": lambda _: re.sub(" at 0x[0-9a-f]+", "", repr(np.get_printoptions())),
    "error handling of NumPy": lambda _: np.geterr(),
}

COMMAND_LINE = ExternalInput("command line")
"""No event reports a read of `sys.argv`, so it is an input if any executed code names `argv`."""
HASH_SEED = ExternalInput("seed of Python's hashes")
"""Determines the order of a set of strings. It differs by process unless PYTHONHASHSEED is set."""
ADDRESS_ORDER = ExternalInput("order of a set of objects")
"""Differs by process if `cachekit run` has fixed the seed, so that doing so hides no change."""
GLOBAL_SETTING_INPUTS = [
    ExternalInput(kind)
    for kind in ("decimal context", "locale", "print options of NumPy", "error handling of NumPy")
]
"""Native code reads these without an event. They rarely change, so they are always inputs."""
