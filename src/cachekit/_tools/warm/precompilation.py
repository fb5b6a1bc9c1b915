"""Compiles and stores the programs of a call, by running the call in compile-only mode."""

import concurrent.futures
import contextlib
import functools
import os
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax

from cachekit import _events, _jax, _options, _progress, _run_context, _settings, _workers
from cachekit._api.enable import EnableHandle, enable
from cachekit._api.wrapper import get_callable_name
from cachekit._cache.storage import StoreConfig, get_default_store_config, set_default_store_config
from cachekit._cache.storage.remote import wait_for_all_uploads
from cachekit._calls import mode
from cachekit._compiler import background, gpu_targets
from cachekit._dispatch import compile_only, hooks
from cachekit._errors import CachekitError
from cachekit._events import Log, emit, record
from cachekit._primitive.call import call_p
from cachekit._tools import serialization
from cachekit._tools.target_loader import CallSpec


def warm(outer: Callable[..., object], /, *args: object, **kwargs: object) -> Log:
    """Compile and store every program that `outer(*args, **kwargs)` would run, and run none.

    Args:
        outer: The function to warm.
        *args: Its positional arguments. Arrays may be `jax.ShapeDtypeStruct`s.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        The log of the traces, compilations and cache hits.

    Raises:
        TypeError: If `outer` is not callable.
        CachekitError: If a shape is symbolic, or a program is not stored afterwards.
    """
    if not callable(outer):
        raise TypeError(f"warm takes a callable, not {outer!r}.")
    arrays, call = _flatten_call(outer, args, kwargs)
    prefix = f"Cannot warm {get_callable_name(outer)}"
    for array in arrays:
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            raise CachekitError(
                f"{prefix} for the symbolic shape {array.shape}. Warm each size separately."
            )
    with record() as log:
        if gpu_targets.find_compile_only_device():
            # A lowering for the compile-only device must not be reused by a real call.
            with (
                _jax.isolate_trace_caches(object()),
                mode.override_mode(should_discard_caller=True),
            ):
                jax.jit(call).lower(*arrays)
                background.run_post_lowering_callbacks()
        elif not _settings.DISABLE.read():
            uncacheable_reason = _compile_and_get_uncacheable_reason(call, arrays)
            if uncacheable_reason:
                raise CachekitError(f"{prefix}: {uncacheable_reason}")
    return log


def lower_for_target_gpu(
    outer: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> jax.stages.Lowered:
    """Lower a call as one program, for the GPU that `CACHEKIT_TARGET` describes."""
    arrays, call = _flatten_call(outer, args, kwargs)
    sharding = _jax.get_single_device_sharding(gpu_targets.find_compile_only_device())
    return jax.jit(call, out_shardings=sharding).lower(
        *(compile_only.to_shape_dtype_struct(array, None) for array in arrays)
    )


def _compile_and_get_uncacheable_reason(
    call: Callable[..., object], arrays: Sequence[object]
) -> str:
    """Compile `call(*arrays)`. Return why a program was not stored, or "" if all were."""
    reasons: list[str] = []

    def compile_and_check(lower: Callable[[], Any]) -> Any:
        lowered = lower()
        executable = lowered.compile()
        if not (mode.get_current_mode().is_dry_run or hooks.is_stored(lowered)):
            # JAX had the executable in memory, but its cache entry has been deleted.
            with _jax.isolate_trace_caches(object()):
                lowered = lower()
                lowered.compile()
        reasons.append(hooks.get_not_stored_reason(lowered))
        return executable

    with contextlib.nullcontext() if _options.enable_layers else enable():
        if not hooks.install_hooks():
            return "whole programs cannot be stored with this version of JAX."
        compile_only.compile_without_executing(call, arrays, compile_and_check, call_p)
    return next(filter(None, reasons), "") if reasons else "it runs no program of JAX's."


def _flatten_call(
    outer: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[Any], Callable[..., object]]:
    """Return the arrays of a call, and a function that makes the call from those arrays.

    The function rebuilds the arguments, so `outer` may mutate them without affecting the originals.
    """
    while isinstance(outer, functools.partial | types.MethodType):
        if isinstance(outer, types.MethodType):
            args = (outer.__self__, *args)
            outer = outer.__func__
        else:
            args = (*outer.args, *args)
            kwargs = {**outer.keywords, **kwargs}
            outer = outer.func
    leaves, treedef = jax.tree.flatten((outer, args, kwargs))
    array_indices = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]

    def call(*arrays: object) -> object:
        arrays_by_index = dict(zip(array_indices, arrays, strict=True))
        fun, args, kwargs = jax.tree.unflatten(
            treedef, [arrays_by_index.get(index, leaf) for index, leaf in enumerate(leaves)]
        )
        return eqx.filter(fun(*args, **kwargs), eqx.is_array)

    return [leaves[index] for index in array_indices], call


def _is_array(leaf: object) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


# A worker is reused because starting one takes at least a second. It is replaced after this many
# jobs because XLA frees only part of a compilation's memory.
_JOBS_PER_PROCESS = 8

type _WarmRequest = tuple[tuple[bytes, bytes], StoreConfig, list[_options.Options]]


@dataclass(frozen=True)
class JobResult:
    """The log of one job of `warm_many`, and its error message if it failed."""

    log: Log
    error: str | None = None

    def __str__(self) -> str:
        return f"failed: {self.error}" if self.error else str(self.log)


