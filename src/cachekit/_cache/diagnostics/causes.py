"""The causes of a recompile, and the suggested fix for each kind of cause."""

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cachekit._units import escape_unprintable

CONTAINER_SUFFIX = " (container)"
"""The suffix of the path of an inner pytree node, whose value is the node's type."""
SUBFIELD_SEPARATOR = " (part of "
"""Separates the path of a subfield from that of its static value: "config.a (part of config)"."""

_NUMBER_PATTERN = re.compile(r"-?[\d.]+(e[-+]?\d+)?")
# If this many static values of one argument change together, it is a different model.
_MIN_CHANGES_FOR_OTHER_MODEL = 4
_ARRAY_TYPE_PATTERN = re.compile(r"(weak )?([\w<>]+)\[([^\]]*)\]([^#]*)")
# The kind of cause for each group of `_ARRAY_TYPE_PATTERN`, in order of priority.
_CAUSE_KINDS_BY_GROUP = {3: "shape", 2: "dtype", 1: "weak type", 4: "sharding"}

FIXES = {
    "shape": "Pad or bucket to a few fixed shapes, or warm each shape ahead of time.",
    "batch size": "Pass tile=128 to the decorator: one program then serves every batch size.",
    "dtype": "Cast the argument to one dtype before the call.",
    "weak type": "Give the number a dtype from the start, as in jnp.float32(0).",
    "tree structure": "Pass the same containers and keys each time.",
    "static value": "If it changes often, pass it as an array.",
    "another model": "Expected for another model or configuration. Each is a program of its own.",
    "no equality": "Give its class __eq__ and __hash__, or make it once and reuse it.",
    "sharding": "Place the argument the same way each time, with jax.device_put.",
    "layout": "Keep the argument in one layout.",
    "committed": "Use jax.device_put on the first value too, so that it is like the later ones.",
    "array kind": "Convert the argument once, with jnp.asarray.",
    "rebuilt": "Define the function and its jit once, outside the loop.",
    "fast path": "Call it from inside a jit, or move its side effects out.",
    "setting": "Set it once, at the start, and the same in every run.",
    "flag": "Use the same XLA_FLAGS in every run.",
    "option": "Pass the same compiler_options in every run.",
    "donation": "Donate the same arguments in every run.",
    "version": "Warm the cache again after an upgrade.",
    "machine": "Warm the cache on each kind of machine.",
    "boundary": "Use the same boundary in every run.",
    "variant": "Warm the caller with cachekit.warm, which covers every variant that it uses.",
    "body": "Expected after an edit.",
    "constant": 'Pass --constants dynamic, or constants="dynamic", to reuse one program.',
    "unstable key": "Unless you changed that order, look for a loop over a set, and sort it.",
    "damaged": "Run `cachekit verify`. If it happens again, suspect the disk.",
    "not stored": "Nothing, unless it compiles slowly: then see the reason.",
    "source": "Expected after an edit.",
}


@dataclass(frozen=True)
class Cause:
    """One difference between two compiles."""

    kind: str
    what: str
    old: str | None = None
    new: str | None = None

    @property
    def fix(self) -> str:
        """The suggested fix, or "" if there is none."""
        is_numeric = all(_NUMBER_PATTERN.fullmatch(value or "") for value in (self.old, self.new))
        if self.kind == "static value" and not is_numeric:
            return "Expected if you meant it: each value is a program of its own."
        if self.what.startswith("batch size"):
            return FIXES["batch size"]
        return FIXES.get(self.kind, "")

    def __str__(self) -> str:
        change = "" if self.old is None else f": {self.old} -> {self.new}"
        return escape_unprintable(self.what + change)


def make_unknown_cause(error: Exception) -> Cause:
    """Return the cause to report when explaining a miss raised `error`.

    An explanation calls the user's `repr`s and reads other entries. It must never fail the call.
    """
    return Cause("unknown", f"the cause is unknown, since looking for it raised {error!r}")


def diff_mappings(old: Mapping[str, str], new: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Return the name, old value and new value of each item that differs."""
    names = [name for name in {**new, **old} if old.get(name) != new.get(name)]
    return [(name, old.get(name, "absent"), new.get(name, "absent")) for name in names]


def diff_arguments(old: Mapping[str, str], new: Mapping[str, str]) -> list[Cause]:
    """Compare two descriptions of arguments, which map paths to types and static values."""
    causes = []
    for path in filter_innermost_paths(_list_changed_paths(old, new)):
        old_value = old.get(path, "absent")
        new_value = new.get(path, "absent")
        old_type = _ARRAY_TYPE_PATTERN.fullmatch(old_value)
        new_type = _ARRAY_TYPE_PATTERN.fullmatch(new_value)
        if path not in old or path not in new or path.endswith(CONTAINER_SUFFIX):
            kind = "tree structure"
        elif path == "shape" or path.startswith("batch size"):
            kind = "shape"
        elif old_type and new_type:
            kind = next(
                group_kind
                for group, group_kind in _CAUSE_KINDS_BY_GROUP.items()
                if old_type[group] != new_type[group]
            )
        else:
            kind = "static value"
        causes.append(Cause(kind, format_argument_path(path), old_value, new_value))
    return _reclassify_model_changes(causes)


def _list_changed_paths(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    # A subfield that only one side has is reported through its parent value. The first release
    # recorded no subfields, and did not always record the batch size.
    paths = []
    for path, _, _ in diff_mappings(old, new):
        is_optional = SUBFIELD_SEPARATOR in path or path.startswith("batch size")
        if not is_optional or (path in old and path in new):
            paths.append(path)
    return paths


def filter_innermost_paths(paths: Sequence[str]) -> list[str]:
    """Drop the path of each static value that has a subfield in `paths`."""
    parent_paths = {path.partition(SUBFIELD_SEPARATOR)[2][:-1] for path in paths}
    return [path for path in paths if path not in parent_paths]


def format_argument_path(path: str) -> str:
    return path.partition(SUBFIELD_SEPARATOR)[0].removesuffix(CONTAINER_SUFFIX)


def _reclassify_model_changes(causes: list[Cause]) -> list[Cause]:
    """Reclassify `causes` as "another model" if shapes and many static values changed together.

    The usual fixes, padding and passing an array, do not apply then.
    """
    static_change_counts = collections.Counter(
        re.split(r"[.\[ ]", cause.what)[0] for cause in causes if cause.kind == "static value"
    )
    has_many_changes = max(static_change_counts.values(), default=0) >= _MIN_CHANGES_FOR_OTHER_MODEL
    if not (has_many_changes and any(cause.kind == "shape" for cause in causes)):
        return causes
    numeric_first = sorted(causes, key=lambda cause: not _NUMBER_PATTERN.fullmatch(cause.new or ""))
    return [replace(cause, kind="another model") for cause in numeric_first]


def summarize_causes(causes: Sequence[Cause], limit: int = 4) -> str:
    suffix = f"; and {len(causes) - limit} more" if len(causes) > limit else ""
    return "; ".join(map(str, causes[:limit])) + suffix


def format_cause_lines(causes: Sequence[Cause], limit: int = 6) -> list[str]:
    """Return a line for each of the first `limit` causes, followed by each distinct fix."""
    lines = [f"{cause.kind}: {cause}" for cause in causes[:limit]]
    if len(causes) > limit:
        lines.append(f"and {len(causes) - limit} more")
    fixes = dict.fromkeys(cause.fix for cause in causes)
    if FIXES["batch size"] in fixes:
        fixes.pop(FIXES["shape"], None)
    return lines + [f"Fix: {fix}" for fix in fixes if fix]
