"""Converts a function whose trace may have been skipped into a whole program.

Such a function is traced as one call of cachekit's primitive, its *root*. At the top level that
call needs no boundary. If its jaxpr is materialized, the call is inlined, and the program is like
any other. If the jaxpr is lazy, the call remains, and declares the `JaxprPlacement` that JAX would
have inferred from the jaxpr. `lazy_program` then finds the executable through a manifest, and the
call is lowered inline only on a miss.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from cachekit import _jax
from cachekit._calls import PRIMITIVE_NAME, CallInfo
from cachekit._jax import jit_internals
from cachekit._jax.jit_internals import JaxprPlacement
from cachekit._passes import dce
from cachekit._passes.constant_hoisting import hoist_constants
from cachekit._reasons import Reason, RetraceKind
from cachekit._substitution import substitute_variables
from cachekit._trace_cache.manifests import (
    CallJaxpr,
    JaxprTransform,
    TransformKind,
    TransformResult,
    apply_transform,
    is_materialized,
    materialize,
)

type _StoredDevices = tuple[tuple[str, int], ...]
type _StoredMeshAxes = tuple[tuple[str, int, str], ...]
type _StoredSharding = tuple[_StoredDevices, _StoredMeshAxes | None, str | None]
"""The devices, the mesh axes if there is a mesh, and the memory kind. JAX does not read the
partition spec of an intermediate value until it lowers the program."""


def find_root_call(jaxpr: Jaxpr, name: str) -> JaxprEqn | None:
    """Return the root call of the program `name`, or `None` if it is absent or transformed."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == PRIMITIVE_NAME:
            info = eqn.params["info"]
            is_root = info.origin == "jit" and info.label.name == name and not info.label.variant
            return eqn if is_root else None
    return None


def find_lazy_root_call(jaxpr: Jaxpr) -> JaxprEqn | None:
    return next(filter(find_declared_placement, jaxpr.eqns), None)


def find_declared_placement(eqn: JaxprEqn) -> JaxprPlacement | None:
    return eqn.params["info"].root_placement if eqn.primitive.name == PRIMITIVE_NAME else None


def expand_root_call(jaxpr: Jaxpr, root: JaxprEqn) -> Jaxpr:
    """Return `jaxpr` with the call `root` inlined.

    If the jaxpr of `root` is lazy, the call remains, with `_FinalizeRootTransform` applied to it.
    """
    eqns = [*jaxpr.eqns]
    root_index = next(index for index, eqn in enumerate(eqns) if eqn is root)
    if lazy_root := _make_lazy_root_call(root):
        eqns[root_index], hoisted_consts = lazy_root
        return jit_internals.with_equations(jaxpr, eqns, jaxpr.outvars, hoisted_consts)
    callee = _jax.lower_hijax(materialize(root.params["call_jaxpr"]))
    substitutions: dict[Any, Any] = dict(zip(callee.invars, root.invars, strict=True))

    substitutions |= zip(
        root.outvars, substitute_variables(callee.outvars, substitutions), strict=True
    )
    eqns[root_index:] = [
        eqn.replace(invars=substitute_variables(eqn.invars, substitutions))
        for eqn in [*callee.eqns, *eqns[root_index + 1 :]]
    ]
    consts = zip(callee.constvars, callee.consts, strict=True)
    return jit_internals.with_equations(
        jaxpr, eqns, substitute_variables(jaxpr.outvars, substitutions), consts
    )


def _make_lazy_root_call(root: JaxprEqn) -> tuple[JaxprEqn, list[tuple[Var, object]]] | None:
    """Return the finalized call for a lazy `root`, and the constants that it takes first."""
    jaxpr = root.params["call_jaxpr"]
    if is_materialized(jaxpr):
        return None
    info: CallInfo = dataclasses.replace(
        root.params["info"], root_placement=JaxprPlacement((), False)
    )
    result = apply_transform(
        jaxpr, info, _FinalizeRootTransform(info.options.should_hoist_constants)
    )
    if result.uncacheable_reason:
        info.reporter.report_uncacheable_trace(
            Reason(RetraceKind.UNSTORABLE_TRACE, result.uncacheable_reason)
        )
    if result.uncacheable_reason or is_materialized(result.jaxpr):
        return None
    consts = [(Var(jax.typeof(array)), array) for array in result.const_args]
    operands = [*(var for var, _ in consts), *itertools.compress(root.invars, result.used_inputs)]
    placement = JaxprPlacement(tuple(map(_decode_sharding, result.shardings)), result.needs_devices)
    params = {
        "call_jaxpr": result.jaxpr,
        "info": dataclasses.replace(info, root_placement=placement),
    }
    return root.replace(invars=operands, params=params), [*consts]


