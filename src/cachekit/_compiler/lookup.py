"""Resolves a request to a program from memory, the disk or the remote, or else by compiling."""

import collections
import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from cachekit import _jax
from cachekit._cache.diagnostics import Explanation
from cachekit._cache.keys import compute_digest
from cachekit._cache.storage import TieredStore
from cachekit._calls import CallInfo, mode
from cachekit._compiler import background, compilation, loader
from cachekit._compiler.request import CompileRequest, Executable, ProgramHandle

_lock = threading.Lock()
_key_locks: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
_memory_cache: weakref.WeakValueDictionary[object, ProgramHandle] = weakref.WeakValueDictionary()
# Strong references, because redefining a caller releases its callees just before it needs them.
# Programs with callbacks are excluded, since they would keep the user's closures alive.
_recent_programs: collections.deque[ProgramHandle] = collections.deque(maxlen=16)
_jax.register_clear_caches_callback(_recent_programs.clear)


def compile_or_get_cached(request: CompileRequest) -> ProgramHandle:
    """Return the cached program for `request`, or start compiling it.

    The compile is joined at the end of the caller's lowering. Outside a lowering rule, call
    `background.run_post_lowering_callbacks` to join it.
    """
    if (explanations := mode.get_current_mode().dry_run) is not None:
        return request.make_program_handle(_record_dry_run(request, explanations))
    program = _get_or_create_handle(_load_or_compile, request)
    assert program
    return program


def find_cached(request: CompileRequest) -> ProgramHandle | None:
    """Return the cached program for `request`, or `None` if it would have to be compiled."""
    if mode.get_current_mode().is_dry_run:
        return compile_or_get_cached(request) if request.store.find_entry(request.key) else None
    return _get_or_create_handle(_load_from_store, request)


def _get_or_create_handle(
    on_miss: Callable[[CompileRequest], Future[Executable] | None], request: CompileRequest
) -> ProgramHandle | None:
    """Return the handle in the memory cache, or a new one for the executable from `on_miss`."""
    if request.memory_cache_key is None:
        executable = on_miss(request)
        return request.make_program_handle(executable) if executable else None
    memory_key = request.store.config, request.key, request.memory_cache_key
    with _lock:
        key_lock = _key_locks.setdefault(request.key, threading.RLock())
    with key_lock:
        program = _memory_cache.get(memory_key)
        if program is None or not _is_still_valid(program, request.store):
            if (executable := on_miss(request)) is None:
                return None
            program = _memory_cache[memory_key] = request.make_program_handle(executable)
            if not program.has_callbacks:
                _recent_programs.append(program)
    background.join_after_lowering(program.executable)
    return program


def bind_constants(
    program: ProgramHandle, values: Sequence[np.ndarray], info: CallInfo
) -> ProgramHandle:
    """Return a handle for `program` with `values` bound to its hoisted constants.

    Two subfunctions get distinct handles even if their `values` are equal. Otherwise the key of a
    caller of both would depend on whether the values happen to be equal.
    """
    if not values:
        return program
    digests = (compute_digest(value.tobytes()) for value in values)
    memory_key = program, info.subfunction_state, *digests
    with _lock:
        handle = dataclasses.replace(program, constants=values, base_program=program)
        return _memory_cache.setdefault(memory_key, handle)


def _is_still_valid(program: ProgramHandle, store: TieredStore) -> bool:
    """Return `False` if the compile of `program` failed, or its entry has been deleted."""
    future = program.executable
    if not future.done():
        return True
    if future.exception():
        return False
    return bool(future.result().store_error) or store.touch_entry(program.key)


def _load_from_store(request: CompileRequest) -> Future[Executable] | None:
    return loader.start_loading(request, request.store.read_local) or loader.start_loading(
        request, request.store.fetch_remote
    )


def _load_or_compile(request: CompileRequest) -> Future[Executable]:
    store = request.store
    if executable := loader.start_loading(request, store.read_local):
        return executable
    title = request.reporter.label.title
    needs_lock = request.should_lock and not request.uncacheable_reason
    with store.acquire_lock(request.key, title) if needs_lock else contextlib.ExitStack() as lock:
        # Another process may have stored the entry while it held the lock.
        return _load_from_store(request) or compilation.start_compilation(request, lock)


def _record_dry_run(request: CompileRequest, explanations: list[Explanation]) -> Future[Executable]:
    """Append an explanation of `request`. A missing program is compiled only if it is executed."""
    entry = None if request.uncacheable_reason else request.store.find_entry(request.key)
    if entry and (executable := loader.start_loading(request, lambda _: entry)):
        explanations.append(
            compilation.explain_request(request, entry.header, entry.description, is_stored=True)
        )
        return executable
    job = request.make_compile_job()
    description = job.describe()
    explanation = compilation.explain_request(request, job.header, description, is_stored=False)
    explanations.append(explanation)
    diagnosis = description, explanation.causes
    return background.make_lazy_future(
        lambda: compilation.compile_and_store(request, job, lambda: diagnosis)
    )
