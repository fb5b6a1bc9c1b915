"""Finds the tracers that leaked from a trace into Python objects, and replaces them with values.

A function may pass a value to its caller through a side effect: a list, a library's handlers, or an
object that is not a pytree. Such a call is inlined. Calling the function again would repeat its
side effects, and not all of them can be rolled back. The traced jaxpr is therefore evaluated in the
caller, and each object that holds a tracer is patched in place.
"""

import collections
import gc
import types
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from cachekit import _jax
from cachekit._api import library_support
from cachekit._api.marshalling.graph import ValueTable
from cachekit._api.marshalling.results import is_jax_type
from cachekit._trace_cache import guards
from cachekit._trace_cache.guards import object_contents

_TERMINAL_TYPES = (
    type,
    types.ModuleType,
    types.CodeType,
    types.FrameType,
    jax.Array,
    jax.core.Tracer,
)


class LeakTracker:
    """Collects the objects that a trace created, and the leaked values among them."""

    def __init__(
        self, trace: object, copied_refs_by_id: Mapping[int, int], preexisting_ids: Container[int]
    ) -> None:
        """`copied_refs_by_id` has the ref of each object in the copied arguments."""
        self._trace = trace
        self._copied_refs_by_id = copied_refs_by_id
        self._preexisting_ids = preexisting_ids
        self.new_objects_by_id: dict[int, object] = {}
        self.tracers: list[object] = []
        self._leaked_values: list[object] = []
        """The tracers, copied arguments and NNX trace states. None may outlive the trace."""
        self._referrers: dict[int, list[object]] = collections.defaultdict(list)

    def scan_for_leaks(self, root: object, children: Iterable[object]) -> bool:
        """Traverse `children` of `root`, and return whether they reach a new leaked value."""
        previous_count = len(self._leaked_values)
        stack = [(root, child) for child in children]
        while stack:
            referrer, value = stack.pop()
            if guards.is_plain_data(value):
                continue
            self._referrers[id(value)].append(referrer)
            if id(value) in self.new_objects_by_id or id(value) in self._preexisting_ids:
                continue
            self.new_objects_by_id[id(value)] = value
            if id(value) in self._copied_refs_by_id or library_support.is_nnx_trace_state(value):
                self._leaked_values.append(value)
            elif _jax.find_tracer_trace(value) is self._trace:
                self._leaked_values.append(value)
                self.tracers.append(value)
            else:
                stack += ((value, child) for child in _list_referents(value))
        return not all(
            map(library_support.is_nnx_trace_state, self._leaked_values[previous_count:])
        )

    def find_unpatchable_type(self) -> type | None:
        """Return the class of an object whose leaked value cannot be replaced, if there is one."""
        for referrer, value in self._iter_replacement_sites():
            children: Iterable[object]
            if isinstance(referrer, tuple):
                children = referrer
            else:
                children = object_contents.read_contents(referrer).list_children()
            if not any(child is value for child in children):
                return type(referrer)
        return None

    def _iter_replacement_sites(self) -> Iterator[tuple[object, object]]:
        """Yield `(referrer, value)` for each value to replace, and each tuple that contains one."""
        queue = list(self._leaked_values)
        queued_ids = set(map(id, queue))
        for value in queue:
            for referrer in self._referrers[id(value)]:
                yield referrer, value
                if isinstance(referrer, tuple) and id(referrer) not in queued_ids:
                    queued_ids.add(id(referrer))
                    queue.append(referrer)

    def replace_tracers(self, values: Sequence[jax.Array], argument_table: ValueTable) -> None:
        """Replace `tracers` with `values`, and copied arguments with the caller's originals."""
        replacements: dict[int, object] = dict(zip(map(id, self.tracers), values, strict=True))
        for value in self._leaked_values:
            if id(value) in self._copied_refs_by_id:
                replacements[id(value)] = argument_table[self._copied_refs_by_id[id(value)]]
            elif library_support.is_nnx_trace_state(value):
                replacements[id(value)] = type(value)()
        referrers = {id(referrer): referrer for referrer, _ in self._iter_replacement_sites()}

        def get_replacement(value: object) -> object:
            if (
                id(value) not in replacements
                and id(value) in referrers
                and isinstance(value, tuple)
            ):
                replacements[id(value)] = tuple.__new__(type(value), map(get_replacement, value))
            return replacements.get(id(value), value)

        for referrer in referrers.values():
            if not isinstance(referrer, tuple):
                items, attributes = object_contents.read_contents(referrer)
                attributes = {name: get_replacement(value) for name, value in attributes.items()}
                items = list(map(get_replacement, items))
                object_contents.write_contents(
                    referrer, object_contents.ObjectContents(items, attributes)
                )


def _list_referents(value: Any) -> list[object]:
    cls = type(value)
    if issubclass(cls, _TERMINAL_TYPES):
        return []
    if cls is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if (unwrapped := _jax.unwrap_jit(value)) is not value:
        return [unwrapped]
    # A jaxpr, such as one in a library's cache, legitimately holds the tracers that it closed over.
    is_jax_internal = is_jax_type(cls) and not callable(value) and not _jax.is_tree_node(cls)
    return [] if is_jax_internal else gc.get_referents(value)
