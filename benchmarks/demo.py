"""The edit loop of 64 MJX humanoids under a small policy. The script has no cachekit in it."""

import contextlib
import io
import tempfile
from pathlib import Path

from launcher import Launcher
from script_rows import BARE, PLAIN

SCRIPT = "program.py humanoid"
EDIT = "--formula abs"


def main() -> None:
    print("Time to first result in a new process, without imports. Plain Python has JAX's cache.")
    print(f"{'':16}{'First run':>12}{'After an edit of the reward':>32}")
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
        launcher = Launcher(Path(directory))
        for config in PLAIN, BARE:
            print(f"{config.name:16}", end="", flush=True)
            print(f"{launcher.run_cold(SCRIPT, config).seconds:10.1f} s", end="", flush=True)
            print(f"{launcher.run_warm(SCRIPT, config, EDIT).seconds:30.1f} s")


if __name__ == "__main__":
    main()
