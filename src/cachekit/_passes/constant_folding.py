"""Finds the arithmetic on constants that must stay in one program for XLA to constant-fold it.

XLA's constant folding preserves subnormal numbers, but a compiled kernel flushes them to zero. So
`log(exp(float32(-95)))` is -95 if it is folded, and -inf if the constant has become an argument, or
if a boundary separates the two operations.

The analysis evaluates each operation on constants in NumPy. An array is represented by its extreme
elements, so no shape or index is needed, and the evaluation of a scalar is exact. An equation that
underflows or reads a subnormal number is *pinned*, along with all equations that it depends on.
"""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cachekit import _jax
from cachekit._jax import constant_passing
from cachekit._passes import dce

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in """
            abs acos acosh add asin asinh atan atan2 atanh cbrt ceil cos cosh exp exp2 expm1 floor
            log log1p nextafter pow round sign sin sinh sqrt square tan tanh
        """.split()  # noqa: SIM905
    },
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rem": np.fmod,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "lgamma": np.vectorize(lambda x: math.lgamma(x) if x > 0 else math.inf, otypes=[float]),
    "convert_element_type": lambda x: x,
}
# Each element of the result is an element of an operand.
_DATA_MOVEMENT = frozenset(
    """
    broadcast_in_dim clamp concatenate copy dynamic_slice dynamic_update_slice gather pad pvary
    reduce_max reduce_min reshape rev scatter select_n slice sort split squeeze stack stage
    stop_gradient tile transpose unstack
    """.split()  # noqa: SIM905
)
_SUM_PRIMITIVES = frozenset({"cumsum", "reduce_sum", "scatter-add"})
# These are lowered to a custom call, which XLA does not fold, or they generate random numbers.
_NEVER_FOLDED = frozenset(
    """
    cholesky eig eigh fft geqrf householder_product lu qr random_bits svd triangular_solve
    bitcast_convert_type
    """.split()  # noqa: SIM905
)
_BOOL_EXTREMES = struct.pack("dd", 0, 1)


@dataclass(eq=False, slots=True)
class _AbstractConstant:
    """A value that is computed from constants alone."""

    extremes: bytes | None
    """Its minimum, maximum and elements nearest to zero, as `float64`, or `None` if unknown."""
    eqn: JaxprEqn | None = None
    """The equation that produces it, or the call that takes or returns it."""
    operands: Sequence[_AbstractConstant] = ()
    needs_folding: bool = False


type _AbstractConstants = Sequence[_AbstractConstant | None]


def find_pinned_equations(jaxpr: Jaxpr, *, should_pin_unknown: bool) -> frozenset[int]:
    """Return the `id` of each equation, at any depth, whose constant operands must stay constant.

    Args:
        jaxpr: The program.
        should_pin_unknown: Whether an operation that cannot be evaluated is pinned, and closed-over
            arrays of any size count as constants. Otherwise only a proven underflow counts.
    """
    return _analyze_jaxpr(jaxpr, should_pin_unknown)[0]


@_jax.memoize
def _analyze_jaxpr(
    jaxpr: Jaxpr, should_pin_unknown: bool
) -> tuple[frozenset[int], _AbstractConstants]:
    """Return the pinned equations and the outputs of `jaxpr`, when no input is a constant."""
    analysis = _UnderflowAnalysis(should_pin_unknown)
    outputs = analysis.evaluate_jaxpr(jaxpr, ())
    return frozenset(analysis.pinned_equation_ids), outputs


