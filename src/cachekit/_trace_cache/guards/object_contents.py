"""Reads and restores the mutable contents of one object, without running any of its own code.

object_state.py reads a state for comparison: it omits caches, sorts sets, and may copy or checksum
native data, so it cannot be written back. `ObjectContents` has the exact children, in order, but
only those that can be written back.
"""

import collections
import contextvars
import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cachekit._trace_cache.guards import object_state, python_readers, state_readers

_HEAP_TYPE_FLAG = 1 << 9
_EMPTY_CONSTRUCTIBLE_TYPES = (
    *(object, types.SimpleNamespace, list, set, dict),
    *(collections.deque, collections.OrderedDict),
)


class ObjectContents(NamedTuple):
    """The items and attributes of an object, which `write_contents` can restore."""

    items: list[Any]
    """For a mapping, its keys followed by its values."""
    attributes: dict[str, object]

    def list_children(self) -> list[object]:
        return [*self.items, *self.attributes.values()]

    def is_same_as(self, other: ObjectContents) -> bool:
        return (
            are_identical(self.items, other.items)
            and list(self.attributes) == list(other.attributes)
            and all(
                map(operator.is_, self.attributes.values(), other.attributes.values(), strict=False)
            )
        )


def are_identical(left: Sequence[object], right: Sequence[object]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right, strict=False))


def read_contents(value: object) -> ObjectContents:
    item_accessor, attribute_accessor = _get_accessors(type(value))  # type: ignore[arg-type]
    attributes = attribute_accessor.read_attributes(value)
    return ObjectContents(item_accessor.read(value) if item_accessor else [], attributes)


def write_contents(value: object, new: ObjectContents) -> None:
    item_accessor, (get_dict, slots) = _get_accessors(type(value))  # type: ignore[arg-type]
    old = read_contents(value)
    if item_accessor and not are_identical(old.items, new.items):
        item_accessor.write(value, new.items)
    for name, slot in slots.items():
        if name in new.attributes:
            slot.__set__(value, new.attributes[name])
        elif name in old.attributes:
            slot.__delete__(value)
    if issubclass(type(value), type):
        for name in old.attributes.keys() - new.attributes.keys():
            type.__delattr__(value, name)
        for name, attribute in new.attributes.items():
            if name not in old.attributes or old.attributes[name] is not attribute:
                type.__setattr__(value, name, attribute)
    elif get_dict:
        entries = {name: child for name, child in new.attributes.items() if name not in slots}
        _set_mapping_entries(dict, get_dict(value), entries)


def can_create_empty(cls: type) -> bool:
    """Return whether `create_empty` and `write_contents` can reproduce an instance of `cls`."""
    native_bases = [
        base
        for base in cls.__mro__
        if not base.__flags__ & _HEAP_TYPE_FLAG or object_state.has_native_state(base)
    ]
    return all(base in _EMPTY_CONSTRUCTIBLE_TYPES for base in native_bases) and not hasattr(
        cls, "__del__"
    )


def create_empty(cls: type, maxlen: int | None = None) -> object:
    base: Any = next(base for base in cls.__mro__ if base in _EMPTY_CONSTRUCTIBLE_TYPES)
    value = base.__new__(cls)
    if base is collections.deque:
        base.__init__(value, (), maxlen)
    return value


class _ItemAccessor(NamedTuple):
    read: Callable[[Any], list[object]]
    write: Callable[[Any, list[object]], None]


def _make_collection_accessor(
    base: Any, extend: Callable[[Any, list[object]], None]
) -> _ItemAccessor:
    def write(value: object, items: list[object]) -> None:
        base.clear(value)
        extend(value, items)

    return _ItemAccessor(lambda value: list(base.__iter__(value)), write)


def _make_mapping_accessor(base: Any) -> _ItemAccessor:
    def write(value: object, items: list[object]) -> None:
        key_count = len(items) // 2
        _set_mapping_entries(
            base, value, dict(zip(items[:key_count], items[key_count:], strict=True))
        )

    return _ItemAccessor(lambda value: [*base.keys(value), *base.values(value)], write)


def _set_mapping_entries(base: Any, mapping: object, entries: Mapping[Any, object]) -> None:
    """Set `mapping` to `entries`. Clear it only to reorder it, as a thread may be reading it."""
    for key in [key for key in base.keys(mapping) if key not in entries]:
        base.__delitem__(mapping, key)
    remaining_keys = list(base.keys(mapping))
    if remaining_keys != list(entries)[: len(remaining_keys)]:
        base.clear(mapping)
    for key, value in entries.items():
        base.__setitem__(mapping, key, value)


def _write_cell(cell: types.CellType, items: list[object]) -> None:
    if items:
        cell.cell_contents = items[0]
    else:
        del cell.cell_contents


def _write_context_variable(variable: contextvars.ContextVar[object], items: list[object]) -> None:
    if items:  # Unsetting the variable would require the token of its first `set`.
        variable.set(items[0])


def _write_partial(value: functools.partial[object], items: list[object]) -> None:
    functools.partial.__setstate__(value, (*items, vars(value)))  # type: ignore[attr-defined]


def _write_defaults(function: types.FunctionType, items: list[Any]) -> None:
    function.__defaults__, function.__kwdefaults__ = items


def _read_state_items(value: object) -> list[object]:
    return list(state_readers.USER_READER(value).items)


_ITEM_ACCESSORS: dict[type, _ItemAccessor] = {
    list: _make_collection_accessor(list, list.extend),
    set: _make_collection_accessor(set, set.update),
    collections.deque: _make_collection_accessor(collections.deque, collections.deque.extend),
    dict: _make_mapping_accessor(dict),
    collections.OrderedDict: _make_mapping_accessor(collections.OrderedDict),
    types.CellType: _ItemAccessor(_read_state_items, _write_cell),
    contextvars.ContextVar: _ItemAccessor(_read_state_items, _write_context_variable),
    types.FunctionType: _ItemAccessor(
        lambda value: [value.__defaults__, value.__kwdefaults__], _write_defaults
    ),
    functools.partial: _ItemAccessor(
        lambda value: [value.func, value.args, value.keywords], _write_partial
    ),
    # The function recomputes the cleared entries.
    python_readers.CACHED_FUNCTION_TYPE: _ItemAccessor(
        _read_state_items, lambda value, _: value.cache_clear()
    ),
}


@functools.lru_cache(maxsize=4096)
def _get_accessors(cls: type) -> tuple[_ItemAccessor | None, object_state.AttributeAccessor]:
    item_accessor = next(
        (_ITEM_ACCESSORS[base] for base in cls.__mro__ if base in _ITEM_ACCESSORS), None
    )
    return item_accessor, object_state.make_attribute_accessor(cls)
