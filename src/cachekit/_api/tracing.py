"""Traces a function to a jaxpr that can be bound as a call, or detects that it must be inlined."""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun

from cachekit import _jax
from cachekit._api.marshalling.arguments import (
    CannotSplitError,
    FlatArguments,
    StaticSignature,
    summarize_error,
)
from cachekit._api.marshalling.flattening import (
    ARRAYS_ONLY_POLICY,
    DECORATOR_POLICY,
    CannotFlattenError,
)
from cachekit._api.marshalling.graph import GraphDef, ValueTable
from cachekit._api.marshalling.leaked_tracers import LeakTracker
from cachekit._api.marshalling.results import ArgumentMutation, ArgumentsCopy, flatten_outputs
from cachekit._api.trace_result import TraceResult, make_jaxpr, substitute_callable_arrays
from cachekit._calls import CallInfo
from cachekit._errors import CachekitError
from cachekit._primitive import fallback_checks
from cachekit._reasons import FallbackError, FallbackKind, Reason
from cachekit._trace_cache import guards
from cachekit._trace_cache.guards import call_allowlist, recording
from cachekit._trace_cache.guards.undo_log import UndoLog, UndoRecord
from cachekit._trace_cache.manifests.constants import CallableLeafReference

enclosing_named_function = contextvars.ContextVar[object]("cachekit_named_caller", default=None)
"""The function of the innermost subfunction being traced, if `cachekit.split` created that one."""

_TRACER_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError

type ResultBuilder = Callable[[Sequence[jax.Array], ValueTable], object]
"""Builds the result of a call from the outputs of its jaxpr and the caller's argument table."""


class CallableCopyError(FallbackError):
    """Tracing a copy of a callable pytree failed. Tracing the original may still succeed."""


@dataclass(eq=False)
class InlineTraceRequired(Exception):
    """The function has been traced, but the call cannot be split.

    The handler must call either `evaluate_inline` or `rollback`.
    """

    reason: Reason
    jaxpr: Jaxpr
    closed_over: list[object]
    build_result: ResultBuilder
    rollback: Callable[[], None]

    def evaluate_inline(self, arguments: FlatArguments) -> object:
        consts = substitute_callable_arrays(self.closed_over, arguments.leaves)
        operands = arguments.leaves[arguments.signature.callable_leaf_count :]
        outputs = jaxpr_as_fun(self.jaxpr.with_consts(consts))(*operands)
        return self.build_result(outputs, arguments.table)


