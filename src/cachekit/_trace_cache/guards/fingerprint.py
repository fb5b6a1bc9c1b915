"""Serializes a dependency graph into key components that are comparable across processes."""

import collections
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from cachekit import _jax
from cachekit._cache.diagnostics.redaction import get_non_repr_fields
from cachekit._cache.keys import compute_digest
from cachekit._code_origin import list_installed_distributions
from cachekit._trace_cache.guards import bytecode, origins
from cachekit._trace_cache.guards.dependency_graph import DependencyGraph, DependencyNode
from cachekit._trace_cache.guards.object_state import (
    UncacheableTraceError,
    format_plain_data,
    get_qualname,
    is_plain_data,
)
from cachekit._trace_cache.guards.trace_guard import TraceGuard

# Third-party code keys tables by `id`, which differs in each process.
_ADDRESS_RANGE = range(1 << 44, 1 << 48)
_MAX_ATTRIBUTES = 200


class Fingerprint:
    """The serialized graph of a `TraceGuard`, with the label, data and children of each object.

    Two processes with equal `key_components` have therefore built the same graph, with the same
    labels.
    """

    def __init__(self, guard: TraceGuard, extra_roots: Mapping[str, object]) -> None:
        """Serialize the graph of `guard`, which must be current, and that of `extra_roots`.

        Raises:
            UncacheableTraceError: A graph is incomplete or contains process-local state.
        """
        guard.import_lazy_user_modules()
        self.graph = guard.graph
        self.extra_graph = DependencyGraph(
            {**extra_roots, "library patches": origins.list_framework_patches()}
        )
        # The versions cover native code and lazy imports, which the graph cannot follow.
        self.key_components = {
            "library versions": _make_key_component(list_installed_distributions())
        }
        for graph in (self.graph, self.extra_graph):
            for location, lines in _GraphSerializer(graph).lines_by_location.items():
                name = f"{location} again" if location in self.key_components else location
                self.key_components[name] = _make_key_component(lines)

    def compute_attribute_digests(self) -> dict[str, dict[str, str]]:
        """Return, by key component, a digest of each plain user attribute, to explain a miss."""
        digests_by_location: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for node in self.graph.nodes:
            if node.library or node.attribute_prefix is not None:
                continue
            for name, value in list(node.state.attributes.items())[:_MAX_ATTRIBUTES]:
                if not is_plain_data(value):
                    continue
                digests = digests_by_location[node.location]
                if len(digests) < _MAX_ATTRIBUTES:
                    path = f"{get_qualname(node.state.cls).rpartition('.')[2]}.{name}"
                    text = digests.get(path, "") + format_plain_data(value)
                    digests[path] = compute_digest(text)[:6]
        return digests_by_location


def compute_graph_digest(graph: DependencyGraph) -> str:
    """Return the digest of `graph`. Raise `UncacheableTraceError` as `Fingerprint` does."""
    return compute_digest(ascii(sorted(_GraphSerializer(graph).lines_by_location.items())))[:32]


class _GraphSerializer:
    def __init__(self, graph: DependencyGraph) -> None:
        if graph.uncacheable_reason:
            raise UncacheableTraceError(graph.uncacheable_reason)
        self._labels = graph.labels
        self.lines_by_location: dict[str, list[str]] = collections.defaultdict(list)
        for location, value in graph.roots.items():
            self.lines_by_location[location].append(self._format_value(value))
        for node in graph.nodes:
            self._serialize_node(node)

    def _serialize_node(self, node: DependencyNode) -> None:
        state = node.state
        library = node.library
        if state.process_local_description and not library:
            raise UncacheableTraceError(
                f"{node.short_location} holds {state.process_local_description}"
            )
        if type(node.value) is np.ndarray and _jax.has_stale_conversion(node.value):
            raise UncacheableTraceError(
                f"{node.short_location} was changed in place, and JAX has a stale copy of it"
            )
        if state.process_local_description or state.opaque_description:
            tracer_type = jax.typeof(node.value) if isinstance(node.value, jax.core.Tracer) else ""
            self.lines_by_location[node.location].append(
                f"{node.label}={self._format_value(state.cls)}{tracer_type}"
            )
            return
        fields = [
            ascii(state.plain_data),
            _compute_content_digest(node.value),
            *(linked.label for linked in node.linked_nodes),
        ]
        fields += [self._format_value(child, library) for child in (state.cls, *state.items)]
        is_user_class = node.attribute_prefix and issubclass(state.cls, type)
        secret_fields = get_non_repr_fields(node.value) if is_user_class else ()
        for name, value in state.attributes.items():
            fields.append(self._format_value(name, library))
            if node.attribute_prefix is None:
                fields.append(self._format_value(value, library))
            else:
                text = self._format_value(value)
                if name in secret_fields:
                    # The prefix makes `_make_key_component` hash even a numeric default.
                    text = f"hidden {text}"
                self.lines_by_location[f"value {node.attribute_prefix}{name}"].append(text)
        # The variables of a user module already have one line each.
        if node.attribute_prefix is None or not node.is_module_variables:
            self.lines_by_location[node.location].append(f"{node.label}={','.join(fields)}")

    def _format_value(self, value: object, library: str = "") -> str:
        if type(value) is str or value is None:  # Fast path for the most common types.
            return ascii(value)
        if label := self._labels.get(id(value)):
            return label
        if not is_plain_data(value):
            return "unread"
        if library and type(value) is tuple:
            return f"({','.join(self._format_value(item, library) for item in value)})"
        if library and type(value) is int and value in _ADDRESS_RANGE:
            return "id"
        return format_plain_data(value)


def _compute_content_digest(value: Any) -> str:
    """Hash the bytecode or the elements of `value`, which its state omits or only checksums."""
    cls = type(value)
    if cls is types.CodeType:
        return bytecode.compute_code_digest(value)
    if issubclass(cls, jax.Array):
        with jax.ensure_compile_time_eval():
            data = value if isinstance(value.dtype, np.dtype) else jax.random.key_data(value)
        return f"{jax.typeof(value)!r} {_compute_content_digest(_jax.to_numpy(data))}"
    if issubclass(cls, np.ndarray):
        array = np.ndarray.view(value, np.ndarray)
        if not array.dtype.hasobject:
            return compute_digest(array.ravel().view(np.uint8).data)
    return ""


def _make_key_component(lines: list[str]) -> str:
    """Return a digest of `lines`, which may contain secrets. A short number stays readable."""
    text = "\n".join(lines)
    is_number = text in ("True", "False", "None") or text.lstrip("-")[:1].isdigit()
    return text if is_number and len(lines) == 1 and len(text) < 30 else compute_digest(text)[:32]
