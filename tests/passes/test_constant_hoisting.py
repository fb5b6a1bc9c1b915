"""With dynamic constants, new values need no compilation, and results match plain JAX."""

import json
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax import lax
from whole import COMPILED, LOADED, as_job, counted, run

import cachekit
from cachekit import cached_subfunction
from cachekit._passes.constant_hoisting import hoist_constants

X = np.arange(1, 5, dtype=np.float32)
MESH = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))


def run_dynamic(function, *args, **options):
    return run(function, *args, constants="dynamic", **options)


def wrap_in_custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda x, t: (f(*x), f(*t)))
    return lambda x: jax.jvp(g, [x], [x + 1])


def wrap_in_custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, ct: (f(ct),))
    return lambda x: (g(x), jax.grad(lambda x: g(x).sum())(x))


def wrap_in_while_loop(f):
    def run_loop(x):
        return lax.while_loop(
            lambda c: c[0] < 2 + f(x).sum() * 0, lambda c: (c[0] + 1, f(c[1])), (0, x)
        )

    return run_loop


NESTINGS = {
    "top level": lambda f: f,
    "jit": lambda f: lambda x: (g := jax.jit(f))(g(x)),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (jax.jit(f)(c), c), x, length=3, unroll=2),
    "while": wrap_in_while_loop,
    "cond": lambda f: lambda x: lax.switch(x[0].astype(int), [jnp.sin, f, lambda x: f(f(x))], x),
    "custom_jvp": wrap_in_custom_jvp,
    "custom_vjp": wrap_in_custom_vjp,
    "custom_vmap": jax.custom_batching.sequential_vmap,
    "checkpoint": lambda f: jax.grad(lambda x: jax.checkpoint(lambda x: f(x) ** 2)(x).sum()),
    "shard_map": lambda f: jax.shard_map(
        lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
        mesh=MESH,
        in_specs=jax.P("i"),
        out_specs=jax.P("i"),
    ),
    "callback": lambda f: lambda x: jax.pure_callback(np.negative, x, f(x)),
}


def make_model(scale, rate):
    weights = X * scale
    rows = np.array([1, 0, 3, int(scale) % 4])
    data = np.linspace(0, scale, 600, dtype=np.float32)
    key = jax.random.key(int(scale))
    bias = jnp.float32(rate)
    return lambda x: (
        x[rows] * rate + weights * scale + jnp.sum(data) * bias + jax.random.uniform(key, (4,))
    )


@pytest.mark.parametrize("nesting", NESTINGS)
def test_new_values_need_no_compilation_at_any_depth(nesting):
    for values, compile_count in ((2.0, 0.5), 1), ((3.0, 3.0), 0), ((1.0, -1e-3), 0):
        outcome = run_dynamic(NESTINGS[nesting](make_model(*values)), X)
        assert outcome.compiled == compile_count
    assert outcome.lowered == (nesting == "callback")
    assert_same(outcome.value, jax.jit(NESTINGS[nesting](make_model(*values)))(X))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64, jnp.float64])
def test_constants_of_other_dtypes_are_hoisted(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        for value, expected in (0.1, COMPILED), (0.3, LOADED):
            outcome = run_dynamic(lambda x, v=value: (x.astype(dtype) * v, v), X)
            assert outcome.counts == expected
        assert_same(outcome.value, jax.jit(lambda x: (x.astype(dtype) * value, value))(X), 0)


def test_float64_constant_stays_embedded_while_x64_is_disabled():
    def compute_in_x64(x):
        with jax.enable_x64():
            return ((x.astype(jnp.float64) * (1 + 1e-12) - x) * 1e12).astype(jnp.float32)

    assert_same(run_dynamic(compute_in_x64, X).value, jnp.array(X), tolerance=1e-3)


EDGE_VALUES = np.array([-np.inf, -2, -0.0, 0, 1e-40, 3, np.inf, np.nan], np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 0.0,
        lambda x: x**0.5,
        lambda x: jax.jit(lambda x, y: x ** (y - 1.0))(x, 1.5),
        lambda x: x ** jax.jit(lambda: jnp.sqrt(0.25))(),
        lambda x: jax.jit(jnp.add)(x, 0),
        lambda x: x ** np.full(8, 0.5, np.float32),
        lambda x: jnp.maximum(x, -np.inf),
        lambda x: x * 1e-40,
        lambda x: lax.reduce(x[1::4], 1.0, lambda a, b: a * b * 2.0, [0]),
    ],
)
def test_constants_that_xla_simplifies_match_jax_bitwise(function):
    actual = np.asarray(run_dynamic(function, EDGE_VALUES).value)
    expected = np.asarray(jax.jit(function)(EDGE_VALUES))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


