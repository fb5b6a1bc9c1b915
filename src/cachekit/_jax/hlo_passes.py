"""Detects the HLO passes that a program registers through `jax.extend.xla`.

Such a pass is Python code that changes what XLA compiles, so no key can describe the result. XLA
keeps the passes in a native registry that cannot be listed. Registrations are therefore
intercepted. If a registration may predate cachekit's import, an empty module is compiled to detect
whether XLA calls into Python.
"""

import functools
import sys
import threading
from typing import Any

import jax

from cachekit import _gc
from cachekit._jax import deferred_imports, patch_points
from cachekit._jax.xla_runtime import DeviceList, backends_are_initialized, make_compile_options

# Registering a pass starts the backends.
_MAY_HAVE_EARLIER_PASSES = deferred_imports.WAS_JAX_EXTEND_IMPORTED and bool(
    backends_are_initialized()
)

_registered_passes: set[tuple[object, ...]] = set()


def has_hlo_passes() -> bool:
    """Return whether an HLO pass is registered for any platform."""
    return bool(_registered_passes) or (_MAY_HAVE_EARLIER_PASSES and _probe_for_passes())


@functools.cache
@_gc.pause_gc()  # A finalizer would be mistaken for a call from XLA.
def _probe_for_passes() -> bool:
    """Return whether compiling an empty module calls Python code on any backend."""
    events: list[str] = []

    def compile_empty_module(device: jax.Device, options: object) -> None:
        devices = DeviceList((device,))
        compile_module = device.client.compile_and_load
        sys.setprofile(lambda _frame, event, _argument: events.append(event))
        compile_module("func.func @main() { return }", devices, options)
        sys.setprofile(None)

    for client in jax.extend.backend.backends().values():
        device = client.local_devices()[0]
        # The caller's thread may have a profile function of its own.
        thread = threading.Thread(
            target=compile_empty_module, args=(device, make_compile_options(device.id))
        )
        thread.start()
        thread.join()
    return "call" in events


def _on_register_pass(
    key_argument_count: int, call_next: patch_points.Interceptor, *args: Any, **kwargs: Any
) -> Any:
    result = call_next(*args, **kwargs)
    _registered_passes.add(_get_pass_key(args[:key_argument_count]))
    return result


def _on_clear_pass(call_next: patch_points.Interceptor, *args: Any) -> Any:
    result = call_next(*args)
    _registered_passes.discard(_get_pass_key(args))
    _probe_for_passes.cache_clear()
    return result


def _get_pass_key(args: tuple[Any, ...]) -> tuple[object, ...]:
    """Return the tuple `(is_for_plugin, name, stage)` that identifies a pass."""
    return len(args) > 2, *args[-2:]


if not patch_points.find_patch_incompatibility(
    *patch_points.REGISTER_HLO_PASS, *patch_points.CLEAR_HLO_PASS
):
    for _key_argument_count, _patch_point in enumerate(patch_points.REGISTER_HLO_PASS, start=2):
        _patch_point.add_interceptor(functools.partial(_on_register_pass, _key_argument_count))
    for _patch_point in patch_points.CLEAR_HLO_PASS:
        _patch_point.add_interceptor(_on_clear_pass)
