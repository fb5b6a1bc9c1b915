"""The choice of the cache directory, corrupt entries, and concurrent writers."""

import jax
import jax.numpy as jnp
import pytest
from helpers import entries, finish, read_report

import cachekit
from cachekit import Cache, cached_subfunction

TWO_FUNCTIONS_SCRIPT = (
    "result = [cached_subfunction(f)(2.0) for f in (lambda x: x * 3, lambda x: x + 3)]"
)


def test_default_directory_precedence(monkeypatch, tmp_path, cache_dir):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "jax"))
    try:
        assert Cache().directory == cache_dir
        monkeypatch.delenv("CACHEKIT_DIR")
        assert Cache().directory == tmp_path / "jax" / "cachekit"
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
    assert Cache().directory == tmp_path / "user" / "cachekit"


def test_directory_can_change_after_first_call(tmp_path, cache_dir):
    cached = cached_subfunction(jnp.sin)
    cached(1.0)
    cachekit.configure(cache=tmp_path / "later")
    try:
        cached(1.0)
        cached_subfunction(jnp.cos, cache=Cache(tmp_path / "own"))(1.0)
    finally:
        cachekit.configure(cache=None)
    directories = cache_dir, tmp_path / "later", tmp_path / "own"
    assert [len(entries(directory)) for directory in directories] == [1, 1, 1]


def test_corrupt_entries_are_replaced(project, cache_dir):
    project.run(TWO_FUNCTIONS_SCRIPT)
    truncated, flipped = entries(cache_dir)
    truncated.write_bytes(truncated.read_bytes()[:-100])
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    repaired = project.run(TWO_FUNCTIONS_SCRIPT, warnings=2)
    assert (repaired.result, repaired.compiles) == ([6, 5], 2)
    assert project.run(TWO_FUNCTIONS_SCRIPT).hits == 2


def test_entry_under_wrong_key_is_not_loaded(project, cache_dir):
    project.run(TWO_FUNCTIONS_SCRIPT)
    first, second = entries(cache_dir)
    second.write_bytes(first.read_bytes())
    assert project.run(TWO_FUNCTIONS_SCRIPT, warnings=1).result == [6, 5]


def test_uncreatable_directory_warns_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(cachekit.CachekitWarning, match="Cannot write") as caught:
        for n in (1, 2):
            assert cached_subfunction(lambda x, n=n: x + n, cache=tmp_path / "file/x")(1) == 1 + n
    assert len(caught) == 1


def test_concurrent_processes_compile_one_key_once(project):
    code = (
        "result = cached_subfunction(lambda x: sum(jnp.sort(x * i) for i in range(30)))(np.ones(2))"
    )
    processes = [project.start(code, file=f"{index}.py") for index in range(8)]
    runs = [read_report(process) for process in processes]
    assert [run.result for run in runs] == [[435, 435]] * 8
    assert (sum(run.compiles for run in runs), sum(run.hits for run in runs)) == (1, 7)


def test_importing_cachekit_does_not_import_jax(project):
    code = "import sys, cachekit; cachekit.Cache().directory; print('jax' in sys.modules)"
    assert finish(project.start_python("-c", code)).stdout == "False\n"
