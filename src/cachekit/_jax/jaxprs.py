"""Reads and rebuilds jaxprs."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.interpreters import partial_eval as pe

from cachekit._code_origin import CodeOrigin, find_package_name, get_code_origin
from cachekit._jax.private_api import find_private_symbol

if TYPE_CHECKING:
    from jax._src.effects import Effect
else:
    Effect = object

_JAX_DIRECTORY = os.path.join(os.path.dirname(jax.__file__), "")
_JAX_SOURCE_DIRECTORY = os.path.join(_JAX_DIRECTORY, "_src", "")

Atom = Var | Literal
DropVar = find_private_symbol("core.DropVar")
jaxprs_in_params = find_private_symbol("core.jaxprs_in_params")
NamedAxisEffect = find_private_symbol("core.NamedAxisEffect")
InternalMutableArrayEffect = find_private_symbol("core.InternalMutableArrayEffect")
JaxprInputEffect = find_private_symbol("effects.JaxprInputEffect")
ErrorEffect = find_private_symbol("checkify.ErrorEffect")
CALLBACK_EFFECTS = {
    path.rpartition(".")[2]: find_private_symbol(path)
    for path in (
        "debugging.debug_effect",
        "debugging.ordered_debug_effect",
        "callback._IOEffect",
        "callback._OrderedIOEffect",
    )
}
UNSPECIFIED = find_private_symbol("sharding_impls.UNSPECIFIED")
abstract_token = find_private_symbol("core.abstract_token")
physical_aval = find_private_symbol("core.physical_aval")
_check_vma = find_private_symbol("config._check_vma")
add_leading_axis = find_private_symbol("core.unmapped_leading_aval")
positional_effects = find_private_symbol("core.positional_effects")
_ordered_effects = find_private_symbol("effects.ordered_effects")
_weakref_lru_cache = find_private_symbol("util.weakref_lru_cache")
_register_cache = find_private_symbol("util.register_cache(cache, for_what)")
_registered_caches: list[object] = []  # JAX holds only weak references to them.
_convert_constvars_jaxpr = find_private_symbol("interpreters.partial_eval.convert_constvars_jaxpr")
_lower_jaxpr2 = find_private_symbol("interpreters.partial_eval.lower_jaxpr2")
Trace = find_private_symbol("core.Trace")
SourceInfo = find_private_symbol("source_info_util.SourceInfo")
new_source_info = find_private_symbol("source_info_util.new_source_info")
_new_jaxpr_eqn = find_private_symbol("core.new_jaxpr_eqn")
_user_frame = find_private_symbol("source_info_util.user_frame")
is_user_filename = find_private_symbol("source_info_util.is_user_filename")
api_boundary = find_private_symbol("traceback_util.api_boundary", None) or (
    lambda function: function
)
for _module in ("source_info_util", "traceback_util"):  # Mark cachekit's frames as internal.
    if _exclude := find_private_symbol(f"{_module}.register_exclusion"):
        _exclude(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def memoize[F: Callable[..., object]](function: F) -> F:
    """Cache the results of `function` for as long as its first argument, a jaxpr, is alive."""
    return _weakref_lru_cache(function) if _weakref_lru_cache else function


def register_weak_cache_key_type(cls: type) -> None:
    """Make JAX's caches reference a parameter of class `cls` weakly, as they do a jaxpr."""
    (find_private_symbol("util.weakref_cache_key_types", None) or set()).add(cls)


def register_clear_caches_callback(callback: Callable[[], object]) -> None:
    """Make `jax.clear_caches()` also call `callback`."""
    cache = type("Cache", (), {"cache_clear": staticmethod(callback)})()
    _registered_caches.append(cache)
    if _register_cache:
        _register_cache(cache, "cachekit")


