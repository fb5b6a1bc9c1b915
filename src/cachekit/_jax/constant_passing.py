"""Jaxpr operations for constant hoisting: reading a constant and passing it to sub-jaxprs."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.extend.core.primitives import scan_p
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from cachekit._jax.jaxprs import (
    UNSPECIFIED,
    Atom,
    JaxprInputEffect,
    get_primitive_name,
    make_equation,
    physical_aval,
)
from cachekit._jax.private_api import find_private_symbol

_flattree = find_private_symbol("flattree")

CONST_ARG_NAME = "hidden constants"
"""The argument name of an input that holds hoisted constants."""

constant_p = Primitive("cachekit_constant")
"""Reads a value of type `aval` from its operand, starting at the element index `start`."""
constant_p.def_abstract_eval(lambda _, *, start, aval: aval)


def _lower_constant(
    ctx: mlir.LoweringRuleContext, packed_constants: ir.Value, *, start: int, aval: ShapedArray
) -> list[ir.Value]:
    shape = physical_aval(aval).shape
    packed_type = ir.RankedTensorType(packed_constants.type)
    if tuple(packed_type.shape) == shape:
        return [packed_constants]
    elements = stablehlo.slice(packed_constants, [start], [start + math.prod(shape)], [1])
    return [stablehlo.reshape(ir.RankedTensorType.get(shape, packed_type.element_type), elements)]


mlir.register_lowering(constant_p, _lower_constant, cacheable=False)


def make_constant_equation(
    packed_constants: Var, start: int, result: Var, template: JaxprEqn | None
) -> JaxprEqn:
    """Return a `constant_p` equation with the source info and context of `template`."""
    return make_equation(
        constant_p, [packed_constants], [result], {"start": start, "aval": result.aval}, template
    )


def rebuild_with_leading_inputs(
    jaxpr: Jaxpr,
    leading_inputs: Sequence[Var],
    kept_consts: Sequence[tuple[Var, object]],
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Any],
) -> Jaxpr:
    """Return a jaxpr that takes `leading_inputs` first, and has only `kept_consts` as constants."""
    debug_info = jaxpr.debug_info
    arg_names = debug_info.safe_arg_names(len(jaxpr.invars))
    debug_info = debug_info._replace(
        arg_names=(CONST_ARG_NAME,) * len(leading_inputs) + tuple(arg_names)
    )
    constvars = [var for var, _ in kept_consts]
    consts = [value for _, value in kept_consts]
    invars = [*leading_inputs, *jaxpr.invars]
    return Jaxpr(constvars, invars, outvars, eqns, jaxpr.effects, debug_info, consts=consts)


class SubJaxprSpec(NamedTuple):
    """An equation parameter that holds a jaxpr, or several jaxprs with the same inputs."""

    param_name: str
    operand_offset: int
    """The index of the equation's operand that is the first input of the jaxpr."""
    extend_params: Callable[[dict[str, Any], int], dict[str, object]]
    """Takes the parameters and a count of new leading inputs. Returns the changed parameters."""


def _extend_no_params(params: dict[str, Any], count: int) -> dict[str, object]:
    return {}


def _extend_count_param(name: str, params: dict[str, Any], count: int) -> dict[str, object]:
    return {name: params[name] + count}


def _extend_per_operand_params(
    defaults: dict[str, object], params: dict[str, Any], count: int
) -> dict[str, object]:
    """Prepend `count` default items to each parameter that has one item per operand."""
    return {
        name: (default,) * count + tuple(params[name])
        for name, default in defaults.items()
        if type(params.get(name)) in (tuple, list)
    }


def _extend_scan_params(params: dict[str, Any], count: int) -> dict[str, object]:
    consts, carry, xs = params["ft_in"].unpack()
    return {"ft_in": _flattree.pack((_flattree.nones(len(consts) + count), carry, xs))}


def make_scan_equation(
    body: Jaxpr,
    length: int,
    operand_groups: tuple[Sequence[Atom], Sequence[Atom], Sequence[Atom]],
    results: Sequence[Var],
    template: JaxprEqn,
) -> JaxprEqn:
    """Return a `scan` of `body`, whose operands are invariants, carries and stacked inputs."""
    carry_count = len(operand_groups[1])
    params = {
        "jaxpr": body,
        "length": length,
        "reverse": False,
        "unroll": 1,
        "ft_in": _flattree.pack(tuple(_flattree.nones(len(group)) for group in operand_groups)),
        "ft_out": _flattree.pack(
            (_flattree.nones(carry_count), _flattree.nones(len(results) - carry_count))
        ),
    }
    operands = [atom for group in operand_groups for atom in group]
    return make_equation(scan_p, operands, results, params, template)


