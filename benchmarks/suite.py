"""Measures workloads inline, split and under each peer. Run it with nothing else running.

By default it measures the headline rows, times each start once, and leaves out the peers.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import script_rows
import tables
from launcher import Launcher
from peers import build_program

from cachekit._tools.bench.comparison import get_platform_environment
from cachekit._tools.bench.measurement import (
    BenchmarkProcess,
    SteadyStateTiming,
    measure_interleaved,
)
from cachekit._workers import WorkerCrashedError, WorkerRequestError, count_usable_cores

Record = dict[str, Any]

CACHED = "split, cached trace"
TILES = "tiles, cached trace"
MAIN_PEERS = ("split", "noinline", "pure_callback")
JIT_PEERS = ("nested jit", "nested jit, inline=True", "XLA_LATE")
# These inline the inner function, so a restart after an edit is another cold run.
INLINING_PEERS = (*JIT_PEERS, "checkpoint", "jax.export", "shard_map")
OTHER_PEERS = ("noinline", "pure_callback", "callback boundary", *JIT_PEERS, "jax.export")
CACHEKIT_PEERS = ("split", CACHED, TILES)
ALL_PEERS = (*CACHEKIT_PEERS, "shard_map", "checkpoint", *OTHER_PEERS)
# Maps a pattern of row names to the module that they import, which may not be installed.
REQUIRED_MODULES = {
    "humanoid|MJX": "mujoco",
    "cartpole|PPO|physics|epochs": "mujoco_playground",
    "NUTS": "numpyro",
}


@dataclass(frozen=True)
class WorkloadRow:
    name: str
    workload: str
    sizes: dict[str, Any]
    peers: tuple[str, ...] = ("split",)
    baseline: str = "inline"
    first_sizes: dict[str, Any] = field(default_factory=dict)
    """The sizes that differ in the run that fills the cache."""


def _make_humanoid_rows(envs: int, steps: int, peers: tuple[str, ...]) -> list[WorkloadRow]:
    name = f"humanoid × {envs}"
    sizes = {"envs": envs, "steps": steps}
    return [
        WorkloadRow(name, "humanoid", sizes, peers),
        WorkloadRow(f"{name}, reward only", "humanoid", sizes | {"returns": "reward"}),
    ]


def _make_transformer_row(size: str, jits: tuple[str, ...], **sizes: int) -> WorkloadRow:
    return WorkloadRow(
        f"transformer, {size}", "transformer", sizes, (*MAIN_PEERS, *jits, "checkpoint")
    )


def _make_synthetic_row(name: str, **sizes: int) -> WorkloadRow:
    return WorkloadRow(name, "synthetic", {"steps": 200, **sizes}, MAIN_PEERS)


ROWS = [
    *_make_humanoid_rows(1, 500, MAIN_PEERS),
    *_make_humanoid_rows(64, 20, ("split", CACHED, *OTHER_PEERS)),
    WorkloadRow("humanoid × 64, pmap", "humanoid_under_pmap", {"envs": 64, "steps": 20}, (CACHED,)),
    WorkloadRow(
        "humanoid × 64, trimmed", "humanoid", {"envs": 64, "steps": 20, "returns": "trimmed"}
    ),
    *_make_humanoid_rows(1024, 5, MAIN_PEERS),
    WorkloadRow(
        "tiled humanoid × 256", "humanoid", {"envs": 256, "steps": 10}, (TILES, "shard_map")
    ),
    WorkloadRow(
        "tiled humanoid × 1024", "humanoid", {"envs": 1024, "steps": 5}, (TILES, "shard_map")
    ),
    WorkloadRow("tiled humanoid × 10240", "humanoid", {"envs": 10240, "steps": 2}, (TILES,)),
    WorkloadRow(
        "tiled humanoid × 300, after 256",
        "humanoid",
        {"envs": 300, "steps": 10},
        (TILES,),
        first_sizes={"envs": 256},
    ),
    WorkloadRow(
        "tiled MJX gradient × 256", "humanoid_gradient", {"envs": 256, "steps": 5}, (TILES,)
    ),
    WorkloadRow("humanoid, eager", "humanoid_eager", {}, baseline="nested jit"),
    WorkloadRow(
        "MJX gradient", "humanoid_gradient", {}, ("split", CACHED, *MAIN_PEERS[1:], "checkpoint")
    ),
    WorkloadRow("MJX gradient × 64", "humanoid_gradient", {"envs": 64, "steps": 5}),
    *(WorkloadRow(f"cartpole × {n}", "cartpole", {"envs": n}) for n in (1, 64)),
    WorkloadRow(
        "Diffrax gradient", "diffrax_gradient", {"steps": 4}, ("split", CACHED, *MAIN_PEERS[1:])
    ),
    _make_transformer_row("5 MB", JIT_PEERS),
    _make_transformer_row("100 MB", ("XLA_LATE",), width=296),
    WorkloadRow("empty function", "synthetic", {"steps": 1000}, (*MAIN_PEERS, "callback boundary")),
    *(_make_synthetic_row(f"{n} reductions", depth=n, floats=256, steps=20) for n in (3, 10, 100)),
    *(_make_synthetic_row(f"{n} operands", operands=n, floats=64) for n in (100, 1000)),
    *(
        _make_synthetic_row(f"operand of {n // 250} kB", floats=n, steps=20)
        for n in (7_500, 4_500_000)
    ),
]
HEADLINE = (
    "humanoid × 64",
    "humanoids, new formula",
    "tiled humanoid × 1024",
    "cartpole × 1",
    "Diffrax gradient",
    "transformer, 5 MB",
    "PPO, new numbers",
    "sweep of ten trials",
)
QUICK = [WorkloadRow("quick", "synthetic", {"depth": 2, "steps": 10}, ("split", "nested jit"))]
NAMES = [*(row.name for row in ROWS), *(row.name for row in script_rows.ROWS)]


def _plan_processes(
    row: WorkloadRow, peer: str, selected_peers: Sequence[str]
) -> list[tuple[tuple[str, ...], int]]:
    """List the processes that share one cache, in order, as (column names, edit) pairs."""
    is_about_restarts = bool(row.first_sizes) or (CACHED in row.peers and CACHED in selected_peers)
    is_inlined = peer in INLINING_PEERS or (peer == row.baseline and not is_about_restarts)
    starts = [(("first", "edited"), 1)] if is_inlined else [(("first",), 0), (("edited",), 1)]
    if peer == row.baseline:
        starts.append((("unedited",), 1))
    return starts


def _start_process(
    row: WorkloadRow, peer: str, edit: int, options: argparse.Namespace, caches: Path
) -> BenchmarkProcess:
    print(f"{row.name}: {peer}", file=sys.stderr, flush=True)
    sizes = row.sizes | (row.first_sizes if edit == 0 else {})
    build = functools.partial(build_program, row.workload, peer, edit=edit, **sizes)
    devices = {"JAX_NUM_CPU_DEVICES": str(options.cores)} if peer == "shard_map" else {}
    env = get_platform_environment(options.platform) | devices
    return BenchmarkProcess(build, caches / "cachekit", caches / "jax", env, options.timeout)


@contextlib.contextmanager
def _catch_failure(record: Record) -> Iterator[None]:
    try:
        yield
    except (WorkerCrashedError, WorkerRequestError, TimeoutError) as error:
        record["failure"] = "hangs" if isinstance(error, TimeoutError) else "fails"
        record["error"] = str(error)[:300]
        print(f"  {error}", file=sys.stderr)


def measure_row(
    row: WorkloadRow, options: argparse.Namespace, temporary_directory: Path
) -> list[Record]:
    """Return a record for the baseline and for each peer, from interleaved rounds."""
    peers = [row.baseline, *(x for x in row.peers if x in options.peers)]
    records: list[Record] = [{"row": row.name, "peer": x, "cores": options.cores} for x in peers]
    processes: dict[str, BenchmarkProcess] = {}  # The latest process of each peer.
    with contextlib.ExitStack() as stack:
        for round_index, record in itertools.product(range(options.starts), records):
            if "failure" in record | records[0]:
                continue
            peer = record["peer"]
            starts = record.setdefault("starts", {})
            with _catch_failure(record):
                for column_names, edit in _plan_processes(row, peer, options.peers):
                    if peer in processes:
                        processes[peer].close()
                    process = _start_process(
                        row, peer, edit, options, temporary_directory / f"{peer} {round_index}"
                    )
                    processes[peer] = stack.enter_context(process)
                    for column_name in column_names:
                        starts.setdefault(column_name, []).append(vars(process.startup_metrics))
                record["difference"] = process.compute_max_difference(processes[row.baseline])
                process.time_call(0)
        if "failure" in records[0]:
            return records[:1]
        working = [x for x in records if "failure" not in x]
        timers = [
            functools.partial(_time_peer, x, records[0], processes[x["peer"]]) for x in working
        ]
        measure_interleaved(timers, options.rounds, 0.05)
    for record in (x for x in records if "failure" not in x):
        ratios = [a / b for a, b in zip(record["times"], records[0]["times"], strict=False)]
        record |= {
            "run": statistics.median(record["times"]),
            "ratio": vars(SteadyStateTiming.from_samples(ratios)),
        }
        for column_name, starts in record["starts"].items():
            record[column_name] = sorted(starts, key=lambda start: start["total"])[len(starts) // 2]
    return records


def _time_peer(
    record: Record, baseline: Record, process: BenchmarkProcess, seconds: float
) -> float:
    """A peer that is three times slower than the baseline is timed in five rounds only."""
    times = record.setdefault("times", [])
    if "failure" in record or (len(times) >= 5 and min(times) > 3 * min(baseline["times"])):
        return 0
    with _catch_failure(record):
        times.append(process.time_call(seconds))
    return times[-1] if times else 0


def _should_run(name: str, only: str) -> bool:
    if not re.search(only, name):
        return False
    for pattern, module in REQUIRED_MODULES.items():
        if re.search(pattern, name) and not importlib.util.find_spec(module):
            print(f"{name}: skipped, since {module} is not installed", file=sys.stderr)
            return False
    return True


def _measure_scripts(options: argparse.Namespace) -> list[str]:
    """Print the table of each selected row, and return the names of the invalid rows."""
    invalid_names = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        launcher = Launcher(Path(temporary_directory))
        for row in (x for x in script_rows.ROWS if _should_run(x.name, options.only)):
            result = script_rows.measure_row(
                row, launcher, options.starts, options.rounds, options.toy
            )
            print(script_rows.format_markdown(result), end="\n\n", flush=True)
            if not result.is_valid:
                invalid_names.append(row.name)
    return invalid_names


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument("--all", action="store_true", help="every row, which takes hours")
    rows.add_argument("--only", help="a regular expression for the names of the rows to run")
    rows.add_argument("--list", action="store_true", help="print the names of the rows")
    rows.add_argument("--quick", action="store_true", help="only show that the suite works")
    parser.add_argument("--toy", action="store_true", help="shrink the scripts, to try their rows")
    parser.add_argument("--peers", nargs="+", choices=ALL_PEERS)
    parser.add_argument("--cores", type=int, default=count_usable_cores())
    parser.add_argument("--platform", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--starts", type=int, help="rounds of new processes (default: 3, or 1)")
    parser.add_argument("--rounds", type=int, default=21, help="rounds that time a steady run")
    parser.add_argument("--timeout", type=float, default=300, help="of a peer, in seconds")
    parser.add_argument("--results", type=Path, default=Path("build/results.jsonl"))
    parser.add_argument("--plot", type=Path, help="where to draw all rows in the results file")
    options = parser.parse_args(arguments)
    if options.list:
        print(*NAMES, sep="\n")
        parser.exit()
    is_headline = not (options.all or options.only or options.quick)
    headline = "|".join(f"^{re.escape(name)}$" for name in HEADLINE)
    options.only = headline if is_headline else options.only or ""
    options.peers = options.peers or (CACHEKIT_PEERS if is_headline else ALL_PEERS)
    options.starts = options.starts or (1 if is_headline else 3)
    if not any(re.search(options.only, name) for name in NAMES):
        parser.error(f"no row matches {options.only!r}. --list prints their names.")
    if options.cores != count_usable_cores():
        if not hasattr(os, "sched_setaffinity"):
            parser.error("--cores needs Linux")
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    if options.quick:
        options.rounds = 3
        options.starts = 1
    return options


def main() -> None:
    options = parse_arguments(sys.argv[1:])
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    for row in QUICK if options.quick else ROWS:
        if _should_run(row.name, options.only):
            with (
                tempfile.TemporaryDirectory() as temporary_directory,
                options.results.open("a") as file,
            ):
                print(json.dumps(measure_row(row, options, Path(temporary_directory))), file=file)
    results = tables.load_latest_results(options.results)
    print(tables.format_markdown(results))
    if options.plot:
        tables.draw_plot(results, options.plot)
    if not options.quick and (invalid_names := _measure_scripts(options)):
        sys.exit(f"A configuration failed or gave different results in: {'; '.join(invalid_names)}")


if __name__ == "__main__":
    main()
