"""The report of `suggest`, as text or HTML."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from cachekit import _html
from cachekit._tools.tables import format_table
from cachekit._units import format_duration

_HEADINGS = "Worth splitting", "Share", "Programs", "Saves after an edit"


@dataclass(frozen=True)
class Suggestion:
    """One function that is worth splitting."""

    name: str
    """The name, in the form that `split` accepts."""
    operations: int
    share: float
    """Its fraction of the operations of all programs."""
    programs: int
    """The number of programs that call the function."""
    seconds_saved: float
    """An estimate for an edit that changes every calling program, if the trace is cached."""
    is_yours: bool
    """Whether the function is defined in user code, and not in a library."""
    compiles_again_after: Sequence[str] = ("a change to its arguments",)
    """The changes that invalidate its cached programs."""
    always_traced: str = ""
    """Empty, because only a split run can tell. See the same field of the summary of `run`."""
    role: str = "large"
    """Why it is suggested: it is "large", "called back" by a library, or a "whole program"."""

    def format_caveat(self) -> str:
        """Describe what splitting the function caches, and which changes recompile it."""
        triggers = f"It compiles again after {'; or '.join(self.compiles_again_after)}."
        if self.role == "whole program":
            return (
                f"{self.name} is a whole program, which later runs start with no trace. {triggers}"
            )
        if self.role == "called back":
            triggers += " The library's code around it then need not."
        return f"{self.name} splits and skips its trace, unless `run` warns otherwise. {triggers}"


@dataclass(repr=False)
class Suggestions:
    """The report of `suggest`, which is filled in at the end of its block."""

    functions: list[Suggestion] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Large functions that were rejected, by name. The name and the reason form a sentence."""
    programs: int = 0
    operations: int = 0
    seconds: float = 0.0
    """The time that it took to trace, lower and compile all programs."""
    dynamic_constants: bool = False
    """Whether a suggestion is a whole program, whose constants are not hoisted by default."""
    many_shapes: tuple[str, ...] = ()
    """Padding advice for each function that was compiled for many axis lengths."""

    @classmethod
    def from_reports(cls, reports: Iterable[Suggestions]) -> Suggestions:
        """Merge the reports of several processes."""
        merged = cls()
        by_name: dict[str, list[Suggestion]] = {}
        for report in reports:
            merged.left_out |= report.left_out
            merged.programs += report.programs
            merged.operations += report.operations
            merged.seconds += report.seconds
            merged.dynamic_constants |= report.dynamic_constants
            merged.many_shapes += report.many_shapes
            for function in report.functions:
                by_name.setdefault(function.name, []).append(function)
        for name, duplicates in by_name.items():
            merged.left_out.pop(name, None)
            operations = sum(duplicate.operations for duplicate in duplicates)
            merged.functions.append(
                replace(
                    duplicates[0],
                    operations=operations,
                    share=operations / merged.operations,
                    programs=sum(duplicate.programs for duplicate in duplicates),
                    seconds_saved=sum(duplicate.seconds_saved for duplicate in duplicates),
                )
            )
        merged.functions.sort(key=lambda function: (-function.operations, function.name))
        return merged

    @property
    def names(self) -> list[str]:
        """The names of the suggested functions, largest first, for `cachekit.split`."""
        return [function.name for function in self.functions]

    def format_report(self, instructions: str) -> str:
        """Return the report as text, followed by `instructions` if it is not empty."""
        lines = [
            f"Programs: {self.programs}, with {self.operations:,} operations. "
            f"They took {format_duration(self.seconds)} to trace and compile.",
            "",
            *(
                self._format_table_with_caveats()
                if self.functions
                else [self._format_empty_message()]
            ),
        ]
        for name, reason in list(self.left_out.items())[:3]:
            lines += textwrap.wrap(f"{name} {reason}", 100, subsequent_indent="  ")
        lines += (f"\n{textwrap.fill(advice, 100)}" for advice in self.many_shapes)
        if instructions:
            lines += ["", instructions]
        return "\n".join(lines)

    def _format_rows(self) -> list[tuple[object, ...]]:
        return [
            (
                function.name,
                f"{function.share:.0%}",
                function.programs,
                f"about {format_duration(function.seconds_saved)}",
            )
            for function in self.functions
        ]

    def _format_table_with_caveats(self) -> list[str]:
        table = format_table([_HEADINGS, *self._format_rows()], right_aligned=(1, 2))
        caveats = (
            textwrap.fill(function.format_caveat(), 100, subsequent_indent="  ")
            for function in self.functions
        )
        return [table, "", *caveats]

    def _format_empty_message(self) -> str:
        if not self.programs:
            return "Nothing is worth splitting: nothing was compiled."
        return (
            "Nothing is worth splitting: no function inside those programs is large enough to pay, "
            "has a name that can be imported, and can be split."
        )

    def _repr_html_(self) -> str:
        rows = self._format_rows()
        notes = [function.format_caveat() for function in self.functions]
        notes += [f"{name} {reason}" for name, reason in self.left_out.items()]
        notes += self.many_shapes
        return _html.render_table(
            [_HEADINGS, *rows],
            [*notes, self._format_split_call() if rows else self._format_empty_message()],
        )

    def _format_split_call(self) -> str:
        return f'cachekit.split({json.dumps(self.names)[1:-1]}, trace="cached")'

    def __repr__(self) -> str:
        return self.format_report(self._format_split_call() if self.functions else "")
