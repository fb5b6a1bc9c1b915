"""Emits the call of a subfunction on an NVIDIA GPU.

The cached kernels are linked: they become part of the caller when it is compiled.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringRuleContext, ir_constant

from cachekit import _jax, _settings
from cachekit._cache.keys.program import has_python_callback
from cachekit._calls import mode
from cachekit._compiler import (
    CallInfo,
    CallJaxpr,
    compile_or_get_variant,
    gpu_targets,
    materialize,
    thunks,
)
from cachekit._compiler.calling_convention import CallingConvention
from cachekit._compiler.cuda import CudaCompiler
from cachekit._compiler.request import ProgramHandle
from cachekit._compiler.thunk_module import ThunkModule
from cachekit._compiler.variants import (
    SubfunctionVariant,
    UnsupportedCallError,
    find_structural_digest,
)
from cachekit._jax import thunk_extraction
from cachekit._reasons import FallbackKind, Reason
from cachekit._runtime.cuda import consensus
from cachekit._runtime.operands import add_optimization_barrier, count_bytes, emit_with_tokens


def lower_linked_call(
    ctx: LoweringRuleContext, operands: Sequence[ir.Value], jaxpr: CallJaxpr, info: CallInfo
) -> Sequence[ir.Value]:
    """Emit a custom call that links the compiled kernels of `jaxpr` into the caller."""
    if _jax.is_caller_subfunction(ctx):
        raise UnsupportedCallError(
            Reason(
                FallbackKind.NESTED_GPU_CALL,
                "on a GPU, a subfunction becomes part of the subfunction that calls it.",
            )
        )
    device = gpu_targets.find_target_device(ctx)
    program = _compile_or_get_for_device(device, jaxpr, info)
    mode.raise_if_caller_discarded()
    thunk_module = program.executable.result().loaded
    if consensus.is_consensus_required(ctx):
        convention = _make_calling_convention(device, info, is_autotuned=True)
        request = SubfunctionVariant(jaxpr, convention, info).make_request()
        thunk_module = consensus.synchronize_thunk_module(
            request, find_structural_digest(jaxpr), program.key, thunk_module
        )
    _check_linkable(thunk_module, jaxpr)
    operands = add_optimization_barrier(operands)
    results = emit_with_tokens(
        ctx, jaxpr, lambda ctx, _: (_emit_linked_call(ctx, operands, thunk_module), [])
    )
    return add_optimization_barrier(results)


def compile_for_target(device: jax.Device, jaxpr: CallJaxpr, info: CallInfo) -> None:
    """Compile for a compile-only `device`. Raise `UnsupportedCallError` if linking would fail."""
    program = _compile_or_get_for_device(device, jaxpr, info)
    if not mode.get_current_mode().is_dry_run:
        _check_linkable(program.executable.result().loaded, jaxpr)


def _check_linkable(thunk_module: ThunkModule, jaxpr: CallJaxpr) -> None:
    expected_sizes = [count_bytes(aval) for aval in [*jaxpr.in_avals, *jaxpr.out_avals]]
    fallback_reason = thunk_module.fallback_reason or thunks.find_unlinkable_thunk(
        thunk_module.thunks
    )
    if fallback_reason:
        raise UnsupportedCallError(
            Reason(
                FallbackKind.UNLINKABLE_PROGRAM, f"compiled for the GPU, it has {fallback_reason}."
            )
        )
    if thunk_module.buffer_sizes[: len(expected_sizes)] != expected_sizes:
        raise UnsupportedCallError(
            Reason(
                FallbackKind.UNLINKABLE_PROGRAM,
                "compiled for the GPU, its buffers do not match those of the call.",
            )
        )


def _compile_or_get_for_device(
    device: jax.Device, jaxpr: CallJaxpr, info: CallInfo
) -> ProgramHandle:
    """Load or compile `jaxpr` for `device`.

    A real GPU uses an entry that is not autotuned only if `ALLOW_UNTUNED` is set.
    """
    if jaxpr.effects or (
        not find_structural_digest(jaxpr) and has_python_callback(materialize(jaxpr))
    ):
        raise UnsupportedCallError(
            Reason(
                FallbackKind.SIDE_EFFECT,
                "on a GPU, Python callbacks and side effects cannot cross a boundary.",
            )
        )
    convention = _make_calling_convention(
        device, info, is_autotuned=not _jax.is_compile_only(device)
    )

    def is_stored(convention: CallingConvention) -> bool:
        request = SubfunctionVariant(jaxpr, convention, info).make_request()
        return request.store.find_entry(request.key) is not None

    if _settings.ALLOW_UNTUNED.read() and not is_stored(convention):
        untuned_convention = _make_calling_convention(device, info, is_autotuned=False)
        if is_stored(untuned_convention):
            convention = untuned_convention
    return compile_or_get_variant(jaxpr, convention, info)


def _make_calling_convention(
    device: jax.Device, info: CallInfo, *, is_autotuned: bool
) -> CallingConvention:
    return CallingConvention("link 1", CudaCompiler(device, info.options.store, is_autotuned))


def _emit_linked_call(
    ctx: LoweringRuleContext, operands: Sequence[ir.Value], thunk_module: ThunkModule
) -> Sequence[ir.Value]:
    """Emit the custom call, with the constants of `thunk_module` after `operands`.

    `num_scratch` counts both the results and the scratch buffers.
    """
    constants = [np.frombuffer(data, np.uint8) for data in thunk_module.constants]
    scratch_sizes = thunk_module.buffer_sizes[len(ctx.avals_in) + len(ctx.avals_out) :]
    avals_in = [
        *ctx.avals_in,
        *(jax.core.ShapedArray(array.shape, array.dtype) for array in constants),
    ]
    avals_out = [
        *ctx.avals_out,
        *(jax.core.ShapedArray((size,), np.uint8) for size in scratch_sizes),
    ]
    results = jax.ffi.ffi_lowering(thunk_extraction.LINK_TARGET)(
        replace(ctx, avals_in=avals_in, avals_out=avals_out),
        *operands,
        *map(ir_constant, constants),
        module=thunk_module.thunks,
        num_aliased_outputs=np.int64(0),
        num_scratch=np.int64(len(avals_out)),
    )
    return cast(Sequence[ir.Value], results)[: len(ctx.avals_out)]
