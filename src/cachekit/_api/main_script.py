"""Runs a callback as soon as the main script has defined a name.

No import completes between the definition and the first use, so an import hook does not work. The
top-level lines of the script are monitored instead, until every name is defined. A debugger or
coverage.py may be monitoring the same lines.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType

from cachekit._api.import_hooks import CancelCallback, ImportCallback
from cachekit._code_monitor import CodeMonitor

# A worker that `multiprocessing` spawns runs the script again, as `__mp_main__`.
_MAIN_MODULE_NAMES = ("__main__", "__mp_main__")


@dataclass(eq=False)
class _DefinitionHook:
    name: str
    callback: ImportCallback
    script_stem: str | None

    def matches_frame(self, frame: FrameType) -> bool:
        return self.script_stem in (None, Path(frame.f_code.co_filename).stem)


_pending_hooks: list[_DefinitionHook] = []
_monitor: CodeMonitor | None = None


def register_definition_hook(
    name: str, callback: ImportCallback, script_stem: str | None = None
) -> CancelCallback:
    """Call `callback` after the line that binds `name`. The main script must not have started.

    `script_stem` selects the script by file name, for when a tool such as pdb is about to run it.
    """
    global _monitor
    _monitor = _monitor or CodeMonitor.open(_on_code_start)
    if _monitor is None:  # No `sys.monitoring` tool id is free. `cachekit run` warns at exit.
        return lambda: None
    hook = _DefinitionHook(name, callback, script_stem)
    _pending_hooks.append(hook)
    return lambda: _cancel_hook(hook)


def _cancel_hook(hook: _DefinitionHook) -> None:
    global _monitor
    if hook in _pending_hooks:
        _pending_hooks.remove(hook)
    if _monitor and not _pending_hooks:
        _monitor.close()
        _monitor = None


def _is_main_script_frame(frame: FrameType) -> bool:
    namespace = frame.f_globals
    return (
        frame.f_code.co_name == "<module>"
        and namespace.get("__name__") in _MAIN_MODULE_NAMES
        and frame.f_code.co_filename == namespace.get("__file__")  # This excludes an `exec`.
        and getattr(sys.modules.get(namespace["__name__"]), "__dict__", None) is namespace
    )


def _run_ready_hooks(frame: FrameType, has_returned: bool) -> None:
    matching_hooks = [hook for hook in _pending_hooks if hook.matches_frame(frame)]
    for hook in matching_hooks:
        is_defined = hook.name in frame.f_globals
        if is_defined or has_returned:
            _cancel_hook(hook)
        if is_defined:
            hook.callback(sys.modules[frame.f_globals["__name__"]])


def _on_code_start(code: CodeType) -> None:
    # Frame 1 is the monitor's callback, and frame 2 is the code that started.
    if _monitor and _is_main_script_frame(sys._getframe(2)):
        events = sys.monitoring.events
        _monitor.monitor_code(code, {events.LINE: _on_line, events.PY_RETURN: _on_return})


def _on_line(*_: object) -> None:
    _run_ready_hooks(sys._getframe(1), has_returned=False)


def _on_return(*_: object) -> None:
    _run_ready_hooks(sys._getframe(1), has_returned=True)
