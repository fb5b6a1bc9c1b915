"""Hoists the constants of a jaxpr into arguments, so that one program serves all of their values.

constant_selection.py decides which constants are hoisted, and says why results are preserved.
constant_sharing.py decides which of them share a *slot*. The small slots of one dtype are packed
into a *buffer*, which is passed through loops and calls to the equations that read it. So a program
gains a few arguments, and not thousands.

All rules depend only on the jaxpr, so results are bitwise independent of the cache's contents.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cachekit import _gc, _jax
from cachekit._jax import constant_passing
from cachekit._passes import constant_folding, constant_selection, constant_sharing
from cachekit._passes.dataflow_graph import (
    CONSTS_INDEX,
    OUTPUTS_INDEX,
    ConstantNode,
    DataflowGraph,
    Node,
    Site,
)
from cachekit._passes.library_constants import is_library_constant

# A larger array is a separate argument, so that reading it needs no copy.
_MAX_PACKED_BYTES = 1024


class ConstantSite(NamedTuple):
    value: np.ndarray
    eqn: JaxprEqn | None
    """The first equation that uses `value`, or `None` if it is only returned."""


class HoistingResult(NamedTuple):
    jaxpr: Jaxpr
    """Takes `arrays`, and then the original inputs."""
    arrays: list[np.ndarray]
    sites: list[ConstantSite]


@_gc.pause_gc()
def hoist_constants(
    jaxpr: Jaxpr,
    excluded_array_ids: Collection[int] = (),
    excluded_code: Collection[CodeType] | None = None,
) -> HoistingResult | None:
    """Turn the constants of `jaxpr` into leading inputs.

    Args:
        jaxpr: The program.
        excluded_array_ids: The `id` of each closed-over array that must stay a constant.
        excluded_code: For automatic hoisting, the functions whose constants stay embedded. Any
            value but `None` also leaves a library's own scalars embedded, and lets the repeats of
            one expression share a slot.

    Returns:
        A jaxpr that can be lowered but not transformed, with the values of its new inputs, or
        `None` if there is nothing to hoist.
    """
    excluded_code_ids = set(map(id, excluded_code or ()))
    is_single_jax_operation = functools.cache(_jax.is_single_jax_operation)

    def is_excluded(eqn: JaxprEqn) -> bool:
        return bool(excluded_code_ids) and not excluded_code_ids.isdisjoint(
            map(id, _jax.list_traceback_code_objects(eqn))
        )

    def can_enter(eqn: JaxprEqn) -> bool:
        if _jax.get_primitive_name(eqn) == "jit" and is_single_jax_operation(eqn.params["jaxpr"]):
            return False  # The constants of JAX's own functions never change.
        return bool(constant_passing.list_sub_jaxpr_specs(eqn)) and not is_excluded(eqn)

    graph = DataflowGraph(jaxpr, can_enter)
    pinned_equation_ids = constant_folding.find_pinned_equations(jaxpr, should_pin_unknown=True)
    embedded = constant_selection.find_embedded_constants(
        graph, pinned_equation_ids, excluded_array_ids, is_excluded
    )
    if excluded_code is not None:
        embedded.update(
            node
            for node in graph.constants.values()
            if node not in embedded
            and node.array is not None
            and not node.array.ndim
            and node.eqn
            and is_library_constant(node.array, node.eqn)
        )
    owners = constant_sharing.assign_slots(
        graph, embedded, should_share_repeats=excluded_code is not None
    )
    if not owners or _has_unreduced_value(jaxpr):
        return None
    hoister = _ConstantHoister(owners, _find_unpacked_slots(graph, owners))
    buffers = list(hoister.rewrite_jaxpr(jaxpr).buffer_variables)
    new_jaxpr = hoister.build_jaxpr(jaxpr, buffers)
    return HoistingResult(new_jaxpr, [buffer.build_array() for buffer in buffers], hoister.sites)


def _find_unpacked_slots(graph: DataflowGraph, owners: dict[Site, ConstantNode]) -> set[Node]:
    """Return the owner of each slot that is a control flow operand and is read by two jaxprs.

    A body may read such a slot both as an input and from the buffer. XLA merges the two only if
    they are one operand, so the slot must be a whole argument.
    """
    control_flow_operands = {
        operand for node in graph.operations if node.is_control_flow for operand in node.operands
    }
    jaxpr_ids: defaultdict[Node, set[int]] = defaultdict(set)
    for (jaxpr_id, _, _), owner in owners.items():
        jaxpr_ids[owner].add(jaxpr_id)
    return {
        owner
        for site, owner in owners.items()
        if graph.constants[site] in control_flow_operands and len(jaxpr_ids[owner]) > 1
    }


class _ConstantBuffer:
    """One new argument. If `shape` is `None`, it is a vector that grows with each value."""

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...] | None = None) -> None:
        self._dtype = dtype
        self._shape = shape
        self._size = 0
        self._values: list[np.ndarray] = []
        self._variables: list[Var] = []

    def append_value(self, value: np.ndarray) -> int:
        """Append `value`, and return its offset in elements."""
        self._values.append(value.ravel())
        self._size += value.size
        return self._size - value.size

    def make_variable(self) -> Var:
        """Return a new variable for the buffer. `build_array` sets its final aval."""
        self._variables.append(Var(ShapedArray((), self._dtype)))
        return self._variables[-1]

    def build_array(self) -> np.ndarray:
        shape = (-1,) if self._shape is None else self._shape
        array = np.concatenate(self._values).reshape(shape)  # Always a copy.
        for variable in self._variables:
            variable.aval = ShapedArray(array.shape, array.dtype)
        return array


@dataclass
class _RewrittenJaxpr:
    """The components of a jaxpr that reads its constants from buffers."""

    buffer_variables: dict[_ConstantBuffer, Var] = field(default_factory=dict)
    embedded_constants: list[tuple[Var, object]] = field(default_factory=list)
    eqns: list[JaxprEqn] = field(default_factory=list)
    outvars: list[Any] = field(default_factory=list)
    slot_variables: dict[tuple[object, ...], Var] = field(default_factory=dict)
    """The variable that holds each slot, by its owner, type and equation context."""

    def get_buffer_variable(self, buffer: _ConstantBuffer) -> Var:
        if buffer not in self.buffer_variables:
            self.buffer_variables[buffer] = buffer.make_variable()
        return self.buffer_variables[buffer]


class _ConstantHoister:
    def __init__(self, owners: dict[Site, ConstantNode], unpacked_slots: set[Node]) -> None:
        """`owners` maps each site to hoist to the constant whose slot it reads."""
        self.sites: list[ConstantSite] = []
        self._owners = owners
        self._unpacked_slots = unpacked_slots
        self._buffers_by_dtype: dict[np.dtype, _ConstantBuffer] = {}
        self._slots: dict[ConstantNode, tuple[_ConstantBuffer, int]] = {}
        self._rewrite_cache: dict[Jaxpr, _RewrittenJaxpr] = {}
        self._jaxpr_cache: dict[tuple[object, ...], Any] = {}

    def rewrite_jaxpr(self, jaxpr: Jaxpr) -> _RewrittenJaxpr:
        """Rewrite `jaxpr` once, so that it still lowers to one function for all its call sites."""
        if jaxpr not in self._rewrite_cache:
            self._rewrite_cache[jaxpr] = self._rewrite_uncached(jaxpr)
        return self._rewrite_cache[jaxpr]

    def build_jaxpr(self, jaxpr: Jaxpr, buffers: Sequence[_ConstantBuffer]) -> Any:
        """Return the rewritten `jaxpr`, with a leading input for each of `buffers`."""
        key = id(jaxpr), *buffers
        if key not in self._jaxpr_cache:
            scope = self.rewrite_jaxpr(jaxpr)
            leading_inputs = [
                scope.buffer_variables.get(buffer) or buffer.make_variable() for buffer in buffers
            ]
            self._jaxpr_cache[key] = constant_passing.rebuild_with_leading_inputs(
                jaxpr, leading_inputs, scope.embedded_constants, scope.eqns, scope.outvars
            )
        return self._jaxpr_cache[key]

    def _rewrite_uncached(self, jaxpr: Jaxpr) -> _RewrittenJaxpr:
        scope = _RewrittenJaxpr()
        const_owners: dict[Var, ConstantNode] = {}
        for index, (variable, value) in enumerate(zip(jaxpr.constvars, jaxpr.consts, strict=True)):
            if owner := self._owners.get((id(jaxpr), CONSTS_INDEX, index)):
                const_owners[variable] = owner
            else:
                scope.embedded_constants.append((variable, value))

        def rewrite_atoms(atoms: Sequence[Any], eqn_index: int, eqn: JaxprEqn | None) -> list[Any]:
            new_atoms = []
            for index, atom in enumerate(atoms):
                if type(atom) is Literal:
                    owner = self._owners.get((id(jaxpr), eqn_index, index))
                else:
                    owner = const_owners.get(atom)
                new_atoms.append(self._load_slot(owner, atom.aval, eqn, scope) if owner else atom)
            return new_atoms

        for eqn_index, eqn in enumerate(jaxpr.eqns):
            operands = rewrite_atoms(eqn.invars, eqn_index, eqn)
            scope.eqns.append(self._pass_buffers_to_bodies(eqn, operands, scope))
        last_eqn = jaxpr.eqns[-1] if jaxpr.eqns else None
        scope.outvars = rewrite_atoms(jaxpr.outvars, OUTPUTS_INDEX, last_eqn)
        return scope

    def _pass_buffers_to_bodies(
        self, eqn: JaxprEqn, operands: list[Any], scope: _RewrittenJaxpr
    ) -> JaxprEqn:
        """Return `eqn` with `operands`, and with the buffers that its sub-jaxprs read."""
        params = eqn.params
        for spec in constant_passing.list_sub_jaxpr_specs(eqn):
            param = params[spec.param_name]
            bodies = param if isinstance(param, tuple) else (param,)
            buffers = list(
                dict.fromkeys(
                    buffer
                    for body in bodies
                    for buffer in self.rewrite_jaxpr(body).buffer_variables
                )
            )
            if not buffers:
                continue
            new_bodies = tuple(self.build_jaxpr(body, buffers) for body in bodies)
            changes = {spec.param_name: new_bodies if bodies is param else new_bodies[0]}
            params = params | spec.extend_params(params, len(buffers)) | changes
            offset = spec.operand_offset
            operands[offset:offset] = map(scope.get_buffer_variable, buffers)
        if params is eqn.params and all(map(operator.is_, operands, eqn.invars, strict=True)):
            return eqn
        return eqn.replace(invars=operands, params=params)

    def _load_slot(
        self, owner: ConstantNode, aval: Any, eqn: JaxprEqn | None, scope: _RewrittenJaxpr
    ) -> Var:
        """Return a variable of `scope` that holds the slot of `owner`, for use in `eqn`."""
        if owner not in self._slots:
            assert owner.array is not None
            self._slots[owner] = self._allocate_slot(owner.array, owner in self._unpacked_slots)
            self.sites.append(ConstantSite(owner.array, owner.eqn))
        key = owner, aval, eqn and eqn.ctx
        if key not in scope.slot_variables:
            variable = scope.slot_variables[key] = Var(aval)
            buffer, offset = self._slots[owner]
            buffer_variable = scope.get_buffer_variable(buffer)
            scope.eqns.append(
                constant_passing.make_constant_equation(buffer_variable, offset, variable, eqn)
            )
        return scope.slot_variables[key]

    def _allocate_slot(self, array: np.ndarray, is_unpacked: bool) -> tuple[_ConstantBuffer, int]:
        if is_unpacked or array.nbytes > _MAX_PACKED_BYTES:
            buffer = _ConstantBuffer(array.dtype, array.shape)
        else:
            buffer = self._buffers_by_dtype.setdefault(array.dtype, _ConstantBuffer(array.dtype))
        return buffer, buffer.append_value(array)


def _has_unreduced_value(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` has a value that is a sum over devices.

    To create one, XLA places a constant on one device, but may place an argument on all of them.
    """
    avals = {id(var.aval): var.aval for eqn in _jax.iter_equations(jaxpr) for var in eqn.outvars}
    return any(
        isinstance(aval, ShapedArray) and aval.sharding.spec.unreduced for aval in avals.values()
    )