class FunctionTracer:
    """Runs the function's Python code once, to trace it.

    After `CannotSplitError` or `CallableCopyError`, the caller runs the function again. These are
    therefore raised only if this run provably had no irreversible side effect. Otherwise the error
    is a `CachekitError`.
    """

    def __init__(
        self,
        signature: StaticSignature,
        info: CallInfo,
        dependency_graph: guards.DependencyGraph,
        caller_arguments: FlatArguments | None = None,
    ) -> None:
        """`caller_arguments` is `None` if a lazy jaxpr is materialized after its call returned."""
        self._signature = signature
        self._info = info
        self._dependency_graph = dependency_graph
        self._caller_arguments = caller_arguments
        self.undo_log = UndoLog(dependency_graph)
        self._trace: object = None
        self._tainted_ids: set[int] = set()
        """The id of each object in `undo_log` that holds a leaked tracer or copied argument."""
        self._reversible_records: list[UndoRecord] = []
        """The records of `undo_log` in which every written value is such a leaked value."""
        self._leaf_references_by_id: dict[int, CallableLeafReference] = {}
        """A reference for each traced array of a callable pytree, by the tracer's id."""
        self._result_graphdef: GraphDef | None = None
        self._inline_fallback: tuple[Reason, ResultBuilder] | None = None

    def trace_function(self, avals: Sequence[jax.core.ShapedArray]) -> TraceResult:
        """Trace the function. `avals` are those of the callable's arrays, then the arguments'."""
        try:
            if self._signature.callable_leaf_count:
                jaxpr = self._trace_callable_pytree(avals)
            else:
                jaxpr = self._trace_to_jaxpr([], avals)
        except (CannotSplitError, CallableCopyError) as error:
            self._roll_back_for_rerun(error)
            raise
        finally:
            self._caller_arguments = self._trace = None
        if self._result_graphdef and (
            reason := fallback_checks.find_tracing_fallback_reason(jaxpr)
        ):
            self._inline_fallback = reason, self._result_graphdef.build_value
        if self._inline_fallback:
            reason, build_result = self._inline_fallback
            closed_over = self._replace_arrays_with_references(jaxpr.consts)
            raise InlineTraceRequired(
                reason, jaxpr, closed_over, build_result, self._remove_leaked_tracers
            )
        assert self._result_graphdef
        trace_result = TraceResult.from_jaxpr(
            self._move_numpy_data_to_device(jaxpr), self._info, self._result_graphdef.to_data()
        )
        closed_over = self._replace_arrays_with_references(trace_result.closed_over)
        return trace_result._replace(closed_over=closed_over)

    def _move_numpy_data_to_device(self, jaxpr: Jaxpr) -> Jaxpr:
        """Convert each constant that equals an untraced NumPy argument to a JAX array.

        Such an argument is data, which must be an operand and not be embedded in the program. The
        comparison only selects which constants become operands, so it cannot affect the result.
        """
        _, constants = self._signature.graphdef.list_classes_and_constants()
        numpy_arguments = [
            value
            for value in constants
            if type(value) is np.ndarray and value.dtype.kind in "biufc"
        ]
        if not numpy_arguments:
            return jaxpr

        def move_if_argument(value: Any) -> object:
            if isinstance(value, jax.Array):
                return value
            with np.errstate(all="ignore"):
                is_argument = any(
                    np.array_equal(argument.astype(value.dtype), value)
                    for argument in numpy_arguments
                    if argument.shape == np.shape(value)
                )
            return jax.numpy.array(value) if is_argument else value

        with jax.ensure_compile_time_eval():
            return jaxpr.with_consts(list(map(move_if_argument, jaxpr.consts)))

    def _replace_arrays_with_references(self, closed_over: Sequence[object]) -> list[object]:
        """Replace each array of the callable in `closed_over` with a `CallableLeafReference`."""
        return [self._leaf_references_by_id.get(id(value), value) for value in closed_over]

    def _remove_leaked_tracers(self) -> None:
        while self._reversible_records:
            self._reversible_records.pop().restore()

    def _roll_back_for_rerun(self, error: CannotSplitError | CallableCopyError) -> None:
        """Remove this run's tracers. Raise `CachekitError` if it had any other side effect."""
        effect = self._find_irreversible_effect()
        self._remove_leaked_tracers()
        if effect:
            reporter = self._info.reporter
            raise reporter.make_second_run_error(error.reason, effect) from error.__cause__

    def _find_irreversible_effect(self) -> str | None:
        """Describe a possible side effect of this run, apart from removable leaked tracers."""
        reversible_ids = {id(record.value) for record in self._reversible_records}
        location = (
            self.undo_log.find_unguarded_effect(reversible_ids)
            or self.undo_log.find_native_effect()
        )
        if location:
            return f"it changes {location}"
        for node in self._dependency_graph.nodes:
            is_compared = node.can_change and node.identity not in reversible_ids
            if is_compared and node.has_changed() and not node.has_only_filled_caches():
                return f"it changes {node.get_change_location()}"
        current_recording = recording.get_innermost_recording()
        if current_recording.output_effect:
            return f"it {current_recording.output_effect}"
        if current_recording.uncacheable_reason:
            return current_recording.uncacheable_reason
        for name in current_recording.unknown_callees:
            if not name.startswith("time."):  # Reading the clock has no side effect.
                return f"it calls {call_allowlist.format_function_name(name)}"
        if not current_recording.is_monitored:
            return "its calls cannot be monitored"
        return self._dependency_graph.uncacheable_reason

    def _trace_callable_pytree(self, avals: Sequence[jax.core.ShapedArray]) -> Jaxpr:
        """Trace inside an outer trace, so that the jaxpr closes over the callable's arrays."""
        inner_jaxprs = []

        def trace_inner(*arrays: jax.Array) -> None:
            self._leaf_references_by_id = {
                id(array): CallableLeafReference(index) for index, array in enumerate(arrays)
            }
            inner_jaxprs.append(self._trace_to_jaxpr(arrays, avals[len(arrays) :]))

        try:
            outer_jaxpr = jax.make_jaxpr(trace_inner)(*avals[: self._signature.callable_leaf_count])
        except CannotSplitError, CallableCopyError, CachekitError:
            raise
        except Exception as error:  # For example, it branches on one of its arrays.
            detail = f"with traced arrays, it raises {summarize_error(error)}."
            raise CallableCopyError(Reason(FallbackKind.TRACING_ERROR, detail)) from error
        jaxpr = inner_jaxprs[0]
        equations = _jax.iter_equations(jaxpr)
        callbacks = (eqn.params["callback"] for eqn in equations if "callback" in eqn.params)
        if outer_jaxpr.eqns or any(
            guards.contains_tracer(callback, depth=8) for callback in callbacks
        ):
            detail = "it needs the concrete values of its own arrays during tracing."
            raise CallableCopyError(Reason(FallbackKind.TRACING_ERROR, detail))
        return jaxpr

    def _trace_to_jaxpr(
        self, callable_leaves: Sequence[jax.Array], avals: Sequence[jax.core.ShapedArray]
    ) -> Jaxpr:
        def call_flat(*leaves: jax.Array) -> list[object]:
            self._trace = _jax.get_current_trace()
            try:
                arguments_copy = ArgumentsCopy(self._signature, [*callable_leaves, *leaves])
            except Exception as error:
                detail = f"copying its arguments raises {summarize_error(error)}."
                raise CannotSplitError(Reason(FallbackKind.UNSUPPORTED_ARGUMENT, detail)) from error
            try:
                result = self._call_function(arguments_copy)
            except Exception as error:
                return self._handle_error(error, arguments_copy)
            return self._flatten_outputs(result, arguments_copy)

        return make_jaxpr(call_flat, self._info.label.name, avals)

    def _call_function(self, arguments_copy: ArgumentsCopy) -> object:
        callable_pytree, args, kwargs = arguments_copy.arguments
        function = self._signature.rebuild_callable(callable_pytree)
        is_named = self._info.origin == "name"
        token = enclosing_named_function.set(function if is_named else None)
        try:
            return function(*args, **kwargs)
        finally:
            enclosing_named_function.reset(token)

    def _handle_error(self, error: Exception, arguments_copy: ArgumentsCopy) -> list[object]:
        """Re-raise the function's `error`, request a second run, or return the jaxpr's outputs."""
        mutations = arguments_copy.list_mutations()
        changed_records = self.undo_log.list_changed_records()
        leak_tracker = self._find_leaked_tracers(arguments_copy, changed_records)
        detail = f"traced separately, it raises {summarize_error(error)}."
        reason = Reason(FallbackKind.TRACING_ERROR, detail)
        # A plain call may have had concrete values where this run had tracers.
        has_callable_arrays = self._signature.callable_leaf_count > 0
        may_be_caused_by_split = self._info.origin == "name" or has_callable_arrays
        needs_fallback = may_be_caused_by_split or self._tainted_ids or mutations
        if isinstance(error, CachekitError) or not needs_fallback:
            raise error
        if isinstance(error, _TRACER_ERRORS) or not self._find_irreversible_effect():
            error_type = CallableCopyError if has_callable_arrays else CannotSplitError
            raise error_type(reason) from error
        # The function cannot run again. Apply this run's mutations in the caller, and then raise.
        self._check_copy_is_unobservable(arguments_copy, mutations, changed_records)
        return self._prepare_inline_fallback(reason, None, mutations, leak_tracker, error)

    def _make_leak_tracker(self, arguments_copy: ArgumentsCopy) -> LeakTracker:
        return LeakTracker(self._trace, arguments_copy.refs_by_id, self.undo_log.preexisting_ids)

    def _find_leaked_tracers(
        self, arguments_copy: ArgumentsCopy, changed_records: Sequence[UndoRecord]
    ) -> LeakTracker:
        """Scan `changed_records` for leaks, and set `_tainted_ids` and `_reversible_records`."""
        leak_tracker = self._make_leak_tracker(arguments_copy)
        self._tainted_ids = {
            id(record.value)
            for record in changed_records
            if leak_tracker.scan_for_leaks(record.value, record.list_new_children())
        }
        if self._tainted_ids:
            self._reversible_records = self.undo_log.list_reversible_records(
                lambda value: self._make_leak_tracker(arguments_copy).scan_for_leaks(None, [value])
            )
        return leak_tracker

    def _flatten_outputs(self, result: object, arguments_copy: ArgumentsCopy) -> list[object]:
        """Return the jaxpr's outputs, and set either `_result_graphdef` or `_inline_fallback`."""
        mutations = arguments_copy.list_mutations()
        changed_records = self.undo_log.list_changed_records()
        leak_tracker = self._find_leaked_tracers(arguments_copy, changed_records)
        self._check_copy_is_unobservable(arguments_copy, mutations, changed_records)
        for record in changed_records:
            if id(record.value) in self._tainted_ids:
                reason = self._make_leak_reason(record)
                return self._prepare_inline_fallback(reason, result, mutations, leak_tracker)
        is_implicit_split = self._info.is_implicit_split
        leaf_policy = ARRAYS_ONLY_POLICY if is_implicit_split else DECORATOR_POLICY
        try:
            outputs = flatten_outputs(
                result, mutations, arguments_copy, self.undo_log.preexisting_ids, leaf_policy
            )
        except CannotFlattenError as error:
            detail = f"it returns {error}."
        except Exception as error:
            detail = f"flattening its result raises {summarize_error(error)}."
        else:
            if self._make_leak_tracker(arguments_copy).scan_for_leaks(None, outputs.shared_values):
                detail = "it returns tracers inside static data."
            elif not outputs.rebuilt_ids.isdisjoint(leak_tracker.new_objects_by_id):
                detail = "it returns a new object that it also stores elsewhere."
            else:
                self._result_graphdef = outputs.graphdef
                return outputs.leaves
        reason = Reason(FallbackKind.UNSUPPORTED_RESULT, detail)
        return self._prepare_inline_fallback(reason, result, mutations, leak_tracker)

    def _check_copy_is_unobservable(
        self,
        arguments_copy: ArgumentsCopy,
        mutations: Sequence[ArgumentMutation],
        changed_records: Sequence[UndoRecord],
    ) -> None:
        """Raise `CannotSplitError` if the trace may be wrong because it ran on a copy."""
        if arguments_copy.has_mutated_derived_attribute():
            detail = "it changes a part of an argument that flattening leaves out."
            raise CannotSplitError(Reason(FallbackKind.ARGUMENT_MUTATION, detail))
        if arguments := self._caller_arguments:
            mutated_refs = [mutation.target for mutation in mutations]
            # These are the original arguments that the function mutated through an alias.
            mutated_refs += [
                arguments.copied_refs_by_id[id(record.value)]
                for record in changed_records
                if id(record.value) in arguments.copied_refs_by_id
            ]
            arguments.check_aliases(mutated_refs, self._dependency_graph)

    def _make_leak_reason(self, record: UndoRecord) -> Reason:
        if self._caller_arguments and self._caller_arguments.find_path(record.value):
            explanation = f"and a {type(record.value).__name__} is not a pytree"
            return self._caller_arguments.make_mutation_error(record.value, explanation).reason
        location = "its arguments" if record.location == "arguments" else record.location
        detail = f"a tracer or an argument leaked into {location}. Return the value instead."
        return Reason(FallbackKind.LEAKED_TRACER, detail)

    def _prepare_inline_fallback(
        self,
        reason: Reason,
        result: object,
        mutations: Sequence[ArgumentMutation],
        leak_tracker: LeakTracker,
        error: Exception | None = None,
    ) -> list[object]:
        """Set `_inline_fallback`, and return each reachable tracer as an output of the jaxpr.

        The fallback patches those tracers, applies `mutations`, and then raises `error` or returns
        `result`. If the tracers cannot be patched, raise `CannotSplitError` instead.
        """
        result_cell = [result]  # A mutable container, so that `result` itself can be replaced.
        roots: list[object] = [result_cell]
        roots += (mutation.items for mutation in mutations)
        roots += (mutation.attributes for mutation in mutations)
        leak_tracker.scan_for_leaks(None, roots)
        if leak_tracker.find_unpatchable_type() or jax.config.jax_check_tracer_leaks:
            raise CannotSplitError(reason)

        def build_result(values: Sequence[jax.Array], argument_table: ValueTable) -> object:
            leak_tracker.replace_tracers(values, argument_table)
            for mutation in mutations:
                mutation.apply(argument_table)
            if error is not None:
                raise error
            return result_cell[0]

        self._inline_fallback = reason, build_result
        return leak_tracker.tracers
