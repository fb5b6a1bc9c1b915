"""Lists every JAX name that cachekit patches, with its reason and its expected signature.

No other module assigns to a JAX name. Code adds an *interceptor* to a patch point. It is called as
`interceptor(call_next, *args, **kwargs)`, and calls `call_next` to run the next interceptor or
JAX's function. A name is patched while it has an interceptor, and is restored afterwards. Call
`find_patch_incompatibility` first: a name that a JAX release has moved or changed must not be
patched.
"""

import functools
import gc
import inspect
import pkgutil
import threading
from collections.abc import Callable
from typing import Any

import jax

type Interceptor = Callable[..., Any]
type RemoveInterceptor = Callable[[], None]

ALL_PATCH_POINTS: list[PatchPoint] = []
_lock = threading.RLock()


class PatchPoint:
    """A JAX function that interceptors can wrap.

    Args:
        path: The dotted name, relative to `jax._src` unless it starts with "jax".
        parameters: The expected leading parameter names, separated by spaces. Names after a `*`
            are further parameters that an interceptor reads, and may be in any position.
        reason: Why cachekit patches the function.
    """

    def __init__(self, path: str, parameters: str, reason: str) -> None:
        self.path = path if path.startswith("jax") else f"jax._src.{path}"
        self.reason = reason
        leading_parameters, _, other_parameters = parameters.partition("*")
        self._leading_parameters = leading_parameters.split()
        self._other_parameters = other_parameters.split()
        self._interceptors: list[tuple[int, Interceptor]] = []
        self._original: Any = None
        self._patch: Any = None
        self._chain: Interceptor | None = None
        ALL_PATCH_POINTS.append(self)

    def find_incompatibility(self) -> str | None:
        """Return how the installed JAX differs from what the interceptors expect, or `None`."""
        try:
            self.get_original_function()
            names = list(self.get_signature().parameters) if self._leading_parameters else []
        except ImportError, AttributeError, TypeError, ValueError:
            return f"JAX {jax.__version__} has no {self.path}"
        has_leading = names[: len(self._leading_parameters)] == self._leading_parameters
        if not has_leading or not set(names).issuperset(self._other_parameters):
            return f"JAX {jax.__version__} has changed the parameters of {self.path}"
        return None

    def get_original_function(self) -> Any:
        """Return JAX's unpatched function. For a `weakref_lru_cache`, return the wrapped one."""
        original = self._original if self._patch else getattr(*self._resolve_target())
        if type(original).__name__ != "WeakrefLRUCache":
            return original
        functions = filter(inspect.isfunction, gc.get_referents(original))
        return next(
            (function for function in functions if self.path.endswith(f".{function.__name__}")),
            original,
        )

    def get_patched_function(self) -> Any:
        """Return the function that JAX currently calls, including any interceptors."""
        return getattr(*self._resolve_target())

    def get_signature(self) -> inspect.Signature:
        return _get_cached_signature(self.get_original_function())

    def add_interceptor(self, interceptor: Interceptor, *, priority: int = 0) -> RemoveInterceptor:
        """Add `interceptor`, and return a function that removes it.

        A higher `priority` is called first, and among equal priorities the last one added.
        """
        entry = priority, interceptor

        def remove_interceptor() -> None:
            with _lock:
                self._interceptors.remove(entry)
                self._rebuild_chain()

        with _lock:
            self._interceptors.append(entry)
            self._rebuild_chain()
        return remove_interceptor

    def _resolve_target(self) -> tuple[object, str]:
        owner, _, name = self.path.rpartition(".")
        return pkgutil.resolve_name(owner), name

    def _rebuild_chain(self) -> None:
        owner, name = self._resolve_target()
        if not self._patch:
            self._original = getattr(owner, name)
        chain = self._original
        for _, interceptor in sorted(self._interceptors, key=lambda entry: entry[0]):
            chain = functools.partial(interceptor, chain)
        self._chain = chain
        if not self._patch:
            self._patch = self._make_patch()
            setattr(owner, name, self._patch)
        elif not self._interceptors and getattr(owner, name) is self._patch:
            # If other code has wrapped the patch in the meantime, it stays installed.
            setattr(owner, name, self._original)
            self._patch = None

    def _make_patch(self) -> Interceptor:
        @functools.wraps(self._original, updated=())
        def patch(*args: Any, **kwargs: Any) -> Any:
            return self._chain(*args, **kwargs)  # type: ignore[misc]

        # JAX also uses the methods of a cached function, such as `evict_weakref`.
        public_names = (name for name in dir(self._original) if not name.startswith("_"))
        vars(patch).update({name: getattr(self._original, name) for name in public_names})
        return patch


_get_cached_signature = functools.lru_cache(maxsize=64)(inspect.signature)


def find_patch_incompatibility(*points: PatchPoint) -> str | None:
    """Return the first incompatibility among `points`, or `None`."""
    return next(filter(None, (point.find_incompatibility() for point in points)), None)


