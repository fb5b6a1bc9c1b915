"""The store's guarantees and tools also apply to whole programs."""

import json
import os
import random
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import entries, finish
from whole import COMPILED, LOADED, as_job, run

import cachekit
from cachekit._cache.storage import remote
from cachekit._tools.cli.tables import format_entry_table

X = np.ones(3, np.float32)


def test_corrupt_entry_is_replaced(cache_dir):
    run(jnp.sin, X)
    [file] = entries(cache_dir)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.warns(cachekit.CachekitWarning, match="is refused: its checksum"):
        assert run(jnp.sin, X).counts == COMPILED
    assert run(jnp.sin, X).counts == LOADED


def test_unsigned_entry_is_rejected(monkeypatch):
    run(jnp.sin, X)
    monkeypatch.setenv("CACHEKIT_SECRET", "secret")
    with pytest.warns(cachekit.CachekitWarning, match="not signed"):
        assert run(jnp.sin, X).counts == COMPILED
    assert run(jnp.sin, X).counts == LOADED


def test_entries_are_group_writable_under_any_umask(cache_dir):
    cache_dir.mkdir()
    cache_dir.chmod(0o2775)
    previous_umask = os.umask(0o077)
    try:
        run(jnp.sin, X)
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in cache_dir.iterdir()} == {0o664}


def test_bundle_and_remote_transfer_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEKIT_REMOTE", str(tmp_path / "remote"))
    run(jnp.sin, X)
    remote.wait_for_all_uploads()
    cachekit.Cache().export_bundle(tmp_path / "bundle.zip")
    monkeypatch.setenv("CACHEKIT_DIR", str(tmp_path / "second"))
    assert run(jnp.sin, X).counts == LOADED
    monkeypatch.delenv("CACHEKIT_REMOTE")
    monkeypatch.setenv("CACHEKIT_DIR", str(tmp_path / "third"))
    assert cachekit.Cache().import_bundle(tmp_path / "bundle.zip").fit_this_machine == 1
    assert run(jnp.sin, X).counts == LOADED


def test_least_recently_used_entry_is_evicted_on_write(cache_dir, monkeypatch):
    funs = [lambda x, n=n: x * n for n in range(2, 6)]
    for fun in funs[:3]:
        run(fun, X)
    for file in entries(cache_dir):
        os.utime(file, (1000, 1000))
    run(funs[0], X)
    size = sum(path.stat().st_size for path in entries(cache_dir))
    monkeypatch.setenv("CACHEKIT_MAX_SIZE", str(size))
    run(funs[3], X)
    assert len(entries(cache_dir)) == 2
    assert run(funs[0], X).counts == LOADED


def test_whole_programs_have_separate_stats_and_operations_are_folded():
    run(jnp.sin, X)
    run(jnp.sin, X)
    with cachekit.enable():
        jnp.cbrt(np.ones((3, 1, 7), np.float32))
    cache = cachekit.Cache()
    stats = cache.stats()
    assert (stats.entries, stats.hits, stats.misses) == (0, 0, 0)
    assert (stats.whole_entries, stats.whole_hits, stats.whole_misses) == (2, 1, 2)
    table = format_entry_table(cache.ls(), collapse=True)
    assert "job" in table and "cbrt" not in table and "single operations" in table
    assert [explanation.name for explanation in cache.explain()] == ["job"]
    assert [explanation.name for explanation in cache.explain("cbrt")] == ["cbrt"]


def test_warm_stores_jitted_caller(cache_dir):
    job = as_job(jnp.sin)
    with cachekit.enable():
        assert cachekit.warm(job, X).whole_compiles == 1
        cachekit.Cache().clean()
        assert cachekit.warm(job, X).whole_compiles == 1
    assert run(jnp.sin, X).counts == LOADED


SHARDED_SCRIPT = """
import sys, jax, jax.numpy as jnp, numpy as np
devices = jax.devices()[:: int(sys.argv[1])]
mesh = jax.sharding.Mesh(np.array(devices), ("i",))
x = jax.device_put(np.arange(16.0).reshape(4, 4), jax.NamedSharding(mesh, jax.P("i")))
@jax.jit
def train(x):
    y = jax.shard_map(lambda x: x + jax.lax.axis_index("i"), mesh=mesh, in_specs=jax.P("i"),
                      out_specs=jax.P("i"))(x)
    return y, jnp.linalg.cholesky(y @ y.T + 100 * jnp.eye(4)).sum()
y, total = train(x)
print([(s.device.id, float(s.data.sum())) for s in y.addressable_shards], float(total))
"""


