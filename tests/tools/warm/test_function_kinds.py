"""After any warming method, a real call of any kind of function compiles nothing."""

import pytest
from helpers import finish

SERVER = """
    import functools
    import equinox as eqx, jax, jax.numpy as jnp, numpy as np
    from flax import nnx
    import cachekit

    def make_layer(factor): return lambda w, x: jnp.tanh(x @ w) * factor
    def apply_power(w, x, power): return (x @ w) ** power
    class Model:
        @jax.jit(static_argnums=0)
        def apply(self, w, x): return x @ w - 4
        def __hash__(self): return 0
        def __eq__(self, other): return True
    inner = cachekit.cached_subfunction(make_layer(5), trace="cached")
    row_sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
    KINDS = {
        "jax.jit": jax.jit(make_layer(1)),
        "cachekit.jit": cachekit.jit(make_layer(2)),
        "Equinox": eqx.filter_jit(make_layer(3)),
        "NNX": nnx.jit(make_layer(4)),
        "partial": functools.partial(jax.jit(apply_power, static_argnames="power"), power=3),
        "method": Model().apply,
        "caller": jax.jit(lambda w, x: jax.vmap(inner, (None, 0))(w, x) + 1),
        "sharded": jax.jit(make_layer(6)),
    }

    def make_arguments(kind, length):
        w = np.ones((4, 4), "f")
        x = np.ones((length, 4), "f")
        if kind == "sharded":
            return w, jax.device_put(x, row_sharding)
        return jax.device_put(w, jax.devices()[0]), x

    def make_shapes(kind, length):
        sharding = row_sharding if kind == "sharded" else None
        x = jax.ShapeDtypeStruct((length, 4), "f", sharding=sharding)
        return jax.ShapeDtypeStruct((4, 4), "f"), x

    def list_jobs():
        return [
            (function, args)
            for kind, function in KINDS.items()
            for args in (make_arguments(kind, 2), make_shapes(kind, 4))
        ]

    if __name__ == "__main__":
        with cachekit.record() as log:
            for kind, f in KINDS.items():
                for length in (2, 4):
                    jax.block_until_ready(f(*make_arguments(kind, length)))
        print(log.traces)
"""
WARM = "import cachekit, server\nfor f, args in server.list_jobs(): cachekit.warm(f, *args)"
WARM_MANY = """
import cachekit, server
for name in ("jax.jit", "cachekit.jit", "Equinox", "NNX", "partial", "method", "caller", "sharded"):
    jobs = [args for f, args in server.list_jobs() if f is server.KINDS[name]]
    results = cachekit.warm_many(server.KINDS[name], jobs, processes=1)
    errors = [result.error for result in results]
    assert errors == [None, None], errors
"""


@pytest.fixture(autouse=True)
def server(project, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    project.write("server.py", SERVER)


def run_server(project, **env):
    """Run the server. Return the names of the modules that XLA dumped, and the trace count."""
    dumps = project.path / "dumps"
    process = project.run_cli("run", "server.py", XLA_FLAGS=f"--xla_dump_to={dumps}", **env)
    return [[path.name for path in dumps.glob("*.before_optimizations.txt")], int(process.stdout)]


def test_empty_cache_compiles_every_function(project):
    compiled, traces = run_server(project)
    assert len(compiled) >= 16 and traces


@pytest.mark.parametrize(
    "interpreter_arguments",
    [
        ["-c", WARM],
        pytest.param(["-c", WARM_MANY], marks=pytest.mark.slow),
        ["-m", "cachekit", "warm", "server.py"],
    ],
    ids=["warm", "warm_many", "script"],
)
def test_warmed_server_compiles_nothing(project, interpreter_arguments):
    process = finish(project.start_python(*interpreter_arguments), 300)
    assert process.returncode == 0, process.stderr
    assert run_server(project) == [[], 0]


def test_warmed_jobs_pass_check_and_load_from_bundle_and_remote(project, tmp_path):
    project.run_cli("warm", "--check", "server:list_jobs", status=1)
    project.run_cli("warm", "server:list_jobs", CACHEKIT_REMOTE=tmp_path / "remote")
    project.run_cli("warm", "--check", "server:list_jobs")
    project.run_cli("export", "bundle.zip")
    project.run_cli("import", "bundle.zip", CACHEKIT_DIR=tmp_path / "image")
    assert run_server(project, CACHEKIT_DIR=tmp_path / "image", CACHEKIT_READ_ONLY=1) == [[], 0]
    remote = {"CACHEKIT_DIR": tmp_path / "new", "CACHEKIT_REMOTE": tmp_path / "remote"}
    assert run_server(project, **remote) == [[], 0]


def test_failed_jobs_are_reported_and_do_not_stop_others(project):
    code = """
        import jax, numpy as np
        (n,) = jax.export.symbolic_shape("n")
        symbolic = jax.ShapeDtypeStruct((n,), "f")
        jobs = [(np.shape, (1.0,)), (jax.jit(abs), (symbolic,)), (jax.jit(abs), (1.0,))]
    """
    project.write("few.py", code)
    process = project.run_cli("warm", "few:jobs", status=1)
    output = process.stdout + process.stderr
    assert "Job 1 failed" in output and "runs no program" in output
    assert "Job 2 failed" in output and "symbolic" in output and "Job 3" not in output


def test_program_in_jax_cache_is_stored_too(project, tmp_path):
    project.write("one.py", "import jax\njobs = jax.jit(lambda x: x * 7), (1.0,)\njobs[0](1.0)")
    jax_cache_env = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert finish(project.start_python("one.py", **jax_cache_env)).returncode == 0
    assert list(tmp_path.glob("jit__lambda-*-cache"))
    code = """
        import one
        with cachekit.record() as warm_log:
            cachekit.warm(one.jobs[0], 1.0)
        result = warm_log.whole_compiles, warm_log.whole_hits
    """
    assert project.run(code, **jax_cache_env).result == [0, 1]
    project.run_cli("warm", "--check", "one:jobs")
