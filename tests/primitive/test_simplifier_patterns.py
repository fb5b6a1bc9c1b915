"""A boundary or a dynamic constant does not change which results are finite."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax import lax
from whole import as_job

import cachekit
from cachekit import cached_subfunction

X = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, 1e-30, 2.0] * 2)
IS_KEPT = np.arange(16) >= 8


def convert_mask(x, is_kept):
    return is_kept.astype(x.dtype)


MASK_PATTERNS = {
    "product": (convert_mask, lambda mask, x: mask * x),
    "quotient": (convert_mask, lambda mask, x: mask / x[3]),
    "einsum": (convert_mask, lambda mask, x: jnp.einsum("i,i->i", mask, x)),
    "nested jit": (jax.jit(convert_mask), jax.jit(lambda mask, x: x * mask)),
    "both reshaped": (
        lambda x, is_kept: convert_mask(x, is_kept).reshape(4, 4),
        lambda mask, x: mask * x.reshape(4, 4),
    ),
    # XLA does not rewrite these two, so their results are NaN.
    "broadcast": (convert_mask, lambda mask, x: mask[:, None] * x),
    "float operand": (lambda x, is_kept: jnp.where(is_kept, 1.0, 0.0), jnp.multiply),
}
PLACEMENTS = {
    "producer": lambda wrap, produce, consume: lambda x, p: consume(wrap(produce)(x, p), x),
    "consumer": lambda wrap, produce, consume: lambda x, p: wrap(consume)(produce(x, p), x),
    "both": lambda wrap, produce, consume: lambda x, p: wrap(consume)(wrap(produce)(x, p), x),
    "nested": lambda wrap, produce, consume: wrap(lambda x, p: wrap(consume)(produce(x, p), x)),
    "jit in a loop": lambda wrap, produce, consume: (
        lambda x, p: lax.map(lambda x: jax.jit(wrap(consume))(produce(x, p), x), jnp.stack([x, -x]))
    ),
}


@pytest.mark.parametrize(
    ("pattern", "placement"),
    [(name, "both") for name in MASK_PATTERNS] + [("product", name) for name in PLACEMENTS],
)
def test_mask_across_a_boundary_matches_inline(pattern, placement):
    actual, expected = (
        jax.jit(PLACEMENTS[placement](wrap, *MASK_PATTERNS[pattern]))(X, IS_KEPT)
        for wrap in (cached_subfunction, lambda function: function)
    )
    assert_same(actual, expected)


def apply_threshold(x):
    return jnp.sqrt(x * (x > 0.5))


@pytest.mark.parametrize("options", [{}, {"trace": "cached"}, {"tile": 2}])
def test_gradient_with_a_mask_among_its_residuals_is_finite(options):
    def compute_gradient(function):
        return jax.jit(jax.grad(lambda x: jax.vmap(function)(x).sum()))(x)

    x = np.linspace(0, 1, 12, dtype=np.float32).reshape(4, 3)
    expected = compute_gradient(apply_threshold)
    assert np.isfinite(expected).all()
    for _ in range(2):
        with cachekit.record() as log:
            assert_same(compute_gradient(cached_subfunction(apply_threshold, **options)), expected)
    assert (log.compiles, log.fallbacks, log.traces) == (0, 0, int("trace" not in options))


def test_multiplying_a_returned_mask_does_not_recompile_the_callee():
    step = cached_subfunction(convert_mask)
    with cachekit.record() as log:
        jax.jit(lambda x: step(x, IS_KEPT) + x)(X)
        masked = jax.jit(lambda x, is_kept: step(x, is_kept) * x)(X, IS_KEPT)
    assert log.compiles == 1 and not masked[:8].any()


@pytest.mark.parametrize("placement", ["producer", "consumer"])
@pytest.mark.parametrize(
    ("produce", "consume"),
    [
        (lambda x, _: lax.rsqrt(x), lambda y, _: jnp.log(y)),
        (lambda x, _: 1 / abs(x), lambda y, _: lax.rsqrt(y)),
        (lambda x, _: jnp.exp(np.float32(-95)), lambda y, x: jnp.log(y) + x),
    ],
    ids=["log of rsqrt", "rsqrt of reciprocal", "subnormal constant"],
)
def test_call_that_separates_a_simplifier_pattern_is_inlined(produce, consume, placement):
    expected = jax.jit(PLACEMENTS[placement](lambda f: f, produce, consume))(X, IS_KEPT)
    with pytest.warns(cachekit.CachekitWarning, match="may not be finite"):
        actual = jax.jit(PLACEMENTS[placement](cached_subfunction, produce, consume))(X, IS_KEPT)
    assert_same(actual, expected)


def apply_block(x, weight):
    h = x
    for _ in range(12):
        h = jnp.tanh(h @ weight) * 1.1 + 0.01
    return x + apply_threshold(h)


def test_gradient_under_automatic_splitting_is_finite():
    def compute_loss(weights, x):
        for weight in weights:
            x = apply_block(x, weight)
        return jnp.mean(x**2)

    generator = np.random.default_rng(0)
    weights = list(generator.normal(size=(16, 512, 512)).astype(np.float32) / 22)
    x = generator.normal(size=(32, 512)).astype(np.float32)
    with cachekit.enable(exact=False), cachekit.record() as log:
        gradients = as_job(jax.grad(compute_loss))(weights, x)
    assert log.compiles and all(np.isfinite(gradient).all() for gradient in gradients)


TABLE = np.float32([-95, -1, 3])


@pytest.mark.parametrize(
    "compute_constant",
    [
        lambda: jnp.log(jnp.exp(np.float32(-95))),
        lambda: jnp.exp(np.float32(-95)) * 1e30 * 1e10,
        lambda: jnp.log(jnp.float32(1e-20) * jnp.float32(1e-21)),
        lambda: jnp.log(jnp.exp(jnp.asarray(TABLE))),
        lambda: jnp.log(jax.jit(jnp.exp)(jnp.asarray(TABLE)[0])),
        lambda: jnp.log(jnp.prod(jnp.asarray(np.float32([1e-20, 2e-21])))),
    ],
)
def test_dynamic_constants_keep_a_subnormal_intermediate(compute_constant):
    def add_constant(x):
        return x + compute_constant()

    expected = jax.jit(add_constant)(np.float32(0))
    assert np.isfinite(expected).all() and np.all(expected)
    with cachekit.enable(constants="dynamic"), warnings.catch_warnings(action="error"):
        assert_same(as_job(add_constant)(np.float32(0)), expected)


def test_ordinary_arithmetic_on_constants_stays_dynamic():
    def run_with_scale(scale):
        return as_job(lambda x: x / scale - jnp.log(jnp.sqrt(6.28) * scale))(np.float32(1))

    with cachekit.enable(constants="dynamic"), cachekit.record() as log:
        assert float(run_with_scale(0.3)) != float(run_with_scale(0.7))
    assert log.whole_compiles == 1
