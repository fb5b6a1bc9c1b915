"""Caches a trace, and each transform that is applied to it, as a chain of manifests.

A *manifest* holds the result of one transform, with only the types of its jaxprs. The first of a
chain is that of the trace, and its key is the fingerprint of everything the function can read. Each
later key is computed from the previous manifest and the transform's parameters:

    trace --vmap--> manifest --prune--> manifest --lower--> manifest, with the program's digest

As long as the manifests are found, no transform runs and the jaxprs stay *lazy*. When one is
missing, the transforms that lead to it run, and each is verified against its own manifest.
"""

import contextlib
import contextvars
import dataclasses
import functools
import json
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr

from cachekit import _events, _gc, _jax
from cachekit._cache.diagnostics import Cause, Explanation
from cachekit._cache.keys import compute_cache_key, compute_digest
from cachekit._cache.keys.machine import get_version_components
from cachekit._cache.keys.program import JaxprHasher, compute_structural_digest
from cachekit._cache.storage import Description, TieredStore, UnreadableEntryError
from cachekit._cache.storage.directory import remove_file
from cachekit._calls import PRIMITIVE_NAME, CallInfo, mode
from cachekit._errors import CachekitError
from cachekit._jax import monitoring
from cachekit._reasons import Reason, RetraceKind
from cachekit._trace_cache.guards import (
    Fingerprint,
    ReadSet,
    RecordedDependencies,
    TraceGuard,
    UncacheableTraceError,
    are_equivalent,
    recording,
)
from cachekit._trace_cache.guards.external_inputs import NOT_REPEATABLE, ExternalInput
from cachekit._trace_cache.guards.references import ObjectReference, ReferenceTable
from cachekit._trace_cache.manifests import cacheability, jaxpr_pickling
from cachekit._trace_cache.manifests.jaxpr_transform import (
    CallJaxpr,
    JaxprTransform,
    OpaqueJaxpr,
    TransformKind,
    TransformResult,
    apply_transform,
    is_materialized,
    materialize,
)
from cachekit._trace_cache.manifests.jaxpr_types import decode_jaxpr_type, encode_jaxpr_type
from cachekit._trace_cache.manifests.pickling import Loaders, ReferenceUnpickler, ResultPickler

TRACE_KIND = TransformKind("trace")
is_in_cached_transform = contextvars.ContextVar("cachekit_is_in_cached_transform", default=False)
"""Whether a transform whose result will be stored is running."""
# Increment this when the meaning of a manifest, a transform or a stored trace result changes, or
# when a `TransformResult` class or a function in reducers.py is renamed or moved.
_MANIFEST_VERSION = "14"


@dataclass(frozen=True)
class Manifest:
    pickled_result: bytes
    dependencies: RecordedDependencies
    """What the transform read that its key does not cover."""
    pickled_jaxpr: bytes = b""
    """For a trace, the result of `pickle_jaxpr`. In a payload it follows that of `serialize`."""

    def serialize(self) -> bytes:
        """Return a line of JSON, which is validated before any unpickling, and then the result."""
        header = {"dependencies": vars(self.dependencies), "result_size": len(self.pickled_result)}
        return json.dumps(header).encode() + b"\n" + self.pickled_result

    @classmethod
    def parse(cls, payload: bytes) -> Manifest:
        line, _, pickles = payload.partition(b"\n")
        header = json.loads(line)
        size = header["result_size"]
        return cls(pickles[:size], RecordedDependencies(**header["dependencies"]), pickles[size:])


@dataclass(frozen=True, eq=False)
class TraceOrigin:
    """The state shared by all transforms that derive from one trace."""

    guard: TraceGuard
    fingerprint: Fingerprint
    trace_cache_token: object = dataclasses.field(default_factory=object)
    """Separates this trace's entries in JAX's trace caches from those of other traces."""
    custom_rule_read_sets: list[ReadSet] = dataclasses.field(default_factory=list)
    """The reads of each transform that ran custom rules. Later such transforms depend on them."""

    @functools.cached_property
    def references(self) -> ReferenceTable:
        return ReferenceTable(self.fingerprint.graph)


