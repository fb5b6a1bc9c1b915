"""Records which large dataclass instances, such as models, a pytree round trip preserves.

Repeating the flatten and unflatten on each call would cost as much as a physics step. The outcome
cannot change while the instance holds identical attributes, because it has no other inputs: each
attribute is a field that `__init__` takes, and there is no `__post_init__` to compute one.
"""

import dataclasses
import functools
import weakref
from typing import Any

from cachekit._trace_cache.guards.object_contents import ObjectContents

_MIN_FIELD_COUNT = 16

_last_instance_by_class: dict[type, tuple[weakref.ref[object], ObjectContents]] = {}
"""The last preserved instance of each class. An entry is removed when its instance is freed."""


def is_round_trip_cached(value: object, contents: ObjectContents) -> bool:
    if (entry := _last_instance_by_class.get(type(value))) is None:
        return False
    instance_ref, cached_contents = entry
    return instance_ref() is value and cached_contents.is_same_as(contents)


def record_round_trip(value: object, contents: ObjectContents) -> None:
    cls: Any = type(value)
    if (
        len(contents.attributes) >= _MIN_FIELD_COUNT
        and _get_init_field_names(cls) == contents.attributes.keys()
    ):
        _last_instance_by_class[cls] = (
            weakref.ref(value, lambda _: _last_instance_by_class.pop(cls, None)),
            contents,
        )


@functools.lru_cache(maxsize=1024)
def _get_init_field_names(cls: type) -> set[str]:
    """Return the fields that `cls.__init__` takes, or an empty set if `cls` is not cacheable."""
    is_plain = dataclasses.is_dataclass(cls) and not hasattr(cls, "__post_init__")
    if not is_plain or not hasattr(cls, "__weakref__"):
        return set()
    return {field.name for field in dataclasses.fields(cls) if field.init}
