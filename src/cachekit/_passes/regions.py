"""Outlines equations into a jaxpr that is compiled separately, and called through a boundary.

**Why results are preserved.** The operations and their order are unchanged, so only rounding can
differ, as XLA no longer fuses across the call. `_compiler/rewrite_patterns.py` preserves the
rewrites that change more. An equation with an effect or a device placement stays in its caller.
"""

from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from cachekit import _jax
from cachekit._jax import jit_internals
from cachekit._passes.scope import Scope

# These are lowered for their enclosing module, or call targets that are local to this process.
_IMMOVABLE_PRIMITIVES = {
    "cachekit_call",
    "custom_partitioning",
    "ffi_call",
    "pallas_call",
    "shard_map",
}


class Region(NamedTuple):
    """Equations that have been outlined into `jaxpr`."""

    jaxpr: Jaxpr
    code: CodeType | None
    """The function after which it is named."""
    is_transposed: bool
    is_loop_invariant: list[bool]
    """Which operands are equal in all iterations of the enclosing loop."""
    has_fixed_constants: bool = False
    """Whether a library defines its constants, so that they need not be hoisted."""


type MakeCall = Callable[[Sequence[_jax.Atom], Sequence[Var], JaxprEqn], JaxprEqn]
"""Takes the operands, the results, and an equation whose source info the call receives."""


class Outliner(NamedTuple):
    """The part of outlining that depends on the platform and on the cache."""

    is_supported: Callable[[Scope], bool]
    """Returns whether a scope can call through a boundary."""
    register_region: Callable[[Region], MakeCall]


def can_outline(jaxpr: Jaxpr, bounds: range) -> bool:
    """Return whether the equations of `jaxpr` in `bounds` can run in another program."""
    eqns = jaxpr.eqns[bounds.start : bounds.stop]
    if not all(map(_is_movable, eqns)):
        return False
    placement = jit_internals.infer_placement(_jax.make_jaxpr_from_equations(eqns, [], [], jaxpr))
    return placement is not None and not placement.shardings


def _is_movable(eqn: JaxprEqn) -> bool:
    return (
        not eqn.effects
        and not _has_immovable_primitive([eqn])
        and all(is_device_array(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    )


def _has_immovable_primitive(eqns: Iterable[JaxprEqn]) -> bool:
    return any(
        _jax.get_primitive_name(eqn) in _IMMOVABLE_PRIMITIVES
        or any(map(_has_immovable_body, _jax.jaxprs_in_params(eqn.params)))
        for eqn in eqns
    )


@_jax.memoize
def _has_immovable_body(jaxpr: Jaxpr) -> bool:
    return _has_immovable_primitive(jaxpr.eqns)


def is_device_array(aval: Any) -> bool:
    return type(aval) is jax.core.ShapedArray and aval.memory_space == jax.memory.Space.Device
