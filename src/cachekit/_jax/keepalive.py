"""Carries data from cachekit's lowering rules to the code that compiles their module.

The only channel that JAX has for this is the module's `keepalive` list. cachekit adds at most one
`LoweringRecord` to it, and none to a module that calls no subfunction: `jax.export` rejects a
module whose list is not empty.

The items of a record are opaque to this package, so their types are type parameters.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class LoweringRecord[ProgramT, BindingT, CalleeT]:
    """What cachekit's lowering rules have recorded for one module."""

    programs: list[ProgramT] = field(default_factory=list)
    """The compiled subfunction of each call. It stays loaded while the module is referenced."""
    bindings: list[BindingT] = field(default_factory=list)
    """The aliases to bind while the module is compiled or loaded."""
    callees: list[CalleeT] = field(default_factory=list)
    """The subfunctions that a subfunction's own module calls, in their stored form."""
    inlines_subfunction: bool = False
    """Whether a call was inlined. Lowering then emits a warning, which a cache hit would skip."""
    reads_compiler_options: bool = False
    """Whether the module is valid only for the `compiler_options` that it was lowered with."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle as a plain tuple, so that the result loads without cachekit.

        `serialize_executable` pickles `keepalive`. The items of `programs` cannot be pickled, so
        this intentionally fails for a module that calls a subfunction.
        """
        return tuple, (self.programs,)


def find_record(keepalive: Iterable[object] | None) -> LoweringRecord[Any, Any, Any]:
    """Return the record in `keepalive`. If there is none, return an empty one without adding it."""
    for value in keepalive or ():
        if isinstance(value, LoweringRecord):
            return value
    return LoweringRecord()


def attach_record(keepalive: list[object]) -> LoweringRecord[Any, Any, Any]:
    """Return the record in `keepalive` for modification. It is added if there is none."""
    record = find_record(keepalive)
    if not any(value is record for value in keepalive):
        keepalive.append(record)
    return record


def list_foreign_objects(keepalive: Iterable[object] | None) -> list[object]:
    """Return the items of `keepalive` other than the record, such as those from JAX's rules."""
    return [value for value in keepalive or () if not isinstance(value, LoweringRecord)]


def merge_keepalive(target: list[object], source: Iterable[object] | None) -> None:
    """Add the contents of `source` to `target`, which still has at most one record afterwards."""
    for value in source or ():
        if isinstance(value, LoweringRecord):
            record = attach_record(target)
            record.programs += value.programs
            record.bindings += value.bindings
            record.callees += value.callees
            record.inlines_subfunction |= value.inlines_subfunction
            record.reads_compiler_options |= value.reads_compiler_options
        else:
            target.append(value)
