"""Encodes the type of a jaxpr as JSON: its input and output avals, and its effects."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, ManualAxisType

from cachekit import _jax
from cachekit._trace_cache.guards import UncacheableTraceError
from cachekit._trace_cache.manifests.jaxpr_transform import CallJaxpr

PRNG_IMPL_NAMES = ("threefry2x32", "rbg", "unsafe_rbg")

type JaxprType = tuple[list[ShapedArray], list[ShapedArray], frozenset[_jax.Effect]]


def encode_jaxpr_type(jaxpr: CallJaxpr) -> list[Any]:
    effects = jaxpr.effects
    axis_names = [effect.name for effect in effects if isinstance(effect, _jax.NamedAxisEffect)]
    callback_names = [name for name, effect in _jax.CALLBACK_EFFECTS.items() if effect in effects]
    if len(axis_names) + len(callback_names) < len(effects):
        raise UncacheableTraceError("it has side effects other than callbacks")
    inputs = list(map(encode_aval, jaxpr.in_avals))
    outputs = list(map(encode_aval, jaxpr.out_avals))
    return [inputs, outputs, sorted(axis_names), callback_names]


def decode_jaxpr_type(data: Sequence[Any]) -> JaxprType:
    inputs, outputs, axis_names, callback_names = data
    effects = [
        *map(_jax.NamedAxisEffect, axis_names),
        *(_jax.CALLBACK_EFFECTS[name] for name in callback_names),
    ]
    return list(map(decode_aval, inputs)), list(map(decode_aval, outputs)), frozenset(effects)


def encode_aval(aval: ShapedArray) -> list[Any]:
    """Return `aval` as JSON. Raise `UncacheableTraceError` if it does not round-trip."""
    if isinstance(aval, ShapedArray) and not any(map(jax.export.is_symbolic_dim, aval.shape)):
        data = [_format_dtype(aval.dtype), list(aval.shape), aval.weak_type]
        with contextlib.suppress(TypeError, ValueError):
            if not aval.sharding.mesh.empty:
                data.append(json.loads(json.dumps(_encode_sharding(aval))))
            if decode_aval(data) == aval:
                return data
    raise UncacheableTraceError(f"the type {aval} cannot be stored")


def decode_aval(data: Sequence[Any]) -> ShapedArray:
    dtype_name, shape, is_weak, *sharding = data
    aval = ShapedArray(tuple(shape), parse_dtype(dtype_name), weak_type=is_weak)
    return _with_decoded_sharding(aval, *sharding[0]) if sharding else aval


def _format_dtype(dtype: Any) -> str:
    for name in PRNG_IMPL_NAMES:
        if dtype == parse_dtype(name):
            return name
    return "float0" if dtype == jax.float0 else str(dtype)


def parse_dtype(name: str) -> Any:
    if name in PRNG_IMPL_NAMES:
        return jax.random.key_dtype(name)
    return jax.float0 if name == "float0" else np.dtype(name)


def _encode_sharding(aval: ShapedArray) -> list[object]:
    mesh = aval.sharding.mesh
    type_names = (axis_type.name for axis_type in mesh.axis_types)
    axes = zip(mesh.axis_sizes, mesh.axis_names, type_names, strict=True)
    device = mesh.abstract_device and dataclasses.astuple(mesh.abstract_device)
    return [
        list(axes),
        device,
        aval.sharding.spec.partitions,
        sorted(aval.manual_axis_type.varying),
    ]


def _with_decoded_sharding(
    aval: ShapedArray,
    axes: list[tuple[int, str, str]],
    device: list[Any] | None,
    spec: list[list[str] | str | None],
    varying: list[str],
) -> ShapedArray:
    sizes, names, type_names = zip(*axes, strict=True)
    axis_types = tuple(AxisType[name] for name in type_names)
    mesh = AbstractMesh(
        sizes, names, axis_types, abstract_device=device and AbstractDevice(*device)
    )
    partitions = (tuple(entry) if isinstance(entry, list) else entry for entry in spec)
    sharded = aval.update(sharding=jax.NamedSharding(mesh, jax.P(*partitions)))
    return sharded.update(manual_axis_type=ManualAxisType(varying=frozenset(varying)))
