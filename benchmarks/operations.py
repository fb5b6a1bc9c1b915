"""Times each family of operations split against inline, forwards and differentiated.

A split function runs inside a loop of XLA's, where some passes and kernels do not apply. Most cases
take about a millisecond inline, or more. The exit status is 1 if a ratio is over 1.1.

    python benchmarks/operations.py [FAMILY ...]
"""

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import cachekit

MAX_RATIO = 1.1
ROUND_COUNT = 15
ROUND_SECONDS = 0.03

Shape = tuple[int, ...]
Function = Callable[..., jax.Array]


def make_convolution(
    layout: tuple[str, str, str] | None, stride: int = 1, **options: object
) -> Function:
    def apply(x: jax.Array, kernel: jax.Array) -> jax.Array:
        strides = (stride,) * (x.ndim - 2)
        return lax.conv_general_dilated(
            x, kernel, strides, "SAME", dimension_numbers=layout, **options
        )

    return apply


def make_pooling(initial: float, combine: Function) -> Function:
    return lambda x: lax.reduce_window(x, initial, combine, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def make_positive_definite(x: jax.Array) -> jax.Array:
    return x @ x.mT + jnp.eye(x.shape[-1])


def to_indices(x: jax.Array, count: int) -> jax.Array:
    return (abs(x) * 1e6).astype(int) % count


NHWC = "NHWC", "HWIO", "NHWC"
MATRIX = (1024, 1024)
FAMILIES: dict[str, tuple[Function, *tuple[Shape, ...]]] = {
    "conv-nhwc": (make_convolution(NHWC), (8, 32, 32, 32), (3, 3, 32, 32)),
    "conv-nchw": (make_convolution(None), (8, 32, 32, 32), (32, 32, 3, 3)),
    "conv-strided": (make_convolution(None, 2), (16, 32, 32, 32), (64, 32, 3, 3)),
    "conv-1d": (make_convolution(None), (8, 64, 512), (64, 64, 5)),
    "conv-3d": (make_convolution(None), (2, 16, 16, 16, 16), (16, 16, 3, 3, 3)),
    "conv-grouped": (
        make_convolution(NHWC, feature_group_count=4),
        (8, 32, 32, 64),
        (3, 3, 16, 64),
    ),
    "conv-depthwise": (
        make_convolution(NHWC, feature_group_count=32),
        (8, 32, 32, 32),
        (5, 5, 1, 32),
    ),
    "conv-transposed": (
        lambda x, kernel: lax.conv_transpose(x, kernel, (2, 2), "SAME"),
        (8, 16, 16, 64),
        (3, 3, 64, 32),
    ),
    "matmul": (jnp.matmul, (256, 1024), (1024, 256)),
    "matmul-batched": (jnp.matmul, (16, 64, 512), (16, 512, 64)),
    "matmul-bfloat16": (
        lambda a, b: (a.astype(jnp.bfloat16) @ b.astype(jnp.bfloat16)).astype(a.dtype),
        (256, 1024),
        (1024, 256),
    ),
    "matvec": (jnp.matmul, (2048, 2048), (2048,)),
    "attention": (jax.nn.dot_product_attention, *[(2, 256, 4, 32)] * 3),
    "elementwise": (lambda x: jnp.sin(x) * jnp.exp(x) + jnp.tanh(x), MATRIX),
    "elementwise-cheap": (lambda x: x * 2 + 1, (2048, 2048)),
    "special": (lambda x: jax.scipy.special.gammaln(abs(x) + 1), (512, 512)),
    "reduce": (lambda x: x.sum(0) + x.max(1), (2048, 2048)),
    "softmax": (jax.nn.softmax, MATRIX),
    "argmax": (lambda x: jnp.take_along_axis(x, x.argmax(1)[:, None], 1), MATRIX),
    "cumsum": (lambda x: x.cumsum(1), (512, 1024)),
    "max-pool": (make_pooling(-np.inf, lax.max), (8, 64, 64, 32)),
    "sum-pool": (make_pooling(0.0, lax.add), (8, 64, 64, 32)),
    "transpose": (jnp.transpose, MATRIX),
    "pad-concatenate": (lambda x: jnp.concatenate([jnp.pad(x, 1)[2:, 2:], x[::-1]]), MATRIX),
    "gather": (lambda x: x[to_indices(x, len(x))], (1 << 19,)),
    "scatter": (lambda x: jax.ops.segment_sum(x, to_indices(x, 1024), 1024), (1 << 19,)),
    "sort": (jnp.sort, (16, 1024)),
    "top-k": (lambda x: lax.top_k(x, 8)[0], (256, 4096)),
    "fft": (lambda x: abs(jnp.fft.rfft2(x)), (512, 512)),
    "cholesky": (lambda x: jnp.linalg.cholesky(make_positive_definite(x)), (32, 64, 64)),
    "solve": (lambda x: jnp.linalg.solve(make_positive_definite(x), x), (16, 64, 64)),
    "eigh": (lambda x: jnp.linalg.eigvalsh(make_positive_definite(x)), (8, 64, 64)),
    "random": (
        lambda x: x * jax.random.normal(jax.random.key(x[0, 0].astype(int)), x.shape),
        (512, 512),
    ),
    "scan": (
        lambda w, xs: lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0],
        (64, 64),
        (256, 16, 64),
    ),
    "small-loop": (lambda x: lax.fori_loop(0, 20_000, lambda _, x: jnp.sin(x) + 0.1, x), (4,)),
}


def make_gradient(function: Function, argument_count: int) -> Callable[..., object]:
    return jax.grad(lambda *args: jnp.square(function(*args)).sum(), range(argument_count))


def measure_seconds(function: Callable[..., object], args: Sequence[jax.Array]) -> float:
    """Return the median time of a call, over `ROUND_SECONDS`."""
    jax.block_until_ready(function(*args))
    samples: list[float] = []
    while sum(samples) < ROUND_SECONDS:
        started = time.perf_counter()
        jax.block_until_ready(function(*args))
        samples.append(time.perf_counter() - started)
    return statistics.median(samples)


def compare(function: Callable[..., object], args: Sequence[jax.Array]) -> tuple[float, float]:
    """Return the seconds of an inline call, and the median ratio of a split call to that."""
    variants = jax.jit(function), jax.jit(cachekit.cached_subfunction(function))
    rounds = [[measure_seconds(x, args) for x in variants] for _ in range(ROUND_COUNT)]
    seconds = statistics.median(inline for inline, _ in rounds)
    return seconds, statistics.median(split / inline for inline, split in rounds)


def main(names: Sequence[str]) -> int:
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    worst_ratio = 0.0
    print("| Family | Inline, ms | Split / inline | Gradient inline, ms | Split / inline |")
    print("| --- | --- | --- | --- | --- |")
    for name in names or FAMILIES:
        function, *shapes = FAMILIES[name]
        args = [jnp.asarray(draw(shape) / 8) for shape in shapes]
        results = [compare(x, args) for x in (function, make_gradient(function, len(args)))]
        worst_ratio = max(worst_ratio, *(ratio for _, ratio in results))
        cells = (f"{seconds * 1e3:.1f} | {ratio:.2f}" for seconds, ratio in results)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return int(worst_ratio > MAX_RATIO)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        cachekit.configure(cache=cache_directory)
        sys.exit(main(sys.argv[1:]))
