"""Flattens a function's result and its mutations of its arguments.

The function is traced on a copy of its arguments. Each object of the copy whose contents differ
afterwards gives an `ArgumentMutation`, which each call applies to the caller's own object. Contents
are read directly, so an argument need not be flattenable after the call. The arrays in the result
and in the mutations are the outputs of the program.

Every other object in them falls into one of four cases, which decides what a call returns:
- An object of the copy becomes the corresponding object of the caller's arguments.
- An object that existed before the trace is returned itself.
- An immutable object is returned itself too, because an equal one would be indistinguishable.
- Any other object was created by the function, and is created again for each call.
"""

import collections
import enum
import functools
import types
from collections.abc import Container, Sequence
from string.templatelib import Interpolation, Template
from typing import Any, NamedTuple, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr

from cachekit._api.marshalling import graph
from cachekit._api.marshalling.arguments import StaticSignature
from cachekit._api.marshalling.flattening import (
    ARRAYS_ONLY_POLICY,
    CannotFlattenError,
    GraphFlattener,
    LeafPolicy,
)
from cachekit._api.marshalling.graph import (
    ArgumentStep,
    AttributeStep,
    GraphDef,
    NodeStep,
    ValueRef,
    ValueTable,
    WriteStep,
)
from cachekit._cache.diagnostics.argument_trees import sort_pytree_keys
from cachekit._code_origin import is_user_file
from cachekit._trace_cache import guards
from cachekit._trace_cache.guards import object_contents

_IMMUTABLE_TYPES = (
    *(type, types.ModuleType, enum.Enum, slice, sentinel, np.ufunc, Jaxpr),
    *(ParamSpec, TypeAliasType, TypeVar, TypeVarTuple),
)


class ArgumentMutation(NamedTuple):
    """A mutation of one argument object. It is a `WriteStep` with values instead of refs."""

    target: ValueRef
    items: list[object] | None
    attribute_order: tuple[str, ...]
    attributes: dict[str, object]

    def apply(self, argument_table: ValueTable) -> None:
        graph.update_object(
            argument_table[self.target], self.items, self.attribute_order, self.attributes
        )


class ArgumentsCopy:
    """The copy of the arguments that a function is traced on, with its initial contents."""

    def __init__(self, signature: StaticSignature, leaves: Sequence[jax.Array]) -> None:
        self.signature = signature
        self.table = signature.graphdef.build_table(leaves, [])
        self.refs_by_id = {
            id(self.table[ref]): ref for ref in [*range(len(leaves)), *signature.copied_refs]
        }
        """The ref of each object that exists only in the copy, which excludes the constants."""
        derived_refs = [
            ref
            for ref in signature.copied_refs
            if isinstance(signature.graphdef.steps[~ref], AttributeStep)
        ]
        derived_values = [self.table[ref] for ref in derived_refs]
        self._derived_guard = guards.TraceGuard({"": derived_values}) if derived_values else None
        self.initial_contents = {
            ref: object_contents.read_contents(self.table[ref])
            for ref in signature.copied_refs
            if ref not in derived_refs
        }

    @property
    def arguments(self) -> tuple[object, tuple[object, ...], dict[str, object]]:
        """The tuple `(callable_pytree or None, args, kwargs)`."""
        return self.table[self.signature.graphdef.root]

    def has_mutated_derived_attribute(self) -> bool:
        """Return whether a value that unflattening computed, and no step describes, has changed."""
        return self._derived_guard is not None and self._derived_guard.find_change() is not None

    def list_mutations(self) -> list[ArgumentMutation]:
        mutations = []
        for ref, old in self.initial_contents.items():
            new = object_contents.read_contents(self.table[ref])
            if old.is_same_as(new):
                continue
            items = None if object_contents.are_identical(old.items, new.items) else new.items
            attributes = {
                name: value
                for name, value in new.attributes.items()
                if name not in old.attributes or old.attributes[name] is not value
            }
            mutations.append(ArgumentMutation(ref, items, tuple(new.attributes), attributes))
        return mutations


class FlatOutputs(NamedTuple):
    leaves: list[object]
    graphdef: GraphDef
    shared_values: list[object]
    """The values that `graphdef` returns uncopied, although the trace may have created them."""
    rebuilt_ids: set[int]
    """The id of each object that the trace created, and that `graphdef` creates for each call."""


