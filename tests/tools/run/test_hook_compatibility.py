"""Splitting by name coexists with other import hooks, trace functions and debuggers."""

import importlib
import importlib.util
import json
import sys

import jax
import jaxtyping
import pytest

import cachekit

NUMERICS = """
    import jax.numpy as jnp
    def smooth(x):
        assert x.ndim == 0
        return jnp.tanh(x) * 2
"""
TRAIN = """\
import sys, jax
{prologue}
def step(x):
    return x * 2
print(jax.jit(lambda x: step(x) + 1)(1.0))
{epilogue}
"""


@pytest.fixture
def numerics(project, monkeypatch):
    project.write("numerics.py", NUMERICS)
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("numerics", None)


def is_split(module):
    return "smooth" in str(jax.make_jaxpr(lambda x: module.smooth(x))(1.0))


def run_with_summary(project, *arguments, **options):
    process = project.run_cli("run", "--json", *arguments, **options)
    return process.stdout, json.loads(process.stderr.splitlines()[-1])


@pytest.mark.parametrize("is_cachekit_first", [True, False])
def test_split_coexists_with_jaxtyping_hook(numerics, is_cachekit_first, monkeypatch):
    # jaxtyping 0.3.11 does not match two signatures of Python 3.15, with or without cachekit.
    source_to_code = jaxtyping._import_hook._JaxtypingLoader.source_to_code
    monkeypatch.setattr(
        "jaxtyping._import_hook._JaxtypingLoader.source_to_code",
        lambda loader, data, path, *_: source_to_code(loader, data, path),
    )
    monkeypatch.setattr(
        "jaxtyping._import_hook.cache_from_source",
        lambda path, *_, **options: importlib.util.cache_from_source(path, **options),
    )
    hooks = [
        lambda: cachekit.split("numerics:smooth"),
        lambda: jaxtyping.install_import_hook("numerics", None),
    ]
    first, second = hooks if is_cachekit_first else reversed(hooks)
    with first(), second():
        module = importlib.import_module("numerics")
        assert is_split(module) and "Jaxtyping" in type(module.__spec__.loader).__name__
    assert not is_split(module) and module.smooth.__wrapped__


@pytest.mark.parametrize("is_imported", [True, False])
def test_split_survives_reload_and_reimport(numerics, project, is_imported):
    if is_imported:
        importlib.import_module("numerics")
    with cachekit.split("numerics:smooth"):
        module = importlib.import_module("numerics")
        project.write("numerics.py", NUMERICS.replace("* 2", "* 0 + 7"))
        assert is_split(importlib.reload(module)) and jax.jit(module.smooth)(1.0) == 7
        del sys.modules["numerics"]
        module = importlib.import_module("numerics")
        assert is_split(module)
    assert not is_split(module) and not is_split(importlib.reload(module))


@pytest.mark.parametrize("is_lazy", [True, False])
def test_manually_loaded_module_is_split(numerics, project, is_lazy):
    with cachekit.split("numerics:smooth"):
        spec = importlib.util.spec_from_file_location("numerics", project.path / "numerics.py")
        if is_lazy:
            spec.loader = importlib.util.LazyLoader(spec.loader)
        module = sys.modules["numerics"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        assert ("smooth" in object.__getattribute__(module, "__dict__")) != is_lazy
        assert is_split(module)


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_module_with_pytest_assertion_rewriting_is_split(numerics, project, mode):
    project.write("conftest.py", "import pytest; pytest.register_assert_rewrite('numerics')")
    code = """
        import jax, numerics, pytest
        def increment(x): return x + 1
        def test_smooth():
            jax.jit(lambda x: increment(numerics.smooth(x)))(1.0)
            with pytest.raises(AssertionError, match="assert 1 == 0"):
                numerics.smooth.__wrapped__(jax.numpy.ones(2))
    """
    project.write("test_job.py", code)
    names = "numerics:smooth,test_job:increment"
    _, summary = run_with_summary(
        project, "--split", names, "-m", "pytest", f"--import-mode={mode}"
    )
    assert summary["compiles"] == 2


TRACER = """
    import sys
    lines = []
    def on_trace(frame, event, argument):
        if frame.f_code.co_filename.endswith("train.py"):
            if event == "line" and frame.f_code.co_name != "<lambda>":
                lines.append(frame.f_lineno)
            {reinstall}
            return on_trace
"""


@pytest.mark.parametrize(
    ("start", "prologue", "expected"),
    [
        ("sys.settrace(on_trace)", "import sitecustomize", [1, 2, 3, 5, 4, 6]),
        ("", "import sitecustomize; sys.settrace(sitecustomize.on_trace)", [4]),
    ],
    ids=["before the script", "by the script"],
)
@pytest.mark.parametrize(
    "reinstall", ["pass", "sys.settrace(on_trace)"], ids=["plain", "as coverage"]
)
def test_trace_function_sees_every_line(project, start, prologue, expected, reinstall):
    project.write("site/sitecustomize.py", TRACER.format(reinstall=reinstall) + f"    {start}")
    epilogue = "print(sys.gettrace() is sitecustomize.on_trace, sitecustomize.lines)"
    project.write("train.py", TRAIN.format(prologue=prologue, epilogue=epilogue))
    site = project.path / "site"
    output, summary = run_with_summary(
        project, "--split", "train:step", "train.py", PYTHONPATH=site
    )
    assert (output, summary["compiles"]) == (f"3.0\nTrue {expected}\n", 1)


@pytest.mark.parametrize("pdb_mode", ["set_trace", "module"])
def test_script_is_split_under_pdb(project, pdb_mode):
    prologue = ""
    pdb_arguments = []
    if pdb_mode == "set_trace":
        prologue = (
            "import io, pdb; pdb.Pdb(None, io.StringIO('next\\ncontinue'), sys.stdout).set_trace()"
        )
    else:
        pdb_arguments = ["-m", "pdb", "-c", "continue", "-c", "quit"]
    project.write("train.py", TRAIN.format(prologue=prologue, epilogue=""))
    output, summary = run_with_summary(project, "--split", "train:step", *pdb_arguments, "train.py")
    assert "3.0" in output and summary["compiles"] == 1
