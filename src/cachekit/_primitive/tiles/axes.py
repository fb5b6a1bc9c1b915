"""The role of a value along each `vmap` axis of a tiled call, and its conversions."""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.interpreters import batching

from cachekit import _jax
from cachekit._primitive.tiles import reduction
from cachekit._primitive.transforms import BatchDims
from cachekit._substitution import substitute_variables


class AxisRole(enum.StrEnum):
    MAPPED = "mapped"
    """The value has one row per element of the batch."""
    SHARED = "shared"
    """The value is the same for all rows."""
    SUMMED = "summed"
    """The value is a result that is summed over the rows, like a shared operand's gradient."""


type AxisRoles = tuple[AxisRole, ...]
"""A value's role along each axis, outermost first. The mapped axes lead its shape in that order."""


def get_batched_aval(
    row_aval: ShapedArray, roles: AxisRoles, axes: Sequence[_jax.AxisData]
) -> ShapedArray:
    aval = row_aval
    for role, axis in reversed(list(zip(roles, axes, strict=True))):
        if role is AxisRole.MAPPED:
            aval = _jax.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
    return aval


def get_row_aval(batched_aval: ShapedArray, roles: AxisRoles) -> ShapedArray:
    aval = batched_aval
    for _ in range(roles.count(AxisRole.MAPPED)):
        aval = _jax.mapped_aval(aval.shape[0], 0, aval)
    return aval


def get_batch_dims(roles: Sequence[AxisRole]) -> BatchDims:
    return tuple(0 if role is AxisRole.MAPPED else None for role in roles)


@_jax.memoize
def apply_result_roles(
    batched: Jaxpr, axis: _jax.AxisData, dims: BatchDims, roles: AxisRoles, is_padded: bool
) -> Jaxpr:
    """Convert each result of `batched` from its batch dimension in `dims` to its role in `roles`.

    If `is_padded` and a result is summed, the new jaxpr takes one more operand: a mask of the rows
    that are not padding. It is applied with a select and not a product, since a padding row may be
    infinite.
    """

    def convert_result(
        result: jax.Array, dim: int | None, role: AxisRole, row_mask: jax.Array | None
    ) -> jax.Array:
        if role is AxisRole.SHARED and dim is None:
            return result
        result = batching.bdim_at_front(result, dim, axis.size, axis.explicit_mesh_axis)
        if role is AxisRole.MAPPED:
            return result
        if role is AxisRole.SHARED or result.dtype == jax.float0:
            return result[0]  # A custom rule has batched a value whose rows are equal.
        if row_mask is not None:
            result = jnp.where(jnp.expand_dims(row_mask, range(1, result.ndim)), result, 0)
        return reduction.sum_along_axis(result, 0)

    def convert_results(results: list[jax.Array], row_mask: jax.Array | None) -> list[jax.Array]:
        return [
            convert_result(result, dim, role, row_mask)
            for result, dim, role in zip(results, dims, roles, strict=True)
        ]

    mask_aval = ShapedArray((axis.size,), bool) if is_padded and AxisRole.SUMMED in roles else None
    return _compose_jaxprs(batched, jax.make_jaxpr(convert_results)(batched.out_avals, mask_aval))


def _compose_jaxprs(first: Jaxpr, second: Jaxpr) -> Jaxpr:
    """Pass the results of `first` to `second`, whose other inputs become trailing inputs."""
    assert not second.consts
    open_first = _jax.open_jaxpr(first)
    substitutions = dict(zip(second.invars, open_first.outvars, strict=False))

    second_eqns = [
        eqn.replace(invars=substitute_variables(eqn.invars, substitutions)) for eqn in second.eqns
    ]
    composed = _jax.replace_jaxpr(
        open_first,
        invars=[*open_first.invars, *second.invars[len(open_first.outvars) :]],
        eqns=[*open_first.eqns, *second_eqns],
        outvars=substitute_variables(second.outvars, substitutions),
    )
    return _jax.close_jaxpr(composed, first.consts)
