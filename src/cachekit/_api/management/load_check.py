"""Loads entries in a subprocess, to detect those that pass their checksum but fail to load."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cachekit import _workers
from cachekit._cache.storage import CacheEntry, Item
from cachekit._errors import CachekitError

# The timeout for each entry. The largest known entry loads in a few seconds.
_LOAD_TIMEOUT_SECONDS = 120
# The CPU devices of a job's second process are numbered from this value, or from a multiple of it.
_DEVICE_IDS_PER_PROCESS = 2048


def iter_load_failures(items: Sequence[Item]) -> Iterator[tuple[Item, str]]:
    """Yield each item that fails to load, with the reason. A crashed worker is replaced."""
    remaining = list(items)
    while remaining:
        with _workers.Worker("cachekit._api.management.load_check") as worker:
            try:
                worker.send_request(None, _LOAD_TIMEOUT_SECONDS)
            except (_workers.WorkerCrashedError, TimeoutError) as error:
                raise CachekitError(f"Cannot start a process to load entries: {error}") from None
            while remaining:
                item = remaining.pop()
                try:
                    if error_text := worker.send_request(item.path, _LOAD_TIMEOUT_SECONDS):
                        yield item, f"it does not load ({error_text})"
                except _workers.WorkerRequestError as error:
                    yield item, f"it does not load ({str(error).splitlines()[0]})"
                except (_workers.WorkerCrashedError, TimeoutError) as error:
                    yield item, f"loading it {error}".splitlines()[0]
                    break


def handle_request(path: str | None) -> str | None:
    """Load the entry at `path` in the worker, and return the error message or `None`.

    An entry that was compiled for a GPU or for another machine is skipped. A `path` of `None` only
    checks that the worker starts.
    """
    import jax

    from cachekit._cache.keys.machine import matches_current_machine
    from cachekit._compiler import CPU_COMPILER
    from cachekit._runtime.cpu import library

    library.find_library_incompatibility()  # Registers the handlers that stored programs call.
    if path is None or not Path(path).exists():
        return None
    entry = CacheEntry(Path(path).read_bytes())
    if entry.header.platform != "cpu" or not matches_current_machine(entry.description.parts):
        return None
    try:
        if entry.header.kind == "whole":
            _load_whole_program(entry)
        else:
            CPU_COMPILER.load(entry.decompress_payload(), 0, [])
    except jax.errors.JaxRuntimeError as error:
        # A callee (a subfunction or an FFI handler) may exist only in the original process.
        if not any(text in str(error) for text in ("has not loaded", "No FFI handler")):
            return str(error).splitlines()[0]
    return None


def _load_whole_program(entry: CacheEntry) -> None:
    """Load `entry` on devices with its original ids. Skip it if it spanned several processes."""
    from cachekit import _jax

    device_ids = [int(text) for text in entry.description.parts["device numbers"].split()]
    if max(device_ids) < _DEVICE_IDS_PER_PROCESS:
        client = _jax.make_private_client(max(device_ids) + 1)
        devices = _jax.DeviceList(tuple(client.devices()[device_id] for device_id in device_ids))
        client.deserialize_executable(entry.decompress_payload(), devices, None)
