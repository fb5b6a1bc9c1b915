"""Converts JAX's call to compile a whole program into a `CompileRequest`."""

import dataclasses
import json
import time
from typing import Any

import jax

from cachekit import _jax, _run_context, _settings
from cachekit._cache.diagnostics.argument_trees import format_aval
from cachekit._cache.diagnostics.outline import count_const_args
from cachekit._cache.keys import compute_cache_key, machine
from cachekit._cache.keys.module import (
    compute_call_graph_digest,
    strip_single_device_shardings,
)
from cachekit._cache.storage import CacheEntry, Description, StoreConfig, TieredStore
from cachekit._cache.storage.directory import remove_file
from cachekit._cache.storage.entry import OPERATION_VARIANT
from cachekit._calls import CallLabel, mode
from cachekit._calls.reporter import CallReporter
from cachekit._compiler import autotuning, background, lookup
from cachekit._compiler.constants import make_description
from cachekit._compiler.request import (
    CompileJob,
    CompileRequest,
    CompilerOutput,
    Dependencies,
    KeyComponents,
    ProgramHandle,
)
from cachekit._dispatch import executable_consensus, interception
from cachekit._dispatch.interception import CompileCall
from cachekit._dispatch.program import WholeProgram
from cachekit._errors import CachekitError
from cachekit._jax import monitoring


def get_executable(call: CompileCall, program: WholeProgram, store_config: StoreConfig) -> Any:
    """Return the executable of `program`, loading it from the cache or compiling it."""
    if call.backend.platform == "gpu" and jax.process_count() > 1:
        call.disable_sharded_autotuning()  # A process with a cache hit would not take part.
    if _settings.VERIFY.read():
        program.materialize_module(call.module)
    start_time = time.perf_counter()
    store = TieredStore(store_config, read_only=mode.get_current_mode().is_dry_run)
    builder = _WholeProgramRequestBuilder(call, program, store)
    handle = _load_or_compile(call, program, builder)
    executable = handle.executable.result()
    program.lookup_result = handle
    # Wait for the callees here, since a cache hit skips the lowering that would wait for them.
    background.run_post_lowering_callbacks()
    if executable.seconds_saved is not None and not call.is_jax_cache_hit:
        monitoring.record_cache_hit(time.perf_counter() - start_time, executable.seconds_saved)
    if executable_consensus.is_multiprocess_program(call) and not program.uncacheable_reason:
        key = compute_cache_key(builder.get_key_components())
        executable = executable_consensus.get_consensus_executable(key, executable, call, program)
    if executable.seconds_saved is not None:
        program.add_keepalive(
            interception.override_serialization(executable.loaded, executable.get_payload)
        )
    return executable.loaded


def _load_or_compile(
    call: CompileCall, program: WholeProgram, builder: _WholeProgramRequestBuilder
) -> ProgramHandle:
    """Look `program` up without lowering it if it has a digest, and lower it on a miss."""
    request = builder.make_request() if program.digest else None
    if request and (handle := lookup.find_cached(request)):
        return handle
    digest_before_lowering = program.digest
    with background.defer_post_lowering_callbacks():
        program.replace_placeholder(call)
    # A program that fails the lowering checks loses its digest, and is keyed by its module.
    if not request or program.digest != digest_before_lowering:
        request = builder.make_request()
    return lookup.compile_or_get_cached(request)


def make_reporter(program: WholeProgram) -> CallReporter:
    jaxpr = program.jaxpr
    is_operation = jaxpr and not program.store_config and _jax.is_single_jax_operation(jaxpr)
    label = CallLabel(program.name, transformations=(OPERATION_VARIANT,) if is_operation else ())
    return CallReporter(
        label,
        strict=False,
        origin="jit",
        emitted_warnings=_run_context.current.emitted_warnings,
        is_whole_program=True,
    )


