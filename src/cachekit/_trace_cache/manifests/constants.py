"""Converts the constants that a trace closes over to values that a manifest can store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from cachekit import _jax
from cachekit._trace_cache.guards import UncacheableTraceError
from cachekit._trace_cache.manifests.jaxpr_types import PRNG_IMPL_NAMES, encode_aval, parse_dtype

type StoredConstant = int | tuple[str, bool, np.ndarray]
"""The index of a callable's leaf, or an array's dtype name, `weak_type` and elements."""

_MAX_CONSTANT_BYTES = 16 << 20


@dataclass(frozen=True)
class CallableLeafReference:
    """Refers to an array leaf of a callable pytree, in place of a closed-over constant."""

    leaf_index: int


def encode_constants(values: Sequence[object]) -> list[StoredConstant]:
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise UncacheableTraceError("it closes over a traced value")
    if sum(getattr(value, "nbytes", 0) for value in values) > _MAX_CONSTANT_BYTES:
        raise UncacheableTraceError(
            f"it closes over more than {_MAX_CONSTANT_BYTES >> 20} MiB of arrays, "
            "which could be arguments"
        )
    with jax.ensure_compile_time_eval():
        return [_encode_constant(value) for value in values]


def _encode_constant(value: Any) -> StoredConstant:
    if isinstance(value, CallableLeafReference):
        return value.leaf_index
    name, _, is_weak, *sharding = encode_aval(jax.typeof(value))
    if sharding:
        raise UncacheableTraceError("it closes over an array on a mesh, which could be an argument")
    array = _jax.to_numpy(jax.random.key_data(value) if name in PRNG_IMPL_NAMES else value)
    # A view has no reference, so its elements are stored. The user may mutate `array` later.
    return name, is_weak, array.view()


def decode_constants(constants: Sequence[StoredConstant]) -> list[object]:
    return [
        CallableLeafReference(item) if isinstance(item, int) else _decode_constant(*item)
        for item in constants
    ]


def _decode_constant(name: str, is_weak: bool, array: Any) -> object:
    if name in PRNG_IMPL_NAMES:
        return jax.random.wrap_key_data(array, impl=name)
    return _jax.convert_element_type(array, parse_dtype(name), weak_type=True) if is_weak else array
