"""Counts what JAX does for whole programs. A new jit of a new function acts as a restart."""

import contextlib
from types import SimpleNamespace

import jax

import cachekit
from cachekit._jax import instrumentation, monitoring


@contextlib.contextmanager
def counted(name="job"):
    """Count how often programs called `name` are lowered, compiled and loaded."""
    lowered = []

    def on_duration(event, _, fun_name="", **__):
        if event == monitoring.LOWERING_DURATION_EVENT:
            lowered.append(fun_name)

    outcome = SimpleNamespace()
    with instrumentation.listen_for_durations(on_duration), cachekit.record() as outcome.log:
        yield outcome
    events = [x for x in outcome.log._whole if x.name == name and x.kind != "warning"]
    outcome.reasons = [x.reason for x in events if x.kind == "compile"]
    outcome.lowered = lowered.count(f"jit({name})")
    outcome.compiled = len(outcome.reasons)
    outcome.loaded = len(events) - outcome.compiled


def as_job(fun, **options):
    def job(*args):
        return fun(*args)

    return jax.jit(job, **options)


def run(fun, *args, constants=None, **options):
    """Call a new jit of `fun` once, with whole programs stored."""
    with cachekit.enable(constants=constants), counted() as outcome:
        outcome.value = jax.block_until_ready(as_job(fun, **options)(*args))
    outcome.counts = outcome.lowered, outcome.compiled, outcome.loaded
    return outcome


# Expected `counts`: how often the program was lowered, compiled and loaded.
COMPILED = 1, 1, 0
LOADED = 0, 0, 1
LOWERED_AND_LOADED = 1, 0, 1
