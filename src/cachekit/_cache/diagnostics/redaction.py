"""Redacts the values that an object's `repr` omits, such as an API key."""

import collections
import dataclasses
import functools
import re
from typing import Any

from cachekit._cache.keys import compute_digest

_COMPLETE_REPRS = [cls.__repr__ for cls in (tuple, list, dict, frozendict, collections.OrderedDict)]
_MAX_DEPTH = 6


class RedactedValue:
    """Wraps a value, so that only its digest is displayed."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"<hidden #{compute_digest(_format_unredacted(self.value, _MAX_DEPTH))[:12]}>"

    def __hash__(self) -> int:
        return hash(self.value)


class ReprVisibility:
    """Determines which values inside a container appear in its `repr`."""

    def __init__(self, container: object) -> None:
        self._container = container

    def is_field_hidden(self, name: str) -> bool:
        return name in get_non_repr_fields(type(self._container))

    def is_visible(self, value: object) -> bool:
        """Return whether the leaf `value`, at any depth of the container, appears in its `repr`."""
        if self._repr_text is None or value is None or isinstance(value, bool | type):
            return True
        if callable(value) and hasattr(value, "__qualname__"):
            return True  # Only its name is ever displayed.
        return (value if type(value) is str else _format_stable_repr(value)) in self._repr_text

    @functools.cached_property
    def _repr_text(self) -> str | None:
        """The container's `repr`, or `None` if it is known to include each non-hidden field."""
        if _has_complete_repr(type(self._container)):
            return None
        return _format_stable_repr(self._container)


def get_non_repr_fields(cls: type) -> set[str]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name for field in fields if not field.repr}


def _has_complete_repr(cls: Any) -> bool:
    """Return whether the `repr` of `cls` is known to include the `repr` of each non-hidden field.

    This avoids calling `repr` on a large model, which would read all of its arrays.
    """
    method = cls.__repr__
    if any(method is known_method for known_method in _COMPLETE_REPRS):
        return True
    if getattr(method, "__module__", "") == "collections":  # The `repr` of a named tuple.
        return issubclass(cls, tuple)
    if getattr(method, "__module__", "").startswith("equinox."):
        return not hasattr(cls, "__pdoc__")
    code = getattr(getattr(method, "__wrapped__", None), "__code__", None)
    is_generated = code is not None and "__create_fn__" in code.co_qualname
    # A subclass may inherit a generated `repr`, which omits the fields that the subclass adds.
    defining_class = next(base for base in cls.__mro__ if "__repr__" in vars(base))
    return is_generated and defining_class.__dataclass_fields__ is cls.__dataclass_fields__


def _format_stable_repr(value: object) -> str:
    try:
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    except Exception:  # A failing `repr` must not fail the call.
        return ""


def _format_unredacted(value: object, max_depth: int) -> str:
    """Return the text to hash. It includes hidden fields, so that a change to one is detected."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_format_stable_repr, value)))
    children = value if isinstance(value, tuple | list) else ()
    if isinstance(value, dict | frozendict):
        children = [*value.values()]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    text = _format_stable_repr(value)
    child_texts = (
        [_format_unredacted(child, max_depth - 1) for child in children] if max_depth else []
    )
    return ",".join([text, *child_texts])
