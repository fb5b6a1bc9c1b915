"""Finds the cause of each slow-path call by comparing it with its function's earlier calls."""

import collections
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from cachekit._cache.diagnostics import Cause, diff_arguments
from cachekit._cache.diagnostics.causes import (
    diff_mappings,
    filter_innermost_paths,
    format_argument_path,
)
from cachekit._tools.watch.advice import CLOSED_OVER, NEW_FUNCTION_CAUSE_KINDS
from cachekit._tools.watch.interceptors import SlowPathCall
from cachekit._tools.watch.report import FAST_PATH_MISS, FIRST_COMPILE, RECOMPILE, RETRACE, Finding
from cachekit._tools.watch.signatures import CallSignature

_MAX_SIGNATURE_HISTORY = 64
_UNKNOWN_CAUSE = Cause("unknown", "nothing that can be seen has changed, so the cause is unknown")


@dataclass
class _CallHistory:
    signatures: collections.deque[CallSignature] = field(
        default_factory=lambda: collections.deque(maxlen=_MAX_SIGNATURE_HISTORY)
    )
    last_causes: list[Cause] = field(default_factory=list)
    closure_values: dict[str, str] = field(default_factory=dict)
    closure_causes: list[Cause] = field(default_factory=list)
    """The most recent changes in captured values. They apply even when a value repeats."""
    is_compiled: bool = False


class RecompileDetector:
    def __init__(self, on_finding: Callable[[Finding], None]) -> None:
        self._on_finding = on_finding
        self._lock = threading.Lock()
        self._histories: dict[Hashable, _CallHistory] = collections.defaultdict(_CallHistory)

    def record_call(self, call: SlowPathCall) -> None:
        with self._lock:
            kind, causes = _classify_call(call, self._histories[call.function.identity])
        if kind:
            self._on_finding(Finding.from_function(call.function, kind, causes, call.seconds))


def _classify_call(call: SlowPathCall, history: _CallHistory) -> tuple[str | None, list[Cause]]:
    """Return the kind of finding for `call`, or `None`, and its causes. Update `history`."""
    new = call.signature
    if new is None:
        return (RECOMPILE if history.last_causes else FIRST_COMPILE), history.last_causes
    if not history.signatures:
        history.signatures.extend(call.previous_signatures)
        history.is_compiled = any(signature.committed for signature in call.previous_signatures)
    comparisons = [(_list_retrace_causes(old, new), old) for old in reversed(history.signatures)]
    history.signatures.append(new)
    old_closure_values = history.closure_values
    history.closure_values = new.closure_values or old_closure_values
    was_compiled = history.is_compiled
    history.is_compiled = was_compiled or call.has_compiled
    if not comparisons:
        return (FIRST_COMPILE if call.has_compiled else None), []
    causes = min((causes for causes, _ in comparisons), key=len)
    if any(cause.kind in NEW_FUNCTION_CAUSE_KINDS for cause in causes):
        history.closure_causes = (
            _list_closure_causes(old_closure_values, new) or history.closure_causes
        )
        causes = causes + history.closure_causes
    if causes:
        history.last_causes = causes
        # A JAX function may already have been traced for this signature, from another call site.
        retrace_kind = None if call.function.is_jax_function else RETRACE
        return (RECOMPILE if call.has_compiled else retrace_kind), causes
    history.last_causes = []
    matching_signatures = [
        old
        for causes, old in comparisons
        if not causes and old.committed.keys() == new.committed.keys()
    ]
    if call.has_compiled:
        changes = [_list_placement_causes(old, new) for old in matching_signatures]
        if (
            not was_compiled
            or not changes
            or matching_signatures[0].transformations != new.transformations
        ):
            # The function had only been traced, or compiled under another transformation.
            return FIRST_COMPILE, []
        return RECOMPILE, min(filter(None, changes), key=len, default=[_UNKNOWN_CAUSE])
    if not call.is_dispatch or not matching_signatures or not was_compiled:
        return None, []
    if call.fast_path_miss_reason:
        kind = None if call.function.is_jax_function else FAST_PATH_MISS
        return kind, [Cause("fast path", call.fast_path_miss_reason)]
    causes = min(
        (
            _list_changes("array kind", old.array_kinds, new.array_kinds)
            for old in matching_signatures
        ),
        key=len,
    )
    kind = FAST_PATH_MISS if causes and not call.function.is_jax_function else None
    return kind, causes


def _list_retrace_causes(old: CallSignature, new: CallSignature) -> list[Cause]:
    causes = diff_arguments(old.arguments, new.arguments)
    causes += _list_changes("setting", old.settings, new.settings)
    unequal_paths = [
        path
        for path, new_hash in new.static_hashes.items()
        if old.static_hashes.get(path, new_hash) != new_hash
    ]
    for path in filter_innermost_paths(unequal_paths):
        if old.arguments[path] == new.arguments[path]:
            description = (
                f"{format_argument_path(path)} is a new {new.arguments[path]}, "
                "which is not equal to the last"
            )
            causes.append(Cause("no equality", description))
    if old.function_ref() != new.function_ref():
        if not new.is_primitive:
            causes.insert(0, Cause("rebuilt", "the function is built again each time"))
        elif any("jaxpr" in cause.what or "branches" in cause.what for cause in causes):
            causes = [Cause("rebuilt", "the function given to it is built again each time")]
    return causes


def _list_closure_causes(old: dict[str, str], new: CallSignature) -> list[Cause]:
    changes = {cause.what: cause for cause in _list_changes(CLOSED_OVER, old, new.closure_values)}
    return [
        Cause(CLOSED_OVER, format_argument_path(path), changes[path].old, changes[path].new)
        for path in filter_innermost_paths([*changes])
    ]


def _list_placement_causes(old: CallSignature, new: CallSignature) -> list[Cause]:
    causes = _list_changes("committed", old.committed, new.committed)
    if causes:
        causes += _list_changes("array kind", old.array_kinds, new.array_kinds)
    causes += _list_changes("sharding", old.shardings, new.shardings)
    causes += _list_changes("layout", old.layouts, new.layouts)
    if old.jit_options != new.jit_options:
        causes.append(Cause("rebuilt", "its jit is built again with other options"))
    return causes


def _list_changes(kind: str, old: dict[str, str], new: dict[str, str]) -> list[Cause]:
    return [
        Cause(kind, path, old_value, new_value)
        for path, old_value, new_value in diff_mappings(old, new)
        if path in old and path in new
    ]
