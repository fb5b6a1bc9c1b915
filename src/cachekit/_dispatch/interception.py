"""Intercepts JAX's lowering and compilation of a whole program, and wraps their arguments.

A call of a jitted function that has no executable yet goes through two private functions:

    _cached_lowering_to_hlo(jaxpr, shardings, ...) -> module, ...
    compile_or_get_cached(backend, module, options, ...) -> executable

JAX does nothing with the module in between. So the first can return an empty placeholder, and the
second can lower the program on a cache miss.
"""

import copy
import functools
import hashlib
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.interpreters import mlir

from cachekit._cache.keys.module import format_module
from cachekit._jax import patch_points
from cachekit._jax.hlo_passes import has_hlo_passes
from cachekit._jax.jaxprs import UNSPECIFIED, memoize
from cachekit._jax.private_api import find_whole_program_symbol
from cachekit._jax.trace_context import capture_settings, get_non_trace_settings

REQUIRED_PATCH_POINTS = (
    patch_points.LOWER_AHEAD_OF_TIME,
    patch_points.LOWER_PROGRAM,
    patch_points.LOWER_MODULE,
    patch_points.GET_STABLEHLO,
    patch_points.COMPILE_PROGRAM,
    patch_points.COMPILE_MODULE,
    patch_points.GET_JAX_CACHE_ENTRY,
    patch_points.EXTRACT_JAX_CACHE_ENTRY,
    *patch_points.SERIALIZE_EXECUTABLE,
)

_pxla = find_whole_program_symbol("interpreters.pxla")
_config = find_whole_program_symbol("config")
_backend_compile_and_load = find_whole_program_symbol(
    "compiler.backend_compile_and_load(backend, module, devices, options, calls)"
)
_strip_mosaic_debug_info = find_whole_program_symbol("cache_key._strip_mosaic_debug_info(module)")
_use_detailed_logging = find_whole_program_symbol("compiler.use_detailed_logging(module)")
_should_tuple_args = find_whole_program_symbol("dispatch.should_tuple_args(count, platform)")
_ordered_effects = find_whole_program_symbol("effects.ordered_effects")
_jaxpr_const_args = find_whole_program_symbol("core.jaxpr_const_args")
_hash_accelerator_config = find_whole_program_symbol(
    "cache_key._hash_accelerator_config(digest, devices)"
)
_cache_key = find_whole_program_symbol("cache_key")
find_whole_program_symbol("cache_key.custom_hook")

# These options are paths or control logging.
_DEBUG_OPTIONS_EXCLUDED_FROM_KEY = {
    "xla_gpu_kernel_cache_file": "",
    "xla_gpu_per_fusion_autotune_cache_dir": "",
    "xla_detailed_logging": False,
}


class LoweredModule(NamedTuple):
    """The results of lowering. `extra_results` are passed through to JAX."""

    module: ir.Module
    keepalive: list[object]
    host_callbacks: list[object]
    extra_results: tuple[Any, ...]

    @property
    def has_symbolic_shapes(self) -> bool:
        """Whether the module is shape-polymorphic, so that JAX compiles a refined copy of it."""
        return bool(self.extra_results[-1] and self.extra_results[-1].uses_dim_vars)


