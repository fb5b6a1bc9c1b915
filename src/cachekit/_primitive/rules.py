"""The transformation rules of `call_p`. `register_rules`, at the end, lists them all.

Each rule passes a `JaxprTransform` to `apply_transform`, and binds `call_p` again with the new
jaxpr. It connects the new call's operands and results by masks and indices alone, so it also works
when those are loaded from a manifest.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from cachekit import _gc, _jax
from cachekit._cache.diagnostics.argument_trees import format_aval
from cachekit._calls import CallInfo, CallLabel
from cachekit._compiler import bindings, rewrite_patterns
from cachekit._jax import patch_points
from cachekit._passes import dce
from cachekit._primitive import (
    cached_batching,
    checkpointing,
    derivatives,
    lowering,
    tiles,
    transforms,
)
from cachekit._primitive.call import bind_call, call_p
from cachekit._reasons import FallbackKind, Reason
from cachekit._trace_cache.manifests import CallJaxpr, OpaqueJaxpr, apply_transform, materialize


def execute_call(
    *operands: jax.Array, call_jaxpr: CallJaxpr, info: CallInfo
) -> Sequence[jax.Array]:
    if jax.config.jax_debug_nans or jax.config.jax_debug_infs or jax.config.jax_disable_jit:
        jaxpr = materialize(call_jaxpr)  # Run op by op, so an error names its primitive.
        return jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *operands)
    return _jax.apply_primitive(call_p, *operands, call_jaxpr=call_jaxpr, info=info)


def abstract_eval_call(*_: object, call_jaxpr: CallJaxpr, info: CallInfo) -> tuple[object, object]:
    return call_jaxpr.out_avals, call_jaxpr.effects and _jax.positional_effects(call_jaxpr)


@_gc.pause_gc()
def batch_call(
    axis: _jax.AxisData,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    call_jaxpr: CallJaxpr,
    info: CallInfo,
) -> tuple[list[jax.Array], list[int | None]]:
    if tiled_outputs := tiles.bind_under_vmap(call_jaxpr, info, axis, operands, tuple(dims)):
        return tiled_outputs
    info = info.with_transformation(
        "vmap", _describe_batched_types(info.label, axis.size, operands)
    )
    batched = cached_batching.batch_with_cache(
        call_jaxpr, info, transforms.BatchTransform(axis, tuple(dims))
    )
    return bind_call(batched.jaxpr, info, operands), list(batched.dims)


def _describe_batched_types(
    label: CallLabel, batch_size: int, operands: Sequence[jax.Array]
) -> dict[str, str]:
    """Describe the batch size and each argument's batched type, for miss diagnostics.

    The types are omitted if `operands` no longer correspond to the function's arguments.
    """
    size_field = {f"batch size {label.transformations.count('vmap') + 1}": str(batch_size)}
    if set(label.transformations) <= {"vmap"} and len(operands) == len(label.operand_paths):
        pairs = zip(label.operand_paths, operands, strict=True)
        types = {path: format_aval(jax.typeof(operand)) for path, operand in pairs if path}
        return types | size_field
    return size_field


@_gc.pause_gc()
def dce_call(
    used_outputs: list[bool], _live_inputs: list[bool], eqn: JaxprEqn
) -> tuple[list[bool], JaxprEqn | None]:
    """Drop the call or keep all of its results, so its key does not depend on `used_outputs`."""
    jaxpr = eqn.params["call_jaxpr"]
    info = eqn.params["info"]
    if not any(used_outputs) and not _has_side_effects(jaxpr):
        return [False] * len(eqn.invars), None
    if isinstance(jaxpr, OpaqueJaxpr) and jaxpr.is_pruned:
        return [True] * len(eqn.invars), eqn
    pruned = apply_transform(jaxpr, info, transforms.DceTransform())
    params = {"call_jaxpr": pruned.jaxpr, "info": info.with_used_operands(pruned.used_inputs)}
    invars = list(itertools.compress(eqn.invars, pruned.used_inputs))
    return list(pruned.used_inputs), eqn.replace(invars=invars, params=params)


def _has_side_effects(jaxpr: CallJaxpr) -> bool:
    """Return whether a call with no used result must run. A named-axis effect does not count."""
    if isinstance(jaxpr, OpaqueJaxpr):
        return _jax.has_callback_effects(jaxpr.effects)
    return bool(jaxpr.effects and dce.prune_to_outputs(jaxpr, (False,) * len(jaxpr.out_avals)).eqns)


def checkify_call(*args: object, call_jaxpr: CallJaxpr, info: CallInfo) -> object:
    info.reporter.report_inlined(
        Reason(FallbackKind.CHECKIFY, "checkify must instrument every operation.")
    )
    return _jax.checkify_inline(args, materialize(call_jaxpr))


def _with_current_custom_rules(
    rule: Callable[..., object], *bound_args: object
) -> Callable[..., Any]:
    """Wrap `rule` so that it receives a jaxpr with the current custom derivative rules."""

    def apply_rule(*args: object, call_jaxpr: CallJaxpr, info: CallInfo) -> object:
        jaxpr = cached_batching.ensure_current_rules(call_jaxpr, info)
        return rule(*bound_args, *args, call_jaxpr=jaxpr, info=info)

    return apply_rule


def _intercept_program_lowering(
    call_next: patch_points.Interceptor, jaxpr: Jaxpr, *args: Any, **kwargs: Any
) -> Any:
    return call_next(rewrite_patterns.preserve_patterns(jaxpr), *args, **kwargs)


def register_rules() -> None:
    # Register JAX's generic rules for a call primitive, and then override most of them.
    jax_rules = _jax.register_call_rules(call_p)
    call_p.def_impl(execute_call)
    call_p.def_effectful_abstract_eval(abstract_eval_call)
    batching.fancy_primitive_batchers[call_p] = batch_call
    ad.primitive_jvps[call_p] = _with_current_custom_rules(derivatives.compute_call_jvp)
    pe.custom_partial_eval_rules[call_p] = _with_current_custom_rules(derivatives.partial_eval_call)
    pe.dce_rules[call_p] = dce_call
    pe.partial_eval_jaxpr_custom_rules[call_p] = functools.partial(
        checkpointing.split_checkpointed_call, jax_rules.checkpoint
    )
    _jax.transpose_rules[call_p] = _with_current_custom_rules(
        derivatives.transpose_call, jax_rules.transpose
    )
    _jax.checkify_rules[call_p] = checkify_call
    _jax.register_call_lowering(call_p, lowering.lower_call)
    _jax.install_compiler_options_interceptors(bindings.bind_aliases)
    if not patch_points.LOWER_PROGRAM.find_incompatibility():
        # With this priority it runs after the interceptor that expands a root call.
        patch_points.LOWER_PROGRAM.add_interceptor(_intercept_program_lowering, priority=-1)
    _jax.linearize_rules[call_p] = _with_current_custom_rules(
        derivatives.linearize_call, jax_rules.linearize
    )
    _jax.remat_rules[call_p] = functools.partial(checkpointing.apply_remat_rule, jax_rules.remat)
