"""Reads outside the dependency graph are validated on a new outer trace and after a restart."""

import argparse
import concurrent.futures
import datetime
import decimal
import functools
import glob
import importlib.util
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
import uuid
import warnings
from compression import zstd
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from skipping import cached

import cachekit
from cachekit import CachekitWarning, cached_subfunction
from cachekit._trace_cache.guards import external_inputs, recording


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    os.makedirs(tmp_path / "work" / "parts")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("GAIN_OF_A_TEST", "")
    monkeypatch.setattr(sys, "argv", ["program"])
    with decimal.localcontext(), np.printoptions():
        yield


def write_gain_file(gain):
    Path("gain").write_text(str(gain))


def create_part_files(gain):
    for i in range(gain):
        Path(f"parts/{i}").touch()


def export_gain(gain):
    os.environ["GAIN_OF_A_TEST"] = str(gain)


def change_directory(gain):
    os.makedirs(f"../{gain}", exist_ok=True)
    os.chdir(f"../{gain}")
    write_gain_file(gain)


def parse_gain_argument():
    parser = argparse.ArgumentParser()
    parser.add_argument("gain", type=int)
    return parser.parse_args().gain


def read_gain_file():
    with open("gain") as file:
        return json.load(file)


def read_compressed():
    with zstd.open("gain") as file:
        return file.read()[0]


def read_via_descriptor():
    with os.fdopen(os.open("gain", os.O_RDONLY)) as file:
        return int(file.read())


# For each input, a function that sets the gain and one that reads it.
READS = {
    "open": (write_gain_file, read_gain_file),
    "pathlib": (write_gain_file, lambda: int(Path("gain").read_bytes())),
    "a descriptor": (write_gain_file, read_via_descriptor),
    "np.loadtxt": (write_gain_file, lambda: float(np.loadtxt("gain"))),
    "np.fromfile": (write_gain_file, lambda: np.fromfile("gain", sep=" ")[0]),
    "jnp.load": (lambda gain: np.save("gain", gain), lambda: jnp.load("gain.npy")),
    "SciPy": (
        lambda gain: scipy.io.savemat("gain.mat", {"gain": gain}),
        lambda: scipy.io.loadmat("gain.mat")["gain"].item(),
    ),
    "listdir": (create_part_files, lambda: len(os.listdir("parts"))),
    "glob": (create_part_files, lambda: len(glob.glob("parts/*"))),
    "exists": (create_part_files, lambda: 2 + os.path.exists("parts/2")),
    "is_file": (create_part_files, lambda: 2 + Path("parts/2").is_file()),
    "Path.info": (create_part_files, lambda: 2 + Path("parts/2").info.exists()),
    "Path.glob": (create_part_files, lambda: len(list(Path("parts").glob("*")))),
    "Path.walk": (create_part_files, lambda: len(next(Path("parts").walk())[2])),
    "Path.resolve": (change_directory, lambda: int(Path().resolve().name)),
    "zstd": (
        lambda gain: Path("gain").write_bytes(zstd.compress(bytes([gain]))),
        read_compressed,
    ),
    "size": (lambda gain: write_gain_file("x" * gain), lambda: os.path.getsize("gain")),
    "a relative path": (change_directory, read_gain_file),
    "working directory": (change_directory, lambda: int(Path.cwd().name)),
    "command line": (
        lambda gain: sys.argv.__setitem__(slice(1, None), [str(gain)]),
        parse_gain_argument,
    ),
    "environb": (export_gain, lambda: int(os.environb[b"GAIN_OF_A_TEST"])),
    "a copy of the environment": (export_gain, lambda: int(os.environ.copy()["GAIN_OF_A_TEST"])),
    "expandvars": (export_gain, lambda: int(os.path.expandvars("$GAIN_OF_A_TEST"))),
    "decimal context": (
        lambda gain: setattr(decimal.getcontext(), "prec", gain),
        lambda: str(decimal.Decimal(1) / 3).count("3"),
    ),
    "print options": (
        lambda gain: np.set_printoptions(precision=gain),
        lambda: str(np.array([1 / 3])).count("3"),
    ),
}


