"""Computes the structural digest of a whole program, the `program` component of its key.

It covers the arguments that JAX passes to lowering, and is unavailable if one is unhashable.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Layout
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from cachekit import _jax
from cachekit._cache.keys import compute_digest
from cachekit._cache.keys.program import JaxprHasher, UnhashableJaxprError
from cachekit._dispatch.interception import LoweringCall
from cachekit._jax.lowering_rules import describe_lowering_rules

_compute_cached_digest = functools.lru_cache(maxsize=4)(compute_digest)


def compute_lowering_call_digest(
    call: LoweringCall, describe_call: Callable[[JaxprEqn], str]
) -> str | None:
    """Return the structural digest of `call`, or `None` if it must be keyed by its module.

    `describe_call` receives each subfunction call.
    """
    if len(call.platforms) > 1:
        return None
    hasher = _WholeProgramHasher(call.list_const_args(), describe_call)
    arguments = call.with_uncommitted_shardings(call.get_non_jaxpr_arguments())
    try:
        text = hasher.describe([arguments, jax.sharding.get_abstract_mesh(), call.jaxpr])
    except UnhashableJaxprError:
        return None
    rules = describe_lowering_rules(hasher.primitives, call.platforms[0])
    if rules is None:
        return None
    lax_rules, primitive_rules = rules
    return compute_digest("\n".join([text, _compute_cached_digest(lax_rules), primitive_rules]))


class _WholeProgramHasher(JaxprHasher):
    """A `JaxprHasher` that also supports devices, meshes, layouts and collectives."""

    def __init__(
        self, const_args: Sequence[object], describe_call: Callable[[JaxprEqn], str]
    ) -> None:
        super().__init__()
        self.primitives: set[Primitive] = set()
        self._const_arg_labels = {
            id(value): f"hidden argument {i}" for i, value in enumerate(const_args)
        }
        self._describe_call = describe_call

    def _describe_uncached(self, value: Any) -> str:
        if id(value) in self._const_arg_labels:
            return self._const_arg_labels[id(value)]
        if isinstance(value, jax.sharding.PartitionSpec):
            return self._describe_fields("spec", [repr(value)])
        return super()._describe_uncached(value)

    def _describe_array(self, value: Any) -> str:
        if isinstance(value, jax.core.Tracer):
            raise UnhashableJaxprError
        if not isinstance(value.dtype, np.dtype):
            if not jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
                raise UnhashableJaxprError
            return self._describe_fields("keys", [value.dtype, _jax.get_prng_key_data(value)])
        if isinstance(value, jax.Array) and (value.is_deleted() or not value.is_fully_addressable):
            raise UnhashableJaxprError
        return super()._describe_array(value)

    def _describe_jax_object(self, value: Any, type_name: str) -> str:
        if isinstance(value, jax.Device):
            return self._describe_fields("device", [value.platform, value.id])
        if isinstance(value, jax.sharding.Mesh) and not value.empty:
            return self._describe_fields(type_name, [value.abstract_mesh, list(value.devices.flat)])
        if isinstance(value, jax.sharding.Sharding):
            if (components := _jax.get_sharding_components(value)) is None:
                raise UnhashableJaxprError
            return self._describe_fields(type_name, components)
        if isinstance(value, Layout) or value is Layout.AUTO:
            return repr(value)
        return super()._describe_jax_object(value, type_name)

    def _supports_effects(self, jaxpr: Jaxpr) -> bool:
        callback_effects = _jax.CALLBACK_EFFECTS.values()  # A callback itself is still unhashable.
        return all(
            isinstance(effect, _jax.NamedAxisEffect) or effect in callback_effects
            for effect in jaxpr.effects
        )

    def _describe_operation(self, eqn: JaxprEqn) -> str:
        if _jax.get_primitive_name(eqn) == "cachekit_call":
            return self._describe_fields(
                "call", [self._describe_call(eqn), _jax.get_equation_context_values(eqn.ctx)]
            )
        self.primitives.add(eqn.primitive)
        return super()._describe_operation(eqn)
