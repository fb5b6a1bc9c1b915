"""`frozendict`, `sentinel` and other built-in values as arguments and results."""

import functools
import typing

import jax
import jax.numpy as jnp
import pytest
from skipping import cached

import cachekit
from cachekit import cached_subfunction

UNSET = sentinel("UNSET")
type Vector[T: float] = list[T]

RESULTS = {
    "frozendict": lambda: frozendict(b=1j, a=frozendict({2: "x"}), c=[None]),
    "sentinel": lambda: UNSET,
    "union": lambda: int | typing.Literal["a"],
    "type alias": lambda: Vector,
    "generic alias": lambda: Vector[float],
    "Placeholder": lambda: functools.Placeholder,
    "template string": lambda: t"{'a'!r:>2} {UNSET}",
}


@pytest.mark.parametrize("name", RESULTS)
def test_result_is_restored_from_a_stored_trace(name):
    make_value = RESULTS[name]
    for trace_count in (1, 0):
        with cachekit.record() as log:
            _, value = cached(lambda x: (x + 1, make_value()))(1.0)
        assert (log.traces, log.fallbacks) == (trace_count, 0)
        assert type(value) is type(make_value())
        if name != "frozendict":  # Its numbers are returned as arrays.
            assert repr(value) == repr(make_value())
        if name != "template string":  # It compares by identity.
            assert value == make_value()


@pytest.mark.parametrize("wrap", [cached, cachekit.jit])
def test_frozendict_of_arrays_is_a_pytree(wrap):
    def scale(weights):
        return frozendict({name: weights[name] * 2 for name in ("b", "a")})

    def compute_loss(weights):
        return wrap(scale)(weights)["b"].sum()

    for gain, trace_count in [(1.0, 1), (5.0, 0)]:
        weights = frozendict(b=jnp.full(2, gain), a=jnp.zeros(()))
        with cachekit.record() as log:
            result = wrap(scale)(weights)
        assert (log.traces, log.fallbacks) == (trace_count, 0)
        assert type(result) is frozendict
        assert (result["a"].tolist(), result["b"].tolist()) == (0, [2 * gain] * 2)
    assert jax.grad(compute_loss)(weights)["b"].tolist() == [2, 2]


def test_frozendict_keeps_its_order_and_its_mutable_values():
    def append_first(table):
        table["log"].append(next(iter(table.values())))
        return table

    table = frozendict(z=jnp.ones(()), log=[], a=jnp.zeros(()))
    assert cached_subfunction(append_first)(table) is table
    assert table["log"] == [1]


def test_equal_static_frozendicts_are_traced_separately():
    subfunction = cached_subfunction(lambda x, table: x * len(repr(table)), static_argnums=1)
    tables = frozendict(a=1), frozendict(a=1.0), frozendict(a=True), frozendict(a=1)
    with cachekit.record() as log:
        assert [subfunction(1.0, table) for table in tables] == [
            len(repr(table)) for table in tables
        ]
    assert log.traces == 3


def test_sentinel_argument_keeps_its_identity():
    for trace_count in (2, 0):
        subfunction = cached(lambda x, value: x * (2 if value is UNSET else 3))
        with cachekit.record() as log:
            assert [subfunction(1.0, UNSET), subfunction(1.0, sentinel("UNSET"))] == [2, 3]
        assert log.traces == trace_count


def test_undefined_annotation_does_not_prevent_static_arguments():
    def repeat(x: Undefined, count: int) -> Undefined:  # noqa: F821
        return jnp.tile(x, count)

    assert cached_subfunction(repeat, static_argnames="count")(1.0, 2).shape == (2,)
