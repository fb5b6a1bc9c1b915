"""Resolves code objects to the names that `split` accepts."""

import contextlib
import functools
import inspect
import os
import sys
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

from cachekit._api import library_support
from cachekit._api.named_subfunction import is_jitted
from cachekit._code_origin import CodeOrigin, get_code_origin
from cachekit._trace_cache.guards.origins import get_namespace

# Functions called by these modules get variables or random samples from implicit state.
_STATEFUL_MODULE_PREFIXES = ("flax.linen.", "haiku.", "numpyro.handlers", "numpyro.primitives")


@dataclass(frozen=True)
class CandidateFunction:
    code: CodeType
    module: str
    is_user_defined: bool
    name: str | None
    """The name to pass to `split`, or `None` for a local function or a library's private one."""
    fallback_reason: str | None = None
    is_root: bool = False
    """Whether `name` refers to a `jit` of the function that is called at the top level."""

    @property
    def is_method(self) -> bool:
        return "." in self.code.co_qualname

    @property
    def has_implicit_state(self) -> bool:
        return self.module.startswith(_STATEFUL_MODULE_PREFIXES)


class FunctionResolver:
    """Maps each code object to one `CandidateFunction`.

    Resolve code while the program runs, when the script's module is still loaded.
    """

    def __init__(self) -> None:
        self._functions_by_code_id: dict[int, tuple[CodeType, CandidateFunction]] = {}
        self._module_names_by_file: dict[str, str] = {}

    def resolve_code(self, code: CodeType) -> CandidateFunction:
        if id(code) not in self._functions_by_code_id:
            self._functions_by_code_id[id(code)] = code, self._describe_function(code)
        return self._functions_by_code_id[id(code)][1]

    def _describe_function(self, code: CodeType) -> CandidateFunction:
        if code.co_filename not in self._module_names_by_file:
            self._module_names_by_file = {
                code.co_filename: "__main__",
                **self._module_names_by_file,
                **_map_files_to_modules(),
            }
        module = self._module_names_by_file[code.co_filename]
        is_user_defined = get_code_origin(module, code.co_filename) == CodeOrigin.USER
        path = code.co_qualname.split(".")
        if not _path_resolves_to_code(code, module, path):
            return CandidateFunction(code, module, is_user_defined, None)
        top_level = getattr(sys.modules[module], path[0])
        fallback_reason = None
        if isinstance(top_level, type) and library_support.is_linen_module(top_level):
            fallback_reason = library_support.LINEN_FALLBACK_REASON
        name = (
            _format_user_function_name(code, module, path)
            if is_user_defined
            else _find_public_name(module, path)
        )
        return CandidateFunction(code, module, is_user_defined, name, fallback_reason)


def find_split_name(file: str, qualname: str) -> str | None:
    """Return the name for `split` of the function `qualname` in `file`, if it has one."""
    with contextlib.suppress(Exception):  # Attribute access can run arbitrary user code.
        module = sys.modules[_map_files_to_modules().get(file, "__main__")]
        function: Any = functools.reduce(getattr, qualname.split("."), module)
        return FunctionResolver().resolve_code(inspect.unwrap(function).__code__).name
    return None


def find_jitted_name(function: CandidateFunction) -> str | None:
    """Return the name of the `jit` of `function` in its module, if there is exactly one."""
    code = function.code
    module = sys.modules.get(function.module)
    if module is None:
        return None
    paths = [[name] for name in list(get_namespace(module))]
    if function.is_method and function.name:
        paths.append(code.co_qualname.split("."))
    paths = [
        path
        for path in paths
        if _is_jitted_attribute(module, path)
        and _path_resolves_to_code(code, function.module, path)
    ]
    return _format_user_function_name(code, function.module, paths[0]) if len(paths) == 1 else None


def _is_jitted_attribute(module: ModuleType, path: list[str]) -> bool:
    with contextlib.suppress(Exception):  # Attribute access can run arbitrary user code.
        return is_jitted(functools.reduce(getattr, path, module))
    return False


def _map_files_to_modules() -> dict[str, str]:
    modules = (item for item in list(sys.modules.items()) if issubclass(type(item[1]), ModuleType))
    namespaces = ((name, get_namespace(module)) for name, module in modules)
    return {
        namespace["__file__"]: name
        for name, namespace in namespaces
        if type(namespace.get("__file__")) is str
        and name in (namespace.get("__name__"), "__main__")
    }


def _path_resolves_to_code(code: CodeType, module: str, path: list[str]) -> bool:
    with contextlib.suppress(Exception):  # Attribute access can run arbitrary user code.
        function: Any = functools.reduce(getattr, path, sys.modules[module])
        return inspect.unwrap(getattr(function, "__func__", function)).__code__ is code
    return False


def _format_user_function_name(code: CodeType, module: str, path: list[str]) -> str:
    namespace = get_namespace(sys.modules[module])
    if module == "__main__" and (spec := namespace.get("__spec__")):
        module = spec.name
    elif module == "__main__":  # Python deletes its `__file__` before the exit handlers run.
        stem = os.path.splitext(os.path.basename(code.co_filename))[0]
        module = stem if stem.isidentifier() else module
    return f"{module}:{'.'.join(path)}"


def _find_public_name(module: str, path: list[str]) -> str | None:
    """Name a library function by the outermost package that exports it, unless it is private."""
    parts = module.split(".")
    top_level = getattr(sys.modules[module], path[0])
    for depth in range(1, len(parts) + 1):
        package = sys.modules.get(".".join(parts[:depth]))
        if isinstance(package, ModuleType) and get_namespace(package).get(path[0]) is top_level:
            is_private = any(
                part.startswith("_") and part != "__call__" for part in parts[:depth] + path
            )
            return None if is_private else f"{'.'.join(parts[:depth])}:{'.'.join(path)}"
    return None
