"""Static analysis and hashing of code objects, ignoring file names, line numbers and comments."""

import collections
import dis
import functools
import hashlib
import inspect
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

GLOBAL_LOAD_OPNAMES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOAD_OPNAMES = ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOAD_OPNAMES = ("LOAD_ATTR", "LOAD_SUPER_ATTR")
_NAME_LOAD_OPNAMES = (*GLOBAL_LOAD_OPNAMES, *_CELL_LOAD_OPNAMES, *_ATTRIBUTE_LOAD_OPNAMES)
_LOCAL_LOAD_OPNAMES = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK")
CONSTANT_LOAD_OPNAMES = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_VALUE_LOAD_OPNAMES = (
    *CONSTANT_LOAD_OPNAMES,
    *_LOCAL_LOAD_OPNAMES,
    *GLOBAL_LOAD_OPNAMES,
    *_CELL_LOAD_OPNAMES,
)
_NOP_OPNAMES = ("EXTENDED_ARG", "NOP", "NOT_TAKEN")
_SUPERINSTRUCTIONS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST_BORROW", "LOAD_FAST_BORROW"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
}
CLASSIFIED_OPCODES = {
    *(*_NAME_LOAD_OPNAMES, *_VALUE_LOAD_OPNAMES, *_SUPERINSTRUCTIONS, "IMPORT_NAME"),
    "IMPORT_FROM",  # Its name is already an operand of the preceding IMPORT_NAME.
    "LOAD_SPECIAL",  # `__enter__` and `__exit__`. Special methods are always tracked.
    "LOAD_BUILD_CLASS",  # The class body is a nested code object.
    *("LOAD_FAST_AND_CLEAR", "LOAD_LOCALS"),  # They read only the frame's own variables.
}
"""The opcodes that load a name or a constant. A test compares this set with `dis.opmap`."""
# Code that uses one of these names can read attributes that it does not name.
_REFLECTION_NAMES = {"vars", "dir", "asdict", "astuple", "fields", "__dict__", "__getattribute__"}

type AttributeChain = tuple[str, ...]
"""A variable name and the attributes that are read from it in sequence, as in `jax.numpy.sin`."""


@dataclass
class NameUsage:
    """The names that a code object and its nested code objects use, by type of use."""

    globals: set[AttributeChain] = field(default_factory=set)
    cells: set[AttributeChain] = field(default_factory=set)
    imports: set[tuple[int, str, AttributeChain]] = field(default_factory=set)
    """The relative import level, the module name and the imported members of each import."""
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    """String constants, which may be arguments of `getattr` or names of environment variables."""
    keywords: set[str] = field(default_factory=set)
    """The names of the keyword arguments in calls."""
    uses_reflection: bool = False
    read_names: set[str] = field(default_factory=set)
    """The variables and attributes that have any use other than as an accumulator."""
    accumulator_uses: dict[str, set[str]] = field(default_factory=dict)
    """By name, the write-only uses: "add" (`n += 1`), "item" (`n[0] += 1`) and "append"."""
    order_sensitive_names: set[str] = field(default_factory=set)
    """The names with any use other than as the right operand of `in`, which ignores order."""
    uses_hashes: bool = False
    """Whether the code calls `hash`, or builds a set whose iteration order it may observe."""

    def is_write_only_accumulator(self, name: str, value: Any) -> bool:
        """Return whether `name` is only incremented or appended to, so `value` has no effect."""
        uses = self.accumulator_uses.get(name)
        cls = type(value)
        if not uses or name in self.read_names:
            return False
        if uses == {"item"} and cls in (list, dict, collections.Counter):
            counts = value if cls is list else value.values()
            return all(type(count) is int for count in counts)
        return (uses, cls) in [({"append"}, list), ({"add"}, int)]


def iter_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and, recursively, the code of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iter_code_objects(constant)


def get_referenced_names(code: types.CodeType) -> set[str]:
    """Return the names of the globals and attributes that `code` and its nested code use."""
    return {
        name
        for nested_code in iter_code_objects(code)
        for name in nested_code.co_names
        if not _is_pytest_internal_name(name)
    }


def is_handwritten(code: types.CodeType) -> bool:
    """Return whether `code` comes from source, and was not generated for a class."""
    return not code.co_filename.startswith("<generated") and "__create_fn__" not in code.co_qualname


def _is_pytest_internal_name(name: str) -> bool:
    """Return whether pytest's assertion rewriting added `name`, which reaches pytest's state."""
    return name.startswith("@py")


