"""Defines `GraphDef`, the steps that build a graph of Python objects from a list of arrays."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cachekit import _jax
from cachekit._api import library_support
from cachekit._trace_cache.guards import object_contents

type ValueRef = int
"""An index into a `ValueTable`: `i` is leaf `i`, and `~i` is the result of step `i`."""

type ValueTable = list[Any]
"""The leaves, followed by the results of the steps in reverse order."""


class ConstantStep(NamedTuple):
    """Returns the identical object each time."""

    value: object

    def evaluate(self, table: ValueTable, argument_table: ValueTable) -> object:
        return self.value


class ArgumentStep(NamedTuple):
    """Returns an object from the caller's arguments. Only the graph of a result has this step."""

    ref: ValueRef

    def evaluate(self, table: ValueTable, argument_table: ValueTable) -> object:
        return argument_table[self.ref]


class NodeStep(NamedTuple):
    """Creates a container or an object."""

    node_type: type
    aux_data: object
    children: tuple[ValueRef, ...]

    def evaluate(self, table: ValueTable, argument_table: ValueTable) -> object:
        children = list(map(table.__getitem__, self.children))
        return unflatten_node(self.node_type, self.aux_data, children)


class AttributeStep(NamedTuple):
    """Reads an attribute of the result of an earlier step."""

    owner: ValueRef
    name: str

    def evaluate(self, table: ValueTable, argument_table: ValueTable) -> object:
        return object_contents.read_contents(table[self.owner]).attributes[self.name]


class WriteStep(NamedTuple):
    """Mutates the result of an earlier step."""

    target: ValueRef
    items: tuple[ValueRef, ...] | None
    """The new items, or `None` to leave them unchanged."""
    attribute_order: tuple[str, ...]
    """The names of all of the object's attributes, in order."""
    attributes: tuple[tuple[str, ValueRef], ...]
    """The attributes to set."""

    def evaluate(self, table: ValueTable, argument_table: ValueTable) -> None:
        items = None if self.items is None else [table[ref] for ref in self.items]
        attributes = {name: table[ref] for name, ref in self.attributes}
        update_object(table[self.target], items, self.attribute_order, attributes)


type BuildStep = ConstantStep | ArgumentStep | NodeStep | AttributeStep | WriteStep

# The names of these classes are stored in manifests, and are hashed into their keys.
_STEP_CLASSES = {
    cls.__name__: cls for cls in (ConstantStep, ArgumentStep, NodeStep, AttributeStep, WriteStep)
}


@dataclass(frozen=True, eq=False)
class GraphDef:
    """The structure of an object graph, without its leaves."""

    steps: tuple[BuildStep, ...]
    root: ValueRef

    def build_table(self, leaves: Sequence[object], argument_table: ValueTable) -> ValueTable:
        """Evaluate each step. `argument_table` is the table that an `ArgumentStep` indexes."""
        table = [*leaves, *[None] * len(self.steps)]
        for index, step in enumerate(self.steps):
            table[~index] = step.evaluate(table, argument_table)
        return table

    def build_value(self, leaves: Sequence[object], argument_table: ValueTable) -> Any:
        return self.build_table(leaves, argument_table)[self.root]

    def iter_leaf_refs(self, ref: ValueRef) -> Iterator[ValueRef]:
        if ref >= 0:
            yield ref
        elif isinstance(step := self.steps[~ref], NodeStep):
            for child in step.children:
                yield from self.iter_leaf_refs(child)

    def list_mutated_refs(self) -> list[ValueRef]:
        """List the refs, in the caller's argument table, of the objects that the steps mutate."""
        targets = (self.steps[~step.target] for step in self.steps if isinstance(step, WriteStep))
        return [step.ref for step in targets if isinstance(step, ArgumentStep)]

    def list_classes_and_constants(self) -> tuple[list[type], list[object]]:
        classes = [step.node_type for step in self.steps if isinstance(step, NodeStep)]
        return classes, [step.value for step in self.steps if isinstance(step, ConstantStep)]

    def to_data(self) -> tuple[object, ...]:
        """Convert to plain tuples, for a fingerprint or a manifest."""
        return self.root, *((type(step).__name__, *step) for step in self.steps)

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> GraphDef:
        return cls(tuple(_STEP_CLASSES[name](*fields) for name, *fields in data[1:]), data[0])


def unflatten_node(cls: Any, aux_data: Any, children: list[object]) -> object:
    if cls is list:
        return children
    if cls is dict or cls is collections.OrderedDict or cls is frozendict:
        return cls(zip(aux_data, children, strict=True))
    if cls is collections.defaultdict:
        return cls(aux_data[0], zip(aux_data[1:], children, strict=True))
    if is_plain_tuple_type(cls):
        return tuple.__new__(cls, children)
    if pytree_functions := _jax.find_pytree_functions(cls):
        return pytree_functions[1](aux_data, tuple(children))
    return aux_data.copy("K") if cls is np.ndarray else object_contents.create_empty(cls, aux_data)


def is_plain_tuple_type(cls: type) -> bool:
    """Return whether `cls` is `tuple`, or a named tuple with no registered pytree functions."""
    return cls is tuple or (issubclass(cls, tuple) and not _jax.find_pytree_functions(cls))


def update_object(
    target: object,
    items: list[object] | None,
    attribute_order: Sequence[str],
    changed_attributes: dict[str, object],
) -> None:
    """Mutate `target`. An attribute that is not in `attribute_order` is deleted."""
    library_support.check_nnx_mutation(target, changed_attributes)
    old_contents = object_contents.read_contents(target)
    merged = old_contents.attributes | changed_attributes
    attributes = {name: merged[name] for name in attribute_order if name in merged}
    if items is None:
        items = old_contents.items
    object_contents.write_contents(target, object_contents.ObjectContents(items, attributes))
