"""Benchmarks small programs under `cachekit run`, against plain Python with JAX's own cache.

Each case runs on an empty cache, and again after a typical edit. A time is from the end of the
program's imports to its last line, and a ratio is a median of interleaved rounds in new processes.
PYTHONPATH is passed on, so it can select the source tree under test.

Each round is saved in the results directory, and a later run adds only the missing rounds. Pass
--again after a change to cachekit. The exit status is 1 if a program fails or gives wrong results,
or if its run time or peak memory with no options is above 1.1 times plain Python's.
"""

import argparse
import fnmatch
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

import cases
import held_out.cases
from case import Case, Kind
from measure import PHASES, CaseRunner, Round, get_python_path, instrument_source
from report import compare_with_plain, format_report, list_failures

ALL_CASES = cases.CASES + held_out.cases.CASES


class Record(TypedDict):
    """The saved measurements of one case."""

    fingerprint: str
    commands: dict[str, str]
    rounds: list[Round]


def parse_source_tree(text: str) -> Path:
    """Return the directory that contains the cachekit package: `text`, or its child `src`."""
    for directory in (Path(text), Path(text) / "src"):
        if (directory / "cachekit" / "__init__.py").exists():
            return directory.resolve()
    raise argparse.ArgumentTypeError(f"neither {text} nor {text}/src contains the cachekit package")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("patterns", nargs="*", metavar="CASE", help="a name or a glob pattern; the default is all")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--development", action="store_true", help="omit the held-out cases")
    group.add_argument("--held-out", action="store_true", help="omit the development cases")
    add("--kind", action="append", type=Kind, choices=Kind, help="select a kind; can be repeated")
    add(
        "--modes",
        nargs="+",
        choices=["bare", "suggested"],
        default=["bare"],
        help="bare is `cachekit run`; suggested is the command that `cachekit suggest` prints",
    )
    add("--baseline", type=parse_source_tree, metavar="PATH", help="also run this source tree")
    add("--rounds", type=int, default=3, help="the number of rounds (default: 3)")
    add(
        "--results",
        type=Path,
        default=Path(__file__).resolve().parent / "results",
        help="the results directory",
    )
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--again", action="store_true", help="discard the saved rounds")
    group.add_argument("--report", action="store_true", help="only print the saved rounds")
    group.add_argument("--list", action="store_true", help="only list the selected cases")
    return parser


def select_cases(arguments: argparse.Namespace) -> list[Case]:
    """Return the cases that `arguments` select. Raise ValueError if a pattern selects none."""
    candidates = [
        case
        for case in ALL_CASES
        if case.kind in (arguments.kind or Kind)
        and not (arguments.development if case.is_held_out else arguments.held_out)
    ]
    selected = []
    for pattern in arguments.patterns or ["*"]:
        matches = [
            case for case in candidates if fnmatch.fnmatch(case.name.lower(), pattern.lower())
        ]
        if not matches:
            raise ValueError(f"no selected case matches {pattern!r}; see --list")
        selected += matches
    return list(dict.fromkeys(selected))


def get_record_path(case: Case, arguments: argparse.Namespace) -> Path:
    return arguments.results / f"{case.name}.json"


def load_record(case: Case, modes: list[str], arguments: argparse.Namespace) -> Record:
    """Return the saved record, or an empty one if it is of another program, mode or source tree."""
    sources = [instrument_source(case, phase) for phase in PHASES]
    inputs = sources, sorted(modes), get_python_path(), arguments.baseline
    fingerprint = hashlib.sha256(repr(inputs).encode()).hexdigest()
    path = get_record_path(case, arguments)
    if path.exists() and not arguments.again:
        record = json.loads(path.read_text())
        if "rounds" in record and (arguments.report or record["fingerprint"] == fingerprint):
            return record
    return Record(fingerprint=fingerprint, commands={}, rounds=[])


def add_round(case: Case, record: Record, modes: list[str], arguments: argparse.Namespace) -> None:
    """Measure one more round of `case`, append it to `record`, and save `record`."""
    index = len(record["rounds"])
    runs = {}
    with tempfile.TemporaryDirectory() as directory:
        runner = CaseRunner(case, Path(directory), arguments.baseline)
        for mode in reversed(modes) if index % 2 else modes:
            if mode not in record["commands"]:
                record["commands"][mode] = runner.find_command(mode)
            runs[mode] = runner.measure_mode(mode, record["commands"][mode])
            first, edited = runs[mode]["first"], runs[mode]["edited"]
            print(
                f"round {index + 1}/{arguments.rounds} {case.name} {mode}: "
                f"first {first['seconds']:.1f} s, edited {edited['seconds']:.1f} s, "
                f"call {1000 * min(first['call'], edited['call']):.2f} ms",
                file=sys.stderr,
            )
    record["rounds"].append(runs)
    path = get_record_path(case, arguments)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(record, indent=1))
    temporary_path.replace(path)


def add_missing_rounds(
    records: dict[Case, Record], modes: list[str], arguments: argparse.Namespace
) -> list[str]:
    """Run one round of every case before the next round of any. Return the failures."""
    failures = {}
    for index in range(arguments.rounds):
        for case, record in records.items():
            if len(record["rounds"]) > index or case in failures:
                continue
            try:
                add_round(case, record, modes, arguments)
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                print(f"{case.name}: {error}", file=sys.stderr)
                failures[case] = f"{case.name}: a process failed or timed out"
    return list(failures.values())


def print_reports(records: dict[Case, Record]) -> list[str]:
    """Print the tables of each mode in `records`. Return the failures."""
    failures = []
    for mode in ("baseline", "suggested", "bare"):
        comparisons = [
            compare_with_plain(case, record["rounds"], mode, record["commands"][mode])
            for case, record in records.items()
            if record["rounds"] and mode in record["commands"]
        ]
        if comparisons:
            print(format_report(comparisons, mode), end="\n\n")
        for comparison in comparisons:
            failures += list_failures(comparison, mode)
    return failures


def main(argv: list[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    try:
        selected = select_cases(arguments)
    except ValueError as error:
        parser.error(str(error))
    if arguments.list:
        for case in selected:
            print(f"{case.name:20} {case.kind:10} {'held-out' if case.is_held_out else ''}".strip())
        return 0
    modes = ["plain", *arguments.modes]
    if arguments.baseline:
        modes.append("baseline")
    records = {case: load_record(case, modes, arguments) for case in selected}
    if arguments.again:
        for case in selected:
            get_record_path(case, arguments).unlink(missing_ok=True)
    failures = [] if arguments.report else add_missing_rounds(records, modes, arguments)
    if not any(record["rounds"] for record in records.values()):
        failures.append(f"{arguments.results} has no rounds of the selected cases")
    failures += print_reports(records)
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
