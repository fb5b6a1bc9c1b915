"""Restructures a program so that XLA compiles less of it, at first and after an edit.

In order, it rerolls unrolled loops, outlines repeated layers, and outlines large calls. Each is
decided by its own cost in one call, and from the program alone.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from cachekit._passes import call_tree, cost_model, large_calls, layers, repeats, rerolling
from cachekit._passes.regions import Outliner
from cachekit._passes.scope import Program, Scope, rewrite_scopes

MIN_EQUATION_COUNT = rerolling.CRITERIA.min_total_equations
# Each round finds the unrolled loops inside those that the previous round rerolled.
_MAX_REROLLED_DEPTH = 3


class PartitioningContext(NamedTuple):
    """What partitioning needs besides the jaxpr."""

    outliner: Outliner
    find_pattern_variables: Callable[[Jaxpr], Collection[Var]]
    """Returns the variables of a program whose producer XLA must see with a consumer."""
    donated: Sequence[bool]
    """Which inputs of the program are donated."""
    calling_modules: Sequence[str]
    """The modules on the stack that calls the program, outermost first."""


class PartitioningResult(NamedTuple):
    jaxpr: Jaxpr | None
    """The restructured program, or `None` if it is best left unchanged."""
    fixed_constant_code: frozenset[CodeType]
    """The large library functions in the program, whose constants need not be hoisted."""


def partition_jaxpr(jaxpr: Jaxpr, context: PartitioningContext) -> PartitioningResult:
    stage = _Stage(Program(jaxpr), context)
    fixed_constant_code = frozenset(
        call.code
        for call in call_tree.iter_calls(stage.root_calls)
        if call.equation_count >= large_calls.MIN_REGION_EQUATIONS and call.has_fixed_constants
    )
    for _ in range(_MAX_REROLLED_DEPTH):
        if (next_stage := stage.rewrite(stage.reroll_loops)) is stage:
            break
        stage = next_stage
    for is_backward in (False, True):
        stage = stage.rewrite(functools.partial(stage.outline_layers, is_backward=is_backward))
    program = stage.outline_large_calls(can_revive=True)
    if program is not stage.program and not _is_revived_code_small(stage.program, program, context):
        program = stage.outline_large_calls(can_revive=False)
    stage.program.scopes.clear()
    return PartitioningResult(
        None if program.jaxpr is jaxpr else program.jaxpr, fixed_constant_code
    )


class _Stage:
    """One version of the program, with the large calls that it contains."""

    def __init__(self, program: Program, context: PartitioningContext) -> None:
        self.program = program
        self._context = context
        self._plans: dict[tuple[Scope, bool], list[large_calls.LargeCall]] = {}
        self._find_pattern_variables = functools.cache(
            functools.partial(context.find_pattern_variables, program.jaxpr)
        )

    def rewrite(self, rewrite_scope: Callable[[Scope], Sequence[JaxprEqn]]) -> _Stage:
        program = rewrite_scopes(self.program, rewrite_scope, MIN_EQUATION_COUNT)
        if program is self.program:
            return self
        self.program.scopes.clear()  # This breaks a reference cycle, which holds the jaxpr.
        return _Stage(program, self._context)

    def reroll_loops(self, scope: Scope) -> Sequence[JaxprEqn]:
        is_eligible = functools.partial(self._is_outside_large_calls, scope)
        return rerolling.reroll_loops(scope, is_eligible, self._find_pattern_variables)

    def outline_layers(self, scope: Scope, *, is_backward: bool) -> Sequence[JaxprEqn]:
        def is_eligible(instances: Sequence[range]) -> bool:
            return self._is_outside_large_calls(scope, instances) and not self._wraps_large_calls(
                scope, instances[len(instances) // 2]
            )

        outliner = self._context.outliner
        return layers.outline_layers(scope, is_eligible, outliner, is_backward=is_backward)

    def outline_large_calls(self, can_revive: bool) -> Program:
        def outline_scope(scope: Scope) -> Sequence[JaxprEqn]:
            plans = self._plan_calls(scope, can_revive)
            return large_calls.outline_calls(scope, plans, self._context.outliner)

        return rewrite_scopes(self.program, outline_scope, MIN_EQUATION_COUNT)

    @functools.cached_property
    def root_calls(self) -> list[call_tree.CallTreeNode]:
        return call_tree.build_call_tree(self.program.jaxpr)

    @functools.cached_property
    def _proposals(self) -> dict[Jaxpr, list[large_calls.ProposedCall]]:
        """The disjoint proposed calls in each jaxpr."""
        proposals: dict[Jaxpr, list[large_calls.ProposedCall]] = collections.defaultdict(list)
        for proposal in large_calls.propose_calls(self.root_calls, self._context.calling_modules):
            call = proposal.call
            # A jaxpr with two call sites has proposals from each.
            siblings = proposals[call.jaxpr]
            if not siblings or siblings[-1].call.stop <= call.start:
                siblings.append(proposal)
        return proposals

    def _plan_calls(self, scope: Scope, can_revive: bool = True) -> list[large_calls.LargeCall]:
        if (scope, can_revive) not in self._plans:
            proposals = self._proposals.get(scope.jaxpr, ())
            self._plans[scope, can_revive] = large_calls.plan_calls(scope, proposals, can_revive)
        return self._plans[scope, can_revive]

    def _is_outside_large_calls(self, scope: Scope, instances: Sequence[range]) -> bool:
        """Return whether the repeat is no minor part of a large call.

        Rewriting such a part gains little, and would make the call's key depend on its caller.
        """
        bounds = repeats.get_bounds(instances)
        size = scope.count_equations(bounds)
        while True:
            for call, _ in self._plan_calls(scope):
                if call.equation_count > 2 * size and _intersect_ranges(call.bounds, bounds):
                    return False
            if scope.parent is None:
                return True
            scope, index = scope.parent
            bounds = range(index, index + 1)

    def _wraps_large_calls(self, scope: Scope, instance: range) -> bool:
        """Return whether `instance` is large calls with a little other code, such as a reward."""
        overlaps = (_intersect_ranges(x.call.bounds, instance) for x in self._plan_calls(scope))
        covered_count = sum(scope.count_equations(overlap) for overlap in overlaps)
        return covered_count < scope.count_equations(instance) <= 2 * covered_count


def _intersect_ranges(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _is_revived_code_small(before: Program, after: Program, context: PartitioningContext) -> bool:
    """Return whether the code that is live only in `after` is known to cost almost nothing."""
    old = cost_model.estimate_jaxpr_work(before.pruned)
    new = cost_model.estimate_jaxpr_work(after.pruned)
    donated = itertools.compress(before.jaxpr.invars, context.donated)
    return (
        new.unknown_count <= old.unknown_count
        and cost_model.is_overhead_small(2 * (new.known_max_ns - old.known_max_ns), old.min_ns)
        and cost_model.is_memory_small(new.value_bytes - old.value_bytes, before.interface_bytes)
        and all(x in before.live_variables or x not in after.live_variables for x in donated)
    )
