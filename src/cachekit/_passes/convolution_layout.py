"""Transposes each convolution of a subfunction to the layout that XLA's CPU backend optimizes.

That layout is NHWC for the operand and the result, and HWIO for the kernel. XLA transposes other
convolutions into it, but only in the entry computation. A subfunction runs inside a `while` loop,
where any other layout gets a kernel that is up to 100 times slower. A gradient has such layouts.

Transposing moves elements and computes nothing, so only the order of the sums can change.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.extend.core.primitives import closed_call_p, conv_general_dilated_p

from cachekit import _jax
from cachekit._jax import constant_passing


def canonicalize_convolutions(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with every convolution in the canonical layout, or itself if unchanged."""
    return _rewrite_jaxpr(jaxpr) or jaxpr


@_jax.memoize
def _rewrite_jaxpr(jaxpr: Jaxpr) -> Jaxpr | None:
    eqns = list(map(_rewrite_equation, jaxpr.eqns))
    is_unchanged = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return None if is_unchanged else jaxpr.replace(eqns=eqns)


def _rewrite_equation(eqn: JaxprEqn) -> JaxprEqn:
    if _jax.get_primitive(eqn) is conv_general_dilated_p:
        dimension_numbers = eqn.params["dimension_numbers"]
        if dimension_numbers == _get_canonical_dimension_numbers(len(dimension_numbers.lhs_spec)):
            return eqn
        avals: list[Any] = [atom.aval for atom in eqn.invars]
        convolve = functools.partial(_convolve_transposed, eqn.params)
        body = _jax.trace_on_mesh(convolve, avals, avals[0])
        return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": body})
    if _jax.get_primitive_name(eqn) == "cachekit_call":  # It is rewritten when it is lowered.
        return eqn
    return constant_passing.map_bodies(eqn, canonicalize_convolutions)


def _get_canonical_dimension_numbers(rank: int) -> lax.ConvDimensionNumbers:
    activations = (0, rank - 1, *range(1, rank - 1))
    kernel = (rank - 1, rank - 2, *range(rank - 2))
    return lax.ConvDimensionNumbers(activations, kernel, activations)


def _convolve_transposed(
    params: dict[str, Any], operand: jax.Array, kernel: jax.Array
) -> jax.Array:
    original = params["dimension_numbers"]
    canonical = _get_canonical_dimension_numbers(operand.ndim)
    result = conv_general_dilated_p.bind(
        _move_axes(operand, original.lhs_spec, canonical.lhs_spec),
        _move_axes(kernel, original.rhs_spec, canonical.rhs_spec),
        **params | {"dimension_numbers": canonical, "out_sharding": None},
    )
    return _move_axes(result, canonical.out_spec, original.out_spec)


def _move_axes(array: jax.Array, source: Sequence[int], destination: Sequence[int]) -> jax.Array:
    return lax.transpose(array, [source[index] for index in np.argsort(destination).tolist()])
