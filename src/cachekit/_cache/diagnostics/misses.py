"""Explains a miss by comparing its key components with those of the most similar earlier entry.

Only a component that differs is reported. Arguments and operations are compared only to explain
a difference in the `program` component.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from cachekit import _units
from cachekit._cache.diagnostics import constants, outline_diff
from cachekit._cache.diagnostics.causes import (
    Cause,
    diff_arguments,
    diff_mappings,
    format_cause_lines,
)
from cachekit._cache.storage import CacheEntry, Description, Header, UnreadableEntryError

# A comparison takes microseconds per operation. Older entries beyond this budget are skipped.
_MAX_COMPARED_OPERATIONS = 200_000

_COMPONENT_PREFIXES_BY_CAUSE_KIND = {
    "version": ("jax", "jaxlib", "CUDA", "Python", "cachekit"),
    "machine": ("CPU", "GPU", "platform", "device", "system", "autotuned"),
    "flag": ("XLA_FLAGS", "compile"),
    "boundary": ("form",),
    "source": ("code", "value", "library", "depends_on"),
}
# A component that is only a digest is omitted if a readable component with this prefix differs too.
_READABLE_COMPONENT_PREFIXES = {
    "compile options": "XLA_FLAGS",
    "jaxlib binary": "jaxlib",
    "CPU as XLA sees it": "CPU",
}
_UNEXPLAINED_OPTIONS_MESSAGE = "JAX gave XLA other options, and the cause of that is not known"


@dataclass(frozen=True)
class Explanation:
    """Why a program was compiled, or would be."""

    name: str
    variant: str
    key: str
    causes: list[Cause]
    compared_with: str | None
    """The key of the most similar earlier entry."""
    seconds: float
    """The compile time. If the program is not `stored`, that of the entry `compared_with`."""
    stored: bool = True
    kind: str = "program"

    @classmethod
    def from_header(
        cls, header: Header, causes: list[Cause], *, stored: bool = True
    ) -> Explanation:
        """Return an explanation for `header` that is not a comparison with another entry."""
        return cls(
            name=header.name,
            variant=header.variant,
            key=header.key,
            causes=causes,
            compared_with=None,
            seconds=header.compile_seconds,
            stored=stored,
            kind=header.kind,
        )

    def __str__(self) -> str:
        title = " ".join(filter(None, [self.name, self.variant and f"[{self.variant}]"]))
        verb = "traced" if self.kind == "trace" else "compiled"
        duration = _units.format_duration(self.seconds)
        status = f"was {verb} in {duration}" if self.stored else f"would be {verb}"
        if self.compared_with:
            if not self.stored:
                status += f", in about {duration}"
            status += f". Compared with {self.compared_with[:12]}:"
        heading = f"{_units.escape_unprintable(title)} ({self.key[:12]}) {status}"
        return "\n  ".join([heading, *format_cause_lines(self.causes)])


class _EntryComparison(NamedTuple):
    distance: tuple[int, ...]
    header: Header
    causes: list[Cause]


def explain_miss(
    header: Header, description: Description, entries: Iterable[CacheEntry], *, stored: bool = True
) -> Explanation:
    """Explain a miss by comparing it with the most similar of `entries`, which are newest first."""
    if uncacheable_reason := description.parts.get("doubt"):
        causes = [Cause("always traced", uncacheable_reason)]
        return replace(Explanation.from_header(header, causes), variant="", kind="trace")
    comparisons = _iter_comparisons(header, description, entries)
    nearest = min(comparisons, key=lambda comparison: comparison.distance, default=None)
    if nearest is None:
        causes = [Cause("first compile", "no earlier entry of this function is in the cache")]
        return Explanation.from_header(header, causes, stored=stored)
    return replace(
        Explanation.from_header(header, nearest.causes, stored=stored),
        compared_with=nearest.header.key,
        seconds=header.compile_seconds if stored else nearest.header.compile_seconds,
    )


def _iter_comparisons(
    header: Header, new: Description, entries: Iterable[CacheEntry]
) -> Iterator[_EntryComparison]:
    """Compare `new` with the earlier `entries` of its function, those of the same variant first."""
    earlier_entries = [
        entry
        for entry in entries
        if entry.header.key != header.key and entry.header.created <= header.created
    ]
    earlier_entries.sort(key=lambda entry: entry.header.variant != header.variant)
    operation_count = 0
    for entry in filter(_is_comparable, earlier_entries):
        old = entry.description
        if old.function != new.function or outline_diff.are_different_functions(old, new):
            continue
        causes = _diff_entries(entry.header, old, header, new)
        distance = (
            *_compute_cause_distance(causes),
            outline_diff.count_differing_operations(old, new),
        )
        yield _EntryComparison(distance, entry.header, causes)
        operation_count += len(old.outline) + len(new.outline)
        if operation_count > _MAX_COMPARED_OPERATIONS:
            return


def _is_comparable(entry: CacheEntry) -> bool:
    """Return `False` if `entry` records an uncacheable trace ("doubt") or a transform ("step")."""
    try:
        return not entry.description.parts.keys() & {"doubt", "step"}
    except UnreadableEntryError:
        return False


def compare_entries(old: CacheEntry, new: CacheEntry) -> Explanation:
    causes = _diff_entries(old.header, old.description, new.header, new.description)
    causes = causes or [Cause("none", "the two have the same key")]
    return replace(Explanation.from_header(new.header, causes), compared_with=old.header.key)


def _compute_cause_distance(causes: list[Cause]) -> tuple[bool, int, int]:
    kinds = {cause.kind for cause in causes}
    return "variant" in kinds, len(kinds), len(causes)


def _diff_entries(
    old_header: Header, old: Description, new_header: Header, new: Description
) -> list[Cause]:
    changes = {name: values for name, *values in diff_mappings(old.parts, new.parts)}
    causes = []
    program_differs = changes.pop("program", None) or changes.pop("arguments", None)
    if program_differs and _get_boundary_name(old) == _get_boundary_name(new):
        # The program determines which operands are borrowed or loop-invariant.
        changes.pop("form", None)
    if "jax" in changes:  # Another JAX version has other settings and machine fingerprints.
        changes = {
            name: changes[name] for name in ("jax", "jaxlib", "XLA_FLAGS") if name in changes
        }
    option_causes = _diff_call_options(old, new)
    # JAX derives most compile options of a whole program from the program and its call options.
    if "compile options" in changes and not any(name.startswith("XLA_FLAGS") for name in changes):
        del changes["compile options"]
        is_derived = option_causes or changes or (program_differs and new_header.kind == "whole")
        if not is_derived:
            causes.append(Cause("unknown", _UNEXPLAINED_OPTIONS_MESSAGE))
    causes += _list_component_causes(changes, old, new)
    causes += option_causes
    if not program_differs:
        return causes
    argument_causes = diff_arguments(old.arguments, new.arguments)
    if new_header.kind == "trace":
        default = Cause("source", "an attribute, the class or the order of an argument changed")
        return [*(argument_causes or [default]), *causes]
    if old_header.variant != new_header.variant:
        variants = (header.variant or "the plain function" for header in (old_header, new_header))
        return [*argument_causes, Cause("variant", "transformations", *variants), *causes]
    if not argument_causes and not causes:
        constant_causes = constants.diff_constants(old.notes, new.notes)
        if constant_causes:
            return constant_causes
    # A new version or setting changes the operations by itself, and so do new arguments.
    is_explained = bool(argument_causes) or any(
        cause.kind in ("version", "setting", "source") for cause in causes
    )
    outline_causes = outline_diff.diff_outlines(old, new, edits_only=is_explained)
    return [*argument_causes, *causes, *outline_causes]


def _list_component_causes(
    changes: dict[str, list[str]], old: Description, new: Description
) -> list[Cause]:
    """Return the causes for `changes`, which maps a key component to its old and new value."""
    causes = []
    for name, (old_value, new_value) in changes.items():
        prefix = _READABLE_COMPONENT_PREFIXES.get(name)
        if prefix and any(other != name and other.startswith(prefix) for other in changes):
            continue
        kind = _classify_component(name)
        is_digest = name == "JAX settings" or (
            kind == "source" and max(len(old_value), len(new_value)) > 30
        )
        if is_digest:
            display_name = name.replace("code of the function", "the function, or what it holds,")
            subjects = _list_changed_attributes(name, old, new) or [display_name]
            causes += [Cause(kind, f"{subject} changed") for subject in subjects]
        else:
            causes.append(Cause(kind, name, old_value, new_value))
    return causes


def _classify_component(name: str) -> str:
    """Return the `Cause.kind` for a change in the key component `name`."""
    first_word = name.split()[0] if name.strip() else ""
    for kind, prefixes in _COMPONENT_PREFIXES_BY_CAUSE_KIND.items():
        if first_word in prefixes:
            return kind
    return "setting"


def _diff_call_options(old: Description, new: Description) -> list[Cause]:
    """Compare the call options of two whole programs, for the kinds that both entries record."""
    old_options = json.loads(old.notes.get("call", "{}"))
    new_options = json.loads(new.notes.get("call", "{}"))
    return [
        Cause(kind, name, *values)
        for kind in new_options
        if kind in old_options
        for name, *values in diff_mappings(old_options[kind], new_options[kind])
        if kind == "option" or "absent" not in values
    ]


def _list_changed_attributes(component: str, old: Description, new: Description) -> list[str]:
    """List the attributes that differ among the objects of one fingerprint `component`."""
    old_digests = json.loads(old.notes.get("attributes", "{}")).get(component, {})
    new_digests = json.loads(new.notes.get("attributes", "{}")).get(component, {})
    changes = diff_mappings(old_digests, new_digests)
    return [name for name, *values in changes if "absent" not in values]


def _get_boundary_name(description: Description) -> str:
    """Return the first word of the calling convention, which is the key component "form"."""
    return description.parts.get("form", "").partition(" ")[0]