class CachedTransform[Output, Result: TransformResult]:
    """One node of the chain: a result that is loaded from a manifest, or computed and stored."""

    def __init__(
        self,
        kind: TransformKind,
        origin: TraceOrigin,
        key_components: dict[str, str],
        info: CallInfo,
        compute_output: Callable[[], Output],
        to_result: Callable[[Output], Result],
    ) -> None:
        """`to_result` converts the return value of `compute_output` to the stored result."""
        self.kind = kind
        self.origin = origin
        self.info = info
        self.key_components = key_components
        self.key = compute_cache_key(key_components)
        self.manifest: Manifest | None = None
        self.changed_dependency: str | None = None
        """The dependency that invalidated the stored manifest, if any."""
        self.miss_reason = ""
        self.uncacheable_reason: Reason | None = None
        """Why no manifest is stored."""
        self.jaxprs: list[CallJaxpr] = []
        """The jaxprs of the result, in the manifest's order. Empty until it is computed."""
        self._compute_output = compute_output
        self._to_result = to_result
        self._current_dependencies: RecordedDependencies | None = None
        self._output: Output | None = None
        self._nested_jaxprs: list[Jaxpr] = []
        self._lowering_rule_inputs: set[ExternalInput] = set()
        self._restore_settings = _jax.capture_settings()
        self._lock = threading.RLock()
        self._store = TieredStore(info.options.store, read_only=mode.get_current_mode().is_dry_run)

    def load_manifest(self) -> bool:
        """Load the manifest, and return whether it is valid. `origin.guard` must be up to date."""
        entry = self._store.find_entry(self.key)
        if entry:
            with contextlib.suppress(UnreadableEntryError, ValueError, KeyError):
                manifest = Manifest.parse(entry.decompress_payload())
                current = manifest.dependencies.read_current_values(self.origin.fingerprint)
                self._current_dependencies = current
                self.changed_dependency = manifest.dependencies.find_difference(current)
                if not self.changed_dependency:
                    self._set_manifest(manifest)
        if self.manifest and self.info.options.verify:
            self.materialize()
        elif self.manifest and entry:
            seconds = entry.header.compile_seconds
            _events.emit(
                _events.TransformSkipped(self.info.label.name, self.kind is TRACE_KIND, seconds)
            )
        return self.manifest is not None

    @_gc.pause_gc()
    def materialize(self) -> Output:
        """Run the transform once. Store its result, or verify it against the loaded manifest."""
        with self._lock:
            if self._output is not None:
                return self._output
            start_time = time.perf_counter()
            # JAX's caches may hold a helper's trace from before one of its globals changed.
            isolated_caches = _jax.isolate_trace_caches(self.origin.trace_cache_token)
            with (
                monitoring.defer_monitoring_events(),
                self._restore_settings(),
                isolated_caches,
                recording.record_reads() as recorded,
            ):
                token = is_in_cached_transform.set(True)
                try:
                    output = self._compute_output()
                finally:
                    is_in_cached_transform.reset(token)
            read_set = self._compute_read_set(recorded)
            seconds = time.perf_counter() - start_time
            if self.manifest is None:
                self._store_manifest(output, read_set, recorded, seconds)
            else:
                if self.kind is TRACE_KIND:
                    self._emit_retrace(seconds)
                self._verify_manifest(output, self.manifest)
            self._output = output
            return output

    def get_jaxpr(self, index: int) -> CallJaxpr:
        """Return the result's jaxpr at `index`, as of the time when the function was called."""
        with self._lock:
            if not self.jaxprs and self.kind is TRACE_KIND and self.manifest and self.find_change():
                if self.manifest.pickled_jaxpr:
                    self.jaxprs = self._unpickle_jaxprs(self.manifest)
                else:  # Make later runs trace at the call, as `jax.jit` does.
                    self._delete_manifest()
            if not self.jaxprs:
                self.materialize()
            return self.jaxprs[index]

    def get_result(self) -> Result:
        """Return the manifest's result, with lazy jaxprs. Compute it if there is no manifest."""
        if self.manifest:
            return self._unpickle_result(self.manifest)
        return self._to_result(self.materialize())

    def find_change(self) -> str | None:
        """Describe a value that the transform may read and that has changed since the call."""
        return None if self.kind.is_pure else self.origin.guard.find_change()

    def _emit_retrace(self, seconds: float) -> None:
        if self.info.options.verify:
            reason = Reason(RetraceKind.VERIFICATION, "CACHEKIT_VERIFY is set")
        else:
            reason = Reason(RetraceKind.VARIANT_MISSING, "a variant is not stored")
        self.info.reporter.emit_trace(reason, key=self.key, seconds=seconds)

    def _set_manifest(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.origin.guard.add_reads(
            manifest.dependencies.digests_by_input, manifest.dependencies.variables
        )

    def _compute_read_set(self, recorded: recording.Recording) -> ReadSet:
        origin = self.origin
        read_set = ReadSet.from_recording(
            recorded, origin.fingerprint.graph, bool(self.info.options.depends_on)
        )
        if not self.kind.runs_custom_rules:
            return read_set
        origin.custom_rule_read_sets.append(read_set)
        return functools.reduce(ReadSet.merge, origin.custom_rule_read_sets)

    def _pickle_result(self, output: Output) -> tuple[bytes, list[ObjectReference]]:
        """Return the pickled result of `output` and the references in it, and set `jaxprs`."""
        jaxprs: list[CallJaxpr] = []

        def describe_field(jaxpr: CallJaxpr) -> dict[str, object]:
            jaxprs.append(jaxpr)
            return {"jaxpr": len(jaxprs) - 1, **self._describe_jaxpr(jaxpr)}

        pickler = ResultPickler(self.origin.references, self._nested_jaxprs, describe_field)
        data = pickler.serialize(self._to_result(output))
        self.jaxprs = jaxprs
        return data, pickler.used_references

    def _describe_jaxpr(self, jaxpr: CallJaxpr) -> dict[str, object]:
        data: dict[str, object] = {"type": encode_jaxpr_type(jaxpr)}
        # A nested subfunction's jaxpr was checked when its own manifest was stored.
        if isinstance(jaxpr, LazyJaxpr):
            return data | {"digest": jaxpr.digest}
        jaxpr = materialize(jaxpr)
        self._lowering_rule_inputs |= cacheability.check_cacheable(jaxpr, self.origin.references)
        if self.kind.has_compilable_output:
            data["digest"] = compute_structural_digest(jaxpr)
        # An opaque callee may be transformed differently, so verification must compare this too.
        materialized_calls = [
            is_materialized(eqn.params["call_jaxpr"])
            for eqn in _jax.iter_equations(jaxpr)
            if _jax.get_primitive_name(eqn) == PRIMITIVE_NAME
        ]
        return data | {"materialized calls": materialized_calls}

    def _unpickle_result(self, manifest: Manifest) -> Any:
        loaders: Loaders = {
            "jaxpr field": functools.partial(LazyJaxpr, self),
            "nested jaxpr": self._load_nested_jaxpr,
        }
        return ReferenceUnpickler(manifest.pickled_result, self.origin.references, loaders).load()

    def _load_nested_jaxpr(self, index: int) -> Jaxpr:
        def compute_jaxpr() -> Jaxpr:
            self.materialize()
            return self._nested_jaxprs[index]

        return self._nested_jaxprs[index] if self._nested_jaxprs else _JaxprProxy(compute_jaxpr)

    def _make_manifest(
        self, output: Output, read_set: ReadSet, recorded: recording.Recording
    ) -> Manifest:
        """Return the manifest for `output`. Raise `UncacheableTraceError` if it is not reusable."""
        if read_set.uncacheable_reason:
            raise UncacheableTraceError(read_set.uncacheable_reason)
        depends_on = self.info.options.depends_on
        for name, value in recorded.dependencies:
            if not any(are_equivalent(value, declared) for declared in depends_on):
                raise UncacheableTraceError(
                    f"its depends_on lacks a dependency of the nested subfunction {name}"
                )
        if change := self.find_change():
            raise UncacheableTraceError(
                f"{change} changed while it was traced, or since it was called"
            )
        result, references = self._pickle_result(output)
        for rule in self._lowering_rule_inputs:
            if read_set.inputs.setdefault(rule, rule.read_digest()) == NOT_REPEATABLE:
                raise UncacheableTraceError(f"{rule} is user code")
        dependencies = RecordedDependencies.from_read_set(
            read_set, recorded, self.origin.fingerprint, references
        ).with_pre_trace_digest(self._current_dependencies)
        if self.kind is not TRACE_KIND:
            return Manifest(result, dependencies)
        jaxpr = materialize(self.jaxprs[0])
        pickled_jaxpr = jaxpr_pickling.pickle_jaxpr(jaxpr, self.origin.references)
        return Manifest(result, dependencies, pickled_jaxpr)

    def _store_manifest(
        self, output: Output, read_set: ReadSet, recorded: recording.Recording, seconds: float
    ) -> None:
        try:
            manifest = self._make_manifest(output, read_set, recorded)
        except UncacheableTraceError as error:
            self.uncacheable_reason = Reason(RetraceKind.UNSTORABLE_TRACE, str(error))
            return
        self._set_manifest(manifest)
        header = self.info.label.make_header(self.key, "trace")
        header = dataclasses.replace(header, compile_seconds=seconds)
        explanations = mode.get_current_mode().dry_run
        if explanations is not None and self.info.options.trace == "cached":
            reason = self.miss_reason or f"its transform {self.kind.name!r} is not stored"
            cause = Cause("not stored", reason)
            explanations.append(Explanation.from_header(header, [cause], stored=False))
        payload = manifest.serialize() + manifest.pickled_jaxpr
        # If the store is not writable, the later write of the executable emits the warning.
        with contextlib.suppress(OSError, ValueError):
            self._store.write_entry(
                header, self.make_description(), payload, _jax.is_first_process_to_claim
            )

    def make_description(self) -> Description:
        label = self.info.label
        if self.kind is not TRACE_KIND:
            return Description(self.key_components, label.qualified_name)
        notes = {"attributes": json.dumps(self.origin.fingerprint.compute_attribute_digests())}
        return Description(
            self.key_components, label.qualified_name, dict(label.arguments), notes=notes
        )

    def _unpickle_jaxprs(self, manifest: Manifest) -> list[CallJaxpr]:
        """Return the unpickled jaxpr in a list, or `[]` if loading fails or its digest differs."""
        with contextlib.suppress(Exception), self._restore_settings():
            jaxpr = jaxpr_pickling.unpickle_jaxpr(
                manifest.pickled_jaxpr, self.origin.references, self.info
            )
            digest = JaxprHasher(lenient=True).describe(jaxpr)
            if digest == self._unpickle_result(manifest).digest:
                return [jaxpr]
        return []

    def _delete_manifest(self) -> None:
        if self._store.is_writable:
            remove_file(self._store.local.get_entry_path(self.key))

    def _verify_manifest(self, output: Output, manifest: Manifest) -> None:
        with contextlib.suppress(UncacheableTraceError):
            pickled_result, _ = self._pickle_result(output)
            if pickled_result == manifest.pickled_result:
                return
        self._delete_manifest()
        raise CachekitError(
            f"The stored trace of {self.info!r} differs from a new trace. Either the function "
            "reads untracked state, such as native state, which belongs in depends_on=, or a value "
            "that it reads was changed between its call and its compile. The stored trace has been "
            "deleted, so the next run traces again."
        )


class _JaxprProxy(Jaxpr):
    """A placeholder for a rarely used jaxpr in a result, such as one in a solver's state.

    A jaxpr contains Python objects such as custom rules, so the first attribute access retraces.
    """

    def __init__(self, compute_jaxpr: Callable[[], Jaxpr]) -> None:
        self._compute_jaxpr = compute_jaxpr

    def __getattr__(self, name: str) -> object:
        if name not in Jaxpr.__slots__:
            raise AttributeError(name)
        return getattr(self._compute_jaxpr(), name)


class LazyJaxpr(OpaqueJaxpr):
    """A jaxpr whose types come from a manifest, and whose equations are computed on demand.

    Its effects are named axes and callbacks. A jaxpr with any other effect gets no manifest.
    """

    def __init__(self, source: CachedTransform[Any, Any], data: Mapping[str, Any]) -> None:
        self.in_avals, self.out_avals, self.effects = decode_jaxpr_type(data["type"])
        self.is_pruned = source.kind.has_pruned_output
        self.digest: str | None = data.get("digest")
        self._source = source
        self._jaxpr_index = data["jaxpr"]
        self._transform_results: dict[tuple[str, str], Any] = {}

    def materialize(self) -> Jaxpr:
        return materialize(self._source.get_jaxpr(self._jaxpr_index))

    def apply_transform[Result: TransformResult](
        self, info: CallInfo, transform: JaxprTransform[Result], /
    ) -> Result:
        source = self._source
        index = self._jaxpr_index

        # Capturing `self`, which references the result, would create a reference cycle.
        def compute_result() -> Result:
            return apply_transform(source.get_jaxpr(index), info, transform)

        if not _jax.has_only_string_axis_names():
            return compute_result()
        settings = repr(_jax.list_trace_context_values())
        memo_key = transform.get_key(), settings
        if memo_key not in self._transform_results:
            # A manifest that is replaced after a file changes keeps its key, so hash its content.
            content = source.manifest.serialize() if source.manifest else b""
            key_components = {
                "parent": f"{source.key} {index} {compute_digest(content)}",
                "step": transform.get_key(),
                "settings": compute_digest(settings),
            }
            kind = transform.kind
            labeled_info = info if info.label.variant else info.with_transformation(kind.name)
            cached = CachedTransform(
                kind,
                source.origin,
                key_components,
                labeled_info,
                compute_result,
                lambda output: output,
            )
            if cached.find_change() or not cached.load_manifest():
                # Run the parent first, so that the reads of each transform are recorded separately.
                source.get_jaxpr(index)
                cached.materialize()
                if cached.uncacheable_reason and info.root_placement:
                    info.reporter.report_uncacheable_trace(cached.uncacheable_reason)
            self._transform_results[memo_key] = cached.get_result()
        return self._transform_results[memo_key]

    def __repr__(self) -> str:
        return self._source.key[:12]


def get_common_key_components() -> dict[str, str]:
    """Return the key components that all cached traces share."""
    return {
        **get_version_components(),
        "Python": sys.version,
        "cachekit manifest": _MANIFEST_VERSION,
        "JAX backend": f"{jax.default_backend()} {jax.device_count()} {jax.process_index()}",
    }


def get_fingerprint_settings() -> dict[str, object]:
    """Return JAX's current settings, which include the mesh and the named axes of the caller."""
    if not _jax.has_only_string_axis_names():
        raise UncacheableTraceError("it is called under an axis whose name is not a string")
    return {"JAX settings": (_jax.list_trace_context_values(), _jax.get_non_trace_settings())}
