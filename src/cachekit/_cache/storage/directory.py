"""A local directory of entries, shared by any number of threads and processes.

Readers take no lock: an entry is published by an atomic rename, so it is complete or absent. The
per-key lock only avoids duplicate work, by letting one process compile while the others wait.
Correctness does not depend on it. The journals are appended to without a lock, and are advisory.
"""

import contextlib
import errno
import hashlib
import os
import socket
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

lazy import filelock  # Importing it takes longer than listing a cache.

from cachekit import _files
from cachekit._cache.storage import entry
from cachekit._cache.storage.entry import CacheEntry, UnreadableEntryError

# Longer than any known compile. A suspended lock holder must not block other processes forever.
_LOCK_TIMEOUT_SECONDS = 600
# Network file systems raise these transiently, and so does a concurrent prune.
_TRANSIENT_ERRNOS = (errno.EBUSY, errno.ESTALE, errno.ENOENT, errno.EAGAIN)
_KEYS_PER_INDEX = 32


@dataclass(frozen=True)
class CacheDirectory:
    path: Path

    def get_entry_path(self, key: str) -> Path:
        return self.path / f"{key}.entry"

    def has_entry(self, key: str) -> bool:
        return os.path.exists(self.get_entry_path(key))

    def is_world_writable(self) -> bool:
        try:
            return bool(self.path.stat().st_mode & stat.S_IWOTH)
        except OSError:
            return False

    def read_entry(self, key: str, secret: str = "") -> CacheEntry | None:
        """Return the entry, or `None` if there is none. Raises `UnreadableEntryError`."""
        try:
            data = _retry_on_transient_error(lambda: self._read_bytes(key))
        except OSError as error:
            raise entry.InaccessibleEntryError(f"it cannot be read ({error.strerror})") from None
        return None if data is None else parse_verified_entry(data, key, secret)

    def _read_bytes(self, key: str) -> bytes | None:
        try:
            file_stat = self.get_entry_path(key).stat()
            if not stat.S_ISREG(file_stat.st_mode):
                raise UnreadableEntryError("it is not a regular file")
            entry.check_file_size(file_stat.st_size)
            return _files.read_bytes(self.get_entry_path(key))
        except FileNotFoundError, NotADirectoryError:
            return None
        except PermissionError:
            if self.has_entry(key):
                raise
            return None

    def touch_entry(self, key: str) -> bool:
        """Update the entry's last-used time, and return whether the entry exists."""
        with contextlib.suppress(OSError):
            os.utime(self.get_entry_path(key))
        return self.has_entry(key)

    def write_entry(self, header: entry.Header, data: bytes) -> None:
        filename = self.get_entry_path(header.key).name
        _retry_on_transient_error(lambda: self.write_atomically(filename, data))
        index = get_index_filename(header.name, header.kind)
        keys = [*self.list_recent_keys(header.name, header.kind), header.key]
        if len(keys) > 2 * _KEYS_PER_INDEX:
            with contextlib.suppress(OSError):
                self.write_atomically(index, _encode_lines(keys[-_KEYS_PER_INDEX:]))
        else:
            self.append_line(index, header.key)

    def list_recent_keys(self, name: str, kind: str = "program") -> list[str]:
        """List the keys last written for the function `name`, oldest first. Some may be evicted."""
        lines = self.read_lines(get_index_filename(name, kind))
        return list(filter(entry.KEY_PATTERN.fullmatch, lines))

    def acquire_lock(
        self, key: str, timeout: float = _LOCK_TIMEOUT_SECONDS
    ) -> contextlib.ExitStack | None:
        """Acquire the lock of `key`, or return `None` on failure. Any thread may release it."""
        stack = contextlib.ExitStack()
        lock_path = self.path / f"{key}.lock"
        try:
            lock = filelock.FileLock(
                lock_path,
                timeout,
                mode=self._create_directory_and_get_file_mode(),
                thread_local=False,
            )
            stack.enter_context(lock)
        except OSError, NotImplementedError:  # `filelock.Timeout` is an `OSError`.
            return None
        stack.callback(remove_file, lock_path)
        # This is a separate file, because some versions of `filelock` truncate the lock file while
        # they wait for it.
        holder_path = self.path / f"{key}.holder"
        remove_file(holder_path)
        self.append_line(holder_path.name, f"{os.getpid()} {socket.gethostname()}")
        stack.callback(remove_file, holder_path)
        return stack

    def describe_lock_holder(self, key: str) -> str:
        pid, _, host = "".join(self.read_lines(f"{key}.holder")[:1]).partition(" ")
        if not pid.isdigit():
            return "another process"
        return f"process {pid}" if host == socket.gethostname() else f"process {pid} on {host}"

    def write_atomically(self, filename: str, data: bytes) -> None:
        with (
            _files.replace_atomically(self.path / filename, temporary_prefix="") as temporary_path,
            self._open_for_writing(temporary_path, os.O_EXCL) as file,
        ):
            file.write(data)

    def append_line(self, filename: str, line: str) -> None:
        with (
            contextlib.suppress(OSError),
            self._open_for_writing(self.path / filename, os.O_APPEND) as file,
        ):
            file.write(_encode_lines([line]))

    def read_lines(self, filename: str) -> list[str]:
        with contextlib.suppress(OSError):
            return _files.read_bytes(self.path / filename).decode(errors="replace").splitlines()
        return []

    def _open_for_writing(self, path: Path, flags: int) -> BinaryIO:
        mode = self._create_directory_and_get_file_mode()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flags, mode)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, mode)
        return _files.open_for_writing(descriptor)

    def _create_directory_and_get_file_mode(self) -> int:
        """Create the directory, and return the mode for its files.

        Every user with access to the directory gets access to its files, regardless of the umask.
        """
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return 0o644 | (self.path.stat().st_mode & stat.S_IWGRP)


def parse_verified_entry(data: bytes, key: str, secret: str) -> CacheEntry:
    cache_entry = CacheEntry(data, secret)
    if cache_entry.header.key != key:
        raise UnreadableEntryError("it was stored under another key")
    return cache_entry


def get_index_filename(name: str, kind: str) -> str:
    """Return the name of the file that lists the recent keys of the function or script `name`.

    A whole program can have the same name as a subfunction, so it has a separate index.
    """
    text = f"{kind}\0{name}" if kind in ("whole", "script") else name
    return hashlib.sha256(text.encode(errors="replace")).hexdigest() + ".keys"


def remove_file(file: str | Path) -> bool:
    """Delete `file`, and return whether it is now absent."""
    try:
        os.unlink(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _retry_on_transient_error[T](operation: Callable[[], T]) -> T:
    for delay in (0.01, 0.05, 0.2):
        try:
            return operation()
        except OSError as error:
            if error.errno not in _TRANSIENT_ERRNOS:
                raise
        time.sleep(delay)
    return operation()
