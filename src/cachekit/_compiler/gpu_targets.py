"""Selects the NVIDIA GPU to compile for: a local device, or else a compile-only device.

XLA can compile for the target config of a GPU, but cannot run or autotune on it. That lets a
machine with no GPU warm a cache.
"""

import contextlib
import functools
import importlib.util
import mmap
import os
import re
from pathlib import Path

import jax
from jax.interpreters.mlir import LoweringRuleContext
lazy from jax.experimental import topologies

from cachekit import _jax, _settings
from cachekit._errors import CachekitError

# The default model of each family.
_TARGET_ALIASES = {"h100": "h100-80gb-hbm3", "a100": "a100-sxm4-80gb"}


def find_compile_only_device() -> jax.Device | None:
    """Return the device that `CACHEKIT_TARGET` names, or `None` if it is not set."""
    target = _settings.TARGET.read().strip()
    return _make_compile_only_device(target) if target else None


def has_multiple_gpus() -> bool:
    return jax.default_backend() == "gpu" and jax.local_device_count() > 1


def find_target_device(ctx: LoweringRuleContext) -> jax.Device | None:
    """Return the device that a call on CUDA is compiled for, or `None` if there is no GPU."""
    backend = ctx.module_context.backend
    if backend is not None and backend.platform in ("gpu", "cuda"):
        return _jax.find_caller_device(ctx) or (backend.local_devices() or backend.devices())[0]
    with contextlib.suppress(RuntimeError):
        return find_compile_only_device() or jax.local_devices(backend="cuda")[0]
    return None


@functools.cache
def _make_compile_only_device(target: str) -> jax.Device:
    library = _get_plugin_library_path()
    if os.path.isfile(target):
        config = Path(target).read_text(errors="replace")
    else:
        config = _read_builtin_target_config(library, target)
    jax.devices()  # This loads the plugin.
    try:
        topology = topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1")
    except (RuntimeError, NotImplementedError) as error:
        raise CachekitError(f"Cannot compile for the target {target!r}: {error}") from None
    return topology.devices[0]


def _get_plugin_library_path() -> Path:
    namespace = importlib.util.find_spec("jax_plugins")
    for directory in (namespace and namespace.submodule_search_locations) or ():
        for library in sorted(Path(directory).glob("xla_cuda*/xla_cuda_plugin.so"), reverse=True):
            return library
    raise CachekitError(
        "Compiling for a GPU needs JAX's CUDA plugin, which is in the extra `cuda`."
    )


def _read_builtin_target_config(library: Path, target: str) -> str:
    """Return the config of the GPU `target`, which the plugin `library` embeds as text."""
    configs_by_name = {}
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        for match in re.finditer(rb'device_description_str: "(?:NVIDIA|Tesla) ([^"]+)"', binary):
            start = binary.rfind(b"gpu_device_info {", 0, match.start())
            name = _normalize_gpu_name(match[1].decode())
            configs_by_name[name] = binary[start : match.end()].decode()
    if not configs_by_name:
        raise CachekitError(
            f"The target {target!r} is not a file, and this CUDA plugin has no GPU configs. "
            "Use a target config that was saved on a machine with that GPU."
        )
    prefix = _normalize_gpu_name(target)
    prefix = _TARGET_ALIASES.get(prefix, prefix)
    if prefix in configs_by_name:
        return configs_by_name[prefix]
    matches = [name for name in configs_by_name if name.startswith(prefix)]
    if len(matches) != 1:
        names = ", ".join(sorted(configs_by_name))
        raise CachekitError(f"The target {target!r} is neither a file nor one of: {names}.")
    return configs_by_name[matches[0]]


def _normalize_gpu_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "-", name.lower()).removeprefix("nvidia-")