def run_in_new_trace(f):
    """Call `f` under a new outer trace. Return the result and the number of traces."""
    with cachekit.record() as log:
        jaxpr = jax.make_jaxpr(lambda x: f(x))(1.0)
    return float(jax.extend.core.jaxpr_as_fun(jaxpr)(1.0)[0]), log.traces


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("recording")


@pytest.mark.parametrize("scope", ["in one process", "after a restart"])
@pytest.mark.parametrize("name", READS)
def test_external_input_is_compared_by_value(name, scope, shared_cache):
    set_gain, read = READS[name]
    fun = lambda x: x * read()  # noqa: E731
    reused = cached_subfunction(fun, cache=shared_cache)

    def call():
        redecorated = cached_subfunction(fun, trace="cached", cache=shared_cache)
        return run_in_new_trace(reused if scope == "in one process" else redecorated)

    set_gain(2)
    assert [call(), call()] == [(2, 1), (2, 0)]
    set_gain(3)
    assert [call(), call()] == [(3, 1), (3, 0)]


def test_file_is_compared_by_content_and_named_in_reason():
    def get_trace_reasons(gain):
        write_gain_file(gain)
        with cachekit.record() as log:
            assert cached(lambda x: x * float(np.loadtxt("gain")))(1.0) == gain
        return [event.reason for event in log.events if event.kind == "trace"]

    assert [get_trace_reasons(2), get_trace_reasons(2), get_trace_reasons(3)][1:] == [
        [],
        ["the file gain changed"],
    ]


def test_change_to_file_too_large_to_hash_is_detected(monkeypatch):
    monkeypatch.setattr(external_inputs, "_MAX_HASHED_BYTES", 0)
    subfunction = cached_subfunction(lambda x: x * read_gain_file())
    write_gain_file(2)
    assert [run_in_new_trace(subfunction) for _ in range(2)] == [(2, 1), (2, 0)]
    write_gain_file(30)
    assert run_in_new_trace(subfunction) == (30, 1)


def test_write_only_file_is_not_an_input():
    def fun(x):
        with open("log", "a") as file:
            file.write("traced")
        return x

    assert [run_in_new_trace(cached(fun))[1] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("wrap_inner", [cached, cached_subfunction])
@pytest.mark.parametrize("wrap_outer", [cached, cached_subfunction])
def test_caller_inherits_reads_of_reused_trace(wrap_inner, wrap_outer):
    fun = lambda x: x * read_gain_file()  # noqa: E731
    write_gain_file(2)
    run_in_new_trace(wrap_inner(fun))
    inner = wrap_inner(fun)
    run_in_new_trace(inner)
    outer = wrap_outer(lambda x: inner(x) + 1)
    assert run_in_new_trace(outer)[0] == 3
    write_gain_file(3)
    assert run_in_new_trace(outer)[0] == 4


@pytest.mark.parametrize("wrap", [cached, cached_subfunction])
def test_file_read_by_custom_rule_is_an_input(wrap):
    scaled = jax.custom_jvp(lambda x: x)
    scaled.defjvps(lambda t, _, x: t * read_gain_file())
    subfunction = wrap(lambda x: scaled(x))
    for gain in (2, 3):
        write_gain_file(gain)
        assert run_in_new_trace(jax.grad(subfunction))[0] == gain


def test_reads_of_rule_memoized_by_another_transformation_are_inputs():
    scaled = jax.custom_jvp(lambda x: x)
    scaled.defjvps(lambda t, _, x: t * read_gain_file())

    def make_forward_derivative(f):
        return lambda x: jax.jvp(f, (x,), (1.0,))[1]

    write_gain_file(2)
    subfunction = cached(lambda x: scaled(x))
    sum_derivatives = lambda x: jax.grad(subfunction)(x) + make_forward_derivative(subfunction)(x)  # noqa: E731
    assert run_in_new_trace(sum_derivatives)[0] == 4
    write_gain_file(3)
    assert run_in_new_trace(make_forward_derivative(cached(subfunction.__wrapped__)))[0] == 3


def test_reads_of_rule_first_run_in_another_subfunction_are_inputs():
    scaled = jax.custom_jvp(lambda x: x)
    scaled.defjvps(lambda t, _, x: t * read_gain_file())
    inner = cached_subfunction(lambda x: scaled(x))
    write_gain_file(2)
    assert run_in_new_trace(cached_subfunction(jax.grad(inner)))[0] == 2
    write_gain_file(3)
    assert run_in_new_trace(jax.grad(inner))[0] == 3


def bind_socket():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))


