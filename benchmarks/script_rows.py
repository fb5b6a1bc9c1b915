"""The suite's rows for whole scripts: their configurations, measurement and tables."""

import collections
import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from launcher import Configuration, Launcher, Measurement, ScriptError

from cachekit._units import format_duration


@dataclass(frozen=True)
class ScriptRow:
    name: str
    script: str
    configs: tuple[Configuration, ...]
    """The first is the baseline."""
    kind: str = "rerun"
    """A "first" row starts on empty caches, a "rerun" on full ones. "steady" times later calls."""
    edit: str = ""
    """Arguments that the first run did not have."""
    tolerance: float = 1e-3
    """The largest relative difference from the baseline's results that counts as rounding."""


PLAIN = Configuration("plain Python", has_jax_cache=True)
BARE = Configuration("cachekit run", "")
STATIC = Configuration("cachekit run, static constants", "--constants static")

_PHYSICS = "--split mujoco.mjx:step --split mujoco.mjx:forward --trace cached"
_CACHED_TRACE = Configuration("cachekit run, physics split, cached trace", _PHYSICS)
_ALL = PLAIN, BARE, _CACHED_TRACE
_PPO_LOWER_BOUND = Configuration(
    "plain Python, no physics", arguments="--no-physics", has_jax_cache=True, is_lower_bound=True
)

# JAX's cache is on for each of these, and serves the setup before the timer starts.
_JIT = Configuration("jax.jit", has_jax_cache=True, arguments="--store-executable")
_CACHEKIT_JIT = Configuration("cachekit.jit", arguments="--method cachekit", has_jax_cache=True)
_STARTUP_METHODS = (
    Configuration(
        "serialize_executable", arguments="--method executable", has_jax_cache=True, filled_by=_JIT
    ),
    _JIT,
    Configuration("jax.export", arguments="--method export", has_jax_cache=True),
    _CACHEKIT_JIT,
)
_TENFOLD = BARE, Configuration("cachekit run, ten times as many", "", "--times 10")


def _make_epoch_row(name: str, configs: tuple[Configuration, ...], sizes: str) -> ScriptRow:
    return ScriptRow(name, "ppo.py", configs, "steady", sizes, tolerance=1e-2)


ROWS = [
    ScriptRow("PPO, first run", "ppo.py", (PLAIN, BARE, _CACHED_TRACE, _PPO_LOWER_BOUND), "first"),
    ScriptRow("PPO, unedited", "ppo.py", (PLAIN, BARE, _CACHED_TRACE, _PPO_LOWER_BOUND)),
    ScriptRow("PPO, new numbers", "ppo.py", _ALL, edit="--weight 0.03 --rate 1e-3"),
    ScriptRow("PPO, new formula", "ppo.py", _ALL, edit="--formula abs"),
    _make_epoch_row("epochs, Cartpole", _ALL, "--steps 6400"),
    _make_epoch_row("epochs, HumanoidWalk", _ALL, "--steps 960 --task HumanoidWalk"),
    ScriptRow("humanoids, first run", "program.py humanoid", _ALL, "first"),
    ScriptRow("humanoids, new formula", "program.py humanoid", _ALL, edit="--formula abs"),
    ScriptRow("humanoids, new field", "program.py humanoid", _ALL, edit="--formula field"),
    ScriptRow("humanoids, run time", "program.py humanoid", _ALL, "steady"),
    ScriptRow("transformer, first run", "program.py transformer", (PLAIN, BARE), "first"),
    ScriptRow(
        "transformer, new loss", "program.py transformer", (PLAIN, BARE), edit="--formula abs"
    ),
    ScriptRow("transformer, run time", "program.py transformer", (PLAIN, BARE, STATIC), "steady"),
    # Rounding makes chains diverge, so the posteriors agree only within sampling error.
    ScriptRow("NUTS, new prior and data", "nuts.py", (PLAIN, BARE), "rerun", "--edited", 0.05),
    ScriptRow("sweep of ten trials", "sweep_trials.py", (PLAIN, BARE), "first"),
    ScriptRow("1000 programs, first run", "tiny_programs.py", (PLAIN, BARE), "first"),
    ScriptRow("1000 programs, unedited", "tiny_programs.py", (PLAIN, BARE)),
    ScriptRow("10000 programs, first run", "tiny_programs.py", _TENFOLD, "first"),
    ScriptRow("10000 programs, unedited", "tiny_programs.py", _TENFOLD),
    ScriptRow("tiny call, cachekit run", "tiny_programs.py", (PLAIN, BARE), "steady"),
    ScriptRow("tiny call, cachekit.jit", "tiny_programs.py", (PLAIN, _CACHEKIT_JIT), "steady"),
    ScriptRow(
        "jit start, sharded transformer", "program.py transformer --sharded", _STARTUP_METHODS
    ),
    ScriptRow("jit start, MJX gradient", "program.py humanoid_gradient", _STARTUP_METHODS),
]


