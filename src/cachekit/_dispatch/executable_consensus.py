"""Makes all processes of a job run the same executable, whether each loaded or compiled its own.

XLA's CPU collectives match their messages by the executable's fingerprint. That covers source lines
and function names, which a key omits, and it changes when an executable is loaded. A process that
compiled would therefore deadlock with one that loaded an entry.

All processes therefore load the same payload (serialized executable): that of the first process to
claim the key in the job's key-value store. If it has no payload, all compile, as they do without
cachekit. A claim is published after its payload, so no process blocks.
"""

import contextlib
import dataclasses

import jax

from cachekit import _jax
from cachekit._cache import keys
from cachekit._compiler import bindings
from cachekit._compiler.request import Executable
from cachekit._dispatch.interception import CompileCall
from cachekit._dispatch.program import WholeProgram

_NO_PAYLOAD = b"nothing"


def is_multiprocess_program(call: CompileCall) -> bool:
    """Return whether the devices of `call` belong to several processes."""
    return _jax.is_multiprocess_job() and len({device.process_index for device in call.devices}) > 1


def get_consensus_executable(
    key: str, candidate: Executable, call: CompileCall, program: WholeProgram
) -> Executable:
    """Return the executable that all processes use for `key`, given this process's candidate."""
    was_loaded = candidate.seconds_saved is not None
    payload = b""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        payload = candidate.get_payload()
    digest = keys.compute_digest(payload).encode()
    claim = _jax.key_value_try_get(f"claim {key}")
    if claim is None:
        is_published = payload and _jax.key_value_set(f"program {digest.decode()}", payload)
        claim = _jax.key_value_setdefault(f"claim {key}", digest if is_published else _NO_PAYLOAD)
    if claim == (digest if was_loaded else _NO_PAYLOAD):
        return candidate
    must_compile = claim == _NO_PAYLOAD
    if must_compile:
        program.replace_placeholder(call)
    elif claim != digest:
        payload = _jax.key_value_try_get(f"program {claim.decode()}") or b""
    with bindings.bind_aliases(program.bindings):
        loaded = call.compile_without_cache() if must_compile else call.load_executable(payload)
    seconds_saved = None if must_compile else 0.0
    return dataclasses.replace(
        candidate, loaded=loaded, get_payload=lambda: payload, seconds_saved=seconds_saved
    )
