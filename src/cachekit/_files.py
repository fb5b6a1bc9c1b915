"""File I/O that bypasses `builtins.open` and `io.open`, which the user's tests may mock."""

import contextlib
import os
from collections.abc import Iterator
from io import BufferedReader, BufferedWriter, FileIO
from pathlib import Path

type PathOrDescriptor = str | int | os.PathLike[str]


def open_for_reading(file: PathOrDescriptor) -> BufferedReader:
    return BufferedReader(FileIO(file))


def open_for_writing(file: PathOrDescriptor) -> BufferedWriter:
    return BufferedWriter(FileIO(file, "w"))


def read_bytes(file: PathOrDescriptor, max_bytes: int = -1) -> bytes:
    with open_for_reading(file) as stream:
        return stream.read(max_bytes)


@contextlib.contextmanager
def replace_atomically(path: Path, *, temporary_prefix: str = ".") -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    A reader sees the old or the new content, never a partial write. Only a killed process leaves
    the temporary file behind. Eviction recognizes such a file by its name.
    """
    temporary_path = path.with_name(f"{temporary_prefix}{path.name}.{os.urandom(8).hex()}.partial")
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary_path)