@dataclass
class RowResult:
    """A row's measurements, one per configuration and round. A failed configuration has none."""

    row: ScriptRow
    measurements: dict[Configuration, list[Measurement]]

    @contextlib.contextmanager
    def catch_failure(self, config: Configuration) -> Iterator[None]:
        try:
            yield
        except ScriptError as error:
            print(f"  {config.name} failed: {error}", file=sys.stderr)
            del self.measurements[config]

    def run_interleaved(
        self, round_count: int, measure_once: Callable[[Configuration], Measurement]
    ) -> None:
        """Alternate the order, so that drift in the machine's speed affects all alike."""
        for i in range(round_count):
            for config in list(self.measurements)[:: -1 if i % 2 else 1]:
                with self.catch_failure(config):
                    self.measurements[config].append(measure_once(config))

    def compute_difference(self, config: Configuration) -> float:
        actual, expected = (
            np.array([x.results for x in self.measurements[source]])
            for source in (config, self.row.configs[0])
        )
        return float(np.max(np.abs(actual - expected) / np.maximum(np.abs(expected), 1e-30)))

    @property
    def is_valid(self) -> bool:
        """Whether every configuration ran and gave the baseline's results."""
        configs = [config for config in self.row.configs if not config.is_lower_bound]
        return len(self.measurements) == len(self.row.configs) and all(
            self.compute_difference(config) <= self.row.tolerance for config in configs
        )


def measure_row(
    row: ScriptRow, launcher: Launcher, process_count: int, round_count: int, is_toy: bool
) -> RowResult:
    print(row.name, file=sys.stderr, flush=True)
    result = RowResult(row, {config: [] for config in row.configs})
    script = f"{row.script} --toy" if is_toy else row.script
    if row.kind == "first":
        result.run_interleaved(process_count, lambda config: launcher.run_cold(script, config))
    elif row.kind == "rerun":

        def fill_cache(config: Configuration) -> None:
            with result.catch_failure(config):
                launcher.ensure_cache_filled(script, config)

        with ThreadPoolExecutor(2) as pool:  # Nothing is timed yet.
            list(pool.map(fill_cache, [config for config in row.configs if not config.filled_by]))
        result.run_interleaved(
            process_count, lambda config: launcher.run_warm(script, config, row.edit)
        )
    else:
        with contextlib.ExitStack() as stack:
            measure_functions = {}
            for config in row.configs:
                with result.catch_failure(config):
                    measure_once = stack.enter_context(
                        launcher.start_interactive(script, config, row.edit)
                    )
                    measure_once()  # PPO's second epoch still compiles.
                    measure_functions[config] = measure_once
            result.run_interleaved(round_count, lambda config: measure_functions[config]())
    return result


def format_markdown(result: RowResult) -> str:
    """Give ratios to the baseline of the same round, with their range (quartiles if steady)."""
    row = result.row
    columns = {"Time": "seconds"}
    if row.kind != "steady":
        columns["Whole process"] = "process_seconds"
    table = [
        [row.name, *columns, "XLA compiles", "Results differ by"],
        ["---"] * (3 + len(columns)),
    ]
    baseline = result.measurements.get(row.configs[0])
    for config in row.configs:
        if config not in result.measurements:
            table.append([config.name, "fails", *[""] * (len(columns) + 1)])
            continue
        measurements = result.measurements[config]
        is_compared = baseline and config != row.configs[0]
        cells = [config.name]
        for field_name in columns.values():
            actual, expected = (
                [getattr(x, field_name) for x in source or ()]
                for source in (measurements, baseline)
            )
            ratio = f", {_format_spread(np.divide(actual, expected), row)}" if is_compared else ""
            cells.append(format_duration(statistics.median(actual)) + ratio)
        cells.append(_format_compiles(max((x.compiled_names for x in measurements), key=len)))
        table.append([*cells, _format_difference(result, config) if is_compared else ""])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _format_spread(ratios: Sequence[float], row: ScriptRow) -> str:
    quantiles = [0.5, 0.25, 0.75] if row.kind == "steady" else [0.5, 0, 1]
    return "{:.3g} ({:.3g} to {:.3g})".format(*np.quantile(ratios, quantiles))


def _format_compiles(names: Sequence[str]) -> str:
    counts = collections.Counter(names)
    listed = ", ".join(f"{name} × {count}" for name, count in counts.most_common(4))
    return f"{len(names)}: {listed}" if 0 < len(counts) <= 4 else str(len(names))


def _format_difference(result: RowResult, config: Configuration) -> str:
    if config.is_lower_bound:
        return "not compared"
    difference = result.compute_difference(config)
    return f"{difference:.1g}" + ("" if difference <= result.row.tolerance else ", OVER TOLERANCE")
