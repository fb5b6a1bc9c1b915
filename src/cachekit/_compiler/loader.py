"""Loads a cache entry as an executable. An entry that fails to load is a miss."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import jax

from cachekit import _jax
from cachekit._cache.storage import CacheEntry, Header, UnreadableEntryError
from cachekit._cache.storage.entry import NewerFormatError
from cachekit._compiler import background, bindings, compilation, prefetch
from cachekit._compiler.request import CompileRequest, Executable

# A payload of this size takes long enough to load that the caller should compile concurrently.
_MIN_BACKGROUND_LOAD_BYTES = 1 << 20


def start_loading(
    request: CompileRequest, read_entry: Callable[[str], CacheEntry | None]
) -> Future[Executable] | None:
    """Start loading the entry that `read_entry` returns. Return `None` if none is usable."""
    if request.uncacheable_reason:
        return None
    start_time = time.perf_counter()
    prefetched = prefetch.take_prefetched(request)
    try:
        entry = (prefetched and prefetched.entry.result()) or read_entry(request.key)
        if entry is None or not request.accept_entry(entry):
            return None
        load = functools.partial(_load_executable, request, entry, prefetched, start_time)
        is_small = entry.payload_size < _MIN_BACKGROUND_LOAD_BYTES
        if is_small or request.is_synchronous or _jax.MISSING_FOR_MANIFESTS:
            _jax.prepare_custom_calls(entry.header.custom_calls, entry.header.platform)
            return background.make_completed_future(load())
    except NewerFormatError as error:
        request.uncacheable_reason = f"an entry from a later cachekit has the same key: {error}"
        return None
    except (UnreadableEntryError, jax.errors.JaxRuntimeError) as error:
        _record_corruption_error(request, error)
        return None
    return _load_in_background(request, entry.header, load)


def _record_corruption_error(request: CompileRequest, error: Exception) -> None:
    location = getattr(error, "remote_url", None) or request.store.local.get_entry_path(request.key)
    request.corruption_error = f"{location} is refused: {error}"


def _load_in_background(
    request: CompileRequest, header: Header, load: Callable[[], Executable]
) -> Future[Executable]:
    restore_settings = _jax.capture_settings()
    custom_calls_ready = threading.Event()

    def load_or_compile() -> Executable:
        try:
            return load()
        except (UnreadableEntryError, jax.errors.JaxRuntimeError) as error:
            _record_corruption_error(request, error)
            request.is_synchronous = True
            with restore_settings():
                return compilation.start_compilation(request, contextlib.ExitStack()).result()
        finally:
            custom_calls_ready.wait()

    future = background.submit_detached_job(load_or_compile)
    try:  # This may import SciPy, which is slow, so it overlaps with the load.
        _jax.prepare_custom_calls(header.custom_calls, header.platform)
    finally:
        custom_calls_ready.set()
    return future


def _load_executable(
    request: CompileRequest,
    entry: CacheEntry,
    prefetched: prefetch.Prefetch | None,
    start_time: float,
) -> Executable:
    header = entry.header
    nesting_level = request.dependencies.get_nesting_level(request.host_callbacks)
    loaded = None
    if prefetched and request.can_use_prefetched and nesting_level == 0:
        loaded = prefetch.get_prefetched_executable(prefetched)
    if not loaded:
        payload = entry.decompress_payload()
        with bindings.bind_aliases(request.dependencies.bindings):
            loaded = request.load(payload)
    seconds = time.perf_counter() - start_time
    seconds_saved = header.compile_seconds - seconds
    request.store.touch_entry(header.key)
    request.store.record_lookup(
        "whole hit" if request.reporter.is_whole_program else "hit", seconds_saved
    )
    request.reporter.emit_event("hit", key=header.key, seconds=seconds, _saved=seconds_saved)
    return Executable(
        loaded, header.reusable, request.dependencies, entry.decompress_payload, seconds_saved
    )
