"""Describes a call's function, call site and arguments as text, keeping no array alive."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from cachekit import _code_origin, _jax
from cachekit._cache.diagnostics import argument_trees
from cachekit._cache.diagnostics.argument_trees import StaticArgumentLeaf
from cachekit._cache.diagnostics.causes import SUBFIELD_SEPARATOR
from cachekit._cache.diagnostics.redaction import RedactedValue
from cachekit._code_origin import CodeOrigin
from cachekit._jax import instrumentation
from cachekit._tools.watch import closures

# Frames of wrappers that pack the user's arguments before `jax.jit` sees them, with the name of
# the local variable that holds the wrapper.
_WRAPPER_VARIABLE_BY_FRAME = {
    ("equinox._jit", "_call"): "jit_wrapper",
    ("jax._src.pmap", "wrapped"): "infer_params",
    ("cachekit._api.subfunction", "__call__"): "self",
}
_JIT_WRAPPER_MODULES = ("equinox._jit", "equinox._module", "flax.nnx.transforms")
_PYTHON_SCALAR_TYPES = (bool, int, float, complex)


@dataclass(frozen=True)
class WatchedFunction:
    name: str
    call_site: str
    """The line of user code that called it."""
    identity: tuple[object, ...]
    """A key that is equal for functions that are built from the same code."""
    is_jax_function: bool
    """Whether the function is part of JAX, such as `jnp.mean`."""
    jax_name: str
    """The name that JAX's compile events use for the function."""
    library_call_site: str = ""
    """The library line that called it on the user's behalf, or ""."""
    is_user_defined: bool = False


@dataclass
class CallSignature:
    """The cache key that JAX uses for a call, as text. Most `dict` keys are argument paths."""

    function_ref: Callable[[], object]
    """A weak reference to the object that JAX keys its traces on."""
    jit_options: str
    settings: dict[str, str]
    arguments: dict[str, str] = field(default_factory=dict)
    static_hashes: dict[str, int] = field(default_factory=dict)
    """The hashes of the static values, to distinguish those with equal text."""
    array_kinds: dict[str, str] = field(default_factory=dict)
    committed: dict[str, str] = field(default_factory=dict)
    shardings: dict[str, str] = field(default_factory=dict)
    layouts: dict[str, str] = field(default_factory=dict)
    closure_values: dict[str, str] = field(default_factory=dict)
    """The values captured by the function, and by the functions among its arguments."""
    transformations: str = ""
    is_primitive: bool = False
    """Whether the call applies one primitive. JAX makes a function for each set of parameters."""


