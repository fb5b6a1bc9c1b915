"""Defines `jit`: a real `jax.jit` of a proxy that binds the function's stored trace.

The proxy binds one call, the *root call*. `_dispatch/root_calls.py` turns it into a whole program.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, overload

import jax
from jax.stages import Wrapped

from cachekit import _gc, _jax
from cachekit._api import cached_trace
from cachekit._api.keywords import parse_options
from cachekit._api.management.cache import CacheLike
from cachekit._api.static_arguments import StaticArguments, unwrap_static_arguments
from cachekit._api.trace_result import TraceResult, make_jaxpr
from cachekit._api.wrapper import FunctionWrapper
from cachekit._cache.diagnostics import argument_trees
from cachekit._calls import CallInfo
from cachekit._compiler import prefetch
from cachekit._dispatch import hooks
from cachekit._jax import jit_internals
from cachekit._options import Options
from cachekit._primitive import fallback_checks
from cachekit._settings import ConstantsMode
from cachekit._trace_cache import guards
from cachekit._trace_cache.guards import recording
from cachekit._trace_cache.guards.undo_log import UndoLog
from cachekit._trace_cache.manifests import is_materialized

type JitProxyFactory = Callable[[Any, StaticArguments], JitProxy]

_proxy_factory = contextvars.ContextVar[JitProxyFactory | None](
    "cachekit_proxy_factory", default=None
)


class _PytreeTemplate(NamedTuple):
    """A pytree without its arrays."""

    treedef: jax.tree_util.PyTreeDef
    static_leaves: tuple[object, ...]
    """The leaves, with each array replaced by `None`."""
    array_indices: tuple[int, ...]
    """The index of each array in `static_leaves`."""

    @classmethod
    def from_pytree(cls, pytree: object) -> tuple[_PytreeTemplate, list[Any]]:
        """Return the template of `pytree`, and its arrays in insertion order."""
        ordered_leaves = list(_iter_leaves_in_insertion_order(pytree))
        ranks = {id(leaf): rank for rank, leaf in reversed(list(enumerate(ordered_leaves)))}
        leaves, treedef = jax.tree.flatten(pytree)
        array_indices = [
            index
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, jax.Array | jax.core.Tracer)
        ]
        array_indices.sort(key=lambda index: ranks.get(id(leaves[index]), len(ordered_leaves)))
        arrays = [leaves[index] for index in array_indices]
        for index in array_indices:
            leaves[index] = None
        return cls(treedef, tuple(leaves), tuple(array_indices)), arrays

    def unflatten(self, arrays: Sequence[object]) -> Any:
        leaves = list(self.static_leaves)
        for index, array in zip(self.array_indices, arrays, strict=True):
            leaves[index] = array
        return self.treedef.unflatten(leaves)


def _iter_leaves_in_insertion_order(pytree: object) -> Iterator[object]:
    """Yield the leaves with each `dict` in insertion order, which a subfunction also preserves."""
    for leaf in jax.tree.leaves(pytree, is_leaf=lambda node: type(node) is dict):
        if type(leaf) is dict:
            yield from _iter_leaves_in_insertion_order(list(leaf.values()))
        else:
            yield leaf


class JitProxy(FunctionWrapper):
    """The callable that `jax.jit` traces instead of the user's function."""

    __slots__ = ()
    _origin = "jit"

    def __init__(
        self,
        fun: Callable[..., Any],
        static_arguments: StaticArguments,
        options: Options,
    ) -> None:
        name = _jax.fun_name(fun)
        super().__init__(fun, static_arguments, dataclasses.replace(options, name=name))
        self.__name__ = name
        _install_hooks()

    @_jax.api_boundary
    @_gc.pause_gc()
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        recording.record_dependencies(self._name, self._options.depends_on)
        if not _install_hooks() or (options := self._resolve_call_options()) is None:
            return self._fun(*args, **kwargs)
        wrapped_arguments = self._static_arguments.wrap_arguments(args, kwargs)
        template, leaves = _PytreeTemplate.from_pytree(wrapped_arguments)
        leaves_with_paths: list[tuple[str, object]] = []
        with contextlib.suppress(Exception):  # This runs user code, which can raise anything.
            leaves_with_paths += argument_trees.iter_argument_leaves(
                argument_trees.bind_argument_names(self._fun, *wrapped_arguments)
            )
        descriptions, operand_paths = argument_trees.describe_leaves(leaves_with_paths, leaves)
        info = self._make_call_info(options)
        label = dataclasses.replace(
            info.label, arguments=tuple(descriptions.items()), operand_paths=tuple(operand_paths)
        )
        info = dataclasses.replace(info, label=label)
        roots = {"code of the function": self._fun, "arguments": tuple(template)}
        trace_guard = guards.TraceGuard(roots, options.active_dependencies)
        avals = [jax.typeof(leaf) for leaf in leaves]
        trace_result = cached_trace.load_or_trace(
            trace_guard,
            leaves,
            info,
            functools.partial(_trace_function, self._fun, template, avals, info, trace_guard),
            functools.partial(argument_trees.filter_static_leaves, leaves_with_paths),
        )
        if is_materialized(trace_result.jaxpr) and (
            fallback_reason := fallback_checks.find_tracing_fallback_reason(trace_result.jaxpr)
        ):
            info.reporter.report_inlined(fallback_reason)
            outputs = trace_result.evaluate_inline(leaves)
        else:
            outputs = trace_result.bind(leaves, info)
        return _PytreeTemplate(*trace_result.result_structure).unflatten(outputs)


