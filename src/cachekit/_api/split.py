"""Defines `split`, which decorates functions by name. It imports JAX only once a target exists."""

import contextlib
import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from cachekit._api import import_hooks, main_script
from cachekit._api.keywords import BoundaryOption, CompilerOptions, parse_options
from cachekit._api.management.cache import CacheLike
from cachekit._errors import CachekitError
from cachekit._options import Options
from cachekit._settings import ConstantsMode, TraceMode

_NAME_EXAMPLES = "such as mujoco.mjx:step or my_models:Block.__call__"


class FunctionName(NamedTuple):
    """A parsed `module:function` or `module:Class.method`."""

    module: str
    path: tuple[str, ...]

    @classmethod
    def from_string(cls, text: object) -> FunctionName:
        if not isinstance(text, str):
            raise TypeError(f"A name to split must be a string, {_NAME_EXAMPLES}, not {text!r}.")
        module, colon, path = map(str.strip, text.partition(":"))
        module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
        if not all(map(str.isidentifier, f"{module}.{path}".split("."))):
            is_dotted = (
                not colon and "." in module and all(map(str.isidentifier, module.split(".")))
            )
            hint = f" Did you mean {':'.join(module.rsplit('.', 1))}?" if is_dotted else ""
            raise CachekitError(f"{text!r} is not module:function, {_NAME_EXAMPLES}.{hint}")
        return cls(module, tuple(path.split(".")))

    def __str__(self) -> str:
        return f"{self.module}:{'.'.join(self.path)}"


type OnFoundCallback = Callable[[FunctionName, object], None]
"""A callback that gets each name with its function, just before the function is replaced."""