def test_sharded_program_works_with_run_and_warm(project):
    project.write("train.py", SHARDED_SCRIPT)
    env = {"JAX_NUM_CPU_DEVICES": 4}

    def run_with_cachekit(step):
        process = project.run_cli("run", "--json", "train.py", step, **env)
        summary = json.loads(process.stderr.splitlines()[-1])
        return process.stdout, summary["jax_compiles"]

    project.run_cli("warm", "train.py", 1, **env)
    assert run_with_cachekit(1) == (finish(project.start_python("train.py", 1, **env)).stdout, 0)
    check = project.run_cli("warm", "--check", "train.py", "--", -1, status=1, **env)
    assert "train" in check.stdout and "would be compiled" in check.stdout
    assert run_with_cachekit(-1)[0] == finish(project.start_python("train.py", -1, **env)).stdout
    assert cachekit.Cache().verify(load=True) == []


# Each child is forked before JAX initializes a backend. That is much faster than a new interpreter.
FORK_PRELUDE = """
import os, sys, time, traceback
import jax, numpy as np, cachekit, filelock
cachekit.enable()
def fork_child(job):
    if not (pid := os.fork()):
        try:
            os._exit(job())
        except BaseException:
            traceback.print_exc()
            os._exit(99)
    return pid
def wait_for_exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
def count_compiles(count):
    with cachekit.record() as log:
        for n in range(count):
            assert jax.jit(lambda x: x * (n + 2))(np.float32(1)) == n + 2.0
    return log.whole_compiles
"""


def run_forking_script(project, code):
    process = finish(project.start_python(project.write("forks.py", FORK_PRELUDE + code)))
    assert process.returncode == 0, process.stderr
    return process


def test_only_one_of_eight_processes_count_compiles(project):
    code = """
pids = [fork_child(lambda: count_compiles(3)) for _ in range(8)]
print(sum(map(wait_for_exit_code, pids)))
"""
    first, second = (int(run_forking_script(project, code).stdout) for _ in range(2))
    assert (first, second) == (len(cachekit.Cache().ls()), 0)


def test_killed_writers_leave_store_usable(project):
    kill_delays = [random.Random(seed).uniform(0, 0.004) for seed in range(8)]
    code = f"""
for delay in {kill_delays}:
    def job():
        from cachekit._cache.storage import TieredStore
        import threading
        write = TieredStore.write_entry
        def write_and_kill(*args):
            threading.Timer(delay, os.kill, [os.getpid(), 9]).start()
            write(*args)
        TieredStore.write_entry = write_and_kill
        return count_compiles(30)
    assert wait_for_exit_code(fork_child(job)) == -9
count_compiles(10)
"""
    assert "Warning" not in run_forking_script(project, code).stderr.replace("RuntimeWarning", "")
    assert cachekit.Cache().verify() == []


def test_full_disk_leaves_store_usable(project):
    code = """
import resource, signal
def compile_with_full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
    return count_compiles(2)
jobs = compile_with_full_disk, lambda: count_compiles(2), lambda: count_compiles(2)
counts = [wait_for_exit_code(fork_child(job)) for job in jobs]
assert counts[0] == counts[1] >= 2 and counts[2] == 0, counts
"""
    assert run_forking_script(project, code).stderr.count("CachekitWarning: Cannot write to") == 1


JAX_CACHE_SCRIPT = """
import sys, jax, jax.numpy as jnp
table = jnp.zeros(3) + 1
jax.config.update("jax_compilation_cache_dir", "jax_cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(lambda x: jnp.sin(x) * 2)(table))
"""


def test_jax_cache_configured_by_script_is_unchanged(project, tmp_path):
    project.write("job.py", JAX_CACHE_SCRIPT)
    expected_output = finish(project.start_python("job.py")).stdout
    jax_cache_files = sorted((tmp_path / "jax_cache").glob("*-cache"))
    for _ in range(2):
        assert project.run_cli("run", "job.py").stdout == expected_output
    assert jax_cache_files and sorted((tmp_path / "jax_cache").glob("*-cache")) == jax_cache_files
    shutil.rmtree(tmp_path / "jax_cache")
    assert (
        cachekit.Cache().ls("<lambda>")
        and project.run_cli("run", "job.py").stdout == expected_output
    )
