"""Lowers jaxprs to modules, and reads the caller's properties from a lowering rule's context."""

import contextlib
import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.interpreters.mlir import LoweringResult, LoweringRuleContext

from cachekit._jax.compiler_options import CompilerOverrides, with_compiler_options
from cachekit._jax.jaxprs import list_ordered_effects
from cachekit._jax.private_api import find_private_symbol

_SUBFUNCTION_MODULE_NAME = "cachekit"
_DebugInfo = find_private_symbol("core.DebugInfo")
_parse_sharding_rule = find_private_symbol(
    "custom_partitioning_sharding_rule.str_to_sdy_sharding_rule"
)
_lower_sharding_rule = find_private_symbol(
    "custom_partitioning_sharding_rule.sdy_sharding_rule_to_mlir"
)


def register_call_lowering(primitive: Primitive, rule: Callable[..., Sequence[ir.Value]]) -> None:
    extra_kwargs: dict[str, Any] = {}  # JAX 0.12.1 needs one more argument.
    if "shard_map_collective_rule" in inspect.signature(mlir.register_lowering).parameters:
        extra_kwargs["shard_map_collective_rule"] = lambda *_, **__: None
    mlir.register_lowering(primitive, rule, cacheable=False, **extra_kwargs)


def lower_standalone_module(
    jaxpr: Jaxpr, platform: str, device: jax.Device, overrides: CompilerOverrides
) -> LoweringResult:
    """Lower `jaxpr` to a separate module for `device`, with its constants embedded.

    The subfunctions that it calls inherit `overrides`, the options that it will be compiled with.
    """
    parameters = mlir.LoweringParameters(hoist_constants_as_args=False)
    parameters = with_compiler_options(parameters, overrides)
    return _lower_to_module(_SUBFUNCTION_MODULE_NAME, jaxpr, platform, device, parameters)


def lower_stub(eqn: JaxprEqn, backend: Any, parameters: mlir.LoweringParameters) -> LoweringResult:
    """Lower a whole program that consists only of `eqn`, for one CPU device."""
    inputs = [Var(atom.aval) for atom in eqn.invars]
    outputs = [Var(var.aval) for var in eqn.outvars]
    stub_eqn = eqn.replace(invars=[*inputs], outvars=outputs)
    debug_info = _DebugInfo("cachekit", "stub", None, None)
    jaxpr = Jaxpr([], inputs, outputs, [stub_eqn], set(), debug_info)
    parameters = dataclasses.replace(parameters, hoist_constants_as_args=False)
    return _lower_to_module("stub", jaxpr, "cpu", backend.local_devices()[0], parameters)


def _lower_to_module(
    name: str,
    jaxpr: Jaxpr,
    platform: str,
    device: jax.Device,
    parameters: mlir.LoweringParameters,
) -> LoweringResult:
    return mlir.lower_jaxpr_to_module(
        name,
        jaxpr,
        num_const_args=0,
        in_avals=jaxpr.in_avals,
        ordered_effects=list_ordered_effects(jaxpr.effects),
        platforms=[platform],
        backend=device.client,
        axis_context=mlir.ShardingContext(1, (device,)),
        donated_args=[False] * len(jaxpr.in_avals),
        lowering_parameters=parameters,
        out_avals=jaxpr.out_avals,
    )


def make_named_location(ctx: LoweringRuleContext, name: str) -> ir.Location:
    """Return a location under which emitted operations appear as `name` in a profile."""
    return ir.Location.name(str(ctx.name_stack.extend(name)))


def set_module_name(module: ir.Module, name: str) -> None:
    """Name `module` for the profiler. Its cache key is computed earlier, and excludes `name`."""
    name = re.sub(r"\W", "_", name.rpartition("<locals>.")[2], flags=re.ASCII)
    module.operation.attributes["sym_name"] = ir.StringAttr.get(f"cachekit_{name}", module.context)


def is_partitioned_automatically(ctx: LoweringRuleContext) -> bool:
    """Return whether the compiler, and not `shard_map`, partitions this call across devices."""
    axis_context = ctx.module_context.axis_context
    if isinstance(axis_context, mlir.SPMDAxisContext):
        return any(
            size > 1
            for name, size in axis_context.mesh.shape.items()
            if name not in axis_context.manual_axes
        )
    return axis_context.num_devices > 1


def use_empty_mesh() -> contextlib.AbstractContextManager[object]:
    """Return a context in which traced avals have no sharding, so that the compiler chooses it."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def make_batch_sharding_attributes(ctx: LoweringRuleContext) -> dict[str, ir.Attribute]:
    """Return the attributes that let XLA shard a custom call along its leading batch axis."""
    factors = (f"f{i}" for i in itertools.count())

    def format_factors(avals: Sequence[Any]) -> str:
        return ", ".join(
            " ".join(["first", *itertools.islice(factors, aval.ndim - 1)]) for aval in avals
        )

    def make_ir_types(avals: Sequence[Any]) -> list[ir.Type]:
        return [
            ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in avals
        ]

    rule = _parse_sharding_rule(
        f"{format_factors(ctx.avals_in)} -> {format_factors(ctx.avals_out)}"
    )
    operand_types = make_ir_types(ctx.avals_in)
    result_types = make_ir_types(ctx.avals_out)
    return {
        "mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": ir.StringAttr.get("1")}),
        "sdy.sharding_rule": _lower_sharding_rule(rule, operand_types, result_types),
    }


def is_caller_subfunction(ctx: LoweringRuleContext) -> bool:
    """Return whether the module being lowered is itself a subfunction."""
    name = ctx.module_context.module.operation.attributes["sym_name"]
    return ir.StringAttr(name).value == _SUBFUNCTION_MODULE_NAME


def require_devices_during_lowering(primitive: Primitive) -> None:
    """Make JAX pass the caller's device assignment to the lowering rule of `primitive`."""
    find_private_symbol("dispatch.prim_requires_devices_during_lowering").add(primitive)


def find_caller_device(ctx: LoweringRuleContext) -> jax.Device | None:
    """Return the caller's first local device, or `None` if JAX passed no device assignment."""
    axis_context = ctx.module_context.axis_context
    if isinstance(axis_context, mlir.SPMDAxisContext):
        devices = (
            list(axis_context.mesh.devices.flat)
            if isinstance(axis_context.mesh, jax.sharding.Mesh)
            else []
        )
    else:
        devices = list(axis_context.device_assignment or ())
    return next(
        (device for device in devices if device.process_index == device.client.process_index()),
        None,
    )


def count_caller_devices(ctx: LoweringRuleContext) -> int:
    axis_context = ctx.module_context.axis_context
    return (
        axis_context.mesh.size
        if isinstance(axis_context, mlir.SPMDAxisContext)
        else axis_context.num_devices
    )
