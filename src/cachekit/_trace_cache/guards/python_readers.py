"""Type handlers for the objects of Python and its standard library."""

import abc
import annotationlib
import collections
import contextvars
import copyreg
import datetime
import functools
import gc
import inspect
import io
import logging
import operator
import os
import pathlib
import random
import re
import sys
import threading
import types
import typing
import weakref
from array import array as NativeArray
from collections.abc import Callable, Iterable, Mapping, Sequence
from string.templatelib import Interpolation, Template
from typing import Any

import jax
import jax.extend.core
import numpy as np

from cachekit import _jax
from cachekit._code_origin import CodeOrigin
from cachekit._trace_cache.guards import lazy_imports, metadata, origins
from cachekit._trace_cache.guards.metadata import METADATA_ATTRIBUTES
from cachekit._trace_cache.guards.object_state import (
    MAPPING,
    ObjectState,
    TypeHandler,
    get_qualname,
    is_plain_data,
)

_DESCRIPTOR_TYPES = (
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
)
_NAMEDTUPLE_FIELD_TYPE = type(vars(TypeHandler)["read"])
_IMMUTABLE_TYPES = (
    *(tuple, frozenset, frozendict, slice, sentinel, Template, Interpolation, re.Pattern),
    *(types.CodeType, types.MethodType, types.BuiltinFunctionType, property, *_DESCRIPTOR_TYPES),
    *(types.ModuleType, types.GenericAlias, types.UnionType, type(functools.Placeholder)),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller, _NAMEDTUPLE_FIELD_TYPE),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    jax.tree_util.PyTreeDef,
)
IMMUTABLE_TYPE_IDS = frozenset(map(id, _IMMUTABLE_TYPES))
"""The ids of the exact types whose instances have an immutable `ObjectState`."""
CACHED_FUNCTION_TYPE = type(functools.cache(len))
# `singledispatch` adds `_clear_cache`.
_FUNCTION_IGNORED_ATTRIBUTES = {*METADATA_ATTRIBUTES, "_clear_cache"}
_LOGGER_IGNORED_ATTRIBUTES = {
    *("name", "level", "parent", "propagate"),
    *("handlers", "filters", "manager", "_cache"),
}
_FLAX_REGISTRIES = [
    ("flax.nnx.graphlib", "GRAPH_REGISTRY"),
    ("flax.serialization", "_STATE_DICT_REGISTRY"),
]
_PATH_CACHE_ATTRIBUTES = {
    name for base in pathlib.Path.__mro__ for name in vars(base).get("__slots__", ())
}
# MJX's kernels create 300,000 objects in this cache, under keys that differ in each process.
_WARP_SOURCE_CACHE = "warp._src.codegen", "_shared_function_sources"


class ExplicitDependencies:
    """A base for cachekit objects that declare their trace dependencies, in place of their slots.

    The subclasses are in higher layers, which this package cannot import.
    """

    @abc.abstractmethod
    def _get_trace_dependencies(self) -> Sequence[object]: ...


class StateProbe:
    """Represents state that no single object contains, such as a subset of a module's variables."""

    def __init__(self, read: Callable[[], ObjectState]) -> None:
        self.read = read


def read_empty_state(value: object) -> ObjectState:
    return ObjectState()


def _make_fields_handler(*names: str) -> TypeHandler:
    return TypeHandler(lambda value: ObjectState(items=[getattr(value, name) for name in names]))


def _make_scalar_handler(base: Any, convert: Callable[[tuple[object, ...]], object]) -> TypeHandler:
    """Return a handler for the subclasses of `base`, a plain type such as `int`."""
    return TypeHandler(lambda value: ObjectState(items=[convert(base.__getnewargs__(value))]))


def _make_sequence_handler(base: Any) -> TypeHandler:
    return TypeHandler(lambda value: ObjectState(items=list(base.__iter__(value))))


def _make_mapping_handler(base: Any) -> TypeHandler:
    def read_mapping(value: object) -> ObjectState:
        pairs = list(base.items(value))
        return ObjectState(MAPPING, [*(key for key, _ in pairs), *(item for _, item in pairs)])

    return TypeHandler(read_mapping)


def _read_defaultdict(value: object) -> ObjectState:
    state = _make_mapping_handler(dict).read(value)
    factory = vars(collections.defaultdict)["default_factory"]
    state.attributes["default_factory"] = factory.__get__(value)
    return state