class LoweringCall:
    """The arguments of JAX's call to lower a whole program."""

    def __init__(self, bound_arguments: inspect.BoundArguments) -> None:
        self._bound_arguments = bound_arguments
        self._restore_settings = capture_settings()
        arguments = bound_arguments.arguments
        # JAX caches the result while its jaxpr is alive, so the result may reference only a copy.
        self.jaxpr: Jaxpr = copy.copy(arguments["closed_jaxpr"])
        arguments["closed_jaxpr"] = self.jaxpr
        self.name: str = arguments["module_name"]
        self.backend = arguments["backend"]
        self.platforms: tuple[str, ...] = arguments["platforms"]
        self.num_devices: int = arguments["num_devices"]
        self.num_donated: int = sum(arguments["donated_invars"])
        self.parameters: mlir.LoweringParameters = arguments["lowering_parameters"]

    def list_const_args(self) -> list[object]:
        """Return the large constants that JAX omits from the module and passes as arguments."""
        const_arg_count = self._bound_arguments.arguments["num_const_args"]
        return [value for value, _ in _jaxpr_const_args(self.jaxpr)] if const_arg_count else []

    def has_large_constants(self) -> bool:
        """Return whether lowering may warn about the size of the captured constants."""
        limit = getattr(jax.config, "jax_captured_constants_warn_bytes", -1)
        if limit < 0:
            return False
        if sum(getattr(const, "nbytes", 0) for const in self.jaxpr.consts) >= limit:
            return True
        return any(getattr(const, "nbytes", 0) >= limit for const in self.list_const_args())

    def get_non_jaxpr_arguments(self) -> dict[str, object]:
        """Return all arguments except the jaxpr and backend: avals, shardings, layouts, etc."""
        arguments = {
            name: getattr(value, "shardings", value)
            for name, value in self._bound_arguments.arguments.items()
        }
        del arguments["closed_jaxpr"], arguments["backend"]
        # Only JAX's own fields are part of the key.
        field_names = mlir.LoweringParameters.__dataclass_fields__
        parameters = {name: getattr(self.parameters, name) for name in field_names}
        return arguments | {"lowering_parameters": parameters}

    def with_uncommitted_shardings(self, arguments: dict[str, Any]) -> dict[str, object]:
        """Return the `arguments` of a single-device program as if no array were committed."""
        shardings = arguments["semantic_in_shardings"]
        uncommitted = type(shardings)(map(_to_uncommitted_sharding, shardings))
        if (
            self.num_devices > 1
            or not arguments["all_default_mem_kind"]
            or uncommitted == shardings
        ):
            return arguments
        return arguments | {"semantic_in_shardings": uncommitted}

    def describe_placement(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        """Describe the sharding, layout and donation of the last `len(names)` arguments."""
        arguments: Any = self.with_uncommitted_shardings(self.get_non_jaxpr_arguments())

        def format_by_name(values: Any, format_value: Callable[[Any], str]) -> dict[str, str]:
            return dict(zip(names[::-1], map(format_value, values[::-1]), strict=False))

        def format_sharding(sharding: Any) -> str:
            return (
                "uncommitted"
                if sharding is UNSPECIFIED
                else str(getattr(sharding, "spec", sharding))
            )

        results = {
            f"result {i}": format_sharding(sharding)
            for i, sharding in enumerate(arguments["semantic_out_shardings"])
        }
        return {
            "sharding": format_by_name(arguments["semantic_in_shardings"], format_sharding)
            | results,
            "layout": format_by_name(arguments["in_layouts"], str),
            "donation": format_by_name(
                arguments["donated_invars"], lambda is_donated: "donated" if is_donated else "kept"
            ),
        }

    def lower(self, parameters: mlir.LoweringParameters) -> LoweredModule:
        """Lower the program with `parameters`, under the settings that JAX's call had."""
        self._bound_arguments.arguments["lowering_parameters"] = parameters
        lower = patch_points.LOWER_MODULE.get_original_function()
        with self._restore_settings():
            module, keepalive, callbacks, *extra_results = lower(
                *self._bound_arguments.args, **self._bound_arguments.kwargs
            )
        return LoweredModule(module, keepalive, callbacks, tuple(extra_results))

    def make_placeholder(self, keepalive: list[object], callbacks: list[object]) -> LoweredModule:
        """Return an empty module. `keepalive` and `callbacks` may grow until compilation ends."""
        context = ir.Context()
        module = ir.Module.create(ir.Location.unknown(context))
        name = self.name.replace("(", "_").rstrip(")")
        module.operation.attributes["sym_name"] = ir.StringAttr.get(name, context)
        argument_count = len(self._bound_arguments.arguments["in_avals"])
        is_tupled = _should_tuple_args(argument_count, self.backend.platform)
        ordered = list(_ordered_effects.filter_in(self.jaxpr.effects))
        unordered = [effect for effect in self.jaxpr.effects if effect not in ordered]
        extra_results = unordered, ordered, is_tupled, None
        return LoweredModule(module, keepalive, callbacks, extra_results)


def _to_uncommitted_sharding(sharding: object) -> object:
    return UNSPECIFIED if type(sharding).__name__ == "SingleDeviceSharding" else sharding


class _JaxCacheState(threading.local):
    last_read: tuple[bytes, float] | None = None
    """The payload and the compile time that JAX last read from its cache on this thread."""
    last_hit: tuple[bytes, float] | None = None
    """The value of `last_read`, once its executable has loaded."""


_jax_cache_state = _JaxCacheState()


class CompileCall:
    """The arguments of JAX's call to compile a module."""

    def __init__(
        self, call_next: Callable[..., Any], bound_arguments: inspect.BoundArguments
    ) -> None:
        self._call_next = call_next
        self._bound_arguments = bound_arguments
        arguments = bound_arguments.arguments
        self.backend = arguments["backend"]
        self.options = arguments["compile_options"]
        self.module: ir.Module = arguments["computation"]
        self.devices: Sequence[jax.Device] = arguments["executable_devices"]
        self.host_callbacks: Sequence[object] = arguments["host_callbacks"]
        self.is_jax_cache_hit = False

    @property
    def name(self) -> str:
        symbol_name = ir.StringAttr(self.module.operation.attributes["sym_name"]).value
        return symbol_name.removeprefix("jit_")

    @property
    def local_device(self) -> jax.Device:
        """The program's first device in this process, or else its first device."""
        local_devices = (
            device
            for device in self.devices
            if device.process_index == self.backend.process_index()
        )
        return next(local_devices, self.devices[0])

    def replace_module(self, module: ir.Module, host_callbacks: Sequence[object]) -> None:
        """Replace the placeholder with the real `module` and its `host_callbacks`."""
        self.module = module
        self.host_callbacks = host_callbacks
        self._bound_arguments.arguments.update(computation=module, host_callbacks=host_callbacks)
        debug_options = self.options.executable_build_options.debug_options
        debug_options.xla_detailed_logging = _use_detailed_logging(module)

    def disable_sharded_autotuning(self) -> None:
        """Stop XLA from sharding autotuning across processes, which would block on all of them."""
        overrides = dict(self.options.env_option_overrides)
        overrides["xla_gpu_shard_autotuning"] = False
        self.options.env_option_overrides = list(overrides.items())

    def compile_with_jax_cache(self) -> tuple[Any, tuple[bytes, float] | None]:
        """Return the executable, and its payload and compile time if JAX's own cache had it."""
        _jax_cache_state.last_hit = None
        executable = self._call_next(*self._bound_arguments.args, **self._bound_arguments.kwargs)
        hit = _jax_cache_state.last_hit
        _jax_cache_state.last_hit = None
        self.is_jax_cache_hit = hit is not None
        return executable, hit

    def compile_without_cache(self) -> Any:
        return _backend_compile_and_load(
            self.backend, self.module, self.devices, self.options, self.host_callbacks
        )

    def load_executable(self, payload: bytes) -> Any:
        callbacks = [self.host_callbacks] if self.host_callbacks else []
        return self.backend.deserialize_executable(payload, self.devices, self.options, *callbacks)

    def describe_compiler_options(self) -> dict[str, str]:
        return {name: repr(value) for name, value in self.options.env_option_overrides}

    def make_key_compile_options(self, *, uncommitted: bool, on_first_device: bool) -> Any:
        """Return a copy of the compile options for the key, without machine-specific paths."""
        options = copy.deepcopy(self.options)
        build_options = options.executable_build_options
        for name, value in _DEBUG_OPTIONS_EXCLUDED_FROM_KEY.items():
            setattr(build_options.debug_options, name, value)
        if uncommitted:
            parameter_count = len(build_options.allow_spmd_sharding_propagation_to_parameters)
            build_options.allow_spmd_sharding_propagation_to_parameters = [True] * parameter_count
        if on_first_device and options.device_assignment:
            options.device_assignment = options.device_assignment.create(np.zeros((1, 1), int))
        return options


class _SerializationOverride:
    """A loaded executable, with a function that returns its original payload."""

    def __init__(self, executable: object, get_payload: Callable[[], bytes]) -> None:
        self.executable = executable
        self.get_payload = get_payload

    def __reduce__(self) -> Any:
        """Pickle as an empty tuple, since `serialize_executable` pickles `keepalive`."""
        return tuple, ()


_serialization_overrides: weakref.WeakValueDictionary[int, _SerializationOverride] = (
    weakref.WeakValueDictionary()
)


def override_serialization(executable: object, get_payload: Callable[[], bytes]) -> object:
    """Make `executable` serialize to `get_payload()` for as long as the result is referenced."""
    override = _SerializationOverride(executable, get_payload)
    _serialization_overrides[id(executable)] = override
    return override


def _on_serialize(call_next: patch_points.Interceptor, *args: object) -> bytes:
    override = _serialization_overrides.get(id(args[-1]))
    return override.get_payload() if override else call_next(*args)


def _on_extract_jax_cache_entry(call_next: patch_points.Interceptor, data: bytes) -> Any:
    _jax_cache_state.last_read = call_next(data)
    return _jax_cache_state.last_read


def _on_get_jax_cache_entry(call_next: patch_points.Interceptor, *args: Any, **kwargs: Any) -> Any:
    result = call_next(*args, **kwargs)
    _jax_cache_state.last_hit = result[0] and _jax_cache_state.last_read
    _jax_cache_state.last_read = None
    return result


def _on_lower_ahead_of_time(call_next: patch_points.Interceptor, *args: Any, **kwargs: Any) -> Any:
    """Materialize the module at once, so that `lower()` raises and warns as in plain JAX."""
    lowered = call_next(*args, **kwargs)
    lowered._lowering.stablehlo()
    return lowered


def install_whole_program_interceptors(
    should_intercept: Callable[[mlir.LoweringParameters], bool],
    lower_program: Callable[[LoweringCall], LoweredModule],
    compile_program: Callable[[CompileCall], Any],
    materialize_module: Callable[[ir.Module], ir.Module],
) -> None:
    """Route JAX's lowering and compilation to these functions, for the life of the process.

    `lower_program` receives the programs that `should_intercept` selects, and `compile_program`
    receives every module. `materialize_module` converts a placeholder to its real module, and
    returns any other module unchanged.
    """

    @memoize
    def lower_once(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound_arguments = patch_points.LOWER_MODULE.get_signature().bind(*args, **kwargs)
        lowered = lower_program(LoweringCall(bound_arguments))
        return *lowered[:3], *lowered.extra_results

    def on_lower(call_next: patch_points.Interceptor, *args: Any, **kwargs: Any) -> Any:
        if should_intercept(kwargs["lowering_parameters"]):
            return lower_once(*args, **kwargs)
        return call_next(*args, **kwargs)

    def on_compile(call_next: patch_points.Interceptor, *args: Any, **kwargs: Any) -> Any:
        bound_arguments = patch_points.COMPILE_MODULE.get_signature().bind(*args, **kwargs)
        return compile_program(CompileCall(call_next, bound_arguments))

    patch_points.LOWER_MODULE.add_interceptor(on_lower)
    patch_points.LOWER_MODULE.get_patched_function().cache_info = lower_once.cache_info  # type: ignore[attr-defined]
    patch_points.COMPILE_MODULE.add_interceptor(on_compile)
    patch_points.GET_STABLEHLO.add_interceptor(
        lambda call_next, computation: materialize_module(call_next(computation))
    )
    patch_points.LOWER_AHEAD_OF_TIME.add_interceptor(_on_lower_ahead_of_time)
    patch_points.GET_JAX_CACHE_ENTRY.add_interceptor(_on_get_jax_cache_entry)
    patch_points.EXTRACT_JAX_CACHE_ENTRY.add_interceptor(_on_extract_jax_cache_entry)
    for patch_point in patch_points.SERIALIZE_EXECUTABLE:
        patch_point.add_interceptor(_on_serialize)


def find_uncacheable_setting() -> str | None:
    """Return the name of an active setting whose effect on compilation a cache hit would skip."""
    if has_hlo_passes():
        return "an HLO pass of jax.extend.xla"
    for name in (
        "jax_enable_pgle",
        "jax_compilation_cache_expect_pgle",
        "jax_compilation_cache_include_metadata_in_key",
        "jax_share_binary_between_hosts",
        "jax_dump_ir_to",
    ):
        if getattr(jax.config._value_holders.get(name), "value", None):
            return name
    return None


def is_lowering_logged() -> bool:
    return jax.config.jax_log_compiles or _pxla.logger.isEnabledFor(logging.DEBUG)


def get_lowering_settings() -> dict[str, object]:
    """Return the settings outside the trace context that `jax._src.config` defines.

    Modules that are imported later define more settings, which only they read.
    """
    return {
        name: value
        for name, value in get_non_trace_settings().items()
        if name in _get_core_setting_names()
    }


@functools.cache
def _get_core_setting_names() -> frozenset[str]:
    return frozenset(
        value.name for value in vars(_config).values() if isinstance(value, _config.State)
    )


@functools.lru_cache(maxsize=64)
def compute_topology_digest(devices: tuple[jax.Device, ...]) -> str:
    digest = hashlib.sha256()
    _hash_accelerator_config(digest, np.array(devices))
    return digest.hexdigest()[:16]


def call_cache_key_custom_hook() -> str:
    """Call JAX's `custom_hook`, which a script may replace to extend every cache key."""
    return _cache_key.custom_hook()


def format_module_without_locations(module: ir.Module) -> str:
    """Return the full text of `module` without locations, including those in Mosaic kernels.

    A Mosaic kernel is a module serialized in a string, with its own locations.
    """
    text = format_module(module)
    if "tpu_custom_call" not in text:
        return text
    with module.context:
        clone = module.operation.clone(ip=False)
        _strip_mosaic_debug_info(clone)
        return format_module(clone)
