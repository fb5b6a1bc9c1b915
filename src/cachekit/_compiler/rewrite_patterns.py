"""Preserves, across a call boundary, the XLA rewrites that change more than rounding.

XLA's algebraic simplifier matches a *producer* with the operation that consumes it. Without fast
math, these of its rewrites decide whether a result is finite:

    x * convert(pred)   ->  select(pred, x, 0)    A masked NaN or infinity becomes 0. A division of
                                                  the mask, or a dot, can become such a product.
    log(rsqrt(x))       ->  -0.5 * log(x)         These three differ at -0, or where the inner
    rsqrt(1 / x)        ->  sqrt(x)               operation overflows or underflows.
    rsqrt(pow(x, -2))   ->  x

Its other rewrites are exact, or change only rounding. That includes a sum of two products, which
XLA factors or fuses, although that can avoid an overflow near the largest float.

A *mask* is the result of `convert(pred)`. Masks are common, and `pred` can be recovered from one.
The consumer's side therefore repeats the conversion, as `convert(mask != 0)`, so that XLA matches
the same pattern as it would inline. The signature of the call stays the same. A call is inlined if
any other pattern spans its boundary, or if `_passes/constant_folding.py` pins it.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import closed_call_p

from cachekit import _gc, _jax
from cachekit._calls import PRIMITIVE_NAME
from cachekit._jax import constant_passing
from cachekit._passes import constant_folding
from cachekit._reasons import FallbackKind, Reason
from cachekit._trace_cache.manifests.jaxpr_transform import (
    CallJaxpr,
    JaxprTransform,
    TransformKind,
    TransformResult,
    apply_transform,
)

_CONVERT_PRIMITIVE = "convert_element_type"
_CONSUMERS_BY_PRODUCER = {
    _CONVERT_PRIMITIVE: frozenset({"mul", "div", "dot_general"}),
    "rsqrt": frozenset({"log"}),
    "div": frozenset({"rsqrt"}),
    "pow": frozenset({"rsqrt"}),
    "integer_pow": frozenset({"rsqrt"}),
}
_CONSUMER_PRIMITIVES = frozenset[str]().union(*_CONSUMERS_BY_PRODUCER.values())
# XLA can move an elementwise operation through these, if they keep the number of elements.
_RESHAPE_PRIMITIVES = frozenset({"broadcast_in_dim", "copy", "reshape", "squeeze", "stop_gradient"})

type Shape = tuple[int, ...]
type Producer = tuple[str | int, Shape | None]
"""The primitive name or input index that produces a value, and its original shape if reshaped."""


@dataclass(frozen=True)
class PatternEndpoints(TransformResult):
    """The producers and consumers at the interface of a jaxpr."""

    consumers: Sequence[Sequence[str]]
    """For each input, the names of the operations that read it."""
    producers: Sequence[Producer | None]
    """For each output, its producer."""


@dataclass(frozen=True)
class FindPatternEndpoints(JaxprTransform[PatternEndpoints]):
    kind = TransformKind("patterns", is_pure=True)

    def apply(self, jaxpr: Jaxpr) -> PatternEndpoints:
        return _compute_pattern_endpoints(jaxpr)


@dataclass(frozen=True)
class ReconvertMasksResult(TransformResult):
    jaxpr: CallJaxpr


@dataclass(frozen=True)
class ReconvertMasksTransform(JaxprTransform[ReconvertMasksResult]):
    """Repeats in the callee the conversion of inputs that the caller converted from booleans."""

    kind = TransformKind("masks", is_pure=True)
    shapes: tuple[tuple[int, Shape | None], ...]
    """The index of each such input, with the shape of its `Producer`."""

    def apply(self, jaxpr: Jaxpr) -> ReconvertMasksResult:
        return ReconvertMasksResult(_reconvert_input_masks(jaxpr, self.shapes))


def preserve_patterns(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` rewritten for lowering, so that no pattern spans a call boundary."""
    if not _has_split_calls(jaxpr):
        return jaxpr
    return _rewrite_program(jaxpr) or jaxpr


