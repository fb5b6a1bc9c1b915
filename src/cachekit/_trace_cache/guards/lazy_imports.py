"""Inspects the proxy that `lazy import` binds, without importing anything.

A proxy whose target is already imported is treated as that target, so resolving it changes no
state. Any other proxy is identified by its name. For a third-party module, the package version
covers the contents. User modules have no version, so a fingerprint imports those that the code
names.
"""

import gc
import importlib.util
import sys
from types import LazyImportType, ModuleType
from typing import Any

from cachekit._code_origin import CodeOrigin, get_code_origin
from cachekit._trace_cache.guards import origins

_MISSING = sentinel("_MISSING")


def get_target_path(proxy: LazyImportType) -> tuple[str, ...]:
    """Return the module that `proxy` imports, followed by the attributes that it then reads."""
    # The proxy has no accessors, and its repr does not delimit the module name.
    referents = (
        referent
        for referent in gc.get_referents(proxy)
        if type(referent) in (str, tuple, LazyImportType)
    )
    source = next(referents)
    members = next(referents, None)
    if type(source) is LazyImportType:
        return *get_target_path(source), str(members)
    if type(members) is str:
        return source, members
    return (source,) if members else (source.partition(".")[0],)  # `import a.b` binds `a`.


def peek_target(value: Any, visiting: tuple[object, ...] = ()) -> Any:
    """Return the target of a proxy if that needs no import. Otherwise return `value` itself."""
    if type(value) is not LazyImportType or value in visiting:
        return value
    module, *attributes = get_target_path(value)
    target: Any = sys.modules.get(module) or _MISSING
    for name in attributes:
        if not issubclass(type(target), ModuleType):
            return value
        target = peek_target(origins.get_namespace(target).get(name, _MISSING), (*visiting, value))
    return value if target is _MISSING or type(target) is LazyImportType else target


def is_user_module(name: str) -> bool:
    """Return whether the module `name`, which need not be imported, exists and is user code."""
    package = name.partition(".")[0]
    if package in sys.modules:
        namespace = origins.get_namespace_by_name(package)
        file = namespace.get("__file__")
        directories = namespace.get("__path__")
    elif spec := importlib.util.find_spec(package):
        file = spec.origin if spec.has_location else None
        directories = spec.submodule_search_locations
    else:
        return False
    return get_code_origin(package, file or next(iter(directories or ()), None)) == CodeOrigin.USER


def is_resolved_non_user_import(old: object, new: object) -> bool:
    """Return whether `old` is a lazy import of a non-user module, and `new` is its target."""
    if type(old) is not LazyImportType:
        return False
    return peek_target(old) is new and not is_user_module(get_target_path(old)[0])