class SplitHandle:
    """The result of `split`. As a context manager, it calls `undo` on exit."""

    def __init__(
        self,
        options: Options,
        static_argnums: int | Iterable[int] = (),
        static_argnames: str | Iterable[str] = (),
        on_found: OnFoundCallback | None = None,
    ) -> None:
        self._options = options
        self._static_argnums = static_argnums
        self._static_argnames = static_argnames
        self._on_found = on_found
        self._undo_stack = contextlib.ExitStack()
        self._targets: list[FunctionName] = []
        self._subfunctions: list[tuple[Any, str]] = []
        """The subfunctions that were created, each with the name that its events show."""

    def undo(self) -> None:
        """Restore the original functions. Calls that JAX has already traced stay split."""
        self._undo_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<split of {', '.join(map(str, self._targets))}>"

    def _add_target(
        self,
        target: FunctionName,
        script_module: str | None = None,
        make_context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """Patch `target`, inside `make_context()`, as soon as it is defined.

        `script_module` is the module name of a main script that has not started yet.
        """

        def patch(module: ModuleType) -> None:
            with make_context():
                self._patch_target(target, module)

        self._targets.append(target)
        if script_module is not None:
            name = target.path[0]
            if target.module in (script_module, "__main__"):
                self._undo_stack.callback(main_script.register_definition_hook(name, patch))
            elif f"{target.module}.py" in (Path(argument).name for argument in sys.orig_argv):
                cancel_hook = main_script.register_definition_hook(name, patch, target.module)
                self._undo_stack.callback(cancel_hook)
        if script_module is None or target.module != "__main__":
            self._undo_stack.callback(import_hooks.register_import_hook(target.module, patch))

    def _patch_target(self, target: FunctionName, module: ModuleType) -> None:
        # Import JAX first, because its import hooks import cachekit modules.
        importlib.import_module("jax")
        from cachekit import _events, _jax  # noqa: F401  `_jax` must be imported before Equinox.
        from cachekit._api.named_subfunction import NamedSubfunction
        from cachekit._api.static_arguments import StaticArguments
        from cachekit._api.subfunction import Subfunction
        from cachekit._api.wrapper import get_callable_name

        parent = _resolve_parent(target, module)
        name = target.path[-1]
        raw_attribute = inspect.getattr_static(parent, name, None)
        fun: Any
        if isinstance(raw_attribute, staticmethod | classmethod):
            fun = raw_attribute.__func__
        else:
            fun = getattr(parent, name)
        _check_is_function(fun, target)
        if self._on_found:
            self._on_found(target, fun)
        for subfunction, display_name in self._subfunctions:
            if fun is subfunction:  # `target` is an alias of an earlier target.
                _events.emit(_events.SplitTargetPatched(str(target), display_name))
                fun._usage.names.append(str(target))
                return
        if type(fun) is Subfunction:  # It is already decorated, and keeps its author's options.
            _events.emit(_events.SplitTargetCalled(str(target)))
            return
        display_name = self._options.name or (
            get_callable_name(fun, "__qualname__") if len(target.path) > 1 else name
        )
        subfunction = NamedSubfunction(
            fun,
            StaticArguments.from_function(fun, self._static_argnums, self._static_argnames),
            dataclasses.replace(self._options, name=display_name),
        )
        subfunction._usage.names.append(str(target))
        self._subfunctions.append((subfunction, display_name))
        _events.emit(_events.SplitTargetPatched(str(target), display_name))
        self._undo_stack.callback(setattr, subfunction._usage, "is_undone", True)
        if isinstance(parent, ModuleType):
            self._undo_stack.callback(_rebind_globals, subfunction, fun)
            _rebind_globals(fun, subfunction)
            setattr(parent, name, subfunction)  # `fun` may come from the module's `__getattr__`.
        else:
            self._replace_attribute(target, parent, raw_attribute, subfunction)

    def _replace_attribute(
        self, target: FunctionName, parent: object, raw_attribute: object, replacement: Any
    ) -> None:
        """Set `target` on a class or an instance, such that it binds as `raw_attribute` did."""
        name = target.path[-1]
        if isinstance(parent, type):
            if isinstance(raw_attribute, staticmethod | classmethod):
                replacement = type(raw_attribute)(replacement)
            elif not hasattr(type(raw_attribute), "__get__"):
                replacement = staticmethod(replacement)
        is_own_attribute = name in getattr(parent, "__dict__", ())
        try:
            setattr(parent, name, replacement)
        except (AttributeError, TypeError) as error:
            raise CachekitError(f"{target} cannot be replaced: {error}") from None
        if is_own_attribute:
            self._undo_stack.callback(setattr, parent, name, raw_attribute)
        else:
            self._undo_stack.callback(delattr, parent, name)


def split(
    *names: str,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    name: str | None = None,
    cache: CacheLike = None,
    boundary: BoundaryOption = "auto",
    trace: TraceMode | None = None,
    depends_on: object = (),
    compiler_options: CompilerOptions = None,
    tile: int | None = None,
    constants: ConstantsMode | None = None,
) -> SplitHandle:
    """Apply `cached_subfunction` to functions and methods by name.

    Args:
        *names: Each is `module:function` or `module:Class.method`. A module that is not imported
            yet is patched when it is imported.
        static_argnums: Indices of arguments that are not traced, as in `jax.jit`.
        static_argnames: Names of arguments that are not traced.
        name: The name in events and listings.
        cache: A `Cache` or a directory. The default is the one set by `configure`.
        boundary: As in `cached_subfunction`.
        trace: As in `cached_subfunction`.
        depends_on: As in `cached_subfunction`.
        compiler_options: As in `cached_subfunction`.
        tile: As in `cached_subfunction`.
        constants: As in `cached_subfunction`.

    Returns:
        A handle whose `undo()` restores the functions. A `with` block calls `undo()` on exit.

    Raises:
        CachekitError: If a name is malformed, or does not refer to a replaceable function.
        TypeError: If `names` is empty, or an argument has the wrong type.
        ValueError: If an option has an invalid value.
    """
    if not names:
        raise TypeError(f"split takes at least one name, {_NAME_EXAMPLES}.")
    targets = list(dict.fromkeys(map(FunctionName.from_string, names)))
    options = parse_options(
        name, cache, boundary, trace, depends_on, compiler_options, tile, constants
    )
    handle = SplitHandle(options, static_argnums, static_argnames)
    with contextlib.ExitStack() as undo_on_error:
        undo_on_error.enter_context(handle)
        for target in targets:
            check_target_module(target)
            handle._add_target(target)
        undo_on_error.pop_all()
    return handle


def check_target_module(target: FunctionName) -> None:
    try:
        import_hooks.check_module_exists(target.module)
    except CachekitError as error:
        raise CachekitError(f"Cannot split {target}. {error}") from None


def _resolve_parent(target: FunctionName, module: ModuleType) -> object:
    """Return the module, class or instance that has `target` as an attribute."""
    value: object = module
    for index, name in enumerate(target.path):
        parent = value
        value = getattr(parent, name, None)
        if value is None:
            prefix = f"{target.module}:" + "".join(f"{part}." for part in target.path[:index])
            suffix = "".join(f".{part}" for part in target.path[index + 1 :])
            hint = import_hooks.format_suggestion(name, dir(parent), prefix, suffix)
            raise CachekitError(f"Cannot split {target}: {prefix[:-1]} has no {name!r}.{hint}")
    return parent


def _check_is_function(fun: object, target: FunctionName) -> None:
    if isinstance(fun, type):
        methods = [
            name for name in ("__call__", "step", *vars(fun)) if _is_public_method(fun, name)
        ]
        hint = f" Did you mean {target}.{methods[0]}?" if methods else ""
        raise CachekitError(f"Cannot split {target}: it is a class. Name a method of it.{hint}")
    if not callable(fun):
        raise CachekitError(f"Cannot split {target}: it is a {type(fun).__name__}, not a function.")


def _is_public_method(cls: type, name: str) -> bool:
    is_public = name == "__call__" or not name.startswith("_")
    return is_public and inspect.isfunction(inspect.getattr_static(cls, name, None))


def _rebind_globals(old: object, new: object) -> None:
    """Replace `old` with `new` in every module, to cover `from module import function`."""
    for namespace in _iter_module_namespaces():
        for name in [name for name, value in list(namespace.items()) if value is old]:
            namespace[name] = new


def _iter_module_namespaces() -> Iterator[dict[str, object]]:
    from cachekit._trace_cache.guards.origins import get_namespace

    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            yield get_namespace(module)
