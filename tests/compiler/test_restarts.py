"""Which changes between processes give a cache hit, and which must give a miss."""

import os
import shutil

from helpers import entries

STEP = """
    def step(x):
        return {"a": jnp.sin(x) @ x, "b": jnp.cos(x)}
    x = jnp.ones((3, 3))
"""
CALL = "assert_same(cached_subfunction(step)(x), step(x))"


def test_editing_the_caller_recompiles_no_callee(project, boundary):
    def run_rollout(reward, horizon):
        return project.run(
            STEP,
            f"""
            def rollout(step, x):
                body = lambda c, _: (step(c)["a"], {reward})
                return jax.lax.scan(body, x, length={horizon})
            split = cached_subfunction(step, boundary={boundary!r})
            assert_same(jax.jit(lambda x: rollout(split, x))(x), rollout(step, x), 1e-4)
            """,
        )

    assert run_rollout("c.sum()", 2).compiles == 1
    edited = run_rollout('step(c)["b"].max()', 3)
    assert (edited.compiles, edited.hits) == (0, 1)


def test_renamed_commented_and_moved_function_hits(project, cache_dir):
    project.run(STEP, CALL, PYTHONHASHSEED=1)
    moved = shutil.move(cache_dir, project.path / "moved_cache")
    code = [text.replace("step", "other") for text in ("# A comment.\n\n", STEP, CALL)]
    second = project.run(*code, file="moved/new.py", CACHEKIT_DIR=moved, PYTHONHASHSEED=2)
    assert (second.compiles, second.hits) == (0, 1)


def test_local_dataclass_with_static_lambda_hits(project):
    code = """
        import dataclasses
        def main():
            @jax.tree_util.register_dataclass
            @dataclasses.dataclass
            class State:
                x: jax.Array
                transform: object = dataclasses.field(metadata={"static": True})
            state = State(jnp.ones(2), lambda x: x * 3)
            new_state = cached_subfunction(lambda s: State(s.transform(s.x), s.transform))(state)
            assert type(new_state) is State and new_state.transform is state.transform
            return new_state.x
        result = main()
    """
    project.run(code)
    second = project.run(code)
    assert (second.hits, second.result) == (1, [3, 3])


def test_lapack_program_loads_as_first_operation_of_process(project, boundary):
    code = f"""
        from jax.scipy.linalg import cho_factor, cho_solve
        solve = cached_subfunction(lambda a, b: cho_solve(cho_factor(a), b), boundary={boundary!r})
        result = solve(4 * np.eye(2), np.ones(2))
    """
    project.run(code)
    second = project.run(code)
    assert (second.hits, second.result) == (1, [0.25, 0.25])


