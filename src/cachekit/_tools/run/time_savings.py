"""Estimates the wall-clock time that a run saved, relative to a run with no cache.

Each reused entry records how long it took to build. The sum overestimates the saving when entries
were built concurrently: four programs that compiled in parallel for ten seconds cost ten seconds,
not forty. The same applies to the savings of concurrent worker processes. Overlapping intervals
therefore count once.
"""

import collections
import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cachekit import _files
from cachekit._cache.storage import entry, get_default_store_config
from cachekit._cache.storage.directory import CacheDirectory
from cachekit._errors import CachekitError
from cachekit._events import Event, TransformSkipped
from cachekit._tools.run.event_log import EventRecord


class _SavedInterval(NamedTuple):
    start: float
    end: float
    seconds_saved: float
    """The time saved between `start` and `end`."""


def estimate_seconds_saved(records: Sequence[EventRecord]) -> float:
    records_by_pid = collections.defaultdict(list)
    for record in records:
        if isinstance(record.event, Event) and record.event.kind != "hit":
            continue
        if isinstance(record.event, Event | TransformSkipped):
            records_by_pid[record.pid].append(record)
    process_intervals = (
        _SavedInterval(group[0].timestamp, group[-1].timestamp, _estimate_process_savings(group))
        for group in records_by_pid.values()
    )
    groups = _group_overlapping_intervals(process_intervals)
    total = sum(max(interval.seconds_saved for interval in group) for group in groups)
    return max(total, 0.0)


def _estimate_process_savings(records: Sequence[EventRecord]) -> float:
    compile_intervals = []
    sequential_seconds = 0.0
    for record in records:
        match record.event:
            case Event(key=str(key), _saved=saved, _is_whole=False) if saved > 0 and (
                start := _read_creation_time(key)
            ):
                compile_intervals.append(_SavedInterval(start, start + saved, saved))
            case Event(_saved=saved) | TransformSkipped(seconds_saved=saved):
                sequential_seconds += saved  # Traces and whole programs never run concurrently.
    return sequential_seconds + sum(
        max(interval.end for interval in group) - group[0].start
        for group in _group_overlapping_intervals(compile_intervals)
    )


def _group_overlapping_intervals(intervals: Iterable[_SavedInterval]) -> list[list[_SavedInterval]]:
    """Group the intervals that overlap. Each group is sorted by start time."""
    groups: list[list[_SavedInterval]] = []
    end = -math.inf
    for interval in sorted(intervals):
        if interval.start > end:
            groups.append([])
        groups[-1].append(interval)
        end = max(end, interval.end)
    return groups


def _read_creation_time(key: str) -> float | None:
    with (
        contextlib.suppress(OSError, CachekitError, entry.UnreadableEntryError),
        _files.open_for_reading(
            CacheDirectory(get_default_store_config().directory).get_entry_path(key)
        ) as file,
    ):
        return entry.read_header(file).created
    return None
