"""A mock of NVIDIA's driver, on which JAX's real CUDA client, autotuner and runtime run.

Copies are real, and kernels do nothing. So it can test for crashes, hangs and fallbacks, the
placement of buffers, and which kernels are launched. It cannot test computed values, races or
performance. It has no cuFFT, cuSPARSE, cuDNN or NCCL.
It needs Linux, `jax[cuda13]`, g++ and nm.

`python -m mock_cuda_driver COMMAND...`, with `tests` on the path, runs any command on it.
"""

import contextlib
import ctypes
import importlib.util
import os
import re
import subprocess
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent
_DRIVER = "libcuda.so.1"
# The real ones, from `jax[cuda13]`, use far more of the driver than XLA does, so mock them too.
_LIBRARIES = [
    "libcudart.so.13",
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcudnn.so.9",
    "libcusolver.so.12",
]
# This comes with the real driver, so there is no file from which to read its functions.
_NVML = "libnvidia-ml.so.1"
_NVML_FUNCTIONS = [
    "nvmlInit_v2",
    "nvmlInitWithFlags",
    "nvmlShutdown",
    "nvmlDeviceGetHandleByIndex_v2",
    "nvmlDeviceGetHandleByPciBusId_v2",
]


def is_available():
    return all(map(importlib.util.find_spec, ["jax_cuda13_plugin", "nvidia"]))


def build_driver(directory):
    """Build the mock in `directory`, and return the environment variables that enable it.

    The variable `MOCK_DEVICE_COUNT` sets the number of GPUs. The default is one.
    """
    header = _find_nvidia_file("include/cuda.h")
    functions = {*_list_driver_functions(header), *_NVML_FUNCTIONS}
    for library in _LIBRARIES:
        symbols = subprocess.check_output(
            ["nm", "-D", _find_nvidia_file(f"lib/{library}")], text=True
        )
        functions.update(re.findall(r" T (_*cu\w+)", symbols))
    # Each function is a weak alias of one that succeeds, unless driver.cc defines it.
    aliases = (
        f'int {name}() __attribute__((weak, alias("Succeed")));' for name in sorted(functions)
    )
    defaults = directory / "defaults.cc"
    defaults.write_text("\n".join(['extern "C" { int Succeed() { return 0; }', *aliases, "}"]))
    sources = "-std=c++17", "-I", header.parent, _PACKAGE_DIRECTORY / "driver.cc", defaults
    driver = _build_shared_library(directory / _DRIVER, *sources)
    # The other libraries are empty stubs that depend on the driver. Once they are preloaded,
    # `dlopen` returns them in place of the real libraries with the same names.
    stubs = [_build_shared_library(directory / name, driver) for name in [*_LIBRARIES, _NVML]]
    python_path = (
        _PACKAGE_DIRECTORY / "site",
        _PACKAGE_DIRECTORY.parent,
        os.environ.get("PYTHONPATH"),
    )
    return {
        "LD_PRELOAD": ":".join(map(str, [driver, *stubs])),
        "PYTHONPATH": os.pathsep.join(str(path) for path in python_path if path),
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "CACHEKIT_SELF_TEST": "0",  # The self-test compares computed values.
    }


@contextlib.contextmanager
def record_driver_calls():
    """Yield a list that receives the mock driver's log at the end of the block.

    Each line is a device and an operation, such as "0 copy 24" or "1 kernel fusion grid 1,1,1 ...".
    """
    driver = ctypes.CDLL(_DRIVER)
    lines = []
    driver.mock_end_log.restype = ctypes.c_char_p
    driver.mock_start_log()
    try:
        yield lines
    finally:
        lines += driver.mock_end_log().decode().splitlines()


def _find_nvidia_file(path):
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    return next(file for root in roots for file in Path(root).glob(f"*/{path}"))


def _list_driver_functions(header):
    """Return all names in `header`, including macro targets such as `cuMemAlloc_v2`."""
    return re.findall(r"\bcu[A-Z]\w+", header.read_text())


def _build_shared_library(path, *inputs):
    linker_flags = f"-Wl,--no-as-needed,-soname,{path.name}"
    subprocess.check_call(["g++", "-shared", "-fPIC", linker_flags, *inputs, "-o", path])
    return path
