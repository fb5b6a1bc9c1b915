"""A caller's module is independent of what else the process has loaded, traced or skipped."""

import equinox as eqx
import jax
import numpy as np
import pytest

import cachekit
from cachekit import cached_subfunction
from cachekit._compiler.bindings import AliasBinding, AliasTable

X = np.ones(3, np.float32)


def double_if_nonnegative(x):
    return eqx.error_if(x * 2, x.min() < 0, "negative")


def make_scaling_callback(factor, **options):
    return cached_subfunction(lambda x: jax.pure_callback(lambda x: x * factor, x, x), **options)


@pytest.mark.parametrize("is_nested", [False, True])
def test_caller_module_is_identical_when_trace_is_skipped(is_nested):
    def lower_callers():
        inner = cached_subfunction(double_if_nonnegative, trace="cached")
        outer = cached_subfunction(lambda x: inner(x) + 1, trace="cached") if is_nested else inner
        callers = outer, lambda x: inner(x) + 1, lambda x: outer(x) * inner(x + 1)
        with cachekit.record() as log:
            lowered = [jax.jit(caller).lower(X) for caller in callers]
        return lowered, log.traces  # The first run's programs stay loaded during the second.

    first, first_trace_count = lower_callers()
    second, second_trace_count = lower_callers()
    assert first_trace_count and not second_trace_count
    assert [module.as_text() for module in first] == [module.as_text() for module in second]


def test_identical_callers_run_their_own_callbacks_in_any_compile_order():
    lowered = [jax.jit(make_scaling_callback(factor)).lower(X) for factor in (2, 3, 4)]
    assert len({module.as_text() for module in lowered}) == 1
    compiled = {i: lowered[i].compile() for i in (1, 0, 2)}
    assert [compiled[i](X)[0] for i in range(3)] == [2, 3, 4]


def test_caller_module_is_independent_of_callee_store(tmp_path):
    callees = [cached_subfunction(lambda x: x + 1, cache=tmp_path / name) for name in "ab"]
    first, second = (jax.jit(callee).lower(X) for callee in callees)
    assert first.as_text() == second.as_text()
    assert second.compile()(X)[0] == 2


def make_binding_factory(name):
    return lambda alias: AliasBinding(alias, name, print)


@pytest.mark.parametrize(
    ("is_caller_subfunction", "expected"),
    [(True, [b"k-0", b"j-0", b"k-1", b"k-0"]), (False, [b"k.0", b"j.0", b"k.1", b"k.0"])],
)
def test_keyed_aliases_are_numbered_per_key(is_caller_subfunction, expected):
    bindings = []
    aliases = [
        AliasTable(bindings).assign_keyed_alias(
            name, key, make_binding_factory(name), is_caller_subfunction=is_caller_subfunction
        )
        for name, key in [(b"a", "k"), (b"b", "j"), (b"c", "k"), (b"a", "k")]
    ]
    assert aliases == expected
    assert [binding.alias for binding in bindings] == expected[:3]


def test_labeled_aliases_are_numbered_per_caller():
    table = AliasTable()
    aliases = [
        table.assign_labeled_alias(name, label, make_binding_factory(name))
        for name, label in [(b"a", "a"), (b"b", "b"), (b"a", "b")]
    ]
    assert aliases == [b"@ca978112ca1b.0", b"@3e23e8160039.1", b"@ca978112ca1b.0"]
