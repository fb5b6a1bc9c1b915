"""`cachekit run` partitions large programs and hoists their constants, with the same results."""

import json
import random
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from automatic import ignore_known_overhead, run_partitioned
from helpers import assert_same
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from jax.experimental import serialize_executable
from primitive import test_random_programs as programs

import cachekit
from cachekit import _code_origin, _events
from cachekit._passes import call_tree, large_calls, layers, regions, rerolling

LIBRARY = """
import jax, jax.numpy as jnp
def advance(x, iteration_count):
    for i in range(iteration_count):
        x = jnp.sin(x) * 0.9 + 0.01 * i
    return x
def update_position(x): return advance(x, 90)
def update_state(x): return advance(x, 100)
def step(state):
    position = update_position(state["x"])
    return {"x": update_state(position), "position": position, "energy": position.sum()}
def step_with_effect(x):
    jax.debug.callback(CALLS.append, x[0], ordered=True)
    return step({"x": x})["x"]
def step_with_pure_callback(x):
    y = step({"x": x})["x"]
    return y, jax.pure_callback(lambda x: CALLS.append(x) or x, y, y)
class Env:
    def __init__(self, weight): self.weight = weight
    def step(self, state): return (new := step(state)), self.weight * new["energy"]
def unroll(env, state): return jax.lax.scan(lambda s, _: env.step(s), state, length=3)[1]
def step_with_head(x, images, kernel):
    return advance(x, 190), jax.lax.conv(images + x[0], kernel, (1, 1), "SAME").mean()
def step_with_distances(x, points):
    return advance(x, 190), jnp.abs(points[:, None] - points).max()
def step_with_table(state):
    table = state["x"][:, None] * jnp.arange(64.0)
    return {"x": advance(table[:, 1], 190), "table": table}
def record_rows(buffer, x):
    for i in range(100):
        x = advance(x, 1)
        buffer = buffer.at[i].set(x)
    return buffer, x
def compute_loss(x): return jnp.square(advance(x, 190)).mean()
CALLS = []
"""
ENGINE_MODULE = types.ModuleType("engine")
ENGINE_MODULE.__file__ = "/engine.py"
exec(compile(LIBRARY, "/engine.py", "exec"), engine := vars(ENGINE_MODULE))
step = engine["step"]
X = jnp.linspace(0, 1, 2048)
STATE = {"x": X, "position": X, "energy": X.sum()}


@pytest.fixture(autouse=True)
def mark_engine_as_library(monkeypatch):
    """Also ignore repeats, which would replace the loops that make the library's calls large."""

    def find_package_name(file):
        return "engine" if file == "/engine.py" else _code_origin.find_package_name(file)

    monkeypatch.setitem(sys.modules, "engine", ENGINE_MODULE)
    monkeypatch.setattr(rerolling, "CRITERIA", rerolling.CRITERIA._replace(min_instance_count=999))
    monkeypatch.setattr(layers, "CRITERIA", layers.CRITERIA._replace(min_instance_count=999))
    monkeypatch.setattr(call_tree, "find_package_name", find_package_name)


def make_rollout(reward):
    return lambda state: jax.lax.scan(lambda s, _: (s := step(s), reward(s)), state, length=3)[1]


CALLERS = {
    "jit": lambda x: jax.jit(lambda x: step({"x": x})["x"] + 1)(x),
    "scan": lambda x: make_rollout(lambda s: s["energy"])(STATE | {"x": x}),
    "while": lambda x: jax.lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, step({"x": c[1]})["x"]), (0, x)
    ),
    "cond": lambda x: jax.lax.cond(x[1] > 0, lambda x: step({"x": x})["x"], jnp.cos, x),
    "checkpoint": jax.checkpoint(lambda x: step({"x": x})["x"] * 2),
    "vmap": lambda x: jax.vmap(lambda x: step({"x": x})["x"] * 2)(jnp.stack([x, -x])),
    "hijax operation": lambda x: jnp.searchsorted(x, step({"x": x})["x"][0] * 0 + 0.3),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_library_call_is_outlined_at_any_depth(caller):
    outcome = run_partitioned(CALLERS[caller], X)
    assert outcome.callees == ["step"]
    assert_same(outcome.value, jax.jit(CALLERS[caller])(X), 1e-4)


