"""Implements `CACHEKIT_VERIFY`, which runs each call both split and inline, and compares them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.typing import ArrayLike

from cachekit._calls import CallInfo
from cachekit._errors import CachekitError
from cachekit._primitive.call import bind_call
from cachekit._trace_cache.manifests import CallJaxpr


def make_verified_call(
    callee: CallJaxpr, reference: Jaxpr, info: CallInfo
) -> Callable[..., Sequence[jax.Array]]:
    """Return a function that calls `callee`, and raises at run time if `reference` disagrees."""
    info = dataclasses.replace(info, options=dataclasses.replace(info.options, verify=False))

    def call_and_verify(*operands: jax.Array) -> Sequence[jax.Array]:
        split_results = bind_call(callee, info, operands)
        if reference.effects:
            info.reporter.warn(
                f"{info.label.name} is not verified, because its side effects would happen twice."
            )
            return split_results
        inline_results = jaxpr_as_fun(reference)(*operands)
        jax.experimental.io_callback(
            functools.partial(_check_results_match, info),
            None,
            list(map(_to_comparable_array, split_results)),
            list(map(_to_comparable_array, inline_results)),
        )
        return split_results

    return call_and_verify


def _to_comparable_array(array: jax.Array) -> ArrayLike:
    if array.dtype == jax.float0:
        return np.zeros(())
    return jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _check_results_match(
    info: CallInfo, split_results: list[ArrayLike], inline_results: list[ArrayLike]
) -> None:
    for result_index, pair in enumerate(zip(split_results, inline_results, strict=True)):
        actual, expected = map(np.asarray, pair)
        mismatches = _compute_mismatch_mask(actual, expected)
        if mismatches.any():
            index = tuple(map(int, np.argwhere(mismatches)[0]))
            raise CachekitError(
                f"CACHEKIT_VERIFY: result {result_index} of {info!r} is {actual[index]} at index "
                f"{index} when split, but {expected[index]} inline."
            )


def _compute_mismatch_mask(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Mark the elements that differ in over half of the digits, relative to the largest element.

    Two compilations fuse and reorder differently, and an iterative solver amplifies the difference.
    """
    if not jnp.issubdtype(actual.dtype, np.inexact):
        return np.asarray(actual != expected)
    epsilon = float(jnp.finfo(actual.dtype).eps)
    actual = actual.astype(np.complex128)
    expected = expected.astype(np.complex128)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = epsilon**0.5 * scale + 8 * epsilon
    return np.asarray(~np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True))
