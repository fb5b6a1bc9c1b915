"""Builds the one sequence of equations that can stand for each instance of a repeat.

**Why results are preserved.** The instances have equal signatures, and are checked to have equal
internal dataflow. Each operand from outside an instance is an input of the template, unless it is
the same literal in all. So the template, applied to the operands of an instance, runs the
operations of that instance on the same values. A static index that differs becomes an operand of
`dynamic_slice` or `dynamic_update_slice`, where it is in bounds.
"""

import functools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import closed_call_p

from cachekit import _jax
from cachekit._jax import filter_variables
from cachekit._passes import cost_model, regions, signatures
from cachekit._passes.repeats import get_bounds
from cachekit._passes.scope import Scope
from cachekit._substitution import substitute_variables

_INDEX_AVAL = jax.core.ShapedArray((), np.int32)


@dataclass
class Template:
    scope: Scope
    instances: Sequence[range]
    eqns: list[JaxprEqn]
    """One for each equation of an instance, with new variables."""
    atoms: dict[Var, Sequence[_jax.Atom]]
    """For each variable of the template, the corresponding atom of each instance."""
    inputs: list[Var]

    def is_live(self, var: Var) -> bool:
        """Return whether `var` is a literal or a live variable in any instance."""
        live = self.scope.program.live_variables
        return any(isinstance(atom, Literal) or atom in live for atom in self.atoms[var])

    def is_invariant(self, var: Var) -> bool:
        """Return whether `var` is a variable with the same value in all instances."""
        values = self.scope.numbering.values
        keys = {values.get(x, x) if isinstance(x, Var) else None for x in self.atoms[var]}
        return len(keys) == 1 and None not in keys

    @functools.cached_property
    def works(self) -> dict[int, cost_model.Work]:
        """The cost of each equation that is live in any instance, by its index into `eqns`."""
        works = {}
        for offset in range(len(self.eqns)):
            indices = (instance[offset] for instance in self.instances)
            if (index := next(filter(self.scope.is_live.__getitem__, indices), None)) is not None:
                works[offset] = self.scope.estimate_live_work(index)
        return works

    def estimate_extra_ns(self, offsets: Iterable[int]) -> float:
        """Bound the mean time per instance of the work at `offsets` that XLA would have avoided.

        That is work which is dead in an instance, is shared with other code, or is constant.
        """
        scope = self.scope
        live = scope.program.live_variables
        total_ns = 0.0
        offsets = [offset for offset in offsets if offset in self.works]
        for offset in offsets:
            outputs = [self.atoms[var] for var in self.eqns[offset].outvars if self.is_live(var)]
            for variables in zip(*outputs, strict=True):
                if not live.issuperset(variables):
                    total_ns += self.works[offset].max_ns
                elif variables[0] in scope.numbering.constant_variables:
                    total_ns += self.works[offset].min_ns
        for instance in self.instances:
            total_ns += scope.estimate_unshared_ns(map(instance.__getitem__, offsets), instance)
        return total_ns / len(self.instances)


def build_template(scope: Scope, instances: Sequence[range]) -> Template | None:
    """Return the template of `instances`, or `None` if they have none."""
    bounds = get_bounds(instances)
    eqns = scope.jaxpr.eqns
    if not _is_supported_instance(eqns[instances[0].start : instances[0].stop]):
        return None
    template = Template(scope, instances, [], {}, [])
    variables_by_atoms: dict[Hashable, Var] = {}

    def add_variable(key: Hashable, atoms: Sequence[_jax.Atom]) -> Var:
        variables_by_atoms[key] = var = Var(atoms[0].aval)
        template.atoms[var] = atoms
        return var

    def is_external(atom: _jax.Atom, instance: range) -> bool:
        return isinstance(atom, Literal) or scope.definitions.get(atom, -1) < instance.start

    for offset in range(len(instances[0])):
        column = _make_indices_dynamic([eqns[instance[offset]] for instance in instances])
        operands: list[_jax.Atom] = []
        for atoms in zip(*(eqn.invars for eqn in column), strict=True):
            key = tuple(map(signatures.get_atom_key, atoms))
            if key in variables_by_atoms:
                operands.append(variables_by_atoms[key])
            elif isinstance(atoms[0], Literal) and len(set(key)) == 1:
                operands.append(atoms[0])
            elif all(map(is_external, atoms, instances, strict=True)):
                template.inputs.append(add_variable(key, atoms))
                operands.append(template.inputs[-1])
            else:
                return None
        outputs = zip(*(eqn.outvars for eqn in column), strict=True)
        results = [add_variable(atoms, atoms) for atoms in outputs]
        template.eqns.append(column[0].replace(invars=operands, outvars=results))

    # An operand that only some instances use must not revive the code before the repeat.
    live = scope.program.live_variables
    used = {var for i in template.works for var in filter_variables(template.eqns[i].invars)}
    revives_operand = any(
        var not in live and scope.definitions.get(var, -1) < bounds.start
        for template_input in template.inputs
        if template_input in used and template.is_live(template_input)
        for var in filter_variables(template.atoms[template_input])
    )
    is_pinned = not set(map(id, eqns[bounds.start : bounds.stop])).isdisjoint(
        scope.program.pinned_equation_ids
    )
    return None if revives_operand or is_pinned else template


