"""Explains why any jitted function was retraced, recompiled or dispatched on the slow path."""

import contextlib
from collections.abc import Callable, Iterator

from cachekit._errors import CachekitError
from cachekit._tools.watch import interceptors
from cachekit._tools.watch.recompiles import RecompileDetector
from cachekit._tools.watch.report import FAST_PATH_MISS, FIRST_COMPILE, Finding, Report


@contextlib.contextmanager
def watch() -> Iterator[Report]:
    """Detect retraces, recompilations and fast-path misses on all threads in the `with` block.

    Returns:
        A context manager that yields a report, which collects the findings. Print it afterwards.
    """
    report = Report(cannot_see=interceptors.list_limitations())
    with detect_recompiles(report.add_finding):
        yield report


def detect_recompiles(
    on_finding: Callable[[Finding], None],
) -> contextlib.AbstractContextManager[None]:
    return interceptors.register_observer(
        interceptors.SlowPathObserver(RecompileDetector(on_finding).record_call)
    )


@contextlib.contextmanager
def no_recompiles(*, allow_first: bool = True) -> Iterator[None]:
    """Forbid retraces and recompilations inside the `with` block.

    Args:
        allow_first: Whether to allow a function's first compilation. Pass `False` for a program
            that has been warmed up.

    Returns:
        A context manager.

    Raises:
        CachekitError: From the first call that traces or compiles a function again, or on entry if
            this version of JAX cannot be instrumented.
    """
    if not interceptors.can_intercept_calls():
        raise CachekitError(
            f"no_recompiles does not work here: {interceptors.list_limitations()[0]}"
        )

    def raise_on_recompile(finding: Finding) -> None:
        if finding.kind != FAST_PATH_MISS and (finding.kind != FIRST_COMPILE or not allow_first):
            raise CachekitError(f"{finding.function}: {finding}")

    with interceptors.register_observer(
        interceptors.SlowPathObserver(
            RecompileDetector(raise_on_recompile).record_call, is_notified_before_execution=True
        )
    ):
        yield
