"""Determines whether user code can observe object identity, attribute order or hash order."""

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cachekit._trace_cache.guards import address_order, bytecode
from cachekit._trace_cache.guards.dependency_graph import DependencyGraph
from cachekit._trace_cache.guards.object_state import MAPPING, ObjectState


def may_observe_identity(graph: DependencyGraph, value: object) -> bool:
    """Return whether user code can distinguish `value` from a copy by `is`, `id` or a lookup."""
    user_nodes = [node for node in graph.nodes if not node.library]
    if not any(node.value is value for node in user_nodes):
        return False
    keys = (key for node in user_nodes for key in _get_membership_keys(node.state))
    is_identity_key = type(value).__hash__ is object.__hash__ and any(key is value for key in keys)
    return is_identity_key or any(map(_has_identity_comparison, _iter_handwritten_code(graph)))


def may_list_attributes(graph: DependencyGraph) -> bool:
    """Return whether user code may enumerate an object's attributes, and so observe their order."""
    return any(
        bytecode.analyze_name_usage(code).uses_reflection for code in _iter_handwritten_code(graph)
    )


def may_observe_hash_order(graph: DependencyGraph, executed_code: Sequence[types.CodeType]) -> bool:
    """Return whether `executed_code` may have iterated over a set in hash order."""
    return _reads_matching_value(graph, executed_code, _is_hash_ordered_set) or any(
        bytecode.analyze_name_usage(code).uses_hashes for code in executed_code
    )


def may_observe_address_order(
    graph: DependencyGraph, executed_code: Sequence[types.CodeType]
) -> bool:
    """Return whether `executed_code` reads a set of `graph` that may be ordered by address."""
    return _reads_matching_value(graph, executed_code, _is_address_ordered_set)


def _reads_matching_value(
    graph: DependencyGraph,
    executed_code: Iterable[types.CodeType],
    predicate: Callable[[Any], bool],
) -> bool:
    """Return whether `executed_code` may iterate over a user value that satisfies `predicate`."""
    usages = map(bytecode.analyze_name_usage, executed_code)
    names = {name for usage in usages for name in usage.order_sensitive_names}
    for node in graph.nodes:
        if node.library:
            continue
        values = [value for name, value in node.state.attributes.items() if name in names]
        cls = type(node.value)
        is_named_cell = cls is types.CellType and node.short_location.split()[0] in names
        if is_named_cell or cls in (list, tuple, dict, frozendict):
            values += node.state.items
        if any(map(predicate, values)):
            return True
    return False


def _is_address_ordered_set(value: Any) -> bool:
    return _is_hash_ordered_set(value) and not address_order.has_items_hashed_by_content(value)


def _is_hash_ordered_set(value: Any) -> bool:
    is_set = type(value) in (set, frozenset) and len(value) > 1
    return is_set and not all(type(item) in (int, float) for item in value)


def _get_membership_keys(state: ObjectState) -> Sequence[object]:
    """Return the items that `in` searches: the keys of a mapping, or else all items."""
    return state.items[: len(state.items) // 2] if state.plain_data == MAPPING else state.items


def _iter_handwritten_code(graph: DependencyGraph) -> Iterator[types.CodeType]:
    """Yield the user's code objects, except for the methods that are generated for a class."""
    code_objects = (node.value for node in graph.nodes if id(node.value) in graph.user_code_ids)
    return filter(bytecode.is_handwritten, code_objects)


@functools.lru_cache(maxsize=4096)
def _has_identity_comparison(code: types.CodeType) -> bool:
    """Return whether `code` uses `id`, or `is` with a non-constant operand (unlike `x is None`)."""
    for nested_code in bytecode.iter_code_objects(code):
        for previous, instruction in itertools.pairwise(bytecode.get_instructions(nested_code)):
            has_constant = (
                previous.opname in bytecode.CONSTANT_LOAD_OPNAMES and not instruction.is_jump_target
            )
            if instruction.opname == "IS_OP" and not has_constant:
                return True
            if instruction.opname in bytecode.GLOBAL_LOAD_OPNAMES and instruction.argval == "id":
                return True
    return False
