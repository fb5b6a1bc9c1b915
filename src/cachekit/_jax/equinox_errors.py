"""Recognizes the callbacks of `equinox.error_if`, which run only to raise an error."""

from collections.abc import Sequence
from typing import Any

# `tpu_msg` runs only on a platform where `raises` cannot raise.
_CALLBACK_QUALNAMES = "_error.<locals>.raises", "_error.<locals>.tpu_msg"
_PLACEHOLDER_STACK = (
    '  (Not known, since cachekit skipped the trace. Pass trace="always" to see it.)\n',
)


def find_error_messages(callback: object) -> list[str] | None:
    """Return the error messages of `callback`, or `None` if `error_if` did not create it."""
    function: Any = getattr(callback, "callback_func", None)
    if not _is_error_if_callback(function):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    return list(cells["msgs"].cell_contents) if "msgs" in cells else None


def _is_error_if_callback(function: Any) -> bool:
    module = getattr(function, "__globals__", {}).get("__name__")
    return module == "equinox._errors" and function.__qualname__ in _CALLBACK_QUALNAMES


def get_serializable_cells(function: Any, cells: Sequence[Any]) -> tuple[object, ...]:
    """Return the closure values `cells`, without the stack that an `error_if` callback holds."""
    if not _is_error_if_callback(function):
        return tuple(cells)
    values = dict(zip(function.__code__.co_freevars, cells, strict=True))
    if "stack" in values:
        values["stack"] = _PLACEHOLDER_STACK
    if "msgs" in values:
        values["msgs"] = tuple(values["msgs"])
    return tuple(values.values())
