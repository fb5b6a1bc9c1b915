"""Compares random programs with plain JAX, for several sets of constants and callees.

Run `EXAMPLES=200 pytest tests/dispatch/test_random_values.py` for the long mode.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from primitive.test_random_programs import OPERATIONS, TRANSFORMATIONS, stacks, steps
from whole import as_job, run

import cachekit

EXAMPLES = int(os.environ.get("EXAMPLES", "6"))
ARGS = np.float32([0.1, -0.7, 0.4]), np.float32([0.9, 0.3, -0.2])

finite_constants = st.lists(
    st.sampled_from([1.0, -1.0, 0.5, 0.5, 0.3, -1e-3]), min_size=3, max_size=3
)
edge_case_constants = st.lists(
    st.sampled_from([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 0.5]), min_size=3, max_size=3
)


def build_program(steps, stack, constants, callee, wrap):
    """Return a program with one constant in the caller, one in the callee and one in an array."""
    caller_constant, callee_constant, array_element = constants
    table = np.float32([array_element, 1, 2])
    wrapped_callee = wrap(lambda x: callee(x * callee_constant))

    def program(a, b):
        values = [a, b]
        for name, i, j in steps:
            values.append(OPERATIONS[name](values[~i % len(values)], values[j % len(values)]))
        return wrapped_callee(values[-1] + table), values[-2] * caller_constant

    for name in stack:
        program = (TRANSFORMATIONS[name] or wrap)(program)
    return program


@pytest.mark.slow
@pytest.mark.timeout(120 * EXAMPLES)
@seed(28)
@settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=HealthCheck)
@given(steps, stacks, finite_constants, edge_case_constants, st.sampled_from(["always", "cached"]))
def test_shared_executables_agree_with_plain_jax(steps, stack, finite_values, edge_values, trace):
    def run_and_compare(constants, callee):
        wrap = cachekit.cached_subfunction(name="callee", trace=trace)
        result = run(
            build_program(steps, stack, constants, callee, wrap), *ARGS, constants="dynamic"
        )
        expected = as_job(build_program(steps, stack, constants, callee, jax.jit))(*ARGS)
        assert_same(result.value, expected, 1e-3)
        return result

    cachekit.Cache().clean()
    cold = run_and_compare([0.7, 0.2, -0.4], jnp.sin)
    shared = run_and_compare(finite_values, jnp.sin)
    edited = run_and_compare(finite_values, lambda x: jnp.sin(-x))
    run_and_compare(edge_values, jnp.sin)
    warm = run_and_compare([0.7, 0.2, -0.4], jnp.sin)
    assert (cold.compiled, shared.compiled, shared.log.compiles, warm.compiled) == (1, 0, 0, 0)
    assert_same(warm.value, cold.value, tolerance=0)
    # A derivative may save other residuals, and an enclosing subfunction is keyed by its callee.
    if set(stack) <= {"jit", "vmap", "scan", "cond", "checkpoint", "jvp"}:
        assert (edited.compiled, edited.log.compiles) == (0, 1)
    jax.clear_caches()  # A long run would otherwise exhaust the process's memory mappings.
