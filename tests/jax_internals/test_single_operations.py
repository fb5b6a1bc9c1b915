"""Only JAX's own functions count as single operations, which are neither split nor hoisted."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cachekit import _jax

X = np.ones(3, np.float32)
MODEL = nn.Dense(3)
PARAMETERS = {"params": {"kernel": np.ones((3, 3), np.float32), "bias": X}}


def compute_loss(x):
    return jnp.sin(x * 2.5).sum()


def is_single_operation(fun, *args):
    return _jax.is_single_jax_operation(jax.jit(fun).trace(*args).jaxpr)


@pytest.mark.parametrize(
    "call",
    [
        (jnp.where, True, X, X),
        (jnp.linalg.norm, X),
        (jax.nn.gelu, X),
        (jax.nn.relu, X),
        (jax.random.normal, np.zeros(2, np.uint32)),
        (partial(jnp.einsum, "i,i"), X, X),
        (jax.vmap(jnp.sin), X),
    ],
)
def test_jax_function_is_a_single_operation(call):
    assert is_single_operation(*call)


def test_derivatives_of_a_jax_function_are_single_operations():
    jaxpr = jax.jit(jax.grad(lambda x: jnp.linalg.norm(jnp.where(x > 0, x, 1)))).trace(X).jaxpr
    bodies = [eqn.params["jaxpr"] for eqn in jaxpr.eqns if _jax.get_primitive_name(eqn) == "jit"]
    assert len(bodies) >= 2 and all(map(_jax.is_single_jax_operation, bodies))


@pytest.mark.parametrize(
    "call",
    [
        (MODEL.apply, PARAMETERS, X),
        (MODEL.init, np.zeros(2, np.uint32), X),
        (jax.vmap(MODEL.apply, (None, 0)), PARAMETERS, X[None]),
        (partial(MODEL.apply, PARAMETERS), X),
        (jax.grad(compute_loss), X),
        (jax.vmap(compute_loss), X),
        (jax.checkpoint(compute_loss), X),
        (partial(jax.jvp, compute_loss), (X,), (X,)),
        (partial(jax.tree.map, compute_loss), X),
        (partial(jax.tree.map, jax.jit(compute_loss)), X),
        (partial(jnp.apply_along_axis, compute_loss, 0), X),
    ],
)
def test_other_code_is_not_a_single_operation(call):
    assert not is_single_operation(*call)
