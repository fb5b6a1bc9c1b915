"""Lets a CPU program write to a parameter that is a view of foreign memory.

XLA writes only to a parameter that is donated, and its CPU client copies a donated view before the
launch. Without donation, the compiler inserts a copy of the parameter. An HLO pass that runs after
scheduling removes that copy, so buffer assignment puts the later values in the parameter's buffer.
That is the program which donation gives, without the output that would own the buffer.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from cachekit._jax import patch_points
from cachekit._jax.private_api import IS_TESTED_JAX_VERSION, find_symbol

WRITABLE_ATTRIBUTE = "cachekit_writable"
"""The frontend attribute of a parameter that the program may overwrite."""

_PASS_NAME = "cachekit-writable-parameters"
_POST_SCHEDULER_STAGE = 1
_HloModule = find_symbol("jaxlib._hlo.HloModule", missing=None)

_lock = threading.Lock()
_compile_count = 0


@contextlib.contextmanager
def allow_writable_parameters() -> Iterator[None]:
    """Honor `WRITABLE_ATTRIBUTE` in the compiles of this block, if the JAX version is a tested one.

    XLA's registry of passes is global, and serializes every module for them, so the pass is
    registered only while it is needed.
    """
    global _compile_count
    if not IS_TESTED_JAX_VERSION:
        yield
        return
    with _lock:
        if not _compile_count:
            register = patch_points.REGISTER_HLO_PASS[0].get_original_function()
            register(_PASS_NAME, _POST_SCHEDULER_STAGE, remove_parameter_copies)
        _compile_count += 1
    try:
        yield
    finally:
        with _lock:
            _compile_count -= 1
            if not _compile_count:
                clear = patch_points.CLEAR_HLO_PASS[0].get_original_function()
                clear(_PASS_NAME, _POST_SCHEDULER_STAGE)


def remove_parameter_copies(serialized_module: bytes) -> bytes | None:
    """Return the module without the copies of its writable parameters, or `None` if it has none."""
    if WRITABLE_ATTRIBUTE.encode() not in serialized_module:
        return None
    module = _HloModule.from_serialized_hlo_module_proto(serialized_module)
    entry = module.make_nonfusion_computations()[-1]
    schedule = module.schedule()
    sequence = schedule.sequence(entry)
    copies = list(filter(_is_removable_copy, sequence))
    copy_names = {copy.name for copy in copies}
    schedule.set_sequence(entry, [item for item in sequence if item.name not in copy_names])
    for copy in copies:
        entry.replace_instruction(copy, copy.operands()[0])
    module.set_schedule(schedule)
    return module.as_serialized_hlo_module_proto()


def _is_removable_copy(instruction: Any) -> bool:
    """Return whether `instruction` is a writable parameter's only user, and keeps its layout."""
    if instruction.opcode.name != "kCopy":
        return False
    (source,) = instruction.operands()
    return (
        source.opcode.name == "kParameter"
        and source.get_frontend_attribute(WRITABLE_ATTRIBUTE) is not None
        and len(source.users()) == 1
        and source.shape == instruction.shape
    )
