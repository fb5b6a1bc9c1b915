"""The current mode of subfunction calls: dry run, self-test and store override.

JAX passes a lowering rule only the call's parameters, which are fixed at trace time. The mode is
therefore read from a context variable, with a process-wide default.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

from cachekit._cache.diagnostics import Explanation
from cachekit._cache.storage import StoreConfig


@dataclasses.dataclass(frozen=True)
class CallMode:
    dry_run: list[Explanation] | None = None
    """If set, nothing is stored, and an explanation is appended for each requested program."""
    should_discard_caller: bool = False
    """The caller is lowered only to compile its callees, and JAX must not cache that lowering."""
    is_self_test: bool = False
    """The boundary is under test, so it is used without checking the self-test's result."""
    store_override: StoreConfig | None = None
    """Replaces the store of every subfunction, during benchmarks."""

    @property
    def is_dry_run(self) -> bool:
        return self.dry_run is not None


class CallerDiscardedError(Exception):
    """Aborts the caller's lowering once the callee's program has been requested."""


_process_modes = [CallMode()]
"""The stack of modes that apply to all threads. The last one is in effect."""
_context_mode = contextvars.ContextVar[CallMode | None]("cachekit_mode", default=None)


def get_current_mode() -> CallMode:
    return _context_mode.get() or _process_modes[-1]


@contextlib.contextmanager
def override_mode(*, all_threads: bool = False, **changes: Any) -> Iterator[None]:
    """Apply the field values in `changes` to the current mode, for the duration of the block."""
    mode = dataclasses.replace(get_current_mode(), **changes)
    with contextlib.ExitStack() as stack:
        if all_threads:
            _process_modes.append(mode)
            stack.callback(_process_modes.pop)
        else:
            stack.callback(_context_mode.reset, _context_mode.set(mode))
        yield


def raise_if_caller_discarded() -> None:
    if get_current_mode().should_discard_caller:
        raise CallerDiscardedError
