"""The pickle reducers for the immutable values and the closures that a trace creates.

An object has *value semantics* if it compares and hashes by content, so that an equal object can
replace it. It is reduced as by `copy.copy`, and is accepted only if reconstructing it restores all
of its state.
"""

import copyreg
import dis
import enum
import functools
import types
from collections.abc import Callable, Iterable
from string.templatelib import Interpolation, Template
from typing import Any

import jax
import numpy as np

from cachekit._code_origin import CodeOrigin
from cachekit._jax import equinox_errors
from cachekit._trace_cache.guards import UncacheableTraceError, are_equivalent, bytecode, origins
from cachekit._trace_cache.guards.references import ReferenceTable

type ReduceValue = tuple[Callable[..., object], tuple[object, ...]]
"""A constructor and its arguments."""

# These do not hash by content, but consist only of their fields.
_EXTRA_VALUE_TYPES = (slice, functools.partial, np.ndarray, Template, Interpolation)


class UnserializableValueError(UncacheableTraceError):
    def __init__(self, type_name: str) -> None:
        super().__init__(
            f"its result or a callback holds a {type_name} that is created during the trace"
        )


def is_replaceable(value: object) -> bool:
    """Return whether a reference to an equivalent object is stored in place of `value`."""
    is_data = type(value) in (int, float, str, bytes, frozendict) or _is_numeric_array(value)
    return not is_data and _has_value_semantics(value)


def _has_value_semantics(value: object) -> bool:
    cls = type(value)
    return cls.__hash__ not in (None, object.__hash__) or issubclass(cls, _EXTRA_VALUE_TYPES)


def _is_numeric_array(value: Any) -> bool:
    if type(value) is not np.ndarray or not value.dtype.isnative:
        return False
    kind = value.dtype.kind  # NumPy reports types such as `bfloat16` as kind "V".
    return kind in "biufc" or (kind == "V" and jax.numpy.issubdtype(value.dtype, np.number))


def reduce_value(value: Any, references: ReferenceTable) -> ReduceValue:
    """Reduce `value`. Raise `UnserializableValueError` if a copy could behave differently."""
    cls = type(value)
    if cls is jax.tree_util.PyTreeDef:
        return _rebuild_treedef, (value.node_data(), *value.children())
    if cls is frozendict:
        return frozendict, (tuple(value.items()),)
    if cls is jax.Device:
        return get_device_by_id, (value.platform, value.id)
    if _is_numeric_array(value):
        return _rebuild_array, (value.dtype.name, value.shape, value.tobytes())
    reduced: ReduceValue | None
    if cls is types.MethodType:  # Its `__reduce__` would look it up by name.
        reduced = _bind_method, (value.__func__, value.__self__)
    elif cls is types.FunctionType:
        reduced = reduce_closure(value, references)
    else:
        reduced = _reduce_losslessly(value)
    if reduced is None:
        type_name = f"class {value.__name__}" if issubclass(cls, type) else cls.__name__
        raise UnserializableValueError(type_name)
    # Two callbacks that share a mutable value would each load a separate copy of it.
    # Framework functions are exempt, since they never mutate the values that they capture.
    if cls is types.FunctionType and not _is_framework_function(value):
        _check_immutable(reduced[1], references)
    elif cls is functools.partial and not _is_framework_function(value.func):
        _check_immutable((*value.args, *value.keywords.values()), references)
    elif cls in (types.MethodType, types.BuiltinMethodType):
        _check_immutable(value.__self__, references)
    return reduced


def _reduce_losslessly(value: Any) -> ReduceValue | None:
    cls = type(value)
    # JAX interns many of its objects, so that reconstructing one returns the same object.
    may_be_interned = hasattr(cls, "__getnewargs_ex__") or isinstance(value, enum.Enum)
    if not _has_value_semantics(value) and not may_be_interned:
        return None
    try:
        reducer = copyreg.dispatch_table.get(cls)
        reduced = tuple(reducer(value) if reducer else value.__reduce_ex__(4))[:3]
        copy = _rebuild_object(*reduced)
    except Exception:  # The exception type depends on the object.
        return None
    if copy is value or (_has_value_semantics(value) and are_equivalent(copy, value)):
        return _rebuild_object, reduced
    return None


