"""Warming eight lengths with `warm_many`, against compiling them sequentially in plain JAX.

Each is timed in a new process, after its imports. The imports of `warm_many`'s workers count.
"""

import statistics
import sys
import tempfile
import time

import jax
import workloads

import cachekit
from cachekit._workers import Worker

LENGTHS = range(16, 144, 16)
ROUNDS = 3


def handle_request(should_warm: bool) -> float:
    train, (weights, x) = workloads.transformer(lambda fun: fun, layers=12)
    jobs = [(weights, jax.ShapeDtypeStruct((len(x), n, x.shape[2]), x.dtype)) for n in LENGTHS]
    start_time = time.perf_counter()
    if not should_warm:
        for args in jobs:
            train.lower(*args).compile()
    elif errors := [job.error for job in cachekit.warm_many(train, jobs) if job.error]:
        sys.exit(errors[0])
    return time.perf_counter() - start_time


def measure_in_worker(should_warm: bool) -> float:
    with (
        tempfile.TemporaryDirectory() as cache,
        Worker("lengths", {"CACHEKIT_DIR": cache}) as worker,
    ):
        return worker.send_request(should_warm)


if __name__ == "__main__":
    rounds = [(measure_in_worker(False), measure_in_worker(True)) for _ in range(ROUNDS)]
    plain, warmed = map(statistics.median, zip(*rounds, strict=True))
    ratios = ", ".join(f"{b / a:.2f}" for a, b in rounds)
    print(f"Sequential: {plain:.1f} s. Warmed: {warmed:.1f} s. Ratios: {ratios}.")
