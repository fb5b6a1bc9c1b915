"""Compares random programs under random stacks of transformations with plain JAX.

`EXAMPLES=2000 pytest tests/primitive/test_random_programs.py` is the long mode.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import cachekit

EXAMPLES = int(os.environ.get("EXAMPLES", "12"))
TABLE = np.linspace(-1, 1, 900, dtype=np.float32).reshape(3, 300)


@jax.custom_jvp
def custom_tanh(x):
    return jnp.tanh(x)


custom_tanh.defjvp(lambda primals, tangents: (custom_tanh(*primals), 2 * tangents[0]))

# Each takes and returns vectors of three floats, and keeps them small.
OPERATIONS = {
    "add": lambda a, b: (a + b) / 2,
    "multiply": lambda a, b: jnp.sin(a * b),
    "first": lambda a, b: a,
    "constant": lambda a, b: jnp.ones(3),
    "stop": lambda a, b: jax.lax.stop_gradient(a) * jnp.cos(b),
    "table": lambda a, b: jnp.tanh(a @ TABLE) @ jnp.asarray(TABLE).T / 300,
    "gather": lambda a, b: a[jnp.array([2, 0, 0])].at[1].add(b[2]) / 2,
    "solve": lambda a, b: jnp.linalg.solve(jnp.outer(a, a) + 2 * jnp.eye(3), b),
    "scan": lambda a, b: jax.lax.scan(lambda c, x: (jnp.sin(c + x), c), b[0], a)[1],
    "cond": lambda a, b: jax.lax.cond(a[0] > 5, jnp.cos, lambda x: jnp.sin(x + b), a),
    "jit": jax.jit(lambda a, b: jnp.cumsum(a) * jnp.sin(b) / 3),
    "checkpoint": jax.checkpoint(lambda a, b: jnp.sin(a) * jnp.cos(b)),
    "custom_jvp": lambda a, b: custom_tanh(a + b),
    "sample": lambda a, b: a * jax.random.uniform(jax.random.key(1), (3,)),
}

# Each turns a function from two vectors to two vectors into another.
TRANSFORMATIONS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: (
        lambda a, b: tuple(x.mean(0) for x in jax.vmap(f, (1, None))(jnp.stack([a, b], 1), b))
    ),
    "jvp": lambda f: lambda a, b: jax.jvp(lambda a: f(a, b), (a,), (b,))[1],
    "vjp": lambda f: lambda a, b: jax.vjp(f, a, b)[1]((b, a)),
    "grad of one": lambda f: jax.grad(lambda a, b: f(a, b)[1].sum(), argnums=(0, 1)),
    "linearize": lambda f: lambda a, b: jax.linearize(f, a, b)[1](b, a),
    "scan": lambda f: lambda a, b: jax.lax.scan(lambda c, _: (f(*c), None), (a, b), length=2)[0],
    "cond": lambda f: lambda a, b: jax.lax.cond(a[0] < 5, f, lambda a, b: (b, a), a, b),
    "drop one": lambda f: lambda a, b: (f(a, b)[0], a),
    "decorate": None,
}

value_indices = st.integers(0, 7)
steps = st.lists(
    st.tuples(st.sampled_from(sorted(OPERATIONS)), value_indices, value_indices), max_size=5
)
if jax.default_backend() == "gpu":
    del TRANSFORMATIONS["decorate"]  # On a GPU, a nested subfunction is inlined.
stacks = st.lists(st.sampled_from(sorted(TRANSFORMATIONS)), max_size=3)


def build_program(steps, output_index, stack, wrap):
    def program(a, b):
        values = [a, b]
        for name, i, j in steps:
            values.append(OPERATIONS[name](values[~i % len(values)], values[j % len(values)]))
        return values[-1], values[output_index % len(values)]

    function = wrap(program)
    for name in stack:
        function = (TRANSFORMATIONS[name] or wrap)(function)
    return function


@pytest.mark.timeout(60 * EXAMPLES)
@seed(20)
@settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=HealthCheck)
@given(steps, value_indices, stacks)
def test_every_boundary_matches_jax(steps, output_index, stack):
    args = jnp.array([0.1, -0.7, 0.4]), jnp.array([0.9, 0.3, -0.2])
    expected = build_program(steps, output_index, stack, lambda function: function)(*args)
    boundary_options = [{"boundary": name} for name in ("native", "callback", "inline")]
    for options in boundary_options + [{"trace": "cached"}] * 2:  # Store the trace, then reuse it.
        wrap = cachekit.cached_subfunction(**options)
        assert_same(build_program(steps, output_index, stack, wrap)(*args), expected, 1e-3)
    jax.clear_caches()  # A long run would otherwise exhaust the process's memory mappings.
