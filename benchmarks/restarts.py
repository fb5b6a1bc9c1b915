"""Counts the traces that real libraries make after a restart, with `trace="cached"`.

Each case runs in two processes on an empty cache. The exit status is 1 if a second one traces.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import workloads

import cachekit

cached = cachekit.cached_subfunction(trace="cached")


def _run_workload(workload: Any, **sizes: int) -> Any:
    outer, args = workload(cached, **sizes)
    return outer(*args)


def _reset_and_step(environment: Any) -> Any:
    state = jax.jit(jax.vmap(cached(environment.reset)))(jax.random.split(jax.random.key(0), 2))
    actions = jnp.zeros((2, environment.action_size))
    return jax.jit(jax.vmap(cached(environment.step)))(state, actions)


def run_playground() -> Any:
    from mujoco_playground import registry

    return _reset_and_step(registry.load("CartpoleBalance", config_overrides={"impl": "jax"}))


def run_brax() -> Any:
    from brax import envs

    return _reset_and_step(envs.get_environment("inverted_pendulum", backend="mjx"))


def run_optimistix() -> Any:
    import optimistix as optx

    def solve(a: jax.Array) -> Any:
        solver = optx.LevenbergMarquardt(1e-4, 1e-4)
        return optx.least_squares(lambda y, a: y**3 + y - a, solver, a, a)

    return jax.jit(jax.grad(lambda a: cached(solve)(a).value.sum()))(jnp.ones(2))


def run_lineax() -> Any:
    import lineax as lx

    solve = cached(lambda a: lx.linear_solve(lx.MatrixLinearOperator(jnp.diag(a)), a * a))
    return jax.jit(jax.grad(lambda a: solve(a).value.sum()))(jnp.ones(2))


CASES = {
    "mjx": functools.partial(_run_workload, workloads.humanoid, envs=2, steps=2),
    "diffrax": functools.partial(_run_workload, workloads.diffrax_gradient, steps=1),
    "optimistix": run_optimistix,
    "lineax": run_lineax,
    "playground": run_playground,
    "brax": run_brax,
}


def _count_traces_after_restart(case: str) -> int:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, __file__, "--once", case]
        env = {**os.environ, "CACHEKIT_DIR": directory}
        runs = [subprocess.check_output(command, env=env, text=True) for _ in range(2)]
    first, second = (run.splitlines()[-1] for run in runs)
    print(f"{case}: at first {first}; after a restart {second}", flush=True)
    return int(second.split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--once", action="store_true", help="run in this process, on its cache")
    options = parser.parse_args()
    if not options.once:
        sys.exit(sum(map(_count_traces_after_restart, options.cases)) > 0)
    with cachekit.record() as log:
        for case in options.cases:
            jax.block_until_ready(CASES[case]())
    print(f"{log.traces} traces, {log.compiles} compiles, {log.fallbacks} inlined")


if __name__ == "__main__":
    main()
