"""The automatic mode of `cachekit run`: partitions a large program, and hoists constants.

Both happen after JAX has traced and transformed the program, just before it is lowered for a call.
They therefore change neither the script's Python execution nor which of cachekit's rules run. A
program that the script lowers explicitly is unchanged, since the script may read, measure or
serialize it.
"""

import contextlib
import contextvars
import dataclasses
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import jax
from jax.extend.core import Jaxpr

from cachekit import _events, _gc, _jax, _options
from cachekit._cache.diagnostics.argument_trees import format_aval
from cachekit._cache.keys.program import compute_structural_digest
from cachekit._cache.storage import StoreConfig
from cachekit._calls import CallInfo, CallLabel, SubfunctionState
from cachekit._compiler import background, prefetch, rewrite_patterns
from cachekit._dispatch import const_arguments, dead_code_recovery, root_calls
from cachekit._jax import jit_internals, monitoring, patch_points
from cachekit._options import Options
from cachekit._passes import call_tree, partitioning, regions
from cachekit._passes.scope import Scope
from cachekit._reasons import FallbackKind, Reason

# A smaller program compiles in about a tenth of a second, and is left unchanged.
_MIN_OPERATIONS = 100

# Regions below this size are numerous. Larger duplicates are detected by their cache keys.
_MAX_DEDUPLICATED_REGION_SIZE = 2000

_last_trace_seconds = contextvars.ContextVar("cachekit_last_trace", default=0.0)
_explicitly_lowered_jaxprs: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


def install_interceptors(find_store_config: Callable[[], StoreConfig | None]) -> None:
    dead_code_recovery.install_hijax_interceptor()
    prefetch.LARGE_PREFETCH_HOOKS.append(_preload_native_library)
    jax.monitoring.register_event_duration_secs_listener(_record_trace_duration)
    patch_points.LOWER_AHEAD_OF_TIME.add_interceptor(_on_lower_ahead_of_time)
    patch_points.LOWER_CALL.add_interceptor(functools.partial(_on_lower_call, find_store_config))


def _preload_native_library() -> None:
    from cachekit._runtime.cpu import library  # A script of small programs never needs it.

    library.find_library_incompatibility()


def _record_trace_duration(event: str, duration_secs: float, **_: object) -> None:
    # The last trace that ends before a lowering is the outermost one.
    if event == monitoring.TRACE_DURATION_EVENT:
        _last_trace_seconds.set(duration_secs)


def _on_lower_ahead_of_time(
    call_next: patch_points.Interceptor, traced: Any, **options: Any
) -> Any:
    _explicitly_lowered_jaxprs.add(traced.lojax._params["jaxpr"])
    return call_next(traced, **options)


def _on_lower_call(
    find_store_config: Callable[[], StoreConfig | None],
    call_next: patch_points.Interceptor,
    args: Any,
    **params: Any,
) -> Any:
    jaxpr = params["jaxpr"]
    if (
        _options.is_auto_partitioning_enabled()
        and call_tree.count_equations(jaxpr) >= _MIN_OPERATIONS
        and jaxpr not in _explicitly_lowered_jaxprs
        and not _jax.is_single_jax_operation(jaxpr)
        and not root_calls.find_root_call(jaxpr, params["name"])
        and (store_config := find_store_config())
    ):
        should_hoist = _options.should_hoist_constants(default=True)
        partitioned_jaxpr, exempt_code = _partition_program(
            jaxpr,
            params["name"],
            jit_internals.infer_devices(jaxpr, args, params),
            StoreConfig(store_config.directory, store_config.chosen),
            should_hoist,
            _options.should_hoist_constants(),
            tuple(params["donated_invars"]),
        )
        params["jaxpr"] = partitioned_jaxpr or jaxpr
        if should_hoist:
            parameters = const_arguments.with_constant_hoisting(params["lowering_parameters"])
            params["lowering_parameters"] = _jax.extend_lowering_parameters(
                parameters, hoisting_exempt_code=exempt_code
            )
    with (
        contextlib.nullcontext()
        if jaxpr in _explicitly_lowered_jaxprs
        else background.defer_post_lowering_callbacks()
    ):
        return call_next(args, **params)


