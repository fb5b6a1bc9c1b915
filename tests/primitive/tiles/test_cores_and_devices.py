"""Tiles on several cores, threads, devices and processes. Each test runs with a timeout."""

import json
import socket

import pytest
from helpers import read_report

STEP_CODE = """
    def plain(w, x):
        return jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(w @ x) + jnp.sort(x).sum() / 99, x)
    step = cached_subfunction(plain, tile=4)
    batched = lambda f: jax.vmap(f, (None, 0))
    gradients = lambda f: jax.grad(lambda w, x: batched(f)(w, x).sum(), (0, 1))
    random = lambda *shape: np.random.default_rng(0).standard_normal(shape, np.float32) / 9
    w = random(96, 96)
"""


def test_concurrent_calls_finish_and_are_bitwise_equal_on_any_core_count(project):
    code = """
        import hashlib
        from concurrent.futures import ThreadPoolExecutor
        x = random(42, 96)
        outer = cached_subfunction(lambda w, x: step(w, x * 2), tile=8)
        many_calls = jax.jit(lambda x: sum(batched(step)(w, x + i) for i in range(40)))
        programs = [many_calls, jax.jit(lambda x: batched(outer)(w, x))]
        programs.append(jax.jit(lambda x: gradients(step)(w, x)[0]))
        def compute_digests(_):
            queued = [program(x) for program in programs for _ in range(14)]
            return [hashlib.md5(np.asarray(y).tobytes()).hexdigest() for y in queued]
        result = compute_digests(0)
        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(compute_digests, range(6))) == [result] * 6
    """
    single_core, all_cores, oversubscribed = (
        project.run(
            STEP_CODE, code, cores=cores, CACHEKIT_DIR=f"cache{cores}", before=before
        ).result
        for cores, before in [
            (1, ""),
            (None, ""),
            (None, "os.environ['PJRT_NPROC'] = '40'; os.sched_getaffinity = lambda _: range(40)"),
        ]
    )
    assert single_core == all_cores == oversubscribed and len(set(single_core)) == 3


def test_sums_are_bitwise_equal_on_any_core_count(project):
    """Covers sums within a row, over a tile's rows, over tiles, and over one of two nested axes."""
    code = """
        import hashlib
        f = cached_subfunction(lambda w, x: jnp.sin(w * x).sum(0), tile=16)
        weight_grad = lambda f: jax.grad(lambda w, x: f(w, x).sum())
        gradient = weight_grad(batched(f))
        x = random(200, 96)
        programs = [
            (jax.vmap(cached_subfunction(lambda x: x.sum(0), tile=1)), random(1, 128, 9216)),
            (gradient, w, x),
            (cached_subfunction(gradient), w, x),
            (weight_grad(jax.vmap(batched(f), (0, None))), random(2, 96, 96), x),
        ]
        result = [hashlib.md5(np.asarray(jax.jit(f)(*xs))).hexdigest() for f, *xs in programs]
    """
    single_core = project.run(STEP_CODE, code, cores=1, CACHEKIT_DIR="one")
    many_threads = project.run(STEP_CODE, code, PJRT_NPROC=8, CACHEKIT_DIR="many")
    assert single_core.result == many_threads.result


