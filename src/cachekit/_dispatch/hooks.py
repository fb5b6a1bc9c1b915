"""Installs the hooks that lower and compile whole programs while their caching is enabled."""

import functools
import threading
import time
import weakref
from typing import Any

from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringParameters

from cachekit import _events, _gc, _jax, _options, _run_context, _settings
from cachekit._cache.storage import StoreConfig, TieredStore, get_default_store_config
from cachekit._calls import mode
from cachekit._compiler import background, bindings
from cachekit._compiler.lowering_record import find_record
from cachekit._dispatch import (
    auto_partitioning,
    const_arguments,
    interception,
    requests,
    root_calls,
)
from cachekit._dispatch.interception import CompileCall, LoweredModule, LoweringCall
from cachekit._dispatch.program import TracedProgram, WholeProgram
from cachekit._jax import jit_internals, patch_points
from cachekit._passes.constant_hoisting import hoist_constants

_lock = threading.Lock()
_programs_by_module: weakref.WeakKeyDictionary[ir.Module, WholeProgram] = (
    weakref.WeakKeyDictionary()
)
"""Keyed by the module that JAX received, which may be a placeholder."""


def install_hooks() -> bool:
    """Install the hooks once, and return whether the installed JAX supports them.

    The hooks are permanent, since JAX caches placeholders. While caching is disabled, they delegate
    to JAX.
    """
    with _lock:
        return _install_hooks_once()


@functools.cache
def _install_hooks_once() -> bool:
    required_patch_points = (
        *interception.REQUIRED_PATCH_POINTS,
        *const_arguments.REQUIRED_PATCH_POINTS,
        *jit_internals.REQUIRED_PATCH_POINTS,
        patch_points.LOWER_CALL,
    )
    incompatibility = _jax.find_jax_incompatibility(_jax.MISSING_FOR_PROGRAMS)
    incompatibility = incompatibility or patch_points.find_patch_incompatibility(
        *required_patch_points
    )
    if incompatibility:
        _warn_incompatible_jax(incompatibility)
        return False
    interception.install_whole_program_interceptors(
        should_store_program, _lower_program, _compile_program, _materialize_module
    )
    const_arguments.install_const_args_interceptors(hoist_constants)
    jit_internals.install_placement_interceptors(root_calls.find_declared_placement)
    _jax.install_compiler_options_interceptors(bindings.bind_aliases)
    patch_points.LOWER_PROGRAM.add_interceptor(_on_lower_program)
    for patch_point in (
        patch_points.TRACE_FOR_JIT,
        patch_points.LOWER_CALL,
        patch_points.LOWER_JAXPR_TO_MODULE,  # On a cache miss, this runs after `LOWER_CALL`.
    ):
        if not patch_point.find_incompatibility():
            patch_point.add_interceptor(_call_with_deferred_collections, priority=1)
    auto_partitioning.install_interceptors(
        lambda: None if interception.find_uncacheable_setting() else _find_store_config(None)
    )
    return True


def _call_with_deferred_collections(
    call_next: patch_points.Interceptor, /, *args: Any, **kwargs: Any
) -> Any:
    if not _options.enable_layers:
        return call_next(*args, **kwargs)
    with _gc.defer_old_collections():
        return call_next(*args, **kwargs)


def _warn_incompatible_jax(incompatibility: str) -> None:
    _events.warn_once(
        f"Whole programs are not stored: {incompatibility}. "
        "Upgrade jax-cachekit, or install a JAX version that it supports."
    )


def _find_store_config(root_config: StoreConfig | None) -> StoreConfig | None:
    """Return the current store for a whole program, or `None` if it is not cached.

    `root_config` is the store of the program's root call, if it has one.
    """
    if _settings.DISABLE.read() or mode.get_current_mode().is_self_test:
        return None
    if root_config or not _options.enable_layers:
        return root_config
    return mode.get_current_mode().store_override or get_default_store_config()


