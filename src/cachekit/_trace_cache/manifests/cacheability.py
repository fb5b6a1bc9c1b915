"""Checks that the fingerprint determines the meaning of every operation in a jaxpr."""

from jax.extend.core import Jaxpr

from cachekit import _jax
from cachekit._calls import PRIMITIVE_NAME
from cachekit._jax.constant_passing import constant_p
from cachekit._trace_cache.guards import UncacheableTraceError
from cachekit._trace_cache.guards.external_inputs import ExternalInput
from cachekit._trace_cache.guards.references import ReferenceTable
from cachekit._trace_cache.manifests.pickling import ResultPickler


def check_cacheable(jaxpr: Jaxpr, references: ReferenceTable) -> set[ExternalInput]:
    """Return the third-party lowering rules that `jaxpr` depends on, as inputs of its manifest.

    No guard covers the rule of a user-defined primitive. A nested subfunction is guarded like any
    other function that the caller references.

    Raises:
        UncacheableTraceError: The lowering of an operation could change undetected.
    """
    rules = set()
    for eqn in _jax.iter_equations(jaxpr):
        primitive = _jax.get_primitive(eqn)
        if "callback" in eqn.params:  # Check only. It is stored after lowering.
            ResultPickler(references, []).serialize(eqn.params["callback"])
        if primitive.name in (PRIMITIVE_NAME, constant_p.name):
            continue
        is_jax_primitive = _jax.is_jax_primitive(primitive)
        is_installed = is_jax_primitive or primitive in _jax.get_primitive_locations()
        if primitive.name == "ffi_call" or not is_installed:
            raise UncacheableTraceError(
                f"its operation {primitive.name!r} needs the Python that traced it"
            )
        if not is_jax_primitive:
            rules.add(ExternalInput("lowering rule of", primitive.name))
    return rules
