"""Which changes to a program or to the environment change its cache key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

import cachekit
from cachekit import cached_subfunction
from cachekit._cache.keys import machine
from cachekit._cache.keys.module import compute_module_digest
from cachekit._cache.keys.program import compute_structural_digest

X = np.ones(3, np.float32)


def count_compiles(*functions):
    with cachekit.record() as log:
        for fun in functions:
            cached_subfunction(fun)(X)
    return log.compiles


def wrap_in_context(context, fun):
    def wrapper(x):
        with context():
            return fun(x)

    return wrapper


def sample_normal(x):
    return jax.random.normal(jax.random.key(0), (3,)) + x


def make_named_jit(name):
    def fun(x):
        return jnp.sin(x)

    fun.__name__ = name
    return jax.jit(fun)


def with_callback(fun):
    return lambda x: jax.pure_callback(np.cos, x, fun(x))


DIFFERENT_KEY_PAIRS = {
    "operation": (jnp.sin, jnp.cos),
    "literal": (lambda x: x * 2, lambda x: x * 3),
    "sign of zero": (lambda x: x * 0.0, lambda x: x * -0.0),
    "sign of NaN": (lambda x: jnp.copysign(x, np.nan), lambda x: jnp.copysign(x, -np.nan)),
    "small table": (lambda x: x * np.array([1, 2, 3]), lambda x: x * np.array([1, 2, 4])),
    "operand order": (lambda x: jnp.sin(x) - x, lambda x: x - jnp.sin(x)),
    "result order": (lambda x: (x + 1, x * 2), lambda x: (lambda a, b: (b, a))(x + 1, x * 2)),
    "parameter": (lambda x: jax.lax.cumsum(x), lambda x: jax.lax.cumsum(x, reverse=True)),
    "precision": (lambda x: x @ x, lambda x: jnp.dot(x, x, precision="highest")),
    "threefry": (
        sample_normal,
        wrap_in_context(lambda: jax.threefry_partitionable(False), sample_normal),
    ),
    "metadata": (jnp.sin, wrap_in_context(lambda: set_xla_metadata(a="b"), jnp.sin)),
    "operation with a callback": (with_callback(jnp.sin), with_callback(jnp.tan)),
}
SAME_KEY_PAIRS = {
    "names": (make_named_jit("a"), make_named_jit("b")),
    "names with a callback": (
        with_callback(make_named_jit("a")),
        with_callback(make_named_jit("b")),
    ),
    "dead code": (jax.lax.sin, lambda x: (jnp.cos(x), jax.lax.sin(x))[1]),
    "passed through": (jax.lax.sin, lambda x: (x, jax.lax.sin(x))),
    "shared or duplicated callee": (
        lambda x: (lambda f: f(f(x)))(make_named_jit("a")),
        lambda x: make_named_jit("a")(make_named_jit("b")(x)),
    ),
}


@pytest.mark.parametrize("pair", DIFFERENT_KEY_PAIRS.values(), ids=DIFFERENT_KEY_PAIRS)
def test_semantic_change_gives_a_new_key(pair):
    assert count_compiles(*pair) == 2


@pytest.mark.parametrize("pair", SAME_KEY_PAIRS.values(), ids=SAME_KEY_PAIRS)
def test_equivalent_programs_share_a_key(pair):
    assert count_compiles(*pair) == 1


@pytest.mark.parametrize("name", ["sin", "custom"])
def test_custom_primitive_is_keyed_by_its_lowering(name):
    def make_subfunction(rule):
        primitive = Primitive(name)
        primitive.def_abstract_eval(lambda x, **_: x)
        mlir.register_lowering(primitive, mlir.lower_fun(rule, multiple_results=False))
        return cached_subfunction(lambda x: primitive.bind(x))

    assert [make_subfunction(lambda x, n=n: x * n)(1.0) for n in (2, 3)] == [2, 3]


def test_unsupported_parameter_gives_no_structural_digest():
    jaxpr = jax.make_jaxpr(jax.lax.sin)(X)
    assert compute_structural_digest(jaxpr)
    unsupported = jax.make_jaxpr(jax.lax.sin)(X + 1)
    unsupported = unsupported.replace(
        jaxpr=unsupported.jaxpr.replace(
            eqns=[unsupported.eqns[0].replace(params={"accuracy": object()})]
        )
    )
    assert compute_structural_digest(unsupported) is None


def test_common_operations_have_a_structural_digest():
    def fun(key, a):
        a = jax.lax.scan(lambda c, row: (c + row, jax.nn.relu(c)), a[0], a)[1]
        a = jax.lax.cond(a[0, 0] > 0, jax.checkpoint(jnp.sort), jax.nn.softmax, a)
        a = jax.lax.while_loop(lambda a: a.sum() < 9, lambda a: a.at[1].add(a[0] @ a), a)
        return jnp.linalg.solve(a, jax.random.normal(key, (3,))), jnp.convolve(a[0], a[1])

    assert compute_structural_digest(jax.make_jaxpr(fun)(jax.random.key(0), jnp.eye(3)))


def test_module_digest_ignores_only_function_names():
    def compute_digest(function, target, text):
        return compute_module_digest(
            f'func.func private @{function}() {{ custom_call @{target}() {{a = "{text}"}} }}'
        )

    assert compute_digest("f", "t", "x") == compute_digest("g", "t", "x")
    assert compute_digest("f", "f", "x") != compute_digest("g", "g", "x")
    assert compute_digest("f", "t", "@f") != compute_digest("g", "t", "@g")


def test_cuda_package_version_follows_sys_path_order(tmp_path, monkeypatch):
    for version in ("1.0", "2.0"):
        (tmp_path / version / f"nvidia_cublas-{version}.dist-info").mkdir(parents=True)
        monkeypatch.syspath_prepend(tmp_path / version)
        assert machine._get_cuda_package_versions()["nvidia_cublas"] == version


def test_cpus_are_distinguished_without_proc_cpuinfo(monkeypatch):
    monkeypatch.setattr(machine, "_read_cpu_info", dict)
    components = []
    for fingerprint in ("m1", "m2"):
        monkeypatch.setattr(machine._jax, "compute_cpu_fingerprint", fingerprint.upper)
        components.append(machine.get_cpu_components.__wrapped__())
    assert components[0] != components[1]


def collect_event_keys(directory):
    with cachekit.record() as log:
        cached_subfunction(jnp.sin, cache=directory).warm(jnp.ones(3))
    return [(event.kind, event.key) for event in log.events if event.kind != "trace"]


def test_key_excludes_jax_cache_directory(tmp_path):
    expected_keys = collect_event_keys(tmp_path / "one")
    with jax._src.config.compilation_cache_dir(str(tmp_path / "jax")):
        assert collect_event_keys(tmp_path / "other") == expected_keys


@pytest.mark.parametrize(
    "flag", ["xla_gpu_per_fusion_autotune_cache_dir", "xla_autotune_cache_dir"]
)
def test_key_excludes_autotune_directory(project, flag):
    code = """
        with cachekit.enable():
            jax.jit(cached_subfunction(jnp.sin))(np.float32(1))
        result = log.compiles, log.whole_compiles
    """
    runs = [project.run(code, XLA_FLAGS=f"--{flag}={project.path / name}") for name in "ab"]
    assert [run.result for run in runs] == [[1, 1], [0, 0]]
