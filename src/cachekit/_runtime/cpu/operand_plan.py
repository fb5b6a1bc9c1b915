"""Decides how each operand is passed: copied, borrowed (read in place), or as loop-invariant.

In an inlined function, XLA hoists the work that depends only on a model out of the caller's loop.
Invariant operands restore that across a boundary: the work on them is repeated only when their
bytes change. So a wrong prediction only costs time.
"""

import collections
import functools
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Var
from jax.extend.core.primitives import jit_p

from cachekit._jax import Atom, constant_passing
from cachekit._passes import cost_model
from cachekit._runtime.operands import count_bytes

# An argument is invariant if at least this many operations, and this fraction of all operations,
# depend on no other argument.
_MIN_OPERATIONS = 50
_MIN_OPERATION_FRACTION = 0.05
# Smaller buffers are cheap to copy. For larger ones, borrowed_buffers.h decides on each call.
_MIN_BORROWED_BYTES = 64 << 10
_MIN_TOTAL_BORROWED_BYTES = 256 << 10
# Borrowing rules out invariant operands, and a tile's addresses always change.
_MIN_TOTAL_BYTES_IF_DISFAVORED = 1 << 20
# At most this fraction of a call is repeated because XLA may not hoist it out of the loop.
_MAX_UNHOISTED_FRACTION = 0.02
# In a bit mask of arguments, the bit that stands for all closed-over operands.
_CLOSED_OVER_BIT = 1


@dataclass(frozen=True)
class OperandPlan:
    """The indices of the operands that are passed in each mode, and of the borrowed results.

    Nothing is borrowed if `invariant` is not empty.
    """

    copied: list[int]
    borrowed: list[int]
    invariant: list[int]
    borrowed_results: list[int]
    """The results that the callee writes straight to the caller's buffers."""

    @classmethod
    def from_avals(
        cls,
        avals: Sequence[ShapedArray],
        result_avals: Sequence[ShapedArray],
        invariant_candidates: frozenset[int],
        has_external_calls: bool,
        is_tile: bool,
    ) -> OperandPlan:
        is_disfavored = is_tile or (invariant_candidates and not has_external_calls)
        min_bytes = _MIN_TOTAL_BYTES_IF_DISFAVORED if is_disfavored else _MIN_TOTAL_BORROWED_BYTES
        borrowed = _select_large_buffers(avals, min_bytes)
        # An external call is never hoisted: even a "pure" callback may expect to run on each call.
        invariant = [] if borrowed or has_external_calls else sorted(invariant_candidates)
        copied = sorted(set(range(len(avals))).difference(borrowed, invariant))
        borrowed_results = (
            [] if invariant or is_tile else _select_large_buffers(result_avals, min_bytes)
        )
        return cls(copied, borrowed, invariant, borrowed_results)

    @property
    def has_borrowed_buffers(self) -> bool:
        return bool(self.borrowed or self.borrowed_results)

    @property
    def operand_order(self) -> list[int]:
        """The indices of the operands, in the order in which native.cc takes them."""
        return self.copied + self.borrowed + self.invariant


def _select_large_buffers(avals: Sequence[ShapedArray], min_total_bytes: int) -> list[int]:
    sizes = list(map(count_bytes, avals))
    large = [i for i, size in enumerate(sizes) if size >= _MIN_BORROWED_BYTES]
    return large if sum(sizes[i] for i in large) >= min_total_bytes else []


def is_hoisting_negligible(jaxpr: Jaxpr, constant_count: int) -> bool:
    """Return whether the work that depends on no operand is known to be a small part of a call.

    The first `constant_count` inputs of `jaxpr` are hoisted constants, and not operands.
    """
    is_varying = [index >= constant_count for index in range(len(jaxpr.invars))]
    min_ns = cost_model.estimate_jaxpr_work(jaxpr).min_ns
    return _estimate_constant_ns(jaxpr, is_varying) <= _MAX_UNHOISTED_FRACTION * min_ns


