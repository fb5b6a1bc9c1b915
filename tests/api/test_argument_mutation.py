"""A function's mutations of its arguments reach the caller, as they do inline."""

import collections
import dataclasses
import threading

import jax
import jax.numpy as jnp
import pytest
from flax import errors, nnx, struct
from helpers import assert_same
from skipping import check_trace_is_skipped

import cachekit
from cachekit import CachekitError, CachekitWarning, cached_subfunction


@struct.dataclass
class State:
    q: jax.Array
    metrics: dict
    info: dict


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Counter:
    total: jax.Array
    mode: str = dataclasses.field(default="new", metadata={"static": True})


def step(state, action):
    q = jnp.sin(state.q) + action
    state.metrics["height"] = q.sum() + state.metrics["height"]
    state.info["steps"] += 1
    return state.replace(q=q)


def reset():
    return State(jnp.ones(2), {"height": jnp.float32(0)}, {"steps": jnp.int32(0), "kept": 1.5})


def step_from_reset(step, action):
    new = step(old := reset(), action)
    assert new.metrics is old.metrics and type(old.info["kept"]) is float
    return old, new


CALLERS = {
    "eager": lambda f: step_from_reset(f, jnp.float32(1)),
    "jit": lambda f: jax.jit(step_from_reset, static_argnums=0)(f, 1.0),
    "vmap": lambda f: jax.vmap(lambda x: step_from_reset(f, x))(jnp.arange(3.0)),
    "grad": lambda f: jax.grad(lambda x: step_from_reset(f, x)[0].metrics["height"] ** 2)(1.0),
    "scan": lambda f: jax.lax.scan(lambda s, x: (f(s, x), s.metrics), reset(), jnp.arange(3.0)),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_mutated_metrics_reach_caller(caller):
    assert_same(CALLERS[caller](cached_subfunction(step)), CALLERS[caller](step))
    check_trace_is_skipped(lambda wrap: CALLERS[caller](wrap(step)))


def increment(counter):
    counter.total = counter.total + 1
    counter.mode = "used"


def swap_items(table):
    table["a"], table["b"] = table["b"], table["a"]
    table["a"]["n"] += 1


def pop_and_mutate(table):
    table.pop("a")["n"] += 1


def make_ones():
    return jnp.ones(2)


def make_nested_dict():
    return {"a": {"n": make_ones()}, "b": {"n": 2 * make_ones()}}


MUTATIONS = {
    "new key": (
        dict,
        lambda x: x.update(z=make_ones(), a={"b": [make_ones()]}, flag=True, text="done"),
    ),
    "deleted key": (make_nested_dict, lambda x: x.pop("a")),
    "swapped": (make_nested_dict, swap_items),
    "mutated after removal": (make_nested_dict, pop_and_mutate),
    "item of a list": (lambda: [make_ones(), make_ones()], lambda x: x.__setitem__(1, x[0] * 3)),
    "appended": (lambda: [[make_ones()], "text"], lambda x: x.append(x[0][0] * 3)),
    "emptied": (lambda: [make_ones()], lambda x: x.clear()),
    "default": (lambda: collections.defaultdict(make_ones), lambda x: x["a"] * 2),
    "ordered": (lambda: collections.OrderedDict(b=make_ones()), lambda x: x.update(a=-x["b"])),
    "attributes": (lambda: Counter(make_ones()), increment),
    "static data only": (lambda: Counter(make_ones()), lambda x: setattr(x, "mode", "used")),
}


@pytest.mark.parametrize("name", MUTATIONS)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_container_mutation_matches_inline(name, by_keyword):
    make_value, mutate = MUTATIONS[name]

    def run_program(wrap):
        value = make_value()
        fun = wrap(lambda first, x: (mutate(x), first * 2))
        original_values = list(value.values()) if isinstance(value, dict) else []
        result = fun(make_ones(), x=value) if by_keyword else fun(make_ones(), value)
        is_bool_by_key = (
            [(key, type(item) is bool) for key, item in value.items()]
            if isinstance(value, dict)
            else []
        )
        return result, value, original_values, str(is_bool_by_key)

    check_trace_is_skipped(run_program)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.linear(x)))


@pytest.mark.slow
@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_dropout_and_batch_norm_training_matches_inline(transform, trace):
    def train(call):
        block = Block(nnx.Rngs(0))
        x = jnp.arange(12.0).reshape(3, 4)
        compute_gradient = transform(nnx.value_and_grad(lambda block: (call(block, x) ** 3).sum()))
        return jax.tree.leaves([compute_gradient(block), compute_gradient(block), nnx.state(block)])

    with cachekit.record() as log:
        actual = train(cached_subfunction(Block.__call__, trace=trace))
    assert_same(actual, train(Block.__call__), 1e-3)
    assert log.compiles and not log.fallbacks


