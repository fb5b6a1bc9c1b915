"""The commands that inspect and maintain a cache."""

import dataclasses
import errno
import json
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from click.testing import CliRunner
from helpers import entries, finish, store_entry

from cachekit import Cache, cached_subfunction
from cachekit._cache.storage import entry
from cachekit._tools.cli import main

SECONDS_PER_DAY = 86400


def invoke_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def list_entry_names(*options):
    return sorted(item["name"] for item in invoke_cli("ls", "--json", *options))


def test_dir_and_info_report_settings(tmp_path, cache_dir, monkeypatch):
    assert invoke_cli("dir") == f"{cache_dir}\n" and not cache_dir.exists()
    for arguments in [("--cache-dir", tmp_path, "dir"), ("dir", "--cache-dir", tmp_path)]:
        assert invoke_cli(*arguments, "--json") == {"directory": str(tmp_path)}
    monkeypatch.setenv("CACHEKIT_MAX_SIZE", "2 GiB")
    info = invoke_cli("info", "--json")
    assert info["settings"]["max_size"] == {"value": 2 << 30, "source": "CACHEKIT_MAX_SIZE"}
    assert info["boundary"] == "native" and "2.0 GiB (CACHEKIT_MAX_SIZE)" in invoke_cli("info")


def test_ls_show_and_stats_describe_entries(project):
    code = "jax.vmap(cached_subfunction(jnp.sin))(np.ones((4, 3), np.float32))"
    project.run(code)
    project.run(code)
    project.run(code.replace("4", "5"))
    newest, _ = invoke_cli("ls", "--json")
    assert [newest[field] for field in ("name", "variant", "shapes", "platform")] == [
        "sin",
        "vmap",
        "f32[5,3]",
        "cpu",
    ]
    assert newest["key"][:12] in invoke_cli("ls") and "CPU model" in invoke_cli(
        "show", newest["key"][:9].upper()
    )
    assert "no key like 'zz'" in invoke_cli("show", "zz", status=2)
    assert "x: f32[4,3] -> f32[5,3]" in invoke_cli("explain", "sin")
    stats = invoke_cli("stats", "--json", "--zero")
    assert (stats["hits"], stats["misses_by_reason"]) == (1, {"first compile": 1, "shape": 1})
    assert stats["entries"] == 2
    assert (Cache().stats().hits, Cache().stats().misses) == (0, 0)


def test_seconds_saved_is_compile_time_minus_load_time(project, monkeypatch):
    encode = entry.encode_entry

    def encode_with_slow_compile(header, *rest):
        return encode(dataclasses.replace(header, compile_seconds=1000.0), *rest)

    monkeypatch.setattr(entry, "encode_entry", encode_with_slow_compile)
    cached_subfunction(jnp.sinh).warm(1.0)
    assert invoke_cli("stats", "--json")["seconds_saved"] == 0
    code = "cached_subfunction(jnp.sinh)(1.0); result = [event.seconds for event in log.events]"
    _, load_seconds = project.run(code).result
    assert invoke_cli("stats", "--json")["seconds_saved"] == pytest.approx(
        1000 - load_seconds, abs=0.001
    )


def test_ambiguous_key_prefix_is_rejected():
    first_digits = [store_entry(str(i)).key[0] for i in range(17)]
    assert "Give more digits" in invoke_cli(
        "show", max(first_digits, key=first_digits.count), status=2
    )


def test_prune_and_clean_delete_selected_entries():
    for days in (1, 2, 3, 40):
        store_entry(f"day{days}", size=10_000, age=days * SECONDS_PER_DAY)
    assert "Would delete 4 entries" in invoke_cli("prune", "--max-size", "0", "--dry-run")
    assert "--older-than must be a time" in invoke_cli("prune", "--older-than", "30", status=2)
    assert "Deleted 1 entry" in invoke_cli("prune", "--older-than", "30d")
    invoke_cli("prune", "--max-size", "25 kb")
    assert list_entry_names() == ["day1", "day2"]
    invoke_cli("clean", "day2")
    assert list_entry_names() == ["day1"]


