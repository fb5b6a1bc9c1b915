"""Work on loop-invariant operands is reused between calls, and is never stale."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FULL_SHUTDOWN, assert_same

from cachekit import Cache, cached_subfunction

MODEL = {"mass": jnp.linspace(1, 2, 5), "unread": jnp.ones(7), "sign": jnp.float32(0)}
STATE = jnp.linspace(0.5, 1, 5)


def transform_mass(mass):
    for i in range(20):
        mass = mass + jnp.sin(mass + i) / 20  # Each element of the result depends on its own mass.
    return mass


def step(model, state, action):
    return jnp.copysign(transform_mass(model["mass"]), model["sign"]) * state + action


def get_invariant_indices():
    (program,) = [item for item in Cache().ls() if item.kind == "program"]
    convention = Cache().show(program.key)["parts"]["form"]
    return [int(index) for index in convention.split("=")[1:]]


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, lambda f: jax.vmap(f, (None, 0, None))]
)
def test_model_is_invariant_and_state_and_action_are_not(trace, transform):
    transform(cached_subfunction(step, trace=trace))(MODEL, jnp.ones((5, 5)), 0.5)
    assert get_invariant_indices() == [0, 1]


def test_closed_over_model_is_invariant():
    cached_subfunction(lambda state: step(MODEL, state, 1))(STATE)
    assert get_invariant_indices() == [0, 1]


@pytest.mark.parametrize(
    ("f", "first_argument"),
    [
        (lambda state, x: (transform_mass(state), x + 1), STATE),
        (lambda key, x: transform_mass(jax.random.normal(key)) * x, jax.random.key(0)),
        (lambda scale, x: transform_mass(x * scale), 2.0),
    ],
    ids=["state", "key", "little work"],
)
def test_carries_keys_and_cheap_operands_are_not_invariant(f, first_argument):
    cached_subfunction(f)(first_argument, jnp.ones(3))
    assert get_invariant_indices() == []


def test_borrowed_model_is_not_also_invariant():
    split = cached_subfunction(lambda mass, x: transform_mass(mass)[:5] * x)
    state = STATE[:1]
    for mass in (jnp.ones(300_000), jnp.zeros(300_000)):
        assert_same(split(mass, state), transform_mass(mass)[:5] * state)
    assert get_invariant_indices() == []


def test_each_change_of_an_invariant_operand_is_detected():
    split = cached_subfunction(step)
    mass = np.linspace(1, 2, 5, dtype=np.float32)
    for index, value, sign in [(0, 1, 0.0), (4, 3, 0.0), (4, 3, -0.0), (0, np.nan, 1), (0, 1, 1)]:
        mass[index] = value
        model = MODEL | {"mass": mass, "sign": np.float32(sign)}
        for action in (1.0, 2.0):
            assert_same(split(model, STATE, action), step(model, STATE, action))
    assert get_invariant_indices() == [0, 1]


def test_invariant_operand_can_change_within_a_scan_and_between_threads():
    def run_rollout(step, masses):
        def run_step(state, mass):
            state = jnp.tanh(step(MODEL | {"mass": mass}, state, 0.1))
            return state, state

        return jax.lax.scan(run_step, STATE, masses)[1]

    batches = jax.random.normal(jax.random.key(0), (16, 50, 5)).repeat(3, axis=1)
    split, inline = (
        jax.jit(jax.tree_util.Partial(run_rollout, f)) for f in (cached_subfunction(step), step)
    )
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(split, batches)), list(map(inline, batches)), 1e-4)
    assert get_invariant_indices() == [0, 1]


def test_nested_loops_end_when_idle_and_at_exit(project):
    code = """
        import time
        from runtime.test_invariant_operands import MODEL, STATE, step
        split = cached_subfunction(step)
        result = []
        for idle_seconds in (1.5, 0):
            result.append(split(MODEL, STATE, 1.0))
            time.sleep(idle_seconds)
    """
    run = project.run(code, **FULL_SHUTDOWN)
    np.testing.assert_allclose(run.result, [step(MODEL, STATE, 1.0)] * 2, 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, cached_subfunction], ids=["direct", "nested"])
def test_pure_callback_runs_on_each_call_as_it_does_inline(wrap):
    counts = iter(np.arange(9, dtype=np.float32))
    get_count = wrap(lambda: jax.pure_callback(lambda: next(counts), np.float32(0)))
    split = cached_subfunction(lambda model, x: x + get_count() + (transform_mass(model) > 9).sum())
    assert [float(split(MODEL["mass"], jnp.float32(0))) for _ in range(3)] == [0, 1, 2]
    assert not any("=" in Cache().show(item.key)["parts"]["form"] for item in Cache().ls())