def test_nnx_mutation_from_inner_transformation_raises():
    block = Block(nnx.Rngs(0))
    call = cached_subfunction(Block.__call__)
    with pytest.raises(errors.TraceContextError):
        jax.jit(lambda x: call(block, x))(jnp.ones((3, 4)))


def test_new_module_variable_reaches_caller():
    class Recorder(nnx.Module):
        def __call__(self, x):
            self.seen = nnx.Intermediate(x * 2)
            return x + 1

    def run_program(call):
        module = Recorder()
        return call(module, make_ones()), call(module, -make_ones()), jax.tree.leaves(module)

    assert_same(run_program(cached_subfunction(Recorder.__call__)), run_program(Recorder.__call__))


def test_warm_does_not_mutate_arguments():
    subfunction = cached_subfunction(step)
    state = reset()
    subfunction.warm(state, 1.0)
    assert_same(state, reset())
    with cachekit.record() as log:
        subfunction(state, 1.0)
    assert (log.compiles, state.info["steps"]) == (0, 1)


def write_then_read_alias(target, alias):
    jax.debug.print("ran")
    target["n"] += 1
    return alias["n"]


@pytest.mark.parametrize("was_traced", [False, True])
def test_aliased_argument_is_inlined_before_execution(was_traced, capsys):
    shared = {"n": make_ones()}
    subfunction = cached_subfunction(lambda a: write_then_read_alias(a, shared))
    if was_traced:
        assert_same(subfunction({"n": make_ones()}), make_ones())
    with pytest.warns(CachekitWarning, match="changes a in place, which it can also reach"):
        assert_same(subfunction(shared), 2 * make_ones())
    jax.effects_barrier()
    assert capsys.readouterr().out.count("ran") == 1 + was_traced


def test_mutated_argument_in_closure_is_inlined():
    shared = {"inner": {"n": make_ones()}}
    subfunction = cached_subfunction(lambda a: write_then_read_alias(a["inner"], shared["inner"]))
    with pytest.warns(CachekitWarning, match=r"changes a\['inner'\] in place.*another name"):
        assert_same(subfunction(shared), 2 * make_ones())


def test_mutation_with_untracked_alias_raises(monkeypatch):
    monkeypatch.setitem(globals(), "hidden", shared := {"n": make_ones()})
    subfunction = cached_subfunction(
        lambda a: write_then_read_alias(a, globals()["hid" + "DEN".lower()])
    )
    with pytest.raises(CachekitError, match=r"may reach that by another name, as .* uses globals"):
        subfunction(shared)
    assert_same(shared, {"n": make_ones()})


def test_closed_over_lock_is_not_an_alias():
    lock = threading.Lock()

    def increment_under_lock(state):
        with lock:
            state["n"] += 1

    cached_subfunction(increment_under_lock)(value := {"n": make_ones()})
    assert_same(value["n"], 2 * make_ones())


def make_box_class(flatten, unflatten):
    class Box:
        def __init__(self, items):
            self.items = items

    jax.tree_util.register_pytree_node(
        Box, lambda box: (flatten(box.items), None), lambda _, children: Box(unflatten(children))
    )
    return Box


def test_mutation_hidden_by_flattening_reaches_caller():
    def double_first_item(box):
        box.items[0] *= 2

    cached_subfunction(double_first_item)(box := make_box_class(tuple, list)([make_ones()]))
    assert_same(box.items, [2 * make_ones()])
    with pytest.warns(CachekitWarning, match="into its arguments"):
        cached_subfunction(double_first_item)(
            box := make_box_class(tuple, list)(collections.deque([make_ones()]))
        )
    assert_same(list(box.items), [2 * make_ones()])


def test_class_with_lossy_round_trip_keeps_its_structure():
    def increment(box, totals):
        totals["n"] += box.items

    box = make_box_class(lambda x: [x], lambda xs: [xs[0]])(make_ones())
    totals = {"n": make_ones()}
    cached_subfunction(increment)(box, totals)
    assert_same(totals["n"], 2 * make_ones())


def test_mutated_nnx_metadata_reaches_caller():
    variable = nnx.Param(make_ones())
    cached_subfunction(lambda x: x.set_metadata(tag="seen"))(variable)
    assert variable.tag == "seen"