def test_unrecognized_files_are_not_deleted(tmp_path, cache_dir):
    cache_entry = store_entry("step")
    foreign_files = ["notes.entry", "my-cache", "a.lock", "b.partial", "c.keys", f"{'1' * 64}.txt"]
    for name in foreign_files:
        (cache_dir / name).write_text("user data")
    (cache_dir / f"{'2' * 64}.entry").mkdir()
    (cache_dir / f"{'3' * 64}.entry").symlink_to(cache_dir / "notes.entry")
    for command in (["verify", "--fix"], ["prune", "--max-size", "0"], ["clean"]):
        invoke_cli(*command, "--include-jax")
    assert (
        len(list(cache_dir.iterdir())) == len(foreign_files) + 2
        and not Path(cache_entry.path).exists()
    )


def test_verify_detects_and_deletes_corrupt_entry():
    good = store_entry("good")
    bad = store_entry("bad")
    Path(bad.path).write_bytes(Path(bad.path).read_bytes()[:-1])
    (failure,) = invoke_cli("verify", "--json", status=1)
    assert (failure["entry"]["key"], failure["fixed"]) == (bad.key, False)
    assert "checksum" in invoke_cli("verify", "--fix")
    assert invoke_cli("verify") == "No damage found.\n" and [item.key for item in Cache().ls()] == [
        good.key
    ]


def test_read_only_cache_rejects_fix_and_zero(monkeypatch):
    bad = store_entry("bad").path
    bad.write_bytes(b"corrupt")
    monkeypatch.setenv("CACHEKIT_READ_ONLY", "1")
    for command in (["verify", "--fix"], ["stats", "--zero"]):
        assert "set to be read-only" in invoke_cli(*command, status=2)
    assert "checksum" in invoke_cli("verify", status=1) and bad.exists()


def test_verify_deletes_only_corrupt_entries(monkeypatch):
    store_entry("unsigned")
    monkeypatch.setenv("CACHEKIT_SECRET", "right")
    store_entry("signed")
    store_entry("corrupt").path.write_bytes(b"corrupt")
    monkeypatch.setenv("CACHEKIT_SECRET", "rihgt")
    assert "CACHEKIT_SECRET, and left alone: 2 entries" in invoke_cli("verify", "--fix", "--load")
    assert list_entry_names() == ["signed", "unsigned"]

    def raise_io_error(path):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("cachekit._files.read_bytes", raise_io_error)
    assert (
        "Input/output error" in invoke_cli("verify", "--fix", status=1)
        and len(list_entry_names()) == 2
    )


def test_verify_detects_entry_that_crashes_loader(project, cache_dir):
    for name, fun in [("fine", jnp.sin), ("fatal", jnp.cosh)]:
        cached_subfunction(fun, name=name)(1.0)
    abort_hook = """
        import os
        from cachekit._cache.storage.entry import CacheEntry
        decompress = CacheEntry.decompress_payload
        def abort_on_fatal_entry(self):
            if self.header.name == "fatal" and "-c" in os.sys.orig_argv:
                os.abort()
            return decompress(self)
        CacheEntry.decompress_payload = abort_on_fatal_entry
    """
    env = {"PYTHONPATH": project.write("hook/sitecustomize.py", abort_hook).parent}
    assert "fatal: loading it killed" in project.run_cli("verify", "--load", status=1, **env).stdout
    project.write("hook/sitecustomize.py", abort_hook.replace("os.abort()", "raise KeyError(1)"))
    output = project.run_cli("verify", "--load", status=1, **env).stdout
    assert "fatal: it does not load (KeyError: 1)" in output
    project.write("hook/sitecustomize.py", abort_hook)
    project.run_cli("verify", "--load", "--fix", **env)
    assert list_entry_names() == ["fine"] and len(list(cache_dir.glob("*.aside"))) == 1


