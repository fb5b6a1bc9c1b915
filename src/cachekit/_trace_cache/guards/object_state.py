"""The comparable state of one object: its class, `__dict__`, slots and native data.

Attributes are read through the descriptors directly, so no user-defined `__getattr__`, property or
`__getstate__` can raise or hide state. state_readers.py registers handlers for the common native
types. Any other native type is read through `__reduce_ex__`, as `copy` does, and its state is
opaque if that raises.
"""

import functools
import operator
import struct
import threading
import types
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

MAX_OBJECTS = 200_000
"""Above this object count, tracing again is faster than checking the objects."""

MAPPING = "mapping"
"""The `plain_data` of a state whose items are the keys of a mapping, followed by its values."""

_PLAIN_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
)
# Instances of these types are equivalent only if they are identical.
_IDENTITY_COMPARED_TYPES = (
    *(type, types.ModuleType, types.FunctionType, types.CodeType),
    *(jax.Array, jax.core.Tracer),
)
_MANAGED_DICT_FLAG = 1 << 4
_POINTER_SIZE = struct.calcsize("P")


type SlotDescriptors = dict[str, types.MemberDescriptorType]
type DictGetter = Callable[[Any], dict[str, object]]


class UncacheableTraceError(Exception):
    """The trace cannot be stored or reused. The message is the reason."""


