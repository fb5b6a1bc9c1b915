"""The jaxpr transforms that the rules of `call_p` apply, each preceded by its result type.

A transform's result is memoized for the lifetime of its input jaxpr. So equal calls get the same
new jaxpr object, and JAX's caches hit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import ad
from jax.tree_util import PyTreeDef

from cachekit import _jax
from cachekit._passes import convolution_layout, dce, residuals
from cachekit._trace_cache.manifests.jaxpr_transform import (
    CallJaxpr,
    JaxprTransform,
    TransformKind,
    TransformResult,
)

type BoolMask = tuple[bool, ...]
type BatchDims = tuple[int | None, ...]
"""For each value, the dimension along which it is batched, or `None` if it is not."""


@dataclass(frozen=True)
class BatchResult(TransformResult):
    jaxpr: CallJaxpr
    dims: BatchDims


@dataclass(frozen=True)
class BatchTransform(JaxprTransform[BatchResult]):
    kind = TransformKind("vmap", runs_custom_rules=True)
    axis: _jax.AxisData
    dims: BatchDims

    def apply(self, jaxpr: Jaxpr) -> BatchResult:
        batched, dims = _jax.batch_jaxpr(jaxpr, self.axis, self.dims)
        return BatchResult(batched, tuple(dims))

    def get_key(self) -> str:
        axis = self.axis
        name = axis.name if isinstance(axis.name, str) else None  # Manifests have only str names.
        return f"Batch{self.dims, name, axis.size, axis.spmd_name, axis.explicit_mesh_axis}"


@dataclass(frozen=True)
class JvpResult(TransformResult):
    jaxpr: CallJaxpr
    """Maps the operands and their nonzero tangents to the results and their nonzero tangents."""
    nonzero_out: BoolMask


@dataclass(frozen=True)
class JvpTransform(JaxprTransform[JvpResult]):
    kind = TransformKind("jvp", runs_custom_rules=True)
    nonzero: BoolMask

    def apply(self, jaxpr: Jaxpr) -> JvpResult:
        jvp_jaxpr, nonzero_out = _jax.jvp_jaxpr(jaxpr, self.nonzero, False)
        return JvpResult(jvp_jaxpr, tuple(nonzero_out))


@dataclass(frozen=True)
class PartialEvalResult(TransformResult):
    """A jaxpr split in two. A residual is a known value that `unknown_jaxpr` reads."""

    known_jaxpr: CallJaxpr
    """Returns the known results, and then extra outputs for `unknown_jaxpr`."""
    unknown_jaxpr: CallJaxpr
    """Takes the `residuals`, the unknown operands, and then any remaining extra outputs."""
    residuals: Sequence[int | None]
    """Each is an index into `[*consts, *known_operands]`, or `None` for the next extra output."""
    consts: Sequence[object]
    """The constants of the original jaxpr, with `None` for each that is not a residual."""
    unknown_out: BoolMask
    """For each original result, whether `unknown_jaxpr` computes it or its tangent."""
    is_rematerialized: bool = False
    """Whether `unknown_jaxpr` recomputes values of `known_jaxpr`, to need fewer residuals."""


@dataclass(frozen=True)
class LinearizeTransform(JaxprTransform[PartialEvalResult]):
    """Splits off the linear map from the `nonzero` tangents to the tangents of the results."""

    kind = TransformKind("linearize", runs_custom_rules=True)
    nonzero: BoolMask
    is_vjp: bool

    def apply(self, jaxpr: Jaxpr) -> PartialEvalResult:
        return _linearize_jaxpr(jaxpr, self.nonzero, self.is_vjp)


@_jax.memoize
def _linearize_jaxpr(jaxpr: Jaxpr, nonzero: BoolMask, is_vjp: bool) -> PartialEvalResult:
    forward, linear, nonzero_out, residual_indices = _jax.linearize_jaxpr(jaxpr, nonzero, is_vjp)
    # Only reverse mode rematerializes. The result of `jax.linearize` is often called many times.
    if is_vjp:
        backward, operand_indices = residuals.embed_constant_residuals(
            jaxpr, linear, residual_indices
        )
        split = residuals.rematerialize(
            residuals.ForwardBackwardSplit(forward, backward, len(jaxpr.out_avals), operand_indices)
        )
        if split.is_rematerialized:
            return PartialEvalResult(
                split.forward,
                split.backward,
                split.residuals,
                consts=[],
                unknown_out=tuple(nonzero_out),
                is_rematerialized=True,
            )
    consts = residuals.get_constant_residuals(jaxpr, residual_indices)
    return PartialEvalResult(forward, linear, residual_indices, consts, tuple(nonzero_out))


@dataclass(frozen=True)
class PartialEvalTransform(JaxprTransform[PartialEvalResult]):
    """Splits off the equations that depend on an `unknown` operand."""

    kind = TransformKind("partial", runs_custom_rules=True)
    unknown: BoolMask

    def apply(self, jaxpr: Jaxpr) -> PartialEvalResult:
        known_jaxpr, unknown_jaxpr, unknown_out, _, residual_indices = _jax.partial_eval_jaxpr(
            jaxpr, self.unknown, False
        )
        consts = residuals.get_constant_residuals(jaxpr, residual_indices)
        return PartialEvalResult(
            known_jaxpr, unknown_jaxpr, residual_indices, consts, tuple(unknown_out)
        )


@dataclass(frozen=True)
class TransposeResult(TransformResult):
    jaxpr: CallJaxpr
    """Takes the nonlinear operands, and then the nonzero cotangents of the results. Returns the
    nonzero cotangents of the operands, and then the leaves of the logs."""
    nonzero: BoolMask
    log_treedef: PyTreeDef
    """The structure of the values that custom rules log in the backward pass."""


@dataclass(frozen=True)
class TransposeTransform(JaxprTransform[TransposeResult]):
    kind = TransformKind("transpose", runs_custom_rules=True)
    has_cotangent: BoolMask
    """Which results have a nonzero cotangent."""
    linear: BoolMask
    """Which operands the jaxpr is linear in."""
    avals: tuple[jax.core.ShapedArray, ...]
    """The operand types of the transposed jaxpr."""

    def apply(self, jaxpr: Jaxpr) -> TransposeResult:
        pruned = dce.prune_unused_outputs(jaxpr, self.has_cotangent)
        return _transpose_jaxpr(pruned, self.linear, self.avals)


@_jax.memoize
def _transpose_jaxpr(
    jaxpr: Jaxpr, linear: BoolMask, avals: tuple[jax.core.ShapedArray, ...]
) -> TransposeResult:
    def run_backward(*operands: jax.Array) -> tuple[list[jax.Array | None], object]:
        remaining = iter(operands)
        args = [
            ad.UndefinedPrimal(aval) if is_linear else next(remaining)
            for is_linear, aval in zip(linear, jaxpr.in_avals, strict=True)
        ]
        results, logs = _jax.run_backward_pass(jaxpr, args, list(remaining))
        return [None if isinstance(result, ad.Zero) else result for result in results], logs

    transposed, (shapes, logs) = jax.make_jaxpr(run_backward, return_shape=True)(*avals)
    nonzero = tuple(shape is not None for shape in shapes)
    return TransposeResult(transposed, nonzero, jax.tree.structure(logs))


type CheckpointRuleOutput = tuple[JaxprEqn, JaxprEqn, Sequence[bool], Sequence[bool], list[Var]]
"""The output of JAX's rule for a call under `jax.checkpoint`: the forward call, the backward call,
which results are unknown, which results the backward call computes, and the residuals."""


@dataclass(frozen=True)
class IndexedCall(TransformResult):
    """A call whose variables are indices into `[*operands, *results, *new_residuals]`.

    The operands and results are those of the original call, and its forward pass adds the rest.
    """

    jaxpr: CallJaxpr
    operand_indices: list[int]
    result_indices: list[int]


@dataclass(frozen=True)
class CheckpointResult(TransformResult):
    forward: IndexedCall
    backward: IndexedCall
    residual_indices: list[int]
    unknown_out: list[bool]
    instantiated_out: list[bool]


@dataclass(frozen=True)
class CheckpointTransform(JaxprTransform[CheckpointResult]):
    """Splits a call into a forward and a backward call, according to a `jax.checkpoint` policy."""

    kind = TransformKind("checkpoint", runs_custom_rules=True)
    policy_name: str | None
    unknown: BoolMask
    instantiated_in: BoolMask
    """Which operands are available in the backward pass without being saved."""
    dropped_outputs: BoolMask
    """Which results the caller ignores."""
    eqn: JaxprEqn = field(repr=False)
    """The call. Only its primitive and its parameters other than `call_jaxpr` are used."""
    partial_eval_rule: Callable[[BoolMask, BoolMask, JaxprEqn], CheckpointRuleOutput] = field(
        repr=False
    )
    """JAX's rule for the call, with the policy bound."""

    def apply(self, jaxpr: Jaxpr) -> CheckpointResult:
        # The operands of `self.eqn` may be literals or duplicates, so use new variables.
        invars = [Var(aval) for aval in jaxpr.in_avals]
        outvars = [
            _jax.DropVar(aval) if is_dropped else Var(aval)
            for is_dropped, aval in zip(self.dropped_outputs, jaxpr.out_avals, strict=True)
        ]
        call = make_call_equation(self.eqn, jaxpr, invars, outvars)
        forward_eqn, backward_eqn, unknown_out, instantiated_out, residual_vars = (
            self.partial_eval_rule(self.unknown, self.instantiated_in, call)
        )
        variables = dict.fromkeys([*invars, *outvars, *forward_eqn.outvars])
        index_by_variable: dict[object, int] = {var: index for index, var in enumerate(variables)}

        def get_indices(atoms: Sequence[_jax.Atom]) -> list[int]:
            return [index_by_variable[atom] for atom in atoms]

        forward, backward = (
            IndexedCall(eqn.params["call_jaxpr"], get_indices(eqn.invars), get_indices(eqn.outvars))
            for eqn in (forward_eqn, backward_eqn)
        )
        return CheckpointResult(
            forward, backward, get_indices(residual_vars), list(unknown_out), list(instantiated_out)
        )


