"""Selects the constants that can be hoisted with no change to results beyond rounding.

A hoisted program applies the same operations to the same values. XLA may optimize differently when
it sees a constant: it folds, reassociates, and turns `x / c` into a product. Those rewrites change
only rounding. The following ones change more, or affect run time, so the constants that they need
stay *embedded*:

- `x + 0` becomes `x`, which keeps the sign of a zero, and `max(x, -inf)` becomes `x`. So a zero, an
  infinity and a NaN stay, and so does a subnormal number, which a kernel flushes to zero.
- `pow(x, c)` becomes a product or a square root, which is far faster and differs at `-inf` and
  `-0`. So the constants stay from which alone an exponent is computed.
- Arithmetic on constants alone is folded, which preserves a subnormal result. So a constant stays
  if constant_folding.py cannot rule one out.
- A reducer's initial value selects the kernel, and its region cannot read an argument.
- A bool scalar selects a branch, and the other branch is then dead code.
- An integer scalar may be a trip count, a shift amount, a divisor or an index. So it stays unless
  it is *data*: each use of it, and of each integer or bool that is computed from it, is one that
  `_list_control_operands` allows. Those operations are exact, and cost the same for any operand.
  A zero and the limits of a dtype stay as operands of arithmetic, though not as seeds: XLA folds
  `n * 0` and `n <= max` to constants, to which the other rules would apply.
"""

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from cachekit import _jax
from cachekit._passes.dataflow_graph import LOOP_INPUT, ConstantNode, DataflowGraph, Node

_PRIMITIVES_WITH_REDUCERS = frozenset({"reduce", "reduce_window"})
_SEED_PRIMITIVES = frozenset({"random_seed", "random_fold_in"})
# Each element of the result is an element of the only operand.
_COPY_PRIMITIVES = frozenset({"broadcast_in_dim", "convert_element_type", "pvary", "reshape"})
_BOOL_PRIMITIVES = frozenset({"and", "or", "not", "xor", "reduce_and", "reduce_or"})
_DATA_PRIMITIVES = frozenset(
    """
    abs add clamp concatenate eq ge gt le lt max min mul ne neg reduce_max reduce_min reduce_sum
    sign slice squeeze stack sub transpose
    """.split()  # noqa: SIM905
)


