"""A change to any dependency of a stored trace gives the new result in the next process.

Each case is a function that gives `x * V`. All run in the same three processes: one stores
the traces, one shows that they are skipped, and one runs after V has changed, with the old mtimes.
"""

import os
import re

import pytest
from helpers import Project

FILES = {
    "helper.py": """
        SCALE = V
        def times(x): return x * V
        def times_scale(x): return x * SCALE
    """,
    "settings.py": "gain_1 = V",
    "lazy.py": "def times(x): return x * V",
    "site/upgraded/__init__.py": "def times(x): return x * V",
    "site/patched/__init__.py": """
        LIMIT = 1
        def _inner(x): return x
        def outer(x): return _inner(x)
        def limited(x): return x * LIMIT
    """,
    "gain.txt": "V",
}
SETUP = """
    import contextvars, dataclasses, functools, pathlib, types
    import equinox as eqx, helper, lazy, patched, settings, upgraded
    options, arguments = {}, {}
"""
CASES = {
    "own_body": "def own_body(x): return x * V",
    "helper_in_another_file": "def helper_in_another_file(x): return helper.times(x)",
    "global_of_a_helper": "def global_of_a_helper(x): return helper.times_scale(x)",
    "module_global": "GAIN = V\ndef module_global(x): return x * GAIN",
    "numpy_table": """
        TABLE = np.ones(5000, np.float32)
        TABLE[2500] = V
        def numpy_table(x): return x * jnp.max(TABLE)
    """,
    "jax_array": "WEIGHT = jnp.asarray(V)\ndef jax_array(x): return x * WEIGHT",
    "closure_cell": "closure_cell = (lambda gain: lambda x: x * gain)(V)",
    "default": "def default(x, gain=V): return x * gain",
    "keyword_default": "def keyword_default(x, *, gain=V): return x * gain",
    "partial": "partial = functools.partial(jnp.multiply, V)",
    "class_attribute": """
        class Base: gain = V
        class Derived(Base): pass
        def class_attribute(x): return x * Derived().gain
    """,
    "method": """
        class Gain:
            @property
            def value(self): return V
            def apply(self, x): return x * self.value
        method = Gain().apply
    """,
    "config_attribute": """
        CONFIG = types.SimpleNamespace(inner=dataclasses.make_dataclass("C", ["g"], slots=True)(V))
        def config_attribute(x): return x * CONFIG.inner.g
    """,
    "context_variable": """
        CONTEXT = contextvars.ContextVar("gain", default=V)
        def context_variable(x): return x * CONTEXT.get()
    """,
    "filter_jit": "filter_jit = functools.partial(eqx.filter_jit(lambda x: x * V))",
    "dict_entry": "GAINS = {'a': [V]}\ndef dict_entry(x): return x * GAINS['a'][0]",
    "computed_attribute": "def computed_attribute(x): return x * getattr(settings, f'gain_{1}')",
    "identity": """
        A, B = object(), object()
        MODE = A if V == 2 else B
        def identity(x): return x * (2 if MODE is A else 3 if MODE is B else 0)
    """,
    "environment": "def environment(x): return x * float(os.environ['GA' + 'IN'])",
    "environment_in_a_custom_rule": """
        scaled = jax.custom_jvp(lambda x: x * float(os.getenv("GAIN")))
        scaled.defjvps(lambda t, _, x: t)
        def environment_in_a_custom_rule(x): return scaled(x)
    """,
    "monkeypatched_helper": """
        lazy.times = lambda x: x * V
        def monkeypatched_helper(x): return lazy.times(x)
    """,
    "import_inside": """
        def import_inside(x):
            from helper import times
            return times(x)
    """,
    "monkeypatched_library": """
        patched._inner = lambda x: x * V
        def monkeypatched_library(x): return patched.outer(x)
    """,
    "constant_of_a_library": """
        patched.LIMIT = V
        def constant_of_a_library(x): return patched.limited(x)
    """,
    "monkeypatched_jax": """
        jnp.cbrt = jnp.add if V == 2 else jnp.subtract
        def monkeypatched_jax(x): return x * jnp.cbrt(2.5, -0.5)
    """,
    "custom_vjp_rule": """
        custom_vjp_rule = jax.custom_vjp(lambda x: x)
        custom_vjp_rule.defvjp(lambda x: (x, None), lambda _, g: (g * V,))
    """,
    "warm_jit": """
        JIT_GAIN = 7
        jitted = jax.jit(lambda x: x * JIT_GAIN)
        jitted(1.0)
        JIT_GAIN = V
        def warm_jit(x): return jitted(x)
    """,
    "warm_cache": """
        read_gain = functools.lru_cache(8)(lambda: float(open("gain.txt").read()))
        read_gain()
        def warm_cache(x): return x * read_gain()
    """,
    "upgraded_package": "def upgraded_package(x): return upgraded.times(x)",
    "branch_not_taken": """
        TAKEN = V == 3
        def rare(x): return x * 3
        def branch_not_taken(x): return rare(x) if TAKEN else x * 2
    """,
    "static_field": """
        class Scale(eqx.Module):
            gain: float = eqx.field(static=True)
        def static_field(x, scale): return x * scale.gain
        arguments["static_field"] = [Scale(V)]
    """,
    "static_leaf": """
        def static_leaf(x, times): return times(x)
        arguments["static_leaf"] = [lambda x: x * V]
    """,
    "file_in_depends_on": """
        def file_in_depends_on(x): return x * float(open("gain.txt").read())
        options["file_in_depends_on"] = {"depends_on": [pathlib.Path("gain.txt")]}
    """,
}
CALL_ALL_CASES = """
    result = {}
    for name in NAMES:
        decorate = cached_subfunction(trace="cached", name=name, **options.get(name, {}))
        fun = decorate(globals()[name])
        with cachekit.record() as case_log:
            if name == "custom_vjp_rule":
                value = jax.grad(fun)(1.0)
            else:
                value = fun(1.0, *arguments.get(name, ()))
        result[name] = [value, [event.reason for event in case_log.events if event.kind == "trace"]]
"""


@pytest.fixture(scope="module")
def results_by_run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("mutations"))
    site_packages_setup = """
        import site
        sys.path.insert(0, packages := os.path.abspath("site"))
        site.getsitepackages = lambda old=site.getsitepackages(): [*old, packages]
    """

    def run_script(value, edit=""):
        for name, text in FILES.items():
            os.utime(project.write(name, re.sub(r"\bV\b", value, text)), (1e9, 1e9))
        cases = [re.sub(r"\bV\b", value, text) for text in CASES.values()]
        return project.run(
            *[edit, SETUP, *cases, f"NAMES = {list(CASES)}", CALL_ALL_CASES],
            before=site_packages_setup,
            CACHEKIT_DIR=project.path / "cache",
            GAIN=value,
            UNRELATED=len(edit),
        ).result

    return (
        run_script("2.0"),
        run_script("2.0", "# A comment.\n\ndef outer(): pass\n"),
        run_script("3.0"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_changed_dependency_invalidates_stored_trace(results_by_run, name):
    recorded, skipped, changed = (results[name] for results in results_by_run)
    assert (recorded[0], skipped, changed[0]) == (2, [2, []], 3)
