"""Calls keep Python's semantics where a plain pytree round trip would change them."""

import collections
import dataclasses
import enum
import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, by_name
from scripts_around_calls import LossyPytree, make_lossy_pytree

import cachekit
from cachekit import CachekitWarning, cached_subfunction

X = jnp.arange(3.0) + 1
Part = enum.Enum("Part", "ARM LEG")
SETTINGS = {"gain": 2.0}


def concatenate_values(values):
    return jnp.concatenate(list(values.values()))


def pass_ordered_dict(wrap, x):
    f = wrap(concatenate_values)
    return f({"pos": x, "ang": x * 10}), f({"ang": x * 10, "pos": x})


def return_ordered_dict(wrap, x):
    return concatenate_values(wrap(lambda x: {"pos": x * 2, "ang": x * 10})(x))


def pass_ordered_keywords(wrap, x):
    return wrap(lambda **parts: concatenate_values(parts))(b=x, a=x * 2)


def reorder_argument_keys(wrap, x):
    wrap(lambda parts: parts.update(a=parts.pop("a") * 2))(parts := {"a": x, "b": -x})
    return concatenate_values(parts)


def pass_unsortable_keys(wrap, x):
    return concatenate_values(
        wrap(lambda d: {**d, None: d[Part.ARM] * 2})({Part.LEG: x, Part.ARM: -x, 1: x})
    )


def pass_equal_keys(wrap, x):
    f = wrap(lambda d: next(iter(d.values())) * len(repr(*d)))
    return f({1: x}), f({1.0: x}), f({True: x})


def pass_reordered_attributes(wrap, x):
    def make_value(*names):
        value = LossyPytree(x)
        vars(value).update({name: vars(value).pop(name) for name in names})
        return value

    f = wrap(lambda value: value.value * len(next(iter(vars(value)))))
    return f(make_value()), f(make_value("value"))


def pass_one_object_twice(wrap, x):
    def write_then_read(a, b):
        a["n"] += 1
        return b["n"] * (1 + (a is b))

    f = wrap(write_then_read)
    shared = {"n": x}
    return f({"n": x}, {"n": x}), f(shared, shared), shared


def return_argument(wrap, x):
    f = wrap(lambda s: (s, s["inner"], s["x"] * 2))
    for state in ({"x": x, "inner": [x]} for _ in range(2)):
        same, inner, y = f(state)
        assert same is state and inner is state["inner"]
    return y


def return_global(wrap, x):
    settings, y = wrap(lambda x: (SETTINGS, x * 2))(x)
    assert settings is SETTINGS
    return y


def return_concrete_array(wrap, x):
    table, y = wrap(lambda x: (X, x * 2))(x)
    return y * np.asarray(table)[0]


def store_and_return_object(wrap, x):
    def step(state, x):
        state["metrics"] = metrics = {"reward": x * 2}
        return metrics

    state = {}
    assert wrap(step)(state, x) is state["metrics"]
    return state


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Labelled:
    value: jax.Array
    labels: list = dataclasses.field(metadata={"static": True})


def return_new_objects(wrap, x):
    def make_value(x):
        others = types.SimpleNamespace(n=[0]), {1}, collections.deque([1], 2)
        return Labelled(x * 2, ["a"]), *others

    f = wrap(make_value)
    labelled, namespace, items, queue = f(x)
    for container in (labelled.labels, namespace.n, items, queue):
        container.clear()
    labelled, namespace, items, queue = f(x)
    return labelled.value, str((labelled.labels, namespace, items, queue))


def return_immutable_values(wrap, x):
    y, index, dtype = wrap(lambda x: (x * 2, (..., slice(len(x) > 1, None)), x.dtype))(x)
    return y[index].astype(dtype)


def return_static_data_of_argument(wrap, x):
    f = wrap(lambda labelled: (labelled.labels, labelled.value * 2))
    for labelled in (Labelled(x, ["a"]), Labelled(x, ["a"])):
        labels, y = f(labelled)
        assert labels is labelled.labels
    return y


def use_dropped_attributes(wrap, x):
    def step(state):
        state.note = state.note * state.value
        return make_lossy_pytree(state.value + 1, state.note * 2)

    f = wrap(step)
    first = make_lossy_pytree(x, 2)
    second = make_lossy_pytree(x, 3)
    return f(first).note, f(second).note, f(first).note, first.note, second.note


def use_dropped_parent_reference(wrap, x):
    parent = [LossyPytree(x), x * 2]
    parent[0].note = parent
    return wrap(lambda parent: parent[0].note[1] * (1 + (parent[0].note is parent)))(parent)


