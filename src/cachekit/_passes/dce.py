"""Minimizes a jaxpr's equations and signature, independently of its caller."""

import weakref
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Jaxpr, Literal, Var
from jax.extend.core.primitives import jit_p

from cachekit import _jax

type OutputSourceIndices = tuple[int, ...]
"""For each output, its index into `[*operands, *results]`."""

# A NumPy constant up to this size is embedded in the program, where XLA can fold it. Such
# constants are mostly index tables and masks. JAX uses the same threshold.
_MAX_EMBEDDED_BYTES = 1024

_dead_code_free_jaxprs: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


def convert_constants_to_operands(jaxpr: Jaxpr) -> tuple[Jaxpr, list[object]]:
    """Turn the closed-over tracers and arrays of `jaxpr` into leading inputs, and return both.

    New values then need no recompilation. This recurses into nested `jit` calls, which have their
    own constants.
    """
    open_jaxpr = _jax.open_jaxpr(jaxpr)
    eqns = list(open_jaxpr.eqns)
    new_invars = []
    hoisted_values = []
    for index, eqn in enumerate(eqns):
        if eqn.primitive is jit_p:
            callee, values = _hoist_from_jit(eqn.params["jaxpr"])
            if callee is not None:
                operands = [Var(aval) for aval in callee.in_avals[: len(values)]]
                eqns[index] = _jax.prepend_jit_operands(eqn, callee, operands)
                new_invars += operands
                hoisted_values += values
    hoisted_values += [value for value in jaxpr.consts if not is_embedded_constant(value)]
    if not hoisted_values:
        return jaxpr, []
    open_jaxpr = _jax.replace_jaxpr(open_jaxpr, invars=[*new_invars, *open_jaxpr.invars], eqns=eqns)
    embedded = [value if is_embedded_constant(value) else None for value in jaxpr.consts]
    return _jax.close_jaxpr(open_jaxpr, [None] * len(new_invars) + embedded), hoisted_values


@_jax.memoize
def _hoist_from_jit(jaxpr: Jaxpr) -> tuple[Jaxpr | None, list[object]]:
    callee, values = convert_constants_to_operands(jaxpr)
    # A memoized result that references `jaxpr` would keep it alive.
    return callee if values else None, values


def is_embedded_constant(value: object) -> bool:
    """Return whether the closed-over `value` is a small host constant, which a program embeds."""
    is_on_host = isinstance(value, np.ndarray | np.generic | int | float | complex)
    return is_on_host and np.asarray(value).nbytes <= _MAX_EMBEDDED_BYTES


def gather_outputs[T](
    output_indices: OutputSourceIndices, operands: Sequence[T], results: Sequence[T]
) -> list[T]:
    """Restore the outputs that `drop_forwarded_outputs` dropped."""
    values = [*operands, *results]
    return [values[index] for index in output_indices]


def drop_forwarded_outputs(jaxpr: Jaxpr) -> tuple[Jaxpr, OutputSourceIndices]:
    """Drop the outputs of `jaxpr` that duplicate an input or an earlier output."""
    index_by_atom_id = {id(var): index for index, var in enumerate(jaxpr.invars)}
    results: list[_jax.Atom] = []
    output_indices = []
    for atom in jaxpr.outvars:
        if isinstance(atom, Literal) or id(atom) not in index_by_atom_id:
            index_by_atom_id[id(atom)] = len(jaxpr.invars) + len(results)
            results.append(atom)
        output_indices.append(index_by_atom_id[id(atom)])
    if len(results) == len(jaxpr.outvars):
        return jaxpr, tuple(output_indices)
    open_jaxpr = _jax.replace_jaxpr(_jax.open_jaxpr(jaxpr), outvars=results)
    pruned = _jax.close_jaxpr(open_jaxpr, jaxpr.consts)
    if jaxpr in _dead_code_free_jaxprs:
        _dead_code_free_jaxprs.add(pruned)
    return pruned, tuple(output_indices)


def eliminate_dead_code(jaxpr: Jaxpr) -> tuple[Jaxpr, list[bool]]:
    """Return `jaxpr` without dead code, and a mask of the inputs that it still uses.

    Every output is kept. Otherwise a caller that uses one more output would cause a recompilation.
    """
    if jaxpr in _dead_code_free_jaxprs:
        return jaxpr, [True] * len(jaxpr.in_avals)
    return _eliminate_dead_code_cached(jaxpr)


@_jax.memoize
def _eliminate_dead_code_cached(jaxpr: Jaxpr) -> tuple[Jaxpr, list[bool]]:
    pruned, used_inputs = _jax.remove_dead_code(jaxpr, [True] * len(jaxpr.out_avals))
    _dead_code_free_jaxprs.add(pruned)
    return pruned, used_inputs


def prune_unused_outputs(jaxpr: Jaxpr, used_outputs: tuple[bool, ...]) -> Jaxpr:
    """Apply `prune_to_outputs`, unless all outputs of `jaxpr` are used."""
    return jaxpr if all(used_outputs) else prune_to_outputs(jaxpr, used_outputs)


@_jax.memoize
def prune_to_outputs(jaxpr: Jaxpr, used_outputs: tuple[bool, ...]) -> Jaxpr:
    """Return `jaxpr` with only `used_outputs`. It still takes every input."""
    return _jax.remove_dead_code(jaxpr, used_outputs, keep_inputs=True)[0]
