"""Compiles and loads for the CPU, on private clients.

A caller blocks while its callee runs. On JAX's own client that deadlocks as soon as the callers
hold all of its threads or all of its 32 slots for in-flight programs. Each nesting level therefore
has its own client, and a program only waits for lower levels. Level 0 is for programs that call
neither a subfunction nor a Python callback.

A device has 32 slots, and each program in use occupies one or two. The programs of a level are
therefore distributed over several devices.
"""

import collections
import threading
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringResult

from cachekit import _jax
from cachekit._cache.keys import machine
from cachekit._compiler.calling_convention import disable_hlo_pass
from cachekit._jax import CompilerOverrides
from cachekit._workers import count_usable_cores

# Each client has its own threads, so the device count is limited. Beyond it, more programs share a
# device, and are slower if too many run at once.
_DEVICES_PER_LEVEL = 32


class _CpuCompiler:
    def __init__(self, programs_per_device: int, disabled_pass: str = "") -> None:
        self._programs_per_device = programs_per_device
        self._disabled_pass = disabled_pass
        self._lock = threading.Lock()
        self._devices_by_level: dict[int, list[jax.Device]] = collections.defaultdict(list)
        self._program_counts: collections.Counter[int] = collections.Counter()

    def get_key_components(self) -> dict[str, str]:
        return machine.get_cpu_components() | machine.get_setting_components()

    def lower(self, jaxpr: Jaxpr, overrides: CompilerOverrides) -> LoweringResult:
        return _jax.lower_standalone_module(
            jaxpr, "cpu", jax.local_devices(backend="cpu")[0], overrides
        )

    def compile(
        self,
        module: ir.Module,
        nesting_level: int,
        callbacks: Sequence[object],
        overrides: CompilerOverrides,
    ) -> object:
        # This bypasses `jax.jit`, which could load from JAX's own cache. Reserializing a loaded
        # executable yields a payload that deserializes, but fails when it runs.
        client, devices, options = self._assign_device(nesting_level, overrides)
        return client.compile_and_load(module, devices, options, callbacks)

    def serialize(self, loaded: Any) -> bytes:
        return loaded.client.serialize_executable(loaded)

    def load(self, payload: bytes, nesting_level: int, callbacks: Sequence[object]) -> object:
        client, devices, options = self._assign_device(nesting_level)
        return client.deserialize_executable(payload, devices, options, callbacks)

    def _assign_device(
        self, nesting_level: int, overrides: CompilerOverrides = ()
    ) -> tuple[Any, object, object]:
        """Return the client, the device list and the compile options for the next program."""
        with self._lock:
            program_index = self._program_counts[nesting_level]
            device_index = program_index // self._programs_per_device % _DEVICES_PER_LEVEL
            self._program_counts[nesting_level] += 1
            devices = self._devices_by_level[nesting_level]
            if device_index == len(devices):
                # A client has a thread for each core or each device, whichever is greater.
                device_count = min(count_usable_cores(), _DEVICES_PER_LEVEL)
                devices += _jax.make_private_client(device_count).devices()
            device = devices[device_index]
        if self._disabled_pass:
            overrides = disable_hlo_pass(self._disabled_pass, overrides)
        options = _jax.make_compile_options(device.id, overrides)
        return device.client, _jax.DeviceList((device,)), options


CPU_COMPILER = _CpuCompiler(programs_per_device=15)
# A tile occupies one slot per core. Other tiles keep the cores busy, so its kernels are serial.
CPU_TILE_COMPILER = _CpuCompiler(1, disabled_pass="cpu-parallel-task-assigner")
TILE_CONVENTION_NAME = "tile 1"
