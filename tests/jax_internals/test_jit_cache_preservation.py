"""Using cachekit does not invalidate JAX's in-memory caches."""

import jax
import jax.numpy as jnp
import pytest
from helpers import finish

from cachekit import _jax

FEATURE_SCRIPT = """
import jax, jax.numpy as jnp

def update(x):
    traces.append(x)
    return jnp.sin(x)

def on_event(event, *_, **__):
    if event.endswith("backend_compile_duration"):
        compiles.append(event)

def assert_no_recompile(feature):
    compiles.clear()
    jitted(x), x + x
    assert (len(traces), compiles) == (1, []), feature

traces = []
compiles = []
jitted = jax.jit(update)
x = jnp.ones(3)
jax.monitoring.register_event_duration_secs_listener(on_event)
jitted(x), x + x
assert compiles

import cachekit

assert_no_recompile("import")
with cachekit.no_recompiles(allow_first=False):
    assert_no_recompile("no_recompiles")
with cachekit.watch():
    assert_no_recompile("watch")
with cachekit.suggest():
    assert_no_recompile("suggest")
option_sets = {"trace": "always"}, {"trace": "cached"}, {"tile": 2}, {"boundary": "callback"}
for factor, options in enumerate(option_sets):
    inner = cachekit.cached_subfunction(lambda x: jnp.cos(x) * factor, **options)
    assert_no_recompile("the decorator")
    with cachekit.record() as log:
        inner(x), jax.jit(jax.vmap(jax.grad(inner)))(x).block_until_ready()
    assert log.compiles + log.hits and not log.fallbacks
    assert_no_recompile(options)
cachekit.warm(lambda x: inner(x) + 1, x)
assert_no_recompile("warm")
"""
FEATURE_STATEMENTS = {
    "split": "cachekit.split('physics:step'); import physics",
    "info": "cachekit.Cache().info()",
}


def test_first_use_of_each_feature_keeps_jit_caches(project):
    process = finish(project.start_python(project.write("script.py", FEATURE_SCRIPT)))
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("feature", FEATURE_STATEMENTS)
def test_split_and_cache_info_keep_jit_caches(project, feature):
    project.write("physics.py", "def step(x): return x * 2")
    code = (
        FEATURE_SCRIPT.partition('assert_no_recompile("import")')[0]
        + f"{FEATURE_STATEMENTS[feature]}; assert_no_recompile('')"
    )
    process = finish(project.start_python(project.write("script.py", code)))
    assert process.returncode == 0, process.stderr


def test_keys_do_not_depend_on_import_order(project):
    code = """
        import sys, jax, jax.numpy as jnp
        if sys.argv[1] == "late":
            jnp.ones(3) + 1
        import cachekit
        step = cachekit.cached_subfunction(jnp.sin, trace="cached")
        if sys.argv[2] == "pallas":
            assert jax.extend.pallas.GridMapping
        with cachekit.record() as log:
            jax.jit(step)(jnp.ones(3))
        print(log.traces, log.compiles)
    """
    script = project.write("script.py", code)
    import_orders = ("early", ""), ("late", ""), ("late", "pallas")
    outputs = [finish(project.start_python(script, *argv)).stdout for argv in import_orders]
    assert outputs == ["1 1\n", "0 0\n", "0 0\n"]


@pytest.mark.parametrize("call", [lambda f, x: f(x), lambda f, x: f.trace(x), jax.eval_shape])
def test_trace_is_reused_only_under_same_token(call):
    traces = []
    x = jnp.ones(3)
    jitted = jax.jit(lambda x: traces.append(None) or x + 1)
    trace_counts = []
    for token in (None, "a", "a", "b", None, "a"):
        with _jax.isolate_trace_caches("outer"), _jax.isolate_trace_caches(token):
            call(jitted, x)
        trace_counts.append(len(traces))
    call(jitted, x)
    assert [*trace_counts, len(traces)] == [1, 2, 2, 3, 3, 3, 3]


def test_token_is_excluded_from_keys():
    expected = _jax.get_trace_settings(), _jax.list_trace_context_values()
    with _jax.isolate_trace_caches(object()):
        assert (_jax.get_trace_settings(), _jax.list_trace_context_values()) == expected
        restore_settings = _jax.capture_settings()
    traces = []
    jitted = jax.jit(lambda: traces.append(None))
    jitted()
    with restore_settings():
        jitted()
    assert len(traces) == 1
