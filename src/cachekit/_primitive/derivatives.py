"""The rules that differentiate a call.

Take a call y = f(x). Forward mode needs one new call, which `compute_call_jvp` binds:

    y, dy = f_jvp(x, dx)

Reverse mode must run the part that is linear in dx later, and transposed. So it first splits the
call into a known and an unknown call, which communicate through residuals r:

    y, r = f_known(x)
    dy = f_unknown(r, dx)

`linearize_call` binds those two. Inside a primitive that has no linearization rule, JAX instead
applies `compute_call_jvp`, and then `partial_eval_call` with x known and dx unknown. In both cases
`transpose_call` turns the unknown call into

    ct_x = f_unknown_transposed(r, ct_y)

Each line binds `call_p`, so each is compiled and cached separately. A tangent or cotangent that is
a symbolic zero is not an operand: a transform takes a mask of the nonzero inputs, and returns a
mask of the nonzero outputs. `f_known` does not return a residual that is an operand or a constant
of f, since the caller already has it.

For a materialized jaxpr, `linearize_call` and `transpose_call` delegate to JAX's rule. That
preserves a custom rule's structured residuals, and can accumulate a gradient into a `Ref`. A
manifest can represent neither. Cache entries are also keyed by the jaxprs that JAX's rules produce.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from cachekit import _gc, _jax
from cachekit._calls import CallInfo
from cachekit._passes import dce, residuals
from cachekit._primitive import tiles, transforms
from cachekit._primitive.call import bind_call, call_p
from cachekit._trace_cache.manifests import CallJaxpr, apply_transform, is_materialized

type Tangent = jax.Array | ad.Zero


@_gc.pause_gc()
def compute_call_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    *,
    call_jaxpr: CallJaxpr,
    info: CallInfo,
) -> tuple[list[jax.Array], list[Tangent]]:
    info = info.with_transformation("jvp")
    jvp = apply_transform(call_jaxpr, info, transforms.JvpTransform(_get_nonzero_mask(tangents)))
    outputs = bind_call(jvp.jaxpr, info, [*primals, *_filter_nonzero(tangents)])
    primal_count = len(jvp.nonzero_out)
    tangents_out = _insert_symbolic_zeros(outputs[primal_count:], jvp.nonzero_out, call_jaxpr)
    return outputs[:primal_count], tangents_out


@_gc.pause_gc()
def linearize_call(
    jax_rule: Callable[..., object],
    is_vjp: bool,
    nonzero: Sequence[bool],
    *primals: jax.Array,
    call_jaxpr: CallJaxpr,
    info: CallInfo,
) -> object:
    info = info.with_transformation("linearize")
    split = apply_transform(call_jaxpr, info, transforms.LinearizeTransform(tuple(nonzero), is_vjp))
    if is_materialized(call_jaxpr) and not split.is_rematerialized:
        return jax_rule(is_vjp, nonzero, *primals, call_jaxpr=call_jaxpr, info=info)

    def apply_linear_map(
        residual_values: Sequence[list[jax.Array]], _: None, *tangents: Tangent
    ) -> list[Tangent]:
        leading, trailing = residual_values
        tangents_in = map(ad.instantiate_zeros, itertools.compress(tangents, nonzero))
        tangents_out = bind_call(split.unknown_jaxpr, info, [*leading, *tangents_in, *trailing])
        return _insert_symbolic_zeros(tangents_out, split.unknown_out, call_jaxpr)

    outputs = bind_call(split.known_jaxpr, info, primals)
    primal_count = len(split.unknown_out)
    residual_values = residuals.gather_residuals(
        split.residuals, [*split.consts, *primals], outputs[primal_count:]
    )
    return outputs[:primal_count], list(split.unknown_out), residual_values, None, apply_linear_map


@_gc.pause_gc()
def partial_eval_call(
    trace: Any, *tracers: pe.JaxprTracer, call_jaxpr: CallJaxpr, info: CallInfo
) -> list[jax.Array]:
    """Bind the part of the call that depends only on known `tracers`, and stage out the rest."""
    info = info.with_transformation("partial")
    unknown_in = tuple(not tracer.pval.is_known() for tracer in tracers)
    split = apply_transform(call_jaxpr, info, transforms.PartialEvalTransform(unknown_in))
    known_operands: list[Any] = [
        tracer.pval.get_known() for tracer in tracers if tracer.pval.is_known()
    ]
    known_outputs = bind_call(split.known_jaxpr, info, known_operands)
    extra_outputs = known_outputs[split.unknown_out.count(False) :]
    residual_values, _ = residuals.gather_residuals(
        split.residuals, [*split.consts, *known_operands], extra_outputs
    )
    operands = [
        *map(trace.new_instantiated_const, residual_values),
        *itertools.compress(tracers, unknown_in),
    ]
    params = {"call_jaxpr": split.unknown_jaxpr, "info": info}
    staged_outputs = trace.default_process_primitive(call_p, operands, params) if operands else []
    known = iter(known_outputs)
    staged = iter(staged_outputs)
    return [next(staged if is_unknown else known) for is_unknown in split.unknown_out]


@_gc.pause_gc()
def transpose_call(
    jax_rule: Callable[..., object],
    cotangents: Sequence[Tangent],
    *args: Any,
    call_jaxpr: CallJaxpr,
    info: CallInfo,
) -> object:
    """Accumulate the cotangents of the linear operands, and return the logs of custom rules.

    Each linear operand in `args` is an accumulator for its cotangent.

    As in an inlined call, only the equations that a nonzero cotangent reaches are transposed. The
    others may include a `while_loop`, which has no transpose, or a `scan`, which would instantiate
    its symbolic zeros and multiply them by infinities.
    """
    info = info.with_transformation("transpose")
    has_cotangent = _get_nonzero_mask(cotangents)
    if is_materialized(call_jaxpr):
        pruned = dce.prune_unused_outputs(call_jaxpr, has_cotangent)
        return jax_rule(_filter_nonzero(cotangents), *args, call_jaxpr=pruned, info=info)

    tiled = call_jaxpr if isinstance(call_jaxpr, tiles.TiledJaxpr) else None
    groups = [has_cotangent] if tiled is None else tiled.group_cotangents(has_cotangent)
    linear = tuple(isinstance(arg, _jax.GradAccum) for arg in args)
    logs: dict[object, object] = {}
    for group in groups:
        operands = [arg for arg in args if not isinstance(arg, _jax.GradAccum)]
        operands += itertools.compress(cotangents, group)
        transform = transforms.TransposeTransform(group, linear, tuple(map(jax.typeof, operands)))
        transposed = apply_transform(call_jaxpr, info, transform)
        outputs = iter(bind_call(transposed.jaxpr, info, operands))
        for index, accumulator in itertools.compress(enumerate(args), transposed.nonzero):
            cotangent = next(outputs)
            if tiled is not None:
                cotangent = tiled.mask_duplicate_cotangents(group, index, cotangent)
            accumulator.accum(cotangent)
        logs |= transposed.log_treedef.unflatten(outputs)
    return logs


def _get_nonzero_mask(tangents: Iterable[Tangent]) -> transforms.BoolMask:
    return tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)


def _filter_nonzero(tangents: Iterable[Tangent]) -> list[jax.Array]:
    return [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]


def _insert_symbolic_zeros(
    tangents: Iterable[jax.Array], nonzero: Sequence[bool], jaxpr: CallJaxpr
) -> list[Tangent]:
    """Return a tangent per output of `jaxpr`: the next of `tangents` where `nonzero`, else zero."""
    remaining = iter(tangents)
    return [
        next(remaining) if is_nonzero else ad.Zero(aval.to_tangent_aval())
        for is_nonzero, aval in zip(nonzero, jaxpr.out_avals, strict=True)
    ]
