"""cachekit has no effect that a script can observe, other than on its speed."""

import gc
import json
import os
import re
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FULL_SHUTDOWN, entries, finish

import cachekit
from cachekit._compiler import lookup
from cachekit._jax import patch_points

PRELUDE = "import gc, os, pickle, sys, warnings, jax, jax.numpy as jnp, numpy as np\n"
SCRIPTS = {
    "cleared environment": """
from unittest import mock
with mock.patch.dict(os.environ, clear=True):
    os.chdir("/")
    print([jax.jit(lambda x: x * rate)(np.ones(2, "f")) for rate in (0.5, 0.25)])
""",
    "mocked open": """
from unittest import mock
jax.devices()
with mock.patch("builtins.open", mock.mock_open()) as opened:
    print(jax.jit(lambda x: x + 0.5)(1.0), opened.call_count)
""",
    "live arrays": """
f = jax.jit(lambda x: x * 0.5)
print(f(1.0)), gc.collect()
print(jax.live_arrays(), [x.delete() for x in jax.live_arrays()], f(1.0))
""",
    "serialized executable": """
from jax.experimental.serialize_executable import deserialize_and_load, serialize
print(deserialize_and_load(*serialize(jax.jit(jnp.cumsum).lower(np.ones(3)).compile()))(np.ones(3)))
""",
    "large constant warning": """
jax.config.update("jax_captured_constants_warn_bytes", 100)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    jax.jit(lambda x: x + np.zeros(999, "i"))(1)
print(len(caught))
""",
    "XLA metadata": """
from jax.experimental.xla_metadata import set_xla_metadata
with set_xla_metadata(a="b"):
    print(jax.jit(lambda x: x * 2)(1))
""",
}


def parse_summary(process):
    return json.loads(process.stderr.splitlines()[-1])


@pytest.mark.parametrize("name", SCRIPTS)
def test_output_is_identical_for_plain_cold_and_warm_runs(project, cache_dir, name):
    project.write("job.py", PRELUDE + SCRIPTS[name])
    plain = finish(project.start_python("job.py"))
    cold, warm = (
        project.run_cli("run", "--json", "--constants", "dynamic", "job.py", **FULL_SHUTDOWN)
        for _ in "12"
    )
    assert cold.stdout == warm.stdout == plain.stdout != ""
    assert (parse_summary(cold)["jax_compiles"], parse_summary(warm)["jax_compiles"]) == (1, 0)
    assert len(entries(cache_dir)) == 1 and not cachekit.Cache().verify()


def test_flag_order_and_cpu_device_id_cause_no_miss(project):
    code = "jax.jit(lambda x: x * 2)(jax.device_put(1, jax.devices()[int(sys.argv[1])]))"
    project.write("job.py", PRELUDE + code)
    flags = ["--xla_force_host_platform_device_count=2", "--xla_cpu_enable_fast_math=false"]
    flags.append("--xla_cpu_enable_fast_min_max=false")
    project.run_cli("run", "job.py", 0, XLA_FLAGS=" ".join(flags))
    second_run = project.run_cli("run", "--json", "job.py", 1, XLA_FLAGS=" ".join(flags[::-1]))
    assert parse_summary(second_run)["jax_compiles"] == 0


def test_command_line_xla_flag_is_in_key(project):
    project.write("job.py", PRELUDE + "jax.jit(lambda x: x * 2)(1)")
    project.run_cli("run", "job.py")
    assert (
        parse_summary(project.run_cli("run", "--json", "job.py", "--xla_a=1"))["jax_compiles"] == 1
    )


def test_run_works_without_temporary_directory(project):
    code = "import tempfile\ndef fail(): raise FileNotFoundError\ntempfile.gettempdir = fail\n"
    project.write(
        "start.py", code + "import runpy; runpy.run_module('cachekit', run_name='__main__')"
    )
    project.write("job.py", "print(1)")
    assert finish(project.start_python("start.py", "run", "job.py")).stdout == "1\n"


def test_changed_jax_signature_falls_back_to_jax(project, cache_dir):
    before = """
        from jax._src import compiler
        original = compiler.compile_or_get_cached
        compiler.compile_or_get_cached = lambda renamed, *a, **k: original(renamed, *a, **k)
    """
    code = (
        "cachekit.enable(); result = [jit(lambda x: x * 3)(2) for jit in (jax.jit, cachekit.jit)]"
    )
    run = project.run(code, before=before, warnings=1)
    assert run.result == [6, 6] and "compile_or_get_cached" in run.stderr and not entries(cache_dir)


def test_tracing_does_not_patch_process_globals():
    def get_process_globals():
        return type(os.environ), os.stat, os.getcwd, open

    globals_during_trace = []
    with pytest.warns(cachekit.CachekitWarning, match="traced in every process"):
        cachekit.jit(lambda x, f=globals_during_trace.append: f(get_process_globals()) or x)(1.0)
    assert globals_during_trace == [get_process_globals()]


@pytest.mark.parametrize("jit", [cachekit.jit, cachekit.cached_subfunction])
def test_captured_arrays_are_freed_with_function(jit):
    references = []
    weights = np.ones(4)
    sums = []
    for i in range(3):
        data = jnp.full(1000, float(i))
        references.append(weakref.ref(data))
        sums.append(float(jit(lambda x, data=data, w=weights: (x * w).sum() + 0 * data[0])(1.0)))
        del data
        gc.collect()
        weights *= 2
    assert sums == [4, 8, 16] and [reference() for reference in references] == [None] * 3


def test_clear_caches_frees_loaded_executables():
    jax.clear_caches()
    gc.collect()
    before = set(lookup._memory_cache.values())
    jax.jit(cachekit.cached_subfunction(jnp.cumsum))(jnp.ones(3)).block_until_ready()
    assert set(lookup._memory_cache.values()) - before
    jax.clear_caches()
    gc.collect()
    assert not set(lookup._memory_cache.values()) - before


def test_schedule_that_assigns_its_own_variable_skips_trace(project):
    code = """
        import optax
        schedule = optax.cosine_decay_schedule(0.5, 10)
        result = cachekit.jit(lambda n: schedule(n))(5)
    """
    assert [(run.result, run.traces) for run in (project.run(code), project.run(code))] == [
        (pytest.approx(0.25), 1),
        (pytest.approx(0.25), 0),
    ]


def test_later_gradient_through_custom_rule_uses_call_time_state(project):
    code = """
        GAIN = 2.0
        f = cachekit.jit(lambda x: jax.nn.relu(x) * GAIN)
        f(1.0)
        GAIN = 3.0
        result = jax.grad(f)(1.0)
    """
    assert [project.run(code).result for _ in range(2)] == [2, 2]


def test_only_patch_points_assign_to_jax_attributes():
    assignment = re.compile(
        r"(?m)^\s*(setattr\((jax|_?pxla|_?pjit|_core)\b|(jax|_pxla|_core)\.[\w.]+ = )"
    )
    for file in Path(cachekit.__file__).parent.rglob("*.py"):
        assert not assignment.search(file.read_text()), file


def test_removing_interceptor_restores_original():
    original = patch_points.RUN_PYTHON_PJIT.get_patched_function()
    remove_interceptor = patch_points.RUN_PYTHON_PJIT.add_interceptor(
        lambda call_next, *args: call_next(*args)
    )
    assert (
        patch_points.RUN_PYTHON_PJIT.get_patched_function() is not original
        and jax.jit(lambda x: x + 1)(1) == 2
    )
    remove_interceptor()
    assert patch_points.RUN_PYTHON_PJIT.get_patched_function() is original
