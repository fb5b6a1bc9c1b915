"""The decorator, within one process."""

import dataclasses
import functools
import gc
import logging
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, entries

import cachekit
from cachekit import _gc, cached_subfunction

X = np.linspace(0.1, 1, 6, dtype=np.float32).reshape(2, 3)


def apply_wave(x):
    return jnp.sin(x) * 2


@cached_subfunction
def increment_at_top_level(x):
    return x + 1


CALLERS = {
    "eager": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(lambda x: f(x + 1) * 3)(x),
    "scan": lambda f, x: jax.lax.scan(lambda c, _: (f(c), c.sum()), x, length=5),
    "while": lambda f, x: jax.lax.while_loop(
        lambda c: c[0] < 4, lambda c: (c[0] + 1, f(c[1])), (0, x)
    ),
    "cond": lambda f, x: jax.lax.cond(x.sum() > 0, f, lambda x: -f(x), x),
    "transposed": lambda f, x: jax.jit(lambda x: f(x.T).T)(x.T),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_call_is_split_under_each_caller(caller, boundary):
    with cachekit.record() as log:
        result = caller(cached_subfunction(apply_wave, boundary=boundary), jnp.asarray(X))
    assert_same(result, caller(apply_wave, jnp.asarray(X)))
    assert (log.traces, log.compiles, log.hits, log.fallbacks) == (1, 1, 0, 0)


def test_caller_module_excludes_subfunction_body():
    text = jax.jit(cached_subfunction(apply_wave)).lower(X).as_text()
    assert "cachekit_call" in text and "sine" not in text


VALUES = {
    "bool": lambda: jnp.array([True, False]),
    "bf16": lambda: jnp.arange(3, dtype=jnp.bfloat16),
    "float8": lambda: jnp.arange(3.0).astype(jnp.float8_e4m3fn),
    "float4": lambda: jnp.arange(3.0).astype(jnp.float4_e2m1fn),
    "int4": lambda: jnp.array([-8, 7, 1], jnp.int4),
    "uint4": lambda: jnp.array([15, 0, 1], jnp.uint4),
    "large int4": lambda: jnp.arange(1 << 21).astype(jnp.int4),
    "complex": lambda: jnp.array([1 + 2j, 3j]),
    "empty": lambda: jnp.zeros((0, 3)),
    "weak": lambda: jnp.broadcast_to(1.5, (2,)),
    "keys": lambda: jax.random.split(jax.random.key(0), 3),
    "rbg keys": lambda: jax.random.split(jax.random.key(0, impl="rbg"), 3),
    "large": lambda: jnp.arange(1 << 19, dtype=jnp.float32),
    "large bf16": lambda: jnp.arange(1 << 20).astype(jnp.bfloat16),
    "large keys": lambda: jax.random.split(jax.random.key(0), 1 << 18),
}


@pytest.mark.parametrize("make_value", VALUES.values(), ids=VALUES)
def test_each_array_type_crosses_boundary(make_value, boundary):
    def reverse_array(x):
        return {"reversed": x[::-1], "same": x, "nothing": None, "number": jnp.asarray(2.0) * 2}

    with cachekit.record() as log:
        assert_same(
            cached_subfunction(reverse_array, boundary=boundary)(make_value()),
            reverse_array(make_value()),
        )
    assert (log.compiles, log.fallbacks) == (1, 0)


def test_weak_result_does_not_promote_bf16(boundary):
    fun = cached_subfunction(lambda x: x * 2, boundary=boundary)
    assert jax.jit(lambda y: fun(1.5) * y)(jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


def test_function_without_arguments_or_results_runs(boundary):
    assert_same(
        cached_subfunction(lambda: jnp.arange(3) * 2, boundary=boundary)(), jnp.arange(3) * 2
    )
    assert cached_subfunction(lambda x: None, boundary=boundary)(X) is None


def test_untraceable_keyword_leaves_are_static():
    def apply_activation(x, *, activation, options):
        return activation(x) * options["scale"], options["label"], activation

    subfunction = cached_subfunction(apply_activation)
    with cachekit.record() as log:
        for activation, scale in [(jnp.sin, 2.0), (jnp.sin, 3.0), (jnp.cos, 3.0)]:
            arguments = {"activation": activation, "options": {"scale": scale, "label": "a"}}
            assert_same(subfunction(X, **arguments), apply_activation(X, **arguments))
    assert (log.traces, log.compiles) == (2, 2)


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "n"}])
def test_static_argument_is_accepted_by_position_or_name(options):
    subfunction = cached_subfunction(**options)(lambda x, n: jnp.tile(x, n))
    assert subfunction(X, 2).shape == subfunction(X, n=2).shape == (2, 6)
    assert subfunction(X, (3, 1)).shape == (6, 3)


