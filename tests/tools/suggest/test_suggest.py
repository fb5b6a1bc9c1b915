"""`suggest` finds the functions that are worth splitting, and prints a command that works."""

import json
import shlex

import jax
import pytest
from helpers import QUICK_COMPILES

import cachekit

ADD_SITE_PACKAGES = """
    import os, site
    packages = os.path.abspath("site")
    site.getsitepackages = lambda old=site.getsitepackages(): [*old, packages]
"""
ENGINE = """
    import jax, jax.numpy as jnp
    def solve(x):
        for i in range(300):
            x = x * 0.5 + i
        return x
    def forward(x): return jnp.tanh(solve(x))
    def step(x): return x + forward(x)
    def increment(x): return x + 1
    def all_reduce(x): return jax.lax.psum(forward(x), "i")
"""
ENVIRONMENTS = """
    import functools, jax, engine
    class Env:
        def step(self, x): return engine.step(x) - 0.1
    class Simple:
        def step(self, x):
            for i in range(300):
                x = x * 0.5 + i
            return x
    class Wrapper:
        def __init__(self, env): self.env = env
        def step(self, x): return self.env.step(x) * 2
    def unroll(env, x): return jax.lax.scan(lambda x, _: (env.step(x), 0), x, length=3)[0]
    @functools.partial(jax.jit, static_argnums=0)
    def _sample(density, x):
        def body(x, _):
            x = x + jax.grad(density)(x)
            for i in range(300):
                x = x * 0.5 + i
            return x, 0
        return jax.lax.scan(body, x, length=3)[0]
    def integrate(field, x):
        for _ in range(300):
            x = x + 0.1 * field(x)
        return x
"""


def run_suggest(project, code):
    project.write("site/engine/envs.py", ENVIRONMENTS)
    project.write("site/engine/__init__.py", "from engine._src import *")
    project.write("site/engine/_src.py", ENGINE)
    project.write("site/sitecustomize.py", ADD_SITE_PACKAGES)
    project.write("train.py", "import jax, jax.numpy as jnp, engine\n" + code)
    env = {"PYTHONPATH": project.path / "site", **QUICK_COMPILES}
    return json.loads(project.run_cli("suggest", "--json", "train.py", **env).stdout)


def test_public_library_functions_are_preferred(project):
    code = """
def env_step(x): return engine.increment(engine.step(x))
def loss(x): return jax.lax.scan(lambda x, _: (env_step(x), 0), x, length=3)[0].sum()
print(jax.jit(loss)(1.0), jax.jit(jax.vmap(jax.grad(loss)))(jnp.ones(2)))
jax.jit(lambda x: engine.forward(x) + 1)(1.0)
"""
    report = run_suggest(project, code)
    step, forward = report["functions"]
    assert [(function["name"], function["programs"]) for function in (step, forward)] == [
        ("engine:step", 2),
        ("engine:forward", 1),
    ]
    assert 0.95 < step["share"] + forward["share"] < 1
    assert 0 < step["seconds_saved"] + forward["seconds_saved"] < report["seconds"]


@pytest.mark.parametrize(
    "code",
    [
        "pass",
        "jax.jit(engine.step)(1.0)",
        "def loss(x): return [x := engine.increment(x) for _ in range(600)][-1]\n"
        "jax.jit(loss)(1.0)",
    ],
    ids=["nothing compiled", "whole program", "too small"],
)
def test_no_suggestion_when_nothing_is_worth_splitting(project, code):
    report = run_suggest(project, code)
    assert (report["functions"], report["command"]) == ([], "cachekit run train.py")


@pytest.mark.parametrize(
    ("call", "name", "cause"),
    [
        ("Wrapper(Wrapper(Env())).step(x)", "engine:step", "a new shape"),
        ("unroll(Wrapper(Env()), x)", "engine:step", "a new shape"),
        ("Wrapper(Simple()).step(x)", "engine.envs:Simple.step", "a new setting in its object"),
        ("integrate(field, x)", "engine.envs:integrate", "an edit of your field, which it calls"),
    ],
)
def test_innermost_large_function_is_suggested(project, call, name, cause):
    code = f"""
from engine.envs import *
def field(x): return -x
jax.jit(lambda x: {call} + 1).lower(1.0)
"""
    (suggestion,) = run_suggest(project, code)["functions"]
    assert suggestion["name"] == name and suggestion["compiles_again_after"][0].startswith(cause)


@pytest.mark.parametrize(
    ("iterations", "calls", "separator", "is_suggested"),
    [(300, 1, "", True), (100, 4, "* 2", True), (2, 200, "* 2", False), (2, 200, "", False)],
)
def test_unrolled_loop_counts_as_one_call(project, iterations, calls, separator, is_suggested):
    code = f"""
def integrate(x):
    for _ in range({iterations}):
        x = x + 0.1 * jnp.sin(x)
    return x
def loss(x):
    {"if True" if calls == 1 else f"for _ in range({calls})"}:
        x = integrate(x) {separator}
    return x**2
jax.jit(loss).lower(1.0)
"""
    names = [function["name"] for function in run_suggest(project, code)["functions"]]
    assert names == (["train:integrate"] if is_suggested else [])


