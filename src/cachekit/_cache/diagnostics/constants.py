"""Detects a miss that dynamic constants would have avoided, from the notes of two entries."""

import json
from collections.abc import Iterable, Mapping

from cachekit._cache.diagnostics.causes import Cause

_PROGRAM_DIGEST_NOTE = "without constants"
_CONSTANT_VALUES_NOTE = "constants"


def make_constant_notes(
    program_digest: str, constants: Iterable[tuple[str, str]]
) -> dict[str, str]:
    """Return the `Description.notes` that `diff_constants` compares.

    Args:
        program_digest: The digest of the program with its constants hoisted.
        constants: The source location and the formatted value of each hoisted constant.
    """
    return {
        _PROGRAM_DIGEST_NOTE: program_digest,
        _CONSTANT_VALUES_NOTE: json.dumps(list(constants)),
    }


def diff_constants(old_notes: Mapping[str, str], new_notes: Mapping[str, str]) -> list[Cause]:
    """Return a cause for each changed constant, if only hoistable constants differ."""
    old_digest = old_notes.get(_PROGRAM_DIGEST_NOTE)
    if old_digest is None or old_digest != new_notes.get(_PROGRAM_DIGEST_NOTE):
        return []
    old_constants = json.loads(old_notes[_CONSTANT_VALUES_NOTE])
    new_constants = json.loads(new_notes[_CONSTANT_VALUES_NOTE])
    causes = (
        Cause("constant", f"only a constant changed{location}", old_value, new_value)
        for (_, old_value), (location, new_value) in zip(old_constants, new_constants, strict=True)
        if old_value != new_value
    )
    return list(dict.fromkeys(causes))
