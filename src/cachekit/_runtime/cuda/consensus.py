"""Makes all processes of a multi-node job emit the same caller.

XLA distributes the autotuning of a program over the processes that run it, and each waits up to 24
hours for the others' results. It assumes that they all compile the same module, and so all hit
JAX's cache or all miss it. But linked kernels are part of the caller's module, and each node
autotunes them independently.

So each process tries to write its value to the key-value store of the job's coordinator, and all
use the first value written. No process waits for another here, so this cannot hang.
"""

import contextlib

import jax
from jax.interpreters.mlir import LoweringRuleContext

from cachekit import _jax
from cachekit._cache import keys
from cachekit._cache.storage import UnreadableEntryError, entry
from cachekit._compiler.request import CompileRequest
from cachekit._compiler.thunk_module import ThunkModule
from cachekit._errors import CachekitError


def is_consensus_required(ctx: LoweringRuleContext) -> bool:
    """Return whether other processes may be lowering the same caller."""
    return _jax.count_caller_devices(ctx) > 1 and _jax.is_multiprocess_job()


def synchronize_thunk_module(
    request: CompileRequest, digest: str | None, local_key: str, local_module: ThunkModule
) -> ThunkModule:
    """Return the thunk module that all processes of the job use for `request`.

    This process proposes `local_module`, which it has stored under `local_key`. Keys can differ
    between nodes for one program, because a node may have an entry that is not autotuned. So the
    value is named by the key components of `request` and the program's `digest`.
    """
    name = keys.compute_cache_key(request.key_components | ({"program": digest} if digest else {}))
    local_value = f"{local_key}\n".encode() + local_module.serialize()
    agreed_value = _jax.key_value_setdefault(f"link {name}", local_value)
    if agreed_value == local_value:
        return local_module
    agreed_key, _, payload = agreed_value.partition(b"\n")
    store = request.store
    # Once all nodes have stored it, every run emits the same caller, whichever node writes first.
    with contextlib.suppress(UnreadableEntryError, OSError):
        if agreed_key.decode() == local_key and (local_entry := store.read_local(local_key)):
            header = local_entry.header
            data = entry.encode_entry(header, local_entry.description, payload, store.secret)
            store.write_local(header, data)
    return ThunkModule.deserialize(payload)


def synchronize_incompatibility(local_incompatibility: str | None) -> str | None:
    """Return why all processes of the job inline their subfunctions, or `None` if they split them.

    Raises:
        CachekitError: If this process cannot split them, and another has already decided to.
    """
    local_value = (local_incompatibility or "").encode()
    agreed_incompatibility = _jax.key_value_setdefault("problem", local_value).decode()
    if local_incompatibility and not agreed_incompatibility:
        raise CachekitError(
            f"Process {jax.process_index()} cannot split subfunctions: {local_incompatibility}. "
            "Another process of this job does, and all must compile the same program. To inline in "
            "all of them, set CACHEKIT_DISABLE=1."
        )
    if local_incompatibility:
        return local_incompatibility
    if agreed_incompatibility:
        return f"in another process of this job, {agreed_incompatibility}"
    return None
