"""Implements `compare`, which measures whether splitting a program saves time."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cachekit import _html, _settings, _workers
from cachekit._errors import CachekitError
from cachekit._tools.bench.measurement import (
    BenchmarkProcess,
    ProgramSource,
    StartupMetrics,
    SteadyStateTiming,
    measure_interleaved,
)
from cachekit._tools.tables import format_table
from cachekit._units import format_duration, format_size

ROUND_COUNT = 15
ROUND_SECONDS = 0.05
# A smaller saving is imperceptible, and within the noise of one startup.
_MIN_SIGNIFICANT_SAVING_SECONDS = 0.25


@dataclass(frozen=True)
class Comparison:
    """The startup and run times of a program, inline and split."""

    device: str
    inline_first: StartupMetrics
    """An inline startup with an empty cache, as after every edit."""
    inline_restart: StartupMetrics
    """An inline startup with JAX's own cache warm, and no edit."""
    split_first: StartupMetrics
    split_restart: StartupMetrics
    """A split startup with cachekit's cache warm and JAX's empty, as after editing `outer`."""
    inline_run: SteadyStateTiming
    split_run: SteadyStateTiming
    largest_difference: float

    @property
    def seconds_saved(self) -> float:
        """The startup time that splitting saves after an edit of `outer`, excluding run time."""
        inline = self.inline_first.total - self.inline_run.median
        return inline - (self.split_restart.total - self.split_run.median)

    @property
    def run_time_ratio(self) -> float:
        """The median run time of the split program, divided by that of the inline one."""
        return self.split_run.median / self.inline_run.median

    @property
    def break_even_calls(self) -> int | None:
        """The call count at which overhead equals `seconds_saved`, or `None` with no overhead."""
        if self.seconds_saved <= 0:
            return 0
        overhead_per_call = self.split_run.median - self.inline_run.median
        return int(self.seconds_saved / overhead_per_call) if overhead_per_call > 0 else None

    @property
    def verdict(self) -> str:
        """A sentence that recommends whether to split."""
        calls = self.break_even_calls
        saved = format_duration(self.seconds_saved)
        if not self.split_restart.hits and self.split_first.fallbacks:
            return "Nothing was split: every call was inlined. Run it to see the warning."
        if self.seconds_saved <= 0:
            return "Do not split this: it starts no sooner after an edit."
        if self.seconds_saved < _MIN_SIGNIFICANT_SAVING_SECONDS:
            return f"Do not split this: it saves only {saved} after an edit."
        if calls == 0:
            return f"Do not split this: one call costs more than the {saved} that it saves."
        until = "at any number of calls" if calls is None else f"until {calls:,} calls a run"
        return f"Split this: it saves {saved} after each edit, so split wins {until}."

    def format_rows(self) -> list[list[str]]:
        """Return the cells of the table of measurements. The first row has the headings."""
        startups = self.inline_first, self.inline_restart, self.split_first, self.split_restart
        timings = self.inline_run, self.split_run
        rows = [["", "inline, first", "inline, unedited", "split, first", "split, restart"]]
        rows += _format_phase_rows(startups, "first result")
        rows.append(["peak memory", *(format_size(startup.peak_memory) for startup in startups)])
        inline, split = (
            f"{format_duration(timing.median)} "
            f"±{(timing.high - timing.low) / 2 / timing.median:.0%}"
            for timing in timings
        )
        return [*rows, ["one call", inline, "", "", split]]

    def format_remarks(self) -> list[str]:
        """Return the lines that follow the table. The last is the verdict."""
        return [
            f"Run time on {self.device}: {self.run_time_ratio:.2f} times inline.",
            f"Largest difference in the results: {self.largest_difference:.2g}.",
            *_format_fallback_remarks(self.split_first),
            self.verdict,
        ]

    def __str__(self) -> str:
        return "\n".join([_format_metrics_table(self.format_rows()), "", *self.format_remarks()])

    def _repr_html_(self) -> str:
        return _html.render_table(self.format_rows(), self.format_remarks())


def compare(
    outer: Callable[..., object], /, *args: object, platform: str | None = None
) -> Comparison:
    """Measure `outer(*args)` inline and split, in new processes with a temporary cache.

    Args:
        outer: A function that calls a cached subfunction. It is called as is, so apply `jax.jit`
            first.
        *args: The arguments of `outer`.
        platform: "cpu" or "gpu". The default is JAX's default platform.

    Returns:
        The measurements. Print them for a table and a recommendation.

    Raises:
        TypeError: If `outer` is not callable.
        ValueError: If `platform` is invalid.
        CachekitError: If the call cannot be pickled, fails, or compiles no subfunction.
    """
    from cachekit._tools import serialization

    if not callable(outer):
        raise TypeError(f"compare takes a callable, not {outer!r}.")
    return compare_program(
        serialization.serialize_with_config((outer, args)), platform, lambda step, fraction: None
    )


