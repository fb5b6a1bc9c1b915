"""Handles a cache miss: compiles the program, stores it, and diagnoses the cause."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future

import jax

from cachekit import _events, _jax, _progress
from cachekit._cache.diagnostics import (
    Cause,
    Explanation,
    make_unknown_cause,
    misses,
    summarize_causes,
)
from cachekit._cache.storage import Description, Header
from cachekit._cache.storage.entry import OPERATION_VARIANT
from cachekit._compiler import background, bindings, prefetch
from cachekit._compiler.request import CompileJob, CompileRequest, Executable

type MissDiagnosis = tuple[Description, list[Cause]]


def start_compilation(request: CompileRequest, lock: contextlib.ExitStack) -> Future[Executable]:
    """Start compiling `request`. Take ownership of the key's `lock` until the entry is stored."""
    label = request.reporter.label
    if request.corruption_error:
        request.reporter.warn(
            f"The entry {request.corruption_error}. {label.display_name} is compiled again."
        )
    job = request.make_compile_job()
    prefetch.discard_earlier_versions(job.header)
    progress = _progress.ProgressTask(f"compiling {label.title}")
    caller_blocked = background.make_caller_blocked_event()

    def diagnose_miss() -> MissDiagnosis:
        caller_blocked.wait(_progress.DISPLAY_DELAY_SECONDS)
        description = job.describe()
        return description, _report_miss_causes(request, job, description, progress)

    get_diagnosis = background.submit_with_inline_fallback(diagnose_miss)
    owned_lock = lock.pop_all()

    def wait_for_diagnosis() -> MissDiagnosis:
        caller_blocked.set()
        return get_diagnosis()

    def run_compilation() -> Executable:
        with owned_lock, _progress.show_progress(progress):
            return compile_and_store(request, job, wait_for_diagnosis)

    def warn_if_not_stored() -> None:
        if message := future.result().store_error:
            request.reporter.warn(
                message, once_per_process=not request.uncacheable_reason, _outcome="not stored"
            )

    if request.is_synchronous:
        background.signal_caller_blocked()
        future = background.make_completed_future(run_compilation())
        warn_if_not_stored()
    else:
        future = background.submit_job(run_compilation)
        background.run_after_lowering(warn_if_not_stored)
    return future


def _report_miss_causes(
    request: CompileRequest,
    job: CompileJob,
    description: Description,
    progress: _progress.ProgressTask,
) -> list[Cause]:
    """Report and return the causes of the miss, without waiting for a possibly long compile."""
    label = request.reporter.label
    explanation = explain_request(request, job.header, description, is_stored=False)
    progress.reason = summarize_causes(explanation.causes)
    progress.expected_seconds = explanation.seconds
    if not request.reporter.is_whole_program:
        _events.emit(
            _events.CompileStarted(label.name, request.key, progress.reason, label.variant)
        )
    return explanation.causes


def compile_and_store(
    request: CompileRequest, job: CompileJob, get_diagnosis: Callable[[], MissDiagnosis]
) -> Executable:
    """Run `job`, write the cache entry, and emit the event.

    If the entry was not stored, the result's `store_error` has the message of the warning.
    """
    reporter = request.reporter
    start_time = time.perf_counter()
    with bindings.bind_aliases(request.dependencies.bindings):
        output = job.compile()
    if _jax.has_hlo_passes():
        request.uncacheable_reason = "an HLO pass was registered while it was compiled"
    seconds = time.perf_counter() - start_time
    original_seconds = output.original_compile_seconds
    seconds_saved = None if original_seconds is None else original_seconds - seconds
    header = dataclasses.replace(
        job.header, reusable=output.is_reusable, compile_seconds=float(original_seconds or seconds)
    )
    description, causes = get_diagnosis()
    store_error = _write_entry(request, header, description, output.serialize)
    if seconds_saved is None:
        outcome = "whole miss" if reporter.is_whole_program else f"miss {causes[0].kind}"
        request.store.record_lookup(outcome, seconds)
        reporter.emit_event(
            "compile", key=request.key, reason=summarize_causes(causes), seconds=seconds
        )
    else:
        reporter.emit_event("hit", key=request.key, seconds=seconds, _saved=seconds_saved)
    return Executable(
        output.loaded,
        output.is_reusable,
        request.dependencies,
        output.serialize,
        seconds_saved,
        store_error=store_error,
    )


def explain_request(
    request: CompileRequest, header: Header, description: Description, is_stored: bool
) -> Explanation:
    if request.corruption_error:
        cause = Cause("damaged", f"its entry {request.corruption_error}")
    elif reason := request.uncacheable_reason or request.store.untrusted_reason:
        cause = Cause("not stored", reason)
    elif header.variant == OPERATION_VARIANT:
        cause = Cause("first compile", "it is one operation, run outside any jit")
    else:
        recent_entries = request.store.iter_recent_entries(header.name, header.kind)
        try:
            return misses.explain_miss(header, description, recent_entries, stored=is_stored)
        except Exception as error:
            cause = make_unknown_cause(error)
    return Explanation.from_header(header, [cause], stored=is_stored)


def _write_entry(
    request: CompileRequest,
    header: Header,
    description: Description,
    serialize: Callable[[], bytes],
) -> str:
    """Write the cache entry. Return a warning message if it was not stored, and "" otherwise."""
    store = request.store
    if request.uncacheable_reason and request.reporter.is_whole_program:
        return ""  # As documented, such a program is silently left to JAX.
    try:
        if not request.uncacheable_reason:
            store.write_entry(header, description, serialize(), _jax.is_first_process_to_claim)
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        request.uncacheable_reason = f"it cannot be stored: {error}"
    except OSError as error:
        return store.describe_write_failure(error)
    if request.uncacheable_reason:
        name = request.reporter.label.display_name
        return f"{name} is kept in memory only, because {request.uncacheable_reason}."
    return store.describe_write_failure()
