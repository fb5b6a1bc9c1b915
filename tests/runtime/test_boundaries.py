"""No boundary hangs, crashes or leaks. A test that could hang runs in a subprocess."""

import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FULL_SHUTDOWN, assert_same, finish

from cachekit import cached_subfunction
from cachekit._compiler import lookup
from cachekit._compiler.cpu import CPU_COMPILER
from cachekit._runtime.cpu import registry

PARALLEL_MATMULS = """
    def sum_matmuls(x):
        return sum(jnp.tanh(x @ (x + i)) for i in range(8)) / 8
    x = jnp.linspace(0, 0.01, 128 * 128).reshape(128, 128)
"""
CONCURRENT_CALLS = """
    import concurrent.futures
    def assert_matches_inline(caller):
        assert_same(caller(split), caller(sum_matmuls), 1e-3)

    def queue_calls(f):
        step = jax.jit(lambda y: f(y) @ x)
        y = x
        for _ in range(200):
            y = step(y)
        return y
    assert_matches_inline(queue_calls)

    outputs = jax.jit(lambda x: [split(x + i / 100) for i in range(40)])(x)
    assert_same(outputs, [jax.jit(sum_matmuls)(x + i / 100) for i in range(40)], 1e-3)

    def call_from_threads(f):
        loop = jax.jit(lambda y: jax.lax.fori_loop(0, 10, lambda _, y: f(y) / 50, y))
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda i: loop(x * i).block_until_ready(), range(16)))
    assert_matches_inline(call_from_threads)

    def call_nested(f):
        wrap = decorate if f is split else jax.jit
        middle = wrap(lambda y: sum(f(y * i) for i in range(3)) / 100)
        top = wrap(lambda y: sum(middle(y * i) for i in range(3)))
        return jax.jit(lambda y: [top(y * i) for i in range(4)])(x)
    assert_matches_inline(call_nested)
"""


@pytest.mark.parametrize("cores", [1, 2])
def test_concurrent_calls_match_inline(project, boundary, cores):
    setup = f"decorate = cached_subfunction(boundary={boundary!r}); split = decorate(sum_matmuls)"
    assert project.run(PARALLEL_MATMULS, setup, CONCURRENT_CALLS, cores=cores).compiles == 3


# A launch puts each borrowed operand on the device, and then the loop's handle.
RECORD_TRANSFERS = """
    from cachekit import _jax
    transfer_sizes = []
    def record_transfer(array, device, put_on_device=_jax.put_on_private_device):
        transfer_sizes.append(array.nbytes)
        return put_on_device(array, device)
    _jax.put_on_private_device = record_transfer
"""
MANY_PROGRAMS = """
    steps = [cached_subfunction(lambda x, i=i: x + i) for i in range(40)]
    def run_steps(_, x):
        for step in steps[::stride]:
            x = step(x)
        return x
    result = [int(jax.lax.fori_loop(0, 50, run_steps, 0)), len(transfer_sizes)]
"""


def test_many_programs_reuse_their_loops_on_any_device(project):
    for stride, cores, compiles in [(1, 2, 40), (-1, 1, 0)]:
        run = project.run(f"stride = {stride}", RECORD_TRANSFERS, MANY_PROGRAMS, cores=cores)
        total, launch_count = run.result
        assert (total, run.compiles) == (50 * sum(range(40)), compiles)
        # On a busy machine, the reaper thread may end some loops. Thrashing gives 2,000 launches.
        assert launch_count <= 120


@pytest.mark.parametrize("cores", [1, 2])
def test_more_programs_than_device_slots_do_not_hang(project, cores):
    one_device = "from cachekit._compiler import cpu; cpu._DEVICES_PER_LEVEL = stride = 1"
    run = project.run(one_device, RECORD_TRANSFERS, MANY_PROGRAMS, cores=cores, seconds=40)
    total, launch_count = run.result
    assert total == 50 * sum(range(40)) and launch_count > 40


@pytest.mark.parametrize("cores", [1, 2])
def test_host_callback_can_call_a_subfunction(project, boundary, cores):
    code = f"""
        inner = cached_subfunction(sum_matmuls, boundary={boundary!r})
        outer = cached_subfunction(
            lambda x: jax.pure_callback(inner, x, sum_matmuls(x) / 100), boundary={boundary!r}
        )
        assert_same(outer(x).block_until_ready(), sum_matmuls(sum_matmuls(x) / 100), 1e-3)
    """
    assert project.run(PARALLEL_MATMULS, code, cores=cores).compiles == 2


def test_each_nesting_level_has_its_own_client():
    """A shared client deadlocks only if all of its threads block at once, so compare clients."""
    leaf = cached_subfunction(jnp.sin)
    call_leaf_in_python = cached_subfunction(lambda x: jax.pure_callback(leaf, x, x))
    clients = []
    lookup._memory_cache.clear()
    for fun in (
        leaf,
        call_leaf_in_python,
        cached_subfunction(lambda x: call_leaf_in_python(x) + 1),
    ):
        fun(jnp.float32(1)).block_until_ready()
        clients += (
            program.executable.result().loaded.client for program in lookup._memory_cache.values()
        )
    assert len({*clients, jax.devices()[0].client}) == 4


