"""Passes hoisted constants to a jitted function, as implicit arguments.

JAX has such `const_args` for large constants. It keeps their values with each function, and passes
them on its C++ fast path. Hoisted constants are appended to JAX's list, and JAX handles the rest.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.interpreters.mlir import LoweringParameters

from cachekit._jax import patch_points
from cachekit._jax.compiler_options import (
    extend_lowering_parameters,
    get_current_lowering_parameters,
)
from cachekit._jax.jaxprs import memoize
from cachekit._jax.private_api import find_whole_program_symbol

REQUIRED_PATCH_POINTS = (
    patch_points.HOIST_CONSTANTS_AS_ARGS,
    patch_points.JAXPR_CONST_ARGS,
    patch_points.SHARD_CONST_ARGS,
    *patch_points.LIVE_ARRAYS,
)

_jaxpr_const_args = find_whole_program_symbol("core.jaxpr_const_args")
_const_args_by_id: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
"""The arrays that hold hoisted constants, by id. They are excluded from the live arrays."""

type HoistFunction = Callable[
    [Jaxpr, set[int], Any], tuple[Jaxpr, Sequence[np.ndarray], object] | None
]
"""Takes a jaxpr, the ids of the constants to skip, and the `hoisting_exempt_code`. Returns a jaxpr
with new leading inputs, their values and a third item that is unused here, or else `None`."""


class _ConstArgsProxy(NamedTuple):
    """Substitutes for a jaxpr in JAX's call of `jaxpr_const_args`."""

    hoisted_jaxpr: Jaxpr
    hoisted_count: int
    const_args_and_avals: list[tuple[object, object]]

    @property
    def jaxpr(self) -> _ConstArgsProxy:
        return self


def with_constant_hoisting(parameters: LoweringParameters) -> LoweringParameters:
    """Return `parameters` for a program whose constants are hoisted to `const_args`."""
    return extend_lowering_parameters(
        parameters, hoists_constants=True, hoist_constants_as_args=True
    )


def install_const_args_interceptors(hoist: HoistFunction) -> None:
    """Apply `hoist` to each program that is lowered `with_constant_hoisting`.

    Call this after `install_whole_program_interceptors`, so that those receive the hoisted jaxpr.
    """

    @memoize
    def make_proxy(jaxpr: Jaxpr, exempt_code: object) -> _ConstArgsProxy | None:
        const_arg_ids = {id(value) for value, _ in _jaxpr_const_args(jaxpr)}
        result = hoist(jaxpr, const_arg_ids, exempt_code)
        if not result:
            return None
        hoisted_jaxpr, arrays, _ = result
        hoisted_args = [(_device_put_const_arg(array), jax.typeof(array)) for array in arrays]
        const_args = [*_jaxpr_const_args(hoisted_jaxpr), *hoisted_args]
        return _ConstArgsProxy(hoisted_jaxpr, len(hoisted_args), const_args)

    def find_proxy(jaxpr: Jaxpr) -> _ConstArgsProxy | None:
        parameters = get_current_lowering_parameters()
        if not getattr(parameters, "hoists_constants", False):
            return None
        return make_proxy(jaxpr, getattr(parameters, "hoisting_exempt_code", None))

    def on_hoist_constants(
        call_next: patch_points.Interceptor, jaxpr: Jaxpr, *args: Any, **kwargs: Any
    ) -> Any:
        return call_next(find_proxy(jaxpr) or jaxpr, *args, **kwargs)

    def on_lower_module(
        call_next: patch_points.Interceptor, jaxpr: Jaxpr, *args: Any, **kwargs: Any
    ) -> Any:
        name, backend, const_arg_count, *other_args = args
        if proxy := find_proxy(jaxpr):
            jaxpr = proxy.hoisted_jaxpr
            const_arg_count -= proxy.hoisted_count
        return call_next(jaxpr, name, backend, const_arg_count, *other_args, **kwargs)

    patch_points.JAXPR_CONST_ARGS.add_interceptor(_on_jaxpr_const_args)
    patch_points.HOIST_CONSTANTS_AS_ARGS.add_interceptor(on_hoist_constants)
    patch_points.LOWER_MODULE.add_interceptor(on_lower_module)
    patch_points.SHARD_CONST_ARGS.add_interceptor(_on_shard_const_args)
    for patch_point in patch_points.LIVE_ARRAYS:
        patch_point.add_interceptor(_on_live_arrays)


def _on_jaxpr_const_args(
    call_next: patch_points.Interceptor, jaxpr: Jaxpr | _ConstArgsProxy
) -> Any:
    return jaxpr.const_args_and_avals if type(jaxpr) is _ConstArgsProxy else call_next(jaxpr)


def _on_live_arrays(call_next: patch_points.Interceptor, *args: object) -> list[jax.Array]:
    return [array for array in call_next(*args) if id(array) not in _const_args_by_id]


def _device_put_const_arg(array: np.ndarray) -> object:
    """Register `array` and return it uncommitted, so that it does not affect device placement."""
    if jax.device_count() > 1 or not jax.sharding.get_abstract_mesh().empty:
        _const_args_by_id[id(array)] = array  # type: ignore[assignment]
        return array
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        device_array = jax.device_put(array)
    _const_args_by_id[id(device_array)] = device_array
    return device_array


def _on_shard_const_args(
    call_next: patch_points.Interceptor, executable: object, const_args: Sequence[object]
) -> Any:
    """Register the copies that JAX makes of hoisted constants on the program's devices."""
    sharded_args = call_next(executable, const_args)
    for const_arg, sharded_arg in zip(const_args, sharded_args, strict=True):
        if id(const_arg) in _const_args_by_id and isinstance(sharded_arg, jax.Array):
            arrays = [sharded_arg, *sharded_arg._arrays]  # type: ignore[attr-defined]
            _const_args_by_id.update({id(array): array for array in arrays})
    return sharded_args