def filter_variables(atoms: Iterable[object]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def close_jaxpr(jaxpr: Jaxpr, values: Sequence[object] = ()) -> Jaxpr:
    """Return `jaxpr`, with each leading input whose value is not `None` as a constant."""
    consts_by_index = {i: value for i, value in enumerate(values) if value is not None}
    if consts_by_index:
        jaxpr = replace_jaxpr(
            jaxpr,
            constvars=[jaxpr.invars[i] for i in consts_by_index],
            invars=[var for i, var in enumerate(jaxpr.invars) if i not in consts_by_index],
        )
    return jaxpr.with_consts(list(consts_by_index.values()))


def open_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """Return a jaxpr that takes the constants of `jaxpr` as its leading inputs."""
    return _convert_constvars_jaxpr(jaxpr)


def replace_jaxpr(jaxpr: Jaxpr, **fields: object) -> Jaxpr:
    """Return a copy of the open `jaxpr` with `fields` replaced and no argument names."""
    return jaxpr.replace(debug_info=jaxpr.debug_info.with_unknown_names(), **fields)


def make_jaxpr_from_equations(
    eqns: Sequence[JaxprEqn],
    inputs: Sequence[Var],
    outputs: Sequence[Atom],
    source: Jaxpr,
    consts: Mapping[Var, object] | None = None,
) -> Jaxpr:
    """Return a jaxpr of `eqns`, which belong to `source` and have no effects."""
    debug_info = source.debug_info.with_unknown_names()
    consts = consts or {}
    values = [*consts.values()]
    return Jaxpr([*consts], inputs, outputs, eqns, frozenset(), debug_info, consts=values)


def make_equation(
    primitive: Primitive,
    operands: Sequence[Atom],
    results: Sequence[Var],
    params: dict[str, object],
    template: JaxprEqn | None,
) -> JaxprEqn:
    """Return an equation with no effects, and with the source info and context of `template`."""
    source_info_and_context = (template.source_info, template.ctx) if template else ()
    return _new_jaxpr_eqn(
        [*operands], [*results], primitive, params, frozenset(), *source_info_and_context
    )


def trace_on_mesh(function: Callable[..., object], avals: Sequence[Any], mesh_aval: Any) -> Jaxpr:
    """Trace `function` on `avals`, as if in the code that defines a value of type `mesh_aval`."""
    is_varying = bool(mesh_aval.manual_axis_type.varying)
    with jax.sharding.use_abstract_mesh(mesh_aval.sharding.mesh), _check_vma(is_varying):
        return jax.make_jaxpr(function)(*avals)


def is_transposed(eqn: JaxprEqn) -> bool:
    """Return whether a backward pass created `eqn`."""
    return any(
        type(scope).__name__ == "Transform" and scope.name == "transpose"
        for scope in eqn.source_info.name_stack.stack
    )


def prepend_jit_operands(eqn: JaxprEqn, jaxpr: Jaxpr, operands: Sequence[Var]) -> JaxprEqn:
    """Return the `jit` equation `eqn` as a call of `jaxpr`, with `operands` prepended."""
    defaults = {"in_shardings": UNSPECIFIED, "in_layouts": None, "donated_invars": False}
    params = {name: (value,) * len(operands) + eqn.params[name] for name, value in defaults.items()}
    return eqn.replace(
        invars=[*operands, *eqn.invars], params={**eqn.params, **params, "jaxpr": jaxpr}
    )


def remove_dead_code(
    jaxpr: Jaxpr, used_outputs: Sequence[bool], *, keep_inputs: bool = False
) -> tuple[Jaxpr, list[bool]]:
    """Apply DCE to `jaxpr`. Return the result, and a mask of the inputs that remain."""
    const_count = len(jaxpr.consts)
    instantiate = [False] * const_count + [keep_inputs] * len(jaxpr.in_avals)
    pruned_jaxpr, used_inputs = pe.dce_jaxpr(open_jaxpr(jaxpr), list(used_outputs), instantiate)
    used_consts = list(itertools.compress(jaxpr.consts, used_inputs))
    return close_jaxpr(pruned_jaxpr, used_consts), list(used_inputs[const_count:])


def lower_hijax(jaxpr: Jaxpr) -> Jaxpr:
    return _lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def is_jax_numpy_hijax_operation(value: object) -> bool:
    """Return whether the parameter `value` is a hijax operation of `jax.numpy`, like `nonzero`."""
    return type(value).__module__ == "jax._src.numpy.hijax" and hasattr(value, "params")


def has_callback_effects(effects: Iterable[Effect]) -> bool:
    return any(effect in CALLBACK_EFFECTS.values() for effect in effects)


def list_ordered_effects(effects: Iterable[Effect]) -> list[Effect]:
    return sorted(_ordered_effects.filter_in(effects), key=str)


def get_primitive(eqn: JaxprEqn) -> Primitive:
    """Return the primitive of `eqn`, without the wrapper that JAX adds in a backward pass."""
    return getattr(eqn.primitive, "prim", eqn.primitive)


def get_primitive_name(eqn: JaxprEqn) -> str:
    return get_primitive(eqn).name


def iter_equations(jaxpr: Jaxpr, opaque_primitive: Primitive | None = None) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr` recursively, visiting a shared sub-jaxpr once.

    The sub-jaxprs of `opaque_primitive` are skipped.
    """
    jaxprs = [jaxpr]
    visited_ids = set()
    for current in jaxprs:
        if id(current) not in visited_ids:
            visited_ids.add(id(current))
            for eqn in current.eqns:
                yield eqn
                if get_primitive(eqn) is not opaque_primitive:
                    jaxprs += jaxprs_in_params(eqn.params)


def get_equation_context_values(context: Any) -> tuple[object, ...]:
    """Return the settings that were active when the equation with this `context` was traced."""
    names = [name for name in type(context).__slots__ if name != "__weakref__"]
    return tuple(getattr(context, name, None) for name in names)


def is_jax_library_jaxpr(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` is the trace of a JAX function, such as `jnp.where`, alone.

    `is_user_filename` cannot tell, since libraries such as Flax register their files as internal.
    """
    filename = jaxpr.debug_info.func_filename or ""
    return filename.startswith(_JAX_SOURCE_DIRECTORY) and not _calls_non_jax_code(jaxpr)


@memoize
def _calls_non_jax_code(jaxpr: Jaxpr) -> bool:
    """Return whether the function of `jaxpr` called other code, as `partial(jax.jvp, f)` does."""
    location = jaxpr.debug_info.func_filename, jaxpr.debug_info.func_lineno
    for eqn in iter_equations(jaxpr):
        is_jit = get_primitive_name(eqn) == "jit"
        if is_jit and _is_non_jax_file(eqn.params["jaxpr"].debug_info.func_filename):
            return True
        has_non_jax_callee = False
        for code in list_traceback_code_objects(eqn):
            if (code.co_filename, code.co_firstlineno) == location:
                if has_non_jax_callee:
                    return True
                break
            if code.co_name.startswith("trace_to_jaxpr") and not has_non_jax_callee:
                break  # The outer frames may be those of an earlier call, whose trace JAX cached.
            has_non_jax_callee = has_non_jax_callee or _is_non_jax_file(code.co_filename)
    return False


def _is_non_jax_file(filename: str | None) -> bool:
    """Return whether `filename` is user code or a library other than JAX and its dependencies."""
    if not filename or filename.startswith(_JAX_DIRECTORY):
        return False
    return find_package_name(filename) is not None


def is_single_jax_operation(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` traces a JAX library function that cannot contain user code."""
    return is_jax_library_jaxpr(jaxpr) and not _has_control_flow(jaxpr)


@memoize
def _has_control_flow(jaxpr: Jaxpr) -> bool:
    names = map(get_primitive_name, iter_equations(jaxpr))
    return any(name in ("scan", "while", "cond", "shard_map") for name in names)


def get_argument_names(jaxpr: Jaxpr) -> Sequence[str]:
    """Return the name of each input of `jaxpr`. An unknown name is empty."""
    return jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))


