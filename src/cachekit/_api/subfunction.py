"""Defines the `cached_subfunction` decorator, and the callables that it returns."""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

import equinox as eqx

from cachekit import _jax
from cachekit._api import autoreload, library_support
from cachekit._api.keywords import BoundaryOption, CompilerOptions, parse_options
from cachekit._api.management.cache import CacheLike
from cachekit._api.marshalling.arguments import CannotSplitError, FlatArguments, StaticSignature
from cachekit._api.marshalling.flattening import DECORATOR_POLICY
from cachekit._api.specialization import SignatureHistory, Specialization
from cachekit._api.static_arguments import ArgsAndKwargs, StaticArguments
from cachekit._api.tracing import CallableCopyError, InlineTraceRequired
from cachekit._api.wrapper import FunctionWrapper, call_module, get_callable_name
from cachekit._cache.diagnostics import Cause, Explanation
from cachekit._calls import CallInfo, mode
from cachekit._calls.reporter import SplitOrigin
from cachekit._compiler import background
from cachekit._errors import CachekitError
from cachekit._events import record
from cachekit._options import Options
from cachekit._settings import ConstantsMode, TraceMode
from cachekit._trace_cache.guards import recording

P = ParamSpec("P")
R = TypeVar("R")

# The number of static signatures for which a subfunction keeps its traces.
_MAX_SPECIALIZATIONS = 256
# Returned by `_dispatch_call` to request a plain call of the function.
NOT_SPLIT = object()