def compare_program(
    program_source: ProgramSource,
    platform: str | None,
    report_progress: Callable[[str, float], None],
) -> Comparison:
    with create_scratch_directory() as scratch_directory:
        return _measure_comparison(
            program_source, scratch_directory, get_platform_environment(platform), report_progress
        )


@dataclass(frozen=True)
class CompileComparison:
    """Compile times for a compile-only GPU target. `total` ends when `outer` is compiled."""

    device: str
    inline: StartupMetrics
    split_first: StartupMetrics
    split_restart: StartupMetrics

    @property
    def outer_compile_ratio(self) -> float:
        return self.inline.compile / (self.split_restart.compile + self.split_restart.load)

    def __str__(self) -> str:
        startups = self.inline, self.split_first, self.split_restart
        rows = [
            ["", "inline", "split, first", "split, restart"],
            *_format_phase_rows(startups, "total"),
        ]
        return "\n".join(
            [
                _format_metrics_table(rows),
                "",
                f"For {self.device}, the outer compiles {self.outer_compile_ratio:.0f} times "
                "faster than inline once the inner is stored.",
                *_format_fallback_remarks(self.split_restart),
                "Nothing was run or autotuned: these are compile times only.",
            ]
        )


def compare_compile_times(program_source: ProgramSource) -> CompileComparison:
    """Compare compile times for the GPU that `CACHEKIT_TARGET` describes."""
    with create_scratch_directory() as scratch_directory:
        startups = []
        for env in ({}, {}, {_settings.DISABLE.variable: "1"}):
            with BenchmarkProcess(program_source, scratch_directory, None, env) as process:
                startups.append(process.startup_metrics)
            require_subfunction(startups[0])
        return CompileComparison(process.device, startups[2], startups[0], startups[1])


def require_subfunction(startup: StartupMetrics) -> None:
    if not (startup.compiles or startup.hits or startup.fallbacks):
        raise CachekitError(
            "The program compiles no cached subfunction when it is called, so there is nothing "
            "to compare. Put @cachekit.cached_subfunction on its inner function."
        )


def _format_phase_rows(startups: Sequence[StartupMetrics], total_label: str) -> list[list[str]]:
    labels = {phase: phase for phase in ("trace", "lower", "compile", "load")}
    labels["total"] = total_label
    return [
        [label, *(f"{getattr(startup, phase):.2f} s" for startup in startups)]
        for phase, label in labels.items()
    ]


def _format_metrics_table(rows: list[list[str]]) -> str:
    return format_table(rows, right_aligned=range(1, len(rows[0])))


def _format_fallback_remarks(startup: StartupMetrics) -> list[str]:
    if not startup.fallbacks:
        return []
    return [f"Calls that were inlined, not split: {startup.fallbacks}."]


@contextlib.contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory for caches, and convert worker errors to `CachekitError`."""
    try:
        with tempfile.TemporaryDirectory(prefix="cachekit-") as scratch_directory:
            yield Path(scratch_directory)
    except _workers.WorkerCrashedError as error:
        raise CachekitError(f"The program {error}") from None
    except _workers.WorkerRequestError as error:
        if error.exception_name == CachekitError.__name__:
            raise CachekitError(error.message) from None
        raise CachekitError(f"The program failed:\n{error.traceback_text}") from None


def get_platform_environment(platform: str | None) -> dict[str, str]:
    if platform not in (None, "cpu", "gpu"):
        raise ValueError(f'platform must be "cpu" or "gpu", not {platform!r}.')
    return {"JAX_PLATFORMS": "cuda,cpu" if platform == "gpu" else "cpu"} if platform else {}


def _measure_comparison(
    program_source: ProgramSource,
    scratch_directory: Path,
    env: dict[str, str],
    report_progress: Callable[[str, float], None],
) -> Comparison:
    cache = scratch_directory / "cachekit"
    jax_cache = scratch_directory / "jax"
    inline_env = env | {_settings.DISABLE.variable: "1"}
    with contextlib.ExitStack() as stack:
        report_progress("split, first run", 0)
        with BenchmarkProcess(program_source, cache, None, env) as split_first:
            require_subfunction(split_first.startup_metrics)
        report_progress("split, restart", 0.3)
        split = stack.enter_context(BenchmarkProcess(program_source, cache, None, env))
        report_progress("inline, first run", 0.4)
        inline = stack.enter_context(BenchmarkProcess(program_source, cache, jax_cache, inline_env))
        report_progress("inline, restart", 0.7)
        with BenchmarkProcess(program_source, cache, jax_cache, inline_env) as inline_restart:
            startups = (
                inline.startup_metrics,
                inline_restart.startup_metrics,
                split_first.startup_metrics,
                split.startup_metrics,
            )
        report_progress("steady-state run time", 0.8)
        samples = measure_interleaved(
            [inline.time_call, split.time_call], ROUND_COUNT, ROUND_SECONDS
        )
        timings = (
            SteadyStateTiming.from_samples(samples[0]),
            SteadyStateTiming.from_samples(samples[1]),
        )
        return Comparison(split.device, *startups, *timings, split.compute_max_difference(inline))
