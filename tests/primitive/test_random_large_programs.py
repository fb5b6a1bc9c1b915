"""Compares random programs with plain JAX, at sizes that trigger optimizations of the boundary.

Those are rematerialization, loop-invariant operands and borrowed operands.
`EXAMPLES=5000 pytest -s -k random_large` is the long mode, and `FIRST` is the index of the first
program.
"""

import collections
import os
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cachekit
from cachekit._passes import residuals
from cachekit._runtime.cpu import persistent_loop

EXAMPLES = int(os.environ.get("EXAMPLES", "12"))
FIRST = int(os.environ.get("FIRST", "0"))
WIDTH = 8
# In bytes. An operand of at least 1 MiB is borrowed.
OPERAND_SIZES = [1 << 10, 1 << 16, 1 << 16, 1 << 20]


def apply_max_pool(x):
    pairs = lax.reduce_window(x, -np.inf, lax.max, (2, 1), (2, 1), "VALID")
    return x / 2 + pairs.repeat(2, axis=0)


def compute_guarded_sqrt(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1) + 0.1), x)


# Each takes rows and a square matrix, and returns rows with values of about one.
SMOOTH_OPERATIONS = {
    "gelu": lambda x, w: jax.nn.gelu(x @ w),
    "wave": lambda x, w: jnp.tanh(x) * jnp.sin(x) + jnp.exp(-x * x) * w[0] + x / 2,
    "gate": lambda x, w: x * jax.nn.sigmoid(x * w[1]) + jnp.cos(x),
}
DISCONTINUOUS_OPERATIONS = {
    "max": lambda x, w: x / 4 + x.max(0),
    "only the max": lambda x, w: jnp.broadcast_to(x.max(0), x.shape),
    "min": lambda x, w: x / 4 + x.min(1, keepdims=True),
    "maximum": lambda x, w: jnp.maximum(x, x[::-1]),
    "argmax": lambda x, w: x / 4 + x[x[:, 0].argmax()],
    "sort": lambda x, w: jnp.sort(x, 1),
    "top-k": lambda x, w: x / 4 + lax.top_k(x, 2)[0].mean(1, keepdims=True),
    "clip": lambda x, w: jnp.clip(x, -0.5, 0.5) + x / 4,
    "where": lambda x, w: compute_guarded_sqrt(x),
    "round": lambda x, w: x * jnp.cos(jnp.round(x)),
    "scatter": lambda x, w: x.at[:, x.mean(0).argmin()].set(x[:, 0]).at[:, [1, 1]].add(x[:, :2]),
    "pooling": lambda x, w: apply_max_pool(x),
    "softmax": lambda x, w: jax.nn.softmax(2 * x) * 3,
    "scan": lambda x, w: lax.scan(lambda x, v: (jnp.maximum(x, jnp.sin(x + v)), 0), x, w[:2])[0],
    "while": lambda x, w: x * lax.while_loop(lambda n: n < 2, lambda n: n + 1, x.argmax() % 2) / 2,
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, jnp.sin, jnp.abs, x),
}


def make_loss(f):
    return lambda w, x: jnp.sin(f(w, x).astype(np.float32)).sum()


def make_rollout(f):
    """Return a scan in which `x` is updated in place, and `w` changes once."""
    return lambda w, x: lax.scan(lambda x, w: (jnp.tanh(f(w, x)), 0), x, jnp.stack([w, w, -w]))[0]


CALLERS = {
    "scan": make_rollout,
    "vmap in a scan": lambda f: make_rollout(
        lambda w, x: jax.vmap(f, (None, 0))(w, x.reshape(2, -1, WIDTH)).reshape(x.shape)
    ),
    "jvp": lambda f: lambda w, x: jax.jvp(lambda x: f(w, x), (x,), (x[::-1],)),
    "grad": lambda f: jax.grad(make_loss(f), (0, 1)),
    "grad by weights": lambda f: jax.grad(make_loss(f)),
    "grad of scan": lambda f: jax.grad(make_loss(make_rollout(f)), (0, 1)),
    "grad of vmap": lambda f: jax.grad(
        make_loss(lambda w, x: jax.vmap(f, (None, 0))(w, x.reshape(2, -1, WIDTH))), (0, 1)
    ),
}


