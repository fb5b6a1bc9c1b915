"""The readers that `EagerGuard` uses, which skip state that is too slow to read on each call."""

import io
import logging
import os
import threading

import jax
import jax.extend.core
import numpy as np

from cachekit import _jax
from cachekit._trace_cache.guards.array_readers import (
    JIT_IGNORED_ATTRIBUTES,
    JITTED_FUNCTION_TYPE,
    SHARDING_TYPES,
    compute_checksum,
    get_dtype_state_items,
    read_numpy_array,
)
from cachekit._trace_cache.guards.metadata import METADATA_ATTRIBUTES
from cachekit._trace_cache.guards.object_state import (
    ObjectState,
    StateReader,
    TypeHandler,
)
from cachekit._trace_cache.guards.python_readers import (
    CACHED_FUNCTION_TYPE,
    RANDOM_GENERATOR_TYPES,
    map_types_to_handler,
    read_empty_state,
    read_via_reduce,
)
from cachekit._trace_cache.guards.state_readers import TYPE_HANDLERS, WEAK_CONTAINER_TYPES

# Up to this size, computing a checksum is as fast as checking whether the array is read-only.
_SMALL_ARRAY_BYTES = 32 << 10


def _read_array_for_eager_call(value: np.ndarray) -> ObjectState:
    array = np.ndarray.view(value, np.ndarray)
    if array.dtype.hasobject and array.dtype.fields is None:
        return ObjectState(array.shape, [*array.ravel().tolist(), *get_dtype_state_items(array)])
    if array.dtype.hasobject:
        return read_numpy_array(array)
    if array.nbytes > _SMALL_ARRAY_BYTES:
        token = _get_read_only_array_token(value)
        if token is not None:
            return ObjectState((array.dtype, array.shape, token), get_dtype_state_items(array))
    return ObjectState(
        (array.dtype, array.shape, compute_checksum(array)), get_dtype_state_items(array)
    )


def _get_read_only_array_token(array: object) -> object:
    """Return a token that changes with the elements of `array`, or `None` if it may be writable."""
    base = array
    file = None
    while isinstance(base, np.ndarray):
        if base.flags.writeable:
            return None
        if type(base) is np.memmap:
            file = base.filename
        base = base.base
    if file and os.path.exists(file):
        status = os.stat(file)
        return status.st_ino, status.st_mtime_ns
    base = base.obj if type(base) is memoryview else base
    return () if base is None or isinstance(base, bytes | jax.Array) else None


def _read_jitted_function_for_eager_call(value: object) -> ObjectState:
    return ObjectState(items=[_jax.unwrap_jit(value)])


def is_mujoco_struct(value: object) -> bool:
    """Return whether `value` is a MuJoCo struct.

    A copy of one can take megabytes, so an eager call reads only the fields that the code names.
    """
    return type(value).__module__ == "mujoco._structs"


def _read_unknown_type_for_eager_call(value: object) -> ObjectState:
    is_immutable = str(type(value).__module__).startswith("jaxlib.")
    return ObjectState() if is_immutable or is_mujoco_struct(value) else read_via_reduce(value)


# These types are immutable, or else a trace that reads their state has a side effect or reads a
# file, which is detected separately.
_EAGER_SKIPPED_TYPES = (
    *(*RANDOM_GENERATOR_TYPES, *SHARDING_TYPES, type(threading.Lock()), type(threading.RLock())),
    *(jax.Array, jax.core.Tracer, np.generic, io.TextIOWrapper),
)
_EAGER_TYPE_HANDLERS = (
    TYPE_HANDLERS
    | map_types_to_handler(
        _EAGER_SKIPPED_TYPES, TypeHandler(read_empty_state, ignored=None, covers_subclasses=True)
    )
    | {
        np.ndarray: TypeHandler(_read_array_for_eager_call),
        np.memmap: TypeHandler(_read_array_for_eager_call, {"_mmap"}),
    }
    | {
        CACHED_FUNCTION_TYPE: TypeHandler(read_empty_state),
        JITTED_FUNCTION_TYPE: TypeHandler(
            _read_jitted_function_for_eager_call, JIT_IGNORED_ATTRIBUTES
        ),
    }
)
EAGER_USER_READER = StateReader(
    _EAGER_TYPE_HANDLERS, TypeHandler(_read_unknown_type_for_eager_call, METADATA_ATTRIBUTES)
)
"""Reads the state of user objects that is cheap enough to read on each eager call."""
EAGER_THIRD_PARTY_READER = StateReader(
    _EAGER_TYPE_HANDLERS
    | map_types_to_handler(
        (*WEAK_CONTAINER_TYPES, logging.Logger),
        TypeHandler(read_empty_state, ignored=None, covers_subclasses=True),
    ),
    TypeHandler(read_empty_state),
)
"""Additionally omits the caches and the private native state of third-party objects."""
