"""The rules for a call under `jax.checkpoint`, whose policy must be applied to every equation."""

import functools
from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn, Var

from cachekit import _gc, _jax
from cachekit._calls import CallInfo
from cachekit._primitive import transforms
from cachekit._primitive.cached_batching import ensure_current_rules
from cachekit._trace_cache.manifests import (
    CallJaxpr,
    OpaqueJaxpr,
    apply_transform,
    is_materialized,
    materialize,
)


@_gc.pause_gc()
def split_checkpointed_call(
    jax_rule: Callable[..., transforms.CheckpointRuleOutput],
    policy: object,
    unknown_in: Sequence[bool],
    instantiated_in: Sequence[bool],
    eqn: JaxprEqn,
) -> transforms.CheckpointRuleOutput:
    """Split the call `eqn` into one call for the forward pass and one for the backward pass."""
    jaxpr = ensure_current_rules(eqn.params["call_jaxpr"], eqn.params["info"])
    policy_name = _jax.find_checkpoint_policy_name(policy)
    rule = functools.partial(jax_rule, policy)
    if policy_name is None and isinstance(jaxpr, OpaqueJaxpr):  # A manifest's key needs the name.
        jaxpr = jaxpr.without_manifests()
    if is_materialized(jaxpr):
        params = eqn.params | {"call_jaxpr": jaxpr}
        return rule(unknown_in, instantiated_in, eqn.replace(params=params))

    dropped_outputs = tuple(isinstance(var, _jax.DropVar) for var in eqn.outvars)
    transform = transforms.CheckpointTransform(
        policy_name, tuple(unknown_in), tuple(instantiated_in), dropped_outputs, eqn, rule
    )
    split = apply_transform(jaxpr, eqn.params["info"], transform)
    atoms: list[_jax.Atom] = [*eqn.invars, *eqn.outvars]
    results = zip(split.forward.result_indices, split.forward.jaxpr.out_avals, strict=True)
    atoms += [Var(aval) for index, aval in results if index >= len(atoms)]

    def get_atoms(indices: Sequence[int]) -> list[_jax.Atom]:
        return [atoms[index] for index in indices]

    forward, backward = (
        transforms.make_call_equation(
            eqn, call.jaxpr, get_atoms(call.operand_indices), get_atoms(call.result_indices)
        )
        for call in (split.forward, split.backward)
    )
    residuals = _jax.filter_variables(get_atoms(split.residual_indices))
    return forward, backward, split.unknown_out, split.instantiated_out, residuals


def apply_remat_rule(
    jax_rule: Callable[..., object], *args: object, call_jaxpr: CallJaxpr, info: CallInfo
) -> object:
    """Apply `jax_rule` under `jax_remat3`, where `jax.checkpoint` is a separate transformation."""
    return jax_rule(*args, call_jaxpr=materialize(call_jaxpr), info=info)
