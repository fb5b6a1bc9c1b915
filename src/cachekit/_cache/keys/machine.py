"""The key components that identify the compiler, its settings and the target device."""

import contextlib
import enum
import functools
import hashlib
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

from cachekit import _files, _jax, _run_context
from cachekit._code_origin import list_distributions

# These are in JAX's trace context, but a traced jaxpr and its types already reflect their effects.
_IRRELEVANT_SETTINGS = frozenset(
    {
        "abstract_mesh_context_manager",
        "axis_env_state",
        "check_vma",
        "jax_default_device",
        "jax_disable_jit",
        "jax_hlo_source_file_canonicalization_regex",
        "jax_numpy_dtype_promotion",
        "jax_numpy_rank_promotion",
        "mesh_context_manager",
        "user_context",
    }
)
# These affect lowering, but are not in JAX's trace context. A key includes one only if its value
# differs from this default.
_LOWERING_SETTING_DEFAULTS = {
    "jax_use_magma": "auto",
    "jax_ragged_dot_use_ragged_dot_instruction": True,
}
AUTOTUNE_CACHE_OPTIONS = (
    "xla_autotune_cache_dir",
    "xla_gpu_experimental_autotune_cache_mode",
    "xla_gpu_per_fusion_autotune_cache_dir",
)
"""The options that locate XLA's autotuning cache. They are excluded from keys."""
_IRRELEVANT_FLAGS = tuple(
    f"--{name}"
    for name in ("xla_dump_", "xla_force_host_platform_device_count", *AUTOTUNE_CACHE_OPTIONS)
)


def get_setting_components() -> dict[str, str]:
    return get_option_components(_jax.make_key_compile_options()) | get_jax_setting_components()


def get_jax_setting_components() -> dict[str, str]:
    settings = {
        name: format_setting(value)
        for name, value in _jax.get_trace_settings().items()
        if name not in _IRRELEVANT_SETTINGS
    }
    for name, default in _LOWERING_SETTING_DEFAULTS.items():
        value = getattr(jax.config, name, default)
        if value != default:
            settings[name] = format_setting(value)
    return settings


def get_option_components(options: object) -> dict[str, str]:
    """Return the key components for the compile `options`.

    XLA reads XLA_FLAGS once, and `options` holds the values that it read. The text of the flags is
    included for diagnostics.
    """
    digest = hashlib.sha256()
    if "--xla_autotune_cache_dir" in _run_context.get_xla_variable("XLA_FLAGS"):
        options = _jax.clear_autotune_directory(options)
    _jax.hash_compile_options(digest, options)
    return {"XLA_FLAGS": get_xla_flags(), "compile options": digest.hexdigest()[:16]}


def get_accelerator_components(backend: Any) -> dict[str, str]:
    """Return the key components of a `backend` other than the CPU."""
    return {
        "platform": backend.platform,
        "platform version": backend.platform_version,
        "compile flags of libtpu": _run_context.get_xla_variable("LIBTPU_INIT_ARGS") or "none",
    }


def get_xla_flags() -> str:
    """Return XLA's flags in canonical order.

    XLA uses the last value of a flag, so only the order among flags of the same name matters.
    """
    prefixes = "--xla", *_jax.get_flag_prefixes()
    flags = _run_context.get_xla_variable("XLA_FLAGS").split()
    flags += [argument for argument in sys.argv if argument.startswith(prefixes)]
    flags.sort(key=lambda flag: flag.partition("=")[0])
    return " ".join(flag for flag in flags if not flag.startswith(_IRRELEVANT_FLAGS)) or "none"


