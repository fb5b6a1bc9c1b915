"""Named axes and meshes: the trace is skipped, and equivalent programs share one entry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax import lax
from jax.sharding import AxisType
from skipping import cached, check_trace_is_skipped

import cachekit
from cachekit import cached_subfunction
from cachekit._cache.keys.program import compute_structural_digest

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(4, 3)


def step(x, u):
    y = x + jnp.clip(u, jnp.array([-1.0]), jnp.array([1.0])) * jnp.sin(x) + jnp.arange(3)
    return lax.scan(lambda y, _: (jnp.tanh(y @ jnp.eye(3)), 0), y, length=2)[0]


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((1,), ("i",), (axis_type,))


def put_on_mesh(mesh):
    return jax.device_put(X, jax.NamedSharding(mesh, jax.P()))


def make_shard_map(f, **options):
    return jax.jit(
        jax.shard_map(f, mesh=make_mesh(), in_specs=jax.P("i"), out_specs=jax.P("i"), **options)
    )


def call_under_mesh(f):
    with jax.set_mesh(make_mesh()):
        return jax.jit(f)(X, X)


EQUIVALENT_CALLERS = {
    "no mesh": lambda f: jax.jit(f)(X, X),
    "an argument on a mesh": lambda f: jax.jit(f)(X, put_on_mesh(make_mesh())),
    "on an explicit mesh": lambda f: jax.jit(f)(X, put_on_mesh(make_mesh(AxisType.Explicit))),
    "pmap": lambda f: jax.pmap(f)(X[None], X[None]),
    "named pmap": lambda f: jax.pmap(f, "j")(X[None], X[None]),
    "unchecked shard_map": lambda f: make_shard_map(f, check_vma=False)(X, X),
}
CALLERS = EQUIVALENT_CALLERS | {
    "shard_map": lambda f: make_shard_map(f)(X, X),
    "set_mesh": call_under_mesh,
}
VARIANTS = {
    "vmap": lambda f: jax.vmap(f, axis_name="batch"),
    "gradient": lambda f: jax.grad(lambda x, u: jax.vmap(f)(x, u).sum()),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("caller", CALLERS)
def test_trace_is_skipped_under_mesh_or_named_axis(caller, variant):
    check_trace_is_skipped(lambda wrap: CALLERS[caller](VARIANTS[variant](wrap(step))))


@pytest.mark.parametrize(("variant", "program_count"), [("vmap", 1), ("gradient", 2)])
def test_equivalent_callers_share_entries(variant, program_count):
    with cachekit.record() as log:
        for caller in EQUIVALENT_CALLERS.values():
            assert_same(*(caller(VARIANTS[variant](f)) for f in (cached_subfunction(step), step)))
    assert (log.compiles, log.fallbacks) == (program_count, 0)


def test_mesh_that_shards_array_is_in_digest():
    def compute_digest(size, spec):
        mesh = jax.sharding.AbstractMesh((size,), ("i",), (AxisType.Explicit,))
        x = jax.ShapeDtypeStruct((4,), np.float32, sharding=jax.NamedSharding(mesh, spec))
        return compute_structural_digest(jax.make_jaxpr(jnp.sin)(x))

    assert compute_digest(1, jax.P("i")) == compute_digest(1, jax.P())
    assert (
        len(
            {
                compute_digest(1, jax.P("i")),
                compute_digest(2, jax.P("i")),
                compute_digest(2, jax.P()),
            }
        )
        == 3
    )


def test_axis_size_is_in_key():
    def make_program(size):
        return lambda wrap: jax.vmap(wrap(lambda x: x * lax.axis_size("i")), axis_name="i")(
            X[:size]
        )

    for size in (2, 3):
        check_trace_is_skipped(make_program(size))


def test_nesting_level_of_named_axis_is_in_key():
    def make_program(outer, inner):
        def run(wrap):
            f = jax.jit(wrap(lambda x: x - lax.pmean(x, "i")))
            return jax.vmap(jax.vmap(f, axis_name=inner), axis_name=outer)(X[:3])

        return run

    check_trace_is_skipped(make_program("i", None))
    check_trace_is_skipped(make_program(None, "i"))


def test_missing_variant_is_traced_with_axes_of_its_call():
    def make_caller(wrap):
        return jax.jit(jax.vmap(wrap(lambda x: x * lax.axis_size("i") + 1), axis_name="i"))

    jax.eval_shape(make_caller(cached), X[None])
    assert_same(make_caller(cached)(X[None]), make_caller(lambda f: f)(X[None]))


def test_non_string_axis_name_is_always_traced():
    with pytest.warns(cachekit.CachekitWarning, match="whose name is not a string"):
        assert_same(jax.vmap(cached(jnp.sin), axis_name=object())(X), jnp.sin(X))


def test_trace_is_skipped_on_four_devices(project):
    code = """
        def f(x): return jnp.sin(x) * jax.lax.axis_size("i")
        x = np.arange(8.0, dtype=np.float32).reshape(4, 2)
        def run(f): return jax.pmap(jax.grad(lambda x: f(x).sum()), "i")(x)
        assert_same(run(cached_subfunction(f, trace="cached")), run(f))
    """
    flags = "--xla_force_host_platform_device_count=4"
    first, second = (project.run(code, XLA_FLAGS=flags) for _ in range(2))
    assert (first.traces, second.traces, second.compiles, second.fallbacks) == (1, 0, 0, 0)
