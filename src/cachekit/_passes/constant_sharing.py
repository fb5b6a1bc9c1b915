"""Decides which hoisted constants share a slot.

XLA merges equal constants, and then the equal work on them. It cannot merge two slots. So sharing a
slot saves time, but puts into the key the fact that two constants are equal. Each constant
therefore has its own slot, except in these cases:

1. **Duplicate work.** Two congruent computations would be repeated for lack of CSE, and are more
   than a few cheap operations. The constants at corresponding positions in them share a slot. If
   one of two such constants is embedded, then both are.
2. **Duplicate memory.** They are one array object, or large arrays with equal elements, such as the
   copies that JAX makes when it converts a NumPy array.
3. **Duplicate kernels**, if requested. One expression under one call stack yields the value several
   times, as an optimizer does for each array. XLA compiles equal kernels once, but the offset of a
   slot is part of a kernel.

Only constants with the same bits share a slot, and the slots are assigned anew for each trace. So
no rule can give an operation a wrong value.

The remaining limit is that a key changes when the constants of one such group cease to be equal.
Examples are `tanh(x * a) + tanh(x * b)` with `a == b`, and one of the equal rates that a loop
applies to many layers. A derivative repeats an expression too. A jaxpr does not record whether two
values were one Python variable, so no rule can distinguish such a coincidence from a duplicate.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from cachekit._passes.dataflow_graph import (
    LOOP_INPUT,
    RESULT,
    ConstantNode,
    DataflowGraph,
    Node,
    Site,
)

# XLA fuses this many cheap operations into their consumer at no measurable cost.
_MAX_DUPLICATE_COST = 8
# An arithmetic operation with more elements than this may need its own pass over memory.
_MAX_CHEAP_ELEMENTS = 4096
_MAX_DUPLICATE_BYTES = 1 << 16
# Fewer equal values from one expression may well be separate hyperparameters.
_MIN_REPEAT_COUNT = 4

_FREE_OPERATIONS = frozenset(
    {"broadcast_in_dim", "pvary", "reshape", "squeeze", LOOP_INPUT, RESULT}
)
_ARITHMETIC_OPERATIONS = frozenset(
    """
    abs add and concatenate convert_element_type div eq ge gt integer_pow le lt max min mul ne neg
    not or select_n slice square stack sub transpose
    """.split()  # noqa: SIM905
)


def assign_slots(
    graph: DataflowGraph, embedded: Iterable[Node], *, should_share_repeats: bool
) -> dict[Site, ConstantNode]:
    """Map each site to hoist to the constant whose slot it reads.

    Args:
        graph: The program.
        embedded: The constants that must not be hoisted.
        should_share_repeats: Whether to apply the rule for duplicate kernels. It needs tracebacks.
    """
    classes = _CongruenceClasses()
    _merge_duplicate_work(graph.operations, classes)
    embedded_roots = set(map(classes.find_root, embedded))
    hoisted = {
        site: node
        for site, node in graph.constants.items()
        if classes.find_root(node) not in embedded_roots
    }
    same_memory: defaultdict[Hashable, list[Node]] = defaultdict(list)
    same_expression: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for (_, _, operand_index), node in hoisted.items():
        assert node.array is not None
        if node.array.ndim:  # Equal scalars are often one object.
            is_large = node.array.nbytes > _MAX_DUPLICATE_BYTES
            same_memory[node.leader, is_large or id(node.value)].append(node)
        if should_share_repeats and node.eqn:
            position = node.array.ndim or (node.eqn.primitive, operand_index)
            same_expression[node.leader, node.eqn.source_info.traceback, position].append(node)
    repeats = [group for group in same_expression.values() if len(group) >= _MIN_REPEAT_COUNT]
    for first, *others in (*same_memory.values(), *repeats):
        for other in others:
            classes.merge(first, other)
    owners: dict[Node, ConstantNode] = {}
    return {
        site: owners.setdefault(classes.find_root(node), node) for site, node in hoisted.items()
    }


class _CongruenceClasses:
    """A union-find structure of the nodes that stay congruent after hoisting."""

    def __init__(self) -> None:
        self._parents: dict[Node, Node] = {}

    def find_root(self, node: Node) -> Node:
        parents = self._parents
        while parent := parents.get(node):
            parents[node] = parents.get(parent, parent)  # Path halving.
            node = parents[node]
        return node

    def merge(self, first: Node, second: Node) -> None:
        """Merge two congruent nodes, and their corresponding operands recursively."""
        stack = [(first, second)]
        while stack:
            first, second = stack.pop()
            first_root = self.find_root(first)
            second_root = self.find_root(second)
            if first_root is not second_root:
                self._parents[second_root] = first_root
                stack += zip(first.operands, second.operands, strict=True)


def _merge_duplicate_work(operations: Sequence[Node], classes: _CongruenceClasses) -> None:
    """Merge each of `operations` with its leader, unless it is cheap to compute both."""
    costs: dict[Node, int] = {}  # The work that is repeated to compute each unmerged node.
    for node in operations:
        if node.leader is node:
            continue
        operand_costs = [
            max(costs.get(operand, 0), costs.get(leader_operand, 0))
            for operand, leader_operand in zip(node.operands, node.leader.operands, strict=True)
            if classes.find_root(operand) is not classes.find_root(leader_operand)
        ]
        cost = sum(operand_costs) + _estimate_cost(node)
        if not operand_costs or cost > _MAX_DUPLICATE_COST:
            classes.merge(node.leader, node)
        else:
            costs[node] = cost


def _estimate_cost(node: Node) -> int:
    """Return 0 or 1 if `node` is known to be cheap, or else more than `_MAX_DUPLICATE_COST`."""
    if node.name in _FREE_OPERATIONS:
        return 0
    max_size = _MAX_CHEAP_ELEMENTS if node.name in _ARITHMETIC_OPERATIONS else 1
    sizes = [getattr(value.aval, "size", None) for value in (node, *node.operands)]
    is_cheap = all(isinstance(size, int) and size <= max_size for size in sizes)
    return 1 if is_cheap else _MAX_DUPLICATE_COST + 1
