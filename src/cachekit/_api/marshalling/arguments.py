"""Flattens the arguments of a call into arrays and a static signature."""

import collections
import contextlib
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from cachekit import _jax
from cachekit._api.marshalling.flattening import (
    ARRAYS_ONLY_POLICY,
    CannotFlattenError,
    GraphFlattener,
    LeafPolicy,
)
from cachekit._api.marshalling.graph import BuildStep, GraphDef, NodeStep, ValueRef, ValueTable
from cachekit._cache.diagnostics import argument_trees
from cachekit._reasons import FallbackError, FallbackKind, Reason
from cachekit._trace_cache import guards


class CannotSplitError(FallbackError):
    """The call cannot be split, so the plain function must be called."""


@dataclass(frozen=True, eq=False)
class StaticSignature:
    """A call without its arrays. Calls of one subfunction with equal signatures share a trace.

    If the callable is a pytree, or a method of one, its arrays are read on each call and are the
    first leaves. The trace closes over them, so the program is the same as if they were constants.
    """

    fun: Callable[..., object]
    graphdef: GraphDef
    """Builds the tuple `(callable_pytree or None, args, kwargs)`."""
    callable_leaf_count: int
    """The number of leaves that belong to the callable."""
    copied_refs: tuple[ValueRef, ...]
    """The refs of the objects that `graphdef` creates. Each comes before its children."""
    leaf_policy: LeafPolicy
    step_keys: list[object]
    """The equality key of each step, apart from `reorder_steps`."""

    def __hash__(self) -> int:
        hashable_keys = (key for key in self.step_keys if type(key) is not NodeStep)
        return hash((len(self.step_keys), self.callable_leaf_count, *hashable_keys))

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, StaticSignature) and self.step_keys == other.step_keys
        except Exception:  # For example, the static data of a pytree holds arrays.
            return False

    @property
    def reorder_steps(self) -> tuple[BuildStep, ...]:
        """The steps that only reorder attributes. `==` ignores them, because NNX reorders often."""
        return self.graphdef.steps[len(self.step_keys) :]

    @property
    def unbound_method(self) -> Any:
        return self.fun.__func__ if isinstance(self.fun, types.MethodType) else None

    def rebuild_callable(self, callable_pytree: Any) -> Callable[..., object]:
        """Return the equivalent of `fun` for `callable_pytree`, a copy of its pytree."""
        if not self.callable_leaf_count:
            return self.fun
        if self.unbound_method:
            return types.MethodType(self.unbound_method, callable_pytree)
        return callable_pytree

    def get_guard_roots(self) -> dict[str, object]:
        """Return the roots of the call's dependency graph, by label."""
        function = self.unbound_method if self.callable_leaf_count else self.fun
        return {"code of the function": function, "arguments": self.graphdef.to_data()}

    def is_equivalent_to(self, other: StaticSignature) -> bool:
        """Compare with an equal signature more strictly than `==`, for which 1 equals 1.0."""
        return guards.are_equivalent(
            self.graphdef.steps[: len(self.step_keys)], other.graphdef.steps[: len(other.step_keys)]
        )

    def describe_arguments(self, leaves: Sequence[jax.Array]) -> tuple[dict[str, str], list[str]]:
        """Return a description of each argument leaf by path, and the path of each traced leaf."""
        return argument_trees.describe_leaves(
            self._list_leaves_with_paths(leaves), leaves[self.callable_leaf_count :]
        )

    def get_static_values_by_path(self, leaves: Sequence[jax.Array]) -> dict[str, object]:
        return argument_trees.filter_static_leaves(self._list_leaves_with_paths(leaves))

    def _list_leaves_with_paths(self, leaves: Sequence[jax.Array]) -> list[tuple[str, object]]:
        leaves_with_paths: list[tuple[str, object]] = []
        with contextlib.suppress(Exception):  # This runs user code, which can raise anything.
            _, args, kwargs = self.graphdef.build_value(leaves, [])
            arguments_by_name = argument_trees.bind_argument_names(self.fun, args, kwargs)
            leaves_with_paths.extend(argument_trees.iter_argument_leaves(arguments_by_name))
        return leaves_with_paths


