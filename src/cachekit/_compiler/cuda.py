"""The `BackendCompiler` for an NVIDIA GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringResult

from cachekit import _jax
from cachekit._cache.keys import machine
from cachekit._cache.storage import StoreConfig, TieredStore
from cachekit._compiler import autotuning
from cachekit._compiler.calling_convention import disable_hlo_pass
from cachekit._compiler.thunk_module import ThunkModule
from cachekit._jax import CompilerOverrides

# This pass computes a loop's slice offsets on the host from its trip count, which linking drops.
# Without the pass, those slices become plain kernels.
_SLICE_ANNOTATOR_PASS = "dynamic-slice-annotator"


@dataclass(frozen=True)
class CudaCompiler:
    """Compiles a program and extracts its thunks, so that it can be linked into its callers."""

    device: jax.Device
    store_config: StoreConfig
    """The store for autotuning results."""
    is_autotuned: bool
    """Whether kernels are autotuned, which requires a physical GPU."""

    def get_key_components(self) -> dict[str, str]:
        device_components = machine.get_cuda_components(self.device, self.is_autotuned)
        return device_components | machine.get_setting_components()

    def lower(self, jaxpr: Jaxpr, overrides: CompilerOverrides) -> LoweringResult:
        return _jax.lower_standalone_module(jaxpr, "cuda", self.device, overrides)

    def compile(
        self,
        module: ir.Module,
        nesting_level: int,
        callbacks: Sequence[object],
        overrides: CompilerOverrides,
    ) -> ThunkModule:
        # Command buffers and dynamic slice fusion emit thunks that cannot be linked.
        overrides += (
            ("xla_gpu_enable_command_buffer", ""),
            ("xla_gpu_enable_dynamic_slice_fusion", False),
        )
        overrides = disable_hlo_pass(_SLICE_ANNOTATOR_PASS, overrides)
        options = _jax.make_compile_options(self.device.id, overrides)
        with autotuning.reuse_results(options, self.device, TieredStore(self.store_config)):
            return ThunkModule.from_executable(
                _jax.compile_for_device(self.device, module, options)
            )

    def serialize(self, loaded: Any) -> bytes:
        return loaded.serialize()

    def load(self, payload: bytes, nesting_level: int, callbacks: Sequence[object]) -> ThunkModule:
        return ThunkModule.deserialize(payload)
