"""Fault injection: killed writers, full disks, transient errors and shared directories."""

import errno
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import pytest
from helpers import entries, finish, read_report, store_entry

import cachekit
from cachekit import Cache, CachekitWarning, cached_subfunction
from cachekit._cache.storage import inventory
from cachekit._cache.storage.directory import CacheDirectory
from cachekit._compiler import lookup

SCRIPT = "result = cached_subfunction(lambda x: x * 3)(2.0)"


def call_after_restart(**settings):
    """Clear the memory cache, call a subfunction, and return its compile and hit counts."""
    lookup._memory_cache.clear()
    with cachekit.record() as log:
        assert cached_subfunction(lambda x: x * 3, cache=Cache(**settings))(2.0) == 6
    return log.compiles, log.hits


@pytest.mark.parametrize(
    "kill_point",
    [
        "compilation.compile_and_store",
        "directory.os.fchmod",
        "_files.os.replace",
        "directory.CacheDirectory.append_line",
        "eviction.record_write_and_evict",
    ],
)
def test_killed_writer_leaves_a_consistent_cache(project, cache_dir, kill_point):
    kill_setup = f"""
        from cachekit import _files
        from cachekit._compiler import compilation
        from cachekit._cache.storage import directory, eviction
        import filelock, types
        directory.os = types.SimpleNamespace(**vars(os))
        _files.os = types.SimpleNamespace(**vars(os))
        {kill_point} = lambda *_, **__: os.kill(os.getpid(), 9)
    """
    assert finish(project.start(SCRIPT, before=kill_setup)).returncode == -9
    assert Cache().prune() == Cache().verify() == []
    assert not [*cache_dir.glob("*.lock"), *cache_dir.glob("*.partial")]
    assert project.run(SCRIPT).result == 6 and len(entries(cache_dir)) == 1
    Cache().clean()
    assert [file.name for file in cache_dir.iterdir()] == ["cachekit-statistics.journal"]


def test_prune_keeps_files_of_a_live_writer(cache_dir):
    directory = CacheDirectory(cache_dir)
    with directory.acquire_lock("a" * 64):
        temporary_file = cache_dir / f"{'a' * 64}.entry.{'0' * 16}.partial"
        temporary_file.touch()
        Cache().prune()
        assert temporary_file.exists()


def test_concurrent_writers_survive_transient_errors_and_pruning(project):
    flaky_disk = """
        import errno, pathlib, random
        def make_flaky(function, codes):
            failures = iter(random.sample(codes, 2))
            def call(*args):
                if ".entry" in str(args[0]) and (code := next(failures, None)):
                    raise OSError(code, os.strerror(code))
                return function(*args)
            return call
        os.replace = make_flaky(os.replace, [errno.EBUSY, errno.ESTALE, errno.ENOENT])
        pathlib.Path.read_bytes = make_flaky(pathlib.Path.read_bytes, [errno.EBUSY, errno.ESTALE])
    """
    prune = "import cachekit, time\nwhile True: cachekit.Cache().prune(max_size=0); time.sleep(0.3)"
    pruner = project.start_python("-c", prune)
    try:
        workers = [project.start(SCRIPT, before=flaky_disk, file=f"{i}.py") for i in range(8)]
        assert [read_report(worker).result for worker in workers] == [6] * 8
        assert pruner.poll() is None
    finally:
        pruner.kill()


def test_full_disk_warns_once_and_leaves_no_temporary_file(monkeypatch, cache_dir):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", raise_no_space)
    with pytest.warns(CachekitWarning, match="No space left") as caught:
        assert call_after_restart() == call_after_restart() == (1, 0)
    assert len(caught) == 1 and not list(cache_dir.glob("*.partial"))


def test_unwritable_cache_gives_hits_to_unprivileged_user_without_home(project):
    with tempfile.TemporaryDirectory() as directory:
        project.run(SCRIPT, CACHEKIT_DIR=directory)
        os.chmod(directory, 0o555)
        # Everything is imported first, since another user may not be able to read this Python.
        drop_privileges = """
            for fun in (jnp.sin, jnp.cos):
                cached_subfunction(fun, cache="own")(1.0)
            if os.geteuid() == 0:
                os.setuid(54321)
        """
        misses = "result = [result, *(cached_subfunction(lambda x: x + n)(1) for n in (1, 2))]"
        run = project.run(
            drop_privileges, SCRIPT, misses, CACHEKIT_DIR=directory, HOME=None, warnings=1
        )
        os.chmod(directory, 0o700)
    assert (run.result, run.hits) == ([6, 2, 3], 1) and "Cannot write" in run.stderr


def test_read_only_setting_writes_nothing(cache_dir):
    with pytest.warns(CachekitWarning, match="read-only"):
        call_after_restart(read_only=True)
    assert not cache_dir.exists()


def test_new_directory_is_private_and_group_access_is_preserved(cache_dir, tmp_path):
    call_after_restart()
    assert stat.S_IMODE(cache_dir.stat().st_mode) == 0o700
    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o2770)
    previous_umask = os.umask(0o077)
    try:
        call_after_restart(directory=shared)
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(file.stat().st_mode) for file in shared.iterdir()} == {0o664}


def test_world_writable_directory_is_not_loaded_from(cache_dir):
    call_after_restart()
    cache_dir.chmod(0o1777)
    with pytest.warns(CachekitWarning, match="Any user can write") as caught:
        assert call_after_restart() == (1, 0)
    assert len(caught) == 1 and call_after_restart(allow_world_writable=True) == (0, 1)


def test_secret_rejects_entries_without_its_signature():
    call_after_restart()
    for secret in ("first", "second"):
        with pytest.warns(CachekitWarning, match="not signed"):
            assert call_after_restart(secret=secret) == (1, 0)
        assert call_after_restart(secret=secret) == (0, 1)
    assert "second" not in repr(Cache(secret="second").info())


def test_newer_format_entry_is_a_miss_and_is_preserved(cache_dir):
    call_after_restart()
    (file,) = entries(cache_dir)
    body = file.read_bytes()[:-32].replace(b"cachekit\x01", b"cachekit\x02", 1)
    newer_entry = body + hashlib.sha256(body).digest()
    file.write_bytes(newer_entry)
    with pytest.warns(CachekitWarning, match="later cachekit"):
        assert call_after_restart() == (1, 0)
    assert Cache().verify(fix=True) == Cache().clean() == [] and file.read_bytes() == newer_entry


def test_size_limit_evicts_lru_entries_without_scanning_on_each_write(monkeypatch):
    scans = []
    list_entries = inventory.list_cachekit_entries

    def list_and_record(path):
        scans.append(path)
        return list_entries(path)

    monkeypatch.setattr(inventory, "list_cachekit_entries", list_and_record)
    monkeypatch.setenv("CACHEKIT_MAX_SIZE", "1 MB")
    first = store_entry("first", size=10_000)
    for i in range(150):
        os.utime(first.path)
        store_entry(f"f{i}", size=10_000, age=1000 - i)
    assert len(scans) < 20
    items = Cache().ls()
    assert sum(item.size for item in items) <= 10**6
    names = {item.name for item in items}
    assert {"first", "f149", "f100"} <= names and "f0" not in names
    assert len(list(Path(first.path).parent.glob("*.keys"))) == len(names)
