"""Emits the custom calls that native.cc handles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import LoweringRuleContext

from cachekit import _jax
from cachekit._calls import CallInfo
from cachekit._compiler.bindings import AliasTable
from cachekit._compiler.lowering_record import attach_record
from cachekit._runtime.cpu import registry
from cachekit._runtime.operands import ResultsAndTokens, emit_with_tokens
from cachekit._trace_cache.manifests import CallJaxpr


class TileSpec(NamedTuple):
    """How a call is sliced into tiles. A role is one character, which tiles.h defines."""

    tile_size: int
    operand_roles: str
    result_roles: str


def lower_native_call(
    ctx: LoweringRuleContext, operands: Sequence[ir.Value], jaxpr: CallJaxpr, info: CallInfo
) -> Sequence[ir.Value]:
    """Emit a `cachekit_call` of the compiled `jaxpr`."""
    program_name, operand_order = _prepare_call(ctx, jaxpr, info)

    def emit_call(ctx: LoweringRuleContext, tokens: list[ir.Value]) -> ResultsAndTokens:
        token_avals = [_jax.abstract_token] * len(tokens)
        avals_in = [ctx.avals_in[i] for i in operand_order]
        results: Any = jax.ffi.ffi_lowering("cachekit_call", has_side_effect=bool(jaxpr.effects))(
            replace(ctx, avals_in=avals_in + token_avals, avals_out=ctx.avals_out + token_avals),
            *[operands[i] for i in operand_order],
            *tokens,
            program=program_name,
        )
        return list(results)[: len(ctx.avals_out)], list(results)[len(ctx.avals_out) :]

    return emit_with_tokens(ctx, jaxpr, emit_call)


def lower_tiled_call(
    ctx: LoweringRuleContext,
    operands: Sequence[ir.Value],
    tile_jaxpr: CallJaxpr,
    info: CallInfo,
    tile_spec: TileSpec,
) -> Sequence[ir.Value]:
    """Emit a `cachekit_tiles` call, which runs `tile_jaxpr` once for each tile.

    `operands` are those of `tile_jaxpr` for all rows, followed by a mask with one byte per row.
    """
    program_name, operand_order = _prepare_call(ctx, tile_jaxpr, info)
    operand_order = [*operand_order, len(operands) - 1]
    ctx = replace(ctx, avals_in=[ctx.avals_in[i] for i in operand_order])
    is_sharded = _jax.is_partitioned_automatically(ctx)
    attributes = _jax.make_batch_sharding_attributes(ctx) if is_sharded else None
    results: Any = jax.ffi.ffi_lowering("cachekit_tiles", extra_attributes=attributes)(
        ctx,
        *[operands[i] for i in operand_order],
        program=program_name,
        tile_rows=np.int64(tile_spec.tile_size),
        operand_roles="".join(tile_spec.operand_roles[i] for i in operand_order),
        result_roles=tile_spec.result_roles,
    )
    return list(results)


def _prepare_call(
    ctx: LoweringRuleContext, jaxpr: CallJaxpr, info: CallInfo
) -> tuple[str, list[int]]:
    """Return the name or alias by which the caller refers to the callee, and the operand order."""
    callee = registry.prepare_callee(jaxpr, info)
    name = callee.name
    operand_order = callee.operand_order
    record = attach_record(ctx.module_context.keepalives)
    record.programs.append(callee.program)
    if _jax.is_caller_subfunction(ctx):
        # The alias is part of the caller's key.
        name = AliasTable(record.bindings).assign_keyed_alias(
            name, callee.program.key, callee.make_binding, is_caller_subfunction=True
        )
        record.callees.append(callee.to_stored_callee(name, info))
    elif aliases := _jax.get_caller_alias_table(ctx):
        name = aliases.assign_labeled_alias(name, info.label.name, callee.make_binding)
        # The caller must not depend on the callee's `OperandPlan`, so native.cc does the permuting.
        operand_order = sorted(operand_order)
        aliases.record_callee(callee.to_stored_callee(name, info))
    elif _jax.is_compile_intercepted():
        name = AliasTable(record.bindings).assign_keyed_alias(
            name, callee.program.key, callee.make_binding, is_caller_subfunction=False
        )
    _force_async_dispatch(ctx)
    return name.decode(), operand_order


def _force_async_dispatch(ctx: LoweringRuleContext) -> None:
    """Add dummy arithmetic to the caller, once and outside its loops.

    XLA assigns no cost to a custom call, and runs a program of under a thousand operations on the
    dispatching thread. A long scan would then block that thread, and Ctrl-C with it.
    """
    module_context = ctx.module_context
    attributes = module_context.module.operation.attributes
    if (
        "cachekit.ballast" in attributes
        or _jax.is_caller_subfunction(ctx)
        or _jax.count_caller_devices(ctx) > 1
    ):
        return
    attributes["cachekit.ballast"] = ir.UnitAttr.get()
    entry_block = module_context.symbol_table["main"].regions[0].blocks[0]
    with ir.InsertionPoint.at_block_begin(entry_block):
        iota = stablehlo.iota(ir.Type.parse("tensor<2048xi16>"), 0)
        stablehlo.custom_call(
            [],
            [stablehlo.multiply(iota, iota)],
            "cachekit_ballast",
            has_side_effect=True,
            backend_config=ir.DictAttr.get({}),
            api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
        )