def find_pattern_variables(jaxpr: Jaxpr) -> set[Var]:
    """Return the variables, at any depth, whose producer forms a pattern with a consumer."""
    variables: set[Var] = set()
    pending: list[tuple[Jaxpr, tuple[Producer | None, ...], tuple[frozenset[str], ...]]]
    pending = [(jaxpr, (), ())]
    visited = set(pending)
    for arguments in pending:
        dataflow = _PatternDataflow(*arguments)
        read = list(dataflow.consumers)
        matches = _find_pattern_matches(
            (dataflow.get_producer(x), dataflow.consumers[x]) for x in read
        )
        variables.update(read[index] for index in matches)
        for eqn in arguments[0].eqns:
            for body, _ in () if _is_split_call(eqn) else constant_passing.list_bodies(eqn):
                body_arguments = body, *dataflow.get_body_context(eqn)
                if body_arguments not in visited:
                    visited.add(body_arguments)
                    pending.append(body_arguments)
    return variables


@_jax.memoize
@_gc.pause_gc()
def _rewrite_program(jaxpr: Jaxpr) -> Jaxpr | None:
    """Return `None` if nothing changes, since a memoized result must not reference its weak key."""
    rewriter = _PatternRewriter(
        constant_folding.find_pinned_equations(jaxpr, should_pin_unknown=False)
    )
    rewritten = rewriter.rewrite_jaxpr(jaxpr, (), ())
    return None if rewritten is jaxpr else rewritten


@_jax.memoize
def _has_split_calls(jaxpr: Jaxpr) -> bool:
    return any(
        _is_split_call(eqn)
        or any(_has_split_calls(body) for body, _ in constant_passing.list_bodies(eqn))
        for eqn in jaxpr.eqns
    )


def _is_split_call(eqn: JaxprEqn) -> bool:
    return _jax.get_primitive_name(eqn) == PRIMITIVE_NAME and not eqn.params["info"].root_placement


def _find_call_endpoints(eqn: JaxprEqn) -> PatternEndpoints | None:
    if _is_split_call(eqn):
        return apply_transform(eqn.params["call_jaxpr"], eqn.params["info"], FindPatternEndpoints())
    body = constant_passing.get_inlined_body(eqn)
    return _compute_pattern_endpoints(body) if body else None


@_jax.memoize
def _compute_pattern_endpoints(jaxpr: Jaxpr) -> PatternEndpoints:
    dataflow = _PatternDataflow(jaxpr, [(index, None) for index in range(len(jaxpr.invars))], ())
    consumers = [sorted(dataflow.consumers[var]) for var in jaxpr.invars]
    return PatternEndpoints(consumers, list(map(dataflow.get_producer, jaxpr.outvars)))


