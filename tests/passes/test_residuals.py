"""A derivative saves the results of expensive operations, and recomputes cheap ones."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax.extend.core import Var

from cachekit import _jax, cached_subfunction
from cachekit._passes.rematerialization import RematerializationPolicy
from cachekit._trace_cache.manifests import materialize

X = jnp.linspace(0.1, 1, 8)
TABLE = np.linspace(1, 2, 8, dtype=np.float32)


@pytest.fixture(params=["always", "cached"])
def split(request):
    return cached_subfunction(trace=request.param)


def apply_cheap_ops(x):
    for i in range(30):
        x = jnp.sin(x * TABLE) + jnp.tanh(x * x) + i / 100
    return x


def iter_calls(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit":
            yield from iter_calls(eqn.params["jaxpr"])
        elif eqn.primitive.name.startswith("cachekit"):
            yield eqn


def list_gradient_calls(f, *args):
    return list(iter_calls(jax.make_jaxpr(jax.grad(lambda *args: f(*args).sum()))(*args)))


def format_callee(call):
    return str(materialize(call.params["call_jaxpr"]))


def test_cheap_operations_save_no_residuals(split):
    forward, backward = list_gradient_calls(split(apply_cheap_ops), X)
    assert (len(forward.outvars), len(backward.invars)) == (1, 2)


def test_lazy_callee_is_assumed_to_have_domain_guards():
    child = cached_subfunction(lambda x: jnp.where(x > 0.5, x, 0), trace="cached")

    def parent(x, child=child):
        return (apply_cheap_ops(x) * child(x)).sum()

    assert RematerializationPolicy(jax.make_jaxpr(parent)(X).eqns)._has_domain_guards
    plain = functools.partial(parent, child=child.__wrapped__)
    assert_same(jax.grad(cached_subfunction(parent))(X), jax.grad(plain)(X), 1e-4)


def test_large_matmul_is_not_recomputed(split):
    def apply_layer(x, w):
        return apply_cheap_ops(x @ w)

    forward, backward = list_gradient_calls(
        split(apply_layer), jnp.ones((64, 256)), jnp.ones((256, 8))
    )
    assert len(forward.outvars) == 2 and format_callee(backward).count("dot_general") == 1


@pytest.mark.parametrize("batch_size", [1, 64, 1024])
def test_large_discontinuous_result_does_not_disable_rematerialization(split, batch_size):
    def step(x):
        cells = jnp.floor(x[:, None] + jnp.arange(400))
        return apply_cheap_ops(x) + (x[:, None] * cells).mean(1)

    xs = X * jnp.linspace(0.5, 1, batch_size)[:, None]
    forward, _ = list_gradient_calls(jax.vmap(split(step)), xs)
    assert len(forward.outvars) < 5
    actual, expected = (
        jax.grad(lambda x, f=f: jax.vmap(f)(x).sum())(xs) for f in (split(step), step)
    )
    assert_same(actual, expected, 1e-4)


def test_while_loop_is_not_recomputed(split):
    def f(x):
        return apply_cheap_ops(x * jax.lax.while_loop(lambda n: n < 3, lambda n: n + 1, x.argmin()))

    forward, backward = list_gradient_calls(split(f), X)
    assert len(forward.outvars) == 2 and "while" not in format_callee(backward)


def test_expensive_recomputation_is_rejected_for_small_savings(split):
    def f(x, y):
        return x * apply_cheap_ops(y)

    _, backward = list_gradient_calls(split(f), X, X)
    assert "sin" not in format_callee(backward)


@pytest.mark.slow
def test_linearize_does_not_rematerialize():
    _, linear = jax.linearize(cached_subfunction(apply_cheap_ops), X)
    assert "cos" not in str(jax.make_jaxpr(linear)(X))


@pytest.mark.parametrize("has_effect", [False, True])
def test_callback_is_not_recomputed(has_effect):
    calls = []

    def record_call(x):
        calls.append(1)
        return x

    def f(x):
        call = jax.experimental.io_callback if has_effect else jax.pure_callback
        return apply_cheap_ops(x * call(record_call, X, jax.lax.stop_gradient(x))).sum()

    gradient = jax.block_until_ready(jax.grad(cached_subfunction(f))(X))
    assert calls == [1]
    assert_same(gradient, jax.grad(f)(X), 1e-4)


@pytest.mark.filterwarnings("ignore::cachekit.CachekitWarning")
def test_gradient_exports_with_symbolic_shapes():
    def f(x):
        return jnp.sin(jnp.sin(x.T @ x)).sum()

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    exported = jax.export.export(jax.jit(jax.grad(cached_subfunction(f))))(shape)
    assert_same(exported.call(X.reshape(4, 2)), jax.grad(f)(X.reshape(4, 2)))


def differentiate_scan(f):
    return jax.grad(lambda x: jax.lax.scan(lambda x, _: (f(x), x), x, length=3)[1].sum())


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacrev,
        differentiate_scan,
        lambda f: lambda x: jax.vmap(jax.jacrev(f))(jnp.stack([x, x / 2])),
        lambda f: jax.hessian(lambda x: f(x).sum()),
        lambda f: jax.jacrev(jax.grad(lambda x: f(x).sum())),
        lambda f: jax.jacrev(jax.checkpoint(f)),
    ],
    ids=["reverse", "scan", "vmap", "forward over reverse", "reverse over reverse", "checkpoint"],
)
def test_rematerialized_derivatives_match_jax(split, transform):
    def f(x):
        for _ in range(3):
            x = jnp.sin(x * TABLE) * jnp.cos(x[::-1]) + jnp.tanh(x) * x.sum()
        return x

    assert "tanh" in format_callee(list_gradient_calls(split(f), X)[1])
    assert_same(jax.jit(transform(split(f)))(X), jax.jit(transform(f))(X), 1e-3)


def apply_gelu_layer(w, x):
    return jax.nn.gelu(x @ w)


@jax.custom_vjp
def custom_max(x):
    return x.max(0)


custom_max.defvjp(lambda x: (m := x.max(0), (x, m)), lambda saved, g: (g * (saved[0] == saved[1]),))

POOLING_FUNCTIONS = {
    "max": lambda y: y.max(0),
    "min": lambda y: (-y).min(0),
    "in a jit": jax.jit(lambda y: y.max(0)),
    "in a scan": lambda y: jax.lax.map(lambda y: y.max(0), y[None]),
    "in a custom rule": custom_max,
    "explicit mask": lambda y: jnp.where(y >= jax.lax.stop_gradient(y).max(0), y, 0).sum(0),
    "low-temperature softmax": lambda y: (jax.nn.softmax(y * 1e9, axis=0) * y).sum(0),
}


@pytest.mark.parametrize("pool", POOLING_FUNCTIONS.values(), ids=POOLING_FUNCTIONS)
def test_gradient_of_maximum_matches_jax(pool):
    def f(w, x):
        return pool(apply_gelu_layer(w, x)).sum()

    split = jax.jit(jax.grad(cached_subfunction(f)))
    for seed in range(5):
        normal = np.random.default_rng(seed).standard_normal
        w = normal((4, 8), np.float32)
        x = normal((2048, 4), np.float32)
        assert_same(split(w, x), jax.grad(f)(w, x), 1e-3)


def get_backward_jaxpr(f):
    """Return the backward jaxpr of `f` between two sequences that are cheap to recompute."""

    def apply_smooth_ops(x):
        for _ in range(8):
            x = jnp.sin(x) * x
        return x

    _, backward = list_gradient_calls(
        cached_subfunction(lambda x: apply_smooth_ops(f(apply_smooth_ops(x)))), X
    )
    assert "= sin " in format_callee(backward), "nothing is recomputed"
    return backward.params["call_jaxpr"]


DISCONTINUOUS_FUNCTIONS = {
    "= gt ": lambda x: jnp.where(x > 0.3, x, -x),
    "= eq ": lambda x: x * x.max(),
    "= argmax[": lambda x: x * x[x.argmax()],
    "= floor ": lambda x: x * jnp.floor(x * 9),
    "= round[": lambda x: x * jnp.round(x * 9),
    "= sign ": lambda x: x * jnp.sign(x - 0.3),
    "= rem ": lambda x: x * jax.lax.rem(x, 0.1),
    "= sort[": jnp.sort,
    "= atan2 ": lambda x: x * jnp.arctan2(x - 0.3, -1),
    "= le ": lambda x: jax.lax.cond(x[0] <= 0.3, jnp.sin, jnp.cos, x),
    "= ge ": jax.jit(lambda x: x * (x >= 0.3)),
    "new_dtype=int32": lambda x: x * (x * 9).astype(int),
    "new_dtype=float16": lambda x: x * jax.lax.stop_gradient(x).astype(jnp.float16),
    "= scatter[": lambda x: x * X.at[np.array([1, 1])].set(jax.lax.stop_gradient(x[:2])),
}


@pytest.mark.parametrize("jaxpr_text", DISCONTINUOUS_FUNCTIONS)
def test_discontinuous_operation_runs_only_in_forward_pass(jaxpr_text):
    assert jaxpr_text in str(
        jax.make_jaxpr(jax.grad(lambda x: DISCONTINUOUS_FUNCTIONS[jaxpr_text](x).sum()))(X)
    )
    assert jaxpr_text not in str(get_backward_jaxpr(DISCONTINUOUS_FUNCTIONS[jaxpr_text]))


def apply_domain_guard(x):
    return jnp.where(x > 0.3, x * x, 1) * 3


GUARDED_FUNCTIONS = {
    "sqrt": lambda x: jnp.sqrt(apply_domain_guard(x)),
    "log": lambda x: jnp.log(apply_domain_guard(x)),
    "div": lambda x: 1 / apply_domain_guard(x),
    "a negative power": lambda x: apply_domain_guard(x) ** -2,
    "in a jit": lambda x: jax.jit(lambda x: jnp.exp(x * 2))(apply_domain_guard(x)),
    "the operand of a jit": lambda x: jax.jit(jnp.log)(apply_domain_guard(x)),
    "shifted by a maximum": lambda x: jnp.exp(x - jax.lax.stop_gradient(x).max()),
}


def iter_unsafe_equations(jaxpr, recomputed=()):
    """Yield the ill-conditioned equations whose last operand is recomputed."""
    recomputed = set(recomputed)
    for eqn in jaxpr.eqns:
        is_recomputed = [isinstance(atom, Var) and atom in recomputed for atom in eqn.invars]
        for sub_jaxpr in _jax.jaxprs_in_params(eqn.params):
            recomputed_inputs = itertools.compress(sub_jaxpr.invars, is_recomputed)
            yield from iter_unsafe_equations(sub_jaxpr, recomputed_inputs)
        is_ill_conditioned = (
            eqn.primitive.name in ("sqrt", "log", "exp", "div") or eqn.params.get("y", 0) < 0
        )
        if is_ill_conditioned and is_recomputed[-1]:
            yield eqn
        recomputed.update(eqn.outvars)


@pytest.mark.parametrize("f", GUARDED_FUNCTIONS.values(), ids=GUARDED_FUNCTIONS)
def test_guarded_operand_is_not_recomputed(f):
    assert not list(iter_unsafe_equations(get_backward_jaxpr(f)))


def test_unguarded_operand_may_be_recomputed():
    assert list(iter_unsafe_equations(get_backward_jaxpr(lambda x: jnp.log(x + 2))))


def test_complex_sqrt_is_discontinuous():
    (eqn,) = jax.make_jaxpr(jax.lax.sqrt)(X + 0j).eqns
    assert not RematerializationPolicy(jax.make_jaxpr(jax.lax.sin)(X).eqns).can_rematerialize(eqn)


def test_residual_of_a_comparison_in_backward_pass_is_exact():
    """The backward pass of a nested subfunction has equations that read no tangent."""
    backward = jax.make_jaxpr(lambda a, b, t: jax.lax.select(a * 2 > 1, t * b, t))(X, X, X)
    a, _, tangent = backward.invars
    exact = RematerializationPolicy(backward.eqns).get_exact_inputs(backward.eqns, [tangent])
    assert exact.intersection(backward.invars) == {a}


def test_random_bits_are_not_recomputed():
    jaxpr = jax.make_jaxpr(jax.random.bits)(jax.random.key(0, impl="rbg"))
    assert not all(map(RematerializationPolicy(jaxpr.eqns).can_rematerialize, jaxpr.eqns))