def apply_nnx_jit(function):
    return pytest.importorskip("flax.nnx", exc_type=ImportError).jit(function)


@pytest.mark.parametrize("jit", [eqx.filter_jit, apply_nnx_jit])
def test_library_call_is_outlined_under_equinox_and_nnx_jit(jit):
    assert run_partitioned(lambda x: step({"x": x})["x"] + 1, X, jit=jit).callees == ["step"]


@pytest.mark.parametrize("is_high", [False, True])
def test_callee_is_reused_when_caller_changes_formula_or_field(is_high):
    """JAX eliminates dead code when it lowers a hijax operation."""
    extra = (lambda s: jnp.searchsorted(X, s["x"][0])) if is_high else (lambda s: 0)
    rewards = [
        lambda s: s["x"].sum() + extra(s),
        lambda s: jnp.abs(s["x"]).sum() + extra(s),
        lambda s: s["energy"] + s["position"][3] + extra(s),
    ]
    runs = [run_partitioned(make_rollout(reward), STATE) for reward in rewards]
    assert [(run.callees, run.compiled) for run in runs] == [(["step"], 1), ([], 1), ([], 1)]


def test_callee_is_reused_when_caller_reads_another_result():
    assert run_partitioned(lambda x: step({"x": x})["x"] + 1, X).callees == ["step"]
    assert run_partitioned(lambda x: (s := step({"x": x}))["x"] + s["position"], X).callees == []


def test_new_attribute_value_of_library_object_needs_no_compilation():
    def make_job(weight):
        return lambda state: engine["unroll"](engine["Env"](weight), state) * jnp.float32(2)

    first = run_partitioned(make_job(0.1), STATE)
    second = run_partitioned(make_job(0.3), STATE)
    assert (first.callees, second.callees, second.compiled) == (["step"], [], 0)
    assert_same(second.value, 3 * first.value, 1e-4)


def test_choice_does_not_depend_on_where_the_library_is_installed(monkeypatch):
    installed = run_partitioned(make_rollout(lambda s: s["energy"]), STATE)
    monkeypatch.setattr(call_tree, "find_package_name", _code_origin.find_package_name)
    checkout = run_partitioned(make_rollout(lambda s: s["energy"]), STATE)
    bodies = [[str(eqn.params["call_jaxpr"]) for eqn in run.calls] for run in (installed, checkout)]
    assert bodies[0] and bodies[0] == bodies[1]


def test_nested_jit_of_the_script_is_outlined_unless_it_is_a_loss():
    def simulate(x):
        for i in range(190):
            x = jnp.sin(x) * 0.9 + 0.01 * i
        return x

    assert run_partitioned(lambda x: jax.jit(simulate)(x).sum(), X).callees == ["simulate"]
    assert run_partitioned(lambda x: jax.jit(lambda x: simulate(x).sum())(x) + 1, X).callees == []


def test_loss_in_another_module_is_not_outlined():
    assert run_partitioned(lambda x: engine["compute_loss"](x) * 2, X).callees == []


@pytest.mark.parametrize(
    ("name", "shapes", "primitive_name"),
    [
        ("step_with_head", [(1, 16, 32, 32), (16, 16, 7, 7)], "conv_general_dilated"),
        ("step_with_distances", [(4000,)], "reduce_max"),
    ],
)
def test_expensive_unused_result_is_not_computed(name, shapes, primitive_name):
    outcome = run_partitioned(lambda *args: engine[name](*args)[0] + 1, X, *map(jnp.ones, shapes))
    assert outcome.callees == [name]
    assert primitive_name not in [eqn.primitive.name for eqn in outcome.eqns]


def test_large_field_that_the_loop_never_reads_is_not_returned():
    def simulate(x):
        state = {"x": x, "table": jnp.zeros((x.size, 64))}
        return jax.lax.fori_loop(0, 3, lambda _, s: engine["step_with_table"](s), state)["x"] + 1

    outcome = run_partitioned(simulate, X)
    (call,) = outcome.calls
    assert max(var.aval.size for var in call.outvars) == X.size
    assert_same(outcome.value, jax.jit(simulate)(X), 1e-4)