def test_callee_error_propagates_and_next_call_succeeds(project, boundary):
    code = f"""
        def increment(x):
            if x == 3:
                raise ValueError("x must not be 3")
            return x + 1
        step = cached_subfunction(
            lambda x: jax.pure_callback(increment, x, x), boundary={boundary!r}
        )
        add_five = jax.jit(lambda x: jax.lax.fori_loop(0, 5, lambda _, x: step(x), x))
        result = []
        for start in (0, 4, 2, 10):
            try:
                result.append(int(add_five(jnp.int32(start))))
            except Exception as error:
                result.append("x must not be 3" in str(error))
    """
    assert project.run(code).result == [True, 9, True, 15]


def test_no_python_runs_between_scan_iterations(project):
    code = """
        step = cached_subfunction(lambda x, w: x + w.T[x % 5, 1].astype(int))
        loop = jax.jit(lambda w: jax.lax.fori_loop(0, 1000, lambda _, x: step(x, w), 0))
        result = [loop(jnp.ones((1000, 1000))).block_until_ready(), transfer_sizes]
    """
    assert project.run(RECORD_TRANSFERS, code).result == [1000, [4_000_000, 8]]


def test_borrowed_operands_are_read_on_each_call():
    def apply_layer(x, w):  # Without a barrier, XLA hoists the work on `w` out of the loop.
        return jnp.tanh(x @ w.T + (w * 2).sum(0))

    def apply_model(layer, x, weights):
        return jax.lax.scan(lambda x, w: (layer(x, w), x), x, weights)

    weights = jax.random.normal(jax.random.key(0), (5, 600, 600)) / 30
    x = jnp.ones((2, 600))
    split = cached_subfunction(apply_layer)
    assert_same(apply_model(split, x, weights), apply_model(apply_layer, x, weights), 1e-3)
    for w in weights:
        assert_same(split(x, w), apply_layer(x, w), 1e-3)
        unaligned = np.concatenate([np.zeros(1, np.float32), np.ravel(w)])[1:].reshape(w.shape)
        assert_same(split(x, unaligned), apply_layer(x, w), 1e-3)


def scan_with_in_place_update(function):
    """Call `function` four times on a matrix whose value changes and whose address does not."""

    def run_step(w, _):
        return w.at[0, 0].add(1), function(w)

    return jax.lax.scan(run_step, jnp.eye(600), length=4)[1].tolist()


def test_work_that_xla_hoists_from_the_loop_runs_on_each_call():
    def get_first_pivot(w):  # LAPACK needs a column-major copy, which XLA makes before the loop.
        return jax.lax.linalg.lu(w)[0][0, 0]

    assert scan_with_in_place_update(cached_subfunction(get_first_pivot)) == [1, 2, 3, 4]


@pytest.mark.parametrize("offset", [0, 4], ids=["aligned", "unaligned"])
def test_in_place_update_of_borrowed_operand_is_visible(monkeypatch, offset):
    def make_offset_view(address, aval, make_view=registry._make_array_view):
        """Simulate an unaligned operand, which XLA copies."""
        array = make_view(address, aval)
        memory = np.zeros(600 * 600 * 4 + offset, np.uint8)
        copy = memory[offset:].view(np.float32).reshape(array.shape)
        copy[...] = array
        return copy if offset else array

    monkeypatch.setattr(registry, "_make_array_view", make_offset_view)
    assert scan_with_in_place_update(cached_subfunction(lambda w: w[0, 0] * 2)) == [2, 4, 6, 8]


def test_buffer_size_mismatch_raises(project):
    code = """
        from cachekit._compiler import variants
        variants.compute_structural_digest = lambda jaxpr: "0" * 64  # Every program collides.
        cached_subfunction(jnp.sin).warm(jnp.ones(900))
        try:
            cached_subfunction(jnp.sin)(jnp.ones(2)).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            result = str(error)
    """
    assert "buffers do not match those of the call" in project.run(code).result


def test_queued_call_outlives_its_function(project):
    code = """
        import gc, threading
        all_queued = threading.Event()
        def wait_until_all_queued(x):
            all_queued.wait(100)
            return x
        blocking = cached_subfunction(lambda x: jax.pure_callback(wait_until_all_queued, x, x))
        x = jax.jit(blocking)(jnp.ones((4, 4)))
        del blocking
        result = []
        for i in range(24):
            result.append(jax.jit(lambda x: cached_subfunction(lambda x: x[0, 0] + i)(x))(x))
            jax.clear_caches()
            gc.collect()
        all_queued.set()
    """
    assert project.run(code).result == [1 + i for i in range(24)]