_JIT_OPERAND_DEFAULTS = {"in_shardings": UNSPECIFIED, "in_layouts": None, "donated_invars": False}
_CUSTOM_DERIVATIVE_SPEC = SubJaxprSpec(
    "call_jaxpr", 0, functools.partial(_extend_count_param, "num_consts")
)
_SUB_JAXPR_SPECS = {
    "jit": SubJaxprSpec(
        "jaxpr", 0, functools.partial(_extend_per_operand_params, _JIT_OPERAND_DEFAULTS)
    ),
    "scan": SubJaxprSpec("jaxpr", 0, _extend_scan_params),
    "cond": SubJaxprSpec("branches", 1, _extend_no_params),
    "shard_map": SubJaxprSpec(
        "jaxpr", 0, functools.partial(_extend_per_operand_params, {"in_specs": jax.P()})
    ),
    "custom_jvp_call": _CUSTOM_DERIVATIVE_SPEC,
    "custom_vjp_call": _CUSTOM_DERIVATIVE_SPEC,
    "custom_vmap_call": SubJaxprSpec("call", 0, _extend_no_params),
    "remat2": SubJaxprSpec(
        "jaxpr", 0, functools.partial(_extend_per_operand_params, {"prevent_cse": False})
    ),
    "closed_call": SubJaxprSpec("call_jaxpr", 0, _extend_no_params),
    "eval_jaxpr": SubJaxprSpec("call_jaxpr", 0, _extend_no_params),
}


def list_sub_jaxpr_specs(eqn: JaxprEqn) -> list[SubJaxprSpec]:
    """Return the sub-jaxprs of `eqn` that accept more inputs, by descending operand offset.

    New inputs invalidate the rules of a custom derivative call, so use this only on a jaxpr that
    will be lowered without further transformation.
    """
    if any(isinstance(effect, JaxprInputEffect) for effect in eqn.effects):
        return []  # Such an effect refers to an input by its index.
    name = get_primitive_name(eqn)
    if name == "while":
        extend_body_params = functools.partial(_extend_count_param, "body_nconsts")
        extend_cond_params = functools.partial(_extend_count_param, "cond_nconsts")
        return [
            SubJaxprSpec("body_jaxpr", eqn.params["cond_nconsts"], extend_body_params),
            SubJaxprSpec("cond_jaxpr", 0, extend_cond_params),
        ]
    return [_SUB_JAXPR_SPECS[name]] if name in _SUB_JAXPR_SPECS else []


def replace_sub_jaxprs(eqn: JaxprEqn, transform: Callable[[SubJaxprSpec, Any], Any]) -> JaxprEqn:
    """Return `eqn` with `transform` applied to its sub-jaxprs, or `eqn` itself if none changes.

    `transform` must preserve the type of each sub-jaxpr.
    """
    new_params = {}
    for spec in list_sub_jaxpr_specs(eqn):
        param = eqn.params[spec.param_name]
        old_jaxprs = param if isinstance(param, tuple) else (param,)
        new_jaxprs = tuple(transform(spec, jaxpr) for jaxpr in old_jaxprs)
        if not all(map(operator.is_, new_jaxprs, old_jaxprs, strict=True)):
            new_params[spec.param_name] = new_jaxprs if isinstance(param, tuple) else new_jaxprs[0]
    return eqn.replace(params=eqn.params | new_params) if new_params else eqn


def count_invariant_inputs(eqn: JaxprEqn, spec: SubJaxprSpec) -> int:
    """Return how many leading inputs of the sub-jaxpr equal the operands in every iteration."""
    params = eqn.params
    name = get_primitive_name(eqn)
    if name == "scan":
        return len(params["ft_in"].unpack()[0])
    if name == "while":
        return params[spec.param_name.replace("jaxpr", "nconsts")]
    return 0 if name == "shard_map" else len(eqn.invars)


# XLA inlines these calls into their caller, except for a `cachekit_call` that is split.
_INLINED_BODY_PARAMS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "shard_map": "jaxpr",
    "custom_vmap_call": "call",
    **dict.fromkeys(
        ("cachekit_call", "closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr"),
        "call_jaxpr",
    ),
}


def get_inlined_body(eqn: JaxprEqn) -> Jaxpr | None:
    """Return the jaxpr that `eqn` calls exactly once on its operands, if it has one."""
    body = eqn.params.get(_INLINED_BODY_PARAMS.get(get_primitive_name(eqn), ""))
    return body if isinstance(body, Jaxpr) else None


def list_bodies(eqn: JaxprEqn) -> list[tuple[Jaxpr, slice]]:
    """Return each jaxpr that `eqn` runs, paired with a slice of `eqn.invars`.

    The slice selects the operands that are the leading, loop-invariant inputs of that jaxpr.
    """
    name = get_primitive_name(eqn)
    if name in _INLINED_BODY_PARAMS:
        body = get_inlined_body(eqn)
        return [(body, slice(None))] if body else []
    if name == "cond":
        return [(branch, slice(1, None)) for branch in eqn.params["branches"]]
    if name not in ("scan", "while"):
        return []
    return [
        (
            eqn.params[spec.param_name],
            slice(spec.operand_offset, spec.operand_offset + count_invariant_inputs(eqn, spec)),
        )
        for spec in list_sub_jaxpr_specs(eqn)
    ]


def map_bodies(eqn: JaxprEqn, transform: Callable[[Jaxpr], Jaxpr]) -> JaxprEqn:
    """Return `eqn` with `transform` applied to its bodies, or `eqn` itself if none changes."""
    replaced = {id(old): new for old, _ in list_bodies(eqn) if (new := transform(old)) is not old}
    if not replaced:
        return eqn
    params = {name: replaced.get(id(value), value) for name, value in eqn.params.items()}
    if get_primitive_name(eqn) == "cond":
        params["branches"] = tuple(
            replaced.get(id(branch), branch) for branch in eqn.params["branches"]
        )
    return eqn.replace(params=params)
