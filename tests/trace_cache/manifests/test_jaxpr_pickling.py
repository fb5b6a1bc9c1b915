"""The pickled jaxpr of a cached trace loads with the digest that it had."""

import jax
import jax.numpy as jnp
import numpy as np

from cachekit import _jax, cached_subfunction
from cachekit._cache.keys.program import JaxprHasher
from cachekit._calls import CallInfo, CallLabel
from cachekit._options import Options
from cachekit._trace_cache.guards import Fingerprint, TraceGuard
from cachekit._trace_cache.guards.references import ReferenceTable
from cachekit._trace_cache.manifests.jaxpr_pickling import pickle_jaxpr, unpickle_jaxpr


def test_jaxpr_with_nested_subfunction_round_trips(tmp_path):
    callee = cached_subfunction(lambda x: jnp.sin(x), boundary="callback", cache=tmp_path / "old")

    def call_callee(x):
        return callee(x) * 2

    jaxpr = jax.make_jaxpr(call_callee)(np.ones(3, np.float32))
    references = ReferenceTable(Fingerprint(TraceGuard({"function": call_callee}), {}).graph)
    options = Options().resolve()
    info = CallInfo(CallLabel("call_callee"), options)

    loaded = unpickle_jaxpr(pickle_jaxpr(jaxpr, references), references, info)

    assert JaxprHasher(lenient=True).describe(loaded) == JaxprHasher(lenient=True).describe(jaxpr)
    equations = _jax.iter_equations(loaded)
    (callee_info,) = (eqn.params["info"] for eqn in equations if "info" in eqn.params)
    assert callee_info.options.boundary == "callback"
    assert callee_info.options.store == options.store
    assert callee_info.subfunction_state is info.subfunction_state