def make_training_step(seed, step_count):
    def train(step):
        key = jax.random.fold_in(jax.random.key(seed), seed)
        progress = jnp.clip(step, 0, step_count) / step_count
        rate = jnp.where((step > 1) & (step < step_count), progress, step - step_count)
        return rate * jax.random.uniform(key, (4,))

    return lambda steps: lax.map(jax.jit(train), steps)


def test_new_seed_and_schedule_length_need_no_compilation():
    steps = np.arange(6, dtype=np.int32)
    for values, expected in ((0, 4), COMPILED), ((4, 4), LOADED), ((7, 100), LOADED):
        outcome = run_dynamic(make_training_step(*values), steps)
        assert outcome.counts == expected
    assert_same(outcome.value, jax.jit(make_training_step(*values))(steps))


def list_hoisted_integers(function):
    hoisted = hoist_constants(jax.make_jaxpr(function)(np.int32(1)))
    values = [site.value for site in hoisted.sites] if hoisted else []
    return [value.item() for value in values if value.dtype.kind in "iub" and not value.ndim]


INTEGER_CONTROL_USES = {
    "trip count": lambda i: lax.while_loop(lambda j: j < 7, lambda j: j + 2, 3),
    "trip count as a float": lambda i: jax.jit(
        lambda n: lax.while_loop(lambda t: t < n, jnp.exp, 1.0)
    )(7),
    "counter": lambda i: lax.scan(lambda j, _: (j + 2, jnp.asarray(X)[j]), 3, length=2)[1],
    "predicate": lambda i: lax.cond(i < 7, jnp.sin, jnp.cos, X),
    "selector": lambda i: lax.select_n(2, X, X + i, X * i),
    "bool": lambda i: jnp.where(True, i, -i),
    "integer as a bool": lambda i: jax.jit(lambda n: X * n.astype(bool) * i)(7),
    "shift": lambda i: i << 7,
    "bit mask": lambda i: i & 7,
    "divisor": lambda i: (i // 7, i % 5, lax.div(i, jnp.maximum(i, 3))),
    "index": lambda i: lax.dynamic_slice(X, [i + 2], [1]),
    "index from a call": lambda i: jnp.asarray(X)[jax.jit(lambda j: j + 2)(i)],
    "exponent": lambda i: jax.jit(lambda n: (X * i) ** n)(7),
    "constant mask": lambda i: (jnp.arange(4) < 2) * i,
    "zero": lambda i: i * 0,
    "zero after a conversion": lambda i: jax.jit(lambda n: X * i + n.astype(jnp.int8))(256),
    "limit": lambda i: i <= np.iinfo(np.int32).max,
    "unlisted primitive": lambda i: lax.pad(i[None], 7, [(1, 1, 0)]),
}


@pytest.mark.parametrize("use", INTEGER_CONTROL_USES)
def test_integer_stays_embedded_unless_it_is_only_data(use):
    assert list_hoisted_integers(lambda i: (INTEGER_CONTROL_USES[use](i), i + 99)) == [99]


def test_integer_is_classified_for_each_call_of_a_shared_jaxpr():
    add = jax.jit(lambda i, n: i + n)
    assert list_hoisted_integers(lambda i: (add(i, 5), i << add(i, 7))) == [5]


def test_exponents_that_a_loop_reads_stay_embedded():
    def apply_powers(x):
        return lax.scan(lambda c, y: (c**y, None), x, np.float32([0.5, 2]), unroll=True)

    assert hoist_constants(jax.make_jaxpr(apply_powers)(X)) is None


def test_constants_of_excluded_code_stay_embedded():
    def call_library(x):
        return jax.jit(lambda x: x * 0.25)(x * 0.75)

    jaxpr = jax.make_jaxpr(lambda x: call_library(x * 0.5))(X)
    assert_same(hoist_constants(jaxpr, (), [call_library.__code__]).arrays, [np.float32([0.5])])


def test_cold_and_warm_results_are_bitwise_equal():
    def make_rounding_sensitive(rate):
        return lambda x: (x / rate + 0.1 + 0.7) * rate

    cold = run_dynamic(make_rounding_sensitive(0.3), X).value
    cachekit.Cache().clean()
    run_dynamic(make_rounding_sensitive(0.9), X)
    warm = run_dynamic(make_rounding_sensitive(0.3), X)
    assert warm.counts == LOADED
    assert_same(warm.value, cold, tolerance=0)


def test_each_function_keeps_its_values_on_the_jit_fast_path():
    x = jnp.array(X)
    rates = [0.5, 2.0, 3.0, 4.0]
    results = {}
    with cachekit.enable(constants="dynamic"), counted() as outcome:
        jobs = {r: as_job(lambda x, _, r=r: x * r, donate_argnums=1) for r in rates}
        lowered = {r: job.lower(x, None) for r, job in jobs.items()}

        def compile_and_call(rate):
            compiled = lowered[rate].compile()
            results[rate] = [f(x, None) for f in (compiled, jobs[rate], compiled)]

        threads = [threading.Thread(target=compile_and_call, args=[r]) for r in reversed(rates)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert outcome.compiled == 1
    with cachekit.enable(constants="dynamic"), jax.transfer_guard("disallow"):
        result = jobs[2.0](x, None)
        with jax.no_tracing():
            result = jobs[2.0](result, None)
    assert_same(result, x * 4)
    for rate in rates:
        assert_same(results[rate], [x * rate] * 3)


def test_donated_and_unused_arguments_keep_their_indices():
    x = jnp.array(X)
    outcome = run_dynamic(lambda _, x, y: x * 0.5 + y, X, x, X, donate_argnums=1)
    assert x.is_deleted()
    assert_same(outcome.value, jnp.array(X * 1.5))


def test_mutating_an_array_after_tracing_does_not_change_results():
    weights = X.copy()
    with cachekit.enable(constants="dynamic"):
        job = as_job(lambda x: x * weights)
        job(X)
    weights[:] = 0
    assert_same(job(X), jnp.array(X * X))


def test_miss_for_a_static_constant_suggests_dynamic_constants():
    def make_scaled_sine(rate):
        return lambda x: jnp.sin(x) * rate

    run(make_scaled_sine(0.5), X)
    [reason] = run(make_scaled_sine(0.25), X).reasons
    assert "only a constant changed at test_constant_hoisting.py" in reason
    assert "`return lambda x: jnp.sin(x) * rate`: 0.5 -> 0.25" in reason
    assert "--constants dynamic" in str(cachekit.Cache().explain("job")[0])
    assert "only a constant" not in run(make_scaled_sine(0.0), X).reasons[0]
    cached_subfunction(make_scaled_sine(0.5)).warm(X)
    assert cached_subfunction(make_scaled_sine(0.25)).explain(X).causes[0].kind == "constant"


CALLERS = {
    "plain": lambda f: f,
    "grad": lambda f: jax.grad(lambda x: (f(x) ** 2).sum()),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x + 1, x + 2])),
}


