"""A call that cannot be split still gives the correct result, and is always reported."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same
from jax.experimental import checkify

import cachekit
from cachekit import CachekitError, CachekitWarning, cached_subfunction


@dataclasses.dataclass
class NonPytree:
    value: jax.Array


def pass_ref(wrap):
    def add(ref):
        ref[...] += 1

    ref = jax.new_ref(jnp.zeros(2))
    wrapped_add = wrap(add)
    wrapped_add(ref)
    wrapped_add(ref)
    return ref[...]


def close_over_ref(wrap):
    ref = jax.new_ref(jnp.ones(2))
    return wrap(lambda x: x + ref[...])(1.0)


def write_ref_in_backward_pass(wrap):
    @jax.custom_vjp
    def record_cotangent(ref, x):
        return x

    def run_backward(ref, cotangent):
        ref[...] = cotangent
        return None, 3 * cotangent

    record_cotangent.defvjp(lambda ref, x: (x, ref), run_backward)
    return jax.grad(wrap(lambda x: record_cotangent(jax.new_ref(0.0), x)))(1.0)


def mutate_non_pytree_argument(wrap):
    def increment(state):
        state.value += 1

    wrap(increment)(state := NonPytree(jnp.zeros(())))
    return state.value


def return_non_pytree(wrap):
    return jax.jit(lambda x: wrap(lambda x: NonPytree(x + 1))(x).value)(1.0)


def run_checkify(wrap):
    def check_positive(x):
        checkify.check(x > 0, "negative")
        return x

    return checkify.checkify(wrap(check_positive))(-1.0)[0].get()


def run_checkify_nan_checks(wrap):
    error, _ = checkify.checkify(wrap(jnp.log), checkify.nan_checks)(-1.0)
    return error.get()


def export_call(wrap):
    return jax.export.export(jax.jit(wrap(jnp.sin)))(1.0).call(1.0)


CASES = [
    (pass_ref, "'get' uses a mutable Ref"),
    (close_over_ref, "'get' uses a mutable Ref"),
    (write_ref_in_backward_pass, "'custom_vjp_call' uses a mutable Ref"),
    (mutate_non_pytree_argument, "changes state in place, and a NonPytree is not a pytree"),
    (return_non_pytree, "NonPytree, which is not a pytree"),
    (run_checkify, "checkify"),
    (run_checkify_nan_checks, "checkify"),
    (export_call, "exported"),
]


@pytest.mark.parametrize(("case", "reason"), CASES)
def test_unsupported_call_is_inlined_with_one_warning(case, reason):
    with pytest.warns(CachekitWarning, match=reason) as warnings, cachekit.record() as log:
        result = case(cached_subfunction)
    assert_same(result, case(lambda fun: fun))
    assert len(warnings) == 1 and log.fallbacks >= 1 and log.compiles == 0


@pytest.mark.parametrize(("case", "reason"), CASES)
def test_unsupported_call_raises_in_strict_mode(case, reason, monkeypatch):
    monkeypatch.setenv("CACHEKIT_STRICT", "1")
    with pytest.raises(CachekitError, match=reason):
        case(cached_subfunction)


def test_unsupported_platform_inlines_or_raises():
    def lower(boundary):
        traced = jax.jit(cached_subfunction(jnp.sin, boundary=boundary)).trace(1.0)
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    with pytest.warns(CachekitWarning, match="tpu"):
        assert "sine" in lower("auto")
    with pytest.raises(CachekitError, match="tpu"):
        lower("native")


def test_inline_boundary_and_disable_run_plain_jax(monkeypatch, cache_dir):
    with cachekit.record() as log:
        assert (
            "sine" in jax.jit(cached_subfunction(jnp.sin, boundary="inline")).lower(1.0).as_text()
        )
        monkeypatch.setenv("CACHEKIT_DISABLE", "1")
        assert (
            "sine" in jax.jit(cached_subfunction(jnp.sin, boundary="native")).lower(1.0).as_text()
        )
    assert not log.events and not cache_dir.exists()


def test_invalid_boolean_variable_raises(monkeypatch):
    monkeypatch.setenv("CACHEKIT_DISABLE", "maybe")
    with pytest.raises(CachekitError, match=r"CACHEKIT_DISABLE.*'maybe'"):
        cached_subfunction(jnp.sin)(1.0)


TWO_CALLS_THEN_NATIVE_SCRIPT = """
    result = [cached_subfunction(lambda x: x + n)(1) for n in (1, 2)]
    try:
        cached_subfunction(jnp.sin, boundary="native")(1.0)
    except cachekit.CachekitError as error:
        result.append("unavailable" in str(error))
