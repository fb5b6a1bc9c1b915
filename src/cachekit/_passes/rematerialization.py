"""Decides which operations of the forward pass the backward pass can safely recompute.

The two passes are separate programs, and XLA fuses and rounds each differently. So a float that the
backward pass recomputes is x + δ where the forward pass had x, with δ a few units in the last
place. Integers and booleans that are recomputed from integers and booleans are exact. The effect of
δ depends on the operation that reads it:

- A *smooth* one, such as a product or `tanh`, turns δ into another small δ.
- A *discontinuous* one jumps: a comparison, `argmax`, `floor`, a sort, a narrowing cast. The
  derivative of `max` tests `x == max(x)`, and x + δ matches the saved maximum nowhere. If both are
  recomputed, it may select another element than the forward pass did.
- An *ill-conditioned* one is smooth only on part of its domain: `1 / x`, `sqrt`, `log`, `exp`.
  Programs keep it there with a *domain guard*, as in `where(x > 0, sqrt(x), 0)` or
  `exp(x - max(x))`. A saved guard holds for x, but not necessarily for x + δ.

Hence the rule. **A discontinuous operation on floats runs once, in the forward pass, and only
smooth operations read a recomputed float.** The discontinuous results and guarded operands of the
backward pass are then bitwise those of the forward pass, and the rest is a smooth function of the
δs. So the gradient differs from JAX's only by rounding. If a function has no domain guard, its
ill-conditioned operations are unprotected in the forward pass too, and they count as smooth.

A primitive that is not listed here is assumed to be discontinuous. Even the function's arguments
are not assumed to be equal in both passes, since XLA may compute them twice in the caller.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.typing import DTypeLike

from cachekit import _jax
from cachekit._jax import filter_variables

_SMOOTH_PRIMITIVES = """
    abs add add_any atan broadcast_in_dim clamp concatenate conv_general_dilated
    convert_element_type copy cos cumsum dot_general dynamic_slice dynamic_update_slice erf gather
    integer_pow logistic max min mul neg one_minus_square pad reduce_max reduce_min reduce_sum
    reshape rev scatter scatter-add scatter-mul select_n sin slice split square squeeze stack
    stop_gradient sub tanh tile transpose unstack
"""
_ILL_CONDITIONED_PRIMITIVES = (
    "acos asin cholesky cosh exp exp2 expm1 log log1p pow rsqrt sinh sqrt tan triangular_solve"
)
# For each continuous primitive, the slice of its operands in which it is ill-conditioned.
_ILL_CONDITIONED_OPERANDS = (
    dict.fromkeys(_SMOOTH_PRIMITIVES.split(), slice(0))
    | dict.fromkeys(_ILL_CONDITIONED_PRIMITIVES.split(), slice(None))
    | {"div": slice(1, 2)}
)
_CLAMPING_PRIMITIVES = {"clamp", "max", "min", "reduce_max", "reduce_min"}
_DIRECT_CALL_PRIMITIVES = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "cachekit_call"}
_CALL_PRIMITIVES = {*_DIRECT_CALL_PRIMITIVES, "cond", "scan"}


class RematerializationPolicy:
    """Applies the module's rule to the forward pass of one function."""

    def __init__(self, forward: Sequence[JaxprEqn]) -> None:
        leaves = (leaf for eqn in forward for leaf in _iter_leaf_equations(eqn))
        self._has_domain_guards = any(map(_is_domain_guard, leaves))

    def can_rematerialize(self, eqn: JaxprEqn) -> bool:
        """Return whether `eqn` may be recomputed, provided that its exact operands are saved."""
        leaves = list(_iter_leaf_equations(eqn))
        if any(leaf.primitive.name.startswith("random_") for leaf in leaves):
            return False  # The bits of the `rbg` generator depend on how a pass is batched.
        if _is_transparent_call(eqn):  # A value inside a call cannot be saved separately.
            return not any(_is_discontinuous(x) or self.get_exact_operands(x) for x in leaves)
        return not _is_discontinuous(eqn)

    def get_exact_operands(self, eqn: JaxprEqn) -> list[Var]:
        """Return the float operands of `eqn` that must be saved, and not recomputed."""
        if not self.can_rematerialize(eqn):
            return _filter_float_variables(eqn.invars)
        if not self._has_domain_guards:
            return []
        return _filter_float_variables(eqn.invars[_get_ill_conditioned_operands(eqn)])

    def get_exact_inputs(self, backward: Sequence[JaxprEqn], tangents: Iterable[Var]) -> set[Var]:
        """Return the variables of the linear equations `backward` that must not be recomputed.

        It divides by some residuals, and a `custom_vjp` rule or a `jax.checkpoint` in it can apply
        discontinuous operations to others.
        """
        linear = set(tangents)
        for eqn in backward:
            if not linear.isdisjoint(filter_variables(eqn.invars)):
                linear.update(eqn.outvars)
        exact: set[Var] = set()
        for eqn in reversed(backward):
            if not exact.isdisjoint(eqn.outvars):
                operands = _filter_float_variables(eqn.invars)
            elif (
                _is_transparent_call(eqn)
                and _jax.get_primitive_name(eqn) in _DIRECT_CALL_PRIMITIVES
            ):
                (callee,) = _jax.jaxprs_in_params(eqn.params)
                pairs = zip(callee.invars, eqn.invars, strict=True)
                operand_by_input = {var: atom for var, atom in pairs if isinstance(atom, Var)}
                callee_tangents = [var for var, atom in operand_by_input.items() if atom in linear]
                operands = [
                    operand_by_input[var]
                    for var in self.get_exact_inputs(callee.eqns, callee_tangents)
                    if var in operand_by_input
                ]
            else:
                operands = self.get_exact_operands(eqn)
            exact.update(var for var in operands if var not in linear)
        return exact


