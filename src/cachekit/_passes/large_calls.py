"""Outlines the large calls that an edit is unlikely to change, such as a physics step or a solver.

The call tree proposes them. A module's identity decides, and never where it is installed. The
*script* is the outermost module that both calls the program and has code in it. A *loss* is a
function that returns only scalars. Both are expected to be edited, so a call qualifies if it leaves
their module or enters another package. So does a nested `jit`, and a plain function inside a
method, whose object holds settings such as a reward's weight.

**Why keys are stable.** The results that the caller uses change with each edit, and a jaxpr does
not record what a function returned. So a region returns all that the function may have returned:
the values that nothing inside it reads, and those that pass between its stages, such as the fields
of a simulator's state. It omits them if they are too expensive to compute or to copy.
"""

import collections
import functools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from cachekit import _jax
from cachekit._jax import filter_variables
from cachekit._passes import cost_model, regions
from cachekit._passes.call_tree import CallTreeNode, iter_calls
from cachekit._passes.scope import Scope, replace_ranges

# XLA compiles an equation in about a millisecond, and an entry takes about 0.1 s to find and load.
MIN_REGION_EQUATIONS = 500
# One extra result per this many equations costs under a percent of their run time.
_EQUATIONS_PER_EXTRA_RESULT = 100
# Up to this many results are negligible, whatever the size of the region.
_NEGLIGIBLE_RESULT_COUNT = 8
# If a smaller fraction of a call survives DCE, compiling its dead code takes too long.
_MIN_LIVE_FRACTION = 0.7
# The calls of a scope share this fraction of the time of its other code, which runs as often as
# they do. It pays for a call that compiles slowly and does little work, such as an optimizer's.
_SCOPE_OVERHEAD_FRACTION = 0.03
# The results that a caller may not read take at most this fraction of a call's time.
_OPTIONAL_RESULT_FRACTION = 0.07


class ProposedCall(NamedTuple):
    call: CallTreeNode
    calls_script: bool


class LargeCall(NamedTuple):
    """A call that is profitable to outline."""

    call: CallTreeNode
    results: list[Var]


def propose_calls(
    roots: Sequence[CallTreeNode], calling_modules: Sequence[str]
) -> list[ProposedCall]:
    """Return the disjoint calls among `roots` and their descendants that an edit will not change.

    Args:
        roots: The roots of the call tree.
        calling_modules: The modules on the stack that calls the program, outermost first.
    """
    proposer = _CallProposer(roots, calling_modules)
    return [call for root in roots for call in proposer.propose(root, None)]


class _CallProposer:
    def __init__(self, roots: Sequence[CallTreeNode], calling_modules: Sequence[str]) -> None:
        self._modules_by_file = {
            vars(module).get("__file__"): name
            for name, module in sys.modules.copy().items()
            if type(module) is ModuleType and module is not sys.modules.get("__main__")
        }
        calls = list(iter_calls(roots))
        call_counts = collections.Counter(map(self._get_module, calls))
        self._script = next(filter(call_counts.get, ["__main__", *calling_modules]), None)
        self._script_call_count = call_counts[self._script or ""]
        self._loss_codes = {
            call.code
            for call in calls
            if call.equation_count >= MIN_REGION_EQUATIONS / 4 and _returns_only_scalars(call)
        }

    def propose(
        self, call: CallTreeNode, parent: CallTreeNode | None, replaces_parent: bool = False
    ) -> list[ProposedCall]:
        """`replaces_parent` is true if `parent` qualifies, but cannot be outlined."""
        if call.equation_count < MIN_REGION_EQUATIONS:
            return []
        inner = [proposal for child in call.children for proposal in self.propose(child, call)]
        if not (
            self._is_candidate(call, parent) or (replaces_parent and not self._is_edited(call))
        ):
            return inner
        # A callee is edited less often than its caller, unless it is a detail of the same library.
        separable = (x.call for x in inner if self._is_separable(x, call))
        if 2 * sum(x.equation_count for x in separable) >= call.equation_count:
            return inner
        script_call_count = sum(self._get_module(x) == self._script for x in iter_calls([call]))
        if script_call_count == self._script_call_count:  # No edit is outside the call.
            return inner
        if regions.can_outline(call.jaxpr, call.bounds):
            return [ProposedCall(call, bool(script_call_count))]
        return inner or [x for child in call.children for x in self.propose(child, call, True)]

    def _is_candidate(self, call: CallTreeNode, parent: CallTreeNode | None) -> bool:
        if parent is None or call.code in self._loss_codes:
            return False
        if call.is_nested_jit:
            return True
        if self._is_edited(call):
            return False
        if self._is_edited(parent):
            return self._get_module(call) != self._get_module(parent)
        return self._get_package(call) != self._get_package(parent) or (
            parent.is_method and call.is_plain_function
        )

    def _is_edited(self, call: CallTreeNode) -> bool:
        """Return whether `call` is the script's or a loss, or only wraps such a call."""
        return (
            self._get_module(call) == self._script
            or call.code in self._loss_codes
            or any(map(self._is_edited, call.dominant_children))
        )

    def _is_separable(self, inner: ProposedCall, call: CallTreeNode) -> bool:
        if self._get_module(call) == self._script:
            return True
        if call.is_or_wraps_method and inner.call.is_plain_function and not inner.calls_script:
            return True
        return self._get_package(call) not in map(self._get_package, iter_calls([inner.call]))

    def _get_module(self, call: CallTreeNode) -> str:
        """Return the module of the function. A notebook's cells are part of `__main__`."""
        return self._modules_by_file.get(call.code.co_filename, "__main__")

    def _get_package(self, call: CallTreeNode) -> str:
        return self._get_module(call).partition(".")[0]


