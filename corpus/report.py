"""Compares each mode's runs with plain Python's, and formats the tables."""

import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from case import Case, Kind
from measure import PHASES, Round

MAX_OVERHEAD_RATIO = 1.1


class Comparison(NamedTuple):
    """One case in one mode. Speedups and ratios are medians over rounds, against plain Python."""

    case: Case
    command: str
    round_count: int
    is_correct: bool
    plain_seconds: float
    first_speedup: float
    edited_speedup: float
    run_time_ratio: float
    memory_ratio: float


class Target(NamedTuple):
    label: str
    metric: str
    """The name of a field of `Comparison`."""
    goal: str
    includes: Callable[[Case], bool] = lambda case: True


TARGETS = [
    Target("All", "run_time_ratio", f"at most {MAX_OVERHEAD_RATIO} each"),
    Target("All", "memory_ratio", f"at most {MAX_OVERHEAD_RATIO} each"),
    Target("Unrolled steps", "first_speedup", "2.5", lambda case: case.kind is Kind.UNROLLED),
    Target("8 and 24 blocks", "first_speedup", "1.5", lambda case: case.block_count in (8, 24)),
    Target("4, 8 and 24 blocks", "edited_speedup", "2.5", lambda case: bool(case.block_count)),
    Target("64 humanoids", "edited_speedup", "5", lambda case: case.name.startswith("humanoids")),
    Target("All", "first_speedup", "1.0, and 0.87 (1 / 1.15) at worst"),
    Target("All", "edited_speedup", "2.5, and 1.0 at worst"),
    *(
        Target(f"Kind: {kind}", metric, "", lambda case, kind=kind: case.kind is kind)
        for kind in Kind
        for metric in ("first_speedup", "edited_speedup")
    ),
]
METRIC_HEADINGS = {
    "first_speedup": "First-run speedup",
    "edited_speedup": "After-edit speedup",
    "run_time_ratio": "Run time ratio",
    "memory_ratio": "Memory ratio",
}


def check_results(case: Case, rounds: list[Round], mode: str) -> bool:
    """Return whether each run in `mode` gave plain Python's results, and the edit changed them."""
    expected = {phase: rounds[0]["plain"][phase]["result"] for phase in PHASES}

    def are_close(actual: list[float], expected: list[float]) -> bool:
        return len(actual) == len(expected) and all(
            math.isclose(x, y, rel_tol=case.tolerance, abs_tol=case.tolerance / 10)
            for x, y in zip(actual, expected, strict=True)
        )

    return expected["first"] != expected["edited"] and all(
        are_close(runs[mode][phase]["result"], expected[phase])
        for runs in rounds
        for phase in PHASES
    )


def compare_with_plain(case: Case, rounds: list[Round], mode: str, command: str) -> Comparison:
    def compute_ratio(metric: str, *phases: str) -> float:
        return statistics.median(
            runs[mode][phase][metric] / runs["plain"][phase][metric]
            for runs in rounds
            for phase in phases
        )

    return Comparison(
        case=case,
        command=command,
        round_count=len(rounds),
        is_correct=check_results(case, rounds, mode),
        plain_seconds=statistics.median(runs["plain"]["first"]["seconds"] for runs in rounds),
        first_speedup=1 / compute_ratio("seconds", "first"),
        edited_speedup=1 / compute_ratio("seconds", "edited"),
        run_time_ratio=compute_ratio("call", *PHASES),
        memory_ratio=compute_ratio("memory", *PHASES),
    )


def list_failures(comparison: Comparison, mode: str) -> list[str]:
    """Return the reasons to exit with 1. The limit on overhead applies only to the mode "bare"."""
    prefix = f"{comparison.case.name} ({mode})"
    failures = []
    if mode != "baseline" and not comparison.is_correct:
        failures.append(f"{prefix}: results differ from plain Python's, or ignore the edit")
    for metric in ("run_time_ratio", "memory_ratio"):
        ratio = getattr(comparison, metric)
        if mode == "bare" and ratio > MAX_OVERHEAD_RATIO:
            failures.append(f"{prefix}: {metric} is {ratio:.3f}, above {MAX_OVERHEAD_RATIO}")
    return failures


def compute_mean(comparisons: list[Comparison], metric: str) -> float:
    """Return the geometric mean of `metric`, in which the cases of one program count as one."""
    values_by_path = defaultdict(list)
    for comparison in comparisons:
        values_by_path[comparison.case.path].append(getattr(comparison, metric))
    return statistics.geometric_mean(map(statistics.geometric_mean, values_by_path.values()))


def format_table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_cases(comparisons: list[Comparison], mode: str) -> str:
    headings = ["Case", "Kind", "Edit", "Rounds", "Plain first run (s)", *METRIC_HEADINGS.values()]
    if mode == "suggested":
        headings.append("Options")
    rows = []
    for comparison in comparisons:
        case = comparison.case
        row = [
            case.name,
            case.kind,
            case.edit_description if comparison.is_correct else "WRONG RESULTS",
            str(comparison.round_count),
            f"{comparison.plain_seconds:.1f}",
            *(f"{getattr(comparison, metric):.2f}" for metric in METRIC_HEADINGS),
        ]
        if mode == "suggested":
            options = " ".join(shlex.split(comparison.command)[3:-1])
            row.append(f"`{options}`" if options else "")
        rows.append(row)
    return format_table(headings, rows)


def format_targets(comparisons: list[Comparison]) -> str:
    rows = []
    for label, metric, goal, includes in TARGETS:
        included = [comparison for comparison in comparisons if includes(comparison.case)]
        if not included:
            continue
        select_worst = min if metric.endswith("speedup") else max
        value, name = select_worst((getattr(item, metric), item.case.name) for item in included)
        mean = compute_mean(included, metric)
        rows.append([label, METRIC_HEADINGS[metric], f"{mean:.2f}", f"{value:.2f} ({name})", goal])
    return format_table(["Cases", "Metric", "Geometric mean", "Worst", "Target"], rows)


def format_report(comparisons: list[Comparison], mode: str) -> str:
    """Return the tables of the development cases, of the held-out cases, and of both together."""
    development = [item for item in comparisons if not item.case.is_held_out]
    held_out = [item for item in comparisons if item.case.is_held_out]
    sections = []
    for title, group in [("development cases", development), ("held-out cases", held_out)]:
        if group:
            sections += [f"## {mode}: {title}", format_cases(group, mode), format_targets(group)]
    if development and held_out:
        sections += [f"## {mode}: all cases", format_targets(comparisons)]
    return "\n\n".join(sections)
