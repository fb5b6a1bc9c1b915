"""Stored traces of functions that call other subfunctions or `equinox.error_if`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax.interpreters import mlir
from skipping import cached, check_trace_is_skipped

import cachekit
from cachekit import Cache, CachekitWarning, cached_subfunction

X = np.linspace(0.1, 1, 3, dtype=np.float32)
TABLE = np.arange(3, dtype=np.float32)


def make_gradient(f):
    return jax.jit(jax.value_and_grad(lambda x: f(x).sum()))


def apply_child(x):
    return jnp.sin(x * TABLE)


def make_parent(wrap, wrap_child=None):
    inner = wrap(apply_child) if wrap is not cached else (wrap_child or cached)(apply_child)
    return wrap(lambda x: inner(x) * inner(x + 1) * TABLE)


@pytest.mark.parametrize("wrap_child", [cached, cached_subfunction])
@pytest.mark.parametrize(
    "transform", [jax.jit, make_gradient, lambda f: make_gradient(jax.checkpoint(f))]
)
def test_trace_with_nested_subfunction_is_skipped(transform, wrap_child):
    check_trace_is_skipped(lambda wrap: transform(make_parent(wrap, wrap_child))(X))


def test_nested_subfunction_with_callback_boundary_matches_inline():
    inner = cached_subfunction(apply_child, boundary="callback")
    for _ in range(2):
        assert_same(cached(lambda x: inner(x) + 1)(X), apply_child(X) + 1)


NESTED_SCRIPT = """
    inner = cached_subfunction(lambda x: jnp.sin(x) * {0}, trace="cached", name="inner")
    middle = cached_subfunction(lambda x: inner(x) + {1}, trace="cached", name="middle")
    outer = cached_subfunction(lambda x: middle(x) * inner(x), trace="cached", name="outer")
    assert_same(outer(np.float32(1)), (jnp.sin(np.float32(1)) * {0} + {1}) * jnp.sin(1.0) * {0})
"""


def test_edit_retraces_only_dependent_functions(project):
    runs = [
        project.run(NESTED_SCRIPT.format(*values)) for values in [(2, 1), (2, 1), (2, 5), (3, 5)]
    ]
    assert [(run.traces > 0, run.compiles) for run in runs] == [(1, 3), (0, 0), (1, 2), (1, 3)]
    assert runs[2].traces == 2


@pytest.mark.parametrize("name", ["inner", "outer"])
def test_deleted_nested_program_is_recompiled(project, name):
    project.run(NESTED_SCRIPT.format(2, 1))
    for item in Cache().ls():
        if (item.kind, item.name) == ("program", name):
            (project.path / item.path).unlink()
    assert project.run(NESTED_SCRIPT.format(2, 1)).compiles == 1


def test_outer_depends_on_must_include_that_of_inner(tmp_path):
    path = tmp_path / "gain"

    def call(gain, depends_on):
        path.write_text(gain)
        inner = cached_subfunction(lambda x: x * float(np.loadtxt(str(path))), depends_on=path)
        return cached_subfunction(lambda x: inner(x) + 1, trace="cached", depends_on=depends_on)(
            1.0
        )

    with pytest.warns(CachekitWarning, match="its depends_on lacks"):
        assert [call("2", ()), call("3", ())] == [3, 4]
    assert [call("2", path), call("3", path)] == [3, 4]


def make_checked_log(message):
    return lambda x: eqx.error_if(jnp.log(x), x.min() < 0, message)


@pytest.mark.parametrize("transform", [jax.jit, make_gradient, jax.vmap])
def test_error_if_raises_after_skipped_trace(transform, boundary):
    def run(x):
        subfunction = cached_subfunction(
            make_checked_log("it is negative"), trace="cached", boundary=boundary
        )
        return jax.block_until_ready(eqx.filter_jit(transform(subfunction))(x))

    run(X)
    with cachekit.record() as log:
        assert_same(run(X), transform(make_checked_log(""))(X))
        with pytest.raises(eqx.EquinoxRuntimeError, match="it is negative"):
            run(-X)
    assert (log.traces, log.compiles) == (0, 0)


@pytest.mark.parametrize("is_nested", [False, True])
def test_equal_programs_keep_their_own_error_messages(is_nested):
    def make_caller():
        first = cached(make_checked_log("x is negative"))
        second = cached(make_checked_log("y is negative"))
        both = lambda x, y: jax.lax.map(first, x) + second(y).reshape(x.shape)  # noqa: E731
        return eqx.filter_jit(cached(both) if is_nested else both)

    for _ in range(3):
        with cachekit.record() as log:
            (run := make_caller())(X[None], X)
    assert log.traces == 0
    for message, arguments in {"x is neg": (-X[None], X), "y is neg": (X[None], -X)}.items():
        with pytest.raises(eqx.EquinoxRuntimeError, match=message):
            run(*arguments).block_until_ready()


def test_callback_in_custom_rule_runs_current_code():
    def compute_slope(gain):
        f = jax.custom_jvp(lambda x: x)
        f.defjvps(lambda t, _, x: t * jax.pure_callback(lambda x: x * gain, x, x))
        return jax.jvp(cached(lambda x: f(x)), (X,), (X,))[1]

    for gain in (2, 2, 3):
        assert_same(compute_slope(gain), jnp.asarray(X * X * gain))


def test_user_defined_primitive_is_always_traced():
    def run(function):
        primitive = jax.extend.core.Primitive("mine")
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
        with pytest.warns(CachekitWarning, match="'mine' needs the Python"):
            assert_same(cached(lambda x: primitive.bind(x))(X), function(X))

    run(jnp.sin)
    run(jnp.cos)


@pytest.mark.slow
def test_diffrax_skips_trace_and_raises_at_step_limit(project):
    code = """
        import diffrax, equinox as eqx
        def solve(rate):
            term = diffrax.ODETerm(lambda t, y, rate: jnp.cos(rate * t) - y)
            controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
            return diffrax.diffeqsolve(
                term, diffrax.Kvaerno3(), 0, 1, 0.1, 1.0, rate, stepsize_controller=controller,
                max_steps=64,
            ).ys[0]
        slope = eqx.filter_jit(jax.grad(cached_subfunction(solve, trace="cached")))
        result = [slope(jnp.float32(1))]
        try:
            slope(jnp.float32(1e4)).block_until_ready()
        except eqx.EquinoxRuntimeError as error:
            result.append("maximum number of solver steps" in str(error))
    """
    first = project.run(code)
    second = project.run(code)
    assert second.result == first.result and first.result[1] is True
    assert (second.traces, second.compiles, second.fallbacks) == (0, 0, 0)