class _UnderflowAnalysis:
    def __init__(self, should_pin_unknown: bool) -> None:
        self.pinned_equation_ids: set[int] = set()
        self._should_pin_unknown = should_pin_unknown
        self._visited: set[_AbstractConstant] = set()

    def evaluate_jaxpr(self, jaxpr: Jaxpr, inputs: _AbstractConstants) -> _AbstractConstants:
        values = {var: value for var, value in zip(jaxpr.invars, inputs, strict=False) if value}
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            if constant := self._read_constant(value, var.aval):
                values[var] = constant

        def read_atom(atom: _jax.Atom) -> _AbstractConstant | None:
            if type(atom) is Literal:
                return self._read_constant(atom.val, atom.aval)
            return values.get(atom)  # type: ignore[arg-type]

        for eqn in jaxpr.eqns:
            if bodies := eqn.params and constant_passing.list_bodies(eqn):
                results = self._evaluate_call(eqn, bodies, list(map(read_atom, eqn.invars)))
                pairs = zip(eqn.outvars, results, strict=False)
                values.update((var, value) for var, value in pairs if value)
                continue
            for atom in eqn.invars:
                if type(atom) is Var and atom not in values:
                    break
            else:
                operands = list(map(read_atom, eqn.invars))
                if all(operands) and (result := self._evaluate_operation(eqn, operands)):  # type: ignore[arg-type]
                    values.update(dict.fromkeys(eqn.outvars, result))
        return list(map(read_atom, jaxpr.outvars))

    def _evaluate_call(
        self, eqn: JaxprEqn, bodies: Sequence[tuple[Jaxpr, slice]], operands: _AbstractConstants
    ) -> _AbstractConstants:
        def pass_through_call(value: _AbstractConstant | None) -> _AbstractConstant | None:
            return value and _AbstractConstant(value.extremes, eqn, [value], value.needs_folding)

        for body, invariant_slice in bodies:
            inputs = list(map(pass_through_call, operands[invariant_slice]))
            if any(inputs):
                results = self.evaluate_jaxpr(body, inputs)
            else:
                pinned_equation_ids, results = _analyze_jaxpr(body, self._should_pin_unknown)
                self.pinned_equation_ids |= pinned_equation_ids
        return (
            list(map(pass_through_call, results)) if constant_passing.get_inlined_body(eqn) else []
        )

    def _evaluate_operation(
        self, eqn: JaxprEqn, operands: Sequence[_AbstractConstant]
    ) -> _AbstractConstant | None:
        name = _jax.get_primitive_name(eqn)
        if name in _NEVER_FOLDED or not eqn.outvars or not _is_numeric(eqn.outvars[0].aval):
            return None
        dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
        reads_subnormal = any(operand.needs_folding for operand in operands)
        result = _AbstractConstant(None, eqn, operands, reads_subnormal)
        extremes = tuple(operand.extremes for operand in operands)
        if evaluation := _evaluate_extremes(name, _get_parameter(eqn, name), extremes, dtype):
            result.extremes, result.needs_folding = evaluation
        else:
            if not jnp.issubdtype(dtype, jnp.inexact):
                result.extremes = _BOOL_EXTREMES if dtype == np.bool_ else None
            elif not self._should_pin_unknown:
                return None
            else:
                result.needs_folding = True
        if reads_subnormal or result.needs_folding:
            self._pin_producers(result)
        return result

    def _pin_producers(self, value: _AbstractConstant) -> None:
        stack = [value]
        while stack:
            if (value := stack.pop()) not in self._visited:
                self._visited.add(value)
                stack += value.operands
                if value.eqn:
                    self.pinned_equation_ids.add(id(value.eqn))

    def _read_constant(self, value: Any, aval: Any) -> _AbstractConstant | None:
        if not _is_numeric(aval) or aval.dtype.kind == "c":
            return None
        if not aval.shape and isinstance(value, np.ndarray | np.generic | int | float):
            extremes = struct.pack("d", float(value))
            return _AbstractConstant(extremes, needs_folding=_has_subnormal(extremes, aval.dtype))
        if not _jax.has_readable_data(value) or not (
            self._should_pin_unknown or dce.is_embedded_constant(value)
        ):
            return None
        with np.errstate(all="ignore"):
            extremes = _get_extremes(_jax.to_numpy(value))
        return _AbstractConstant(extremes, needs_folding=_has_subnormal(extremes, aval.dtype))


def _get_parameter(eqn: Any, name: str) -> int:
    """Return the one number, besides the operands, on which the extremes of `eqn` depend."""
    if name == "integer_pow":
        return eqn.params["y"]
    if name == "iota":
        return eqn.params["shape"][eqn.params["dimension"]]
    return eqn.invars[0].aval.size if name in _SUM_PRIMITIVES or name == "dot_general" else 0


@functools.lru_cache(maxsize=4096)
def _evaluate_extremes(
    name: str, parameter: int, operands: tuple[bytes | None, ...], dtype: np.dtype
) -> tuple[bytes, bool] | None:
    """Return the extremes of the result and whether it underflows, or `None` if unknown."""
    arrays = [np.frombuffer(operand) for operand in operands if operand is not None]
    if len(arrays) < len(operands) or dtype.kind == "c":
        return None
    underflows: list[object] = []
    with np.errstate(all="ignore", under="call", call=lambda *args: underflows.append(args)):
        values = _apply_operation(name, parameter, arrays)
    if values is None:
        return None
    with np.errstate(all="ignore"):
        extremes = _get_extremes(values)
    return extremes, bool(underflows) or _has_subnormal(extremes, dtype)


def _apply_operation(name: str, parameter: int, operands: list[np.ndarray]) -> np.ndarray | None:
    """Return values that include the extremes of the result, or `None` for an unknown `name`."""
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*np.ix_(*operands))
    if name == "integer_pow":
        return operands[0] ** parameter
    if name == "iota":
        return np.array([0.0, 1.0, parameter - 1.0])
    if name in _DATA_MOVEMENT:
        return np.concatenate(operands)
    if name in _SUM_PRIMITIVES or name == "dot_general":
        terms = (
            np.concatenate(operands) if name in _SUM_PRIMITIVES else np.multiply.outer(*operands)
        )
        return np.concatenate([terms, terms * parameter])
    return None


def _get_extremes(values: np.ndarray) -> bytes:
    if values.size <= 4:
        return values.astype(np.float64).tobytes()
    values = values.ravel() if values.dtype.kind == "f" else values.ravel().astype(np.float64)
    minimum = np.fmin.reduce(values)
    maximum = np.fmax.reduce(values)
    min_magnitude = np.fmin.reduce(abs(values), where=values != 0, initial=np.inf)
    near_zero = [value for value in (-min_magnitude, min_magnitude) if minimum < value < maximum]
    return np.array([minimum, *near_zero, maximum], np.float64).tobytes()


@functools.lru_cache(maxsize=4096)
def _has_subnormal(extremes: bytes, dtype: np.dtype) -> bool:
    """Return whether a kernel would flush one of `extremes`. Narrow dtypes compute in float32."""
    smallest_normal = np.finfo(np.float64 if dtype == np.float64 else np.float32).smallest_normal
    return any(
        0 < abs(value) < float(smallest_normal) for value in np.frombuffer(extremes).tolist()
    )


def _is_numeric(aval: Any) -> bool:
    return (
        type(aval) is jax.core.ShapedArray
        and isinstance(aval.dtype, np.dtype)
        and aval.dtype != jax.float0
        and all(isinstance(size, int) for size in aval.shape)
    )
