"""Loads, on background threads, the programs that earlier runs predict will be needed soon.

Under `cachekit run`, those are the next entries in the list that the script used in its last run.
Otherwise, tracing a function prefetches the entry that it used last.

A prediction affects only timing. The lookup computes its own key, and uses a prefetched entry only
if it has that key, so a misprediction wastes some work and cannot change a result.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax

from cachekit import _jax, _run_context, _shutdown
from cachekit._cache.keys import machine
from cachekit._cache.storage import (
    CacheEntry,
    Header,
    StoreConfig,
    TieredStore,
    UnreadableEntryError,
)
from cachekit._calls import mode
from cachekit._compiler import background
from cachekit._compiler.cpu import CPU_COMPILER, CPU_TILE_COMPILER, TILE_CONVENTION_NAME
from cachekit._compiler.request import CompileRequest

# A smaller file loads too quickly to benefit.
MIN_FILE_BYTES = 200_000
# Entries that were accessed within this interval were probably used by one program.
_ACCESS_WINDOW_SECONDS = 10
# The limits on the number and the total file size of a script's prefetched entries.
_READ_AHEAD_COUNT = 16
_READ_AHEAD_BYTES = 32 << 20
_MAX_RECORDED_KEYS = 20_000

LARGE_PREFETCH_HOOKS: list[Callable[[], object]] = []
"""Called before a large prefetch, to register the FFI handlers that a subfunction needs to load."""


class Prefetch(NamedTuple):
    name: str
    """The name of the function, or "" for an entry from a script's list."""
    file_bytes: int
    entry: Future[CacheEntry | None]
    executable: Future[object]
    """The result is falsy if the entry is unsafe to load or failed to load."""

    def cancel(self) -> None:
        self.executable.cancel()
        self.entry.cancel()


_lock = threading.RLock()
_requested_functions: set[tuple[str, str]] = set()
_prefetches: dict[tuple[str, StoreConfig], Prefetch] = {}
_jax.register_clear_caches_callback(_prefetches.clear)
_read_pool = background.BackgroundThreadPool("read", 8)
_load_pool = background.BackgroundThreadPool("load", 1)


def prefetch_function(name: str, kind: str, config: StoreConfig) -> None:
    """Prefetch the entry that the function `name` used last. Call this before its first trace."""
    # A trace must not initialize the backends, since the user may not have configured them yet.
    if (
        (name, kind) in _requested_functions
        or not _jax.backends_are_initialized()
        or mode.get_current_mode().is_dry_run
    ):
        return
    _requested_functions.add((name, kind))
    store = TieredStore(config)
    if key := _predict_key(store.local.list_recent_keys(name, kind), store):
        _start_prefetch(key, store, name)


def take_prefetched(request: CompileRequest) -> Prefetch | None:
    """Remove and return the prefetch for `request`, if there is a usable one.

    Other prefetches for the same function are discarded if the caller's lowering does not use them.
    """
    store = request.store
    with _lock:
        for table_key, candidate in list(_prefetches.items()):
            if candidate.name == request.reporter.label.name:
                background.run_after_lowering(functools.partial(_prefetches.pop, table_key, None))
        prefetched = _prefetches.pop((request.key, store.config), None)
        if _run_context.current.script and not mode.get_current_mode().is_self_test:
            _get_script_prefetcher(store.config).advance_window(request.key)
    if prefetched is None:
        return None
    was_queued = prefetched.entry.cancel()
    if was_queued or (store.is_writable and not _is_stored_locally(prefetched, store)):
        prefetched.cancel()
        return None
    return prefetched


def discard_earlier_versions(header: Header) -> None:
    """Free the prefetched programs that the one with `header` replaces, before it is compiled."""
    with _lock:
        for table_key, prefetched in list(_prefetches.items()):
            is_read = prefetched.entry.done() and not prefetched.entry.cancelled()
            entry = prefetched.entry.result() if is_read else None
            if entry and _get_version_identity(entry.header) == _get_version_identity(header):
                _prefetches.pop(table_key, None)
                prefetched.cancel()


def _get_version_identity(header: Header) -> tuple[str, ...]:
    return header.kind, header.name, header.variant, header.shapes


def get_prefetched_executable(prefetched: Prefetch) -> object:
    """Wait for the executable. Return `None` if its load is queued, since waiting gains nothing."""
    return None if prefetched.executable.cancel() else prefetched.executable.result()


