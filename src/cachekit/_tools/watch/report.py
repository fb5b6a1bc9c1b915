"""The report of `watch`, as text, JSON data or HTML."""

import dataclasses
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cachekit import _html
from cachekit._cache.diagnostics import Cause, summarize_causes
from cachekit._cache.diagnostics.causes import format_cause_lines
from cachekit._tools.watch import html_report
from cachekit._tools.watch.advice import override_fixes
from cachekit._tools.watch.signatures import WatchedFunction
from cachekit._units import escape_unprintable, format_duration

FIRST_COMPILE = "first compile"
RETRACE = "retrace"
RECOMPILE = "recompile"
FAST_PATH_MISS = "fast path miss"

_MAX_TIMELINE_SPANS = 5000
# A report fits on a screen. A finding takes about six lines.
_MAX_FINDINGS_SHOWN = 5
_MAX_CAUSES_SHOWN = 3
# Findings below this fraction of the total trace and compile time are summarized in one line.
_MIN_MAJOR_FINDING_FRACTION = 0.02
# If every first compilation is faster than this, splitting has little to save.
_SUGGEST_THRESHOLD_SECONDS = 5.0


@dataclass(frozen=True)
class Finding:
    """The occurrences of one kind of event, for one function, call site and set of cause kinds."""

    function: str
    site: str
    kind: str
    causes: list[Cause]
    """The causes of the first occurrence."""
    seconds: float
    count: int = 1
    library_site: str = ""
    """The library line that made the first call on the user's behalf, or ""."""

    @classmethod
    def from_function(
        cls, function: WatchedFunction, kind: str, causes: list[Cause], seconds: float
    ) -> Finding:
        causes = override_fixes(causes, function)
        return cls(
            function.name, function.call_site, kind, causes, seconds, 1, function.library_call_site
        )

    def __str__(self) -> str:
        times = "once" if self.count == 1 else f"{self.count} times"
        heading = (
            f"{self.kind} at {_format_call_site(self)}, {times}, {format_duration(self.seconds)}"
        )
        return "\n    ".join([heading, *format_cause_lines(self.causes, _MAX_CAUSES_SHOWN)])