def test_equal_static_values_are_distinguished():
    subfunction = cached_subfunction(
        lambda s: jnp.copysign(1, s[0]) + jnp.asarray(s), static_argnums=0
    )
    for value in [(1,), (1.0,), (0.0,), (-0.0,)]:
        assert_same(subfunction(value), subfunction.__wrapped__(value))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cached_subfunction(3), TypeError, "callable"),
        (lambda: cached_subfunction(apply_wave, boundary="fast"), ValueError, "'fast'"),
        (
            lambda: cached_subfunction(apply_wave, static_argnums=1),
            ValueError,
            "static_argnums has 1",
        ),
        (lambda: cached_subfunction(apply_wave, static_argnums="x"), TypeError, "static_argnums"),
        (lambda: cached_subfunction(apply_wave, static_argnames="y"), ValueError, "'y'"),
        (lambda: cached_subfunction(apply_wave, cache=3), TypeError, "path"),
        (lambda: cached_subfunction(apply_wave, static_argnums=0)([1]), ValueError, "hashable"),
    ],
)
def test_invalid_option_error_names_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Layer(eqx.Module):
    weight: jax.Array
    repeats: int

    def __call__(self, x):
        for _ in range(self.repeats):
            x = x * self.weight
        return x

    @cached_subfunction
    def method(self, x):
        return self(x) + 1, self


def test_module_leaves_are_traced_as_in_filter_jit():
    with cachekit.record() as log:
        for weight, repeats in [(2.0, 1), (3.0, 1), (3.0, 2)]:
            layer = Layer(jnp.float32(weight), repeats)
            assert_same(cached_subfunction(layer)(X), layer(jnp.asarray(X)))
    assert (log.traces, log.compiles) == (2, 2)


def test_decorated_module_is_pytree():
    grads = eqx.filter_grad(lambda m: m(1.0))(cached_subfunction(Layer(jnp.float32(3), 2)))
    assert jax.tree.leaves(grads) == [6.0]


def test_methods_and_partials_match_inline():
    layer = Layer(jnp.float32(2), 2)
    assert_same(eqx.filter_jit(layer.method)(X), (jnp.asarray(X) * 4 + 1, layer))
    assert_same(cached_subfunction(layer.__call__)(X), jnp.asarray(X) * 4)
    assert_same(cached_subfunction(functools.partial(jnp.multiply, 4))(X), jnp.asarray(X) * 4)


def test_method_of_plain_object_reads_current_attributes():
    @dataclasses.dataclass
    class Scaler:
        scale: float

        @cached_subfunction
        def apply(self, x):
            return x * self.scale

    scaler = Scaler(2.0)
    assert scaler.apply(1.0) == 2
    scaler.scale = 3.0
    assert scaler.apply(1.0) == 3


def test_closed_over_tracers_match_inline(boundary):
    def compute_loss(wrap, a, x):
        return wrap(lambda x: jnp.sin(a) * x)(x).sum()

    split_loss = functools.partial(compute_loss, cached_subfunction(boundary=boundary))
    plain_loss = functools.partial(compute_loss, lambda f: f)
    assert_same(jax.jit(split_loss)(2.0, X), plain_loss(2.0, X))
    assert_same(jax.grad(split_loss)(2.0, X), jax.grad(plain_loss)(2.0, X))