def test_unreferenced_programs_are_unloaded(project):
    code = """
        import gc, time
        from cachekit._runtime.cpu import registry
        def has_launcher_thread():
            frames = sys._current_frames().values()
            return any(frame.f_code.co_name == "_launch_loop" for frame in frames)
        assert hasattr(registry, "_launch_loop")
        for i in range(40):
            cached_subfunction(lambda x: x + i)(1).block_until_ready()
        gc.collect()
        while has_launcher_thread():
            time.sleep(0.1)  # The reaper thread ends the idle loops.
        cached_subfunction(lambda x: x * 2)(1)
        result = len(registry._registrations)
    """
    assert project.run(code).result <= 17


def test_idle_process_wakes_no_threads(project):
    code = """
        import resource, time
        cached_subfunction(jnp.sin)(1.0).block_until_ready()
        def count_context_switches():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
            time.sleep(1.2)
            return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
        result = min(count_context_switches() for _ in range(3))
    """
    assert project.run(code).result <= 2


LOOP_TEMPLATE = """
    step = cached_subfunction(lambda x: x * 1.0001 % 7, boundary={!r})
    loop = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda _, x: step(x), 1.0))
    loop(1).block_until_ready()
"""


def test_sigint_interrupts_a_long_scan(project, boundary):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        print("running", flush=True)
        loop(2**31 - 1).block_until_ready()
    """
    process = project.start(LOOP_TEMPLATE.format(boundary), code)
    assert process.stdout.readline() == "running\n"
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process, 30).stderr


def test_python_exits_with_idle_loops_queued_calls_and_atexit_calls(project, boundary):
    before = "import atexit; atexit.register(lambda: print('atexit', step(2.0) > 2))"
    code = """
        matrix = jnp.ones((900, 900))
        queued = [loop((matrix @ matrix)[0, 0].astype(int)) for _ in range(9)]
    """
    run = project.run(LOOP_TEMPLATE.format(boundary), code, before=before, **FULL_SHUTDOWN)
    assert "atexit True" in run.stdout and not run.stderr


@pytest.mark.parametrize("row_count", [500, 1000], ids=["copied", "borrowed"])
def test_large_operations_are_parallelized_as_they_are_inline(monkeypatch, row_count):
    def count_parallel_operations(hlo):
        return hlo.count('"outer_dimension_partitions":["')

    def record_executable(*args, compile=CPU_COMPILER.compile):
        executables.append(compile(*args))
        return executables[-1]

    executables = []
    x = jnp.ones((row_count, 500))
    monkeypatch.setattr(CPU_COMPILER, "compile", record_executable)
    cached_subfunction(jnp.tanh)(x)
    split_hlo = executables[0].hlo_modules()[0].to_string()
    inline_hlo = jax.jit(jnp.tanh).lower(x).compile().as_text()
    assert count_parallel_operations(split_hlo) == count_parallel_operations(inline_hlo)


def test_child_forked_after_a_call_runs_and_exits(project):
    code = """
        import gc, multiprocessing, threading
        from cachekit import _gc, _run_context
        def run_child():
            with cachekit.record():
                sys.exit(7 if gc.isenabled() else 1)
        def hold_locks_until_forked():
            with _gc.pause_gc(), _run_context.current.lock:
                locked.set()
                forked.wait()
        cached_subfunction(jnp.sin)(jnp.ones(4)).block_until_ready()
        locked = threading.Event()
        forked = threading.Event()
        threading.Thread(target=hold_locks_until_forked).start()
        locked.wait()
        process = multiprocessing.get_context("fork").Process(target=run_child)
        process.start()
        forked.set()
        process.join(30)
        process.kill()
        result = process.exitcode
    """
    assert project.run(code).result == 7


def test_launcher_threads_have_enough_stack_for_lapack(project):
    restart_with_small_stacks = """
        import resource
        if len(sys.argv) == 1:  # The default stack size of a thread is fixed at process start.
            hard_limit = resource.getrlimit(resource.RLIMIT_STACK)[1]
            soft_limit = hard_limit if hard_limit < 0 else 2 << 20
            resource.setrlimit(resource.RLIMIT_STACK, (soft_limit, hard_limit))
            os.execv(sys.executable, [sys.executable, __file__, "restarted"])
    """
    code = """
        x = np.random.default_rng(0).normal(size=(400, 400)).astype(np.float32)
        for row in range(3):  # The first call of each program runs on its launcher thread.
            invert = cached_subfunction(lambda x: jnp.linalg.inv(x)[row] @ x)
            assert_same(invert(x), jnp.eye(400)[row], 1e-2)
    """
    assert project.run(code, before=restart_with_small_stacks).compiles == 3


def test_calls_do_not_trigger_the_transfer_guard(project):
    code = """
        x = jnp.ones((600, 600))
        weights = jnp.arange(600.0)
        def fun(x):
            return jax.lax.map(jax.jit(lambda row: row @ weights), x)[0]
        jax.config.update("jax_transfer_guard", "disallow_explicit")
        option_sets = [{}, {"boundary": "callback"}, {"trace": "cached"}, {"trace": "cached"}]
        outputs = [cached_subfunction(fun, **options)(x) for options in option_sets]
        result = jax.block_until_ready(outputs)
        jax.config.update("jax_transfer_guard", "allow")
    """
    assert project.run(code).result == [600 * 599 / 2] * 4
