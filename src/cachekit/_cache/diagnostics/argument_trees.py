"""Describes the arguments of a call by path, as in `{"data.qpos": "f32[28]"}`."""

import annotationlib
import collections
import contextlib
import dataclasses
import functools
import inspect
import re
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from cachekit import _jax
from cachekit._cache.diagnostics.causes import CONTAINER_SUFFIX, SUBFIELD_SEPARATOR
from cachekit._cache.diagnostics.redaction import RedactedValue, ReprVisibility, get_non_repr_fields
from cachekit._cache.diagnostics.subfields import (
    is_graph_definition,
    list_subfields,
    redact_path_keys,
)

_UNREDACTED_TYPES = (
    RedactedValue,
    type,
    jax.Array,
    jax.core.Tracer,
    jax.core.ShapedArray,
    jax.ShapeDtypeStruct,
)


@dataclasses.dataclass(frozen=True, eq=False)
class StaticArgumentLeaf:
    """Wraps a static value, so that it is a single leaf that is not traced."""

    value: Any


def find_parameters(fun: Callable[..., object]) -> list[inspect.Parameter] | None:
    try:
        signature = inspect.signature(
            _strip_annotations(fun), annotation_format=annotationlib.Format.FORWARDREF
        )
    except TypeError, ValueError, RecursionError:
        return None
    return list(signature.parameters.values())


def _strip_annotations(fun: Any) -> Any:
    """Return a callable with the parameters of `fun`, whose signature evaluates no annotation.

    Every format of `annotationlib` evaluates them, which would resolve a lazy import.
    """
    if isinstance(fun, types.MethodType):
        return types.MethodType(_strip_annotations(fun.__func__), fun.__self__)
    if hasattr(fun, "__signature__") or isinstance(fun, type):
        return fun
    if hasattr(fun, "__wrapped__"):
        return _strip_annotations(fun.__wrapped__)
    if isinstance(fun, functools.partial):
        return functools.partial(_strip_annotations(fun.func), *fun.args, **fun.keywords)
    if isinstance(fun, types.FunctionType):
        return types.FunctionType(
            fun.__code__, {}, None, fun.__defaults__, fun.__closure__, fun.__kwdefaults__
        )
    call = inspect.getattr_static(type(fun), "__call__", None)
    if isinstance(call, types.FunctionType):
        return types.MethodType(_strip_annotations(call), fun)
    return fun


def list_positional_names(parameters: Sequence[inspect.Parameter]) -> list[str]:
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


