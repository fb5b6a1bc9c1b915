"""The dependencies of a stored trace beyond its fingerprint, which a later process validates."""

import sys
from dataclasses import dataclass, replace

from cachekit._trace_cache.guards.external_inputs import ExternalInput
from cachekit._trace_cache.guards.fingerprint import Fingerprint, compute_graph_digest
from cachekit._trace_cache.guards.object_state import UncacheableTraceError
from cachekit._trace_cache.guards.read_set import ReadSet, describe_untracked_code
from cachekit._trace_cache.guards.recording import Recording
from cachekit._trace_cache.guards.references import ObjectReference, iter_third_party_references


@dataclass(frozen=True)
class RecordedDependencies:
    """A JSON-serializable `ReadSet` of one trace or jaxpr transform."""

    inputs: list[list[str]]
    """The kind, the name and the digest of each `ExternalInput`."""
    variables: dict[str, list[str]]
    """By module, the third-party variables that are outside the dependency graph."""
    unimported_modules: list[str]
    """The modules in `variables` that were not imported before the trace, so had no patches."""
    digest: str
    """The digest of the graph that `variables` reach, except those of `unimported_modules`."""

    @classmethod
    def from_read_set(
        cls,
        read_set: ReadSet,
        recording: Recording,
        fingerprint: Fingerprint,
        references: list[ObjectReference],
    ) -> RecordedDependencies:
        """Combine `read_set` with the third-party definitions among the result's `references`.

        Raise `UncacheableTraceError` if `recording` was not monitored, or if user code ran that is
        in no dependency graph.
        """
        if not recording.is_monitored:
            raise UncacheableTraceError("another tool holds the sys.monitoring tool ids")
        names_by_module = dict(read_set.variables)
        # The result may reference third-party definitions, such as a class.
        for module, name in iter_third_party_references(references):
            names_by_module[module] = {*names_by_module.get(module, ()), name}
        variables = {module: sorted(names) for module, names in sorted(names_by_module.items())}
        unimported_modules = [
            module for module in variables if module not in recording.preloaded_modules
        ]
        extension = fingerprint.graph.build_extension(
            {module: variables[module] for module in variables.keys() & recording.preloaded_modules}
        )
        if reason := describe_untracked_code(
            read_set.untracked_code, extension, fingerprint.extra_graph
        ):
            raise UncacheableTraceError(reason)
        inputs = sorted(
            [*external_input, digest] for external_input, digest in read_set.inputs.items()
        )
        return cls(inputs, variables, unimported_modules, compute_graph_digest(extension))

    @property
    def digests_by_input(self) -> dict[ExternalInput, str]:
        return {ExternalInput(kind, name): digest for kind, name, digest in self.inputs}

    def read_current_values(self, fingerprint: Fingerprint) -> RecordedDependencies:
        """Return the same dependencies with their current values."""
        inputs = [
            [kind, name, ExternalInput(kind, name).read_digest()] for kind, name, _ in self.inputs
        ]
        unimported_modules = [module for module in self.variables if module not in sys.modules]
        try:
            digest = compute_graph_digest(fingerprint.graph.build_extension(self.variables))
        except UncacheableTraceError:
            digest = ""
        return RecordedDependencies(inputs, self.variables, unimported_modules, digest)

    def find_difference(self, current: RecordedDependencies) -> str | None:
        """Return a description of the first dependency that differs in `current`, or `None`."""
        for old, new in zip(self.inputs, current.inputs, strict=True):
            if old != new:
                return str(ExternalInput(*old[:2]))
        if modules := {*self.unimported_modules} ^ {*current.unimported_modules}:
            return f"whether {min(modules)} is imported"
        libraries = sorted({module.partition(".")[0] for module in self.variables})
        return None if current.digest == self.digest else f"library {' or '.join(libraries)}"

    def with_pre_trace_digest(self, pre_trace: RecordedDependencies | None) -> RecordedDependencies:
        """Return a copy with the digest of `pre_trace`, if that covers the same variables.

        `pre_trace` was read before the trace, for the variables of an earlier manifest. A trace may
        fill a cache among those variables, and a later process starts without those entries.
        """
        if (
            pre_trace
            and pre_trace.variables == self.variables
            and pre_trace.unimported_modules == self.unimported_modules
        ):
            return replace(self, digest=pre_trace.digest or self.digest)
        return self
