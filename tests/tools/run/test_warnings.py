"""`cachekit run` reports warnings to the user, without the script observing them."""

import json

import pytest

NUMERICS = """
    import random, jax, jax.numpy as jnp
    def all_reduce(x): return jax.lax.psum(x, "i")
    def noisy(x): return x * random.random()
    def run_job(_=None):
        jax.jit(lambda x: noisy(x) + 1)(1.0)
        return float(jax.pmap(lambda x: all_reduce(x) + 1, "i")(jnp.ones(1))[0])
"""
SPLIT = "--split", "numerics:all_reduce,numerics:noisy", "--trace", "cached"
TEST_MODULE = """
    import subprocess, sys, numerics
    def test_in_process(capfd):
        assert numerics.run_job() == 2 and capfd.readouterr().err == ""
    def test_in_subprocess():
        code = "import numerics; numerics.run_job()"
        command = [sys.executable, "-Werror::UserWarning", "-c", code]
        assert subprocess.run(command, capture_output=True, check=True).stderr == b""
"""


@pytest.fixture(autouse=True)
def project_files(project):
    project.write("numerics.py", NUMERICS)
    project.write(
        "job.py", "import sys, numerics; numerics.run_job(); print('end', file=sys.stderr)"
    )


@pytest.mark.parametrize("test_filter", ["in_process", "in_subprocess"])
def test_pytest_suite_passes_with_warnings_as_errors(project, test_filter):
    project.write("test_job.py", TEST_MODULE)
    process = project.run_cli(
        "run", "--json", *SPLIT, "-m", "pytest", "-Werror::UserWarning", "-k", test_filter
    )
    *lines, summary_line = process.stderr.splitlines()
    summary = json.loads(summary_line)
    assert (summary["inlined"], summary["always_traced"]) == (["all_reduce"], ["noisy"])
    assert lines == [f"cachekit: {message}" for message in summary["warnings"]] and len(lines) == 2
    assert "all_reduce is inlined" in lines[1] and "boundary=" not in lines[1]


def test_warning_is_printed_immediately_and_once(project):
    process = project.run_cli("run", *SPLIT, "job.py", PYTHONWARNINGS="error::UserWarning")
    traced, inlined, end, summary = process.stderr.splitlines()
    assert "noisy" in traced and "all_reduce is inlined" in inlined and end == "end"
    assert summary.endswith("Inlined: all_reduce. Traced in every process: noisy.")


def test_strict_mode_raises(project):
    process = project.run_cli("run", *SPLIT, "job.py", status=1, CACHEKIT_STRICT=1)
    assert "CachekitError: all_reduce is inlined" in process.stderr


def test_call_inside_stored_derivative_is_not_reported_as_always_traced(project):
    code = """
        import jax, jax.numpy as jnp
        from jax.experimental.ode import odeint  # Its backward rule calls it again.
        def decay(z, t, k): return -k * z
        jax.jit(jax.grad(lambda k: odeint(decay, 1.0, jnp.arange(2.0), k).sum())).trace(1.0)
    """
    project.write("ode.py", code)
    arguments = (
        "run",
        "--json",
        "--split",
        "jax.experimental.ode:odeint",
        "--trace",
        "cached",
        "ode.py",
    )
    first, second = (json.loads(project.run_cli(*arguments).stderr) for _ in range(2))
    assert (first["traces"], first["always_traced"], second["traces"]) == (2, [], 0)
