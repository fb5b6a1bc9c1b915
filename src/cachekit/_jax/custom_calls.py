"""Initializes the custom call targets of a cached program, without lowering the program.

A lowering rule may have side effects. JAX's linear algebra rules look up LAPACK's functions in
SciPy, and a third-party rule may register its target or start a runtime. A process that only loads
the executable skips those steps, and the call then jumps to a null pointer. Lowering can therefore
be skipped only if this module knows the side effects of the rule of each target.
"""

import re
from collections.abc import Callable, Iterable

import numpy as np

from cachekit._jax.private_api import find_symbol

_prepare_lapack_call = find_symbol("jaxlib.lapack.prepare_lapack_call")
# On a GPU, pivoted QR and `eig` copy their matrix to the host, and call LAPACK or MAGMA there.
_initialize_hybrid_kernels = find_symbol("jaxlib.gpu_solver.initialize_hybrid_kernels")


def _initialize_lapack() -> None:
    _prepare_lapack_call("potrf_ffi", np.float32)  # Preparing any one call prepares them all.


# XLA itself rewrites or implements these, so no handler is involved.
_XLA_BUILTIN_TARGET_PATTERN = (
    r"Sharding|SPMD(FullToShard|ShardToFull)Shape|xla\.sdy\.\w+|LayoutConstraint"
    r"|annotate_device_placement|AllocateBuffer|CreateBuffer|Pin|Unpin|dce_sink"
    r"|ApproxTopK|(mhlo|stablehlo)\.\w+"
)
_LAPACK_TARGET_PATTERN = r"lapack_\w+"
# For each platform, target patterns and their initializers. `None` marks the targets that need no
# initialization after JAX has been imported.
_COMMON_INITIALIZERS = {
    _XLA_BUILTIN_TARGET_PATTERN: None,
    _LAPACK_TARGET_PATTERN: _initialize_lapack,
    r"cpu_(di|l)gamma_ffi": None,
}
_INITIALIZERS_BY_PLATFORM: dict[str, dict[str, Callable[[], None] | None]] = {
    "cpu": _COMMON_INITIALIZERS,
    "cuda": {
        **_COMMON_INITIALIZERS,  # A GPU program can have parts that run on the host.
        r"thunky\.inline_module": None,  # The linked code has no call that needs initialization.
        r"cuhybrid_\w+": _initialize_hybrid_kernels,
        r"cu(solver|blas|sparse)_\w+|__cudnn\$\w+|__op\$block_scaled_dot": None,
        r"cu_(threefry2x32_ffi|cholesky_update_ffi|lu_pivots_to_permutation|(di|l)gamma_ffi)": None,
    },
}
# These need only the callees and the callbacks that a compile request supplies.
_CALLEE_OR_CALLBACK_TARGET_PATTERN = r"cachekit_\w+|xla_ffi_(partitioned_)?python_cpu_callback"
_GPU_CALLBACK_TARGET_PATTERN = r"xla_ffi_(partitioned_)?python_gpu_callback"


def list_custom_call_targets(module_text: str) -> list[str]:
    """Return the sorted, distinct custom call targets in `module_text`."""
    return sorted(set(re.findall(r'custom_call @"?([^"(]+)', module_text)))


def can_prepare_custom_call(target: str, platform: str) -> bool:
    """Return whether `prepare_custom_calls` knows `target`. This is cheap, with no side effect."""
    return any(re.fullmatch(pattern, target) for pattern in _get_initializers(platform))


def can_load_without_lowering(target: str, platform: str) -> bool:
    """Return whether a call of `target` works once its callees and callbacks are supplied."""
    return can_prepare_custom_call(target, platform) or any(
        re.fullmatch(pattern, target)
        for pattern in (_CALLEE_OR_CALLBACK_TARGET_PATTERN, _GPU_CALLBACK_TARGET_PATTERN)
    )


def can_restore_custom_call(target: str) -> bool:
    """Return whether a subfunction that calls `target` can be restored from a manifest."""
    return bool(
        re.fullmatch(f"{_LAPACK_TARGET_PATTERN}|{_CALLEE_OR_CALLBACK_TARGET_PATTERN}", target)
    )


def prepare_custom_calls(targets: Iterable[str], platform: str) -> bool:
    """Run the side effects of lowering `targets` for `platform` ("cpu" or "cuda").

    Return `False` if a target is unknown. The caller must then lower the program before loading it.
    Python callbacks and subfunction calls count as unknown, since only lowering supplies the
    objects that they call. The known targets are initialized in either case.
    """
    targets = list(targets)
    for pattern, initialize in _get_initializers(platform).items():
        if initialize and any(re.fullmatch(pattern, target) for target in targets):
            initialize()
    return all(can_prepare_custom_call(target, platform) for target in targets)


def _get_initializers(platform: str) -> dict[str, Callable[[], None] | None]:
    return _INITIALIZERS_BY_PLATFORM.get(platform, {_XLA_BUILTIN_TARGET_PATTERN: None})