def run_suggested_command(project, report):
    arguments = shlex.split(report["command"])[2:]
    process = project.run_cli("run", "--json", *arguments, PYTHONPATH=project.path / "site")
    return process.stdout, json.loads(process.stderr.splitlines()[-1])


def test_callback_in_library_loop_recompiles_alone(project):
    code = """
from engine.envs import _sample
def density(x): return jnp.sin(x) * 2
print(_sample(density, 1.0))
"""
    report = run_suggest(project, code)
    assert [(function["name"], function["role"]) for function in report["functions"]] == [
        ("train:density", "called back")
    ]
    run_suggested_command(project, report)
    script = project.path / "train.py"
    script.write_text(script.read_text().replace("sin", "cos"))
    summary = run_suggested_command(project, report)[1]
    assert summary["compiles"] and not summary["jax_compiles"] and not summary["inlined"]


@pytest.mark.parametrize(
    ("before", "after", "names"),
    [
        ("@functools.partial(jax.jit, static_argnums=1)", "", ["train:step"]),
        ("", "fast = jax.jit(step, static_argnums=1); step = None", ["train:fast"]),
        ("import equinox\n@equinox.filter_jit", "", ["train:step"]),
        ("from flax import nnx\n@nnx.jit(static_argnums=1)", "", ["train:step"]),
        (
            "import random\nget_factor = random.random\n@jax.jit(static_argnums=1)",
            "",
            ["train:step"],
        ),
    ],
    ids=["jit", "assigned", "filter_jit", "nnx", "always traced"],
)
def test_jitted_function_with_slow_trace_is_suggested(project, before, after, names):
    code = f"""
import functools
def get_factor(): return 0.5
{before}
def step(x, iterations):
    for _ in range(iterations):
        x = x * get_factor() + 1
    return x
{after}
print((step or fast)(jnp.ones(()), 1100))
"""
    report = run_suggest(project, code)
    assert [function["name"] for function in report["functions"]] == names
    if "import" not in before:
        first, second = (run_suggested_command(project, report) for _ in range(2))
        assert first[0] == second[0] == "2.0\n"
        assert (first[1]["traces"], second[1]["traces"], second[1]["jax_compiles"]) == (1, 0, 0)


def test_function_that_would_be_inlined_is_rejected(project):
    report = run_suggest(project, "jax.pmap(lambda x: engine.all_reduce(x) + 1, 'i')(jnp.ones(1))")
    assert [function["name"] for function in report["functions"]] == ["engine:forward"]
    assert "other devices" in report["left_out"]["engine:all_reduce"]


@pytest.mark.slow
def test_transformer_block_in_script_is_suggested(project):
    code = """
        import equinox as eqx, jax, jax.numpy as jnp

        class Block(eqx.Module):
            norm: eqx.nn.LayerNorm
            attention: eqx.nn.MultiheadAttention
            mlp: eqx.nn.MLP
            def __init__(self, key):
                self.norm = eqx.nn.LayerNorm(8)
                self.attention = eqx.nn.MultiheadAttention(2, 8, key=key)
                self.mlp = eqx.nn.MLP(8, 8, 16, 1, jax.nn.gelu, key=key)
            def __call__(self, x):
                y = jax.vmap(self.norm)(x)
                x = x + self.attention(y, y, y)
                return x + jax.vmap(self.mlp)(jax.vmap(self.norm)(x))

        def model(blocks, x):
            for block in blocks:
                x = block(x)
            return x

        def loss(blocks, x):
            return jnp.square(model(blocks, x)).mean()

        @eqx.filter_jit
        def train(blocks, x):
            return eqx.filter_value_and_grad(loss)(blocks, x)

        print(f"{train([Block(jax.random.key(i)) for i in range(6)], jnp.eye(4, 8))[0]:.3f}")
    """
    project.write("lm.py", code)
    lines = project.run_cli(
        "suggest", "--write", "lm.py", "--", "--json", "a b"
    ).stdout.splitlines()
    assert 'split = ["lm:Block.__call__"]' in (project.path / "pyproject.toml").read_text()
    assert lines[-1] == "cachekit run lm.py --json 'a b'"
    process = project.run_cli(*shlex.split(lines[-1])[1:])
    assert process.stdout.splitlines() == lines[:1]
    # Two passes for the first block, whose input has no tangent, and two for all the rest.
    assert "0 loaded, 4 compiled" in process.stderr and "Inlined" not in process.stderr


@pytest.mark.slow
def test_context_manager_fills_in_report():
    import workloads

    with cachekit.suggest() as report:
        fit, arguments = workloads.diffrax_gradient(lambda f: f, steps=1)
        jax.jit(fit).lower(*arguments)
    assert report.names == ["diffrax:diffeqsolve"]
    assert repr(report).endswith('cachekit.split("diffrax:diffeqsolve", trace="cached")')


