"""The guard for eager calls, which checks the variables and attributes that user code names.

An eager call may take microseconds, and a `TraceGuard` compares everything that a function can
reach, which takes far longer. A `TraceGuard` would also retrace on every call if a step counter is
stored in the same object as a parameter. `EagerGuard` gives up soundness to avoid both costs.

It builds the same graph with two restrictions. It does not follow the module variables of
third-party code. It follows only those attributes of an object whose names occur in the user code
visited so far. Following an attribute can find more code, and so more names, so the traversal
iterates to a fixed point. All attributes are followed where names are insufficient: if the code
uses reflection, or if third-party code operates on the whole object.

The check on each call has two tiers. An `IdentityGuard` compares identities, without running Python
code per object. The states are read only if that finds a difference, since a variable may have been
set to an equal value. A user object with opaque state counts as changed on every call.
"""

import abc
import contextlib
import functools
import math
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from cachekit import _jax
from cachekit._code_origin import CodeOrigin
from cachekit._trace_cache.guards import (
    bytecode,
    eager_readers,
    metadata,
    origins,
)
from cachekit._trace_cache.guards.bytecode import NameUsage
from cachekit._trace_cache.guards.dependency_graph import DependencyGraph, DependencyNode
from cachekit._trace_cache.guards.identity_guard import IdentityGuard
from cachekit._trace_cache.guards.metadata import METADATA_ATTRIBUTES
from cachekit._trace_cache.guards.object_state import ObjectState, ReadStateFunction, is_same_value
from cachekit._trace_cache.guards.python_readers import StateProbe

_CONSTRUCTOR_METHODS = {"__init__", "__new__", "__post_init__"}
# Python calls special methods implicitly, so they are always followed, except for these, which
# rarely run during a trace.
_IGNORED_SPECIAL_METHODS = {
    *("__repr__", "__str__", "__del__", "__init_subclass__", "__set_name__", "__setstate__"),
    *("__getstate__", "__reduce__", "__reduce_ex__", "__dataclass_fields__"),
    *_CONSTRUCTOR_METHODS,
}
# These construct the class of their argument.
_REPLACE_FUNCTIONS = {"copy.replace", "dataclasses.replace"}
# A non-user class that defines one of these can read any attribute of its instances.
_HOOK_METHODS = {"__call__", "__getattr__", "__getitem__"}


