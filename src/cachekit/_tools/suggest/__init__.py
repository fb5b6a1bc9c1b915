"""Profiles a running program to find the splits that save the most time after an edit."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from cachekit import _jax  # This must be imported before `jax.extend`.
from cachekit._jax import patch_points

# isort: split
from jax.extend.core import Jaxpr

from cachekit._errors import CachekitError
from cachekit._jax import instrumentation, jit_internals, monitoring
from cachekit._passes import call_tree, large_calls
from cachekit._tools.suggest.candidates import ProgramProfile, compute_suggestions
from cachekit._tools.suggest.function_names import FunctionResolver
from cachekit._tools.suggest.report import Suggestions
from cachekit._tools.suggest.shapes import AxisLengthTracker


class _ProfilerThreadState(threading.local):
    tracing_seconds = 0.0
    """The longest trace since the last compilation. Shorter ones were nested in it."""
    program: ProgramProfile | None = None


@contextlib.contextmanager
def suggest() -> Iterator[Suggestions]:
    """Profile the programs that are compiled inside the `with` block.

    Returns:
        A context manager that yields a report, which is filled in when the block exits. Print it to
            see the functions that are worth splitting.

    Raises:
        CachekitError: If this version of JAX cannot be instrumented.
    """
    result = Suggestions()
    with profile_programs(lambda suggestions: vars(result).update(vars(suggestions))):
        yield result


@contextlib.contextmanager
def profile_programs(
    on_report: Callable[[Suggestions], None], report_incrementally: bool = False
) -> Iterator[None]:
    """Profile the compilations in the block, and call `on_report` when it exits.

    With `report_incrementally`, also call it after each large compilation, in case of a crash.
    """
    if instrumentation.find_instrumentation_incompatibility(patch_points.LOWER_JAXPR_TO_MODULE):
        raise CachekitError("suggest does not work on this version of JAX.")
    resolver = FunctionResolver()
    thread_state = _ProfilerThreadState()
    length_tracker = AxisLengthTracker()
    programs: list[ProgramProfile] = []
    if report_incrementally:
        os.register_at_fork(after_in_child=programs.clear)  # The parent reports its own programs.

    def intercept_lowering(
        call_next: Callable[..., object], name: str, jaxpr: Jaxpr, **options: object
    ) -> object:
        start_time = time.perf_counter()
        equation_count = call_tree.count_equations(jaxpr)
        is_large = equation_count >= large_calls.MIN_REGION_EQUATIONS
        calls = call_tree.build_call_tree(jaxpr) if is_large else []
        functions = {
            id(call.code): resolver.resolve_code(call.code) for call in call_tree.iter_calls(calls)
        }
        is_sharded = getattr(options["axis_context"], "num_devices", 1) > 1
        per_device_ids = jit_internals.collect_per_device_jaxpr_ids(jaxpr) if is_sharded else None
        length_tracker.record_shapes(jaxpr)
        # JAX counts the profiler's overhead as lowering time, so subtract it in advance.
        overhead_seconds = time.perf_counter() - start_time
        thread_state.program = ProgramProfile(
            operation_count=equation_count or 1,
            calls=calls,
            functions=functions,
            per_device_jaxpr_ids=per_device_ids,
            tracing_seconds=thread_state.tracing_seconds,
            total_seconds=thread_state.tracing_seconds - overhead_seconds,
        )
        programs.append(thread_state.program)
        return call_next(name, jaxpr, **options)

    def on_duration(event: str, duration_secs: float, **_: object) -> None:
        if event == monitoring.TRACE_DURATION_EVENT:
            thread_state.tracing_seconds = max(thread_state.tracing_seconds, duration_secs)
        elif event in (
            monitoring.LOWERING_DURATION_EVENT,
            monitoring.COMPILE_DURATION_EVENT,
            monitoring.COMPILE_TIME_SAVED_EVENT,
        ):
            thread_state.tracing_seconds = 0.0
            if program := thread_state.program:
                program.total_seconds += duration_secs
                is_large = program.operation_count >= large_calls.MIN_REGION_EQUATIONS
                if report_incrementally and is_large and event == monitoring.COMPILE_DURATION_EVENT:
                    on_report(compute_suggestions(programs))

    try:
        with (
            instrumentation.intercept_calls(patch_points.LOWER_JAXPR_TO_MODULE, intercept_lowering),
            instrumentation.listen_for_durations(on_duration),
        ):
            yield
    finally:
        suggestions = compute_suggestions(programs)
        on_report(replace(suggestions, many_shapes=tuple(length_tracker.list_padding_advice())))
