"""A whole program is loaded without lowering, and only if lowering would give the same module."""

import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.interpreters import mlir
from whole import COMPILED, LOADED, LOWERED_AND_LOADED, as_job, counted, run

import cachekit
from cachekit._dispatch import digests
from cachekit._jax import lowering_rules

X = np.arange(1, 5, dtype=np.float32).reshape(2, 2)
KEY = jax.random.key(1)
OTHER_KEY = jax.random.key(2)
SINGLE_DEVICE_SHARDING = jnp.zeros(()).sharding


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: lax.scan(lambda c, row: (c + jnp.sin(row), c), x[0], x),
        lambda x: lax.cond(x.sum() > 0, jnp.linalg.inv, jnp.cos, x),
        lambda x: jax.grad(lambda x: jax.checkpoint(jax.nn.relu)(x).sum())(x),
        lambda x: x + jax.random.normal(KEY, x.shape),
        lambda x: jnp.sort(x.at[0].add(1), axis=0),
    ],
)
def test_hit_skips_lowering(fun):
    first = run(fun, X)
    second = run(fun, X)
    assert (first.counts, second.counts) == (COMPILED, LOADED)
    assert_same(second.value, jax.jit(fun)(X), tolerance=0)
    assert second.log.compiles == second.log.hits == 0


def make_scaling_scan(scale):
    return lambda x: lax.scan(lambda c, _: (c * scale, None), x, length=2)[0]


@pytest.mark.parametrize(
    ("original", "modified"),
    [
        (make_scaling_scan(2.0), make_scaling_scan(3.0)),
        (make_scaling_scan(0.0), make_scaling_scan(-0.0)),
        (make_scaling_scan(X), make_scaling_scan(X.T)),
        (make_scaling_scan(jnp.array(X)), make_scaling_scan(jnp.array(X) + 1)),
        (lambda x: jax.random.bits(KEY), lambda x: jax.random.bits(OTHER_KEY)),
    ],
)
def test_different_constant_is_a_miss(original, modified):
    run(original, X)
    result = run(modified, X)
    assert result.counts == COMPILED
    assert_same(result.value, jax.jit(modified)(X), tolerance=0)


@pytest.mark.parametrize(
    "options",
    [
        {"donate_argnums": 0},
        {"keep_unused": True},
        {"compiler_options": {"xla_backend_optimization_level": 0}},
        {"out_shardings": SINGLE_DEVICE_SHARDING},
        {"out_shardings": Format(Layout((1, 0)), SINGLE_DEVICE_SHARDING)},
    ],
)
def test_jit_options_are_in_key(options):
    def run_with_options(**options):
        return run(lambda x, _: x + 1, jnp.array(X), X, **options)

    assert [run_with_options().counts, run_with_options(**options).counts] == [COMPILED, COMPILED]
    second_run = run_with_options(**options)
    assert second_run.counts == LOADED
    assert_same(second_run.value, jnp.array(X + 1))


def test_lowering_only_setting_is_in_key():
    run(jnp.cumsum, X)
    with jax._src.config.jax2tf_associative_scan_reductions(True):
        assert run(jnp.cumsum, X).counts == COMPILED


@pytest.mark.parametrize("rule", [lambda x, **_: x * 3, lax.cos])
def test_replaced_lowering_rule_is_a_miss_for_indirect_users(monkeypatch, rule):
    run(lax.logistic, X)
    monkeypatch.setitem(lowering_rules._common_rules, lax.exp_p, None)
    mlir.register_lowering(lax.exp_p, mlir.lower_fun(rule, multiple_results=False))
    result = run(lax.logistic, X)
    assert result.compiled == 1
    assert_same(result.value, jax.jit(lambda x: lax.logistic(x))(X))


def test_third_party_primitive_is_keyed_by_module():
    primitive = jax.extend.core.Primitive("scale")
    primitive.def_abstract_eval(lambda x: x)

    def run_with_scale(scale):
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x * scale, False))
        result = run(primitive.bind, X)
        assert_same(result.value, jnp.array(X * scale))
        return result.counts

    assert list(map(run_with_scale, [2, 3, 2])) == [COMPILED, COMPILED, LOWERED_AND_LOADED]


def test_loaded_program_runs_current_callbacks():
    def make_callback_multiplier(factor):
        return lambda x: eqx.error_if(
            jax.pure_callback(lambda x: x * factor, x, x), x.min() < 0, "no"
        )

    run(make_callback_multiplier(2), X)
    result = run(make_callback_multiplier(3), X)
    assert result.counts == LOWERED_AND_LOADED
    assert_same(result.value, jnp.array(X * 3))


def test_unknown_custom_call_is_lowered_in_every_run(monkeypatch):
    monkeypatch.setattr(cachekit._jax, "can_load_without_lowering", lambda *_: False)
    assert [run(jnp.linalg.inv, X).counts for _ in range(2)] == [COMPILED, LOWERED_AND_LOADED]


def test_unusable_donation_warns_in_every_run():
    for _ in range(2):
        with pytest.warns(UserWarning, match="donated buffers were not usable"):
            run(jnp.sum, jnp.array(X), donate_argnums=0)


def make_linear_solve(table):
    return lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: b + jnp.sum(table))


