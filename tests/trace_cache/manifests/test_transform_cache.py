"""Transform results are stored in manifests and loaded from them, without the call primitive."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from skipping import check_trace_is_skipped

import cachekit
from cachekit._calls import CallInfo, CallLabel
from cachekit._options import Options
from cachekit._primitive import transforms
from cachekit._trace_cache.guards import Fingerprint, TraceGuard
from cachekit._trace_cache.manifests import CallJaxpr, TransformResult, apply_transform, materialize
from cachekit._trace_cache.manifests.transform_cache import TRACE_KIND, CachedTransform, TraceOrigin

X = np.linspace(0.1, 1, 3, dtype=np.float32)


@dataclass(frozen=True)
class SingleJaxprResult(TransformResult):
    jaxpr: CallJaxpr


def compute_sine(x, unused):
    return jnp.sin(x)


def test_transform_chain_loads_without_tracing():
    info = CallInfo(CallLabel("compute_sine"), Options().resolve())

    def run_chain():
        guard = TraceGuard({"function": compute_sine, "result class": SingleJaxprResult})
        origin = TraceOrigin(guard, Fingerprint(guard, {}))
        make_jaxpr = functools.partial(jax.make_jaxpr(compute_sine), X, X)
        trace = CachedTransform(
            TRACE_KIND,
            origin,
            origin.fingerprint.key_components,
            info,
            make_jaxpr,
            SingleJaxprResult,
        )
        if not trace.load_manifest():
            trace.materialize()
        jvp_result = apply_transform(
            trace.get_result().jaxpr, info, transforms.JvpTransform((True, False))
        )
        return trace, apply_transform(jvp_result.jaxpr, info, transforms.PreLoweringTransform())

    _, first = run_chain()
    trace, second = run_chain()
    assert not trace.jaxprs, trace.uncacheable_reason
    assert second.used_inputs == first.used_inputs == [True, False, True]
    assert second.jaxpr.digest == first.jaxpr.digest is not None
    results = jax.extend.core.jaxpr_as_fun(materialize(second.jaxpr))(X, X)
    assert_same(results, [jnp.sin(X), jnp.cos(X) * X])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_constant_residual_is_stored(dtype):
    table = np.arange(3).astype(dtype)
    x = X.astype(dtype)

    def compute_gradient(wrap):
        return jax.grad(lambda x: wrap(lambda x: x * table)(x).sum())(x)

    check_trace_is_skipped(compute_gradient)
    with cachekit.record() as log:  # Both trace modes differentiate identically and share programs.
        compute_gradient(cachekit.cached_subfunction)
    assert log.compiles == 0
