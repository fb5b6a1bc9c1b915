"""`cachekit run` behaves like `python`, with functions split and whole programs cached."""

import json
import signal

import pytest
from helpers import entries, finish, store_entry

PHYSICS = """
    import jax.numpy as jnp
    def step(x): return jnp.sin(x) * 2
    def unused(x): return x
"""
TRAIN = """
    import sys, jax, physics
    print(jax.jit(lambda x: physics.step(x) + int(sys.argv[1]))(0.0))
"""
SPLIT = "--split", "physics:step"


@pytest.fixture(autouse=True)
def project_files(project):
    project.write("physics.py", PHYSICS)
    project.write("train.py", TRAIN)


def run_with_summary(project, *arguments, **options):
    process = project.run_cli("run", "--json", *arguments, **options)
    return process.stdout, json.loads(process.stderr.splitlines()[-1])


def list_jax_entries(directory):
    return sorted(directory.glob("*-cache"))


def test_caller_edit_reuses_subfunction(project):
    output, first = run_with_summary(project, *SPLIT, "--trace", "cached", "train.py", 1)
    assert (output, first["compiles"], first["traces"]) == ("1.0\n", 1, 1)
    output, edited = run_with_summary(project, *SPLIT, "--trace", "cached", "train.py", 2)
    assert (output, edited["compiles"], edited["traces"], edited["hits"]) == ("2.0\n", 0, 0, 1)
    process = project.run_cli("run", *SPLIT, "--split", "physics:unused", "train.py", 2)
    (line,) = process.stderr.splitlines()
    assert "Split programs: 1 loaded, 0" in line and "Whole programs: 1 loaded, 0" in line
    assert "Never called" in line and line.endswith("split function: physics:unused.")
    code = "import physics; jax.jit(cached_subfunction(physics.step))(0.0)"
    assert project.run(code).hits == 1


@pytest.mark.parametrize("invocation", [["sub/show.py"], ["-m", "sub.show"]])
def test_script_sees_same_interpreter_state_as_python(project, invocation):
    code = """
        import sys
        main = sys.modules["__main__"]
        print(sys.argv, sys.path, __name__, __file__, main.__dict__ is globals(), __package__)
        print("jax" in sys.modules, sys.gettrace(), sys.modules["sitecustomize"].MARK)
        sys.exit(7)
    """
    project.write("sub/show.py", code)
    project.write("site/sitecustomize.py", "MARK = 'user'")
    arguments = [*invocation, "--json", "--split", "x", "--", "-m", ""]
    path = project.path / "site"
    actual = project.run_cli("run", *SPLIT, *arguments, status=7, PYTHONPATH=path)
    assert actual.stdout == finish(project.start_python(*arguments, PYTHONPATH=path)).stdout != ""


def test_tracebacks_and_signals_match_python(project):
    project.write("fail.py", "1 / 0")
    expected_stderr = finish(project.start_python("fail.py")).stderr
    assert project.run_cli("run", "fail.py", status=1).stderr.startswith(expected_stderr)
    # A shell's background job ignores SIGINT, and so do its children.
    install_handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    # Python handles a signal that arrives just before a sleep only after that sleep.
    wait = "import time; print(flush=True); [time.sleep(0.1) for _ in range(1000)]"
    project.write("wait.py", f"{install_handler}; {wait}")
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        process = project.start_python("-m", "cachekit", "run", "wait.py")
        process.stdout.readline()
        process.send_signal(signal_number)
        assert finish(process).returncode == -signal_number


def test_script_functions_are_split_in_spawned_workers(project):
    code = """
        import multiprocessing, jax, physics
        @jax.custom_jvp
        def scale(x): return x * 3
        scale.defjvps(lambda t, _, x: t * 5)
        def compute_gradient(x): return float(jax.grad(lambda x: scale(x) + physics.step(x))(x))
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(compute_gradient, [0.0]))
    """
    project.write("pool.py", code)
    output, summary = run_with_summary(project, "--split", "pool:scale,physics:step", "pool.py")
    assert (output, summary["traces"], summary["never_called"]) == ("[7.0]\n", 2, [])


