"""Evicts entries to enforce the size limit, and removes the stale files of killed writers."""

import contextlib
import re
import time
from collections.abc import Iterable

from cachekit._cache.storage import inventory
from cachekit._cache.storage.directory import CacheDirectory, get_index_filename, remove_file
from cachekit._cache.storage.inventory import Item

# One line for each write, with its size. Their sum is an upper bound on the directory's size.
_SIZE_JOURNAL_FILENAME = "cachekit-sizes.journal"
_MAX_JOURNAL_LINES = 4096
# Evicting down to this fraction of the limit allows many writes before the next scan.
_LOW_WATERMARK_RATIO = 0.9
_MAX_TEMPORARY_FILE_AGE_SECONDS = 86400

_TEMPORARY_FILE_PATTERN = re.compile(
    r"([0-9a-f]{64})\.(?:lock|holder|entry\.[0-9a-f]{16}\.partial)"
    r"|(?:[0-9a-f]{64}\.keys|cachekit-\w+\.journal)\.[0-9a-f]{16}\.partial"
)
_INDEX_FILE_PATTERN = re.compile(r"[0-9a-f]{64}\.keys")
_QUARANTINED_FILE_PATTERN = re.compile(r"[0-9a-f]{64}\.entry\.aside")


def record_write_and_evict(
    directory: CacheDirectory, key: str, size: int, max_size: int | None
) -> None:
    """Journal a write of `size` bytes. Scan and evict only if the total may exceed `max_size`."""
    lines = directory.read_lines(_SIZE_JOURNAL_FILENAME)
    sizes = [int(line) for line in lines if line.isdecimal() and len(line) <= 18]
    if 0 < len(sizes) < _MAX_JOURNAL_LINES and (max_size is None or sum(sizes) + size <= max_size):
        directory.append_line(_SIZE_JOURNAL_FILENAME, str(size))
        return
    items = [
        item for item in inventory.list_cachekit_entries(directory.path) if item.kind != "newer"
    ]
    if max_size is not None and sum(item.size for item in items) > max_size:
        for item in select_lru_entries(items, int(max_size * _LOW_WATERMARK_RATIO)):
            if item.key != key or size > max_size:
                inventory.delete_entry(item)
    remove_stale_files(directory)


def select_lru_entries(items: Iterable[Item], max_size: int) -> list[Item]:
    """Select the least recently used `items` to delete, so that the rest fit in `max_size`."""
    oldest_first = sorted(items, key=lambda item: item.last_used)
    excess_bytes = sum(item.size for item in oldest_first) - max_size
    selected = []
    for item in oldest_first:
        if excess_bytes > 0:
            selected.append(item)
            excess_bytes -= item.size
    return selected


def remove_stale_files(directory: CacheDirectory, *, include_quarantined: bool = False) -> None:
    """Remove stale temporary files and unused indexes, and rebuild the size journal.

    A live writer holds the lock of its key, so the files of an unlocked key are stale.
    """
    for match, file in inventory.iter_matching_files(directory.path, _TEMPORARY_FILE_PATTERN):
        with contextlib.suppress(OSError):
            key = match[1]
            lock = directory.acquire_lock(key, timeout=0) if key else None
            if lock:
                with lock:
                    remove_file(file.path)
            elif file.stat().st_mtime < time.time() - _MAX_TEMPORARY_FILE_AGE_SECONDS:
                remove_file(file.path)
    items = inventory.list_cachekit_entries(directory.path)
    used_indexes = {get_index_filename(item.name, item.kind) for item in items}
    for _, file in inventory.iter_matching_files(directory.path, _INDEX_FILE_PATTERN):
        if file.name not in used_indexes:
            remove_file(file.path)
    if include_quarantined:
        for _, file in inventory.iter_matching_files(directory.path, _QUARANTINED_FILE_PATTERN):
            remove_file(file.path)
    if size := sum(item.size for item in items if item.kind != "newer"):
        with contextlib.suppress(OSError):
            directory.write_atomically(_SIZE_JOURNAL_FILENAME, f"{size}\n".encode())
    else:
        remove_file(directory.path / _SIZE_JOURNAL_FILENAME)
