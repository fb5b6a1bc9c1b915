"""Runs a case in new processes, and returns its results, times and peak memory."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TypedDict

from case import Case

TIMEOUT_SECONDS = 1800
PHASES = "first", "edited"
PROLOGUE = "import time as _time; _start = _time.perf_counter()\n"
EPILOGUE = """
_seconds, _calls, _deadline = _time.perf_counter() - _start, [], _time.perf_counter() + 1
import json, resource, sys, jax
while sys.argv[1:] and (_time.perf_counter() < _deadline or len(_calls) < 3):
    _start = _time.perf_counter()
    jax.block_until_ready({call})
    _calls.append(_time.perf_counter() - _start)
_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps(dict(seconds=_seconds, call=min(_calls, default=0), memory=_memory)))
"""


class Run(TypedDict):
    result: list[float]
    seconds: float
    """The time from the end of the program's imports to its last line."""
    call: float
    """The minimum time of repeated calls of the program's main function."""
    memory: int
    """The peak resident set size of the process."""


type Round = dict[str, dict[str, Run]]
"""The runs of one round, by mode and then by phase."""


def get_python_path() -> list[Path]:
    """Return the entries of PYTHONPATH as absolute paths, since cases run elsewhere."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [Path(entry).resolve() for entry in entries if entry]


def instrument_source(case: Case, phase: str) -> str:
    """Return the source for `phase`, with a timer that starts after the last import."""
    source = case.read_source(is_edited=phase == "edited")
    imports, body = re.fullmatch(r"(?s)(.*\n(?:import|from) [^\n]*\n)(.*)", source).groups()
    return imports + PROLOGUE + body + EPILOGUE.format(call=case.call)


def create_checkout(package: str, checkout_directory: Path) -> None:
    """Copy the Python files of the installed `package`, and link to its other files."""

    def copy_or_link(source: str, destination: str) -> None:
        if source.endswith((".py", ".pyc")):
            shutil.copy2(source, destination)
        else:
            os.symlink(source, destination)

    spec = importlib.util.find_spec(package)
    if spec is None:
        raise RuntimeError(f"package {package!r} is not installed")
    installed_directory = Path(spec.origin).parent
    shutil.copytree(installed_directory, checkout_directory / package, copy_function=copy_or_link)
    # A wheel's extension modules find their shared libraries in a sibling of the package.
    for library_directory in installed_directory.parent.glob(f"{package}*.libs"):
        (checkout_directory / library_directory.name).symlink_to(library_directory)


class CaseRunner:
    """Runs `case` in the empty `directory`. Mode "baseline" imports cachekit from `baseline`."""

    def __init__(self, case: Case, directory: Path, baseline: Path | None = None) -> None:
        self.case = case
        self.baseline = baseline
        self.cache_directory = directory / "caches"
        self.script = directory / "project" / case.path.name
        self.script.parent.mkdir()
        self.python_path = get_python_path()
        if case.checkout_package:
            create_checkout(case.checkout_package, directory / "checkout")
            self.python_path.append(directory / "checkout")

    def find_command(self, mode: str) -> str:
        """Return Python's arguments for `mode`. For "suggested", this runs `cachekit suggest`."""
        if mode == "plain":
            return self.script.name
        if mode != "suggested":
            return f"-m cachekit run {self.script.name}"
        self.script.write_text(instrument_source(self.case, "first"))
        lines = self._run_python(mode, f"-m cachekit suggest --json {self.script.name}")
        return f"-m {json.loads(lines[-1])['command']}"

    def measure_mode(self, mode: str, command: str) -> dict[str, Run]:
        """Run `command` on an empty cache, and again after the edit. Return the runs by phase."""
        shutil.rmtree(self.cache_directory, ignore_errors=True)
        runs = {}
        for phase in PHASES:
            self.script.write_text(instrument_source(self.case, phase))
            *_, result, metrics = self._run_python(mode, f"{command} repeat")
            runs[phase] = Run(result=json.loads(result), **json.loads(metrics))
        return runs

    def _build_environment(self, mode: str) -> dict[str, str]:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CACHEKIT_", "JAX_COMPIL"))
        }
        python_path = [self.baseline, *self.python_path] if mode == "baseline" else self.python_path
        environment["PYTHONPATH"] = os.pathsep.join(map(str, python_path))
        environment["CACHEKIT_DIR"] = str(self.cache_directory / "cachekit")
        if mode == "plain":
            environment["JAX_COMPILATION_CACHE_DIR"] = str(self.cache_directory / "jax")
            environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        return environment

    def _run_python(self, mode: str, arguments: str) -> list[str]:
        """Run Python in a new process, and return the lines of its stdout."""
        process = subprocess.run(
            [sys.executable, *shlex.split(arguments)],
            cwd=self.script.parent,
            env=self._build_environment(mode),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        if process.returncode:
            raise RuntimeError(
                f"`python {arguments}` exited with {process.returncode} in mode {mode!r}:\n"
                f"{process.stderr[-3000:]}"
            )
        return process.stdout.splitlines()
