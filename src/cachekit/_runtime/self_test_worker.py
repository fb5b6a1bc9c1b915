"""The programs of the self-test. They use the public decorator, as a user's program would."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cachekit
from cachekit._calls import mode
from cachekit._events import record

type CalleeDecorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_LOOKUP_TABLE = np.linspace(-1, 1, 16, dtype=np.float32)


@functools.cache
def _make_input_rows() -> np.ndarray:
    """Return rows that each have more elements than a GPU processes concurrently."""
    return np.random.default_rng(0).standard_normal((3, 1 << 21), np.float32)


def _run_control_flow(x: jax.Array) -> jax.Array:
    x = jax.lax.fori_loop(0, 5, lambda i, x: x.at[i].set(jnp.sin(x[i + 1]) + i), x)
    x = jax.lax.while_loop(lambda x: abs(x).sum() < 999, lambda x: x * 2, x)
    return jax.lax.cond(x[0, 0] > 0, jnp.tanh, jnp.negative, x / 999)


def _read_constants(x: jax.Array) -> jax.Array:
    return x[np.arange(16)[::-1] * 3 % 16] * _LOOKUP_TABLE + _LOOKUP_TABLE[::-1, None]


def _solve_linear_system(x: jax.Array) -> jax.Array:
    positive_definite = x @ x.T / 16 + jnp.eye(16)
    return jnp.linalg.solve(
        positive_definite + jnp.triu(x) / 9, jnp.linalg.cholesky(positive_definite)
    )


def _scale_elements(x: jax.Array) -> jax.Array:
    return x * 3


def _compute_several_outputs(x: jax.Array) -> object:
    return x.T, x > 0, x.argmax(), x[:0], jnp.ones(3), (x * 9).astype(jnp.int8)


# Each key completes "the program with ..." in a failure message, here and in `_CALLERS`.
_CALLEES: dict[str, Callable[[jax.Array], object]] = {
    "loops": _run_control_flow,
    "constants": _read_constants,
    "linear algebra": _solve_linear_system,
    "unused arguments": _scale_elements,
    "several outputs": _compute_several_outputs,
}


def _call_in_loop(
    function: Callable[..., object], decorate: CalleeDecorator, xs: jax.Array
) -> object:
    """Call `function` three times, so that a call runs on the buffers of the previous one."""
    callee = decorate(lambda unused, x, also_unused: function(x))
    return jax.lax.map(lambda x: callee(x[0], x, x + 1), xs[:, :256].reshape(3, 16, 16))


def _update_in_place(decorate: CalleeDecorator, xs: jax.Array) -> jax.Array:
    """Call a kernel that reads in reverse order, and so fails if its result aliases its operand."""
    callee = decorate(lambda x: x[::-1] * 2)
    return jax.lax.fori_loop(0, 3, lambda i, xs: xs.at[i].set(callee(xs[i])), xs)


def _call_on_unaligned_slice(decorate: CalleeDecorator, xs: jax.Array) -> jax.Array:
    return decorate(lambda x: x * 2)(xs.ravel()[1 : 1 + xs.shape[1]])


def _apply_transformations(decorate: CalleeDecorator, xs: jax.Array) -> object:
    callee = decorate(lambda x: jnp.sin(jnp.sin(jnp.sin(x))).sum())
    xs = xs[:, :4]
    return jax.vmap(jax.value_and_grad(callee))(xs), jax.jvp(callee, (xs,), (xs,))


_CALLERS: dict[str, Callable[[CalleeDecorator, jax.Array], object]] = {
    **{name: functools.partial(_call_in_loop, callee) for name, callee in _CALLEES.items()},
    "an update in place": _update_in_place,
    "an unaligned slice": _call_on_unaligned_slice,
    "transformations": _apply_transformations,
}
_expected_results: dict[str, list[jax.Array]] = {}


def _run_caller(
    name: str, decorate: CalleeDecorator, platform: str, device_index: int
) -> list[jax.Array]:
    xs = jax.device_put(_make_input_rows(), jax.local_devices(backend=platform)[device_index])
    caller = jax.jit(functools.partial(_CALLERS[name], decorate))
    with jax.default_matmul_precision("highest"):
        return jax.block_until_ready(jax.tree.leaves(caller(xs)))


def handle_request(request: tuple[str, str, int]) -> str:
    """Run one stage of the self-test, and return a failure message, or "" on success.

    `request` is `(stage, platform, device_index)`. The stage "inline" computes the expected
    results, and must precede the stage "split", which compares its results with them.
    """
    stage, platform, device_index = request
    for name in _CALLERS:
        if stage == "inline":
            _expected_results[name] = _run_caller(name, lambda fun: fun, platform, device_index)
            continue
        with record() as log, mode.override_mode(is_self_test=True):
            results = _run_caller(name, cachekit.cached_subfunction, platform, device_index)
        if log.fallbacks:
            return f"it could not split the program with {name}"
        for actual, expected in zip(results, _expected_results[name], strict=True):
            if not np.allclose(actual, expected, rtol=1e-3, atol=1e-4):
                return f"it gave a wrong result for the program with {name}"
    return ""