def read_in_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(read_gain_file).result()


def read_device():
    with open("/dev/zero", "rb") as file:
        file.read(1)


def read_mujoco_timestep():
    import mujoco

    return mujoco.MjModel.from_xml_path("model.xml").opt.timestep


CLOCK = time.perf_counter
UNCACHEABLE_READS = {
    "time.time": lambda: time.time(),
    "time.perf_counter": lambda: CLOCK(),
    "now": lambda: datetime.datetime.now(),
    "uuid.uuid4": lambda: uuid.uuid4(),
    "os.getpid": lambda: os.getpid(),
    "DirEntry.stat": lambda: [(stat := entry.stat) and stat() for entry in os.scandir()],
    "datetime.now": lambda: [datetime.datetime.fromordinal(1), datetime.datetime.now()],
    "time.time_ns": lambda: [functools.partial(f)() for f in (tuple, time.time_ns)],
    "thread.get_native_id": lambda: threading.get_native_id(),
    "uses a socket": bind_socket,
    "starts a process": lambda: subprocess.run(["true"], check=True),
    "calls concurrent.futures": read_in_thread,
    "not a regular file": read_device,
    "unseeded": lambda: np.random.default_rng().random(),
    "global random number generator": lambda: scipy.sparse.random(2, 2, 0.5),
    "random number generator": lambda: random.random(),
}


@pytest.mark.parametrize("reason", UNCACHEABLE_READS)
def test_unrepeatable_read_forces_retrace(reason):
    write_gain_file(2)
    read = UNCACHEABLE_READS[reason]
    fun = lambda x: (read(), x)[1]  # noqa: E731
    subfunction = cached_subfunction(fun)
    assert [run_in_new_trace(subfunction)[1] for _ in range(2)] == [1, 1]
    with pytest.warns(CachekitWarning, match=reason):
        assert [run_in_new_trace(cached(fun))[1] for _ in range(2)] == [1, 1]


def test_clock_in_untaken_branch_causes_no_retrace():
    fun = lambda x, is_timed=False: x * (time.time() if is_timed else 2)  # noqa: E731
    assert [run_in_new_trace(cached(fun)) for _ in range(2)] == [(2, 1), (2, 0)]


def test_native_file_reader_requires_depends_on():
    pytest.importorskip("mujoco")

    def call(gain, **options):
        Path("model.xml").write_text(f"<mujoco><option timestep='{gain}'/></mujoco>")
        return run_in_new_trace(cached_subfunction(fun, trace="cached", **options))

    fun = lambda x: x * read_mujoco_timestep()  # noqa: E731
    with pytest.warns(CachekitWarning, match="no depends_on"):
        assert [call(2), call(3)] == [(2, 1), (3, 1)]
    assert [call(gain, depends_on="model.xml") for gain in (2, 2, 3)] == [(2, 1), (2, 0), (3, 1)]


def test_trace_is_not_stored_while_other_tools_hold_monitoring_ids():
    fun = lambda x: x * 2  # noqa: E731
    with_clock = cached_subfunction(lambda x: (time.time(), x)[1])
    free_ids = [i for i in range(6) if sys.monitoring.get_tool(i) is None]
    for tool_id in free_ids:
        sys.monitoring.use_tool_id(tool_id, "another tool")
    try:
        with pytest.warns(CachekitWarning, match="holds the sys.monitoring tool ids"):
            assert [run_in_new_trace(cached(fun)) for _ in range(2)] == [(2, 1), (2, 1)]
        assert [run_in_new_trace(with_clock)[1] for _ in range(2)] == [1, 1]
    finally:
        for tool_id in free_ids:
            sys.monitoring.free_tool_id(tool_id)


def test_cached_path_status_is_a_dependency():
    def call():
        path = Path("gain")
        path.info.exists()
        Path("gain").unlink(missing_ok=True)
        return run_in_new_trace(cached(lambda x: x * (2 + path.info.exists())))[0]

    assert call() == 2
    write_gain_file(0)
    assert call() == 3


