"""Registers compiled callees with native.cc, and launches their persistent loops."""

import _thread
import atexit
import ctypes
import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from jax.core import ShapedArray

from cachekit import _jax
from cachekit._calls import CallInfo
from cachekit._compiler import (
    AliasBinding,
    CallingConvention,
    Executable,
    ProgramHandle,
    find_structural_digest,
    lookup,
)
from cachekit._compiler.constants import hoist_call_constants
from cachekit._compiler.linkage import Linkage, StoredCallee, StoredLinkage
from cachekit._compiler.request import Dependencies
from cachekit._compiler.variants import SubfunctionVariant
from cachekit._runtime.cpu import persistent_loop
from cachekit._runtime.cpu.library import (
    LAUNCH_CALLBACK_TYPE,
    find_library_incompatibility,
    get_library,
)
from cachekit._runtime.cpu.operand_plan import OperandPlan
from cachekit._runtime.operands import count_bytes, get_buffer_aval
from cachekit._trace_cache.manifests import CallJaxpr
from cachekit._workers import count_usable_cores


@dataclass(frozen=True)
class PreparedCallee:
    """A program that a caller can be compiled or loaded against, while this object is alive."""

    program: ProgramHandle
    name: bytes
    """The name under which it is registered with native.cc. Valid in this process only."""
    operand_order: list[int]
    """The indices of the operands, in the order in which the call passes them."""
    jaxpr: CallJaxpr
    """The jaxpr that was compiled."""
    linkage: StoredLinkage

    def make_binding(self, alias: bytes) -> AliasBinding:
        return AliasBinding(alias, self.name, get_library().cachekit_set_alias)

    def to_stored_callee(self, alias: bytes, info: CallInfo) -> StoredCallee:
        label = info.label
        return StoredCallee(
            alias,
            self.jaxpr,
            self.linkage,
            (label.name, label.qualified_name, label.transformations),
            info.options.compiler_options,
            info.loop_invariant_indices,
            info.is_tile,
            self.program.constants,
        )


@dataclass(frozen=True)
class _ProgramRegistration:
    """The data with which `_launch_loop` launches a program that is registered with native.cc."""

    program: weakref.ref[ProgramHandle]
    executable: Future[Executable]
    borrowed_avals: list[ShapedArray]
    constants: Sequence[np.ndarray]


# After this delay, the reaper thread has ended the loops of a garbage-collected program.
_UNREGISTER_DELAY_SECONDS = 2

_lock = threading.Lock()
_registrations: dict[bytes, _ProgramRegistration] = {}


def prepare_callee(jaxpr: CallJaxpr, info: CallInfo) -> PreparedCallee:
    """Load or start compiling `jaxpr`, which has been through DCE, and register its program.

    This does not need a caller to be lowered.
    """
    jaxpr, constants = hoist_call_constants(jaxpr, info)
    plan, convention = _plan_operands(jaxpr, info, len(constants))
    program, linkage = compile_or_get_with_linkage(jaxpr, convention, info)
    program = lookup.bind_constants(program, constants, info)
    name = _register_program(program, jaxpr, plan)
    return PreparedCallee(program, name, plan.operand_order, jaxpr, linkage)


def compile_or_get_with_linkage(
    jaxpr: CallJaxpr, convention: CallingConvention, info: CallInfo
) -> tuple[ProgramHandle, StoredLinkage]:
    """Return the program of `jaxpr`, as `lookup.compile_or_get_cached` does, and its linkage.

    A program with external calls is not lowered if a manifest has its linkage.
    """
    variant = SubfunctionVariant(jaxpr, convention, info)
    linkage = variant.get_stored_linkage()
    is_from_manifest = not find_structural_digest(jaxpr) and not variant.is_lowered
    program = _find_cached_program(jaxpr, convention, info, linkage) if is_from_manifest else None
    return program or lookup.compile_or_get_cached(variant.make_request()), linkage


def load_callee(
    callee: StoredCallee, caller_info: CallInfo
) -> tuple[ProgramHandle, AliasBinding] | None:
    """Load and register `callee`, and return the objects that its caller must keep alive.

    Returns `None` if `callee` or one of its transitive callees is not in the cache.
    """
    info = callee.make_call_info(caller_info)
    plan, convention = _plan_operands(callee.jaxpr, info, len(callee.constants))
    if find_library_incompatibility():
        return None
    program = _find_cached_program(callee.jaxpr, convention, info, callee.linkage)
    if not program:
        return None
    program = lookup.bind_constants(program, callee.constants, info)
    name = _register_program(program, callee.jaxpr, plan)
    return program, AliasBinding(callee.alias, name, get_library().cachekit_set_alias)


def _find_cached_program(
    jaxpr: CallJaxpr, convention: CallingConvention, info: CallInfo, stored_linkage: StoredLinkage
) -> ProgramHandle | None:
    if stored_linkage.digest is None:
        return None
    programs: list[ProgramHandle] = []
    bindings: list[AliasBinding] = []
    for callee in stored_linkage.callees:
        if not (loaded := load_callee(callee, info)):
            return None
        program, binding = loaded
        programs.append(program)
        bindings.append(binding)
    dependencies = Dependencies(programs, bindings)
    linkage = Linkage(stored_linkage.digest, stored_linkage.host_callbacks, dependencies)
    return lookup.find_cached(SubfunctionVariant(jaxpr, convention, info, linkage).make_request())


