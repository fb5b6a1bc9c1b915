"""`watch` and `no_recompiles` have no side effects, and their reports reach the user."""

import concurrent.futures
import gc
import html.parser
import json
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import cache_key, compiler, monitoring, pjit

import cachekit
from cachekit._jax import patch_points

VECTOR_2 = jnp.ones(2)


def test_jax_state_is_restored():
    def get_jax_state():
        modules = [dict(vars(module)) for module in (pjit, compiler, cache_key)]
        return modules, monitoring.get_event_listeners(), monitoring.get_event_duration_listeners()

    before = get_jax_state()
    with pytest.raises(ZeroDivisionError), cachekit.watch(), cachekit.no_recompiles():
        jax.jit(lambda x: 1 / 0)(1)
    assert get_jax_state() == before


def test_no_array_is_kept_alive():
    fun = jax.jit(lambda x: x + 1)
    with cachekit.watch() as report:
        arrays = [jnp.ones(n) for n in (1, 2)]
        arrays += map(fun, arrays[:])
        references = list(map(weakref.ref, arrays))
        del arrays
        gc.collect()
        assert report and not any(reference() is not None for reference in references)


def test_findings_from_all_threads_are_merged():
    def compile_three_shapes(i):
        fun = jax.jit(eval(f"lambda x{i}: x{i} + 1"))
        for n in range(1, 4):
            fun(np.ones(n))

    with cachekit.watch() as report, concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(compile_three_shapes, range(8)))
    assert [(finding.count, finding.causes[0].kind) for finding in report.findings] == [
        (16, "shape")
    ]


def test_findings_are_sorted_by_cost():
    def return_input(x):
        return x

    def sort_repeatedly(x):
        return [jnp.sort(x * i) for i in range(30)]

    with cachekit.watch() as report:
        for fun in (return_input, sort_repeatedly):
            jax.jit(fun)(np.ones(2))
            jax.jit(fun)(np.ones(3))
    assert [finding.function for finding in report.findings] == ["sort_repeatedly", "return_input"]


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ((np.ones(3, np.float32), 1), r"step: recompile at .*\n.*x: f32\[2\] -> f32\[3\]\n.*Fix"),
        ((VECTOR_2, 2), "n: 1 -> 2"),
        ((jax.device_put(VECTOR_2, jax.devices()[0]), 1), "x: uncommitted -> committed"),
    ],
)
def test_no_recompiles_compares_with_earlier_calls(args, text):
    def step(x, n):
        return x * n

    step = jax.jit(step, static_argnums=1)
    step(VECTOR_2, 1)
    with cachekit.no_recompiles():
        step(VECTOR_2, 1)
        with pytest.raises(cachekit.CachekitError, match=text):
            step(*args)
    assert step(*args)[0] == args[1]


def test_committed_argument_is_reported_and_unused_one_is_not():
    step = jax.jit(lambda unused, x: x + 1)
    step(VECTOR_2, VECTOR_2)
    with pytest.raises(cachekit.CachekitError) as raised, cachekit.no_recompiles():
        step(VECTOR_2, jax.device_put(VECTOR_2, jax.devices()[0]))
    assert "x: uncommitted -> committed" in str(raised.value)
    assert "unused:" not in str(raised.value)


@pytest.mark.parametrize("decorate", [eqx.filter_jit, cachekit.cached_subfunction])
def test_no_recompiles_compares_wrapper_with_earlier_calls(decorate):
    step = decorate(lambda x: x + 1)
    step(VECTOR_2)
    with pytest.raises(cachekit.CachekitError, match=r"f32\[2\] -> f32\[3\]"):  # noqa: SIM117
        with cachekit.no_recompiles():
            step(np.ones(3, np.float32))


def test_no_recompiles_raises_before_argument_is_donated():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = jnp.ones(3)
    step(jnp.ones(2))
    with pytest.raises(cachekit.CachekitError), cachekit.no_recompiles():
        step(x)
    assert x.sum() == 3


def test_first_compile_raises_only_without_allow_first():
    with cachekit.no_recompiles():
        jax.jit(lambda x: x + 1)(VECTOR_2)
    with pytest.raises(cachekit.CachekitError, match="first compile"):  # noqa: SIM117
        with cachekit.no_recompiles(allow_first=False):
            jax.jit(lambda x: x + 2)(VECTOR_2)


def test_missing_patch_point_is_reported(monkeypatch):
    monkeypatch.setattr(patch_points.RUN_PYTHON_PJIT, "path", "jax._src.pjit.missing")
    with cachekit.watch() as report:
        assert jax.jit(lambda x: x + 1)(1) == 2
    assert "has no jax._src.pjit.missing, so this cannot see retraces" in str(report)
    with pytest.raises(cachekit.CachekitError, match="missing"), cachekit.no_recompiles():
        pass


def test_jax_outside_site_packages_is_not_user_code(project):
    (project.path / "jax").symlink_to(jax.__path__[0])
    script = """
        import jax, numpy as np
        step = jax.jit(lambda x: x)
        step(np.ones(2)), step(np.ones(3))
    """
    project.write("train.py", script)
    (finding,) = json.loads(project.run_cli("watch", "--json", "train.py").stdout)["findings"]
    assert finding["site"].endswith("train.py:4")


def test_watch_command_writes_json_and_escaped_html(project):
    script = """
        import sys, jax, numpy as np
        def step(x): return x
        step.__name__ = "<script>alert(1)</script>"
        print("arguments", sys.argv[1:])
        for key in ('"><img src=x>', "b"):
            jax.jit(step)({key: np.ones(2)})
        sys.exit(3)
    """
    project.write("train.py", script)
    process = project.run_cli(
        "watch", "--json", "--html", "r.html", "train.py", "--size", "2", status=3
    )
    (finding,) = json.loads(process.stdout)["findings"]
    assert finding["site"].endswith("train.py:7") and finding["causes"][0]["fix"]
    assert "arguments ['--size', '2']" in process.stderr

    tags = set()
    texts = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed((project.path / "r.html").read_text())
    assert "span" in tags and not tags & {"script", "img", "link"}
    assert "<script>alert(1)</script>" in texts


def test_garbage_collection_while_reading_jax_caches_is_safe(project):
    code = """
        import gc
        def fun(x): return x
        with cachekit.watch() as report:
            for size in range(4):
                gc.disable()
                for _ in range(200):
                    def garbage(x): return x
                    garbage.cycle = garbage
                    jax.jit(garbage).trace(1.0)
                gc.set_threshold(gc.get_count()[0] + 50 + 30 * size)
                gc.enable()
                traces = list(cachekit._jax.instrumentation.iter_cached_traces(fun))
                jax.jit(fun)(np.ones(size))
        result = [len(traces), gc.isenabled()]
    """
    assert project.run(code).result == [3, True]
