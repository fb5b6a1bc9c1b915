"""Reads and writes bundles: zip files of unmodified entries, each named `KEY.entry`."""

import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from cachekit import _files
from cachekit._cache.storage import entry
from cachekit._cache.storage.directory import parse_verified_entry
from cachekit._cache.storage.entry import CacheEntry, UnreadableEntryError
from cachekit._errors import CachekitError

MAX_ENTRIES = 100_000
MAX_BYTES = 64 << 30

_MEMBER_NAME_PATTERN = re.compile(r"(?:.*/)?([0-9a-f]{64})\.entry")
# Entries are already compressed, so a bundle with a higher ratio is a zip bomb.
_MAX_COMPRESSION_RATIO = 4
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


def write_bundle(path: Path, entries: Iterable[CacheEntry]) -> None:
    if not path.name:
        raise CachekitError("The name of the bundle is empty, or is that of a directory.")
    try:
        with (
            _files.replace_atomically(path) as temporary_path,
            zipfile.ZipFile(temporary_path, "x") as bundle,
        ):
            for cache_entry in entries:
                bundle.writestr(f"{cache_entry.header.key}.entry", cache_entry.data)
    except OSError as error:
        raise CachekitError(f"Cannot write {path}: {error.strerror}.") from None


def read_bundle(path: Path, secret: str) -> Iterator[tuple[str, CacheEntry | str]]:
    """Yield the name of each member, with its entry or the reason for rejecting it."""
    try:
        bundle = zipfile.ZipFile(path)
    except _ZIP_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise CachekitError(f"Cannot read the bundle {path}: {cause}.") from None
    with bundle:
        members = [member for member in bundle.infolist() if not member.filename.endswith("/")]
        total_size = sum(member.file_size for member in members)
        if len(members) > MAX_ENTRIES or total_size > MAX_BYTES:
            raise CachekitError(
                f"The bundle {path} is over the limit of {MAX_ENTRIES:,} entries and "
                f"{MAX_BYTES >> 30} GiB."
            )
        if total_size > _MAX_COMPRESSION_RATIO * path.stat().st_size + (1 << 20):
            raise CachekitError(
                f"The bundle {path} is over the limit of {_MAX_COMPRESSION_RATIO} for the "
                "compression ratio."
            )
        for member in members:
            try:
                yield member.filename, _read_member(bundle, member, secret)
            except UnreadableEntryError as error:
                yield member.filename, str(error)


def _read_member(bundle: zipfile.ZipFile, member: zipfile.ZipInfo, secret: str) -> CacheEntry:
    # The name is only compared with the key. It is never used as a path.
    match = _MEMBER_NAME_PATTERN.fullmatch(member.filename)
    if not match:
        raise UnreadableEntryError("its name is not of the form KEY.entry")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnreadableEntryError("it is neither stored nor deflated")
    entry.check_file_size(member.file_size)
    try:
        with bundle.open(member) as file:
            data = file.read(member.file_size)
    except _ZIP_ERRORS as error:
        raise UnreadableEntryError(f"it cannot be extracted ({error})") from None
    cache_entry = parse_verified_entry(data, match[1], secret)
    cache_entry.verify_contents()
    return cache_entry
