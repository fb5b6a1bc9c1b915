"""A cause is reported only for an actual difference, at the path of the field that changed."""

import argparse
import dataclasses
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cachekit
from cachekit import Cache, cached_subfunction
from cachekit._cache.diagnostics import diff_arguments

INPUT = np.ones(2, np.float32)


@dataclasses.dataclass(frozen=True)
class Config:
    hidden_size: int = 128
    number_of_layers: int = 4
    activation: str = "gelu"
    betas: tuple = (0.9, 0.99)
    inner: object = None
    learning_rate: float = 0.001


class Options(argparse.Namespace):
    def __hash__(self):
        return hash(self.depth)


def collect_watch_causes(fun, *calls):
    with cachekit.watch() as report:
        for arguments in calls:
            fun(*arguments)
    return [
        cause for finding in report.findings if not finding.library_site for cause in finding.causes
    ]


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        (Config(), Config(learning_rate=0.002), "config.learning_rate: 0.001 -> 0.002"),
        (Config(), Config(betas=(0.8, 0.99)), "config.betas: (0.9, 0.99) -> (0.8, 0.99)"),
        (Config(inner=Config()), Config(inner=Config(64)), "config.inner.hidden_size: 128 -> 64"),
        (Options(depth=1, name="a"), Options(depth=2, name="a"), "config.depth: 1 -> 2"),
    ],
)
def test_changed_field_of_static_value_is_named(old, new, text):
    def step(x, config):
        return x * len(repr(config)) * (hash(config) % 1000)

    calls = (INPUT, old), (INPUT, new)
    assert list(map(str, collect_watch_causes(jax.jit(step, static_argnums=1), *calls))) == [text]
    for arguments in calls:
        cached_subfunction(step, static_argnums=1)(*arguments)
    assert list(map(str, Cache().explain()[0].causes)) == [text]


def test_subfield_missing_from_old_entry_is_not_a_cause():
    assert not diff_arguments({"c": "C(a=1)"}, {"c": "C(a=1)", "c.a (part of c)": "1"})


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])

    def __call__(self, x):
        return self.layers[1](self.layers[0](x))


@pytest.mark.parametrize("transform", [nnx.jit, jax.jit, cached_subfunction])
def test_changed_flag_in_nnx_module_is_named(transform):
    training_net = Net()
    eval_net = Net()
    eval_net.eval()
    (cause,) = collect_watch_causes(
        transform(lambda net, x: net(x)), (training_net, INPUT), (eval_net, INPUT)
    )
    assert cause.what.startswith("net.layers") and cause.what.endswith(".deterministic")
    assert (cause.old, cause.new) == ("False", "True") and "array" not in cause.fix


def test_new_optimizer_under_nnx_jit_is_reported_as_no_equality():
    @nnx.jit
    def train(net, optimizer):
        optimizer.update(net, nnx.grad(lambda net: net(INPUT).sum())(net))

    nets = Net(), Net()
    calls = [(net, nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)) for net in nets]
    causes = collect_watch_causes(train, *calls)
    assert {cause.kind for cause in causes} == {"no equality"}
    assert all(cause.what.startswith("optimizer.tx") for cause in causes)


def test_changed_operation_parameter_is_not_an_unstable_key():
    settings = types.SimpleNamespace(axis=0)
    for settings.axis in (0, 1):
        cached_subfunction(lambda x: jax.lax.cummax(x, settings.axis))(jnp.eye(2))
    assert [cause.kind for cause in Cache().explain()[0].causes] == ["body"]


def test_many_changed_fields_are_reported_as_another_model():
    class Robot(eqx.Module):
        mass: jax.Array
        joints: int
        bodies: int
        motors: int
        name: str

    step = cached_subfunction(lambda robot: robot.mass * robot.joints)
    step(Robot(jnp.ones(2), 1, 2, 1, "pole"))
    step(Robot(jnp.ones(9), 7, 9, 6, "arm"))
    text = str(Cache().explain()[0])
    assert "robot.joints: 1 -> 7" in text and "another model" in text
    assert "as an array" not in text and "Pad" not in text
