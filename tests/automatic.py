"""Runs a function as `cachekit run` would, and inspects the restructured program."""

from unittest import mock

import jax
from jax._src.core import check_jaxpr
from whole import as_job, counted

import cachekit
from cachekit import _jax
from cachekit._passes import cost_model, dce, layers, partitioning, repeats, rerolling


def run_partitioned(function, *args, jit=as_job, exact=False, **options):
    """Call a new jit of `function`. `eqns` are the live equations of the result, at any depth."""
    jaxprs = []

    def record_result(jaxpr, context, partition_jaxpr=partitioning.partition_jaxpr):
        result = partition_jaxpr(jaxpr, context)
        jaxprs.append(result.jaxpr or jaxpr)
        return result

    with (
        mock.patch.object(partitioning, "partition_jaxpr", record_result),
        cachekit.enable(exact=exact),
        counted() as outcome,
    ):
        outcome.value = jax.block_until_ready(jit(function, **options)(*args))
    outcome.callees = [event.name for event in outcome.log.events if event.kind == "compile"]
    outcome.eqns = []
    for jaxpr in jaxprs:
        check_jaxpr(jaxpr)
        outcome.eqns += _jax.iter_equations(
            dce.prune_to_outputs(jaxpr, (True,) * len(jaxpr.outvars))
        )
    outcome.scan_lengths = [x.params["length"] for x in outcome.eqns if x.primitive.name == "scan"]
    outcome.calls = [eqn for eqn in outcome.eqns if eqn.primitive.name == "cachekit_call"]
    return outcome


def lower_size_limits(monkeypatch):
    """Make every repeat large enough to be considered."""
    monkeypatch.setattr("cachekit._dispatch.auto_partitioning._MIN_OPERATIONS", 0)
    monkeypatch.setattr(partitioning, "MIN_EQUATION_COUNT", 1)
    monkeypatch.setattr(rerolling, "CRITERIA", repeats.RepeatCriteria(1, 3, 1))
    monkeypatch.setattr(layers, "CRITERIA", repeats.RepeatCriteria(2, 2, 1))


def ignore_known_overhead(monkeypatch):
    """Make every split profitable, unless its overhead has no bound."""
    monkeypatch.setattr(cost_model, "is_overhead_small", lambda overhead_ns, _: overhead_ns < 1e18)
