"""`watch` reports the actual cause of each recompilation, and no other."""

import dataclasses
import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import cachekit

VECTOR_2 = jnp.ones(2)
VECTOR_3 = jnp.ones(3)


def collect_causes(*calls, decorate=jax.jit):
    """Make each of `calls` on a new function. Return (finding kind, cause kind, text) tuples."""
    fun = decorate(lambda x, n=0: jax.tree.map(lambda a: a * 2, eqx.filter(x, eqx.is_array)))
    with cachekit.watch() as report:
        for call in calls:
            if inspect.isfunction(call):
                call(fun)
            else:
                fun(call)
    return [
        (finding.kind, cause.kind, str(cause))
        for finding in report.findings
        for cause in finding.causes
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    x: jax.Array
    mode: str = dataclasses.field(metadata={"static": True})


class IdentityHashed:
    pass


jit_with_static_n = functools.partial(jax.jit, static_argnames="n")
COMMITTED = jax.device_put(VECTOR_2, jax.devices()[0])


@pytest.mark.parametrize(
    ("first", "second", "kind", "text"),
    [
        ({"q": VECTOR_2}, {"q": VECTOR_3}, "shape", "x['q']: f32[2] -> f32[3]"),
        (VECTOR_2, VECTOR_2.astype(int), "dtype", "x: f32[2] -> i32[2]"),
        (1.0, np.float32(1), "weak type", "x: weak f32[] -> f32[]"),
        ([VECTOR_2], (VECTOR_2,), "tree structure", "x: list -> tuple"),
        (
            {"a": VECTOR_2},
            {"a": VECTOR_2, "b": VECTOR_2},
            "tree structure",
            "x['b']: absent -> f32[2]",
        ),
        (State(VECTOR_2, "a"), State(VECTOR_2, "b"), "static value", "x.mode: 'a' -> 'b'"),
        (VECTOR_2, COMMITTED, "committed", "x: uncommitted -> committed"),
    ],
)
def test_changed_argument_is_reported(first, second, kind, text):
    assert collect_causes(first, second, first, second) == [("recompile", kind, text)]


def test_scalar_types_are_distinguished():
    assert {text for _, _, text in collect_causes(1, 1.0, np.float32(1))} == {
        "x: weak i32[] -> weak f32[]",
        "x: weak f32[] -> f32[]",
    }


@pytest.mark.parametrize("decorate", [jit_with_static_n, eqx.filter_jit])
def test_changed_static_argument_is_reported(decorate):
    actual = collect_causes(lambda f: f(VECTOR_2, 1), lambda f: f(VECTOR_2, n=2), decorate=decorate)
    assert actual == [("recompile", "static value", "n: 1 -> 2")]


def test_static_argument_without_equality_is_reported():
    ((_, kind, text),) = collect_causes(
        *[lambda f: f(VECTOR_2, IdentityHashed())] * 3, decorate=jit_with_static_n
    )
    assert kind == "no equality" and text.startswith("n is a new <") and "IdentityHashed" in text


def test_subfunction_reports_user_argument_paths():
    actual = collect_causes({"q": VECTOR_2}, {"q": VECTOR_3}, decorate=cachekit.cached_subfunction)
    assert actual == [("recompile", "shape", "x['q']: f32[2] -> f32[3]")]


def test_numpy_argument_misses_fast_path():
    actual = collect_causes(VECTOR_2, np.ones(2, np.float32))
    assert actual == [("fast path miss", "array kind", "x: JAX array -> NumPy array")]


def test_changed_layout_is_reported():
    x = jnp.ones((2, 3))
    placed = [jax.device_put(x, Format(Layout(order), x.sharding)) for order in [(0, 1), (1, 0)]]
    assert [kind for _, kind, _ in collect_causes(*placed)] == ["layout"]


def test_changed_setting_is_reported():
    def call_with_highest_precision(fun):
        with jax.default_matmul_precision("highest"):
            fun(VECTOR_2)

    text = "jax_default_matmul_precision: None -> highest"
    assert collect_causes(VECTOR_2, call_with_highest_precision) == [("recompile", "setting", text)]


def test_retrace_without_compile_is_reported():
    actual = collect_causes(lambda f: f.trace(VECTOR_2), lambda f: f.trace(VECTOR_3))
    assert actual == [("retrace", "shape", "x: f32[2] -> f32[3]")]


def test_tracing_before_first_call_is_not_recompile():
    assert not collect_causes(
        lambda f: f.eval_shape(VECTOR_2), lambda f: f.lower(VECTOR_2), VECTOR_2, call_gradient_twice
    )


def call_gradient_twice(fun):
    gradient = jax.jit(jax.grad(lambda x: fun(x).sum()))
    return gradient(VECTOR_2), gradient(VECTOR_2)


def test_cleared_cache_has_unknown_cause():
    assert [
        kind for _, kind, _ in collect_causes(VECTOR_2, lambda f: f.clear_cache(), VECTOR_2)
    ] == ["unknown"]


def test_side_effect_misses_fast_path_on_every_call():
    fun = jax.jit(lambda x: jax.debug.callback(lambda: None))
    with cachekit.watch() as report:
        for _ in range(5):
            fun(VECTOR_2)
    ((kind, count, (cause,)),) = [
        (finding.kind, finding.count, finding.causes) for finding in report.findings
    ]
    assert (kind, count) == ("fast path miss", 4) and "side effects" in str(cause)


@pytest.mark.parametrize(
    ("name", "kind", "step"),
    [
        ("<lambda>", "rebuilt", lambda i: jax.jit(lambda x: x + 1)(VECTOR_2)),
        ("scan", "rebuilt", lambda i: jax.lax.scan(lambda c, x: (c + x, c), VECTOR_2, VECTOR_3)),
        ("mean", "shape", lambda i: jnp.mean(np.ones(71 + i, np.float32))),
    ],
)
def test_finding_is_attributed_to_user_line(name, kind, step):
    with cachekit.watch() as report:
        for i in range(4):
            step(i)
    (finding,) = report.findings
    assert (finding.function, finding.count) == (name, 3)
    assert [cause.kind for cause in finding.causes] == [kind]
    assert finding.site == f"{__file__}:{step.__code__.co_firstlineno}"


def test_steady_state_loop_has_no_findings():
    def double(x):
        return x * 2

    x = jnp.ones(5)
    key = jax.random.key(0)
    with cachekit.watch() as report:
        for i in range(5):
            key, subkey = jax.random.split(key)
            x = jax.jit(double)(x) + jnp.ones(5) * jax.random.normal(subkey, (5,)).mean() + x[i]
    assert not report and str(report) == "No recompiles."


def test_changed_device_placement_is_reported(project):
    code = """
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
        x = jnp.ones(4)
        result = []
        place_on = lambda placement: jax.device_put(x, placement)
        for calls in [
            (x, place_on(jax.devices()[1])),
            (place_on(jax.devices()[1]), place_on(jax.devices()[2])),
            (place_on(NamedSharding(mesh, P())), place_on(NamedSharding(mesh, P("i")))),
        ]:
            fun = jax.jit(lambda x: x + 1)
            with cachekit.watch() as report:
                fun(calls[0]), fun(calls[1])
            result.append([cause.kind for finding in report.findings for cause in finding.causes])
    """
    run = project.run(code, XLA_FLAGS="--xla_force_host_platform_device_count=4")
    assert run.result == [["committed"], ["sharding"], ["sharding"]]
