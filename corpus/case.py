"""The description of one benchmark case: a program, and a typical edit of it."""

import dataclasses
import enum
from pathlib import Path

type Substitution = tuple[str, str]

SQUARE_TO_ABS = "jnp.square(", "jnp.abs("


class Kind(enum.StrEnum):
    LIBRARY = "library"
    UNROLLED = "unrolled"
    MODEL = "model"
    SIMULATOR = "simulator"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    kind: Kind
    path: Path
    """The program. Its last line of output is a JSON list of numbers."""
    edit_description: str
    edit: Substitution
    call: str
    """An expression that calls the program's main function once more, for its run time."""
    tolerance: float = 1e-3
    """The relative tolerance of results. Means over a Markov chain need a larger one."""
    block_count: int | None = None
    """The value to substitute for the program's `BLOCK_COUNT = 8`."""
    checkout_package: str | None = None
    """A package to import from a copy of its source outside site-packages."""

    @property
    def is_held_out(self) -> bool:
        return self.path.parent.parent.name == "held_out"

    def read_source(self, is_edited: bool) -> str:
        source = self.path.read_text()
        if self.block_count is not None:
            source = self._substitute(
                source, "BLOCK_COUNT = 8", f"BLOCK_COUNT = {self.block_count}"
            )
        return self._substitute(source, *self.edit) if is_edited else source

    def _substitute(self, source: str, old: str, new: str) -> str:
        if (count := source.count(old)) != 1:
            raise ValueError(f"expected one occurrence of {old!r} in {self.path}, found {count}")
        return source.replace(old, new)
