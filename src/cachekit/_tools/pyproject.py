"""Reads and updates `[tool.cachekit]`, the pyproject.toml table of the functions to split."""

import codecs
import os
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cachekit._api.import_hooks import format_suggestion
from cachekit._api.split import FunctionName
from cachekit._errors import CachekitError
from cachekit._options import Options
from cachekit._settings import PYPROJECT_SETTINGS

# tomlkit is slow to import.
lazy from cachekit._tools.pyproject_editor import add_split_names, write_atomically

_SETTINGS_BY_KEY = {name.replace("_", "-"): setting for name, setting in PYPROJECT_SETTINGS.items()}


def read_options(script: str | None) -> Options:
    """Read the nearest table, searching upwards from `script`, then from the current directory.

    The paths in the result's `depends_on` are absolute.
    """
    file = _find_config_file(script)
    return _parse_options(_read_cachekit_table(file), file) if file else Options()


def write_split_names(names: Sequence[str], trace: str, script: str | None) -> Path:
    """Add `names` to the nearest table, preserving the rest of its file, and return the file.

    If there is no table, add one to the nearest pyproject.toml, or create that file. `trace` is
    written only if the table does not set it.
    """
    config_file = _find_config_file(script)
    file = config_file or next(_iter_pyproject_files(script), Path("pyproject.toml").absolute())
    existing_names = (
        _parse_options(_read_cachekit_table(config_file), config_file).split if config_file else ()
    )
    try:
        data = file.read_bytes() if file.exists() else b""
        text = add_split_names(
            data.decode("utf-8-sig"), [name for name in names if name not in existing_names], trace
        )
        write_atomically(
            file, text.encode("utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8")
        )
    except (OSError, ValueError) as error:
        raise CachekitError(f"Cannot write to {file}: {error}") from None
    return file


def _iter_pyproject_files(script: str | None) -> Iterator[Path]:
    script_directories = [Path(script).resolve().parent] if script else []
    directories = (
        directory
        for start in [*script_directories, Path.cwd()]
        for directory in (start, *start.parents)
    )
    return filter(os.path.isfile, (directory / "pyproject.toml" for directory in directories))


def _find_config_file(script: str | None) -> Path | None:
    return next(
        (file for file in _iter_pyproject_files(script) if _read_cachekit_table(file) is not None),
        None,
    )


def _read_cachekit_table(file: Path) -> object:
    try:
        data = file.read_bytes()
        # Ignore syntax errors in a file that does not configure cachekit. UTF-16 has NUL bytes.
        if b"cachekit" not in data.lower().replace(b"\0", b""):
            return None
        document = tomllib.loads(data.decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CachekitError(f"Cannot read {file}: {error}") from None
    for parent in ("", "tool", "tools"):
        tables = document.get(parent) if parent else document
        for name in tables if isinstance(tables, dict) else ():
            if (parent, name) == ("tool", "cachekit"):
                return tables[name]  # type: ignore[index]
            if name.lower() in ("cachekit", "jax-cachekit", "jax_cachekit"):
                misnamed_table = f"{parent}.{name}".removeprefix(".")
                raise CachekitError(
                    f"{file} has [{misnamed_table}], which should be [tool.cachekit]."
                )
    return None


def _parse_options(table: object, file: Path) -> Options:
    if not isinstance(table, dict):
        raise CachekitError(f"In {file}, tool.cachekit must be one table: [tool.cachekit].")
    values: dict[str, Any] = {}
    for raw_key, value in table.items():
        location = f"In {file}, tool.cachekit.{raw_key}"
        key = raw_key.replace("_", "-")
        if (setting := _SETTINGS_BY_KEY.get(key)) is None:
            accepted_keys = "; ".join(
                f"{name}, {accepted.toml_format}" for name, accepted in _SETTINGS_BY_KEY.items()
            )
            hint = format_suggestion(key, _SETTINGS_BY_KEY)
            raise CachekitError(f"{location} is unknown.{hint} It accepts {accepted_keys}.")
        if setting.name in values:
            raise CachekitError(f"{location} is given twice.")
        try:
            values[setting.name] = setting.parse(value, location)
        except CachekitError:
            raise CachekitError(
                f"{location} must be {setting.toml_format}, not {value!r}."
            ) from None
    try:
        names = [str(FunctionName.from_string(name)) for name in values.pop("split", ())]
    except CachekitError as error:
        raise CachekitError(f"In {file}, tool.cachekit.split: {error}") from None
    paths = [str(file.parent / os.path.expanduser(path)) for path in values.pop("depends_on", ())]
    return Options(split=tuple(names), depends_on=tuple(paths), **values)
