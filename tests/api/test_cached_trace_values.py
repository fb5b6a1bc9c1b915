"""Stored traces with immutable values in their results, or with host callbacks."""

import dataclasses
import decimal
import fractions
import functools
import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax.experimental import io_callback
from skipping import cached, check_trace_is_skipped

import cachekit
from cachekit import cached_subfunction

X = np.float32([1, 2])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tagged:
    x: jax.Array
    tag: object = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True, slots=True)
class Unit:
    name: str
    powers: tuple[int, ...]


def make_immutable_values():
    mesh = jax.sharding.AbstractMesh((2,), ("a",))
    return (
        *(b"\0a", 1j, range(3), frozenset("ab"), ..., fractions.Fraction(1, 3), Unit("m", (1,))),
        *(decimal.Decimal("1.50"), pathlib.PurePath("a"), np.dtype("f4"), np.dtype([("a", "i1")])),
        *(np.int64(3), jnp.dtype(jnp.bfloat16), jnp.float32, jax.lax.Precision.HIGH, jnp.tanh),
        *(jax.ShapeDtypeStruct((2,), jnp.int8), jax.typeof(1.0), jax.random.key(0).dtype),
        *(jax.P("a", None), jax.NamedSharding(mesh, jax.P("a")), jax.devices()[0]),
    )


def test_immutable_static_data_is_restored():
    fun = lambda x: Tagged(x + 1, make_immutable_values())  # noqa: E731
    check_trace_is_skipped(lambda wrap: wrap(fun)(X))
    pairs = zip(cached(fun)(X).tag, make_immutable_values(), strict=True)
    assert all(type(actual) is type(expected) and actual == expected for actual, expected in pairs)


@dataclasses.dataclass(frozen=True)
class Lossy:
    gain: float

    def __reduce__(self):
        return Lossy, (0.0,)


def test_value_with_lossy_reduce_is_not_stored():
    check_trace_is_skipped(
        lambda wrap: wrap(lambda x: Tagged(x, Lossy(len(x) / 4)))(X), traces=True
    )


def test_jaxpr_in_result_is_traced_only_on_use():
    fun = lambda x: (x + 1, eqx.filter_closure_convert(jnp.sin, x))  # noqa: E731
    cached(fun)(X)
    with cachekit.record() as log:
        y, sine = cached(fun)(X)
        assert log.traces == 0
        assert_same(sine(y), jnp.sin(X + 1))
    assert log.traces == 1


class CallbackLog:
    def __init__(self):
        self.lines = []

    def add(self, value, label="method"):
        self.lines.append((label, float(value)))


LOG = CallbackLog()


def log_value(value, label="function"):
    LOG.add(value, label)


def log_from_closure(x, label="closure"):
    jax.debug.callback(lambda value: log_value(value, label), x)


CALLBACKS = {
    "function": lambda x: jax.debug.callback(log_value, x),
    "ordered": lambda x: jax.debug.callback(log_value, x, "ordered", ordered=True),
    "partitioned": lambda x: jax.debug.callback(log_value, x, partitioned=True),
    "method": lambda x: jax.debug.callback(LOG.add, x),
    "partial": lambda x: jax.debug.callback(functools.partial(log_value, label="partial"), x),
    "closure": log_from_closure,
    "io": lambda x: io_callback(lambda value: log_value(value, "io"), None, x, ordered=True),
}


def run_and_read_log(program, wrap):
    LOG.lines.clear()
    with cachekit.record() as log:
        result = jax.block_until_ready(program(wrap))
    jax.effects_barrier()
    return result, sorted(LOG.lines), log.traces


def assert_callbacks_match_inline(program):
    expected, lines, _ = run_and_read_log(program, lambda f: f)
    for trace_count in (1, 0):
        result, *rest = run_and_read_log(program, cached)
        assert_same(result, expected)
        assert lines and rest == [lines, trace_count]


@pytest.mark.parametrize("name", CALLBACKS)
def test_callback_runs_after_skipped_trace(name):
    call = CALLBACKS[name]
    assert_callbacks_match_inline(lambda wrap: wrap(lambda x: (call(x[0]), x * 2)[1])(X))


@pytest.mark.parametrize(
    "transform",
    [
        jax.vmap,
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: jax.grad(lambda x: jax.checkpoint(f)(x).sum()),
        lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
        lambda f: lambda x: (f(x), x)[1],
    ],
    ids=["vmap", "grad", "checkpoint", "scan", "unused"],
)
def test_transformed_callback_runs_after_skipped_trace(transform):
    fun = lambda x: (jax.debug.callback(log_value, x.sum()), x * x)[1]  # noqa: E731
    assert_callbacks_match_inline(lambda wrap: jax.jit(transform(wrap(fun)))(X))


