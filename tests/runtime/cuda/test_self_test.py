"""The logic of the self-test, on the CPU."""

import json
from importlib.metadata import version

import pytest
from helpers import QUICK_COMPILES, entries

from cachekit import Cache

REQUIRE_SELF_TEST = """
    from cachekit import _runtime
    _runtime.SELF_TESTED_PLATFORMS.add("cpu")
    _runtime.self_test.WORKER_MODULE = "faulty"
    _runtime.self_test.TIMEOUT_SECONDS = {timeout}
"""
FAULTY_WORKER = """
    import os, time
    from cachekit._runtime.cpu import native
    from cachekit._runtime.self_test_worker import _CALLERS, handle_request
    if "lower_correctly" not in {fault!r}:  # The first program fails, so no other is compared.
        for name in list(_CALLERS)[1:]:
            del _CALLERS[name]
    open("self_test_runs", "a").write("x")
    lower_correctly = native.lower_native_call
    native.lower_native_call = lambda ctx, operands, jaxpr, info: {fault}
"""
CALLS = "result = [cached_subfunction(lambda x: x + n)(1) for n in (1, 2)]"


@pytest.fixture(autouse=True)
def quick_compiles(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", QUICK_COMPILES["XLA_FLAGS"])


@pytest.mark.parametrize(
    ("fault", "timeout", "reason"),
    [
        ("operands", 60, "wrong result for the program with loops"),
        ("os.abort()", 60, "killed its process (Aborted)"),
        ("bytes(1 << 60)", 60, "raised MemoryError"),
        ("time.sleep(999)", 1, "timed out after 1 s"),
        ("lower_correctly(ctx, operands, jaxpr, info)", 60, None),
    ],
)
def test_result_selects_the_boundary_and_is_cached(project, fault, timeout, reason):
    project.write("faulty.py", FAULTY_WORKER.format(fault=fault))
    strict_env = {"JAX_NUMPY_RANK_PROMOTION": "raise"}  # The self-test must not inherit this.
    for _ in range(2):
        run = project.run(
            REQUIRE_SELF_TEST.format(timeout=timeout),
            CALLS,
            warnings=int(bool(reason)),
            **strict_env,
        )
        assert (run.result, run.fallbacks) == ([2, 3], 2 if reason else 0)
        assert (reason or "") in run.stderr
    is_transient = "Memory" in (reason or "") or timeout == 1
    assert (project.path / "self_test_runs").read_text() == ("xx" if is_transient else "x")


def test_info_command_repeats_the_self_test(project):
    project.write("faulty.py", FAULTY_WORKER.format(fault="operands"))
    project.run(REQUIRE_SELF_TEST.format(timeout=60), CALLS, warnings=1)
    info = json.loads(project.run_cli("info", "--self-test", "--json").stdout)
    assert info["boundary"] == "native" and "passed its self-test" in info["reason"]
    assert project.run(REQUIRE_SELF_TEST.format(timeout=60), CALLS).fallbacks == 0


def test_key_has_the_cachekit_version_and_no_jax_settings(project, cache_dir):
    project.write("faulty.py", FAULTY_WORKER.format(fault="operands"))
    remote = project.path / "remote"
    for setting in ("", "jax.config.update('jax_enable_x64', True)"):
        project.run(
            setting, REQUIRE_SELF_TEST.format(timeout=60), CALLS, warnings=1, CACHEKIT_REMOTE=remote
        )
    assert (project.path / "self_test_runs").read_text() == "x" and not entries(remote)
    assert Cache().show(Cache().ls()[0].key)["parts"]["cachekit"] == version("jax-cachekit")


def test_environment_variable_skips_the_self_test(project):
    assert (
        project.run(REQUIRE_SELF_TEST.format(timeout=60), CALLS, CACHEKIT_SELF_TEST=0).compiles == 2
    )


def test_exclusive_process_device_is_tested_in_process(project):
    exclusive_worker = """
        import os
        assert str(os.getpid()) == os.environ["OWNER"], "the device is busy"
        from cachekit._runtime.self_test_worker import handle_request
    """
    project.write("faulty.py", exclusive_worker)
    setup = REQUIRE_SELF_TEST.format(timeout=60) + "    os.environ['OWNER'] = str(os.getpid())"
    assert "info --self-test" in project.run(setup, CALLS, warnings=1).stderr
    info = project.run(setup, "result = cachekit.Cache().info(self_test=True)").result
    assert "passed" in info["reason"]
    assert project.run(setup, CALLS).fallbacks == 0
