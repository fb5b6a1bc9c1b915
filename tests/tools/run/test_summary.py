"""The summary of `cachekit run` is accurate, and is not written to the script's log."""

import json

import pytest

from cachekit._cache.storage import Description, Header, StoreConfig, TieredStore
from cachekit._events import Event, TransformSkipped
from cachekit._tools.run.event_log import EventRecord
from cachekit._tools.run.summary import RunSummary

PHYSICS = """
    def inner(x): return x + 1
    def outer(x): return inner(x) * 2
    def in_table(x): return x * 3
    def at_import(x): return x * 4
    def unused(x): return x
    TABLE, FOUR = [in_table], at_import(1)
"""


def run_with_summary(project, *arguments, **options):
    return json.loads(
        project.run_cli("run", "--json", *arguments, **options).stderr.splitlines()[-1]
    )


def make_hit_record(key_number, created, seconds, pid=1, timestamp=0.0):
    key = f"{key_number:064x}"
    header = Header(key, "program", "step", created=created)
    TieredStore(StoreConfig()).write_entry(header, Description({}), b"")
    return EventRecord(Event("hit", "step", key, _saved=seconds), pid, timestamp)


def get_seconds_saved(*records):
    return RunSummary.from_records(records, []).seconds_saved


def test_overlapping_compilations_count_once():
    trace = EventRecord(TransformSkipped("step", True, 2.0), 1, 0.0)
    assert (
        get_seconds_saved(
            make_hit_record(1, 100.0, 10),
            make_hit_record(2, 101.0, 10),
            make_hit_record(3, 102.0, 3),
            trace,
        )
        == 11 + 2
    )
    assert get_seconds_saved(make_hit_record(1, 100.0, 10), make_hit_record(2, 200.0, 10)) == 20
    assert get_seconds_saved(make_hit_record(1, 100.0, -0.5)) == 0


def test_overlapping_workers_count_once():
    def make_worker_records(pid, start):
        return make_hit_record(1, 100.0, 10, pid, start), EventRecord(
            Event("hit", "", _saved=1.0, _is_whole=True), pid, start + 5
        )

    assert get_seconds_saved(*make_worker_records(1, 0.0), *make_worker_records(2, 1.0)) == 11
    assert get_seconds_saved(*make_worker_records(1, 0.0), *make_worker_records(2, 9.0)) == 22


def test_never_called_lists_only_uncalled_targets(project):
    project.write("physics.py", PHYSICS)
    project.write(
        "job.py", "import jax, physics as p; jax.jit(lambda x: p.TABLE[0](p.outer(x)))(1.)"
    )
    names = [f"physics:{name}" for name in ("outer", "inner", "in_table", "at_import", "unused")]
    summary = run_with_summary(project, "--split", ",".join(names), "job.py")
    assert (summary["never_split"], summary["never_called"]) == (names[1:4], names[4:])


def test_missed_target_is_not_reported_as_uncalled(project):
    project.write("job.py", "def step(): pass\nstep()")
    take_ids = "import sys\nfor tool_id in range(6): sys.monitoring.use_tool_id(tool_id, 'other')"
    project.write("other/sitecustomize.py", take_ids)
    summary = run_with_summary(project, "--split", "job:step", "job.py", PYTHONPATH="other")
    assert not summary["never_called"] and "job:step was not split" in summary["warnings"][0]


def test_summary_counts_whole_programs_and_explains_slowest_compile(project):
    code = """
        import sys, jax
        from cachekit._tools.run import summary
        summary._MIN_REPORTED_SECONDS = 0
        def train(x): return x * int(sys.argv[1])
        jax.jit(train)(1.0)
    """
    project.write("job.py", code)
    first, edited, repeated = (run_with_summary(project, "job.py", factor) for factor in (2, 3, 3))
    counts = [
        (summary["jax_compiles"], summary["jax_hits"]) for summary in (first, edited, repeated)
    ]
    assert counts == [(1, 0), (1, 0), (0, 1)] and not repeated["costliest"]
    assert "train" in first["costliest"] and "no earlier entry" in first["costliest"]
    assert "2.0 -> 3.0" in edited["costliest"]


@pytest.mark.parametrize(
    ("command", "is_logger_enabled"),
    [("run", False), ("run", True), ("suggest", False), ("warm", False)],
)
def test_script_log_has_cachekit_records_only_if_enabled(project, command, is_logger_enabled):
    code = f"""
        import logging, sys, jax, physics
        logging.basicConfig(filename="log", level=logging.INFO, format="%(name)s")
        if {is_logger_enabled}: logging.getLogger("cachekit").setLevel(logging.INFO)
        jax.jit(lambda x: physics.outer(x))(1.0)
        sys.stderr = open("errors", "w")
    """
    project.write("physics.py", PHYSICS)
    project.write("pyproject.toml", "[tool.cachekit]\nsplit = 'physics:outer'")
    project.write("job.py", code)
    project.run_cli(command, "job.py")
    assert ("cachekit" in (project.path / "log").read_text()) == is_logger_enabled
    assert not (project.path / "errors").read_text()
