"""The suite works, and its peers compute what inline does."""

import json
import math
import re
import sys

import peers
import pytest
import script_rows
import suite
import workloads
from helpers import QUICK_COMPILES, assert_same, finish
from launcher import Launcher, Measurement


def test_quick_mode_records_compiles_and_hits(project):
    done = finish(project.start_python(suite.__file__, "--quick", "--plot", "plot.png"))
    assert done.returncode == 0 and "| split |" in done.stdout, done.stderr
    inline, split, nested = json.loads((project.path / "build/results.jsonl").read_text())
    assert (split["first"]["compiles"], split["edited"]["hits"]) == (1, 1)
    assert inline["ratio"]["median"] == 1 and max(split["difference"], nested["difference"]) < 1e-5


def test_the_default_is_the_headline_rows():
    def select_rows(*arguments):
        options = suite.parse_arguments(arguments)
        return {x for x in suite.NAMES if re.search(options.only, x)}, options.peers, options.starts

    assert select_rows() == (set(suite.HEADLINE), suite.CACHEKIT_PEERS, 1)
    assert select_rows("--all") == (set(suite.NAMES), suite.ALL_PEERS, 3)
    with pytest.raises(SystemExit):
        select_rows("--only", "no such row")


@pytest.mark.slow
def test_a_row_for_a_script_counts_compiles_and_shares_its_first_run(tmp_path):
    launcher = Launcher(tmp_path)
    config = script_rows.BARE
    compiles = []
    for kind in ("first", "rerun"):
        row = script_rows.ScriptRow("row", "tiny_programs.py", (config,), kind)
        row_result = script_rows.measure_row(
            row, launcher, process_count=1, round_count=0, is_toy=True
        )
        compiles += [len(x.compiled_names) for x in row_result.measurements[config]]
    assert compiles == [5, 0]


@pytest.mark.parametrize(("result", "is_valid"), [(2.0001, True), (2.1, False), (math.nan, False)])
def test_configuration_with_different_results_is_invalid(result, is_valid):
    configs = script_rows.PLAIN, script_rows.BARE
    plain, bare = configs
    measurements = {plain: [Measurement(4, [2.0], [], 8)], bare: [Measurement(1, [result], [], 4)]}
    row_result = script_rows.RowResult(script_rows.ScriptRow("row", "", configs), measurements)
    table = script_rows.format_markdown(row_result)
    assert row_result.is_valid == is_valid != ("OVER TOLERANCE" in table)
    assert ", 0.25 (0.25 to 0.25) |" in table and ", 0.5 (0.5 to 0.5) |" in table


def test_rows_whose_library_is_missing_are_skipped(monkeypatch, tmp_path, capsys):
    for module in ("mujoco", "mujoco_playground"):
        monkeypatch.setitem(sys.modules, module, None)
    options = ["--only", "^MJX gradient$|cartpole × 1|PPO, first", "--results", tmp_path / "rows"]
    monkeypatch.setattr(sys, "argv", ["suite.py", *map(str, options)])
    suite.main()
    assert capsys.readouterr().err.splitlines() == [
        "MJX gradient: skipped, since mujoco is not installed",
        "cartpole × 1: skipped, since mujoco_playground is not installed",
        "PPO, first run: skipped, since mujoco_playground is not installed",
    ]


@pytest.mark.parametrize("peer", ["pure_callback", "noinline"])
def test_callback_peer_matches_inline(project, peer):
    code = f"""
        import peers, workloads
        def run(name):
            train, args = workloads.transformer(peers.PEERS[name], width=8, layers=2, tokens=4)
            return jax.tree.leaves(train(*args))
        assert_same(run({peer!r}), run("inline"), 1e-4)
    """
    assert project.run(code, **QUICK_COMPILES).compiles == 0


def test_export_peer_matches_inline():
    (exported, args), (inline, _) = (
        workloads.synthetic(peers.PEERS[x]) for x in ("jax.export", "inline")
    )
    assert_same(exported(*args), inline(*args))
