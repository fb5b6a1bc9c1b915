"""The event stream: event types, listeners, the `Log` of `record`, and warnings.

Code passes a `BaseEvent` to `emit`, and each listener selects the types that it handles. Only the
type `Event` is public. To add an event type, define it below.
"""

import contextlib
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from cachekit import _html, _run_context, _settings, _units
from cachekit._code_origin import CodeOrigin, get_code_origin
from cachekit._errors import CachekitWarning
from cachekit._reasons import Reason

type EventKind = Literal["trace", "compile", "hit", "fallback", "warning"]
type Listener = Callable[[BaseEvent], None]

_MIN_LOGGED_COMPILE_SECONDS = 0.5

_logger = logging.getLogger("cachekit")


class BaseEvent:
    """The base class of all events. Each is picklable, so it can be sent to another process."""


@dataclass(frozen=True)
class Event(BaseEvent):
    """A trace, compile, cache hit, fallback or warning of a subfunction or a whole program."""

    kind: EventKind
    name: str
    key: str | None = None
    reason: str = ""
    seconds: float = 0.0
    variant: str = ""
    """The transformations applied, such as "vmap". Empty for the function itself."""
    _outcome: Literal["", "not stored", "always traced"] = field(default="", repr=False)
    """The outcome as a tag, so that no code has to parse `reason`."""
    _saved: float = field(default=0.0, repr=False, compare=False)
    """For a hit, the original compile time minus the load time, in seconds."""
    _is_whole: bool = field(default=False, repr=False)
    """Whether it is a whole program's event. A script has dozens, so a `Log` only counts them."""
    _cause: Reason | None = field(default=None, repr=False, compare=False)
    """For a fallback or a retrace, the structured form of `reason`."""

    def __str__(self) -> str:
        fields = [
            self.kind,
            self.name,
            f"[{self.variant}]" if self.variant else "",
            (self.key or "")[:12],
            f"{self.seconds:.2f} s" if self.seconds else "",
        ]
        reason = f": {self.reason}" if self.reason else ""
        return _units.escape_unprintable(" ".join(filter(None, fields)) + reason)


@dataclass(frozen=True)
class CompileStarted(BaseEvent):
    """A subfunction missed the cache. An `Event` follows when the compilation ends."""

    name: str
    key: str
    reason: str
    variant: str


@dataclass(frozen=True)
class TransformSkipped(BaseEvent):
    """A stored result replaced a trace, or a jaxpr transform such as differentiation."""

    name: str
    is_trace: bool
    seconds_saved: float


@dataclass(frozen=True)
class PartitionRejected(BaseEvent):
    """The heuristics selected a call for partitioning, but it could not be outlined."""

    name: str
    reason: Reason


@dataclass(frozen=True)
class ProgramTraced(BaseEvent):
    """A large program was traced. `functions` has the file and name of each outlined function."""

    functions: tuple[tuple[str, str], ...]
    seconds: float


@dataclass(frozen=True)
class SplitTargetPatched(BaseEvent):
    """A split target, such as `mujoco.mjx:step`, was replaced by a subfunction."""

    name: str
    event_name: str
    """The `name` in the events of that subfunction."""


@dataclass(frozen=True)
class SplitTargetCalled(BaseEvent):
    """A split target was called for the first time."""

    name: str


@dataclass(frozen=True)
class SplitTargetMissed(BaseEvent):
    """A script defined a split target, but cachekit did not intercept the definition."""

    name: str


@dataclass(frozen=True)
class SplitTargetRejected(BaseEvent):
    """A split target does not resolve to a function, which ends the run."""


@dataclass(frozen=True)
class JobFailed(BaseEvent):
    """One of the jobs of `cachekit warm` failed, and the others continued."""

    message: str


@dataclass(frozen=True)
class WarningIssued(BaseEvent):
    """A warning under `cachekit run`. Unless `is_shown`, the summary at exit prints `message`."""

    message: str
    is_shown: bool


