"""Reads the metadata of a definition, such as annotations, docstrings and ABC registrations."""

import abc
import collections
import contextlib
import functools
import pathlib
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cachekit._trace_cache.guards import bytecode
from cachekit._trace_cache.guards.lazy_imports import peek_target
from cachekit._trace_cache.guards.object_state import find_dict_getter, get_qualname

METADATA_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"),
    *("__static_attributes__", "__annotations__", "__annotations_cache__", "__annotate__"),
    *("__annotate_func__", "__orig_bases__", "__parameters__", "__type_params__", "_abc_impl"),
    *("_value2member_map_", "__signature__", "__builtins__", "__spec__", "__loader__"),
    *("__file__", "__cached__", "__path__", "__warningregistry__"),
}
"""Attributes that `ObjectState` omits. `select_metadata` returns those that user code can read."""

_READABLE_ATTRIBUTES = {
    *(METADATA_ATTRIBUTES - {"__dict__", "__weakref__", "__builtins__", "_abc_impl"}),
    *("co_filename", "co_firstlineno"),
    "info",  # A `Path` caches the result of its first `stat` in this attribute.
}
_ANNOTATION_ATTRIBUTES = "__annotations__", "__annotate__", "__annotate_func__", "__signature__"
# The names and the functions of the standard library through which code reads those attributes.
_ATTRIBUTES_BY_ACCESSOR = {
    "__annotate__": _ANNOTATION_ATTRIBUTES,
    "__annotations__": _ANNOTATION_ATTRIBUTES,
    "annotationlib.get_annotate_from_class_namespace": _ANNOTATION_ATTRIBUTES,
    "annotationlib.get_annotations": _ANNOTATION_ATTRIBUTES,
    "from_callable": _ANNOTATION_ATTRIBUTES,  # A method of `inspect.Signature`.
    "inspect.getdoc": ("__doc__",),
    "inspect.getfullargspec": _ANNOTATION_ATTRIBUTES,
    "inspect.signature": _ANNOTATION_ATTRIBUTES,
    "types.get_original_bases": ("__orig_bases__",),
    "typing.get_type_hints": _ANNOTATION_ATTRIBUTES,
}
_TYPES_WITH_METADATA = (
    types.ModuleType,
    types.CodeType,
    property,
    classmethod,
    functools.cached_property,
)
_get_class_namespace = vars(type)["__dict__"].__get__


def select_metadata(names: set[str]) -> set[str]:
    """Return the omitted attributes that code can read, given the `names` that it uses."""
    indirect = (_ATTRIBUTES_BY_ACCESSOR[name] for name in names & _ATTRIBUTES_BY_ACCESSOR.keys())
    return (names & _READABLE_ATTRIBUTES).union(*indirect)


def may_have_metadata(value: object, name: str) -> bool:
    if name == "info":
        return issubclass(type(value), pathlib.Path)
    return callable(value) or issubclass(type(value), _TYPES_WITH_METADATA)


def get_metadata(value: Any, name: str) -> object:
    """Return the attribute `name` of `value`, or `None`, without calling a hook of its class."""
    cls = type(value)
    if name == "info":
        return getattr(value, "_info", None)
    if name == "__annotations__" and issubclass(cls, type | types.FunctionType | types.ModuleType):
        return get_annotations(value)
    if name == "__doc__" and issubclass(cls, type):
        return _remove_addresses(vars(type)["__doc__"].__get__(value))
    if cls is types.FunctionType or cls is types.CodeType or cls is property:
        return getattr(value, name, None)
    get_dict = find_dict_getter(cls)
    return get_dict(value).get(name) if get_dict else None


def get_declarations(value: Any) -> tuple[object, ...]:
    """Return the annotations, docstring, signature and type parameters of a function or class.

    The result for a class also has its original bases and its ABC registrations.
    """
    if type(value) is types.FunctionType:
        signature = vars(value).get("__signature__")
        doc = _remove_addresses(value.__doc__)
        return get_annotations(value), doc, signature, value.__type_params__
    namespace = _get_class_namespace(value)
    names = "__signature__", "__type_params__", "__orig_bases__"
    return (
        get_annotations(value),
        _get_explicit_docstring(value, namespace),
        *map(namespace.get, names),
        *get_abc_registrations(value),
    )


