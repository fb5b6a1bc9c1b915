"""Combines the local directory and the remote store, and enforces the `StoreConfig`."""

import contextlib
from collections.abc import Callable, Iterator

from cachekit import _events, _progress
from cachekit._cache.storage import entry, eviction, statistics
from cachekit._cache.storage.config import StoreConfig
from cachekit._cache.storage.directory import (
    CacheDirectory,
    get_index_filename,
    parse_verified_entry,
)
from cachekit._cache.storage.entry import CacheEntry, Description, Header, UnreadableEntryError
from cachekit._errors import CachekitError
lazy from cachekit._cache.storage.remote import RemoteStore, get_remote_store

# With fewer keys, fetching the entries on demand is about as fast as prefetching from an index.
_MIN_KEYS_TO_UPLOAD_INDEX = 8


class TieredStore:
    def __init__(self, config: StoreConfig, *, read_only: bool = False) -> None:
        self.local = CacheDirectory(config.directory)
        self.config = StoreConfig(self.local.path, config.chosen)
        self.secret: str = config["secret"]
        self.untrusted_reason: str | None = None
        if self.local.is_world_writable() and not config["allow_world_writable"]:
            self.untrusted_reason = (
                f"Any user can write to {self.local.path}, and loading an entry runs its code, so "
                "it is not used. Run `chmod o-w` on it, or set CACHEKIT_ALLOW_WORLD_WRITABLE=1."
            )
        self._max_size = config["max_size"]
        self.is_writable = not (read_only or config["read_only"] or self.untrusted_reason)
        self._can_upload = not read_only and not config["remote_read_only"]
        self._remote: RemoteStore | None = None
        if url := config["remote"]:
            self._remote = get_remote_store(
                url, config["remote_timeout"], config["allow_world_writable"]
            )

    def read_local(self, key: str) -> CacheEntry | None:
        """Return the local entry, or `None` on a miss. Raises `UnreadableEntryError`."""
        if self.untrusted_reason:
            _events.warn_once(self.untrusted_reason)
            return None
        return self.local.read_entry(key, self.secret)

    def fetch_remote(self, key: str) -> CacheEntry | None:
        """Return the remote entry, and copy it to the local tier. Raises `UnreadableEntryError`."""
        if not self._remote:
            return None
        try:
            data = self._remote.fetch_entry(key)
            if data is None:
                return None
            cache_entry = parse_verified_entry(data, key, self.secret)
            cache_entry.verify_contents()
        except UnreadableEntryError as error:
            error.remote_url = self._remote.get_entry_url(key)
            raise
        with contextlib.suppress(OSError):
            self.write_local(cache_entry.header, data)
        return cache_entry

    def find_entry(self, key: str) -> CacheEntry | None:
        """Return the entry from either tier.

        An unreadable entry is a silent miss, so this suits entries that are cheap to rebuild.
        """
        for read_tier in (self.read_local, self.fetch_remote):
            with contextlib.suppress(UnreadableEntryError):
                if cache_entry := read_tier(key):
                    self.touch_entry(key)
                    return cache_entry
        return None

    def write_entry(
        self,
        header: Header,
        description: Description,
        payload: bytes,
        claim_task: Callable[[str], bool] = bool,
    ) -> None:
        """Write an entry to both tiers.

        In a multi-process job, `claim_task(task_name)` is true only in the process that uploads it.
        The default is always true.
        """
        data = entry.encode_entry(header, description, payload, self.secret)
        if self._remote and self._can_upload and claim_task(f"upload {header.key}"):
            self._remote.upload_entry(header.key, data)
        self.write_local(header, data)

    def write_local(self, header: Header, data: bytes) -> None:
        """Write to the local tier, unless it is read-only or the entry has a newer format."""
        if not self.is_writable or self._has_newer_format(header.key):
            return
        self.local.write_entry(header, data)
        with contextlib.suppress(CachekitError):  # The directory is writable but not listable.
            eviction.record_write_and_evict(self.local, header.key, len(data), self._max_size)

    def describe_write_failure(self, error: OSError | None = None) -> str:
        """Return the warning for a write that raised `error` or was skipped, or "" on success."""
        path = self.local.path
        if error:
            return (
                f"Cannot write to {path}: {error.strerror}. New programs are kept in memory "
                "only. Set CACHEKIT_DIR to a writable directory."
            )
        if self.is_writable:
            return ""
        return (
            self.untrusted_reason
            or f"{path} is set to be read-only, so new programs are kept in memory only."
        )

    def _has_newer_format(self, key: str) -> bool:
        try:
            self.local.read_entry(key)
        except UnreadableEntryError as error:
            return isinstance(error, entry.NewerFormatError)
        return False

    def acquire_lock(self, key: str, title: str = "an entry") -> contextlib.ExitStack:
        """Acquire the lock of `key` if possible. The progress message names the entry `title`."""
        if not self.is_writable:
            return contextlib.ExitStack()
        lock = self.local.acquire_lock(key, timeout=0)
        if not lock:
            task = _progress.ProgressTask(
                f"waiting for {self.local.describe_lock_holder(key)} to compile {title}"
            )
            with _progress.show_progress(task):
                lock = self.local.acquire_lock(key)
        return lock or contextlib.ExitStack()

    def touch_entry(self, key: str) -> bool:
        """Update the entry's last-used time. Return `False` if a writable store lacks the entry."""
        return not self.is_writable or self.local.touch_entry(key)

    def record_lookup(self, label: str, seconds: float) -> None:
        if self.is_writable:
            statistics.record_lookup(self.local, label, seconds)

    def list_script_keys(self, script: str) -> list[str]:
        """List the keys that `script` used in its last run, from the local or the remote index."""
        keys = [] if self.untrusted_reason else self.local.list_recent_keys(script, "script")
        if self._remote and not keys:
            with contextlib.suppress(UnreadableEntryError):
                index_key = _get_script_index_key(script)
                if data := self._remote.fetch_entry(index_key):
                    keys = parse_verified_entry(data, index_key, self.secret).description.outline
        return list(filter(entry.KEY_PATTERN.fullmatch, keys))

    def record_script_keys(self, script: str, keys: list[str]) -> None:
        if keys == self.local.list_recent_keys(script, "script"):
            return
        if self._remote and self._can_upload and len(keys) >= _MIN_KEYS_TO_UPLOAD_INDEX:
            index_key = _get_script_index_key(script)
            header = Header(index_key, "script", script)
            data = entry.encode_entry(header, Description({}, outline=keys), b"", self.secret)
            self._remote.upload_entry(index_key, data)
            self._remote.wait_for_uploads()
        if self.is_writable and self.local.path.is_dir():
            with contextlib.suppress(OSError):
                filename = get_index_filename(script, "script")
                self.local.write_atomically(filename, "\n".join(keys).encode())

    def iter_recent_entries(self, name: str, kind: str) -> Iterator[CacheEntry]:
        """Yield the entries last written for the function `name`, newest first."""
        for key in dict.fromkeys(reversed(self.local.list_recent_keys(name, kind))):
            with contextlib.suppress(UnreadableEntryError):
                cache_entry = self.read_local(key)
                if cache_entry and cache_entry.header.kind == kind:
                    yield cache_entry


def _get_script_index_key(script: str) -> str:
    return get_index_filename(script, "script").removesuffix(".keys")
