"""Finds the operations and types that force a subfunction to be inlined.

Each check returns the `Reason` to report, or `None` if it passes.
"""

from collections.abc import Callable, Iterator

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from cachekit import _jax
from cachekit._compiler import CallJaxpr, materialize
from cachekit._reasons import FallbackKind, Reason


def find_tracing_fallback_reason(jaxpr: Jaxpr) -> Reason | None:
    """Return a reason to inline the newly traced `jaxpr` that no transformation can remove."""
    # A Ref that `jaxpr` creates is allowed: JAX discharges it before it lowers the call.
    name = _find_operation_with_effect(jaxpr, _jax.JaxprInputEffect)
    name = name or _find_custom_vjp_with_ref(jaxpr)
    if name:
        return Reason(
            FallbackKind.MUTABLE_REF,
            f"its operation {name!r} uses a mutable Ref. Pass and return arrays instead.",
        )
    if name := _find_operation_with_effect(jaxpr, _jax.ErrorEffect):
        return Reason(
            FallbackKind.CHECKIFY,
            f"its operation {name!r} belongs to checkify. Apply checkify inside the decorator.",
        )
    for aval in [*(var.aval for var in jaxpr.constvars), *jaxpr.in_avals, *jaxpr.out_avals]:
        if not isinstance(aval, jax.core.ShapedArray) and not aval.is_high:
            return Reason(
                FallbackKind.UNSUPPORTED_TYPE, f"a value of type {aval} cannot cross a boundary."
            )
    return None


def find_lowering_fallback_reason(jaxpr: CallJaxpr) -> Reason | None:
    """Return a reason to inline `jaxpr`, to which all transformations have been applied."""
    if name := _find_operation_with_effect(jaxpr, _jax.NamedAxisEffect):
        return Reason(
            FallbackKind.COLLECTIVE,
            f"its operation {name!r} refers to the other devices of a mesh. "
            "Move that operation to the caller.",
        )
    return None


def _find_custom_vjp_with_ref(jaxpr: Jaxpr) -> str | None:
    """Return the primitive name of a `custom_vjp` call that takes a Ref.

    Its rule may save the Ref for the backward pass, which is a separate program.
    """
    if any(isinstance(effect, _jax.InternalMutableArrayEffect) for effect in jaxpr.effects):
        for eqn in _jax.iter_equations(jaxpr):
            has_ref = any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars)
            if has_ref and _jax.get_primitive_name(eqn) == "custom_vjp_call":
                return "custom_vjp_call"
    return None


def _find_operation_with_effect(
    jaxpr: CallJaxpr, effect_type: type | tuple[type, ...]
) -> str | None:
    """Return the name of the innermost primitive in `jaxpr` with an effect of `effect_type`."""

    def has_effect(node: CallJaxpr | JaxprEqn) -> bool:
        return any(isinstance(effect, effect_type) for effect in node.effects)

    if not has_effect(jaxpr):
        return None
    return next(_iter_innermost_primitive_names(materialize(jaxpr), has_effect), "?")


def _iter_innermost_primitive_names(
    jaxpr: Jaxpr, predicate: Callable[[JaxprEqn], bool]
) -> Iterator[str]:
    for eqn in filter(predicate, jaxpr.eqns):
        for sub_jaxpr in _jax.jaxprs_in_params(eqn.params):
            yield from _iter_innermost_primitive_names(sub_jaxpr, predicate)
        yield eqn.primitive.name
