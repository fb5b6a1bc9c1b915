"""Worker subprocesses that handle requests, each with an optional timeout.

A worker calls `handle_request(request)` in the module that it was started with. Requests and
responses are pickled over a private socket, so the output of user code cannot corrupt them.
"""

import contextlib
import importlib
import multiprocessing.connection
import os
import queue
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from typing import Any, Self

_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from cachekit._workers import serve_requests; serve_requests()"
)
_OUTPUT_TAIL_BYTES = 2000


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class WorkerCrashedError(Exception):
    """The worker exited without a response. The message has its exit status and last output."""


class WorkerRequestError(Exception):
    """`handle_request` raised an exception in the worker."""

    def __init__(self, exception_name: str, message: str, traceback_text: str) -> None:
        super().__init__(exception_name, message, traceback_text)
        self.exception_name = exception_name
        self.message = message
        self.traceback_text = traceback_text

    def __str__(self) -> str:
        return f"{self.exception_name}: {self.message}"


class Worker:
    def __init__(self, module: str, env: Mapping[str, str | None] | None = None) -> None:
        """Start a worker for `module`. `env` overrides variables, and `None` unsets one."""
        self._connection, child_connection = multiprocessing.connection.Pipe()
        self._output_file = tempfile.TemporaryFile()  # noqa: SIM115  Closed with the worker.
        variables = {**os.environ, **(env or {})}
        descriptor = child_connection.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP_CODE, module, str(descriptor), *map(str, sys.path)],
            env={name: value for name, value in variables.items() if value is not None},
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
            stdout=self._output_file,
            stderr=subprocess.STDOUT,
        )
        child_connection.close()

    def send_request(self, request: Any, timeout: float | None = None) -> Any:
        """Send `request` to the worker, and return its response.

        Raises:
            WorkerRequestError: The handler raised an exception.
            WorkerCrashedError: The worker exited.
            TimeoutError: There was no response in `timeout` seconds. The worker is killed.
        """
        try:
            self._connection.send(request)
            is_ready = self._connection.poll(timeout)
            response = self._connection.recv() if is_ready else None
        except EOFError, OSError:
            raise WorkerCrashedError(self._describe_crash()) from None
        if not is_ready:
            self._process.kill()
            raise TimeoutError(f"timed out after {timeout:g} s")
        if isinstance(response, WorkerRequestError):
            raise response
        return response

    def _describe_crash(self) -> str:
        exit_code = self._process.wait()
        status = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
        return f"killed its process ({status})\n{self._read_output_tail()}".strip()

    def _read_output_tail(self) -> str:
        output_size = self._output_file.seek(0, os.SEEK_END)
        self._output_file.seek(max(output_size - _OUTPUT_TAIL_BYTES, 0))
        return self._output_file.read().decode(errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()
        self._output_file.close()


class WorkerPool:
    """Reuses each worker for several requests. A worker is closed after a failed request."""

    def __init__(self, module: str, env: Mapping[str, str], max_requests_per_worker: int) -> None:
        self._module = module
        self._env = env
        self._max_requests_per_worker = max_requests_per_worker
        self._idle_workers: queue.SimpleQueue[tuple[Worker, int]] = queue.SimpleQueue()
        self._all_workers: list[Worker] = []

    def send_request(self, request: Any) -> Any:
        try:
            worker, request_count = self._idle_workers.get_nowait()
        except queue.Empty:
            worker = Worker(self._module, self._env)
            request_count = 0
            self._all_workers.append(worker)
        with contextlib.ExitStack() as cleanup:
            response = cleanup.enter_context(worker).send_request(request)
            if request_count + 1 < self._max_requests_per_worker:
                cleanup.pop_all()
                self._idle_workers.put((worker, request_count + 1))
        return response

    def close(self) -> None:
        for worker in self._all_workers:
            worker.close()


def serve_requests() -> None:
    module, descriptor = sys.argv[1:3]
    del sys.argv[1:]
    connection = multiprocessing.connection.Connection(int(descriptor))
    os.set_inheritable(int(descriptor), False)
    with contextlib.suppress(EOFError):
        while True:
            request = connection.recv()
            try:
                response = importlib.import_module(module).handle_request(request)
            except (Exception, SystemExit) as error:
                response = WorkerRequestError(
                    type(error).__name__, str(error), traceback.format_exc()
                )
            connection.send(response)
