"""Selects the boundary through which a caller calls a compiled subfunction.

Each boundary is a `BoundaryLowering`, which emits the call and returns its results.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import jax
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringRuleContext, ir_constant

from cachekit import _jax
from cachekit._cache.keys.machine import (
    get_cpu_components,
    get_cuda_components,
    get_version_components,
)
from cachekit._cache.storage import StoreConfig
from cachekit._calls import CallInfo, mode
from cachekit._compiler import UnsupportedCallError, gpu_targets, prefetch
from cachekit._compiler.constants import hoist_call_constants
from cachekit._errors import CachekitError
from cachekit._jax import thunk_extraction
from cachekit._reasons import FallbackKind, Reason
from cachekit._runtime import callback, self_test
from cachekit._runtime.cpu import library, native
from cachekit._runtime.cuda import consensus, linked_call
from cachekit._trace_cache.manifests import CallJaxpr

# The platforms on which a boundary must pass the self-test before it is used.
SELF_TESTED_PLATFORMS = {"cuda"}

type BoundaryLowering = Callable[
    [LoweringRuleContext, Sequence[ir.Value], CallJaxpr, CallInfo], Sequence[ir.Value]
]


_find_patch_point_incompatibility = functools.cache(_jax.find_compiler_options_incompatibility)


def find_split_incompatibility(config: StoreConfig, repeat_self_test: bool = False) -> str | None:
    """Return why no function can be split on this JAX version, or `None`.

    An untested JAX version must pass the self-test.
    """
    if incompatibility := _jax.find_jax_incompatibility() or _find_patch_point_incompatibility():
        return incompatibility
    if not _jax.IS_TESTED_JAX_VERSION:
        components = {**get_version_components(), "platform": "cpu"}
        if failure := self_test.run_or_get_failure_message(
            components, config, repeat=repeat_self_test
        ):
            return f"on JAX {jax.__version__} cachekit failed its self-test, as {failure}"
    return None


def find_auto_split_fallback_reason(
    devices: Collection[jax.Device], config: StoreConfig
) -> Reason | None:
    """Return why a program on `devices` is not partitioned automatically, or `None`."""
    if (
        any(device.platform != "cpu" for device in devices)
        or gpu_targets.find_compile_only_device()
    ):
        return Reason(
            FallbackKind.UNSUPPORTED_PLATFORM, "the boundary has been proven only on the CPU"
        )
    if incompatibility := find_split_incompatibility(config):
        return Reason(FallbackKind.INCOMPATIBLE_JAX, incompatibility)
    if incompatibility := library.find_library_incompatibility():
        return Reason(FallbackKind.NATIVE_LIBRARY_UNAVAILABLE, incompatibility)
    return None


def prefetch_callee(info: CallInfo) -> None:
    """Start loading the programs that this function used in the last run, before it is traced."""
    if _jax.backends_are_initialized() and not (
        gpu_targets.find_compile_only_device() or library.find_library_incompatibility()
    ):
        prefetch.prefetch_function(info.label.name, "program", info.options.store)


def select_boundary(ctx: LoweringRuleContext, info: CallInfo) -> BoundaryLowering | None:
    """Return the boundary for this call, or report that the call is inlined and return `None`."""
    requested_boundary = info.options.boundary or "auto"
    platform = " and ".join(ctx.platforms or ctx.module_context.platforms)
    gpu = gpu_targets.find_target_device(ctx) if platform == "cuda" else None
    if ctx.module_context.lowering_parameters.for_export:
        info.reporter.report_inlined(
            Reason(FallbackKind.EXPORT, "an exported program must contain all of its code.")
        )
    elif _jax.has_hlo_passes():
        info.reporter.report_inlined(
            Reason(
                FallbackKind.HLO_PASS,
                "an HLO pass of jax.extend.xla must run on the whole program.",
            )
        )
    elif _jax.is_partitioned_automatically(ctx):
        info.reporter.report_inlined(
            Reason(
                FallbackKind.AUTOMATIC_SHARDING,
                "the compiler shards its caller over several devices, and cannot shard through a "
                "boundary. Call it inside jax.shard_map to have it split on each device, or pass "
                "tile= if it is a batch that is sharded over CPU devices.",
            )
        )
    elif requested_boundary == "callback":
        return _with_constants_as_operands(callback.lower_callback_call)
    elif incompatibility := _find_agreed_incompatibility(ctx, platform, gpu, info.options.store):
        if requested_boundary == "native":
            raise CachekitError(
                f'{info.label.name} asks for boundary="native", but {incompatibility}.'
            )
        reason = Reason(FallbackKind.UNSUPPORTED_PLATFORM, f"{incompatibility}.")
        message = f"Subfunctions are inlined, not split: {reason.detail}"
        info.reporter.report_fallback(
            f'{message} Pass boundary="inline" to accept that.',
            "fallback",
            reason,
            once_per_process=True,
        )
    elif gpu:
        return _with_constants_as_operands(linked_call.lower_linked_call)
    else:
        return _with_target_compilation(_select_cpu_boundary(requested_boundary, info))
    return None


def can_run_tiles_in_parallel(ctx: LoweringRuleContext, info: CallInfo) -> bool:
    """Return whether the call uses the native CPU boundary, the only one with parallel tiles."""
    return (
        tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)
        and not ctx.module_context.lowering_parameters.for_export
        and info.options.boundary != "callback"
        and not gpu_targets.find_compile_only_device()
        and not _jax.has_hlo_passes()
        and not (
            library.find_library_incompatibility()
            or _find_platform_incompatibility("cpu", None, info.options.store)
        )
    )


def _find_agreed_incompatibility(
    ctx: LoweringRuleContext, platform: str, gpu: jax.Device | None, config: StoreConfig
) -> str | None:
    """Like `_find_platform_incompatibility`, but synchronized over the processes of a GPU job."""
    incompatibility = _find_platform_incompatibility(platform, gpu, config)
    if gpu and consensus.is_consensus_required(ctx):
        return consensus.synchronize_incompatibility(incompatibility)
    return incompatibility


def _find_platform_incompatibility(
    platform: str, gpu: jax.Device | None, config: StoreConfig, repeat_self_test: bool = False
) -> str | None:
    """Return why `platform` has no usable boundary, or `None`. This may run the self-test."""
    if platform != "cpu" and gpu is None:
        return f"cachekit has no native boundary for {platform} here"
    if gpu:
        if incompatibility := _jax.find_jax_incompatibility(thunk_extraction.MISSING_FOR_LINKING):
            return incompatibility
        if _jax.is_compile_only(gpu):
            return None  # No program will run, so no self-test is needed.
    if not repeat_self_test and platform not in SELF_TESTED_PLATFORMS:
        return None
    components = get_cpu_components()
    device_index = 0
    if gpu:
        components = {
            **get_cuda_components(gpu, True),
            "CUDA driver": _jax.get_cuda_driver_version(),
        }
        device_index = gpu.client.local_devices().index(gpu)
    failure = self_test.run_or_get_failure_message(
        components, config, device_index=device_index, repeat=repeat_self_test
    )
    if not failure:
        return None
    return (
        f"the boundary for {platform} failed its self-test, as {failure} "
        "(`cachekit info --self-test` repeats it, also on a GPU in exclusive-process mode, "
        "and CACHEKIT_SELF_TEST=0 skips it)"
    )


def describe_default_boundary(config: StoreConfig, repeat_self_test: bool) -> tuple[str, str, bool]:
    """Describe the boundary that `boundary="auto"` selects on the default device.

    Returns:
        The name of the boundary, the reason for it, and whether a self-test failed.
    """
    device = jax.local_devices()[0]
    is_cuda = "cuda" in device.client.platform_version
    platform = "cuda" if is_cuda else device.platform
    gpu = device if is_cuda else None
    if incompatibility := _find_platform_incompatibility(platform, gpu, config, repeat_self_test):
        return "inline", incompatibility, is_cuda or platform == "cpu"
    was_tested = repeat_self_test or (is_cuda and self_test.is_enabled())
    suffix = ", and it passed its self-test" if was_tested else ""
    if is_cuda:
        return "native", f"it links the inner program{suffix}", False
    if incompatibility := library.find_library_incompatibility():
        return "callback", f"the native boundary is unavailable: {incompatibility}{suffix}", False
    return "native", f"its library is loaded{suffix}", False


def _select_cpu_boundary(requested_boundary: str, info: CallInfo) -> BoundaryLowering:
    incompatibility = library.find_library_incompatibility()
    if incompatibility is None:
        return native.lower_native_call
    message = (
        f"The native boundary is unavailable: {incompatibility}. "
        "Reinstall jax-cachekit on a machine with a C++ compiler to get it."
    )
    if requested_boundary == "native":
        raise CachekitError(message)
    message += ' Until then the slower callback boundary is used; boundary="callback" accepts that.'
    reason = Reason(FallbackKind.NATIVE_LIBRARY_UNAVAILABLE, incompatibility)
    info.reporter.report_fallback(message, "warning", reason, once_per_process=True)
    return _with_constants_as_operands(callback.lower_callback_call)


def _with_constants_as_operands(lower_call: BoundaryLowering) -> BoundaryLowering:
    """Wrap `lower_call` so that the caller passes the callee's hoisted constants as operands.

    Only the native CPU boundary keeps those constants with the callee.
    """

    def lower_with_constants(
        ctx: LoweringRuleContext, operands: Sequence[ir.Value], jaxpr: CallJaxpr, info: CallInfo
    ) -> Sequence[ir.Value]:
        jaxpr, constants = hoist_call_constants(jaxpr, info)
        call_ctx = dataclasses.replace(ctx, avals_in=jaxpr.in_avals)
        results = lower_call(call_ctx, [*map(ir_constant, constants), *operands], jaxpr, info)
        if call_ctx.tokens_out is not None:
            ctx.set_tokens_out(call_ctx.tokens_out)
        return results

    return lower_with_constants


def _with_target_compilation(lower_call: BoundaryLowering) -> BoundaryLowering:
    """Wrap `lower_call` so that it also compiles the callee for the compile-only GPU, if any.

    A program that warms a cache for a GPU is lowered for the CPU, where it may also run.
    """
    device = gpu_targets.find_compile_only_device()
    if device is None:
        return lower_call

    def compile_for_target_and_lower(
        ctx: LoweringRuleContext, operands: Sequence[ir.Value], jaxpr: CallJaxpr, info: CallInfo
    ) -> Sequence[ir.Value]:
        try:
            # On a GPU, a nested subfunction has already been compiled as part of its caller.
            if not _jax.is_caller_subfunction(ctx):
                linked_call.compile_for_target(device, hoist_call_constants(jaxpr, info)[0], info)
        except UnsupportedCallError as error:
            info.reporter.report_inlined(error.reason)
        mode.raise_if_caller_discarded()
        return lower_call(ctx, operands, jaxpr, info)

    return compile_for_target_and_lower
