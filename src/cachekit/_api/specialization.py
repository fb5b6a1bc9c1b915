"""Decides when to retrace a subfunction whose static arguments are fixed, and binds its trace.

`jax.jit` keeps a trace for as long as the function object lives, so it ignores a changed global. A
subfunction must detect that. Its trace may be reused only if tracing again would give the same
jaxpr and have no other effect. That holds under three conditions.

1. Nothing that the function can read has changed. A `TraceGuard` proves that, and is cheap enough
   for a call inside a caller's trace. An eager call checks an `EagerGuard`, which covers less.
2. The static arguments are equivalent, and not merely equal, as 1 and 1.0 are.
3. The trace had no side effect that the plain function would repeat, such as a random draw.

While they hold, calls go through one `jax.jit`, which keeps a trace for each set of argument
types. When a condition fails, that `jit` is discarded with all of its traces.

An eager call with new types is a special case: it traces although only the `EagerGuard` has been
checked. That trace therefore checks the `TraceGuard` first. If it finds a change, the `jit` now
holds traces from two states of the dependencies. From then on, only eager calls may use it.
"""

import contextvars
import functools
import gc
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
from jax.stages import Wrapped

from cachekit import _gc, _jax, _runtime
from cachekit._api import cached_trace, tracing
from cachekit._api.marshalling.arguments import CannotSplitError, FlatArguments, StaticSignature
from cachekit._api.marshalling.flattening import ARRAYS_ONLY_POLICY
from cachekit._api.marshalling.graph import GraphDef, ValueRef
from cachekit._api.trace_result import TraceResult
from cachekit._cache.diagnostics import diff_arguments, make_unknown_cause, summarize_causes
from cachekit._calls import CallInfo
from cachekit._reasons import Reason, RetraceKind
from cachekit._trace_cache import guards
from cachekit._trace_cache.guards import recording

# The number of earlier signatures that a new trace is compared with, to explain the retrace.
_MAX_HISTORY_LENGTH = 16

type SignatureHistory = list[dict[str, str]]
"""The argument descriptions of a subfunction's recent traces, newest first."""

# The arguments of the current call. `jax.jit` passes only their leaves to the traced function.
_current_arguments = contextvars.ContextVar[FlatArguments]("cachekit_arguments")


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _StaticResult:
    graphdef: GraphDef


_converted_array_checksums = weakref.WeakKeyDictionary["Specialization", dict[int, object]]()
"""For each specialization, the checksums of the NumPy arrays of which it may hold a copy."""


class Specialization:
    """Keeps the traces of one static signature for as long as their dependencies are unchanged."""

    def __init__(
        self, info: CallInfo, history: SignatureHistory, fallback_reason: Reason | None
    ) -> None:
        self.info = info
        self._history = history
        self._fallback_reason = fallback_reason
        self._current_traces: tuple[_GuardedTraces, Wrapped] | None = None
        """The jitted function refers to the traces, but not the reverse. Without a cycle, they are
        freed as soon as they are replaced, along with JAX's copies of NumPy arrays."""

    def __call__(self, arguments: FlatArguments) -> object:
        traces, jitted = self._get_jitted(arguments.signature, _jax.is_eager())
        leaves, result = traces.call_with_arguments(arguments, jitted)
        return result.graphdef.build_value(leaves, arguments.table)

    def lower(self, arguments: FlatArguments) -> None:
        traces, jitted = self._get_jitted(arguments.signature, is_eager=False)
        # Use a new function, because JAX would skip lowering one that it has lowered before.
        traces.call_with_arguments(arguments, jax.jit(lambda *leaves: jitted(*leaves)).lower)

    def _get_jitted(
        self, signature: StaticSignature, is_eager: bool
    ) -> tuple[_GuardedTraces, Wrapped]:
        """Return the current traces and their `jit`, after replacing them if a guard fails."""
        if self._fallback_reason:
            raise CannotSplitError(self._fallback_reason)
        retrace_reason = None
        if current := self._current_traces:
            traces = current[0]
            if is_eager:
                retrace_reason = traces.get_eager_retrace_reason()
            else:
                retrace_reason = traces.get_retrace_reason(signature)
            retrace_reason = retrace_reason or traces.get_reorder_retrace_reason(signature)
            if not retrace_reason:
                return current
        traces = _GuardedTraces(signature, self.info, self._history, retrace_reason)
        self._current_traces = current = traces, traces.make_jitted()
        self._discard_traces_with_stale_copies(traces.get_converted_array_checksums())
        return current

    def _discard_traces_with_stale_copies(self, checksums: dict[int, object]) -> None:
        """Free the traces that were made for other contents of the arrays in `checksums`.

        JAX reuses its 32-bit copy of an array for as long as any jaxpr holds it, even after the
        array is mutated. The plain function holds no jaxpr, so it would read the new contents.
        """
        if not checksums:
            return
        stale_holders = [
            holder
            for holder, old in _converted_array_checksums.copy().items()
            if any(old[key] != checksums[key] for key in old.keys() & checksums.keys())
        ]
        for holder in stale_holders:
            _converted_array_checksums.pop(holder, None)
            if holder is not self:
                holder._current_traces = None
        _converted_array_checksums[self] = checksums
        if stale_holders:
            gc.collect()  # A discarded jaxpr may be part of a cycle.


