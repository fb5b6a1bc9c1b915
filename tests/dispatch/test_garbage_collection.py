"""While caching is enabled, JAX traces and lowers without collections of older generations."""

import gc
import itertools
import weakref

import jax
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import cachekit
from cachekit import _gc


class Cycle:
    def __init__(self):
        self.reference = self


@pytest.fixture(autouse=True)
def collector_state(monkeypatch):
    monkeypatch.setattr(_gc, "_get_peak_memory", lambda: 100)
    thresholds, callbacks = gc.get_threshold(), gc.callbacks[:]
    gc.set_threshold(100, 10, 10)
    with cachekit.enable():
        yield
    gc.enable()
    gc.set_threshold(*thresholds)
    assert gc.callbacks == callbacks


def count_old_collections():
    """Return how often the allocation of many live objects collects an older generation."""
    initial_count = sum(stats["collections"] for stats in gc.get_stats()[1:])
    _ = [[] for _ in range(5000)]
    return sum(stats["collections"] for stats in gc.get_stats()[1:]) - initial_count


def run_while_tracing(action):
    results = []
    jax.jit(lambda: results.append(action())).trace()
    return results[0]


def test_old_generations_are_skipped_only_while_tracing_and_lowering():
    counts = []
    probe_p = Primitive("probe")
    probe_p.def_abstract_eval(lambda x: counts.append(count_old_collections()) or x)
    mlir.register_lowering(probe_p, lambda _, x: counts.append(count_old_collections()) or [x])
    assert jax.jit(probe_p.bind)(1.0) == 1.0
    assert len(counts) >= 2 and not any(counts)
    assert count_old_collections() > 0


def test_short_lived_cycle_is_freed_while_tracing():
    def is_cycle_freed():
        reference = weakref.ref(Cycle())
        count_old_collections()
        return reference() is None

    assert run_while_tracing(is_cycle_freed)


@pytest.mark.parametrize(("growth", "expected_counts"), [(1.1, {3, 4, 5}), (1.0015, {1})])
def test_old_generations_are_collected_as_peak_memory_grows(monkeypatch, growth, expected_counts):
    gc.collect()
    sizes = (growth**exponent for exponent in itertools.count())
    monkeypatch.setattr(_gc, "_get_peak_memory", lambda: next(sizes))
    assert run_while_tracing(count_old_collections) in expected_counts
    assert gc.get_threshold() == (100, 10, 10)


def test_thresholds_are_restored_after_an_exception():
    with pytest.raises(ZeroDivisionError):
        run_while_tracing(lambda: 1 / 0)
    assert gc.get_threshold() == (100, 10, 10)


def test_settings_of_the_traced_function_are_kept():
    run_while_tracing(gc.disable)
    run_while_tracing(lambda: None)
    assert not gc.isenabled()
    run_while_tracing(gc.enable)
    run_while_tracing(lambda: gc.set_threshold(500))
    assert gc.isenabled() and gc.get_threshold() == (500, 10, 10)
