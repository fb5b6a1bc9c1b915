"""Combines the type handlers into the readers that `TraceGuard` and `Fingerprint` use."""

import weakref
from typing import Any

import jax
import jax.extend.core

from cachekit._trace_cache.guards.array_readers import ARRAY_TYPE_HANDLERS
from cachekit._trace_cache.guards.metadata import METADATA_ATTRIBUTES
from cachekit._trace_cache.guards.object_state import ObjectState, StateReader, TypeHandler
from cachekit._trace_cache.guards.pandas_readers import PANDAS_TYPE_HANDLERS
from cachekit._trace_cache.guards.python_readers import (
    CACHED_FUNCTION_TYPE,
    DECLARATION_HANDLERS,
    PYTHON_TYPE_HANDLERS,
    map_types_to_handler,
    read_empty_state,
    read_via_reduce,
)

_FLAX_CONTEXT_TYPES = "flax.nnx.graphlib.GraphContext", "flax.nnx.graph.GraphContext"
_FLAX_TRANSFORM_STACK_ATTRIBUTES = {"update_context_stacks", "ref_index_stack", "index_ref_stack"}
# Warp compiles these itself, and a trace contains only a foreign call. They reach 80,000 objects.
_WARP_CODE_TYPES = [
    f"warp._src.{name}" for name in ("context.Function", "context.Kernel", "codegen.Adjoint")
]
WEAK_CONTAINER_TYPES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)


TYPE_HANDLERS: dict[Any, TypeHandler] = {
    **PYTHON_TYPE_HANDLERS,
    **ARRAY_TYPE_HANDLERS,
    **PANDAS_TYPE_HANDLERS,
}
USER_READER = StateReader(
    TYPE_HANDLERS | DECLARATION_HANDLERS, TypeHandler(read_via_reduce, METADATA_ATTRIBUTES)
)
"""Reads the complete state of user objects."""
are_equivalent = USER_READER.are_equivalent

THIRD_PARTY_READER = StateReader(
    TYPE_HANDLERS
    | map_types_to_handler(WEAK_CONTAINER_TYPES, TypeHandler(read_empty_state, ignored=None))
    | {
        CACHED_FUNCTION_TYPE: TypeHandler(read_empty_state, METADATA_ATTRIBUTES),
        # Enclosing transformations store their arguments here, and a new one starts empty.
        **map_types_to_handler(
            _FLAX_CONTEXT_TYPES, TypeHandler(read_empty_state, _FLAX_TRANSFORM_STACK_ATTRIBUTES)
        ),
        # A counter that gives each module a unique id.
        "flax.ids.UUIDManager": TypeHandler(read_empty_state, ignored=None),
        **map_types_to_handler(_WARP_CODE_TYPES, TypeHandler(read_empty_state, ignored=None)),
        jax.extend.core.Primitive: TypeHandler(lambda value: ObjectState(value.name), None),
    },
    TypeHandler(read_via_reduce, METADATA_ATTRIBUTES),
)
"""Omits third-party caches and primitive rules, which the package version determines."""
