"""The `compiler_options` of a subfunction and of its caller apply to its program and its key."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skipping import check_trace_is_skipped

import cachekit
from cachekit import Cache, cached_subfunction

# With these options, XLA may assume that nothing is NaN.
FAST_MATH = {"xla_cpu_enable_fast_math": True, "xla_cpu_fast_math_honor_nans": False}
NAN = jnp.array(jnp.nan)


def clamp_below(x):
    return jnp.maximum(x, 1), jnp.maximum(1, x)


def count_nans(results):
    return int(sum(jnp.isnan(result).sum() for result in results))


def test_options_have_the_same_effect_as_in_jit():
    expected = [
        count_nans(jax.jit(clamp_below, compiler_options=options)(NAN))
        for options in (None, FAST_MATH)
    ]
    assert expected[0] != expected[1]
    for _ in range(2):
        actual = (
            cached_subfunction(clamp_below, compiler_options=options)(NAN)
            for options in ({}, FAST_MATH)
        )
        assert list(map(count_nans, actual)) == expected
    newest, _ = Cache().explain()
    assert str(newest.causes[0]) == "compiler option xla_cpu_enable_fast_math: absent -> True"


def test_callee_keeps_its_options_when_caller_trace_is_skipped():
    def run_program(wrap):
        inner = cached_subfunction(clamp_below, compiler_options=FAST_MATH)
        return count_nans(wrap(lambda x: inner(x * 2))(NAN))

    check_trace_is_skipped(run_program)


def test_invalid_options_raise():
    with pytest.raises(TypeError, match="dictionary"):
        cached_subfunction(compiler_options="--xla_cpu_enable_fast_math")
    with pytest.raises(TypeError, match="'level'"):
        cachekit.split("math:sin", compiler_options={"level": None})
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such"):
        cached_subfunction(jnp.sin, compiler_options={"no_such": 1})(1.0)


EXACT_PRECISION = {"xla_allow_excess_precision": False}
X = np.linspace(1.001, 3.14159, 6, dtype=np.float32)


def round_product(x):
    """XLA omits the rounding of the product, unless excess precision is disabled."""
    return (x.astype(jnp.bfloat16) * jnp.bfloat16(1.1)).astype(jnp.float32) * 3


def run_jitted(function, options):
    return jax.jit(function, compiler_options=options)(X).tolist()


CALLERS = {
    "call": lambda wrap: wrap(round_product),
    "callback boundary": lambda wrap: wrap(round_product, boundary="callback"),
    "in a jit in a loop": lambda wrap: lambda x: jax.lax.map(jax.jit(wrap(round_product)), x),
    "nested": lambda wrap: wrap(lambda x: wrap(round_product)(x * 2)),
    "tiles": lambda wrap: jax.vmap(wrap(round_product, tile=4)),
    "sequential tiles": lambda wrap: jax.vmap(wrap(round_product, tile=4, boundary="callback")),
    "gradient": lambda wrap: jax.grad(lambda x: wrap(round_product)(x) @ x),
}


@pytest.mark.parametrize("name", CALLERS)
def test_each_caller_applies_its_own_options(name):
    """JAX's lowering cache would give the second caller the module of the first."""
    inline = CALLERS[name](lambda f, **_: f)
    split = CALLERS[name](cached_subfunction)
    assert run_jitted(inline, None) != run_jitted(inline, EXACT_PRECISION)
    for options in (None, EXACT_PRECISION, {}):
        assert run_jitted(split, options) == run_jitted(inline, options)


def call_nested(x):
    return cached_subfunction(round_product, trace="cached")(x * 2)


@pytest.mark.parametrize("f", [round_product, call_nested])
def test_skipped_trace_loads_the_program_for_each_callers_options(f):
    expected = [
        run_jitted(lambda x: round_product(x * 2 if f is call_nested else x), options)
        for options in (EXACT_PRECISION, None)
    ]
    for _ in range(2):
        with cachekit.record() as log:
            assert [
                run_jitted(cached_subfunction(f, trace="cached"), options)
                for options in (EXACT_PRECISION, None)
            ] == expected
    assert (log.traces, log.compiles) == (0, 0), log


def test_subfunction_options_override_the_callers_and_apply_to_callees():
    excess_precision = {"xla_allow_excess_precision": True}
    assert run_jitted(
        cached_subfunction(round_product, compiler_options=excess_precision), EXACT_PRECISION
    ) == run_jitted(round_product, None)
    outer = cached_subfunction(
        lambda x: cached_subfunction(round_product)(x), compiler_options=EXACT_PRECISION
    )
    assert run_jitted(outer, excess_precision) == run_jitted(round_product, EXACT_PRECISION)


def test_options_passed_to_compile_apply_to_callees():
    lowered = jax.jit(cached_subfunction(lambda x: round_product(x + X))).lower(X)
    gc.collect()
    for options in (EXACT_PRECISION, None):
        expected = run_jitted(lambda x: round_product(x + X), options)
        assert lowered.compile(options)(X).tolist() == expected
    lowered = jax.jit(cached_subfunction(round_product), compiler_options=EXACT_PRECISION).lower(X)
    assert lowered.compile({"xla_cpu_enable_fast_min_max": False})(X).tolist() == run_jitted(
        round_product, EXACT_PRECISION
    )


def test_relowering_support_does_not_leak_the_caller():
    f = cached_subfunction(round_product)
    traced = jax.jit(lambda x: f(x)).trace(X)
    module = weakref.ref(traced.lower()._lowering)
    del traced
    for _ in range(3):
        gc.collect()
    assert module() is None


def test_warm_uses_the_callers_options():
    assert cachekit.warm(
        jax.jit(cached_subfunction(round_product), compiler_options=EXACT_PRECISION), X
    ).compiles
    with cachekit.record() as log:
        assert run_jitted(cached_subfunction(round_product), EXACT_PRECISION) == run_jitted(
            round_product, EXACT_PRECISION
        )
    assert log.compiles == 0


def test_dump_option_does_not_change_the_key():
    run_jitted(cached_subfunction(round_product), None)
    with cachekit.record() as log:
        run_jitted(cached_subfunction(round_product), {"xla_dump_hlo_as_text": False})
    assert log.compiles == 0


def test_caller_options_are_key_components_of_a_tile():
    options = {**EXACT_PRECISION, "xla_disable_hlo_passes": "cse"}
    run_jitted(jax.vmap(cached_subfunction(round_product, tile=4)), options)
    (entry,) = Cache().ls()
    assert {f"compiler option {name}" for name in options} <= Cache().show(entry.key)[
        "parts"
    ].keys()