def test_tiles_run_concurrently(project):
    """Each of two tiles blocks in a callback until the other has started."""
    code = """
        import threading
        from cachekit._primitive.tiles import independence
        independence._find_untileable_reason = lambda *_: None
        barrier = threading.Barrier(2, timeout=60)
        def wait_for_peer(x):
            barrier.wait()
            return x
        f = lambda x: jax.pure_callback(wait_for_peer, x, x, vmap_method="broadcast_all")
        result = jax.vmap(cached_subfunction(f, tile=2))(jnp.arange(4))
    """
    before = "os.environ['PJRT_NPROC'] = '2'; os.sched_getaffinity = lambda _: range(2)"
    assert project.run(code, before=before).result == [0, 1, 2, 3]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_batch_keeps_its_sharding_and_matches_inline(project, axis_type):
    code = f"""
        import re
        mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.{axis_type},) * 2)
        def check_sharded(program, x, spec, expected_collectives):
            expected = jax.jit(program(plain))(w, x)
            with jax.set_mesh(mesh):
                x = jax.device_put(x, spec)
                compiled = jax.jit(program(step)).lower(w, x).compile()
                actual = jax.tree.leaves(compiled(w, x))
                text = compiled.as_text()
            for a, b in zip(actual, jax.tree.leaves(expected)):
                np.testing.assert_allclose(a, b, atol=1e-4)
            assert actual[-1].sharding.is_equivalent_to(x.sharding, x.ndim), actual[-1].sharding
            collectives = set(re.findall(r" (all-\\w+|collective-\\w+)[-\\w]*\\(", text))
            assert "cachekit_tiles" in text and collectives == expected_collectives, collectives

        all_axes = jax.P(("a", "b"))
        check_sharded(batched, random(40, 96), all_axes, set())
        check_sharded(batched, random(6, 96), jax.P("b"), set())
        check_sharded(batched, random(12, 96), jax.P("a"), set())
        check_sharded(lambda f: batched(batched(f)), random(4, 3, 96), all_axes, set())
        result = log.compiles
        check_sharded(gradients, random(20, 96), all_axes, {{"all-reduce"}})
        add_noise = lambda x, key, empty: (empty, empty + 1, x + jax.random.normal(key))
        with_keys = lambda f: lambda w, x: jax.vmap(
            cached_subfunction(add_noise, tile=4)
        )(x, jax.vmap(jax.random.key)(x[:, 0].astype(int)), x[:, :0])
        check_sharded(with_keys, random(8, 96), all_axes, set())
    """
    run = project.run(STEP_CODE, code, JAX_NUM_CPU_DEVICES=4)
    assert (run.result, run.fallbacks) == (1, 0)


def test_tiles_inside_shard_map_and_pmap_match_inline(project):
    code = """
        mesh = jax.make_mesh((2,), ("a",))
        x = random(12, 96)
        specs = dict(mesh=mesh, in_specs=(jax.P(), jax.P("a")), out_specs=jax.P("a"))
        sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a")))
        actual = jax.jit(jax.shard_map(batched(step), **specs))(w, sharded)
        np.testing.assert_allclose(actual, batched(plain)(w, x), atol=1e-5)
        x = x.reshape(2, 6, 96)
        assert_same(*(jax.pmap(gradients(f), in_axes=(None, 0))(w, x) for f in (step, plain)), 1e-4)
    """
    assert project.run(STEP_CODE, code, JAX_NUM_CPU_DEVICES=2).fallbacks == 0


def test_two_processes_share_one_entry(project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    code = """
        x = random(20, 96)
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("a",)), jax.P("a"))
        sharded = jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])
        (shard,) = jax.jit(batched(step))(w, sharded).addressable_shards
        np.testing.assert_allclose(shard.data, batched(plain)(w, x)[shard.index], atol=1e-5)
        result = shard.data.shape
    """
    initialize_code = (
        "jax.distributed.initialize('127.0.0.1:{0}', 2, {1}, "
        "coordinator_bind_address='127.0.0.1:{0}')"
    )
    processes = [
        project.start(STEP_CODE, code, before=initialize_code.format(port, i), file=f"{i}.py")
        for i in range(2)
    ]
    try:
        runs = list(map(read_report, processes))
    finally:
        for process in processes:
            process.kill()
    assert [run.result for run in runs] == [[10, 96]] * 2
    assert sorted((run.compiles, run.hits, run.fallbacks) for run in runs) == [(0, 1, 0), (1, 0, 0)]


def test_run_reads_tile_size_from_flag_or_pyproject(project):
    project.write("physics.py", "def step(x): return x * 2")
    code = "import jax, physics, sys; jax.vmap(physics.step)(jax.numpy.ones(int(sys.argv[1])))"
    project.write("train.py", code)
    project.write("pyproject.toml", '[tool.cachekit]\nsplit = "physics:step"\ntile = 4')
    runs = ("--split", "physics:step", "--tile", 4, "train.py", 5), ("train.py", 9)
    reports = [json.loads(project.run_cli("run", "--json", *argv).stderr) for argv in runs]
    assert [report["compiles"] for report in reports] == [1, 0]


@pytest.mark.slow
def test_bench_reports_the_fastest_tile_size(project):
    code = """
        import cachekit, jax, numpy
        step = cachekit.cached_subfunction(jax.numpy.sin)
        batch = jax.jit(jax.vmap(step)), (numpy.ones(300),)
        single = jax.jit(step), (numpy.ones(300),)
    """
    project.write("job.py", code)
    report = json.loads(project.run_cli("bench", "--tiles", "--json", "job.py:batch").stdout)
    ratios = report["run_time_ratios"]
    assert len(ratios) == 5 and ratios[str(report["best"])] == min(ratios.values())
    assert "under a vmap" in project.run_cli("bench", "--tiles", "job.py:single", status=2).stderr