def _make_set_handler(base: Any) -> TypeHandler:
    def read_set(value: object) -> ObjectState:
        items = list(base.__iter__(value))
        if not all(type(item) in (int, float) for item in items):  # The order differs by process.
            items.sort(key=lambda item: ascii(item) if is_plain_data(item) else _get_sort_key(item))
        return ObjectState(items=items)

    return TypeHandler(read_set)


def _get_sort_key(value: Any) -> str:
    if type(value) is types.FunctionType:
        return f"{value.__qualname__} {value.__module__}"
    if issubclass(type(value), type):
        return f"{get_qualname(value)} {value.__module__}"
    name = inspect.getattr_static(value, "name", "")
    return get_qualname(type(value)) + (name if type(name) is str else "")


def _read_function(value: types.FunctionType) -> ObjectState:
    """Read the code and the defaults. `DependencyGraph` follows the globals and the cells."""
    items = value.__code__, value.__defaults__, value.__kwdefaults__
    return ObjectState((value.__name__, value.__qualname__), items)


def _read_class(value: type) -> ObjectState:
    entries = [
        registry[value] for registry in _list_registries(*_FLAX_REGISTRIES) if value in registry
    ]
    pytree_functions = _jax.find_pytree_functions(value) or ()
    return ObjectState(
        (get_qualname(value), value.__name__), (*value.__bases__, *pytree_functions, *entries)
    )


def _make_declarations_handler(
    read: Callable[[Any], ObjectState], ignored: set[str], covers_subclasses: bool
) -> TypeHandler:
    """Extend `read` with the annotations and other declarations, on which user code may depend."""

    def read_with_declarations(value: Any) -> ObjectState:
        state = read(value)
        state.items = (*state.items, None, *metadata.get_declarations(value))
        return state

    return TypeHandler(read_with_declarations, ignored, covers_subclasses)


def _list_registries(*locations: tuple[str, str]) -> list[Mapping[type, object]]:
    """Return the registry at each (module, variable) of `locations` whose module is imported."""
    modules = ((sys.modules.get(module), name) for module, name in locations)
    return [vars(module)[name] for module, name in modules if module and name in vars(module)]


def is_excluded_registry(value: object) -> bool:
    """Return whether `value` is a registry that is keyed by class or by function.

    The entries for a class are read with that class, and those for a function are derived from its
    code.
    """
    return type(value) is dict and any(
        value is registry
        for registry in (
            _jax.pytree_registry,
            *_list_registries(*_FLAX_REGISTRIES, _WARP_SOURCE_CACHE),
        )
    )


def _read_path(value: pathlib.PurePath) -> ObjectState:
    return ObjectState(pathlib.PurePath.__str__(value))


def _read_cell(value: types.CellType) -> ObjectState:
    try:
        return ObjectState(items=[value.cell_contents])
    except ValueError:  # The cell is empty.
        return ObjectState()


def _read_native_function(value: types.BuiltinFunctionType) -> ObjectState:
    owner = value.__self__
    if type(owner) is types.ModuleType or get_qualname(type(owner)).startswith(
        ("PyCapsule", "pybind11")
    ):
        owner = None
    return ObjectState((value.__module__, value.__name__), [owner])


def _read_descriptor(value: types.MethodDescriptorType) -> ObjectState:
    return ObjectState((getattr(value, "__module__", None), value.__qualname__))


def _read_lazy_import(proxy: types.LazyImportType) -> ObjectState:
    return ObjectState(lazy_imports.get_target_path(proxy), [lazy_imports.peek_target(proxy)])


def _read_type_declaration(value: Any) -> ObjectState:
    """Read a type parameter or a `type` alias."""
    names = "__name__", "__covariant__", "__contravariant__", "__infer_variance__"
    items = [getattr(value, "__type_params__", None)]
    for name, evaluator_name in _DEFERRED_ATTRIBUTES.items():
        if hasattr(type(value), name):
            evaluator = getattr(value, evaluator_name, None)
            get_value = functools.partial(getattr, value, name)
            items.append(metadata.evaluate_deferred(evaluator, get_value))
    return ObjectState([getattr(value, name, None) for name in names], items)


def _read_cached_function(value: object) -> ObjectState:
    """Read the entries of an `lru_cache`, which capture what the function read for each call."""
    entries: list[object] = []
    for referent in gc.get_referents(value):
        if type(referent) is dict and referent is not vars(value):
            # A bounded cache lists its keys and results, and repeats them in a dictionary of links.
            entries += [
                item
                for pair in referent.items()
                for item in pair
                if "lru_list" not in str(type(item))
            ]
        elif referent is not vars(value) and type(referent) not in (object, type):
            entries.append(referent)
    return ObjectState(items=entries)


