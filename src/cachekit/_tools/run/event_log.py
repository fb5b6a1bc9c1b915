"""Collects the events that the processes of a run emit, for the final report."""

import contextlib
import os
import pickle
import time
from collections.abc import Iterable
from io import FileIO
from typing import NamedTuple

from cachekit import _files
from cachekit._cache.storage.directory import remove_file
from cachekit._events import BaseEvent, Event, WarningIssued
from cachekit._units import escape_unprintable


class EventRecord(NamedTuple):
    """An event, with the process that emitted it and the time of emission."""

    event: BaseEvent
    pid: int
    timestamp: float


def filter_events[E: BaseEvent](records: Iterable[EventRecord], event_type: type[E]) -> list[E]:
    return [record.event for record in records if isinstance(record.event, event_type)]


def list_unshown_warnings(records: Iterable[EventRecord]) -> list[str]:
    """Return one line for each warning that no process could print when it was issued."""
    warnings = filter_events(records, WarningIssued)
    shown = {warning.message for warning in warnings if warning.is_shown}
    unshown = (warning.message for warning in warnings if warning.message not in shown)
    return list(dict.fromkeys(map(format_warning_line, unshown)))


def format_warning_line(message: str) -> str:
    return f"cachekit: {escape_unprintable(message)}"


class MultiprocessEventLog:
    """An event log that all processes of a run append to, and `reporter_pid` reads.

    A process can be killed at any time, so all but the reporter write each record immediately.
    Records are pickled, so the file has an unguessable name and only its owner can write to it.
    """

    def __init__(self, path: str, reporter_pid: int) -> None:
        self._path = path
        self._reporter_pid = reporter_pid
        self._records: list[EventRecord] = []
        self._emitted_warnings: set[tuple[str, str]] = set()

    def record_event(self, event: BaseEvent) -> None:
        if isinstance(event, Event) and event.kind in ("fallback", "warning"):
            # A loop can repeat these indefinitely.
            if (event.kind, event.name) in self._emitted_warnings:
                return
            self._emitted_warnings.add((event.kind, event.name))
        record = EventRecord(event, os.getpid(), time.time())
        if record.pid == self._reporter_pid:
            self._records.append(record)
        else:
            with (
                contextlib.suppress(OSError),
                FileIO(self._path, "a", opener=_open_owner_only) as file,
            ):
                file.write(f"\n{pickle.dumps(record).hex()}".encode())

    def collect_records(self) -> list[EventRecord]:
        """Return all records, oldest first, and delete the file. The reporter calls this last."""
        records = [*self._records]
        with contextlib.suppress(OSError):
            for line in _files.read_bytes(self._path).decode(errors="replace").split():
                # A worker may have been killed in the middle of a write.
                with contextlib.suppress(ValueError, EOFError, pickle.UnpicklingError):
                    records.append(pickle.loads(bytes.fromhex(line)))
        remove_file(self._path)
        return sorted(records, key=lambda record: record.timestamp)


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