class FlatArguments(NamedTuple):
    """The flattened arguments of one call. `leaves` and `table` hold the caller's own objects."""

    signature: StaticSignature
    leaves: list[Any]
    table: ValueTable
    copied_refs_by_id: dict[int, ValueRef]
    """The ref of each object that the signature's `GraphDef` copies, by the object's id."""

    @classmethod
    def from_call(
        cls,
        fun: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        leaf_policy: LeafPolicy,
        *,
        should_flatten_callable: bool,
        allow_shape_structs: bool,
    ) -> FlatArguments:
        """Flatten `args` and `kwargs`, and `fun` too if it is a pytree and that is requested.

        Raises:
            CannotSplitError: If the arguments cannot be flattened.
        """
        callable_pytree = fun.__self__ if isinstance(fun, types.MethodType) else fun
        flattener = GraphFlattener(allow_shape_structs)
        callable_leaf_count = 0
        if should_flatten_callable and _jax.is_tree_node(type(callable_pytree)):
            with contextlib.suppress(Exception):  # A plain call would not have flattened `fun`.
                callable_ref = flattener.flatten(callable_pytree, ARRAYS_ONLY_POLICY)
                callable_leaf_count = len(flattener.leaves)
        if not callable_leaf_count:
            flattener = GraphFlattener(allow_shape_structs)
            callable_ref = flattener.add_constant(None)
        try:
            args_ref = flattener.visit(args, leaf_policy)
            kwargs_ref = flattener.visit(kwargs, leaf_policy)
            root = flattener.add_step(
                NodeStep(tuple, None, (callable_ref, args_ref, kwargs_ref)),
                (callable_pytree if callable_leaf_count else None, args, kwargs),
            )
            flattener.run_deferred_tasks()
        except CannotFlattenError as error:
            detail = f"its arguments contain {error}."
            raise CannotSplitError(Reason(FallbackKind.UNSUPPORTED_ARGUMENT, detail)) from error
        except Exception as error:
            detail = f"flattening its arguments raises {summarize_error(error)}."
            raise CannotSplitError(Reason(FallbackKind.UNSUPPORTED_ARGUMENT, detail)) from error
        signature = StaticSignature(
            fun,
            GraphDef((*flattener.steps, *flattener.reorder_steps), root),
            callable_leaf_count,
            tuple(flattener.copied_refs_by_id.values()),
            leaf_policy,
            flattener.step_keys,
        )
        table = [*flattener.leaves, *flattener.step_values[::-1]]
        return cls(signature, flattener.leaves, table, flattener.copied_refs_by_id)

    def check_aliases(
        self, mutated_refs: Iterable[ValueRef], dependency_graph: guards.DependencyGraph
    ) -> None:
        """Raise `CannotSplitError` if the function could observe that it runs on a copy.

        That requires an alias of an original argument in `dependency_graph`. The function must also
        mutate the original or the copy, or compare their identities.
        """
        for ref in mutated_refs:
            value = self.table[ref]
            if id(value) in dependency_graph.labels:
                raise self.make_mutation_error(value, "which it can also reach by another name")
            if reason := dependency_graph.uncacheable_reason:
                raise self.make_mutation_error(
                    value, f"and may reach that by another name, as {reason}"
                )
        for object_id in self.copied_refs_by_id.keys() & dependency_graph.labels.keys():
            value = self.table[self.copied_refs_by_id[object_id]]
            if guards.may_observe_identity(dependency_graph, value):
                path = self.find_path(value) or "an argument"
                detail = f"it can reach {path} by another name too, and may compare their identity."
                raise CannotSplitError(Reason(FallbackKind.ARGUMENT_ALIASING, detail))

    def make_mutation_error(self, value: object, explanation: str) -> CannotSplitError:
        path = self.find_path(value) or "an argument"
        detail = f"it changes {path} in place, {explanation}. Return the new value instead."
        return CannotSplitError(Reason(FallbackKind.ARGUMENT_MUTATION, detail))

    def find_path(self, value: object) -> str | None:
        """Return the shortest path to `value` in the arguments, such as `state['q']`."""
        callable_pytree, args, kwargs = self.table[self.signature.graphdef.root]
        arguments_by_name = argument_trees.bind_argument_names(self.signature.fun, args, kwargs)
        queue = collections.deque([("self", callable_pytree), *arguments_by_name.items()])
        with contextlib.suppress(Exception):  # This runs user code, which can raise anything.
            while queue:
                path, node = queue.popleft()
                unwrapped = node.value if type(node) is argument_trees.StaticArgumentLeaf else node
                if unwrapped is value:
                    return path
                if _jax.is_tree_node(type(node)):
                    keyed_children, _ = argument_trees.flatten_one_level(node)
                    for key, child in keyed_children:
                        queue.append((path + jax.tree_util.keystr((key,)), child))
        return None


def summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
