"""Pickles the jaxpr of a stored trace, for use when retracing would give a different jaxpr.

`jax.jit` runs a function's Python at its first call, and reuses that jaxpr for a gradient or
another device much later. A skipped trace runs when its jaxpr is first needed. If a value that the
function reads has changed by then, retracing would give another jaxpr, so the pickled one is used.

Unlike a result, a jaxpr needs pickle's memo for the identity of its variables. It feeds no key, and
is verified after loading. No source location is stored.
"""

import dataclasses
import functools
import inspect
import json
import pickle
import sys
import types
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from cachekit import _jax
from cachekit._calls import CallInfo, SubfunctionState
from cachekit._options import Options
from cachekit._trace_cache.guards import origins
from cachekit._trace_cache.guards.references import ReferenceTable
from cachekit._trace_cache.manifests.jaxpr_transform import OpaqueJaxpr
from cachekit._trace_cache.manifests.pickling import (
    Loaders,
    PersistentId,
    ReferencePickler,
    ReferenceUnpickler,
)
from cachekit._trace_cache.manifests.reducers import reduce_closure

_CUSTOM_DERIVATIVE_PRIMITIVES = "custom_jvp_call", "custom_vjp_call"
_PICKLED_OPTIONS = "boundary", "compiler_options", "tile", "constants"


class _JaxprPickler(ReferencePickler):
    # These are created by the trace or compared by value. They are numerous, and have no reference.
    by_value_types = frozenset(
        {tuple, int, bool, float, type(None), Var, Literal, JaxprEqn, jax.core.ShapedArray}
    )

    def find_persistent_id(self, value: Any) -> PersistentId | None:
        if isinstance(value, jax.core.Tracer | _jax.Trace | OpaqueJaxpr):
            raise pickle.PicklingError
        if isinstance(value, _jax.SourceInfo):
            return ("source info",)
        if isinstance(value, SubfunctionState):
            return ("subfunction state",)
        if type(value) is Options:  # Its store may contain a secret, and may have moved.
            return "options", {name: getattr(value, name) for name in _PICKLED_OPTIONS}
        if isinstance(value, np.ndarray | jax.Array):
            return None
        if isinstance(value, Primitive):
            return json.dumps(["named", *_jax.get_primitive_locations()[value], False])
        return super().find_persistent_id(value)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CallInfo:  # A restored call must not be selected as a root.
            return dataclasses.replace(value, origin="decorator").__reduce_ex__(
                pickle.DEFAULT_PROTOCOL
            )
        if _jax.is_typed_array(value):
            return _jax.make_typed_array, (np.asarray(value), value.aval)
        if (
            type(value) is JaxprEqn
            and value.params
            and _jax.get_primitive_name(value) in _CUSTOM_DERIVATIVE_PRIMITIVES
        ):
            debug_info = value.params["call_jaxpr"].debug_info
            name = debug_info.func_name
            module = _get_defining_module(name, debug_info.func_filename, debug_info.func_lineno)
            return _restore_custom_rules, (module, name, value.replace(params={}))
        if type(value) is not types.FunctionType or value.__module__.startswith("cachekit."):
            return NotImplemented
        reduced = reduce_closure(value, self.references)
        if reduced is None:
            raise pickle.PicklingError
        return reduced


@functools.cache
def _get_defining_module(function_name: str, filename: str, line: int) -> str:
    """Return the module that exports a function with a custom rule, such as `jax.nn.relu`."""
    for module in list(sys.modules):
        function = origins.get_namespace_by_name(module).get(function_name)
        if type(function) in (jax.custom_jvp, jax.custom_vjp):
            code = inspect.unwrap(function).__code__  # type: ignore[arg-type]
            if (code.co_filename, code.co_firstlineno) == (filename, line):
                return module
    raise pickle.PicklingError


def _restore_custom_rules(module: str, name: str, eqn: JaxprEqn) -> JaxprEqn:
    """Retrace the function `name` to restore the parameters of `eqn`, which are JAX's closures.

    The caller of `unpickle_jaxpr` verifies the digest of the result.
    """
    function = getattr(sys.modules[module], name)
    (traced_eqn,) = jax.make_jaxpr(function)(*(var.aval for var in eqn.invars)).eqns
    return eqn.replace(params=traced_eqn.params)


def pickle_jaxpr(jaxpr: Jaxpr, references: ReferenceTable) -> bytes:
    """Return the pickle of `jaxpr`, or empty bytes if it contains an unpicklable object."""
    try:
        return _JaxprPickler(references).serialize(jaxpr)
    except Exception:  # The exception type depends on the object.
        return b""


def unpickle_jaxpr(data: bytes, references: ReferenceTable, info: CallInfo) -> Jaxpr:
    """Load the result of `pickle_jaxpr`. Nested subfunctions take their store from `info`."""
    loaders: Loaders = {
        "source info": _jax.new_source_info,
        "subfunction state": lambda: info.subfunction_state,
        "options": lambda fields: dataclasses.replace(info.options, trace="always", **fields),
    }
    return ReferenceUnpickler(data, references, loaders).load()
