"""The options that all commands share, and the output of a report as text or JSON."""

import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

import click

from cachekit import _settings
from cachekit._api.management.cache import Cache

_CACHE_DIRECTORY_KEY = "cachekit.directory"

type CommandFunction = Callable[..., None]


def _store_cache_directory(ctx: click.Context, _: click.Parameter, directory: str | None) -> None:
    if directory == "":
        raise click.BadParameter("The path is empty.")
    if directory is not None:
        ctx.meta[_CACHE_DIRECTORY_KEY] = directory


cache_dir_option = click.option(
    "--cache-dir",
    type=click.Path(file_okay=False),
    callback=_store_cache_directory,
    expose_value=False,
    help=f"{_settings.DIRECTORY.help} It overrides {_settings.DIRECTORY.variable} and the default.",
)


def add_script_arguments(command: CommandFunction) -> CommandFunction:
    """Add `-m`, SCRIPT and ARGS to `command`.

    The command needs `allow_interspersed_args=False`, so that everything after SCRIPT is in ARGS.
    """
    module_option = click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name.")
    args_argument = click.argument("args", nargs=-1, type=click.UNPROCESSED)
    return module_option(click.argument("script")(args_argument(command)))


def define_command(
    name: str, **context_settings: bool
) -> Callable[[CommandFunction], click.Command]:
    """Return a decorator that defines the command `name`, with --json and --cache-dir."""
    json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
    command = click.command(name, context_settings=context_settings)
    return lambda function: command(cache_dir_option(json_option(function)))


def define_flag(name: str, help_text: str) -> Callable[[CommandFunction], CommandFunction]:
    return click.option(name, is_flag=True, help=help_text)


def create_setting_option(
    setting: _settings.Setting[Any], **attributes: Any
) -> Callable[[CommandFunction], CommandFunction]:
    """Return the click option for `setting`. `attributes` are passed to `click.option`."""
    if setting.choices:
        attributes["type"] = click.Choice(setting.choices, case_sensitive=False)
    return click.option(f"--{setting.name}", help=setting.help, **attributes)


exact_flag = create_setting_option(_settings.EXACT, is_flag=True)


def get_cache() -> Cache:
    return Cache(click.get_current_context().meta.get(_CACHE_DIRECTORY_KEY))


def set_cache_directory_variable() -> None:
    """Copy --cache-dir to its environment variable, for the user's code and its subprocesses."""
    if _CACHE_DIRECTORY_KEY in click.get_current_context().meta:
        os.environ[_settings.DIRECTORY.variable] = str(get_cache().directory)


def print_report(data: object, as_json: bool, format_text: Callable[[], str] | None = None) -> None:
    if as_json:
        click.echo(json.dumps(data, default=_to_json_value))
    else:
        click.echo(format_text() if format_text else str(data))


def _to_json_value(value: object) -> object:
    if not dataclasses.is_dataclass(value):
        return str(value)
    property_names = [
        name for name, member in vars(type(value)).items() if isinstance(member, property)
    ]
    return vars(value) | {name: getattr(value, name) for name in property_names}