def _is_supported_instance(eqns: Sequence[JaxprEqn]) -> bool:
    """Return whether `eqns` have one context, for a loop or a call to share, and ordinary types."""
    avals = {atom.aval for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)}
    return all(eqn.ctx == eqns[0].ctx and eqn.outvars for eqn in eqns) and all(
        map(_can_stack, avals)
    )


def _can_stack(aval: Any) -> bool:
    if (
        not regions.is_device_array(aval)
        or aval.sharding.spec.unreduced
        or aval.sharding.spec.reduced
    ):
        return False
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return True
    is_numeric = aval.dtype == np.bool_ or jax.numpy.issubdtype(aval.dtype, np.number)
    # A function may enable x64 only while it is traced.
    return is_numeric and jax.dtypes.canonicalize_dtype(aval.dtype) == aval.dtype


def _make_indices_dynamic(column: list[JaxprEqn]) -> list[JaxprEqn]:
    """Return the equations of `column`, with their static indices as operands if those differ."""
    first = column[0]
    if signatures.get_start_indices(first) is None or all(x.params == first.params for x in column):
        return column
    body = _trace_dynamic_indexing(first.outvars[0].aval, *(atom.aval for atom in first.invars))
    new_column = []
    for eqn in column:
        start_indices = signatures.get_start_indices(eqn) or ()
        operands = [*eqn.invars, *(Literal(np.int32(x), _INDEX_AVAL) for x in start_indices)]
        params = {"call_jaxpr": body}
        new_column.append(eqn.replace(invars=operands, primitive=closed_call_p, params=params))
    return new_column


@functools.lru_cache(maxsize=256)
def _trace_dynamic_indexing(result_aval: Any, *operand_avals: Any) -> Jaxpr:
    """Return a `slice` of one operand, or a `pad` of two, that takes the start indices last."""

    def read_slice(operand: jax.Array, *indices: jax.Array) -> jax.Array:
        return lax.dynamic_slice(operand, indices, result_aval.shape, allow_negative_indices=False)

    def write_slice(operand: jax.Array, padding: jax.Array, *indices: jax.Array) -> jax.Array:
        padded = lax.broadcast(padding, result_aval.shape)
        return lax.dynamic_update_slice(padded, operand, indices, allow_negative_indices=False)

    function: Callable[..., jax.Array] = read_slice if len(operand_avals) == 1 else write_slice
    return jax.make_jaxpr(function)(*operand_avals, *[_INDEX_AVAL] * result_aval.ndim)


def copy_equations(eqns: Iterable[JaxprEqn], substitutions: dict[Var, _jax.Atom]) -> list[JaxprEqn]:
    """Return `eqns` with `substitutions` applied, which gains a variable for each other result."""
    copies = []
    for eqn in eqns:
        operands = substitute_variables(eqn.invars, substitutions)
        results = [substitutions.setdefault(var, Var(var.aval)) for var in eqn.outvars]
        copies.append(eqn.replace(invars=operands, outvars=filter_variables(results)))
    return copies


class InvariantInputs(NamedTuple):
    """How a callee or a loop body obtains the variables that are invariant in a template."""

    operands: dict[Var, Var]
    """For each new input, the variable of the scope that is passed to it."""
    prologue: list[JaxprEqn]
    """The equations that compute the other values from those inputs."""
    substitutions: dict[Var, _jax.Atom]
    """The replacement of each invariant variable of the template."""
    prologue_ns: float


def plan_invariant_inputs(
    template: Template, variables: Iterable[Var], required: Container[Var] = ()
) -> InvariantInputs:
    """Pass `variables` as operands, or recompute them where XLA needs to see their producer.

    That applies to a scalar constant, which XLA folds, to a broadcast, which it fuses, and to the
    variables of the scope in `required`.
    """
    scope = template.scope
    constants = scope.numbering.constant_variables
    sources: dict[Var, Any] = {var: template.atoms[var][0] for var in variables}
    pending = list(dict.fromkeys(sources.values()))
    visited = set(pending)
    passed = []
    producer_indices = set()
    for var in pending:
        index = scope.definitions.get(var)
        producer = None if index is None else scope.jaxpr.eqns[index]
        if (
            producer
            and not producer.effects
            and (
                var in required
                or producer.primitive.name in ("broadcast_in_dim", "iota")
                or (var in constants and cost_model.count_elements(producer.outvars) == 1)
            )
        ):
            producer_indices.add(scope.definitions[var])
            operands = [
                x for x in dict.fromkeys(filter_variables(producer.invars)) if x not in visited
            ]
            visited.update(operands)
            pending += operands
        else:
            passed.append(var)
    inputs = {
        Var(var.aval): var for var in passed if scope.definitions.get(var) not in producer_indices
    }
    copies: dict[Var, _jax.Atom] = {source: var for var, source in inputs.items()}
    producers = [scope.jaxpr.eqns[index] for index in sorted(producer_indices)]
    prologue = copy_equations(producers, copies)
    works = (
        cost_model.estimate_equation_work(x) for x in producers if x.outvars[0] not in constants
    )
    return InvariantInputs(
        inputs,
        prologue,
        {var: copies[source] for var, source in sources.items()},
        sum(work.max_ns for work in works if work.min_ns),
    )
