"""Starts benchmark worker processes, and times them in interleaved rounds."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cachekit import _settings
from cachekit._workers import Worker

type ProgramSource = str | bytes | Callable[[], object]
"""How a worker gets the program: `script.py:name`, a pickled call, or a function that returns
`(outer, args)`."""


@dataclass(frozen=True)
class StartupMetrics:
    """Measurements of the first call in a new process. Times are in seconds."""

    total: float
    trace: float
    lower: float
    compile: float
    load: float
    peak_memory: int
    """The peak memory of the whole process, in bytes."""
    traces: int
    compiles: int
    hits: int
    fallbacks: int


@dataclass(frozen=True)
class SteadyStateTiming:
    """The seconds per call: the median over the rounds, and the lower and upper quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def from_samples(cls, samples: Sequence[float]) -> SteadyStateTiming:
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, low, high)


class BenchmarkProcess(Worker):
    """A new worker process that has made its first call. `timeout` is per request, in seconds."""

    def __init__(
        self,
        program_source: ProgramSource,
        cache_directory: Path,
        jax_cache_directory: Path | None = None,
        env: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
    ) -> None:
        base_env = {
            _settings.DIRECTORY.variable: str(cache_directory),
            _settings.VERIFY.variable: None,
            _settings.DISABLE.variable: None,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several workers share one GPU.
        }
        super().__init__("cachekit._tools.bench.worker", {**base_env, **(env or {})})
        self._timeout = timeout
        try:
            request = (
                "build",
                program_source,
                str(cache_directory),
                jax_cache_directory and str(jax_cache_directory),
            )
            self.device: str = self.send_request(request, timeout)
            self.startup_metrics = StartupMetrics(
                **self.send_request(("measure_first_call",), timeout)
            )
        except BaseException:
            self.close()
            raise

    def time_call(self, min_seconds: float) -> float:
        """Return the mean seconds per call, measured over at least `min_seconds`."""
        return self.send_request(("measure_call_time", min_seconds), self._timeout)

    def compute_max_difference(self, other: BenchmarkProcess) -> float:
        """Return the largest absolute difference in results. An unmatched NaN counts as inf."""
        max_difference = 0.0
        for actual, expected in zip(
            self.send_request(("get_result_arrays",)),
            other.send_request(("get_result_arrays",)),
            strict=True,
        ):
            actual = actual.astype(complex)
            expected = expected.astype(complex)
            is_different = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
            differences = np.nan_to_num(
                np.abs(actual[is_different] - expected[is_different]), nan=np.inf, posinf=np.inf
            )
            max_difference = max(max_difference, float(differences.max(initial=0)))
        return max_difference


def measure_interleaved(
    timers: Sequence[Callable[[float], float]], round_count: int, min_seconds: float
) -> list[list[float]]:
    """Call each timer with `min_seconds` once per round, and return the samples of each timer.

    The order is reversed after each round, so that drift in the machine's speed affects all alike.
    """
    samples: list[list[float]] = [[] for _ in timers]
    order = list(zip(timers, samples, strict=True))
    for _ in range(round_count):
        for timer, timer_samples in order:
            timer_samples.append(timer(min_seconds))
        order.reverse()
    return samples
