"""The arrays of a callable pytree are read on each call, so changing them causes no retrace."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same

import cachekit
from cachekit import cached_subfunction


class Net(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, deterministic=True)

    def __call__(self, x):
        return self.dropout(self.layer(x)).sum()

    def call_and_double(self, x):
        return 2 * self(x)


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize(
    "get_callable", [lambda net: net, lambda net: net.call_and_double], ids=["call", "method"]
)
def test_nnx_module_traces_once_during_training(get_callable, trace):
    net = Net()
    x = jnp.ones(2)
    optimizer = nnx.Optimizer(net, optax.sgd(0.1), wrt=nnx.Param)
    cached = cached_subfunction(get_callable(net), trace=trace)
    outputs = set()
    with cachekit.record() as log:
        for _ in range(3):
            assert_same(cached(x), get_callable(net)(x))
            assert_same(jax.jit(lambda x: cached(x))(x), get_callable(net)(x))
            outputs.add(float(cached(x)))
            optimizer.update(net, nnx.grad(lambda net: net(x) ** 2)(net))
    assert (len(outputs), log.traces, log.compiles) == (3, 1, 1)


def test_nnx_static_field_change_is_detected():
    class Scale(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.float32(2))
            self.power = 1

        def __call__(self, x):
            return x * self.weight[...] ** self.power

    scale = Scale()
    cached = cached_subfunction(scale)
    assert cached(1.0) == 2
    scale.power = 3
    assert cached(1.0) == 8


def test_module_that_updates_its_arrays_traces_once():
    norm, reference = (nnx.BatchNorm(2, rngs=nnx.Rngs(0)) for _ in range(2))
    x = jnp.arange(6.0).reshape(3, 2)
    cached = cached_subfunction(norm)
    with cachekit.record() as log:
        for _ in range(3):
            assert_same((cached(x), norm.mean[...]), (reference(x), reference.mean[...]))
    assert (log.traces, log.compiles) == (1, 1)


def test_gradient_flows_through_equinox_method_and_partial():
    class Scale(eqx.Module):
        weight: jax.Array

        def apply(self, x):
            return x * self.weight

    def compute_loss(weight):
        method = Scale(weight).apply
        partial = jax.tree_util.Partial(jnp.multiply, weight)
        return cached_subfunction(method)(3.0) + cached_subfunction(partial)(4.0)

    assert jax.grad(compute_loss)(jnp.float32(2)) == 7


def make_pytree_class(call, **attributes):
    cls = dataclasses.make_dataclass("Tree", ["weight"], namespace={"__call__": call, **attributes})
    return jax.tree_util.register_dataclass(cls)


def test_registered_dataclass_array_change_causes_no_retrace():
    tree = make_pytree_class(lambda self, x: x * self.weight)(jnp.float32(2))
    cached = cached_subfunction(tree)
    with cachekit.record() as log:
        assert cached(1.0) == 2
        tree.weight = jnp.float32(3)
        assert cached(1.0) == 3
    assert log.traces == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda self, x: x * float(self.weight),
        lambda self, x: x * np.asarray(self.weight),
        lambda self, x: x * jax.pure_callback(lambda: self.weight, jax.typeof(x)),
    ],
    ids=["float", "NumPy", "callback"],
)
def test_pytree_that_needs_concrete_values_detects_changes(call):
    tree = make_pytree_class(call)(jnp.float32(2))
    cached = cached_subfunction(tree)
    assert cached(jnp.float32(1)) == 2
    tree.weight = jnp.float32(3)
    assert cached(jnp.float32(1)) == 3


def test_attribute_that_flattening_drops_is_preserved():
    tree = make_pytree_class(lambda self, x: x * self.weight * self.gain, gain=1.0)(jnp.float32(2))
    cached = cached_subfunction(tree)
    assert cached(1.0) == 2
    tree.gain = 3.0
    assert cached(1.0) == 6


def test_pytree_self_mutation_is_preserved():
    def call(self, x):
        self.weight["shape"] = str(x.shape)
        return x * self.weight["gain"]

    tree = make_pytree_class(call)({"gain": jnp.float32(2)})
    assert cached_subfunction(tree)(1.0) == 2
    assert tree.weight["shape"] == "()"


def test_pytree_shares_cache_entry_with_equivalent_closure():
    """Entries that were stored for such a function must still be found."""
    net = Net()
    x = jnp.ones(2)
    cached_subfunction(lambda x: net(x))(x)
    with cachekit.record() as log:
        cached_subfunction(net)(x)
    assert (log.traces, log.compiles) == (1, 0)
