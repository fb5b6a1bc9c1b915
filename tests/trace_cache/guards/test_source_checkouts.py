"""A library in a source checkout is user code: its sets and its modules are tracked."""

import enum
import json
import types

import numpy as np
import pytest

from cachekit._trace_cache.guards import recording
from cachekit._trace_cache.guards.dependency_graph import DependencyGraph
from cachekit._trace_cache.guards.eager_guard import EagerGuard
from cachekit._trace_cache.guards.external_inputs import ADDRESS_ORDER, HASH_SEED
from cachekit._trace_cache.guards.read_set import ReadSet
from cachekit._trace_cache.guards.trace_guard import TraceGuard

SIMULATOR = """
    def step(x):
        for kind in set("jqv"):
            x = x * 2 + ord(kind) + {offset}
        return x

    def step_by_address(x):
        for fun in set([step, abs]):
            x = x + (fun is step)
        return x
"""
JOB = """
    import jax, simulator
    print(float(jax.jit(simulator.step)(1.0)) - simulator.step.__wrapped__(1.0))
    print(float(jax.jit(simulator.step_by_address)(1.0)))
"""


def test_trace_that_iterates_over_strings_is_skipped_until_an_edit(project):
    def count_traces():
        process = project.run_cli(
            *("run", "--json", "--trace", "cached", "--split", "simulator:step"),
            *("--split", "simulator:step_by_address", "job.py"),
            PYTHONPATH=project.path / "checkout",
            PYTHONHASHSEED=None,
        )
        assert process.stdout == "0.0\n2.0\n"
        return json.loads(process.stderr.splitlines()[-1])["traces"]

    project.write("job.py", JOB)
    project.write("checkout/simulator.py", SIMULATOR.format(offset=0))
    assert [count_traces(), count_traces()] == [2, 1]
    project.write("checkout/simulator.py", SIMULATOR.format(offset=1))
    assert count_traces() == 2


class Shape(enum.IntEnum):
    PLANE = 0
    BOX = 1


SHAPES = {Shape.PLANE, Shape.BOX}
CLASSES = {Shape, int}
INDICES = np.arange(3)


def add_to_set(item):
    items = set()
    items.add(item)
    return list(items)


def drain_set(item):
    items = set()
    items.update([item, 1])
    return [items.pop(), items.pop()]


def store_comprehension(rows):
    items = {item for row in rows for item in row if item} if rows else set()
    return list(items)


def store_display(item):
    items = {item, 1}
    return list(items)


@pytest.mark.parametrize(
    ("fun", "depends_on_addresses"),
    [
        (lambda: list(set("ab")), False),
        (lambda: list({"a", "b"}), False),
        (lambda: list({"a", "b", "c"}), False),
        (lambda: list(SHAPES), False),
        (lambda: list(set(zip(INDICES, ["a", "b", "c"], strict=True))), False),
        (lambda: list(set(INDICES) & {Shape.PLANE, Shape.BOX}), False),
        (lambda: store_comprehension([INDICES, "ab"]), False),
        (lambda: store_display("a"), False),
        (lambda: drain_set("a"), False),
        (lambda: add_to_set((1, "a")), False),
        (lambda: hash("a"), False),
        (lambda: list(CLASSES), True),
        (lambda: list({Shape, int}), True),
        (lambda: list({*[Shape, int]}), True),
        (lambda: list({type(item) for item in (1, "a")}), True),
        (lambda: list(frozenset([Shape, int])), True),
        (lambda: list(set(map(type, (1, "a")))), True),
        (lambda: list(set(zip(INDICES, [int, str, float], strict=True))), True),
        (lambda: list(set("a").union([Shape, int])), True),
        (lambda: add_to_set((1, Shape)), True),
        (lambda: store_comprehension([INDICES, [Shape]]), True),
        (lambda: store_display(Shape), True),
        (lambda: drain_set(Shape), True),
        (lambda: hash(Shape), True),
    ],
)
def test_set_depends_on_addresses_unless_hashed_by_content(fun, depends_on_addresses):
    graph = DependencyGraph({"function": fun})
    expected = fun()
    with recording.record_reads() as reads:
        actual = fun()
    inputs = ReadSet.from_recording(reads, graph, False).inputs
    assert actual == expected and HASH_SEED in inputs
    assert (ADDRESS_ORDER in inputs) == depends_on_addresses


@pytest.mark.parametrize("guard_type", [TraceGuard, EagerGuard])
def test_graph_size_is_not_the_product_of_modules_and_names(guard_type):
    modules = [types.ModuleType(f"module{index}") for index in range(100)]
    for module in modules:
        vars(module).update(__file__=np.__file__.replace("numpy", "library"), name0=1.0, other=1.0)
    namespace = {"modules": modules}
    reads = ", ".join(f"modules[0].name{index}" for index in range(300))
    exec(compile(f"def read(): return {reads}", __file__, "exec"), namespace)
    roots = {"function": namespace["read"]}
    nodes = [node for node in DependencyGraph(roots).nodes if node.is_module_variables]
    assert 100 <= sum(len(node.value.names) for node in nodes) < 300
    guard = guard_type(roots)
    modules[5].unread = 1.0
    assert guard.find_change() is None
    del modules[5].other
    modules[5].name7 = 1.0
    assert guard.find_change() == "module5.name7"
