"""The commands that inspect and maintain a cache directory."""

import sys
import time

import click

from cachekit import _settings, _units
from cachekit._cache.storage import Item
from cachekit._tools.cli.options import define_command, define_flag, get_cache, print_report
from cachekit._tools.cli.tables import MAX_COLUMN_WIDTH, format_entry_table, format_entry_total
from cachekit._tools.tables import format_table
from cachekit._units import escape_unprintable, format_duration, format_size

_include_jax_flag = define_flag("--include-jax", "Include the entries of JAX's own cache.")
_dry_run_flag = define_flag("--dry-run", "List what would be deleted, and delete nothing.")


@define_command("dir")
def print_directory(as_json: bool) -> None:
    """Print the cache directory."""
    path = str(get_cache().directory)
    print_report({"directory": path}, as_json, lambda: escape_unprintable(path))


@define_command("info")
@define_flag(
    "--self-test", "Compare the boundary with inline JAX in a subprocess; exit 1 on failure."
)
def print_info(as_json: bool, self_test: bool) -> None:
    """Show versions, settings, and the boundary in use."""
    details = get_cache().info(self_test=self_test)
    rows = [*details["versions"].items(), ("platform", details["platform"])]
    rows.append(("boundary", f"{details['boundary']}: {details['reason']}"))
    for name, setting in details["settings"].items():
        value = setting["value"]
        if name == "max_size" and value:
            value = format_size(value)
        elif value in ("", None):
            value = "none"
        rows.append((name, f"{value} ({setting['source']})"))
    if details["warning"]:
        rows.append(("warning", details["warning"]))
    print_report(details, as_json, lambda: format_table(rows, max_width=MAX_COLUMN_WIDTH))
    sys.exit(self_test and details["self_test_failed"])


@define_command("ls")
@click.option(
    "--all", "show_all", is_flag=True, help="Also list metadata and single-operation entries."
)
@click.argument("name", required=False)
def list_entries(as_json: bool, show_all: bool, name: str | None) -> None:
    """List entries, most recently used first."""
    items = get_cache().ls(name)
    print_report(
        items,
        as_json,
        lambda: format_entry_table(items, collapse=not show_all) if items else "No entries.",
    )


@define_command("show")
@click.argument("key")
def show_entry(as_json: bool, key: str) -> None:
    """Show one entry. KEY may be a prefix."""
    details = get_cache().show(key)
    rows: list[tuple[str, object]] = []
    for name, value in details.items():
        if isinstance(value, dict):
            rows.append((name, ""))
            rows += [(f"  {field}", field_value) for field, field_value in value.items()]
        elif name in ("created", "last_used") and value:
            rows.append((name, f"{format_duration(time.time() - value)} ago"))
        elif value:
            rows.append((name, " ".join(value) if isinstance(value, list) else value))
    print_report(details, as_json, lambda: format_table(rows, max_width=MAX_COLUMN_WIDTH))


@define_command("stats")
@define_flag("--zero", "Reset the counters after showing them.")
def print_stats(as_json: bool, zero: bool) -> None:
    """Show hits, misses by reason, and time saved."""
    print_report(get_cache().stats(zero=zero), as_json)


@define_command("prune")
@click.option("--max-size", help=f"Such as 5GiB. The default is {_settings.MAX_SIZE.variable}.")
@click.option("--older-than", help="The time since the last use, such as 30d.")
@_dry_run_flag
@_include_jax_flag
def prune_entries(
    as_json: bool, max_size: str | None, older_than: str | None, **flags: bool
) -> None:
    """Delete old entries, then the least recently used."""
    size = None if max_size is None else _units.parse_size(max_size, "--max-size")
    age = None if older_than is None else _units.parse_duration(older_than, "--older-than")
    _print_deleted_entries(
        get_cache().prune(max_size=size, older_than=age, **flags), as_json, flags["dry_run"]
    )


@define_command("clean")
@click.argument("name", required=False)
@_dry_run_flag
@_include_jax_flag
def clean_entries(as_json: bool, name: str | None, **flags: bool) -> None:
    """Delete all entries, or those of one function."""
    _print_deleted_entries(get_cache().clean(name, **flags), as_json, flags["dry_run"])


@define_command("verify")
@define_flag("--fix", "Delete corrupt entries, and quarantine those that fail to load.")
@define_flag("--load", "Also load each entry built for this machine, in a subprocess.")
@_include_jax_flag
def verify_entries(as_json: bool, **flags: bool) -> None:
    """Check each entry; exit 1 if a corrupt one remains."""
    failures, unsigned_count = get_cache()._verify_entries(**flags)
    if unsigned_count:
        note = f"Intact, but not signed with this {_settings.SECRET.variable}, and left alone"
        noun = "entry" if unsigned_count == 1 else "entries"
        click.echo(f"{note}: {unsigned_count} {noun}.", err=True)
    print_report(failures, as_json, lambda: "\n".join(map(str, failures)) or "No damage found.")
    sys.exit(not all(failure.fixed for failure in failures))


@define_command("export")
@click.argument("bundle", type=click.Path(dir_okay=False))
@click.argument("names", nargs=-1, metavar="[NAME]...")
def export_bundle(as_json: bool, bundle: str, names: tuple[str, ...]) -> None:
    """Write entries to a zip file."""
    items = get_cache().export_bundle(bundle, *names)
    print_report(items, as_json, lambda: f"Exported {format_entry_total(items)}.")


@define_command("import")
@click.argument("bundle", type=click.Path(dir_okay=False))
def import_bundle(as_json: bool, bundle: str) -> None:
    """Add the entries of a zip file; exit 1 if any is rejected."""
    result = get_cache().import_bundle(bundle)
    print_report(result, as_json)
    sys.exit(bool(result.refused))


@define_command("explain")
@click.argument("name", required=False, metavar="[NAME | KEY [KEY]]")
@click.argument("other", required=False, metavar="")
def explain_entries(as_json: bool, name: str | None, other: str | None) -> None:
    """Explain why entries were compiled, or how two differ."""
    explanations = get_cache().explain(name, other)
    print_report(
        explanations, as_json, lambda: "\n\n".join(map(str, explanations)) or "No entries."
    )


def _print_deleted_entries(items: list[Item], as_json: bool, dry_run: bool) -> None:
    def format_text() -> str:
        rows = format_entry_table(items) + "\n" if items and dry_run else ""
        return f"{rows}{'Would delete' if dry_run else 'Deleted'} {format_entry_total(items)}."

    print_report(items, as_json, format_text)


COMMANDS = [
    print_directory,
    print_info,
    list_entries,
    show_entry,
    print_stats,
    prune_entries,
    clean_entries,
    verify_entries,
    export_bundle,
    import_bundle,
    explain_entries,
]
