"""Locates the differences between two programs by comparing their outlines."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from cachekit._cache.diagnostics.causes import Cause
from cachekit._cache.keys import compute_digest
from cachekit._cache.storage import Description

_MAX_REPORTED_LINES = 4


class _OutlineOperation(NamedTuple):
    digest: str = ""
    text: str = "nothing"
    source_location: str = ""
    source_line: str = ""
    params_digest: str = ""
    """A digest of its parameters and constants. The first release did not store it."""


_NO_OPERATION = _OutlineOperation()


def _parse_outline(description: Description) -> list[_OutlineOperation]:
    return [_OutlineOperation(*row.split("\t")[:5]) for row in description.outline]


def _diff_operations(
    old: Sequence[_OutlineOperation], new: Sequence[_OutlineOperation]
) -> tuple[list[_OutlineOperation], list[_OutlineOperation]]:
    """Return the removed and the added operations. Those on equal source lines match first."""
    has_params_digests = all(operation.params_digest for operation in (*old[:1], *new[:1]))

    def subtract_operations(
        operations: Sequence[_OutlineOperation],
        others: Sequence[_OutlineOperation],
        compare_lines: bool,
    ) -> list[_OutlineOperation]:
        def get_match_key(operation: _OutlineOperation) -> tuple[str, str, str]:
            params_digest = operation.params_digest if has_params_digests else ""
            return operation.text, params_digest, operation.source_line if compare_lines else ""

        available_counts = collections.Counter(map(get_match_key, others))
        unmatched = []
        for operation in operations:
            key = get_match_key(operation)
            available_counts[key] -= 1
            if available_counts[key] < 0:
                unmatched.append(operation)
        return unmatched

    removed = subtract_operations(old, new, compare_lines=True)
    added = subtract_operations(new, old, compare_lines=True)
    return (
        subtract_operations(removed, added, compare_lines=False),
        subtract_operations(added, removed, compare_lines=False),
    )


def count_differing_operations(old: Description, new: Description) -> int:
    """Count the operations that are in only one of `old` and `new`."""
    removed, added = _diff_operations(_parse_outline(old), _parse_outline(new))
    return len(removed) + len(added)


def are_different_functions(old: Description, new: Description) -> bool:
    """Return whether `old` and `new` are distinct lambdas, which share a name.

    They are distinct if the source files are unchanged and they have no source location in common.
    """
    old_locations = {operation.source_location for operation in _parse_outline(old)} - {""}
    new_locations = {operation.source_location for operation in _parse_outline(new)} - {""}
    is_unedited = all(
        new.sources.get(file, digest) == digest for file, digest in old.sources.items()
    )
    return (
        "<lambda>" in new.function
        and is_unedited
        and bool(old_locations and new_locations)
        and old_locations.isdisjoint(new_locations)
    )


def diff_outlines(old: Description, new: Description, *, edits_only: bool) -> list[Cause]:
    """Return the causes for the differences between the outlines of `old` and `new`.

    With `edits_only`, only edited source lines are reported. Use it when another change, such as a
    new shape, alters the operations by itself.
    """
    old_operations = _parse_outline(old)
    new_operations = _parse_outline(new)
    removed, added = _diff_operations(old_operations, new_operations)
    if edits_only:
        old_lines = {operation.source_line for operation in old_operations}
        new_lines = {operation.source_line for operation in new_operations}
        removed = [operation for operation in removed if operation.source_line not in new_lines]
        added = [operation for operation in added if operation.source_line not in old_lines]
        if old.sources == new.sources or not added:
            return []
    if removed or added:
        return _list_causes_by_line(removed, added)
    for old_operation, new_operation in zip(old_operations, new_operations, strict=True):
        if old_operation.digest != new_operation.digest:
            break
    else:
        return [Cause("body", "its results, or how an operation is lowered, changed")]
    # The `digest` of a loop or a call covers its options, but its `params_digest` only its `text`.
    # A difference in such an operation therefore does not imply a different order.
    text_digest = compute_digest(old_operation.text)[:6]
    if old.sources == new.sources and old_operation.params_digest not in ("", text_digest):
        location = new_operation.source_location
        message = f"the same source gave the same operations in another order, from {location}"
        return [Cause("unstable key", message)]
    return [_make_body_cause("the first difference is", old_operation, new_operation)]


def _list_causes_by_line(
    removed: list[_OutlineOperation], added: list[_OutlineOperation]
) -> list[Cause]:
    """Return one cause for each changed source line, up to `_MAX_REPORTED_LINES`."""
    unpaired = _select_first_per_line(removed)
    new_operations = _select_first_per_line(added)
    matches = [_pop_same_line(unpaired, new_operation) for new_operation in new_operations]
    pairs = []
    for old_operation, new_operation in zip(matches, new_operations, strict=True):
        if old_operation is None:
            old_operation = unpaired.pop(0) if unpaired else _NO_OPERATION
        pairs.append((old_operation, new_operation))
    pairs += [(old_operation, _NO_OPERATION) for old_operation in unpaired]
    if not pairs:  # No operation has a source location.
        pairs = [(next(iter(removed), _NO_OPERATION), next(iter(added), _NO_OPERATION))]
    pairs.sort(key=lambda pair: pair[0].text == pair[1].text)
    first_pair, *other_pairs = pairs[:_MAX_REPORTED_LINES]
    return [
        _make_body_cause("the first difference is", *first_pair),
        *(_make_body_cause("another is", *pair) for pair in other_pairs),
    ]


def _pop_same_line(
    candidates: list[_OutlineOperation], operation: _OutlineOperation
) -> _OutlineOperation | None:
    """Remove and return the first candidate with the source line or location of `operation`."""
    for index, candidate in enumerate(candidates):
        if (
            candidate.source_line == operation.source_line
            or candidate.source_location == operation.source_location
        ):
            return candidates.pop(index)
    return None


def _select_first_per_line(operations: list[_OutlineOperation]) -> list[_OutlineOperation]:
    first_by_location: dict[str, _OutlineOperation] = {}
    for operation in operations:
        if operation.source_location:
            first_by_location.setdefault(operation.source_location, operation)
    return list(first_by_location.values())


def _make_body_cause(message: str, old: _OutlineOperation, new: _OutlineOperation) -> Cause:
    located = new if new.source_location else old
    if located.source_location:
        message += f" at {located.source_location}"
    if located.source_line:
        message += f" `{located.source_line}`"
    suffix = " with other operands or options" if old.text == new.text else ""
    return Cause("body", message, old.text, new.text + suffix)
