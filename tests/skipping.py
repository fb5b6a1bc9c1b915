"""Checks that a second run of a program skips its traces."""

import contextlib

import pytest
from helpers import assert_same

import cachekit

cached = cachekit.cached_subfunction(trace="cached")


def expect_trace_warning(is_expected):
    if not is_expected:
        return contextlib.nullcontext()
    return pytest.warns(cachekit.CachekitWarning, match="traced in every process")


def check_trace_is_skipped(program, traces=False):
    """Run `program` twice. Decorating again discards the in-memory state, as a restart does."""
    expected = program(lambda fun: fun)
    for _ in range(2):
        with expect_trace_warning(traces), cachekit.record() as log:
            assert_same(program(cached), expected, 1e-4)
    assert log.compiles == log.fallbacks == 0
    assert traces or log.traces == 0, log
    return log