class Report:
    """The findings of one `watch` block. A report is truthy if it has any."""

    def __init__(self, cannot_see: Iterable[str] = (), start_time: float | None = None) -> None:
        self.cannot_see = list(cannot_see)
        self._start_time = start_time or time.time()
        self._lock = threading.Lock()
        self._findings: dict[tuple[str, ...], Finding] = {}
        self._timeline: list[html_report.TimelineSpan] = []
        self._total_seconds = 0.0
        self._max_first_compile_seconds = 0.0

    @property
    def findings(self) -> list[Finding]:
        """The findings, grouped by function, most expensive first. First compiles are excluded."""
        with self._lock:
            groups = _group_by_function(self._findings.values())
        return [finding for group in groups.values() for finding in group]

    def add_finding(self, finding: Finding, end_time: float | None = None) -> None:
        """Add `finding`, which ended at the Unix time `end_time`, or now if that is `None`."""
        start = max((end_time or time.time()) - self._start_time - finding.seconds, 0)
        cause_kinds = dict.fromkeys(cause.kind for cause in finding.causes)
        group_key = finding.function, finding.site, finding.kind, *cause_kinds
        with self._lock:
            self._total_seconds += finding.seconds
            if finding.kind == FIRST_COMPILE:
                self._max_first_compile_seconds = max(
                    self._max_first_compile_seconds, finding.seconds
                )
            if len(self._timeline) < _MAX_TIMELINE_SPANS:
                cause_summary = summarize_causes(finding.causes)
                span = html_report.TimelineSpan(
                    finding.function, finding.kind, start, finding.seconds, cause_summary
                )
                self._timeline.append(span)
            if previous := self._findings.get(group_key):
                seconds = previous.seconds + finding.seconds
                finding = dataclasses.replace(previous, seconds=seconds, count=previous.count + 1)
            if finding.kind != FIRST_COMPILE:
                self._findings[group_key] = finding

    def as_dict(self) -> dict[str, Any]:
        """Return the findings, timeline and limitations as JSON-serializable data."""
        fields = "kind", "what", "old", "new", "fix"
        findings = [
            vars(finding)
            | {
                "causes": [
                    {name: getattr(cause, name) for name in fields} for cause in finding.causes
                ]
            }
            for finding in self.findings
        ]
        timeline = [span._asdict() for span in self._timeline]
        return {"findings": findings, "timeline": timeline, "cannot_see": self.cannot_see}

    def as_html(self) -> str:
        """Return a self-contained HTML page with the findings and a timeline."""
        return html_report.render_page(
            _format_findings(self.findings, self._format_footnotes([]), not self), [*self._timeline]
        )

    def _partition_findings_by_cost(self) -> tuple[list[Finding], list[Finding]]:
        findings = sorted(self.findings, key=lambda finding: -finding.seconds)
        if len(findings) <= _MAX_FINDINGS_SHOWN:
            return findings, []
        major = [
            finding
            for finding in findings[:_MAX_FINDINGS_SHOWN]
            if finding.seconds >= _MIN_MAJOR_FINDING_FRACTION * self._total_seconds
        ]
        return major, findings[len(major) :]

    def _format_footnotes(self, minor: list[Finding]) -> list[str]:
        notes = []
        if minor:
            names = list(_group_by_function(minor))
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            notes.append(
                f"{len(minor)} small findings, {format_duration(_sum_seconds(minor))} in all: "
                f"{escape_unprintable(', '.join(names[:4]))}{more}. --json and --html list them."
            )
        if self._max_first_compile_seconds >= _SUGGEST_THRESHOLD_SECONDS:
            notes.append(
                f"Tracing and compiling took {format_duration(self._total_seconds)}. "
                "`cachekit suggest` says what to split, so that an edit costs less."
            )
        return [*notes, *self.cannot_see]

    def __bool__(self) -> bool:
        return bool(self._findings)

    def __str__(self) -> str:
        major, minor = self._partition_findings_by_cost()
        return _format_findings(major, self._format_footnotes(minor), is_empty=not self)

    def _repr_html_(self) -> str:
        major, minor = self._partition_findings_by_cost()
        rows = [
            (
                finding.function,
                finding.kind,
                _format_call_site(finding),
                finding.count,
                format_duration(finding.seconds),
                "\n".join(format_cause_lines(finding.causes)),
            )
            for finding in major
        ]
        headings = "Function", "Finding", "Where", "Times", "Time", "Cause"
        notes = self._format_footnotes(minor)
        if not self:
            notes.insert(0, "No recompiles.")
        return _html.render_table([headings, *rows], notes)


def _format_call_site(finding: Finding) -> str:
    call_site = finding.site.removeprefix(os.getcwd() + os.sep)
    if finding.library_site:
        call_site += f", in {finding.library_site}"
    return escape_unprintable(call_site)


def _group_by_function(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    """Group `findings` by function. Groups and their members are sorted most expensive first."""
    groups: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: -finding.seconds):
        groups.setdefault(finding.function, []).append(finding)
    return dict(sorted(groups.items(), key=lambda item: -_sum_seconds(item[1])))


def _format_findings(findings: list[Finding], notes: list[str], is_empty: bool) -> str:
    paragraphs = [
        "\n  ".join(
            [
                f"{escape_unprintable(name)}: {format_duration(_sum_seconds(group))}",
                *map(str, group),
            ]
        )
        for name, group in _group_by_function(findings).items()
    ]
    if is_empty:
        paragraphs.insert(0, "No recompiles.")
    return "\n\n".join([*paragraphs, *notes])


def _sum_seconds(findings: list[Finding]) -> float:
    return sum(finding.seconds for finding in findings)
