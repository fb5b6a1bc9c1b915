"""Compiles each program that a call would run, without executing any of them.

The call is staged, so its arrays need no data. Each operation that reaches the outermost trace is
one that an eager call would run as a program, so it is compiled as that program.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.core.primitives import jit_p
from jax.interpreters import mlir

from cachekit._jax import patch_points
from cachekit._jax.jaxprs import lower_hijax
from cachekit._jax.private_api import find_whole_program_symbol
from cachekit._jax.trace_state import get_current_trace
from cachekit._jax.transforms import apply_primitive

_convert_to_metaty = find_whole_program_symbol("pjit.convert_to_metaty(argument)")
_core = find_whole_program_symbol("core")
_DynamicJaxprTrace = find_whole_program_symbol("interpreters.partial_eval.DynamicJaxprTrace")

type CompileCallback = Callable[[Callable[[], Any]], Any]
"""Takes a function that lowers a program, and returns JAX's executable for it or `None`."""


def compile_without_executing(
    fun: Callable[..., object],
    arrays: Sequence[Any],
    compile_program: CompileCallback,
    call_primitive: Primitive,
) -> None:
    """Call `fun` on tracers for `arrays`, which may be `jax.ShapeDtypeStruct`s.

    `compile_program` receives each program. An eager call of `call_primitive` runs as a separate
    program, as it does for most JAX primitives.
    """
    # Maps a tracer's id to the tracer and a value that has the sharding of its array.
    sharded_values: dict[int, tuple[object, object]] = {}

    def lower_call(operands: Sequence[object], params: dict[str, Any]) -> Any:
        meta_types = [
            _convert_to_metaty(
                sharded_values[id(operand)][1] if id(operand) in sharded_values else operand
            )
            for operand in operands
        ]
        lowering_options = {"lowering_parameters": mlir.LoweringParameters(), "pgle_profiler": None}
        params = (
            params | lowering_options | {"jaxpr": _lower_hijax_with_interceptors(params["jaxpr"])}
        )
        with _core.eval_context():
            return patch_points.LOWER_CALL.get_patched_function()(
                meta_types, **params, lowering_platforms=None
            )

    class CompileOnlyTrace(_DynamicJaxprTrace):  # type: ignore[misc, valid-type]
        __slots__ = ()
        is_compile_only_trace = True  # Read by `_jax.is_eager`.

        def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
            if (
                primitive is call_primitive
                or getattr(primitive.impl, "func", None) is apply_primitive
            ):
                with _core.set_current_trace(self):
                    return primitive.impl(*operands, **params)
            self.__class__ = _DynamicJaxprTrace  # type: ignore[assignment]
            try:
                # JAX rejects `compiler_options` on a nested `jit`, and staging nests this one.
                overrides = {"compiler_options_kvs": ()} if primitive is jit_p else {}
                results = self.process_primitive(primitive, operands, params | overrides)
            finally:
                self.__class__ = CompileOnlyTrace
            if primitive is jit_p:
                if executable := compile_program(lambda: lower_call(operands, params)):
                    record_shardings(results, executable._out_shardings)
            elif primitive.name == "device_put":
                record_shardings(results, params["devices"])
            return results

    def record_shardings(results: Sequence[Any], shardings: Sequence[Any]) -> None:
        for result, sharding in zip(results, shardings, strict=False):
            has_mesh = isinstance(sharding, jax.NamedSharding)
            sharded_values[id(result)] = (
                result,
                to_shape_dtype_struct(result, sharding if has_mesh else None),
            )

    def stage_call(*tracers: object) -> None:
        sharded_values.update(
            {id(tracer): (tracer, array) for tracer, array in zip(tracers, arrays, strict=True)}
        )
        trace = get_current_trace()
        trace.__class__ = CompileOnlyTrace
        try:
            fun(*tracers)
        finally:
            trace.__class__ = _DynamicJaxprTrace
            sharded_values.clear()

    jax.make_jaxpr(stage_call)(*arrays)


def _lower_hijax_with_interceptors(jaxpr: Any) -> Any:
    if jaxpr.is_high and not patch_points.LOWER_HIJAX.find_incompatibility():
        return patch_points.LOWER_HIJAX.get_patched_function()(jaxpr)
    return lower_hijax(jaxpr)


def to_shape_dtype_struct(
    array: Any, sharding: jax.sharding.Sharding | None
) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