def _on_lower_program(
    call_next: patch_points.Interceptor,
    jaxpr: Jaxpr,
    api_name: str,
    name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Add the program's store and constant hoisting option to its lowering parameters."""
    parameters = kwargs["lowering_parameters"]
    if root := root_calls.find_root_call(jaxpr, name):
        options = root.params["info"].options
        should_hoist = options.should_hoist_constants
        parameters = _jax.extend_lowering_parameters(parameters, store_config=options.store)
        jaxpr = root_calls.expand_root_call(jaxpr, root)
    else:
        should_hoist = (
            _find_store_config(None) is not None
            and _options.should_hoist_constants()
            and not _jax.is_single_jax_operation(jaxpr)
        )
    if should_hoist and not parameters.for_export:
        parameters = const_arguments.with_constant_hoisting(parameters)
    kwargs["lowering_parameters"] = parameters
    return call_next(jaxpr, api_name, name, *args, **kwargs)


def should_store_program(parameters: LoweringParameters) -> bool:
    """Return whether a program that is lowered now with `parameters` would be cached."""
    if (
        _find_store_config(getattr(parameters, "store_config", None)) is None
        or mode.get_current_mode().should_discard_caller
    ):
        return False
    return not interception.find_uncacheable_setting()


def _lower_program(call: LoweringCall) -> LoweredModule:
    if call.parameters.for_export or call.backend is None:  # This process will not compile it.
        return call.lower(call.parameters)
    if root := root_calls.find_lazy_root_call(call.jaxpr):
        # This imports the boundary runtime, which a plain `cachekit run` does not need.
        from cachekit._dispatch.lazy_program import LazyWholeProgram

        program: TracedProgram = LazyWholeProgram(call, root)
    else:
        program = TracedProgram(call)
    lowered = program.lower_or_defer()
    _programs_by_module[lowered.module] = program
    return lowered


def _materialize_module(module: ir.Module) -> ir.Module:
    program = _programs_by_module.get(module)
    return program.materialize_module(module) if program else module


def _compile_program(call: CompileCall) -> Any:
    program = _programs_by_module.get(call.module)
    store_config = _find_store_config(program.store_config if program else None)
    if store_config is None:
        return _delegate_compile_to_jax(call, program)
    program = program or _programs_by_module.setdefault(call.module, WholeProgram(call.name))
    if setting := interception.find_uncacheable_setting():
        reason = f"whole programs are left to JAX while {setting} is set"
    elif _jax.is_compile_only(call.devices[0]):
        reason = "it is for a device that is not here"
    else:
        return requests.get_executable(call, program, store_config)
    program.uncacheable_reason = reason
    start_time = time.perf_counter()
    executable = _delegate_compile_to_jax(call, program)
    seconds = time.perf_counter() - start_time
    requests.make_reporter(program).emit_event("compile", reason=reason, seconds=seconds)
    return executable


def is_stored(lowered: Any) -> bool:
    """Return whether the store has the compiled program `lowered` and all of its callees."""
    _run_context.current.wait_for_pending_events()
    program = _programs_by_module.get(lowered._hlo)
    if program is None or program.lookup_result is None:
        return False
    store_config = _find_store_config(program.store_config) or get_default_store_config()
    if program.lookup_result.store_config.path != store_config.directory:
        return False
    handles = [program.lookup_result, *find_record(lowered.compile_args["keepalive"]).programs]
    for handle in handles:
        handles += handle.executable.result().dependencies.programs
    return all(TieredStore(handle.store_config).local.has_entry(handle.key) for handle in handles)


def get_not_stored_reason(lowered: Any) -> str:
    """Return why `lowered` is not stored, or "" if it has just been stored or loaded."""
    program = _programs_by_module[lowered._hlo]
    if program.lookup_result is None or program.uncacheable_reason:
        return f"{program.name} is not stored, because {program.uncacheable_reason}."
    if mode.get_current_mode().is_dry_run:
        return ""
    handles = [program.lookup_result, *find_record(lowered.compile_args["keepalive"]).programs]
    errors = (handle.executable.result().store_error for handle in handles)
    return next(filter(None, errors), "")


def _delegate_compile_to_jax(call: CompileCall, program: WholeProgram | None) -> Any:
    if program:
        program.replace_placeholder(call)
    with bindings.bind_aliases(program.bindings if program else ()):
        executable = call.compile_with_jax_cache()[0]
    background.run_post_lowering_callbacks()
    return executable
