"""Defines the subfunction that `split` creates. It must accept every call of the original function.

The function's author did not request the split. A leaf is therefore traced only if the function
would trace it itself, and a call that cannot be traced separately from its caller is inlined.
"""

import dataclasses
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from cachekit import _events, _jax
from cachekit._api import jit, tracing
from cachekit._api.marshalling.arguments import CannotSplitError, summarize_error
from cachekit._api.marshalling.flattening import (
    ARRAYS_ONLY_POLICY,
    FILTER_JIT_POLICY,
    JIT_POLICY,
    LeafPolicy,
)
from cachekit._api.static_arguments import ArgsAndKwargs, StaticArguments
from cachekit._api.subfunction import NOT_SPLIT, Subfunction
from cachekit._code_origin import CodeOrigin
from cachekit._options import Options
from cachekit._reasons import FallbackKind, Reason
from cachekit._trace_cache.guards import origins


@dataclass
class SplitUsage:
    """The mutable state of a function that was split by name."""

    names: list[str]
    """The names that the function was split by."""
    was_called: bool = False
    is_undone: bool = False
    jit_proxies: dict[object, jit.JitProxy] = dataclasses.field(default_factory=dict)


def _infer_tracing_rules(fun: Any) -> tuple[LeafPolicy, StaticArguments]:
    """Return the leaf policy and the static arguments of the `jit`, if any, that wraps `fun`."""
    is_bound = isinstance(fun, types.MethodType)
    fun = fun.__func__ if is_bound else fun
    if type(fun).__module__ == "equinox._jit":
        return FILTER_JIT_POLICY, StaticArguments((), ())
    if type(fun).__module__ == "flax.nnx.transforms.compilation":
        fun = getattr(fun, "jitted_fn", None)
    static_parameters = _jax.find_jit_static_arguments(fun)
    if not static_parameters:
        return ARRAYS_ONLY_POLICY, StaticArguments((), ())
    argnums, argnames = static_parameters
    if is_bound:  # Calls of a bound method do not pass `self`.
        argnums = [index - 1 if index > 0 else index for index in argnums if index != 0]
    return JIT_POLICY, StaticArguments(argnums, argnames)


def is_jitted(fun: object) -> bool:
    return _infer_tracing_rules(fun)[0] is not ARRAYS_ONLY_POLICY


def _is_user_function(fun: object) -> bool:
    """Return whether `fun` is user code, after removing any wrappers."""
    for name in ("__wrapped__", "__func__", "func"):
        if callable(wrapped := getattr(fun, name, None)):
            return _is_user_function(wrapped)
    _, origin = origins.get_module_and_origin(fun if inspect.isfunction(fun) else type(fun))
    return origin == CodeOrigin.USER


class NamedSubfunction(Subfunction[..., Any]):
    """A subfunction that `split` installs in place of a function."""

    __slots__ = ()
    _origin = "name"

    def __init__(
        self,
        fun: Callable[..., object],
        static_arguments: StaticArguments,
        options: Options,
    ) -> None:
        leaf_policy, jit_static_arguments = _infer_tracing_rules(fun)
        all_static_arguments = StaticArguments(
            static_arguments.numbers | jit_static_arguments.numbers,
            static_arguments.names | jit_static_arguments.names,
        )
        super().__init__(fun, all_static_arguments, options)
        self._leaf_policy = leaf_policy
        self._usage = SplitUsage([])

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """Forward the function's public attributes, such as `lower` or `defvjp`."""
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._fun, name)
        if name in ("trace", "lower", "eval_shape") and self._is_whole_program():
            return jit.intercept_jit_calls(self._get_jit_proxy)(attribute)
        return attribute

    def _get_trace_dependencies(self) -> tuple[object, ...]:
        return *super()._get_trace_dependencies(), self._usage.is_undone

    def _dispatch_call(
        self, args: tuple[object, ...], kwargs: dict[str, object], should_execute: bool
    ) -> Any:
        if self._usage.is_undone:
            return NOT_SPLIT
        if not self._usage.was_called:
            self._usage.was_called = True
            for name in self._usage.names:
                _events.emit(_events.SplitTargetCalled(name))
        if self._should_inline_into_caller():
            return NOT_SPLIT
        # An eager call of a function without `jit` compiles no program, so a split saves nothing.
        # The function may also have side effects on each call, such as a NumPy random draw.
        is_eager = _jax.is_eager() or jax.config.eager_constant_folding
        if should_execute and is_eager and self._leaf_policy is ARRAYS_ONLY_POLICY:
            return NOT_SPLIT
        if should_execute and self._is_whole_program():
            with jit.intercept_jit_calls(self._get_jit_proxy):
                return self._fun(*args, **kwargs)
        return super()._dispatch_call(args, kwargs, should_execute)

    def _is_whole_program(self) -> bool:
        """Return whether to act as `cachekit.jit`: a top-level jitted call with a cached trace."""
        if self._leaf_policy is ARRAYS_ONLY_POLICY or self._usage.is_undone or not _jax.is_eager():
            return False
        options = self._resolve_call_options()
        return options is not None and options.trace == "cached"

    def _get_jit_proxy(
        self, fun: Callable[..., object], static_arguments: StaticArguments
    ) -> jit.JitProxy:
        """Return the proxy for `fun`, which `self._fun` or its library passed to `jax.jit`."""
        key = id(fun), static_arguments.numbers, static_arguments.names
        if key not in self._usage.jit_proxies:
            options = dataclasses.replace(self._options, trace="cached")
            self._usage.jit_proxies[key] = jit.JitProxy(fun, static_arguments, options)
        return self._usage.jit_proxies[key]

    def _should_inline_into_caller(self) -> bool:
        """Return `True` inside another `NamedSubfunction`, unless user code calls library code."""
        caller = tracing.enclosing_named_function.get()
        return caller is not None and (
            _is_user_function(self._fun) or not _is_user_function(caller)
        )

    def _wrap_static_arguments(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> ArgsAndKwargs:
        try:
            return super()._wrap_static_arguments(args, kwargs)
        except ValueError as error:  # Inline the call, so that `jax.jit` raises its own error.
            reason = Reason(FallbackKind.UNSUPPORTED_ARGUMENT, f"{summarize_error(error)}.")
            raise CannotSplitError(reason) from error
