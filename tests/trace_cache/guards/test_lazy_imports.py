"""A lazy import neither prevents a stored trace nor hides an edit to its module."""

import sys
import types

import jax
import pytest

import cachekit
from cachekit import cached_subfunction

SCRIPT = """
    __lazy_modules__ = ["listed"]
    import listed
    lazy import plain, package.inner, missing
    lazy import package.aliased as aliased
    lazy from members import GAIN, scale
    lazy from package import member
    lazy from exporter import EXPORTED
    lazy from toylib import double, Tensor
    lazy from fractions import Fraction
    lazy import unused_library
    sys.set_lazy_imports("all")
    import by_mode

    def annotated(x: Tensor) -> Tensor: return x * float(os.environ["GAIN"])
    functions = {
        "annotation": lambda x: jax.jit(annotated)(x),
        "__lazy_modules__": lambda x: x * listed.GAIN,
        "module": lambda x: x * plain.GAIN,
        "submodule": lambda x: x * package.inner.GAIN,
        "alias": lambda x: x * aliased.GAIN,
        "member": lambda x: scale(x) * GAIN / GAIN,
        "submodule as a member": lambda x: x * member.GAIN,
        "re-export": lambda x: x * EXPORTED,
        "mode": lambda x: x * by_mode.TABLE[0],
        "standard library": lambda x: x * float(Fraction(plain.GAIN)),
        "untaken branch": lambda x: x * plain.GAIN if x.ndim == 0 else (missing, unused_library),
    }
    result = {}
    for name, function in functions.items():
        with cachekit.record() as case_log:
            subfunction = cached_subfunction(function, trace="cached", name=name)
            result[name] = [subfunction(1.0), subfunction(1.0), case_log.traces]
    assert "unused_library" not in sys.modules
"""


def test_unchanged_modules_skip_the_trace_and_edited_ones_do_not(project):
    site = "base/lib/python{}.{}/site-packages".format(*sys.version_info)
    project.write(f"{site}/toylib.py", "class Tensor: pass")
    project.write(f"{site}/unused_library.py", "")
    project.write("package/__init__.py", "")
    project.write("exporter.py", "lazy from origin import GAIN as EXPORTED")
    modules = ["listed", "plain", "members", "origin"]
    modules += ["package/inner", "package/aliased", "package/member"]
    for gain, trace_count in [(2, 1), (2, 0), (3, 1)]:
        for module in modules:
            project.write(f"{module}.py", f"GAIN = {gain}\nscale = lambda x: x * {gain}")
        project.write("by_mode.py", f"import jax.numpy as jnp\nTABLE = jnp.full(1, {gain})")
        result = project.run(
            f"sys.path.append({str(project.path / site)!r})",
            SCRIPT,
            GAIN=gain,
            PYTHONUSERBASE=project.path / "base",
        ).result
        assert result == {name: [gain, gain, trace_count] for name in result}


@pytest.fixture
def load_script(tmp_path, monkeypatch):
    """Return a function that runs source code beside a module `lazy_helpers`."""
    source = "GAIN = 2.0\ncalls = []\ndef tick():\n calls.append(1)\n return len(calls)"
    (tmp_path / "lazy_helpers.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def load(source):
        module = types.ModuleType("lazy_script")
        exec(compile(source, "<lazy script>", "exec"), vars(module))
        return module

    yield load
    sys.modules.pop("lazy_helpers", None)


def test_default_mode_resolves_no_import_that_the_function_does_not_use(load_script):
    script = load_script(
        "lazy import lazy_helpers\n"
        "def f(x: lazy_helpers.Array): return x * lazy_helpers.GAIN if x.ndim else x"
    )
    subfunction = cached_subfunction(script.f)
    with cachekit.record() as log:
        assert subfunction(1.0) == subfunction(1.0) == jax.jit(lambda x: subfunction(x))(1.0) == 1
    assert log.traces == 1
    assert "lazy_helpers" not in sys.modules


@pytest.mark.parametrize("trace", ["always", "cached"])
def test_change_after_import_is_detected(load_script, trace):
    script = load_script("lazy import lazy_helpers\nf = lambda x: x * lazy_helpers.GAIN")
    subfunction = cached_subfunction(script.f, trace=trace)
    assert subfunction(1.0) == 2
    sys.modules["lazy_helpers"].GAIN = 3.0
    assert subfunction(1.0) == jax.jit(lambda x: subfunction(x))(1.0) == 3


def test_side_effect_in_lazily_imported_module_is_repeated(load_script):
    script = load_script("lazy from lazy_helpers import tick\nf = lambda x: x * tick()")
    subfunction = cached_subfunction(script.f)
    assert [subfunction(1.0) for _ in range(3)] == [1, 2, 3]


def test_failed_import_raises_from_trace(load_script):
    script = load_script("lazy from lazy_helpers import absent\nf = lambda x: x * absent")
    with pytest.raises(ImportError, match="absent"):
        cachekit.jit(script.f)(1.0)
