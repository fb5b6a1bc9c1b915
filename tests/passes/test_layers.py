"""`cachekit run` compiles a repeated layer once, and passes few residuals through the boundary."""

import itertools
import math
import random

import jax
import jax.numpy as jnp
import pytest
from automatic import ignore_known_overhead, lower_size_limits, run_partitioned
from helpers import assert_same

from cachekit._passes import cost_model, min_cut

X = jnp.sin(jnp.arange(256.0 * 128)).reshape(256, 128)
WEIGHTS = [jnp.cos(jnp.arange(128.0 * 128) * i).reshape(128, 128) / 30 for i in range(1, 7)]


def apply_block(weight, x, key):
    for _ in range(3):
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ weight) @ weight.T
    return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)


def make_gradient(penalize):
    def compute_loss(weights, x):
        for index, weight in enumerate(weights):
            x = apply_block(weight, x, jax.random.fold_in(jax.random.key(0), 1000 + index))
        return penalize(x).mean()

    return jax.grad(compute_loss, (0, 1))


def test_layers_with_distinct_seeds_compile_once_and_survive_an_edit_of_the_loss():
    first = run_partitioned(make_gradient(jnp.square), WEIGHTS, X)
    assert first.callees == ["apply_block"] * 2 and len(first.calls) == 2 * len(WEIGHTS)
    assert_same(first.value, jax.jit(make_gradient(jnp.square))(WEIGHTS, X), 1e-4)
    # Each of the three sublayers has over ten residuals of the size of `X`.
    assert cost_model.count_total_bytes(first.calls[0].outvars) < 12 * X.nbytes
    second = run_partitioned(make_gradient(jnp.cos), WEIGHTS, X)
    assert not second.callees and len(second.calls) == len(first.calls)


def test_layers_that_mostly_read_their_weights_stay_inline():
    assert not run_partitioned(make_gradient(jnp.square), WEIGHTS, X[:1]).calls


@jax.custom_vjp
def scale_to_maximum(x):
    return x.max()


scale_to_maximum.defvjp(
    lambda x: (x.max(), (x, x.max())), lambda saved, g: (g * (saved[0] == saved[1]),)
)


def test_operand_of_a_comparison_in_the_backward_pass_is_not_recomputed(monkeypatch):
    def compute_loss(x):
        for _ in range(4):
            x = jnp.cos(x + scale_to_maximum(jnp.tanh(x) * 1.7 + x))
        return jnp.square(x).sum()

    lower_size_limits(monkeypatch)
    ignore_known_overhead(monkeypatch)
    monkeypatch.setattr("cachekit._passes.rerolling._is_profitable", lambda *_: False)
    outcome = run_partitioned(jax.grad(compute_loss), X[0])
    assert_same(outcome.value, jax.jit(jax.grad(compute_loss))(X[0]), 1e-3)
    backward = outcome.calls[-1].params["call_jaxpr"]
    (comparison,) = (eqn for eqn in backward.eqns if eqn.primitive.name == "eq")
    assert set(comparison.invars) <= set(backward.invars)


@pytest.mark.parametrize("seed", range(5))
def test_cut_is_the_smallest_of_all_cuts(seed):
    generator = random.Random(seed)
    pairs = generator.sample(list(itertools.permutations(range(8), 2)), 24)
    edges = [(*pair, generator.choice([1, 2, 5, 9, math.inf if pair[0] else 7])) for pair in pairs]

    def measure_cut(side):
        return sum(capacity for tail, head, capacity in edges if tail in side and head not in side)

    sides = ({0, *rest} for size in range(7) for rest in itertools.combinations(range(1, 7), size))
    assert measure_cut(min_cut.find_source_side(edges, 0, 7)) == min(map(measure_cut, sides))
