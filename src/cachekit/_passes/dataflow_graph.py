"""The dataflow graph of a program as XLA sees it, with calls inlined and equal values numbered.

Two nodes are *congruent* if they are constants with the same bits, or apply one operation to
congruent operands. XLA's common subexpression elimination (CSE) computes congruent nodes once.
Parameters that cannot be compared are ignored, so two congruent operations may have different
results. Only the congruence of constants is exact.
"""

import enum
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from cachekit import _jax
from cachekit._jax import constant_passing

type Site = tuple[int, int, int]
"""An occurrence of a constant: the `id` of a jaxpr, an equation index and an operand index."""

CONSTS_INDEX = -1
OUTPUTS_INDEX = -2
"""These two replace the equation index in the `Site` of a closed-over value, and of an output."""

# These names are not primitives.
CONSTANT = "<constant>"
INPUT = "<input>"
LOOP_INPUT = "<loop input>"
RESULT = "<result>"
_BODY_OUTPUTS = "<body outputs>"

_IDENTITIES = frozenset({"copy", "name", "stage", "stop_gradient"})
_COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or", "eq", "ne"})
_PLAIN_TYPES = int, str, float, np.dtype, np.integer, enum.Enum
_MAX_UNHASHED_BYTES = 1024


class Node:
    """A value, or an operation with several results, each of which is a `RESULT` node."""

    __slots__ = "aval", "eqn", "is_constant", "leader", "name", "operands"

    def __init__(
        self, name: str, aval: Any, operands: Sequence[Node] = (), eqn: JaxprEqn | None = None
    ) -> None:
        self.name = name
        self.aval = aval
        self.operands = operands
        self.eqn = eqn
        self.leader = self
        """The first node that is congruent to this one."""
        self.is_constant = False
        """Whether XLA can compute it from constants alone. A PRNG key does not count as one."""

    @property
    def is_control_flow(self) -> bool:
        """Whether it is a loop or a conditional. Its last operands then represent its bodies."""
        return bool(self.operands) and self.operands[-1].name == _BODY_OUTPUTS


class ConstantNode(Node):
    """A `Site`. All calls of its jaxpr share the node. `eqn` is the first equation that uses it."""

    __slots__ = "array", "is_reachable", "value"

    def __init__(self, value: object, aval: Any, eqn: JaxprEqn | None) -> None:
        super().__init__(CONSTANT, aval, (), eqn)
        self.value = value
        self.array = _read_array(value, aval)
        """The elements of `value`, or `None` if they cannot be read."""
        self.is_constant = _has_numpy_dtype(aval)
        self.is_reachable = True
        """Whether `can_enter` holds for each equation that encloses it."""


