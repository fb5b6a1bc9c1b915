"""Loads the library built from native.cc, and registers its handlers with XLA."""

import ctypes
import functools
import importlib.resources
import threading
from ctypes import c_bool, c_char_p, c_size_t, c_void_p

import jax

LAUNCH_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, c_char_p, c_void_p, ctypes.POINTER(c_void_p))

_LIBRARY_FILENAME = "libcachekit_native.so"
_SIGNATURES = {
    "cachekit_get_state_type_id": (c_void_p, []),
    "cachekit_get_state_type_info": (c_void_p, []),
    "cachekit_open": (None, [LAUNCH_CALLBACK_TYPE, c_size_t]),
    "cachekit_close": (c_bool, []),
    "cachekit_register_program": (None, [c_char_p, c_size_t, c_size_t]),
    "cachekit_set_operand_order": (None, [c_char_p, c_void_p, c_size_t]),
    "cachekit_set_borrowed_results": (None, [c_char_p, c_void_p, c_size_t]),
    "cachekit_end_idle_loops": (None, []),
    "cachekit_unregister_program": (c_bool, [c_char_p]),
    "cachekit_set_alias": (None, [c_char_p, c_char_p]),
    "cachekit_record_launch": (None, [c_void_p, c_size_t, c_size_t]),
    "cachekit_allow_reuse": (None, [c_void_p]),
    "cachekit_set_launch_error": (None, [c_void_p, c_char_p]),
}

_lock = threading.Lock()


def find_library_incompatibility() -> str | None:
    """Return why the library cannot be used, or `None` if it can."""
    with _lock:
        result = _load_library()
    return result if isinstance(result, str) else None


def get_library() -> ctypes.CDLL:
    """Return the library. `find_library_incompatibility()` must have returned `None`."""
    result = _load_library()
    assert not isinstance(result, str), result
    return result


@functools.cache
def _load_library() -> ctypes.CDLL | str:
    """Return the library, or the reason why it cannot be loaded."""
    # In an editable install, the library is not in the directory of this file.
    path = importlib.resources.files("cachekit._runtime.cpu") / _LIBRARY_FILENAME
    if not path.is_file():
        return "this installation was built without its C++ library"
    try:
        library = ctypes.CDLL(str(path))
        for name, (result_type, argument_types) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype = result_type
            function.argtypes = argument_types
        _register_ffi_handlers(library)
    except (OSError, AttributeError, RuntimeError) as error:
        return f"its library does not load ({error})"
    return library


def _register_ffi_handlers(library: ctypes.CDLL) -> None:
    # Before the backend starts, registrations are queued, and a queued one that fails breaks JAX.
    jax.local_devices(backend="cpu")
    make_capsule = jax.ffi.pycapsule
    state_type = {
        "type_id": make_capsule(library.cachekit_get_state_type_id()),
        "type_info": make_capsule(library.cachekit_get_state_type_info()),
    }
    jax.ffi.register_ffi_type("cachekit_call_site", state_type)  # type: ignore[arg-type]
    for name in ("cachekit_call", "cachekit_tiles"):
        handlers = {"instantiate": library.cachekit_instantiate, "execute": getattr(library, name)}
        jax.ffi.register_ffi_target(
            name, {stage: make_capsule(handler) for stage, handler in handlers.items()}
        )
    jax.ffi.register_ffi_target_as_batch_partitionable("cachekit_tiles")
    for suffix in ("ballast", "next", "hold", "load", "store"):
        name = f"cachekit_{suffix}"
        jax.ffi.register_ffi_target(name, make_capsule(getattr(library, name)))
