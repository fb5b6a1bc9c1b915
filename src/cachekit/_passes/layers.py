"""Calls the instances of a repeat, such as the layers of a model, through one boundary.

Under `grad`, the forward instances are outlined first. Each returns the residuals that
residuals.py selects, and the equations that recompute the others are inserted into the backward
pass, before their first readers. They then repeat with the backward instances, and are outlined
with those.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var
from jax.extend.core.primitives import copy_p

from cachekit import _jax
from cachekit._jax import filter_variables
from cachekit._passes import call_tree, cost_model, regions, repeats, residuals, templates
from cachekit._passes.rematerialization import RematerializationPolicy
from cachekit._passes.scope import Scope, replace_ranges
from cachekit._passes.templates import Template
from cachekit._substitution import substitute_variables

# A layer with fewer equations fuses with its neighbours into a few kernels.
CRITERIA = repeats.RepeatCriteria(
    min_instance_equations=40, min_instance_count=2, min_total_equations=350
)
# A backward pass does twice the work of its forward pass, and pays for a part of the residuals.
_DIFFERENTIATED_WORK_FACTOR = 1.5


class _Layer(NamedTuple):
    """The callee of a template."""

    template: Template
    eqns: list[JaxprEqn]
    results: list[Var]
    recomputed: list[JaxprEqn]
    """The subset of `eqns` that the backward pass repeats."""


def outline_layers(
    scope: Scope,
    is_eligible: Callable[[Sequence[range]], bool],
    outliner: regions.Outliner,
    *,
    is_backward: bool,
) -> Sequence[JaxprEqn]:
    """Return the equations of `scope`, with calls for each repeat that is profitable to outline.

    Args:
        scope: The equations.
        is_eligible: Returns whether the given instances may be outlined.
        outliner: Creates the calls.
        is_backward: Selects the repeats that contain a backward pass, or else the other ones.
    """
    eqns = scope.jaxpr.eqns

    def try_outline(instances: list[range]) -> _Layer | None:
        has_backward = any(_jax.is_transposed(eqns[index]) for index in instances[0])
        if has_backward != is_backward or not is_eligible(instances):
            return None
        template = templates.build_template(scope, instances)
        if not template or not regions.can_outline(scope.jaxpr, instances[0]):
            return None
        layer = _plan_layer(template, can_rematerialize=not is_backward)
        return layer if _is_profitable(layer) and outliner.is_supported(scope) else None

    layers = repeats.select_repeats(scope, CRITERIA, try_outline)
    if not layers:
        return eqns
    recomputation = _Recomputation()
    replacements = [
        replacement
        for layer in layers
        for replacement in _make_calls(layer, outliner, recomputation)
    ]
    for index, eqn in enumerate(eqns):
        is_backward_reader = scope.is_live[index] and _jax.is_transposed(eqn)
        if is_backward_reader and (new_eqns := recomputation.redirect_operands(eqn)):
            replacements.append((range(index, index + 1), new_eqns))
    return replace_ranges(eqns, scope.jaxpr.outvars, replacements)


def _plan_layer(template: Template, can_rematerialize: bool) -> _Layer:
    scope = template.scope
    scope_eqns = scope.jaxpr.eqns
    eqns = list(_iter_flat_equations([template.eqns[offset] for offset in template.works]))
    returned: set[Var] = set()
    backward_inputs: set[Var] = set()
    for var in (var for offset in template.works for var in template.eqns[offset].outvars):
        for atom, instance in zip(
            filter_variables(template.atoms[var]), template.instances, strict=True
        ):
            for index in scope.readers.get(atom, ()):
                if index < instance.stop:
                    continue
                is_backward = index < len(scope_eqns) and _jax.is_transposed(scope_eqns[index])
                (backward_inputs if is_backward and can_rematerialize else returned).add(var)
    recomputed: list[JaxprEqn] = []
    if backward_inputs:
        policy = RematerializationPolicy(eqns)
        exact = _find_exact_residuals(template, policy)
        recomputed, saved = residuals.select_saved_values(
            eqns, backward_inputs, policy, exact, returned
        )
        returned |= saved
    results = [var for eqn in eqns for var in eqn.outvars if var in returned]
    return _Layer(template, eqns, results, recomputed)


def _iter_flat_equations(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield `eqns` with each `jit` of several results inlined, which exposes its residuals."""
    for eqn in eqns:
        body = eqn.params["jaxpr"] if eqn.primitive.name == "jit" and len(eqn.outvars) > 1 else None
        if body is None or body.consts:
            yield eqn
            continue
        substitutions = dict(zip(body.invars, eqn.invars, strict=True))
        pairs = list(zip(body.outvars, eqn.outvars, strict=True))
        for atom, var in pairs:
            if isinstance(atom, Var):
                substitutions.setdefault(atom, var)
        yield from _iter_flat_equations(templates.copy_equations(body.eqns, substitutions))
        for atom, var in pairs:
            if (source := substitute_variables([atom], substitutions)[0]) is not var:
                yield _jax.make_equation(copy_p, [source], [var], {}, eqn)


