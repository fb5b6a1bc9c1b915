"""Finds the ranges of a jaxpr that repeat one sequence of signatures, such as unrolled loops.

An equation proposes a period: the distance to the previous occurrence of its signature, or of the
several signatures that start at it. The proposal is extended in both directions to a maximal *run*.
Each run is extended once, so the search takes time in proportion to the jaxpr.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachekit._jax import filter_variables
from cachekit._passes import cost_model
from cachekit._passes.scope import Scope

# A period is found if a sequence of one of these lengths occurs once in it.
_SEED_LENGTHS = 1, 16


class Run(NamedTuple):
    """A range of equations whose signatures have `period`. It may end within a period."""

    start: int
    stop: int
    period: int


class RepeatCriteria(NamedTuple):
    """The size from which a repeat is worth rewriting. Equations in bodies count."""

    min_instance_equations: int
    min_instance_count: int
    min_total_equations: int


def select_repeats[Rewrite](
    scope: Scope,
    criteria: RepeatCriteria,
    try_rewrite: Callable[[list[range]], Rewrite | None],
) -> list[Rewrite]:
    """Offer the repeats of `scope` to `try_rewrite`, largest first, and return its results.

    `try_rewrite` takes the adjacent *instances* of a repeat, and returns `None` to reject them.
    Accepted repeats are disjoint.
    """
    runs = [
        run
        for run in _find_runs(scope.numbering.signatures)
        if scope.count_equations(range(run.start, run.stop)) >= criteria.min_total_equations
    ]
    runs.sort(key=lambda x: (-scope.count_equations(range(x.start + x.period, x.stop)), x))
    is_taken = bytearray(len(scope.jaxpr.eqns) + 1)
    rewrites = []
    for run in filter(functools.partial(_may_pay_for_operands, scope), runs):
        # Adjacent runs may overlap by a few equations.
        start = is_taken.find(0, run.start)
        stop = index if (index := is_taken.find(1, start, run.stop)) >= 0 else run.stop
        period_equations = scope.count_equations(range(run.start, run.start + run.period))
        min_period = run.period * math.ceil(criteria.min_instance_equations / period_equations)
        for instances in _iter_divisions(scope, Run(start, stop, min_period)):
            bounds = get_bounds(instances)
            if (
                len(instances) >= criteria.min_instance_count
                and scope.count_equations(bounds) >= criteria.min_total_equations
                and (rewrite := try_rewrite(instances)) is not None
            ):
                rewrites.append(rewrite)
                is_taken[bounds.start : bounds.stop] = b"\1" * len(bounds)
                break
    return rewrites


def _may_pay_for_operands(scope: Scope, run: Run) -> bool:
    """Return whether a period's work pays for the operands that any division of `run` copies."""
    start = (run.start + run.stop - run.period) // 2
    period = range(start, start + run.period)
    operands = {
        var
        for index in period
        for var in filter_variables(scope.jaxpr.eqns[index].invars)
        if scope.definitions.get(var, -1) < run.start
        and (readers := scope.readers.get(var))
        and not any(run.start <= x < run.stop and x not in period for x in readers)
    }
    work_ns = scope.estimate_min_ns(period)
    return cost_model.is_overhead_small(cost_model.estimate_copy_ns(list(operands)), work_ns)


def get_bounds(instances: Sequence[range]) -> range:
    return range(instances[0].start, instances[-1].stop)


def _find_runs(signatures: Sequence[int]) -> set[Run]:
    """Return the maximal runs of at least two periods."""
    runs = set()
    for seed_length in _SEED_LENGTHS:
        previous_indices: dict[tuple[int, ...], int] = {}
        stops_by_period: dict[int, int] = {}
        seeds = zip(*(signatures[offset:] for offset in range(seed_length)), strict=False)
        for index, seed in enumerate(seeds):
            period = index - previous_indices.get(seed, index)
            previous_indices[seed] = index
            if not period or stops_by_period.get(period, 0) > index:
                continue
            start = index - period
            while start and signatures[start - 1] == signatures[start - 1 + period]:
                start -= 1
            stop = index
            while stop < len(signatures) and signatures[stop] == signatures[stop - period]:
                stop += 1
            stops_by_period[period] = stop
            if stop - start >= 2 * period:
                runs.add(Run(start, stop, period))
    return runs


def _iter_divisions(scope: Scope, run: Run) -> Iterator[list[range]]:
    """Yield ways to divide `run` into instances, in order of preference.

    The dataflow may have a longer period than the signatures, and a longer instance has less
    overhead. The first instance may read its operands differently from the others.
    """
    for period in range(run.period, 4 * run.period + 1, run.period):
        if run.stop - run.start < 2 * period:
            return
        first_start = _find_narrowest_start(scope, run._replace(period=period))
        starts = range(first_start, run.stop - period + 1, period)
        instances = [range(start, start + period) for start in starts]
        yield instances
        if period == run.period:
            yield instances[1:]


def _find_narrowest_start(scope: Scope, run: Run) -> int:
    """Return the start of the first instance, such that the fewest bytes pass to the second.

    Only the starts that give the largest number of instances are considered.
    """
    slack = (run.stop - run.start) % run.period
    if not slack:
        return run.start
    first_cut = run.start + run.period
    window_stop = min(run.stop, first_cut + slack + run.period)
    byte_deltas = [0.0] * (window_stop - run.start + 1)
    for index in range(run.start, first_cut + slack):
        for var in scope.jaxpr.eqns[index].outvars:
            readers = [x for x in scope.readers.get(var, ()) if x <= index + run.period]
            if readers and readers[-1] < window_stop:
                size = cost_model.count_total_bytes([var])
                byte_deltas[index + 1 - run.start] += size
                byte_deltas[readers[-1] + 1 - run.start] -= size
    crossing_bytes = list(itertools.accumulate(byte_deltas))[run.period : run.period + slack + 1]
    return run.start + crossing_bytes.index(min(crossing_bytes))