def format_setting(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if type(value).__name__ == "XlaMetadata":  # Its `repr` is a memory address.
        return repr(sorted(value.val.items()))  # type: ignore[attr-defined]
    return repr(sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)


def matches_current_machine(components: Mapping[str, str]) -> bool:
    """Return whether the key `components` match the installed JAX and a local device."""
    if components.get("platform") == "cuda":
        is_autotuned = components.get("autotuned") == "yes"
        return any(
            get_cuda_components(device, is_autotuned).items() <= components.items()
            for device in jax.local_devices()
            if hasattr(device, "compute_capability")
        )
    if "doubt" in components:  # The entry only records why a trace is uncacheable.
        return True
    expected = get_cpu_components() if "CPU model" in components else get_version_components()
    return expected.items() <= components.items()


@functools.cache
def get_version_components() -> dict[str, str]:
    return {
        "jax": f"{jax.__version__} {getattr(jax.version, '_git_hash', None) or ''}".strip(),
        "jaxlib": jaxlib.version.__version__,
        "jaxlib binary": _compute_binary_digest(Path(jaxlib.version.__file__).parent),
    }


@functools.cache
def get_cpu_components() -> dict[str, str]:
    cpu = _read_cpu_info()
    features = (cpu.get("flags") or cpu.get("Features", "")).split()
    return {
        **get_version_components(),
        "platform": "cpu",
        "system": f"{platform.system()} {platform.machine()}",
        "CPU model": cpu.get("model name") or cpu.get("CPU part") or platform.processor(),
        "CPU as XLA sees it": _jax.compute_cpu_fingerprint(),
        **{f"CPU feature {name}": "present" for name in features if _is_instruction_set(name)},
    }


@functools.cache
def get_cuda_components(device: jax.Device, is_autotuned: bool) -> dict[str, str]:
    packages = _get_cuda_package_versions() or {"platform": device.client.platform_version}
    loaded_libraries = _jax.get_cuda_library_versions() if is_autotuned else {}
    return {
        **get_version_components(),
        "platform": "cuda",
        "GPU model": device.device_kind,
        "GPU compute capability": str(device.compute_capability),
        "GPU cores": str(getattr(device, "core_count", "unknown")),
        "autotuned": "yes" if is_autotuned else "no",
        **{f"CUDA {name}": version for name, version in packages.items()},
        **{f"CUDA {name} as loaded": version for name, version in loaded_libraries.items()},
    }


def _get_cuda_package_versions() -> dict[str, str]:
    """Return the versions of the CUDA packages on `sys.path`. For duplicates, the first wins."""
    distributions = [name.partition("-") for name in list_distributions(sys.path)]
    return {
        name: version
        for name, _, version in reversed(distributions)
        if name.startswith(("jax_cuda", "nvidia_"))
    }


def _is_instruction_set(feature: str) -> bool:
    """Return whether `feature` is an instruction set. Others vary with the kernel and microcode.

    XLA's fingerprint covers every feature that XLA uses. These are listed in the key too, so that
    the explanation of a miss can name them.
    """
    x86 = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi")
    arm = ("asimd", "sve", "sme", "bf16", "i8mm")
    return feature.startswith(x86 + arm)


def _read_cpu_info() -> dict[str, str]:
    """Return the first processor's fields in /proc/cpuinfo, or {} on a system other than Linux.

    They are only for miss diagnostics. XLA's fingerprint distinguishes CPUs on every system.
    """
    with contextlib.suppress(OSError):
        first_processor = _files.read_bytes("/proc/cpuinfo", 1 << 14).decode().split("\n\n")[0]
        fields = (line.partition(":") for line in first_processor.splitlines())
        return {name.strip(): value.strip() for name, _, value in fields}
    return {}


def _compute_binary_digest(package: Path) -> str:
    """Return a digest that distinguishes builds of the jaxlib in the directory `package`.

    jaxlib has no build ID, and is too large to read at every start. This hashes the size of each
    shared library, samples of the largest one, and its hash in the wheel's RECORD file.
    """
    libraries = [
        path for path in sorted(package.iterdir()) if path.suffix in (".so", ".dylib", ".dll")
    ]
    sizes = {path: path.stat().st_size for path in libraries}
    digest = hashlib.sha256(repr(list(sizes.values())).encode())
    if libraries:
        largest = max(libraries, key=sizes.__getitem__)
        with _files.open_for_reading(largest) as file:
            for offset in range(0, sizes[largest], sizes[largest] // 64 + 1):
                file.seek(offset)
                digest.update(file.read(4096))
        for record in sorted(package.parent.glob("jaxlib-*.dist-info/RECORD")):
            lines = _files.read_bytes(record).decode().splitlines()
            digest.update("".join(line for line in lines if f"/{largest.name}," in line).encode())
    return digest.hexdigest()[:16]