def list_cached_arguments(function: object) -> list[tuple[object, ...]]:
    """Return the arguments of the entries of an `lru_cache` that are plain and positional."""
    tables = [
        referent
        for referent in gc.get_referents(function)
        if type(referent) is dict and referent is not vars(function)
    ]
    keys = (key if isinstance(key, tuple) else (key,) for table in tables for key in list(table))
    return list(filter(is_plain_data, keys))


def _read_context_variable(value: contextvars.ContextVar[object]) -> ObjectState:
    try:
        return ObjectState(value.name, [value.get()])
    except LookupError:
        return ObjectState(value.name)


def _read_explicit_dependencies(value: ExplicitDependencies) -> ObjectState:
    attributes = {
        name: attribute
        for name, attribute in list(vars(value).items())
        if name not in METADATA_ATTRIBUTES
    }
    return ObjectState(items=value._get_trace_dependencies(), attributes=attributes)


def _read_logger(value: logging.Logger) -> ObjectState:
    return ObjectState((value.name, value.getEffectiveLevel(), value.manager.disable))


def _read_lock(value: object) -> ObjectState:
    return ObjectState(repr(value).split()[0], process_local_description="a lock")


def _read_stream(value: io.TextIOWrapper) -> ObjectState:
    """Treat a readable stream as opaque, since no event reports its reads. Ignore written data."""
    if any(value is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        return ObjectState()
    is_write_only = type(value) is io.TextIOWrapper and not value.closed and not value.readable()
    if is_write_only:
        return ObjectState(items=[value.name])
    return ObjectState(opaque_description="an open file")


def read_via_reduce(value: object) -> ObjectState:
    """Read the values from which `copy` would rebuild `value`. Nothing is pickled."""
    cls = type(value)
    reducer = copyreg.dispatch_table.get(cls)
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # A global that is identified by name, such as `len`.
        module = str(getattr(value, "__module__", cls.__module__))
        if origins.get_namespace_origin(origins.get_namespace_by_name(module)) == CodeOrigin.USER:
            return ObjectState(
                opaque_description=f"a {get_qualname(cls)} whose state is only its name"
            )
        return ObjectState((module, reduced))
    items = [*reduced[:3], *(iterator and list(iterator) for iterator in reduced[3:5])]
    return ObjectState(items=items, has_copied_items=True)


def _read_random_generator(value: object) -> ObjectState:
    state = read_via_reduce(value)
    state.process_local_description = "a random number generator, which tracing would advance"
    return state


def map_types_to_handler(
    classes: Iterable[object], handler: TypeHandler
) -> dict[object, TypeHandler]:
    return dict.fromkeys(classes, handler)


# Each lazily evaluated attribute, mapped to the attribute that contains its evaluator.
_DEFERRED_ATTRIBUTES = {
    "__bound__": "evaluate_bound",
    "__constraints__": "evaluate_constraints",
    "__default__": "evaluate_default",
    "__value__": "evaluate_value",
}
_TYPE_DECLARATION_TYPES = (
    typing.TypeVar,
    typing.ParamSpec,
    typing.TypeVarTuple,
    typing.TypeAliasType,
)
_DICT_VIEW_TYPES: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
RANDOM_GENERATOR_TYPES = (
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
)

PYTHON_TYPE_HANDLERS: dict[Any, TypeHandler] = {
    **{cls: _make_scalar_handler(cls, operator.itemgetter(0)) for cls in (int, float, str, bytes)},
    **{cls: _make_sequence_handler(cls) for cls in (tuple, list)},
    collections.deque: TypeHandler(
        lambda value: ObjectState(value.maxlen, list(collections.deque.__iter__(value)))
    ),
    **{cls: _make_mapping_handler(cls) for cls in (dict, frozendict, collections.OrderedDict)},
    **{cls: _make_set_handler(cls) for cls in (set, frozenset)},
    collections.defaultdict: TypeHandler(_read_defaultdict),
    bytearray: TypeHandler(lambda value: ObjectState(items=[bytes(value)])),
    NativeArray: TypeHandler(
        lambda value: ObjectState(items=[value.typecode, NativeArray.tobytes(value)])
    ),
    pathlib.PurePath: TypeHandler(_read_path, _PATH_CACHE_ATTRIBUTES),
    slice: _make_fields_handler("start", "stop", "step"),
    **map_types_to_handler(
        _DICT_VIEW_TYPES, TypeHandler(lambda value: ObjectState(items=gc.get_referents(value)))
    ),
    sentinel: TypeHandler(lambda value: ObjectState((value.__name__, repr(value)))),
    Template: _make_fields_handler("strings", "interpolations"),
    Interpolation: _make_fields_handler("value", "expression", "conversion", "format_spec"),
    # Types.
    types.GenericAlias: _make_fields_handler("__origin__", "__args__", "__unpacked__"),
    types.UnionType: _make_fields_handler("__args__"),
    **map_types_to_handler(
        _TYPE_DECLARATION_TYPES, TypeHandler(_read_type_declaration, METADATA_ATTRIBUTES)
    ),
    # Its other slots are only used by `evaluate`, which no stored trace may call.
    annotationlib.ForwardRef: _make_fields_handler(
        "__forward_arg__", "__forward_module__", "__extra_names__"
    )._replace(ignored=None),
    # Code.
    types.LazyImportType: TypeHandler(_read_lazy_import),
    type: TypeHandler(_read_class, METADATA_ATTRIBUTES, covers_subclasses=True),
    types.FunctionType: TypeHandler(_read_function, _FUNCTION_IGNORED_ATTRIBUTES),
    # Code is immutable, so only the fingerprint reads it.
    types.CodeType: TypeHandler(read_empty_state),
    # `DependencyGraph` selects the variables of a module.
    types.ModuleType: TypeHandler(read_empty_state, ignored=None, covers_subclasses=True),
    types.CellType: TypeHandler(_read_cell),
    types.MethodType: _make_fields_handler("__func__", "__self__"),
    types.MethodWrapperType: _make_fields_handler("__name__", "__self__"),
    types.BuiltinFunctionType: TypeHandler(_read_native_function, covers_subclasses=True),
    functools.partial: _make_fields_handler("func", "args", "keywords")._replace(
        ignored=METADATA_ATTRIBUTES
    ),
    functools.cached_property: TypeHandler(read_empty_state, METADATA_ATTRIBUTES),
    property: _make_fields_handler("fget", "fset", "fdel")._replace(ignored=METADATA_ATTRIBUTES),
    **map_types_to_handler(
        (staticmethod, classmethod),
        _make_fields_handler("__func__")._replace(ignored=METADATA_ATTRIBUTES),
    ),
    **map_types_to_handler(_DESCRIPTOR_TYPES, TypeHandler(_read_descriptor)),
    CACHED_FUNCTION_TYPE: TypeHandler(_read_cached_function, METADATA_ATTRIBUTES),
    "builtins.instancemethod": _make_fields_handler("__func__"),
    **map_types_to_handler(
        ("nanobind.nb_func", "nanobind.nb_method"), TypeHandler(_read_descriptor)
    ),
    ExplicitDependencies: TypeHandler(
        _read_explicit_dependencies, ignored=None, covers_subclasses=True
    ),
    # State that depends on the thread, the context or the time.
    threading.local: TypeHandler(read_empty_state),
    contextvars.ContextVar: TypeHandler(_read_context_variable),
    weakref.ref: TypeHandler(
        lambda value: ObjectState(items=[weakref.ref.__call__(value)]), covers_subclasses=True
    ),
    logging.Logger: TypeHandler(_read_logger, _LOGGER_IGNORED_ATTRIBUTES),
    # `TraceGuard` and `Recording` cover the environment and the JAX settings.
    type(os.environ): TypeHandler(read_empty_state, ignored=None, covers_subclasses=True),
    type(jax.config): TypeHandler(read_empty_state, ignored=None),
    **map_types_to_handler(
        (type(threading.Lock()), type(threading.RLock())), TypeHandler(_read_lock)
    ),
    io.TextIOWrapper: TypeHandler(_read_stream, ignored=None, covers_subclasses=True),
    **map_types_to_handler(
        RANDOM_GENERATOR_TYPES, TypeHandler(_read_random_generator, covers_subclasses=True)
    ),
    # As a decorator, `jax.named_scope` stores the enclosing scope of its latest call.
    "jax._src.source_info_util.ExtendNameStackContextManager": TypeHandler(
        read_empty_state, {"prev"}
    ),
    StateProbe: TypeHandler(lambda probe: probe.read(), None),
}

DECLARATION_HANDLERS: dict[Any, TypeHandler] = {
    type: _make_declarations_handler(_read_class, METADATA_ATTRIBUTES, covers_subclasses=True),
    types.FunctionType: _make_declarations_handler(
        _read_function, _FUNCTION_IGNORED_ATTRIBUTES, covers_subclasses=False
    ),
}
