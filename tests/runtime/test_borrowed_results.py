"""A callee writes its large results straight to the caller's buffers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

from cachekit import cached_subfunction
from cachekit._jax import writable_parameters
from cachekit._runtime.cpu import registry

SIZE = 600


def print_and_double(x):
    jax.debug.callback(lambda _: None, x[0, 0], ordered=True)
    return x * 2


FUNCTIONS = {
    "elementwise": jnp.sin,
    "transposed": jnp.transpose,
    "duplicated": lambda x: (y := x + 1, x.sum(), y, y.T),
    "constant": lambda x: (jnp.ones_like(x), x[0]),
    "updated": lambda x: x.at[1].set(x[0]),
    "scanned": lambda x: jax.lax.scan(lambda total, row: (total + row, total), x[0], x),
    "conditional": lambda x: jax.lax.cond(x[0, 0] > 2, jnp.negative, jnp.zeros_like, x),
    "other types": lambda x: (x > 1, jax.random.split(jax.random.key(x[0, 0].astype(int)), x.size)),
    "ordered effect": print_and_double,
}


def make_inputs():
    first = np.random.default_rng(0).random((SIZE, SIZE), np.float32)
    return jnp.stack([first + i for i in range(5)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_later_calls_leave_earlier_results_unchanged(name):
    function = FUNCTIONS[name]
    split = cached_subfunction(function)
    inputs = make_inputs()
    actual = [split(x) for x in inputs]
    assert_same(actual, [function(x) for x in inputs], 1e-4)
    # In a loop, each call has the same result buffer, so one launch serves them all.
    assert_same(jax.lax.map(split, inputs), jax.lax.map(function, inputs), 1e-4)


def test_results_are_copied_on_an_untested_jax_version(monkeypatch):
    monkeypatch.setattr(writable_parameters, "IS_TESTED_JAX_VERSION", False)
    inputs = make_inputs()
    assert_same(jax.lax.map(cached_subfunction(jnp.cos), inputs), jnp.cos(inputs), 1e-4)


def test_large_result_needs_no_scratch_memory_after_a_compile_or_a_load(project):
    code = """
        from cachekit._runtime.cpu import registry
        x = jnp.ones((600, 600))
        functions = [cached_subfunction(jnp.sin), cached_subfunction(jnp.transpose)]
        totals = [round(float(function(x)[0, 0]), 2) for function in functions]
        executables = [item.executable.result() for item in registry._registrations.values()]
        result = [totals, [executable.scratch_bytes < 1000 for executable in executables]]
    """
    for expected_compiles in (2, 0):
        run = project.run(code)
        assert (run.result, run.compiles) == ([[0.84, 1], [True, True]], expected_compiles)


def test_alternating_addresses_do_not_launch_a_loop_for_each_call(project):
    code = """
        from cachekit._runtime.cpu import registry
        views = []
        def record_view(address, aval, make_view=registry._make_array_view):
            views.append(address)
            return make_view(address, aval)
        registry._make_array_view = record_view
        expand = cached_subfunction(lambda x: jnp.full((600, 600), x) + jnp.arange(600.0))
        def run_step(_, x):
            first, second = expand(x), expand(x + 1)
            return (second[3, 0] + first[2, 1]) / 2
        result = [float(jax.lax.fori_loop(0, 200, run_step, 0.0)), len(views)]
    """
    total, launch_count = project.run(code).result
    assert total == 200
    assert launch_count <= 12  # On a busy machine, the reaper thread may end some loops.


@pytest.mark.parametrize(
    ("make_table", "is_hoisted"),
    [
        (lambda: jnp.arange(SIZE) % 3, False),
        (lambda: jax.random.normal(jax.random.key(0), (SIZE, SIZE)), True),
    ],
    ids=["cheap", "expensive"],
)
def test_only_expensive_constant_work_is_hoisted_out_of_the_loop(make_table, is_hoisted):
    x = make_inputs()[0]
    split = cached_subfunction(lambda x: jnp.sin(x) * make_table())
    assert_same(split(x), jnp.sin(x) * make_table(), 1e-4)
    *_, registration = registry._registrations.values()
    hlo = registration.executable.result().loaded.hlo_modules()[0].to_string()
    assert (" fusion(" in hlo[hlo.rindex("\nENTRY ") :]) == is_hoisted