# From a call to its jaxpr.
INFER_PARAMS = PatchPoint(
    "pjit._infer_params",
    "fun ji args kwargs",
    "Supplies a cached trace to a `jit` that is split by name, and reports slow-path calls.",
)
TRACE_FOR_JIT = PatchPoint(
    "pjit._trace_for_jit", "fun", "Defers full garbage collections while a `jit` is traced."
)
RUN_PYTHON_PJIT = PatchPoint(
    "pjit._run_python_pjit", "p args_flat fun", "`watch` detects calls that miss the fast path."
)
RECORD_EVENT = [
    PatchPoint(
        f"{module}.{name}", "event", "A listener must not be recorded as a trace's dependency."
    )
    for module in ("monitoring", "dispatch")  # `dispatch` imports some of these by name.
    for name in (
        "record_event",
        "record_event_duration_secs",
        "record_event_time_span",
        "record_scalar",
    )
]

# From a jaxpr to its module.
LOWER_AHEAD_OF_TIME = PatchPoint(
    "stages.Traced.lower",
    "self",
    "`lower()` raises and warns as in plain JAX, and skips automatic partitioning.",
)
LOWER_HIJAX = PatchPoint(
    "interpreters.partial_eval.lower_jaxpr2",
    "hi_jaxpr",
    "Partitioning needs the dead code that JAX eliminates here.",
)
LOWER_CALL = PatchPoint(
    "pjit._resolve_and_lower",
    "args jaxpr * in_shardings out_shardings donated_invars ctx_mesh name lowering_parameters",
    "Partitions a large program, before JAX eliminates the results that are unused.",
)
LOWER_PROGRAM = PatchPoint(
    "interpreters.pxla.lower_sharding_computation",
    "closed_jaxpr api_name fun_name * compiler_options_kvs lowering_parameters",
    "Passes compiler options to lowering rules, and converts a root call to a whole program.",
)
GET_INTERMEDIATE_SHARDINGS = PatchPoint(
    "dispatch.get_intermediate_shardings", "jaxpr", "A lazy root call declares its shardings."
)
HAS_PRIMITIVE_REQUIRING_DEVICES = PatchPoint(
    "dispatch.jaxpr_has_prim_requiring_devices",
    "jaxpr",
    "A lazy root call declares whether it requires devices.",
)
HOIST_CONSTANTS_AS_ARGS = PatchPoint(
    "interpreters.pxla.hoist_constants_as_args",
    "closed_jaxpr",
    "Adds hoisted constants to JAX's `const_args`.",
)
JAXPR_CONST_ARGS = PatchPoint(
    "core.jaxpr_const_args", "jaxpr", "Supplies the values of hoisted constants."
)
LOWER_MODULE = PatchPoint(
    "interpreters.pxla._cached_lowering_to_hlo",
    "closed_jaxpr module_name backend num_const_args in_avals "
    "* platforms num_devices donated_invars lowering_parameters",
    "Defers the lowering of a whole program until a cache miss.",
)
LOWER_JAXPR_TO_MODULE = PatchPoint(
    "interpreters.mlir.lower_jaxpr_to_module",
    "module_name jaxpr",
    "Defers full garbage collections, and `suggest` observes each program.",
)
GET_STABLEHLO = PatchPoint(
    "interpreters.pxla.MeshComputation.stablehlo",
    "self",
    "Returns the real module instead of a placeholder.",
)

# From a module to its executable.
COMPILE_PROGRAM = PatchPoint(
    "interpreters.pxla.MeshComputation.compile",
    "self compiler_options",
    "A caller's subfunctions are bound to their aliases while it is compiled.",
)
COMPILE_MODULE = PatchPoint(
    "compiler.compile_or_get_cached",
    "backend computation * compile_options host_callbacks executable_devices",
    "Looks up a whole program in the cache before compiling it.",
)
GET_JAX_CACHE_ENTRY = PatchPoint(
    "compilation_cache.get_executable_and_time",
    "cache_key",
    "A hit in JAX's persistent cache is also stored in cachekit's.",
)
EXTRACT_JAX_CACHE_ENTRY = PatchPoint(
    "compilation_cache.extract_executable_and_time",
    "executable_and_time",
    "Captures the serialized executable of such a hit.",
)
REGISTER_HLO_PASS = [
    PatchPoint(
        f"lib._xla.{name}", "", "Nothing is loaded or stored while an HLO pass is registered."
    )
    for name in ("register_xla_transform", "register_xla_transform_c_api")
]
CLEAR_HLO_PASS = [
    PatchPoint(f"lib._xla.{name}", "", "Loading and storing resume when the last pass is cleared.")
    for name in ("clear_xla_transform", "clear_xla_transform_c_api")
]

# Queries that a script can make after compilation.
SERIALIZE_EXECUTABLE = [
    PatchPoint(
        f"jaxlib._jax.{name}", "", "Reserializing a loaded executable gives bytes that cannot run."
    )
    for name in ("Client.serialize_executable", "LoadedExecutable.serialize")
]
SHARD_CONST_ARGS = PatchPoint(
    "interpreters.pxla.MeshExecutable.shard_const_args",
    "self const_args",
    "Tracks the copies that JAX makes of hoisted constants.",
)
LIVE_ARRAYS = [
    PatchPoint(
        f"jaxlib._jax.Client.{name}",
        "",
        "Excludes hoisted constants from the script's live arrays.",
    )
    for name in ("live_arrays", "live_buffers")
]
