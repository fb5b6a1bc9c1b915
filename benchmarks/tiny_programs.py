"""Many tiny programs, each called once. With `--interactive`, one tiny program, called often."""

import argparse
import importlib

import jax
import numpy as np
import timing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--times", type=int, default=1, help="how many thousands of programs")
parser.add_argument(
    "--method", choices=["jax", "cachekit"], default="jax", help="the module of `jit`"
)
parser.add_argument("--interactive", action="store_true")
parser.add_argument("--toy", action="store_true")
options = parser.parse_args()

jit = importlib.import_module(options.method).jit
x = jax.device_put(np.ones(3, np.float32))
if options.interactive:
    step = jit(lambda x: x * 0.5 + 1)
    timing.serve_measurements(lambda: step(x), 1000, np.asarray(step(x)))
else:
    factors = range(2, 2 + options.times * (5 if options.toy else 1000))
    with timing.time_block() as results:
        ones = [np.asarray(jit(lambda x, i=i: x * i + i)(x))[0] / (2 * i) for i in factors]
        results += [min(ones), max(ones)]
