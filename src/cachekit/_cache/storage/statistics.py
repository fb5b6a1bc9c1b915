"""Counts hits and misses across processes, in a journal of `count seconds label` lines."""

import collections
import contextlib
import re
from dataclasses import dataclass

from cachekit import _units
from cachekit._cache.storage.directory import CacheDirectory, remove_file

_JOURNAL_FILENAME = "cachekit-statistics.journal"
_MAX_JOURNAL_BYTES = 256 << 10
_JOURNAL_LINE_PATTERN = re.compile(
    r"([0-9]{1,18}) ([0-9]{1,18}\.[0-9]{3}) (hit|miss [a-zA-Z -]+|whole (?:hit|miss))"
)


@dataclass(frozen=True)
class Stats:
    """The size of a cache, and its hit and miss counts since the last reset."""

    hits: int
    misses: int
    misses_by_reason: dict[str, int]
    seconds_saved: float
    seconds_compiling: float
    entries: int
    size: int
    jax_entries: int
    jax_size: int
    whole_hits: int
    """Whole programs are counted in the `whole_*` fields, and in none of the fields above."""
    whole_misses: int
    whole_entries: int
    whole_size: int

    def __str__(self) -> str:
        rows = [
            ("entries", f"{self.entries} ({_units.format_size(self.size)})"),
            ("JAX's entries", f"{self.jax_entries} ({_units.format_size(self.jax_size)})"),
            ("hits", self.hits),
            ("misses", self.misses),
            *((f"  {reason}", count) for reason, count in self.misses_by_reason.items()),
            ("time saved", _units.format_duration(self.seconds_saved)),
            ("time compiling", _units.format_duration(self.seconds_compiling)),
            ("whole programs", f"{self.whole_entries} ({_units.format_size(self.whole_size)})"),
            ("  hits", self.whole_hits),
            ("  misses", self.whole_misses),
        ]
        return "\n".join(f"{label:20} {value}" for label, value in rows)


def record_lookup(directory: CacheDirectory, label: str, seconds: float) -> None:
    """Append a lookup to the journal, and compact the journal if it is too large.

    `label` is "hit", with the `seconds` saved, or "miss REASON", with the `seconds` spent. For a
    whole program it is "whole hit" or "whole miss".
    """
    directory.append_line(_JOURNAL_FILENAME, f"1 {max(seconds, 0):.3f} {label}")
    with contextlib.suppress(OSError):
        if (directory.path / _JOURNAL_FILENAME).stat().st_size > _MAX_JOURNAL_BYTES:
            lines = (
                f"{count:.0f} {total_seconds:.3f} {label}\n"
                for label, (count, total_seconds) in read_totals(directory).items()
            )
            directory.write_atomically(_JOURNAL_FILENAME, "".join(lines).encode())


def read_totals(directory: CacheDirectory) -> dict[str, list[float]]:
    """Return the total count and seconds for each label."""
    totals: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0])
    for line in directory.read_lines(_JOURNAL_FILENAME):
        if match := _JOURNAL_LINE_PATTERN.fullmatch(line):
            count, seconds, label = match.groups()
            totals[label][0] += int(count)
            totals[label][1] += float(seconds)
    return totals


def reset_statistics(directory: CacheDirectory) -> bool:
    return remove_file(directory.path / _JOURNAL_FILENAME)
