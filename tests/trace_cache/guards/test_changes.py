"""No change in `CHANGES` gives a stale result, within a process or after a restart."""

import jax
import pytest
from helpers import Project
from skipping import expect_trace_warning
from trace_cache.guards.changes import CHANGES, EAGER_CHANGES, Case

import cachekit
from cachekit import cached_subfunction

UNREADABLE = {"memory view", "generator"}
# These cases have opaque or unbounded state, or state that tracing mutates.
ALWAYS_TRACED = {
    *(*UNREADABLE, "globals()", "eval", "dictionary that the trace touches"),
    *("OmegaConf", "OmegaConf as an argument", "eval_str", "ForwardRef.evaluate", "getmodule"),
}
# These cases are comparable within a process, but not across processes.
NEVER_STORED = {*ALWAYS_TRACED, "lock"}
TRACED_AFTER_A_RESTART = {*NEVER_STORED, "absl flag"}


@pytest.fixture(autouse=True)
def restored_environment(monkeypatch):
    for name in ("GAIN_OF_A_TEST", "OTHER_GAIN_OF_A_TEST"):
        monkeypatch.setenv(name, "")


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """Share one cache among all cases, since they compile only two distinct programs."""
    return tmp_path_factory.mktemp("changes")


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize("name", CHANGES)
def test_change_is_detected_by_new_outer_trace(name, trace, shared_cache):
    with Case(name) as case, expect_trace_warning(trace == "cached" and name in NEVER_STORED):
        f = cached_subfunction(case.module.f, trace=trace, cache=shared_cache)
        args = case.module.args
        assert jax.jit(lambda x: f(x, *args))(1.0) == 2
        with cachekit.record() as log:
            jax.eval_shape(lambda x: f(x, *args) + f(x, *args), 1.0)
        assert log.traces == 0 or name in ALWAYS_TRACED, log
        case.change()
        assert jax.jit(lambda x: f(x, *args))(1.0) == 3


@pytest.mark.parametrize("name", EAGER_CHANGES)
def test_change_is_detected_by_eager_call(name, shared_cache):
    with Case(name) as case:
        f = cached_subfunction(case.module.f, cache=shared_cache)
        args = case.module.args
        with cachekit.record() as log:
            assert [f(1.0, *args) for _ in range(3)] == [2, 2, 2]
        if name in UNREADABLE:
            assert log.traces == 3, log
        else:
            # The first trace may fill a cache inside the object.
            assert log.traces <= 1 + (name in ALWAYS_TRACED), log
        case.change()
        assert f(1.0, *args) == 3


@pytest.mark.slow
def test_change_is_detected_after_restart(tmp_path):
    code = """
        from trace_cache.guards.changes import CHANGES, Case
        result = {}
        for name in CHANGES:
            with Case(name) as case, cachekit.record() as case_log:
                if os.environ["CHANGE"]:
                    case.change()
                f = cached_subfunction(case.module.f, trace="cached", name=name)
                value = f(1.0, *case.module.args)
            reasons = [event.reason for event in case_log.events if event.kind == "trace"]
            result[name] = value, reasons
    """
    project = Project(tmp_path)
    first, same, changed = (
        project.run(code, warnings=None, CHANGE=change, PYTHONHASHSEED=seed).result
        for seed, change in enumerate(["", "", "1"])
    )
    for run, gain in [(first, 2), (same, 2), (changed, 3)]:
        assert [name for name in CHANGES if run[name][0] != gain] == []
    traced = {name: reasons for name, (_, reasons) in same.items() if reasons}
    assert traced.keys() == TRACED_AFTER_A_RESTART, traced
