"""The callback boundary, which makes each call through Python and needs no C++ library."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import LoweringRuleContext, emit_python_callback

from cachekit import _jax
from cachekit._calls import CallInfo
from cachekit._compiler import CPU_COMPILER, CallingConvention
from cachekit._compiler.lowering_record import attach_record
from cachekit._runtime.cpu import registry
from cachekit._runtime.operands import ResultsAndTokens, emit_with_tokens
from cachekit._trace_cache.manifests import CallJaxpr

_CALLING_CONVENTION = CallingConvention("callback 1", CPU_COMPILER)
_TOKEN_BUFFER = np.zeros(0, bool)


def lower_callback_call(
    ctx: LoweringRuleContext, operands: Sequence[ir.Value], jaxpr: CallJaxpr, info: CallInfo
) -> Sequence[ir.Value]:
    """Emit a Python callback that executes the compiled `jaxpr`."""
    program, _ = registry.compile_or_get_with_linkage(jaxpr, _CALLING_CONVENTION, info)
    attach_record(ctx.module_context.keepalives).programs.append(program)
    token_buffers = [_TOKEN_BUFFER] * len(_jax.list_ordered_effects(jaxpr.effects))

    def execute_callee(*arrays: np.ndarray) -> list[np.ndarray]:
        loaded = program.executable.result().loaded
        device = loaded.local_devices()[0]
        arguments = [
            _jax.put_on_private_device(array, device) for array in [*token_buffers, *arrays]
        ]
        outputs = loaded.execute_sharded(arguments, with_tokens=True)
        outputs.consume_token().block_until_ready()
        results = outputs.disassemble_into_single_device_arrays()[len(token_buffers) :]
        return [_jax.to_numpy(shard) for (shard,) in results]

    def emit_call(ctx: LoweringRuleContext, tokens: list[ir.Value]) -> ResultsAndTokens:
        token = stablehlo.after_all(tokens) if tokens else None
        emit_callback: Any = functools.partial(
            emit_python_callback, has_side_effect=bool(jaxpr.effects)
        )
        results, token, _ = emit_callback(
            ctx, execute_callee, token, list(operands), ctx.avals_in, ctx.avals_out
        )
        if not tokens:
            return results, []
        # A callback returns one token, so a no-op callback produces each of the others.
        empty_ctx = dataclasses.replace(ctx, avals_in=[], avals_out=[])
        other_tokens = [emit_callback(empty_ctx, tuple, token, [], [], [])[1] for _ in tokens[1:]]
        return results, [token, *other_tokens]

    return emit_with_tokens(ctx, jaxpr, emit_call)
