"""Numbers the equations of a jaxpr by what they compute.

Equations with one *signature* have the same operation and types, so one can stand for the others
if their constants and static indices become operands. Equations with one *value number* also have
the same operands, so XLA computes them once.

XLA compiles some operations differently for a constant operand: `pow(x, 0.5)` becomes a square
root, which differs at -inf, an integer division becomes a product, and a loop gets a trip count.
The value of such a *static operand* is part of the signature. So is a non-finite or subnormal one.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cachekit import _jax
from cachekit._cache.keys.program import IGNORED_PARAMS, compute_structural_digest

_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
_STATIC_CONSUMERS = frozenset({"pow", "div", "rem", "reduce", "reduce_window", "while", "cond"})


class EquationNumbering(NamedTuple):
    signatures: list[int]
    value_numbers: list[int]
    values: dict[Var, Hashable]
    """For each result of an equation, a key that the equal results share."""
    constant_variables: set[Var]
    """The variables that are computed from constants alone."""


def number_equations(jaxpr: Jaxpr, constants: Collection[Var]) -> EquationNumbering:
    """Number the equations of `jaxpr`, whose inputs in `constants` are known to XLA."""
    numbering = EquationNumbering([], [], {}, set(constants))
    constant_variables = numbering.constant_variables
    signature_numbers: dict[Hashable, int] = {}
    value_numbers: dict[Hashable, int] = {}
    values = numbering.values
    representatives = _JaxprRepresentatives()
    for eqn in jaxpr.eqns:
        operands = []
        constant_indices = []
        for index, atom in enumerate(eqn.invars):
            if type(atom) is Var:
                operands.append(values.get(atom, atom))
                if atom in constant_variables:
                    constant_indices.append(index)
            else:
                operands.append(get_atom_key(atom))
                constant_indices.append(index)
        is_constant = len(constant_indices) == len(operands) and not eqn.effects
        if is_constant and not eqn.primitive.name.startswith("random_"):  # XLA does not fold these.
            constant_variables.update(eqn.outvars)
        static_values = [
            (index, operands[index])
            for index in constant_indices
            if _is_special_literal(eqn.invars[index])
            or (not is_constant and is_static_operand(eqn, index))
        ]
        start_indices = get_start_indices(eqn)
        signature = (
            eqn if eqn.effects else eqn.primitive,
            eqn.ctx,
            _get_parameter_key(eqn, representatives) if start_indices is None else None,
            *[atom.aval for atom in eqn.invars],
            *[var.aval for var in eqn.outvars],
            *static_values,
        )
        try:
            number = signature_numbers.setdefault(signature, len(signature_numbers))
        except TypeError:  # A third-party primitive may have an unhashable parameter.
            number = signature_numbers.setdefault(eqn, len(signature_numbers))
        value = value_numbers.setdefault((number, start_indices, *operands), len(value_numbers))
        numbering.signatures.append(number)
        numbering.value_numbers.append(value)
        for index, var in enumerate(eqn.outvars):
            values[var] = value, index
    return numbering


def get_atom_key(atom: _jax.Atom) -> Hashable:
    """Return a key that is equal for one variable, or for bitwise equal scalar literals."""
    if not isinstance(atom, Literal):
        return atom
    if isinstance(atom.val, jax.Array) or np.ndim(atom.val):
        return id(atom.val)
    return atom.aval, np.asarray(atom.val).tobytes()


def get_start_indices(eqn: Any) -> tuple[int, ...] | None:
    """Return the static indices of a `slice` or `pad` that has an equivalent with dynamic ones."""
    name = eqn.primitive.name
    if name == "slice" and all(stride == 1 for stride in eqn.params["strides"] or ()):
        start_indices = tuple(eqn.params["start_indices"])
    elif name == "pad" and all(
        min(low, high) >= 0 and not interior for low, high, interior in eqn.params["padding_config"]
    ):
        start_indices = tuple(low for low, _, _ in eqn.params["padding_config"])
    else:
        return None
    return start_indices if eqn.invars[0].aval.sharding.mesh.empty else None


def is_static_operand(eqn: Any, index: int) -> bool:
    """Return whether XLA must see the operand of `eqn` at `index`, if that is a constant."""
    name = _jax.get_primitive_name(eqn)
    if name in ("div", "rem"):
        return index == 1 and np.issubdtype(eqn.invars[1].aval.dtype, np.integer)
    if name == "pow":
        return index == 1
    return name in _STATIC_CONSUMERS or any(
        map(_has_static_variable, _jax.jaxprs_in_params(eqn.params))
    )


@_jax.memoize
def _has_static_variable(jaxpr: Jaxpr) -> bool:
    return any(
        type(atom) is Var and is_static_operand(eqn, index)
        for eqn in jaxpr.eqns
        for index, atom in enumerate(eqn.invars)
    )


def _is_special_literal(atom: Any) -> bool:
    if (
        type(atom) is Var
        or atom.aval.shape
        or not jax.numpy.issubdtype(atom.aval.dtype, np.inexact)
    ):
        return False
    magnitude = abs(complex(atom.val))
    return bool(magnitude) and not _SMALLEST_NORMAL <= magnitude < math.inf


class _JaxprRepresentatives:
    """Maps equal jaxprs to one of them. It hashes only those that resemble another."""

    def __init__(self) -> None:
        self._representatives: dict[Jaxpr, Jaxpr] = {}
        self._first_by_outline: dict[Hashable, Jaxpr] = {}
        self._by_digest: dict[str, Jaxpr] = {}

    def get_representative(self, jaxpr: Jaxpr) -> Jaxpr:
        if jaxpr not in self._representatives:
            outline = len(jaxpr.eqns), *jaxpr.in_avals, *jaxpr.out_avals
            first = self._first_by_outline.setdefault(outline, jaxpr)
            representative = jaxpr
            if first is not jaxpr and (digest := compute_structural_digest(jaxpr)):
                if digest == compute_structural_digest(first):
                    representative = first
                else:
                    representative = self._by_digest.setdefault(digest, jaxpr)
            self._representatives[jaxpr] = representative
        return self._representatives[jaxpr]


def _get_parameter_key(eqn: JaxprEqn, representatives: _JaxprRepresentatives) -> Sequence[object]:
    """Return the parameters of `eqn` that affect its lowering, which JAX compares likewise."""
    ignored_names = IGNORED_PARAMS.get(eqn.primitive.name, ())
    key: list[object] = []
    for name, value in eqn.params.items():
        if isinstance(value, Jaxpr):
            key.append((name, representatives.get_representative(value)))
        elif name == "branches":
            key.append((name, tuple(map(representatives.get_representative, value))))
        elif name not in ignored_names:
            key.append((name, value))
    return tuple(key)