@dataclass(eq=False)
class Log:
    """The events of one `record()` block, oldest first."""

    events: list[Event] = field(default_factory=list)
    _whole: list[Event] = field(default_factory=list, repr=False)

    @property
    def whole_compiles(self) -> int:
        """The number of whole programs compiled while whole-program caching was enabled."""
        return _count_events(self._whole, "compile")

    @property
    def whole_hits(self) -> int:
        """The number of whole programs loaded from the cache."""
        return _count_events(self._whole, "hit")

    def _list_store_failures(self) -> list[str]:
        events = self.events + self._whole
        reasons = (event.reason for event in events if event._outcome == "not stored")
        return list(dict.fromkeys(reasons))

    def _record_event(self, event: BaseEvent) -> None:
        if isinstance(event, Event):
            (self._whole if event._is_whole else self.events).append(event)

    @property
    def traces(self) -> int:
        """The number of times that a subfunction was traced to a jaxpr."""
        return _count_events(self.events, "trace")

    @property
    def compiles(self) -> int:
        """The number of subfunction variants compiled."""
        return _count_events(self.events, "compile")

    @property
    def hits(self) -> int:
        """The number of subfunction variants loaded from the cache."""
        return _count_events(self.events, "hit")

    @property
    def fallbacks(self) -> int:
        """The number of calls that were inlined because they could not be split."""
        return _count_events(self.events, "fallback")

    def _format_totals(self) -> str:
        return (
            f"traces={self.traces} compiles={self.compiles} "
            f"hits={self.hits} fallbacks={self.fallbacks}"
        )

    def __str__(self) -> str:
        return "\n  ".join([self._format_totals(), *map(str, self.events)])

    def _repr_html_(self) -> str:
        totals = self._format_totals()  # Called first, because it waits for pending events.
        rows = [("Event", "Function", "Variant", "Time", "Reason")]
        for event in self.events:
            duration = _units.format_duration(event.seconds) if event.seconds else ""
            rows.append((event.kind, event.name, event.variant, duration, event.reason))
        return _html.render_table(rows, [totals])


def _count_events(events: list[Event], kind: EventKind) -> int:
    _run_context.current.wait_for_pending_events()
    return sum(event.kind == kind for event in events)


@contextlib.contextmanager
def record() -> Iterator[Log]:
    """Collect the events of every thread while the `with` block runs.

    Returns:
        A context manager that yields a `Log`.
    """
    log = Log()
    _run_context.current.wait_for_pending_events()
    with register_listener(log._record_event):
        yield log
        _run_context.current.wait_for_pending_events()


def _log_event(event: BaseEvent) -> None:
    # Hydra sets the root logger's level. `cachekit run` therefore logs only if the "cachekit"
    # logger has its own level or handler.
    is_enabled = not _run_context.current.is_frozen or _logger.level or _logger.handlers
    if isinstance(event, Event) and not event._is_whole and is_enabled:
        _logger.info("%s", event, extra={"event": event})


def _print_event(event: BaseEvent) -> None:
    match event:
        case Event(kind="hit" | "fallback", _is_whole=False):
            line = str(event)
        case CompileStarted(name, key, reason, variant):
            line = f"miss, {Event('compile', name, key, reason, variant=variant)}"
        case Event("compile", name, _, reason, seconds, _is_whole=True) if (
            seconds >= _MIN_LOGGED_COMPILE_SECONDS
        ):
            line = _units.escape_unprintable(
                f"compiled the whole program {name} {seconds:.2f} s: {reason}"
            )
        case _:
            return
    if _settings.LOG.read():
        sys.stderr.write(f"cachekit: {line}\n")


_listeners: list[Listener] = [_log_event, _print_event]
"""Each listener is called with every event, on the thread that emits it."""


def add_listener(listener: Listener) -> None:
    _listeners.append(listener)


def clear_listeners() -> None:
    _listeners.clear()


@contextlib.contextmanager
def register_listener(listener: Listener) -> Iterator[None]:
    """Pass each event to `listener` while the block runs."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def emit(event: BaseEvent) -> None:
    """Pass `event` to every listener."""
    for listener in _listeners.copy():
        listener(event)


def warn_once(message: str, emitted_warnings: set[str] | None = None) -> None:
    """Warn unless `message` is in `emitted_warnings`, which defaults to the process-wide set."""
    run = _run_context.current
    if emitted_warnings is None:
        emitted_warnings = run.emitted_warnings
    with run.lock:
        if message in emitted_warnings:
            return
        emitted_warnings.add(message)
    if run.warning_handler:
        run.warning_handler(message)
    else:
        warnings.warn(message, CachekitWarning, stacklevel=_get_user_stacklevel())


def _get_user_stacklevel() -> int:
    """Return the `stacklevel` of the innermost user frame, or else of a third-party frame."""
    origins = [
        get_code_origin(frame.f_globals.get("__name__"), frame.f_code.co_filename)
        for frame, _ in traceback.walk_stack(sys._getframe(1))
    ]
    for origin in (CodeOrigin.USER, CodeOrigin.THIRD_PARTY):
        if origin in origins:
            return origins.index(origin) + 1
    return 2
