"""The guard that proves that nothing a function can read has changed within this process."""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax

from cachekit import _jax
from cachekit._errors import CachekitError
from cachekit._trace_cache.guards import external_inputs, lazy_imports, origins, recording
from cachekit._trace_cache.guards.dependency_graph import DependencyGraph, DependencyNode
from cachekit._trace_cache.guards.external_inputs import ExternalInput
from cachekit._trace_cache.guards.file_dependencies import list_file_versions
from cachekit._trace_cache.guards.object_state import ObjectState
from cachekit._trace_cache.guards.read_set import ReadSet, describe_untracked_code


class TraceGuard:
    """Tracks the dependency graph of `roots`, and what the traces of the function actually read."""

    def __init__(self, roots: Mapping[str, object], depends_on: Sequence[object] = ()) -> None:
        self._roots = roots
        self._has_depends_on = bool(depends_on)
        self._file_versions = {id(item): (item, list_file_versions([item])) for item in depends_on}
        self._inputs: dict[ExternalInput, str] = {}
        self._variables: dict[str, set[str]] = {}
        self._uncacheable_reason: str | None = None
        self._user_code_ids: set[int] = set()
        self._capture_state()
        self._deferred_recording = recording.record_deferred_reads(self._user_code_ids)

    def _capture_state(self) -> None:
        self.graph = DependencyGraph(self._roots)
        self._user_code_ids |= self.graph.user_code_ids
        self._graphs: list[DependencyGraph] = []
        self._nodes: list[DependencyNode] = []
        self._add_graph(self.graph)
        self._nodes += [
            _make_process_state_node("os.environ", _read_environment),
            _make_process_state_node("a JAX setting", _read_jax_settings),
            _make_process_state_node("the command line", lambda _: ObjectState(items=[*sys.argv])),
        ]
        if self._variables:
            self._add_graph(self.graph.build_extension(self._variables))

    def _add_graph(self, graph: DependencyGraph) -> None:
        self._graphs.append(graph)
        self._nodes += [node for node in graph.nodes if node.can_change]

    def import_lazy_user_modules(self) -> None:
        """Resolve the lazy imports of user modules in the graph, and rebuild the graph."""
        attempted_paths: set[tuple[str, ...]] = set()
        while True:
            pending = {
                path: importer
                for path, importer in self._iter_lazy_imports()
                if path not in attempted_paths
            }
            attempted_paths.update(pending)
            importers = [
                importer
                for path, importer in pending.items()
                if lazy_imports.is_user_module(path[0])
            ]
            if not importers:
                return
            for run_import in importers:
                # A trace that uses the name repeats a failed import, and raises the error itself.
                with contextlib.suppress(Exception), jax.core.eval_context():
                    run_import()
            self._capture_state()

    def _iter_lazy_imports(self) -> Iterator[tuple[tuple[str, ...], Callable[[], object]]]:
        """Yield the target path of each unresolved import, and a function that resolves it."""
        for node in self.graph.nodes:
            if type(node.value) is types.LazyImportType and not node.library:
                yield lazy_imports.get_target_path(node.value), node.value.resolve
        for name in sorted(self.graph.lazy_submodules):
            yield (name,), functools.partial(importlib.import_module, name)

    @property
    def uncacheable_reason(self) -> str | None:
        """Why this guard could miss a change, or `None`."""
        reasons = (
            *(graph.uncacheable_reason for graph in self._graphs),
            self._uncacheable_reason,
            self._deferred_recording.uncacheable_reason,
        )
        return next(filter(None, reasons), None)

    def find_change(self) -> str | None:
        """Return the location of a change since the state was captured, or `None`.

        If nothing has changed, the enclosing traces inherit the recorded reads of this guard.
        """
        if node := next((node for node in self._nodes if node.has_changed()), None):
            return node.get_change_location()
        for item, versions in list(self._file_versions.values()):
            if versions != list_file_versions([item]):
                return "a file of depends_on"
        inputs = self._deferred_recording.inputs | self._inputs
        if changed_input := external_inputs.find_changed_input(inputs):
            return str(changed_input)
        recording.record_trace_reuse(inputs, self._variables)
        return None

    def add_reads(
        self, inputs: Mapping[ExternalInput, str], variables: Mapping[str, Iterable[str]]
    ) -> None:
        """Track the `inputs` and `variables` that a trace read, possibly in another process."""
        recording.record_trace_reuse(inputs, variables)
        self._inputs = {**inputs, **self._inputs}
        new_variables = {}
        for module, names in variables.items():
            if new_names := set(names) - self._variables.get(module, set()):
                new_variables[module] = new_names
        if new_variables:
            self._variables |= {
                module: self._variables.get(module, set()) | names
                for module, names in new_variables.items()
            }
            self._add_graph(self.graph.build_extension(new_variables))

    @contextlib.contextmanager
    def track_trace(self) -> Iterator[None]:
        """Record the reads of the trace that runs in the block.

        If the guard was current and the trace only filled caches, capture the state again. Any
        other mutation by the trace counts as a change, since a second trace could give a different
        result.
        """
        was_current = not any(node.has_changed() for node in self._nodes)
        with recording.record_reads() as trace_recording:
            yield
        read_set = ReadSet.from_recording(trace_recording, self.graph, self._has_depends_on)
        changed_nodes = [node for node in self._nodes if node.has_changed()]
        if (
            was_current
            and changed_nodes
            and all(map(DependencyNode.has_only_filled_caches, changed_nodes))
        ):
            old_graphs = self._graphs
            self._capture_state()
        else:
            old_graphs = []
        self.add_reads(read_set.inputs, read_set.variables)
        if describe_untracked_code(read_set.untracked_code, *old_graphs, *self._graphs):
            self._add_graph(DependencyGraph({"library patches": origins.list_framework_patches()}))
        untracked_reason = describe_untracked_code(
            read_set.untracked_code, *old_graphs, *self._graphs
        )
        self._uncacheable_reason = (
            self._uncacheable_reason or read_set.uncacheable_reason or untracked_reason
        )
        try:  # Track the `depends_on` files of nested subfunctions.
            nested_versions = {
                id(item): (item, list_file_versions([item]))
                for _, item in trace_recording.dependencies
            }
            self._file_versions = nested_versions | self._file_versions
        except CachekitError as error:
            self._uncacheable_reason = str(error)


def _make_process_state_node(location: str, read: Callable[[None], ObjectState]) -> DependencyNode:
    return DependencyNode(None, read, read(None), "", location, may_grow=True)


def _read_environment(_: None) -> ObjectState:
    return ObjectState(attributes=os.environ._data.copy())  # type: ignore[attr-defined]


def _read_jax_settings(_: None) -> ObjectState:
    return ObjectState(attributes=_jax.get_non_trace_settings())