def _is_transparent_call(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` only calls jaxprs that can be inspected, unlike an `OpaqueJaxpr`."""
    callee = eqn.params.get("call_jaxpr")
    return _jax.get_primitive_name(eqn) in _CALL_PRIMITIVES and isinstance(callee, Jaxpr | None)


def _is_discontinuous(eqn: Any) -> bool:
    name = eqn.primitive.name
    if name == "scatter" and not eqn.params["unique_indices"]:
        return True  # The order of two updates to one element is implementation-defined.
    if not any(map(_is_float, eqn.invars)):
        return False
    if name not in _ILL_CONDITIONED_OPERANDS or not _jax.is_jax_primitive(eqn.primitive):
        return True
    if name == "convert_element_type":
        source_dtype = eqn.invars[0].aval.dtype
        target_dtype = eqn.outvars[0].aval.dtype
        return not _is_float(eqn.outvars[0]) or not _is_lossless_cast(source_dtype, target_dtype)
    # The order of complex numbers is discontinuous, and roots and logarithms have branch cuts.
    is_complex = any(jnp.issubdtype(atom.aval.dtype, jnp.complexfloating) for atom in eqn.invars)
    return is_complex and (
        name in (*_CLAMPING_PRIMITIVES, "atan") or _ILL_CONDITIONED_OPERANDS[name] == slice(None)
    )


def _is_domain_guard(eqn: JaxprEqn) -> bool:
    return _is_discontinuous(eqn) or (
        eqn.primitive.name in _CLAMPING_PRIMITIVES and bool(_filter_float_variables(eqn.invars))
    )


def _get_ill_conditioned_operands(eqn: JaxprEqn) -> slice:
    if eqn.primitive.name == "integer_pow" and eqn.params["y"] < 0:
        return slice(None)
    return _ILL_CONDITIONED_OPERANDS.get(eqn.primitive.name, slice(0))


def _is_lossless_cast(source_dtype: DTypeLike, target_dtype: DTypeLike) -> bool:
    source = jnp.finfo(source_dtype)
    target = jnp.finfo(target_dtype)
    return target.nmant >= source.nmant and target.max >= source.max


def _iter_leaf_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield `eqn`, or the equations inside it if it is a transparent call."""
    if not _is_transparent_call(eqn):
        yield eqn
        return
    for jaxpr in _jax.jaxprs_in_params(eqn.params):
        for sub_eqn in jaxpr.eqns:
            yield from _iter_leaf_equations(sub_eqn)


def _is_float(atom: _jax.Atom) -> bool:
    """Return whether `atom` may hold floats, as a user-defined type with no dtype may."""
    return not hasattr(atom.aval, "dtype") or jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _filter_float_variables(atoms: Sequence[_jax.Atom]) -> list[Var]:
    return list(filter(_is_float, filter_variables(atoms)))
