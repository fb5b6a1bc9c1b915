"""Classifies an object as framework, third-party or user code, without running any of its code."""

import functools
import importlib.util
import sys
import types
from collections.abc import Mapping
from typing import Any

from cachekit import _jax
from cachekit._code_origin import CodeOrigin, get_code_origin, is_framework_module, is_user_file
from cachekit._trace_cache.guards.object_state import ObjectState, get_qualname

_IMMUTABLE_TYPE_FLAG = 1 << 8
_HEAP_TYPE_FLAG = 1 << 9
# Programs install their own hooks in these modules, and no trace calls those hooks.
_MODULES_WITH_USER_HOOKS = {
    "sys",
    "threading",
    "warnings",
    "logging",
    "os",
    "pdb",
    "signal",
    "atexit",
}
_is_user_file = functools.cache(is_user_file)


def get_namespace(module: types.ModuleType) -> dict[str, Any]:
    """Return the variables of `module` without `vars`, which would load a lazy module."""
    return vars(types.ModuleType)["__dict__"].__get__(module)


def get_namespace_origin(namespace: Mapping[str, object]) -> str:
    """Return the `CodeOrigin` of the module whose globals are `namespace`."""
    file = namespace.get("__file__")
    return get_code_origin(str(namespace.get("__name__")), file if type(file) is str else None)


def get_module_and_origin(definition: Any) -> tuple[str, str]:
    """Return the module name and the origin of `definition`: a function, class or module."""
    namespace: Mapping[str, Any]
    if type(definition) is types.FunctionType:  # Its `__module__` may be copied by `wraps`.
        namespace = definition.__globals__
        file = definition.__code__.co_filename
        module = str(namespace.get("__name__"))
        if file.startswith("<"):
            return module, get_namespace_origin(namespace)
        return module, get_code_origin(module, file)
    if issubclass(type(definition), type):
        namespace = get_namespace_by_name(vars(type)["__module__"].__get__(definition))
    else:
        namespace = get_namespace(definition)
    return str(namespace.get("__name__")), get_namespace_origin(namespace)


def get_library_and_name(value: Any, parent_library: str) -> tuple[str, str, str]:
    """Return the package that owns `value` ("" for the user), its module name and its `.name`.

    The last two are "" unless `value` is a function, class or module. `parent_library` owns the
    object that references `value`. A definition that non-user code creates dynamically, such as
    `jax.vmap(f)` or a class from `type()`, contains its parent's values, so it has its parent's
    owner.
    """
    cls = type(value)
    is_module = issubclass(cls, types.ModuleType)
    is_class = issubclass(cls, type)
    if not (is_module or is_class or cls is types.FunctionType):
        library = parent_library if parent_library and not _is_user_class(cls) else ""
        return library, "", ""
    module, origin = get_module_and_origin(value)
    name = "" if is_module else f".{get_qualname(value) if is_class else value.__qualname__}"
    if origin == CodeOrigin.USER:
        return "", module, name
    if is_module:
        belongs_to_parent = True
    elif is_class:
        belongs_to_parent = resolve_qualified_name(module, name[1:]) is not value
    else:
        belongs_to_parent = "<locals>" in value.__code__.co_qualname
    library = parent_library if belongs_to_parent else module.partition(".")[0]
    return library, module, name


def _is_user_class(cls: type) -> bool:
    return not _is_immutable_type(cls) and get_module_and_origin(cls)[1] == CodeOrigin.USER


def _is_immutable_type(cls: type) -> bool:
    flags = vars(type)["__flags__"].__get__(cls)
    return flags & (_HEAP_TYPE_FLAG | _IMMUTABLE_TYPE_FLAG) != _HEAP_TYPE_FLAG


def find_framework_name(value: Any) -> str | None:
    """Return the name that identifies a framework definition or a native class, or else `None`."""
    cls = type(value)
    if issubclass(cls, type):
        module, origin = get_module_and_origin(value)
        name = get_qualname(value)
        is_public = _is_immutable_type(value) or (
            origin == CodeOrigin.FRAMEWORK and resolve_qualified_name(module, name) is value
        )
        return f"{module}.{name}" if is_public else None
    if cls is not types.FunctionType and not (callable(value) and _is_framework_wrapper(cls)):
        return None
    unwrapped = _jax.unwrap_jit(value)
    if (
        type(unwrapped) is types.FunctionType
        and get_module_and_origin(unwrapped)[1] != CodeOrigin.FRAMEWORK
    ):
        return None
    return find_exported_name(value)


def find_exported_name(value: object) -> str | None:
    """Return the full name of `value` if a framework module exports it under that name."""
    module = str(getattr(value, "__module__", ""))
    name = str(getattr(value, "__name__", ""))
    is_framework = get_namespace_origin(get_namespace_by_name(module)) == CodeOrigin.FRAMEWORK
    if is_framework and resolve_qualified_name(module, name) is value:
        return f"{module}.{name}"
    return None


def _is_framework_wrapper(cls: type) -> bool:
    return get_qualname(cls) in (
        "builtin_function_or_method",
        "PjitFunction",
        "_ArrayFunctionDispatcher",
    )


def get_namespace_by_name(module_name: object) -> Mapping[str, Any]:
    """Return the variables of the imported module `module_name`, or an empty mapping."""
    module = sys.modules.get(module_name) if type(module_name) is str else None
    return get_namespace(module) if issubclass(type(module), types.ModuleType) else {}  # type: ignore[arg-type]


def resolve_qualified_name(module: str, qualname: str) -> object:
    """Return the object named `qualname` in the imported module `module`, or `None`."""
    variable, *attributes = qualname.split(".")
    value = get_namespace_by_name(module).get(variable)
    for attribute in attributes:
        value = vars(value).get(attribute) if issubclass(type(value), type) else None
    return value


def is_third_party_module(module: str) -> bool:
    """Return whether `module` is imported and belongs to a third-party package."""
    return get_namespace_origin(get_namespace_by_name(module)) == CodeOrigin.THIRD_PARTY


def list_framework_patches() -> list[tuple[str, str, object]]:
    """Return the user functions that are patched into the framework, which the graph skips.

    Each result has the name of the patched module or class, the attribute name and the function.
    """
    namespaces: list[tuple[str, Mapping[str, Any]]] = []
    for name, module in sorted(sys.modules.copy().items()):
        if (
            is_framework_module(name)
            and type(module) is types.ModuleType
            and name not in _MODULES_WITH_USER_HOOKS
        ):
            variables = vars(module).copy()
            classes = (value for value in variables.values() if issubclass(type(value), type))
            namespaces.append((name, variables))
            namespaces += [
                (get_qualname(cls), vars(cls))
                for cls in classes
                if vars(cls).get("__module__") == name
            ]
    return [
        (name, attribute, value)
        for name, variables in namespaces
        for attribute, value in list(variables.items())
        if type(value) is types.FunctionType
        and _is_user_file(value.__code__.co_filename)
        and get_module_and_origin(value)[1] == CodeOrigin.USER
        and "__name__" in value.__globals__  # SciPy generates wrappers in a namespace of their own.
    ]


def read_import_state(module: str) -> ObjectState:
    """Return a state with whether `module` is importable, and the module if it is imported."""
    if module in sys.modules:
        return ObjectState(True, attributes={"module": sys.modules[module]})
    parent = module.rpartition(".")[0]
    # `find_spec` would import the parent.
    if parent and "__path__" not in get_namespace_by_name(parent):
        return ObjectState(parent not in sys.modules)
    return ObjectState(importlib.util.find_spec(module) is not None)
