"""The timers that a benchmark script uses, and its reports to `launcher.py`."""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

REPORT_PREFIX = "measured: "
_MIN_SAMPLE_SECONDS = 0.1

_compiled_names: list[str] = []


@functools.cache
def _install_compile_counter() -> None:
    """Patch the methods that JAX and cachekit compile through. A cache hit calls neither."""

    def wrap_method(compile_method: Callable[..., Any]) -> Callable[..., Any]:
        def record_and_compile(client: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            is_parsed = hasattr(module, "operation")
            name = module.operation.attributes["sym_name"].value if is_parsed else "?"
            _compiled_names.append(name)
            return compile_method(client, module, *args, **kwargs)

        return record_and_compile

    client_class = type(jax.devices()[0].client)
    for name in ("compile", "compile_and_load"):
        setattr(client_class, name, wrap_method(getattr(client_class, name)))


def print_report(seconds: float, results: Iterable[Any]) -> None:
    """Report `seconds` and the compiles since the last report.

    `results` are numbers that must be equal in every configuration, up to rounding.
    """
    numbers = [float(result) for result in results]
    report = {"seconds": seconds, "results": numbers, "compiled_names": _compiled_names}
    print(REPORT_PREFIX + json.dumps(report), flush=True)
    _compiled_names.clear()


@contextlib.contextmanager
def time_block() -> Iterator[list[Any]]:
    """Report the block's time and compiles, with the results that it appends to the list."""
    _install_compile_counter()
    results: list[Any] = []
    start_time = time.perf_counter()
    yield results
    print_report(time.perf_counter() - start_time, results)


def wait_for_request() -> None:
    """Block until the launcher requests another measurement. Exit if it closes stdin."""
    if not sys.stdin.readline():
        sys.exit()


def serve_measurements(call: Callable[[], Any], batch_size: int, results: Iterable[Any]) -> None:
    """Report the mean time of `call` on each request, synchronizing every `batch_size` calls."""
    _install_compile_counter()
    while True:
        call_count = 0
        start_time = time.perf_counter()
        while (seconds := time.perf_counter() - start_time) < _MIN_SAMPLE_SECONDS or not call_count:
            for _ in range(batch_size):
                result = call()
            jax.block_until_ready(result)
            call_count += batch_size
        print_report(seconds / call_count, results)
        wait_for_request()
