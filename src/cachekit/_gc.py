"""Pauses or restricts Python's cyclic garbage collector, mainly during tracing.

Tracing allocates hundreds of thousands of objects that all stay alive. Each full collection that
this triggers traverses the whole heap and frees nothing.
"""

import contextlib
import gc
import os
import resource
import threading
from collections.abc import Iterator

_UNREACHABLE_THRESHOLD = 1 << 30
_MAX_PEAK_MEMORY_GROWTH = 1.05
# A trace's own objects take more young collections than this to cause that growth. Faster growth
# comes from large buffers, which cycles may hold.
_MIN_COLLECTIONS_PER_GROWTH = 20

_active_pauses: list[None] = []
_deferral_lock = threading.Lock()


@contextlib.contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the garbage collector while the block runs.

    Only a thread that finds it enabled disables it, and that thread always enables it again, so no
    interleaving leaves it disabled. Other threads' pauses then end early, which only costs time.
    """
    if not gc.isenabled():
        yield
        return
    _active_pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _active_pauses.pop()


class _Deferral:
    """A callback of the collector that skips older generations until the peak memory grows."""

    def __init__(self) -> None:
        self._thresholds = gc.get_threshold()
        self._raised = self._thresholds[0], _UNREACHABLE_THRESHOLD, _UNREACHABLE_THRESHOLD
        self._memory_limit = 0.0
        self._is_active = True

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and self._is_active:
            if info["generation"] > 0:
                self.raise_thresholds()
            elif _get_peak_memory() > self._memory_limit:
                self._restore_thresholds()
                self._is_active = gc.get_count()[1] >= _MIN_COLLECTIONS_PER_GROWTH

    def raise_thresholds(self) -> None:
        self._memory_limit = _get_peak_memory() * _MAX_PEAK_MEMORY_GROWTH
        if gc.get_threshold() == self._thresholds and self._is_active:
            gc.set_threshold(*self._raised)

    def _restore_thresholds(self) -> None:
        """Restore each threshold that the program has not set in the meantime."""
        pairs = zip(gc.get_threshold(), self._thresholds, strict=True)
        gc.set_threshold(*(old if new == _UNREACHABLE_THRESHOLD else new for new, old in pairs))

    def close(self) -> None:
        self._is_active = False
        self._restore_thresholds()
        if self in gc.callbacks:
            gc.callbacks.remove(self)


def _get_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextlib.contextmanager
def defer_old_collections() -> Iterator[None]:
    """Collect only the youngest generation while the block runs, unless the peak memory grows.

    This is for blocks that run arbitrary user code. Unlike `pause_gc`, it frees short-lived cycles,
    which may hold large arrays, and it does not override a `gc.disable()` in the block. While one
    block is active, any nested or concurrent one has no effect.
    """
    if not _deferral_lock.acquire(blocking=False):
        yield
        return
    deferral = _Deferral()
    try:
        gc.callbacks.append(deferral)
        deferral.raise_thresholds()
        yield
    finally:
        deferral.close()
        _deferral_lock.release()


def _resume_gc_in_child() -> None:
    """End an active pause, because the thread that owns it may not exist in a forked child."""
    if _active_pauses:
        gc.enable()
    for callback in gc.callbacks[:]:
        if type(callback) is _Deferral:
            callback.close()


os.register_at_fork(after_in_child=_resume_gc_in_child)
