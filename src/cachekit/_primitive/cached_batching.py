"""Caches the `vmap` of a large jaxpr in a manifest, even if its function has just been traced.

Batching can take half as long as tracing. Its result depends on the jaxpr's equations, the batching
rules and JAX's settings. The manifest's key covers all three, so the stored result is valid.

The jaxpr's digest omits custom rules and checkpoint policies, so a transform that runs one must not
use such a manifest. Batching, DCE and lowering only propagate a custom derivative or a policy.
Batching does run the rule of a `custom_vmap`, so a jaxpr that has one is never cached.
Differentiation and checkpointing run the other rules, so they call `ensure_current_rules` first.
"""

import functools
import weakref
from collections.abc import Hashable, MutableMapping
from dataclasses import dataclass, field

from jax.extend.core import Jaxpr
from jax.interpreters import batching

from cachekit import _jax
from cachekit._cache.keys.program import compute_exact_digest
from cachekit._calls import CallInfo, mode
from cachekit._primitive.transforms import BatchResult, BatchTransform
from cachekit._trace_cache.guards import Fingerprint, TraceGuard, UncacheableTraceError
from cachekit._trace_cache.manifests.jaxpr_transform import (
    CallJaxpr,
    apply_transform,
    is_materialized,
    materialize,
)
from cachekit._trace_cache.manifests.transform_cache import (
    CachedTransform,
    LazyJaxpr,
    TraceOrigin,
    get_common_key_components,
    get_fingerprint_settings,
    is_in_cached_transform,
)

# Batching a smaller jaxpr takes about as long as looking up its manifests.
MIN_EQUATION_COUNT = 3000


class _CachedBatchTransform(CachedTransform[BatchResult, BatchResult]):
    batch_result: BatchResult
    """A lazy jaxpr in this result holds a strong reference to the transform."""


@dataclass
class _BatchingCache:
    """The cached batching results of one jaxpr. It holds no strong reference to that jaxpr."""

    digest: str | None
    """The jaxpr's digest, or `None` if its batching is not cached."""
    transforms: MutableMapping[Hashable, _CachedBatchTransform] = field(
        default_factory=weakref.WeakValueDictionary
    )
    """The transforms whose results are in use. Equal calls share one, so JAX's caches hit."""


def batch_with_cache(jaxpr: CallJaxpr, info: CallInfo, transform: BatchTransform) -> BatchResult:
    """Apply `transform` like `apply_transform`, but possibly return a lazy jaxpr for a `Jaxpr`."""
    # A cached trace, of this function or of a caller, has its own manifests for this transform.
    has_cached_trace = info.options.trace == "cached" or is_in_cached_transform.get()
    if has_cached_trace or info.options.tile or not is_materialized(jaxpr):
        return apply_transform(jaxpr, info, transform)
    cache = _get_batching_cache(jaxpr)
    if cache.digest is None or not _jax.has_only_string_axis_names():
        return transform.apply(jaxpr)
    key = (
        transform.get_key(),
        repr(_jax.list_trace_context_values()),
        info.options,
        info.origin,
        mode.get_current_mode().is_dry_run,
    )
    try:
        cached = cache.transforms.get(key)
        if cached is None:
            cached = _load_or_run_batch(jaxpr, cache.digest, info, transform)
    except UncacheableTraceError:
        cache.digest = None
        return transform.apply(jaxpr)
    cache.transforms[key] = cached
    if cached.uncacheable_reason:
        cache.digest = None
    return cached.batch_result


def ensure_current_rules(jaxpr: CallJaxpr, info: CallInfo) -> CallJaxpr:
    """Return `jaxpr` in a form that runs the current custom rules, and not stored ones.

    Only `trace="cached"` fingerprints those rules, so any other lazy jaxpr is materialized.
    """
    is_from_batching_cache = isinstance(jaxpr, LazyJaxpr) and info.options.trace != "cached"
    return materialize(jaxpr) if is_from_batching_cache else jaxpr


@_jax.memoize
def _get_batching_cache(jaxpr: Jaxpr) -> _BatchingCache:
    names = [_jax.get_primitive_name(eqn) for eqn in _jax.iter_equations(jaxpr)]
    if _jax.MISSING_FOR_MANIFESTS or "custom_vmap_call" in names or len(names) < MIN_EQUATION_COUNT:
        return _BatchingCache(digest=None)
    return _BatchingCache(compute_exact_digest(jaxpr))


def _load_or_run_batch(
    jaxpr: Jaxpr, digest: str, info: CallInfo, transform: BatchTransform
) -> _CachedBatchTransform:
    # A rule may emit or batch primitives that `jaxpr` lacks, so the key covers every rule.
    rules = [
        (primitive.name, rule)
        for primitive, rule in list(batching.fancy_primitive_batchers.items())
        if _jax.is_jax_primitive(primitive)
    ]
    guard = TraceGuard({"batching rules": sorted(rules, key=lambda pair: pair[0])})
    fingerprint = Fingerprint(guard, get_fingerprint_settings())
    key_components = {
        **fingerprint.key_components,
        **get_common_key_components(),
        "program": digest,
        "step": transform.get_key(),
    }
    cached = _CachedBatchTransform(
        transform.kind,
        TraceOrigin(guard, fingerprint),
        key_components,
        info,
        functools.partial(transform.apply, jaxpr),
        lambda result: result,
    )
    if not cached.load_manifest():
        cached.materialize()
    cached.batch_result = cached.get_result()
    return cached
