"""Flattens the nested `vmap` axes of a tiled call into one, and builds the jaxpr of a tile."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

from cachekit import _jax
from cachekit._calls import CallInfo
from cachekit._primitive import transforms
from cachekit._primitive.call import bind_call
from cachekit._primitive.tiles import reduction
from cachekit._primitive.tiles.axes import AxisRole, AxisRoles, apply_result_roles, get_batch_dims
from cachekit._primitive.tiles.independence import analyze_row_independence
from cachekit._primitive.tiles.tiled_jaxpr import TiledJaxpr, batch_one_tile
from cachekit._reasons import FallbackKind, Reason
from cachekit._runtime.operands import count_bytes
from cachekit._trace_cache.manifests import (
    CallJaxpr,
    JaxprTransform,
    TransformKind,
    apply_transform,
)

# Flattening broadcasts a value that is mapped along only some axes. This limits their total size.
_MAX_BROADCAST_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class _ApplyRolesTransform(JaxprTransform[transforms.BatchResult]):
    """Converts the results of a row jaxpr that is batched for one tile from `dims` to `roles`."""

    kind = TransformKind("tile", is_pure=True)
    tile_size: int
    dims: transforms.BatchDims
    roles: AxisRoles

    def apply(self, jaxpr: Jaxpr) -> transforms.BatchResult:
        axis = _jax.make_unnamed_axis(self.tile_size)
        tile_jaxpr = apply_result_roles(jaxpr, axis, self.dims, self.roles, True)
        return transforms.BatchResult(tile_jaxpr, get_batch_dims(self.roles))


class FlatBatch:
    """A tiled call during lowering: one axis of `row_count` rows, in tiles of `tile_size`."""

    def __init__(self, tiled: TiledJaxpr, info: CallInfo) -> None:
        spec = tiled.vmap_spec
        all_roles = spec.operand_roles + spec.result_roles
        used_axes = [
            axis
            for axis in range(len(spec.axes))
            if any(roles[axis] is not AxisRole.SHARED for roles in all_roles)
        ]

        def select_used_axes(roles: AxisRoles) -> AxisRoles:
            return tuple(roles[axis] for axis in used_axes)

        self._tiled = tiled
        self._axis_sizes = [spec.axes[axis].size for axis in used_axes]
        self._nested_operand_roles = list(map(select_used_axes, spec.operand_roles))
        self._nested_result_roles = list(map(select_used_axes, spec.result_roles))
        self.is_batched = bool(used_axes)
        self.row_count = math.prod(self._axis_sizes)
        self.tile_size = info.options.tile_size
        self.operand_roles = tuple(map(_merge_roles, self._nested_operand_roles))
        self.result_roles = tuple(map(_merge_roles, self._nested_result_roles))
        # A mapped operand differs between tiles, so it cannot be loop-invariant.
        shared_indices = (
            index for index, role in enumerate(self.operand_roles) if role is AxisRole.SHARED
        )
        self.info = dataclasses.replace(
            info,
            loop_invariant_indices=info.loop_invariant_indices.intersection(shared_indices),
            is_tile=True,
        )

    def find_untileable_reason(self) -> Reason | None:
        row = self._tiled.row
        pairs = zip(
            [*row.in_avals, *row.out_avals],
            self._nested_operand_roles + self._nested_result_roles,
            strict=True,
        )
        bytes_per_row = sum(count_bytes(aval) for aval, roles in pairs if len(set(roles)) > 1)
        broadcast_bytes = self.row_count * bytes_per_row
        if broadcast_bytes > _MAX_BROADCAST_BYTES:
            return Reason(
                FallbackKind.BROADCAST_TOO_LARGE,
                "the values that only some of its vmaps map would be broadcast to "
                f"{broadcast_bytes >> 20} MiB.",
            )
        # Check again, since custom rules may have added equations after the `vmap`.
        return analyze_row_independence(row, self.info).get_fallback_reason()

    def make_tile_jaxpr(self) -> CallJaxpr:
        """Return the jaxpr of one tile. If a result is summed, its last operand is a row mask."""
        batched = batch_one_tile(self._tiled.row, self.operand_roles, self.info)
        transform = _ApplyRolesTransform(self.tile_size, batched.dims, self.result_roles)
        return apply_transform(batched.jaxpr, self.info, transform).jaxpr

    def flatten_operands(self, *operands: jax.Array) -> list[jax.Array]:
        return list(map(self._flatten_operand, operands, self._nested_operand_roles, strict=True))

    def unflatten_results(self, *results: jax.Array) -> list[jax.Array]:
        return list(map(self._unflatten_result, results, self._nested_result_roles, strict=True))

    def run_tiles_sequentially(self, *operands: jax.Array) -> list[jax.Array]:
        """Evaluate the call as a loop over its tiles in the caller."""
        tile_jaxpr = self.make_tile_jaxpr()
        flat_operands = self.flatten_operands(*operands)

        def run_tile(row_indices: jax.Array) -> list[jax.Array]:
            clamped_indices = jnp.minimum(row_indices, self.row_count - 1)
            tile_operands = [
                operand[clamped_indices] if role is AxisRole.MAPPED else operand
                for operand, role in zip(flat_operands, self.operand_roles, strict=True)
            ]
            if AxisRole.SUMMED in self.result_roles:
                tile_operands.append(row_indices == clamped_indices)
            return bind_call(tile_jaxpr, self.info, tile_operands)

        def merge_tiles(stacked: jax.Array, role: AxisRole) -> jax.Array:
            if role is AxisRole.MAPPED:
                return lax.collapse(stacked, 0, 2)[: self.row_count]
            return self.reduce_partial_results(stacked, role)

        tile_count = -(-self.row_count // self.tile_size)
        row_indices = jnp.arange(tile_count * self.tile_size).reshape(-1, self.tile_size)
        stacked_results = lax.map(run_tile, row_indices)
        return self.unflatten_results(
            *map(merge_tiles, stacked_results, self.result_roles, strict=True)
        )

    def reduce_partial_results(
        self, partials: jax.Array, role: AxisRole, axis: int = 0
    ) -> jax.Array:
        """Reduce the per-tile or per-row `partials` of a shared or summed result along `axis`."""
        if role is AxisRole.SUMMED and partials.dtype not in (bool, jax.float0):
            return reduction.sum_along_axis(partials, axis)
        return lax.index_in_dim(partials, 0, axis, keepdims=False)

    def _flatten_operand(self, operand: jax.Array, roles: AxisRoles) -> jax.Array:
        if _merge_roles(roles) is AxisRole.SHARED or len(roles) == 1:
            return operand
        shared_axes = [axis for axis, role in enumerate(roles) if role is AxisRole.SHARED]
        operand = jnp.expand_dims(operand, shared_axes)
        operand = jnp.broadcast_to(operand, (*self._axis_sizes, *operand.shape[len(roles) :]))
        return lax.collapse(operand, 0, len(roles))

    def _unflatten_result(self, result: jax.Array, roles: AxisRoles) -> jax.Array:
        if _merge_roles(roles) is not AxisRole.MAPPED or len(roles) == 1:
            return result
        result = result.reshape(*self._axis_sizes, *result.shape[1:])
        for axis in reversed(range(len(roles))):
            if roles[axis] is not AxisRole.MAPPED:
                result = self.reduce_partial_results(result, roles[axis], axis)
        return result


def _merge_roles(roles: AxisRoles) -> AxisRole:
    """Return the role along the flattened axis. A value with mixed `roles` is broadcast."""
    if not roles:
        return AxisRole.SHARED
    return roles[0] if len(set(roles)) == 1 else AxisRole.MAPPED