class _WholeProgramRequestBuilder:
    def __init__(self, call: CompileCall, program: WholeProgram, store: TieredStore) -> None:
        self._call = call
        self._program = program
        self._store = store
        self._reporter = make_reporter(program)
        self._is_single_device = len(call.devices) == 1
        self._machine_components = self._compute_machine_components()

    def get_key_components(self) -> KeyComponents:
        program = self._program
        return self._machine_components | {
            "program": program.digest or program.get_module_digest(self._call)
        }

    def make_request(self) -> CompileRequest:
        call = self._call
        program = self._program
        components = self.get_key_components()
        return CompileRequest(
            components,
            self._store,
            self._reporter,
            call.host_callbacks,
            Dependencies(bindings=program.bindings),
            load=call.load_executable,
            make_compile_job=lambda: self._make_compile_job(components),
            accept_entry=self._verify_entry,
            is_synchronous=True,
            # The process that holds the lock may be waiting for this one, which would deadlock.
            should_lock=not executable_consensus.is_multiprocess_program(call),
            can_use_prefetched=not program.bindings
            and components["device numbers"] == _format_device_ids(call),
            uncacheable_reason=program.uncacheable_reason,
        )

    def _compute_machine_components(self) -> KeyComponents:
        """Return the key components other than `program`.

        A single-device program is the same whether or not its arguments are committed, and on the
        CPU it is also the same on every device.
        """
        call = self._call
        backend = call.backend
        is_device_independent = self._is_single_device and backend.platform == "cpu"
        components = {
            "form": "whole 1",
            "JAX's custom_hook": interception.call_cache_key_custom_hook(),
        }
        components["device numbers"] = "0" if is_device_independent else _format_device_ids(call)
        options = call.make_key_compile_options(
            uncommitted=self._is_single_device, on_first_device=is_device_independent
        )
        components |= machine.get_option_components(options) | self._program.settings
        if backend.platform == "cpu":
            return components | machine.get_cpu_components()
        components |= machine.get_version_components() | machine.get_accelerator_components(backend)
        components["platform topology"] = interception.compute_topology_digest(tuple(call.devices))
        if "cuda" in backend.platform_version:
            components |= machine.get_cuda_components(call.devices[0], True)
        return components

    def _verify_entry(self, entry: CacheEntry) -> bool:
        """Under `CACHEKIT_VERIFY`, compare the module digest of `entry` with the lowered module."""
        program = self._program
        if program.digest and program.module_text and _settings.VERIFY.read():
            expected_digests = (
                compute_call_graph_digest(program.module_text),
                compute_call_graph_digest(strip_single_device_shardings(program.module_text)),
            )
            if entry.description.notes["module"] not in expected_digests:
                outcome = "The cache is read-only, so the entry remains."
                if self._store.is_writable:
                    remove_file(self._store.local.get_entry_path(entry.header.key))
                    outcome = "The entry has been deleted, so the next run will recompile it."
                raise CachekitError(
                    f"The stored program {program.name} ({entry.header.key[:12]}) differs from "
                    "the newly lowered module, so lowering depends on a value that its key omits. "
                    + outcome
                )
        return True

    def _make_compile_job(self, components: KeyComponents) -> CompileJob:
        call = self._call
        program = self._program
        label = self._reporter.label
        if jaxpr := program.jaxpr:
            const_arg_count = count_const_args(jaxpr)
            types = [*map(format_aval, jaxpr.in_avals)]
            names = _jax.get_argument_names(jaxpr)[const_arg_count:]
            names = tuple(name or f"argument {i}" for i, name in enumerate(names))
            arguments = tuple(zip(names, types[const_arg_count:], strict=True))
            function_location = _jax.describe_function_location(jaxpr)
            label = CallLabel(
                label.name, function_location, label.transformations, arguments, names
            )
        call_options = {
            "option": call.describe_compiler_options(),
            **program.describe_placement(label.operand_paths),
        }
        header = dataclasses.replace(
            label.make_header(compute_cache_key(components), "whole"),
            platform=components["platform"],
            custom_calls=_jax.list_custom_call_targets(program.module_text),
        )
        diagnostic_jaxpr = None if label.variant == OPERATION_VARIANT else program.diagnostic_jaxpr

        def describe_entry() -> Description:
            text = program.module_text
            if self._is_single_device:
                text = strip_single_device_shardings(text)
            notes = {
                "module": compute_call_graph_digest(text),
                "call": json.dumps(call_options),
            }
            return make_description(components, label, diagnostic_jaxpr, notes)

        def compile_module() -> CompilerOutput:
            with autotuning.reuse_results(call.options, call.local_device, self._store):
                loaded, jax_cache_hit = call.compile_with_jax_cache()
            if jax_cache_hit:
                payload, compile_seconds = jax_cache_hit
                return CompilerOutput(
                    loaded, lambda: payload, original_compile_seconds=compile_seconds
                )
            return CompilerOutput(loaded, loaded.serialize)

        return CompileJob(header, describe_entry, compile_module)


def _format_device_ids(call: CompileCall) -> str:
    return " ".join(str(device.id) for device in call.devices)
