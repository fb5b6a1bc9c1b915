"""No executable is loaded or stored while `jax.extend.xla` has an HLO pass."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import finish
from jax.extend import xla
from whole import as_job

import cachekit


def replace_sine(module):
    return module.replace(b"\x12\x04sine", b"\x12\x04tanh")


def compute_sines():
    functions = as_job(jnp.sin), as_job(cachekit.cached_subfunction(jnp.sin)), cachekit.jit(jnp.sin)
    with cachekit.enable():
        return [float(function(np.float32(1))) for function in functions]


def test_pass_applies_only_while_it_is_registered():
    assert compute_sines() == pytest.approx([math.sin(1)] * 3)
    jax.clear_caches()
    xla.register_hlo_module_transformation(replace_sine, name="replace_sine", platforms="cpu")
    try:
        with pytest.warns(cachekit.CachekitWarning, match="HLO pass"):
            assert compute_sines() == pytest.approx([math.tanh(1)] * 3)
    finally:
        xla.clear_hlo_module_transformation("replace_sine", platforms="cpu")
        jax.clear_caches()
    with cachekit.record() as log:
        assert compute_sines() == pytest.approx([math.sin(1)] * 3)
    assert (log.compiles, log.whole_compiles, log.fallbacks) == (0, 0, 0)


def test_pass_registered_before_import_is_detected(project):
    code = r"""
        import sys, jax, numpy as np
        from jax.extend import xla
        jax.devices()
        if sys.argv[1] == "tanh":
            replace = lambda module: module.replace(b"\x12\x04sine", b"\x12\x04tanh")
            xla.register_hlo_module_transformation(replace, name="replace")
        import cachekit
        with cachekit.enable(), cachekit.record() as log:
            result = jax.jit(lambda x: jax.lax.sin(x))(np.float32(1))
        assert np.isclose(result, getattr(np, sys.argv[1])(1)), result
        print(len(cachekit.Cache().ls()))
    """
    script = project.write("job.py", code)
    runs = [finish(project.start_python(script, name)) for name in ("tanh", "sin", "tanh")]
    assert [run.stdout.strip() for run in runs] == ["0", "1", "1"], runs
