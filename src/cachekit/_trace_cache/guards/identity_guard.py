"""A fast identity check of many objects, which runs no Python code per object."""

import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from cachekit._trace_cache.guards import eager_readers
from cachekit._trace_cache.guards.dependency_graph import DependencyNode

type Getter = Callable[[], object]

_MISSING = sentinel("_MISSING")
# Raised for an object without getters, for an unset slot and for an empty cell.
_MISSING_VALUE_ERRORS = LookupError, AttributeError, ValueError


class IdentityGuard:
    """Checks that the objects of `nodes` still have the children that they had at construction."""

    def __init__(self, nodes: Iterable[DependencyNode]) -> None:
        self.uncovered_nodes: list[DependencyNode] = []
        """The nodes that this guard cannot check, such as arrays."""
        self._getters: list[Getter] = []
        self._expected_values: list[object] = []
        self._collections: list[Collection[object]] = []
        for node in nodes:
            if type(node.value) in (list, dict):
                self._collections.append(node.value)
                if type(node.value) is dict:
                    self._collections.append(node.value.values())
                continue
            if node.is_module_variables and node.value.shared_names:
                self._collections.append(node.value.namespace)  # This detects a new variable.
            try:
                getters = _make_getters(node)
                self._expected_values += [getter() for getter in getters]
                self._getters += getters
            except _MISSING_VALUE_ERRORS:
                self.uncovered_nodes.append(node)
        self._expected_lengths = list(map(len, self._collections))
        self._expected_items = list(itertools.chain.from_iterable(self._collections))

    def is_unchanged(self) -> bool:
        """Return whether every child is the identical object. An equal copy counts as a change."""
        try:
            values = map(operator.call, self._getters)
            items = itertools.chain.from_iterable(self._collections)
            return (
                all(map(operator.is_, values, self._expected_values, strict=False))
                and list(map(len, self._collections)) == self._expected_lengths
                and all(map(operator.is_, items, self._expected_items, strict=False))
            )
        except (*_MISSING_VALUE_ERRORS, RuntimeError):  # Another thread may resize a dictionary.
            return False


def _make_getters(node: DependencyNode) -> list[Getter]:
    """Return getters for the children of `node`. Raise `LookupError` if it has native state."""
    value = node.value
    names = node.state.attributes
    if node.is_module_variables and not value.tracks_all_names:
        return [partial(value.namespace.get, name, _MISSING) for name in value.names]
    if type(value) is types.CellType:
        return [partial(getattr, value, "cell_contents")]
    if type(value) is types.FunctionType:
        fields = "__code__", "__defaults__", "__kwdefaults__", "__dict__"
        return [
            *(partial(getattr, value, field) for field in fields),
            *_make_namespace_getters(vars(value), names),
        ]
    if issubclass(type(value), type):
        get_bases = partial(vars(type)["__bases__"].__get__, value)
        return [get_bases, *_make_namespace_getters(vars(type)["__dict__"].__get__(value), names)]
    get_dict, slots = eager_readers.EAGER_USER_READER.get_attribute_accessor(type(value))
    getters: list[Getter] = [partial(type, value)]
    getters += [partial(slot.__get__, value) for slot in slots.values()]
    if get_dict:
        getters += [partial(get_dict, value), *_make_namespace_getters(get_dict(value), names)]
    return getters


def _make_namespace_getters(namespace: Mapping[str, object], names: Iterable[str]) -> list[Getter]:
    """Return a getter for each of `names`, and one for the length, which detects a new name."""
    if type(namespace) not in (dict, types.MappingProxyType):
        raise LookupError
    return [namespace.__len__, *(partial(namespace.get, name, _MISSING) for name in names)]
