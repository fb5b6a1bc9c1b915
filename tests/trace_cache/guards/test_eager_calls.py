"""Changes to the values that a function closes over never give a stale result."""

import functools
import operator
import os
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

import cachekit
from cachekit import cached_subfunction
from cachekit._trace_cache.guards import eager_readers
from cachekit._trace_cache.guards.eager_guard import EagerGuard, NamedDependencyGraph

SCALE = 2.0


def scale_by_global(x):
    return x * SCALE


def wrap_in_scan(f):
    return lambda x: jax.lax.scan(lambda c, _: (c, f(c)), x, length=1)[1][0]


NESTINGS = {
    "direct": (lambda f: f, 1),
    "jit": (jax.jit, 1),
    "jit in jit": (lambda f: jax.jit(lambda x: jax.jit(f)(x)), 1),
    "scan": (wrap_in_scan, 1),
    "jit in scan": (
        lambda f: wrap_in_scan(jax.jit(f)),
        2,
    ),  # Here the table is part of the program.
}


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
@pytest.mark.parametrize(("nest", "expected_compiles"), NESTINGS.values(), ids=NESTINGS)
def test_large_tables_that_differ_in_one_element_are_distinguished(
    as_array, nest, expected_compiles
):
    def make_lookup(value):
        table = np.zeros(10_001, np.float32)
        table[5000] = value
        table = as_array(table)
        return cached_subfunction(nest(lambda i: jnp.asarray(table)[i]))

    with cachekit.record() as log:
        assert [make_lookup(value)(5000) for value in (1, 2)] == [1, 2]
    assert log.compiles == expected_compiles


def test_new_closed_over_model_needs_no_compile():
    def apply(seed):
        model = eqx.nn.MLP(3, 2, 8, 2, key=jax.random.key(seed))
        assert_same(cached_subfunction(lambda x: model(x))(jnp.ones(3)), model(jnp.ones(3)))

    with cachekit.record() as log:
        apply(0)
        apply(1)
    assert log.compiles == 1


def test_closed_over_key_change_is_detected():
    for seed in (0, 1):
        key = jax.random.key(seed)
        sample = lambda key=key: jax.random.normal(key, (3,))  # noqa: E731
        assert_same(cached_subfunction(sample)(), sample())


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_in_place_numpy_change_is_detected(size, dtype):
    table = np.ones(size, dtype)
    cached = cached_subfunction(lambda x: (x * table)[1])
    assert cached(1.0) == 1
    table[1] = 5
    assert cached(1.0) == 5


@pytest.mark.parametrize("is_second_traced", [True, False])
def test_another_subfunctions_trace_does_not_hide_an_in_place_change(is_second_traced):
    table = np.ones(3, np.float64)
    first = cached_subfunction(lambda x: (x * table)[1])
    second = cached_subfunction(lambda x: (x + table)[1])
    assert first(1.0) == 1
    assert not is_second_traced or second(1.0) == 2
    table[1] = 5
    assert second(1.0) == 6
    assert first(1.0) == 5


def test_cell_item_attribute_and_global_changes_are_detected(monkeypatch):
    weight = jnp.ones(())
    table = {"a": 1.0}
    settings = types.SimpleNamespace(b=1.0)
    steps = [1.0]

    def fun(x):
        return (
            scale_by_global(x) * weight * table["a"] * table.get("c", 1) * settings.b * sum(steps)
        )

    cached = cached_subfunction(fun)

    def assert_matches_plain():
        assert cached(1.0) == jax.jit(lambda x: cached(x))(1.0) == fun(1.0)

    assert_matches_plain()
    weight = jnp.full((), 3.0)
    assert_matches_plain()
    table["a"] = 5.0
    assert_matches_plain()
    table["c"] = 2.0
    assert_matches_plain()
    settings.b = 7.0
    assert_matches_plain()
    steps.append(1.0)
    assert_matches_plain()
    monkeypatch.setitem(globals(), "SCALE", 11.0)
    assert_matches_plain()


def test_change_to_global_read_by_equinox_module_is_detected(monkeypatch):
    class Model(eqx.Module):
        def __call__(self, x):
            return scale_by_global(x)

    cached = cached_subfunction(Model())
    assert cached(1.0) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert cached(1.0) == 3


def test_write_only_accumulators_cause_no_retrace():
    count = 0
    shapes = []

    @cached_subfunction
    def fun(x, label):
        nonlocal count
        count += 1
        shapes.append(x.shape)
        return x + 1

    for _ in range(3):
        fun(jnp.ones(1), "a")
        fun(jnp.ones(2), "a")
        fun(jnp.ones(2), "b")
    assert count == len(shapes) == 3


def count_traces(call, after_each_call=lambda: None):
    with cachekit.record() as log:
        for _ in range(3):
            call()
            after_each_call()
    return log.traces


