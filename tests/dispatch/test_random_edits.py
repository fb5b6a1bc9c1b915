"""Seeded edits and call sequences. Every entry point must match plain JAX, whatever is cached.

Set `EXAMPLES=200` for the long mode.
"""

import json
import os
import random

import pytest
from helpers import finish

ROUNDS = max(int(os.environ.get("EXAMPLES", "12")) // 12, 1)

# Each value that a function reads or contains: its setup code, and an expression that reads it.
DEPENDENCIES = {
    "literal": ("", "{n}"),
    "global": ("GAIN = {n}", "GAIN"),
    "default": ("def get_default(x={n}): return x", "get_default()"),
    "annotation": ("def annotated(x: {n}): ...", "annotated.__annotations__['x']"),
    "Annotated": ("Gain = typing.Annotated[float, {n}]", "typing.get_args(Gain)[1]"),
    "docstring": ("def documented(): '{n}'", "int(documented.__doc__)"),
    "attribute": ("box = types.SimpleNamespace(n={n})", "box.n"),
    "array": ("TABLE = np.full(300, {n}.0)", "jnp.asarray(TABLE)[7]"),
    "file": ("write('gain', '{n}')", "int(open('gain').read())"),
    "file size": (
        "write('data/a', 'x' * {n})",
        "sum(x.stat().st_size for x in os.scandir('data'))",
    ),
    "variable": ("os.environ['GAIN'] = '{n}'", "int(os.environ['GAIN'])"),
    "optional module": (
        "[*map(os.remove, glob.glob('extra*.py'))]; write('extra{n}.py', ''); invalidate_caches()",
        "sum(i for i in range(9) if find_spec(f'extra{{i}}'))",
    ),
    "composite": ("composite = jax.lax.composite(lambda x: x * {n}, 'a.b')", "composite(x) / x"),
    "branch": ("", "jax.lax.cond(x > 0, lambda: {n}.0, lambda: 0.0)"),
    "reducer": (
        "",
        "jax.lax.reduce(jnp.zeros(4), 0.0, lambda a, b: jnp.maximum(a, b).clip({n}), [0])",
    ),
    "rule": (
        "custom_fn = jax.custom_jvp(lambda x: x); custom_fn.defjvps(lambda t, *_: t * {n})",
        "jax.grad(custom_fn)(x)",
    ),
    "lowering rule": (
        "mlir.register_lowering(custom_p, mlir.lower_fun(lambda x: x * 0 + {n}, False))",
        "custom_p.bind(x)",
    ),
}
HARNESS = """
import gc, glob, json, os, pathlib, sys, types, typing, warnings
from importlib import invalidate_caches
from importlib.util import find_spec
import cachekit, jax, jax.extend, jax.numpy as jnp, numpy as np
from jax.interpreters import mlir
warnings.simplefilter("ignore", cachekit.CachekitWarning)
sys.path.insert(0, os.getcwd())
os.makedirs("data", exist_ok=True)
custom_p = jax.extend.core.Primitive("custom_p")
custom_p.def_abstract_eval(lambda x: x)
def write(name, text): pathlib.Path(name).write_text(text)
def make_enabled_jit(**options):
    def wrap(f):
        def call(x, f=jax.jit(f)):
            with cachekit.enable(**options):
                return f(x)
        return call
    return wrap
ENTRY_POINTS = [
    cachekit.jit,
    lambda f: jax.jit(cachekit.cached_subfunction(f)),
    lambda f: jax.jit(cachekit.cached_subfunction(f, trace="cached")),
    make_enabled_jit(),
    make_enabled_jit(constants="dynamic"),
]
"""


def run_script(project, code, *args, **env):
    project.write("job.py", HARNESS + code)
    process = finish(project.start_python("job.py", *args, **env), 600)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_edit_is_detected_within_and_across_processes(project, seed):
    code = """
results = []
for setup, value in json.loads(sys.argv[1]):
    if "lowering" in setup:  # Plain JAX also caches the result of the old rule.
        jax.clear_caches()
    values = []
    for entry_point in [jax.jit, *ENTRY_POINTS]:
        exec(compile(f"{setup}\\ndef f(x): return x * ({value})", "edited.py", "exec"))
        values.append(float(entry_point(f)(np.float32(1))))
    results.append(values)
print(json.dumps(results))
"""
    rng = random.Random(seed)
    numbers = {name: rng.sample(range(2, 9), 3) for name in DEPENDENCIES}
    for indices in ([0, 1], [2]):  # Each iteration is a new process.
        names = rng.sample([*DEPENDENCIES], len(DEPENDENCIES))
        edits = [(name, numbers[name][index]) for name in names for index in indices]
        sources = [[template.format(n=n) for template in DEPENDENCIES[name]] for name, n in edits]
        results = run_script(project, code, json.dumps(sources))
        stale_edits = [
            (name, n) for (name, n), row in zip(edits, results, strict=True) if {*row} != {n}
        ]
        assert stale_edits == []


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_call_sequence_matches_jax_on_cold_and_warm_cache(project, seed):
    """JAX reuses a trace for as long as its function is alive, and so must `cachekit.jit`."""
    code = """
def make_function():
    return lambda x: jax.nn.relu(x) * state["gain"] * weights[0] * int(open("gain").read())
jit = {"jax": jax.jit, "cachekit": cachekit.jit}[sys.argv[1]]
results = []
functions = {}
state = {"gain": 1.0}
weights = np.ones(3, np.float32)
write("gain", "1")
for action, slot, n in json.loads(sys.argv[2]):
    if action == "build":
        (f := jit(make_function()))(np.float32(1))
        functions[slot] = f
    elif action == "change":
        state["gain"] = float(n)
    elif action == "write":
        write("gain", str(n))
    elif action == "drop":
        f = functions.pop(slot, None) and None
        gc.collect()
    elif action == "clear":
        jax.clear_caches()
    elif slot in functions:
        transform = jax.grad if action == "grad" else lambda f: f
        results.append(float(transform(functions[slot])(np.float32(1))))
print(json.dumps(results))
"""
    rng = random.Random(seed)
    actions = ["build"] * 3 + ["call", "grad"] * 3 + ["change", "write"] * 2 + ["drop", "clear"]
    for _ in range(2):  # Each iteration runs in new processes.
        steps = [(rng.choice(actions), rng.randrange(2), rng.randrange(1, 3)) for _ in range(50)]
        expected, *actual = (
            run_script(project, code, library, json.dumps(steps))
            for library in ("jax", "cachekit", "cachekit")
        )
        assert actual == [expected, expected] and len(set(expected)) > 1
