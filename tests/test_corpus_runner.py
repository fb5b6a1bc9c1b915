"""The corpus runner's selection, statistics and exit status, on saved rounds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RUNNER = Path(__file__).resolve().parents[1] / "corpus" / "run.py"
pytestmark = pytest.mark.project


def run_runner(*arguments):
    return subprocess.run([sys.executable, RUNNER, *arguments], capture_output=True, text=True)


def save_round(results_directory, name, **bare_metrics):
    plain = {
        phase: {"result": [value], "seconds": 8.0, "call": 1.0, "memory": 100}
        for phase, value in [("first", 1.0), ("edited", 2.0)]
    }
    bare = {phase: run | bare_metrics for phase, run in plain.items()}
    record = {
        "fingerprint": "",
        "commands": {"plain": "", "bare": ""},
        "rounds": [{"plain": plain, "bare": bare}],
    }
    (results_directory / f"{name}.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("bare_metrics", "expected_error"),
    [
        ({"call": 1.09, "memory": 109}, ""),
        ({"call": 1.11}, "run_time_ratio is 1.110"),
        ({"memory": 111}, "memory_ratio is 1.110"),
        ({"result": [1.0]}, "results differ"),
    ],
)
def test_exit_status_reflects_overhead_and_results(tmp_path, bare_metrics, expected_error):
    save_round(tmp_path, "langevin", **bare_metrics)
    process = run_runner("--report", "--results", tmp_path)
    assert process.returncode == (1 if expected_error else 0)
    assert expected_error in process.stderr


def test_mean_counts_each_program_once_and_separates_held_out_cases(tmp_path):
    for name in ("linen-4", "linen-8", "linen-24"):
        save_round(tmp_path, name, seconds=2.0)
    save_round(tmp_path, "langevin")
    save_round(tmp_path, "resnet", seconds=16.0)
    output = run_runner("--report", "--results", tmp_path).stdout
    development, held_out = output.split("## bare: held-out cases")
    assert "| All | First-run speedup | 2.00 | 1.00 (langevin) |" in development
    assert "| All | First-run speedup | 0.50 | 0.50 (resnet) |" in held_out


def test_unknown_case_is_a_usage_error():
    process = run_runner("--development", "resnet")
    assert process.returncode == 2
    assert "no selected case matches 'resnet'" in process.stderr
