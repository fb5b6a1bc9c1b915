"""Execution of linked programs on the mock driver.

Its kernels do nothing. So the only values that these tests compare are those that XLA moves with a
plain copy, which is how it returns an operand in another shape.
"""

import os

import peers

import cachekit

# Inside a CUDA graph, the mock driver performs no copies and logs no kernels.
NO_GRAPHS = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer="}
LOGGING_SETUP = """
    import re, mock_cuda_driver

    def log_gpu_calls(function, *args):
        '''Return the driver's log of the second call, without XLA's numbering of the kernels.'''
        function = jax.jit(function)
        args = jax.device_put(args)
        jax.block_until_ready(function(*args))
        with mock_cuda_driver.record_driver_calls() as lines:
            jax.block_until_ready(function(*args))
        return [re.sub(r"[_\\d]+ grid", " grid", line) for line in lines]
"""


def test_self_test_programs_run_cold_and_on_a_hit(project, mock_driver):
    code = """
        from cachekit._runtime import self_test_worker
        for name in self_test_worker._CALLERS:
            self_test_worker._run_caller(name, cached_subfunction, "cuda", 0)
    """
    cold = project.run(code, **mock_driver)
    warm = project.run(code, **mock_driver)
    assert (cold.compiles, cold.fallbacks) == (10, 0)
    assert (warm.compiles, warm.hits, warm.fallbacks) == (0, 10, 0)


def test_split_launches_the_same_kernels_as_inline(project, mock_driver):
    code = """
        def step(x, y):
            return jnp.sin(x @ x) + np.arange(16), jnp.sort(y), jax.nn.softmax(x)
        args = np.ones((16, 16), np.float32), np.arange(5)
        result = log_gpu_calls(step, *args), log_gpu_calls(cached_subfunction(step), *args)
    """
    for hits in (0, 1):
        run = project.run(LOGGING_SETUP, code, **mock_driver, **NO_GRAPHS)
        inline, split = run.result
        assert run.hits == hits and sum(" kernel " in line for line in inline) >= 4
        assert split == inline


def test_each_dtype_is_passed_in_the_correct_buffer(project, mock_driver):
    code = """
        names = "float8_e4m3fn float8_e5m2 bfloat16 float64 int64 complex64 bool uint16"
        arrays = [(np.arange(6) + i).astype(name) for i, name in enumerate(names.split())]
        rotate = lambda a, unused, b, c: [x.reshape(2, 3) for x in (b, c, a)]
        for i in range(0, 8, 3):
            args = arrays[i], 0, arrays[i + 1], arrays[(i + 2) % 8]
            with jax.enable_x64():
                results = jax.jit(cached_subfunction(rotate))(*args)
            for actual, expected in zip(results, rotate(*args)):
                assert actual.dtype == expected.dtype
                assert np.asarray(actual).tobytes() == expected.tobytes()
    """
    run = project.run(code, **mock_driver, **NO_GRAPHS)
    assert (run.compiles, run.fallbacks) == (3, 0)


def test_custom_call_targets_are_registered_on_a_hit(project, mock_driver):
    code = """
        def fill_empty(x):
            return jnp.empty((2, 8)).at[0].set(x[0]).at[1].set(x[1])
        pivoted_qr = lambda x: jax.scipy.linalg.qr(x, pivoting=True)
        for function in (fill_empty, pivoted_qr):
            jax.block_until_ready(cached_subfunction(function)(np.ones((8, 8), np.float32)))
    """
    # A custom call that computes on the host cannot be linked.
    project.run(code, warnings=1, **mock_driver)
    warm = project.run(code, warnings=1, **mock_driver)
    assert (warm.compiles, warm.hits, warm.fallbacks) == (0, 2, 1)
    assert "cuhybrid_geqp3" in warm.stderr


def test_callee_runs_on_the_gpus_of_its_caller(project, mock_driver):
    code = """
        step = cached_subfunction(lambda x: (jnp.sin(x), x.reshape(-1, 2)))
        x = np.arange(8, dtype=np.float32)
        result = []
        mesh = jax.sharding.Mesh(jax.devices(), "gpus")
        sharded = jax.shard_map(step, mesh=mesh, in_specs=jax.P("gpus"), out_specs=jax.P("gpus"))
        for function, placement in (
            *((step, device) for device in reversed(jax.devices())),
            (sharded, jax.NamedSharding(mesh, jax.P("gpus"))),
        ):
            placed = jax.device_put(x, placement)
            assert np.array_equal(jax.jit(function)(placed)[1], x.reshape(-1, 2))
            result.append(sorted({line[0] for line in log_gpu_calls(function, placed)}))
    """
    run = project.run(LOGGING_SETUP, code, MOCK_DEVICE_COUNT=2, **mock_driver, **NO_GRAPHS)
    assert run.result == [["1"], ["0"], ["0", "1"]]
    assert (run.compiles, run.fallbacks) == (2, 0)


