"""Recovers the equations that JAX eliminates when it lowers a program's hijax operations.

JAX applies DCE first, so the equations of a library function, and hence its cache key, would depend
on which results its caller uses. The program is therefore lowered from hijax again, with an extra
equation in each body that uses every variable.
"""

import weakref
from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import partial_eval as pe

from cachekit._jax import constant_passing, patch_points
from cachekit._jax.jaxprs import (
    DropVar,
    get_primitive_name,
    is_single_jax_operation,
    lower_hijax,
    make_equation,
)

_keep_p = Primitive("cachekit_keep")
_keep_p.multiple_results = True
pe.dce_rules[_keep_p] = lambda _outputs, _inputs, eqn: ([True] * len(eqn.invars), eqn)

_hijax_sources: weakref.WeakKeyDictionary[Jaxpr, weakref.ref[Jaxpr]]
_hijax_sources = weakref.WeakKeyDictionary()


def install_hijax_interceptor() -> None:
    def record_source(call_next: patch_points.Interceptor, hijax_jaxpr: Jaxpr) -> Any:
        lojax_jaxpr = call_next(hijax_jaxpr)
        _hijax_sources[lojax_jaxpr] = weakref.ref(hijax_jaxpr)
        return lojax_jaxpr

    if not patch_points.LOWER_HIJAX.find_incompatibility():
        patch_points.LOWER_HIJAX.add_interceptor(record_source)


def recover_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr`, which is about to be lowered, with all the equations of its trace."""
    source_ref = _hijax_sources.get(jaxpr)
    hijax_jaxpr = source_ref() if source_ref else None
    if hijax_jaxpr is None:
        return jaxpr

    def append_keep_equation(eqns: list[Any]) -> list[Any]:
        outvars = [var for eqn in eqns for var in eqn.outvars if not isinstance(var, DropVar)]
        return [*eqns, make_equation(_keep_p, outvars, [], {}, None)]

    def remove_keep_equations(eqns: list[Any]) -> list[Any]:
        return [eqn for eqn in eqns if eqn.primitive is not _keep_p]

    lojax_jaxpr = lower_hijax(_map_equations_recursively(hijax_jaxpr, append_keep_equation, {}))
    return _map_equations_recursively(lojax_jaxpr, remove_keep_equations, {})


def _map_equations_recursively(
    jaxpr: Any, transform: Callable[[list[Any]], list[Any]], results_by_id: dict[int, Any]
) -> Any:
    def transform_sub_jaxprs(eqn: Any) -> Any:
        if get_primitive_name(eqn) == "jit" and is_single_jax_operation(eqn.params["jaxpr"]):
            return eqn
        return constant_passing.replace_sub_jaxprs(
            eqn, lambda _, body: _map_equations_recursively(body, transform, results_by_id)
        )

    if id(jaxpr) not in results_by_id:
        results_by_id[id(jaxpr)] = jaxpr.replace(
            eqns=transform([*map(transform_sub_jaxprs, jaxpr.eqns)])
        )
    return results_by_id[id(jaxpr)]