def test_warning_does_not_prevent_stored_trace():
    fun = lambda x: (warnings.warn("old", stacklevel=1), x)[1]  # noqa: E731
    with pytest.warns(UserWarning, match="old"):
        assert [run_in_new_trace(cached(fun))[1] for _ in range(2)] == [1, 0]


def test_failed_trace_leaves_os_module_unpatched():
    before = os.stat, os.getcwd, type(os.environ)
    with pytest.raises(ZeroDivisionError):
        cached(lambda x: 1 / 0)(1.0)
    assert (os.stat, os.getcwd, type(os.environ)) == before


@pytest.mark.parametrize(
    "prefixes",
    [recording._INFRASTRUCTURE_MODULE_PREFIXES, recording._TRANSFORM_MODULE_PREFIXES],
    ids=["infrastructure", "transform"],
)
def test_cachekit_module_prefixes_resolve_to_modules(prefixes):
    modules = [prefix.removesuffix(".") for prefix in prefixes if prefix.startswith("cachekit.")]
    assert modules
    assert [module for module in modules if importlib.util.find_spec(module) is None] == []


LIBRARY = {
    "__init__": "",
    "constants": "GAIN = 2.0",
    "springs": """
        import typing
        from toysim import constants
        class State(typing.NamedTuple): x: object
        def motor(x): return x * constants.GAIN
        _sizes = {}
        def advance_memoized(x): return advance(x * _sizes.setdefault("one", 1))
        def advance(x): return State(motor(x))
    """,
    "envs": """
        import importlib, sys
        from toysim import springs as _springs
        class ModuleAttribute:
            def __init__(self): self.backend = _springs
            def step(self, x): return self.backend.advance(x)
        class ModuleInDict:
            def __init__(self): self.table = {"of": sys.modules["toysim.constants"]}
            def step(self, x): return (x * self.table["of"].GAIN,)
        class ComputedImport:
            def step(self, x): return importlib.import_module("toysim.spr" + "ings").advance(x)
            def step_memoized(self, x):
                return sys.modules["toysim.spr" + "ings"].advance_memoized(x)
        class LocalImport:
            def step(self, x):
                from .constants import GAIN
                return (x * GAIN,)
    """,
}


def install_library(project):
    """Write `LIBRARY` under the user base, and return code that makes it importable."""
    site = "base/lib/python{}.{}/site-packages".format(*sys.version_info)
    for name, code in LIBRARY.items():
        project.write(f"{site}/toysim/{name}.py", code)
    return f"sys.path.append({str(project.path / site)!r})"


def test_library_that_fills_untracked_cache_skips_trace_from_third_run(project):
    code = """
        from toysim import envs
        result = cached_subfunction(envs.ComputedImport().step_memoized, trace="cached")(1.0)
    """
    base = project.path / "base"
    runs = [project.run(install_library(project), code, PYTHONUSERBASE=base) for _ in range(3)]
    assert (runs[2].result, runs[2].traces) == ([2], 0)


def test_library_patch_is_detected_through_each_access_path(project):
    code = """
        from toysim import constants, envs
        def call(step):
            with cachekit.record() as case_log:
                return jax.jit(lambda x: step(x)[0])(1.0), case_log.traces
        classes = envs.ModuleAttribute, envs.ModuleInDict, envs.ComputedImport, envs.LocalImport
        constants.GAIN = float(os.environ["GAIN"])
        steps = [cached_subfunction(cls().step, trace="cached") for cls in classes]
        result = [list(map(call, steps))]
        if os.environ["GAIN"] == "3":
            steps += [cached_subfunction(cls().step) for cls in classes]
            list(map(call, steps))
            constants.GAIN = 4.0
            result.append(sorted({call(step)[0].item() for step in steps}))
    """
    runs = [
        project.run(
            install_library(project), code, GAIN=gain, PYTHONUSERBASE=project.path / "base"
        ).result
        for gain in "223"
    ]
    assert runs == [[[[2, 1]] * 4], [[[2, 0]] * 4], [[[3, 1]] * 4, [4]]]
