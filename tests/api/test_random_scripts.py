"""A split call is indistinguishable from a plain call in randomly generated scripts."""

import json
import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from scripts_around_calls import check_plan, plans

EXAMPLE_COUNT = 2 * int(os.environ.get("EXAMPLES", "8"))


def run_for_each_plan(callback, example_count):
    apply_settings = settings(
        max_examples=example_count,
        deadline=None,
        database=None,
        suppress_health_check=HealthCheck,
        phases=tuple(Phase) if "EXAMPLES" in os.environ else [Phase.generate],  # Shrinking is slow.
    )
    seed(24)(apply_settings(given(plans)(callback)))()


@pytest.mark.timeout(20 * EXAMPLE_COUNT)
@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize("split_method", ["decorator", "by name"])
def test_result_and_reachable_state_match_plain_function(split_method, trace):
    stayed_split = []

    def compare(plan):
        log = check_plan(plan, split_method, trace)
        stayed_split.append(log.fallbacks == 0 and bool(log.events))

    run_for_each_plan(compare, EXAMPLE_COUNT)
    print(f"{sum(stayed_split)} of {len(stayed_split)} stayed split")
    assert sum(stayed_split) >= 0.5 * len(stayed_split)


@pytest.mark.timeout(40 * EXAMPLE_COUNT)
def test_random_scripts_reuse_entries_after_restart(project):
    generated_plans = []
    run_for_each_plan(lambda plan: generated_plans.append(plan), EXAMPLE_COUNT // 2)
    project.write("plans.json", json.dumps(generated_plans))
    code = """
        from scripts_around_calls import check_plan
        with open("plans.json") as file:
            plans = json.load(file)
        wrappers = "decorator", "by name"
        logs = [check_plan(plan, wrapper, "cached") for plan in plans for wrapper in wrappers]
        result = [log.traces == log.fallbacks == 0 for log in logs]
    """
    first, second = (project.run(code, seconds=20 * EXAMPLE_COUNT) for _ in range(2))
    print(f"{sum(second.result)} of {len(second.result)} stayed split with no trace")
    assert first.compiles and not second.compiles
    assert sum(second.result) >= 0.4 * len(second.result)
