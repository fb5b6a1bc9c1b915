"""The entry that a function used last is prefetched during its trace, if it is safe to load."""

import pytest
from helpers import entries

LOAD_SPY = """
    from cachekit._compiler import cpu, prefetch
    prefetch.MIN_FILE_BYTES = 0
    loads = []
    load = cpu.CPU_COMPILER.load
    cpu.CPU_COMPILER.load = lambda *args: loads.append(1) or load(*args)
"""


def run_subfunction(project, body="x + 1", **options):
    code = f"""
        def f(x):
            for prefetched in list(prefetch._prefetches.values()):
                prefetched.executable.result()
            global loads_before_trace
            loads_before_trace = len(loads)
            return {body}
        output = cached_subfunction(f)(jnp.ones(()))
        result = [output, loads_before_trace, len(loads), len(prefetch._prefetches)]
    """
    return project.run(LOAD_SPY, code, **options)


def test_prefetch_hit_loads_once(project):
    assert run_subfunction(project).result == [2, 0, 0, 0]
    second = run_subfunction(project)
    assert (second.result, second.hits) == ([2, 1, 1, 0], 1)


def test_prefetch_hit_decompresses_once(project):
    spy = """
        from cachekit._cache.storage.entry import CacheEntry
        import atexit
        reads = []
        decompress = CacheEntry.decompress_payload
        CacheEntry.decompress_payload = lambda entry: reads.append(1) or decompress(entry)
        atexit.register(lambda: print(len(reads)))
    """
    run_subfunction(project)
    assert run_subfunction(project, before=spy).stdout.split() == ["1"]


def test_mispredicted_prefetch_is_discarded(project):
    run_subfunction(project)
    edited = run_subfunction(project, "x + 2")
    assert (edited.result, edited.hits, edited.compiles) == ([3, 1, 1, 0], 0, 1)


@pytest.mark.parametrize("hazard", ["callback", "corruption"])
def test_unsafe_entry_is_not_prefetched(project, cache_dir, hazard):
    body = "jax.pure_callback(lambda x: x + 1, x, x)" if hazard == "callback" else "x + 1"
    run_subfunction(project, body)
    if hazard == "corruption":
        (file,) = entries(cache_dir)
        file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    assert run_subfunction(project, body, warnings=hazard == "corruption").result[:2] == [2, 0]


def test_tracing_does_not_initialize_backends(project):
    code = """
        jax.eval_shape(cached_subfunction(jnp.sin), 1.0)
        jax.config.update("jax_num_cpu_devices", 2)
        result = jax.device_count()
    """
    assert project.run(code).result == 2


JOB = """
    import sys, jax, numpy as np
    from cachekit._compiler import prefetch
    taken = []
    get_executable = prefetch.get_prefetched_executable
    def get_and_record(prefetched):
        taken.append(prefetched.executable.result())
        return get_executable(prefetched)
    prefetch.get_prefetched_executable = get_and_record
    take_prefetched = prefetch.take_prefetched
    def take_after_loads(request):  # Makes the count independent of thread scheduling.
        for prefetched in list(prefetch._prefetches.values()):
            prefetched.executable.result()
        return take_prefetched(request)
    prefetch.take_prefetched = take_after_loads
    results = [float(jax.jit(lambda x, i=i: x * i)(1.0)) for i in map(int, sys.argv[1:])]
    print(sum(map(bool, taken)), results == [*map(float, sys.argv[1:])])
"""


@pytest.fixture
def run_job(project):
    project.write("job.py", JOB)
    return lambda *numbers, **env: project.run_cli("run", "job.py", *numbers, **env).stdout.split()


def test_script_programs_are_prefetched_and_mispredictions_are_harmless(run_job):
    assert run_job(*range(2, 42)) == ["0", "True"]
    assert run_job(*range(2, 42)) == ["39", "True"]
    assert run_job(41, 99, 2, 20)[1] == "True"


def test_earlier_version_of_an_edited_program_is_freed_before_the_compile(project):
    job = """
        import sys, jax
        from cachekit._compiler import prefetch
        jax.jit(jax.numpy.cos)(1.0)
        for prefetched in list(prefetch._prefetches.values()):
            prefetched.executable.result()
        counts = [len(prefetch._prefetches)]
        jax.jit(lambda x: x * int(sys.argv[1]))(1.0)
        print(*counts, len(prefetch._prefetches))
    """
    project.write("job.py", job)
    assert project.run_cli("run", "job.py", 2).stdout.split() == ["0", "0"]
    assert project.run_cli("run", "job.py", 3).stdout.split() == ["1", "0"]


def test_script_entries_are_prefetched_from_remote(run_job, tmp_path):
    run_job(*range(2, 12), CACHEKIT_REMOTE=tmp_path / "remote")
    other_machine_env = {"CACHEKIT_REMOTE": tmp_path / "remote", "CACHEKIT_DIR": tmp_path / "other"}
    assert run_job(*range(2, 12), **other_machine_env) == ["9", "True"]