class _GuardedTraces:
    """The traces that were made for one state of the dependencies, with their guards.

    The call is wrapped in a `jax.jit`, which is inlined when it has a caller. That gives one trace
    for each set of argument types, and JAX's fast dispatch for eager calls.
    """

    def __init__(
        self,
        signature: StaticSignature,
        info: CallInfo,
        history: SignatureHistory,
        retrace_reason: Reason | None,
    ) -> None:
        # Start this first: with a cached trace, loading takes longer than all other work.
        _runtime.prefetch_callee(info)
        self._signature = signature
        self._info = info
        self._history = history
        self._retrace_reason = retrace_reason
        self._roots = signature.get_guard_roots()
        with _gc.pause_gc():
            self._eager_guard = guards.EagerGuard(self._roots)
            self._trace_guard = guards.TraceGuard(self._roots, info.options.active_dependencies)
        self._undetected_change: str | None = None
        """A change that `_trace_guard` found, and `_eager_guard` missed, in an eager trace."""
        self._side_effect: str | None = None
        """The location of state that a trace mutated, and that a retrace would mutate again."""
        self._is_trace_guard_checked = True
        """Whether the latest call has checked `_trace_guard`."""
        self._mutated_refs: frozenset[ValueRef] = frozenset()
        """The argument objects that any of these traces mutates."""

    def get_converted_array_checksums(self) -> dict[int, object]:
        """Map the id of each reachable NumPy array that JAX would convert to its checksum.

        An array that is too large to read gets a value that equals no other.
        """
        return {
            id(node.value): object() if node.state.opaque_description else node.state.plain_data
            for node in self._trace_guard.graph.nodes
            if _jax.needs_dtype_conversion(node.value)
        }

    def call_with_arguments[T](self, arguments: FlatArguments, fun: Callable[..., T]) -> T:
        """Call `fun` on the leaves. Check aliases first, because `fun` may have side effects."""
        arguments.check_aliases(self._mutated_refs, self._trace_guard.graph)
        token = _current_arguments.set(arguments)
        try:
            return fun(*arguments.leaves)
        finally:
            _current_arguments.reset(token)

    def make_jitted(self) -> Wrapped:
        def call(*traced: jax.Array) -> tuple[list[jax.Array], _StaticResult]:
            return self._trace_and_bind(traced)

        call.__name__ = call.__qualname__ = self._info.label.name
        return jax.jit(call, inline=True)

    def get_eager_retrace_reason(self) -> Reason | None:
        """Return the reason to retrace an eager call, or `None` if the eager guard passes."""
        self._is_trace_guard_checked = False
        if change := self._side_effect or self._eager_guard.find_change():
            return Reason(RetraceKind.DEPENDENCY_CHANGED, f"{change} changed")
        return None

    def get_reorder_retrace_reason(self, signature: StaticSignature) -> Reason | None:
        """Return a reason if attributes were reordered and the function may iterate over them."""
        if (
            signature.reorder_steps != self._signature.reorder_steps
            and self._may_observe_attribute_order
        ):
            detail = "the order of an argument's attributes changed"
            return Reason(RetraceKind.ATTRIBUTE_ORDER_CHANGED, detail)
        return None

    @functools.cached_property
    def _may_observe_attribute_order(self) -> bool:
        return guards.may_list_attributes(self._trace_guard.graph)

    def get_retrace_reason(self, signature: StaticSignature) -> Reason | None:
        """Return why a new trace might differ from these, or `None` if it provably does not."""
        change = self._side_effect or self._undetected_change or self._trace_guard.find_change()
        if change:
            return Reason(RetraceKind.DEPENDENCY_CHANGED, f"{change} changed")
        self._is_trace_guard_checked = True
        if not self._signature.is_equivalent_to(signature):
            detail = "its static data compares equal but is not equivalent, such as 1 and 1.0"
            return Reason(RetraceKind.STATIC_DATA_CHANGED, detail)
        if uncacheable_reason := self._trace_guard.uncacheable_reason:
            return Reason(RetraceKind.UNTRACKED_DEPENDENCY, uncacheable_reason)
        return None

    @_gc.pause_gc()
    def _trace_and_bind(self, leaves: Sequence[jax.Array]) -> tuple[list[jax.Array], _StaticResult]:
        start_time = time.perf_counter()
        signature = self._signature
        # A lazy jaxpr keeps `run_trace` alive, and must not keep the caller's values alive with it.
        # They are therefore in a list, which is emptied before this method returns.
        caller_arguments = [_current_arguments.get()]
        descriptions, operand_paths = signature.describe_arguments(leaves)
        label = replace(
            self._info.label,
            arguments=tuple(descriptions.items()),
            operand_paths=tuple(operand_paths),
        )
        info = replace(self._info, label=label)
        avals = list(map(jax.typeof, leaves))
        trace_guard = self._trace_guard
        if not self._is_trace_guard_checked and (change := trace_guard.find_change()):
            trace_guard = guards.TraceGuard(self._roots, info.options.active_dependencies)
            self._undetected_change = change

        def run_trace() -> TraceResult:
            tracer = tracing.FunctionTracer(signature, info, trace_guard.graph, *caller_arguments)
            with self._eager_guard.track_trace(), trace_guard.track_trace():
                trace_result = tracer.trace_function(avals)
            # A function without `jit` repeats a side effect, such as appending to a log, on each
            # call. Under `jit` or `cached_subfunction`, the effect occurs once for each trace,
            # unless the function also reads the mutated state.
            location = None
            if signature.leaf_policy == ARRAYS_ONLY_POLICY:
                location = tracer.undo_log.find_unguarded_effect()
            location = location or tracer.undo_log.find_native_effect()
            if location:
                self._side_effect = location
                recording.mark_uncacheable(f"changes {location}")
            return trace_result

        if info.options.trace == "cached":
            get_static_arguments = functools.partial(signature.get_static_values_by_path, leaves)
            trace_result = cached_trace.load_or_trace(
                trace_guard, leaves, info, run_trace, get_static_arguments
            )
        else:
            trace_result = run_trace()
            reason = self._explain_trace(descriptions)
            info.reporter.emit_trace(reason, seconds=time.perf_counter() - start_time)
        result_graphdef = GraphDef.from_data(trace_result.result_structure)
        self._mutated_refs |= frozenset(result_graphdef.list_mutated_refs())
        caller_arguments.pop().check_aliases(self._mutated_refs, trace_guard.graph)
        return trace_result.bind(leaves, info), _StaticResult(result_graphdef)

    def _explain_trace(self, descriptions: dict[str, str]) -> Reason:
        """Compare the argument `descriptions` with the history, and then add them to it."""
        try:
            diffs = [diff_arguments(previous, descriptions) for previous in self._history]
        except Exception as error:
            diffs = [[make_unknown_cause(error)]]
        self._history[:] = [descriptions, *self._history][:_MAX_HISTORY_LENGTH]
        if [] in diffs:
            detail = "a closed-over value, a setting or the order of keys changed"
            return self._retrace_reason or Reason(RetraceKind.CONTEXT_CHANGED, detail)
        kind = RetraceKind.ARGUMENTS_CHANGED if diffs else RetraceKind.FIRST_TRACE
        return Reason(kind, summarize_causes(min(diffs, key=len, default=[])))