def find_embedded_constants(
    graph: DataflowGraph,
    pinned_equation_ids: Container[int],
    excluded_array_ids: Container[int],
    is_excluded: Callable[[JaxprEqn], bool],
) -> set[Node]:
    """Return the constants of `graph` that must not be hoisted.

    Args:
        graph: The program.
        pinned_equation_ids: The `id` of each equation that XLA must be able to fold.
        excluded_array_ids: The `id` of each value that must stay a constant.
        is_excluded: Whether the constants that an equation reads directly must stay.
    """
    embedded: set[Node] = {
        node
        for node in graph.constants.values()
        if not node.is_reachable or id(node.value) in excluded_array_ids or not _can_hoist(node)
    }
    integer_values: dict[Node, np.ndarray] = {
        node: node.array
        for node in graph.constants.values()
        if node.array is not None and _is_integer_scalar(node)
    }
    folded_operands: list[Node] = []
    control_operands: list[Node] = []
    for node in graph.operations:
        operands = node.operands
        if id(node.eqn) in pinned_equation_ids:
            folded_operands += operands
        elif node.name == "pow":
            folded_operands.append(operands[1])
        elif node.name in _PRIMITIVES_WITH_REDUCERS:
            folded_operands += operands[len(operands) // 2 :]
        if node.name in _COPY_PRIMITIVES and operands[0] in integer_values:
            with np.errstate(all="ignore"):
                integer_values[node] = integer_values[operands[0]].astype(node.aval.dtype)
        control_operands += _list_control_operands(node, integer_values)
        sites = [operand for operand in operands if type(operand) is ConstantNode]
        if sites and node.eqn and not embedded.issuperset(sites) and is_excluded(node.eqn):
            embedded.update(sites)
    # A loop's input is a constant too if XLA unrolls the loop, or finds that it never changes.
    embedded.update(
        _find_source_constants(
            folded_operands, lambda node: node.is_constant or node.name == LOOP_INPUT
        )
    )
    control_sources = _find_source_constants(
        control_operands, lambda node: node.is_constant or _get_dtype_kind(node) in "biu"
    )
    return embedded.union(filter(_is_integer_scalar, control_sources))


def _list_control_operands(node: Node, integer_values: dict[Node, np.ndarray]) -> Sequence[Node]:
    """Return the operands of `node`, except those in which an integer is known to be data.

    `integer_values` has the value of each integer scalar, and of each copy or conversion of one.
    """
    name = node.name
    operands = node.operands
    if name in _SEED_PRIMITIVES:
        return ()
    if name in _COPY_PRIMITIVES or name == LOOP_INPUT:  # The uses of the result decide.
        return ()
    if node.is_control_flow:
        # The nodes of the bodies decide. Each output of a body is control, as it may be a counter.
        return operands[:1] if name == "cond" else ()
    if node.is_constant:  # Such as a mask from `iota`, which XLA would no longer fold.
        return operands
    if name in ("div", "rem"):
        control_operands = [operands[1]]
    elif name == "select_n":
        control_operands = [operands[0]] if operands[0].is_constant else []
    elif name in _DATA_PRIMITIVES or (name in _BOOL_PRIMITIVES and _get_dtype_kind(node) == "b"):
        control_operands = []
    else:
        return operands
    for operand in operands:
        if operand in integer_values and not _is_ordinary(integer_values[operand]):
            control_operands.append(operand)
    return control_operands


def _find_source_constants(nodes: Iterable[Node], can_visit: Callable[[Node], bool]) -> list[Node]:
    """Return the constants that reach one of `nodes` by a path on which `can_visit` holds."""
    stack = list(nodes)
    visited = set()
    constants: list[Node] = []
    while stack:
        node = stack.pop()
        if node not in visited:
            visited.add(node)
            if can_visit(node):
                stack += node.operands
                if type(node) is ConstantNode:
                    constants.append(node)
    return constants


def _get_dtype_kind(node: Node) -> str:
    """Return NumPy's code for the kind of the dtype of `node`, or "?" if it has none."""
    return getattr(getattr(node.aval, "dtype", None), "kind", "?")


def _is_integer_scalar(node: Node) -> bool:
    return _get_dtype_kind(node) in "iu" and not node.aval.shape


def _can_hoist(node: ConstantNode) -> bool:
    array = node.array
    if array is None or not _is_replicated_on_device(node.aval):
        return False
    if not isinstance(node.aval.dtype, np.dtype):  # A PRNG key.
        return True
    if not _is_supported_dtype(array.dtype, jax.config.jax_enable_x64):
        return False
    if array.ndim:  # XLA treats an array that broadcasts one value as a scalar.
        return all(array.strides) and bool(array.any())
    return array.dtype.kind in "iu" or _is_ordinary(array)


def _is_ordinary(scalar: np.ndarray) -> bool:
    """Return whether XLA has no simplification for `scalar` that changes more than rounding."""
    if scalar.dtype.kind == "b":
        return False
    value = scalar.item()
    if isinstance(value, int):
        limits = jnp.iinfo(scalar.dtype)
        return value not in (0, limits.min, limits.max)
    return _get_smallest_normal(scalar.dtype) <= abs(value) < math.inf


@functools.cache
def _get_smallest_normal(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).tiny)


@functools.cache
def _is_supported_dtype(dtype: np.dtype, _is_x64_enabled: bool) -> bool:
    """JAX would narrow a 64-bit argument while x64 is disabled, and packs sub-byte elements."""
    if not (dtype.kind in "biu" or jnp.issubdtype(dtype, jnp.inexact)):
        return False
    is_sub_byte = dtype.kind != "b" and _jax.itemsize_bits(dtype) < 8
    return jax.dtypes.canonicalize_dtype(dtype) == dtype and not is_sub_byte


def _is_replicated_on_device(aval: ShapedArray) -> bool:
    """Return whether `aval` is nonempty, and fully replicated in device memory."""
    is_replicated = not any(aval.sharding.spec) and not aval.sharding.spec.unreduced
    return bool(aval.size) and is_replicated and aval.memory_space == jax.memory.Space.Device