def test_in_place_update_of_a_large_buffer_is_not_outlined():
    def simulate(buffer, x):
        return engine["record_rows"](buffer, x + 1)

    assert run_partitioned(simulate, jnp.zeros((5000, 2048)), X).callees == []


def test_region_is_not_outlined_if_the_caller_shares_its_work():
    outcome = run_partitioned(lambda x: step({"x": x})["x"] + step({"x": x})["position"], X)
    assert outcome.callees == []


def test_region_with_little_work_is_not_outlined():
    state = jax.tree.map(lambda x: x[:1] if x.ndim else x, STATE)

    def run_small_steps(state):
        return jax.lax.scan(lambda state, _: (step(state), 0), state, length=999)[0]["x"] + 1

    assert run_partitioned(run_small_steps, state).callees == []


def test_small_program_keeps_static_constants_and_exact_disables_partitioning():
    assert [run_partitioned(lambda x, c=c: x * c, X).compiled for c in (0.1, 0.2)] == [1, 1]
    outcome = run_partitioned(CALLERS["scan"], X, exact=True)
    assert outcome.callees == []
    np.testing.assert_array_equal(outcome.value, jax.jit(CALLERS["scan"])(X))


def test_deduplicated_constants_can_diverge():
    def make_job(numbers):
        return lambda x: [x * c for c in numbers]

    for numbers in ([0.5] * 120, [0.25] * 120, [0.5, 0.25] * 60):
        outcome = run_partitioned(make_job(numbers), 1.0)
        assert (outcome.value, outcome.compiled) == (numbers, numbers[1:3] != [0.25, 0.25])


def test_effects_keep_their_order_and_dead_callbacks_do_not_run():
    calls = engine["CALLS"]
    calls.clear()
    outcome = run_partitioned(
        lambda x: engine["step_with_effect"](engine["step_with_effect"](x) * 0 + 5), X
    )
    jax.effects_barrier()
    assert (outcome.callees, calls) == (["step"], [0, 5])
    calls.clear()
    assert run_partitioned(lambda x: engine["step_with_pure_callback"](x)[0] + 1, X).callees
    assert not calls


def test_partitioned_program_donates_arguments():
    x = X + 0
    assert run_partitioned(CALLERS["jit"], x, donate_argnums=0).callees == ["step"]
    assert x.is_deleted()


def test_explicitly_lowered_program_is_serializable():
    with cachekit.enable(exact=False), cachekit.record() as log:
        serialized = serialize_executable.serialize(jax.jit(CALLERS["jit"]).lower(X).compile())
    assert not log.events
    # The aval of a deserialized executable's result differs from that of a jit's, in plain JAX too.
    actual = np.asarray(serialize_executable.deserialize_and_load(*serialized)(X))
    assert_same(actual, CALLERS["jit"](X), 1e-4)


SCRIPT = """
    import sys, jax, jax.numpy as jnp, numpy as np
    def block(w, x):
        for _ in range(10):
            x = jnp.tanh(x @ w) * 0.5 + x * 0.25
        return -x
    def apply_blocks(w, x):
        for i in range(20):
            x = block(w[i], x)
        return x * float(sys.argv[1])
    w = [np.eye(256, dtype="f") / 3] * 20
    x = np.ones((8, 256), "f")
    if jax.device_count() > 1:
        x = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")))
    print(np.asarray(jax.jit(apply_blocks)(w, x)).tobytes()[:8].hex())
"""


def run_and_summarize(project, *argv, **env):
    project.write("train.py", SCRIPT)
    process = project.run_cli("run", "--json", *argv, **env)
    return json.loads(process.stderr.splitlines()[-1]) | {"stdout": process.stdout}


def test_run_is_bitwise_equal_on_cold_and_warm_cache(project, tmp_path):
    project.write("train.py", SCRIPT)
    project.run_cli("warm", "train.py", 0.3)
    warm = run_and_summarize(project, "train.py", 0.7)
    cold = run_and_summarize(project, "train.py", 0.7, CACHEKIT_DIR=tmp_path / "other")
    assert (warm["compiles"], warm["jax_compiles"], cold["compiles"]) == (0, 0, 1)
    assert warm["stdout"] == cold["stdout"]


