"""Runs compiles on background threads, and joins them when the caller has been lowered.

A lowering rule sees one call at a time, so it starts its compile and returns. JAX notifies its
listeners when a whole program is lowered. Joining there means that `lower()` returns with every
callee stored, and that errors and warnings are raised on the thread that caused them.
"""

import collections
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax

from cachekit import _run_context
from cachekit._jax import monitoring

# XLA compiles on several threads by itself, and each compile can take gigabytes.
_MAX_WORKERS = 4
# The stack size of the main thread, where XLA normally compiles. See also _runtime/cpu/threads.h.
_STACK_BYTES = 8 << 20

_stack_size_lock = threading.Lock()
_caller_blocked_events: collections.deque[threading.Event] = collections.deque()


class _PostLoweringState(threading.local):
    def __init__(self) -> None:
        self.callbacks: list[Callable[[], object]] = []
        self.is_deferred = False


_post_lowering_state = _PostLoweringState()


class BackgroundThreadPool:
    """Runs jobs on at most `max_workers` threads, each of which exits when the queue is empty.

    Unlike `ThreadPoolExecutor`, it still accepts jobs after the main thread has exited.
    """

    def __init__(self, name: str, max_workers: int) -> None:
        self._name = f"cachekit-{name}"
        self._max_workers = max_workers
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((job, future))
            if self._worker_count < self._max_workers:
                _start_thread(self._run_jobs, self._name)
                self._worker_count += 1
        return future

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: collections.deque[tuple[Callable[[], Any], Future[Any]]] = collections.deque()
        self._worker_count = 0

    def _run_jobs(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._worker_count -= 1
                    return
                job, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


def _start_thread(target: Callable[[], None], name: str) -> None:
    """Start a thread that is joined at interpreter exit and inherits no context variables."""
    thread = threading.Thread(target=target, name=name, daemon=False, context=contextvars.Context())
    with _stack_size_lock:
        previous_stack_size = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(previous_stack_size)


submit_job = BackgroundThreadPool("compile", min(max(os.cpu_count() or 1, 2), _MAX_WORKERS)).submit


def make_caller_blocked_event() -> threading.Event:
    """Return an event that is set when a caller next blocks on XLA.

    Background Python work should wait for it, to avoid contending with the caller for the GIL.
    """
    event = threading.Event()
    _caller_blocked_events.append(event)
    return event


def signal_caller_blocked() -> None:
    while _caller_blocked_events:
        with contextlib.suppress(IndexError):
            _caller_blocked_events.popleft().set()


def submit_with_inline_fallback[T](job: Callable[[], T]) -> Callable[[], T]:
    """Submit `job`, and return a function that joins it, or runs it if no worker has started it."""
    future = submit_job(job)
    return lambda: job() if future.cancel() else future.result()


def submit_detached_job[T](job: Callable[[], T]) -> Future[T]:
    """Submit `job`, which is joined when its result or an event log is read, not by lowering."""
    future = submit_job(job)
    _run_context.current.pending_futures.add(future)
    return future


def join_after_lowering[T](future: Future[T]) -> None:
    if not future.done() and future not in _run_context.current.pending_futures:
        run_after_lowering(future.result)


def make_completed_future[T](value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def make_lazy_future[T](job: Callable[[], T]) -> Future[T]:
    """Return a future that runs `job` on the first call of `result()`."""
    lock = threading.Lock()

    class LazyFuture(Future[T]):
        def result(self, timeout: float | None = None) -> T:
            with lock:
                if not self.done():
                    self.set_result(job())
            return super().result()

    return LazyFuture()


def run_after_lowering(callback: Callable[[], object]) -> None:
    """Run `callback` on this thread when its current lowering has finished."""
    _register_lowering_listener()
    _post_lowering_state.callbacks.append(callback)


@contextlib.contextmanager
def defer_post_lowering_callbacks() -> Iterator[None]:
    """Postpone the callbacks, so that a caller can compile concurrently with its callees."""
    was_deferred = _post_lowering_state.is_deferred
    _post_lowering_state.is_deferred = True
    try:
        yield
    finally:
        _post_lowering_state.is_deferred = was_deferred


def run_post_lowering_callbacks() -> None:
    callbacks = _post_lowering_state.callbacks
    _post_lowering_state.callbacks = []
    for callback in callbacks:
        signal_caller_blocked()
        callback()


@functools.cache
def _register_lowering_listener() -> None:
    def on_event(event: str, duration_secs: float, **_: object) -> None:
        if event == monitoring.LOWERING_DURATION_EVENT and not _post_lowering_state.is_deferred:
            run_post_lowering_callbacks()

    jax.monitoring.register_event_duration_secs_listener(on_event)
