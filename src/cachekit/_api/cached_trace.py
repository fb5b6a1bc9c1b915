"""Implements `trace="cached"`: loads a trace from a manifest instead of running the function."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Sequence

import jax

from cachekit import _jax
from cachekit._api.trace_result import TraceResult
from cachekit._cache.diagnostics import make_unknown_cause, misses, summarize_causes
from cachekit._cache.keys import compute_cache_key, compute_digest
from cachekit._cache.keys.program import JaxprHasher
from cachekit._cache.storage import Description, TieredStore
from cachekit._calls import CallInfo, mode
from cachekit._options import should_hoist_constants
from cachekit._reasons import Reason, RetraceKind
from cachekit._trace_cache.guards import (
    Fingerprint,
    TraceGuard,
    UncacheableTraceError,
    with_file_digests,
)
from cachekit._trace_cache.manifests import CallJaxpr, TransformResult, constants
from cachekit._trace_cache.manifests.jaxpr_types import encode_aval
from cachekit._trace_cache.manifests.transform_cache import (
    TRACE_KIND,
    CachedTransform,
    TraceOrigin,
    get_common_key_components,
    get_fingerprint_settings,
    is_in_cached_transform,
)


@dataclasses.dataclass(frozen=True)
class _StoredTrace(TransformResult):
    """The serializable form of a `TraceResult`. A manifest stores these fields in order."""

    jaxpr: CallJaxpr
    digest: str
    """The digest of `jaxpr`. It is used only to verify a later trace against this one."""
    closed_over: list[constants.StoredConstant]
    positions: tuple[int, ...]
    """`TraceResult.output_indices`."""
    result: tuple[object, ...]
    """`TraceResult.result_structure`."""
    held: list[int]
    """`TraceResult.loop_invariant_indices`."""

    @classmethod
    def from_trace_result(cls, trace_result: TraceResult) -> _StoredTrace:
        return cls(
            trace_result.jaxpr,
            JaxprHasher(lenient=True).describe(trace_result.jaxpr),
            constants.encode_constants(trace_result.closed_over),
            trace_result.output_indices,
            trace_result.result_structure,
            sorted(trace_result.loop_invariant_indices),
        )

    def to_trace_result(self) -> TraceResult:
        closed_over = constants.decode_constants(self.closed_over)
        return TraceResult(
            self.jaxpr, closed_over, self.positions, self.result, frozenset(self.held)
        )


def load_or_trace(
    trace_guard: TraceGuard,
    leaves: Sequence[jax.Array],
    info: CallInfo,
    run_trace: Callable[[], TraceResult],
    get_static_arguments: Callable[[], dict[str, object]],
) -> TraceResult:
    """Return the stored trace of a call, or else call `run_trace` and store its result.

    After a hit, `run_trace` is called only if the lazy jaxpr is materialized. If fingerprinting
    fails, `get_static_arguments` gives the static values by path, to name the one that caused it.
    """
    start_time = time.perf_counter()
    try:
        fingerprint, key_components = _compute_fingerprint(trace_guard, leaves, info)
    except UncacheableTraceError as error:
        reason = _find_uncacheable_argument(get_static_arguments())
        if reason is None:
            reason = Reason(RetraceKind.FINGERPRINT_FAILED, str(error))
        trace_result = run_trace()
        _report_uncacheable_trace(info, reason, start_time)
        return trace_result

    transform = CachedTransform(
        TRACE_KIND,
        TraceOrigin(trace_guard, fingerprint),
        key_components,
        info,
        run_trace,
        _StoredTrace.from_trace_result,
    )
    if not transform.load_manifest():
        reason = _explain_miss(transform)
        transform.miss_reason = reason.detail
        trace_result = transform.materialize()
        if transform.uncacheable_reason:
            _report_uncacheable_trace(info, transform.uncacheable_reason, start_time)
            return trace_result
        seconds = time.perf_counter() - start_time
        info.reporter.emit_trace(reason, key=transform.key, seconds=seconds)
    return transform.get_result().to_trace_result()


def _compute_fingerprint(
    trace_guard: TraceGuard, leaves: Sequence[jax.Array], info: CallInfo
) -> tuple[Fingerprint, dict[str, str]]:
    """Return the fingerprint of a call, and the key components of its first manifest."""
    if _jax.MISSING_FOR_MANIFESTS:
        raise UncacheableTraceError(f"this JAX has no {_jax.MISSING_FOR_MANIFESTS[0]}")
    encoded_avals = json.dumps([encode_aval(jax.typeof(leaf)) for leaf in leaves])
    dependencies = {
        f"depends_on {index}": with_file_digests(dependency)
        for index, dependency in enumerate(info.options.depends_on)
    }
    fingerprint = Fingerprint(trace_guard, {**get_fingerprint_settings(), **dependencies})
    key_components = {
        **fingerprint.key_components,
        "arguments": compute_digest(fingerprint.key_components["arguments"] + encoded_avals)[:32],
        **get_common_key_components(),
    }
    if info.is_implicit_split:
        key_components["split"] = f"by {info.origin}"
    # Nested subfunctions inherit this setting, and this function's manifests name their programs.
    if should_hoist_constants():
        key_components["constants"] = "dynamic"
    return fingerprint, key_components


def _find_uncacheable_argument(values_by_path: dict[str, object]) -> Reason | None:
    """Return a reason that names the static argument that cannot be fingerprinted, if any."""
    roots = {f"its argument {path}": value for path, value in values_by_path.items()}
    try:
        Fingerprint(TraceGuard(roots), {})
    except UncacheableTraceError as error:
        return Reason(RetraceKind.FINGERPRINT_FAILED, str(error))
    return None


def _explain_miss(transform: CachedTransform[TraceResult, _StoredTrace]) -> Reason:
    if transform.changed_dependency:
        return Reason(RetraceKind.DEPENDENCY_CHANGED, f"{transform.changed_dependency} changed")
    info = transform.info
    earlier_entries = TieredStore(info.options.store).iter_recent_entries(info.label.name, "trace")
    description = transform.make_description()
    try:
        header = info.label.make_header(transform.key, "trace")
        causes = misses.explain_miss(header, description, earlier_entries).causes
    except Exception as error:
        causes = [make_unknown_cause(error)]
    return Reason(RetraceKind.MANIFEST_MISSING, summarize_causes(causes))


def _report_uncacheable_trace(info: CallInfo, reason: Reason, start_time: float) -> None:
    """Report a trace that cannot be cached, and store `reason` in an entry for `explain`."""
    message = f"its trace cannot be skipped: {reason.detail}"
    seconds = time.perf_counter() - start_time
    if is_in_cached_transform.get():
        # A process that loads the manifest of the enclosing transform does not make this call.
        info.reporter.emit_event("trace", reason=message, seconds=seconds, _cause=reason)
        return
    info.reporter.emit_event(
        "trace", reason=message, seconds=seconds, _cause=reason, _outcome="always traced"
    )
    if mode.get_current_mode().is_dry_run:
        return
    if info.should_warn_if_traced:
        warning = f"{info.label.display_name} is traced in every process: {reason.detail}."
        # Omit the advice for an implicit split: the function may be library code, and the option
        # may come from `cachekit run`.
        if not info.is_implicit_split:
            warning += ' Change that, or pass trace="always" to accept it.'
        info.reporter.warn(warning, _cause=reason)
    key_components = {
        "doubt": message,
        "function": f"{info.label.name} {info.label.qualified_name}",
    }
    header = info.label.make_header(compute_cache_key(key_components), "trace")
    with contextlib.suppress(OSError):
        header = dataclasses.replace(header, compile_seconds=seconds)
        TieredStore(info.options.store).write_entry(
            header, Description(key_components, info.label.qualified_name), b""
        )
