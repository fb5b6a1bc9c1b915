"""`watch` names the closed-over value that changed, and gives a fix that the user can apply."""

import dataclasses
import functools
import json
import site

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import cachekit

X = jnp.ones(3)
RATE = 0.0


@dataclasses.dataclass
class Trainer:
    rate: float

    def step(self, w):
        return w * self.rate


def scale(w, rate):
    return w * rate


@functools.partial(jax.jit, static_argnames="f")
def apply_function(f, w):
    return f(w)


def capture_global(rate):
    global RATE
    RATE = rate
    return jax.jit(lambda w: w * RATE)(X)


def capture_array(rate):
    array = jnp.float32(rate)
    return jax.jit(lambda w: w * array)(X)


def capture_optimizer(rate):
    sgd = optax.sgd(rate)
    return jax.jit(lambda w: sgd.update(w, sgd.init(w))[0])(X)


def capture_in_scan(rate):
    def body(c, x):
        return c + x * rate, c

    return jax.lax.scan(body, X, X)


def collect_findings(run_step, rates):
    with cachekit.watch() as report:
        for rate in rates:
            run_step(rate)
    return report.findings


@pytest.mark.parametrize(
    ("run_step", "expected_text"),
    [
        (lambda rate: jax.jit(lambda w: w * rate)(X), "rate: 0.5 -> 0.25"),
        (lambda rate: jax.jit(lambda w, r=rate: w * r)(X), "r: 0.5 -> 0.25"),
        (lambda rate: jax.jit(jax.grad(lambda w: w.sum() * rate))(X), "rate: 0.5 -> 0.25"),
        (lambda rate: eqx.filter_jit(lambda w: w * rate)(X), "rate: 0.5 -> 0.25"),
        (lambda rate: jax.jit(functools.partial(scale, rate=rate))(X), "rate: 0.5 -> 0.25"),
        (lambda rate: jax.jit(Trainer(rate).step)(X), "self.rate: 0.5 -> 0.25"),
        (lambda rate: apply_function(lambda w: w * rate, X), "f.rate: 0.5 -> 0.25"),
        (capture_global, "RATE: 0.5 -> 0.25"),
        (capture_array, "array: 0.5 -> 0.25"),
        (capture_optimizer, "step_size: -0.5 -> -0.25"),
        (capture_in_scan, "body.rate: 0.5 -> 0.25"),
    ],
)
def test_changed_captured_value_is_reported(run_step, expected_text):
    (finding,) = collect_findings(run_step, [0.5, 0.25, 0.25])
    (cause,) = (cause for cause in finding.causes if cause.kind == "closed over")
    assert str(cause).endswith(expected_text) and finding.count == 2
    (fix,) = {cause.fix for cause in finding.causes}
    assert "as an argument" in fix


def test_unchanged_captured_value_is_not_reported():
    (finding,) = collect_findings(capture_array, [0.125, 0.125])
    assert [cause.kind for cause in finding.causes] == ["rebuilt"]


def test_static_argument_of_jax_function_gets_no_array_advice():
    (finding,) = collect_findings(lambda n: jnp.triu(X[:, None], n), [17, 18])
    assert "static value" in str(finding) and "as an array" not in str(finding)


def test_library_recompile_gets_fix_that_user_can_apply(project):
    library = """
        import jax
        def train(w):
            def step(w): return w * 2
            step = jax.jit(step)
            return step(jax.device_put(step(w), jax.devices()[0]))
    """
    project.write("site/trainer.py", library)
    packages = [*site.getsitepackages(), str(project.path / "site")]
    project.write(
        "site/sitecustomize.py", f"import site; site.getsitepackages = lambda: {packages}"
    )
    project.write("job.py", "import numpy, trainer\nfor _ in 1, 2: trainer.train(numpy.ones(2))")
    process = project.run_cli("watch", "--json", "job.py", PYTHONPATH=project.path / "site")
    fixes = {
        cause["kind"]: cause["fix"]
        for finding in json.loads(process.stdout)["findings"]
        for cause in finding["causes"]
    }
    assert "one jit of your own" in fixes["rebuilt"] and "the library makes" in fixes["committed"]
