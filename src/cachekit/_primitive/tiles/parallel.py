"""Lowers a tiled call for the native CPU boundary, which runs the tiles in parallel.

Each operand and result of the custom call has a leading group axis. That is the only axis along
which XLA can shard the call, so each device gets its own rows and a copy of the shared operands.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringRuleContext, lower_fun

from cachekit import _jax
from cachekit._passes import dce
from cachekit._primitive.tiles.axes import AxisRole
from cachekit._primitive.tiles.flat_batch import FlatBatch
from cachekit._primitive.transforms import PreLoweringResult
from cachekit._runtime.cpu import native
from cachekit._runtime.operands import get_buffer_aval

type ValuesAndAvals = tuple[Sequence[ir.Value], Sequence[ShapedArray]]

_ROW_MASK_CODE = "m"


def lower_parallel_tiles(
    ctx: LoweringRuleContext,
    operands: Sequence[ir.Value],
    batch: FlatBatch,
    pruned_tile: PreLoweringResult,
) -> Sequence[ir.Value]:
    """Emit one custom call that runs `pruned_tile.jaxpr` on each tile of `batch`."""
    tile_jaxpr = pruned_tile.jaxpr
    used_inputs = pruned_tile.used_inputs
    device_count = _jax.count_caller_devices(ctx) if _jax.is_partitioned_automatically(ctx) else 1
    group_count = math.gcd(batch.row_count, device_count)
    rows_per_group = batch.row_count // group_count
    role_by_source = dict(zip(pruned_tile.output_indices, batch.result_roles, strict=True))
    result_roles = [
        role_by_source[len(used_inputs) + index] for index in range(len(tile_jaxpr.out_avals))
    ]

    def group_operands(*flat_operands: jax.Array) -> list[jax.Array]:
        grouped = [
            operand.reshape(group_count, rows_per_group, *operand.shape[1:])
            if role is AxisRole.MAPPED
            else lax.broadcast(operand, [group_count])
            for operand, role in zip(flat_operands, batch.operand_roles, strict=True)
        ]
        row_mask = jnp.ones((group_count, rows_per_group), bool)
        return [*itertools.compress([*grouped, row_mask], used_inputs), row_mask]

    def get_grouped_aval(tile_aval: ShapedArray, role: AxisRole) -> ShapedArray:
        aval = get_buffer_aval(tile_aval)
        if role is AxisRole.MAPPED:
            return ShapedArray((group_count, rows_per_group, *aval.shape[1:]), aval.dtype)
        partial_count = -(-rows_per_group // batch.tile_size) if role is AxisRole.SUMMED else 1
        return ShapedArray((group_count, partial_count, *aval.shape), aval.dtype)

    def ungroup_results(*operands_and_results: jax.Array) -> list[jax.Array]:
        operand_count = len(batch.operand_roles)
        collapsed = (lax.collapse(result, 0, 2) for result in operands_and_results[operand_count:])
        results = [
            result if role is AxisRole.MAPPED else batch.reduce_partial_results(result, role)
            for result, role in zip(collapsed, result_roles, strict=True)
        ]
        # `None` stands for the row mask, if the tile has one.
        inputs: list[Any] = [*operands_and_results[:operand_count], None][: len(used_inputs)]
        outputs = dce.gather_outputs(pruned_tile.output_indices, inputs, results)
        return batch.unflatten_results(*outputs)

    with _jax.use_empty_mesh():
        buffer_avals = list(map(get_buffer_aval, ctx.avals_in))
        flat_operands, flat_avals = _lower_function(
            ctx, batch.flatten_operands, operands, buffer_avals
        )
        call_operands, avals_in = _lower_function(ctx, group_operands, flat_operands, flat_avals)
        avals_out = list(map(get_grouped_aval, tile_jaxpr.out_avals, result_roles, strict=True))
    operand_codes = [*map(_get_role_code, batch.operand_roles), _ROW_MASK_CODE]
    tile_spec = native.TileSpec(
        batch.tile_size,
        "".join(itertools.compress(operand_codes, used_inputs)) + _ROW_MASK_CODE,
        "".join(map(_get_role_code, result_roles)),
    )
    call_ctx = dataclasses.replace(ctx, avals_in=avals_in, avals_out=avals_out)
    results = native.lower_tiled_call(
        call_ctx, call_operands, tile_jaxpr, batch.info.with_used_operands(used_inputs), tile_spec
    )
    with _jax.use_empty_mesh():
        outputs, _ = _lower_function(
            ctx, ungroup_results, [*flat_operands, *results], [*flat_avals, *avals_out]
        )
    return outputs


def _get_role_code(role: AxisRole) -> str:
    """Return the character that encodes `role` in a `TileSpec`."""
    return "r" if role is AxisRole.MAPPED else "s"


def _lower_function(
    ctx: LoweringRuleContext,
    function: Callable[..., list[jax.Array]],
    operands: Sequence[ir.Value],
    avals: Sequence[ShapedArray],
) -> ValuesAndAvals:
    avals_in = [ShapedArray(aval.shape, aval.dtype) for aval in avals]
    avals_out = jax.make_jaxpr(function)(*avals_in).out_avals
    function_ctx = dataclasses.replace(ctx, avals_in=avals_in, avals_out=avals_out, tokens_out=None)
    return lower_fun(function)(function_ctx, *operands), avals_out