"""


def test_missing_native_library_warns_and_still_splits(project):
    before = "from cachekit._runtime.cpu import library; library._LIBRARY_FILENAME = 'absent.so'"
    run = project.run(TWO_CALLS_THEN_NATIVE_SCRIPT, before=before, warnings=1)
    assert (run.result, run.compiles, run.fallbacks) == ([2, 3, True], 2, 0)
    assert "C++ compiler" in run.stderr


def test_rejected_ffi_version_warns_and_still_splits(project):
    before = """
        def reject_target(*_):
            raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: API version 0.9 is too new")
        jax.ffi.register_ffi_target = reject_target
    """
    run = project.run(TWO_CALLS_THEN_NATIVE_SCRIPT, before=before, warnings=1)
    assert (run.result, run.compiles) == ([2, 3, True], 2) and "API version 0.9" in run.stderr


@pytest.mark.parametrize(
    "name", ["jax._src.interpreters.batching.batch_jaxpr2", "jaxlib.xla_client.make_cpu_client"]
)
def test_missing_private_jax_symbol_inlines_all_calls(project, name):
    module, attribute = name.rsplit(".", 1)
    before = f"""
        import equinox, {module} as module
        original = module.{attribute}
        del module.{attribute}
        from cachekit import cached_subfunction
        module.{attribute} = original
    """
    run = project.run(TWO_CALLS_THEN_NATIVE_SCRIPT, before=before, warnings=1)
    assert (run.result, run.compiles, run.fallbacks) == ([2, 3, True], 0, 2)
    assert name in run.stderr


def test_failed_rule_registration_inlines_all_calls(project):
    before = """
        from cachekit import _jax
        _jax.register_call_rules = lambda primitive: {}[primitive]
    """
    run = project.run(TWO_CALLS_THEN_NATIVE_SCRIPT, before=before, warnings=1)
    assert (run.result, run.compiles, run.fallbacks) == ([2, 3, True], 0, 2)
    assert "KeyError" in run.stderr


def test_untested_jax_is_used_only_if_self_test_passes(project):
    untested_jax_setup = """
        from cachekit import _jax
        from cachekit._runtime import self_test
        _jax.IS_TESTED_JAX_VERSION = False
        self_test.WORKER_MODULE = "changed"
    """
    worker_source = """
        from jax.interpreters import batching
        from cachekit._primitive.call import call_p
        from cachekit._runtime.self_test_worker import _CALLERS, handle_request
        for name in _CALLERS.keys() - {"transformations"}:
            del _CALLERS[name]
    """
    project.write(
        "changed.py", worker_source + "    batching.fancy_primitive_batchers[call_p] = lambda: None"
    )
    run = project.run(TWO_CALLS_THEN_NATIVE_SCRIPT, before=untested_jax_setup, warnings=1)
    assert (run.result, run.fallbacks) == ([2, 3, True], 2) and "TypeError" in run.stderr
    project.write("changed.py", worker_source)
    run = project.run(
        TWO_CALLS_THEN_NATIVE_SCRIPT, before=untested_jax_setup, CACHEKIT_DIR="another"
    )
    assert (run.result, run.fallbacks) == ([2, 3], 0)
