"""Flattens a graph of Python objects into the traced leaves and the steps of a `GraphDef`.

A pytree node is flattened by its own `flatten` function, so the leaves are in JAX's order, which
the keys of stored programs depend on. A round trip detects what `flatten` loses: the node is
unflattened from its real children, and each attribute that is not restored as the identical object
is a *dropped attribute*. These are flattened last, and are written to the new node once it exists.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from cachekit import _jax
from cachekit._api import library_support
from cachekit._api.marshalling import graph, round_trip_cache
from cachekit._api.marshalling.graph import (
    AttributeStep,
    BuildStep,
    ConstantStep,
    NodeStep,
    ValueRef,
    WriteStep,
)
from cachekit._cache.diagnostics.argument_trees import StaticArgumentLeaf, sort_pytree_keys
from cachekit._trace_cache import guards
from cachekit._trace_cache.guards import object_contents

_NUMBER_TYPES = (bool, int, float, complex)
_SCALAR_TYPES = frozenset({*_NUMBER_TYPES, type(None), str, bytes})
_EXACT_EQUALITY_TYPES = _SCALAR_TYPES - {float, complex}
_MAPPING_TYPES = (dict, collections.OrderedDict, collections.defaultdict, frozendict)
_MISSING = object()
_flatten_one_level: Any = jax.tree_util.default_registry.flatten_one_level


class LeafPolicy(NamedTuple):
    """Selects the leaves that are traced in addition to JAX arrays."""

    numpy: bool = False
    numbers: bool = False
    numbers_in_modules: bool = False
    """Whether Python numbers are also traced inside an Equinox module."""


ARRAYS_ONLY_POLICY = LeafPolicy()
FILTER_JIT_POLICY = LeafPolicy(numpy=True)
DECORATOR_POLICY = LeafPolicy(numpy=True, numbers=True)
JIT_POLICY = LeafPolicy(numpy=True, numbers=True, numbers_in_modules=True)


class CannotFlattenError(Exception):
    """The message is a noun phrase for the value, which completes "its arguments contain ..."."""


class GraphFlattener:
    """Collects the leaves and the build steps of the values that it visits."""

    should_check_all_attributes = False
    """Whether to call `is_attribute_preserved` even if a round trip restores every attribute."""

    def __init__(self, allow_shape_structs: bool = False) -> None:
        """With `allow_shape_structs`, a `jax.ShapeDtypeStruct` is treated as an array."""
        self._allow_shape_structs = allow_shape_structs
        self.leaves: list[object] = []
        self.steps: list[BuildStep] = []
        self.step_keys: list[object] = []
        """For each step, the key that must be equal for another call to share the trace."""
        self.step_values: list[object] = []
        """For each step, the original object that it rebuilds."""
        self.copied_refs_by_id: dict[int, ValueRef] = {}
        """The ref of each object that the steps copy, by id. Each comes before its children."""
        self.reorder_steps: list[WriteStep] = []
        """Additional steps, evaluated last, which only restore the order of attributes."""
        self._visited_refs_by_id: dict[int, ValueRef | None] = {}
        """The ref is `None` while the object's children are being visited."""
        self._deferred_tasks: collections.deque[Callable[[], object]] = collections.deque()
        self._reusable_leaf_refs: dict[int, list[ValueRef]] = {}
        """While a node's dropped attributes are visited, the refs of that node's leaves, by id."""

    def flatten(self, value: object, leaf_policy: LeafPolicy) -> ValueRef:
        ref = self.visit(value, leaf_policy)
        self.run_deferred_tasks()
        return ref

    def run_deferred_tasks(self) -> None:
        while self._deferred_tasks:
            self._deferred_tasks.popleft()()

    def visit(self, value: Any, leaf_policy: LeafPolicy) -> ValueRef:
        cls: Any = type(value)
        if self._reusable_leaf_refs and (refs := self._reusable_leaf_refs.get(id(value))):
            return refs.pop(0) if len(refs) > 1 else refs[0]
        if is_array_type(cls) or (leaf_policy.numbers and cls in _NUMBER_TYPES):
            return self.visit_leaf(value)
        if cls in _SCALAR_TYPES:
            return self.add_constant(value)
        if cls is StaticArgumentLeaf:
            return self.add_constant(value.value)
        if id(value) in self._visited_refs_by_id:
            if (ref := self._visited_refs_by_id[id(value)]) is None:
                raise CannotFlattenError(f"a {cls.__name__} that contains itself")
            return ref
        if _jax.is_tree_node(cls):
            return self.visit_node(value, leaf_policy)
        if cls is jax.ShapeDtypeStruct:
            is_traced = self._allow_shape_structs
        else:
            is_traced = _should_trace_leaf(value, leaf_policy)
        if is_traced:
            return self.visit_leaf(value)
        ref = self._visited_refs_by_id[id(value)] = self.visit_object(value)
        return ref

    def visit_leaf(self, value: object) -> ValueRef:
        self.leaves.append(value)
        return len(self.leaves) - 1

    def visit_object(self, value: object) -> ValueRef:
        """Visit a value that is neither an array nor a pytree node."""
        return self.add_constant(value)

    def add_constant(self, value: object) -> ValueRef:
        return self.add_step(ConstantStep(value), value, _make_strict_key(value))

    def add_step(self, step: BuildStep, value: object, key: object = None) -> ValueRef:
        """Append `step`, which rebuilds `value`. Its equality `key` defaults to `step` itself."""
        self.steps.append(step)
        self.step_keys.append(step if key is None else key)
        self.step_values.append(value)
        return -len(self.steps)

    def visit_all(self, values: list[object], leaf_policy: LeafPolicy) -> Sequence[ValueRef]:
        """Visit each of `values`, with a fast path for arrays."""
        if self._reusable_leaf_refs:
            return [self.visit(value, leaf_policy) for value in values]
        non_array_types = {cls for cls in set(map(type, values)) if not is_array_type(cls)}
        leaves = self.leaves
        if not non_array_types:
            leaves += values
            return range(len(leaves) - len(values), len(leaves))
        refs = []
        for value in values:
            if type(value) in non_array_types:
                refs.append(self.visit(value, leaf_policy))
            else:
                refs.append(len(leaves))
                leaves.append(value)
        return refs

    def visit_node(self, value: Any, leaf_policy: LeafPolicy) -> ValueRef:
        cls = type(value)
        object_id = id(value)
        first_leaf_ref = len(self.leaves)
        self._visited_refs_by_id[object_id] = None
        self.copied_refs_by_id[object_id] = 0  # A placeholder that orders it before its children.
        if cls in _MAPPING_TYPES:
            keys = tuple(value)
            sorted_keys = sort_pytree_keys(cls, keys)
            sorted_refs = self.visit_all([value[key] for key in sorted_keys], leaf_policy)
            refs_by_key = dict(zip(sorted_keys, sorted_refs, strict=True))
            children = list(value.values())
            child_refs = tuple(map(refs_by_key.__getitem__, keys))
            has_factory = cls is collections.defaultdict
            aux_data: object = (value.default_factory, *keys) if has_factory else keys
            step_key = cls, _make_strict_key(aux_data), child_refs
            ref = self.add_step(NodeStep(cls, aux_data, child_refs), value, step_key)
        else:
            skips_modules = leaf_policy.numbers and not leaf_policy.numbers_in_modules
            if skips_modules and issubclass(cls, eqx.Module):
                leaf_policy = leaf_policy._replace(numbers=False)
            is_builtin = cls is list or graph.is_plain_tuple_type(cls)
            children, aux_data = (value, None) if is_builtin else _flatten_one_level(value)
            children = list(children)
            child_refs = tuple(self.visit_all(children, leaf_policy))
            ref = self.add_step(NodeStep(cls, aux_data, child_refs), value)
        self._visited_refs_by_id[object_id] = self.copied_refs_by_id[object_id] = ref
        if cls is tuple and guards.is_plain_data(value):
            # Python may share equal constant tuples, so their identity must not affect the graph.
            del self._visited_refs_by_id[object_id]
        elif cls is not dict and cls is not list and cls is not tuple and cls is not frozendict:
            self._check_round_trip(value, ref, aux_data, children, first_leaf_ref)
        return ref

    def _check_round_trip(
        self,
        value: object,
        ref: ValueRef,
        aux_data: object,
        children: list[object],
        first_leaf_ref: ValueRef,
    ) -> None:
        """Unflatten the node `value`, and defer a visit of any attributes that this drops."""
        contents = object_contents.read_contents(value)
        can_skip_attributes = not self.should_check_all_attributes
        if can_skip_attributes and round_trip_cache.is_round_trip_cached(value, contents):
            return
        rebuilt_contents = object_contents.read_contents(
            graph.unflatten_node(type(value), aux_data, children)
        )
        if can_skip_attributes and contents.is_same_as(rebuilt_contents):
            round_trip_cache.record_round_trip(value, contents)
            return
        leaf_refs = range(first_leaf_ref, len(self.leaves))
        self._deferred_tasks.append(
            functools.partial(
                self._visit_dropped_attributes, ref, contents, rebuilt_contents, leaf_refs
            )
        )

    def is_attribute_preserved(self, value: object, rebuilt_value: object) -> bool:
        """Return whether `rebuilt_value`, from a round trip, can replace the attribute `value`."""
        return value is rebuilt_value or (
            type(value) in _SCALAR_TYPES and guards.is_same_value(value, rebuilt_value)
        )

    def _visit_dropped_attributes(
        self,
        ref: ValueRef,
        contents: object_contents.ObjectContents,
        rebuilt_contents: object_contents.ObjectContents,
        leaf_refs: Sequence[ValueRef],
    ) -> None:
        """Add the steps that change the node `ref` from `rebuilt_contents` to `contents`."""
        rebuilt_attributes = rebuilt_contents.attributes
        has_dropped_items = not object_contents.are_identical(
            contents.items, rebuilt_contents.items
        )
        dropped_attributes = {
            name: value
            for name, value in contents.attributes.items()
            if not (
                self.is_attribute_preserved(value, rebuilt_attributes.get(name, _MISSING))
                or library_support.is_nnx_trace_state(value)
            )
        }
        if dropped_attributes or has_dropped_items:
            for leaf_ref in leaf_refs:
                self._reusable_leaf_refs.setdefault(id(self.leaves[leaf_ref]), []).append(leaf_ref)
        attribute_refs = []
        for name, value in dropped_attributes.items():
            if self._is_derived_attribute(value, rebuilt_attributes.get(name, _MISSING)):
                derived_ref = self.add_step(AttributeStep(ref, name), value)
                self._visited_refs_by_id[id(value)] = derived_ref
                self.copied_refs_by_id[id(value)] = derived_ref
            else:
                attribute_refs.append((name, self.visit(value, ARRAYS_ONLY_POLICY)))
        item_refs = None
        if has_dropped_items:
            item_refs = tuple(self.visit_all(contents.items, ARRAYS_ONLY_POLICY))
        self._reusable_leaf_refs.clear()
        step = WriteStep(ref, item_refs, tuple(contents.attributes), tuple(attribute_refs))
        has_same_names = contents.attributes.keys() == rebuilt_attributes.keys()
        if attribute_refs or has_dropped_items or not has_same_names:
            self.add_step(step, None)
        elif list(contents.attributes) != list(rebuilt_attributes):
            self.reorder_steps.append(step)

    def _is_derived_attribute(self, value: object, rebuilt_value: object) -> bool:
        """Return whether unflattening recomputes `value`, such as a table that `__init__` builds.

        If `value` were a constant, each instance would need its own trace. Lists and dictionaries
        are flattened instead, so that their mutations can be applied to the caller's objects.
        """
        if type(value) is list or type(value) in _MAPPING_TYPES or self.has_visited(value):
            return False
        return guards.are_equivalent(value, rebuilt_value)

    def has_visited(self, value: object) -> bool:
        return id(value) in self._visited_refs_by_id


