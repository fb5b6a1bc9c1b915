"""Bounds the run time of equations, and the overhead of a boundary or of a rerolled loop.

A split is profitable if an upper bound on its overhead is a small fraction of a lower bound on its
own work. Both are for one call, so no trip count outside the split matters. What is unknown counts
against the split: an unlisted operation has no upper bound, and a `while` loop has one iteration in
the lower bound.

The rates are those of one x86-64 machine, and only their ratios matter. They are constants, so
that the choice depends on the program alone. XLA's cost analysis cannot replace them: it needs the
lowered program, and not lowering most of that is the purpose of a split.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from cachekit import _jax
from cachekit._jax import constant_passing

MAX_OVERHEAD_FRACTION = 0.1

# XLA fuses these into the indexing of their consumer.
_INDEXING_PRIMITIVES = frozenset(
    """
    bitcast_convert_type broadcast_in_dim concatenate convert_element_type copy dynamic_slice empty
    empty2 imag iota pad pvary random_unwrap random_wrap real reshape rev slice split squeeze stack
    stage stop_gradient tile transpose unstack
    """.split()  # noqa: SIM905
)
_ARITHMETIC_PRIMITIVES = """
    abs add add_any and ceil clamp complex conj eq floor ge gt integer_pow is_finite le le_to lt
    lt_to max min mul ne neg not one_minus_square or round select_n shift_left
    shift_right_arithmetic shift_right_logical sign square sub xor
"""
_TRANSCENDENTAL_PRIMITIVES = """
    acos asin atan atan2 cos cosh erf erf_inv erfc exp exp2 expm1 log log1p logistic pow rem rsqrt
    sin sinh sqrt tan tanh