@_jax.memoize
@_gc.pause_gc()
def _partition_program(
    jaxpr: Jaxpr,
    name: str,
    devices: frozenset[jax.Device],
    store_config: StoreConfig,
    should_hoist: bool,
    is_hoisting_requested: bool,
    donated_invars: Sequence[bool],
) -> tuple[Jaxpr | None, frozenset[CodeType]]:
    """Return the partitioned jaxpr, if any, and the large functions exempt from hoisting."""
    if call_tree.count_equations(jaxpr) < partitioning.MIN_EQUATION_COUNT:
        return None, frozenset()

    @functools.cache
    def find_platform_fallback_reason() -> Reason | None:
        from cachekit import _runtime  # A program that is not split never needs a boundary.

        return _runtime.find_auto_split_fallback_reason(devices, store_config)

    def is_boundary_supported(scope: Scope) -> bool:
        reason = find_platform_fallback_reason()
        if not reason and len(devices) > 1:
            per_device_ids = jit_internals.collect_per_device_jaxpr_ids(scope.program.jaxpr)
            if id(scope.jaxpr) not in per_device_ids:
                detail = "the compiler shards it over several devices"
                reason = Reason(FallbackKind.AUTOMATIC_SHARDING, detail)
        if reason:
            _events.emit(_events.PartitionRejected(name, reason))
        return not reason

    constants = "dynamic" if should_hoist else "static"
    options = Options(
        cache=store_config, trace="always", tile=0, constants=constants, strict=False
    ).resolve()
    trace_seconds = _last_trace_seconds.get()
    registry = _RegionRegistry(name, options, is_hoisting_requested)
    context = partitioning.PartitioningContext(
        regions.Outliner(is_boundary_supported, registry.register_region),
        rewrite_patterns.find_pattern_variables,
        donated_invars,
        _list_calling_modules(),
    )
    result = partitioning.partition_jaxpr(dead_code_recovery.recover_dead_code(jaxpr), context)
    _events.emit(_events.ProgramTraced(tuple(registry.partitioned_functions), trace_seconds))
    return result.jaxpr, frozenset() if is_hoisting_requested else result.fixed_constant_code


def _list_calling_modules() -> list[str]:
    """Return the module of each frame of this thread, outermost first."""
    frames = traceback.walk_stack(sys._getframe())
    return [frame.f_globals.get("__name__", "") for frame, _ in frames][::-1]


class _RegionRegistry:
    """Creates the equations that call regions. Equal regions share one jaxpr and one program."""

    def __init__(self, program_name: str, options: Options, hoists_all_constants: bool) -> None:
        self._program_name = program_name
        self._options = options
        self._hoists_all_constants = hoists_all_constants
        self._subfunction_state = SubfunctionState()
        self.partitioned_functions: dict[tuple[str, str], None] = {}
        self._jaxprs_by_digest: dict[str, Jaxpr] = {}

    def register_region(self, region: regions.Region) -> regions.MakeCall:
        from cachekit._primitive.call import call_p

        jaxpr = region.jaxpr
        if region.code:
            self.partitioned_functions[region.code.co_filename, region.code.co_qualname] = None
        if call_tree.count_equations(jaxpr) < _MAX_DEDUPLICATED_REGION_SIZE and (
            digest := compute_structural_digest(jaxpr)
        ):
            jaxpr = self._jaxprs_by_digest.setdefault(digest, jaxpr)
        params = {"call_jaxpr": jaxpr, "info": self._make_call_info(region)}
        return lambda operands, results, template: _jax.make_equation(
            call_p, operands, results, params, template
        )

    def _make_call_info(self, region: regions.Region) -> CallInfo:
        from cachekit._runtime.cpu.operand_plan import infer_invariant_operands

        name = region.code.co_qualname if region.code else self._program_name
        paths = tuple(f"operand {i}" for i in range(len(region.jaxpr.invars)))
        label = CallLabel(
            name.rpartition("<locals>.")[2].removesuffix(".__call__"),
            name,
            ("transpose",) if region.is_transposed else (),
            tuple(zip(paths, map(format_aval, region.jaxpr.in_avals), strict=True)),
            paths,
        )
        invariant_operands: frozenset[int] = frozenset()
        if any(region.is_loop_invariant) and not all(region.is_loop_invariant):
            groups = ["" if is_invariant else "state" for is_invariant in region.is_loop_invariant]
            invariant_operands = infer_invariant_operands(region.jaxpr, groups)
        should_hoist = self._options.should_hoist_constants and (
            self._hoists_all_constants or not region.has_fixed_constants
        )
        options = dataclasses.replace(
            self._options, constants="dynamic" if should_hoist else "static"
        )
        return CallInfo(
            label,
            options,
            invariant_operands,
            origin="cut",
            subfunction_state=self._subfunction_state,
        )
