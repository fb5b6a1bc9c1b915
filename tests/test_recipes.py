"""The scripts in examples/ are split, and not compiled again after an edit."""

import functools
import json
import os
import re
import sys
from pathlib import Path

import jax
import pytest
from helpers import QUICK_COMPILES, finish

import cachekit

pytestmark = pytest.mark.slow


def read_example(name):
    return (Path(__file__).parents[1] / "examples" / name).read_text()


def extract_command(code):
    """Return the arguments of the `cachekit` command that a script's docstring gives."""
    return re.search(r"(?s)  cachekit (run .*?\.py)", code)[1].replace("\\", "").split()


def apply_edit(code):
    assert "0.01" in code
    return code.replace("0.01", "0.02")


def test_a_sweep_compiles_its_loop_once(project, cache_dir):
    code = read_example("sweep.py")
    project.write("sweep.py", code)
    subcommand, *arguments = extract_command(code)
    project.run_cli(subcommand, *arguments, 1e-4, 3e-3, **QUICK_COMPILES)
    again = project.run_cli(subcommand, "--json", *arguments, 1e-3, **QUICK_COMPILES)
    assert json.loads(again.stderr.splitlines()[-1])["jax_compiles"] == 0
    assert sum("train" in x.name for x in cachekit.Cache(cache_dir).ls()) == 1
    plain = finish(project.start_python("sweep.py", 1e-3, **QUICK_COMPILES))
    assert again.stdout == plain.stdout != ""


def test_ppo_example_compiles_nothing_after_an_edit(project):
    code = "import gc; gc.disable()\n" + read_example("playground_ppo.py")  # That is much quicker.
    subcommand, *arguments = extract_command(code)
    runs = []
    for text in (code, apply_edit(code)):
        project.write("playground_ppo.py", text)
        done = project.run_cli(subcommand, "--json", *arguments, seconds=500, **QUICK_COMPILES)
        runs.append((float(done.stdout.split()[-1]), json.loads(done.stderr.splitlines()[-1])))
    (before, first), (after, second) = runs
    assert (first["compiles"], first["inlined"], first["never_called"]) == (2, [], [])
    assert (second["compiles"], second["traces"], second["hits"]) == (0, 0, 2)
    assert first["jax_compiles"] and not second["jax_compiles"]
    assert before - 1 < after < before < 50  # Each of 50 steps earns at most 1.


def test_suggest_names_the_physics_of_playground():
    from mujoco_playground import registry

    environment = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    with cachekit.suggest() as found:
        state = jax.jit(environment.reset).lower(jax.random.key(0)).out_info
        jax.jit(lambda x: environment.step(x, x.obs[:1]).reward + x.reward).lower(state)
    assert sorted(found.names) == ["mujoco.mjx:forward", "mujoco.mjx:step"]


def test_the_warp_back_end_is_inlined_before_any_trace(monkeypatch):
    import mujoco
    from mujoco import mjx

    reference = mujoco.MjModel.from_xml_string("<mujoco/>")
    model = mjx.put_model(reference, impl="warp")
    data = mjx.make_data(reference, impl="warp")
    step = cachekit.cached_subfunction(lambda model, data: data.time + 1)
    with pytest.warns(cachekit.CachekitWarning, match='impl="jax"'), cachekit.record() as log:
        assert step(model, data) == 1
    assert (log.traces, log.fallbacks) == (0, 1)


@pytest.mark.parametrize("name", ["diffrax_in_numpyro.py", "nnx_blocks.py"])
def test_decorated_example_compiles_nothing_after_an_edit(project, name):
    code = read_example(name)
    run = functools.partial(project.run, seconds=300, **QUICK_COMPILES)
    first = run(code)
    second = run(apply_edit(code))
    assert first.compiles and not first.fallbacks
    assert (second.compiles, second.traces, second.fallbacks) == (0, 0, 0)
    inline = "2.0" if "numpyro" in name else run(apply_edit(code), CACHEKIT_DISABLE=1).stdout
    assert second.stdout.strip() == inline.strip()


def test_notebook_example_splits_the_solver(project):
    code = f"""
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in {read_example("notebook.py").split("# %%")[1:]!r}:
            shell.run_cell("#" + cell).raise_error()
    """
    run = project.run(code, seconds=300, IPYTHONDIR=project.path, **QUICK_COMPILES)
    assert "diffrax:diffeqsolve" in run.stdout and run.stdout.split()[-1] == "-0.26"
    assert run.compiles and not run.fallbacks


def test_the_step_of_a_playground_environment_is_split_and_skips_its_trace(project):
    """It writes to `state.metrics`, and its class leads to all of Warp's kernels."""
    code = """
        from mujoco import mjx
        from mujoco_playground import registry

        def bypass(physics):  # The fingerprint still reaches it, and nothing has to compile it.
            return lambda model, data: data if data.qpos.size else physics(model, data)

        mjx.step = bypass(mjx.step)
        mjx.forward = bypass(mjx.forward)
        environment = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
        shapes = jax.eval_shape(environment.reset, jax.random.PRNGKey(0))
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        step = cached_subfunction(environment.step, trace="cached")

        @jax.jit
        def metric(state):
            step(state, jnp.ones(1) / 2)
            return state.metrics["reward/small_control"]

        result = metric(state).item()
    """
    first, second = (project.run(code, before="gc.disable()") for _ in range(2))
    assert (first.traces, first.compiles, first.fallbacks) == (1, 1, 0)
    assert (second.traces, second.compiles, second.fallbacks) == (0, 0, 0)
    assert first.result == second.result == pytest.approx(0.95)


def run_in_shell(project, lines, **env):
    """Run the manual's commands as they are printed."""
    tool = project.write("bin/cachekit", f'#!/bin/sh\nexec {sys.executable} -m cachekit "$@"')
    tool.chmod(0o755)
    path = os.pathsep.join([str(tool.parent), os.path.dirname(sys.executable), os.environ["PATH"]])
    command = f"import os; os.execvp('sh', ['sh', '-ec', {lines!r}])"
    done = finish(project.start_python("-c", command, PATH=path, **env), 400)
    assert done.returncode == 0, done.stderr
    return done


def find_recipe(word):
    page = (Path(__file__).parents[1] / "docs/warming.md").read_text()
    return next(x for x in re.findall(r"(?s)```sh\n(.*?)```", page) if word in x)


def test_a_server_starts_from_a_bundle_with_no_compile_and_no_trace(project):
    project.write("server.py", code := read_example("server.py"))
    lines = find_recipe("server.py:jobs").replace("/opt/cachekit", str(project.path / "opt"))
    *tokens, counts = run_in_shell(project, lines, **QUICK_COMPILES).stdout.splitlines()[-9:]
    assert counts == "0 compiles and 0 traces"
    project.write("plain.py", code.replace("cachekit.jit", "jax.jit"))
    assert (
        finish(project.start_python("plain.py", **QUICK_COMPILES)).stdout.splitlines()[:8] == tokens
    )
    assert len(set(tokens)) > 4


def test_the_recipe_for_ci_stores_what_the_tests_compile(project):
    project.write(
        "test_it.py", "import jax\ndef test_it(): assert jax.jit(lambda x: x * 2)(1) == 2"
    )
    runs = [run_in_shell(project, find_recipe("pytest")).stderr for _ in range(2)]
    assert "0 loaded, 0 compiled.\n" not in runs[0] and "loaded, 0 compiled.\n" in runs[1]
