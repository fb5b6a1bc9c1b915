"""Serializable references that resolve to the same object wherever the fingerprint is equal."""

import functools
import importlib
import inspect
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cachekit._code_origin import CodeOrigin
from cachekit._trace_cache.guards import bytecode, origins
from cachekit._trace_cache.guards.dependency_graph import DependencyGraph, DependencyNode
from cachekit._trace_cache.guards.object_state import format_plain_data, is_plain_data

type ObjectReference = list[Any]
"""A JSON list in one of three formats:

- `["known", label]` is an object of the dependency graph.
- `["held", label, *path]` is a string or a number inside such an object.
- `["named", module, name, is_wrapped]` is a definition in a non-user module.
"""


class ReferenceTable:
    """Creates and resolves references to the objects of a dependency graph."""

    def __init__(self, graph: DependencyGraph) -> None:
        self._graph = graph

    def find_reference(self, value: object, *, by_name: bool = True) -> ObjectReference | None:
        """Return a reference to `value` in the graph or, if `by_name`, in a module, or `None`."""
        if is_plain_data(value) and value is not ...:
            if type(value) is tuple:
                return None
            return self._plain_value_references.get(_make_value_key(value))
        label = self._graph.labels.get(id(value), "")
        if self._graph.objects.get(label) is value:
            return ["known", label]
        return _find_named_reference(value) if by_name else None

    def resolve_reference(self, reference: Sequence[Any]) -> Any:
        tag, target, *path = reference
        if tag == "known":
            return self._graph.objects[target]
        if tag == "held":
            state = self._user_nodes_by_label[target].state
            children = state.attributes if isinstance(path[0], str) else state.items
            return functools.reduce(lambda container, key: container[key], path, children)  # type: ignore[arg-type, index]
        importlib.import_module(target)  # The module may have been imported only by the trace.
        return _resolve_definition(target, *path)

    def list_instances(self, cls: type) -> list[Any]:
        return self._objects_by_type_id.get(id(cls), [])

    def find_enclosing_function(self, function: types.FunctionType) -> types.FunctionType | None:
        """Return a referenceable function whose code may contain the code of `function`."""
        if enclosing := self._enclosing_functions.get(id(function.__code__)):
            return enclosing
        outermost_name = function.__code__.co_qualname.partition(".<locals>")[0]
        enclosing = _resolve_definition(
            str(function.__globals__.get("__name__")), outermost_name, True
        )
        return enclosing if type(enclosing) is types.FunctionType else None

    @functools.cached_property
    def _objects_by_type_id(self) -> dict[int, list[object]]:
        objects: dict[int, list[object]] = {}
        for value in self._graph.objects.values():
            objects.setdefault(id(type(value)), []).append(value)
        return objects

    @functools.cached_property
    def _enclosing_functions(self) -> dict[int, types.FunctionType]:
        functions = self.list_instances(types.FunctionType)[::-1]
        return {
            id(code): function
            for function in functions
            for code in bytecode.iter_code_objects(function.__code__)
        }

    @functools.cached_property
    def _user_nodes_by_label(self) -> dict[str, DependencyNode]:
        return {node.label: node for node in self._graph.nodes if not node.library}

    @functools.cached_property
    def _plain_value_references(self) -> dict[object, ObjectReference]:
        """References by location to the strings and numbers in the graph, which may be secrets."""
        references: dict[object, ObjectReference] = {}
        for label, node in sorted(self._user_nodes_by_label.items()):
            attributes = sorted(
                pair for pair in node.state.attributes.items() if type(pair[0]) is str
            )
            for key, child in [*attributes, *enumerate(node.state.items)]:
                for value, *path in _iter_sensitive_values(child):
                    references.setdefault(_make_value_key(value), ["held", label, key, *path])
        return references


def iter_third_party_references(references: Iterable[ObjectReference]) -> Iterator[tuple[str, str]]:
    """Yield the module and the variable name of each third-party definition in `references`."""
    for tag, module, *path in references:
        if tag == "named" and origins.is_third_party_module(module):
            yield module, path[0].partition(".")[0]


def _make_value_key(value: object) -> object:
    """Return a dictionary key for `value` that distinguishes 0.0 from -0.0."""
    return type(value), format_plain_data(value) if type(value) is float else value


def _iter_sensitive_values(value: object) -> Iterator[tuple[object, ...]]:
    """Yield each string or number that may be a secret, with its index if `value` is a tuple."""
    if type(value) is tuple and is_plain_data(value):
        for index, item in enumerate(value):
            for (sensitive_value,) in _iter_sensitive_values(item):
                yield sensitive_value, index
    elif type(value) in (str, bytes, float) or (type(value) is int and abs(value) >= 100):
        yield (value,)


def _find_named_reference(value: Any) -> ObjectReference | None:
    """Return a reference by module and name, or `None`.

    A user object gets none, since the fingerprint would not cover an edit to it.
    """
    cls = type(value)
    if value is types.NoneType:
        return ["named", "types", "NoneType", False]
    if cls is types.FunctionType:
        module, _ = origins.get_module_and_origin(value)
        names = [value.__code__.co_qualname]
    elif issubclass(cls, type) or cls is types.BuiltinFunctionType:
        module = str(value.__module__)
        names = [value.__qualname__]
    elif cls is sentinel:
        module = str(value.__module__)
        names = []
    else:  # A singleton is in the module of its class, and a wrapper in that of its function.
        module = str(inspect.getattr_static(value, "__module__", cls.__module__))
        names = []
    namespace = origins.get_namespace_by_name(module)
    if origins.get_namespace_origin(namespace) == CodeOrigin.USER:
        return None
    names += [name for name, variable in list(namespace.items()) if variable is value]
    for name in names:
        for is_wrapped in (False, True):
            if _resolve_definition(module, name, is_wrapped) is value:
                return ["named", module, name, is_wrapped]
    return None


def _resolve_definition(module: str, name: str, is_wrapped: bool) -> Any:
    definition = origins.resolve_qualified_name(module, name)
    if is_wrapped and type(definition) is types.FunctionType:
        return inspect.unwrap(definition)
    return definition
