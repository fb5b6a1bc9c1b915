"""The parameters that a call primitive carries from the decorator to its lowering rule."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cachekit._calls.label import CallLabel
from cachekit._calls.reporter import CallReporter, SplitOrigin
from cachekit._jax import CompilerOverrides
from cachekit._jax.jit_internals import JaxprPlacement
from cachekit._options import Options
from cachekit._reasons import Reason

PRIMITIVE_NAME = "cachekit_call"
"""The name of the primitive that a call binds. Its parameters are `call_jaxpr` and `info`."""


@dataclass(frozen=True, eq=False)
class SubfunctionState:
    """Identifies a subfunction across its calls, without holding a reference to it."""

    emitted_warnings: set[str] = field(default_factory=set)
    """The warning messages that were already emitted for this subfunction."""


@dataclass(frozen=True, repr=False)
class CallInfo:
    """The `info` parameter of the call primitive.

    Besides the call's jaxpr, a program's key depends on `loop_invariant_indices`, `is_tile`,
    `options.boundary` and `options.compiler_options`.
    """

    label: CallLabel
    options: Options
    """The result of `Options.resolve` at the time of the call."""
    loop_invariant_indices: frozenset[int] = frozenset()
    """The indices of the operands that are expected to be equal from call to call."""
    is_tile: bool = False
    """Whether this is the program of one tile, which runs on many threads at once."""
    root_placement: JaxprPlacement | None = None
    """Set if the call is the entire body of a whole program, and so crosses no boundary."""
    fallback_reason: Reason | None = None
    """Set if the surrounding operations require this call to be inlined."""
    origin: SplitOrigin = field(default="decorator", kw_only=True)
    should_warn_if_traced: bool = field(default=False, kw_only=True)
    """Whether `trace="cached"` was set for this function, and not globally by the environment."""
    subfunction_state: SubfunctionState = field(
        default_factory=SubfunctionState, compare=False, kw_only=True
    )

    @property
    def is_implicit_split(self) -> bool:
        """Whether the function was split without the decorator, so every call is accepted."""
        return self.origin != "decorator"

    @property
    def reporter(self) -> CallReporter:
        return CallReporter(
            self.label,
            bool(self.options.strict),
            self.origin,
            self.subfunction_state.emitted_warnings,
        )

    def with_transformation(
        self, name: str, argument_updates: Mapping[str, str] | None = None
    ) -> CallInfo:
        """Return a copy for the call that results from the transformation `name`.

        Only "vmap" and "jvp" preserve operand indices, so the others drop `loop_invariant_indices`.
        """
        invariant_indices = self.loop_invariant_indices if name in ("vmap", "jvp") else frozenset()
        return replace(
            self,
            label=self.label.with_transformation(name, argument_updates or {}),
            loop_invariant_indices=invariant_indices,
            root_placement=None,
        )

    def with_caller_options(self, caller_options: CompilerOverrides) -> CallInfo:
        """Return a copy with `caller_options` added. The call's own options take precedence."""
        merged = dict(caller_options) | dict(self.options.compiler_options)
        options = replace(self.options, compiler_options=tuple(sorted(merged.items())))
        return replace(self, options=options)

    def with_closed_over_operands(self, count: int, invariant_indices: Iterable[int]) -> CallInfo:
        """Return a copy for a call that takes `count` closed-over values as leading operands."""
        label = replace(self.label, operand_paths=("",) * count + self.label.operand_paths)
        return replace(self, label=label, loop_invariant_indices=frozenset(invariant_indices))

    def with_used_operands(self, used_mask: Sequence[bool]) -> CallInfo:
        """Return a copy for a call that takes only the operands selected by `used_mask`."""
        old_indices = itertools.compress(itertools.count(), used_mask)
        invariant_indices = frozenset(
            new_index
            for new_index, old_index in enumerate(old_indices)
            if old_index in self.loop_invariant_indices
        )
        return replace(self, loop_invariant_indices=invariant_indices)

    def __repr__(self) -> str:
        label = self.label
        return f"{label.name}[{label.variant}]" if label.variant else label.name