def bind_argument_names(
    fun: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    names = list_positional_names(find_parameters(fun) or [])
    positional_arguments = {
        names[index] if index < len(names) else f"args[{index}]": value
        for index, value in enumerate(args)
    }
    return {**positional_arguments, **kwargs}


def iter_argument_leaves(arguments: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yield the path and value of each leaf of `arguments`.

    The type and static data of each inner node, and the subfields of each static value, are also
    yielded, as `StaticArgumentLeaf`s.
    """
    for path, value in arguments.items():
        if not _jax.is_tree_node(type(value)):
            yield path, value
            if not isinstance(value, jax.Array | jax.core.Tracer | np.ndarray):
                yield from _iter_subfield_leaves(_unwrap_leaf(value), path, path)
            continue
        yield path + CONTAINER_SUFFIX, StaticArgumentLeaf(type(value))
        yield from _iter_node_leaves(value, path)


def describe_leaves(
    leaves: Iterable[tuple[str, object]], operands: Iterable[object]
) -> tuple[dict[str, str], list[str]]:
    """Return the type or static value of `leaves` by path, and the path of each of `operands`.

    `leaves` is the result of `iter_argument_leaves`.
    """
    descriptions = {}
    paths_by_id = {}
    for path, leaf in leaves:
        if isinstance(leaf, jax.core.Tracer):
            descriptions[path] = format_aval(jax.typeof(leaf))
            paths_by_id[id(leaf)] = path
        else:
            descriptions[path] = format_static_value(leaf)
    return descriptions, [paths_by_id.get(id(operand), "") for operand in operands]


def filter_static_leaves(leaves: Iterable[tuple[str, object]]) -> dict[str, object]:
    return {
        path: leaf
        for path, leaf in leaves
        if SUBFIELD_SEPARATOR not in path and not isinstance(leaf, jax.core.Tracer)
    }


def flatten_one_level(node: Any) -> tuple[Sequence[tuple[Any, Any]], Any]:
    """Return the keyed children of `node`, and its static data. Keys need not be sortable."""
    if type(node) in (dict, frozendict, collections.defaultdict):
        keys = sort_pytree_keys(type(node), list(node))
        return [(jax.tree_util.DictKey(key), node[key]) for key in keys], None
    return jax.tree_util.default_registry.flatten_one_level_with_keys(node)  # type: ignore[return-value]


def sort_pytree_keys(mapping_type: type, keys: Sequence[Any]) -> Sequence[Any]:
    if mapping_type is not collections.OrderedDict:
        with contextlib.suppress(TypeError):
            return sorted(keys)
    return keys


def _unwrap_leaf(leaf: object) -> object:
    return leaf.value if isinstance(leaf, StaticArgumentLeaf) else leaf


def _iter_node_leaves(node: object, path: str) -> Iterator[tuple[str, object]]:
    """Yield the leaves of the pytree `node`, and redact those that its `repr` omits.

    Arrays need no redaction, because only their types are described.
    """
    keyed_children, static_data = flatten_one_level(node)
    children = {path + jax.tree_util.keystr((key,)): child for key, child in keyed_children}
    visibility = ReprVisibility(node)
    hidden_values = [getattr(node, name, None) for name in get_non_repr_fields(type(node))]

    def redact_leaves(
        leaves: Iterable[tuple[str, object]], subtree: object
    ) -> Iterator[tuple[str, object]]:
        is_hidden = any(subtree is value for value in hidden_values)
        is_visible = (lambda _: False) if is_hidden else visibility.is_visible
        for leaf_path, leaf in leaves:
            value = _unwrap_leaf(leaf)
            if not (isinstance(value, _UNREDACTED_TYPES) or is_visible(value)):
                redacted = RedactedValue(value)
                is_static = isinstance(leaf, StaticArgumentLeaf)
                leaf = StaticArgumentLeaf(redacted) if is_static else redacted
            yield redact_path_keys(leaf_path, is_visible, path), leaf

    if is_graph_definition(node):
        yield path, StaticArgumentLeaf(node)
        yield from _iter_subfield_leaves(node, path.removesuffix("._graphdef"), path)
    elif dataclasses.is_dataclass(node):
        for field in dataclasses.fields(node):
            field_path = f"{path}.{field.name}"
            if field_path not in children:
                value = getattr(node, field.name, None)
                subfields = _iter_subfield_leaves(value, field_path, field_path)
                yield from redact_leaves(
                    [(field_path, StaticArgumentLeaf(value)), *subfields], value
                )
    elif static_data is not None and not isinstance(node, dict | tuple):
        static_path = f"{path} (static data)"
        subfields = _iter_subfield_leaves(static_data, path, static_path)
        yield from redact_leaves(
            [(static_path, StaticArgumentLeaf(static_data)), *subfields], static_data
        )
    for child_path, child in children.items():
        yield from redact_leaves(iter_argument_leaves({child_path: child}), child)


def _iter_subfield_leaves(
    value: object, path: str, parent_path: str
) -> Iterator[tuple[str, StaticArgumentLeaf]]:
    """Yield the subfields of `value` under `path`, each tagged with `parent_path`."""
    if not isinstance(value, jax.core.ShapedArray | jax.ShapeDtypeStruct):
        for subfield_path, subfield in list_subfields(value, path):
            yield f"{subfield_path}{SUBFIELD_SEPARATOR}{parent_path})", StaticArgumentLeaf(subfield)


def format_aval(aval: jax.core.ShapedArray) -> str:
    text = aval.str_short(short_dtypes=True).removeprefix("~")
    return f"weak {text}" if getattr(aval, "weak_type", False) else text


def format_static_value(value: object) -> str:
    """Return a short description of `value` that is the same in every process."""
    value = _unwrap_leaf(value)
    if isinstance(value, np.ndarray) and value.size > 4 and not value.dtype.hasobject:
        return f"{value.dtype}{list(value.shape)} #{zlib.crc32(value.tobytes()):08x}"
    if callable(value) and hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    if hasattr(value, "eqns"):
        return "jaxpr"
    try:
        text = repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
    except Exception:  # A failing `repr` must not fail the call.
        text = f"<{type(value).__name__}>"
    text = re.sub(r" at 0x[0-9a-f]+", "", " ".join(text.split()))
    return text if len(text) <= 80 else f"{text[:68]}… #{zlib.crc32(ascii(text).encode()):08x}"