def _returns_only_scalars(call: CallTreeNode) -> bool:
    """Return whether `call` is a forward pass, and the later forward code reads only scalars."""
    jaxpr = call.jaxpr
    if _jax.is_transposed(jaxpr.eqns[call.stop - 1]):
        return False
    # Under `grad`, the outputs of a body are its results followed by its residuals.
    outputs = jaxpr.outvars[:1] if call.is_nested_jit else jaxpr.outvars
    later_eqns = (eqn for eqn in jaxpr.eqns[call.stop :] if not _jax.is_transposed(eqn))
    arrays = {var for eqn in call.eqns for var in eqn.outvars if getattr(var.aval, "shape", ())}
    return arrays.isdisjoint(filter_variables(outputs)) and all(
        arrays.isdisjoint(filter_variables(eqn.invars)) for eqn in later_eqns
    )


def plan_calls(
    scope: Scope, proposals: Sequence[ProposedCall], can_revive: bool
) -> list[LargeCall]:
    """Return the profitable calls among `proposals`, each with as many results as it can afford.

    Args:
        scope: The scope that contains the calls.
        proposals: The calls.
        can_revive: Whether a call may return a result that JAX would not compute.
    """
    if not proposals:
        return []
    scope_ns = scope.estimate_min_ns(range(len(scope.jaxpr.eqns)))
    other_ns = scope_ns - sum(scope.estimate_min_ns(x.call.bounds) for x in proposals)
    allowance_ns = _SCOPE_OVERHEAD_FRACTION * other_ns / len(proposals)
    plans = (_plan_call(scope, proposal, can_revive, allowance_ns) for proposal in proposals)
    return list(filter(None, plans))


def _plan_call(
    scope: Scope, proposal: ProposedCall, can_revive: bool, allowance_ns: float
) -> LargeCall | None:
    call = proposal.call
    live = scope.program.live_variables
    defined = dict.fromkeys(var for eqn in call.eqns for var in eqn.outvars)
    live_indices = [index for index in call.bounds if scope.is_live[index]]
    live_equation_count = sum(scope.count_equations(range(i, i + 1)) for i in live_indices)
    if live_equation_count < MIN_REGION_EQUATIONS:
        return None
    work_ns = scope.estimate_min_ns(live_indices)
    required = {var for var in defined if scope.is_live_at(var, call.stop)}
    returned = {var for var in defined if scope.last_uses.get(var, -1) >= call.stop}
    if not proposal.calls_script:
        inferred = _infer_return_values(call)
        # A caller that uses over a third of them forwards the whole result, as a loop does.
        if len(returned) <= max(len(inferred) / 3, _NEGLIGIBLE_RESULT_COUNT):
            returned |= inferred
    returned = _select_affordable_results(call, returned) | required
    result_sets = [(returned & live) | required, required]
    if can_revive and live_equation_count >= _MIN_LIVE_FRACTION * call.equation_count:
        result_sets.insert(0, returned)
    unshared_ns = functools.cache(lambda: scope.estimate_unshared_ns(live_indices, call.bounds))
    for results in result_sets:
        operands = [
            var
            for var in _list_inputs(_slice_equations(call.eqns, results))
            if var not in scope.constants
        ]
        varying = [*(var for var in operands if var not in scope.loop_invariants), *results]
        invariants = [var for var in operands if var in scope.loop_invariants]
        overhead_ns = cost_model.estimate_boundary_ns(varying, invariants) - allowance_ns
        extra_bytes = cost_model.count_total_bytes(results)
        if (
            cost_model.is_overhead_small(overhead_ns, work_ns)
            and cost_model.is_memory_small(extra_bytes, scope.program.interface_bytes)
            and cost_model.is_overhead_small(overhead_ns + unshared_ns(), work_ns)
        ):
            return LargeCall(call, [var for var in defined if var in results])
    return None


