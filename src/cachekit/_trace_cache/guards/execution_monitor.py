"""Reports the code that starts on this thread, and the native functions that selected code calls.

It uses `sys.monitoring`, which has no effect that the program can observe.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from sys import monitoring
from typing import Any, Protocol

from cachekit._code_monitor import GUARD_TOOL_IDS, CodeMonitor, MonitoringCallback
from cachekit._trace_cache.guards.address_order import find_set_displays
from cachekit._trace_cache.guards.call_allowlist import (
    ALLOWED_BUILTINS,
    COMMON_CALLABLE_TYPES,
    get_callee_identity,
)


class ExecutionObserver(Protocol):
    def should_monitor_calls(self, frame: types.FrameType, /) -> bool: ...

    def on_code_start(self, frame: types.FrameType, /) -> bool:
        """Return whether to receive further events for the code of `frame`."""

    def on_native_call(
        self, frame: types.FrameType, callee: object, first_argument: object, /
    ) -> bool:
        """Return whether to receive further events for callees with the identity of `callee`."""

    def on_set_display(self, frame: types.FrameType, value: object, /) -> None:
        """Receive the result of a set display or comprehension, or `None` if it is unknown."""


@dataclass(eq=False)
class _ObserverRegistration:
    observer: ExecutionObserver
    thread_id: int = field(default_factory=threading.get_ident)
    suppressed: dict[object, object] = field(default_factory=dict)
    """The code objects and callees for which the observer receives no further events."""


_lock = threading.Lock()
_registrations: list[_ObserverRegistration] = []
_monitor: CodeMonitor | None = None


@contextlib.contextmanager
def monitor_execution(observer: ExecutionObserver) -> Iterator[bool]:
    """Yield whether `observer` receives events. It does not if no tool id is free."""
    global _monitor
    registration = _ObserverRegistration(observer)
    with _lock:
        _registrations.append(registration)
        _monitor = _monitor or CodeMonitor.acquire(GUARD_TOOL_IDS, _on_start)
        if is_monitoring := _monitor is not None:
            monitoring.restart_events()
    try:
        yield is_monitoring
    finally:
        with _lock:
            _registrations.remove(registration)
            if _monitor and not _registrations:
                _monitor.close()
                _monitor = None


def _dispatch_code_start(frame: types.FrameType) -> bool:
    """Notify this thread's observers. Return whether any thread needs this event again."""
    code = frame.f_code
    is_event_needed = False
    for registration in _registrations[:]:
        if id(code) in registration.suppressed:
            continue
        if registration.thread_id != threading.get_ident():
            is_event_needed = True
            continue
        observer = registration.observer
        if (
            _monitor
            and id(code) not in _monitor.monitored_code
            and observer.should_monitor_calls(frame)
        ):
            callbacks: dict[int, MonitoringCallback] = {monitoring.events.CALL: _on_call}
            if find_set_displays(code):
                callbacks[monitoring.events.INSTRUCTION] = _on_instruction
            _monitor.monitor_code(code, callbacks)
        if observer.on_code_start(frame):
            is_event_needed = True
        else:
            registration.suppressed[id(code)] = code
    return is_event_needed


def _dispatch_native_call(frame: types.FrameType, callee: object, first_argument: object) -> None:
    owner, name = get_callee_identity(callee)
    key = id(owner), name
    for registration in _registrations[:]:
        if key in registration.suppressed or registration.thread_id != threading.get_ident():
            continue
        if not registration.observer.on_native_call(frame, callee, first_argument):
            registration.suppressed[key] = owner


def _on_start(_code: types.CodeType, _offset: int) -> object:
    return None if _dispatch_code_start(sys._getframe(1)) else monitoring.DISABLE


def _on_instruction(code: types.CodeType, offset: int) -> object:
    if (variable := find_set_displays(code).get(offset)) is None:
        return monitoring.DISABLE
    frame = sys._getframe(1)
    for registration in _registrations[:]:
        if registration.thread_id == threading.get_ident():
            registration.observer.on_set_display(frame, frame.f_locals.get(variable))
    return None


def _on_call(_code: types.CodeType, _offset: int, callee: Any, first_argument: object) -> None:
    callee_type = type(callee.__func__ if type(callee) is types.MethodType else callee)
    if callee_type is not types.FunctionType and not (
        callee_type in COMMON_CALLABLE_TYPES and callee in ALLOWED_BUILTINS
    ):
        _dispatch_native_call(sys._getframe(1), callee, first_argument)
