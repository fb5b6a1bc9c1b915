"""Shows the progress of long operations on stderr: in a terminal or notebook, or with CACHEKIT_LOG.

The status line is redrawn with only a carriage return. rich's live display moves and hides the
cursor: a notebook needs widgets for that, and a process killed mid-compile leaves it hidden.
"""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from cachekit import _settings, _units

# A task that finishes sooner is not displayed.
DISPLAY_DELAY_SECONDS = 2.0
_REFRESH_INTERVAL_SECONDS = 0.25


@dataclass(eq=False)
class ProgressTask:
    """An operation that blocks the user. The fields may be updated while it runs."""

    description: str
    reason: str = ""
    expected_seconds: float = 0.0
    start_time: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        timing = f"{time.monotonic() - self.start_time:.0f} s so far"
        if self.expected_seconds >= 0.5:
            timing += f", and {self.expected_seconds:.0f} s last time"
        text = f"cachekit: {self.description} ({timing})"
        if self.reason:
            text += f": {self.reason}"
        return _units.escape_unprintable(text)


class _StatusLine:
    """The line that all tasks share. It shows the oldest task and the number of others."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.tasks: list[ProgressTask] = []
        self._width = 0

    def draw(self) -> None:
        with self.lock, contextlib.suppress(OSError, ValueError):  # stderr may be closed.
            suffix = f" [and {len(self.tasks) - 1} more]" if len(self.tasks) > 1 else ""
            max_width = shutil.get_terminal_size((160, 24)).columns - 1 - len(suffix)
            text = str(self.tasks[0])[:max_width] + suffix if self.tasks else ""
            if text or self._width:
                line_end = "" if text else "\r"
                sys.stderr.write(f"\r{text:{self._width}}{line_end}")
                sys.stderr.flush()
            self._width = len(text)


_status_line = _StatusLine()
os.register_at_fork(after_in_child=_status_line.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def show_progress(task: ProgressTask) -> Iterator[None]:
    """Display `task` while the block runs, starting after `DISPLAY_DELAY_SECONDS`."""
    is_interactive = _is_stderr_interactive()
    finished = threading.Event()
    display = _refresh_status_line if is_interactive else _log_progress
    thread = threading.Thread(target=display, args=(task, finished), daemon=True)
    if _settings.PROGRESS.read() and (is_interactive or _settings.LOG.read()):
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
            thread.start()
    try:
        yield
    finally:
        finished.set()
        if thread.is_alive():
            thread.join()


def _log_progress(task: ProgressTask, finished: threading.Event) -> None:
    """Print a line each time that the elapsed time doubles, until `finished` is set."""
    delay = DISPLAY_DELAY_SECONDS
    while not finished.wait(task.start_time + delay - time.monotonic()):
        print(task, file=sys.stderr, flush=True)
        delay *= 2


def _refresh_status_line(task: ProgressTask, finished: threading.Event) -> None:
    if finished.wait(DISPLAY_DELAY_SECONDS):
        return
    with _status_line.lock:
        _status_line.tasks.append(task)
    while not finished.is_set():
        _status_line.draw()
        finished.wait(_REFRESH_INTERVAL_SECONDS)
    with _status_line.lock:
        _status_line.tasks.remove(task)
    _status_line.draw()


def _is_stderr_interactive() -> bool:
    if type(sys.stderr).__module__.startswith("ipykernel."):
        return True
    return bool(sys.stderr and not sys.stderr.closed and sys.stderr.isatty())
