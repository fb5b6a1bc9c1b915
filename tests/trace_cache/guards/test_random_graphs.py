"""A change to one number in a random object graph is detected. `EXAMPLES` sets the count."""

import json
import os

import jax
import pytest
from hypothesis import HealthCheck, given, settings
from trace_cache.guards.graphs import draw_graph, execute_source

import cachekit
from cachekit import cached_subfunction

deterministic_settings = settings(
    max_examples=int(os.environ.get("EXAMPLES", "50")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def run_in_new_trace(f):
    return jax.jit(lambda x: f(x))(1.0)


@pytest.mark.parametrize("call", [lambda f: f(1.0), run_in_new_trace], ids=["eager", "outer"])
@deterministic_settings
@given(draw_graph())
def test_change_is_detected_within_process(call, graph):
    source, change = graph
    variables = execute_source(source)
    plain = variables["f"]
    cached = cached_subfunction(plain)
    before = plain(1.0)
    with cachekit.record() as log:
        assert call(cached) == before
        jax.eval_shape(lambda x: cached(x), 1.0)
        assert log.traces == 1
    exec(change, variables)
    assert call(cached) == plain(1.0) == before + 1


def test_change_is_detected_after_restart(project):
    examples = []
    deterministic_settings(given(draw_graph())(lambda graph: examples.append(graph)))()
    project.write("graphs.json", json.dumps(examples))
    code = """
        from trace_cache.guards.graphs import execute_source
        for source, change in json.load(open("graphs.json")):
            statement = change if os.environ["CHANGE"] == "yes" else ""
            variables = execute_source(source + os.linesep + statement)
            actual = cached_subfunction(variables["f"], trace="cached")(1.0)
            assert actual == variables["f"](1.0), (source, change)
    """
    first, same, changed = (
        project.run(code, CHANGE=change, PYTHONHASHSEED=seed, seconds=500)
        for seed, change in enumerate(["no", "no", "yes"])
    )
    assert first.traces > len(examples) / 2 and changed.traces > len(examples) / 2
    assert same.trace_reasons == []
