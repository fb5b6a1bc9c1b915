"""A job of two processes on loopback, each with a mock GPU and its own cache.

If the two compile different callers, or only one of them compiles, XLA waits for 24 hours.
"""

import shutil
import socket

import pytest
from helpers import read_report

from cachekit import CachekitError, _jax
from cachekit._runtime.cuda import consensus

INITIALIZE_JOB = """
    rank = int(os.environ["RANK"])
    address = os.environ["ADDRESS"]
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    from jax._src.distributed import global_state

    def run_in_rank_order(first_rank, function):
        if rank != first_rank:
            global_state.client.blocking_key_value_get("first_rank", 60_000)
        try:
            return function()
        finally:
            global_state.client.key_value_set("first_rank", "done", allow_overwrite=True)
"""
PROGRAM = """
    inner = cached_subfunction(lambda x: jnp.sin(x.T @ x))
    mesh = jax.sharding.Mesh(jax.devices(), "gpus")
    rows = jax.P("gpus")
    outer = jax.jit(jax.shard_map(lambda x: inner(x) + 1, mesh=mesh, in_specs=rows, out_specs=rows))
    local_rows = np.ones((32, 32), np.float32)
    x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, rows), local_rows)
"""


def run_job(project, mock_driver, *code, warnings=0, **env):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    nodes = []
    try:
        for rank in (0, 1):
            node_env = {
                **mock_driver,
                "RANK": rank,
                "ADDRESS": address,
                "CACHEKIT_DIR": project.path / f"node{rank}",
                "MOCK_TIMING_SEED": rank,  # Each node's autotuner then selects different kernels.
            }
            nodes.append(
                project.start(INITIALIZE_JOB, *code, file=f"node{rank}.py", **node_env, **env)
            )
        return [read_report(node, warnings, seconds=90) for node in nodes]
    finally:
        for node in nodes:
            node.kill()


def test_all_processes_link_the_same_kernels(project, mock_driver):
    code = """
        import hashlib
        from cachekit._compiler import lookup
        lowered = run_in_rank_order({first_rank}, lambda: outer.lower(x))
        jax.block_until_ready(lowered.compile()(x))
        thunks = lookup._recent_programs[-1].executable.result().loaded.thunks
        result = [hashlib.sha256(data).hexdigest() for data in (lowered.as_text().encode(), thunks)]
    """
    jax_cache_env = {
        "JAX_COMPILATION_CACHE_DIR": "shared",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
    }
    cold, warm = (
        run_job(project, mock_driver, PROGRAM, code.format(first_rank=first_rank), **jax_cache_env)
        for first_rank in (0, 1)
    )
    assert cold[0].result[1] != cold[1].result[1], "the nodes must autotune differently"
    assert len({run.result[0] for run in [*cold, *warm]}) == 1
    assert [(run.compiles, run.hits) for run in [*cold, *warm]] == [(1, 0)] * 2 + [(0, 1)] * 2


def test_self_test_failure_on_one_node_inlines_on_all(project, mock_driver):
    code = """
        from cachekit._runtime import self_test
        self_test.run_or_get_failure_message = lambda *_, **__: "it timed out" if rank else ""
        result = "thunky" in run_in_rank_order(1, lambda: outer.lower(x)).as_text()
    """
    passed, failed = run_job(project, mock_driver, PROGRAM, code, warnings=1)
    assert (passed.result, failed.result) == (False, False)
    assert "in another process of this job" in passed.stderr


def test_incompatibility_raises_if_another_node_has_split(monkeypatch):
    monkeypatch.setattr(_jax, "key_value_setdefault", lambda name, value: b"")
    with pytest.raises(CachekitError, match="cannot split subfunctions: it timed out"):
        consensus.synchronize_incompatibility("it timed out")


def test_whole_program_hit_on_only_one_node_does_not_hang(project, mock_driver):
    code = """
        rows = jax.P("gpus")
        mesh = jax.sharding.Mesh(jax.devices(), "gpus")
        outer = jax.shard_map(lambda x: x.T @ x, mesh=mesh, in_specs=rows, out_specs=rows)
        x = jax.ShapeDtypeStruct((64, 32), np.float32, sharding=jax.NamedSharding(mesh, rows))
        with cachekit.enable():
            jax.jit(outer).lower(x).compile()
        result = log.whole_hits
    """
    assert [run.result for run in run_job(project, mock_driver, code)] == [0, 0]
    shutil.rmtree(project.path / "node1")
    assert [run.result for run in run_job(project, mock_driver, code)] == [1, 0]
