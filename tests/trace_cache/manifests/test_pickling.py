"""A pickled result is canonical, and holds only references and values that can be restored."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cachekit._trace_cache.guards import Fingerprint, TraceGuard, UncacheableTraceError
from cachekit._trace_cache.guards.references import ReferenceTable
from cachekit._trace_cache.manifests.pickling import ReferenceUnpickler, ResultPickler


def make_recursive_closure():
    def recurse():
        return recurse

    return recurse


def make_recursive_list():
    items = []
    items.append(items)
    return items


@pytest.fixture
def references():
    return ReferenceTable(Fingerprint(TraceGuard({"function": make_recursive_closure}), {}).graph)


def serialize(value, references):
    return ResultPickler(references, []).serialize(value)


def round_trip(value, references):
    return ReferenceUnpickler(serialize(value, references), references, {}).load()


def test_pickle_is_independent_of_identity(references):
    shared = [1.5, "text"]
    assert serialize([shared, shared], references) == serialize([shared, [*shared]], references)


def test_pickle_is_independent_of_set_order(references):
    first = frozenset([0, 8])
    second = frozenset([8, 0])
    assert list(first) != list(second)
    assert serialize(first, references) == serialize(second, references)


@pytest.mark.parametrize(
    "value",
    [
        frozenset({(1, frozenset("ab")), None}),
        frozendict(b=[1], a=-0.0),
        jax.tree.structure({"a": (1, None), "b": [2]}),
        1 << 100,
    ],
)
def test_value_round_trips(value, references):
    loaded = round_trip(value, references)
    assert type(loaded) is type(value) and loaded == value


@pytest.mark.parametrize("dtype", [bool, np.float32, jnp.bfloat16])
def test_array_round_trips(dtype, references):
    array = np.arange(6).astype(dtype).reshape(2, 3)
    loaded = round_trip(array, references)
    assert loaded.astype(float).tolist() == array.astype(float).tolist()
    assert loaded.flags.writeable


@pytest.mark.parametrize(
    ("make_value", "reason"),
    [
        (set, "holds a set"),
        (bytearray, "holds a bytearray"),
        (object, "holds a object"),
        (lambda: np.ones(2, ">f4"), "holds a ndarray"),
        (make_recursive_list, "refers to itself"),
        (make_recursive_closure, "refers to itself"),
    ],
)
def test_unrestorable_value_is_rejected(make_value, reason, references):
    with pytest.raises(UncacheableTraceError, match=reason):
        serialize((make_value(),), references)


def test_user_global_is_not_loaded(references):
    with pytest.raises(pickle.UnpicklingError, match="make_recursive_list"):
        ReferenceUnpickler(pickle.dumps(make_recursive_list), references, {}).load()
