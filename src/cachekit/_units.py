"""Parses and formats sizes, durations and booleans, and escapes text for a terminal.

No library covers these forms. humanfriendly reads "5Gi" as a power of 1000, ignores a misspelled
unit, and rejects "1d 12h". pytimeparse2 accepts "30" and "-3d" as ages. humanize parses nothing.
"""

import datetime
import math
import re
from typing import Any

from cachekit._errors import CachekitError

_TRUE_STRINGS = ("1", "true", "yes", "on")
_FALSE_STRINGS = ("", "0", "false", "no", "off")

_BYTES_PER_UNIT = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in [("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024)]
}
_SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in [
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w wk wks week weeks", 7 * 86400),
        ("mo month months", 30 * 86400),
        ("y yr yrs year years", 365 * 86400),
    ]
    for name in names.split()
}
_QUANTITY_PATTERN = r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*"


def parse_bool(value: object, setting: str) -> bool:
    text = str(value).strip().lower()
    if text not in _TRUE_STRINGS + _FALSE_STRINGS:
        raise CachekitError(f"{setting} must be 1 or 0 (or true, false, on, off), not {value!r}.")
    return text in _TRUE_STRINGS


def parse_size(value: Any, setting: str) -> int:
    """Return `value` in bytes. `G` and `GB` are powers of 1000, and `GiB` is a power of 1024."""
    if _is_nonnegative_number(value):
        return int(value)
    match = re.fullmatch(_QUANTITY_PATTERN, str(value).strip().lower())
    if not match or match[2] not in _BYTES_PER_UNIT or not _is_nonnegative_number(float(match[1])):
        raise CachekitError(
            f"{setting} must be a size such as 500MB, 5G, 1.5GiB or a number of bytes, "
            f"not {value!r}."
        )
    return int(float(match[1]) * _BYTES_PER_UNIT[match[2]])


def parse_duration(value: Any, setting: str, *, default_to_seconds: bool = False) -> float:
    """Return `value` in seconds.

    A string needs a unit unless `default_to_seconds` is set, because "30" could also mean days.
    """
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if _is_nonnegative_number(value):
        return float(value)
    text = str(value).strip().lower()
    units = _SECONDS_PER_UNIT | ({"": 1} if default_to_seconds or text == "0" else {})
    terms = re.findall(_QUANTITY_PATTERN, text)
    is_full_match = terms and not re.sub(_QUANTITY_PATTERN, "", text)
    has_valid_units = all(unit in units and (unit or len(terms) == 1) for _, unit in terms)
    if not (is_full_match and has_valid_units):
        raise CachekitError(
            f"{setting} must be a time such as 10s, 45 min, 12h, 30d or 2 weeks, not {value!r}."
        )
    return sum(float(number) * units[unit] for number, unit in terms)


def _is_nonnegative_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds, threshold in [
        ("d", 86400, 86400),
        ("h", 3600, 3600),
        ("min", 60, 120),
        ("s", 1, 1),
        ("ms", 1e-3, 1e-3),
    ]:
        if seconds >= threshold:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs" if seconds > 0 else "0 s"


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that `text` cannot move the cursor or change colors."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