@functools.lru_cache(maxsize=4096)
def is_array_type(cls: type) -> bool:
    return issubclass(cls, jax.Array | jax.core.Tracer)


def _should_trace_leaf(leaf: object, leaf_policy: LeafPolicy) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf_policy.numpy and leaf.dtype.kind not in "OSUMm"
    if not (leaf_policy.numbers if isinstance(leaf, _NUMBER_TYPES) else leaf_policy.numpy):
        return False
    try:
        jax.typeof(leaf)
    except TypeError:
        return False
    return True


def _make_strict_key(value: object) -> object:
    """Return a hashable key for `value` that distinguishes 1, 1.0 and True, and 0.0 and -0.0."""
    if type(value) in _EXACT_EQUALITY_TYPES:
        return type(value), value
    if type(value) is tuple and set(map(type, value)) <= {str}:
        return value
    if isinstance(value, tuple) or type(value) is frozenset:
        return type(value), *map(_make_strict_key, value)
    if type(value) is frozendict:  # `==` would also ignore the order of its items.
        return frozendict, *map(_make_strict_key, value.items())
    if isinstance(value, np.dtype) and (value.metadata or value.names):
        metadata_key = _make_strict_key(frozendict(value.metadata or {}))
        field_keys = (_make_strict_key(value[name]) for name in value.names or ())
        return np.dtype, value, metadata_key, *field_keys
    if isinstance(value, float | complex | np.inexact):
        return type(value), np.asarray(value).tobytes()
    try:
        hash(value)
    except TypeError:
        return id(value)  # The step keeps `value` alive, so its id is not reused.
    return type(value), value
