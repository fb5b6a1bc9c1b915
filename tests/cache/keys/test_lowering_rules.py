"""Overriding the lowering rule of a JAX primitive invalidates a stored subfunction."""

import jax
import numpy as np
import pytest
from helpers import assert_same
from jax import lax
from jax.interpreters import mlir

from cachekit import cached_subfunction, record
from cachekit._jax import lowering_rules

X = np.arange(3, dtype=np.float32)


def apply_logistic(x):
    return lax.logistic(x)  # It lowers through `exp`, which is not in the jaxpr.


def apply_logistic_to_callback(x):
    return lax.logistic(jax.pure_callback(np.negative, x, x))


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize("fun", [apply_logistic, apply_logistic_to_callback])
def test_each_lowering_rule_compiles_its_own_program(monkeypatch, trace, fun):
    def count_compiles():
        jax.clear_caches()
        with record() as log:
            actual = jax.jit(cached_subfunction(fun, trace=trace))(X)
        assert_same(actual, jax.jit(fun)(X))
        assert log.fallbacks == 0
        return log.compiles

    def count_compiles_with_gain(gain):
        mlir.register_lowering(lax.exp_p, mlir.lower_fun(lambda x, **_: x * gain, False))
        return count_compiles()

    assert count_compiles() == 1
    monkeypatch.setitem(lowering_rules._common_rules, lax.exp_p, None)
    assert [
        count_compiles_with_gain(2),
        count_compiles_with_gain(3),
        count_compiles_with_gain(2),
    ] == [1, 1, 0]
