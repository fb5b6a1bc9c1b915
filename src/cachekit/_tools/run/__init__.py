"""Launches the user's script as `python script.py`, for every command that runs one.

That interpreter, and each one that it starts, finds `site/sitecustomize.py` on its path, which
calls `startup.initialize_process`. An environment variable passes the `LaunchConfig`. `cachekit
run` replaces itself with the interpreter. `suggest`, `watch` and `warm` wait for it to exit, and
report the events that its processes emitted.
"""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from cachekit._cache.storage import get_default_store_config
from cachekit._options import Options
from cachekit._settings import DEFAULT_HASH_SEED, SUBFUNCTION_SETTINGS, TRACE
from cachekit._tools.run.event_log import EventRecord, MultiprocessEventLog, list_unshown_warnings
from cachekit._tools.script import Script

LAUNCH_CONFIG_ENV_VAR = "_CACHEKIT_RUN"

type LaunchMode = Literal["run", "suggest", "watch", "warm", "check"]


def get_stderr_identity() -> list[int] | None:
    """Return the device and inode of the current stderr, or `None` if it is closed."""
    try:
        status = os.fstat(2)
    except OSError:
        return None
    return [status.st_dev, status.st_ino]


def _make_event_log_path() -> str:
    """Return a random path in the temporary directory, or in the cache if none is writable."""
    try:
        directory = tempfile.gettempdir()
    except OSError:
        directory = str(get_default_store_config().directory)
    return os.path.join(directory, f"cachekit-run-{os.urandom(16).hex()}")


@dataclass(frozen=True)
class LaunchConfig:
    """The configuration shared by all processes of a run. Its fields are serialized as JSON."""

    purpose: LaunchMode
    script: str | None
    """The value of `Script.module`."""
    options: Options
    as_json: bool
    pid: int = field(default_factory=os.getpid)
    """The process that collects the events and prints the report."""
    directory: str = field(default_factory=os.getcwd)
    journal: str = field(default_factory=_make_event_log_path)
    """The path of the `MultiprocessEventLog`."""
    stderr: list[int] | None = field(default_factory=get_stderr_identity)
    """The device and inode of stderr at launch, to detect a later redirection."""

    @classmethod
    def from_environment(cls) -> LaunchConfig:
        fields = json.loads(os.environ[LAUNCH_CONFIG_ENV_VAR])
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.pop("options").items()
        }
        return cls(**fields, options=Options(**values))

    def to_environment(self) -> dict[str, str]:
        python_path = [
            os.path.join(os.path.dirname(__file__), "site"),
            os.environ.get("PYTHONPATH"),
        ]
        env = {**os.environ, LAUNCH_CONFIG_ENV_VAR: json.dumps(asdict(self))}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
        for name, setting in SUBFUNCTION_SETTINGS.items():
            if (value := getattr(self.options, name)) is not None:
                env[setting.variable] = str(value)
        # A trace that iterates over a set of strings is valid only under the same hash seed.
        if env.get(TRACE.variable) == "cached" and not env.get("PYTHONHASHSEED"):
            env["PYTHONHASHSEED"] = DEFAULT_HASH_SEED
        return env


def exec_script(script: Script, options: Options, as_json: bool) -> NoReturn:
    """Replace this process with an interpreter that runs `script`."""
    script.check_options(options)
    env = LaunchConfig("run", script.module, options, as_json).to_environment()
    os.execve(sys.executable, [sys.executable, *script.argv], env)


class ScriptResult(NamedTuple):
    exit_status: int
    """The script's exit status, or 128 plus the signal number, as a shell reports it."""
    records: list[EventRecord]


def run_script(
    script: Script, options: Options, launch_mode: LaunchMode, as_json: bool
) -> ScriptResult:
    """Run `script` in a subprocess and wait for it. `as_json` redirects its stdout to stderr."""
    script.check_options(options)
    config = LaunchConfig(launch_mode, script.module, options, as_json)
    command = [sys.executable, *script.argv]
    stdout = 2 if as_json else None
    with subprocess.Popen(
        command, env=config.to_environment(), stdout=stdout, close_fds=False
    ) as process:
        # A terminal sends SIGINT to the script too, so forwarding it would interrupt it twice.
        previous_sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        previous_sigterm_handler = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        return_code = process.wait()
        signal.signal(signal.SIGINT, previous_sigint_handler)
        signal.signal(signal.SIGTERM, previous_sigterm_handler)
    records = MultiprocessEventLog(config.journal, config.pid).collect_records()
    sys.stderr.writelines(f"{line}\n" for line in list_unshown_warnings(records))
    return ScriptResult(return_code if return_code >= 0 else 128 - return_code, records)