class DataflowGraph:
    """The nodes of `jaxpr`. `can_enter` determines `ConstantNode.is_reachable`."""

    def __init__(self, jaxpr: Jaxpr, can_enter: Callable[[JaxprEqn], bool]) -> None:
        self.constants: dict[Site, ConstantNode] = {}
        self.operations: list[Node] = []
        """In topological order."""
        self._can_enter = can_enter
        self._leaders: dict[Hashable, Node] = {}
        self._add_jaxpr(jaxpr, [Node(INPUT, var.aval) for var in jaxpr.invars], None, True)

    def _add_jaxpr(
        self, jaxpr: Jaxpr, inputs: Sequence[Node], scope: Node | None, is_reachable: bool
    ) -> list[Node]:
        """Return the outputs of `jaxpr`. `scope` identifies the enclosing loop body or branch."""
        nodes: dict[Any, Node] = dict(zip(jaxpr.invars, inputs, strict=True))
        for index, (var, value) in enumerate(zip(jaxpr.constvars, jaxpr.consts, strict=True)):
            site = id(jaxpr), CONSTS_INDEX, index
            nodes[var] = self._add_constant(site, value, var.aval, None, is_reachable)

        def read_atoms(atoms: Sequence[Any], eqn_index: int, eqn: JaxprEqn | None) -> list[Node]:
            return [
                self._add_constant(
                    (id(jaxpr), eqn_index, index), atom.val, atom.aval, eqn, is_reachable
                )
                if type(atom) is Literal
                else nodes[atom]
                for index, atom in enumerate(atoms)
            ]

        for eqn_index, eqn in enumerate(jaxpr.eqns):
            operands = read_atoms(eqn.invars, eqn_index, eqn)
            if jaxpr.consts:
                for operand in operands:
                    if operand.name == CONSTANT and not operand.eqn:
                        operand.eqn = eqn
            results = self._add_equation(eqn, operands, scope, is_reachable)
            nodes.update(zip(eqn.outvars, results, strict=True))
        return read_atoms(jaxpr.outvars, OUTPUTS_INDEX, jaxpr.eqns[-1] if jaxpr.eqns else None)

    def _add_constant(
        self, site: Site, value: object, aval: Any, eqn: JaxprEqn | None, is_reachable: bool
    ) -> Node:
        node = self.constants.get(site)
        if node is None:
            node = self.constants[site] = ConstantNode(value, aval, eqn)
            if node.array is not None:
                key = aval.dtype, aval.shape, _compute_array_key(node.array)
                node.leader = self._leaders.setdefault(key, node)
        node.is_reachable &= is_reachable
        return node

    def _add_equation(
        self, eqn: Any, operands: list[Node], scope: Node | None, is_reachable: bool
    ) -> Sequence[Node]:
        name = _jax.get_primitive_name(eqn)
        if name in _IDENTITIES or (
            name == "convert_element_type" and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype
        ):
            return operands
        # The body of a split call is opaque: it is not always loaded, and not in the caller's key.
        bodies = constant_passing.list_bodies(eqn) if name != "cachekit_call" else []
        if bodies:
            is_reachable = is_reachable and self._can_enter(eqn)
            if body := constant_passing.get_inlined_body(eqn):
                return self._add_jaxpr(body, operands, scope, is_reachable)
            operands = operands + [
                self._add_body(eqn, operands, scope, is_reachable, index, *body_and_slice)
                for index, body_and_slice in enumerate(bodies)
            ]
        name = "add" if name == "add_any" else name
        if name in _COMMUTATIVE and id(operands[0].leader) > id(operands[-1].leader):
            operands.reverse()
        params = _make_parameter_key(tuple(eqn.params.values())) if eqn.params else ()
        aval = eqn.outvars[0].aval if len(eqn.outvars) == 1 else None
        node = self._add_operation(Node(name, aval, operands, eqn), scope, params)
        node.is_constant = (
            all(operand.is_constant for operand in operands)
            and (aval is None or _has_numpy_dtype(aval))
            and not eqn.effects
        )
        if aval is not None:
            return [node]
        results = [Node(RESULT, var.aval, [node]) for var in eqn.outvars]
        for index, result in enumerate(results):
            self._add_operation(result, scope, index).is_constant = node.is_constant
        return results

    def _add_body(
        self,
        eqn: JaxprEqn,
        operands: list[Node],
        outer_scope: Node | None,
        is_reachable: bool,
        body_index: int,
        body: Jaxpr,
        invariant_slice: slice,
    ) -> Node:
        """Add one body of a loop or a conditional, and return its `_BODY_OUTPUTS` node."""
        key = outer_scope, eqn.primitive, body_index, *[operand.leader for operand in operands]
        scope = self._leaders.setdefault(key, Node(INPUT, None))
        inputs = operands[invariant_slice]
        for index in range(len(inputs) - len(body.invars), 0):
            node = Node(LOOP_INPUT, body.invars[index].aval, [operands[index]])
            inputs.append(self._add_operation(node, scope, index))
        outputs = self._add_jaxpr(body, inputs, scope, is_reachable)
        return self._add_operation(Node(_BODY_OUTPUTS, None, outputs), scope, ())

    def _add_operation(self, node: Node, scope: Node | None, params: Hashable) -> Node:
        key = scope, node.name, params, *[operand.leader for operand in node.operands]
        node.leader = self._leaders.setdefault(key, node)
        self.operations.append(node)
        return node


def _has_numpy_dtype(aval: Any) -> bool:
    return type(aval) is ShapedArray and isinstance(aval.dtype, np.dtype)


def _read_array(value: object, aval: Any) -> np.ndarray | None:
    if type(aval) is not ShapedArray or aval.dtype == jax.float0:
        return None
    if not isinstance(value, np.ndarray | int | float) and not _jax.has_readable_data(value):
        return None
    if not _has_numpy_dtype(aval):
        is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
        return _jax.to_numpy(_jax.get_prng_key_data(value)) if is_key else None
    array = _jax.to_numpy(value)
    if array.dtype == aval.dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(aval.dtype)


def _compute_array_key(array: np.ndarray) -> Hashable:
    """Return a key that is equal only for the same bits, among arrays of one dtype and shape."""
    if not all(array.strides):  # Do not materialize a broadcast.
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    if array.nbytes <= _MAX_UNHASHED_BYTES:
        return array.shape, array.tobytes()
    return array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()


def _make_parameter_key(values: Sequence[object]) -> Hashable:
    """Return the plain data in `values`. The identity of another object varies between traces."""
    key: list[Hashable] = []
    for value in values:
        if isinstance(value, tuple):
            key.append(_make_parameter_key(value))
        else:
            key.append(value if isinstance(value, _PLAIN_TYPES) else None)
    return tuple(key)
