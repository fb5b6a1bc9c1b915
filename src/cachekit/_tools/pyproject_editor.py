"""Adds split names to the text of a pyproject.toml, preserving everything else."""

import os
import shutil
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Table

from cachekit import _files


def add_split_names(text: str, names: Sequence[str], trace: str) -> str:
    """Return `text` with `names` appended to `split`, and `trace` set if it is absent.

    Raises:
        ValueError: If `text` is invalid, or tomlkit would change any other part of it.
    """
    expected = tomllib.loads(text, parse_float=str)  # A NaN is not equal to itself.
    if not isinstance(expected.setdefault("tool", {}), dict):
        raise ValueError("its `tool` is not a table.")
    expected_table = expected["tool"].setdefault("cachekit", {})
    old_names = expected_table.get("split", [])
    expected_table["split"] = [*([old_names] if isinstance(old_names, str) else old_names), *names]
    expected_table.setdefault("trace", trace)

    is_crlf = 0 < text.count("\n") == text.count("\r\n")  # tomlkit ends each new line with LF.
    document: Any = tomlkit.parse(text.replace("\r\n", "\n") if is_crlf else text)
    document.setdefault("tool", tomlkit.table(is_super_table=True))
    is_new_table = "cachekit" not in document["tool"]
    document["tool"].setdefault("cachekit", {})
    table = document["tool"]["cachekit"]  # `setdefault` returns a copy if `tool` is not contiguous.
    table.setdefault("split", [])
    if isinstance(old_names, str):
        table["split"] = [tomlkit.value(table["split"].as_string())]  # Keeps its quoting.
    table["split"].extend(names)
    table.setdefault("trace", trace)
    if (
        is_new_table
        and isinstance(table, Table)
        and not document.as_string().endswith(table.as_string())
    ):
        table.add(tomlkit.nl())  # Separates it from the next table.
    new_text = tomlkit.dumps(document).replace("\n", "\r\n" if is_crlf else "\n")
    if tomllib.loads(new_text, parse_float=str) != expected or not _has_only_insertions(
        text, new_text
    ):
        raise ValueError("the names cannot be added without changing the rest of it.")
    return new_text


def _has_only_insertions(old_text: str, new_text: str) -> bool:
    remaining = iter(new_text)
    return all(character in remaining for character in old_text if not character.isspace())


def write_atomically(file: Path, data: bytes) -> None:
    """Replace the contents of `file`, so that a full disk cannot truncate it. Follow symlinks."""
    file = file.resolve()
    if file.exists() and not os.access(file, os.W_OK):
        raise PermissionError("it is read-only.")
    with _files.replace_atomically(file) as temporary:
        temporary.write_bytes(data)
        if file.exists():
            shutil.copymode(file, temporary)
