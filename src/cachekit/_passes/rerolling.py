"""Rerolls an unrolled loop into a `scan`, whose body XLA compiles once.

That needs no boundary, so it applies on any backend and under any sharding. Each input of the
loop's template is *invariant*, is *carried* from the previous iteration, or is *stacked* from
values that precede the loop. The results of an iteration that later code reads are stacked too.

**Why results are preserved.** The loop runs the same operations on the same values, as derived in
templates.py. XLA no longer fuses across iterations, which changes rounding. It also no longer sees
that an initial carry is zero, so `0 + -0` is `+0`, as it is without `jit`. A value whose producer
XLA must see is recomputed in the body, and if that is impossible the loop stays unrolled.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import closed_call_p

from cachekit import _jax
from cachekit._jax import constant_passing, filter_variables
from cachekit._passes import cost_model, repeats, templates
from cachekit._passes.convolution_layout import canonicalize_convolutions
from cachekit._passes.scope import Scope, replace_ranges
from cachekit._passes.signatures import get_atom_key
from cachekit._passes.templates import Template
from cachekit._substitution import substitute_variables

CRITERIA = repeats.RepeatCriteria(
    min_instance_equations=20, min_instance_count=3, min_total_equations=300
)
# An iteration may stack this much, or twice its state. More indicates a layer with weights.
_SMALL_STACKED_BYTES = 64 << 10


class _Loop(NamedTuple):
    """The roles of the variables of a template."""

    varying_offsets: list[int]
    """The equations of the body. The others are invariant, and run once before the loop."""
    invariants: list[Var]
    carries: dict[Var, Var]
    """For each carried input, the variable that it equals at the end of an iteration."""
    stacked_inputs: list[Var]
    stacked_results: list[Var]


def reroll_loops(
    scope: Scope,
    is_eligible: Callable[[Sequence[range]], bool],
    find_pattern_variables: Callable[[], Collection[Var]],
) -> Sequence[JaxprEqn]:
    """Return the equations of `scope`, with a `scan` for each loop that is profitable to reroll.

    Args:
        scope: The equations.
        is_eligible: Returns whether the given iterations may be rerolled.
        find_pattern_variables: Returns the variables whose producer XLA must see with a consumer.
    """

    def try_reroll(instances: list[range]) -> tuple[range, list[JaxprEqn]] | None:
        template = templates.build_template(scope, instances) if is_eligible(instances) else None
        loop = template and _classify_variables(template)
        if not (template and loop and _is_profitable(template, loop)):
            return None
        eqns = _build_loop(template, loop, find_pattern_variables())
        return (repeats.get_bounds(instances), eqns) if eqns else None

    replacements = repeats.select_repeats(scope, CRITERIA, try_reroll)
    return replace_ranges(scope.jaxpr.eqns, scope.jaxpr.outvars, replacements)


def _classify_variables(template: Template) -> _Loop | None:
    """Return the role of each variable, or `None` if an input has none."""
    scope = template.scope
    bounds = repeats.get_bounds(template.instances)
    invariants = dict.fromkeys(filter(template.is_invariant, template.atoms))
    variables_by_history = {
        tuple(map(get_atom_key, atoms[:-1])): var for var, atoms in template.atoms.items()
    }
    carries = {}
    stacked_inputs = []
    for var in template.inputs:
        atoms = template.atoms[var]
        if var in invariants:
            continue
        if all(scope.definitions.get(x, -1) < bounds.start for x in filter_variables(atoms)):
            stacked_inputs.append(var)
        elif source := variables_by_history.get(tuple(map(get_atom_key, atoms[1:]))):
            carries[var] = source
        else:
            return None
    offsets = [i for i, eqn in enumerate(template.eqns) if eqn.outvars[0] not in invariants]
    sources = set(carries.values())
    stacked_results = []
    for var in (var for offset in offsets for var in template.eqns[offset].outvars):
        # The final carry provides the last value of a source.
        atoms = template.atoms[var][:-1] if var in sources else template.atoms[var]
        if any(scope.last_uses.get(x, -1) >= bounds.stop for x in filter_variables(atoms)):
            stacked_results.append(var)
    read = {var for i in offsets for var in filter_variables(template.eqns[i].invars)} | sources
    return _Loop(
        offsets, [x for x in invariants if x in read], carries, stacked_inputs, stacked_results
    )


def _is_profitable(template: Template, loop: _Loop) -> bool:
    scope = template.scope
    stop = template.instances[-1].stop
    carries = list(filter(template.is_live, loop.carries))
    stacked = list(filter(template.is_live, loop.stacked_inputs))
    stacked += (
        var
        for var in loop.stacked_results
        if any(scope.is_live_at(x, stop) for x in filter_variables(template.atoms[var]))
    )
    # XLA runs independent iterations concurrently. A PRNG key or a counter does not order them.
    dependent = {var for var in carries if _is_state(var.aval)}
    work_ns = 0.0
    for offset in loop.varying_offsets:
        eqn = template.eqns[offset]
        if offset in template.works and not dependent.isdisjoint(filter_variables(eqn.invars)):
            dependent.update(eqn.outvars)
            work_ns += template.works[offset].min_ns
    total_ns = sum(template.works[i].min_ns for i in loop.varying_offsets if i in template.works)
    overhead_ns = cost_model.estimate_iteration_ns(carries, stacked)
    stacked_bytes = cost_model.count_total_bytes(stacked)
    return (
        0 < total_ns <= 2 * work_ns
        and stacked_bytes <= max(_SMALL_STACKED_BYTES, 2 * cost_model.count_total_bytes(carries))
        and cost_model.is_overhead_small(overhead_ns, total_ns)
        and cost_model.is_memory_small(
            len(template.instances) * stacked_bytes, scope.program.interface_bytes
        )
        and cost_model.is_overhead_small(
            overhead_ns + template.estimate_extra_ns(loop.varying_offsets), total_ns
        )
    )


def _is_state(aval: Any) -> bool:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key) or aval.dtype == np.uint32
    return jnp.issubdtype(aval.dtype, jnp.inexact) or bool(aval.shape and not is_key)


def _build_loop(
    template: Template, loop: _Loop, pattern_variables: Collection[Var]
) -> list[JaxprEqn] | None:
    """Return the equations that replace all instances, or `None` if a pattern would be split."""
    scope = template.scope
    atoms = template.atoms
    invariants = templates.plan_invariant_inputs(template, loop.invariants, pattern_variables)
    varying = [*loop.carries, *loop.carries.values(), *loop.stacked_inputs, *loop.stacked_results]
    crossing = filter_variables(atom for var in varying for atom in atoms[var])
    work_ns = sum(work.min_ns for work in template.works.values())
    if any(
        var in pattern_variables for var in (*crossing, *invariants.operands.values())
    ) or not cost_model.is_overhead_small(invariants.prologue_ns, work_ns):
        return None

    substitutions = invariants.substitutions
    body_eqns = [template.eqns[offset] for offset in loop.varying_offsets]
    body = _jax.make_jaxpr_from_equations(
        [*invariants.prologue, *templates.copy_equations(body_eqns, substitutions)],
        [*invariants.operands, *loop.carries, *loop.stacked_inputs],
        substitute_variables([*loop.carries.values(), *loop.stacked_results], substitutions),
        scope.jaxpr,
    )

    first = template.instances[0]
    context_eqn = scope.jaxpr.eqns[first.start]
    length = len(template.instances)
    invariant_offsets = sorted(set(range(len(first))).difference(loop.varying_offsets))
    eqns = [scope.jaxpr.eqns[first[offset]] for offset in invariant_offsets]
    stacks = [_make_stack(atoms[var], context_eqn) for var in loop.stacked_inputs]

    # One carry defines the last value of its source, unless a stacked result does.
    final_carries = []
    unclaimed = {var for eqn in body_eqns for var in eqn.outvars}.difference(loop.stacked_results)
    for source in loop.carries.values():
        final_carries.append(atoms[source][-1] if source in unclaimed else Var(source.aval))
        unclaimed.discard(source)
    unstacks = [_make_unstack(atoms[var], context_eqn) for var in loop.stacked_results]
    scan = constant_passing.make_scan_equation(
        canonicalize_convolutions(body),
        length,
        (
            list(invariants.operands.values()),
            [atoms[var][0] for var in loop.carries],
            [eqn.outvars[0] for eqn in stacks],
        ),
        filter_variables([*final_carries, *(eqn.invars[0] for eqn in unstacks)]),
        context_eqn,
    )
    return [*eqns, *stacks, scan, *unstacks]


def _make_stack(atoms: Sequence[Any], context_eqn: JaxprEqn) -> JaxprEqn:
    aval = atoms[0].aval
    operands = atoms
    if all(isinstance(atom, Literal) and not isinstance(atom.val, jax.Array) for atom in atoms):
        array = np.array([atom.val for atom in atoms], aval.dtype)
        body = _jax.trace_on_mesh(lambda: jnp.asarray(array), [], aval)
        operands = []
    else:
        body = _jax.trace_on_mesh(lambda *arrays: jnp.stack(arrays), [aval] * len(atoms), aval)
    result = Var(_jax.add_leading_axis(len(atoms), aval))
    return _jax.make_equation(closed_call_p, operands, [result], {"call_jaxpr": body}, context_eqn)


def _make_unstack(results: Iterable[_jax.Atom], context_eqn: JaxprEqn) -> JaxprEqn:
    variables = filter_variables(results)
    stacked = Var(_jax.add_leading_axis(len(variables), variables[0].aval))
    params: dict[str, object] = {"call_jaxpr": _trace_unstack(stacked.aval)}
    return _jax.make_equation(closed_call_p, [stacked], variables, params, context_eqn)


@functools.lru_cache(maxsize=64)
def _trace_unstack(aval: Any) -> Jaxpr:
    return _jax.trace_on_mesh(jnp.unstack, [aval], aval)
