"""Wraps JAX's jaxpr transformations and its private rule tables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from cachekit._jax.private_api import find_private_symbol, find_symbol

transpose_rules = find_private_symbol("interpreters.ad.fancy_transposes")
linearize_rules = find_private_symbol("interpreters.ad.primitive_linearizations")
remat_rules = find_private_symbol("interpreters.remat.rules")
checkify_rules = find_private_symbol("checkify.error_checks")
GradAccum = find_private_symbol("interpreters.ad.GradAccum")
apply_primitive = find_private_symbol("dispatch.apply_primitive")
jvp_jaxpr = find_private_symbol("interpreters.ad.jvp_jaxpr")
batch_jaxpr = find_private_symbol("interpreters.batching.batch_jaxpr2")
mapped_aval = find_private_symbol("core.mapped_aval")
unmapped_aval = find_private_symbol("core.unmapped_aval")
_AxisData = find_private_symbol("interpreters.batching.AxisData")
_no_axis_name = find_private_symbol("core.no_axis_name")
partial_eval_jaxpr = find_private_symbol("interpreters.partial_eval.partial_eval_jaxpr_nounits_fwd")
_linearize_jaxpr = find_private_symbol("interpreters.ad.linearize_jaxpr")
_backward_pass = find_private_symbol("interpreters.ad.backward_pass")
_checkify_jaxpr = find_private_symbol("checkify.checkify_jaxpr")
_custom_typechecks = find_private_symbol("core.custom_typechecks")
_register_call_rules = find_symbol("jax.extend.core.register_call_primitive_rules")

type TransformRule = Callable[..., object]


class AxisData(Protocol):
    """The axis of a `vmap`."""

    name: object
    size: int
    spmd_name: object
    explicit_mesh_axis: object


def make_unnamed_axis(size: int) -> AxisData:
    return _AxisData(_no_axis_name, size, None, None)


def is_named_axis(axis: AxisData) -> bool:
    return axis.name is not _no_axis_name


class JaxCallRules(NamedTuple):
    """JAX's default rules for a call primitive, which cachekit's rules delegate to."""

    checkpoint: Callable[..., Any]
    remat: TransformRule
    linearize: TransformRule
    transpose: TransformRule


def register_call_rules(primitive: Primitive) -> JaxCallRules:
    """Register JAX's call rules for `primitive`, whose callee is the parameter `call_jaxpr`."""
    _register_call_rules(primitive)
    _custom_typechecks.pop(primitive, None)  # It would read a lazy jaxpr's equations.
    tables = pe.partial_eval_jaxpr_custom_rules, remat_rules, linearize_rules, transpose_rules
    return JaxCallRules(*(table[primitive] for table in tables))


def linearize_jaxpr(
    jaxpr: Jaxpr, nonzero: Sequence[bool], is_vjp: bool
) -> tuple[Jaxpr, Jaxpr, list[bool], list[int | None]]:
    """Return the forward jaxpr, linear jaxpr, mask of nonzero tangents and leading residuals.

    Each leading residual is an index into the constants and operands, or `None` for the next extra
    output of the forward jaxpr. The remaining extra outputs follow the tangents.
    """
    forward, _, nonzero_out, residuals, linear = _linearize_jaxpr(jaxpr, nonzero, is_vjp=is_vjp)
    return forward, linear, list(nonzero_out), list(residuals)


def run_backward_pass(
    jaxpr: Jaxpr, args: Sequence[object], cotangents: Sequence[object]
) -> tuple[list[jax.Array | ad.Zero], dict[object, object]]:
    """Return the cotangents of the inputs of `jaxpr`, and the logs of its transpose rules."""
    return _backward_pass(jaxpr, False, jaxpr.consts, args, cotangents, return_logs=True)


def find_checkpoint_policy_name(policy: object) -> str | None:
    """Return the name of `policy` in `jax.checkpoint_policies`, if JAX itself defines it."""
    if getattr(policy, "__module__", "").startswith("jax._src."):
        return next(
            (name for name, value in vars(jax.checkpoint_policies).items() if value is policy), None
        )
    return None


def list_transform_rules(primitive: Primitive) -> list[object]:
    """Return the differentiation and batching rules of `primitive`, with `None` where absent."""
    tables = ad.primitive_jvps, linearize_rules, transpose_rules, ad.primitive_transposes
    return [table.get(primitive) for table in (*tables, batching.fancy_primitive_batchers)]


def checkify_inline(rule_arguments: Sequence[object], jaxpr: Jaxpr) -> object:
    """Return the result of a checkify rule for a call of `jaxpr`."""
    context, error, enabled, *operands = rule_arguments
    return _checkify_jaxpr(context, jaxpr, enabled, error, *operands)
