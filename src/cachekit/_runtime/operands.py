"""The representation of operands, results and effect tokens at a boundary."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import LoweringRuleContext, TokenSet

from cachekit import _jax
from cachekit._trace_cache.manifests import CallJaxpr

type ResultsAndTokens = tuple[Sequence[ir.Value], Sequence[ir.Value]]
"""The results of a call, and its output tokens."""


def get_buffer_aval(aval: Any) -> ShapedArray:
    """Return the type of the buffer that stores `aval`, such as `u32[2]` for a PRNG key."""
    aval = _jax.physical_aval(aval)
    return ShapedArray(aval.shape, bool if aval.dtype == jax.float0 else aval.dtype)


def count_bytes(aval: ShapedArray) -> int:
    aval = get_buffer_aval(aval)
    return aval.size * np.dtype(aval.dtype).itemsize


def add_optimization_barrier(values: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Prevent XLA from fusing a slice or an update of `values` into the call.

    The stored kernels assume that each buffer is aligned and overlaps no other. Fused, `f(x[1:])`
    would get a pointer into `x`, and `x.at[i].set(f(x[i]))` one buffer as operand and result. A
    fused call also enters a CUDA graph whole or not at all.
    """
    return list(stablehlo.OptimizationBarrierOp(values).results) if values else values


def emit_with_tokens(
    ctx: LoweringRuleContext,
    jaxpr: CallJaxpr,
    emit_call: Callable[[LoweringRuleContext, list[ir.Value]], ResultsAndTokens],
) -> Sequence[ir.Value]:
    """Call `emit_call(ctx, tokens)` with buffer types in `ctx`, and return the results.

    There is a token for each ordered effect. XLA aborts if a program returns one token twice.
    """
    effects = _jax.list_ordered_effects(jaxpr.effects)
    buffer_ctx = dataclasses.replace(
        ctx,
        avals_in=list(map(get_buffer_aval, ctx.avals_in)),
        avals_out=list(map(get_buffer_aval, ctx.avals_out)),
    )
    results, tokens = emit_call(buffer_ctx, list(map(ctx.tokens_in.get, effects)))
    if effects:
        output_tokens = TokenSet(dict(zip(effects, tokens, strict=True)))
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(output_tokens))
    return list(results)