def make_step(stiffness):
    return lambda x: jnp.sin(x * stiffness) + X * stiffness


@pytest.mark.parametrize(
    ("caller", "options"),
    [
        ("plain", {"boundary": "callback"}),
        ("grad", {}),
        ("grad", {"trace": "cached"}),
        ("vmap", {"tile": 2}),
    ],
)
def test_subfunction_with_new_constants_is_not_recompiled(caller, options):
    for stiffness, has_compiled in (2.0, True), (3.0, False), (2.0, False):
        inner = cached_subfunction(make_step(stiffness), constants="dynamic", **options)
        with cachekit.record() as log:
            result = jax.jit(CALLERS[caller](inner))(X)
        assert (bool(log.compiles), log.fallbacks) == (has_compiled, 0)
        assert_same(result, jax.jit(CALLERS[caller](make_step(stiffness)))(X))
    assert log.traces == ("trace" not in options)


def test_subfunction_takes_an_unpacked_scalar():
    def make_loop(rate):
        def run_loop(x, operand):
            return lax.scan(lambda c, _: (jnp.sin(c * operand) + jnp.sin(c * rate), c), x, length=2)

        return lambda x: jax.jit(run_loop)(x, np.float32(rate))

    for rate, compile_count in (0.5, 1), (0.25, 0):
        with cachekit.record() as log:
            actual = cached_subfunction(make_loop(rate), constants="dynamic")(X)
        assert log.compiles == compile_count
        assert_same(actual, jax.jit(make_loop(rate))(X))
    assert_same(run_dynamic(make_loop(rate), X).value, actual)


