"""A value that leaks through a side effect reaches the caller, and each effect happens once."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import queue
import random
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from flax import nnx
from helpers import assert_same, by_name
from numpyro.infer.util import log_density

import cachekit
from cachekit import CachekitError, CachekitWarning, cached_subfunction

X = jnp.arange(3.0) + 1
parametrize_wrap = pytest.mark.parametrize(
    "wrap", [cached_subfunction, by_name], ids=["decorator", "by name"]
)
LAST_VALUE = None


# Each of these factories returns a pair of functions: one stores a value, and one reads it back.
def make_list_store():
    items = []
    return lambda y: items.append(y), lambda: sum(items)


def make_global_store():
    def put(y):
        global LAST_VALUE
        LAST_VALUE = y

    return put, lambda: LAST_VALUE


def make_cell_store():
    last = None

    def put(y):
        nonlocal last
        last = y

    return put, lambda: last


def make_class_store():
    class Store:
        pass

    return lambda y: setattr(Store, "last", y), lambda: Store.last


def make_context_variable_store():
    variable = contextvars.ContextVar("last")
    return lambda y: variable.set(y), variable.get


def make_thread_local_store():
    local = threading.local()
    return lambda y: setattr(local, "last", y), lambda: local.last


def make_nested_store():
    items = collections.deque()
    root = types.SimpleNamespace(next=[{"queue": (items,)}])

    def put(y):
        root.next[0]["queue"][0].append(("name", types.SimpleNamespace(get=lambda: y)))

    return put, lambda: sum(item.get() for _, item in items)


def make_partial_store():
    items = []
    return lambda y: items.append(functools.partial(jnp.negative, y)), lambda: items[-1]()


def make_nnx_variable_store():
    items = []

    def get():
        items[-1][...] += 1  # The variable must belong to the caller's trace.
        return items[-1][...]

    return lambda y: items.append(nnx.Variable(y)), get


def make_functools_cache_store():
    table = functools.cache(lambda: jnp.arange(3.0) * 2)
    return lambda y: table(), table


STORE_FACTORIES = [
    *(
        make_list_store,
        make_global_store,
        make_cell_store,
        make_class_store,
        make_context_variable_store,
        make_thread_local_store,
        make_nested_store,
    ),
    *(make_partial_store, make_nnx_variable_store, make_functools_cache_store),
]


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize("make_store", STORE_FACTORIES)
@parametrize_wrap
@pytest.mark.filterwarnings("ignore:.*traced in every process")
def test_leaked_tracer_reaches_caller(make_store, wrap, trace, capsys):
    def run_program(wrap):
        put, get = make_store()
        counter = itertools.count(1)

        def apply_layer(x):
            print("ran")  # Neither this nor the counter can be rolled back.
            put(x**2)
            return x * next(counter)

        f = wrap(apply_layer)
        return jax.jit(jax.grad(lambda x: (f(f(x)) * get()).sum()))(X), capsys.readouterr().out

    with pytest.warns(CachekitWarning, match="inlined"):
        assert_same(run_program(functools.partial(wrap, trace=trace)), run_program(lambda f: f))


@parametrize_wrap
def test_leaked_argument_is_callers_original(wrap):
    history = []

    def step(state):
        state["x"] *= 2
        history.append(state)
        return state

    def run_caller(x):
        state = {"x": x}
        assert f(state) is state is history[0]
        return state["x"]

    f = wrap(step)
    with pytest.warns(CachekitWarning, match="history"):
        assert_same(jax.jit(run_caller)(X), X * 2)


def test_stored_and_returned_object_keeps_its_identity():
    created_objects = []
    f = cached_subfunction(lambda x: (created_objects.append({}), created_objects[-1], x * 2))
    with pytest.warns(CachekitWarning, match="also stores elsewhere"):
        assert f(X)[1] is created_objects[0]


@parametrize_wrap
def test_numpyro_handlers_match_inline(wrap):
    def run_program(wrap):
        @wrap
        def sample_with_penalty(x):
            numpyro.factor("penalty", -(x**2).sum())
            return x * numpyro.sample("z", numpyro.distributions.Normal())

        def run_model(x):
            numpyro.sample("y", numpyro.distributions.Normal(sample_with_penalty(x), 1.0), obs=x)

        seeded = numpyro.handlers.seed(run_model, 0)
        return jax.jit(jax.grad(lambda x: log_density(seeded, (x,), {}, {})[0]))(X)

    with pytest.warns(CachekitWarning, match="numpyro"):
        assert_same(run_program(wrap), run_program(lambda f: f))


@parametrize_wrap
def test_mutated_non_pytree_key_sequence_matches_inline(wrap):
    class KeySequence:
        def next(self):
            self.key, key = jax.random.split(self.key)
            return key

    def run_program(wrap, key):
        f = wrap(lambda keys, x: x + jax.random.normal(keys.next()))
        keys = KeySequence()
        keys.key = key
        return f(keys, f(keys, X))

    run = jax.jit(run_program, static_argnums=0)
    with pytest.warns(
        CachekitWarning, match="changes keys in place, and a KeySequence is not a pytree"
    ):
        assert_same(run(wrap, jax.random.key(0)), run(lambda f: f, jax.random.key(0)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class StaticBox:
    value: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize(
    ("wrap_value", "unwrap_value"),
    [
        (lambda y: lambda: y, lambda x: x()),
        (StaticBox, lambda x: x.value),
        (lambda y: lambda y=y: y, lambda x: x()),
    ],
    ids=["closure", "static data", "default"],
)
def test_tracer_hidden_in_result_is_inlined_in_one_run(wrap_value, unwrap_value):
    calls = []
    f = cached_subfunction(lambda x: (calls.append(1), wrap_value(x * 2))[1])
    with pytest.warns(CachekitWarning, match="it returns"):
        assert_same(jax.jit(lambda x: unwrap_value(f(x)))(X), X * 2)
    assert calls == [1]


def test_result_that_cannot_be_patched_is_computed_again():
    f = cached_subfunction(lambda x: iter([x * 2]))
    with pytest.warns(CachekitWarning, match="it returns"):
        assert_same(jax.jit(lambda x: next(f(x)))(X), X * 2)


def test_undetected_leak_raises_on_use(monkeypatch):
    monkeypatch.setitem(sys.modules, "elsewhere", module := types.ModuleType("elsewhere"))

    def leak_tracer(x):
        __import__("elsewhere").last = x * 2

    f = cached_subfunction(leak_tracer)
    with pytest.raises(jax.errors.UnexpectedTracerError, match="leak_tracer"):
        jax.jit(lambda x: (f(x), module.last + 1)[1])(X)


def test_leak_is_inlined_under_checking_leaks():
    put, get = make_list_store()
    f = cached_subfunction(lambda x: put(x * 2))
    with jax.checking_leaks(), pytest.warns(CachekitWarning, match="items"):
        f(X)
    assert_same(get(), X * 2)


def test_warm_and_strict_mode_roll_back_leaks(monkeypatch):
    items = []
    f = cached_subfunction(lambda x: items.append(x * 2))
    with pytest.warns(CachekitWarning):
        f.warm(X)
    monkeypatch.setenv("CACHEKIT_STRICT", "1")
    with pytest.raises(CachekitError, match="items"):
        f(X)
    assert items == []


def make_branching_caller(effect):
    """Return a caller whose named callee runs `effect`, and then cannot be traced alone."""

    def step(x, flag):
        effect()
        return x * 2 if flag else x

    f = by_name(step)
    flag = jnp.bool_(True)
    return jax.jit(lambda x: f(x, flag))


def test_trace_without_effects_runs_again_inline():
    with pytest.warns(CachekitWarning, match="raises TracerBoolConversionError"):
        assert_same(make_branching_caller(time.time)(X), X * 2)


def count_lines(path):
    return len(path.read_text().splitlines())


def count_random_draws(generator):
    reference = random.Random(0)
    return [reference.random() for _ in range(3)].index(generator.random())


def append_line(path):
    with open(path, "a") as file:
        file.write("line\n")


# Each value has three functions: one creates a state, one mutates it, and one counts the mutations.
EFFECTS = {
    "iterator": (lambda _: iter(range(9)), next, next),
    "generator": (lambda _: (x for x in range(9)), next, next),
    "list": (lambda _: [], lambda log: log.append("step"), len),
    "array": (lambda _: np.zeros(1), lambda counts: counts.__iadd__(1), np.sum),
    "queue": (lambda _: queue.Queue(), lambda items: items.put(0), queue.Queue.qsize),
    "file": (
        lambda directory: str(directory / "log"),
        append_line,
        lambda path: count_lines(Path(path)),
    ),
    "random": (
        lambda _: random.Random(0),
        random.Random.random,
        count_random_draws,
    ),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_trace_with_an_effect_is_neither_repeated_nor_rolled_back(name, tmp_path):
    make_state, change_state, count_changes = EFFECTS[name]
    state = make_state(tmp_path)
    with pytest.raises(
        CachekitError, match=r"TracerBoolConversionError.*second time.*Drop its name"
    ):
        make_branching_caller(lambda: change_state(state))(X)
    assert count_changes(state) == 1


def test_output_is_not_repeated(capsys, caplog):
    for effect in (lambda: print("ran"), lambda: logging.getLogger("mine").error("ran")):
        with pytest.raises(CachekitError, match=r"builtins\.print|logger 'mine'"):
            make_branching_caller(effect)(X)
    assert (capsys.readouterr().out, caplog.messages) == ("ran\n", ["ran"])


@parametrize_wrap
def test_error_after_an_effect_is_raised_by_the_only_run(wrap):
    factors = iter([2.0, 3.0])

    def step(state):
        state["x"] *= next(factors)
        raise KeyError("mine")

    def run_caller(x):
        with pytest.raises(KeyError, match="mine"):
            wrap(step)(state := {"x": x})
        return state["x"]

    with pytest.warns(CachekitWarning, match="raises KeyError"):
        assert_same(jax.jit(run_caller)(X), X * 2)
    assert list(factors) == [3.0]


def test_write_of_another_thread_is_not_rolled_back():
    progress = {"row_count": 0}

    def leak_and_wait():
        progress["last"] = jnp.ones(1) + 1
        writer = threading.Thread(target=progress.update, kwargs={"row_count": 100})
        writer.start()
        writer.join()

    with pytest.raises(CachekitError, match="progress"):
        make_branching_caller(leak_and_wait)(X)
    assert progress["row_count"] == 100


def test_threads_trace_concurrently_without_heap_scan(monkeypatch):
    """A heap scan references the tuples that other threads are building, which breaks them."""
    for name in ("get_objects", "get_referrers"):
        monkeypatch.delattr(gc, name)

    def trace(scale):
        f = cached_subfunction(lambda x: jax.nn.relu(x) * scale)
        return jax.eval_shape(jax.grad(lambda x: f(x).sum()), X).shape

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(trace, range(8))) == {X.shape}


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.filterwarnings("ignore:.*traced in every process")
def test_unread_effect_of_named_function_happens_on_each_call(trace):
    for _ in range(2):
        log = []
        count = 0

        def step(x):
            nonlocal count
            count += 1
            log.append("step")  # noqa: B023
            return x * 2

        f = by_name(step, trace=trace)
        with cachekit.record() as events:
            jax.jit(lambda x: f(f(x)))(X)  # noqa: B023
        assert (log, count, events.fallbacks) == (["step"] * 2, 2, 0)


@parametrize_wrap
def test_falsy_exception_after_a_mutation_is_raised(wrap):
    class EmptyError(Exception):
        def __len__(self):
            return 0

    def step(state):
        state["x"] *= 2
        raise EmptyError

    with pytest.warns(CachekitWarning, match="raises EmptyError"), pytest.raises(EmptyError):
        jax.jit(lambda x: wrap(step)({"x": x}))(X)


@parametrize_wrap
def test_mutation_before_error_reaches_caller(wrap):
    def step(state):
        state["x"] *= 2
        raise KeyError("mine")

    def run_caller(x):
        with pytest.raises(KeyError, match="mine"):
            wrap(step)(state := {"x": x})
        return state["x"]

    with pytest.warns(CachekitWarning, match="raises KeyError"):
        assert_same(jax.jit(run_caller)(X), X * 2)
