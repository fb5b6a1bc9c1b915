"""The interfaces that each boundary implements: a backend compiler and a calling convention."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringResult

from cachekit._jax import CompilerOverrides


def disable_hlo_pass(name: str, overrides: CompilerOverrides) -> CompilerOverrides:
    """Return `overrides` with the HLO pass `name` added to the disabled passes."""
    option = "xla_disable_hlo_passes"
    already_disabled = str(dict(overrides).get(option, ""))
    disabled = f"{name},{already_disabled}" if already_disabled else name
    return *overrides, (option, disabled)


class BackendCompiler(Protocol):
    """Compiles and loads programs. `nesting_level` is the maximum depth of a program's callees."""

    def get_key_components(self) -> dict[str, str]: ...

    def lower(self, jaxpr: Jaxpr, overrides: CompilerOverrides) -> LoweringResult: ...

    def compile(
        self,
        module: ir.Module,
        nesting_level: int,
        callbacks: Sequence[object],
        overrides: CompilerOverrides,
    ) -> object: ...

    def serialize(self, loaded: object) -> bytes: ...

    def load(self, payload: bytes, nesting_level: int, callbacks: Sequence[object]) -> object: ...


@dataclass(frozen=True)
class CallingConvention:
    name: str
    """Part of the key. Change it whenever `adapt_module` changes how the program is called."""
    compiler: BackendCompiler
    adapt_module: Callable[[ir.Module, Jaxpr], None] = lambda module, jaxpr: None
    is_reusable: Callable[[Any], bool] = lambda executable: True
    """Returns whether one launch of the executable may serve many calls."""
    make_compile_context: Callable[[], AbstractContextManager[None]] = nullcontext
    """Returns the context in which the adapted module is compiled."""
