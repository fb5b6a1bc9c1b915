"""Hoisting keeps XLA's common subexpressions, and a key ignores coincidences between values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax import lax

from cachekit._cache.keys.program import compute_structural_digest
from cachekit._passes import constant_folding
from cachekit._passes.constant_hoisting import hoist_constants

X = np.arange(1, 5, dtype=np.float32)
MATRIX = np.random.default_rng(0).normal(size=(4, 4))


def hoist(function, *args, excluded_code=()):
    return hoist_constants(jax.make_jaxpr(function)(*args), (), excluded_code)


def compute_key(function, *args):
    return compute_structural_digest(hoist(function, *args).jaxpr)


def compile_jaxpr(jaxpr, *args):
    return jax.jit(jax.extend.core.jaxpr_as_fun(jaxpr)).lower(*args).compile()


def apply_layer(x):
    return jnp.tanh(jnp.tensordot(MATRIX, x * 0.3, 1))


def apply_layer_in_loop(x):
    return lax.scan(lambda carry, _: (apply_layer(carry), None), x, length=3)[0]


def compute_loss(x):
    return jax.nn.softplus(jnp.where(x > 1.5, apply_layer(x), 0.7)).sum()


def sample_noise(x):
    return jnp.tanh(jax.random.uniform(jax.random.key(5), (4,)) + x)


def apply_layer_twice(x):
    return apply_layer(x), apply_layer(x)


def use_integer_as_data_and_index(x):
    first, second = (x.astype(int) + 1 for _ in range(2))
    return jnp.tanh(first * 0.3), jnp.tanh(second * 0.3), x[second]


DUPLICATES = {
    "scalars on two lines": lambda x: (jnp.tanh(x * 0.3), jnp.tanh(0.3 * x)),
    "array copies": apply_layer_twice,
    "two jits": lambda x: (jax.jit(apply_layer)(x), jax.jit(lambda x: apply_layer(x))(x)),
    "jit operand": lambda x: (jax.jit(lambda x, a: jnp.tanh(x * a))(x, 0.3), jnp.tanh(x * 0.3)),
    "forward pass": lambda x: (compute_loss(x), jax.value_and_grad(compute_loss)(x)),
    "in a loop": lambda x: lax.scan(lambda c, _: apply_layer_twice(c), x, length=3),
    "in a loop and its jit": lambda x: lax.scan(
        lambda c, _: (apply_layer(c), jax.jit(apply_layer)(c)), x, length=3
    ),
    "scalar loop operand": lambda x: jax.jit(
        lambda a: lax.scan(lambda c, _: (jnp.tanh(c * a), jnp.tanh(c * 0.3)), x, length=3)
    )(np.float32(0.3)),
    "two loops": lambda x: (apply_layer_in_loop(x), apply_layer_in_loop(x)),
    "seed": lambda x: (sample_noise(x), sample_noise(x)),
    "one copy is embedded": use_integer_as_data_and_index,
}


@pytest.mark.parametrize("name", DUPLICATES)
def test_hoisting_adds_no_duplicate_work(name):
    def function(x):
        leaves = jax.tree.leaves(DUPLICATES[name](x))
        return sum(leaf.sum() ** power for power, leaf in enumerate(leaves, 1))

    hoisted = hoist(function, X, excluded_code=None)
    actual = compile_jaxpr(hoisted.jaxpr, *hoisted.arrays, X)
    expected = jax.jit(function).lower(X).compile()
    for opcode in " tanh(", " dot(", " while(":
        assert actual.as_text().count(opcode) <= expected.as_text().count(opcode)
    assert_same(actual(*hoisted.arrays, X)[0], expected(X))


def scale(x, factor):
    return x * factor


def update_moments(x, a, b):
    return [(scale(leaf, a), scale(leaf**2, b)) for leaf in (x, x + 1, x + 2, x + 3, x + 4)]


COINCIDENCES = {
    "one helper": lambda x, a, b: scale(jnp.sin(scale(x, a)), b),
    "one loop": lambda x, a, b: [x := jnp.sin(x * rate) for rate in (a, b)],
    "one call": lambda x, a, b: jnp.clip(x, a, b),
    "one operand": lambda x, a, b: jnp.sin(x * a) + jnp.cos(x * b),
    "scalar arithmetic": lambda x, a, b: x / (1 - a ** x[0]) + x**2 / (1 - b ** x[0]),
    "two branches": lambda x, a, b: lax.cond(
        x[0] > 0, lambda: jnp.sin(x * a), lambda: jnp.sin(x * b)
    ),
    "arrays": lambda x, a, b: jnp.sin(x @ (MATRIX * a)) @ (MATRIX * b),
    "optimizer": update_moments,
    "two duplicates": lambda x, a, b: [
        jnp.tanh(jnp.where(x > 0, x, a)) + jnp.tanh(jnp.where(x < 0, x, b)) for _ in range(2)
    ],
}


@pytest.mark.parametrize("name", COINCIDENCES)
def test_key_is_independent_of_equal_values(name):
    equal_key, distinct_key = (
        compute_key(lambda x, b=b: COINCIDENCES[name](x, 0.9, b), X) for b in (0.9, 0.99)
    )
    assert equal_key == distinct_key is not None


def test_repeats_of_one_expression_share_a_slot_for_each_value():
    def update(leaves):
        return [leaf * (0.1 if index % 2 else 0.2) for index, leaf in enumerate(leaves)]

    assert_same(hoist(update, [X] * 100).arrays, [np.float32([0.2, 0.1])])


def test_large_copies_share_an_argument_only_if_all_bits_are_equal():
    table = np.linspace(1, 2, 20_000)
    other = table.copy()
    other[12_345] = 0
    hoisted = hoist(lambda x: (x + table.copy(), x * table.copy(), x - other), 1.0)
    assert_same(hoisted.arrays, [np.float32(table), np.float32(other)], tolerance=0)


def test_congruent_operations_keep_their_different_constants():
    def function(x):
        return jnp.tanh(x * np.float32([0, 1, 2, 3])), jnp.tanh(x * np.float32([-0.0, 1, 2, 3]))

    assert len(hoist(function, X).sites) == 2


def test_underflow_analysis_evaluates_a_shared_jaxpr_once(monkeypatch):
    inner = jax.jit(lambda x: x + jnp.log(jnp.exp(np.float32(-95))))
    callers = [jax.make_jaxpr(function)(X) for function in (inner, lambda x: inner(inner(x)))]
    evaluated_jaxprs = []
    evaluate_jaxpr = constant_folding._UnderflowAnalysis.evaluate_jaxpr

    def record_evaluation(self, jaxpr, inputs):
        evaluated_jaxprs.append(jaxpr)
        return evaluate_jaxpr(self, jaxpr, inputs)

    monkeypatch.setattr(constant_folding._UnderflowAnalysis, "evaluate_jaxpr", record_evaluation)
    first, second = (
        constant_folding.find_pinned_equations(caller, should_pin_unknown=True)
        for caller in callers
    )
    assert len(first) == 2
    assert first == second
    assert len(evaluated_jaxprs) == 3