def test_pure_callback_and_print_run_after_skipped_trace(capfd):
    def print_and_call_back(x):
        jax.debug.print("the first is {}", x[0])
        return jax.pure_callback(np.sin, x, x)

    check_trace_is_skipped(lambda wrap: wrap(print_and_call_back)(X))
    jax.effects_barrier()
    assert capfd.readouterr().out.count("the first is 1.0") == 3


def test_callback_writes_to_currently_open_file(tmp_path):
    for trace_count in (1, 0):
        with open(tmp_path / "log", "w") as file, cachekit.record() as log:
            cached(functools.partial(jax.debug.callback, functools.partial(print, file=file)))(X)
            jax.effects_barrier()
        assert ((tmp_path / "log").read_text(), log.traces) == ("[1. 2.]\n", trace_count)


def test_callback_runs_current_code():
    def run(gain):
        scale = lambda x: x * gain  # noqa: E731
        return cached(lambda x: jax.pure_callback(scale, x, x))(X)[0]

    assert [run(2), run(2), run(3)] == [2, 2, 3]


def test_callbacks_sharing_trace_local_state_are_always_traced():
    def echo_through_callbacks(x):
        values = []
        io_callback(lambda value: values.append(value), None, x, ordered=True)
        return io_callback(lambda: values.pop(), x, ordered=True)

    check_trace_is_skipped(lambda wrap: wrap(echo_through_callbacks)(X), traces=True)


def test_raised_error_if_does_not_invalidate_traces():
    fun = lambda x: eqx.error_if(x, x.min() < 0, "it is negative")  # noqa: E731
    subfunction = cached_subfunction(fun)
    cached(fun)(X)
    subfunction(X)
    with pytest.raises(eqx.EquinoxRuntimeError):
        eqx.filter_jit(fun)(-X).block_until_ready()
    with cachekit.record() as log:
        cached(fun)(X)
        jax.eval_shape(lambda x: subfunction(x), X)
    assert log.traces == 0


EDITS = [
    "table.loc[1, 'rate'] = 3.0",
    "table.index = [1, 0]",
    "table.columns = ['name', 'rate', 'kind', 'when', 'count']",
    "table.loc[0, 'name'] = 'c'",
    "table['kind'] = table['kind'].cat.reorder_categories(['y', 'x'])",
    "table.loc[0, 'when'] += pandas.Timedelta(days=1)",
    "table.loc[0, 'count'] += 1",
    "table.attrs['unit'] = 'ms'",
]


@pytest.mark.parametrize("edit", EDITS)
def test_data_frame_is_compared_by_content(edit):
    pandas = pytest.importorskip("pandas")

    def make_table():
        return pandas.DataFrame(
            {
                "rate": [0.5, 2.0],
                "name": ["a", "b"],
                "kind": pandas.Categorical(["x", "y"]),
                "when": pandas.date_range("2020", periods=2, tz="UTC"),
                "count": pandas.array([2**60, None], "Int64"),
            }
        )

    def count_traces(f):
        with cachekit.record() as log:
            assert f(1.0) == fun(1.0)
        return log.traces

    fun = lambda x: x * table.iloc[:, 0].to_numpy()[1]  # noqa: E731
    table = make_table()
    assert count_traces(cached(fun)) == 1
    table = make_table()
    subfunction = cached(fun)
    assert [count_traces(subfunction), count_traces(subfunction)] == [0, 0]
    exec(edit, {"table": table, "pandas": pandas})
    assert count_traces(subfunction) == 1


@pytest.mark.slow
def test_trace_is_skipped_for_optimistix_and_lineax(project):
    code = """
        import lineax as lx, optimistix as optx
        cubic = lambda y, a: y**3 + y - a
        def solve(a):
            operator = lx.MatrixLinearOperator(jnp.diag(a), lx.positive_semidefinite_tag)
            return (
                lx.linear_solve(operator, a, lx.CG(1e-4, 1e-4)),
                optx.root_find(cubic, optx.Newton(1e-4, 1e-4), a, a),
                optx.least_squares(cubic, optx.LevenbergMarquardt(1e-4, 1e-4), a, a),
            )
        solutions = cached_subfunction(solve, trace="cached")(jnp.full(2, 2.0))
        result = [solution.value.round(3) for solution in solutions]
    """
    first = project.run(code)
    second = project.run(code)
    assert first.result == second.result == [[1, 1]] * 3
    assert (second.traces, second.compiles, second.fallbacks) == (0, 0, 0)
