"""A value that an object's `repr` omits is never stored or reported in plain text."""

import dataclasses
import typing

import equinox as eqx
import jax
import pytest
from helpers import entries

import cachekit
from cachekit import Cache, cached_subfunction
from cachekit._cache.storage.entry import CacheEntry


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float
    key: object = dataclasses.field(repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tree:
    scale: float
    key: str = dataclasses.field(repr=False, metadata={"static": True})


class Module(eqx.Module):
    scale: float
    key: object = eqx.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Masked:
    scale: float
    key: str

    def __repr__(self):
        return f"Masked({self.scale}, ***)"


class Pair(typing.NamedTuple):
    scale: float
    key: str

    def __repr__(self):
        return f"Pair({self.scale})"


@jax.tree_util.register_pytree_node_class
class Node:
    def __init__(self, scale, key):
        self.scale = scale
        self.key = key

    def tree_flatten(self):
        return (self.scale,), (self.key,)

    @classmethod
    def tree_unflatten(cls, static, leaves):
        return cls(*leaves, *static)


@dataclasses.dataclass(frozen=True)
class Outer:
    inner: Config
    scale: float = 2.0


CONTAINER_FACTORIES = {
    "field": lambda key: Config(2.0, key),
    "number": lambda key: Config(2.0, int(key[-8:])),
    "tuple in a field": lambda key: Config(2.0, (("token", key),)),
    "nested": lambda key: Outer(Config(2.0, key)),
    "static field of a pytree": lambda key: Tree(2.0, key),
    "leaf of a module": lambda key: Module(2.0, key),
    "key in a module": lambda key: Module(2.0, {key: 1}),
    "custom repr": lambda key: Masked(2.0, key),
    "named tuple": lambda key: Pair(2.0, key),
    "static data": lambda key: Node(2.0, key),
}
SECRETS = "key-73190246", "key-58203917"


def assert_redacted(text):
    assert not any(key[-8:] in text for key in SECRETS), text


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize("name", CONTAINER_FACTORIES)
def test_secret_is_redacted_in_entries_and_events(name, trace, cache_dir):
    def fun(config, x):
        return jax.tree.map(lambda leaf: leaf, config), x * config.scale

    step = cached_subfunction(fun, trace=trace)
    with cachekit.record() as log:
        for key in SECRETS:
            step(CONTAINER_FACTORIES[name](key), 1.0)
    assert log.traces == 2
    assert "hidden #" in [event.reason for event in log.events if event.kind == "trace"][1]
    assert_redacted(f"{log} {log.events} {Cache().explain()}")
    for entry in (CacheEntry(file.read_bytes(), "") for file in entries(cache_dir)):
        assert_redacted(f"{entry.header} {entry.description}")
        assert_redacted(bytes(entry.decompress_payload()).decode("latin-1"))


def test_cached_trace_returns_the_current_secret():
    fun = lambda config, x: (dataclasses.replace(config, scale=3.0), x + 1)  # noqa: E731
    for expected_traces in (1, 0):
        with cachekit.record() as log:
            result = cached_subfunction(fun, trace="cached")(Config(2.0, SECRETS[0]), 1.0)
        assert (result[0], log.traces) == (Config(3.0, SECRETS[0]), expected_traces)


@pytest.mark.parametrize("name", ["field", "leaf of a module", "static data"])
def test_secret_is_redacted_in_watch_report(name):
    step = eqx.filter_jit(lambda config, x: x * config.scale)
    with cachekit.watch() as report:
        for key in SECRETS:
            step(CONTAINER_FACTORIES[name](key), jax.numpy.ones(()))
    assert "hidden #" in str(report)
    assert_redacted(f"{report} {vars(report)}")