def test_jax_cache_entries_are_modified_only_with_include_jax(project, tmp_path):
    jax_cache = tmp_path / "jax"
    env = {
        "CACHEKIT_DIR": None,
        "JAX_COMPILATION_CACHE_DIR": jax_cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    project.run("jax.jit(lambda x: cached_subfunction(jnp.sin)(x) + 1)(1.0)", **env)
    (jax_cache / f"jit_old-{'0' * 64}-cache").write_bytes(zlib.compress(bytes(3 << 20)))
    for directory in (jax_cache, jax_cache / "cachekit"):
        assert list_entry_names("--cache-dir", directory) == ["jit__lambda", "jit_old", "sin"]
    cache_option = "--cache-dir", jax_cache
    assert invoke_cli("stats", "--json", *cache_option)["jax_entries"] == 2
    invoke_cli("verify", "--include-jax", *cache_option)
    for file in jax_cache.glob("*-cache"):
        file.write_bytes(file.read_bytes()[:-9])
    invoke_cli("verify", *cache_option)
    assert len(invoke_cli("verify", "--include-jax", "--json", *cache_option, status=1)) == 2
    invoke_cli("clean", *cache_option)
    assert list_entry_names(*cache_option) == ["jit__lambda", "jit_old"]
    invoke_cli("verify", "--include-jax", "--fix", *cache_option)
    assert list_entry_names(*cache_option) == []


def test_bundle_is_compatible_with_exporting_machine(tmp_path, monkeypatch):
    fun = cached_subfunction(lambda x: jnp.sin(x).sum(), trace="cached")
    jax.jit(jax.vmap(jax.grad(fun)))(jnp.ones((2, 3)))
    count = len(Cache().export_bundle(tmp_path / "b.zip"))
    imported = Cache(tmp_path / "other").import_bundle(tmp_path / "b.zip")
    assert imported.imported == imported.fit_this_machine == count > 5
    small = Cache(tmp_path / "small", max_size=100).import_bundle(tmp_path / "b.zip")
    assert (small.imported, small.evicted) == (0, count) and "CACHEKIT_MAX_SIZE" in str(small)


def test_ls_shows_distinguishing_arguments_and_collapses_metadata():
    model = {f"p{i}": 1.0 for i in range(20)}
    step = cached_subfunction(lambda model, data: data["q"] * model["p0"], trace="cached")
    for envs in (8, 16):
        jax.vmap(step, (None, 0))(model, {"q": jnp.ones((envs, 2))})
    _, second, first, collapsed, _ = invoke_cli("ls").splitlines()
    assert "data['q']: f32[8,2]" in first + second and "data['q']: f32[16,2]" in first + second
    assert "stored traces" in collapsed and "(trace)" in invoke_cli("ls", "--all")


@pytest.mark.parametrize("arguments", [["export", ""], ["export", "."], ["warm", "./pkg/mod:x"]])
def test_invalid_arguments_exit_with_usage_error(arguments):
    assert "Error: " in invoke_cli(*arguments, status=2)


def test_warm_check_fails_when_nothing_is_compiled(project):
    project.write("plain.py", "")
    assert "Nothing was checked" in project.run_cli("warm", "--check", "plain.py", status=1).stdout


def test_export_and_import_round_trip(project, tmp_path):
    code = "cached_subfunction(jnp.sin)(1.0)"
    project.run(code)
    store_entry("elsewhere")
    store_entry("left out")
    bundle = tmp_path / "bundle.zip"
    other = "--cache-dir", tmp_path / "other"
    assert (
        "no entry of 'cos'" in invoke_cli("export", bundle, "cos", status=2) and not bundle.exists()
    )
    assert "Exported 2 entries" in invoke_cli("export", bundle, "sin", "elsewhere")
    assert invoke_cli("import", bundle, *other) == "Entries imported: 2. 1 fit this machine.\n"
    assert project.run(code, CACHEKIT_DIR=other[1]).hits == 1
    assert "not signed" in project.run_cli("import", bundle, status=1, CACHEKIT_SECRET="s").stdout
    assert "No such file" in invoke_cli("import", tmp_path / "absent.zip", status=2)


def test_entry_name_is_escaped_and_not_used_as_path(cache_dir):
    store_entry("../[bold]\x1b[2J\n")
    assert r"../[bold]\x1b[2J\n" in invoke_cli("ls") and len(entries(cache_dir)) == 1
    assert "\x1b" not in invoke_cli("show", Cache().ls()[0].key) + invoke_cli("explain")
    assert list(cache_dir.parent.iterdir()) == [cache_dir]


@pytest.mark.parametrize("command", ["dir", "ls", "stats", "prune", "verify", "explain", "clean"])
def test_command_does_not_import_jax(project, command):
    store_entry("one")
    result = finish(project.start_python("-X", "importtime", "-m", "cachekit", command))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "click" in imported and not imported & {"jax", "numpy"}
