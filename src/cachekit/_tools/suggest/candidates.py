"""Finds names for the calls that `cachekit run` would outline, and estimates their savings.

Splitting by name saves more than automatic partitioning, because it can also skip the trace. A
candidate's *role* says why it is suggested. The calls that would be outlined have the role "large".
Two other roles cover the remainder of a program: "called back", for a small user function that a
library's loop calls, and "whole program".
"""

import collections
import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cachekit import _jax
from cachekit._api import library_support
from cachekit._passes.call_tree import CallTreeNode, iter_calls
from cachekit._passes.large_calls import MIN_REGION_EQUATIONS
from cachekit._tools.suggest.function_names import CandidateFunction, find_jitted_name
from cachekit._tools.suggest.report import Suggestion, Suggestions
from cachekit._tools.suggest.selection import select_regions

# Tracing this many operations takes about a second.
_SLOW_TRACE_OPERATION_COUNT = 2000
# A call's overhead is the run time of about ten small operations, which is 10% of this count.
_MIN_OPERATIONS_PER_CALL = 100
_MIN_OPERATION_FRACTION = 0.05
_FALLBACK_REASON_BY_EFFECT = {
    _jax.NamedAxisEffect: "it refers to the other devices of a mesh.",
    _jax.JaxprInputEffect: "it uses a mutable Ref.",
}


@dataclass(eq=False)
class ProgramProfile:
    operation_count: int
    calls: Sequence[CallTreeNode]
    functions: dict[int, CandidateFunction]
    """The called functions, by the `id` of their code."""
    per_device_jaxpr_ids: set[int] | None
    """For a sharded program, the `id` of each per-device jaxpr in it. Otherwise `None`."""
    tracing_seconds: float
    total_seconds: float
    """The time that it took to trace, lower and compile."""

    def get_function(self, call: CallTreeNode) -> CandidateFunction:
        return self.functions[id(call.code)]


class _CandidateCall(NamedTuple):
    """One call of a candidate function, and the time that splitting it would save."""

    program: ProgramProfile
    call: CallTreeNode
    seconds_saved: float


type _CandidateCallGroups = dict[tuple[CandidateFunction, str], list[_CandidateCall]]
"""Candidate calls, by function and role."""


def compute_suggestions(programs: Sequence[ProgramProfile]) -> Suggestions:
    """Select the functions to split in `programs`."""
    total_operations = sum(program.operation_count for program in programs)
    fallback_reasons: dict[CandidateFunction, str] = {}
    while True:
        groups: _CandidateCallGroups = collections.defaultdict(list)
        for program in programs:
            for function, role, candidate in _iter_candidate_calls(program, fallback_reasons):
                groups[function, role].append(candidate)
        # A later call can rule out a function that was selected for an earlier call.
        if not any(function in fallback_reasons for function, _ in groups):
            break
    accepted = {}
    for (function, role), candidates in groups.items():
        suggestion = _make_suggestion(function, role, candidates, total_operations)
        if suggestion.share >= _MIN_OPERATION_FRACTION or role != "large":
            accepted[suggestion.name] = suggestion
    rejected = {
        str(function.name): f"would be inlined: {reason}"
        for function, reason in fallback_reasons.items()
    }
    if any(
        function.module.startswith(library_support.WARP_MODULE_PREFIX)
        for program in programs
        for function in program.functions.values()
    ):
        rejected["mujoco.mjx"] = f"would be inlined: {library_support.WARP_FALLBACK_REASON}"
    ranked = sorted(accepted.values(), key=lambda item: (-item.operations, item.name))
    return Suggestions(
        functions=ranked,
        left_out=rejected,
        programs=len(programs),
        operations=total_operations,
        seconds=sum(program.total_seconds for program in programs),
        dynamic_constants=any(suggestion.role == "whole program" for suggestion in ranked),
    )


