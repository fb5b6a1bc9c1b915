"""An event for a fallback or a retrace carries its reason as an enum member with a detail."""

import pickle

import jax
import numpy as np
import pytest

import cachekit
from cachekit import CachekitWarning, cached_subfunction
from cachekit._events import Event
from cachekit._reasons import FallbackKind, Reason, RetraceKind


def test_fallback_event_has_kind_and_detail():
    exported_function = jax.jit(cached_subfunction(lambda x: x + 1))
    with cachekit.record() as log, pytest.warns(CachekitWarning):
        jax.export.export(exported_function)(np.float32(1))
    (event,) = (event for event in log.events if event.kind == "fallback")
    assert event._cause.kind is FallbackKind.EXPORT
    assert f"is inlined, not split: {event._cause.detail} Pass" in event.reason


def test_trace_events_have_retrace_kinds():
    scale = 2
    multiply = cached_subfunction(lambda x: x * scale)
    with cachekit.record() as log:
        multiply(np.ones(2))
        multiply(np.ones(3))
        scale = 3
        multiply(np.ones(3))
    assert [event._cause.kind for event in log.events if event.kind == "trace"] == [
        RetraceKind.FIRST_TRACE,
        RetraceKind.ARGUMENTS_CHANGED,
        RetraceKind.DEPENDENCY_CHANGED,
    ]


def test_event_unpickles_with_and_without_cause():
    event = Event("fallback", "step", _cause=Reason(FallbackKind.EXPORT, "detail"))
    assert pickle.loads(pickle.dumps(event))._cause == event._cause
    del vars(event)["_cause"]
    assert pickle.loads(pickle.dumps(event))._cause is None
