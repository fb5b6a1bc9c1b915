"""Wraps a lowered callee in the persistent loop that native.cc drives.

The loop is generated as StableHLO text, with this structure:

    while cachekit_next():      # Only if there are invariant operands.
        cachekit_hold()         # Loads the invariant operands.
        while cachekit_next():
            cachekit_store(callee(cachekit_load()))

The loop also carries each borrowed result, starting from a writable parameter, so that XLA computes
it in the caller's buffer. `cachekit_store` copies every result that is not already there, so a call
is correct wherever XLA puts it.

Cache entries contain this loop, so it and the handlers that it calls are part of the entry format.
"""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr
from jax.extend.mlir import ir

from cachekit import _jax
from cachekit._compiler import (
    CPU_COMPILER,
    CPU_TILE_COMPILER,
    TILE_CONVENTION_NAME,
    CallingConvention,
)
from cachekit._jax.writable_parameters import WRITABLE_ATTRIBUTE, allow_writable_parameters
from cachekit._runtime.cpu.operand_plan import OperandPlan, is_hoisting_negligible

type _TypedValues = dict[str, str]
"""The MLIR type of each value, by its SSA name."""

_LOOP_HANDLE_OPERAND = {"%handle": "tensor<8xui8>"}
_HANDLE_HLO_TYPE = "u8[8]"
_COUNTER_TYPE = "tensor<ui32>"
_TOKEN_TYPE = "!stablehlo.token"
_BARRIER_OP = '"stablehlo.optimization_barrier"'
_NO_HOISTING_ATTRIBUTES = '{mhlo.frontend_attributes = {_xla_disable_loop_instr_hoisting = "true"}}'
_CALLEE_FUNCTION_NAME = "cachekit_inner"


def make_calling_convention(
    plan: OperandPlan, num_constants: int, has_external_calls: bool, is_tile: bool
) -> CallingConvention:
    """Return the calling convention of a persistent loop that passes operands as `plan` says.

    The `num_constants` hoisted constants are the first inputs of the jaxpr, and the last parameters
    of each launch.
    """
    has_large_arrays = plan.has_borrowed_buffers and not is_tile

    def adapt_module(module: ir.Module, jaxpr: Jaxpr) -> None:
        # XLA can neither fold nor fuse a value that it hoists, such as a mask for a large array.
        can_hoist = not (has_large_arrays and is_hoisting_negligible(jaxpr, num_constants))
        _wrap_in_loop(module, plan, has_external_calls, can_hoist)

    name_fields = [
        TILE_CONVENTION_NAME if is_tile else f"native {2 if has_large_arrays else 1}",
        *map(str, plan.borrowed),
        *(f"={i}" for i in plan.invariant),
        *(f">{i}" for i in plan.borrowed_results),
    ]
    if num_constants:
        name_fields.append(f"+{num_constants}")
    is_reusable = functools.partial(_is_borrowed_read_only_in_loop, len(plan.borrowed))
    return CallingConvention(
        name=" ".join(name_fields),
        compiler=CPU_TILE_COMPILER if is_tile else CPU_COMPILER,
        adapt_module=adapt_module,
        is_reusable=is_reusable if plan.borrowed else lambda executable: True,
        make_compile_context=(
            allow_writable_parameters if plan.borrowed_results else contextlib.nullcontext
        ),
    )


def _wrap_in_loop(
    module: ir.Module, plan: OperandPlan, has_external_calls: bool, can_hoist: bool
) -> None:
    with module.context, ir.Location.unknown():
        if has_external_calls:
            _mark_ffi_calls_effectful(module)
        symbols = ir.SymbolTable(module.operation)
        callee = symbols["main"]
        symbols.set_symbol_name(callee, _CALLEE_FUNCTION_NAME)
        symbols.set_visibility(callee, "private")
        signature = ir.FunctionType(ir.TypeAttr(callee.attributes["function_type"]).value)
        input_types = list(map(str, signature.inputs))
        output_types = list(map(str, signature.results))
        wrapper = ir.Module.parse(_format_main_function(input_types, output_types, plan, can_hoist))
        module.body.append(ir.SymbolTable(wrapper.operation)["main"])