def _get_explicit_docstring(cls: type, namespace: Mapping[str, object]) -> object:
    """Return the docstring of `cls`, unless it is the one that a dataclass generates lazily."""
    doc = namespace.get("__doc__")
    if type(doc) is not str:
        return None
    if "__dataclass_fields__" in namespace:
        name = re.escape(vars(type)["__name__"].__get__(cls))
        if re.fullmatch(rf"{name}(\(.*\))?", doc, re.DOTALL):
            return None
    return _remove_addresses(doc)


def _remove_addresses(doc: object) -> object:
    return re.sub(" at 0x[0-9a-f]+", "", doc) if type(doc) is str else doc


def get_annotate_function(value: Any) -> object:
    """Return the function that evaluates the annotations of a function, class or module."""
    if type(value) is types.FunctionType:
        return value.__annotate__
    base = type if issubclass(type(value), type) else types.ModuleType
    namespace = vars(base)["__dict__"].__get__(value)
    return namespace.get("__annotate__") or namespace.get("__annotate_func__")


def get_annotations(value: Any) -> object:
    """Return the annotations of a function, class or module, as `evaluate_deferred` does."""
    annotate = get_annotate_function(value)
    if type(value) is types.FunctionType:
        return evaluate_deferred(annotate, lambda: value.__annotations__ or None)
    base = type if issubclass(type(value), type) else types.ModuleType
    namespace = vars(base)["__dict__"].__get__(value)
    if annotate is None:  # The descriptor would add an empty dictionary to the namespace.
        return namespace.get("__annotations__") or namespace.get("__annotations_cache__") or None
    return evaluate_deferred(annotate, lambda: vars(base)["__annotations__"].__get__(value) or None)


def evaluate_deferred(evaluator: object, get_value: Callable[[], object]) -> object:
    """Return the lazily evaluated result of `get_value`, or else the `evaluator` that defines it.

    Python caches the value, so the state is the same whether or not it has been read before.
    `evaluator` is returned if it would import a module or raise, as for a name that is defined only
    under `TYPE_CHECKING`. The dependency graph then follows it like any other function.
    """
    if type(evaluator) is types.FunctionType:
        for name in bytecode.get_referenced_names(evaluator.__code__):
            if type(peek_target(evaluator.__globals__.get(name))) is types.LazyImportType:
                return evaluator
    with contextlib.suppress(Exception):  # An annotation is an arbitrary expression.
        return get_value()
    return evaluator


def is_annotate_function(value: object) -> bool:
    return type(value) is types.FunctionType and value.__code__.co_name == "__annotate__"


def get_abc_registrations(cls: type) -> list[object]:
    """Return the ABCs that `cls` is registered with and its virtual subclasses, split by `None`."""
    abcs, subclasses = _index_abc_registries(abc.get_cache_token())
    if id(cls) not in abcs and id(cls) not in subclasses:
        return []
    return [*abcs.get(id(cls), ()), None, *subclasses.get(id(cls), ())]


@functools.lru_cache(maxsize=1)
def _index_abc_registries(_token: object) -> tuple[dict[int, list[type]], dict[int, list[type]]]:
    """Return, by class id, the ABCs that each class is registered with, and its virtual subclasses.

    A class does not record its registrations, and the ABC may be outside the dependency graph.
    """
    get_registry = sys.modules["_abc"]._get_dump
    pairs = [
        (base, cls)
        for base in _list_classes()
        if issubclass(type(base), abc.ABCMeta) and "_abc_impl" in _get_class_namespace(base)
        for reference in get_registry(base)[0]
        if (cls := reference()) is not None
    ]
    pairs.sort(key=lambda pair: [get_qualname(cls) for cls in pair])
    abcs = collections.defaultdict(list)
    subclasses: dict[int, list[type]] = collections.defaultdict(list)
    for base, cls in pairs:
        abcs[id(cls)].append(base)
        for ancestor in base.__mro__:
            if issubclass(type(ancestor), abc.ABCMeta):
                subclasses[id(ancestor)].append(cls)
    return abcs, subclasses


def _list_classes() -> Iterable[type]:
    classes: list[type] = [object]
    get_base = vars(type)["__base__"].__get__
    for base in classes:  # A class with several bases is added once, under its `__base__`.
        subclasses: list[type] = type.__subclasses__(base)
        if subclasses:
            classes += [cls for cls in subclasses if get_base(cls) is base]
    return classes
