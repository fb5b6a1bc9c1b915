"""A transformed call is still split, and its results match those of the inlined call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

import cachekit
from cachekit import cached_subfunction

X = jnp.linspace(0.1, 1.0, 6).reshape(2, 3)
CUBE = jnp.linspace(0.1, 1.0, 24).reshape(2, 3, 4)


def apply_smooth_ops(x):
    return jnp.sin(x) * jnp.cumsum(x, axis=0)


def make_loss(function):
    return lambda x: (function(x) ** 2).sum()


def assert_matches_inline(program, boundary="auto"):
    """Compare `program(wrap)` with and without the decorator, eagerly and under `jit`."""
    wrap = cached_subfunction(boundary=boundary)
    expected = program(lambda function: function)
    with cachekit.record() as log:
        assert_same(program(wrap), expected, 1e-4)
        assert_same(jax.jit(lambda: program(wrap))(), jax.jit(lambda: program(lambda f: f))(), 1e-4)
    assert log.compiles and not log.fallbacks


def wrap_in_scan(function):
    return lambda x: jax.lax.scan(lambda c, _: (function(c) / 2, None), x, length=3)[0]


TRANSFORMATIONS = {
    "vmap": lambda f: jax.vmap(f)(CUBE),
    "vmap of the last axis": lambda f: jax.vmap(f, in_axes=2, out_axes=1)(CUBE),
    "nested vmap": lambda f: jax.vmap(jax.vmap(f, in_axes=1))(CUBE),
    "jvp": lambda f: jax.jvp(f, (X,), (X + 1,)),
    "vjp": lambda f: jax.vjp(f, X)[1](X),
    "grad": lambda f: jax.value_and_grad(make_loss(f))(X),
    "linearize": lambda f: jax.linearize(f, X)[1](X),
    "jacfwd": lambda f: jax.jacfwd(f)(X),
    "jacrev": lambda f: jax.jacrev(f)(X),
    "hessian": lambda f: jax.hessian(make_loss(f))(X),
    "grad of grad": lambda f: jax.grad(make_loss(jax.grad(make_loss(f))))(X),
    "vmap of grad": lambda f: jax.vmap(jax.grad(make_loss(f)))(CUBE),
    "grad of vmap": lambda f: jax.grad(make_loss(jax.vmap(f)))(CUBE),
    "checkpoint": lambda f: jax.grad(make_loss(jax.checkpoint(f)))(X),
    "checkpoint with a policy": lambda f: jax.grad(
        make_loss(jax.checkpoint(f, policy=jax.checkpoint_policies.everything_saveable))
    )(X),
    "grad of scan": lambda f: jax.grad(make_loss(wrap_in_scan(f)))(X),
    "grad of scan of checkpoint": lambda f: jax.grad(make_loss(wrap_in_scan(jax.checkpoint(f))))(X),
    "grad of cond": lambda f: jax.grad(make_loss(lambda x: jax.lax.cond(x[0, 0] > 0, f, abs, x)))(
        X
    ),
    "vmap of while": lambda f: jax.vmap(
        lambda x: jax.lax.while_loop(lambda c: c.sum() < 9, lambda c: abs(f(c)) + 2 * c, x)
    )(X),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation_matches_inline(name, boundary):
    assert_matches_inline(lambda wrap: TRANSFORMATIONS[name](wrap(apply_smooth_ops)), boundary)


@jax.custom_jvp
def custom_jvp_sine(x):
    return jnp.sin(x)


custom_jvp_sine.defjvp(lambda primals, tangents: (custom_jvp_sine(*primals), 7 * tangents[0]))


@jax.custom_vjp
def custom_vjp_sine(x):
    return jnp.sin(x)


custom_vjp_sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * x * 5,))


@jax.custom_batching.custom_vmap
def custom_vmap_sine(x):
    return jnp.sin(x)


custom_vmap_sine.def_vmap(lambda size, batched, x: (x * size, True))


def subtract_axis_mean(x):
    return x - jax.lax.pmean(x, "i") + jax.lax.axis_index("i")


def compute_square_and_loop(x):
    return x * x, jax.lax.while_loop(lambda c: c < 9, lambda c: c * 2, x)


PROGRAMS = {
    "custom_jvp": lambda wrap: jax.jacfwd(wrap(custom_jvp_sine))(X),
    "custom_jvp in reverse": lambda wrap: jax.grad(make_loss(wrap(custom_jvp_sine)))(X),
    "custom_vjp": lambda wrap: jax.vmap(jax.grad(make_loss(wrap(custom_vjp_sine))))(X),
    "custom_vjp in a scan": lambda wrap: jax.grad(make_loss(wrap_in_scan(wrap(custom_vjp_sine))))(
        X
    ),
    "custom_vmap": lambda wrap: jax.vmap(wrap(custom_vmap_sine))(X),
    "checkpoint inside": lambda wrap: jax.grad(make_loss(wrap(jax.checkpoint(apply_smooth_ops))))(
        X
    ),
    "grad inside": lambda wrap: jax.jacrev(wrap(jax.grad(make_loss(apply_smooth_ops))))(X),
    "nested": lambda wrap: jax.vmap(
        jax.grad(make_loss(wrap(lambda x: wrap(apply_smooth_ops)(x) * x)))
    )(X),
    "linear_transpose": lambda wrap: jax.linear_transpose(wrap(lambda x: x[::-1] * 3), X)(X),
    "collectives of a vmap": lambda wrap: jax.vmap(wrap(subtract_axis_mean), axis_name="i")(X),
    "gradient of collectives": lambda wrap: jax.grad(
        make_loss(jax.vmap(wrap(subtract_axis_mean), axis_name="i"))
    )(X),
    "an unbatched result": lambda wrap: jax.vmap(
        wrap(lambda a, b: (a + 1, b * 2)), in_axes=(0, None), out_axes=(0, None)
    )(X, X),
    "a closed-over tracer": lambda wrap: jax.vmap(jax.grad(lambda a: wrap(lambda b: a * b)(a)))(
        X[0]
    ),
    "an unused result with no derivative": lambda wrap: jax.grad(
        lambda a: wrap(lambda a: (a * a, jnp.sqrt(a - 1)))(a)[0]
    )(1.0),
    "an unperturbed input with no derivative": lambda wrap: jax.grad(
        wrap(lambda a, b: a * jnp.sqrt(b))
    )(1.0, 0.0),
    "an unused result with no transpose": lambda wrap: jax.grad(
        lambda a: wrap(compute_square_and_loop)(a)[0]
    )(1.0),
    "integers among the results": lambda wrap: jax.grad(
        wrap(lambda x: (x.sum() ** 2, x.argmax())), has_aux=True
    )(X),
    "integers among the inputs": lambda wrap: jax.grad(
        wrap(lambda x, i: x[i].sum() ** 2), argnums=(0, 1), allow_int=True
    )(X, 1)[0],
    "a weak result": lambda wrap: jax.vmap(lambda x: x * wrap(lambda s: s + 1)(2.0))(
        X.astype(jnp.bfloat16)
    ),
    "PRNG keys": lambda wrap: jax.vmap(wrap(lambda key: (jax.random.normal(key, (3,)), key)))(
        jax.random.split(jax.random.key(0))
    ),
    "complex": lambda wrap: jax.grad(lambda z: abs(wrap(jnp.exp)(z)))(1 + 2j),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_inline(name):
    if name == "nested" and jax.default_backend() == "gpu":
        pytest.skip("on a GPU, a nested subfunction is inlined")
    assert_matches_inline(PROGRAMS[name])


def test_x64_gradient_matches_inline():
    with jax.enable_x64():
        assert_matches_inline(
            lambda wrap: jax.grad(make_loss(wrap(apply_smooth_ops)))(np.linspace(0, 1, 3))
        )


def test_reverse_mode_runs_the_forward_pass_once_on_cpu(boundary):
    runs = []

    @cached_subfunction(boundary=boundary)
    def function(x):
        jax.debug.callback(lambda: runs.append(1))
        return jnp.sin(x)

    jax.block_until_ready(jax.jit(jax.value_and_grad(function))(1.0))
    jax.effects_barrier()
    assert runs == [1]


def test_only_variants_that_run_are_compiled():
    function = cached_subfunction(apply_smooth_ops)
    with cachekit.record() as log:
        assert jax.eval_shape(jax.hessian(make_loss(function)), X).shape == (2, 3, 2, 3)
        assert log.compiles == 0
        jax.jit(jax.vmap(jax.vmap(function)))(CUBE)
    assert [event.variant for event in log.events if event.kind == "compile"] == ["vmap vmap"]


def test_repeated_call_sites_are_traced_and_compiled_once():
    function = cached_subfunction(apply_smooth_ops)
    loss = make_loss(lambda x: functools.reduce(lambda x, _: function(x), range(12), x))
    with cachekit.record() as log:
        jax.jit(jax.grad(loss))(X)
    assert (log.traces, log.compiles) == (1, 2)  # The forward and backward passes.


def test_variants_compile_in_parallel_on_cpu(project):
    code = """
        import threading
        from cachekit._compiler import compilation
        barrier = threading.Barrier(2, timeout=60)
        original = compilation.compile_and_store
        compilation.compile_and_store = lambda *args: (barrier.wait(), original(*args))[1]
        result = jax.jit(jax.value_and_grad(cached_subfunction(lambda x: x * x)))(3.0)
    """
    assert project.run(code).result == [9, 6]


def test_disable_jit_runs_the_python_function():
    with jax.disable_jit():
        assert cached_subfunction(lambda x: x if x > 0 else -x)(jnp.array(-2.0)) == 2


@pytest.mark.parametrize("outer", [lambda function: function, jax.jit])
def test_debug_nans_names_the_operation(outer):
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        outer(cached_subfunction(lambda x: jnp.log(x) + 1))(-1.0)


def test_donated_argument_is_deleted(boundary):
    function = cached_subfunction(lambda x: (x[::-1] + 1, x), boundary=boundary)
    x = jnp.arange(600_000.0)
    expected = np.asarray(x)[::-1] + 1, np.array(x)
    donated = x + 0
    results = jax.jit(function, donate_argnums=0)(donated)
    assert donated.is_deleted()
    np.testing.assert_array_equal(results, expected)


def test_every_variant_hits_after_the_caller_changes(project):
    def run_script(edit):
        return project.run(
            f"""
            def outer(f, x):
                loss = lambda x: (f(x) * {edit}).sum()
                value_and_grad = jax.value_and_grad(loss)(x)
                return jax.vmap(f)(x) + {edit}, jax.jvp(f, (x,), (x * {edit},)), value_and_grad
            inner = lambda x: jnp.sin(x) * x.sum()
            x = jnp.ones((2, 2))
            assert_same(jax.jit(lambda x: outer(cached_subfunction(inner), x))(x), outer(inner, x))
            """
        )

    first = run_script(2)
    second = run_script(3)
    assert (first.compiles, second.compiles, second.hits) == (4, 0, 4)


def test_changed_backward_rule_takes_effect(project):
    def run_script(scale):
        return project.run(
            f"""
            f = jax.custom_vjp(lambda x: x * x)
            f.defvjp(lambda x: (x * x, x), lambda x, g: (g * x * {scale},))
            result = jax.grad(cached_subfunction(f))(1.0)
            """
        ).result

    assert [run_script(2), run_script(5)] == [2, 5]


def test_verify_accepts_matching_results_and_raises_on_mismatch(project):
    code = """
        result = [jax.jit(jax.grad(cached_subfunction(lambda x: x * x)))(3.0)]
        from cachekit._compiler import variants
        variants.compute_structural_digest = lambda jaxpr: "0" * 64  # Every program collides.
        cached_subfunction(jnp.sin)(1.0).block_until_ready()
        try:
            cached_subfunction(jnp.cos)(1.0).block_until_ready()
        except Exception as error:
            result.append("CACHEKIT_VERIFY: result 0 of cos" in str(error))
    """
    assert project.run(code, CACHEKIT_VERIFY=1).result == [6, True]
