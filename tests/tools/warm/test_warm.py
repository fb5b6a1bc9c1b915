"""`warm`, `warm_many` and `cachekit warm` fill a cache ahead of time."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from helpers import entries

import cachekit
from cachekit import Cache, cached_subfunction


def make_outer(executions):
    @cached_subfunction
    def step(x):
        jax.debug.callback(lambda: executions.append(1))
        return jnp.sin(x) * x

    return lambda x, n: jax.value_and_grad(lambda x: jax.vmap(step)(x[:n]).sum())(x)


@pytest.mark.parametrize(
    "jit", [lambda f: f, lambda f: jax.jit(f, static_argnums=1), eqx.filter_jit]
)
def test_warm_compiles_every_variant_from_shapes_without_executing(jit):
    executions = []
    log = cachekit.warm(jit(make_outer(executions)), jax.ShapeDtypeStruct((4, 3), jnp.float32), 2)
    assert (log.compiles, executions) == (2, [])
    with cachekit.record() as log:
        jax.block_until_ready(jit(make_outer(executions))(jnp.ones((4, 3)), 2))
    assert log.compiles == 0 and executions


def test_warm_after_clean_stores_entries_again(cache_dir):
    outer = jax.jit(cached_subfunction(jnp.sin))
    cachekit.warm(outer, 1.0)
    Cache().clean()
    cachekit.warm(outer, 1.0)
    assert len(entries(cache_dir)) == 2


GRID = """
    import dataclasses
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        x: jax.Array

    @cached_subfunction
    def step(state):
        assert len(state.x) != 3, "three is unsupported"
        if len(state.x) == 4:
            os.abort()
        return jnp.sin(state.x)

    jax.config.update("jax_enable_x64", True)
    jobs = [(State(jax.ShapeDtypeStruct((n,), float)),) for n in (2, 3, 4, 5)]
"""
CHECK = """
    result = [job_result.error for job_result in results]
    with cachekit.record() as later_log:
        step(State(jnp.ones(2))), step(State(jnp.ones(5)))
    assert (later_log.hits, later_log.compiles) == (2, 0), later_log
"""
DASK = """
    from distributed import Client
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=2, **local) as client:
        results = cachekit.warm_many(jax.jit(step), jobs, executor=client.get_executor())
"""


@pytest.mark.parametrize(
    "warm_statement", ["results = cachekit.warm_many(jax.jit(step), jobs)", DASK]
)
def test_failed_and_crashed_jobs_do_not_stop_others(project, warm_statement):
    first, failed, crashed, last = project.run(GRID, warm_statement, CHECK).result
    assert first is last is None and "three is unsupported" in failed and "Aborted" in crashed


SCRIPT = """
    import sys, cachekit, jax, jax.numpy as jnp
    step = cachekit.cached_subfunction(jnp.sin)
    def make_jobs():
        return [(step, (jnp.ones(n),)) for n in (7, 8)]
    if __name__ == "__main__":
        print("sum", step(jnp.zeros(int(sys.argv[2]))).sum())
"""


def test_warm_command_runs_and_checks_script(project, cache_dir):
    project.write("train.py", SCRIPT)
    cold = project.run_cli("warm", "--check", "train.py", "--size", 3, status=1)
    assert "sum 0.0" in cold.stdout and "would be compiled" in cold.stdout
    assert not cache_dir.exists()
    process = project.run_cli("warm", "--json", "train.py", "--size", 3)
    assert json.loads(process.stdout)["compiles"] == 1 and "compile sin" in process.stderr
    project.run_cli("warm", "--check", "train.py", "--size", 3)
    resized = project.run_cli("warm", "--check", "train.py", "--size", 4, status=1)
    assert "x: f32[3] -> f32[4]" in resized.stdout


def test_warm_command_imports_function(project):
    project.write("package/train.py", SCRIPT)
    assert (
        "Compiled 2"
        in project.run_cli("warm", "--cache-dir", "here", "package.train:make_jobs").stdout
    )
    assert entries(project.path / "here")
    for target, message in [
        ("package.train:absent", "defines no 'absent'"),
        ("absent:make_jobs", "no module 'absent'"),
        ("absent.py", "no file absent.py"),
    ]:
        assert message in project.run_cli("warm", target, status=2).stderr


def test_warm_fails_on_untrusted_directory(project, cache_dir):
    cache_dir.mkdir(exist_ok=True)
    cache_dir.chmod(0o777)
    project.write("a.py", "import cachekit; cachekit.cached_subfunction(lambda x: x + 1)(1.0)")
    assert "Any user can write" in project.run_cli("warm", "a.py", status=1).stdout