def _find_exact_residuals(template: Template, policy: RematerializationPolicy) -> list[Var]:
    """Return the variables of `template` that the backward pass must not recompute."""
    scope = template.scope
    stop = template.instances[-1].stop
    later_eqns = [eqn for i, eqn in enumerate(scope.jaxpr.eqns) if i >= stop and scope.is_live[i]]
    # A value that depends on the code after the repeat, such as the loss, depends on its cotangent.
    tangents = (var for eqn in later_eqns if not _jax.is_transposed(eqn) for var in eqn.outvars)
    exact = policy.get_exact_inputs(list(filter(_jax.is_transposed, later_eqns)), tangents)
    return [
        x for x, atoms in template.atoms.items() if not exact.isdisjoint(filter_variables(atoms))
    ]


def _is_profitable(layer: _Layer) -> bool:
    template = layer.template
    inputs = list(filter(template.is_live, template.inputs))
    invariants = list(filter(template.is_invariant, inputs))
    varying = [*set(inputs).difference(invariants), *layer.results]
    overhead_ns = cost_model.estimate_boundary_ns(varying, invariants)
    work_ns = sum(work.min_ns for work in template.works.values())
    if layer.recomputed:
        work_ns *= _DIFFERENTIATED_WORK_FACTOR
    saved_bytes = len(template.instances) * cost_model.count_total_bytes(layer.results)
    return (
        cost_model.is_overhead_small(overhead_ns, work_ns)
        and cost_model.is_memory_small(
            cost_model.count_total_bytes(varying),
            max(saved_bytes, template.scope.program.interface_bytes),
        )
        and cost_model.is_overhead_small(
            overhead_ns + template.estimate_extra_ns(template.works), work_ns
        )
    )


class _Recomputation:
    """The equations that recompute residuals, until the backward pass first reads them."""

    def __init__(self) -> None:
        self.substitutions: dict[Var, _jax.Atom] = {}
        """The recomputed variable for each residual."""
        self.pending: dict[Var, tuple[int, JaxprEqn]] = {}
        """The equation that defines each recomputed variable, and its rank in topological order."""

    def redirect_operands(self, eqn: JaxprEqn) -> list[JaxprEqn]:
        """Return `eqn` on recomputed operands, after their equations, or nothing if it has none."""
        if self.substitutions.keys().isdisjoint(filter_variables(eqn.invars)):
            return []
        eqn = eqn.replace(invars=substitute_variables(eqn.invars, self.substitutions))
        producers = {}
        variables = filter_variables(eqn.invars)
        for var in variables:
            if var in self.pending:
                rank, producer = self.pending[var]
                producers[rank] = producer
                variables += filter_variables(producer.invars)
                for result in producer.outvars:
                    del self.pending[result]
        return [*(producers[rank] for rank in sorted(producers)), eqn]


def _make_calls(
    layer: _Layer, outliner: regions.Outliner, recomputation: _Recomputation
) -> Iterator[tuple[range, list[JaxprEqn]]]:
    """Yield each instance with its call, and add the recomputed residuals to `recomputation`."""
    template = layer.template
    scope = template.scope
    read = dict.fromkeys(var for eqn in layer.eqns for var in filter_variables(eqn.invars))
    inputs = [var for var in template.inputs if var in read]
    varying = [var for var in inputs if not template.is_invariant(var)]
    invariants = templates.plan_invariant_inputs(template, filter(template.is_invariant, inputs))
    sources = invariants.operands
    embedded = {var: scope.constants[x] for var, x in sources.items() if x in scope.constants}
    passed = [var for var in sources if var not in embedded]
    substitutions = invariants.substitutions
    body = [*invariants.prologue, *templates.copy_equations(layer.eqns, substitutions)]
    outputs = substitute_variables(layer.results, substitutions)
    jaxpr = _jax.make_jaxpr_from_equations(
        body, [*passed, *varying], outputs, scope.jaxpr, embedded
    )
    make_call = outliner.register_region(
        regions.Region(
            jaxpr,
            call_tree.find_common_function(template.eqns),
            is_transposed=_jax.is_transposed(template.eqns[-1]),
            is_loop_invariant=[False] * len(jaxpr.invars),
        )
    )
    for number, instance in enumerate(template.instances):
        atoms = {var: template.atoms[var][number] for var in inputs}
        operands = [*(sources[var] for var in passed), *(atoms[var] for var in varying)]
        for var in layer.results:
            atoms[var] = template.atoms[var][number] if var in template.atoms else Var(var.aval)
        results = filter_variables(atoms[var] for var in layer.results)
        yield instance, [make_call(operands, results, scope.jaxpr.eqns[instance[-1]])]
        copies = templates.copy_equations(layer.recomputed, atoms)
        for eqn, copy in zip(layer.recomputed, copies, strict=True):
            recomputation.pending |= dict.fromkeys(copy.outvars, (len(recomputation.pending), copy))
            for var in filter(template.atoms.__contains__, eqn.outvars):
                (original,) = filter_variables([template.atoms[var][number]])
                recomputation.substitutions[original] = atoms[var]