def describe_call(
    fun: Callable[..., object],
    options: object,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    include_cached_traces: bool,
) -> tuple[WatchedFunction, CallSignature, list[CallSignature]]:
    """Return the function and signature of a call, and the signatures of earlier calls.

    The earlier calls come from JAX's trace cache, and only with `include_cached_traces`.
    """
    packed_arguments = args, kwargs
    frames = _list_frames_to_user_code()
    signature = CallSignature(
        _make_weak_ref(fun),
        instrumentation.format_jit_options(options),
        _format_settings(_jax.get_trace_settings()),
    )
    signature.transformations = instrumentation.get_current_trace_name()
    user_function = fun
    are_scalars_static = False
    for frame in frames:
        frame_key = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if wrapper_variable := _WRAPPER_VARIABLE_BY_FRAME.get(frame_key):
            variables = frame.f_locals
            are_scalars_static = wrapper_variable == "jit_wrapper"
            args = variables["args"]
            kwargs = variables["kwargs"]
            user_function = (
                instrumentation.find_pmap_function(variables)
                if wrapper_variable == "infer_params"
                else variables[wrapper_variable]
            )
            # A subfunction has one jit for each set of static arguments.
            if wrapper_variable == "self":
                signature.function_ref = _make_weak_ref(user_function)
            break
    else:
        static_argnums, static_argnames = instrumentation.get_static_arguments(options)
        static_indices = {index + len(args) if index < 0 else index for index in static_argnums}
        args = [
            StaticArgumentLeaf(value) if index in static_indices else value
            for index, value in enumerate(args)
        ]
        kwargs = _mark_static_arguments(kwargs, static_argnames)
    arguments = argument_trees.bind_argument_names(user_function, args, kwargs)
    if (params := instrumentation.find_eager_primitive_params(fun)) is not None:
        signature.is_primitive = True
        arguments |= {name: StaticArgumentLeaf(value) for name, value in params.items()}
    with contextlib.suppress(Exception):  # JAX is about to raise a better error for a bad pytree.
        function_arguments = _record_arguments(arguments, signature, are_scalars_static)
        # Captured values are needed only if the call may involve a new function object.
        if include_cached_traces or function_arguments or user_function is not fun:
            roots = (
                _get_callback_arguments(frames) if signature.is_primitive else {"": user_function}
            )
            signature.closure_values = closures.describe_closures(roots | function_arguments)
    function = _describe_function(user_function, getattr(fun, "__name__", ""), frames)
    previous_signatures: list[CallSignature] = []
    if not include_cached_traces or function.is_jax_function:
        return function, signature, previous_signatures
    with contextlib.suppress(Exception):  # This reads JAX's private state, and is best-effort.
        for settings, *cached_arguments in instrumentation.iter_cached_traces(fun):
            previous = CallSignature(
                signature.function_ref, signature.jit_options, _format_settings(settings)
            )
            if user_function is fun:
                bound = argument_trees.bind_argument_names(fun, *cached_arguments)
                static_names = {
                    name
                    for name, value in arguments.items()
                    if isinstance(value, StaticArgumentLeaf)
                }
                _record_arguments(
                    _mark_static_arguments(bound, static_names), previous, are_scalars_static=True
                )
            else:
                previous.arguments = _describe_packed_arguments(
                    tuple(cached_arguments), packed_arguments, arguments, signature
                )
            previous_signatures.append(previous)
    return function, signature, previous_signatures


def _mark_static_arguments(
    arguments: Mapping[str, object], static_names: Container[str]
) -> dict[str, object]:
    return {
        name: StaticArgumentLeaf(value) if name in static_names else value
        for name, value in arguments.items()
    }


def _describe_packed_arguments(
    old_packed: object,
    new_packed: object,
    arguments: Mapping[str, object],
    signature: CallSignature,
) -> dict[str, str]:
    """Describe the arguments of an earlier call, keyed by the user's argument paths.

    A wrapper such as `eqx.filter_jit` packs the user's `arguments` before `jax.jit` receives them.
    `old_packed` and `new_packed` are the packed arguments of the earlier call and the current one.
    """
    leaves = list(argument_trees.iter_argument_leaves(arguments))
    paths_by_id = {
        id(leaf.value if isinstance(leaf, RedactedValue) else leaf): path for path, leaf in leaves
    }
    unredacted_ids = {id(leaf) for _, leaf in leaves}
    descriptions = dict(signature.arguments)
    if jax.tree.structure(old_packed) != jax.tree.structure(new_packed):  # type: ignore[operator]
        return descriptions | {"the structure of the arguments": "another"}
    for old_leaf, new_leaf in zip(
        jax.tree.leaves(old_packed), jax.tree.leaves(new_packed), strict=True
    ):
        is_array = isinstance(old_leaf, ShapedArray)
        if is_array or old_leaf != new_leaf:
            text = (
                argument_trees.format_aval(old_leaf)
                if is_array
                else argument_trees.format_static_value(
                    old_leaf if id(new_leaf) in unredacted_ids else RedactedValue(old_leaf)
                )
            )
            if id(new_leaf) in paths_by_id or not is_array:
                descriptions[paths_by_id.get(id(new_leaf), "a static argument")] = text
    return descriptions


def describe_function_by_name(name: str) -> WatchedFunction:
    """Describe a function of which only `name` is known."""
    frames = _list_frames_to_user_code()
    site = _format_call_site(frames)
    return WatchedFunction(name, site, (name, site), False, name, _format_library_call_site(frames))