def _plan_operands(
    jaxpr: CallJaxpr, info: CallInfo, num_constants: int
) -> tuple[OperandPlan, CallingConvention]:
    has_external_calls = find_structural_digest(jaxpr) is None
    plan = OperandPlan.from_avals(
        jaxpr.in_avals[num_constants:],
        jaxpr.out_avals,
        info.loop_invariant_indices,
        has_external_calls,
        info.is_tile,
    )
    convention = persistent_loop.make_calling_convention(
        plan, num_constants, has_external_calls, info.is_tile
    )
    return plan, convention


def _register_program(program: ProgramHandle, jaxpr: CallJaxpr, plan: OperandPlan) -> bytes:
    """Register `program` with native.cc, and return its name, which is unique in this process."""
    with _lock:
        _initialize_runtime()
        _unregister_collected_programs()
        for name, registration in _registrations.items():
            if registration.program() is program:
                return name
        # A finalizer can run at any point, so it must take no lock, not even inside `threading`.
        finalizer = weakref.finalize(program, _thread.start_new_thread, _unregister_after_delay, ())
        finalizer.atexit = False
        candidate_names = (f"{program.key}#{i}".encode() for i in itertools.count())
        name = next(name for name in candidate_names if name not in _registrations)
        operand_avals = jaxpr.in_avals[len(program.constants) :]
        borrowed_avals = [get_buffer_aval(operand_avals[i]) for i in plan.borrowed]
        borrowed_avals += [get_buffer_aval(jaxpr.out_avals[i]) for i in plan.borrowed_results]
        _registrations[name] = _ProgramRegistration(
            weakref.ref(program), program.executable, borrowed_avals, program.constants
        )
        get_library().cachekit_register_program(name, len(plan.copied), len(plan.borrowed))
        get_library().cachekit_set_operand_order(name, *_make_index_array(plan.operand_order))
        get_library().cachekit_set_borrowed_results(name, *_make_index_array(plan.borrowed_results))
        return name


def _make_index_array(indices: Sequence[int]) -> tuple[ctypes.Array[ctypes.c_size_t], int]:
    return (ctypes.c_size_t * len(indices))(*indices), len(indices)


def _unregister_collected_programs() -> None:
    """Free the executables that can no longer be called. The caller must hold `_lock`."""
    for name, registration in list(_registrations.items()):
        if registration.program() is None and get_library().cachekit_unregister_program(name):
            del _registrations[name]


def _unregister_after_delay() -> None:
    time.sleep(_UNREGISTER_DELAY_SECONDS)
    with _lock:
        _unregister_collected_programs()


@LAUNCH_CALLBACK_TYPE
def _launch_loop(name: bytes, loop_address: int, parameter_addresses: Sequence[int]) -> None:
    """Run a persistent loop until it ends. native.cc calls this on the loop's launcher thread."""
    try:
        registration = _registrations[name]
        executable = registration.executable.result()
        device = executable.loaded.local_devices()[0]
        borrowed_arrays = [
            _jax.put_on_private_device(_make_array_view(parameter_addresses[i], aval), device)
            for i, aval in enumerate(registration.borrowed_avals)
        ]
        # XLA copies an unaligned array, and the copy is valid for this call only.
        if executable.is_reusable and all(
            array.unsafe_buffer_pointer() == parameter_addresses[i]
            for i, array in enumerate(borrowed_arrays)
        ):
            get_library().cachekit_allow_reuse(loop_address)
        scratch_bytes = (
            executable.scratch_bytes if borrowed_arrays else 0
        )  # Only borrowing uses it.
        get_library().cachekit_record_launch(loop_address, id(device), scratch_bytes)
        address_bytes = np.frombuffer(loop_address.to_bytes(8, sys.byteorder), np.uint8)
        handle = _jax.put_on_private_device(address_bytes, device)
        constants = [_jax.put_on_private_device(value, device) for value in registration.constants]
        outputs = executable.loaded.execute_sharded([handle, *borrowed_arrays, *constants])
        outputs.disassemble_into_single_device_arrays()[0][0].block_until_ready()
    except BaseException as error:
        message = str(error).removeprefix("INTERNAL: ")
        get_library().cachekit_set_launch_error(loop_address, message.encode(errors="replace"))


def _make_array_view(address: int, aval: ShapedArray) -> np.ndarray:
    memory = (ctypes.c_char * count_bytes(aval)).from_address(address)
    return np.frombuffer(memory, aval.dtype).reshape(aval.shape)


class _RuntimeFinalizer:
    """Ends the launcher threads, which would abort the process if they outlived the interpreter.

    `atexit` releases this object after all handlers have run, so they can still call subfunctions.
    A forked child releases it too, but has no launcher threads to wait for.
    """

    def __init__(self) -> None:
        self._owner_pid = os.getpid()

    def __del__(self) -> None:
        while os.getpid() == self._owner_pid and not get_library().cachekit_close():
            pass


@functools.cache
def _initialize_runtime() -> None:
    get_library().cachekit_open(_launch_loop, count_usable_cores())
    owner_pid = os.getpid()

    def end_idle_loops() -> None:
        if os.getpid() == owner_pid:  # JAX also clears its caches when a forked child exits.
            get_library().cachekit_end_idle_loops()

    _jax.register_clear_caches_callback(end_idle_loops)
    atexit.register(lambda finalizer: None, _RuntimeFinalizer())