@dataclass(frozen=True)
class FinalizeRootResult(TransformResult):
    jaxpr: CallJaxpr
    """Its inputs are `const_args`, and then the operands that `used_inputs` selects."""
    const_args: Sequence[np.ndarray]
    used_inputs: list[bool]
    shardings: Sequence[_StoredSharding] = ()
    needs_devices: bool = False
    uncacheable_reason: str = ""


@dataclass(frozen=True)
class _FinalizeRootTransform(JaxprTransform[FinalizeRootResult]):
    """Applies JAX's pre-lowering passes to a root call, and records its placement."""

    kind = TransformKind("finish", is_pure=True, has_pruned_output=True)
    hoists_constants: bool

    def apply(self, jaxpr: Jaxpr) -> FinalizeRootResult:
        jaxpr, used_inputs = dce.eliminate_dead_code(_jax.lower_hijax(jaxpr))
        placement = jit_internals.infer_placement(jaxpr)
        shardings = (
            [_encode_sharding(sharding) for sharding in placement.shardings] if placement else []
        )
        if placement is None or not all(shardings):
            reason = (
                "it chooses a layout, a kind of memory or a kind of sharding that is not stored"
            )
            return FinalizeRootResult(jaxpr, [], used_inputs, uncacheable_reason=reason)
        arrays: Sequence[np.ndarray] = []
        if self.hoists_constants and (hoisted := hoist_constants(jaxpr)):
            jaxpr = hoisted.jaxpr
            arrays = hoisted.arrays
        unique_shardings = list(dict.fromkeys(filter(None, shardings)))
        return FinalizeRootResult(
            jaxpr, arrays, used_inputs, unique_shardings, placement.needs_devices
        )


def _encode_sharding(sharding: jax.sharding.Sharding) -> _StoredSharding | None:
    if not isinstance(sharding, jax.sharding.NamedSharding):
        if type(sharding).__name__ != "SingleDeviceSharding":
            return None
        return _encode_devices(sharding.device_set), None, sharding.memory_kind
    mesh = sharding.mesh
    if not isinstance(mesh, jax.sharding.Mesh):
        return None
    if any(type(name) is not str for name in mesh.axis_names):
        return None
    axis_type_names = (axis_type.name for axis_type in mesh.axis_types)
    axes = tuple(zip(mesh.axis_names, mesh.axis_sizes, axis_type_names, strict=True))
    return _encode_devices(mesh.devices.flat), axes, sharding.memory_kind


def _encode_devices(devices: Any) -> _StoredDevices:
    return tuple((device.platform, device.id) for device in devices)


def _decode_sharding(stored: _StoredSharding) -> jax.sharding.Sharding:
    stored_devices, axes, memory_kind = stored
    platform, _ = stored_devices[0]
    devices_by_id = {device.id: device for device in jax.devices(platform)}
    devices = [devices_by_id[device_id] for _, device_id in stored_devices]
    if axes is None:
        sharding = _jax.get_single_device_sharding(devices[0])
        return sharding.with_memory_kind(memory_kind) if memory_kind else sharding
    axis_names = tuple(name for name, _, _ in axes)
    axis_sizes = [size for _, size, _ in axes]
    axis_types = tuple(jax.sharding.AxisType[type_name] for _, _, type_name in axes)
    mesh = jax.sharding.Mesh(np.array(devices).reshape(axis_sizes), axis_names, axis_types)
    return jax.NamedSharding(mesh, jax.P(), memory_kind=memory_kind)
