"""The commands that split a program without decorators."""

import dataclasses
import shlex
import sys
from collections.abc import Sequence
from typing import Any

import click

from cachekit import _settings
from cachekit._api.split import FunctionName
from cachekit._options import Options
from cachekit._settings import CONSTANTS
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
from cachekit._tools.cli.program_commands import parse_script_arguments
from cachekit._tools.run import exec_script, observers, run_script
from cachekit._tools.script import Script
lazy from cachekit._tools.suggest.report import Suggestions


@define_command("run", allow_interspersed_args=False)
@create_setting_option(_settings.SPLIT, metavar="MODULE:FUNCTION", multiple=True)
@create_setting_option(_settings.TRACE)
@create_setting_option(_settings.TILE, type=click.IntRange(0), metavar="ROWS")
@create_setting_option(_settings.CONSTANTS)
@exact_flag
@add_script_arguments
def run_with_cache(
    as_json: bool,
    split: tuple[str, ...],
    exact: bool,
    is_module: bool,
    script: str,
    args: tuple[str, ...],
    **option_values: Any,
) -> None:
    """Run a script, and recompile only what an edit has changed.

    Arguments after SCRIPT are passed to it. A summary is printed to stderr.
    """
    program = Script.from_command_line(script, args, is_module)
    names = [
        str(FunctionName.from_string(name))
        for value in split
        for name in value.rstrip(", ").split(",")
    ]
    project_options = pyproject.read_options(program.file)
    options = Options(split=tuple(names)) if names else project_options
    set_cache_directory_variable()
    overrides = {name: value for name, value in option_values.items() if value is not None}
    options = dataclasses.replace(options, exact=exact or project_options.exact, **overrides)
    options.get_effective_value(CONSTANTS)  # Reject an invalid variable before the script runs.
    if options.trace == "cached" and not options.split:
        note = "--trace cached applies only to split functions, and --split names none."
        print(f"cachekit: {note} `cachekit suggest` finds the names.", file=sys.stderr)
    exec_script(program, options, as_json)


@define_command("suggest", allow_interspersed_args=False)
@define_flag("--write", "Add the names to [tool.cachekit] in pyproject.toml.")
@add_script_arguments
def suggest_splits(
    as_json: bool, write: bool, is_module: bool, script: str, args: Sequence[str]
) -> None:
    """Run a script, and report the functions that are worth splitting.

    Arguments after SCRIPT are passed to it. The report is printed even after a failure or Ctrl-C.
    """
    set_cache_directory_variable()
    program = Script.from_command_line(script, parse_script_arguments(args), is_module)
    options = pyproject.read_options(program.file)
    exit_status, records = run_script(program, options, "suggest", as_json)

    latest_by_pid = {
        record.pid: record.event.suggestions
        for record in records
        if isinstance(record.event, observers.SuggestionsEvent)
    }
    suggestions = Suggestions.from_reports(latest_by_pid.values())
    names = dict.fromkeys([*options.split, *suggestions.names])
    split_options = [argument for name in names for argument in ("--split", name)]
    if names:
        split_options += ["--trace", options.trace or "cached"]
    constant_options = []
    if suggestions.dynamic_constants and not options.constants:
        constant_options = ["--constants", "dynamic"]
    written_file = None
    try:
        if write and suggestions.names:
            written_file = pyproject.write_split_names(suggestions.names, "cached", program.file)
            split_options = []
    finally:  # If the file cannot be written, the printed command has the names.
        command = shlex.join(["cachekit", "run", *split_options, *constant_options, *program.argv])
        instructions = f"Added to {written_file}.\n{command}" if written_file else command
        data = {**vars(suggestions), "command": command, "written_to": written_file}
        print_report(data, as_json, lambda: suggestions.format_report(instructions))
    sys.exit(exit_status)


COMMANDS = [run_with_cache, suggest_splits]
