"""Compiles, loads and runs XLA programs without `jax.jit`."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from cachekit._jax.private_api import find_private_symbol, find_symbol

# These are classes of jaxlib that have no public name.
type CompileOptions = Any
type XlaClient = Any
type XlaExecutable = Any

DeviceList = find_symbol("jaxlib.xla_client.DeviceList")
backends_are_initialized = find_private_symbol("xla_bridge.backends_are_initialized")
itemsize_bits = find_private_symbol("dtypes.itemsize_bits")
_make_cpu_client = find_symbol("jaxlib.xla_client.make_cpu_client")
_batched_device_put = find_symbol("jaxlib.xla_client.batched_device_put")
_HostBufferSemantics = find_symbol("jaxlib.xla_client.HostBufferSemantics")
_get_topology = find_symbol("jaxlib.xla_client.get_topology_for_devices")
_custom_call_targets = find_symbol("jaxlib.xla_client.custom_call_targets")
_custom_callback = find_symbol("jaxlib.xla_client._custom_callback")
_global_state = find_private_symbol("distributed.global_state")
_enable_compilation_cache = find_private_symbol("config.enable_compilation_cache")
_get_compile_options = find_private_symbol(
    "compiler.get_compile_options(a, b, c, env_options_overrides=, backend=)"
)
hash_compile_options = find_private_symbol(
    "cache_key._hash_serialized_compile_options(digest, options)"
)
get_flag_prefixes = find_private_symbol("cache_key.get_flag_prefixes")


def make_private_client(num_devices: int = 1) -> XlaClient:
    """Create a CPU client with its own thread pool, which runs a program on the calling thread."""
    return _make_cpu_client(asynchronous=False, num_devices=num_devices)


def compute_cpu_fingerprint() -> str:
    """Return XLA's CPU fingerprint. It covers the device count, so use a one-device client."""
    topology = _get_topology(make_private_client().devices())
    return f"{topology.fingerprint():016x}"


def make_compile_options(
    device_id: int = 0, overrides: Iterable[tuple[str, object]] = ()
) -> CompileOptions:
    """Return single-device options. `overrides` are the `compiler_options` items of `jax.jit`."""
    devices = np.full((1, 1), device_id)
    # Without a backend, JAX logs a message. The choice of backend does not affect the result.
    backend = jax.devices()[0].client if backends_are_initialized() else None
    return _get_compile_options(
        1, 1, devices, env_options_overrides=dict(overrides) or None, backend=backend
    )


def make_key_compile_options() -> CompileOptions:
    """Return the compile options with JAX's cache disabled, so that they omit its directory."""
    with _enable_compilation_cache(False):
        return make_compile_options()


def clear_autotune_directory(options: CompileOptions) -> CompileOptions:
    """Return a copy of `options` with an empty `xla_autotune_cache_dir`, which has no setter."""
    # This is `executable_build_options { debug_options { xla_autotune_cache_dir: "" } }`. Parsing
    # it after the message merges the two.
    override = bytes.fromhex("1a05 1a03 aa2400")
    return type(options).ParseFromString(options.SerializeAsString() + override)


def is_compile_only(device: jax.Device) -> bool:
    """Return whether `device` comes from a topology description, and cannot run a program."""
    return type(device.client).__name__ == "CompileOnlyPyClient"


def compile_for_device(
    device: jax.Device, module: ir.Module, options: CompileOptions
) -> XlaExecutable:
    """Compile `module` without JAX's cache, and load it unless `device` is compile-only."""
    client = device.client
    compile_module = client.compile if is_compile_only(device) else client.compile_and_load
    return compile_module(module, DeviceList((device,)), options)


def get_cuda_library_versions() -> dict[str, str]:
    """Return the loaded CUDA libraries' versions. Autotuning selects their algorithms by index."""
    cuda_versions = find_private_symbol("lib.cuda_versions", None)
    versions = {}
    for library in ("cublas", "cudnn", "cuda_runtime"):
        with contextlib.suppress(AttributeError, RuntimeError):
            versions[library] = str(getattr(cuda_versions, f"{library}_get_version")())
    return versions


def get_cuda_driver_version() -> str:
    with contextlib.suppress(AttributeError, RuntimeError):
        return str(find_private_symbol("lib.cuda_versions", None).cuda_driver_get_version())
    return "unknown"


def is_multiprocess_job() -> bool:
    """Return whether `jax.distributed.initialize` has connected this process to others."""
    return _global_state.client is not None and _global_state.num_processes > 1


def key_value_try_get(key: str) -> bytes | None:
    """Return the job-wide value of `key`, or `None` if it is unset. This does not block."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return _global_state.client.key_value_try_get_bytes(f"cachekit/{key}")
    return None


def key_value_set(key: str, value: bytes) -> bool:
    """Try to set `key`. Return whether it now has a value, possibly from another process."""
    try:
        _global_state.client.key_value_set_bytes(f"cachekit/{key}", value)
    except jax.errors.JaxRuntimeError as error:
        return "ALREADY_EXISTS" in str(error)
    return True


def key_value_setdefault(key: str, value: bytes) -> bytes:
    """Return the first value that any process of the job set for `key`, setting it if needed."""
    if (stored_value := key_value_try_get(key)) is None:
        key_value_set(key, value)
        stored_value = key_value_try_get(key)
    return value if stored_value is None else stored_value


def is_first_process_to_claim(key: str) -> bool:
    """Claim `key`, and return whether no other process of the job claimed it earlier."""
    process_id = str(_global_state.process_id).encode()
    return not is_multiprocess_job() or key_value_setdefault(key, process_id) == process_id


def get_ffi_targets() -> set[str]:
    """Return XLA's registered CPU targets, and those queued until a backend initializes."""
    queued_targets = (entry[0] for entries in list(_custom_callback.values()) for entry in entries)
    return {*_custom_call_targets("cpu"), *queued_targets}


@functools.cache
def get_single_device_sharding(device: jax.Device) -> jax.sharding.Sharding:
    return jax.sharding.make_single_device_sharding(device)


def put_on_private_device(array: np.ndarray, device: jax.Device) -> jax.Array:
    """Put `array` of any dtype on a `device` of `make_private_client`, zero-copy if possible."""
    aval = jax.core.ShapedArray(array.shape, array.dtype)
    options = True, False, _HostBufferSemantics.ZERO_COPY, True
    with jax.transfer_guard("allow"):  # The user's data is already on a device.
        return _batched_device_put(
            aval, get_single_device_sharding(device), [array], [device], *options
        )


def to_numpy(value: object) -> np.ndarray:
    """Convert `value` for internal use, without triggering the user's transfer guard."""
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    with jax.transfer_guard("allow"):
        return np.asarray(value)


def has_readable_data(value: object) -> bool:
    """Return whether `to_numpy` can read the elements of `value`, a constant of a jaxpr."""
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct | jax.Ref):
        return False
    return not isinstance(value, jax.Array) or (
        not value.is_deleted() and value.is_fully_addressable
    )
