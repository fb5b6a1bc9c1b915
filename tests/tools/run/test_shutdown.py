"""JAX works after the main thread has ended, and what it compiles then is stored."""

import json

import pytest
from helpers import FULL_SHUTDOWN, entries

SCRIPT = """
    import atexit, sys, threading
    import jax, numpy as np

    def compute(scale):
        import cachekit
        from cachekit._compiler import loader
        loader._MIN_BACKGROUND_LOAD_BYTES = 0
        step = cachekit.cached_subfunction(lambda x: x * scale)
        print(jax.jit(lambda x: step(x) + 1)(np.float32(1)))

    def compute_after_main_thread():
        threading.main_thread().join()
        compute(2)

    if "warm" in sys.argv:
        compute(5)
    if "thread" in sys.argv:
        threading.Thread(target=compute_after_main_thread).start()
    else:
        atexit.register(compute, 2)
"""


@pytest.mark.parametrize("arguments", [["thread"], ["atexit"], ["atexit", "warm"]], ids=" ".join)
def test_call_after_the_main_thread_is_computed_stored_and_uploaded(project, cache_dir, arguments):
    project.write("job.py", SCRIPT)
    remote = project.path / "remote"
    runs = [
        project.run_cli(
            "run", "--json", "job.py", *arguments, CACHEKIT_REMOTE=remote, **FULL_SHUTDOWN
        )
        for _ in range(2)
    ]
    assert [run.stdout.split()[-1:] for run in runs] == [["3.0"]] * 2, runs
    summary = json.loads(runs[1].stderr.splitlines()[-1])
    assert (summary["compiles"], summary["jax_compiles"]) == (0, 0) and summary["hits"]
    assert [path.name for path in entries(remote)] == [path.name for path in entries(cache_dir)]