def test_whole_programs_run_on_a_hit(project, mock_driver):
    code = """
        x = jax.device_put(np.arange(64, dtype=np.float32).reshape(8, 8))
        step = cached_subfunction(lambda x: (jnp.sin(x @ x), x.ravel()))
        pivoted_qr = jax.jit(lambda x: jax.scipy.linalg.qr(x, pivoting=True))
        with cachekit.enable(), cachekit.record() as inner_log:
            result = [log_gpu_calls(f, x) for f in (lambda x: jnp.tanh(x @ x), step)]
            assert np.array_equal(jax.jit(step)(x)[1], np.arange(64))
            jax.block_until_ready(pivoted_qr(x))
        result = result, inner_log.whole_compiles, inner_log.whole_hits
    """
    (cold, compiles, _), (warm, *counts) = (
        project.run(LOGGING_SETUP, code, **mock_driver, **NO_GRAPHS).result for _ in range(2)
    )
    assert warm == cold and all(cold) and compiles >= 3 and counts == [0, compiles]


def test_dynamic_constants_take_new_values(project, mock_driver):
    code = """
        scale = float(os.environ["SCALE"])
        table = np.arange(6, dtype=np.float32) * scale
        x = jax.device_put(np.ones(3, np.float32))
        def step(x):
            return jnp.sin(x) * scale, jax.lax.reshape(table, (2, 3))
        with cachekit.enable(constants="dynamic"):
            for function in (step, cached_subfunction(step)):
                assert np.array_equal(jax.jit(function)(x)[1], table.reshape(2, 3))
        result = log.whole_compiles
    """
    cold, edited = (
        project.run(code, SCALE=scale, **mock_driver, **NO_GRAPHS) for scale in (0.3, 0.7)
    )
    assert (cold.result, cold.compiles, cold.fallbacks) == (2, 1, 0)
    # On a GPU, the constants of a subfunction are in its caller, which is recompiled.
    assert (edited.result, edited.compiles, edited.fallbacks) == (1, 0, 0)


def test_cachekit_jit_restarts_without_tracing(project, mock_driver):
    code = """
        step = cached_subfunction(lambda x: (jnp.sin(x), x.ravel()), trace="cached")
        def run_without_callee(x):
            return jax.scipy.linalg.qr(x, pivoting=True), x.ravel()
        def call_step(x):
            return step(x)
        x = np.arange(16, dtype=np.float32).reshape(4, 4)
        for function in (run_without_callee, call_step):
            assert np.array_equal(cachekit.jit(function)(x)[1], np.arange(16))
        result = log.whole_compiles, log.whole_hits
    """
    cold, warm = (project.run(code, **mock_driver, **NO_GRAPHS) for _ in range(2))
    assert (cold.result, cold.compiles, cold.fallbacks) == ([2, 0], 1, 0)
    assert (warm.result, warm.traces, warm.compiles, warm.fallbacks) == ([0, 2], 0, 0, 0)


def test_call_jax_benchmark_peer_returns_its_operand(project, mock_driver):
    code = f"""
        sys.path.append({os.path.dirname(peers.__file__)!r})
        import peers
        step = peers.call_jax(lambda unused, x, none: (x.reshape(2, 3), none + 1, jnp.sin(x)))
        result = jax.jit(step)(np.ones(2), np.arange(6.0), np.ones(0))[0]
    """
    assert project.run(code, **mock_driver, **NO_GRAPHS).result == [[0, 1, 2], [3, 4, 5]]


TOP_K = """
    from cachekit._compiler import thunks
    x = np.ones((8, 4096), np.float32)
    result = []
    top_k = lambda x: jax.lax.top_k(x, 4)[0]
    if "UNGUARDED" in os.environ:
        thunks.find_unlinkable_thunk = lambda executable: None
    for function in (
        top_k,
        lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x + top_k(x).sum(), x),
    ):
        try:
            jax.block_until_ready(cached_subfunction(function)(x))
        except jax.errors.JaxRuntimeError as error:
            result.append(str(error))
"""


def test_kernel_without_embedded_code_is_inlined_and_fails_if_linked(project, mock_driver):
    guarded = project.run(TOP_K, warnings=None, **mock_driver)
    assert (guarded.result, guarded.fallbacks) == ([], 2) and "XLA's own library" in guarded.stderr
    errors = project.run(TOP_K, UNGUARDED=1, **mock_driver).result
    assert "in process symbol" in errors[0]
    assert "Failed to get module function topk" in errors[1] and "NOT_FOUND" in errors[1]


def test_autotuning_results_are_reused_after_an_edit(project, mock_driver, cache_dir):
    code = """
        import mock_cuda_driver
        def multiply(x):
            return jnp.tanh(x @ x.T) * int(os.environ["EDIT"])
        function = cached_subfunction(multiply) if "SPLIT" in os.environ else multiply
        x = jax.device_put(np.ones((256, 128), np.float16))
        with cachekit.enable(), mock_cuda_driver.record_driver_calls() as lines:
            jax.jit(function).lower(x).compile()
        result = sum(" kernel " in line for line in lines), log.compiles + log.whole_compiles
    """
    (launch_count, _), *edited = (
        project.run(code, **mock_driver, **variables).result
        for variables in ({"EDIT": 2}, {"EDIT": 3}, {"EDIT": 4, "SPLIT": 1})
    )
    assert launch_count and edited == [[0, 1], [0, 2]]
    (item,) = [item for item in cachekit.Cache().ls() if item.kind == "autotuning"]
    assert not cachekit.Cache().verify() and not any(path.is_dir() for path in cache_dir.iterdir())
    assert item in cachekit.Cache().prune(max_size=1)
