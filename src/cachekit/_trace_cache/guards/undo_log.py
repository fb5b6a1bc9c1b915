"""Detects and undoes the mutations that a trace makes to the objects that it can reach."""

import contextlib
import functools
import random
import types
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from cachekit._code_origin import CodeOrigin
from cachekit._trace_cache.guards import (
    bytecode,
    object_contents,
    origins,
    python_readers,
    state_readers,
)
from cachekit._trace_cache.guards.dependency_graph import DependencyGraph, DependencyNode
from cachekit._trace_cache.guards.object_contents import ObjectContents
from cachekit._trace_cache.guards.python_readers import StateProbe

# Each writable NumPy array up to this size is copied, to detect writes.
_MAX_ARRAY_BYTES = 16 << 20
_UNLOGGED_TYPES = (
    *(tuple, frozenset, types.CodeType, types.MethodType, types.ModuleType, StateProbe),
    *(jax.Array, jax.core.Tracer, np.ndarray, np.generic),
)


@dataclass(frozen=True, slots=True)
class UndoRecord:
    """An object, and its contents before the trace."""

    value: Any
    old_contents: ObjectContents
    location: str
    is_unguarded: bool = False
    """Whether this is a user object that no guard fully compares: a log, counter or module."""

    def restore(self) -> None:
        object_contents.write_contents(self.value, self.old_contents)

    def list_new_children(self) -> list[object]:
        """Return the objects that `value` contains now and did not contain before the trace."""
        old_ids = set(map(id, self.old_contents.list_children()))
        children = object_contents.read_contents(self.value).list_children()
        return [child for child in children if id(child) not in old_ids]


