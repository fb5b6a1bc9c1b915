"""Manifests, which let a function be transformed and looked up without running its Python.

- jaxpr_transform.py defines `JaxprTransform`, and `apply_transform`, which applies one to a jaxpr.
- transform_cache.py stores the result of a transform, and restores it with lazy jaxprs.
- cacheability.py checks that a manifest can represent the operations of a jaxpr.
- pickling.py serializes a result. The other modules support its types, values and jaxprs.

Nothing here binds a primitive, so any caller that has a trace can use it.
"""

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
from cachekit._trace_cache.manifests.transform_cache import LazyJaxpr