@pytest.mark.parametrize(
    "make_fun",
    [lambda table: lambda x: make_scaling_scan(table)(table * x[0, 0]), make_linear_solve],
)
def test_large_constants_use_current_values(make_fun):
    for scale in (1, 2):
        table = np.linspace(0, scale, 1000, dtype=np.float32)
        result = run(make_fun(table), X)
        assert_same(result.value, jax.jit(make_fun(table))(X))
    passes_const_args = mlir.LoweringParameters().hoist_constants_as_args
    assert result.compiled == (not passes_const_args)


def test_embedded_const_arg_is_not_reused(monkeypatch):
    if not mlir.LoweringParameters().hoist_constants_as_args:
        pytest.skip("this JAX does not pass large constants as arguments")
    original_ir_constants = jax._src.interpreters.mlir.ir_constants

    def embed_constants(value, *, const_lowering=None, **kwargs):
        return original_ir_constants(value, **kwargs)

    monkeypatch.setattr(jax._src.interpreters.mlir, "ir_constants", embed_constants)
    for scale in (1, 2):
        table = np.linspace(0, scale, 1000, dtype=np.float32)
        assert_same(run(lambda x, table=table: x[0, 0] * table, X).value, jnp.array(table))


def test_aot_stages_match_plain_jit():
    expected = as_job(make_scaling_scan(2.0)).lower(X).as_text()
    run(make_scaling_scan(2.0), X)
    with cachekit.enable(), counted() as result:
        job = as_job(make_scaling_scan(2.0))
        job(X)
        assert job.lower(X).as_text() == expected
        compiled = as_job(make_scaling_scan(2.0)).lower(X).compile()
    assert (result.compiled, result.loaded) == (0, 2)
    assert "HloModule jit_job" in compiled.as_text()
    assert_same(compiled(X), jnp.array(X * 4))


def test_later_calls_use_fast_path():
    x = jnp.array(X)
    run(jnp.sin, x)
    with cachekit.enable():
        jitted = as_job(jnp.sin)
        jitted(x)
        with jax.no_tracing():  # It raises on any call that misses the fast path.
            assert_same(jitted(x), jitted(x))


def test_enable_can_be_undone(cache_dir):
    enabled = cachekit.enable()
    lowered = as_job(jnp.cos).lower(X)
    enabled.undo()
    assert_same(lowered.compile()(X), as_job(jnp.cos)(X))
    assert not cache_dir.exists()


def test_program_lowered_before_enable_is_stored():
    for expected in (1, 0), (0, 1):
        lowered = as_job(jnp.tanh).lower(X)
        with cachekit.enable(), counted() as result:
            lowered.compile()
        assert (result.compiled, result.loaded) == expected


def test_disabling_cachekit_stores_nothing(cache_dir, monkeypatch):
    monkeypatch.setenv("CACHEKIT_DISABLE", "1")
    assert run(jnp.sin, X).counts == (1, 0, 0)
    assert not cache_dir.exists()


def test_verify_detects_module_mismatch(monkeypatch):
    double = jax.jit(lambda x: x * 2)
    run(lambda x: double(double(x)), X)
    monkeypatch.setenv("CACHEKIT_VERIFY", "1")

    def double_with_separate_jits(x):
        return jax.jit(lambda y: y * 2)(jax.jit(lambda z: z * 2)(x))

    assert run(double_with_separate_jits, X).counts == LOWERED_AND_LOADED
    monkeypatch.setattr(digests, "compute_lowering_call_digest", lambda *_: "too coarse")
    run(jnp.sin, X)
    with pytest.raises(cachekit.CachekitError, match="differs from the newly lowered module"):
        run(jnp.cos, X)
    assert_same(run(jnp.cos, X).value, jnp.cos(X))


def test_debug_settings_force_lowering(caplog):
    run(jnp.sin, X)
    with jax.log_compiles():
        assert run(jnp.sin, X).counts == LOWERED_AND_LOADED
    assert "Compiling jit(job)" in caplog.text
    with jax._src.config.compilation_cache_include_metadata_in_key(True):
        assert "left to JAX" in run(jnp.sin, X).reasons[0]


@pytest.mark.parametrize("has_callback", [False, True])
def test_program_is_freed_with_its_function(has_callback):
    table = jnp.ones(1000)
    table_ref = weakref.ref(table)
    final_op = (lambda x: jax.pure_callback(np.sin, x, x)) if has_callback else jnp.sin
    run(lambda x, table=table: final_op(x[0, 0] * table), X)
    del table
    gc.collect()
    gc.collect()
    assert table_ref() is None


def test_miss_reason_names_the_change():
    run(make_scaling_scan(2.0), X)
    reason = run(make_scaling_scan(3.0), X).reasons[0]
    assert "c * scale" in reason and reason.endswith("2.0 -> 3.0")
    assert "f32[2,2] -> f32[2]" in run(make_scaling_scan(3.0), X[0]).reasons[0]


def test_no_required_symbol_is_missing():
    assert cachekit._jax.MISSING_FOR_PROGRAMS == []


def test_missing_symbol_falls_back_to_jax_with_one_warning(project):
    before = """
    from cachekit import _jax
    _jax.MISSING_FOR_PROGRAMS.append("jax._src.compiler.gone")
    """
    code = "cachekit.enable(); cachekit.enable(); result = [jnp.sin(0.0), log.whole_compiles]"
    report = project.run(code, before=before, warnings=1)
    assert report.result == [0, 0]
    assert "has no jax._src.compiler.gone" in report.stderr