def _mark_ffi_calls_effectful(module: ir.Module) -> None:
    """Prevent XLA from hoisting a "pure" callback or FFI call that depends on no operand."""
    targets = {target for target in _jax.get_ffi_targets() if not target.startswith("lapack_")}

    def mark_operation(operation: Any) -> ir.WalkResult:
        attributes = operation.attributes
        if "call_target_name" in attributes and attributes["call_target_name"].value in targets:
            attributes["has_side_effect"] = ir.BoolAttr.get(True)
        return ir.WalkResult.ADVANCE

    module.operation.walk(mark_operation)


def _format_main_function(
    input_types: list[str], output_types: list[str], plan: OperandPlan, can_hoist: bool
) -> str:
    """Return the text of a `main` that calls the callee in a loop.

    Tokens come first in `input_types` and `output_types`. The loop creates the input tokens, and
    discards the output tokens.
    """
    num_tokens = input_types.count(_TOKEN_TYPE)
    arguments = {f"%in{i}": type_ for i, type_ in enumerate(input_types)}
    results = {f"%out{i}": type_ for i, type_ in enumerate(output_types)}
    first_operand_index = len(input_types) - len(plan.operand_order)
    constants = dict([*arguments.items()][num_tokens:first_operand_index])
    operands = [*arguments.items()][first_operand_index:]
    copied = dict(operands[i] for i in plan.copied)
    borrowed = dict(operands[i] for i in plan.borrowed)
    invariant = dict(operands[i] for i in plan.invariant)
    borrowed_parameters = {f"{name}_given": type_ for name, type_ in borrowed.items()}
    array_results = [*results.items()][num_tokens:]
    carried = {f"%stored{i}": array_results[i][1] for i in plan.borrowed_results}
    writable = f'{{mhlo.frontend_attributes = {{{WRITABLE_ATTRIBUTE} = "1"}}}}'
    result_parameters = {f"{name}_given": f"{type_} {writable}" for name, type_ in carried.items()}

    body = [
        *(f"%in{i} = stablehlo.after_all : {_TOKEN_TYPE}" for i in range(num_tokens)),
        # XLA assumes that parameters are constant, and would hoist work on them out of the loop.
        _format_operation(
            _BARRIER_OP,
            {"%calls_before": _COUNTER_TYPE} | borrowed_parameters,
            {"%_": _COUNTER_TYPE} | borrowed,
        ),
        _format_custom_call("cachekit_load", _LOOP_HANDLE_OPERAND, copied),
        _format_operation(f"func.call @{_CALLEE_FUNCTION_NAME}", arguments, results),
        # Passing the borrowed results through this call fixes their layout in the loop.
        _format_custom_call(
            "cachekit_store",
            _LOOP_HANDLE_OPERAND | dict(array_results),
            carried,
            aliased_operands=[1 + i for i in plan.borrowed_results],
        ),
    ]
    counter = "%calls"
    loop = _format_while_loop(counter, body, "%one", carried, can_hoist)
    if invariant:
        # XLA may hoist work on these into the outer loop, which iterates whenever they change.
        load_invariant = _format_custom_call("cachekit_hold", _LOOP_HANDLE_OPERAND, invariant)
        counter = "%runs"
        loop = _format_while_loop(counter, [load_invariant, loop], "%calls", {}, can_hoist)
    parameters = _LOOP_HANDLE_OPERAND | borrowed_parameters | result_parameters | constants
    parameter_list = ", ".join(f"{name}: {type_}" for name, type_ in parameters.items())
    return f"""
    func.func private @{_CALLEE_FUNCTION_NAME}{_format_signature(arguments, results)}
    func.func public @main({parameter_list}) -> {_COUNTER_TYPE} {{
      %one = stablehlo.constant dense<1> : {_COUNTER_TYPE}
      {loop}
      return {counter} : {_COUNTER_TYPE}
    }}"""


