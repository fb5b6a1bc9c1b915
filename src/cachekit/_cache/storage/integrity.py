"""Detects corruption in cachekit's and JAX's entries, without loading their executables."""

import zlib
from compression import zstd
from pathlib import Path
from typing import Any

from cachekit._cache.storage import entry
from cachekit._cache.storage.directory import CacheDirectory
from cachekit._cache.storage.inventory import Item

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_CHUNK_BYTES = 1 << 20


def find_corruption_error(item: Item, secret: str) -> entry.UnreadableEntryError | None:
    try:
        if item.kind == "jax":
            _check_jax_entry_stream(item.path)
        elif cache_entry := CacheDirectory(Path(item.path).parent).read_entry(item.key, secret):
            cache_entry.verify_contents()
    except entry.NewerFormatError, FileNotFoundError:
        pass
    except entry.UnreadableEntryError as error:
        return error
    except OSError as error:
        return entry.InaccessibleEntryError(f"it cannot be read ({error.strerror})")
    return None


def _check_jax_entry_stream(path: str) -> None:
    """Decompress a JAX entry, which is one zstd or zlib stream.

    The zstd stream has no checksum, so a bit flip can go undetected.
    """
    with open(path, "rb") as file:
        entry.check_file_size(Path(path).stat().st_size)
        data = file.read()
    is_zstd = data.startswith(_ZSTD_MAGIC)
    stream: Any = zstd.ZstdDecompressor() if is_zstd else zlib.decompressobj()
    size = 0
    try:
        while not stream.eof:
            chunk = stream.decompress(data, _CHUNK_BYTES)
            if not chunk and not stream.eof:
                raise entry.UnreadableEntryError("it is truncated")
            size += len(chunk)
            entry.check_file_size(size)
            data = b"" if is_zstd else stream.unconsumed_tail
    except zlib.error, zstd.ZstdError:
        raise entry.UnreadableEntryError("it cannot be decompressed") from None
