"""Decomposes a static value into subfields, so that a cause can name the field that changed."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachekit._cache.diagnostics.redaction import RedactedValue, ReprVisibility

_MAX_SUBFIELDS = 2000
_MAX_DEPTH = 6
_STRING_KEY_PATTERN = re.compile(r"""\[(['"])(.*?)\1\]""")

type SubfieldIterator = Iterator[tuple[str, object]]


def list_subfields(value: object, path: str) -> list[tuple[str, object]]:
    """List the innermost subfields of `value` by path. A value that is displayed whole has none."""
    with contextlib.suppress(Exception):  # Inspecting a user-defined object can raise anything.
        subfields = _iter_innermost_subfields(value, path, _MAX_DEPTH)
        return [
            (subfield_path, subfield)
            for subfield_path, subfield in itertools.islice(subfields, _MAX_SUBFIELDS)
            if subfield is not value
        ]
    return []


def is_graph_definition(value: object) -> bool:
    return type(value).__name__ == "GraphDef" and type(value).__module__.startswith("flax.")


def _iter_innermost_subfields(value: object, path: str, max_depth: int) -> SubfieldIterator:
    children = list(_iter_direct_subfields(value, path)) if max_depth else []
    if not children:
        yield path, value
    visibility = ReprVisibility(value)
    for child_path, child in children:
        if visibility.is_field_hidden(child_path.removeprefix(f"{path}.")):
            yield child_path, RedactedValue(child)
        else:
            subfields = _iter_innermost_subfields(child, child_path, max_depth - 1)
            yield from _redact_subfields(subfields, visibility, path)


def _redact_subfields(
    subfields: Iterable[tuple[str, object]], visibility: ReprVisibility, container_path: str
) -> SubfieldIterator:
    """Redact each value and key in `subfields` that the `repr` of their container omits."""
    for path, value in subfields:
        if not (isinstance(value, RedactedValue) or visibility.is_visible(value)):
            value = RedactedValue(value)
        yield redact_path_keys(path, visibility.is_visible, container_path), value


def redact_path_keys(path: str, is_visible: Callable[[str], bool], prefix: str) -> str:
    """Redact the string keys after `prefix` in `path`, because a dictionary key may be a secret."""

    def redact_key(match: re.Match[str]) -> str:
        key = match[2]
        return match[0] if is_visible(key) else f"[{RedactedValue(key)!r}]"

    return path[: len(prefix)] + _STRING_KEY_PATTERN.sub(redact_key, path[len(prefix) :])


def _iter_direct_subfields(value: Any, path: str) -> SubfieldIterator:
    if isinstance(value, type | RedactedValue):
        return
    if is_graph_definition(value):
        yield from _iter_static_attributes(iter(value.nodes), iter(value.attributes), path)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.compare:
                yield f"{path}.{field.name}", getattr(value, field.name, None)
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        for name, item in zip(value._fields, value, strict=True):
            yield f"{path}.{name}", item
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield f"{path}[{key!r}]", item
    elif isinstance(value, tuple | list):
        yield from _iter_sequence_subfields(value, path)
    elif type(value).__eq__ is not object.__eq__ and not callable(value):
        for name, item in getattr(value, "__dict__", {}).items():
            if not name.startswith("_"):
                yield f"{path}.{name}", item


def _iter_sequence_subfields(sequence: Sequence[Any], path: str) -> SubfieldIterator:
    if all(map(_is_name_value_pair, sequence)):
        for name, item in sequence:
            yield f"{path}.{name}", item
    elif _has_trailing_names_and_values(sequence):
        for name, item in zip(*sequence[-2:], strict=True):
            if not name.startswith("_pytree__"):
                yield f"{path}.{name}", item
    elif len(sequence) > 8 or not all(type(item) in (bool, int, float, str) for item in sequence):
        # One item of a node's static data often holds its attributes as (name, value) pairs.
        for index, item in enumerate(sequence):
            has_named_items = type(item) is tuple and item and all(map(_is_name_value_pair, item))
            yield path if has_named_items else f"{path}[{index}]", item


def _is_name_value_pair(item: object) -> bool:
    return type(item) is tuple and len(item) == 2 and type(item[0]) is str


def _has_trailing_names_and_values(value: Sequence[Any]) -> bool:
    """Return whether `value` ends with attribute names and their values, like NNX's static data."""
    if len(value) < 2 or {type(value[-2]), type(value[-1])} != {tuple}:
        return False
    return len(value[-2]) == len(value[-1]) and "_pytree__nodes" in value[-2]


def _iter_static_attributes(
    nodes: Iterator[Any], attributes: Iterator[Any], path: str
) -> SubfieldIterator:
    """Yield the static attributes of an NNX graph, given `nodes` and `attributes` in pre-order."""
    for _ in range(getattr(next(nodes), "num_attributes", 0)):
        key, attribute = next(attributes)
        attribute_path = f"{path}.{key}" if isinstance(key, str) else f"{path}[{key}]"
        if type(attribute).__name__ == "NodeAttr":
            yield from _iter_static_attributes(nodes, attributes, attribute_path)
        elif type(attribute).__name__ == "Static" and not str(key).startswith("_pytree__"):
            yield attribute_path, attribute.value
