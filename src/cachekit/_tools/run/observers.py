"""The observers that `suggest`, `watch` and `warm` install in each process, and their events.

Nothing here imports JAX before the script does, because the script may first set JAX's environment
variables.
"""

import atexit
import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachekit import _events
from cachekit._api.import_hooks import register_import_hook
from cachekit._tools.run import LaunchMode

if TYPE_CHECKING:
    from cachekit._cache.diagnostics import Explanation
    from cachekit._tools.suggest.report import Suggestions
    from cachekit._tools.watch.report import Finding


@dataclass(frozen=True)
class SuggestionsEvent(_events.BaseEvent):
    """The suggestions of one process so far. A later event supersedes an earlier one."""

    suggestions: Suggestions


@dataclass(frozen=True)
class FindingEvent(_events.BaseEvent):
    """`watch` detected a trace, a compilation or a slow-path call."""

    finding: Finding


@dataclass(frozen=True)
class CacheQueryEvent(_events.BaseEvent):
    """A program was looked up in the cache under `warm --check`."""

    explanation: Explanation


def install_observers(launch_mode: LaunchMode) -> None:
    if launch_mode in ("warm", "check"):
        _events.add_listener(_print_event)
    if launch_mode == "check":
        _enter_context_on_import("cachekit._calls.mode", _enable_dry_run)
    elif launch_mode in ("suggest", "watch"):
        _enter_context_on_import(
            "jax", _emit_suggestions if launch_mode == "suggest" else _emit_findings
        )


def _enter_context_on_import(
    module_name: str, create_context: Callable[[], contextlib.AbstractContextManager[object]]
) -> None:
    """Enter a context when `module_name` is imported, and close it before JAX's exit handlers."""
    stack = contextlib.ExitStack()
    entered_contexts: list[object] = []

    def on_import(_: object) -> None:
        if not entered_contexts:  # Otherwise the module was only reloaded.
            entered_contexts.append(stack.enter_context(create_context()))
            atexit.register(stack.close)

    register_import_hook(module_name, on_import)


def _print_event(event: _events.BaseEvent) -> None:
    if isinstance(event, _events.Event) and event.kind != "warning" and not event._is_whole:
        print(event, file=sys.__stderr__)


class _EmittingExplanationList(list["Explanation"]):
    def append(self, explanation: Explanation) -> None:
        super().append(explanation)
        _events.emit(CacheQueryEvent(explanation))


def _enable_dry_run() -> contextlib.AbstractContextManager[object]:
    return sys.modules["cachekit._calls.mode"].override_mode(
        dry_run=_EmittingExplanationList(), all_threads=True
    )


def _emit_suggestions() -> contextlib.AbstractContextManager[object]:
    from cachekit._tools.suggest import profile_programs

    return profile_programs(
        lambda suggestions: _events.emit(SuggestionsEvent(suggestions)), report_incrementally=True
    )


def _emit_findings() -> contextlib.AbstractContextManager[object]:
    from cachekit._tools.watch import detect_recompiles

    return detect_recompiles(lambda finding: _events.emit(FindingEvent(finding)))
