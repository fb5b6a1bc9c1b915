"""Dataflow facts about one jaxpr of a program, and a traversal that rewrites each such jaxpr."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jax.extend.core import Jaxpr, JaxprEqn, Var

from cachekit import _jax
from cachekit._jax import constant_passing, filter_variables
from cachekit._passes import constant_folding, cost_model, dce, signatures
from cachekit._passes.call_tree import count_equations, count_inlined_equations, iter_bodies


class Program:
    """A whole program before DCE. Each analysis runs when a pass first needs it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        self.scopes: dict[object, Scope] = {}
        """The scopes that a pass has visited, whose analyses the next pass reuses."""

    @functools.cached_property
    def pruned(self) -> Jaxpr:
        """The program after DCE. It has the same variables, and takes every input."""
        return dce.prune_to_outputs(self.jaxpr, (True,) * len(self.jaxpr.outvars))

    @functools.cached_property
    def live_variables(self) -> set[Var]:
        """The variables, at any depth, that `pruned` reads."""
        live = set(self.live_outputs)
        for eqn in _jax.iter_equations(self.pruned):
            live.update(filter_variables(eqn.invars))
        return live

    @functools.cached_property
    def live_outputs(self) -> set[Var]:
        """The variables that `pruned` or one of its bodies returns."""
        outputs = set(filter_variables(self.pruned.outvars))
        for eqn in _jax.iter_equations(self.pruned):
            for body, _ in constant_passing.list_bodies(eqn):
                outputs.update(filter_variables(body.outvars))
        return outputs

    @functools.cached_property
    def pruned_definitions(self) -> dict[Var, JaxprEqn]:
        """The equation of `pruned`, at any depth, that defines each variable."""
        return {var: eqn for eqn in _jax.iter_equations(self.pruned) for var in eqn.outvars}

    @functools.cached_property
    def pinned_equation_ids(self) -> Collection[int]:
        return constant_folding.find_pinned_equations(self.jaxpr, should_pin_unknown=False)

    @functools.cached_property
    def interface_bytes(self) -> float:
        """A lower bound on the memory that the program needs."""
        input_bytes = cost_model.count_total_bytes(self.jaxpr.invars)
        return max(input_bytes, cost_model.count_total_bytes(self.jaxpr.outvars))


@dataclass(eq=False)
class Scope:
    """The equations of a program or of one of its bodies."""

    program: Program
    jaxpr: Jaxpr
    constants: Mapping[Var, object]
    """The inputs that are small host constants, which a callee embeds."""
    loop_invariants: set[Var]
    """The inputs that are equal in all iterations of the enclosing loop."""
    parent: tuple[Scope, int] | None
    """The enclosing scope, and the index in it of an equation that runs `jaxpr`."""
    _works_by_signature: dict[int, cost_model.Work] = field(default_factory=dict)

    @functools.cached_property
    def definitions(self) -> dict[Var, int]:
        """The index of the equation that defines each variable."""
        return {var: index for index, eqn in enumerate(self.jaxpr.eqns) for var in eqn.outvars}

    @functools.cached_property
    def is_live(self) -> list[bool]:
        """Which equations remain after DCE."""
        live = self.program.live_variables
        return [bool(eqn.effects) or not live.isdisjoint(eqn.outvars) for eqn in self.jaxpr.eqns]

    @functools.cached_property
    def readers(self) -> dict[Var, list[int]]:
        """The ascending indices of the live equations that read each live variable.

        An output has the index after the last equation.
        """
        live = self.program.live_variables
        readers = collections.defaultdict(list)
        for index, eqn in enumerate(self.jaxpr.eqns):
            if self.is_live[index]:
                for var in live.intersection(filter_variables(eqn.invars)):
                    readers[var].append(index)
        for var in self.program.live_outputs.intersection(filter_variables(self.jaxpr.outvars)):
            readers[var].append(len(self.jaxpr.eqns))
        return dict(readers)

    @functools.cached_property
    def last_uses(self) -> dict[Var, int]:
        """The last index at which each variable is read, by a live or a dead equation."""
        uses = [*(eqn.invars for eqn in self.jaxpr.eqns), self.jaxpr.outvars]
        return {var: index for index, atoms in enumerate(uses) for var in filter_variables(atoms)}

    def is_live_at(self, var: Var, index: int) -> bool:
        """Return whether `var` has a reader in `readers` at or after `index`."""
        return var in self.readers and self.readers[var][-1] >= index

    def estimate_live_work(self, index: int) -> cost_model.Work:
        """Bound the cost of what remains after DCE of the equation at `index`."""
        eqn = self.jaxpr.eqns[index]
        live = self.program.live_variables
        if (result := next(filter(live.__contains__, eqn.outvars), None)) is None:
            return cost_model.Work()
        if (pruned_eqn := self.program.pruned_definitions[result]) is not eqn:
            return cost_model.estimate_equation_work(pruned_eqn)
        signature = self.numbering.signatures[index]
        if signature not in self._works_by_signature:
            self._works_by_signature[signature] = cost_model.estimate_equation_work(eqn)
        return self._works_by_signature[signature]

    def estimate_min_ns(self, indices: Iterable[int]) -> float:
        return sum(self.estimate_live_work(index).min_ns for index in indices)

    def count_equations(self, bounds: range) -> int:
        """Count the equations in `bounds`, with those in their bodies."""
        return (
            self._equation_totals[bounds.stop] - self._equation_totals[bounds.start]
            if bounds
            else 0
        )

    @functools.cached_property
    def _equation_totals(self) -> list[int]:
        return [0, *itertools.accumulate(map(count_inlined_equations, self.jaxpr.eqns))]

    @functools.cached_property
    def numbering(self) -> signatures.EquationNumbering:
        return signatures.number_equations(self.jaxpr, self.constants)

    @functools.cached_property
    def _duplicates(self) -> dict[int, list[int]]:
        """The indices of the live equations with each value number."""
        duplicates = collections.defaultdict(list)
        for index, number in enumerate(self.numbering.value_numbers):
            if self.is_live[index]:
                duplicates[number].append(index)
        return duplicates

    def estimate_unshared_ns(self, indices: Iterable[int], bounds: range) -> float:
        """Bound the work at `indices` that XLA shares with equal work outside `bounds`."""
        total_ns = 0.0
        for index in indices:
            equal_indices = self._duplicates.get(self.numbering.value_numbers[index])
            if equal_indices and not (equal_indices[0] in bounds and equal_indices[-1] in bounds):
                work = self.estimate_live_work(index)
                total_ns += work.max_ns if work.min_ns else 0
        return total_ns


