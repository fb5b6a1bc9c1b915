"""Runs the self-test, which compares split with inline results on an untested GPU or JAX version.

The test runs in a subprocess, because a faulty boundary can also crash or hang. Its result is
cached on this machine, keyed by the cachekit version, the build of JAX, the GPU and its driver.
"""

import contextlib
import importlib.metadata
import os
import re
import tempfile
import threading
import time
from typing import NamedTuple

from cachekit import _progress, _settings, _workers
from cachekit._cache import keys
from cachekit._cache.keys.machine import get_xla_flags
from cachekit._cache.storage import (
    Description,
    Header,
    StoreConfig,
    TieredStore,
    UnreadableEntryError,
    entry,
)
from cachekit._calls import mode
from cachekit._runtime import self_test_worker

WORKER_MODULE = self_test_worker.__name__
TIMEOUT_SECONDS = 180.0

# The out-of-memory messages of the kernel, XLA, CUDA and Python.
_OUT_OF_MEMORY_PATTERN = re.compile(r"\(Killed|RESOURCE_EXHAUSTED|MemoryError|(?i:out.of.memory)")

# The JAX variables that select devices. Any other could make a correct boundary fail the test.
_DEVICE_VARIABLE_PATTERN = re.compile("PLATFORM|DEVICES|CUDA|PJRT")

# The settings that the subprocess does not inherit.
_CLEARED_SETTINGS = ("disable", "verify", "remote", "read_only", "target", "trace", "log", "strict")

_lock = threading.Lock()
_test_results: dict[tuple[object, ...], str] = {}


class _SelfTestResult(NamedTuple):
    failure_message: str
    """Empty if the test passed."""
    is_cacheable: bool
    """False if the failure is due to the state of the machine, and not to the boundary."""
    has_started: bool = True
    """False if the inline programs failed, so that no boundary was tested."""


def is_enabled() -> bool:
    return _settings.SELF_TEST.read()


def run_or_get_failure_message(
    machine_components: dict[str, str],
    config: StoreConfig,
    *,
    device_index: int = 0,
    repeat: bool = False,
) -> str:
    """Return how the boundary failed the self-test, or "" if it passed or the test is disabled.

    Args:
        machine_components: The key components that identify the machine.
        config: The store that caches the result.
        device_index: The index of the device to test, among the local devices.
        repeat: Whether the user has requested the test. It then runs even if a result is cached.
    """
    if mode.get_current_mode().is_self_test or not (repeat or is_enabled()):
        return ""
    memo_key = (config, *machine_components.items())
    with _lock:
        if repeat or memo_key not in _test_results:
            # The test inherits XLA's flags, and none of JAX's settings.
            key_components = {
                **machine_components,
                "XLA_FLAGS": get_xla_flags(),
                "cachekit": _get_cachekit_version(),
                "self-test": "5",
            }
            _test_results[memo_key] = _load_or_run_test(
                key_components, config, device_index, repeat
            )
        return _test_results[memo_key]


def _get_cachekit_version() -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("jax-cachekit")
    return "not installed"


def _load_or_run_test(
    key_components: dict[str, str], config: StoreConfig, device_index: int, repeat: bool
) -> str:
    key = keys.compute_cache_key(key_components)
    platform = key_components["platform"]
    store = TieredStore(config, read_only=mode.get_current_mode().is_dry_run)
    with store.acquire_lock(key, "the self-test"):
        with contextlib.suppress(UnreadableEntryError):
            if not repeat and (cached_entry := store.read_local(key)):
                return cached_entry.decompress_payload().decode(errors="replace")
        task = _progress.ProgressTask(f"testing the boundary for {platform}, once")
        with _progress.show_progress(task):
            result = _run_in_subprocess(platform, device_index)
            if repeat and not result.has_started:
                result = _run_in_process(platform, device_index)
        header = Header(key, "self-test", "self-test", platform=platform, created=time.time())
        data = entry.encode_entry(
            header, Description(key_components), result.failure_message.encode(), store.secret
        )
        with contextlib.suppress(OSError):
            if result.is_cacheable:
                # The entry is not uploaded, because it is valid for this machine only.
                store.write_local(header, data)
        return result.failure_message


def _make_worker_environment(cache_directory: str) -> dict[str, str | None]:
    """Return the overrides for the subprocess. `None` removes a variable."""
    removed_variables = [
        *(_settings.SETTINGS[name].variable for name in _CLEARED_SETTINGS),
        *(
            variable
            for variable in os.environ
            if variable.startswith("JAX_") and not _DEVICE_VARIABLE_PATTERN.search(variable)
        ),
        "_CACHEKIT_RUN",
    ]
    return {
        **dict.fromkeys(removed_variables),
        _settings.DIRECTORY.variable: cache_directory,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }


def _run_in_subprocess(platform: str, device_index: int) -> _SelfTestResult:
    has_started = False
    with (
        tempfile.TemporaryDirectory(prefix="cachekit-") as cache_directory,
        _workers.Worker(WORKER_MODULE, _make_worker_environment(cache_directory)) as worker,
    ):
        try:
            worker.send_request(("inline", platform, device_index), max(TIMEOUT_SECONDS, 60))
            has_started = True
            message = worker.send_request(("split", platform, device_index), TIMEOUT_SECONDS)
            return _SelfTestResult(message, is_cacheable=True)
        except (_workers.WorkerCrashedError, _workers.WorkerRequestError, TimeoutError) as error:
            subject = "it" if has_started else "even plain JAX, in a subprocess,"
            verb = "raised " if isinstance(error, _workers.WorkerRequestError) else ""
            message = f"{subject} {verb}{error}".splitlines()[0]
            is_transient = isinstance(error, TimeoutError) or _OUT_OF_MEMORY_PATTERN.search(
                str(error)
            )
            return _SelfTestResult(message, has_started and not is_transient, has_started)


def _run_in_process(platform: str, device_index: int) -> _SelfTestResult:
    """Run the test in this process, because a GPU in exclusive-process mode rejects a second one.

    This runs only if the user has requested the test, so a crash loses no work.
    """
    with tempfile.TemporaryDirectory(prefix="cachekit-") as cache_directory:
        config = StoreConfig.from_arguments(cache_directory, remote="", read_only=False)
        with mode.override_mode(store_override=config):
            self_test_worker.handle_request(("inline", platform, device_index))
            message = self_test_worker.handle_request(("split", platform, device_index))
    return _SelfTestResult(message, is_cacheable=True)