class Subfunction[**P, R](FunctionWrapper):
    """The result of `cached_subfunction`. Call it like the function that it wraps."""

    __slots__ = ()
    _origin: SplitOrigin = "decorator"

    def __init__(
        self, fun: Callable[P, R], static_arguments: StaticArguments, options: Options
    ) -> None:
        super().__init__(fun, static_arguments, options)
        self._leaf_policy = DECORATOR_POLICY
        self._signature_history: SignatureHistory = []
        # `specialize` does not refer to `self`, so no reference cycle delays freeing `self`.
        specialize = functools.partial(_make_specialization, self._signature_history)
        self._get_specialization = functools.lru_cache(_MAX_SPECIALIZATIONS)(specialize)
        self._is_copy_unsupported = False
        """Whether `fun` is a callable pytree that failed when it was traced as a copy."""
        autoreload.register_update_rule(Subfunction)

    @_jax.api_boundary
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result = self._dispatch_call(args, kwargs, should_execute=True)
        return self._fun(*args, **kwargs) if result is NOT_SPLIT else result

    @_jax.api_boundary
    def warm(self, /, *args: object, **kwargs: object) -> None:
        """Compile and store the function for these arguments, without executing it.

        Args:
            *args: The positional arguments. An array may be a `jax.ShapeDtypeStruct`.
            **kwargs: The keyword arguments, likewise.
        """
        self._dispatch_call(args, kwargs, should_execute=False)
        background.run_post_lowering_callbacks()

    def explain(self, /, *args: object, **kwargs: object) -> Explanation:
        """Explain why a call was compiled, or would be. Nothing is compiled or executed.

        Args:
            *args: The positional arguments. An array may be a `jax.ShapeDtypeStruct`.
            **kwargs: The keyword arguments, likewise.

        Returns:
            The differences between the key of this call and that of the closest earlier entry.

        Raises:
            CachekitError: If the call is not split.
        """
        explanations: list[Explanation] = []
        with mode.override_mode(dry_run=explanations, should_discard_caller=True), record() as log:
            self.warm(*args, **kwargs)
        explanations = [item for item in explanations if item.kind != "trace"]
        if not explanations:
            raise CachekitError(f"This call of {self._name} is not split, so it has no entry.")
        explanation = explanations[-1]  # The earlier ones belong to nested subfunctions.
        retrace_causes = [
            Cause(event._outcome, event.reason)
            for event in log.events
            if event._outcome == "always traced"
        ]
        return dataclasses.replace(explanation, causes=explanation.causes + retrace_causes[-1:])

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else BoundSubfunction(self, instance)

    def _get_init_args(self) -> tuple[object, ...]:
        return self._fun, self._static_arguments, self._options

    def __repr__(self) -> str:
        return f"<cached subfunction {self._name}>"

    def _dispatch_call(
        self, args: tuple[object, ...], kwargs: dict[str, object], should_execute: bool
    ) -> Any:
        """Execute or only lower a call. Return `NOT_SPLIT` to request a plain call of `fun`."""
        if self._options.depends_on:
            recording.record_dependencies(self._name, self._options.depends_on)
        if (options := self._resolve_call_options()) is None:
            return NOT_SPLIT
        # A dry run stores no manifest, so a real call must not reuse its trace.
        is_cached_dry_run = options.trace == "cached" and mode.get_current_mode().is_dry_run
        try:
            arguments = FlatArguments.from_call(
                self._fun,
                *self._wrap_static_arguments(args, kwargs),
                self._leaf_policy,
                should_flatten_callable=not self._is_copy_unsupported,
                allow_shape_structs=not should_execute,
            )
            specialization = self._get_specialization(
                arguments.signature, self._make_call_info(options), is_cached_dry_run
            )
            return specialization(arguments) if should_execute else specialization.lower(arguments)
        except InlineTraceRequired as inline_trace:
            with contextlib.ExitStack() as rollback_stack:
                rollback_stack.callback(inline_trace.rollback)
                self._make_call_info(options).reporter.report_inlined(inline_trace.reason)
                if not should_execute:
                    return NOT_SPLIT
                rollback_stack.pop_all()
            return inline_trace.evaluate_inline(arguments)
        except CannotSplitError as error:
            self._make_call_info(options).reporter.report_inlined(error.reason)
            return NOT_SPLIT
        except CallableCopyError:
            self._is_copy_unsupported = True
        try:
            return self._dispatch_call(args, kwargs, should_execute)
        except Exception:
            self._is_copy_unsupported = False  # The copy did not cause the failure.
            raise

    def _wrap_static_arguments(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> ArgsAndKwargs:
        return self._static_arguments.wrap_arguments(args, kwargs)


def _make_specialization(
    history: SignatureHistory, signature: StaticSignature, info: CallInfo, is_cached_dry_run: bool
) -> Specialization:
    """Create a specialization. `is_cached_dry_run` is only part of the `lru_cache` key."""
    fallback_reason = library_support.find_fallback_reason(
        *signature.graphdef.list_classes_and_constants(), info.is_implicit_split
    )
    return Specialization(info, history, fallback_reason)


class BoundSubfunction(eqx.Module):
    """A subfunction with its first argument bound: a method, or a callable module.

    It is a pytree, so the arrays of `target` can be differentiated and updated.
    """

    subfunction: Subfunction[..., Any] = eqx.field(static=True)
    target: Any

    @_jax.api_boundary
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.subfunction(self.target, *args, **kwargs)

    @_jax.api_boundary
    def warm(self, /, *args: object, **kwargs: object) -> None:
        """Compile and store the function for these arguments, without executing it.

        Args:
            *args: The positional arguments. An array may be a `jax.ShapeDtypeStruct`.
            **kwargs: The keyword arguments, likewise.
        """
        self.subfunction.warm(self.target, *args, **kwargs)

    def explain(self, /, *args: object, **kwargs: object) -> Explanation:
        """Explain why a call was compiled, or would be. Nothing is compiled or executed.

        Args:
            *args: The positional arguments. An array may be a `jax.ShapeDtypeStruct`.
            **kwargs: The keyword arguments, likewise.

        Returns:
            The differences between the key of this call and that of the closest earlier entry.

        Raises:
            CachekitError: If the call is not split.
        """
        return self.subfunction.explain(self.target, *args, **kwargs)

    def __reduce__(self) -> Any:
        return operator.methodcaller("__get__", self.target), (self.subfunction,)


@functools.lru_cache(maxsize=64)
def _get_module_subfunction(
    argnums: frozenset[int], argnames: frozenset[str], options: Options
) -> Subfunction[..., Any]:
    """Return one subfunction for all modules with these options, so that layers share a trace."""
    shifted_argnums = [index + 1 if index >= 0 else index for index in argnums]
    return Subfunction(call_module, StaticArguments(shifted_argnums, argnames), options)


_jax.register_clear_caches_callback(_get_module_subfunction.cache_clear)


class _DecoratorKeywords(TypedDict, total=False):
    static_argnums: int | Iterable[int]
    static_argnames: str | Iterable[str]
    name: str | None
    cache: CacheLike
    boundary: BoundaryOption
    trace: TraceMode | None
    depends_on: object
    compiler_options: CompilerOptions
    tile: int | None
    constants: ConstantsMode | None


@overload
def cached_subfunction[**P, R](
    fun: Callable[P, R], /, **options: Unpack[_DecoratorKeywords]
) -> Subfunction[P, R]: ...


@overload
def cached_subfunction(
    **options: Unpack[_DecoratorKeywords],
) -> Callable[[Callable[P, R]], Subfunction[P, R]]: ...


def cached_subfunction(
    fun: object = inspect.Parameter.empty,
    /,
    *,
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
) -> Any:
    """Compile `fun` separately from its callers, and cache the executable on disk.

    Args:
        fun: A function, partial, method, or callable pytree such as an Equinox or NNX module.
        static_argnums: Indices of arguments that are not traced, as in `jax.jit`.
        static_argnames: Names of arguments that are not traced.
        name: The name in events and listings. It is not part of the key.
        cache: A `Cache` or a directory. The default is the one set by `configure`.
        boundary: How callers invoke it: "native", "callback" or "inline". "auto" selects the
            fastest one that is available.
        trace: "cached" skips tracing in a new process while nothing that `fun` can read has
            changed. The default is `CACHEKIT_TRACE`, else "always".
        depends_on: Paths and values that a cached trace depends on, but cachekit cannot detect.
        compiler_options: As in `jax.jit`. They are merged into the caller's, and take precedence.
        tile: Under `vmap`, compile for this many rows, and run any batch as tiles of them. The
            default is `CACHEKIT_TILE`, else 0, which compiles for the whole batch.
        constants: "dynamic" keeps floating-point numbers and closed-over arrays out of the key, so
            that new values compile nothing. The default is that of `enable`, else
            `CACHEKIT_CONSTANTS`, else "static".

    Returns:
        A callable with the signature of `fun` and the methods `warm` and `explain`, or a decorator
        if `fun` is omitted.

    Raises:
        TypeError: If `fun` is not callable, or an option has the wrong type.
        ValueError: If an option has an invalid value.
    """
    options = parse_options(
        name, cache, boundary, trace, depends_on, compiler_options, tile, constants
    )

    def decorate(fun: object) -> Any:
        if not callable(fun):
            raise TypeError(f"cached_subfunction takes a callable, not {fun!r}.")
        static_arguments = StaticArguments.from_function(fun, static_argnums, static_argnames)
        named_options = dataclasses.replace(options, name=name or get_callable_name(fun))
        if not isinstance(fun, eqx.Module):
            return Subfunction(fun, static_arguments, named_options)
        # `depends_on` is not part of the hash of `Options`, so it bypasses the `lru_cache`.
        get_subfunction = (
            _get_module_subfunction.__wrapped__ if options.depends_on else _get_module_subfunction
        )
        subfunction = get_subfunction(
            static_arguments.numbers, static_arguments.names, named_options
        )
        return BoundSubfunction(subfunction, fun)

    return decorate if fun is inspect.Parameter.empty else decorate(fun)


cached_subfunction.__module__ = "cachekit"  # Pickles refer to it by its public name.