class EagerGuard:
    """Detects changes to the state that the user code reachable from `roots` names."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._capture_state()

    def _capture_state(self) -> None:
        graph = NamedDependencyGraph(self._roots)
        self._nodes = [node for node in graph.nodes if node.can_change]
        self._identity_guard = IdentityGuard(self._nodes)
        self._prng_impl = jax.config.jax_default_prng_impl
        user_nodes = [node for node in graph.nodes if not node.library]
        self._opaque_node = next(
            (node for node in user_nodes if node.state.opaque_description), None
        )
        self._classes = [node.value for node in user_nodes if issubclass(type(node.value), type)]
        self._abc_token = abc.get_cache_token()
        self._abc_registrations = self._get_abc_registrations()

    def _get_abc_registrations(self) -> list[list[int]]:
        return [list(map(id, metadata.get_abc_registrations(cls))) for cls in self._classes]

    def find_change(self) -> str | None:
        """Return the location of a change since the state was captured, or `None`."""
        if self._prng_impl != jax.config.jax_default_prng_impl:
            return "jax_default_prng_impl"
        if node := self._opaque_node:  # The caller appends " changed" to the result.
            return f"{node.short_location} holds {node.state.opaque_description}, and may have"
        if self._abc_token != (token := abc.get_cache_token()):
            if self._abc_registrations != self._get_abc_registrations():
                return "the registry of an abstract base class"
            self._abc_token = token
        if self._identity_guard.is_unchanged():
            return self._find_change_in_nodes(self._identity_guard.uncovered_nodes)
        # Capture identities before comparing states, since another thread may write in between.
        identity_guard = IdentityGuard(self._nodes)
        if not (change := self._find_change_in_nodes(self._nodes)):
            self._identity_guard = identity_guard
        return change

    def _find_change_in_nodes(self, nodes: list[DependencyNode]) -> str | None:
        return next((node.get_change_location() for node in nodes if node.has_changed()), None)

    @contextlib.contextmanager
    def track_trace(self) -> Iterator[None]:
        """Capture the state again if the block only filled caches, as `TraceGuard` does."""
        was_current = self.find_change() is None
        yield
        changed_nodes = [node for node in self._nodes if node.has_changed()]
        if (
            was_current
            and changed_nodes
            and all(map(DependencyNode.has_only_filled_caches, changed_nodes))
        ):
            self._capture_state()


class NamedDependencyGraph(DependencyGraph):
    """A graph that follows only the names in user code, with no limit on its size."""

    max_objects = math.inf

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._followed_names_by_node: list[tuple[DependencyNode, set[str]]] = []
        self._name_usage = NameUsage()  # The union over all user code.
        # The classes that are referenced as values, so the code may instantiate them.
        self._constructed_class_ids: set[int] = set()
        super().__init__(roots)
        self.names = self._name_usage.read_names
        """The variable names, attribute names and string constants in user code."""
        referenced_names = self._attribute_names | {"__wrapped__"}
        for node, followed_names in self._followed_names_by_node:
            if not self._uses_reflection:
                node.read = _make_filtered_reader(node, followed_names, referenced_names)
                node.state = node.read(node.value)
        if {"environ", "getenv"} & (self._name_usage.read_names | self._name_usage.attributes):
            variables = self._get_variables_node(os.environ._data, "")  # type: ignore[attr-defined]
            variables.value.names = dict.fromkeys(
                name.encode(errors="replace") for name in self._name_usage.strings
            )
            variables.state = variables.read(variables.value)

    @property
    def callees(self) -> Iterator[object]:
        """The functions that the code may call, and the named classes with their methods."""
        for value in filter(callable, list(self.objects.values())):
            if not issubclass(type(value), type):
                yield value
            elif id(value) in self._constructed_class_ids:
                yield value
                # `getattr` would invoke a descriptor, such as the `value` of an enum.
                for member in [
                    vars(value)[name] for name in sorted(self.names & vars(value).keys())
                ]:
                    is_wrapped = type(member) in (classmethod, staticmethod)
                    yield from filter(callable, [member.__func__ if is_wrapped else member])

    def _get_reader(self, library: str) -> ReadStateFunction:
        return (
            eager_readers.EAGER_THIRD_PARTY_READER if library else eager_readers.EAGER_USER_READER
        )

    def _add_dependencies(
        self, values: Iterable[Any], library: str, location: str, may_grow: bool = False
    ) -> None:
        values = list(values)
        for cls in (value for value in values if issubclass(type(value), type)):
            self._constructed_class_ids.update(map(id, cls.__mro__))
        super()._add_dependencies(values, library, location)

    def _register_framework_object(self, value: object, name: str) -> None:
        self.objects[name] = value

    def _follow_children(self, node: DependencyNode) -> None:
        """Enqueue the children of `node`. Its class and bases do not count as constructed."""
        super()._add_dependencies([node.state.cls], node.library, node.location)
        if not issubclass(type(node.value), type):
            self._add_dependencies(node.state.items, node.library, node.location)
        else:  # Omit the pytree functions of a third-party class.
            items = node.value.__bases__ if node.library else node.state.items
            super()._add_dependencies(items, node.library, node.location)
        self._followed_names_by_node.append((node, set()))

    def _visit_object(self, value: object, library: str, location: str, may_grow: bool) -> None:
        cls = type(value)
        # Skip arrays, and framework functions with a custom derivative, such as `jax.nn.relu`.
        has_custom_derivative = cls is jax.custom_jvp or cls is jax.custom_vjp
        if issubclass(cls, np.generic | jax.Array) or (
            has_custom_derivative and origins.find_exported_name(value)
        ):
            return
        super()._visit_object(value, library, location, may_grow)

    def _follow_cell(
        self,
        function_node: DependencyNode,
        name: str,
        cell: types.CellType,
        usage: NameUsage | None,
    ) -> None:
        if name != "__class__":  # This cell only serves `super()`.
            super()._follow_cell(function_node, name, cell, usage)

    def _record_name_usage(self, node: DependencyNode, usage: NameUsage) -> None:
        if not bytecode.is_handwritten(node.value.__code__):
            # A dataclass's `__eq__` names every field, and Equinox's `flatten` reads `__dict__`.
            return
        super()._record_name_usage(node, usage)
        self._name_usage.read_names |= usage.read_names | usage.strings
        self._name_usage.strings |= usage.strings
        self._name_usage.accumulator_uses |= usage.accumulator_uses

    def _make_import_probe(self, module: str) -> StateProbe:
        return StateProbe(lambda: ObjectState(attributes={"module": sys.modules.get(module)}))

    def _visit_third_party_code(self, node: DependencyNode, library: str) -> None:
        """Skip third-party module variables, which are numerous and rarely change."""

    def _should_read_all_variables(self, module: types.ModuleType) -> bool:
        return self._uses_reflection and origins.get_module_and_origin(module)[1] == CodeOrigin.USER

    def _expand_frontier(self) -> bool:
        for node, followed_names in self._followed_names_by_node:
            if eager_readers.is_mujoco_struct(node.value):
                fields = _select_fields(node.value, self._attribute_names)
                node.read = functools.partial(_read_fields, fields)
                node.state = node.read(node.value)
            attributes = node.state.attributes
            new_names = self._get_readable_attributes(node) - followed_names
            followed_names |= new_names
            if new_names and not self._uses_reflection and _is_third_party_pytree(type(node.value)):
                # Such a model may have hundreds of arrays, so checksum only those that are named.
                unreferenced_names = new_names - self._attribute_names
                new_names -= {
                    name for name in unreferenced_names if type(attributes.get(name)) is np.ndarray
                }
            self._follow_attributes(
                node, {name: attributes[name] for name in attributes if name in new_names}
            )
        return super()._expand_frontier()

    def _get_readable_attributes(self, node: DependencyNode) -> set[str]:
        """Return the attributes of `node` that the code may read.

        The cost must not depend on the number of names in the code, which a library that is user
        code makes as large as the number of nodes.
        """
        attributes = node.state.attributes
        cls = type(node.value)
        names = {
            name
            for name, value in attributes.items()
            if (name in self._attribute_names or name == "__wrapped__")
            and not self._name_usage.is_write_only_accumulator(name, value)
        }
        if not issubclass(cls, type):
            if self._uses_reflection or self._may_read_any_attribute(cls):
                names.update(attributes)
            return names
        if node.library:
            return names
        names |= {name for name in attributes if name.startswith("__")} - _IGNORED_SPECIAL_METHODS
        uses_replace = not self._framework_names.isdisjoint(_REPLACE_FUNCTIONS)
        may_be_replaced = uses_replace and "__replace__" in attributes
        if may_be_replaced or id(node.value) in self._constructed_class_ids:
            names |= _CONSTRUCTOR_METHODS
        if self._uses_reflection:
            names.update(attributes)
        return names

    def _may_read_any_attribute(self, cls: type) -> bool:
        """Return whether non-user code, whose names are unknown, may run on a `cls` instance."""
        if _jax.find_pytree_functions(cls):
            return True
        non_user_bases = (
            base
            for base in cls.__mro__[:-1]
            if origins.get_module_and_origin(base)[1] != CodeOrigin.USER
        )
        return any(
            name in _HOOK_METHODS
            or (name in self._attribute_names and name not in METADATA_ATTRIBUTES)
            for base in non_user_bases
            for name in vars(base)
        )


def _is_third_party_pytree(cls: type) -> bool:
    _, origin = origins.get_module_and_origin(cls)
    return origin == CodeOrigin.THIRD_PARTY and bool(_jax.find_pytree_functions(cls))


def _select_fields(struct: object, names: set[str]) -> list[str]:
    """Return those of `names` that are fields of `struct`, and are not copied on each access."""
    members = vars(type(struct))
    fields = (name for name in sorted(names & members.keys()) if type(members[name]) is property)
    return [name for name in fields if is_same_value(getattr(struct, name), getattr(struct, name))]


def _read_fields(names: list[str], struct: object) -> ObjectState:
    return ObjectState(attributes={name: getattr(struct, name) for name in names})


def _make_filtered_reader(
    node: DependencyNode, followed_names: set[str], referenced_names: set[str]
) -> ReadStateFunction:
    """Return a reader for the object of `node` that omits the attributes that no code reads.

    It keeps `followed_names`, and any of `referenced_names` that the object gains later.
    """
    unread_names = node.state.attributes.keys() - followed_names

    def is_read(name: str) -> bool:
        return name in followed_names or (name in referenced_names and name not in unread_names)

    if issubclass(type(node.value), type):  # Skip the full reader: most of a class is unused.
        namespace = vars(node.value)
        return lambda cls: ObjectState(
            items=cls.__bases__,
            attributes={name: namespace[name] for name in namespace if is_read(name)},
        )
    read_all = node.read

    def read_filtered(value: object) -> ObjectState:
        state = read_all(value)
        if state.attributes:
            state.attributes = {
                name: attribute for name, attribute in state.attributes.items() if is_read(name)
            }
        return state

    return read_filtered