@pytest.mark.parametrize("trace", ["always", "cached"])
def test_nested_subfunctions_inherit_dynamic_constants_from_enable(trace):
    def make_parent(split, a, b):
        first = split(make_step(a))
        second = split(make_step(b))
        return split(lambda x: first(x) * b + second(x))

    def split(f):
        return cached_subfunction(f, trace=trace)

    for values, compile_count in ((2.0, 3.0), 2), ((5.0, 5.0), 0), ((3.0, 2.0), 0), ((2.0, 3.0), 0):
        outcome = run_dynamic(make_parent(split, *values), X)
        assert (outcome.log.compiles, outcome.compiled) == (compile_count, bool(compile_count))
        assert_same(outcome.value, jax.jit(make_parent(jax.jit, *values))(X))


def test_caller_of_a_subfunction_under_shard_map_is_loaded_without_lowering():
    for stiffness, expected in (2.0, COMPILED), (3.0, LOADED):
        outcome = run_dynamic(NESTINGS["shard_map"](cached_subfunction(make_step(stiffness))), X)
        assert (outcome.counts, outcome.log.fallbacks) == (expected, 0)
    assert_same(outcome.value, jax.jit(NESTINGS["shard_map"](make_step(stiffness)))(X))


def test_callee_with_borrowed_operand_uses_its_own_constants():
    matrix = jnp.ones((600, 600))
    for scale in 2.0, 3.0:
        inner = cached_subfunction(lambda m, x, s=scale: m[:4, 0] * x * s, constants="dynamic")
        for n in 1, 2:
            assert_same(inner(matrix * n, X), jnp.array(X * scale * n))


def test_invalid_constants_option_lists_valid_values(monkeypatch):
    for call in cachekit.enable, cached_subfunction, lambda **kw: cachekit.split("os:getcwd", **kw):
        with pytest.raises(ValueError, match="'static', 'dynamic'"):
            call(constants="yes")
    monkeypatch.setenv("CACHEKIT_CONSTANTS", "yes")
    with pytest.raises(cachekit.CachekitError, match="must be static or dynamic, not 'yes'"):
        cached_subfunction(jnp.sin)(X)


SWEEP_SCRIPT = """
import sys, jax, jax.numpy as jnp, numpy as np
mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))
jax.set_mesh(mesh)
x = jax.device_put(np.ones(4, np.float32), jax.P("i"))
def train(x):
    inner = jax.shard_map(lambda x: x * float(sys.argv[1]), out_specs=jax.P("i"))
    return inner(x) + np.arange(4.0) * float(sys.argv[1])
print(jax.jit(train)(x))
"""


def test_run_reads_constants_from_flag_or_pyproject_on_several_devices(project):
    project.write("train.py", SWEEP_SCRIPT)
    project.run_cli("run", "--constants", "dynamic", "train.py", 2, JAX_NUM_CPU_DEVICES=2)
    project.write("pyproject.toml", '[tool.cachekit]\nconstants = "Dynamic"')
    process = project.run_cli("run", "--json", "train.py", 3, JAX_NUM_CPU_DEVICES=2)
    assert process.stdout.strip() == "[ 3.  6.  9. 12.]"
    assert json.loads(process.stderr.splitlines()[-1])["jax_compiles"] == 0


UNREDUCED_SCRIPT = """
import jax, numpy as np
from cachekit._passes.constant_hoisting import hoist_constants
jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,)))
x = jax.device_put(np.ones(2, np.float32), jax.P(reduced={"i"}))
def train(x):
    return jax.sharding.reshard(jax.grad(lambda x: x.sum())(x), jax.P())
print(jax.jit(train)(x), hoist_constants(jax.make_jaxpr(train)(x)))
"""


def test_program_with_unreduced_value_is_not_hoisted(project):
    """A hoisted constant may be placed on each device, which doubles the gradient."""
    project.write("train.py", UNREDUCED_SCRIPT)
    process = project.run_cli("run", "--constants", "dynamic", "train.py", JAX_NUM_CPU_DEVICES=2)
    assert process.stdout.strip() == "[1. 1.] None"


def test_constant_without_data_raises_the_same_error_as_jax():
    def function(x):
        return x * 2.0, jax.ShapeDtypeStruct((8,), jnp.int32)

    with pytest.raises(Exception) as expected_error:
        jax.jit(function)(X)
    with pytest.raises(expected_error.type, match=re.escape(str(expected_error.value)[:30])):
        run_dynamic(function, X)