def make_call_equation(
    eqn: JaxprEqn, jaxpr: CallJaxpr, invars: Sequence[_jax.Atom], outvars: Sequence[_jax.Atom]
) -> JaxprEqn:
    """Return a copy of the call `eqn` that calls `jaxpr` with `invars` and `outvars`."""
    return eqn.replace(
        invars=list(invars),
        outvars=_jax.filter_variables(outvars),
        params=eqn.params | {"call_jaxpr": jaxpr},
        effects=jaxpr.effects,
    )


@dataclass(frozen=True)
class DceResult(TransformResult):
    jaxpr: CallJaxpr
    used_inputs: list[bool]
    """Which of the original operands `jaxpr` takes."""


@dataclass(frozen=True)
class DceTransform(JaxprTransform[DceResult]):
    """Eliminates dead code, and keeps every result."""

    kind = TransformKind("prune", is_pure=True, has_pruned_output=True)

    def apply(self, jaxpr: Jaxpr) -> DceResult:
        return DceResult(*dce.eliminate_dead_code(jaxpr))


@dataclass(frozen=True)
class PreLoweringResult(TransformResult):
    """The part of a call that is compiled separately from its caller."""

    jaxpr: CallJaxpr
    used_inputs: list[bool]
    """Which of the original operands `jaxpr` takes."""
    output_indices: dce.OutputSourceIndices
    """For each original result, its index into the original operands and the new results."""


@dataclass(frozen=True)
class PreLoweringTransform(JaxprTransform[PreLoweringResult]):
    """The last transform before lowering. Drops unused operands and forwarded results."""

    kind = TransformKind("lower", is_pure=True, has_compilable_output=True)

    def apply(self, jaxpr: Jaxpr) -> PreLoweringResult:
        return _prepare_for_lowering(_jax.lower_hijax(jaxpr))


@_jax.memoize
def _prepare_for_lowering(jaxpr: Jaxpr) -> PreLoweringResult:
    pruned, output_indices = dce.drop_forwarded_outputs(jaxpr)
    pruned, used_inputs = dce.eliminate_dead_code(pruned)
    pruned = convolution_layout.canonicalize_convolutions(pruned)
    if pruned is jaxpr:  # Copy it: a memoized result that references `jaxpr` would keep it alive.
        pruned = _jax.close_jaxpr(_jax.replace_jaxpr(_jax.open_jaxpr(jaxpr)), jaxpr.consts)
    return PreLoweringResult(pruned, used_inputs, output_indices)
