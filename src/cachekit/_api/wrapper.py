"""Defines `FunctionWrapper`, the base class of subfunctions and of the proxy of `cachekit.jit`."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import jax

from cachekit import _runtime, _settings
from cachekit._api import pickling
from cachekit._api.static_arguments import StaticArguments
from cachekit._calls import CallInfo, CallLabel, SubfunctionState, mode
from cachekit._calls.reporter import SplitOrigin
from cachekit._errors import CachekitError
from cachekit._options import Options
from cachekit._reasons import FallbackKind, Reason
from cachekit._trace_cache.guards import ExplicitDependencies

_CLASS_PATHS_BY_ORIGIN = {
    "decorator": "subfunction:Subfunction",
    "name": "named_subfunction:NamedSubfunction",
    "jit": "jit:JitProxy",
}


class FunctionWrapper(ExplicitDependencies):
    """A function with its static arguments and decorator options."""

    # `__dict__` is reserved for the user's attributes. The slots of all subclasses are declared
    # here, so that `__setstate__` can assign `__class__`.
    __slots__ = (
        "_fun",
        "_get_specialization",
        "_is_copy_unsupported",
        "_leaf_policy",
        "_name",
        "_options",
        "_signature_history",
        "_static_arguments",
        "_subfunction_state",
        "_usage",
    )
    _origin: SplitOrigin

    def __init__(
        self,
        fun: Callable[..., Any],
        static_arguments: StaticArguments,
        options: Options,
    ) -> None:
        functools.update_wrapper(self, fun, updated=())  # type: ignore[arg-type]
        self._fun = fun
        self._static_arguments = static_arguments
        self._options = options
        self._name = options.name or ""
        self._subfunction_state = SubfunctionState()

    def __reduce__(self) -> Any:
        if pickling.can_pickle_by_reference(self, self._fun, sys._getframe(1)):
            return self.__qualname__  # type: ignore[attr-defined]
        fun = None if self._fun is call_module else self._fun
        data = pickling.serialize_options(self._static_arguments, self._options)
        # `id` is a placeholder. `fun` may refer to this object, so it is restored from the state.
        return sys.modules["cachekit"].cached_subfunction, (id,), (fun, data, self._origin)

    def __setstate__(self, state: tuple[object, dict[str, object], SplitOrigin]) -> None:
        fun, options, origin = state
        vars(self).clear()
        cls = pkgutil.resolve_name(f"cachekit._api.{_CLASS_PATHS_BY_ORIGIN[origin]}")
        self.__class__ = cls
        cls.__init__(
            self, call_module if fun is None else fun, *pickling.deserialize_options(options)
        )

    def _get_trace_dependencies(self) -> tuple[object, ...]:
        """Return what a caller's trace depends on, apart from the attributes in `__dict__`."""
        return (
            self._fun,
            self._static_arguments,
            self._options.boundary or "auto",
            self._options.trace,
            self._options.depends_on,
            self._options.compiler_options,
            self._options.tile,
            self._options.constants,
        )

    def _resolve_call_options(self) -> Options | None:
        """Return the options under the current settings, or `None` to call the plain function."""
        boundary = self._options.boundary
        if boundary == "inline" or _settings.DISABLE.read() or jax.config.jax_disable_jit:
            return None
        options = self._options.resolve(mode.get_current_mode().store_override)
        incompatibility = _runtime.find_split_incompatibility(options.store)
        if not incompatibility:
            return options
        detail = (
            f"{incompatibility}. Upgrade jax-cachekit, or install a JAX version that it supports."
        )
        if options.boundary != "auto":
            raise CachekitError(f"The {boundary} boundary is unavailable: {detail}")
        message = f"Every subfunction is inlined, not split: {detail}"
        reason = Reason(FallbackKind.INCOMPATIBLE_JAX, detail)
        self._make_call_info(options).reporter.report_fallback(
            message, "fallback", reason, once_per_process=True
        )
        return None

    def _make_call_info(self, options: Options) -> CallInfo:
        label = CallLabel(self._name, get_callable_name(self._fun, "__qualname__"))
        return CallInfo(
            label,
            options,
            origin=self._origin,
            should_warn_if_traced=self._options.trace == "cached",
            subfunction_state=self._subfunction_state,
        )


def call_module(self: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call the module `self`. A decorated Equinox module is a subfunction of this function."""
    return self(*args, **kwargs)


def get_callable_name(fun: object, attribute: str = "__name__") -> str:
    if isinstance(fun, functools.partial):
        return get_callable_name(fun.func, attribute)
    return str(getattr(fun, attribute, getattr(type(fun), attribute)))
