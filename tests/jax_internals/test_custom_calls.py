"""A cached program's custom calls must be initialized in a process that did not lower them."""

import jax
import jax.numpy as jnp
import pytest

from cachekit import _jax


def compute_numerics(x):
    linalg = jax.lax.linalg
    factors = linalg.cholesky(x), linalg.lu(x), linalg.qr(x), linalg.eigh(x), linalg.svd(x)
    others = jax.lax.top_k(x, 2), jax.lax.approx_max_k(x, 2), jax.lax.lgamma(x), jnp.empty(3)
    return factors, others, linalg.qr(x, pivoting=True), jax.random.normal(jax.random.key(0), 3)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_standard_numerics_use_known_targets(platform):
    lowered = jax.jit(compute_numerics).trace(jnp.eye(3)).lower(lowering_platforms=(platform,))
    targets = _jax.list_custom_call_targets(lowered.as_text())
    assert len(targets) >= 6
    assert [
        target for target in targets if not _jax.can_prepare_custom_call(target, platform)
    ] == []
    assert _jax.prepare_custom_calls(targets, platform)
    assert not _jax.prepare_custom_calls([*targets, "unknown_target"], platform)


def test_program_with_unknown_target_is_lowered_before_loading(project):
    code = """
        from jax.interpreters import mlir
        from jaxlib import lapack

        def lower_cholesky(ctx, x):  # Simulates a rule of JAX's that registers its target.
            name = lapack.prepare_lapack_call("potrf_ffi", np.float32)
            (handler,) = [fn for target, fn, _ in lapack.registrations()["cpu"] if target == name]
            jax.ffi.register_ffi_target("late", handler)
            outputs = [*ctx.avals_out, jax.core.ShapedArray((), np.int32)]
            call = jax.ffi.ffi_lowering("late")
            return call(ctx.replace(avals_out=outputs), x, uplo=np.uint8(ord("L")))[:1]

        mlir.register_lowering(jax.lax.linalg.cholesky_p, lower_cholesky, "cpu")
        result = cached_subfunction(jax.lax.linalg.cholesky)(np.full((1, 1), 9, np.float32))
    """
    project.run(code)
    second_run = project.run(code)
    assert (second_run.result, second_run.hits, second_run.compiles) == ([[3]], 1, 0)
