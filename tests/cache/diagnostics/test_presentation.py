"""Progress messages, warnings, tracebacks and reports are timely, concise and use user names."""

import contextlib
import os
import pty
import re
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import read_report

import cachekit
from cachekit import Cache, CachekitWarning, cached_subfunction
from cachekit._cache.diagnostics import Cause
from cachekit._cache.storage.directory import CacheDirectory
from cachekit._tools.watch import report as reports

# The second compile blocks until its reason has been displayed, or for MAX_POLLS polls.
SLOW_COMPILE_SCRIPT = """
    import time
    from cachekit import _progress
    from cachekit._compiler import CPU_COMPILER
    cached_subfunction(jnp.sin).warm(np.ones(2, np.float32))
    _progress.DISPLAY_DELAY_SECONDS = 0.05
    displayed_reasons = []
    original_str = _progress.ProgressTask.__str__
    original_compile = CPU_COMPILER.compile
    def format_and_record(task):
        displayed_reasons.append(task.reason)
        return original_str(task)
    def compile_slowly(*args):
        for _ in range(MAX_POLLS):
            time.sleep(0 if any(displayed_reasons) else 0.1)
        print("compiling now", file=sys.stderr)
        return original_compile(*args)
    _progress.ProgressTask.__str__ = format_and_record
    CPU_COMPILER.compile = compile_slowly
    cached_subfunction(jnp.sin).warm(np.ones(3, np.float32))
"""
PROGRESS_PATTERN = (
    r"cachekit: compiling sin \(\d+ s so far(, and \d+ s last time)?\): x: f32\[2\] -> f32\[3\]"
)


@pytest.mark.parametrize("progress_setting", [None, "off"])
def test_terminal_shows_progress_unless_disabled(project, progress_setting):
    master_fd, slave_fd = pty.openpty()
    max_polls = 5 if progress_setting else 300
    before = f"sys.stderr = open({os.ttyname(slave_fd)!r}, 'w'); MAX_POLLS = {max_polls}"
    project.run(SLOW_COMPILE_SCRIPT, before=before, CACHEKIT_PROGRESS=progress_setting)
    os.set_blocking(master_fd, False)
    text = os.read(master_fd, 1 << 16).decode()
    os.close(master_fd)
    os.close(slave_fd)
    assert bool(re.search(rf"\r{PROGRESS_PATTERN}.*\r +\r$", text, re.DOTALL)) == (
        not progress_setting
    )
    assert not progress_setting or text.strip() == "compiling now"


def test_pipe_shows_progress_only_with_log_setting(project):
    assert project.run("MAX_POLLS = 5", SLOW_COMPILE_SCRIPT).stderr == "compiling now\n"
    text = project.run(
        "MAX_POLLS = 300", SLOW_COMPILE_SCRIPT, CACHEKIT_LOG=1, CACHEKIT_DIR="other"
    ).stderr
    output_before_compile = text.partition("compiling now")[0]
    assert re.search(PROGRESS_PATTERN, output_before_compile) and "\r" not in text
    assert output_before_compile.count("cachekit: miss, compile sin") == text.count("miss") == 2


def test_progress_names_the_lock_holder(project, cache_dir):
    code = "cached_subfunction(jnp.sin)(1.0)"
    project.run(code)
    (entry,) = Cache().clean()
    with CacheDirectory(cache_dir).acquire_lock(entry.key):
        process = project.start(code, CACHEKIT_LOG=1)
        line = process.stderr.readline()
    assert line.startswith(f"cachekit: waiting for process {os.getpid()} to compile sin (")
    assert read_report(process).compiles == 1 and not list(cache_dir.glob("*.holder"))


GAIN = jax.new_ref(2.0)  # A mutable ref forces a fallback.


class Block:
    @cached_subfunction
    def __call__(self, x):
        return x * GAIN[...] if x.ndim else x.missing


def test_warning_points_at_call_site_and_names_class():
    with pytest.warns(CachekitWarning, match=r"^Block\.__call__ is inlined") as caught:
        Block()(jnp.ones(2))
    with pytest.warns(CachekitWarning, match="exported") as caught_in_lowering:
        jax.export.export(jax.jit(cached_subfunction(jnp.sin)))(1.0)
    assert caught[0].filename == caught_in_lowering[0].filename == __file__


@contextlib.contextmanager
def filter_tracebacks():
    previous_mode = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", "quiet_remove_frames")
    yield
    jax.config.update("jax_traceback_filtering", previous_mode)


def test_traceback_omits_cachekit_frames():
    with filter_tracebacks(), pytest.raises(AttributeError) as caught:
        Block()(jnp.ones(()))
    files = {frame.filename for frame in traceback.extract_tb(caught.tb)}
    assert files - {contextlib.__file__} == {__file__}


def test_custom_call_and_inner_program_use_function_name():
    from cachekit._compiler import lookup

    def physics(x):
        return jnp.sin(x)

    text = jax.jit(cached_subfunction(physics)).lower(1.0).compile().as_text()
    assert re.search(r'%physics\S* = .*custom_call_target="cachekit_call"', text)
    executable = lookup._recent_programs[-1].executable.result()
    assert executable.loaded.hlo_modules()[0].name == "cachekit_physics"


def test_report_with_many_findings_is_truncated():
    report = reports.Report()
    causes = [Cause("shape", f"x{i}", "a", "b") for i in range(40)]
    report.add_finding(reports.Finding("train", "a.py:1", reports.FIRST_COMPILE, [], 30.0))
    report.add_finding(
        reports.Finding("evaluate", "a.py:1", reports.RECOMPILE, causes, 9.0, 1, "lib.py:7")
    )
    for i in range(60):
        report.add_finding(reports.Finding(f"add{i}", "a.py:1", reports.RECOMPILE, causes, 0.01))
    lines = str(report).splitlines()
    assert len(lines) < 15 and len(report.as_dict()["findings"]) == 61
    assert lines[1] == "  recompile at a.py:1, in lib.py:7, once, 9 s"
    assert "60 small findings, 600 ms in all" in lines[-3] and "cachekit suggest" in lines[-1]


def test_findings_have_pmap_function_names_and_library_site():
    import optax

    def reset(key):
        return key

    def train(state):
        return state + 1

    with cachekit.watch() as report:
        for mapped_function in (jax.pmap(reset), jax.pmap(train)):
            mapped_function(np.ones((1, 2), np.float32))
            mapped_function(np.ones((1, 3), np.float32))
        for size in (41, 43):
            optax.l2_loss(np.ones(size, np.float32) * jnp.float32(2))
    findings = {finding.function: finding for finding in report.findings}
    assert str(findings["train"].causes[0]) == "state: f32[1,2] -> f32[1,3]"
    assert "reset" in findings
    assert any(finding.library_site.startswith("optax/") for finding in report.findings)


def test_notebook_tables_escape_html():
    with cachekit.record() as log, cachekit.watch() as report:
        fun = cached_subfunction(lambda x: x + 1, name="<b>")
        fun(np.ones(2, np.float32))
        fun(np.ones(3, np.float32))
    for html in (log._repr_html_(), report._repr_html_()):
        assert "<table>" in html and "f32[2] -&gt; f32[3]" in html and "<b>" not in html