@dataclass(frozen=True)
class Program:
    operations: tuple[str, ...]
    weight_update_count: int
    caller: str
    dtype: str
    operand_bytes: int
    trace: str

    @classmethod
    def from_index(cls, index):
        generator = random.Random(index)
        # A discontinuous operation is at risk if its operands are cheap to recompute.
        tables = [SMOOTH_OPERATIONS, SMOOTH_OPERATIONS, DISCONTINUOUS_OPERATIONS]
        if generator.random() < 0.3:
            tables += [SMOOTH_OPERATIONS, DISCONTINUOUS_OPERATIONS]
        return cls(
            tuple(generator.choice(sorted(table)) for table in tables),
            generator.choice([0, 20]),
            sorted(CALLERS)[index % len(CALLERS)],
            generator.choice(["float32", "float32", "bfloat16"]),
            generator.choice(OPERAND_SIZES),
            generator.choice(["always", "cached"]),
        )

    def build_caller(self, wrap):
        operations = [
            (SMOOTH_OPERATIONS | DISCONTINUOUS_OPERATIONS)[name] for name in self.operations
        ]
        update_count = self.weight_update_count

        def apply_operations(w, x):
            for _ in range(update_count):
                w = w + jnp.sin(w) / 64
            for operation in operations:
                x = operation(x, w)
            return x

        return jax.jit(CALLERS[self.caller](wrap(apply_operations)))

    def make_arguments(self, seed):
        normal = np.random.default_rng(seed).normal
        dtype = jnp.dtype(self.dtype)
        rows = self.operand_bytes // dtype.itemsize // WIDTH
        return [x.astype(dtype) for x in (normal(0, 0.3, [WIDTH] * 2), normal(0, 1, [rows, WIDTH]))]


def compute_relative_error(actual, expected):
    """Return the largest relative error of any result."""
    pairs = zip(*(jax.tree.leaves(x) for x in (actual, expected)), strict=True)
    pairs = [[np.asarray(x, np.float64) for x in pair] for pair in pairs]
    return np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-6) for a, b in pairs])


def matches_on_input(program, seed, split, plain):
    """Return whether `split` is about as accurate as `plain`, relative to a float64 reference.

    Near ties make some programs ill-conditioned, and they are frequent in bfloat16.
    """
    args = program.make_arguments(seed)
    actual = split(*args)
    expected = plain(*args)
    if compute_relative_error(actual, expected) <= 1e-3:
        return True
    with jax.enable_x64():
        reference = plain(*(x.astype(np.float64) for x in args))
    tolerance = 3 * compute_relative_error(expected, reference) + jnp.finfo(program.dtype).eps
    return compute_relative_error(actual, reference) <= tolerance


def matches_jax(program):
    """Compare on several inputs, since two compilations can resolve a near tie differently."""
    callers = [
        program.build_caller(wrap)
        for wrap in (cachekit.cached_subfunction(trace=program.trace), lambda f: f)
    ]
    outcomes = (matches_on_input(program, seed, *callers) for seed in range(7))
    return (next(outcomes) and next(outcomes)) or sum(outcomes) >= 3


@pytest.mark.slow
@pytest.mark.timeout(60 * EXAMPLES)
def test_programs_trigger_each_optimization_and_match_jax(monkeypatch):
    features = set()
    feature_counts = collections.Counter()
    failed_indices = []

    def record_convention(plan, *rest, original=persistent_loop.make_calling_convention):
        if plan.borrowed:
            features.add("borrowed")
        if plan.invariant:
            features.add("loop-invariant")
        return original(plan, *rest)

    def rematerialize(split, original=residuals.rematerialize):
        split = original(split)
        if split.is_rematerialized:
            features.add("rematerialized")
        return split

    monkeypatch.setattr(persistent_loop, "make_calling_convention", record_convention)
    monkeypatch.setattr(residuals, "rematerialize", rematerialize)
    for index in range(FIRST, FIRST + EXAMPLES):
        features.clear()
        program = Program.from_index(index)
        if not matches_jax(program):
            failed_indices.append(index)
            print(index, program, flush=True)
        feature_counts.update(
            [*features, *(f"{feature} in {program.dtype}" for feature in features)]
        )
        jax.clear_caches()  # A long run would otherwise exhaust the process's memory mappings.
    print(f"{EXAMPLES} programs:", dict(sorted(feature_counts.items())))
    assert not failed_indices
    assert feature_counts["borrowed"] and feature_counts["loop-invariant"]
    assert feature_counts["rematerialized"]
