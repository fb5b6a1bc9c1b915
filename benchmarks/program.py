"""One jitted program of workloads.py: the time to its first result, or of its later calls.

The startup methods keep their files in the current directory.
"""

import argparse
import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import timing
import workloads
from jax.experimental import serialize_executable
from jaxlib import lapack

import cachekit

Function = Callable[..., Any]

SIZES: dict[str, dict[str, int]] = {"humanoid": {"envs": 64, "steps": 20}}
EXECUTABLE = Path("executable")
EXPORTED = Path("exported")


def call_with_jax(fun: Function, args: Any, **options: Any) -> Any:
    return jax.jit(fun, **options)(*args)


def call_with_cachekit(fun: Function, args: Any, **options: Any) -> Any:
    return cachekit.jit(fun, **options)(*args)


def call_and_store_executable(fun: Function, args: Any, **options: Any) -> Any:
    """The first run of `call_with_jax`. A loaded executable cannot be serialized again."""
    jitted = jax.jit(fun, **options)
    payload, _, results = serialize_executable.serialize(jitted.lower(*args).compile())
    EXECUTABLE.write_bytes(pickle.dumps((payload, results)))
    return jitted(*args)


def call_stored_executable(_: Function, args: Any, **options: Any) -> Any:
    """The lower bound for any cache, since it checks nothing."""
    payload, results = pickle.loads(EXECUTABLE.read_bytes())
    arguments = jax.tree.structure((args, {}))
    return serialize_executable.deserialize_and_load(payload, arguments, results)(*args)


def call_exported(fun: Function, args: Any, **options: Any) -> Any:
    """Each argument is a list of arrays, which `jax.export` can serialize with no help."""
    lists = [jax.tree.leaves(x) for x in args]
    if not EXPORTED.exists():
        trees = [jax.tree.structure(x) for x in args]
        flat = jax.jit(
            lambda *lists: fun(*map(jax.tree.unflatten, trees, lists, strict=True)), **options
        )
        EXPORTED.write_bytes(jax.export.export(flat)(*lists).serialize())
    exported = jax.export.deserialize(bytearray(EXPORTED.read_bytes()))
    return jax.jit(exported.call, **options)(*lists)


METHODS = {
    "jax": call_with_jax,
    "cachekit": call_with_cachekit,
    "executable": call_stored_executable,
    "export": call_exported,
}


def shard_data_parallel(args: Any) -> tuple[Any, dict[str, Any]]:
    """The weights are on every device and are donated, and the batch is sharded."""
    mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
    shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("batch"))
    options = {"in_shardings": shardings, "out_shardings": shardings[0], "donate_argnums": 0}
    return jax.device_put(args, shardings), options


def flatten_results(fun: Function) -> Function:
    return lambda *args: jax.tree.leaves(fun(*args))


def summarize_leaves(leaves: list[Any]) -> list[float]:
    return [np.abs(np.asarray(x)).sum() for x in (leaves[0], leaves[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["humanoid", "humanoid_gradient", "transformer"])
    parser.add_argument("--method", choices=METHODS, default="jax")
    parser.add_argument("--store-executable", action="store_true", help="unless that is done")
    parser.add_argument("--sharded", action="store_true", help="over four CPU devices")
    parser.add_argument("--formula", help="of the reward or the loss, to stand for an edit")
    parser.add_argument("--interactive", action="store_true")
    parser.add_argument("--toy", action="store_true", help="a tiny transformer, in any case")
    options = parser.parse_args()
    if options.sharded:
        jax.config.update("jax_num_cpu_devices", 4)
    workload = functools.partial(
        getattr(workloads, options.workload), **SIZES.get(options.workload, {})
    )
    if options.toy:
        workload = functools.partial(workloads.transformer, width=8, layers=1, tokens=4)
    outer, args = workload(
        lambda fun: fun, **{"formula": options.formula} if options.formula else {}
    )
    if options.interactive:
        timing.serve_measurements(
            lambda: outer(*args), 1, summarize_leaves(jax.tree.leaves(outer(*args)))
        )

    args, jit_options = shard_data_parallel(args) if options.sharded else (args, {})
    is_storing = options.store_executable and not EXECUTABLE.exists()
    start = call_and_store_executable if is_storing else METHODS[options.method]
    # A loaded executable crashes in LAPACK without this. It runs outside the timing.
    lapack.prepare_lapack_call("potrf_ffi", np.float32)
    jax.block_until_ready(args)
    with timing.time_block() as results:
        leaves = start(flatten_results(outer.__wrapped__), args, **jit_options)
        results += summarize_leaves(jax.block_until_ready(leaves))


if __name__ == "__main__":
    main()
