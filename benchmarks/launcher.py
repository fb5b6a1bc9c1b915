"""Runs a benchmark script in new processes, in plain Python or under cachekit."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from timing import REPORT_PREFIX

_TIMEOUT_SECONDS = 900


class ScriptError(Exception):
    """A script exited or timed out without a report. The message is the tail of its stderr."""


@dataclass(frozen=True)
class Configuration:
    name: str
    run_options: str | None = None
    """The options of `cachekit run`, or `None` for plain Python."""
    arguments: str = ""
    """More arguments for the script."""
    has_jax_cache: bool = False
    is_lower_bound: bool = False
    """Whether it omits work to give a lower bound, so its results differ from the baseline's."""
    filled_by: Configuration | None = None
    """The configuration whose cold run also fills this one's cache."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    """The duration of the block that the script timed."""
    results: list[float]
    compiled_names: list[str]
    """The name of each program that XLA compiled in that block."""
    process_seconds: float = 0
    """From the start of the process to its exit."""


class Launcher:
    """Saves the caches after each script's cold run, and restores them for every warm run.

    A `script` is a file name followed by its arguments.
    """

    def __init__(self, temporary_directory: Path) -> None:
        self._temporary_directory = temporary_directory
        self._cache_roots: dict[tuple[str, Configuration], Path] = {}

    def run_cold(self, script: str, config: Configuration) -> Measurement:
        """Run `script` on empty caches, and save them."""
        live_directory, saved_directory = self._get_cache_directories(script, config)
        shutil.rmtree(saved_directory, ignore_errors=True)
        measurement = self.run_warm(script, config)
        shutil.copytree(live_directory, saved_directory)
        return measurement

    def ensure_cache_filled(self, script: str, config: Configuration) -> None:
        """Do a cold run, unless there has been one."""
        if not self._get_cache_directories(script, config)[1].exists():
            self.run_cold(script, config)

    def run_warm(self, script: str, config: Configuration, edit: str = "") -> Measurement:
        """Run `script` on the saved caches, with the additional arguments in `edit`."""
        with self._start_process(script, config, edit) as (process, read_report):
            start_time = time.perf_counter()
            report = read_report()
            process.communicate()
            if process.returncode:
                raise ScriptError(f"exit status {process.returncode}, after its report")
            return Measurement(**report, process_seconds=time.perf_counter() - start_time)

    @contextlib.contextmanager
    def start_interactive(
        self, script: str, config: Configuration, edit: str
    ) -> Iterator[Callable[[], Measurement]]:
        """Start and warm up a process, and yield a function that requests one measurement."""
        with self._start_process(script, config, f"{edit} --interactive") as (process, read_report):

            def measure() -> Measurement:
                with contextlib.suppress(BrokenPipeError):  # The read reports the failure.
                    print(file=process.stdin, flush=True)
                return Measurement(**read_report())

            read_report()
            yield measure

    def _get_cache_directories(self, script: str, config: Configuration) -> tuple[Path, Path]:
        """Return the directories of the live cache and of its saved copy."""
        key = script, config.filled_by or config
        if key not in self._cache_roots:
            self._cache_roots[key] = Path(tempfile.mkdtemp(dir=self._temporary_directory))
        return self._cache_roots[key] / "live", self._cache_roots[key] / "saved"

    @contextlib.contextmanager
    def _start_process(
        self, script: str, config: Configuration, edit: str
    ) -> Iterator[tuple[subprocess.Popen[str], Callable[[], dict[str, Any]]]]:
        print(f"  {config.name}: {script} {edit}", file=sys.stderr, flush=True)
        live_directory, saved_directory = self._get_cache_directories(script, config)
        shutil.rmtree(live_directory, ignore_errors=True)
        if saved_directory.exists():
            shutil.copytree(saved_directory, live_directory)
        else:
            live_directory.mkdir()
        command = _build_command(config, f"{script} {config.arguments} {edit}".split())
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(
                command,
                cwd=live_directory,
                env=_build_environment(config, live_directory),
                stderr=log,
                **pipes,
            ) as process,
        ):
            watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
            watchdog.start()
            try:
                yield process, lambda: _read_report(process, log)
            finally:
                watchdog.cancel()
                process.kill()


def _build_command(config: Configuration, script: Sequence[str]) -> list[str]:
    run_options = (
        [] if config.run_options is None else ["-m", "cachekit", "run", *config.run_options.split()]
    )
    return [sys.executable, *run_options, str(Path(__file__).with_name(script[0])), *script[1:]]


def _build_environment(config: Configuration, cache_root: Path) -> dict[str, str]:
    """Configure JAX's cache to store every program, regardless of size and compile time."""
    jax_variables = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_root / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
    }
    env = {
        k: v
        for k, v in os.environ.items()
        if k not in jax_variables and not k.startswith("CACHEKIT_")
    }
    return (
        env
        | {"CACHEKIT_DIR": str(cache_root / "cachekit")}
        | (jax_variables if config.has_jax_cache else {})
    )


def _read_report(process: subprocess.Popen[str], log: IO[str]) -> dict[str, Any]:
    for line in process.stdout or ():
        if line.startswith(REPORT_PREFIX):
            return json.loads(line.removeprefix(REPORT_PREFIX))
    status = process.wait()
    log.seek(0)
    raise ScriptError(f"exit status {status}\n{log.read_report()[-2000:]}")
