"""Passes the `compiler_options` of a caller to its lowering rules.

JAX does not expose them to lowering: it lowers a jaxpr once, and compiles that module with any
options. A module that references a cached program is valid for one set of options only. This module
therefore intercepts the one function that receives both the jaxpr and the options, and adds the
options to the lowering parameters. Those reach every rule, and are part of the key of JAX's
lowering cache.

A second interceptor enters a context around the compilation of each module that calls a
subfunction.
"""

import contextvars
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax.extend.core import Jaxpr
from jax.interpreters import mlir
from jax.interpreters.mlir import LoweringRuleContext

from cachekit._jax import patch_points
from cachekit._jax.keepalive import attach_record, find_record
from cachekit._jax.trace_context import capture_settings

type OptionValue = bool | int | float | str
CompilerOverrides = tuple[tuple[str, OptionValue], ...]
"""The items of a `compiler_options` dictionary."""

# These options describe the caller's own module, or do not affect the executable.
_NON_INHERITED_PREFIXES = "fdo_profile", "individually_defined_output_indices", "xla_dump_"

type CompileContextFactory[BindingT] = Callable[[Sequence[BindingT]], AbstractContextManager[None]]
"""Takes the alias bindings of a module, and returns the context in which to compile it."""

_current_lowering_parameters = contextvars.ContextVar[mlir.LoweringParameters | None](
    "cachekit_lowering_parameters", default=None
)


@dataclasses.dataclass(frozen=True)
class _ExtendedLoweringParameters(mlir.LoweringParameters):
    """JAX's lowering parameters, with extra fields that cachekit's other packages set and read."""

    compiler_options: CompilerOverrides = ()
    aliases: object = None
    """The module's table of subfunction aliases, or `None` if it calls them by their keys."""
    hoists_constants: bool = False
    hoisting_exempt_code: object = None
    """The functions whose constants stay embedded, if hoisting was not requested explicitly."""
    store_config: object = None
    """The store of the program, if its root call specifies one."""


def extend_lowering_parameters(
    parameters: mlir.LoweringParameters, **overrides: Any
) -> mlir.LoweringParameters:
    """Return `parameters` with `overrides` for the fields of `_ExtendedLoweringParameters`."""
    if not overrides:
        return parameters
    fields = {
        field.name: getattr(parameters, field.name) for field in dataclasses.fields(parameters)
    }
    return _ExtendedLoweringParameters(**fields | overrides)


def with_compiler_options(
    parameters: mlir.LoweringParameters, options: Iterable[tuple[str, OptionValue]]
) -> mlir.LoweringParameters:
    """Return `parameters` with the inheritable `options`. A later duplicate takes precedence."""
    inherited = {
        name: value for name, value in options if not name.startswith(_NON_INHERITED_PREFIXES)
    }
    if not inherited:
        return parameters
    return extend_lowering_parameters(parameters, compiler_options=tuple(sorted(inherited.items())))


def get_caller_alias_table(ctx: LoweringRuleContext) -> Any:
    """Return the `AliasTable` of the module being lowered, or `None` if it has none."""
    return getattr(ctx.module_context.lowering_parameters, "aliases", None)


def get_caller_compiler_options(ctx: LoweringRuleContext) -> CompilerOverrides:
    """Return the caller's compiler options, and record that its module depends on them."""
    module_context = ctx.module_context
    if module_context.lowering_parameters.for_export:
        # An exported module contains all of its code, and its `keepalive` must be empty.
        return ()
    attach_record(module_context.keepalives).reads_compiler_options = True
    return get_compiler_overrides(module_context.lowering_parameters)


def get_compiler_overrides(parameters: mlir.LoweringParameters) -> CompilerOverrides:
    return getattr(parameters, "compiler_options", ())


def find_compiler_options_incompatibility() -> str | None:
    return patch_points.find_patch_incompatibility(
        patch_points.LOWER_PROGRAM, patch_points.COMPILE_PROGRAM
    )


@functools.cache
def install_compiler_options_interceptors[BindingT](
    around_compile: CompileContextFactory[BindingT],
) -> None:
    if not find_compiler_options_incompatibility():
        patch_points.LOWER_PROGRAM.add_interceptor(_on_lower_program)
        patch_points.COMPILE_PROGRAM.add_interceptor(
            functools.partial(_on_compile_program, around_compile)
        )


def is_compile_intercepted() -> bool:
    """Return whether the compilation of the module being lowered will be intercepted.

    That is true of any `jit` once `install_compiler_options_interceptors` has been called.
    """
    return _current_lowering_parameters.get() is not None


def get_current_lowering_parameters() -> mlir.LoweringParameters | None:
    """Return the parameters of the whole program that JAX is lowering, if there is one."""
    return _current_lowering_parameters.get()


def _on_lower_program(
    call_next: patch_points.Interceptor, jaxpr: Jaxpr, *args: Any, **kwargs: Any
) -> Any:
    parameters = with_compiler_options(
        kwargs["lowering_parameters"], kwargs["compiler_options_kvs"]
    )
    token = _current_lowering_parameters.set(parameters)
    try:
        computation = call_next(jaxpr, *args, **kwargs | {"lowering_parameters": parameters})
    finally:
        _current_lowering_parameters.reset(token)
    if find_record(computation.compile_args["keepalive"]).reads_compiler_options:
        # JAX caches `computation` while `jaxpr` is alive, so it may reference only a copy.
        relower = functools.partial(_on_lower_program, call_next, copy.copy(jaxpr), *args, **kwargs)
        computation.cachekit_lowering = relower, capture_settings()
    return computation


def _on_compile_program[BindingT](
    around_compile: CompileContextFactory[BindingT],
    call_next: patch_points.Interceptor,
    computation: Any,
    compiler_options: Mapping[str, OptionValue] | None = None,
    **kwargs: Any,
) -> Any:
    """Compile `computation`, lowering it again if `compiler_options` arrive after lowering.

    That is the case for `lower().compile(compiler_options)`.
    """
    if not hasattr(computation, "cachekit_lowering"):
        return call_next(computation, compiler_options, **kwargs)
    if not compiler_options:
        with around_compile(find_record(computation.compile_args["keepalive"]).bindings):
            return call_next(computation, compiler_options, **kwargs)
    relower, restore_settings = computation.cachekit_lowering
    options = *relower.keywords["compiler_options_kvs"], *compiler_options.items()
    with restore_settings():
        return relower(compiler_options_kvs=options).compile(**kwargs)