def test_unreferenced_attribute_change_causes_no_retrace(monkeypatch):
    class Trainer:
        gain = 2.0
        steps = 0
        losses = ()

        def scale(self, x):
            return x.real * getattr(self, "gain", 1.0)

        def train(self):
            self.steps += 1
            self.losses += (1.0,)
            # `scale` uses "real" only as an attribute name, not as a global.
            monkeypatch.setitem(globals(), "real", self.steps)

    trainer = Trainer()
    cached = cached_subfunction(trainer.scale)
    assert count_traces(lambda: cached(1.0), trainer.train) == 1


def test_large_read_only_arrays_are_not_read(tmp_path, monkeypatch):
    np.save(tmp_path / "data.npy", np.ones(100_000, np.float32))
    mapped = np.load(tmp_path / "data.npy", mmap_mode="r")
    view = np.ones(100_000)
    view.flags.writeable = False
    view = view.reshape(-1, 2)
    cached = cached_subfunction(lambda x: x * len(mapped) * len(view))
    cached(1.0)
    checksummed_arrays = []
    monkeypatch.setattr(eager_readers, "compute_checksum", checksummed_arrays.append)
    assert cached(1.0) == 5e9
    assert not checksummed_arrays


def test_unreferenced_opaque_attribute_causes_no_retrace():
    class Scale(eqx.Module):
        weight: jax.Array

    trainer = types.SimpleNamespace(gain=2.0, batches=(x for x in range(3)))
    cached = cached_subfunction(lambda model: model.weight * trainer.gain)
    with cachekit.record() as log:
        assert [cached(Scale(jnp.ones(()))) for _ in range(3)] == [2, 2, 2]
    assert log.traces == 1


def test_autoreload_updates_the_body(project):
    code = """
        import pathlib
        from IPython.core.interactiveshell import InteractiveShell

        def edit(gain):
            lines = "from cachekit import *", "@cached_subfunction", f"def f(x): return x * {gain}"
            (file := pathlib.Path("physics.py")).write_text(os.linesep.join(lines))
            os.utime(file, (2e9 + gain,) * 2)

        edit(2)
        shell = InteractiveShell.instance()
        for cell in ("%load_ext autoreload", "%autoreload 2", "from physics import f"):
            shell.run_cell(cell)
        result = [shell.run_cell("f(1)").result]
        edit(3)
        result.append(shell.run_cell("f(1)").result)
    """
    assert project.run(code, IPYTHONDIR=project.path).result == [2, 3]


def test_trace_after_undetected_change_is_not_reused_for_old_state():
    box = types.SimpleNamespace(gain=2.0)
    read = operator.attrgetter("gain")  # The code does not name `gain`, so `EagerGuard` misses it.
    cached = cached_subfunction(lambda x: x * read(box), trace="cached")
    assert cached(1.0) == 2
    box.gain = 3.0
    assert cached(jnp.ones(1)) == 3
    box.gain = 2.0
    assert jax.jit(lambda x: cached(x))(jnp.ones(1)) == 2


def test_write_to_file_of_read_only_memmap_is_detected(tmp_path):
    path = tmp_path / "data.npy"
    np.save(path, np.full(100_000, 2, np.float32))
    os.utime(path, (0, 0))
    mapped = np.load(path, mmap_mode="r")
    cached = cached_subfunction(lambda x: x * mapped[-1])
    assert cached(1.0) == 2
    np.load(path, mmap_mode="r+")[-1] = 3
    assert cached(1.0) == 3


class Clock:
    time = 0

    def advance(self, x):
        self.time += 1
        return x * self.time


@pytest.mark.parametrize(
    "make_function",
    [
        lambda: Clock().advance,
        lambda: functools.partial(lambda noise, x: x * noise.normal(), np.random.default_rng(0)),
        lambda: (np.random.seed(0), lambda x: x * np.random.normal())[1],
    ],
    ids=["counter", "generator", "global generator"],
)
def test_function_that_mutates_its_inputs_runs_on_each_call(make_function):
    def run(fun):
        return [fun(jnp.float32(1)) for _ in range(4)]

    assert_same(run(cached_subfunction(make_function())), run(make_function()))


def test_guard_size_is_not_the_product_of_objects_and_names():
    boxes = [types.SimpleNamespace(gain=1.0) for _ in range(100)]
    namespace = {"boxes": boxes}
    reads = ", ".join(f"boxes[0].name{index}" for index in range(300))
    exec(compile(f"def read(): return boxes[1].gain, {reads}", __file__, "exec"), namespace)
    graph = NamedDependencyGraph({"function": namespace["read"]})
    assert 100 <= sum(len(names) for _, names in graph._followed_names_by_node) < 300
    guard = EagerGuard({"function": namespace["read"]})
    boxes[0].unread = 1.0
    assert guard.find_change() is None
    boxes[0].name7 = 1.0
    assert guard.find_change()
