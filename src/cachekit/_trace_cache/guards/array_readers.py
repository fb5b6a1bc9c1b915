"""Type handlers for the objects of NumPy and JAX, such as arrays, dtypes and shardings."""

import re
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.extend.core
import numpy as np

from cachekit import _jax
from cachekit._code_origin import is_framework_module
from cachekit._trace_cache.guards import origins
from cachekit._trace_cache.guards.metadata import METADATA_ATTRIBUTES
from cachekit._trace_cache.guards.object_state import (
    ObjectState,
    TypeHandler,
)
from cachekit._trace_cache.guards.python_readers import map_types_to_handler, read_via_reduce

# Reading a larger array on each new trace of a caller would take longer than tracing.
_MAX_ARRAY_BYTES = 1 << 30

JITTED_FUNCTION_TYPE = type(jax.jit(len))
JIT_IGNORED_ATTRIBUTES = {*METADATA_ATTRIBUTES, *_jax.JIT_ATTRIBUTE_NAMES}


SHARDING_TYPES = (
    *(jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.PartitionSpec),
    *(jax.sharding.Sharding, jax.Device),
)
_UFUNC_MODULES = (
    *("numpy._core._multiarray_umath", "numpy.linalg._umath_linalg", "numpy.fft._pocketfft_umath"),
    *("scipy.special", "scipy.special._ufuncs"),
    *("scipy.special._special_ufuncs", "scipy.special._gufuncs"),
)


def _read_dtype(dtype: np.dtype) -> ObjectState:
    if not is_framework_module(type(dtype).__module__):
        return ObjectState(opaque_description="a dtype that is defined outside of NumPy")
    entries: Mapping[str, object] = dtype.metadata or {}
    items = [dtype.type, *entries.keys(), *entries.values(), getattr(dtype, "na_object", None)]
    items += [dtype[name] for name in dtype.names or ()]
    items += dtype.subdtype or ()
    return ObjectState((dtype, dtype.char, dtype.names, dtype.isalignedstruct), items)


def get_dtype_state_items(array: np.ndarray) -> tuple[np.dtype, ...]:
    """Return `(array.dtype,)` if it can hold metadata, which `==` and `repr` ignore, else `()`."""
    dtype = array.dtype
    return () if dtype.metadata is None and dtype.names is None else (dtype,)


def read_numpy_array(value: np.ndarray) -> ObjectState:
    array = np.ndarray.view(value, np.ndarray)
    layout = array.dtype, array.shape, array.strides
    if array.nbytes > _MAX_ARRAY_BYTES:
        return ObjectState(
            layout, opaque_description=f"an array of over {_MAX_ARRAY_BYTES >> 30} GiB"
        )
    if array.dtype.hasobject:
        items = [*array.ravel().tolist(), *get_dtype_state_items(array)]
        return ObjectState(layout, items, has_copied_items=array.dtype.fields is not None)
    return ObjectState((*layout, compute_checksum(array)), get_dtype_state_items(array))


def compute_checksum(array: np.ndarray) -> bytes | int:
    if array.nbytes <= 4096:
        return array.tobytes()
    return zlib.crc32(array.ravel("K").view(np.uint8).data)


def _read_numpy_scalar(value: object) -> ObjectState:
    return read_numpy_array(np.asarray(value))


def _read_ufunc(value: np.ufunc) -> ObjectState:
    """Identify a ufunc of NumPy or SciPy by its name. Any other ufunc is opaque."""
    for module in _UFUNC_MODULES:
        if origins.get_namespace_by_name(module).get(value.__name__) is value:
            return ObjectState((module, value.__name__))
    return ObjectState(value.__name__, opaque_description="a ufunc that is not NumPy's or SciPy's")


def _read_jax_array(value: jax.Array) -> ObjectState:
    """Read no elements: a JAX array is immutable, so only the fingerprint needs them."""
    if issubclass(type(value), jax.core.Tracer):
        return ObjectState(process_local_description="a traced value from outside")
    is_readable = not value.is_deleted() and value.is_fully_addressable
    return ObjectState(
        process_local_description=""
        if is_readable
        else "an array that is deleted or on other hosts"
    )


def _read_treedef(value: jax.tree_util.PyTreeDef) -> ObjectState:
    trees = [value]
    arities = []
    items: list[object] = []
    while trees:
        tree = trees.pop()
        children = tree.children()
        trees += children
        arities.append(len(children))
        items += tree.node_data() or (None, None)
    return ObjectState(arities, items, has_copied_items=True)


def _read_sharding(value: Any) -> ObjectState:
    """Read one of `SHARDING_TYPES`. Its attributes hold caches, and its repr is incomplete."""
    if not is_framework_module(type(value).__module__):
        return read_via_reduce(value)
    device_ids = None
    items: list[object] = []
    if isinstance(value, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        items += value.axis_names
        if isinstance(value, jax.sharding.Mesh):
            device_ids = value.device_ids.tolist()
    elif isinstance(value, jax.sharding.NamedSharding):
        items += value.mesh, value.spec
    elif isinstance(value, jax.sharding.Sharding):
        device_ids = [device.id for device in value._device_assignment]  # type: ignore[attr-defined]
    return ObjectState((re.sub(" at 0x[0-9a-f]+", "", repr(value)), device_ids), items)


def _read_primitive(value: jax.extend.core.Primitive) -> ObjectState:
    if _jax.is_jax_primitive(value):
        return ObjectState(value.name)
    return ObjectState(value.name, _jax.list_transform_rules(value), dict(vars(value)))


def _read_jitted_function(value: object) -> ObjectState:
    return ObjectState(_jax.list_jit_options(value), [_jax.unwrap_jit(value)])


ARRAY_TYPE_HANDLERS: dict[Any, TypeHandler] = {
    np.ndarray: TypeHandler(read_numpy_array),
    np.memmap: TypeHandler(read_numpy_array, {"_mmap"}),
    np.generic: TypeHandler(_read_numpy_scalar, covers_subclasses=True),
    np.dtype: TypeHandler(_read_dtype, ignored=None, covers_subclasses=True),
    np.ufunc: TypeHandler(_read_ufunc, ignored=None),
    **map_types_to_handler(
        (jax.Array, jax.core.Tracer),
        TypeHandler(_read_jax_array, ignored=None, covers_subclasses=True),
    ),
    JITTED_FUNCTION_TYPE: TypeHandler(_read_jitted_function, JIT_IGNORED_ATTRIBUTES),
    jax.tree_util.PyTreeDef: TypeHandler(_read_treedef),
    jax.extend.core.Primitive: TypeHandler(_read_primitive, ignored=None),
    **map_types_to_handler(
        SHARDING_TYPES, TypeHandler(_read_sharding, ignored=None, covers_subclasses=True)
    ),
}
