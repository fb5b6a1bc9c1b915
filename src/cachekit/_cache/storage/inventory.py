"""Lists and deletes cachekit's and JAX's entries. Only files with recognized names are deleted."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cachekit import _files
from cachekit._cache.storage import entry
from cachekit._cache.storage.directory import remove_file
from cachekit._errors import CachekitError

_ENTRY_FILE_PATTERN = re.compile(r"([0-9a-f]{64})\.entry")
_JAX_ENTRY_FILE_PATTERN = re.compile(r"(.+)-([0-9a-f]{64})-cache")


@dataclass(frozen=True)
class Item:
    """One entry in a listing."""

    key: str
    kind: str
    """`Header.kind`, or "jax" for a JAX entry, "newer" for a later format, or "damaged"."""
    path: str
    size: int
    last_used: float
    name: str = ""
    variant: str = ""
    shapes: str = ""
    platform: str = ""
    compile_seconds: float = 0.0
    created: float = 0.0

    @property
    def is_tiny(self) -> bool:
        """Whether it is a trivial whole program, which a listing does not show individually."""
        return self.kind == "whole" and entry.is_trivial_program(self.variant, self.compile_seconds)

    def __str__(self) -> str:
        return " ".join(filter(None, [self.key[:12], self.name or self.kind, self.variant]))


def iter_matching_files(
    directory: Path, pattern: re.Pattern[str]
) -> Iterator[tuple[re.Match[str], os.DirEntry]]:
    """Yield the regular files whose names match `pattern`. Symbolic links are not followed."""
    try:
        files = list(os.scandir(directory))
    except FileNotFoundError, NotADirectoryError:
        return
    except OSError as error:
        raise CachekitError(f"Cannot list {directory}: {error.strerror}.") from None
    for file in files:
        if (match := pattern.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
            yield match, file


def list_cachekit_entries(directory: Path) -> list[Item]:
    items = []
    for match, file in iter_matching_files(directory, _ENTRY_FILE_PATTERN):
        with contextlib.suppress(FileNotFoundError):  # A concurrent prune deleted it.
            items.append(_read_item(match[1], file))
    return items


def _read_item(key: str, file: os.DirEntry) -> Item:
    file_stat = file.stat()
    file_fields = file.path, file_stat.st_size, file_stat.st_mtime
    try:
        with _files.open_for_reading(file.path) as stream:
            header = entry.read_header(stream)
    except entry.NewerFormatError:
        return Item(key, "newer", *file_fields)
    except entry.UnreadableEntryError, OSError:
        return Item(key, "damaged", *file_fields)
    return Item(
        key,
        header.kind,
        *file_fields,
        name=header.name,
        variant=header.variant,
        shapes=header.shapes,
        platform=header.platform,
        compile_seconds=header.compile_seconds,
        created=header.created,
    )


def list_jax_entries(directory: Path) -> list[Item]:
    items = []
    for match, file in iter_matching_files(directory, _JAX_ENTRY_FILE_PATTERN):
        with contextlib.suppress(FileNotFoundError):
            name, key = match.groups()
            file_stat = file.stat()
            last_used = file_stat.st_mtime
            # JAX records access times only if its cache has a size limit.
            with contextlib.suppress(OSError):
                last_used = max(last_used, os.stat(_get_atime_path(file.path)).st_mtime)
            items.append(Item(key, "jax", file.path, file_stat.st_size, last_used, name))
    return items


def delete_entry(item: Item) -> bool:
    if item.kind == "jax":
        remove_file(_get_atime_path(item.path))
    return remove_file(item.path)


def _get_atime_path(path: str) -> str:
    return path.removesuffix("-cache") + "-atime"
