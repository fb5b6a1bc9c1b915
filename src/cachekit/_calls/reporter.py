"""Emits the events, warnings and fallback reports of a call."""

from dataclasses import dataclass
from typing import Any, Literal

from cachekit import _events
from cachekit._calls.label import CallLabel
from cachekit._errors import CachekitError
from cachekit._reasons import Reason

type SplitOrigin = Literal["decorator", "name", "jit", "cut"]
"""What created a subfunction: the decorator, `split` ("name"), `jit`, or partitioning ("cut")."""

_FALLBACK_HINTS = {
    "decorator": 'Pass boundary="inline"',
    "name": "Drop its name",
    "jit": "Use jax.jit",
    "cut": "Pass --exact",
}


@dataclass(frozen=True)
class CallReporter:
    label: CallLabel
    strict: bool
    origin: SplitOrigin
    emitted_warnings: set[str]
    """The warnings already emitted for this subfunction."""
    is_whole_program: bool = False

    def emit_event(self, kind: _events.EventKind, **details: Any) -> None:
        details |= {"variant": self.label.variant, "_is_whole": self.is_whole_program}
        _events.emit(_events.Event(kind, self.label.name, **details))

    def emit_trace(self, reason: Reason, **details: object) -> None:
        """Emit the event for a trace that `reason` caused."""
        self.emit_event("trace", reason=reason.detail, _cause=reason, **details)

    def warn(self, message: str, *, once_per_process: bool = False, **details: object) -> None:
        """Warn once per subfunction, or once per process if `once_per_process` is set."""
        self.emit_event("warning", reason=message, **details)
        self._warn_once(message, once_per_process)

    def report_fallback(
        self,
        message: str,
        kind: _events.EventKind,
        reason: Reason,
        *,
        once_per_process: bool = False,
    ) -> None:
        """Report that a requested feature is not applied. Raise `CachekitError` in strict mode."""
        if self.strict:
            raise CachekitError(f"{message} (This is an error because CACHEKIT_STRICT is set.)")
        self.emit_event(kind, reason=message, _cause=reason)
        self._warn_once(message, once_per_process)

    def report_inlined(self, reason: Reason) -> None:
        hint = _FALLBACK_HINTS[self.origin]
        name = self.label.display_name
        message = f"{name} is inlined, not split: {reason.detail} {hint} to accept that."
        self.report_fallback(message, "fallback", reason)

    def make_second_run_error(self, reason: Reason, side_effect: str) -> CachekitError:
        """Return the error for a call that must be inlined after its trace had `side_effect`."""
        return CachekitError(
            f"{self.label.display_name} cannot be split: {reason.detail} To inline it, cachekit "
            f"would have to run its Python a second time, which may not be safe: {side_effect}. "
            f"{_FALLBACK_HINTS[self.origin]} to run it once, inline."
        )

    def report_uncacheable_trace(self, reason: Reason) -> None:
        message = f"{self.label.display_name} is traced in every process: {reason.detail}."
        self.warn(message, _outcome="always traced", _cause=reason)

    def _warn_once(self, message: str, once_per_process: bool) -> None:
        _events.warn_once(message, None if once_per_process else self.emitted_warnings)