class _PatternDataflow:
    """The producer and the consumers of each variable of a jaxpr, through calls and reshapes."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        input_producers: Sequence[Producer | None],
        output_consumers: Sequence[frozenset[str]],
    ) -> None:
        """`input_producers` and `output_consumers` may cover only the leading inputs or outputs."""
        self.consumers: defaultdict[Var, set[str]] = defaultdict(set)
        self._producers = dict(zip(jaxpr.invars, input_producers, strict=False))
        self._aliases: list[tuple[_jax.Atom, Var]] = []
        for eqn in jaxpr.eqns:
            self._visit_equation(eqn)
        for atom, names in zip(jaxpr.outvars, output_consumers, strict=False):
            self._add_consumers(atom, names)
        for source, alias in reversed(self._aliases):
            self._add_consumers(source, self.consumers.get(alias, ()))

    def get_producer(self, atom: _jax.Atom) -> Producer | None:
        return self._producers.get(atom) if isinstance(atom, Var) else None

    def get_body_context(
        self, eqn: JaxprEqn
    ) -> tuple[tuple[Producer | None, ...], tuple[frozenset[str], ...]]:
        """Return the input producers and the output consumers of a sub-jaxpr of `eqn`.

        XLA matches no pattern across a loop or a branch.
        """
        if not constant_passing.get_inlined_body(eqn):
            return (), ()
        output_consumers = tuple(frozenset(self.consumers[var]) for var in eqn.outvars)
        return tuple(map(self.get_producer, eqn.invars)), output_consumers

    def _add_consumers(self, atom: _jax.Atom, names: Collection[str]) -> None:
        if names and isinstance(atom, Var):
            self.consumers[atom].update(names)

    def _add_alias(self, source: Any, alias: Any, shape: Shape | None = None) -> None:
        self._aliases.append((source, alias))
        if producer := self.get_producer(source):
            origin, original_shape = producer
            is_reshaped = shape is not None or source.aval.shape != alias.aval.shape
            if original_shape is None and is_reshaped:
                original_shape = source.aval.shape
            self._producers[alias] = origin, original_shape

    def _visit_equation(self, eqn: Any) -> None:
        name = _jax.get_primitive_name(eqn)
        if name in _CONSUMER_PRIMITIVES:
            for atom in eqn.invars[: 1 if name == "div" else None]:
                self._add_consumers(atom, [name])
        if name in _CONSUMERS_BY_PRODUCER and _is_producer(eqn, name):
            self._producers[eqn.outvars[0]] = name, None
        elif name in _RESHAPE_PRIMITIVES or name == _CONVERT_PRIMITIVE:
            if _has_same_size_and_dtype(eqn.invars[0].aval, eqn.outvars[0].aval):
                self._add_alias(eqn.invars[0], eqn.outvars[0])
        elif endpoints := _find_call_endpoints(eqn):
            for atom, names in zip(eqn.invars, endpoints.consumers, strict=False):
                self._add_consumers(atom, names)
            for var, producer in zip(eqn.outvars, endpoints.producers, strict=True):
                if producer and isinstance(producer[0], int):
                    self._add_alias(eqn.invars[producer[0]], var, producer[1])
                else:
                    self._producers[var] = producer


def _is_producer(eqn: Any, name: str) -> bool:
    operand = eqn.invars[0]
    if name == _CONVERT_PRIMITIVE:
        is_inexact = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
        return operand.aval.dtype == np.bool_ and is_inexact
    if name == "div":
        return isinstance(operand, Literal) and bool(np.all(operand.val == 1))
    if name == "pow":
        return isinstance(eqn.invars[1], Literal) and bool(np.all(eqn.invars[1].val == -2))
    return name != "integer_pow" or eqn.params["y"] < 0


def _has_same_size_and_dtype(old_aval: Any, new_aval: Any) -> bool:
    if type(old_aval) is not jax.core.ShapedArray or type(new_aval) is not jax.core.ShapedArray:
        return False
    return (
        old_aval.dtype == new_aval.dtype
        and isinstance(old_aval.size, int)
        and old_aval.size == new_aval.size
    )


def _find_pattern_matches(
    values: Iterable[tuple[Producer | None, Iterable[str]]],
) -> dict[int, Producer]:
    """Return, by index in `values`, each producer that forms a pattern with its consumers."""
    return {
        index: producer
        for index, (producer, consumers) in enumerate(values)
        if producer and not _CONSUMERS_BY_PRODUCER[str(producer[0])].isdisjoint(consumers)
    }


class _PatternRewriter:
    def __init__(self, pinned_equation_ids: Collection[int]) -> None:
        self._pinned_equation_ids = pinned_equation_ids
        self._results: dict[tuple[object, ...], Jaxpr] = {}

    def rewrite_jaxpr(
        self,
        jaxpr: Jaxpr,
        input_producers: tuple[Producer | None, ...],
        output_consumers: tuple[frozenset[str], ...],
    ) -> Jaxpr:
        # `functools.cache` of a bound method would be a cycle, which keeps the jaxpr alive.
        arguments = jaxpr, input_producers, output_consumers
        if arguments not in self._results:
            self._results[arguments] = self._rewrite_equations(*arguments)
        return self._results[arguments]

    def _rewrite_equations(
        self,
        jaxpr: Jaxpr,
        input_producers: tuple[Producer | None, ...],
        output_consumers: tuple[frozenset[str], ...],
    ) -> Jaxpr:
        if not _has_split_calls(jaxpr):
            return jaxpr
        dataflow = _PatternDataflow(jaxpr, input_producers, output_consumers)
        eqns = []
        for eqn in jaxpr.eqns:
            if _is_split_call(eqn):
                eqns += self._rewrite_call(eqn, dataflow)
            else:
                eqns.append(self._rewrite_bodies(eqn, dataflow))
        is_unchanged = list(map(id, eqns)) == list(map(id, jaxpr.eqns))
        return jaxpr if is_unchanged else jaxpr.replace(eqns=eqns)

    def _rewrite_bodies(self, eqn: JaxprEqn, dataflow: _PatternDataflow) -> JaxprEqn:
        return constant_passing.map_bodies(
            eqn, lambda body: self.rewrite_jaxpr(body, *dataflow.get_body_context(eqn))
        )

    def _rewrite_call(self, eqn: JaxprEqn, dataflow: _PatternDataflow) -> list[JaxprEqn]:
        callee = eqn.params["call_jaxpr"]
        info = eqn.params["info"]
        endpoints = apply_transform(callee, info, FindPatternEndpoints())
        operands = zip(map(dataflow.get_producer, eqn.invars), endpoints.consumers, strict=True)
        results = ((dataflow.get_producer(var), dataflow.consumers[var]) for var in eqn.outvars)
        input_matches = _find_pattern_matches(operands)
        output_matches = _find_pattern_matches(results)
        matches = [*input_matches.values(), *output_matches.values()]
        names = {name for name, _ in matches} - {_CONVERT_PRIMITIVE}
        if names or id(eqn) in self._pinned_equation_ids:
            subject = f"a {min(names)} with the operation after it" if names else "its constants"
            detail = f"XLA has to simplify {subject} as a whole, or a result may not be finite."
            reason = Reason(FallbackKind.ALGEBRAIC_SIMPLIFICATION, detail)
            info = dataclasses.replace(info, fallback_reason=reason)
            return [eqn.replace(params=eqn.params | {"info": info})]
        if input_matches:
            shapes = tuple((index, shape) for index, (_, shape) in input_matches.items())
            callee = apply_transform(callee, info, ReconvertMasksTransform(shapes)).jaxpr
            eqn = eqn.replace(params=eqn.params | {"call_jaxpr": callee})
        if not output_matches:
            return [eqn]
        outvars = list(eqn.outvars)
        conversions = []
        for index, (_, shape) in output_matches.items():
            outvars[index] = Var(outvars[index].aval)
            conversions.append(_make_conversion(outvars[index], eqn.outvars[index], shape, eqn))
        return [eqn.replace(outvars=outvars), *conversions]


@_jax.memoize
def _reconvert_input_masks(jaxpr: Jaxpr, shapes: tuple[tuple[int, Shape | None], ...]) -> Jaxpr:
    invars = list(jaxpr.invars)
    conversions = []
    for index, shape in shapes:
        invars[index] = Var(invars[index].aval)
        conversions.append(_make_conversion(invars[index], jaxpr.invars[index], shape, None))
    eqns = [*conversions, *jaxpr.eqns]
    return jaxpr.replace(invars=invars, eqns=eqns, debug_info=jaxpr.debug_info)


def _make_conversion(
    mask: Var, result: Var, shape: Shape | None, context_eqn: JaxprEqn | None
) -> JaxprEqn:
    """Return an equation that defines `result` as `mask`, converted from booleans of `shape`."""
    body = _trace_conversion(mask.aval, shape)
    return _jax.make_equation(closed_call_p, [mask], [result], {"call_jaxpr": body}, context_eqn)


@functools.lru_cache(maxsize=256)
def _trace_conversion(aval: Any, shape: Shape | None) -> Jaxpr:
    # A sharded array cannot always be reshaped.
    can_reshape = shape is not None and not any(aval.sharding.spec)

    def reconvert(mask: jax.Array) -> jax.Array:
        booleans = (mask.reshape(shape) if can_reshape else mask) != 0
        return _jax.convert_element_type(booleans, aval.dtype, aval.weak_type).reshape(aval.shape)

    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return jax.make_jaxpr(reconvert)(aval)
