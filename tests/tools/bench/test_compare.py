"""`compare` and `cachekit bench`. The tests assert on counts and arithmetic, never on speed."""

import dataclasses
import json

import pytest

from cachekit._tools.bench.comparison import Comparison
from cachekit._tools.bench.measurement import StartupMetrics, SteadyStateTiming


def test_compare_counts_compiles_and_leaves_no_cache(project, cache_dir):
    code = """
        @cached_subfunction(cache="user_cache")
        def step(x):
            return jnp.sin(x)
        outer = jax.jit(lambda x, key: (step(x) + 1, key), donate_argnums=0)
        comparison = cachekit.compare(outer, jnp.ones(3), jax.random.key(0))
        startups = comparison.inline_first, comparison.split_first, comparison.split_restart
        counts = [(startup.compiles, startup.hits) for startup in startups]
        result = [counts, comparison.largest_difference, str(comparison)]
        for startup in startups:
            phase_seconds = startup.trace + startup.lower + startup.compile + startup.load
            assert 0 < phase_seconds <= startup.total
        assert comparison.inline_restart.load > 0
        assert comparison.split_run.low <= comparison.split_run.high
    """
    counts, difference, text = project.run(code).result
    assert counts == [[0, 0], [1, 0], [0, 1]] and difference < 1e-6 and "peak memory" in text
    assert not cache_dir.exists() and not (project.path / "user_cache").exists()


PROGRAM = """
    import os, cachekit, jax, jax.numpy as jnp
    print("noise")
    offset = 0.5 if os.environ.get("CACHEKIT_DISABLE") else 0.0
    def split():
        return jax.jit(lambda x: cachekit.cached_subfunction(jnp.sin)(x) + offset), (jnp.ones(3),)
    plain = jax.jit(jnp.cos), (jnp.ones(3),)
    def raise_key_error():
        raise KeyError("user_error")
    def require_argument(x): ...
"""


def test_bench_command_writes_json_and_plot(project):
    project.write("program.py", PROGRAM)
    process = project.run_cli(
        "bench", "program.py:split", "--json", "--plot", "out.png", "--platform", "cpu"
    )
    comparison = json.loads(process.stdout)
    assert comparison["largest_difference"] == pytest.approx(0.5) and comparison["verdict"]
    assert (project.path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:split"], "no file absent.py"),
        (["program.py"], "Expected script.py:name"),
        (["program.py:absent"], "defines no 'absent'"),
        (["program.py:plain"], "no cached subfunction"),
        (["program.py:require_argument"], "must be (outer, args)"),
        (["program.py:raise_key_error"], "KeyError: 'user_error'"),
        (["program.py:split", "--plot", "out.txt"], "must end in .png"),
        (["program.py:split", "--platform", "gpu"], "no GPU"),
    ],
)
def test_invalid_target_exits_with_usage_error(project, arguments, message):
    project.write("program.py", PROGRAM)
    assert message in project.run_cli("bench", *arguments, status=2).stderr


@pytest.mark.parametrize(
    ("restart_seconds", "call_seconds", "expected_calls", "verdict"),
    [
        (2.5, 1.5, 18, "Split this: it saves 9 s after each edit, so split wins until 18 calls"),
        (1.9, 0.9, None, "at any number of calls"),
        (12, 1, 0, "Do not split this: it starts no sooner"),
        (10.9, 1, None, "Do not split this: it saves only 100 ms"),
        (21, 20, 0, "Do not split this: one call costs more"),
    ],
)
def test_verdict_and_break_even_calls(restart_seconds, call_seconds, expected_calls, verdict):
    inline = StartupMetrics(11, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    split = dataclasses.replace(inline, total=restart_seconds, hits=1)
    comparison = Comparison(
        "cpu",
        inline,
        inline,
        inline,
        split,
        SteadyStateTiming(1, 1, 1),
        SteadyStateTiming(call_seconds, call_seconds, call_seconds),
        0,
    )
    assert comparison.break_even_calls == expected_calls and verdict in comparison.verdict
