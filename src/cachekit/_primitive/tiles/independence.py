"""Checks whether the rows of a batch can be computed independently.

They can if `vmap(f)(x)[i]` equals `f(x[i])`, and if computing a row twice is not observable. JAX's
batching rules guarantee the former, except for the primitives listed here. The primitives of other
libraries have no such guarantee.
"""

import importlib.util
import os
import sys
from dataclasses import dataclass

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from cachekit import _jax
from cachekit._calls import CallInfo
from cachekit._jax import equinox_errors
from cachekit._primitive.call import call_p
from cachekit._reasons import FallbackKind, Reason
from cachekit._trace_cache.manifests import (
    CallJaxpr,
    JaxprTransform,
    TransformKind,
    TransformResult,
    apply_transform,
)

_BATCH_DEPENDENT_PRIMITIVES = {
    "custom_vmap_call",
    "call_hi_primitive",  # It may have a user-defined batching rule.
    "custom_partitioning",
    "ffi_call",
    "pallas_call",
    "rng_bit_generator",
    "rng_uniform",
    "shard_map",
    "sharding_constraint",
}
# These reduce over the batch only to exit a loop or skip a branch that no row needs, and their
# backward passes are exact transposes. Neither need hold for user code that calls the same helpers.
_TILE_SAFE_LIBRARIES = {"diffrax", "equinox", "lineax", "optimistix"}


def _get_package_directory(package: str) -> str:
    spec = importlib.util.find_spec(package)  # Importing Equinox would take 0.1 s.
    return os.path.join(os.path.dirname((spec and spec.origin) or package), "")


_EQUINOX_HELPER_PATHS = "_ad.py", "_module", "_unvmap.py", "internal/_primitive.py"
_SKIPPED_FRAME_PREFIXES = (
    _get_package_directory("jax"),
    *(_get_package_directory("equinox") + name for name in _EQUINOX_HELPER_PATHS),
)


@dataclass(frozen=True)
class RowIndependenceResult(TransformResult):
    """The properties of a jaxpr that determine whether it can be tiled."""

    untileable_reason: str
    """Why the rows are not independent, or "" if they are."""
    has_custom_rule: bool
    has_custom_vjp: bool
    """Whether it has a `custom_vjp` that may not be linear, such as one that clips a gradient."""

    def get_fallback_reason(self) -> Reason | None:
        """Return `untileable_reason`, which a manifest stores as text, as a `Reason`."""
        if not self.untileable_reason:
            return None
        return Reason(FallbackKind.DEPENDENT_ROWS, self.untileable_reason)


@dataclass(frozen=True)
class RowIndependenceAnalysis(JaxprTransform[RowIndependenceResult]):
    kind = TransformKind("survey", is_pure=True)

    def apply(self, jaxpr: Jaxpr) -> RowIndependenceResult:
        return _analyze_jaxpr(jaxpr)


def analyze_row_independence(jaxpr: CallJaxpr, info: CallInfo) -> RowIndependenceResult:
    return apply_transform(jaxpr, info, RowIndependenceAnalysis())


@_jax.memoize
def _analyze_jaxpr(jaxpr: Jaxpr) -> RowIndependenceResult:
    results = [_analyze_equation(eqn) for eqn in _jax.iter_equations(jaxpr, call_p)]
    return RowIndependenceResult(
        next((result.untileable_reason for result in results if result.untileable_reason), ""),
        any(result.has_custom_rule for result in results),
        any(result.has_custom_vjp for result in results),
    )


def _analyze_equation(eqn: JaxprEqn) -> RowIndependenceResult:
    primitive = _jax.get_primitive(eqn)
    if primitive is call_p:
        return analyze_row_independence(eqn.params["call_jaxpr"], eqn.params["info"])
    is_custom_call = primitive.name.startswith(("custom_jvp", "custom_vjp"))
    has_custom_rule = is_custom_call and not _is_from_tile_safe_library(eqn)
    reason = _find_untileable_reason(eqn, primitive.name)
    return RowIndependenceResult(
        untileable_reason=f"its operation {primitive.name!r} {reason}." if reason else "",
        has_custom_rule=has_custom_rule,
        has_custom_vjp=has_custom_rule and "vjp" in primitive.name,
    )


def _find_untileable_reason(eqn: JaxprEqn, primitive_name: str) -> str | None:
    if (
        "callback" in primitive_name
        and equinox_errors.find_error_messages(eqn.params.get("callback")) is None
    ):
        return "would also be called for the rows that pad the last tile"
    if eqn.effects and not any(_jax.jaxprs_in_params(eqn.params)):
        is_collective = all(isinstance(effect, _jax.NamedAxisEffect) for effect in eqn.effects)
        return "refers to other rows or devices" if is_collective else "has side effects"
    if primitive_name.startswith("random_") and any(map(_is_rbg_key, eqn.invars)):
        return "samples all rows from the first row's key, as rbg keys do"
    is_known = _jax.is_jax_primitive(_jax.get_primitive(eqn)) or _is_from_tile_safe_library(eqn)
    if not is_known or (
        primitive_name in _BATCH_DEPENDENT_PRIMITIVES and not _is_builtin_hijax_operation(eqn)
    ):
        return "may depend on the whole batch"
    return None


def _is_rbg_key(atom: _jax.Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return (
        dtype is not None
        and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
        and "rbg" in str(dtype)
    )


def _is_builtin_hijax_operation(eqn: JaxprEqn) -> bool:
    return any(map(_jax.is_jax_numpy_hijax_operation, eqn.params.values()))


def _is_from_tile_safe_library(eqn: JaxprEqn) -> bool:
    """Return whether the code that bound `eqn` is in one of `_TILE_SAFE_LIBRARIES`."""
    for code, _ in reversed(list(_jax.iter_traceback_frames(eqn))):
        if not code.co_filename.startswith(_SKIPPED_FRAME_PREFIXES):
            libraries = sys.modules.keys() & _TILE_SAFE_LIBRARIES
            return code.co_filename.startswith(tuple(map(_get_package_directory, libraries)))
    return False
