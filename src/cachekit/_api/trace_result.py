"""Defines `TraceResult`, a new or stored trace that is ready to be bound as a call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun

from cachekit import _jax
from cachekit._calls import CallInfo
from cachekit._compiler.variants import PROCESS_LOCAL_FFI_TARGETS
from cachekit._passes import dce
from cachekit._primitive.call import bind_call
from cachekit._runtime.cpu import operand_plan
from cachekit._trace_cache.manifests import CallJaxpr, materialize
from cachekit._trace_cache.manifests.constants import CallableLeafReference


class TraceResult(NamedTuple):
    jaxpr: CallJaxpr
    closed_over: list[object]
    """The values of the jaxpr's leading inputs."""
    output_indices: dce.OutputSourceIndices
    result_structure: Any
    """The result without its arrays: `GraphDef.to_data()`, or a pytree template for `jit`."""
    loop_invariant_indices: frozenset[int]

    @classmethod
    def from_jaxpr(cls, jaxpr: Jaxpr, info: CallInfo, result_structure: object) -> TraceResult:
        jaxpr, closed_over = dce.convert_constants_to_operands(jaxpr)
        operand_paths = info.with_closed_over_operands(len(closed_over), ()).label.operand_paths
        loop_invariant_indices = operand_plan.infer_invariant_operands(jaxpr, operand_paths)
        jaxpr, output_indices = dce.drop_forwarded_outputs(jaxpr)
        return cls(jaxpr, closed_over, output_indices, result_structure, loop_invariant_indices)

    def bind(self, leaves: Sequence[jax.Array], info: CallInfo) -> list[jax.Array]:
        """Bind the call. `leaves` are the arrays of a callable pytree, then the arguments'."""
        operands = substitute_callable_arrays(self.closed_over, leaves)
        operands += leaves[len(leaves) - len(info.label.operand_paths) :]
        info = info.with_closed_over_operands(len(self.closed_over), self.loop_invariant_indices)
        results = bind_call(self.jaxpr, info, operands)
        return dce.gather_outputs(self.output_indices, operands, results)

    def evaluate_inline(self, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        operands: list[Any] = [*self.closed_over, *leaves]
        results = jaxpr_as_fun(materialize(self.jaxpr))(*operands)
        return dce.gather_outputs(self.output_indices, operands, results)


def substitute_callable_arrays(
    closed_over: Sequence[object], leaves: Sequence[jax.Array]
) -> list[Any]:
    """Replace each `CallableLeafReference` in `closed_over` with its array from `leaves`."""
    return [
        leaves[value.leaf_index] if isinstance(value, CallableLeafReference) else value
        for value in closed_over
    ]


def make_jaxpr(flat_fun: Callable[..., object], name: str, avals: Sequence[object]) -> Jaxpr:
    """Trace `flat_fun`, and mark the FFI targets that it registers as local to this process.

    The name of such a target may refer to a different handler in another process.
    """
    flat_fun.__name__ = flat_fun.__qualname__ = name
    previous_targets = _jax.get_ffi_targets()
    jaxpr = jax.make_jaxpr(flat_fun)(*avals)
    new_targets = _jax.get_ffi_targets() - previous_targets
    PROCESS_LOCAL_FFI_TARGETS.update(
        target for target in new_targets if not target.startswith("cachekit_")
    )
    return jaxpr
