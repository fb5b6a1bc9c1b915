"""Runs a callback after a module is imported, and checks module names without importing them."""

import contextlib
import difflib
import functools
import importlib.machinery
import importlib.util
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from cachekit._errors import CachekitError

type ImportCallback = Callable[[ModuleType], None]
type CancelCallback = Callable[[], None]

# The usual post-import hook, such as wrapt's, is a finder on `sys.meta_path`. A finder is called
# only if no earlier one finds the module, and jaxtyping and pytest insert theirs first at any time.
# wrapt's hook also fires only once, and cannot be cancelled. This module patches
# `_init_module_attrs` instead, which Python calls just before it executes any module, whichever
# finder found it, and on a reload too.
_bootstrap: Any = sys.modules["_frozen_importlib"]
_registered_hooks: list[tuple[str, ImportCallback]] = []
# A callback imports the rest of cachekit, which needs these packages fully initialized. A callback
# that is triggered during the import of one of them is therefore deferred until that import ends.
_REQUIRED_PACKAGES = ("jax", "equinox")
_thread_state = threading.local()


def register_import_hook(module_name: str, callback: ImportCallback) -> CancelCallback:
    """Call `callback` now if the module is imported, and after each later execution of the module.

    The callback runs before the import statement returns, unless JAX or Equinox is being imported.
    """
    if module_name in sys.modules:
        callback(sys.modules[module_name])
    _patch_importlib()
    hook = module_name, callback
    _registered_hooks.append(hook)
    return lambda: _registered_hooks.remove(hook) if hook in _registered_hooks else None


@functools.cache
def _patch_importlib() -> None:
    original = _bootstrap._init_module_attrs

    def init_module_attrs(spec: Any, *args: object, **kwargs: object) -> ModuleType:
        module = original(spec, *args, **kwargs)
        if any(spec.name in (name, *_REQUIRED_PACKAGES) for name, _ in _registered_hooks):
            # A `LazyLoader` calls its own `loader` later, so that is the one to wrap.
            is_lazy = isinstance(spec.loader, importlib.util.LazyLoader)
            owner = spec.loader if is_lazy else spec
            if hasattr(owner.loader, "exec_module") and type(owner.loader) is not _HookedLoader:
                owner.loader = _HookedLoader(spec, owner.loader)
        return module

    _bootstrap._init_module_attrs = init_module_attrs


class _HookedLoader:
    """A proxy that replaces a module's loader until the module executes."""

    def __init__(self, spec: importlib.machinery.ModuleSpec, loader: Any) -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module_name = self._spec.name
        is_in_sys_modules = sys.modules.get(module_name) is module
        module.__loader__ = self._spec.loader = self._loader
        with _defer_callbacks() if module_name in _REQUIRED_PACKAGES else contextlib.nullcontext():
            self._loader.exec_module(module)
        if is_in_sys_modules:  # The module may have replaced its own entry with another object.
            module = sys.modules.get(module_name, module)
        callbacks = [callback for name, callback in _registered_hooks if name == module_name]
        for callback in callbacks:
            _run_or_defer(functools.partial(callback, module))


def _run_or_defer(callback: Callable[[], None]) -> None:
    if (deferred_callbacks := getattr(_thread_state, "deferred_callbacks", None)) is None:
        callback()
    else:
        deferred_callbacks.append(callback)


@contextlib.contextmanager
def _defer_callbacks() -> Iterator[None]:
    outer_callbacks = getattr(_thread_state, "deferred_callbacks", None)
    deferred_callbacks: list[Callable[[], None]] = []
    _thread_state.deferred_callbacks = deferred_callbacks
    try:
        yield
    finally:
        _thread_state.deferred_callbacks = outer_callbacks
    for callback in deferred_callbacks:
        _run_or_defer(callback)


def check_module_exists(module_name: str) -> None:
    """Raise `CachekitError` if the module does not exist.

    A parent package is imported only if the module cannot be found otherwise.
    """
    search_path: Sequence[str] | None = None
    components = module_name.split(".")
    for index, component in enumerate(components):
        name = ".".join(components[: index + 1])
        parent = ".".join(components[:index])
        if name in sys.modules:
            search_path = getattr(sys.modules[name], "__path__", [])
        elif spec := _find_module_spec(component, search_path):
            search_path = list(spec.submodule_search_locations or [])
        elif parent and parent not in sys.modules:  # A package can create submodules on import.
            importlib.import_module(parent)
            return check_module_exists(module_name)
        elif search_path and (spec := importlib.util.find_spec(name)):
            search_path = list(spec.submodule_search_locations or [])
        else:
            if parent and hasattr(sys.modules[parent], component):
                hint = f" Did you mean {parent}:{'.'.join(components[index:])}?"
            else:
                candidates = (module.name for module in pkgutil.iter_modules(search_path))
                hint = format_suggestion(component, candidates, name[: -len(component)])
            raise CachekitError(f"There is no module {name!r}.{hint}")
    return None


def _find_module_spec(
    name: str, search_path: Sequence[str] | None
) -> importlib.machinery.ModuleSpec | None:
    if search_path is None:
        return importlib.util.find_spec(name)
    return importlib.machinery.PathFinder.find_spec(name, search_path)


def format_suggestion(
    name: str, candidates: Iterable[str], prefix: str = "", suffix: str = ""
) -> str:
    """Return " Did you mean ...?" for the closest match to `name`, or "" if none is close."""
    candidates_by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower(), candidates_by_lowercase, 1)
    if not matches:
        return ""
    return f" Did you mean {prefix}{candidates_by_lowercase[matches[0]]}{suffix}?"
