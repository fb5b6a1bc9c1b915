"""The benchmark worker, which measures one program in a new process."""

import contextlib
import inspect
import resource
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from cachekit import _events
from cachekit._api.subfunction import Subfunction
from cachekit._cache.storage import StoreConfig
from cachekit._calls import mode
from cachekit._compiler import gpu_targets
from cachekit._errors import CachekitError
from cachekit._events import Event, record
from cachekit._jax import monitoring
from cachekit._tools import serialization, target_loader
from cachekit._tools.warm import precompilation

_PHASE_BY_EVENT = {
    monitoring.TRACE_DURATION_EVENT: "trace",
    monitoring.LOWERING_DURATION_EVENT: "lower",
    monitoring.COMPILE_DURATION_EVENT: "compile",
    monitoring.CACHE_RETRIEVAL_TIME_EVENT: "load",
    "compile": "compile",
    "hit": "load",
}
# When phases overlap, as when lowering waits for a subfunction's compilation, the time is
# attributed to the phase that comes first here.
_PHASE_PRECEDENCE = ("load", "compile", "lower", "trace")


class _ProgramBenchmark:
    def __init__(
        self, program_source: object, cache_directory: str, jax_cache_directory: str | None
    ) -> None:
        self._program_source = program_source
        self._jax_cache_directory = jax_cache_directory
        self._exit_stack = contextlib.ExitStack()
        store = StoreConfig.from_arguments(
            cache_directory, max_size="none", read_only=False, remote=""
        )
        self._exit_stack.enter_context(mode.override_mode(store_override=store, all_threads=True))
        self._outer, self._args = self._load_program()
        self._has_donated_arguments = False

    def _load_program(self) -> target_loader.CallSpec:
        _configure_jax_cache(self._jax_cache_directory)
        source = self._program_source
        if isinstance(source, bytes):
            call = serialization.deserialize_with_config(source)
        elif isinstance(source, str):
            call = _resolve_call_spec(target_loader.load_target(source))
        else:
            call = _resolve_call_spec(source)
        # The user's script may have configured another directory.
        _configure_jax_cache(self._jax_cache_directory)
        jax.devices()
        return call[0], jax.block_until_ready(call[1])

    def measure_first_call(self) -> dict[str, float]:
        """Make the first call, and return the fields of its `StartupMetrics`."""
        spans: list[tuple[str, float, float]] = []

        def record_span(event: str, duration_secs: float, **_: object) -> None:
            if event in _PHASE_BY_EVENT:
                now = time.perf_counter()
                spans.append((_PHASE_BY_EVENT[event], now - duration_secs, now))

        _events.add_listener(
            lambda event: (
                record_span(event.kind, event.seconds) if isinstance(event, Event) else None
            )
        )
        jax.monitoring.register_event_duration_secs_listener(record_span)
        with record() as log:
            start_time = time.perf_counter()
            self._result = (
                self._compile_for_target_gpu()
                if gpu_targets.find_compile_only_device()
                else self._call_blocking(self._args)
            )
            total = time.perf_counter() - start_time
        arrays = [leaf for leaf in jax.tree.leaves(self._args) if isinstance(leaf, jax.Array)]
        if any(array.is_deleted() for array in arrays):
            self._has_donated_arguments = True
            self._args = self._load_program()[1]
        counts = {name: getattr(log, name) for name in ("traces", "compiles", "hits", "fallbacks")}
        return {
            "total": total,
            **_compute_exclusive_seconds(spans),
            "peak_memory": _get_peak_memory(),
            **counts,
        }

    def _call_blocking(self, args: Sequence[object]) -> object:
        return jax.block_until_ready(self._outer(*args))

    def _compile_for_target_gpu(self) -> jax.stages.Compiled:
        return precompilation.lower_for_target_gpu(self._outer, self._args, {}).compile()

    def get_result_arrays(self) -> list[np.ndarray]:
        def to_numpy(leaf: Any) -> np.ndarray:
            is_key = jax.numpy.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
            return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

        numeric_types = jax.Array | np.ndarray | np.number | int | float
        leaves = [
            to_numpy(leaf)
            for leaf in jax.tree.leaves(self._result)
            if isinstance(leaf, numeric_types)
        ]
        return [array for array in leaves if array.dtype != jax.float0]

    def measure_call_time(self, min_seconds: float) -> float:
        """Return the mean seconds per call over `min_seconds`, after one warm-up call."""
        first_seconds = self._time_one_call()
        if first_seconds > 5 * min_seconds:  # The warm-up cost is then negligible.
            return first_seconds
        total_seconds = 0.0
        call_count = 0
        while call_count == 0 or total_seconds < min_seconds:
            total_seconds += self._time_one_call()
            call_count += 1
        return total_seconds / call_count

    def _time_one_call(self) -> float:
        args = self._args
        if self._has_donated_arguments:
            args = jax.tree.map(
                lambda leaf: leaf.copy() if isinstance(leaf, jax.Array) else leaf, args
            )
            jax.block_until_ready(args)
        start_time = time.perf_counter()
        self._call_blocking(args)
        return time.perf_counter() - start_time


def _resolve_call_spec(target: object) -> target_loader.CallSpec:
    if call := target_loader.as_call_spec(target):
        return call
    if callable(target):
        try:
            inspect.signature(target).bind()
        except TypeError:
            pass
        else:
            if isinstance(target, jax.stages.Wrapped | Subfunction):
                return target, ()
            if call := target_loader.as_call_spec(target()):
                return call
    raise CachekitError(
        "The target must be (outer, args), or a function of no arguments that returns that."
    )


def _configure_jax_cache(directory: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


def _compute_exclusive_seconds(spans: list[tuple[str, float, float]]) -> dict[str, float]:
    """Return the seconds of each phase, excluding overlap with phases of higher precedence."""
    seconds: dict[str, float] = {}
    for count, phase in enumerate(_PHASE_PRECEDENCE, start=1):
        covered_seconds = 0.0
        latest_end = 0.0
        for start, end in sorted(
            span[1:] for span in spans if span[0] in _PHASE_PRECEDENCE[:count]
        ):
            covered_seconds += max(end - max(start, latest_end), 0)
            latest_end = max(latest_end, end)
        seconds[phase] = max(covered_seconds - sum(seconds.values()), 0)
    return seconds


def _get_peak_memory() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # On Linux, `ru_maxrss` starts at the parent's.
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


_benchmark: _ProgramBenchmark


def handle_request(request: tuple[Any, ...]) -> object:
    global _benchmark
    method_name, *arguments = request
    if method_name == "build":
        if "cuda" in (jax.config.jax_platforms or ""):
            try:
                jax.devices("gpu")
            except RuntimeError as error:
                raise CachekitError(f"JAX finds no GPU here. {error}") from None
        _benchmark = _ProgramBenchmark(*arguments)
        return (gpu_targets.find_compile_only_device() or jax.devices()[0]).device_kind
    return getattr(_benchmark, method_name)(*arguments)
