"""Intercepts the tracing of a `jit`, and reads the placement that JAX infers from its jaxpr."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from cachekit._jax import patch_points
from cachekit._jax.jaxprs import UNSPECIFIED, get_primitive_name, iter_equations, jaxprs_in_params
from cachekit._jax.private_api import find_whole_program_symbol

REQUIRED_PATCH_POINTS = (
    patch_points.INFER_PARAMS,
    patch_points.GET_INTERMEDIATE_SHARDINGS,
    patch_points.HAS_PRIMITIVE_REQUIRING_DEVICES,
)

_SourceInfo = find_whole_program_symbol("stages.SourceInfo")
_get_intermediate_shardings = find_whole_program_symbol("dispatch.get_intermediate_shardings")
_jaxpr_has_prim_requiring_devices = find_whole_program_symbol(
    "dispatch.jaxpr_has_prim_requiring_devices"
)
_jaxpr_transfer_mem_kinds = find_whole_program_symbol("interpreters.pxla.jaxpr_transfer_mem_kinds")
_get_out_layouts_via_propagation = find_whole_program_symbol(
    "interpreters.pxla.get_out_layouts_via_propagation"
)


class JaxprPlacement(NamedTuple):
    """The device constraints of a jaxpr's equations, which JAX reads before it lowers them."""

    shardings: tuple[jax.sharding.Sharding, ...]
    needs_devices: bool


def infer_placement(jaxpr: Jaxpr) -> JaxprPlacement | None:
    """Return the placement of `jaxpr`, or `None` if it sets a memory kind or an output layout."""
    if _jaxpr_transfer_mem_kinds(jaxpr):
        return None
    if any(layout is not None for layout in _get_out_layouts_via_propagation(jaxpr)):
        return None
    shardings = dict.fromkeys(
        sharding
        for sharding, _ in _get_intermediate_shardings(jaxpr)
        if sharding is not UNSPECIFIED
    )
    return JaxprPlacement(tuple(shardings), _jaxpr_has_prim_requiring_devices(jaxpr))


def infer_devices(jaxpr: Jaxpr, args: Iterable[Any], params: Mapping[str, Any]) -> frozenset[Any]:
    """Return the devices that a `jit` call specifies, or else the default device."""
    shardings = [arg.sharding for arg in args if arg.committed]
    shardings += *params["in_shardings"], *params["out_shardings"]
    shardings += (sharding for sharding, _ in _get_intermediate_shardings(jaxpr))
    meshes = [params["ctx_mesh"], *(getattr(sharding, "mesh", None) for sharding in shardings)]
    devices = {
        device
        for mesh in meshes
        if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty
        for device in mesh.devices.flat
    }
    for sharding in shardings:
        if isinstance(sharding, jax.sharding.Sharding) and not hasattr(sharding, "mesh"):
            devices |= sharding.device_set
    if devices:
        return frozenset(devices)
    default = jax.config.jax_default_device  # A device, a platform name or `None`.
    if isinstance(default, jax.Device):
        return frozenset([default])
    return frozenset([jax.local_devices(backend=default)[0]])


def collect_per_device_jaxpr_ids(jaxpr: Jaxpr) -> set[int]:
    """Return the `id` of each jaxpr inside a `shard_map` that is manual over all mesh axes."""
    bodies = [
        eqn.params["jaxpr"]
        for eqn in iter_equations(jaxpr)
        if get_primitive_name(eqn) == "shard_map"
        and {*eqn.params["mesh"].axis_names} <= {*eqn.params["newly_manual_axes"]}
    ]
    for body in bodies:
        bodies += (sub_jaxpr for eqn in body.eqns for sub_jaxpr in jaxprs_in_params(eqn.params))
    return set(map(id, bodies))


def install_placement_interceptors(
    find_placement: Callable[[JaxprEqn], JaxprPlacement | None],
) -> None:
    """Make JAX use `find_placement(eqn)` for each equation whose body it cannot inspect."""

    def list_placements(jaxpr: Jaxpr) -> list[tuple[JaxprEqn, JaxprPlacement]]:
        return [(eqn, placement) for eqn in jaxpr.eqns if (placement := find_placement(eqn))]

    def on_get_shardings(call_next: patch_points.Interceptor, jaxpr: Jaxpr) -> list[Any]:
        declared_shardings = [
            (sharding, _SourceInfo(eqn.source_info, "jit"))
            for eqn, placement in list_placements(jaxpr)
            for sharding in placement.shardings
        ]
        return [*call_next(jaxpr), *declared_shardings]

    def on_requires_devices(call_next: patch_points.Interceptor, jaxpr: Jaxpr) -> bool:
        return call_next(jaxpr) or any(
            placement.needs_devices for _, placement in list_placements(jaxpr)
        )

    patch_points.GET_INTERMEDIATE_SHARDINGS.add_interceptor(on_get_shardings)
    patch_points.HAS_PRIMITIVE_REQUIRING_DEVICES.add_interceptor(on_requires_devices)


type StaticParameters = tuple[Sequence[int], Sequence[str]]
"""The `static_argnums` and `static_argnames` of a `jit`."""


def install_tracing_interceptor(substitute: Callable[[Any, StaticParameters], Any]) -> None:
    """Make JAX trace the result of `substitute` when a jitted function misses the fast path."""

    def on_infer_params(
        call_next: patch_points.Interceptor, fun: Any, jit_info: Any, *args: Any
    ) -> Any:
        static_parameters = jit_info.static_argnums, jit_info.static_argnames
        return call_next(substitute(fun, static_parameters), jit_info, *args)

    patch_points.INFER_PARAMS.add_interceptor(on_infer_params)


def with_equations(
    jaxpr: Jaxpr,
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Any],
    consts: Iterable[tuple[Var, object]],
) -> Jaxpr:
    """Return `jaxpr` with `eqns` and `outvars` replaced, and `consts` added to its constants."""
    all_consts = dict([*zip(jaxpr.constvars, jaxpr.consts, strict=True), *consts])
    return jaxpr.replace(
        constvars=[*all_consts],
        consts=[*all_consts.values()],
        eqns=eqns,
        outvars=outvars,
        debug_info=jaxpr.debug_info,
    )