@pytest.mark.parametrize(
    "configured_by", ["variable", "config before compile", "config after compile"]
)
def test_user_configured_jax_cache_is_unchanged(project, cache_dir, configured_by):
    jax_cache = project.path / "jax_cache"
    has_compiled = configured_by == "config after compile"
    uses_config = configured_by != "variable"
    code = f"""
        import jax
        if {has_compiled}: jax.jit(jax.numpy.cos)(0.0)
        if {uses_config}: jax.config.update("jax_compilation_cache_dir", "{jax_cache}")
        jax.jit(jax.numpy.sin)(0.0)
        print(jax.config.jax_persistent_cache_min_compile_time_secs)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e-9)
        jax.jit(jax.numpy.tan)(0.0)
    """
    project.write("job.py", code)
    variable = jax_cache if configured_by == "variable" else None
    assert run_with_summary(project, "job.py", JAX_COMPILATION_CACHE_DIR=variable)[0] == "1.0\n"
    assert any("tan" in path.name for path in list_jax_entries(jax_cache))
    assert not list_jax_entries(cache_dir)


def test_default_directory_is_under_xdg_cache_home(project):
    run_with_summary(project, *SPLIT, "train.py", 1, CACHEKIT_DIR=None, XDG_CACHE_HOME=project.path)
    assert entries(project.path / "cachekit")


def test_eviction_skips_jax_cache_entries(project, cache_dir):
    old = store_entry("old", 60_000, age=900)
    new = store_entry("new", 60_000)
    jax_entry = cache_dir / f"jit_f-{'0' * 64}-cache"
    jax_entry.write_bytes(bytes(60_000))
    run_with_summary(project, "train.py", 1, CACHEKIT_MAX_SIZE="100k")
    assert [path.exists() for path in (old.path, new.path, jax_entry)] == [False, True, True]


@pytest.mark.parametrize("name", ["equinox.nn:MLP.__call__", "jax.nn:gelu"])
def test_target_in_package_imported_by_cachekit_is_split(project, name):
    code = """
        import equinox, jax
        mlp = equinox.nn.MLP(2, 2, 4, 2, key=jax.random.key(0))
        jax.jit(lambda x: mlp(jax.nn.gelu(x)))(jax.numpy.ones(2))
    """
    project.write("mlp.py", code)
    summary = run_with_summary(project, "--split", name, "mlp.py")[1]
    assert (summary["compiles"], summary["inlined"]) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--split", "phisics:step", "train.py"], "Did you mean physics?"),
        (["--split", "physics:stpe", "train.py"], "Did you mean physics:step?"),
        (["--split", "physics:stpe", "physics.py"], "Did you mean physics:step?"),
        (["--trace", "skip", "train.py"], "'always', 'cached'"),
        (["trian.py"], "There is no file trian.py"),
        (["-m", "trian"], "Did you mean train?"),
    ],
)
def test_invalid_arguments_exit_with_usage_error(project, arguments, message):
    process = project.run_cli("run", *arguments, status=2)
    assert message in process.stderr and "Traceback" not in process.stderr and not process.stdout


def test_run_warm_and_watch_read_pyproject(project):
    project.write("pyproject.toml", '[tool.cachekit]\nsplit = ["physics:step"]\ntrace = "cached"')
    assert json.loads(project.run_cli("warm", "--json", "train.py", 1).stdout)["compiles"] == 1
    assert "hit step" in project.run_cli("watch", "train.py", 1, CACHEKIT_LOG=1).stderr
    summary = run_with_summary(project, "train.py", 1)[1]
    assert (summary["hits"], summary["traces_skipped"]) == (1, 1)
    assert run_with_summary(project, "--split", "physics:unused", "train.py", 1)[1]["hits"] == 0


@pytest.mark.parametrize("command", ["warm", "watch"])
def test_warm_and_watch_forward_arguments_worker_events_and_exit_status(project, command):
    project.write("pyproject.toml", '[tool.cachekit]\nsplit = ["physics:step"]')
    project.write("worker.py", f"{TRAIN}    for x in 1.0, 1: jax.jit(abs)(x)")
    code = """
        import os, subprocess, sys
        assert sys.argv[1:] == ["--json"] and "jax" not in sys.modules
        subprocess.run([sys.executable, "worker.py", "1"])
        os._exit(5)
    """
    project.write("main.py", code)
    process = project.run_cli(command, "--json", "main.py", "--json", status=5)
    report = json.loads(process.stdout)
    assert "--json follows the script" in process.stderr
    if command == "warm":
        assert report["compiles"] == 1
    else:
        assert [finding["function"] for finding in report["findings"]] == ["abs"]