def warm_many(
    outer: Callable[..., object],
    jobs: Iterable[Sequence[object]],
    /,
    *,
    executor: concurrent.futures.Executor | None = None,
    processes: int | None = None,
) -> list[JobResult]:
    """Call `warm(outer, *args)` for each `args` in `jobs`, in worker processes.

    Args:
        outer: The function to warm.
        jobs: One tuple of arguments for each job.
        executor: Runs one task for each job, which starts a worker. By default workers are local.
        processes: The number of concurrent local workers. The default is one for each core.

    Returns:
        One result for each job, in order. A failed job has an `error`, and does not stop others.

    Raises:
        TypeError: If a job is not a tuple or a list.
        CachekitError: If `outer` or a job's arguments cannot be pickled.
    """
    calls: list[CallSpec] = []
    for args in jobs:
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"Each item of jobs must be a tuple of arguments, not a {type(args).__name__}."
            )
        calls.append((outer, args))
    return warm_calls(calls, executor, processes)


def warm_calls(
    calls: Sequence[CallSpec],
    executor: concurrent.futures.Executor | None = None,
    processes: int | None = None,
) -> list[JobResult]:
    store = StoreConfig(get_default_store_config().directory, get_default_store_config().chosen)
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_run_context.VARIABLE_PREFIX) or name == "XLA_FLAGS"
    }
    env |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    functions = {id(outer): outer for outer, _ in calls}
    pickled_functions = {
        key: serialization.serialize_with_config(outer) for key, outer in functions.items()
    }
    jobs = [
        (
            pickled_functions[id(outer)],
            serialization.serialize_with_config(_to_abstract_arguments(args)),
        )
        for outer, args in calls
    ]
    requests = [(job, store, _options.enable_layers[:]) for job in jobs]
    with contextlib.ExitStack() as stack:
        task: Callable[..., Log] = functools.partial(_warm_in_new_process, env=env)
        is_local = executor is None
        if is_local:
            worker_count = _workers.count_usable_cores() if processes is None else processes
            executor = stack.enter_context(concurrent.futures.ThreadPoolExecutor(worker_count))
            pool = _workers.WorkerPool(__name__, env, _JOBS_PER_PROCESS)
            task = stack.enter_context(contextlib.closing(pool)).send_request
            stack.callback(executor.shutdown, wait=False, cancel_futures=True)  # After Ctrl-C.
        assert executor
        futures = {
            executor.submit(task, request): call
            for request, call in zip(requests, calls, strict=True)
        }
        results = {}
        locally_traced_ids: set[int] = set()
        progress = _progress.ProgressTask(f"warming {len(futures)} jobs")
        with _progress.show_progress(progress):
            for future in concurrent.futures.as_completed(futures):
                local_call = futures[future] if is_local else None
                results[future] = _collect_job_result(future, local_call, locally_traced_ids)
                progress.reason = f"{len(results)} done"
        return [results[future] for future in futures]


def _to_abstract_arguments(args: Sequence[object]) -> Sequence[object]:
    """Replace the arrays in `args` with shapes. A job needs no data, which may be a whole model."""

    def to_abstract_leaf(leaf: object) -> object:
        if isinstance(leaf, jax.ShapeDtypeStruct) or not _is_array(leaf):
            return leaf
        return compile_only.to_shape_dtype_struct(
            leaf, leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
        )

    return jax.tree.map(to_abstract_leaf, args)


def _collect_job_result(
    future: concurrent.futures.Future[Log],
    local_call: CallSpec | None,
    locally_traced_ids: set[int],
) -> JobResult:
    """Return the result of `future`, and emit its events in this process.

    `local_call` is the job's call if its worker is local, and `None` otherwise. If the worker
    stored a different trace from the one that this process needs, warm `local_call` in this process
    too, and add the `id` of its function to `locally_traced_ids`.
    """
    try:
        log = future.result()
        if local_call and (
            id(local_call[0]) in locally_traced_ids
            or (_has_written_trace(log) and _needs_local_trace(local_call))
        ):
            locally_traced_ids.add(id(local_call[0]))
            warm(local_call[0], *local_call[1])
    except Exception as error:  # An executor can raise any exception type.
        return JobResult(Log(), str(error) or type(error).__name__)
    for event in [*log.events, *log._whole]:
        emit(event)
    return JobResult(log)


def _needs_local_trace(call_spec: CallSpec) -> bool:
    """Return whether `call_spec` is a trace cache miss in this process.

    A worker traces a copy of the function, whose stored trace may differ from the original's.
    """
    arrays, call = _flatten_call(*call_spec, {})
    with record() as log:
        compile_only.compile_without_executing(call, arrays, lambda _: None, call_p)
    return _has_written_trace(log)


def _has_written_trace(log: Log) -> bool:
    return any(event.kind == "trace" and event.key for event in log.events)


def _warm_in_new_process(request: _WarmRequest, env: dict[str, str]) -> Log:
    with _workers.Worker(__name__, env) as worker:
        return worker.send_request(request)


def handle_request(request: _WarmRequest) -> Log:
    """Warm one job, in a worker."""
    _events.clear_listeners()  # The parent process emits these events again.
    (function, arguments), store, enable_layers = request
    set_default_store_config(store)
    with contextlib.ExitStack() as stack:
        for options in enable_layers:
            stack.enter_context(EnableHandle(options))
        log = warm(
            serialization.deserialize_with_config(function),
            *serialization.deserialize_with_config(arguments),
        )
    wait_for_all_uploads()
    return log
