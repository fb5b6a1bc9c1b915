"""The measurements that are not a comparison of two programs. Name some, or run them all."""

import contextlib
import functools
import hashlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil
import workloads

import cachekit
from cachekit._cache.storage import entry
from cachekit._cache.storage.entry import Description, Header
from cachekit._tools.bench.measurement import measure_interleaved
from cachekit._workers import Worker, count_usable_cores


def time_call(action: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start_time


def measure_medians(*actions: Callable[[], object], rounds: int = 21) -> list[float]:
    timers = [lambda _, action=action: time_call(action) for action in actions]
    return [statistics.median(samples) for samples in measure_interleaved(timers, rounds, 0)]


def get_resident_megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def measure_memory() -> str:
    loop, args = workloads.synthetic(cachekit.cached_subfunction, depth=3, floats=64, steps=10_000)
    x = jnp.ones(3)
    growth = []

    def redecorate() -> object:
        return cachekit.cached_subfunction(lambda x: jnp.sin(x) + 1)(x)

    for action, count in [(lambda: loop(*args), 100), (redecorate, 1000)]:
        for _ in range(count // 5):
            jax.block_until_ready(action())
        before = get_resident_megabytes()
        for _ in range(count):
            jax.block_until_ready(action())
        growth.append(get_resident_megabytes() - before)
    return "{:+.1f} MB over a million calls, {:+.1f} MB over 1,000 decorations".format(*growth)


def measure_busy_thread() -> str:
    """Python spins on another thread, while a long scan runs."""

    def run_beside_busy_thread(action: Callable[[], object]) -> None:
        stop = threading.Event()
        spinner = threading.Thread(target=lambda: all(not stop.is_set() for _ in itertools.count()))
        spinner.start()
        jax.block_until_ready(action())
        stop.set()
        spinner.join()

    wraps = (lambda fun: fun, cachekit.cached_subfunction)
    programs = [workloads.synthetic(wrap, depth=5, floats=256, steps=10_000) for wrap in wraps]
    calls = [functools.partial(outer, *args) for outer, args in programs]
    busy = [functools.partial(run_beside_busy_thread, call) for call in calls]
    inline, split, busy_inline, busy_split = measure_medians(*calls, *busy, rounds=11)
    return f"slows inline {busy_inline / inline:.2f} times and split {busy_split / split:.2f} times"


def measure_many_programs() -> str:
    """A scan that calls each of so many subfunctions in turn."""
    steps = [cachekit.cached_subfunction(lambda x, i=i: jnp.sin(x) + i) for i in range(300)]
    counts = 30, 31, 100, 300
    calls = 30_000

    def make_loop(count: int) -> Callable[[], object]:
        def body(_: int, x: jax.Array) -> jax.Array:
            return functools.reduce(lambda x, step: step(x), steps[:count], x)

        loop = jax.jit(lambda x: jax.lax.fori_loop(0, calls // count, body, x))
        return functools.partial(loop, jnp.ones(4))

    first, *others = measure_medians(*map(make_loop, counts))
    ratios = ", ".join(f"{x / first:.2f}" for x in others)
    return f"a call among {counts[1:]} costs {ratios} times one among 30 ({first / calls:.1e} s)"


def measure_watching() -> str:
    step = jax.jit(lambda x: x * 0.5 + 1)
    x = jnp.ones(3)

    def loop(context: Callable[[], contextlib.AbstractContextManager[object]]) -> object:
        with context():
            return functools.reduce(lambda x, _: step(x), range(20_000), x)

    contexts = contextlib.nullcontext, cachekit.watch
    plain, watched = measure_medians(*(functools.partial(loop, x) for x in contexts), rounds=31)
    return f"a steady loop takes {watched / plain:.3f} times as long"


def measure_eager_nnx() -> str:
    from flax import nnx

    rngs = nnx.Rngs(0)
    x = jnp.ones((4, 16))
    model = nnx.Sequential(*(nnx.Linear(16, 16, rngs=rngs) for _ in range(12)))
    calls = [wrap(lambda model, x: model(x)) for wrap in (nnx.jit, cachekit.cached_subfunction)]
    plain, split = measure_medians(
        *(functools.partial(call, model, x) for call in calls), rounds=201
    )
    return f"{split * 1e3:.2f} ms split, and {plain * 1e3:.2f} ms under nnx.jit"


def measure_listing() -> str:
    def make_python_command(*arguments: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    commands = [make_python_command("-c", "import jax")]
    for count in (0, 1000, 10_000):
        (directory := cachekit.Cache().directory / str(count)).mkdir(parents=True)
        for i in range(count):
            key = hashlib.sha256(bytes(i)).hexdigest()
            header = Header(
                key, "program", f"step{i % 50}", "vmap", "f32[64,28] " * 5, "cpu", 1.0, 1.0
            )
            (directory / f"{key}.entry").write_bytes(
                entry.encode_entry(header, Description({}), b"")
            )
        commands.append(make_python_command("-m", "cachekit", "ls", "--cache-dir", str(directory)))
    return "import jax {:.2f} s; ls of 0, 1,000 and 10,000: {:.2f}, {:.2f}, {:.2f} s".format(
        *measure_medians(*commands, rounds=7)
    )


def measure_recording() -> str:
    """Each trace is the first of a new process, on an empty cache."""

    def trace(mode: str, _: float) -> float:
        with tempfile.TemporaryDirectory() as temporary_directory:
            env = {"CACHEKIT_DIR": temporary_directory, "CACHEKIT_TRACE": mode}
            with Worker("overheads", env) as worker:
                return worker.send_request(None)

    samples = measure_interleaved(
        [functools.partial(trace, mode) for mode in ("always", "cached")], 5, 0
    )
    always, cached = map(statistics.median, samples)
    return f"tracing 64 humanoids takes {cached / always:.2f} times as long ({always:.1f} s)"


def measure_guards() -> str:
    """Time the guards that verify that `mjx.step` is unchanged."""
    from mujoco import mjx

    _, *args = workloads.load_humanoid()

    def trace_new_outer(step: Callable[..., object]) -> None:
        jax.make_jaxpr(lambda: step(*args))()

    def trace_after_restart() -> None:
        trace_new_outer(cachekit.cached_subfunction(mjx.step, trace="cached"))

    in_one_process = functools.partial(trace_new_outer, cachekit.cached_subfunction(mjx.step))
    trace_after_restart()
    in_one_process()
    with cachekit.record() as log:
        again, restarted = measure_medians(in_one_process, trace_after_restart)
    return f"a new outer {again:.3f} s, with a stored trace {restarted:.3f} s; {log.traces} traces"


def measure_tiling() -> str:
    """Measure the share of a rollout that runs outside its tiles, from profiles."""
    outer, args = workloads.humanoid(cachekit.cached_subfunction(tile=128), envs=2048, steps=5)
    shares = []
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    for _ in range(8):
        with tempfile.TemporaryDirectory() as temporary_directory:
            jax.block_until_ready(outer(*args))
            with jax.profiler.trace(temporary_directory, profiler_options=options):
                total = time_call(lambda: jax.block_until_ready(outer(*args)))
            (file,) = Path(temporary_directory).rglob("*.xplane.pb")
            planes = jax.profiler.ProfileData.from_file(str(file)).planes
        events = (x for plane in planes for line in plane.lines for x in line.events)
        tiles = sum(x.duration_ns for x in events if x.name.startswith("step.")) / 1e9
        shares.append((total - tiles) / (total - tiles + tiles * count_usable_cores()))
    serial = statistics.median(shares)
    estimate = 1 / (serial + (1 - serial) / 16)
    return f"{serial:.1%} of the work is serial, so 16 cores might be {estimate:.1f} times one"


def handle_request(_: None) -> float:
    outer, args = workloads.humanoid(cachekit.cached_subfunction, envs=64)
    return time_call(lambda: outer.trace(*args))


if __name__ == "__main__":
    measurements = {
        "memory": measure_memory,
        "busy_thread": measure_busy_thread,
        "many_programs": measure_many_programs,
        "watching": measure_watching,
        "listing": measure_listing,
        "recording": measure_recording,
        "guards": measure_guards,
        "tiling": measure_tiling,
        "eager_nnx": measure_eager_nnx,
    }
    for name in sys.argv[1:] or measurements:
        with tempfile.TemporaryDirectory() as temporary_directory:
            cachekit.configure(cache=temporary_directory)
            print(f"{name}: {measurements[name]()}", flush=True)
