"""Selects the residuals that the forward pass of a derivative saves for the backward pass.

JAX saves every value that the backward pass reads. Inline that is cheap. Across a boundary each
residual is copied twice, and a scan compiles code to stack each: over a thousand for a physics
step. So where it is profitable, the forward pass saves the results of expensive operations, and the
backward pass recomputes the rest, as far as the policy in rematerialization.py allows.

The choice is a minimum cut of the forward pass, in which saving a value costs its bytes and
recomputing it costs its operation. It serves a split by name and the repeated layers alike.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.extend.core.primitives import broadcast_in_dim_p, copy_p

from cachekit import _jax
from cachekit._jax import filter_variables
from cachekit._passes import cost_model, min_cut
from cachekit._passes.rematerialization import RematerializationPolicy
from cachekit._substitution import substitute_variables

# A saved value is written, copied out of one callee and into another, and read.
_COPIES_PER_SAVED_VALUE = 4
# A `scan` stacks each saved array with its own kernel, which also compiles again after each edit.
_NS_PER_SAVED_ARRAY = 500


@dataclass(frozen=True)
class ForwardBackwardSplit:
    """The two passes of a linearized jaxpr."""

    forward: Jaxpr
    """Returns `result_count` results, and then extra outputs."""
    backward: Jaxpr
    """Takes a value for each of `residuals`, the tangents, and the remaining extra outputs."""
    result_count: int
    residuals: list[int | None]
    """Each is an index into the operands of `forward`, or `None` for the next extra output."""
    is_rematerialized: bool = False


def embed_constant_residuals(
    primal: Jaxpr, backward: Jaxpr, residual_indices: Sequence[int | None]
) -> tuple[Jaxpr, list[int | None]]:
    """Embed in `backward` the residuals that are constants of `primal`, and reindex the others."""
    consts = primal.consts
    values = [
        consts[index] if index is not None and index < len(consts) else None
        for index in residual_indices
    ]
    if any(value is not None for value in values):
        backward = _jax.close_jaxpr(_jax.open_jaxpr(backward), [*backward.consts, *values])
    return backward, [
        None if index is None else index - len(consts)
        for index, value in zip(residual_indices, values, strict=True)
        if value is None
    ]


def get_constant_residuals(primal: Jaxpr, residual_indices: Sequence[int | None]) -> list[object]:
    """Return the constants of `primal`, with `None` for each that is not a residual."""
    indices = set(residual_indices)
    return [
        _normalize_constant(value) if index in indices else None
        for index, value in enumerate(primal.consts)
    ]


def _normalize_constant(value: object) -> object:
    """Convert a host `value` to a plain NumPy array, if that preserves its JAX type."""
    if isinstance(value, jax.Array) or not isinstance(jax.typeof(value), jax.core.ShapedArray):
        return value
    array = np.asarray(value)
    return array if jax.typeof(array) == jax.typeof(value) else value


def gather_residuals[T](
    residual_indices: Sequence[int | None], operands: Sequence[T], extra_outputs: Iterable[T]
) -> tuple[list[T], list[T]]:
    """Return the residuals that the backward pass takes before its tangents, and those after."""
    remaining = iter(extra_outputs)
    leading = [next(remaining) if index is None else operands[index] for index in residual_indices]
    return leading, list(remaining)


def rematerialize(split: ForwardBackwardSplit) -> ForwardBackwardSplit:
    """Return a split that saves much less and recomputes little, or `split` if there is none."""
    if split.forward.effects or split.backward.effects:
        return split
    forward = _jax.open_jaxpr(split.forward)
    backward = _jax.open_jaxpr(split.backward)
    operands = forward.invars[len(split.forward.consts) :]
    leading, trailing = gather_residuals(
        split.residuals, operands, forward.outvars[split.result_count :]
    )
    inputs = backward.invars[len(split.backward.consts) :]
    tangents = inputs[len(leading) : len(inputs) - len(trailing)]
    # Map each residual input of `backward` to the atom of `forward` that provides it.
    residual_inputs = [*inputs[: len(leading)], *inputs[len(leading) + len(tangents) :]]
    sources = dict(zip(residual_inputs, [*leading, *trailing], strict=True))
    residuals = set(filter_variables(sources.values()))

    policy = RematerializationPolicy(forward.eqns)
    exact = filter_variables(map(sources.get, policy.get_exact_inputs(backward.eqns, tangents)))
    recomputed, saved = select_saved_values(forward.eqns, residuals, policy, exact)
    if not _is_saving_halved(forward, residuals, saved):
        return split

    # The forward pass returns `saved`, and the backward pass starts with `recomputed`.
    extra_outputs = [var for eqn in forward.eqns for var in eqn.outvars if var in saved]
    forwarded_indices = [index for index, var in enumerate(operands) if var in saved]
    forward_consts = zip(forward.invars, split.forward.consts, strict=False)
    embedded = {var: value for var, value in forward_consts if var in saved}
    embedded |= dict(zip(backward.invars, split.backward.consts, strict=False))

    forwarded = [operands[index] for index in forwarded_indices]
    backward_eqns = [
        eqn.replace(invars=substitute_variables(eqn.invars, sources)) for eqn in backward.eqns
    ]
    backward = _jax.replace_jaxpr(
        backward,
        invars=[*embedded, *forwarded, *extra_outputs, *tangents],
        eqns=[*recomputed, *backward_eqns],
        outvars=substitute_variables(backward.outvars, sources),
        is_high=forward.is_high or backward.is_high,
    )
    results = forward.outvars[: split.result_count]
    forward = _jax.replace_jaxpr(forward, outvars=[*results, *extra_outputs])
    return ForwardBackwardSplit(
        _jax.close_jaxpr(forward, split.forward.consts),
        _jax.close_jaxpr(backward, list(embedded.values())),
        split.result_count,
        [*forwarded_indices, *[None] * len(extra_outputs)],
        is_rematerialized=True,
    )


def select_saved_values(
    eqns: Sequence[JaxprEqn],
    residuals: set[Var],
    policy: RematerializationPolicy,
    exact: Iterable[Var],
    returned: Collection[Var] = (),
) -> tuple[list[JaxprEqn], set[Var]]:
    """Return the subset of `eqns` that recomputes `residuals`, and the variables to save for it.

    Args:
        eqns: The forward pass.
        residuals: The variables that the backward pass reads.
        policy: Decides which of `eqns` may be recomputed.
        exact: The variables that must equal those of the forward pass bitwise.
        returned: The variables that the forward pass returns in any case, and so are saved.
    """
    needed = set(residuals)
    exact = set(exact)
    candidates = {}
    for eqn in reversed(eqns):
        if needed.isdisjoint(eqn.outvars) or any(var in returned for var in eqn.outvars):
            continue
        recompute_ns = cost_model.estimate_equation_work(eqn).max_ns
        if recompute_ns > _estimate_save_ns(eqn.outvars) or not policy.can_rematerialize(eqn):
            continue
        if not exact.isdisjoint(eqn.outvars):
            if eqn.primitive not in (broadcast_in_dim_p, copy_p):
                continue
            # These do not round, and their operand is no larger than their result.
            exact.update(filter_variables(eqn.invars))
        exact.update(policy.get_exact_operands(eqn))
        needed.update(filter_variables(eqn.invars))
        candidates[eqn] = recompute_ns
    if not candidates or _estimate_save_ns(needed) == math.inf:
        return [], set(residuals)

    # A node on the side of "backward" is a recomputed equation, or a variable that is needed there.
    producers = {var: eqn for eqn in candidates for var in eqn.outvars}
    edges: list[tuple[object, object, float]] = [(var, "backward", math.inf) for var in residuals]
    defined = {var for eqn in eqns for var in eqn.outvars}.difference(returned)
    for var in needed:
        # The caller already has an operand or a result, so only the backward pass copies it.
        save_ns = _estimate_save_ns([var]) / (1 if var in defined else 2)
        edges.append((producers.get(var, "forward"), var, round(save_ns)))
    for eqn, recompute_ns in candidates.items():
        edges.append(("forward", eqn, round(recompute_ns)))
        edges += ((var, eqn, math.inf) for var in filter_variables(eqn.invars))
    # The smallest such side is unique, so the order of `edges` does not affect it.
    forward_side = min_cut.find_source_side(edges, "forward", "backward")

    saved = set(residuals)
    recomputed = []
    for eqn in candidates:
        if eqn not in forward_side and not saved.isdisjoint(eqn.outvars):
            recomputed.append(eqn)
            saved.difference_update(eqn.outvars)
            saved.update(filter_variables(eqn.invars))
    return recomputed[::-1], saved


def _is_saving_halved(forward: Jaxpr, residuals: set[Var], saved: set[Var]) -> bool:
    """Return whether `saved` is under half of `residuals`, by cost or by count."""
    inputs = set(forward.invars)
    before = residuals - inputs
    after = saved - (residuals & inputs)
    return 2 * len(after) < len(before) or 2 * _estimate_save_ns(after) < _estimate_save_ns(before)


def _estimate_save_ns(variables: Collection[Var]) -> float:
    copy_ns = cost_model.estimate_copy_ns(list(variables))
    return _COPIES_PER_SAVED_VALUE * copy_ns + _NS_PER_SAVED_ARRAY * len(variables)
