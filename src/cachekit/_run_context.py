"""The state of one run of the user's program: its environment, warnings and pending work.

JAX calls cachekit through rules and hooks with fixed signatures, so the context cannot be passed as
an argument. It is the global `current`. State whose type a higher layer defines stays in that
layer.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

VARIABLE_PREFIX = "CACHEKIT_"

# The default cache directory depends on the first two, and cache keys depend on the others.
_EXTRA_FROZEN_VARIABLES = ("HOME", "XDG_CACHE_HOME", "XLA_FLAGS", "LIBTPU_INIT_ARGS")


@dataclass(eq=False)
class RunContext:
    frozen_variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that `freeze_settings` captured."""
    working_directory: str = ""
    """The base of relative paths in settings. Before `freeze_settings`, the current directory."""
    script: str = ""
    """The script of `cachekit run` and its directory's name. Set only in the main process."""
    warning_handler: Callable[[str], None] | None = None
    """Replaces `warnings.warn` in a script that does not use cachekit itself."""
    emitted_warnings: set[str] = field(default_factory=set)
    """The once-per-process warnings that have been emitted."""
    pending_futures: weakref.WeakSet[Future[Any]] = field(default_factory=weakref.WeakSet)
    """Futures that have not emitted their event. A `Log` awaits them before it counts or closes."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_frozen(self) -> bool:
        """Whether `freeze_settings` was called, as in each process under `cachekit run`."""
        return bool(self.working_directory)

    def freeze_settings(self, working_directory: str) -> None:
        """Capture the settings, so that they survive a cleared environment or a `chdir`."""
        self.working_directory = working_directory
        self.frozen_variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(VARIABLE_PREFIX) or name in _EXTRA_FROZEN_VARIABLES
        }

    def wait_for_pending_events(self) -> None:
        for future in list(self.pending_futures.copy()):
            future.exception()

    def reset_after_fork(self) -> None:
        """Discard the parent's lock and futures, which no thread of the child would release."""
        self.lock = threading.Lock()
        self.script = ""
        self.pending_futures.clear()


current = RunContext()
os.register_at_fork(after_in_child=current.reset_after_fork)


def get_env_setting(name: str) -> str:
    """Return the frozen value of the variable `name`, or else its current value.

    A script can therefore set a variable that was unset when the run started.
    """
    current_value = os.environ.get(name, "")  # Always read, so that a trace records the dependency.
    return current.frozen_variables.get(name) or current_value


def get_xla_variable(name: str) -> str:
    """Return the XLA variable `name`, which a script may override until XLA has read it."""
    return os.environ.get(name, current.frozen_variables.get(name, ""))
