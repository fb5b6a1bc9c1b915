"""Hooks for interpreter shutdown, during which threads and `atexit` handlers may still use JAX.

After the main thread ends, `concurrent.futures` rejects new tasks and `threading` rejects new exit
callbacks.
"""

import contextlib
import threading
from collections.abc import Callable

# fsspec needs this module. Importing it registers an exit callback, which fails during shutdown.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401


def is_shutting_down() -> bool:
    return threading._SHUTTING_DOWN  # type: ignore[attr-defined]


def register_callback(callback: Callable[[], object]) -> None:
    """Call `callback` when the main thread ends, while executors still accept tasks.

    If that has already happened, `callback` is never called. See `is_shutting_down`.
    """
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(callback)  # type: ignore[attr-defined]
