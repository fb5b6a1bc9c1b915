"""The command-line interface. Commands that need JAX import it only when they run."""

import click

from cachekit._errors import CachekitError
from cachekit._tools.cli import cache_commands, program_commands, split_commands
from cachekit._tools.cli.options import cache_dir_option
from cachekit._units import escape_unprintable


class _CommandUsageError(click.ClickException):
    exit_code = 2


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except CachekitError as error:
            raise _CommandUsageError(
                "\n".join(map(escape_unprintable, str(error).splitlines()))
            ) from None


@click.group(
    cls=_CommandGroup,
    commands=[*cache_commands.COMMANDS, *program_commands.COMMANDS, *split_commands.COMMANDS],
)
@click.version_option(package_name="jax-cachekit")
@cache_dir_option
def main() -> None:
    """Manage, warm and explain a cache of compiled JAX functions."""
