"""Reads JAX's registry of pytree classes, which has no Python copy since JAX 0.12.2."""

import functools
import gc
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax

from cachekit._jax.private_api import find_private_symbol

is_tree_node = jax.tree_util.is_tree_node
pytree_registry = find_private_symbol("tree_util._registry", None)

type _PytreeFunctions = tuple[Callable[..., object], Callable[..., object]]


def find_pytree_functions(cls: type) -> _PytreeFunctions | None:
    """Return the flatten and unflatten functions of `cls`, or `None` if it is not registered."""
    if not isinstance(cls, Hashable):
        return None
    if pytree_registry is not None:
        entry = pytree_registry.get(cls)
        return entry and (entry.to_iter, entry.from_iter)
    return _find_in_native_registry(cls) if jax.tree_util.is_tree_node(cls) else None


@functools.cache  # A class cannot be registered twice.
def _find_in_native_registry(cls: type) -> _PytreeFunctions | None:
    """Search the GC referents of JAX's native registry for the pytree functions of `cls`.

    The referents list each class twice, followed by its functions or its dataclass field names.
    """
    referents = gc.get_referents(jax.tree_util.default_registry)
    start_indices = [
        index
        for index, (first, second) in enumerate(itertools.pairwise(referents))
        if first is second and _is_class(first)
    ]
    for start, end in itertools.pairwise([*start_indices, len(referents)]):
        if referents[start] is cls:
            members = [member for member in referents[start + 2 : end] if member is not None]
            if all(type(member) is str for member in members):
                return _make_dataclass_functions(cls, members)
            return members[0], members[1]
    return None  # A named tuple is a pytree node without a registry entry.


def _is_class(value: object) -> bool:
    return issubclass(type(value), type)


def _make_dataclass_functions(cls: type, names: Sequence[str]) -> _PytreeFunctions | None:
    """Return the pytree functions of a dataclass whose fields are `names`.

    The meta fields come last. Only flattening an instance reveals how many there are.
    """
    if not names:
        return None
    instance: object = object.__new__(cls)
    for name in names:
        object.__setattr__(instance, name, None)
    children = jax.tree_util.default_registry.flatten_one_level(instance)[0]  # type: ignore[index]
    data_count = len(children)  # type: ignore[arg-type]
    flatten = functools.partial(
        _flatten_dataclass, tuple(names[:data_count]), tuple(names[data_count:])
    )
    unflatten = functools.partial(_unflatten_dataclass, cls, tuple(names))
    return flatten, unflatten


def _flatten_dataclass(
    data_fields: Sequence[str], meta_fields: Sequence[str], value: object
) -> tuple[object, ...]:
    return tuple(
        tuple(getattr(value, name) for name in names) for names in (data_fields, meta_fields)
    )


def _unflatten_dataclass(
    cls: type, names: Sequence[str], meta_values: Iterable[object], data_values: Iterable[object]
) -> object:
    return cls(**dict(zip(names, [*data_values, *meta_values], strict=True)))
