"""The summary that `cachekit run` prints at exit. It covers all processes of the run."""

import collections
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cachekit import _events
from cachekit._tools.run.event_log import EventRecord, filter_events
from cachekit._tools.run.time_savings import estimate_seconds_saved
from cachekit._units import escape_unprintable, format_duration

# Shorter compilations and traces are not reported.
_MIN_REPORTED_SECONDS = 1.0


@dataclass(frozen=True)
class RunSummary:
    seconds_saved: float
    """An estimate, relative to a run with no cache."""
    hits: int
    compiles: int
    traces: int
    traces_skipped: int
    jax_hits: int
    """The number of whole programs that were loaded."""
    jax_compiles: int
    """The number of whole programs that were compiled."""
    costliest: str
    """The slowest whole-program compilation and its cause, or "" if all were fast."""
    inlined: list[str]
    always_traced: list[str]
    never_split: list[str]
    """Targets that were called, but only as plain Python or inside another subfunction."""
    never_called: list[str]
    warnings: list[str]
    not_split: list[str]
    """The reasons why programs with a region worth outlining were not partitioned."""
    hint: str
    """The command that skips tracing, if tracing took most of the time."""

    @classmethod
    def from_records(
        cls, records: Sequence[EventRecord], names: Sequence[str], script: str = ""
    ) -> RunSummary:
        """Summarize `records`. `names` are the split names, and `script` is the command line."""
        all_events = filter_events(records, _events.Event)
        events = [event for event in all_events if not event._is_whole]
        program_events = [event for event in all_events if event._is_whole]
        program_compiles = [event for event in program_events if event.kind == "compile"]
        counts = collections.Counter(event.kind for event in events)
        skips = filter_events(records, _events.TransformSkipped)
        skipped_traces = [event.name for event in skips if event.is_trace]
        split_names = {*skipped_traces}
        split_names.update(event.name for event in events if event.kind != "warning")
        patches = filter_events(records, _events.SplitTargetPatched)
        unsplit_names = {event.name for event in patches if event.event_name not in split_names}
        called_names = {event.name for event in filter_events(records, _events.SplitTargetCalled)}
        missed_names = {event.name for event in filter_events(records, _events.SplitTargetMissed)}
        uncalled_names = [name for name in names if name not in called_names | missed_names]
        has_exited_early = bool(filter_events(records, _events.SplitTargetRejected))
        return cls(
            seconds_saved=estimate_seconds_saved(records),
            hits=counts["hit"],
            compiles=counts["compile"],
            traces=counts["trace"],
            traces_skipped=len(skipped_traces),
            jax_hits=sum(event.kind == "hit" for event in program_events),
            jax_compiles=len(program_compiles),
            costliest=_describe_slowest_compile(program_compiles),
            inlined=_deduplicate_strings(
                event.name for event in events if event.kind == "fallback"
            ),
            always_traced=_deduplicate_strings(
                event.name for event in events if event._outcome == "always traced"
            ),
            never_split=[name for name in names if name in called_names & unsplit_names],
            never_called=[] if has_exited_early else uncalled_names,
            warnings=_deduplicate_strings(
                event.message for event in filter_events(records, _events.WarningIssued)
            ),
            not_split=_deduplicate_strings(
                event.reason.detail for event in filter_events(records, _events.PartitionRejected)
            ),
            hint="" if names else _format_trace_hint(records, script),
        )

    def __str__(self) -> str:
        line = (
            f"cachekit: saved about {format_duration(self.seconds_saved)} against Python with no "
            f"cache. Split programs: {self.hits} loaded, {self.compiles} compiled. Traces: "
            f"{self.traces_skipped} skipped, {self.traces} made. Whole programs: "
            f"{self.jax_hits} loaded, {self.jax_compiles} compiled."
        )
        sections = {
            "Inlined": self.inlined,
            "Not split, because": self.not_split,
            "Traced in every process": self.always_traced,
            "Called, but never split": self.never_split,
            "Never called, unless by another split function": self.never_called,
        }
        line += "".join(
            f" {title}: {', '.join(names)}." for title, names in sections.items() if names
        )
        preceding_lines = (f"cachekit: {note}\n" for note in (self.costliest, self.hint) if note)
        return "".join(preceding_lines) + escape_unprintable(line)


def _deduplicate_strings(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _format_trace_hint(records: Sequence[EventRecord], script: str) -> str:
    traces = filter_events(records, _events.ProgramTraced)
    trace_seconds = sum(trace.seconds for trace in traces)
    compile_seconds = sum(
        event.seconds for event in filter_events(records, _events.Event) if event.kind == "compile"
    )
    if trace_seconds < max(compile_seconds, _MIN_REPORTED_SECONDS) or "jax" not in sys.modules:
        return ""
    from cachekit._tools.suggest.function_names import find_split_name

    names = _deduplicate_strings(
        filter(
            None, (find_split_name(*function) for trace in traces for function in trace.functions)
        )
    )
    options = " ".join(f"--split {name}" for name in names)
    command = f"cachekit run {options} --trace cached" if names else "cachekit suggest"
    advice = "This skips most of that" if names else "This finds a command that skips it"
    return escape_unprintable(
        f"Tracing took {format_duration(trace_seconds)}. {advice}: {command} {script}"
    )


def _describe_slowest_compile(compiles: Sequence[_events.Event]) -> str:
    slowest = max(compiles, key=lambda event: event.seconds, default=None)
    if slowest is None or slowest.seconds < _MIN_REPORTED_SECONDS:
        return ""
    description = f"{slowest.name} took longest to compile, {format_duration(slowest.seconds)}"
    return escape_unprintable(f"{description}: {slowest.reason}.")