def get_instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Return the instructions of `code` without no-ops, and with superinstructions split."""
    instructions = []
    for instruction in dis.get_instructions(code):
        if opnames := _SUPERINSTRUCTIONS.get(instruction.opname):
            for opname, name in zip(opnames, instruction.argval, strict=True):
                instructions.append(instruction._replace(opname=opname, argval=name))
        elif instruction.opname not in _NOP_OPNAMES:
            instructions.append(instruction)
    return instructions


def compute_code_digest(code: types.CodeType) -> str:
    """Return a digest of `code` that does not depend on its source location."""
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    if "__firstlineno__" in code.co_names and not code.co_flags & inspect.CO_OPTIMIZED:
        body: object = _describe_class_body(code)
    else:
        body = _describe_constant(code.co_consts), code.co_code.hex()
    text = ascii((signature, names, body, code.co_exceptiontable))
    return hashlib.sha256(text.encode()).hexdigest()


def _describe_class_body(code: types.CodeType) -> list[tuple[str, object]]:
    """Return the opcodes and operands of `code`, except the line number that a class body loads."""
    instructions = get_instructions(code)
    operands = [instruction.argval for instruction in instructions]
    del instructions[operands.index("__firstlineno__") - 1]
    return [
        (
            instruction.opname,
            _describe_constant(instruction.argval)
            if instruction.opname == "LOAD_CONST"
            else instruction.arg,
        )
        for instruction in instructions
    ]


def _describe_constant(value: object) -> object:
    if isinstance(value, types.CodeType):
        return ["code", value.co_name, compute_code_digest(value)]
    if isinstance(value, frozenset):
        return ["set", *sorted(ascii(_describe_constant(item)) for item in value)]
    return tuple(map(_describe_constant, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=4096)
def analyze_name_usage(code: types.CodeType) -> NameUsage:
    usage = NameUsage()
    for nested_code in iter_code_objects(code):
        usage.strings.update(
            constant for constant in nested_code.co_consts if isinstance(constant, str)
        )
        instructions = get_instructions(nested_code)
        for index, instruction in enumerate(instructions):
            _record_order_dependence(
                usage, instruction, instructions[index - 1], instructions[index + 1 : index + 2]
            )
            if instruction.opname == "IMPORT_NAME":
                level = instructions[index - 2].argval
                members = instructions[index - 1].argval
                usage.imports.add((level, instruction.argval, members or ()))
            elif instruction.opname == "MATCH_CLASS":
                usage.uses_reflection = True
            elif instruction.opname == "CALL_KW":
                usage.keywords.update(instructions[index - 1].argval)
            elif instruction.opname in _NAME_LOAD_OPNAMES:
                _record_name_read(usage, instruction, instructions[index + 1 : index + 12])
    return usage


def _record_order_dependence(
    usage: NameUsage,
    instruction: dis.Instruction,
    previous: dis.Instruction,
    following: list[dis.Instruction],
) -> None:
    if following and following[0].opname == "CONTAINS_OP":
        return
    if instruction.opname in _NAME_LOAD_OPNAMES:
        usage.order_sensitive_names.add(instruction.argval)
    is_hashing_builtin = instruction.opname in GLOBAL_LOAD_OPNAMES and instruction.argval in (
        "set",
        "frozenset",
        "hash",
    )
    if (
        is_hashing_builtin
        or instruction.opname == "BUILD_SET"
        or type(instruction.argval) is frozenset
    ):
        usage.uses_hashes |= previous.argval not in ("sorted", "len")


def _record_name_read(
    usage: NameUsage, instruction: dis.Instruction, following: list[dis.Instruction]
) -> None:
    if _is_pytest_internal_name(name := instruction.argval):
        return
    if use := _classify_accumulator_use(instruction, following):
        usage.accumulator_uses.setdefault(name, set()).add(use)
    else:
        usage.read_names.add(name)
    is_dynamic_getattr = name in ("getattr", "hasattr") and not _has_literal_attribute_name(
        following
    )
    usage.uses_reflection |= name in _REFLECTION_NAMES or is_dynamic_getattr
    if instruction.opname in _ATTRIBUTE_LOAD_OPNAMES:
        usage.attributes.add(name)
    else:
        attribute_loads = itertools.takewhile(
            lambda successor: successor.opname in _ATTRIBUTE_LOAD_OPNAMES, following
        )
        chains = usage.globals if instruction.opname in GLOBAL_LOAD_OPNAMES else usage.cells
        chains.add((name, *(load.argval for load in attribute_loads)))


def _classify_accumulator_use(
    instruction: dis.Instruction, following: list[dis.Instruction]
) -> str | None:
    """Return the write-only use that the load `instruction` starts, or `None` for a read."""
    if following[0].opname in _ATTRIBUTE_LOAD_OPNAMES and following[0].argval == "append":
        return "append"
    if len(following) < 3 or following[0].opname not in CONSTANT_LOAD_OPNAMES:
        return None
    if (
        following[1].opname == following[2].opname == "COPY"
        and following[1].arg == following[2].arg == 2
    ):
        return "item"
    is_stored_back = (
        following[2].opname.startswith("STORE_") and following[2].argval == instruction.argval
    )
    is_same_scope = following[2].opname.removeprefix("STORE_") == instruction.opname.removeprefix(
        "LOAD_"
    )
    return "add" if following[1].argrepr == "+=" and is_stored_back and is_same_scope else None


def _has_literal_attribute_name(following: list[dis.Instruction]) -> bool:
    """Return whether the instructions `following` a load of `getattr` pass it a constant name.

    They must have the form `getattr(config.solver, "name")`, with an optional default.
    """
    if not following or following[0].opname not in _VALUE_LOAD_OPNAMES:
        return False
    remaining = list(
        itertools.dropwhile(
            lambda instruction: instruction.opname in _ATTRIBUTE_LOAD_OPNAMES, following[1:]
        )
    )
    operands = list(
        itertools.takewhile(
            lambda instruction: instruction.opname in _VALUE_LOAD_OPNAMES, remaining
        )
    )
    if not 0 < len(operands) < len(remaining) or operands[0].opname not in CONSTANT_LOAD_OPNAMES:
        return False
    # The argument count distinguishes this call from one that computes the first argument.
    call = remaining[len(operands)]
    return call.opname == "CALL" and call.arg == len(operands) + 1