@dataclass(slots=True)
class ObjectState:
    """The shallow state of an object: its own data, and references to its children."""

    plain_data: object = ()
    """Data that is compared with `==` and has the same repr in every process."""
    items: Sequence[Any] = ()
    """The unnamed children, such as the elements of a list."""
    attributes: dict[str, Any] = field(default_factory=dict)
    cls: type = object
    has_copied_items: bool = False
    """Whether each read creates new items, so they must be compared by value."""
    opaque_description: str = ""
    """A description of the object if part of its state cannot be read, or else ""."""
    process_local_description: str = ""
    """A description of the object if its state is comparable only within a process, or else ""."""

    def list_children(self) -> list[object]:
        return [self.cls, *self.items, *self.attributes.values()]

    def to_dict(self) -> dict[tuple[str, Any], Any]:
        """Return the whole state, keyed by the category and the name or index of each child."""
        items: Any = ((("index", index), item) for index, item in enumerate(self.items))
        if self.plain_data == MAPPING:
            keys = (("key", key) if is_plain_data(key) else ("id", id(key)) for key in self.items)
            items = zip(keys, self.items[len(self.items) // 2 :], strict=False)
        attributes = {("attribute", name): value for name, value in self.attributes.items()}
        return {
            ("plain data", ""): repr(self.plain_data),
            ("class", ""): self.cls,
            **dict(items),
            **attributes,
        }

    def has_same_structure(self, other: ObjectState) -> bool:
        return (
            self.plain_data == other.plain_data
            and len(self.items) == len(other.items)
            and list(self.attributes) == list(other.attributes)
        )

    def is_same_as(self, other: ObjectState) -> bool:
        """Return whether `other` has the same children. Their own states are not compared."""
        if not self.has_same_structure(other):
            return False
        left = self.list_children()
        right = other.list_children()
        if all(map(operator.is_, left, right, strict=False)):
            return True
        return all(map(is_same_value, left, right, strict=False))


type ReadStateFunction = Callable[[Any], ObjectState]
"""Reads the state of an object of a type for which the function is registered."""


class TypeHandler(NamedTuple):
    """Specifies how to read the state that a type has in addition to its attributes."""

    read: ReadStateFunction
    ignored: Container[str] | None = ()
    """The redundant attributes, such as caches. `None` ignores all attributes."""
    covers_subclasses: bool = False
    """Whether the handler also applies to a subclass that adds native state."""


_ATTRIBUTES_ONLY_HANDLER = TypeHandler(lambda _: ObjectState())


class AttributeAccessor(NamedTuple):
    """The `__dict__` getter and the slots of one class."""

    get_dict: DictGetter | None
    slots: SlotDescriptors

    def read_attributes(self, value: object) -> dict[str, object]:
        namespace = self.get_dict(value) if self.get_dict else {}
        if type(namespace) is dict:
            attributes = namespace.copy()
        else:  # This bypasses the methods of a subclass of `dict`.
            is_dict = isinstance(namespace, dict)
            attributes = dict(dict.items(namespace) if is_dict else namespace.items())
        for name, slot in self.slots.items():
            try:  # noqa: SIM105, since this is on the path of every call.
                attributes[name] = slot.__get__(value)
            except AttributeError:  # The slot is unset.
                pass
        return attributes


class StateReader:
    """Reads the `ObjectState` of any object, using a table of type handlers."""

    def __init__(self, handlers: Mapping[Any, TypeHandler], default_handler: TypeHandler) -> None:
        """Create a reader that uses `default_handler` for native types that `handlers` lacks.

        A key of `handlers` is a class, or the full name of a class that cachekit does not import.
        """
        self._handlers = handlers
        self._default_handler = default_handler
        self._get_type_accessors = functools.lru_cache(maxsize=4096)(self._resolve_type_accessors)

    def __call__(self, value: object) -> ObjectState:
        """Return the state of `value`. If reading raises, return an opaque state."""
        cls: Any = type(value)
        try:
            (read, ignored, _), accessor = self._get_type_accessors(cls)
            attributes = {}
            # Read the attributes first, since accessing `__dict__` may create it.
            if ignored is not None:
                pairs = accessor.read_attributes(value).items()
                attributes = {name: child for name, child in pairs if name not in ignored}
            state = read(value)
            state.attributes |= attributes
        except Exception:  # Each native type raises its own exception type.
            state = ObjectState(
                opaque_description=f"a {get_qualname(cls)}, whose state cannot be read"
            )
        state.cls = cls
        return state

    def get_attribute_accessor(self, cls: type) -> AttributeAccessor:
        """Return the accessor of `cls`. Raise `LookupError` if its instances have other state."""
        handler, accessor = self._get_type_accessors(cls)
        if handler is not _ATTRIBUTES_ONLY_HANDLER:
            raise LookupError(cls)
        return accessor

    def are_equivalent(self, left: object, right: object) -> bool:
        """Return whether `left` and `right` have the same deep state, even where `==` omits it."""
        pairs = [(left, right)]
        seen = {}
        while pairs:
            left, right = pairs.pop()
            if is_same_value(left, right) or (id(left), id(right)) in seen:
                continue
            if (
                type(left) is not type(right)
                or is_plain_data(left)
                or issubclass(type(left), _IDENTITY_COMPARED_TYPES)
            ):
                return False
            seen[id(left), id(right)] = left, right
            left_state = self(left)
            right_state = self(right)
            if (
                left_state.opaque_description
                or len(seen) > MAX_OBJECTS
                or not left_state.has_same_structure(right_state)
            ):
                return False
            pairs += zip(left_state.list_children(), right_state.list_children(), strict=True)
        return True

    def _resolve_type_accessors(self, cls: type) -> tuple[TypeHandler, AttributeAccessor]:
        handler = None
        for base, candidate in self._handlers.items():
            if candidate.covers_subclasses and issubclass(cls, base):
                handler = candidate
                break
        for base in cls.__mro__:
            full_name = f"{base.__module__}.{get_qualname(base)}"
            registered = self._handlers.get(base) or self._handlers.get(full_name)
            handler = handler or registered
            if handler is None and has_native_state(base):
                handler = self._default_handler
        return handler or _ATTRIBUTES_ONLY_HANDLER, make_attribute_accessor(cls)


def make_attribute_accessor(cls: type) -> AttributeAccessor:
    """Return the accessor for instances of `cls`. The slots of a base class come first."""
    slots = {}
    for depth, base in reversed(list(enumerate(cls.__mro__))):
        for name, slot in _get_slot_descriptors(base).items():
            # The name of a shadowed slot gets one prime for each class that shadows it.
            shadow_count = sum(name in vars(subclass) for subclass in cls.__mro__[:depth])
            slots[name + "'" * shadow_count] = slot
    return AttributeAccessor(find_dict_getter(cls), slots)


def find_dict_getter(cls: type) -> DictGetter | None:
    """Return a getter for the `__dict__` of instances of `cls`, or `None` if they have none.

    Raise `TypeError` if `cls` replaces the `__dict__` descriptor, so that it is inaccessible.
    """
    if issubclass(cls, threading.local):  # It has one dictionary per thread.
        return lambda value: threading.local.__getattribute__(value, "__dict__")
    descriptors = [vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)]
    for descriptor in descriptors:
        if type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return descriptor.__get__
    if descriptors and cls.__dictoffset__:
        raise TypeError(f"{get_qualname(cls)} replaces the __dict__ descriptor.")
    return None


def _get_slot_descriptors(cls: type) -> SlotDescriptors:
    members = vars(cls).items() if "__slots__" in vars(cls) else ()
    return {
        name: member
        for name, member in members
        if type(member) is types.MemberDescriptorType and member.__objclass__ is cls
    }


def has_native_state(cls: type) -> bool:
    """Return whether a `cls` instance is larger than its base, slots and `__dict__` require."""
    base = cls.__base__
    if base is None:
        return False
    pointer_count = len(_get_slot_descriptors(cls))
    pointer_count += cls.__dictoffset__ != 0 and base.__dictoffset__ == 0 and _has_inline_dict(cls)
    pointer_count += cls.__weakrefoffset__ > 0 and base.__weakrefoffset__ == 0
    expected_size = base.__basicsize__ + pointer_count * _POINTER_SIZE
    return cls.__basicsize__ > expected_size or cls.__itemsize__ != base.__itemsize__


def _has_inline_dict(cls: type) -> bool:
    """Return whether the `__dict__` pointer is in the instance, and not managed by CPython."""
    return not cls.__flags__ & _MANAGED_DICT_FLAG


def get_qualname(cls: type) -> str:
    return type.__dict__["__qualname__"].__get__(cls)


def is_plain_data(value: Any) -> bool:
    """Return whether `format_plain_data` fully describes `value`, so its identity is irrelevant."""
    try:
        cls = type(value)
        return cls in _PLAIN_TYPES or (cls is tuple and _PLAIN_TYPES.issuperset(map(type, value)))
    except TypeError:  # The class is unhashable.
        return False


def format_plain_data(value: Any) -> str:
    cls = type(value)
    if cls is tuple:
        return f"({','.join(map(format_plain_data, value))})"
    if (cls is float or cls is complex) and value != value:  # The repr of a NaN omits its sign.
        return repr(value) + struct.pack("dd", value.real, value.imag).hex()
    return hex(value) if cls is int and value.bit_length() > 64 else ascii(value)


def is_same_value(left: object, right: object) -> bool:
    return left is right or (
        is_plain_data(left)
        and is_plain_data(right)
        and format_plain_data(left) == format_plain_data(right)
    )
