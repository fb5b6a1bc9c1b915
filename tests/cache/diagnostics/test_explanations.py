"""The explanation of a miss reports what changed since the most similar earlier entry."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import cachekit
from cachekit import Cache, cached_subfunction


class Solver(eqx.Module):
    qpos: jax.Array
    steps: int = eqx.field(static=True, default=1)


def step(data, gain=1.0):
    return jnp.sin(data.qpos) * data.steps * gain


def list_causes(explanation):
    return [(cause.kind, str(cause)) for cause in explanation.causes]


@pytest.mark.parametrize(
    ("args", "kind", "text"),
    [
        ((Solver(jnp.ones(3)), 1.0), "shape", "data.qpos: f32[2] -> f32[3]"),
        ((Solver(jnp.ones(2), 5), 1.0), "static value", "data.steps: 1 -> 5"),
        ((Solver(jnp.ones(2)), jnp.float32(1)), "weak type", "gain: weak f32[] -> f32[]"),
    ],
)
def test_changed_argument_is_reported_before_and_after_compiling(args, kind, text):
    cached_subfunction(step).warm(Solver(jnp.ones(2)), 1.0)
    fun = cached_subfunction(step)
    with cachekit.record() as log:
        before = fun.explain(*args)
        assert (list_causes(before), before.stored, log.compiles) == ([(kind, text)], False, 0)
        assert len(Cache().ls()) == 1
        fun(*args)
    assert log.events[-1].reason == text
    after, first = Cache().explain("step")
    assert after == fun.explain(*args) and after.key == before.key and after.seconds > 0
    assert list_causes(after) == [(kind, text)] and "Fix: " in str(after)
    assert first.causes[0].kind == "first compile"
    assert list_causes(Cache().explain(first.key[:8], after.key[:8])[0]) == [(kind, text)]


def test_changed_batch_size_is_reported():
    fun = jax.vmap(cached_subfunction(step))
    fun(Solver(jnp.ones((8, 28))))
    fun(Solver(jnp.ones((64, 28))))
    assert list_causes(Cache().explain()[0]) == [
        ("shape", "data.qpos: f32[8,28] -> f32[64,28]"),
        ("shape", "batch size 1: 8 -> 64"),
    ]


def test_most_similar_entry_is_compared():
    fun = cached_subfunction(step)
    for data in [Solver(jnp.ones(2), 3), Solver(jnp.ones(5), 4), Solver(jnp.ones(2), 5)]:
        fun(data)
    assert list_causes(Cache().explain()[0]) == [("static value", "data.steps: 3 -> 5")]


def test_source_edit_reports_operation_and_line(project):
    def run_model(term, **env):
        model = f"""
            import jax, jax.numpy as jnp
            def force(x):
                body = lambda c, _: (jnp.where(c > 0, c, 0) + {term}, None)
                return jax.lax.scan(body, jnp.exp(x), length=2)[0]
        """
        project.write("model.py", model)
        return project.run("import model; cached_subfunction(model.force)(1.0)", **env)

    run_model("jnp.sin(c)")
    (line,) = run_model("jnp.cos(c)", CACHEKIT_LOG=1).stderr.splitlines()
    assert line.startswith("cachekit: miss") and "at model.py:4 `body = lambda" in line
    assert line.endswith("sin(weak f32[]) -> cos(weak f32[])")
    assert run_model("jnp.cos(c)", CACHEKIT_LOG=1).stderr.startswith("cachekit: hit force")
    newest = json.loads(project.run_cli("explain", "force", "--json").stdout)[0]
    assert [cause["kind"] for cause in newest["causes"]] == ["body"]


def test_set_iteration_is_reported_as_unstable_key(project):
    code = """
        @cached_subfunction
        def total(terms, x):
            for name in set(terms):
                x = jnp.sin(x) + terms[name]
            return x
        total(dict.fromkeys("abcdefgh", 1.0), 0.0)
    """
    project.run(code, PYTHONHASHSEED=1)
    project.run(code, PYTHONHASHSEED=2)
    assert [cause.kind for cause in Cache().explain()[0].causes] == ["unstable key"]


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize(
    ("target", "is_reported"),
    [
        ("_cache.diagnostics.misses.explain_miss", True),
        ("_compiler.constants.make_outline", False),
        ("_cache.diagnostics.causes.diff_mappings", True),
        ("_cache.diagnostics.argument_trees.iter_argument_leaves", False),
    ],
)
def test_error_in_diagnostics_does_not_fail_the_call(monkeypatch, target, is_reported, trace):
    monkeypatch.setattr(f"cachekit.{target}", lambda *args, **kwargs: 1 / 0)
    double = cached_subfunction(lambda x: x * 2, trace=trace)
    with cachekit.record() as log:
        assert [double(jnp.ones(size)).sum() for size in (1, 2)] == [2, 4]
    assert log.compiles == sum(item.kind == "program" for item in Cache().ls()) == 2
    assert ("ZeroDivisionError" in str(log)) == is_reported
