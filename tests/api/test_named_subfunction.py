"""Which leaves and which calls are traced when a function is split by name."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, by_name

import cachekit

X = jnp.arange(3.0) + 1
MASK = X > 1


def pass_float64_timestamps(wrap, x):
    return wrap(lambda t, x: (t - t[0]) * x)(1.7e9 + np.arange(3.0), x)


def mutate_numpy_argument(wrap, x):
    def increment_counts(counts, x):
        counts += 1
        return x * counts.copy()

    f = wrap(increment_counts)
    counts = np.zeros(3, np.float32)
    return f(counts, f(counts, x)) + counts


def return_numpy_size(wrap, x):
    y, size = wrap(lambda x: (x * 2, np.prod(x.shape)))(x)
    return y.reshape(size, 1)


def return_new_numpy_array(wrap, x):
    f = wrap(lambda x: (x * 2, np.arange(3)))
    f(x)[1][0] = 2
    return x[f(x)[1] > 0]


def forward_masks(wrap, x):
    masks = np.array([True, False, True]), MASK
    state = wrap(lambda s: {**s, "x": s["x"] * 2})({"a": masks[0], "b": masks[1], "x": x})
    assert state["a"] is masks[0]
    return state["x"][state["a"]], state["x"][state["b"]]


def pass_shape_struct(wrap, x):
    return wrap(lambda shape_struct, x: x.astype(shape_struct.dtype))(
        jax.ShapeDtypeStruct((), jnp.int32), x
    )


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize(
    "case",
    [
        *(
            pass_float64_timestamps,
            mutate_numpy_argument,
            return_numpy_size,
            return_new_numpy_array,
        ),
        *(forward_masks, pass_shape_struct),
    ],
)
@pytest.mark.filterwarnings("ignore:.*it changes arguments")
def test_numpy_values_are_not_converted_to_tracers(case, trace):
    run = jax.jit(case, static_argnums=0)
    expected = run(lambda f: f, X)
    for _ in range(2):
        with cachekit.record() as log:
            assert_same(run(functools.partial(by_name, trace=trace), X), expected)
        assert log.fallbacks == 0


def test_new_numpy_data_does_not_recompile():
    loss = by_name(lambda w, batch: (w * batch).sum())
    with cachekit.record() as log:
        for batch in (np.full(3, 2.0), np.full(3, 3.0), np.full(3, 4, np.float32)):
            assert jax.jit(lambda w: loss(w, batch))(X) == 6 * batch[0]  # noqa: B023
    assert log.compiles == 1


def test_eager_call_runs_plain_function():
    generator = np.random.default_rng(0)
    reference_generator = np.random.default_rng(0)
    f = by_name(lambda x: x + generator.normal())
    with cachekit.record() as log:
        assert_same(
            [f(X), f(X)], [X + reference_generator.normal(), X + reference_generator.normal()]
        )
        with jax.ensure_compile_time_eval():
            f(X)
    assert not log.events


def step(x, params, repeats):
    return jnp.tile(x, repeats) / params["mass"]


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
@pytest.mark.parametrize("is_eager", [False, True])
def test_scalar_sweep_of_jitted_function_compiles_once(jit, is_eager):
    f = by_name(jit(step, static_argnames="repeats"), trace="cached")
    with cachekit.record() as log:
        for mass in (1.0, 1.5, 2.0, 2.5):
            call = functools.partial(f, params={"mass": mass}, repeats=2)
            assert_same((call if is_eager else jax.jit(call))(X), step(X, {"mass": mass}, 2))
    assert (log.compiles, log.whole_compiles, log.fallbacks) == (not is_eager, is_eager, 0)


def test_filter_jit_keeps_numbers_static_and_traces_numpy():
    f = by_name(eqx.filter_jit(step))
    with cachekit.record() as log:
        for mass in (np.float32(1), np.float32(2)):
            assert_same(f(X, {"mass": mass}, 2), step(X, {"mass": mass}, 2))
    assert (log.compiles, log.fallbacks) == (1, 0)
