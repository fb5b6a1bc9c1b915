"""Describes captured values, to explain how two functions with the same code differ."""

import collections
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from cachekit._cache.diagnostics import argument_trees
from cachekit._cache.diagnostics.causes import CONTAINER_SUFFIX, format_argument_path
from cachekit._code_origin import CodeOrigin, get_code_origin
from cachekit._trace_cache.guards import bytecode
from cachekit._trace_cache.guards.lazy_imports import peek_target

# This runs on each slow-path call, so the traversal of a large model or library is truncated.
_MAX_CAPTURED_VALUES = 300
# A larger array is not read. It is described by its type and, if it is a JAX array, its identity.
_MAX_DESCRIBED_ELEMENTS = 4096

_FUNCTION_TYPES = types.FunctionType | types.MethodType | functools.partial
_array_descriptions: dict[int, str] = {}
_serial_numbers = itertools.count(1)


def describe_closures(functions: Mapping[str, object]) -> dict[str, str]:
    """Describe each captured value, breadth first. A path starts with a key of `functions`."""
    descriptions: dict[str, str] = {}
    pending = collections.deque(functions.items())
    visited_ids = set()
    while pending and len(descriptions) < _MAX_CAPTURED_VALUES:
        label, function = pending.popleft()
        if id(function) in visited_ids:
            continue
        visited_ids.add(id(function))
        # Attribute access can run arbitrary user code, and an array may have been donated.
        with contextlib.suppress(Exception):
            variables = {
                f"{label}.{name}".lstrip("."): value
                for name, value in _iter_captured_variables(function)
            }
            for path, leaf in itertools.islice(
                argument_trees.iter_argument_leaves(variables), _MAX_CAPTURED_VALUES
            ):
                value = leaf.value if isinstance(leaf, argument_trees.StaticArgumentLeaf) else leaf
                if inner := as_function(value):
                    pending.append((format_argument_path(path), inner))
                if not path.endswith(CONTAINER_SUFFIX):
                    descriptions.setdefault(path, _describe_value(value))
    return descriptions


def as_function(value: object) -> object | None:
    """Return `value` if it is a function, the wrapped function if it is a `jit`, or `None`."""
    if isinstance(value, jax.stages.Wrapped):
        value = getattr(value, "__wrapped__", None)
    return value if isinstance(value, _FUNCTION_TYPES) else None


def _iter_captured_variables(function: object) -> Iterator[tuple[str, object]]:
    if isinstance(function, functools.partial):
        yield from argument_trees.bind_argument_names(
            function.func, function.args, function.keywords
        ).items()
        yield from _iter_captured_variables(function.func)
    elif isinstance(function, types.MethodType):
        yield "self", function.__self__
        yield from _iter_captured_variables(function.__func__)
    elif isinstance(function, types.FunctionType):
        origin = get_code_origin(
            function.__globals__.get("__name__"), function.__code__.co_filename
        )
        if origin != CodeOrigin.USER and hasattr(function, "__wrapped__"):  # Such as `jax.grad`.
            yield from _iter_captured_variables(function.__wrapped__)
        else:
            yield from _iter_function_variables(function, with_globals=origin == CodeOrigin.USER)
    elif inner := getattr(function, "__wrapped__", None):
        yield from _iter_captured_variables(inner)
    elif not isinstance(function, type):
        yield "self", function


def _iter_function_variables(
    function: types.FunctionType, with_globals: bool
) -> Iterator[tuple[str, object]]:
    """Yield the closure variables and defaults of `function`, and optionally its globals.

    The variables of a loop at the top level of a script are globals.
    """
    code = function.__code__
    defaults = function.__defaults__ or ()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name in _list_global_reads(code) if with_globals else ():
        value = peek_target(function.__globals__.get(name, types))
        if not isinstance(value, types.ModuleType | types.LazyImportType | type):
            yield name, value


@functools.lru_cache(maxsize=256)
def _list_global_reads(code: types.CodeType) -> list[str]:
    instructions = (
        instruction
        for nested_code in bytecode.iter_code_objects(code)
        for instruction in bytecode.get_instructions(nested_code)
    )
    return list(
        dict.fromkeys(
            instruction.argval
            for instruction in instructions
            if instruction.opname == "LOAD_GLOBAL"
        )
    )


def _describe_value(value: object) -> str:
    if isinstance(value, jax.core.Tracer):
        return argument_trees.format_aval(jax.typeof(value))
    if isinstance(value, np.ndarray) and value.size > _MAX_DESCRIBED_ELEMENTS:
        return f"{value.dtype}{list(value.shape)}"
    if not isinstance(value, jax.Array):
        return argument_trees.format_static_value(value)
    if id(value) not in _array_descriptions:
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        if is_key or value.size > _MAX_DESCRIBED_ELEMENTS or not value.is_fully_addressable:
            text = f"{argument_trees.format_aval(jax.typeof(value))}, array {next(_serial_numbers)}"
        else:
            elements = np.asarray(value)
            text = (
                str(elements)
                if elements.ndim == 0
                else argument_trees.format_static_value(elements)
            )
        weakref.finalize(value, _array_descriptions.pop, id(value), None)
        _array_descriptions[id(value)] = text
    return _array_descriptions[id(value)]
