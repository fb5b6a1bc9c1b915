"""Helpers that compare results with plain JAX, and run code in a subprocess."""

import copy
import hashlib
import json
import os
import subprocess
import sys
import textwrap
import time
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
lazy import pytest

import cachekit
from cachekit._cache.storage.config import StoreConfig
from cachekit._cache.storage.entry import Description, Header
from cachekit._cache.storage.tiers import TieredStore

# For a process that compiles a large program and hardly runs it.
QUICK_COMPILES = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
# For a test of interpreter shutdown. See site/sitecustomize.py.
FULL_SHUTDOWN = {"TEST_FULL_SHUTDOWN": "1"}


def assert_same(actual, expected, tolerance=1e-5):
    """Assert equal pytree structure, shapes, dtypes and weak types, and values within rounding."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        if not isinstance(expected_leaf, jax.Array | np.ndarray):
            assert actual_leaf == expected_leaf
            continue
        assert jax.typeof(actual_leaf) == jax.typeof(expected_leaf)
        if jnp.issubdtype(expected_leaf.dtype, jax.dtypes.prng_key):
            actual_leaf = jax.random.key_data(actual_leaf)
            expected_leaf = jax.random.key_data(expected_leaf)
        if jnp.issubdtype(expected_leaf.dtype, jnp.inexact):
            leaf_tolerance = max(tolerance, 2 * float(jnp.finfo(expected_leaf.dtype).eps))
            actual_leaf, expected_leaf = (
                np.asarray(x).astype(np.complex128) for x in (actual_leaf, expected_leaf)
            )
            np.testing.assert_allclose(
                actual_leaf, expected_leaf, rtol=leaf_tolerance, atol=leaf_tolerance
            )
        elif expected_leaf.dtype != jax.float0:
            np.testing.assert_array_equal(actual_leaf, expected_leaf)


def by_name(fun, **options):
    """Return `fun` as `cachekit.split` wraps it."""
    module = sys.modules["split_by_name"] = ModuleType("split_by_name")
    module.fun = fun
    patch = cachekit.split("split_by_name:fun", **options)
    subfunction = sys.modules.pop("split_by_name").fun
    patch.undo()  # The module that defines it has it under its own name too.
    return copy.copy(subfunction)


def store_entry(name, size=10, age=0):
    """Write an entry that holds no real program, and return its key and its path."""
    key = hashlib.sha256(name.encode()).hexdigest()
    store = TieredStore(StoreConfig())
    store.write_entry(Header(key, "program", name), Description({}), os.urandom(size))
    os.utime(store.local.get_entry_path(key), (time.time() - age,) * 2)
    return SimpleNamespace(key=key, path=store.local.get_entry_path(key))


def entries(directory):
    return sorted(directory.glob("*.entry"))


_PRELUDE = """\
import gc, json, os, sys, warnings
gc.disable()  # Traversing what the imports create is a large part of a short run.
import jax, jax.numpy as jnp, numpy as np
import cachekit{libraries}
from helpers import assert_same
gc.freeze()
gc.enable()
{before}
from cachekit import cached_subfunction
warnings.simplefilter("always", cachekit.CachekitWarning)
result = None
_recording = cachekit.record()
log = _recording.__enter__()
"""
_REPORT = """
_recording.__exit__(None, None, None)
print("\\nREPORT", json.dumps(dict(
    result=result, traces=log.traces, compiles=log.compiles, hits=log.hits, fallbacks=log.fallbacks,
    reasons=[e.reason for e in log.events if e.kind == "compile"],
    trace_reasons=[e.reason for e in log.events if e.kind == "trace"],
), default=lambda x: np.asarray(x).tolist()))
"""


class Project:
    """A user's directory. Each `run` is a new process on the same cache, with a timeout."""

    def __init__(self, path):
        self.path = path

    def write(self, name, code):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(code))
        return file

    def start(self, *code, before="", cores=None, file="script.py", **env):
        if cores and not hasattr(os, "sched_setaffinity"):
            pytest.skip("this system cannot set a process's CPU affinity")
        affinity_code = (
            f"import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])\n"
        )
        libraries = ", equinox" if any("equinox" in part for part in (before, *code)) else ""
        text = _PRELUDE.format(before=textwrap.dedent(before), libraries=libraries)
        text += "\n".join(map(textwrap.dedent, code)) + _REPORT
        return self.start_python(self.write(file, (affinity_code if cores else "") + text), **env)

    def start_python(self, *arguments, **env):
        directory = os.path.dirname(__file__)
        path = os.pathsep.join([directory, os.path.join(directory, "site"), *sys.path])
        env = {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1", **env}
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.path,
            env={name: str(value) for name, value in env.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_cli(self, *arguments, status=0, seconds=120, **env):
        completed = finish(self.start_python("-m", "cachekit", *arguments, **env), seconds)
        assert completed.returncode == status, completed.stdout + completed.stderr
        return completed

    def run(self, *code, warnings=0, seconds=120, **options):
        """Run code that may set `result`. Return that, the log's counts, and the output."""
        return read_report(self.start(*code, **options), warnings, seconds)


def finish(process, seconds=120):
    try:
        stdout, stderr = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def read_report(process, warnings=0, seconds=120):
    completed = finish(process, seconds)
    assert completed.returncode == 0, completed.stderr
    assert warnings is None or completed.stderr.count("CachekitWarning: ") == warnings, (
        completed.stderr
    )
    stdout, _, rest = completed.stdout.partition("\nREPORT ")
    report, _, at_exit = rest.partition("\n")
    return SimpleNamespace(**json.loads(report), stdout=stdout + at_exit, stderr=completed.stderr)
