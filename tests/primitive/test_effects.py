"""Callbacks in a subfunction run the current Python code in order, also after a cache hit."""

import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback

import cachekit
from cachekit import cached_subfunction
from cachekit._compiler import bindings


def test_loaded_executable_calls_current_closure(project, boundary):
    def run_script(label, factor):
        return project.run(
            f"""
            from jax.experimental import io_callback
            calls = []
            @cached_subfunction(boundary={boundary!r})
            def step(x):
                jax.debug.print("{label} {{}}", x, ordered=True)
                io_callback(lambda x: calls.append(int(x) * {factor}), None, x, ordered=True)
                return jax.pure_callback(lambda x: x * np.int32({factor}), x, x)
            last = jax.lax.fori_loop(0, 3, lambda _, x: step(x), jnp.int32(1))
            jax.effects_barrier()
            result = [*calls, last]
            """
        )

    assert run_script("old", 2).result == [2, 4, 8, 8]
    second = run_script("new", 3)
    assert (second.result, second.hits, second.compiles) == ([3, 9, 27, 27], 1, 0)
    assert second.stdout == "new 1\nnew 3\nnew 9\n"


def test_closures_share_an_entry_and_keep_their_callbacks(boundary):
    def make_multiplier(n):
        def function(x):
            return jax.pure_callback(lambda x: x * n, x, x)

        return cached_subfunction(function, boundary=boundary)

    with cachekit.record() as log:
        assert jax.jit(lambda x: [make_multiplier(2)(x), make_multiplier(3)(x)])(
            jnp.float32(1)
        ) == [2, 3]
    assert log.compiles == 1


def test_ordered_effects_keep_order_across_boundary(boundary):
    calls = []

    def record_label(label):
        io_callback(lambda: calls.append(label), None, ordered=True)

    inner = cached_subfunction(lambda: (record_label("a"), record_label("b")), boundary=boundary)
    jax.jit(
        lambda: (
            record_label("before"),
            inner(),
            record_label("between"),
            inner(),
            record_label("after"),
        )
    )()
    jax.effects_barrier()
    assert calls == ["before", "a", "b", "between", "a", "b", "after"]


def test_effect_runs_when_no_result_is_used(boundary):
    calls = []

    @cached_subfunction(boundary=boundary)
    def function(x):
        jax.debug.callback(lambda x: calls.append(float(x)), x)
        return x + 1

    jax.jit(lambda x: (jax.vmap(function)(x), None)[1])(jnp.arange(2.0))
    jax.effects_barrier()
    assert sorted(calls) == [0, 1]


def test_error_if_raises_across_boundary(boundary):
    function = cached_subfunction(
        lambda x: eqx.error_if(x, x < 0, "negative") * 2, boundary=boundary
    )
    outer = eqx.filter_jit(function)
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative"):
        outer(jnp.array(-1.0))
    assert outer(jnp.array(1.0)) == 2


def test_diffrax_solve_hits_cache_and_raises_its_errors(project):
    code = """
        import diffrax, equinox as eqx
        def solve(rate, end):
            term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
            return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, end, 0.1, 1.0, rate).ys[0]
        run = eqx.filter_jit(jax.value_and_grad(cached_subfunction(solve)))
        try:
            run(jnp.array(1.0), jnp.array(1e4))
        except eqx.EquinoxRuntimeError as error:
            assert "maximum number of solver steps" in str(error)
            result = run(jnp.array(1.0), jnp.array(1.0))
    """
    project.run(code)
    second = project.run(code)
    assert second.hits and not second.compiles and not second.fallbacks
    assert second.result == pytest.approx([0.367879, -0.367879], rel=1e-4)


def test_rebuilt_parent_hits_cache_and_calls_its_own_children(boundary):
    def build_parent(*factors):
        children = [
            cached_subfunction(lambda x, n=n: jax.pure_callback(lambda x: x * n, x, x))
            for n in factors
        ]
        return cached_subfunction(lambda x: [f(x) for f in children * 2], boundary=boundary)

    parents = [build_parent(n, n + 1) for n in range(0, 8, 2)]
    with cachekit.record() as log:
        results = jax.jit(lambda x: [parent(x) for parent in parents])(jnp.float32(1))
    assert results == [[n, n + 1] * 2 for n in range(0, 8, 2)] and log.compiles == 2


def test_conflicting_alias_bindings_are_serialized():
    bound_names = []
    entered = threading.Event()

    def record_binding(alias, name):
        bound_names.append(name)

    def bind_other():
        with bindings.bind_aliases([bindings.AliasBinding(b"alias", b"other", record_binding)]):
            entered.set()

    with bindings.bind_aliases([bindings.AliasBinding(b"alias", b"one", record_binding)]):
        thread = threading.Thread(target=bind_other)
        thread.start()
        assert not entered.wait(0.2)
    thread.join()
    assert bound_names == [b"one", None, b"other", None]