def list_lowered_signatures(params: object, signature: CallSignature) -> list[CallSignature]:
    """Return a copy of `signature` for each placement that JAX has lowered this trace for."""
    previous_signatures = []
    with contextlib.suppress(Exception):
        for shardings in instrumentation.iter_cached_lowerings(params, list(signature.committed)):
            states = {
                path: "committed" if sharding else "uncommitted"
                for path, sharding in shardings.items()
            }
            sharding_texts = {
                path: text for path, text in signature.shardings.items() if path not in shardings
            }
            sharding_texts |= {
                path: _format_sharding(sharding) for path, sharding in shardings.items() if sharding
            }
            committed = signature.committed | states
            previous_signatures.append(
                dataclasses.replace(signature, committed=committed, shardings=sharding_texts)
            )
    return previous_signatures


def _record_arguments(
    arguments: Mapping[str, object], signature: CallSignature, are_scalars_static: bool
) -> dict[str, object]:
    """Add `arguments` to `signature`, and return the functions among them, by path."""
    functions = {}
    for path, wrapped_leaf in argument_trees.iter_argument_leaves(arguments):
        leaf = wrapped_leaf.value if isinstance(wrapped_leaf, RedactedValue) else wrapped_leaf
        is_scalar = isinstance(leaf, _PYTHON_SCALAR_TYPES) and not isinstance(leaf, np.generic)
        aval = None if is_scalar and are_scalars_static else _find_aval(leaf)
        if aval is None:
            value = (
                wrapped_leaf.value if isinstance(wrapped_leaf, StaticArgumentLeaf) else wrapped_leaf
            )
            signature.arguments[path] = argument_trees.format_static_value(value)
            if not signature.is_primitive and (function := closures.as_function(value)):
                functions[path.partition(SUBFIELD_SEPARATOR)[0]] = function
            with contextlib.suppress(TypeError):
                signature.static_hashes[path] = hash(value)
            continue
        signature.arguments[path] = argument_trees.format_aval(aval)
        if isinstance(leaf, jax.core.Tracer | ShapedArray | jax.ShapeDtypeStruct):
            continue
        is_jax_array = isinstance(leaf, jax.Array)
        if is_jax_array:
            signature.array_kinds[path] = "JAX array"
        else:
            signature.array_kinds[path] = "Python number" if is_scalar else "NumPy array"
        signature.committed[path] = "uncommitted"
        if isinstance(leaf, jax.Array) and leaf.committed:
            signature.committed[path] = "committed"
            signature.shardings[path] = _format_sharding(leaf.sharding)
        if is_jax_array and (layout := getattr(getattr(leaf, "format", None), "layout", None)):
            signature.layouts[path] = f"major to minor {layout.major_to_minor}"
    return functions


def _get_callback_arguments(frames: list[types.FrameType]) -> dict[str, object]:
    """Return the functions that were passed to a function such as `lax.scan`, by `__name__`."""
    frame = _find_public_jax_frame(frames)
    if frame is None:
        return {}
    arguments = inspect.getargvalues(frame)
    functions = (closures.as_function(arguments.locals.get(name)) for name in arguments.args)
    return {getattr(function, "__name__", ""): function for function in functions if function}


def _find_public_jax_frame(frames: list[types.FrameType]) -> types.FrameType | None:
    """Return the outermost frame of a public JAX function."""
    return next(filter(_is_public_jax_frame, reversed(frames[:-1])), None)


def _find_aval(leaf: object) -> ShapedArray | None:
    with contextlib.suppress(TypeError):
        return leaf if isinstance(leaf, ShapedArray) else jax.typeof(leaf)
    return None


def _format_sharding(sharding: Any) -> str:
    if isinstance(sharding, jax.sharding.NamedSharding):
        return f"{sharding.spec} on {dict(sharding.mesh.shape)}"
    return " ".join(sorted(f"{device.platform}:{device.id}" for device in sharding.device_set))


def _format_settings(values: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if name != "axis_env_state"}


