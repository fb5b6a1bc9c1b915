"""Formats the listings of cache entries."""

import collections
import contextlib
import re
import time
from pathlib import Path

from cachekit._cache.storage import Item, UnreadableEntryError
from cachekit._cache.storage.directory import CacheDirectory
from cachekit._tools.tables import format_table
from cachekit._units import format_duration, format_size

MAX_COLUMN_WIDTH = 60
# Distinguishing entries requires reading them, so only the most recently used are read.
_MAX_ENTRIES_READ = 40
_MAX_JAX_ENTRIES_SHOWN = 10
_NONSCALAR_ARRAY_PATTERN = re.compile(r"(weak )?[\w<>]+\[[1-9]\d*(,[1-9]\d*)*\]")


def format_entry_table(items: list[Item], *, collapse: bool = False) -> str:
    """Format `items` as a table.

    With `collapse`, summarize metadata and single-operation entries in one line per kind.
    """
    labels = {"trace": "stored traces and their transformations", "self-test": "self-tests"}
    if sum(item.kind == "jax" for item in items) > _MAX_JAX_ENTRIES_SHOWN:
        labels["jax"] = "JAX's own cache"
    shown_items = []
    collapsed_items = collections.defaultdict(list)
    for item in items:
        label = "single operations of JAX's" if item.is_tiny else labels.get(item.kind)
        if collapse and label:
            collapsed_items[label].append(item)
        else:
            shown_items.append(item)
    now = time.time()
    shapes_by_key = _describe_distinguishing_arguments(items)
    rows = [("key", "function", "variant", "shapes", "platform", "size", "compile", "last use")]
    rows += [
        (
            item.key[:12],
            item.name[:MAX_COLUMN_WIDTH],
            item.variant if item.kind == "program" else f"({item.kind}) {item.variant}",
            shapes_by_key.get(item.key, item.shapes),
            item.platform,
            format_size(item.size),
            format_duration(item.compile_seconds) if item.compile_seconds else "",
            f"{format_duration(max(now - item.last_used, 1))} ago",
        )
        for item in shown_items
    ]
    lines = [format_table(rows, max_width=MAX_COLUMN_WIDTH)] if shown_items else []
    for label, group in collapsed_items.items():
        lines.append(f"{format_entry_total(group)} for {label}; --all lists them")
    total = format_entry_total(items)
    lines.append(f"{total} in all" if collapsed_items else total)
    return "\n".join(lines)


def format_entry_total(items: list[Item]) -> str:
    noun = "entry" if len(items) == 1 else "entries"
    return f"{len(items)} {noun} ({format_size(sum(item.size for item in items))})"


def _describe_distinguishing_arguments(items: list[Item]) -> dict[str, str]:
    """Describe, by key, the arguments that distinguish the entries of one function.

    This covers only entries whose `shapes` is truncated, or equal to that of another entry.
    """
    programs = [item for item in items if item.kind == "program"]
    counts = collections.Counter((item.name, item.variant, item.shapes) for item in programs)
    ambiguous = [
        item
        for item in programs
        if "…" in item.shapes or counts[item.name, item.variant, item.shapes] > 1
    ]
    groups: dict[tuple[str, str], dict[str, dict[str, str]]] = collections.defaultdict(dict)
    for item in ambiguous[:_MAX_ENTRIES_READ]:
        with contextlib.suppress(UnreadableEntryError):
            if entry := CacheDirectory(Path(item.path).parent).read_entry(item.key):
                groups[item.name, item.variant][item.key] = entry.description.arguments
    descriptions = {}
    for group in groups.values():
        for key, arguments in group.items():
            differing_paths = [
                path
                for path in arguments
                if any(other.get(path) != arguments[path] for other in group.values())
            ]
            paths = _select_distinguishing_paths(differing_paths, arguments)
            if not paths:
                paths = _select_distinguishing_paths(
                    list(arguments), arguments, last_argument_only=True
                )
            if paths:
                descriptions[key] = ", ".join(
                    f"{path.partition(' (')[0]}: {arguments[path]}" for path in paths
                )
    return descriptions


def _select_distinguishing_paths(
    paths: list[str], arguments: dict[str, str], last_argument_only: bool = False
) -> list[str]:
    """Select up to two of `paths`, preferring non-scalar arrays to short static values.

    `last_argument_only` selects only arrays of the last argument, which is usually the state
    rather than the model.
    """
    array_paths = [path for path in paths if _NONSCALAR_ARRAY_PATTERN.fullmatch(arguments[path])]
    if not last_argument_only:
        return (array_paths or [path for path in paths if len(arguments[path]) < 30])[:2]
    if not array_paths:
        return []
    names = {path: path.replace("[", ".").partition(".")[0] for path in array_paths}
    return [path for path in array_paths if names[path] == names[array_paths[-1]]][:2]