def _format_while_loop(
    counter: str, body: list[str], increment: str, carried: _TypedValues, can_hoist: bool
) -> str:
    """Return the text of a loop that adds `increment` to its result `counter` on each iteration.

    The counter exists because XLA parallelizes an operation only if a result depends on it. Each
    name in `carried` is a value of `body`, and starts as the parameter with the suffix `_given`.
    The condition takes those values only so that XLA does not remove them.
    """
    results = ", ".join([counter, *(f"{name}_final" for name in carried)])
    initializers = [
        f"{counter}_before = %one",
        *(f"{name}_before = {name}_given" for name in carried),
    ]
    types = ", ".join([_COUNTER_TYPE, *carried.values()])
    operands = _LOOP_HANDLE_OPERAND | {f"{name}_before": type_ for name, type_ in carried.items()}
    attributes = "" if can_hoist else f"attributes {_NO_HOISTING_ATTRIBUTES}"
    return f"""
    {results} = stablehlo.while({", ".join(initializers)}) : {types} {attributes}
    cond {{
      {_format_custom_call("cachekit_next", operands, {"%again": "tensor<i1>"})}
      stablehlo.return %again : tensor<i1>
    }} do {{
      {" ".join(body)}
      {counter}_after = stablehlo.add {counter}_before, {increment} : {_COUNTER_TYPE}
      stablehlo.return {", ".join([f"{counter}_after", *carried])} : {types}
    }}"""


def _format_signature(operands: _TypedValues, results: _TypedValues) -> str:
    return f"({', '.join(operands.values())}) -> ({', '.join(results.values())})"


def _format_operation(
    name: str, operands: _TypedValues, results: _TypedValues, attributes: str = ""
) -> str:
    assignment = f"{', '.join(results)} = " if results else ""
    signature = _format_signature(operands, results)
    return f"{assignment}{name}({', '.join(operands)}) {attributes} : {signature}"


def _format_custom_call(
    target: str,
    operands: _TypedValues,
    results: _TypedValues,
    aliased_operands: Sequence[int] = (),
) -> str:
    """Return the text of an FFI call. Result `i` shares the buffer of `aliased_operands[i]`."""
    aliases = [
        f"#stablehlo.output_operand_alias<output_tuple_indices = {[i] if len(results) > 1 else []},"
        f" operand_index = {operand_index}, operand_tuple_indices = []>"
        for i, operand_index in enumerate(aliased_operands)
    ]
    attributes = (
        "{api_version = 4 : i32, backend_config = {}, has_side_effect = true, "
        f"output_operand_aliases = [{', '.join(aliases)}], "
        f"operand_layouts = [{', '.join(map(_format_row_major_layout, operands.values()))}], "
        f"result_layouts = [{', '.join(map(_format_row_major_layout, results.values()))}]}}"
    )
    return _format_operation(f"stablehlo.custom_call @{target}", operands, results, attributes)


def _format_row_major_layout(tensor_type: str) -> str:
    rank = ir.RankedTensorType(ir.Type.parse(tensor_type)).rank
    return f"dense<{list(reversed(range(rank))) or ''}> : tensor<{rank}xindex>"


def _is_borrowed_read_only_in_loop(num_borrowed: int, executable: Any) -> bool:
    """Return whether `executable` reads its borrowed operands only inside the persistent loop.

    XLA assumes that they are constant. If it has hoisted a copy or a transpose out of the loop, a
    second call would see the first call's values, so each call then needs its own launch.
    """
    text = executable.hlo_modules()[0].to_string()
    entry_lines = text[text.rindex("\nENTRY ") :].split("\n}")[0].splitlines()[2:]
    tainted: set[str] = set()
    for line in entry_lines:
        match = re.match(r"\s*(?:ROOT )?(%\S+) = .*? ([\w-]+)\((.*)", line)
        if match is None:
            return False
        name, opcode, operand_text = match.groups()
        if opcode == "parameter" and 0 < int(operand_text.partition(")")[0]) <= num_borrowed:
            tainted.add(name)
        elif tainted.intersection(re.findall(r"%[\w.-]+", operand_text)):
            if opcode in ("tuple", "bitcast"):
                tainted.add(name)
            elif opcode != "while" or _HANDLE_HLO_TYPE not in line:
                return False
    return True