def _select_affordable_results(call: CallTreeNode, candidates: set[Var]) -> set[Var]:
    """Return the smallest `candidates`, as many as `call` can return for a caller that reads none.

    The choice does not depend on which of them the caller reads.
    """
    budget_ns = _OPTIONAL_RESULT_FRACTION * cost_model.estimate_work(call.eqns).min_ns
    ordered = (var for eqn in call.eqns for var in eqn.outvars if var in candidates)
    costs = {var: cost_model.estimate_optional_result_ns(var) for var in ordered}
    selected = set()
    for var in sorted(costs, key=costs.__getitem__):
        budget_ns -= costs[var]
        if budget_ns < 0:
            break
        selected.add(var)
    return selected


def outline_calls(
    scope: Scope, large_calls: Sequence[LargeCall], outliner: regions.Outliner
) -> Sequence[JaxprEqn]:
    """Return the equations of `scope`, with a call through a boundary for each of `large_calls`."""
    if not large_calls or not outliner.is_supported(scope):
        return scope.jaxpr.eqns
    replacements = []
    for call, results in large_calls:
        eqns = _slice_equations(call.eqns, set(results))
        inputs = _list_inputs(eqns)
        operands = [var for var in inputs if var not in scope.constants]
        embedded = {var: scope.constants[var] for var in inputs if var in scope.constants}
        region = regions.Region(
            _jax.make_jaxpr_from_equations(eqns, operands, results, scope.jaxpr, embedded),
            call.display_code,
            _jax.is_transposed(call.eqns[0]),
            [var in scope.loop_invariants for var in operands],
            call.has_fixed_constants,
        )
        make_call = outliner.register_region(region)
        replacements.append((call.bounds, [make_call(operands, results, call.eqns[0])]))
    return replace_ranges(scope.jaxpr.eqns, scope.jaxpr.outvars, replacements)


def _slice_equations(eqns: Sequence[JaxprEqn], results: set[Var]) -> list[JaxprEqn]:
    """Return the subset of `eqns` on which `results` depend."""
    needed = set(results)
    subset = []
    for eqn in reversed(eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(filter_variables(eqn.invars))
            subset.append(eqn)
    return subset[::-1]


def _list_inputs(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """Return the variables that `eqns` read and do not define, in order of first use."""
    defined = {var for eqn in eqns for var in eqn.outvars}
    read = dict.fromkeys(var for eqn in eqns for var in filter_variables(eqn.invars))
    return [var for var in read if var not in defined]


def _infer_return_values(call: CallTreeNode) -> set[Var]:
    """Return the variables that the Python function of `call` may have returned.

    Those are the variables that it never reads, and then, up to a limit, those that pass between
    its nested calls, from the outermost level inwards.
    """
    # For each index i, the depth of the innermost call that contains equations i - 1 and i.
    depths = np.zeros(len(call.eqns), int)
    level = [call]
    depth = 0
    while level := [
        child for parent in level for child in parent.children if child.jaxpr is call.jaxpr
    ]:
        depth += 1
        for stage in level:
            depths[stage.start - call.start + 1 : stage.stop - call.start] = depth
    eqns = call.eqns
    last_uses = {
        var: index for index, eqn in enumerate(eqns) for var in _jax.filter_variables(eqn.invars)
    }
    # Group the variables by the minimum depth within their live range, or -1 if they are unused.
    variables_by_depth = collections.defaultdict(set)
    for index, eqn in enumerate(eqns):
        for var in eqn.outvars:
            if not isinstance(var, _jax.DropVar):
                min_depth = depths[index + 1 : last_uses[var] + 1].min() if var in last_uses else -1
                variables_by_depth[min_depth].add(var)
    returned = variables_by_depth.pop(-1, set())
    max_count = max(call.equation_count / _EQUATIONS_PER_EXTRA_RESULT, _NEGLIGIBLE_RESULT_COUNT)
    for _, variables in sorted(variables_by_depth.items()):
        if len(returned) + len(variables) > max_count:
            break
        returned |= variables
    return returned