def _is_framework_function(function: object) -> bool:
    return (
        type(function) is types.FunctionType
        and origins.get_module_and_origin(function)[1] == CodeOrigin.FRAMEWORK
    )


def _check_immutable(value: object, references: ReferenceTable) -> None:
    if type(value) is frozendict:
        _check_immutable(tuple(value.values()), references)
    elif type(value) is tuple:
        for item in value:
            _check_immutable(item, references)
    elif type(value).__hash__ is None and not references.find_reference(value):
        raise UnserializableValueError(type(value).__name__)


def _rebuild_object(constructor: Any, arguments: Any, state: Any = None) -> object:
    """Evaluate the result of `__reduce__`. Unlike pickle, this bypasses a frozen `__setattr__`."""
    value = constructor(*arguments)
    if state is not None and hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return value
    for attributes in state if type(state) is tuple else [state]:
        for name, attribute in (attributes or {}).items():
            object.__setattr__(value, name, attribute)
    return value


def _rebuild_treedef(node_data: Any, *children: jax.tree_util.PyTreeDef) -> jax.tree_util.PyTreeDef:
    return jax.tree_util.PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, node_data, children
    )


def _rebuild_array(dtype_name: str, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.dtype(dtype_name)).reshape(shape).copy()


def get_device_by_id(platform: str, device_id: int) -> jax.Device:
    return next(device for device in jax.devices(platform) if device.id == device_id)


def _bind_method(function: Callable[..., object], instance: object) -> types.MethodType:
    return types.MethodType(function, instance)


def reduce_closure(function: types.FunctionType, references: ReferenceTable) -> ReduceValue | None:
    """Reduce `function` to the index of its code in an enclosing function, and its cell values.

    Return `None` if `references` has no enclosing function, or if `function` assigns to a cell.
    """
    enclosing = references.find_enclosing_function(function)
    if enclosing is None or enclosing.__globals__ is not function.__globals__:
        return None
    code = function.__code__
    candidates = enumerate(bytecode.iter_code_objects(enclosing.__code__))
    code_index = next((index for index, candidate in candidates if candidate is code), None)
    if code_index is None or _assigns_free_variable(code):
        return None
    try:
        cell_values = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A cell is empty.
        return None
    attributes = {"__name__": function.__name__, "__qualname__": function.__qualname__}
    arguments = (
        enclosing,
        code_index,
        equinox_errors.get_serializable_cells(function, cell_values),
        function.__defaults__,
        tuple((function.__kwdefaults__ or {}).items()),
        tuple((attributes | vars(function)).items()),
    )
    return _rebuild_closure, arguments


def _assigns_free_variable(code: types.CodeType) -> bool:
    return any(
        instruction.opname in ("STORE_DEREF", "DELETE_DEREF")
        and instruction.argval in code.co_freevars
        for nested_code in bytecode.iter_code_objects(code)
        for instruction in dis.get_instructions(nested_code)
    )


def _rebuild_closure(
    enclosing: types.FunctionType,
    code_index: int,
    cell_values: Iterable[object],
    defaults: tuple[object, ...] | None,
    keyword_defaults: Iterable[tuple[str, object]],
    attributes: Iterable[tuple[str, object]],
) -> types.FunctionType:
    code = list(bytecode.iter_code_objects(enclosing.__code__))[code_index]
    closure = tuple(map(types.CellType, cell_values))
    function = types.FunctionType(code, enclosing.__globals__, None, defaults, closure)
    function.__kwdefaults__ = dict(keyword_defaults) or None
    for name, value in attributes:
        setattr(function, name, value)
    return function
