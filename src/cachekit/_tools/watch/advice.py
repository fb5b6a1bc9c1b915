"""Overrides the default fix for a cause when the user cannot apply it, or it would be harmful."""

from dataclasses import dataclass

from cachekit._cache.diagnostics import Cause
from cachekit._tools.watch.signatures import WatchedFunction

CLOSED_OVER = "closed over"
NEW_FUNCTION_CAUSE_KINDS = ("rebuilt", "no equality")

_PLACEMENT_CAUSE_KINDS = ("committed", "sharding", "layout", "array kind", "weak type", "dtype")
_PASS_AS_ARGUMENT_FIX = (
    "Pass what changes as an argument, a static one unless it is a number or an array. "
    "Then define the function and its jit once, outside the loop."
)
_WRAP_IN_JIT_FIX = (
    "The library does that on each call. Call it inside one jit of your own if it allows that, or "
    "use `cachekit run`, which loads a program that was compiled before."
)
_CONSISTENT_PLACEMENT_FIX = (
    "If you pass that value in, pass it the same way each time. If the library makes it, "
    "`cachekit run` keeps both programs for later runs."
)
_OP_BY_OP_FIX = (
    "The library runs its operations one at a time, for each of your arrays. Wrap the step that "
    "calls it in jax.jit."
)
_LIMIT_STATIC_VALUES_FIX = "The function needs a program for each value, so use only a few."


@dataclass(frozen=True)
class _Advised(Cause):
    """A cause with an overridden fix. Pickled findings refer to this class by name."""

    advice: str = ""

    @property
    def fix(self) -> str:
        return self.advice


def override_fixes(causes: list[Cause], function: WatchedFunction) -> list[Cause]:
    fixes = (_find_fix_override(cause, causes, function) for cause in causes)
    return [
        cause if fix is None else _Advised(cause.kind, cause.what, cause.old, cause.new, fix)
        for cause, fix in zip(causes, fixes, strict=True)
    ]


def _find_fix_override(cause: Cause, causes: list[Cause], function: WatchedFunction) -> str | None:
    kinds = {cause.kind for cause in causes}
    is_library_internal = bool(function.library_call_site) and not function.is_user_defined
    if cause.kind in (*NEW_FUNCTION_CAUSE_KINDS, CLOSED_OVER, "fast path"):
        if is_library_internal and kinds & {"rebuilt", "fast path"}:
            return _WRAP_IN_JIT_FIX
        if CLOSED_OVER in kinds:  # The default fix would keep the first captured value forever.
            return _PASS_AS_ARGUMENT_FIX
    if cause.kind == "shape" and function.is_jax_function and function.library_call_site:
        return _OP_BY_OP_FIX
    if cause.kind in _PLACEMENT_CAUSE_KINDS and is_library_internal:
        return _CONSISTENT_PLACEMENT_FIX
    if cause.kind == "static value" and (function.is_jax_function or is_library_internal):
        return _LIMIT_STATIC_VALUES_FIX
    return None