SLOW_SCRIPT = """
    import sys, jax
    def physics(x):
        {}
        return x
    jax.jit(lambda x: physics(x) + 1).lower(1.0)
""".format("; ".join(["x = x * 0.9 + 0.1"] * 300))


@pytest.mark.parametrize(
    ("exit_statement", "status", "expected_stderr"),
    [
        ("raise OSError('no display')", 1, 'train.py", line 7, in <module>'),
        ("sys.exit('no display')", 1, "no display"),
        ("sys.exit(3)", 3, ""),
    ],
)
def test_failing_script_still_gets_report(project, exit_statement, status, expected_stderr):
    project.write("train.py", f"{SLOW_SCRIPT}    {exit_statement}")
    process = project.run_cli("suggest", "--json", "train.py", status=status)
    assert (
        "--split train:physics" in json.loads(process.stdout)["command"]
        and expected_stderr in process.stderr
    )


def test_command_lists_names_when_write_fails(project):
    project.write("train.py", SLOW_SCRIPT)
    project.write("pyproject.toml", "[project")
    process = project.run_cli("suggest", "--write", "train.py", status=2)
    assert "--split train:physics" in process.stdout and "Cannot write to" in process.stderr


@pytest.mark.parametrize("invocation", [["sweep.py"], ["-m", "sweep"]])
def test_options_after_script_are_passed_to_it(project, invocation):
    project.write("sweep.py", "import sys; print(sys.argv[1:])")
    arguments = ["-m", "lr=1,2", "--help", "--json", "--write", "--", "--cache-dir"]
    assert project.run_cli("suggest", *invocation, *arguments).stdout.startswith(
        f"{arguments}\nPrograms: 0"
    )


MODEL_SCRIPT = """
    import random, jax, jax.numpy as jnp
    def iterate(x):
        for _ in range(300):
            x = x * 0.5 + 1
        return x
    class Model:
        def store_input(self, x):
            self.last = x
            for _ in range(300):
                x = x * 0.5 + 1
            return x
        def draw_noise(self, x):
            for _ in range(300):
                x = x * 0.5 + random.random()
            return x
"""


def test_suggestion_that_cannot_be_split_falls_back_with_a_warning(project, cache_dir):
    code = """
    model = Model()
    def loss(x):
        print("traced")
        random.seed(0)
        return iterate(x) + model.store_input(x) + model.draw_noise(x) + model.last
    print(f"{jax.jit(loss)(1.0):.3f}")
    """
    project.write("train.py", MODEL_SCRIPT + code)
    process = project.run_cli("suggest", "--json", "train.py")
    report = json.loads(process.stdout)
    assert {function["name"]: function["always_traced"] for function in report["functions"]} == {
        "train:iterate": "",
        "train:Model.store_input": "",
        "train:Model.draw_noise": "",
    }
    assert report["left_out"] == {} and not list(cache_dir.glob("*.entry"))
    assert process.stderr.count("traced") == 1
    for _ in range(2):
        split_run = project.run_cli("run", "--json", *shlex.split(report["command"])[2:])
        summary = json.loads(split_run.stderr.splitlines()[-1])
        assert split_run.stdout == process.stderr
        assert "Model.store_input is inlined, not split" in split_run.stderr
        assert summary["inlined"] == ["Model.store_input"]
        assert "Model.draw_noise" in summary["always_traced"]


def test_worker_programs_count_and_script_configures_jax(project):
    code = """
    if __name__ == "__main__":
        subprocess.run([sys.executable, "-c", "import train; train.run_job()"], check=True)
        os.abort()
    """
    start = """
    import os, subprocess, sys
    os.environ["JAX_ENABLE_X64"] = "1"
    def run_job(): assert jax.jit(lambda x: iterate(x) + 1)(1.0).dtype == "float64"
    """
    project.write("train.py", start + MODEL_SCRIPT + code)
    process = project.run_cli("suggest", "train.py", status=128 + 6)
    assert process.stdout.endswith("cachekit run --split train:iterate --trace cached train.py\n")


class Iterate:
    def __call__(self, x):
        for _ in range(300):
            x = x * 0.5 + 1
        return x


def test_function_under_nnx_jit_is_suggested_and_runs_once():
    from flax import nnx

    @nnx.jit
    def train(count):
        count[...] = Iterate()(count[...]) * 0 + count[...] + 1

    count = nnx.Variable(jax.numpy.zeros(()))

    with cachekit.suggest() as report:
        train(count)
    assert report.names == [f"{__name__}:Iterate.__call__"] and count[...] == 1


def test_many_axis_lengths_get_padding_advice(project):
    code = """
score = jax.jit(lambda rows: rows.sum(0))
for n in range(5, 35): score.lower(jax.ShapeDtypeStruct((n, 8), "float32"))
"""
    (advice,) = run_suggest(project, code)["many_shapes"]
    assert "30 shapes" in advice and "axis 0 of rows" in advice and "8 or 16 or 32 or 34" in advice
