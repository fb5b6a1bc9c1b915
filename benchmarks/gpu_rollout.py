"""The first part of `make gpu`: compares split with inline on this GPU, in results and speed.

It prints the row of the split MJX humanoid first, and then those of the other peers.
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import peers

from cachekit._tools.bench.comparison import get_platform_environment
from cachekit._tools.bench.measurement import (
    BenchmarkProcess,
    SteadyStateTiming,
    measure_interleaved,
)
from cachekit._units import format_duration
from cachekit._workers import WorkerCrashedError, WorkerRequestError

# Contacts amplify rounding, so the rollout is short and products are not rounded to TF32.
STEPS = 10
TOLERANCE = 1e-2
# The self-test would inline a wrong boundary, which this must expose. The tests run it next.
SETTINGS = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "CACHEKIT_SELF_TEST": "0"}


def start_process(peer: str, options: argparse.Namespace, directory: str) -> BenchmarkProcess:
    print(f"Compiling: {peer}", file=sys.stderr, flush=True)
    workload = "synthetic" if options.quick else "humanoid_motion"
    sizes = {"depth": 2} if options.quick else {"envs": options.envs}
    build_program = functools.partial(peers.build_program, workload, peer, steps=STEPS, **sizes)
    env = get_platform_environment("gpu") | SETTINGS
    return BenchmarkProcess(build_program, Path(directory, peer), None, env, options.timeout)


def report_comparison(peer: str, process: BenchmarkProcess, inline: BenchmarkProcess) -> bool:
    """Print how `process` compares with `inline`. Return whether it was split and agrees."""
    difference = process.compute_max_difference(inline)
    inline_times, peer_times = measure_interleaved(
        [inline.time_call, process.time_call], round_count=11, min_seconds=0.05
    )
    ratio = SteadyStateTiming.from_samples(
        [a / b for a, b in zip(peer_times, inline_times, strict=True)]
    )
    agrees = difference <= TOLERANCE
    status = (
        "WAS INLINED" if process.startup_metrics.fallbacks else "agrees" if agrees else "DISAGREES"
    )
    print(
        f"{peer}: {status} (largest difference {difference:.2g}). It runs in {ratio.median:.2f} "
        f"({ratio.low:.2f} to {ratio.high:.2f}) times inline's "
        f"{format_duration(SteadyStateTiming.from_samples(inline_times).median)}. "
        f"First result after {process.startup_metrics.total:.1f} s, "
        f"and inline's after {inline.startup_metrics.total:.1f} s.",
        flush=True,
    )
    return agrees and not process.startup_metrics.fallbacks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=1024, help="the number of humanoids")
    parser.add_argument("--quick", action="store_true", help="a toy in place of the humanoid")
    parser.add_argument("--timeout", type=float, default=300, help="of a peer, in seconds")
    options = parser.parse_args()
    passed = {}
    with (
        tempfile.TemporaryDirectory() as directory,
        start_process("inline", options, directory) as inline,
    ):
        print(f"On {inline.device}:", flush=True)
        for peer in ["split", "split, dynamic constants", "call_jax"]:
            try:
                with start_process(peer, options, directory) as process:
                    passed[peer] = report_comparison(peer, process, inline)
            except (WorkerCrashedError, WorkerRequestError, TimeoutError) as error:
                print(f"{peer}: FAILS: {error}", flush=True)
    return 0 if passed.get("split") else 1


if __name__ == "__main__":
    sys.exit(main())