def test_outlined_region_is_prefetched(project):
    prelude = """
    import jax
    from cachekit._compiler import prefetch
    prefetch.MIN_FILE_BYTES = 0
    jax.jit(abs)(1)
    print([bool(item.executable.result()) for item in prefetch._prefetches.values()][:1])
    """
    project.write("train.py", prelude + SCRIPT)
    runs = [project.run_cli("run", "train.py", 0.3).stdout.split()[0] for _ in range(2)]
    assert runs == ["[]", "[True]"]


def test_exact_in_pyproject_disables_partitioning(project):
    project.write("pyproject.toml", "[tool.cachekit]\nexact = true")
    assert run_and_summarize(project, "train.py", 0.7)["compiles"] == 0


def test_sharded_program_is_hoisted_and_reported_as_not_split(project):
    first, second = (
        run_and_summarize(project, "train.py", scale, JAX_NUM_CPU_DEVICES=2) for scale in (0.3, 0.7)
    )
    assert first["not_split"] == ["the compiler shards it over several devices"]
    assert (first["compiles"], second["jax_compiles"]) == (0, 0)


def test_summary_suggests_cached_trace_for_slow_tracing(project):
    slow_script = SCRIPT.replace(
        "def apply_blocks(w, x):", "def apply_blocks(w, x):\n        __import__('time').sleep(3)"
    )
    project.write("train.py", slow_script)
    stderr = project.run_cli("run", "train.py", 0.3).stderr
    assert "cachekit run --split train:block --trace cached train.py 0.3" in stderr
    assert "--split names none" in project.run_cli("run", "--trace", "cached", "train.py", 1).stderr


@pytest.mark.slow
@pytest.mark.timeout(60 * programs.EXAMPLES)
@seed(36)
@settings(
    max_examples=2 * programs.EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
)
@given(programs.steps, programs.value_indices, programs.stacks, st.integers(0, 1000))
def test_random_partitions_match_jax(monkeypatch, steps, output_index, stack, region_seed):
    def propose_random_calls(roots, calling_modules):
        call_by_jaxpr = {call.jaxpr: call for call in call_tree.iter_calls(roots)}
        generator = random.Random(region_seed)
        for jaxpr, call in call_by_jaxpr.items():
            bounds = sorted(generator.choices(range(len(jaxpr.eqns) + 1), k=4))
            for start, stop in bounds[:2], bounds[2:]:
                node = call_tree.CallTreeNode(call.code, jaxpr, start, stop, 1, False, None)
                if start < stop and regions.can_outline(jaxpr, node.bounds):
                    yield large_calls.ProposedCall(node, generator.random() < 0.5)

    monkeypatch.setattr(large_calls, "propose_calls", propose_random_calls)
    monkeypatch.setattr(large_calls, "MIN_REGION_EQUATIONS", 1)
    monkeypatch.setattr("cachekit._dispatch.auto_partitioning._MIN_OPERATIONS", 0)
    monkeypatch.setattr("cachekit._passes.partitioning.MIN_EQUATION_COUNT", 0)
    ignore_known_overhead(monkeypatch)
    args = jnp.array([0.1, -0.7, 0.4]), jnp.array([0.9, 0.3, -0.2])
    function = programs.build_program(steps, output_index, stack, lambda function: function)
    events = []
    expected = function(*args)
    with _events.register_listener(events.append):
        assert_same(run_partitioned(function, *args).value, expected, 1e-3)
    assert any(isinstance(event, _events.ProgramTraced) for event in events)
    jax.clear_caches()


def test_program_with_a_closed_over_ref_is_split():
    call_count = jax.new_ref(jnp.zeros(2))

    def count_and_step(state):
        call_count[...] += 1
        return step(state)["x"]

    outcome = run_partitioned(count_and_step, STATE)
    assert outcome.log.compiles == 1 and call_count[0] == 1
    assert_same(outcome.value, jax.jit(step)(STATE)["x"], 1e-4)
