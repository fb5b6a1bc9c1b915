"""With `trace="cached"` a new process skips tracing, unless the trace is uncacheable."""

import collections
import ctypes
import dataclasses
import operator
import os
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from primitive.test_transformations import PROGRAMS, TRANSFORMATIONS, apply_smooth_ops
from skipping import cached, check_trace_is_skipped

import cachekit
from cachekit import Cache, cached_subfunction


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_trace_is_skipped_under_transformation(name):
    check_trace_is_skipped(lambda wrap: TRANSFORMATIONS[name](wrap(apply_smooth_ops)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_trace_is_skipped_for_program(name):
    check_trace_is_skipped(PROGRAMS[name], "closed-over tracer" in name)


def test_stored_trace_restores_user_defined_result_types():
    Pair = collections.namedtuple("Pair", "a b")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        x: jax.Array
        transform: object = dataclasses.field(metadata={"static": True})

    class Module(eqx.Module):
        x: jax.Array
        size: int = eqx.field(static=True)

    key = jax.random.key(3)
    table = np.arange(3.0)

    def add_noise(state):
        noise = jax.random.normal(key, (3,)) * table
        return Pair(
            State(state.transform(noise), state.transform),
            {"m": Module(noise, 3), "n": (None, "hi")},
        )

    state = State(jnp.ones(3), lambda x: x * 3)
    check_trace_is_skipped(lambda wrap: wrap(add_noise)(state))
    check_trace_is_skipped(
        lambda wrap: jax.grad(lambda x: wrap(lambda x: (x * table).sum())(x))(state.x)
    )


LOCK = threading.Lock()
GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("fun", "reason"),
    [
        (lambda x: x * (not LOCK.locked()), "LOCK holds a lock"),
        (lambda x: x + 0 * GENERATOR.random(), "random number generator"),
        (lambda x: x * eval("2"), "uses eval"),
        (lambda x: jax.debug.callback([].append, x) or x, "holds a list"),
        (lambda x: x + np.ones(5 << 20, np.float32), "more than 16 MiB"),
    ],
)
def test_uncacheable_function_is_traced_with_reason(fun, reason):
    log = check_trace_is_skipped(lambda wrap: wrap(fun)(jnp.float32(1)), traces=True)
    assert log.traces == 1 and reason in log.events[0].reason
    assert reason in "".join(map(str, Cache().explain()))
    assert reason in str(cached(fun).explain(jnp.float32(1)))


def test_uncacheable_argument_is_named_in_one_warning():
    subfunction = cached(lambda x, options: x * 2)
    with pytest.warns(cachekit.CachekitWarning) as warnings:
        for size in (1, 2):
            subfunction(jnp.ones(size), {"gain": 2, "guard": LOCK})
    (warning,) = warnings
    assert "its argument options['guard'] holds a lock" in str(warning.message)


def test_uncacheable_trace_is_only_logged_under_environment_variable(monkeypatch):
    monkeypatch.setenv("CACHEKIT_TRACE", "cached")
    with cachekit.record() as log:
        cached_subfunction(lambda x: x * eval("2"))(1.0)
    assert [event.kind for event in log.events] == ["trace", "compile"]
    assert "uses eval" in log.events[0].reason


def test_call_after_explain_stores_its_trace():
    subfunction = cached(apply_smooth_ops)
    subfunction.explain(jnp.ones(3))
    subfunction(jnp.ones(3))
    with cachekit.record() as log:
        cached(apply_smooth_ops)(jnp.ones(3))
    assert log.traces == 0


def test_checkpoint_policy_is_in_key():
    policies = jax.checkpoint_policies
    x = jnp.eye(3)

    def count_residuals_and_pull_back(wrap, policy):
        f = jax.checkpoint(wrap(lambda x: jnp.sin(jnp.sin(x @ x) @ x)), policy=policy)
        pull_back = jax.vjp(f, x)[1]
        return len(jax.tree.leaves(pull_back)), pull_back(x)

    for policy in [
        None,
        policies.dots_saveable,
        policies.everything_saveable,
        lambda *_, **__: True,
    ] * 2:
        assert_same(
            count_residuals_and_pull_back(cached, policy),
            count_residuals_and_pull_back(cached_subfunction, policy),
        )


def test_call_outside_dependency_graph_is_detected():
    hidden_function = cachekit.__dict__["_hidden"] = lambda x: x * 2
    try:
        fun = lambda x: vars(cachekit)["_hid" + str.lower("DEN")](x)  # noqa: E731
        log = check_trace_is_skipped(lambda wrap: wrap(fun)(jnp.float32(1)), traces=True)
    finally:
        del cachekit._hidden
    assert (
        f":{hidden_function.__code__.co_firstlineno}), which it does not refer to"
        in log.events[0].reason
    )


def test_missing_variant_is_traced_with_settings_of_its_call():
    def square_matrix(x):
        return x @ x

    x = jnp.ones((2, 2))

    def call_with_high_precision(x):
        with jax.default_matmul_precision("highest"):
            return cached(square_matrix)(x)

    jax.eval_shape(call_with_high_precision, x)
    with cachekit.record() as log:
        assert_same(jax.jit(lambda x: call_with_high_precision(x))(x), square_matrix(x))
    assert [event.reason for event in log.events if event.kind == "trace"] == [
        "a variant is not stored"
    ]


def test_deleted_program_is_recompiled(project):
    code = "result = jax.grad(cached_subfunction(jnp.sin))(0.0)"
    project.run(code, CACHEKIT_TRACE="cached")
    for item in Cache().ls():
        if item.kind == "program":
            (project.path / item.path).unlink()
    rerun = project.run(code, CACHEKIT_TRACE="cached")
    assert (rerun.result, rerun.traces, rerun.compiles) == (1, 1, 2)


def test_changed_source_with_same_jaxpr_hits(project):
    def run(gain):
        return project.run(
            f"G = {gain}; cached_subfunction(lambda x: x * abs(G), trace='cached')(1)"
        )

    run(2)
    rerun = run(-2)
    assert (rerun.trace_reasons, rerun.hits, rerun.compiles) == (["value G: 2 -> -2"], 1, 0)


def test_notebook_cell_is_retraced_only_after_edit(project):
    def run(cell_number, gain):
        cell = "\n" * cell_number + f"def step(x): return x * {gain}"
        code = f"exec(compile({cell!r}, '<ipython-input-{cell_number}>', 'exec'))"
        report = project.run(code, "result = cached_subfunction(step, trace='cached')(1)")
        return report.result, report.traces

    assert [run(1, 2), run(5, 2), run(6, 3)] == [(2, 1), (2, 0), (3, 1)]


def test_verify_detects_untracked_dependency(monkeypatch):
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_char_p
    monkeypatch.setattr(np, "getenv", libc.getenv, raising=False)
    read_gain = operator.methodcaller("getenv", b"NATIVE_GAIN_OF_A_TEST")

    def call(gain):
        os.putenv("NATIVE_GAIN_OF_A_TEST", gain)
        return cached(lambda x: x * float(read_gain(np)))(1.0)

    assert call("2") == 2
    monkeypatch.setenv("CACHEKIT_VERIFY", "1")
    assert call("2") == 2
    with pytest.raises(cachekit.CachekitError, match="depends_on"):
        call("3")
    assert call("3") == 3


def test_invalid_trace_option_raises(monkeypatch):
    with pytest.raises(ValueError, match="'never'"):
        cached_subfunction(jnp.sin, trace="never")
    monkeypatch.setenv("CACHEKIT_TRACE", "sometimes")
    with pytest.raises(cachekit.CachekitError, match=r"CACHEKIT_TRACE.*'sometimes'"):
        cached_subfunction(jnp.sin)(1.0)


def test_trace_is_skipped_for_gradient_of_inner_scan():
    def sum_scan_outputs(x):
        return jax.lax.scan(lambda c, y: (jnp.sin(c * y), c), x[0], x)[1].sum()

    check_trace_is_skipped(lambda wrap: jax.grad(wrap(sum_scan_outputs))(jnp.linspace(0.1, 1, 4)))


def test_closed_over_weak_scalar_stays_weak():
    step = jnp.asarray(0.01)
    check_trace_is_skipped(
        lambda wrap: wrap(lambda x: (x + 1, step))(1.0)[1] * jnp.ones(2, jnp.bfloat16)
    )


def test_custom_vjp_logs_are_returned():
    triple = jax.custom_vjp(lambda x: 3 * x)
    triple.defvjp_with_logs(lambda x: (3 * x, None), lambda _, g: ((3 * g,), {"seen": g}))

    def run_program(wrap):
        inner = wrap(lambda x: triple(x))
        return jax.vjp(jax.jit(lambda x: inner(x)), jnp.float32(1))[1].with_logs(jnp.float32(2))

    assert run_program(cached)[1] == {"seen": 2}
    check_trace_is_skipped(run_program)


def test_method_order_does_not_affect_result_class(project):
    definitions = """
        import typing
        class State(typing.NamedTuple): x: jax.Array
        class Observation(typing.NamedTuple): x: jax.Array
    """
    methods = ["def step(_, x): return State(x)", "def look(_, x): return Observation(x)"]
    call = "result = type(cached_subfunction(Sim().step, trace='cached')(1.0)).__name__"
    for first, second in (methods, methods[::-1]):
        assert project.run(definitions, f"class Sim:\n {first}\n {second}", call).result == "State"


def test_trace_with_stale_array_copy_is_not_stored():
    def call(table):
        return cached(lambda x: (x * table)[0])(1.0)

    table = np.full(3, 2.0)
    (jitted := jax.jit(lambda x: x * table))(1.0)
    table[:] = 3
    with pytest.warns(cachekit.CachekitWarning, match="changed in place"):
        assert call(table) == (jnp.float32(1) * table)[0]
    assert call(table.copy()) == 3
    del jitted


def test_trace_that_mutates_its_dependency_is_not_stored():
    def run_program(wrap):
        gains = [3.0, 2.0]
        return wrap(lambda x: x * gains.pop())(jnp.float32(1)), gains

    assert (
        "changed while it was traced"
        in check_trace_is_skipped(run_program, traces=True).events[0].reason
    )


def test_nnx_trace_is_skipped_after_unrelated_class_edit(project):
    def run(edit):
        return project.run(f"""
            from flax import nnx
            class Loss(nnx.Module):
                def __call__(self, y): return y.sum() * {edit}
            layer = cached_subfunction(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), trace="cached")
            jax.jit(lambda x: Loss()(layer(x)))(jnp.ones(2))
        """)

    assert [run(1).traces, run(2).traces] == [1, 0]


def test_rule_changed_between_call_and_derivative_is_used():
    gains = [2.0]
    scaled = jax.custom_jvp(lambda x: x)
    scaled.defjvps(lambda t, _, x: t * gains[0])

    def compute_slope(gain):
        gains[0] = 2.0
        jaxpr = jax.make_jaxpr(cached(lambda x: scaled(x)))(1.0)
        gains[0] = gain
        return jax.jvp(jax.extend.core.jaxpr_as_fun(jaxpr), (1.0,), (1.0,))[1][0]

    assert [compute_slope(2.0), compute_slope(3.0), compute_slope(2.0)] == [2, 3, 2]
