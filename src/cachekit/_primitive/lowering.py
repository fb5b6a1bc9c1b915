"""The lowering rule of `call_p`, which prunes the call's signature and selects a boundary."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringRuleContext, core_call_lowering, lower_fun

from cachekit import _gc, _jax, _runtime
from cachekit._calls import CallInfo
from cachekit._calls.mode import CallerDiscardedError
from cachekit._compiler import UnsupportedCallError, rewrite_patterns
from cachekit._compiler.lowering_record import attach_record
from cachekit._passes import dce
from cachekit._primitive import fallback_checks, tiles, transforms, verification
from cachekit._primitive.call import bind_call
from cachekit._primitive.tiles import parallel
from cachekit._primitive.tiles.flat_batch import FlatBatch
from cachekit._trace_cache.manifests import CallJaxpr, apply_transform, materialize


@_gc.pause_gc()
def lower_call(
    ctx: LoweringRuleContext, *operands: ir.Value, call_jaxpr: CallJaxpr, info: CallInfo
) -> Sequence[ir.Value]:
    if info.root_placement:
        return _lower_inline(ctx, operands, call_jaxpr, info)
    if info.fallback_reason:
        info.reporter.report_inlined(info.fallback_reason)
        return _lower_inline(ctx, operands, call_jaxpr, info)
    info = info.with_caller_options(_jax.get_caller_compiler_options(ctx))
    tiled = call_jaxpr if isinstance(call_jaxpr, tiles.TiledJaxpr) else None
    if info.options.verify:
        reference = _materialize_lojax(call_jaxpr)
        callee = reference if tiled is None else tiled
        return lower_fun(verification.make_verified_call(callee, reference, info))(ctx, *operands)
    if tiled is not None:
        return _lower_tiles(ctx, operands, tiled, info)
    if _has_sub_byte_dtype(call_jaxpr):
        return lower_fun(_call_with_widened_dtypes)(
            ctx, *operands, jaxpr=_materialize_lojax(call_jaxpr), info=info
        )
    pruned = apply_transform(call_jaxpr, info, transforms.PreLoweringTransform())
    jaxpr = pruned.jaxpr
    if not jaxpr.out_avals and not jaxpr.effects:
        return dce.gather_outputs(pruned.output_indices, operands, [])
    if reason := fallback_checks.find_lowering_fallback_reason(jaxpr):
        info.reporter.report_inlined(reason)
    elif lower_boundary := _runtime.select_boundary(ctx, info):
        pruned_ctx = dataclasses.replace(ctx, avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
        try:
            used_operands = list(itertools.compress(operands, pruned.used_inputs))
            with _jax.make_named_location(ctx, info.label.display_name):
                results = lower_boundary(
                    pruned_ctx, used_operands, jaxpr, info.with_used_operands(pruned.used_inputs)
                )
        except (UnsupportedCallError, CallerDiscardedError) as error:
            # If the user's code is at fault, this raises the error that plain JAX raises.
            outputs = _lower_inline(ctx, operands, call_jaxpr, info)
            if isinstance(error, UnsupportedCallError):
                info.reporter.report_inlined(error.reason)
            return outputs
        if pruned_ctx.tokens_out is not None:
            ctx.set_tokens_out(pruned_ctx.tokens_out)
        return dce.gather_outputs(pruned.output_indices, operands, results)
    return _lower_inline(ctx, operands, call_jaxpr, info)


def _lower_inline(
    ctx: LoweringRuleContext, operands: Sequence[ir.Value], jaxpr: CallJaxpr, info: CallInfo
) -> Sequence[ir.Value]:
    if not (info.root_placement or ctx.module_context.lowering_parameters.for_export):
        attach_record(ctx.module_context.keepalives).inlines_subfunction = True
    body = rewrite_patterns.preserve_patterns(_materialize_lojax(jaxpr))
    return core_call_lowering(ctx, *operands, name=info.label.name, call_jaxpr=body)


def _lower_tiles(
    ctx: LoweringRuleContext, operands: Sequence[ir.Value], jaxpr: tiles.TiledJaxpr, info: CallInfo
) -> Sequence[ir.Value]:
    """Lower `jaxpr` as parallel tiles, else as a loop over tiles, else as an untiled call."""
    batch = FlatBatch(jaxpr, info)
    if not batch.is_batched:
        return lower_call(ctx, *operands, call_jaxpr=jaxpr.row, info=info)
    if reason := batch.find_untileable_reason():
        tiles.warn_not_tiled(info, reason)
    elif _runtime.can_run_tiles_in_parallel(ctx, info) and not _has_sub_byte_dtype(jaxpr):
        # The untiled lowering below reports these errors.
        with contextlib.suppress(UnsupportedCallError, CallerDiscardedError):
            pruned_tile = apply_transform(
                batch.make_tile_jaxpr(), batch.info, transforms.PreLoweringTransform()
            )
            with _jax.make_named_location(ctx, info.label.display_name):
                return parallel.lower_parallel_tiles(ctx, operands, batch, pruned_tile)
    elif not _jax.is_partitioned_automatically(ctx):
        return lower_fun(batch.run_tiles_sequentially)(ctx, *operands)
    return lower_call(ctx, *operands, call_jaxpr=jaxpr.materialize(), info=info)


def _materialize_lojax(jaxpr: CallJaxpr) -> Jaxpr:
    # JAX lowers hijax in the whole caller, but skips a jaxpr that is still lazy at that time.
    return _jax.lower_hijax(materialize(jaxpr))


def _has_sub_byte_dtype(jaxpr: CallJaxpr) -> bool:
    return any(map(_is_sub_byte, [*jaxpr.in_avals, *jaxpr.out_avals]))


def _is_sub_byte(value: jax.Array | jax.core.ShapedArray) -> bool:
    """Return whether several elements of `value` may share a byte, as with int4."""
    is_numeric = value.dtype != jax.float0 and jax.numpy.issubdtype(value.dtype, np.number)
    return is_numeric and _jax.itemsize_bits(value.dtype) < 8


def _call_with_widened_dtypes(
    *operands: jax.Array, jaxpr: Jaxpr, info: CallInfo
) -> list[jax.Array]:
    """Call `jaxpr`, and pass its sub-byte operands and results as float16."""

    def widen_arrays(arrays: Iterable[jax.Array]) -> list[jax.Array]:
        return [array.astype(np.float16) if _is_sub_byte(array) else array for array in arrays]

    def narrow_arrays(
        arrays: Iterable[jax.Array], avals: Iterable[jax.core.ShapedArray]
    ) -> list[jax.Array]:
        return [
            array.astype(aval.dtype) if _is_sub_byte(aval) else array
            for array, aval in zip(arrays, avals, strict=True)
        ]

    def evaluate_widened(*arrays: jax.Array) -> list[jax.Array]:
        return widen_arrays(jaxpr_as_fun(jaxpr)(*narrow_arrays(arrays, jaxpr.in_avals)))

    wide_operands = widen_arrays(operands)
    wide_jaxpr = jax.make_jaxpr(evaluate_widened)(*wide_operands)
    return narrow_arrays(bind_call(wide_jaxpr, info, wide_operands), jaxpr.out_avals)