def apply_batch_norm(wrap, x):
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="batch")
    f = wrap(lambda model, x, state: model(x, state))

    def apply(x, old):
        y, new = f(model, x, old)
        with pytest.raises(ValueError, match="old state"):
            old.get(model.batch_state_index)
        return y, new

    return jax.tree.leaves(jax.vmap(apply, (0, None), (0, None), "batch")(x[:, None], state))


CASES = [
    *(pass_ordered_dict, return_ordered_dict, pass_ordered_keywords, reorder_argument_keys),
    *(pass_unsortable_keys, pass_equal_keys, pass_reordered_attributes, pass_one_object_twice),
    *(return_argument, return_global, return_concrete_array),
    *(
        store_and_return_object,
        return_new_objects,
        return_immutable_values,
        return_static_data_of_argument,
    ),
    *(use_dropped_attributes, use_dropped_parent_reference, apply_batch_norm),
]


def run_under_jit(case, wrap):
    return eqx.filter_jit(lambda x: case(wrap, x))(X)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("wrap", [cached_subfunction, by_name], ids=["decorator", "by name"])
def test_call_stays_split_and_matches_inline(case, wrap):
    expected = run_under_jit(case, lambda f: f)
    for trace in ("always", "cached", "cached"):
        with cachekit.record() as log:
            assert_same(run_under_jit(case, functools.partial(wrap, trace=trace)), expected)
        assert log.traces or trace == "cached"
    assert log.traces == log.fallbacks == 0, log


@pytest.mark.parametrize("case", CASES)
def test_eager_call_matches_plain_function(case):
    assert_same(case(cached_subfunction, X), case(lambda f: f, X))


@jax.tree_util.register_pytree_node_class
class Grid:
    def __init__(self, values, size):
        self.values = values
        self.size = size
        self.points = np.arange(size, dtype=np.float32)

    def tree_flatten(self):
        return (self.values,), self.size

    @classmethod
    def tree_unflatten(cls, size, children):
        return cls(*children, size)


def test_derived_attribute_does_not_retrace():
    step = cached_subfunction(lambda g: Grid(g.values + g.points, g.size))
    grid = Grid(X, 3)
    with cachekit.record() as log:
        for _ in range(3):
            grid = step(grid)
    assert log.traces == 1
    grid.points[0] = 5
    assert_same(step(grid).values, X + jnp.array([5.0, 4, 8]))


def test_mutation_of_derived_attribute_is_inlined():
    def increment_points(grid):
        grid.points += 1

    with pytest.warns(CachekitWarning, match="flattening leaves out"):
        cached_subfunction(increment_points)(grid := Grid(X, 3))
    assert grid.points.tolist() == [1, 2, 3]


def test_round_trip_is_rechecked_after_dataclass_mutation():
    names = [f"field{i}" for i in range(20)]
    model_class = dataclasses.make_dataclass("Model", [*names, ("gain", float, 1.0)])
    jax.tree_util.register_dataclass(model_class, names, [], drop_fields=["gain"])
    f = cached_subfunction(lambda model: model.field0 * model.gain)
    model = model_class(*[X] * 20)
    assert_same([f(model), f(model)], [X, X])
    model.gain = 2.0
    assert_same(f(model), 2 * X)


def test_shared_and_distinct_tuples_compile_once():
    f = cached_subfunction(lambda a, b: a[0] * b[1])
    pair = (2.0, 3.0)
    with cachekit.record() as log:
        assert (f(pair, pair), f(pair, (4.0, 5.0))) == (6, 10)
    assert log.compiles == 1


DEFAULT = LossyPytree(X)
GAINS = {DEFAULT: 2}


@pytest.mark.parametrize(
    "fun",
    [lambda x: x.value * (1 + (x is DEFAULT)), lambda x: x.value * GAINS.get(x, 1)],
    ids=["is", "key"],
)
def test_identity_comparison_with_global_is_inlined(fun):
    with pytest.warns(CachekitWarning, match="may compare their identity"):
        assert_same(cached_subfunction(fun)(DEFAULT), 2 * X)


def test_read_only_alias_of_argument_stays_split():
    assert_same(cached_subfunction(lambda x: x.value + DEFAULT.value)(DEFAULT), 2 * X)


def test_mutation_through_alias_of_argument_is_inlined():
    shared = {"n": X}

    def write_then_read(argument):
        shared["n"] = shared["n"] + 1
        return argument["n"]

    with pytest.warns(CachekitWarning, match="another name"):
        assert_same(cached_subfunction(write_then_read)(shared), X + 1)
    assert_same(shared["n"], X + 1)


def test_cyclic_argument_is_inlined():
    cyclic_list = [X]
    cyclic_list.append(cyclic_list)
    with pytest.warns(CachekitWarning, match="a list that contains itself"):
        assert_same(cached_subfunction(lambda x: x[1][0] * 2)(cyclic_list), X * 2)
