"""Defers the `vmap` of a call until the call is lowered.

The call keeps the jaxpr of one row, with the role of each operand and result: mapped, shared or
summed. If the rows are independent, `vmap` commutes with each transformation T, so that

    T(vmap(row)) = vmap(T(row))

Each transform is therefore applied to the row, and no jaxpr, manifest or program depends on the
batch size. It remains to derive the roles on the right-hand side.

- A tangent has the role of its primal, and a reordered operand or result keeps its role.
- A new residual is mapped if it depends on a mapped operand. Batching the row determines that.
- Transposition swaps broadcasts and sums. A shared operand is broadcast to every row, so its
  cotangent is summed over the rows. A summed result has a shared cotangent.

The identity fails where a custom rule can distinguish a row from a batch. The transform is then
applied to the whole batch, with a warning.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.interpreters import batching

from cachekit import _jax
from cachekit._calls import CallInfo
from cachekit._compiler import rewrite_patterns
from cachekit._passes import residuals
from cachekit._primitive import transforms
from cachekit._primitive.call import bind_call
from cachekit._primitive.tiles.axes import (
    AxisRole,
    AxisRoles,
    apply_result_roles,
    get_batch_dims,
    get_batched_aval,
    get_row_aval,
)
from cachekit._primitive.tiles.independence import RowIndependenceAnalysis, analyze_row_independence
from cachekit._reasons import FallbackError, FallbackKind, Reason
from cachekit._trace_cache.manifests import (
    CallJaxpr,
    JaxprTransform,
    OpaqueJaxpr,
    TransformResult,
    apply_transform,
    materialize,
)

_EFFECTS_REASON = Reason(
    FallbackKind.SIDE_EFFECT, "its derivative has side effects, or refers to other devices."
)


@dataclass(frozen=True)
class VmapSpec:
    """The `vmap` axes around a row, and the roles of its operands and results along them."""

    axes: tuple[_jax.AxisData, ...]
    """Outermost first."""
    operand_roles: tuple[AxisRoles, ...]
    result_roles: tuple[AxisRoles, ...]


class _UntileableError(FallbackError):
    """A transform must be applied to the whole batch."""


class TiledJaxpr(OpaqueJaxpr):
    """The jaxpr of a whole batch, represented by that of one `row`, which may be lazy."""

    def __init__(self, row: CallJaxpr, vmap_spec: VmapSpec, is_pruned: bool = False) -> None:
        self.row = row
        self.vmap_spec = vmap_spec
        self.is_pruned = is_pruned
        self.effects = frozenset()
        self.in_avals = [
            get_batched_aval(aval, roles, vmap_spec.axes)
            for aval, roles in zip(row.in_avals, vmap_spec.operand_roles, strict=True)
        ]
        self.out_avals = [
            get_batched_aval(aval, roles, vmap_spec.axes)
            for aval, roles in zip(row.out_avals, vmap_spec.result_roles, strict=True)
        ]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TiledJaxpr)
            and self.row is other.row
            and self.vmap_spec == other.vmap_spec
        )

    def __hash__(self) -> int:
        return hash((id(self.row), self.vmap_spec.axes))

    def __repr__(self) -> str:
        return f"tiles of {[axis.size for axis in self.vmap_spec.axes]}"

    def materialize(self) -> Jaxpr:
        jaxpr = materialize(self.row)
        for index, axis in reversed(list(enumerate(self.vmap_spec.axes))):
            in_dims = get_batch_dims([roles[index] for roles in self.vmap_spec.operand_roles])
            batched, out_dims = _jax.batch_jaxpr(jaxpr, axis, in_dims)
            result_roles = tuple(roles[index] for roles in self.vmap_spec.result_roles)
            jaxpr = apply_result_roles(batched, axis, tuple(out_dims), result_roles, False)
        return jaxpr

    def without_manifests(self) -> TiledJaxpr:
        return TiledJaxpr(materialize(self.row), self.vmap_spec)

    def apply_transform[R: TransformResult](
        self, info: CallInfo, transform: JaxprTransform[R]
    ) -> R:
        try:
            if result := _RowTransformer(self, info).apply_transform(transform):
                return cast(R, result)
        except _UntileableError as error:
            warn_not_tiled(info, error.reason)
        return transform.apply(self.materialize())

    def group_cotangents(self, has_cotangent: Sequence[bool]) -> list[transforms.BoolMask]:
        """Partition the results that have a cotangent into groups, one per transposed call.

        The transposed call broadcasts the cotangent of a shared result to every row. It must count
        once, while the cotangents of a mapped result are summed over the rows. Dividing it by the
        row count would underflow, and passing zeros to all rows but one would multiply them by
        infinities. But a transpose is linear, so it can be applied to each group and then summed.
        A group consists of the results that are shared along the same axes.
        """
        shared_axes = [_get_shared_axes([roles]) for roles in self.vmap_spec.result_roles]
        groups = [
            tuple(
                is_nonzero and axes == group_axes
                for is_nonzero, axes in zip(has_cotangent, shared_axes, strict=True)
            )
            for group_axes in dict.fromkeys(itertools.compress(shared_axes, has_cotangent))
        ]
        return groups or [tuple(has_cotangent)]

    def mask_duplicate_cotangents(
        self, group: Sequence[bool], operand_index: int, cotangent: jax.Array
    ) -> jax.Array:
        """Zero the duplicate rows of `cotangent`, an output of the transposed call of `group`.

        A shared result is taken from the first row. It can depend on a mapped operand whose rows
        are equal, and then only the first of those rows gets a cotangent.
        """
        shared_axes = _get_shared_axes(_select_roles(self.vmap_spec.result_roles, group))
        roles = self.vmap_spec.operand_roles[operand_index]
        mapped_axes = [axis for axis, role in enumerate(roles) if role is AxisRole.MAPPED]
        for dim, axis in enumerate(mapped_axes):
            if axis in shared_axes and cotangent.dtype != jax.float0:
                is_first = jnp.arange(cotangent.shape[dim]) == 0
                is_first = jnp.expand_dims(is_first, range(1, cotangent.ndim - dim))
                cotangent = jnp.where(is_first, cotangent, jnp.zeros_like(cotangent))
        return cotangent


class _RowTransformer:
    """Applies a transform to the row of a `TiledJaxpr`, and tiles the jaxprs of the result."""

    def __init__(self, tiled: TiledJaxpr, info: CallInfo) -> None:
        self._row = tiled.row
        self._info = info
        self._axes = tiled.vmap_spec.axes
        self._operand_roles = list(tiled.vmap_spec.operand_roles)
        self._result_roles = list(tiled.vmap_spec.result_roles)

    def apply_transform(self, transform: object) -> TransformResult | None:
        """Return `None` if `transform` needs the whole batch, as an untiled `vmap` does."""
        match transform:
            case RowIndependenceAnalysis():
                return analyze_row_independence(self._row, self._info)
            case rewrite_patterns.FindPatternEndpoints():
                endpoints = apply_transform(self._row, self._info, transform)
                # Drop the shapes, which are those of a row and do not apply to the batch.
                producers = [
                    (producer[0], None) if producer and isinstance(producer[0], str) else None
                    for producer in endpoints.producers
                ]
                return replace(endpoints, producers=producers)
            case rewrite_patterns.ReconvertMasksTransform(shapes):
                row_transform = rewrite_patterns.ReconvertMasksTransform(
                    tuple((index, None) for index, _ in shapes)
                )
                row = apply_transform(self._row, self._info, row_transform).jaxpr
                return rewrite_patterns.ReconvertMasksResult(
                    self._make_tiled_jaxpr(row, self._operand_roles, self._result_roles)
                )
            case transforms.DceTransform():
                return self._apply_dce(transform)
            case transforms.JvpTransform():
                return self._apply_jvp(transform)
            case transforms.LinearizeTransform():
                return self._apply_linearize(transform)
            case transforms.PartialEvalTransform():
                return self._apply_partial_eval(transform)
            case transforms.TransposeTransform():
                return self._apply_transpose(transform)
            case transforms.CheckpointTransform():
                return self._apply_checkpoint(transform)
        return None

    def _apply_dce(self, transform: transforms.DceTransform) -> transforms.DceResult:
        pruned = apply_transform(self._row, self._info, transform)
        operand_roles = _select_roles(self._operand_roles, pruned.used_inputs)
        spec = self._make_tiled_jaxpr(pruned.jaxpr, operand_roles, self._result_roles).vmap_spec
        return replace(pruned, jaxpr=TiledJaxpr(pruned.jaxpr, spec, is_pruned=True))

    def _apply_jvp(self, transform: transforms.JvpTransform) -> transforms.JvpResult:
        self._check_input_tangents(transform.nonzero)
        jvp = apply_transform(self._row, self._info, transform)
        self._check_derivative([jvp.jaxpr], jvp.nonzero_out)
        operand_roles = self._operand_roles + _select_roles(self._operand_roles, transform.nonzero)
        result_roles = self._result_roles + _select_roles(self._result_roles, jvp.nonzero_out)
        return replace(jvp, jaxpr=self._make_tiled_jaxpr(jvp.jaxpr, operand_roles, result_roles))

    def _apply_linearize(
        self, transform: transforms.LinearizeTransform
    ) -> transforms.PartialEvalResult:
        self._check_input_tangents(transform.nonzero)
        split = apply_transform(self._row, self._info, transform)
        self._check_derivative([split.known_jaxpr, split.unknown_jaxpr], split.unknown_out)
        return self._tile_partial_eval_result(
            split, self._operand_roles, self._result_roles, transform.nonzero
        )

    def _apply_partial_eval(
        self, transform: transforms.PartialEvalTransform
    ) -> transforms.PartialEvalResult:
        split = apply_transform(self._row, self._info, transform)
        operand_roles = _select_roles(self._operand_roles, transform.unknown, invert=True)
        result_roles = _select_roles(self._result_roles, split.unknown_out, invert=True)
        return self._tile_partial_eval_result(split, operand_roles, result_roles, transform.unknown)

    def _tile_partial_eval_result(
        self,
        split: transforms.PartialEvalResult,
        known_operand_roles: list[AxisRoles],
        known_result_roles: list[AxisRoles],
        unknown_in: transforms.BoolMask,
    ) -> transforms.PartialEvalResult:
        """Tile both jaxprs of `split`. `unknown_in` selects the operands of the unknown one."""
        known = self._make_tiled_jaxpr(split.known_jaxpr, known_operand_roles, known_result_roles)
        const_roles = [(AxisRole.SHARED,) * len(self._axes)] * len(split.consts)
        extra_roles = known.vmap_spec.result_roles[len(known_result_roles) :]
        leading, trailing = residuals.gather_residuals(
            split.residuals, const_roles + known_operand_roles, extra_roles
        )
        unknown = self._make_tiled_jaxpr(
            split.unknown_jaxpr,
            leading + _select_roles(self._operand_roles, unknown_in) + trailing,
            _select_roles(self._result_roles, split.unknown_out),
        )
        return replace(split, known_jaxpr=known, unknown_jaxpr=unknown)

    def _apply_transpose(
        self, transform: transforms.TransposeTransform
    ) -> transforms.TransposeResult:
        nonlinear_roles = _select_roles(self._operand_roles, transform.linear, invert=True)
        primal_out_roles = _select_roles(self._result_roles, transform.has_cotangent)
        row_avals = tuple(
            map(get_row_aval, transform.avals, nonlinear_roles + primal_out_roles, strict=False)
        )
        transposed = apply_transform(self._row, self._info, replace(transform, avals=row_avals))
        cotangent_roles = [
            tuple(AxisRole.SHARED if role is AxisRole.SUMMED else role for role in roles)
            for roles in primal_out_roles
        ]
        # Along these axes each row computes the complete cotangent, so it is not summed.
        shared_axes = _get_shared_axes(primal_out_roles)
        result_roles = [
            tuple(
                AxisRole.SUMMED if role is AxisRole.SHARED and axis not in shared_axes else role
                for axis, role in enumerate(roles)
            )
            for roles in _select_roles(self._operand_roles, transposed.nonzero)
        ]
        tiled = self._make_tiled_jaxpr(
            transposed.jaxpr, nonlinear_roles + cotangent_roles, result_roles
        )
        if not transposed.jaxpr.effects:
            return replace(transposed, jaxpr=tiled)
        warn_not_tiled(self._info, _EFFECTS_REASON)
        return replace(transposed, jaxpr=tiled.materialize())

    def _apply_checkpoint(
        self, transform: transforms.CheckpointTransform
    ) -> transforms.CheckpointResult:
        if any(AxisRole.SUMMED in roles for roles in self._result_roles):
            raise _UntileableError(
                Reason(
                    FallbackKind.CHECKPOINTED_DERIVATIVE,
                    "it is a derivative, which is differentiated again under jax.checkpoint.",
                )
            )
        split = apply_transform(self._row, self._info, transform)
        roles_by_index = dict(enumerate(self._operand_roles + self._result_roles))

        def tile_call(call: transforms.IndexedCall) -> transforms.IndexedCall:
            tiled = self._make_tiled_jaxpr(
                call.jaxpr,
                [roles_by_index[index] for index in call.operand_indices],
                [roles_by_index.get(index) for index in call.result_indices],
            )
            roles_by_index.update(
                zip(call.result_indices, tiled.vmap_spec.result_roles, strict=True)
            )
            return replace(call, jaxpr=tiled)

        return replace(split, forward=tile_call(split.forward), backward=tile_call(split.backward))

    def _check_input_tangents(self, nonzero: transforms.BoolMask) -> None:
        """Raise `_UntileableError` if the per-row derivative may differ from that of the batch."""
        analysis = analyze_row_independence(self._row, self._info)
        has_shared_tangent = bool(_get_shared_axes(_select_roles(self._operand_roles, nonzero)))
        if analysis.has_custom_vjp and has_shared_tangent:
            raise _UntileableError(
                Reason(
                    FallbackKind.CUSTOM_DERIVATIVE,
                    "a custom_vjp in it may need the sum over all rows of a gradient.",
                )
            )
        if analysis.has_custom_rule and any(map(_jax.is_named_axis, self._axes)):
            raise _UntileableError(
                Reason(
                    FallbackKind.CUSTOM_DERIVATIVE,
                    "a custom derivative in it may refer to the named axis of the vmap.",
                )
            )

    def _check_derivative(
        self, jaxprs: Iterable[CallJaxpr], nonzero_out: transforms.BoolMask
    ) -> None:
        """Raise `_UntileableError` if `jaxprs`, the derivative of the row, cannot be tiled."""
        if any(jaxpr.effects for jaxpr in jaxprs):
            raise _UntileableError(_EFFECTS_REASON)
        has_shared_tangent = bool(_get_shared_axes(_select_roles(self._result_roles, nonzero_out)))
        if has_shared_tangent and analyze_row_independence(self._row, self._info).has_custom_rule:
            raise _UntileableError(
                Reason(
                    FallbackKind.CUSTOM_DERIVATIVE,
                    "a custom derivative in it may make a shared result differ by row.",
                )
            )

    def _make_tiled_jaxpr(
        self,
        row: CallJaxpr,
        operand_roles: Sequence[AxisRoles],
        result_roles: Sequence[AxisRoles | None],
    ) -> TiledJaxpr:
        """Tile `row`, and infer by batching each of `result_roles` that is `None` or omitted."""
        declared_roles = [*result_roles, *[None] * (len(row.out_avals) - len(result_roles))]
        inferred_by_axis = []
        if None in declared_roles:
            inferred_by_axis = [
                _infer_result_roles(row, [roles[axis] for roles in operand_roles], self._info)
                for axis in range(len(self._axes))
            ]
        complete_roles = tuple(
            roles or tuple(inferred[index] for inferred in inferred_by_axis)
            for index, roles in enumerate(declared_roles)
        )
        return TiledJaxpr(row, VmapSpec(self._axes, tuple(operand_roles), complete_roles))


def bind_under_vmap(
    jaxpr: CallJaxpr,
    info: CallInfo,
    axis: _jax.AxisData,
    operands: Sequence[jax.Array],
    dims: transforms.BatchDims,
) -> tuple[list[jax.Array], list[int | None]] | None:
    """Bind a tiled call and return its results and their batch dimensions, or `None` if untiled."""
    if not info.options.tile or not isinstance(axis.size, int) or not axis.size:
        return None
    if not isinstance(jaxpr, TiledJaxpr):
        reason = analyze_row_independence(jaxpr, info).get_fallback_reason()
        reason = reason or _find_untileable_type_reason(jaxpr)
        if reason:
            warn_not_tiled(info, reason)
            return None
        empty_spec = VmapSpec((), ((),) * len(jaxpr.in_avals), ((),) * len(jaxpr.out_avals))
        jaxpr = TiledJaxpr(jaxpr, empty_spec)
        info = info.with_transformation("vmap", {"tile": str(info.options.tile)})
    operand_roles = _convert_dims_to_roles(dims)
    result_roles = _infer_result_roles(jaxpr.row, operand_roles, info)
    spec = VmapSpec(
        (axis, *jaxpr.vmap_spec.axes),
        _prepend_roles(operand_roles, jaxpr.vmap_spec.operand_roles),
        _prepend_roles(result_roles, jaxpr.vmap_spec.result_roles),
    )
    operands = [
        batching.bdim_at_front(operand, dim, axis.size) if dim else operand
        for operand, dim in zip(operands, dims, strict=True)
    ]
    results = bind_call(TiledJaxpr(jaxpr.row, spec), info, operands)
    return results, list(get_batch_dims(result_roles))


def batch_one_tile(
    row: CallJaxpr, operand_roles: Sequence[AxisRole], info: CallInfo
) -> transforms.BatchResult:
    axis = _jax.make_unnamed_axis(info.options.tile_size)
    transform = transforms.BatchTransform(axis, get_batch_dims(operand_roles))
    return apply_transform(row, info, transform)


def warn_not_tiled(info: CallInfo, reason: Reason) -> None:
    info.reporter.warn(
        f"{info.label.display_name} is compiled for the whole batch, not for a tile: "
        f"{reason.detail} Pass tile=0 to accept that.",
        _cause=reason,
    )


def _find_untileable_type_reason(jaxpr: CallJaxpr) -> Reason | None:
    for aval in [*jaxpr.in_avals, *jaxpr.out_avals]:
        if not isinstance(aval, ShapedArray) or any(aval.sharding.spec):
            return Reason(
                FallbackKind.UNSUPPORTED_TYPE, f"a row has an operand or result of type {aval}."
            )
    return None


def _infer_result_roles(
    row: CallJaxpr, operand_roles: Sequence[AxisRole], info: CallInfo
) -> list[AxisRole]:
    return _convert_dims_to_roles(batch_one_tile(row, operand_roles, info).dims)


def _convert_dims_to_roles(dims: transforms.BatchDims) -> list[AxisRole]:
    return [AxisRole.SHARED if dim is None else AxisRole.MAPPED for dim in dims]


def _prepend_roles(
    outer_roles: Sequence[AxisRole], inner_roles: Sequence[AxisRoles]
) -> tuple[AxisRoles, ...]:
    return tuple((outer, *inner) for outer, inner in zip(outer_roles, inner_roles, strict=True))


def _select_roles(
    value_roles: Sequence[AxisRoles], mask: Sequence[bool], *, invert: bool = False
) -> list[AxisRoles]:
    return [roles for roles, is_set in zip(value_roles, mask, strict=True) if is_set != invert]


def _get_shared_axes(value_roles: Sequence[AxisRoles]) -> frozenset[int]:
    """Return the axes along which any of `value_roles` is shared."""
    return frozenset(
        axis for roles in value_roles for axis, role in enumerate(roles) if role is AxisRole.SHARED
    )
