"""Subfunctions on several devices, and in several processes."""

import socket

import pytest
from helpers import entries, read_report

FOUR_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
SETUP = """
    from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
    def inner(x):
        return jnp.sin(x) * x.sum(-1, keepdims=True)
    x = np.linspace(0, 1, 24, dtype=np.float32).reshape(8, 3)
    def make_mesh(axis_type):
        return jax.make_mesh((jax.device_count(),), ("i",), (axis_type,))
"""


def test_entry_is_shared_by_identical_devices(project, boundary):
    def run_on_device(device_index):
        code = f"""
            split = cached_subfunction(inner, boundary={boundary!r})
            y = split(jax.device_put(x, jax.devices()[{device_index}]))
            assert_same(y, inner(x))
            result = y.device.id
        """
        return project.run(SETUP, code, **FOUR_DEVICES)

    assert run_on_device(0).compiles == 1
    second_run = run_on_device(1)
    assert (second_run.result, second_run.hits, second_run.compiles) == (1, 1, 0)


def test_shard_map_and_pmap_are_split_for_each_device(project, boundary):
    code = f"""
        def run_program(f):
            mesh = make_mesh(AxisType.Auto)
            local_loss = lambda x: jax.lax.psum(f(x).sum(), "i")
            loss = jax.shard_map(local_loss, mesh=mesh, in_specs=P("i"), out_specs=P())
            mapped = jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
            return jax.jit(jax.value_and_grad(loss))(x), jax.pmap(f)(x[:4]), mapped(x)
        split = cached_subfunction(inner, boundary={boundary!r})
        assert_same(run_program(split), run_program(inner))
    """
    first, second = (project.run(SETUP, code, **FOUR_DEVICES) for _ in range(2))
    assert first.compiles and not first.fallbacks
    assert (second.compiles, second.fallbacks) == (0, 0)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_automatic_sharding_is_preserved_by_inlining(project, axis_type):
    code = f"""
        sharded = jax.device_put(x, NamedSharding(make_mesh(AxisType.{axis_type}), P("i")))
        split = cached_subfunction(inner)
        for actual in (split(sharded), jax.jit(split)(sharded)):
            assert_same(actual, jax.jit(inner)(sharded))
            assert actual.sharding.is_equivalent_to(jax.jit(inner)(sharded).sharding, 2)
    """
    run = project.run(SETUP, code, warnings=1, **FOUR_DEVICES)
    assert run.fallbacks and "shard_map" in run.stderr


def test_mesh_collective_is_inlined(project):
    code = """
        def run_program(wrap):
            total = wrap(lambda x: jax.lax.psum(x, "i"))
            mesh = make_mesh(AxisType.Auto)
            return jax.jit(jax.shard_map(total, mesh=mesh, in_specs=P("i"), out_specs=P()))(x)
        assert_same(run_program(cached_subfunction), run_program(lambda f: f))
    """
    assert "'psum" in project.run(SETUP, code, warnings=1, **FOUR_DEVICES).stderr


def test_axis_index_differs_by_device(project):
    code = """
        shift = cached_subfunction(lambda x: x + jax.lax.axis_index("i"))
        mesh = make_mesh(AxisType.Auto)
        mapped = jax.shard_map(shift, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
        result = jax.jit(mapped)(np.zeros(4))
    """
    assert project.run(SETUP, code, warnings=1, **FOUR_DEVICES).result == [0, 1, 2, 3]


def test_two_processes_share_a_cache(project, cache_dir):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = """
        mesh = make_mesh(AxisType.Auto)
        split = cached_subfunction(inner)
        sharded = jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("i")), x.__getitem__)
        y = jax.jit(jax.shard_map(split, mesh=mesh, in_specs=P("i"), out_specs=P("i")))(sharded)
        (shard,) = y.addressable_shards
        np.testing.assert_allclose(shard.data, inner(x)[shard.index], rtol=1e-5)
    """
    initialize = "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r})"
    processes = [
        project.start(SETUP, code, before=initialize.format(address, i), file=f"rank{i}.py")
        for i in range(2)
    ]
    reports = [read_report(process) for process in processes]
    assert sorted((report.compiles, report.hits, report.fallbacks) for report in reports) == [
        (0, 1, 0),
        (1, 0, 0),
    ]
    assert len(entries(cache_dir)) == 1


def test_callee_targets_the_device_of_its_caller(project):
    code = """
        from cachekit._runtime.cpu import native
        from cachekit._compiler import gpu_targets
        from cachekit._primitive import call
        call.has_multiple_gpus = lambda: True
        lower_native_call = native.lower_native_call
        result = []

        def record_target_device(ctx, *rest):  # Treat the two CPU devices as GPUs.
            context = types.SimpleNamespace(
                backend=types.SimpleNamespace(platform="gpu", local_devices=jax.local_devices),
                axis_context=ctx.module_context.axis_context,
            )
            gpu_ctx = types.SimpleNamespace(module_context=context)
            result.append(gpu_targets.find_target_device(gpu_ctx).id)
            return lower_native_call(ctx, *rest)

        native.lower_native_call = record_target_device
        step = cached_subfunction(jnp.sin)
        outer = jax.jit(lambda x: jax.lax.scan(lambda x, _: (step(x), 0), x, length=2))
        for device in reversed(jax.devices()):
            outer(jax.device_put(1.0, device))
        jax.pmap(step, devices=jax.devices()[1:])(np.ones(1))
    """
    assert project.run("import types", code, JAX_NUM_CPU_DEVICES=2).result == [1, 0, 1]