class _ScriptPrefetcher:
    """Prefetches a sliding window of the script's previous keys, and records those of this run."""

    def __init__(self, config: StoreConfig) -> None:
        self._store = TieredStore(config)
        self._script_name = _run_context.current.script
        self._previous_keys = self._store.list_script_keys(self._script_name)
        self._index_by_key = {key: index for index, key in enumerate(self._previous_keys)}
        self._used_keys: dict[str, None] = {}
        # The range of `_previous_keys` that has been prefetched.
        self._window_start = 0
        self._window_stop = 0
        _shutdown.register_callback(self._on_shutdown)  # It runs before the remote's callback.

    def advance_window(self, key: str) -> None:
        """Record that `key` was requested, and slide the prefetch window to its index."""
        self._used_keys[key] = None
        index = self._index_by_key.pop(key, -1)
        if index >= self._window_start:
            # A caller requests its callees in any order, so only keys far behind are mispredicted.
            new_start = max(self._window_start, index - _READ_AHEAD_COUNT // 4)
            skipped_stop = min(new_start, self._window_stop)
            for skipped_key in self._previous_keys[self._window_start : skipped_stop]:
                if prefetched := _prefetches.pop((skipped_key, self._store.config), None):
                    prefetched.cancel()
            self._window_start = new_start
            self._window_stop = max(self._window_stop, index + 1)
        max_stop = min(len(self._previous_keys), self._window_start + _READ_AHEAD_COUNT)
        while self._window_stop < max_stop:
            next_key = self._previous_keys[self._window_stop]
            if next_key in self._index_by_key:
                total_bytes = sum(pending.file_bytes for pending in list(_prefetches.values()))
                if total_bytes > _READ_AHEAD_BYTES:
                    break
                _start_prefetch(next_key, self._store)
            self._window_stop += 1

    def _on_shutdown(self) -> None:
        for prefetched in list(_prefetches.values()):
            prefetched.cancel()
        if _run_context.current.script:  # A forked child has none.
            self._store.record_script_keys(
                self._script_name, [*self._used_keys][:_MAX_RECORDED_KEYS]
            )


_get_script_prefetcher = functools.cache(_ScriptPrefetcher)


def _start_prefetch(key: str, store: TieredStore, name: str = "") -> None:
    if (key, store.config) in _prefetches or store.untrusted_reason:
        return
    file_bytes = 0
    with contextlib.suppress(OSError):
        file_bytes = store.local.get_entry_path(key).stat().st_size
    can_load = jax.default_backend() == "cpu" and file_bytes <= _READ_AHEAD_BYTES
    if file_bytes and not can_load:
        return
    if file_bytes >= MIN_FILE_BYTES:
        for hook in LARGE_PREFETCH_HOOKS:
            hook()
    pool = _load_pool if file_bytes else _read_pool
    entry = pool.submit(lambda: _read_entry(key, store))
    devices = jax.local_devices()
    executable = _load_pool.submit(lambda: can_load and _load_executable(entry.result(), devices))
    _prefetches[key, store.config] = Prefetch(name, file_bytes, entry, executable)


def _is_stored_locally(prefetched: Prefetch, store: TieredStore) -> bool:
    entry = prefetched.entry.result()
    return entry is not None and store.local.has_entry(entry.header.key)


def _predict_key(keys: list[str], store: TieredStore) -> str | None:
    """Return the key of the largest of the most recently used entries among `keys`."""
    stats = {}
    for key in keys:
        with contextlib.suppress(OSError):
            stat = store.local.get_entry_path(key).stat()
            if stat.st_size >= MIN_FILE_BYTES:
                stats[key] = stat
    last_use = max((stat.st_mtime for stat in stats.values()), default=0)
    recent_keys = [key for key in stats if stats[key].st_mtime >= last_use - _ACCESS_WINDOW_SECONDS]
    return max(recent_keys, key=lambda key: stats[key].st_size, default=None)


def _read_entry(key: str, store: TieredStore) -> CacheEntry | None:
    with contextlib.suppress(UnreadableEntryError):
        return store.read_local(key) or store.fetch_remote(key)
    return None


def _load_executable(entry: CacheEntry | None, local_devices: Sequence[Any]) -> object:
    """Load `entry` if it was compiled for this machine and needs no object of this process."""
    with contextlib.suppress(UnreadableEntryError, jax.errors.JaxRuntimeError, KeyError):
        if entry is None or not _is_safe_to_load(entry):
            return None
        key_components = entry.description.parts
        if entry.header.kind == "program":
            is_tile = key_components["form"].startswith(TILE_CONVENTION_NAME)
            compiler = CPU_TILE_COMPILER if is_tile else CPU_COMPILER
            return compiler.load(entry.decompress_payload(), 0, [])
        devices_by_id = {str(device.id): device for device in local_devices}
        device_ids = key_components["device numbers"].split()
        devices = _jax.DeviceList(tuple(devices_by_id[device_id] for device_id in device_ids))
        return devices[0].client.deserialize_executable(entry.decompress_payload(), devices, None)
    return None


def _is_safe_to_load(entry: CacheEntry) -> bool:
    header = entry.header
    header_lists_custom_calls = header.kind == "program" or "module" in entry.description.notes
    return (
        header_lists_custom_calls
        and all(_jax.can_prepare_custom_call(target, "cpu") for target in header.custom_calls)
        and machine.get_cpu_components().items() <= entry.description.parts.items()
    )