def get_function_and_file_name(jaxpr: Jaxpr) -> tuple[str, str]:
    """Return the name of the traced function and its file's basename, which edits seldom change.

    For a JAX wrapper, as under `pmap` or in an eager `scan`, describe the wrapped function.
    """
    filename = jaxpr.debug_info.func_filename or ""
    if not is_user_filename(filename):
        for eqn in iter_equations(jaxpr):
            stack = list_traceback_code_objects(eqn)
            callees = itertools.takewhile(lambda code: code.co_filename != filename, stack)
            if user_callees := [code for code in callees if is_user_filename(code.co_filename)]:
                outermost = user_callees[-1]
                return outermost.co_name, os.path.basename(outermost.co_filename)
    return jaxpr.debug_info.func_name, os.path.basename(filename)


def describe_function_location(jaxpr: Jaxpr) -> str:
    return " in ".join(get_function_and_file_name(jaxpr))


def is_jax_primitive(primitive: Primitive) -> bool:
    """Return whether JAX defines `primitive`, so that the JAX version determines its lowering."""
    if primitive not in _jax_primitives:
        _jax_primitives.update(_collect_primitive_locations("jax._src.", len(sys.modules)))
    return primitive in _jax_primitives


_jax_primitives: set[Primitive] = set()


def get_primitive_locations() -> dict[Primitive, tuple[str, str]]:
    """Return the module name and variable name of each primitive that user code does not define."""
    return _collect_primitive_locations("", len(sys.modules))


@functools.lru_cache(maxsize=2)
def _collect_primitive_locations(
    prefix: str, _module_count: int
) -> dict[Primitive, tuple[str, str]]:
    """Search the modules whose names start with `prefix`. `_module_count` keys the cache."""
    locations: dict[Primitive, tuple[str, str]] = {}
    for module_name, module in sorted(sys.modules.copy().items()):
        if module_name.startswith(prefix) and type(module) is ModuleType:
            variables = vars(module).copy()
            if get_code_origin(module_name, variables.get("__file__")) != CodeOrigin.USER:
                locations |= {
                    value: (module_name, variable_name)
                    for variable_name, value in variables.items()
                    if issubclass(type(value), Primitive)
                }
    return locations


def find_user_frame(eqn: JaxprEqn) -> Any:
    return _user_frame(eqn.source_info.traceback)


def iter_traceback_frames(eqn: JaxprEqn) -> Iterator[tuple[CodeType, int]]:
    """Yield the code and instruction offset of each frame that traced `eqn`, outermost first."""
    traceback = eqn.source_info.traceback
    return zip(*map(reversed, traceback.raw_frames() if traceback else ()), strict=True)


def list_traceback_code_objects(eqn: JaxprEqn) -> Sequence[CodeType]:
    """Return the code of each frame that traced `eqn`, innermost first."""
    traceback = eqn.source_info.traceback
    return traceback.raw_frames()[0] if traceback else ()


def get_prng_impl(key_dtype: Any) -> object:
    return key_dtype._impl
