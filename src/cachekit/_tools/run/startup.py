"""Initializes each Python process of a run, before the script starts."""

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence

from cachekit import _events, _run_context, _settings
from cachekit._api.enable import enable
from cachekit._api.split import FunctionName, OnFoundCallback, SplitHandle
from cachekit._cache.storage import get_default_store_config
from cachekit._errors import CachekitError
from cachekit._tools.run import LaunchConfig, get_stderr_identity, observers
from cachekit._tools.run.call_detection import FirstCallDetector
from cachekit._tools.run.event_log import (
    EventRecord,
    MultiprocessEventLog,
    format_warning_line,
    list_unshown_warnings,
)
from cachekit._tools.run.summary import RunSummary


def initialize_process() -> None:
    """Install the event log, cache, splits and observers that the `LaunchConfig` specifies."""
    config = LaunchConfig.from_environment()
    event_log = MultiprocessEventLog(config.journal, config.pid)
    run = _run_context.current
    run.freeze_settings(config.directory)
    _events.add_listener(event_log.record_event)
    run.warning_handler = functools.partial(_show_warning, config.stderr)
    with contextlib.suppress(CachekitError):  # Resolve the default directory once, at startup.
        get_default_store_config().get_directory_with_source()
    # `suggest` and `watch` measure JAX's own compilations. With a GPU target, JAX's default device
    # is not the one to compile for.
    if config.purpose in ("run", "warm", "check") and not _settings.TARGET.read():
        enable(exact=bool(config.options.exact))
    if config.purpose != "run":
        observers.install_observers(config.purpose)
        return _install_splits(config, os.getppid() == config.pid, None)
    if os.getpid() == config.pid:
        run.script = f"{config.script} in {os.path.basename(config.directory)}"
    call_detector = FirstCallDetector(config.options.split)
    _install_splits(config, os.getpid() == config.pid, call_detector.on_target_resolved)

    def report_at_exit() -> None:
        if os.getpid() == config.pid:  # A forked child inherits this handler.
            for target in map(FunctionName.from_string, config.options.split):
                if (
                    target.module in (config.script, "__main__")
                    and target not in call_detector.resolved_targets
                ):
                    _warn_if_target_missed(target)
            run.wait_for_pending_events()
            _print_summary(event_log.collect_records(), config)

    atexit.register(report_at_exit)  # It is registered first, so it runs last.


def _install_splits(
    config: LaunchConfig, is_main_process: bool, on_found: OnFoundCallback | None
) -> None:
    # `multiprocessing` starts its workers with `-c`, and they run the script again.
    is_running_script = is_main_process or any(
        "multiprocessing." in argument for argument in sys.orig_argv
    )
    # `constants` is passed in the environment, so that the script's `enable` overrides it.
    options = dataclasses.replace(config.options, constants=None)
    handle = SplitHandle(options, on_found=on_found)
    for target in dict.fromkeys(map(FunctionName.from_string, config.options.split)):
        handle._add_target(
            target, config.script if is_running_script else None, _exit_on_invalid_name
        )


def _warn_if_target_missed(target: FunctionName) -> None:
    """Warn if `target` was not split because no `sys.monitoring` tool id was free."""
    if target.path[0] in vars(sys.modules["__main__"]):
        _events.emit(_events.SplitTargetMissed(str(target)))
        _events.warn_once(f"{target} was not split: no sys.monitoring tool id is free.")


def _print_summary(records: Sequence[EventRecord], config: LaunchConfig) -> None:
    summary = RunSummary.from_records(records, config.options.split, shlex.join(sys.orig_argv[1:]))
    lines = [
        *list_unshown_warnings(records),
        json.dumps(vars(summary)) if config.as_json else str(summary),
    ]
    # The script may have redirected `sys.stderr` to its own log.
    if sys.__stderr__ and not sys.__stderr__.closed:
        print(*lines, sep="\n", file=sys.__stderr__)


def _show_warning(original_stderr: list[int] | None, message: str) -> None:
    """Print `message` now, or defer it to the summary if stderr has been redirected.

    A test may have captured stderr, to hide it or to assert on it.
    """
    is_shown = False
    if get_stderr_identity() == original_stderr:
        with contextlib.suppress(OSError):
            is_shown = bool(
                os.write(2, f"{format_warning_line(message)}\n".encode(errors="replace"))
            )
    _events.emit(_events.WarningIssued(message, is_shown))


@contextlib.contextmanager
def _exit_on_invalid_name() -> Iterator[None]:
    """Exit with status 2 on an invalid split name.

    The name is resolved during an import, where the script might catch an ordinary exception.
    """
    try:
        yield
    except CachekitError as error:
        _events.emit(_events.SplitTargetRejected())
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