def test_two_callers_share_one_compile():
    subfunction = cached_subfunction(apply_wave)
    with cachekit.record() as log:
        jax.jit(lambda x: subfunction(x) + 1)(X)
        jax.jit(lambda x: subfunction(subfunction(x)))(jax.device_put(X, jax.devices()[0]))
    assert (log.traces, log.compiles) == (1, 1)


def test_repeated_decoration_stores_one_entry(cache_dir):
    with cachekit.record() as log:
        for _ in range(10):
            cached_subfunction(lambda x: x * 2)(X)
    assert (log.compiles, len(entries(cache_dir))) == (1, 1)


def test_recompile_reason_names_weak_field():
    step = cached_subfunction(lambda state: {**state, "clock": state["clock"] + state["dt"]})
    state = {"clock": 0.0, "dt": jnp.float32(0.5)}
    with cachekit.record() as log:
        for _ in range(3):
            state = step(state)
    assert_same(state["clock"], jnp.float32(1.5))
    reasons = [event.reason for event in log.events if event.kind == "compile"]
    assert reasons[1:] == ["state['clock']: weak f32[] -> f32[]"]


def test_warm_stores_without_running(cache_dir, boundary):
    executions = []

    @cached_subfunction(boundary=boundary)
    def apply_layer(x, layer):
        jax.debug.callback(lambda: executions.append(1))
        return layer(x)

    layer = Layer(jnp.float32(2), 2)
    with cachekit.record() as log:
        apply_layer.warm(
            jax.ShapeDtypeStruct(X.shape, X.dtype), eqx.filter_eval_shape(lambda: layer)
        )
        assert (executions, len(entries(cache_dir))) == ([], 1)
        jax.block_until_ready(jax.jit(lambda x: apply_layer(x, layer))(X))
    assert (log.compiles, executions) == (1, [1])


def test_warm_restores_deleted_entry(cache_dir):
    subfunction = cached_subfunction(apply_wave)
    subfunction.warm(X)
    entries(cache_dir)[0].unlink()
    subfunction.warm(X)
    assert len(entries(cache_dir)) == 1


def test_events_are_logged(caplog):
    with caplog.at_level(logging.INFO, "cachekit"), cachekit.record() as log:
        cached_subfunction(apply_wave, name="custom_name")(X)
    assert caplog.messages == [str(event) for event in log.events]
    trace_event, compile_event = log.events
    assert (trace_event.kind, trace_event.name) == ("trace", "custom_name")
    assert (compile_event.kind, len(compile_event.key)) == ("compile", 64)
    assert compile_event.seconds > 0 and compile_event.reason


def test_user_errors_propagate():
    error = ZeroDivisionError("mine")

    def raise_error(x):
        raise error

    with pytest.raises(ZeroDivisionError) as exception_info:
        jax.jit(cached_subfunction(raise_error))(X)
    assert exception_info.value is error
    with pytest.raises(jax.errors.TracerBoolConversionError):
        cached_subfunction(lambda x: x if x > 0 else -x)(1.0)


def test_subfunction_pickles_like_function():
    assert pickle.loads(pickle.dumps(increment_at_top_level)) is increment_at_top_level
    assert_same(pickle.loads(pickle.dumps(cached_subfunction(apply_wave)))(X), apply_wave(X))


def test_gc_state_is_restored():
    def is_gc_enabled_after_calls():
        with pytest.raises(ZeroDivisionError):
            cached_subfunction(lambda x: 1 / 0)(1.0)
        jax.grad(cached_subfunction(jnp.sin))(1.0)
        return gc.isenabled()

    assert is_gc_enabled_after_calls()
    gc.disable()
    try:
        assert not is_gc_enabled_after_calls()
    finally:
        gc.enable()


def test_overlapping_gc_pauses_leave_gc_enabled(monkeypatch):
    first_pause = _gc.pause_gc()
    first_pause.__enter__()

    def check_then_end_first_pause(is_enabled=gc.isenabled):
        was_enabled = is_enabled()
        first_pause.__exit__(None, None, None)  # Another thread could do this here.
        return was_enabled

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", check_then_end_first_pause)
        with _gc.pause_gc():
            pass
    assert gc.isenabled()