def test_coexists_with_jax_compilation_cache(project):
    code = """
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        x = np.ones(3, np.float32)
        total = jax.jit(lambda x: cached_subfunction(jnp.exp2)(x).sum())(x)
        result = [total, events.count("/jax/compilation_cache/cache_hits")]
    """
    jax_cache_dir = project.path / "jax"
    env = {
        "CACHEKIT_DIR": None,
        "JAX_COMPILATION_CACHE_DIR": jax_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert project.run(code, **env).result == [6, 0]
    assert len(entries(jax_cache_dir / "cachekit")) == 1
    shutil.rmtree(jax_cache_dir / "cachekit")
    for compiles in (1, 0):
        run = project.run(code, **env)
        assert (run.result, run.compiles) == ([6, 1], compiles)


def test_edit_with_unchanged_mtime_is_detected(project):
    def run_helper(scale, operation):
        helper = project.write(
            "helper.py", f"SCALE = {scale}\ndef f(x): return x {operation} SCALE"
        )
        os.utime(helper, (1e9, 1e9))
        return project.run("import helper; result = cached_subfunction(helper.f)(3.0)").result

    assert [run_helper(2, "*"), run_helper(2, "+"), run_helper(4, "+")] == [6, 5, 7]


def test_each_changed_setting_is_a_miss(project):
    code = """
        f = lambda: jax.random.normal(jax.random.key(0), (3, 3)) @ jnp.ones(3)
        assert_same(cached_subfunction(f)(), f())
    """
    change_settings = """
        for name, value in [
            ("jax_enable_x64", True),
            ("jax_default_matmul_precision", "highest"),
            ("jax_threefry_partitionable", False),
            ("jax_use_magma", "off"),
        ]:
            default = jax.config.values[name]
            jax.config.update(name, value)
            jax.clear_caches()
            assert_same(cached_subfunction(f)(), f())
            jax.config.update(name, default)
    """
    project.run(code)
    run = project.run(code, change_settings, XLA_FLAGS="--xla_force_host_platform_device_count=3")
    assert (run.hits, run.compiles) == (1, 4)
    (reason,) = project.run(code, XLA_FLAGS="--xla_cpu_enable_fast_math=true").reasons
    assert "XLA_FLAGS: none -> --xla_cpu_enable_fast_math=true" in reason


def test_xla_flags_set_after_initialization_are_not_keyed(project):
    flags = "--xla_cpu_enable_fast_math=true"
    project.run(STEP, f"os.environ['XLA_FLAGS'] = {flags!r}", CALL)
    assert project.run(STEP, CALL, XLA_FLAGS=flags).compiles == 1


def test_different_machine_is_a_miss_that_names_the_component(project):
    mock_machine = """
        from cachekit._cache.keys import machine
        compute_digest = machine._compute_binary_digest
        info = machine._read_cpu_info()
        def compile_on_mock_machine(name, binary, flag):
            machine._compute_binary_digest = lambda package: compute_digest(package) + binary
            machine._read_cpu_info = lambda: {**info, "flags": info.get("flags", "") + flag}
            machine.get_version_components.cache_clear()
            machine.get_cpu_components.cache_clear()
            cached_subfunction(lambda x: x + len(name), name=name)(1.0)
    """
    project.run(
        mock_machine,
        "compile_on_mock_machine('binary', 'other', '')",
        "compile_on_mock_machine('cpu', '', ' avx9')",
    )
    second = project.run(
        mock_machine,
        "compile_on_mock_machine('binary', '', '')",
        "compile_on_mock_machine('cpu', '', '')",
    )
    assert second.hits == 0
    assert "jaxlib binary" in second.reasons[0] and "CPU feature avx9" in second.reasons[1]


def test_binary_digest_depends_on_content_and_size(tmp_path):
    from cachekit._cache.keys.machine import _compute_binary_digest

    digests = set()
    for content in (b"a" * 9000, b"b" * 9000, b"b" * 9001):
        (tmp_path / "libjax_common.so").write_bytes(content)
        digests.add(_compute_binary_digest(tmp_path))
    assert len(digests) == 3


def test_ffi_target_registered_while_tracing_is_not_stored(project, cache_dir):
    run = project.run(
        """
        from jaxlib import lapack
        lapack.prepare_lapack_call("potrf_ffi", np.float32)
        handler = {name: fn for name, fn, _ in lapack.registrations()["cpu"]}["lapack_spotrf_ffi"]

        @cached_subfunction
        def compute_cholesky(a):
            jax.ffi.register_ffi_target("local_7", handler)
            shapes = a, jax.ShapeDtypeStruct((), np.int32)
            return jax.ffi.ffi_call("local_7", shapes)(a, uplo=np.uint8(ord("L")))[0]
        result = compute_cholesky(np.full((1, 1), 9, np.float32))
        """,
        warnings=1,
    )
    assert run.result == [[3]] and not entries(cache_dir)
    assert "kept in memory only" in run.stderr and "local_7" in run.stderr


def test_decorating_does_no_io_and_initializes_no_backend(project, cache_dir):
    code = "cached_subfunction(jnp.sin); result = jax._src.xla_bridge.backends_are_initialized()"
    assert project.run(code).result is False
    assert not cache_dir.exists()