def _iter_candidate_calls(
    program: ProgramProfile, fallback_reasons: dict[CandidateFunction, str]
) -> Iterator[tuple[CandidateFunction, str, _CandidateCall]]:
    """Yield the function, role and call of each candidate.

    Add each function that would be inlined to `fallback_reasons`, and skip those that it has.
    """
    outermost_code_ids = {
        id(call.code)
        for call in _iter_user_calls(program, program.calls)
        if not _is_inside_library_call(call, program)
    }
    stateful_call_ids = {
        id(child)
        for call in iter_calls(program.calls)
        if program.get_function(call).has_implicit_state
        for child in call.children
    }
    call_counts = collections.Counter(id(call.code) for call in iter_calls(program.calls))
    loops_by_iteration_id = {
        id(iteration): call for call in iter_calls(program.calls) for iteration in call.iterations
    }

    def can_split(call: CallTreeNode) -> bool:
        function = program.get_function(call)
        if not function.name or function.has_implicit_state or id(call.code) in outermost_code_ids:
            return False
        loop = loops_by_iteration_id.get(id(call))
        # If one named user function is most of an iteration, split that function instead.
        if loop and any(
            child.equation_count > call.equation_count / 2
            and not child.package
            and program.get_function(child).name
            for child in loop.children
        ):
            return False
        if not loop and call_counts[id(call.code)] <= 2 and _may_be_merged_loop_calls(call):
            return False
        if fallback_reason := _find_fallback_reason(program, call):
            fallback_reasons[function] = fallback_reason
        return id(loop or call) not in stateful_call_ids and function not in fallback_reasons

    split_code_ids = {id(region.call.code) for region in select_regions(program.calls, can_split)}
    selected_calls = [*_iter_outermost_calls(program.calls, split_code_ids)]
    for call in selected_calls:
        candidate = _CandidateCall(
            program, call, program.total_seconds * call.equation_count / program.operation_count
        )
        yield program.get_function(call), "large", candidate
    remaining_fraction = (
        1 - sum(call.equation_count for call in selected_calls) / program.operation_count
    )
    for loop in _iter_library_calls_with_callbacks(program.calls, split_code_ids):
        callbacks = [*_iter_user_calls(program, loop.children)]
        library_operations = loop.equation_count - sum(call.equation_count for call in callbacks)
        if library_operations >= max(
            MIN_REGION_EQUATIONS, _MIN_OPERATIONS_PER_CALL * len(callbacks)
        ):
            for call in filter(can_split, callbacks):
                candidate = _CandidateCall(
                    program, call, program.total_seconds * remaining_fraction / len(callbacks)
                )
                yield program.get_function(call), "called back", candidate
    seconds = program.tracing_seconds * remaining_fraction
    if len(outermost_code_ids) == 1 and (
        program.operation_count * remaining_fraction >= _SLOW_TRACE_OPERATION_COUNT or seconds >= 1
    ):
        call = next(
            call for call in iter_calls(program.calls) if id(call.code) in outermost_code_ids
        )
        if name := find_jitted_name(program.get_function(call)):
            root = replace(program.get_function(call), name=name, is_root=True)
            remainder = replace(
                call, equation_count=round(program.operation_count * remaining_fraction)
            )
            yield root, "whole program", _CandidateCall(program, remainder, seconds)


def _iter_outermost_calls(
    calls: Sequence[CallTreeNode], code_ids: set[int]
) -> Iterator[CallTreeNode]:
    for call in calls:
        if id(call.code) in code_ids:
            yield call
        else:
            yield from _iter_outermost_calls(call.children, code_ids)


def _may_be_merged_loop_calls(call: CallTreeNode) -> bool:
    """Return whether `call` may be many small calls in a loop, merged by the call tree."""
    repeats_one_primitive = len({eqn.primitive for eqn in call.eqns}) == 1 and len(call.eqns) > 1
    if not call.call_site or not (
        repeats_one_primitive
        or len(call.iterations) * _MIN_OPERATIONS_PER_CALL > call.equation_count
    ):
        return False
    backward_jumps = (
        instruction
        for instruction in dis.get_instructions(call.call_site[0])
        if "JUMP_BACKWARD" in instruction.opname
    )
    return any(
        jump.argval <= call.call_site[1] < jump.offset
        for jump in backward_jumps
        if "NO_INT" not in jump.opname
    )