def _estimate_constant_ns(jaxpr: Jaxpr, is_varying: Iterable[bool]) -> float:
    """Bound the time of the equations that depend on no varying input, apart from indexing."""
    varying = set(itertools.compress(jaxpr.invars, is_varying))
    total_ns = 0.0
    for eqn in jaxpr.eqns:
        mask = [isinstance(atom, Var) and atom in varying for atom in eqn.invars]
        if not any(mask):
            work = cost_model.estimate_equation_work(eqn)
            total_ns += work.max_ns if work.min_ns or work.unknown_count else 0
            continue
        varying.update(eqn.outvars)
        for body, invariant_operands in constant_passing.list_bodies(eqn):
            body_mask = itertools.chain(mask[invariant_operands], itertools.repeat(True))
            total_ns += _estimate_constant_ns(body, body_mask)
    return total_ns


def infer_invariant_operands(jaxpr: Jaxpr, operand_paths: Sequence[str]) -> frozenset[int]:
    """Predict which operands keep their values between calls, as the model of a simulation does.

    Args:
        jaxpr: The callee.
        operand_paths: The path of each operand, such as "model.mass", or "" if it is closed over.

    Returns:
        The indices of those operands.
    """
    indices_by_argument: dict[str, list[int]] = {"": []}
    for i, path in enumerate(operand_paths):
        argument_name = re.split(r"[.\[]", path)[0]
        indices_by_argument.setdefault(argument_name, []).append(i)
    argument_bits = {
        i: 1 << argument_index
        for argument_index, indices in enumerate(indices_by_argument.values())
        for i in indices
    }
    counts: collections.Counter[int] = collections.Counter()
    _count_operations_by_argument_mask(
        jaxpr, [argument_bits[i] for i in range(len(operand_paths))], counts
    )
    threshold = max(_MIN_OPERATIONS, _MIN_OPERATION_FRACTION * counts.total())

    closed_over, *arguments = indices_by_argument.values()
    invariant: list[int] = []
    for indices in arguments:
        bit = argument_bits[indices[0]]
        if counts[bit] + counts[bit | _CLOSED_OVER_BIT] < threshold:
            continue
        if not _is_likely_loop_carry([jaxpr.in_avals[i] for i in indices], jaxpr.out_avals):
            invariant += indices
    if len(closed_over) + len(invariant) == len(operand_paths):  # Some operand must vary.
        invariant = []
    if invariant or counts[_CLOSED_OVER_BIT] >= threshold:
        return frozenset(closed_over + invariant)
    return frozenset()


def _count_operations_by_argument_mask(
    jaxpr: Jaxpr, input_masks: Sequence[int], counts: collections.Counter[int]
) -> list[int]:
    """Add each operation to `counts`, under the bit mask of the arguments that it depends on.

    Returns:
        The masks of the outputs of `jaxpr`.
    """
    masks = dict(zip(jaxpr.invars, input_masks, strict=True))

    def get_masks(atoms: Sequence[Atom]) -> list[int]:
        return [masks.get(atom, 0) if isinstance(atom, Var) else 0 for atom in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive is jit_p:
            output_masks = _count_operations_by_argument_mask(
                eqn.params["jaxpr"], get_masks(eqn.invars), counts
            )
        else:
            mask = functools.reduce(operator.or_, get_masks(eqn.invars), 0)
            output_masks = [mask] * len(eqn.outvars)
            counts[mask] += 1
        masks.update(zip(eqn.outvars, output_masks, strict=True))
    return get_masks(jaxpr.outvars)


def _is_likely_loop_carry(
    argument_avals: Sequence[ShapedArray], result_avals: Sequence[ShapedArray]
) -> bool:
    """Return whether an argument has a PRNG key, or its types recur contiguously in the results."""
    if any(jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key) for aval in argument_avals):
        return True
    argument_types = [(aval.shape, aval.dtype) for aval in argument_avals]
    result_types = [(aval.shape, aval.dtype) for aval in result_avals]
    return any(
        result_types[i : i + len(argument_types)] == argument_types
        for i in range(len(result_types))
    )