def _make_weak_ref(fun: object) -> Callable[[], object]:
    try:
        return weakref.ref(fun)
    except TypeError:
        return lambda: None


def _list_frames_to_user_code() -> list[types.FrameType]:
    """Return the stack, innermost first, up to the first frame in user code.

    If the stack has no user code, stop at the first frame outside JAX.
    """
    frames = []
    frame = inspect.currentframe()
    while frame:
        frames.append(frame)
        file = frame.f_code.co_filename
        # Both tests are needed, because JAX may be a source checkout outside site-packages.
        if _code_origin.is_user_file(file) and _jax.is_user_filename(file):
            return frames[2:]
        frame = frame.f_back
    non_jax_indices = (
        index
        for index, frame in enumerate(frames)
        if _jax.is_user_filename(frame.f_code.co_filename)
    )
    return frames[2 : next(non_jax_indices, len(frames)) + 1]


def _format_call_site(frames: list[types.FrameType]) -> str:
    return f"{frames[-1].f_code.co_filename}:{frames[-1].f_lineno}" if frames else "unknown"


def _describe_function(
    fun: object, jax_name: str, frames: list[types.FrameType]
) -> WatchedFunction:
    layers = list(_iter_wrapper_chain(fun))
    name = getattr(layers[-1], "__name__", type(layers[-1]).__name__)
    qualname = str(getattr(layers[-1], "__qualname__", "")).rpartition("<locals>.")[2]
    name = qualname if qualname.endswith(f".{name}") else name
    codes = [getattr(layer, "__code__", type(layer)) for layer in layers]
    # Equal code objects can come from different files.
    identity: tuple[object, ...] = name, *codes, getattr(codes[-1], "co_filename", "")
    is_jax_function = str(getattr(layers[-1], "__module__", "")).startswith("jax.")
    if is_jax_function:  # Unrelated callers share it, so identify it by its call stack.
        identity = name, *((frame.f_code, frame.f_lasti) for frame in frames)
        public_frame = _find_public_jax_frame(frames)
        name = public_frame.f_code.co_name if public_frame else name
    module = str(getattr(layers[-1], "__module__", ""))
    file = getattr(codes[-1], "co_filename", getattr(sys.modules.get(module), "__file__", None))
    is_user_defined = _code_origin.get_code_origin(module, file) == CodeOrigin.USER
    site = _format_call_site(frames)
    library_site = _format_library_call_site(frames)
    return WatchedFunction(
        name, site, identity, is_jax_function, jax_name, library_site, is_user_defined
    )


def _format_library_call_site(frames: list[types.FrameType]) -> str:
    """Return the innermost library line that is not in a wrapper of `jax.jit`, or ""."""
    for frame in frames[:-1]:
        module = frame.f_globals.get("__name__", "")
        file = frame.f_code.co_filename
        origin = _code_origin.get_code_origin(module, file)
        if origin == CodeOrigin.THIRD_PARTY and not module.startswith(_JIT_WRAPPER_MODULES):
            return f"{file.rpartition('-packages/')[2]}:{frame.f_lineno}"
    return ""


def _is_public_jax_frame(frame: types.FrameType) -> bool:
    """Return whether `frame` runs a public function such as `jnp.mean`, which users recognize."""
    name = frame.f_code.co_name
    modules = (
        sys.modules.get(module_name)
        for module_name in ("jax.numpy", "jax.lax", "jax.random", "jax.nn")
    )
    is_jax_frame = frame.f_globals.get("__name__", "").startswith("jax.")
    return (
        is_jax_frame
        and name[0] != "_"
        and any(name in vars(module) for module in modules if module)
    )


def _iter_wrapper_chain(fun: object) -> Iterator[object]:
    """Yield `fun`, and then each function that it wraps, outermost first."""
    for _ in range(20):
        yield fun
        if isinstance(fun, functools.partial):
            fun = fun.func
        else:
            fun = getattr(fun, "__wrapped__", None) or getattr(fun, "__func__", None)
            if fun is None:
                return
