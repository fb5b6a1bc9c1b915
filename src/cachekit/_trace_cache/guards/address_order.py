"""Determines whether the order of a set can depend on memory addresses.

A fixed hash seed gives equal hashes in every process only to values that are hashed by content.
Functions, classes and most other objects are hashed by address. A set counts as ordered by address
unless each of its items is known to be hashed by content.
"""

import dis
import enum
import functools
import itertools
import types
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cachekit._trace_cache.guards import bytecode

_SCALAR_TYPES = str, bytes, int, bool, types.NoneType
_CONTAINER_TYPES = list, tuple, set, frozenset, dict, frozendict, type(vars().keys())
_ITERATOR_TYPES = type(iter([0])), type(iter((0,))), type(iter(np.empty(0)))
_CONTENT_HASH_METHODS = int.__hash__, str.__hash__, enum.Enum.__hash__
# The monitor reports only the receiver of a method. These insert into the receiver,
_INSERTING_METHODS = set.add, set.update, set.symmetric_difference_update
# and these into a new set, which cannot be inspected.
_MERGING_METHODS = tuple(
    vars(cls)[name] for cls in (set, frozenset) for name in ("union", "symmetric_difference")
)
_REMOVING_METHODS = set.clear, set.discard, set.pop, set.remove
_BUILD_SET_OPCODE = dis.opmap["BUILD_SET"]
_LOOP_END_OPNAMES = "JUMP_BACKWARD", "END_FOR", "POP_ITER", "EXTENDED_ARG"

HASHING_BUILTINS = frozenset(
    {hash, set, frozenset, *_INSERTING_METHODS, *_MERGING_METHODS, *_REMOVING_METHODS}
)
"""The callees that `HashingLog.record_call` must receive."""


@dataclass
class HashingLog:
    """Records the items that user code hashes, or inserts into a set."""

    has_unknown_item: bool = False
    modified_sets: dict[int, object] = field(default_factory=dict)

    def record_call(self, callee: object, first_argument: object) -> None:
        if callee is hash:
            self.has_unknown_item |= not is_hashed_by_content(first_argument)
        elif callee is set or callee is frozenset:
            self.record_items(first_argument)
        elif callee in _INSERTING_METHODS:
            self.modified_sets[id(first_argument)] = first_argument
        elif callee in _REMOVING_METHODS:
            self.record_items(self.modified_sets.pop(id(first_argument), ()))
        else:
            self.has_unknown_item = True

    def record_items(self, iterable: object) -> None:
        self.has_unknown_item |= not has_items_hashed_by_content(iterable)

    def may_have_hashed_addresses(self) -> bool:
        sets = self.modified_sets.values()
        return self.has_unknown_item or not all(map(has_items_hashed_by_content, sets))


def is_hashed_by_content(value: Any) -> bool:
    cls = type(value)
    if cls in (tuple, frozenset):
        return all(map(is_hashed_by_content, value))
    if cls is float or issubclass(cls, np.number | np.bool):
        return bool(value == value)  # NaN is hashed by address.
    return cls in _SCALAR_TYPES or cls.__hash__ in _CONTENT_HASH_METHODS


def has_items_hashed_by_content(iterable: Any) -> bool:
    """Return whether each item of `iterable` is known to be hashed by content. Consume none."""
    cls = type(iterable)
    if cls is np.ndarray:
        return iterable.dtype.kind in "biuSU"
    if cls is zip or cls in _ITERATOR_TYPES:
        return all(map(has_items_hashed_by_content, iterable.__reduce__()[1]))
    if cls in _CONTAINER_TYPES:
        return all(map(is_hashed_by_content, iterable))
    return cls in (str, bytes, range)


@functools.lru_cache(maxsize=4096)
def find_set_displays(code: types.CodeType) -> dict[int, str]:
    """Find the set displays and comprehensions in `code` whose items may be arbitrary objects.

    Return the variable that holds each set, by the offset of the instruction after the store. For
    a set that is not stored, and so cannot be inspected, return "" by the offset of its consumer.
    """
    if _BUILD_SET_OPCODE not in code.co_code[::2]:
        return {}
    variables_by_offset: dict[int, str] = {}
    instructions = list(dis.get_instructions(code))
    for index in range(len(instructions)):
        if not _inserts_unknown_item(instructions, index):
            continue
        consumer = _find_consumer(instructions[index + 1 :])
        if consumer.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            is_pair = type(consumer.argval) is tuple
            variable = consumer.argval[0] if is_pair else consumer.argval
            variables_by_offset.setdefault(consumer.end_offset, variable)
        # An intersection has only items that equal those of the other operand.
        elif consumer.opname != "CONTAINS_OP" and consumer.argrepr != "&":
            variables_by_offset[consumer.offset] = ""
    return variables_by_offset


def _find_consumer(following: list[dis.Instruction]) -> dis.Instruction:
    """Return the first of the instructions `following` an insertion that runs on the full set."""
    target_offset = restore_count = 0
    for instruction in following:
        if instruction.offset < target_offset or instruction.opname in _LOOP_END_OPNAMES:
            continue
        if instruction.opname == "JUMP_FORWARD":
            target_offset = instruction.argval
        elif instruction.opname == "SWAP":  # A comprehension restores shadowed variables.
            restore_count = instruction.argval - 1
        elif instruction.opname == "STORE_FAST" and restore_count:
            restore_count -= 1
        elif restore_count:  # The consumer is unknown.
            return following[0]
        else:
            break
    return instruction


def _inserts_unknown_item(instructions: list[dis.Instruction], index: int) -> bool:
    """Return whether `instructions[index]` inserts a value other than a constant into a set."""
    instruction = instructions[index]
    if instruction.opname not in ("BUILD_SET", "SET_ADD", "SET_UPDATE"):
        return False
    operand_count = (instruction.arg or 0) if instruction.opname == "BUILD_SET" else 1
    return any(
        operand.opname not in bytecode.CONSTANT_LOAD_OPNAMES or successor.is_jump_target
        for operand, successor in itertools.pairwise(
            instructions[index - operand_count : index + 1]
        )
    )