def _trace_function(
    fun: Callable[..., object],
    argument_template: _PytreeTemplate,
    avals: Sequence[object],
    info: CallInfo,
    trace_guard: guards.TraceGuard,
) -> TraceResult:
    result_structures = []
    undo_log = UndoLog(trace_guard.graph)

    def call_flat(*leaves: jax.Array) -> list[object]:
        args, kwargs = unwrap_static_arguments(*argument_template.unflatten(leaves))
        result_template, arrays = _PytreeTemplate.from_pytree(fun(*args, **kwargs))
        result_structures.append(tuple(result_template))
        return arrays

    with trace_guard.track_trace():
        jaxpr = make_jaxpr(call_flat, info.label.name, avals)
    leak_locations = (
        record.location
        for record in undo_log.list_changed_records()
        if guards.contains_tracer(record.list_new_children())
    )
    if location := undo_log.find_native_effect() or next(leak_locations, None):
        recording.mark_uncacheable(f"changes {location}")
    return TraceResult.from_jaxpr(jaxpr, info, result_structures[0])


@functools.cache
def _install_hooks() -> bool:
    if is_installed := hooks.install_hooks():
        jit_internals.install_tracing_interceptor(_substitute_jit_proxy)
    return is_installed


@contextlib.contextmanager
def intercept_jit_calls(proxy_factory: JitProxyFactory) -> Iterator[None]:
    """Make each top-level call of a jitted function trace a proxy from `proxy_factory`."""
    _install_hooks()
    token = _proxy_factory.set(proxy_factory)
    try:
        yield
    finally:
        _proxy_factory.reset(token)


def _substitute_jit_proxy(fun: Any, static_parameters: jit_internals.StaticParameters) -> Any:
    """Return the callable to trace for `fun`. If it is a proxy, start to prefetch its program."""
    proxy_factory = _proxy_factory.get()
    if type(fun) is not JitProxy and proxy_factory and _jax.is_eager():
        # A library may run some of JAX's own operations before or after the user's function.
        is_jax_function = str(getattr(fun, "__module__", "")).startswith("jax.")
        if not is_jax_function:
            fun = proxy_factory(fun, StaticArguments(*static_parameters))
    if type(fun) is JitProxy and _jax.is_eager() and (options := fun._resolve_call_options()):
        prefetch.prefetch_function(fun._name, "whole", options.store)
    return fun


@overload
def jit(fun: Callable[..., Any], /, **options: Any) -> Wrapped: ...


@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Wrapped]: ...


def jit(
    fun: Any = inspect.Parameter.empty,
    /,
    *,
    cache: CacheLike = None,
    depends_on: object = (),
    constants: ConstantsMode | None = None,
    **options: Any,
) -> Any:
    """Apply `jax.jit`, such that a new process loads the program without tracing or lowering `fun`.

    `fun` is traced again if anything that it can read has changed. Under another transformation,
    `fun` is a subfunction.

    Args:
        fun: The function to compile, as in `jax.jit`.
        cache: A `Cache` or a directory. The default is the one set by `configure`.
        depends_on: Paths and values that the trace depends on, but cachekit cannot detect.
        constants: "dynamic" keeps floating-point numbers and closed-over arrays out of the key.
        **options: Any keyword arguments of `jax.jit`.

    Returns:
        The jitted function, or a decorator if `fun` is omitted.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option has an invalid value.
    """
    function_options = parse_options(
        None, cache, trace="cached", depends_on=depends_on, constants=constants
    )

    def decorate(fun: Callable[..., Any]) -> Wrapped:
        plain_jit = jax.jit(fun, **options)  # JAX validates options and infers static arguments.
        static_arguments = StaticArguments(*_jax.find_jit_static_arguments(plain_jit) or ((), ()))
        proxy = JitProxy(fun, static_arguments, function_options)
        return _jax.copy_function_attributes(plain_jit, jax.jit(proxy, **options))

    return decorate if fun is inspect.Parameter.empty else decorate(fun)