def flatten_outputs(
    result: object,
    mutations: Sequence[ArgumentMutation],
    arguments_copy: ArgumentsCopy,
    preexisting_ids: Container[int],
    leaf_policy: LeafPolicy,
) -> FlatOutputs:
    """Flatten `result` and `mutations`. `preexisting_ids` are the objects that predate the trace.

    Raises:
        CannotFlattenError: If they contain a value that cannot be rebuilt for each call.
    """
    flattener = _ResultFlattener(
        arguments_copy, preexisting_ids, should_output_argument_leaves=not mutations
    )
    root = flattener.visit(result, leaf_policy)
    flattener.should_forward_leaves = True
    write_steps = [flattener.visit_mutation(mutation, leaf_policy) for mutation in mutations]
    flattener.run_deferred_tasks()
    # The mutations come last, so that all other steps read the unmodified arguments.
    steps = (*flattener.steps, *flattener.reorder_steps, *write_steps)
    shared_values = [
        step.aux_data if isinstance(step, NodeStep) else step[0] for step in flattener.steps
    ]
    return FlatOutputs(
        flattener.leaves, GraphDef(steps, root), shared_values, set(flattener.copied_refs_by_id)
    )


class _ResultFlattener(GraphFlattener):
    should_check_all_attributes = True

    def __init__(
        self,
        arguments_copy: ArgumentsCopy,
        preexisting_ids: Container[int],
        should_output_argument_leaves: bool,
    ) -> None:
        super().__init__()
        self._arguments_copy = arguments_copy
        self._preexisting_ids = preexisting_ids
        self._should_output_argument_leaves = should_output_argument_leaves
        self.should_forward_leaves = arguments_copy.signature.leaf_policy == ARRAYS_ONLY_POLICY
        """Whether a returned argument leaf becomes the caller's own object, and not an output."""
        self._argument_refs_by_id: dict[int, ValueRef] = {}
        for ref in range(-len(arguments_copy.signature.graphdef.steps), 0):
            value = arguments_copy.table[ref]
            is_known = id(value) in arguments_copy.refs_by_id or id(value) in preexisting_ids
            if is_known and not guards.is_plain_data(value):
                self._argument_refs_by_id[id(value)] = ref
        self._argument_attributes_by_id = {
            id(value): (ref, name)
            for ref, contents in arguments_copy.initial_contents.items()
            for name, value in contents.attributes.items()
            if not (guards.is_plain_data(value) or isinstance(value, jax.Array))
        }
        self._enclosing_type: type | None = None
        """The class of the non-pytree object whose contents are being visited."""

    def visit_all(self, values: list[object], leaf_policy: LeafPolicy) -> Sequence[ValueRef]:
        return [self.visit(value, leaf_policy) for value in values]

    def visit_leaf(self, value: object) -> ValueRef:
        is_tracer = isinstance(value, jax.core.Tracer)
        if isinstance(value, jax.Array) and not is_tracer and id(value) in self._preexisting_ids:
            return self.add_constant(value)  # It stays concrete, so the caller can branch on it.
        if self._enclosing_type:
            raise CannotFlattenError(
                f"arrays inside a {self._enclosing_type.__name__}, which is not a pytree"
            )
        if self.should_forward_leaves and id(value) in self._arguments_copy.refs_by_id:
            return self._add_argument_ref(self._arguments_copy.refs_by_id[id(value)])
        return super().visit_leaf(value)

    def visit_node(self, value: object, leaf_policy: LeafPolicy) -> ValueRef:
        ref = self._find_preexisting_ref(value)
        return super().visit_node(value, leaf_policy) if ref is None else ref

    def visit_object(self, value: Any) -> ValueRef:
        if (ref := self._find_preexisting_ref(value)) is not None:
            return ref
        if _is_immutable(value):
            return self.add_constant(value)
        cls = type(value)
        if (
            cls is np.ndarray
            and not value.dtype.hasobject
            and id(value.base) not in self._preexisting_ids
        ):
            ref = self.add_step(NodeStep(cls, value, ()), value)
        elif object_contents.can_create_empty(cls):
            maxlen = value.maxlen if isinstance(value, collections.deque) else None
            ref = self.add_step(NodeStep(cls, maxlen, ()), value)
            self._deferred_tasks.append(functools.partial(self._visit_contents, ref, value))
        else:
            raise CannotFlattenError(f"a {cls.__name__} that cannot be rebuilt for each call")
        self.copied_refs_by_id[id(value)] = ref
        return ref

    def _find_preexisting_ref(self, value: object) -> ValueRef | None:
        """Add a step for `value` if it is in the arguments or predates the trace."""
        if id(value) in self._argument_refs_by_id:
            return self._add_argument_ref(self._argument_refs_by_id[id(value)])
        if id(value) in self._argument_attributes_by_id:
            argument_ref, name = self._argument_attributes_by_id[id(value)]
            owner_ref = self.add_step(ArgumentStep(argument_ref), None)
            return self.add_step(AttributeStep(owner_ref, name), value)
        if id(value) in self._preexisting_ids and not guards.is_plain_data(value):
            return self.add_constant(value)
        return None

    def _add_argument_ref(self, ref: ValueRef) -> ValueRef:
        if self._should_output_argument_leaves:
            # These outputs are forwarded inputs, and do not cross the boundary. They only record
            # that the function returns the argument, which identifies it as loop-carried state.
            leaf_refs = self._arguments_copy.signature.graphdef.iter_leaf_refs(ref)
            self.leaves += [self._arguments_copy.table[leaf_ref] for leaf_ref in leaf_refs]
        return self.add_step(ArgumentStep(ref), None)

    def _visit_contents(self, ref: ValueRef, value: object) -> None:
        contents = object_contents.read_contents(value)
        self._enclosing_type = type(value)
        item_refs = tuple(self.visit(item, ARRAYS_ONLY_POLICY) for item in contents.items)
        attribute_refs = tuple(
            (name, self.visit(attribute, ARRAYS_ONLY_POLICY))
            for name, attribute in contents.attributes.items()
        )
        self._enclosing_type = None
        self.add_step(WriteStep(ref, item_refs, tuple(contents.attributes), attribute_refs), None)

    def has_visited(self, value: object) -> bool:
        return (
            super().has_visited(value)
            or id(value) in self._argument_refs_by_id
            or id(value) in self._argument_attributes_by_id
            or id(value) in self._preexisting_ids
        )

    def is_attribute_preserved(self, value: object, rebuilt_value: object) -> bool:
        """Reject a new list, dict or set in a pytree's static data, which all calls would share."""
        is_new_container = type(value) in (list, dict, set) and not self.has_visited(value)
        return not is_new_container and super().is_attribute_preserved(value, rebuilt_value)

    def visit_mutation(self, mutation: ArgumentMutation, leaf_policy: LeafPolicy) -> WriteStep:
        def visit_stored_value(value: object) -> ValueRef:
            # A Python number that the function stores in an argument stays a Python number.
            is_plain_data = guards.is_plain_data(value)
            return self.visit(value, ARRAYS_ONLY_POLICY if is_plain_data else leaf_policy)

        target = self._arguments_copy.table[mutation.target]
        item_refs = None
        if mutation.items is not None and isinstance(target, dict):
            # The items of a dictionary are its keys followed by its values. The values are visited
            # in pytree order for the original keys, and then in insertion order for the new keys.
            old_items = self._arguments_copy.initial_contents[mutation.target].items
            old_keys = old_items[: len(old_items) // 2]
            size = len(mutation.items) // 2
            new_dict = dict(zip(mutation.items[:size], mutation.items[size:], strict=True))
            ordered_keys = dict.fromkeys([*sort_pytree_keys(type(target), old_keys), *new_dict])
            value_refs = {
                key: visit_stored_value(new_dict[key]) for key in ordered_keys if key in new_dict
            }
            item_refs = (
                *(self.visit(key, ARRAYS_ONLY_POLICY) for key in new_dict),
                *(value_refs[key] for key in new_dict),
            )
        elif mutation.items is not None:
            item_refs = tuple(map(visit_stored_value, mutation.items))
        attribute_refs = tuple(
            (name, visit_stored_value(value)) for name, value in mutation.attributes.items()
        )
        target_ref = self.add_step(ArgumentStep(mutation.target), None)
        return WriteStep(target_ref, item_refs, mutation.attribute_order, attribute_refs)


def _is_immutable(value: Any) -> bool:
    """Return whether `value` cannot change. A class that hashes by value is assumed immutable."""
    cls = type(value)
    if cls is types.FunctionType:
        return not (value.__closure__ and is_user_file(value.__code__.co_filename))
    if cls is types.MethodType:
        return _is_immutable(value.__self__)
    if cls is Template:
        return all(map(_is_immutable, value.interpolations))
    if cls is Interpolation:
        return not isinstance(value.value, jax.Array) and _is_immutable(value.value)
    if guards.is_plain_data(value) or issubclass(cls, _IMMUTABLE_TYPES) or is_jax_type(cls):
        return True
    try:
        hash(value)
    except TypeError:
        return False
    return cls.__hash__ is not object.__hash__


def is_jax_type(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in ("jax", "jaxlib")
