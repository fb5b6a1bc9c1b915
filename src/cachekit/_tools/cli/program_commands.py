"""The commands that run the user's program to fill the cache or to measure it."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
lazy from rich.console import Console
lazy from rich.progress import Progress

from cachekit import _settings
from cachekit._cache.diagnostics import Explanation
from cachekit._cache.storage.entry import OPERATION_VARIANT
from cachekit._errors import CachekitError
from cachekit._events import JobFailed, Log
from cachekit._tools import pyproject
from cachekit._tools.cli.options import (
    add_script_arguments,
    create_setting_option,
    define_command,
    define_flag,
    exact_flag,
    print_report,
    set_cache_directory_variable,
)
from cachekit._tools.run import observers, run_script
from cachekit._tools.run.event_log import filter_events
from cachekit._tools.script import Script
lazy from cachekit._compiler import gpu_targets
lazy from cachekit._tools.bench import comparison, plotting, tile_sizes
lazy from cachekit._tools.watch import Report, interceptors

_output_path_type = click.Path(dir_okay=False, writable=True, path_type=Path)


def _set_gpu_target_variables(ctx: click.Context, _: click.Parameter, target: str | None) -> None:
    if target is not None:
        os.environ[_settings.TARGET.variable] = (
            os.path.abspath(target) if os.path.isfile(target) else target
        )
        # Without these, the CUDA plugin fails to load on a machine with no GPU.
        os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")


_gpu_target_option = create_setting_option(
    _settings.TARGET, metavar="GPU", callback=_set_gpu_target_variables, expose_value=False
)


def parse_script_arguments(args: Sequence[str]) -> Sequence[str]:
    """Strip a leading `--` from `args`. Without one, warn of misplaced cachekit options."""
    if args and args[0] == "--":
        return args[1:]
    parameters = click.get_current_context().command.params
    command_options = {name for parameter in parameters for name in parameter.opts}
    script_options = {argument.partition("=")[0] for argument in args if argument.startswith("--")}
    for option in sorted(script_options & command_options):
        click.echo(f"cachekit: {option} follows the script, so it goes to the script.", err=True)
    return args


@define_command("warm", allow_interspersed_args=False)
@define_flag("--check", "Store nothing; exit 1 and name what is not in the cache.")
@click.option("--processes", type=click.IntRange(1), help="The number of concurrent jobs.")
@exact_flag
@_gpu_target_option
@add_script_arguments
def warm_cache(
    as_json: bool,
    check: bool,
    processes: int | None,
    exact: bool,
    is_module: bool,
    script: str,
    args: Sequence[str],
) -> None:
    """Fill the cache by running a script, or a function that is given as MODULE:FUNCTION.

    If the function returns (outer, args), or a list of those, each is compiled and not run.
    """
    if _settings.TARGET.read():
        gpu_targets.find_compile_only_device()  # Reject an invalid target before the script runs.
    set_cache_directory_variable()
    if ":" in script and not os.path.isfile(script):
        program = Script.from_warm_target(script, parse_script_arguments(args), processes)
    else:
        program = Script.from_command_line(script, parse_script_arguments(args), is_module)
    options = pyproject.read_options(program.file)
    options = dataclasses.replace(options, exact=exact or options.exact)
    exit_status, records = run_script(program, options, "check" if check else "warm", as_json)
    errors = [event.message for event in filter_events(records, JobFailed)]
    log = Log()
    for record in records:
        log._record_event(record.event)
    queries = [event.explanation for event in filter_events(records, observers.CacheQueryEvent)]
    missing = list({query.key: query for query in queries if not query.stored}.values())
    if check:
        lines = _format_missing_entries(missing) or [
            f"Nothing would compile ({len(queries)} found)."
        ]
    else:
        lines = [
            f"Compiled {log.compiles}, found {log.hits}, inlined {log.fallbacks}. "
            f"Whole programs: compiled {log.whole_compiles}, found {log.whole_hits}."
        ]
    errors += log._list_store_failures()
    if check and not queries:
        lines = []
        errors.append("Nothing was checked: no program was compiled or loaded.")
    elif not (check or errors or exit_status or log.events or log._whole):
        errors.append(f"Nothing was stored: {script} compiled and loaded no program.")
    data = {
        "compiles": log.compiles,
        "hits": log.hits,
        "fallbacks": log.fallbacks,
        "whole_compiles": log.whole_compiles,
        "whole_hits": log.whole_hits,
        "would_compile": [query for query in missing if query.kind != "whole"],
        "would_compile_whole": [query for query in missing if query.kind == "whole"],
        "errors": errors,
    }
    print_report(data, as_json, lambda: "\n".join([*lines, *errors]))
    sys.exit(exit_status or bool(missing or errors))


def _format_missing_entries(missing: list[Explanation]) -> list[str]:
    lines = [str(query) for query in missing if query.variant != OPERATION_VARIANT]
    names = [query.name for query in missing if query.variant == OPERATION_VARIANT]
    if names:
        examples = ", ".join(list(dict.fromkeys(names))[:5])
        lines.append(
            f"Single operations of JAX's that would compile: {len(names)}, such as {examples}."
        )
    return lines


@define_command("bench")
@click.option("--platform", type=click.Choice(["cpu", "gpu"]), help="The default is JAX's.")
@click.option(
    "--plot", type=_output_path_type, help="Also plot the result, for example to out.png."
)
@define_flag("--tiles", "Compare tiles of 32 to 256 rows instead, and report the fastest.")
@_gpu_target_option
@click.argument("program", metavar="SCRIPT.PY:NAME")
def run_benchmark(
    as_json: bool, platform: str | None, plot: Path | None, tiles: bool, program: str
) -> None:
    """Measure a program inline and split.

    NAME is (outer, args), or a function of no arguments that returns that.
    """
    if tiles:
        if plot or _settings.TARGET.read():
            raise CachekitError("--tiles cannot be combined with --plot or --target.")
        with _show_progress_bar() as progress:
            tile_comparison = tile_sizes.compare_tile_sizes(program, platform, progress)
        return print_report(tile_comparison, as_json)
    if _settings.TARGET.read():
        if plot:
            raise CachekitError("There is nothing to plot with --target, because nothing runs.")
        return print_report(comparison.compare_compile_times(program), as_json)
    if plot:
        plotting.check_plot_support(_check_parent_directory(plot))
    with _show_progress_bar() as progress:
        result = comparison.compare_program(program, platform, progress)
    print_report(result, as_json)
    if plot:
        plotting.plot_comparison(result, plot)


@define_command("watch", allow_interspersed_args=False)
@click.option(
    "--html", type=_output_path_type, help="Also write the report as one page, with a timeline."
)
@add_script_arguments
def watch_script(
    as_json: bool, html: Path | None, is_module: bool, script: str, args: Sequence[str]
) -> None:
    """Run a script, and report the cause of each recompilation."""
    set_cache_directory_variable()
    html = html and _check_parent_directory(html)
    program = Script.from_command_line(script, parse_script_arguments(args), is_module)
    start_time = time.time()
    exit_status, records = run_script(
        program, pyproject.read_options(program.file), "watch", as_json
    )

    report = Report(interceptors.list_limitations(), start_time)
    for record in records:
        if isinstance(record.event, observers.FindingEvent):
            report.add_finding(record.event.finding, record.timestamp)
    print_report(report.as_dict(), as_json, lambda: str(report))
    if html:
        html.write_text(report.as_html(), encoding="utf-8")
    sys.exit(exit_status)


def _check_parent_directory(path: Path) -> Path:
    if not path.parent.is_dir():
        raise CachekitError(f"Cannot write {path}: there is no directory {path.parent}.")
    return path


@contextlib.contextmanager
def _show_progress_bar() -> Iterator[Callable[[str, float], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda step, fraction: bar.update(
            task, description=step, completed=fraction, refresh=True
        )


COMMANDS = [warm_cache, run_benchmark, watch_script]