def _iter_user_calls(
    program: ProgramProfile, calls: Sequence[CallTreeNode]
) -> Iterator[CallTreeNode]:
    """Yield the outermost calls of user code, except those that use a library's implicit state."""
    for call in calls:
        if not call.package:
            yield call
        elif not program.get_function(call).has_implicit_state:
            yield from _iter_user_calls(program, call.children)


def _is_inside_library_call(call: CallTreeNode, program: ProgramProfile) -> bool:
    """Return whether `call` is nested in a library call that does most of the work."""
    library_calls = (
        outer
        for outer in iter_calls(program.calls)
        if outer.package and outer.equation_count - call.equation_count >= MIN_REGION_EQUATIONS
    )
    return any(
        call in iter_calls(outer.children)
        and outer.equation_count > 2 * _count_user_operations(outer)
        for outer in library_calls
    )


def _count_user_operations(call: CallTreeNode) -> int:
    return sum(
        _count_user_operations(child) if child.package else child.equation_count
        for child in call.children
    )


def _iter_library_calls_with_callbacks(
    calls: Sequence[CallTreeNode], split_code_ids: set[int]
) -> Iterator[CallTreeNode]:
    """Yield the outermost library calls that call user code and contain no split function."""
    for call in calls:
        if call.package and split_code_ids.isdisjoint(
            id(nested.code) for nested in iter_calls([call])
        ):
            if call.has_user_callee:
                yield call
        elif id(call.code) not in split_code_ids:
            yield from _iter_library_calls_with_callbacks(call.children, split_code_ids)


def _find_fallback_reason(program: ProgramProfile, call: CallTreeNode) -> str | None:
    if (
        program.per_device_jaxpr_ids is not None
        and id(call.jaxpr) not in program.per_device_jaxpr_ids
    ):
        return "the compiler shards its caller over several devices."
    effect_types = {type(effect) for eqn in call.eqns for effect in eqn.effects}
    reasons = (
        reason
        for cls, reason in _FALLBACK_REASON_BY_EFFECT.items()
        for effect_type in effect_types
        if issubclass(effect_type, cls)
    )
    return program.get_function(call).fallback_reason or next(reasons, None)


def _make_suggestion(
    function: CandidateFunction,
    role: str,
    candidates: Sequence[_CandidateCall],
    total_operations: int,
) -> Suggestion:
    operations = sum(candidate.call.equation_count for candidate in candidates)
    return Suggestion(
        name=str(function.name),
        operations=operations,
        share=operations / total_operations,
        programs=len({candidate.program for candidate in candidates}),
        seconds_saved=sum(candidate.seconds_saved for candidate in candidates),
        is_yours=function.is_user_defined,
        compiles_again_after=_list_recompile_triggers(function, candidates),
        role=role,
    )


def _list_recompile_triggers(
    function: CandidateFunction, candidates: Sequence[_CandidateCall]
) -> list[str]:
    if function.is_root:
        return [
            "an edit of it or of what it calls",
            "a new shape or static value among its arguments",
        ]
    callees = (
        callee.code.co_qualname
        for candidate in candidates
        for callee in _iter_user_calls(candidate.program, candidate.call.children)
    )
    local_prefix = f"{function.code.co_qualname}.<locals>."
    external_callees = (name for name in callees if not name.startswith(local_prefix))
    names = list(dict.fromkeys(name.rpartition("<locals>.")[2] for name in external_callees))
    triggers = []
    if function.is_user_defined:
        triggers.append("an edit of it")
    if names:
        overflow = f" or {len(names) - 3} more" if len(names) > 3 else ""
        triggers.append(f"an edit of your {', '.join(names[:3])}{overflow}, which it calls")
    if function.is_method:
        triggers.append("a new setting in its object")
    return [*triggers, "a new shape or Python number among its arguments"]