class UndoLog:
    """The contents of the objects in a dependency graph, captured before a trace."""

    def __init__(self, graph: DependencyGraph) -> None:
        self._records: dict[int, UndoRecord] = {}
        self._namespace_ids: set[int] = set()
        self._user_code_names: set[str] = set()
        """The global and attribute names in user code."""
        generators = np.random.mtrand._rand, vars(random)["_inst"]
        self._native_snapshots = [
            ("a global random number generator", _snapshot_native_state(generator))
            for generator in generators
        ]
        for node in graph.nodes:
            self._add_node(node)
        for node in graph.nodes:
            if (
                type(node.value) is types.FunctionType
                and origins.get_module_and_origin(node.value)[1] == CodeOrigin.USER
            ):
                self._add_accumulators(node)
        self.preexisting_ids = graph.labels.keys() | self._records.keys()
        """The ids of the objects that are known to have existed before the trace."""

    def _add_node(self, node: DependencyNode) -> None:
        if node.is_module_variables:
            namespace = node.value.namespace
            self._namespace_ids.add(id(namespace))
            is_user_module = origins.get_namespace_origin(namespace) == CodeOrigin.USER
            location = f"a variable of {namespace.get('__name__')}"
            self._add_record(namespace, location, is_unguarded=is_user_module)
        elif not issubclass(type(node.value), _UNLOGGED_TYPES):
            self._add_record(node.value, node.short_location)
        if not node.may_grow:
            self._native_snapshots.append((node.short_location, _snapshot_native_state(node.value)))

    def _add_accumulators(self, node: DependencyNode) -> None:
        """Add the counters and logs that the function only writes to, which the graph omits."""
        function = node.value
        names = bytecode.get_referenced_names(function.__code__)
        self._user_code_names |= names
        variables = {name: function.__globals__.get(name) for name in names}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._add_record(cell, name, is_unguarded=True)
            variables[name] = next(iter(object_contents.read_contents(cell).items), None)
        accumulator_uses = bytecode.analyze_name_usage(function.__code__).accumulator_uses
        for name, value in variables.items():
            if name in accumulator_uses and issubclass(type(value), list | dict):
                self._add_record(value, name, is_unguarded=True)

    def _add_record(self, value: object, location: str, is_unguarded: bool = False) -> None:
        if id(value) not in self._records:
            with contextlib.suppress(TypeError):  # Its `__dict__` is inaccessible.
                old_contents = object_contents.read_contents(value)
                self._records[id(value)] = UndoRecord(value, old_contents, location, is_unguarded)

    def list_changed_records(self) -> list[UndoRecord]:
        records = self._records.values()
        return [
            record
            for record in records
            if not record.old_contents.is_same_as(object_contents.read_contents(record.value))
        ]

    def find_native_effect(self) -> str | None:
        """Return the location of a generator or array that the trace has mutated, or `None`."""
        for location, snapshot in self._native_snapshots:
            if snapshot and snapshot.has_changed():
                return location
        return None

    def find_unguarded_effect(self, ignored_ids: Container[int] = ()) -> str | None:
        """Return the location of a side effect that no guard detects, or `None`.

        Changes to the objects whose `id` is in `ignored_ids` do not count.
        """
        for record in self.list_changed_records():
            is_namespace = id(record.value) in self._namespace_ids
            if (
                record.is_unguarded
                and id(record.value) not in ignored_ids
                and (not is_namespace or any(self._iter_assigned_variables(record)))
            ):
                return record.location
        return None

    def list_reversible_records(self, is_from_trace: Callable[[object], bool]) -> list[UndoRecord]:
        """Return the changed records in which every written value satisfies `is_from_trace`.

        No other thread has such a value, so restoring these records undoes only the trace's writes.
        """
        reversible = []
        for record in self.list_changed_records():
            old = _get_children_by_key(record.value, record.old_contents)
            new = _get_children_by_key(record.value, object_contents.read_contents(record.value))
            written_values = [
                child for key, child in new.items() if key not in old or old[key] is not child
            ]
            if type(record.value) is python_readers.CACHED_FUNCTION_TYPE:
                # The function can recompute any entry that is cleared.
                is_reversible = any(map(is_from_trace, written_values))
            else:
                is_reversible = old.keys() <= new.keys() and all(map(is_from_trace, written_values))
            if is_reversible:
                reversible.append(record)
        return reversible

    def _iter_assigned_variables(self, record: UndoRecord) -> Iterator[str]:
        """Yield the module variables that the trace assigned.

        Imports are skipped, as are names that the user code lacks, which another thread assigned.
        """
        old = _as_dictionary(record.old_contents)
        new = record.value
        for name in old.keys() | new.keys():
            is_same = name in old and name in new and old[name] is new[name]
            is_import = issubclass(type(new.get(name)), types.ModuleType)
            is_import |= type(old.get(name)) is types.LazyImportType
            if not (is_same or is_import) and name in self._user_code_names:
                yield name


def _get_children_by_key(value: object, contents: ObjectContents) -> dict[object, object]:
    """Return each child of `value` by its attribute name, its key or its index."""
    is_mapping = issubclass(type(value), dict)
    items = _as_dictionary(contents).items() if is_mapping else enumerate(contents.items)
    return {("item", key): child for key, child in items} | contents.attributes  # type: ignore[operator]


def _as_dictionary(contents: ObjectContents) -> dict[object, object]:
    key_count = len(contents.items) // 2
    return dict(zip(contents.items[:key_count], contents.items[key_count:], strict=True))


class _NativeStateSnapshot(NamedTuple):
    """The state of a random number generator or an array, and a function that reads it again."""

    old_state: object
    read: Callable[[], object]

    def has_changed(self) -> bool:
        return not state_readers.are_equivalent(self.old_state, self.read())


def _snapshot_native_state(value: Any) -> _NativeStateSnapshot | None:
    cls = type(value)
    read: Callable[[], object]
    if issubclass(cls, np.random.Generator):
        return _snapshot_native_state(value.bit_generator)
    if issubclass(cls, np.random.BitGenerator):
        read = functools.partial(getattr, value, "state")
    elif issubclass(cls, np.random.RandomState):
        read = functools.partial(value.get_state, legacy=False)
    elif issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        read = value.getstate
    elif cls is bytearray:
        read = functools.partial(bytes, value)
    elif cls is np.ndarray and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
        read = value.copy
    else:
        return None
    return _NativeStateSnapshot(read(), read)
