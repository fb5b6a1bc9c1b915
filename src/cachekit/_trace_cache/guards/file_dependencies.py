"""Finds and hashes the files that `depends_on` names, at any nesting depth."""

import glob
import hashlib
import os
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from cachekit import _files
from cachekit._errors import CachekitError
from cachekit._trace_cache.guards import state_readers
from cachekit._trace_cache.guards.object_state import MAX_OBJECTS

_MAX_FILES = 100_000


def with_file_digests(item: object) -> object:
    """Return the value that represents `item` of `depends_on` in a fingerprint.

    If `item` is itself a path, only its contents are represented, so moving it keeps the key.
    """
    digests = [
        [(name, _hash_file(file)) for name, file in files] for files in _iter_file_groups(item)
    ]
    return digests if _as_paths(item) else (item, digests)


def list_file_versions(items: Sequence[object]) -> list[object]:
    """Return a value that changes whenever a file named by `items` changes."""
    versions: list[object] = []
    for item in items:
        for files in _iter_file_groups(item):
            for _, file in files:
                status = _stat_file(file)
                versions.append((file, status.st_ino, status.st_size, status.st_ctime_ns))
    return versions


def _iter_file_groups(item: object) -> Iterator[list[tuple[str, Path]]]:
    """Yield, for each path nested in `item`, the relative name and the path of each file."""
    stack = [item]
    seen: dict[int, object] = {}
    while stack and len(seen) <= MAX_OBJECTS:  # `DependencyGraph` has the same limit.
        value = stack.pop()
        if paths := _as_paths(value):
            yield from (list(_walk_files(path)) for path in paths)
        elif id(value) not in seen and not isinstance(value, type | types.FunctionType):
            seen[id(value)] = value
            state = state_readers.USER_READER(value)
            if type(value) is not str:
                stack += reversed([*state.items, *state.attributes.values()])


def _as_paths(value: object) -> list[Path]:
    """Return the paths that `value` denotes. A string must exist as a path or match as a glob."""
    if isinstance(value, os.PathLike):
        return [Path(os.path.expanduser(os.fsdecode(value)))]
    if not isinstance(value, str | bytes) or len(value) > 4096:
        return []
    text = os.path.expanduser(os.fsdecode(value))
    if not text.strip("/*") or "\0" in text:  # "/" is a separator, not the root directory.
        return []
    is_pattern = not os.path.lexists(text) and glob.has_magic(text)
    matches = sorted(glob.glob(text, recursive=True)) if is_pattern else [text]
    return [Path(match) for match in matches if os.path.exists(match)]


def _walk_files(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the relative name and the path of each file under `root`, following symlinks.

    A directory that is reached again yields one entry with its name, and is not walked again.
    """
    paths = [root]
    visited_directories = set()
    for count, path in enumerate(paths):
        if count > _MAX_FILES:
            raise CachekitError(f"{root} of depends_on holds over {_MAX_FILES:,} files.")
        if not path.is_dir():
            if path == root or path.exists():  # Editors create dangling symlinks.
                yield str(path.relative_to(root)), path
        elif (real_path := path.resolve()) in visited_directories:
            yield (
                f"{path.relative_to(root)} {os.path.relpath(real_path, root.resolve())}",
                Path(os.devnull),
            )
        else:
            visited_directories.add(real_path)
            paths += sorted(child for child in _list_directory(path) if child.name != "__pycache__")


def _list_directory(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except OSError as error:
        raise _make_read_error(directory, error.strerror) from None


def _stat_file(file: Path) -> os.stat_result:
    try:
        return file.stat()
    except OSError as error:
        raise _make_read_error(file, error.strerror) from None


def _hash_file(file: Path) -> str:
    if _stat_file(file) and not file.is_file() and str(file) != os.devnull:
        raise _make_read_error(file, "it is not a regular file")  # Opening a pipe blocks.
    try:
        with _files.open_for_reading(file) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise _make_read_error(file, error.strerror) from None


def _make_read_error(path: Path, reason: str | None) -> CachekitError:
    return CachekitError(f"Cannot read {path} of depends_on: {reason}.")