type RewriteScope = Callable[[Scope], Sequence[JaxprEqn]]


def rewrite_scopes(program: Program, rewrite: RewriteScope, min_equation_count: int) -> Program:
    """Replace the equations of each large scope with those that `rewrite` returns for it.

    A scope is rewritten before its bodies, and a body that `rewrite` creates is not visited.

    Returns:
        The new program, or `program` if nothing changes.
    """
    rewriter = _ScopeRewriter(program, rewrite, min_equation_count)
    jaxpr = rewriter.visit(program.jaxpr, {}, set(), None)
    return program if jaxpr is program.jaxpr else Program(jaxpr)


class _ScopeRewriter:
    def __init__(self, program: Program, rewrite: RewriteScope, min_equation_count: int) -> None:
        self._program = program
        self._rewrite = rewrite
        self._min_equation_count = min_equation_count
        self._results: dict[tuple[object, ...], Jaxpr] = {}

    def visit(
        self,
        jaxpr: Jaxpr,
        constants: Mapping[Var, object],
        loop_invariants: set[Var],
        parent: tuple[Scope, int] | None,
    ) -> Jaxpr:
        if count_equations(jaxpr) < self._min_equation_count:
            return jaxpr
        constant_ids = ((var, id(value)) for var, value in constants.items())
        key = jaxpr, *constant_ids, frozenset(loop_invariants)
        if key not in self._results:
            consts = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
            embedded = {var: x for var, x in consts.items() if dce.is_embedded_constant(x)}
            scope = self._program.scopes.setdefault(
                key,
                Scope(
                    self._program,
                    jaxpr,
                    {**constants, **embedded},
                    {*loop_invariants, *consts},
                    parent,
                ),
            )
            indices = {eqn: index for index, eqn in enumerate(jaxpr.eqns)}
            eqns = [
                self._visit_bodies(scope, indices[eqn]) if eqn in indices else eqn
                for eqn in self._rewrite(scope)
            ]
            is_unchanged = len(eqns) == len(jaxpr.eqns) and all(
                map(operator.is_, eqns, jaxpr.eqns, strict=True)
            )
            self._results[key] = jaxpr if is_unchanged else jaxpr.replace(eqns=eqns)
        return self._results[key]

    def _visit_bodies(self, scope: Scope, index: int) -> JaxprEqn:
        eqn = scope.jaxpr.eqns[index]

        def visit_body(spec: constant_passing.SubJaxprSpec, body: Jaxpr) -> Jaxpr:
            invariant_count = constant_passing.count_invariant_inputs(eqn, spec)
            operands = eqn.invars[spec.operand_offset :][:invariant_count]
            inputs = zip(body.invars, operands, strict=False)
            pairs = [(inner, outer) for inner, outer in inputs if isinstance(outer, Var)]
            is_loop = _jax.get_primitive_name(eqn) in ("scan", "while")
            return self.visit(
                body,
                {
                    inner: scope.constants[outer]
                    for inner, outer in pairs
                    if outer in scope.constants
                },
                {inner for inner, outer in pairs if is_loop or outer in scope.loop_invariants},
                (scope, index),
            )

        if not any(iter_bodies(eqn)):
            return eqn
        return constant_passing.replace_sub_jaxprs(eqn, visit_body)


def replace_ranges(
    eqns: Sequence[JaxprEqn],
    outputs: Sequence[_jax.Atom],
    replacements: Collection[tuple[range, Sequence[JaxprEqn]]],
) -> Sequence[JaxprEqn]:
    """Return `eqns` with new equations in place of disjoint ranges of indices.

    If a replacement omits a variable that is read later, the equations that compute it are kept.
    So the result is equivalent to `eqns`, whichever variables were assumed to be dead.
    """
    if not replacements:
        return eqns
    reversed_eqns: list[JaxprEqn] = []
    read_variables = set(filter_variables(outputs))

    def prepend_equations(new_eqns: Sequence[JaxprEqn]) -> None:
        reversed_eqns.extend(reversed(new_eqns))
        read_variables.update(var for eqn in new_eqns for var in filter_variables(eqn.invars))

    stop = len(eqns)
    for bounds, replacement in sorted(replacements, key=lambda item: -item[0].start):
        prepend_equations(eqns[bounds.stop : stop])
        replaced = {var for eqn in replacement for var in eqn.outvars}
        for eqn in reversed(eqns[bounds.start : bounds.stop]):
            if any(var in read_variables and var not in replaced for var in eqn.outvars):
                results = [Var(var.aval) if var in replaced else var for var in eqn.outvars]
                prepend_equations([eqn.replace(outvars=results)])
        prepend_equations(replacement)
        stop = bounds.start
    return [*eqns[:stop], *reversed(reversed_eqns)]