"""
_NS_PER_ELEMENT = 0.1
_NS_PER_RESULT_ELEMENT = (
    dict.fromkeys(_ARITHMETIC_PRIMITIVES.split(), _NS_PER_ELEMENT)
    | dict.fromkeys(_TRANSCENDENTAL_PRIMITIVES.split(), 0.5)
    | {"div": 0.2, "gather": 0.2}
)
_REDUCTION_PRIMITIVES = frozenset(
    """
    argmax argmin cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    """.split()  # noqa: SIM905
)
_RANDOM_PRIMITIVES = frozenset({"random_bits", "random_fold_in", "random_seed", "random_split"})
# For an n-by-n matrix, these cost about n/3 multiply-adds or more per element of the result.
_CUBIC_PRIMITIVES = frozenset({"cholesky", "lu", "triangular_solve"})

_NS_PER_FUSED_OPERATION = 5
# An operation that ends a fusion is a kernel, which reads and writes memory.
_NS_PER_KERNEL = 100
_NS_PER_KERNEL_BYTE = 0.05
_NS_PER_MULTIPLY_ADD = 0.03
_NS_PER_RANDOM_ELEMENT = 2
_MAX_WHILE_TRIP_COUNT = 100

_BOUNDARY_NS_PER_CALL = 1500
_BOUNDARY_NS_PER_ARRAY = 30
_NS_PER_COPIED_BYTE = 0.07
_LOOP_NS_PER_ITERATION = 20
# A callee reads a loop-invariant operand of this size in place. See borrowed_buffers.h.
_MIN_BORROWED_BYTES = 1 << 20
# A process that has compiled a large program holds ten times this.
_NEGLIGIBLE_BYTES = 48 << 20


class Work(NamedTuple):
    """Bounds on the cost of some equations."""

    min_ns: float = 0
    known_max_ns: float = 0
    """An upper bound on the time of all operations but the unknown ones."""
    unknown_count: float = 0
    """The number of operations that may take any time, raise an error, or not terminate."""
    value_bytes: float = 0
    """The total size of the values that the equations define."""

    @property
    def max_ns(self) -> float:
        return math.inf if self.unknown_count else self.known_max_ns


def count_elements(atoms: Iterable[_jax.Atom]) -> float:
    return sum(_measure_aval(atom.aval)[0] for atom in atoms)


def count_total_bytes(atoms: Iterable[_jax.Atom]) -> float:
    return sum(_measure_aval(atom.aval)[1] for atom in atoms)


def _measure_aval(aval: Any) -> tuple[float, float]:
    """Return the element count and the byte count. A symbolic dimension makes both infinite."""
    size = math.prod(getattr(aval, "shape", (0,)))
    if jax.export.is_symbolic_dim(size):
        return math.inf, math.inf
    return size, size and size * getattr(aval.dtype, "itemsize", 8)


def estimate_work(eqns: Iterable[JaxprEqn]) -> Work:
    return _sum_works(map(estimate_equation_work, eqns))


def _sum_works(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))


@_jax.memoize
def estimate_jaxpr_work(jaxpr: Jaxpr) -> Work:
    return estimate_work(jaxpr.eqns)


def estimate_equation_work(eqn: Any) -> Work:
    name = _jax.get_primitive_name(eqn)
    element_count = count_elements(eqn.outvars)
    value_bytes = count_total_bytes(eqn.outvars)
    pass_ns = element_count * _NS_PER_ELEMENT
    if name != "cachekit_call" and not _jax.is_jax_primitive(_jax.get_primitive(eqn)):
        return Work(0, 0, 1, value_bytes)
    if name in _INDEXING_PRIMITIVES:
        return Work(0, pass_ns, 0, value_bytes)
    if name in _NS_PER_RESULT_ELEMENT:
        time_ns = _NS_PER_FUSED_OPERATION + element_count * _NS_PER_RESULT_ELEMENT[name]
        return Work(time_ns, time_ns, 0, value_bytes)
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        # The update is in place if XLA can reuse the operand's buffer.
        update = eqn.invars[1 if name == "dynamic_update_slice" else 2]
        update_ns = _NS_PER_KERNEL + count_total_bytes([update]) * _NS_PER_KERNEL_BYTE
        return Work(update_ns, 10 * update_ns + value_bytes * _NS_PER_COPIED_BYTE, 0, value_bytes)
    if bodies := [body for body, _ in constant_passing.list_bodies(eqn)]:
        return _estimate_call_work(eqn, name, list(map(estimate_jaxpr_work, bodies)))
    kernel_ns = _NS_PER_KERNEL + value_bytes * _NS_PER_KERNEL_BYTE
    compute_ns = _estimate_kernel_compute_ns(eqn, name, element_count)
    if compute_ns is None:
        return Work(kernel_ns, kernel_ns, 1, value_bytes)
    return Work(kernel_ns + compute_ns, kernel_ns + compute_ns, 0, value_bytes)


def _estimate_call_work(eqn: Any, name: str, body_works: Sequence[Work]) -> Work:
    min_ns, max_ns, unknown_count, value_bytes = _sum_works(body_works)
    if name == "cond":
        min_ns = min(work.min_ns for work in body_works)
    elif name == "cachekit_call":
        max_ns += estimate_boundary_ns([*eqn.invars, *eqn.outvars])
    elif name == "while":
        max_ns *= _MAX_WHILE_TRIP_COUNT
        unknown_count += 1
    elif name == "scan":
        length = eqn.params["length"]
        is_symbolic = jax.export.is_symbolic_dim(length)
        min_ns *= 1 if is_symbolic else length
        max_ns *= 1 if is_symbolic else length
        unknown_count += is_symbolic
        value_bytes += count_total_bytes(eqn.outvars)
    return Work(min_ns, max_ns, unknown_count, value_bytes)


def _estimate_kernel_compute_ns(eqn: Any, name: str, element_count: float) -> float | None:
    """Return the time that `eqn` takes apart from writing its results, or `None` if unknown."""
    if name in _RANDOM_PRIMITIVES:
        return element_count * _NS_PER_RANDOM_ELEMENT
    if name in _REDUCTION_PRIMITIVES:
        return count_elements(eqn.invars) * _NS_PER_ELEMENT
    if name == "sort":
        length = (
            count_elements(eqn.invars[:1]) and eqn.invars[0].aval.shape[eqn.params["dimension"]]
        )
        return element_count * math.log2(length + 1) if element_count < math.inf else None
    if name == "dot_general":
        (dims, _), _ = eqn.params["dimension_numbers"]
        term_count = math.prod(eqn.invars[0].aval.shape[dim] for dim in dims)
    elif name == "conv_general_dilated":
        kernel_shape = eqn.invars[1].aval.shape
        term_count = math.prod(
            kernel_shape[dim] for dim in eqn.params["dimension_numbers"].rhs_spec[1:]
        )
    elif name in _CUBIC_PRIMITIVES:
        term_count = eqn.invars[0].aval.shape[-1]
    else:
        return None
    if jax.export.is_symbolic_dim(term_count):
        return None
    read_ns = count_total_bytes(eqn.invars) * _NS_PER_KERNEL_BYTE
    return read_ns + element_count * term_count * _NS_PER_MULTIPLY_ADD


def estimate_copy_ns(atoms: Sequence[_jax.Atom]) -> float:
    """Bound the time of copying each of `atoms` once."""
    return _BOUNDARY_NS_PER_ARRAY * len(atoms) + _NS_PER_COPIED_BYTE * count_total_bytes(atoms)


def estimate_optional_result_ns(atom: _jax.Atom) -> float:
    """Bound the time for the bytes of a result that XLA would otherwise fuse into its consumers.

    It is gathered from its parts, brought into row-major order, and copied out.
    """
    return 3 * _NS_PER_COPIED_BYTE * count_total_bytes([atom])


def estimate_boundary_ns(
    varying: Sequence[_jax.Atom], invariant_operands: Sequence[_jax.Atom] = ()
) -> float:
    """Bound the time that a boundary adds to a call.

    Args:
        varying: The results, and the operands whose address may differ between calls.
        invariant_operands: The other operands.
    """
    copied = [
        atom for atom in invariant_operands if count_total_bytes([atom]) < _MIN_BORROWED_BYTES
    ]
    return _BOUNDARY_NS_PER_CALL + estimate_copy_ns([*varying, *copied])


def estimate_iteration_ns(carries: Sequence[_jax.Atom], stacked: Sequence[_jax.Atom]) -> float:
    """Bound the time that a loop adds to an iteration. It copies a stacked value twice."""
    carry_ns = _NS_PER_COPIED_BYTE * count_total_bytes(carries)
    return _LOOP_NS_PER_ITERATION + carry_ns + 2 * estimate_copy_ns(stacked)


def is_overhead_small(overhead_ns: float, work_ns: float) -> bool:
    return overhead_ns <= MAX_OVERHEAD_FRACTION * work_ns < math.inf


def is_memory_small(extra_bytes: float, program_bytes: float) -> bool:
    """Return whether `extra_bytes` are negligible in a program that holds `program_bytes`."""
    return extra_bytes <= max(_NEGLIGIBLE_BYTES, MAX_OVERHEAD_FRACTION * program_bytes)
