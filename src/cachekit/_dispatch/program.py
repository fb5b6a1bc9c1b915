"""The state of one whole program, from its lowering until its executable is freed.

Lowering is deferred if the jaxpr has a structural digest, and on a hit it never happens. If the
jaxpr is unhashable, or `lowering_checks` finds that lowering has side effects, the program is
lowered and keyed by its module.
"""

import threading
from collections.abc import Sequence

from jax.extend.core import Jaxpr
from jax.extend.mlir import ir

from cachekit import _jax
from cachekit._cache.keys import machine
from cachekit._cache.keys.module import (
    compute_call_graph_digest,
    format_module,
    strip_single_device_shardings,
)
from cachekit._cache.storage import StoreConfig
from cachekit._compiler import AliasBinding, ProgramHandle
from cachekit._compiler.bindings import AliasTable
from cachekit._compiler.lowering_record import find_record
from cachekit._dispatch import digests, interception, lowering_checks
from cachekit._dispatch.callees import CalleeHasher
from cachekit._dispatch.interception import CompileCall, LoweredModule, LoweringCall
from cachekit._jax.keepalive import list_foreign_objects, merge_keepalive
from cachekit._reasons import Reason, RetraceKind

# XLA runs these while it compiles. They call Python code, which the module refers to by address.
_COMPILE_TIME_CALLBACK_TARGETS = {"CustomSPMDPartitioning", "InspectSharding"}


class WholeProgram:
    """A whole program. The base class represents one that JAX lowered without interception."""

    def __init__(
        self, name: str, jaxpr: Jaxpr | None = None, store_config: StoreConfig | None = None
    ) -> None:
        self.name = name
        self.jaxpr = jaxpr
        self.store_config = store_config
        """The store of the root call, or `None` if the program has no root call."""
        self.settings = machine.get_jax_setting_components() | {
            name: machine.format_setting(value)
            for name, value in interception.get_lowering_settings().items()
        }
        self.digest: str | None = None
        """The digest that needs no lowering, or `None` if the program is keyed by its module."""
        self.module_text = ""
        """The module's text, without large constants, once the program has been lowered."""
        self.uncacheable_reason = ""
        """Why the program must not be loaded or stored."""
        self.lookup_result: ProgramHandle | None = None
        """The handle that the cache lookup returned."""
        self._keepalive: list[object] = []
        self._module_digest = ""

    def get_module_digest(self, call: CompileCall) -> str:
        """Return the digest of the lowered module, for a program whose `digest` is `None`."""
        if not self._module_digest:
            text = interception.format_module_without_locations(call.module)
            self.module_text = self.module_text or text
            if _COMPILE_TIME_CALLBACK_TARGETS.intersection(_jax.list_custom_call_targets(text)):
                self.uncacheable_reason = "Python code decides how it is partitioned"
            elif call.host_callbacks and call.backend.platform not in ("cpu", "gpu"):
                self.uncacheable_reason = "it has a Python callback"
            if len(call.devices) == 1:
                text = strip_single_device_shardings(text)
            self._module_digest = compute_call_graph_digest(text)
        return self._module_digest

    def add_keepalive(self, value: object) -> None:
        """Keep `value` alive for as long as JAX references the program."""
        self._keepalive.append(value)

    @property
    def bindings(self) -> Sequence[AliasBinding]:
        return ()

    @property
    def diagnostic_jaxpr(self) -> Jaxpr | None:
        """The jaxpr whose equations explain a miss. Read it only after the program is lowered."""
        return self.jaxpr

    def describe_placement(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        """Describe the sharding, layout and donation of the last `len(names)` arguments."""
        return {}

    def materialize_module(self, module: ir.Module) -> ir.Module:
        """Return the real module for `module`, lowering the program if that is a placeholder."""
        return module

    def replace_placeholder(self, call: CompileCall) -> None:
        """Give `call` the real module, if it has a placeholder."""


class TracedProgram(WholeProgram):
    """A whole program whose lowering was intercepted, and so can be deferred."""

    def __init__(self, call: LoweringCall) -> None:
        name = call.name.removeprefix("jit(").removesuffix(")")
        name = _jax.get_function_and_file_name(call.jaxpr)[0] if name == "_fun" else name
        super().__init__(name, call.jaxpr, getattr(call.parameters, "store_config", None))
        self._call = call
        self._aliases = AliasTable()
        self._is_lowering_deferred = False
        self._lowered_module: ir.Module | None = None
        self._lock = threading.RLock()
        self._host_callbacks: list[object] = []
        """JAX receives this list and `_keepalive` with the placeholder, and reads both later."""

    def lower_or_defer(self) -> LoweredModule:
        """Return a placeholder if lowering can be deferred, or else the lowered module."""
        if _jax.IS_TESTED_JAX_VERSION and self._try_defer_lowering():
            self._is_lowering_deferred = True
            placeholder = self._call.make_placeholder(self._keepalive, self._host_callbacks)
            if interception.is_lowering_logged() or self._call.has_large_constants():
                self.materialize_module(placeholder.module)
            return placeholder
        lowered = self._lower_module()
        if lowered.has_symbolic_shapes and self.bindings:
            # JAX compiles a refined copy, which could not be matched to its aliases.
            return self._call.lower(self._call.parameters)
        merge_keepalive(self._keepalive, lowered.keepalive)
        return lowered._replace(keepalive=self._keepalive)

    @property
    def bindings(self) -> Sequence[AliasBinding]:
        return self._aliases.bindings

    def describe_placement(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        return self._call.describe_placement(names)

    def materialize_module(self, module: ir.Module) -> ir.Module:
        return self._get_validated_module() if self._is_lowering_deferred else module

    def replace_placeholder(self, call: CompileCall) -> None:
        if self._is_lowering_deferred:
            call.replace_module(self._get_validated_module(), self._host_callbacks)

    def _try_defer_lowering(self) -> bool:
        """Set `digest` and request the callees. Return whether lowering can be deferred."""
        callees = CalleeHasher(self._call, self._aliases)
        if not self._call.jaxpr.effects:
            self.digest = digests.compute_lowering_call_digest(
                self._call, callees.compute_call_digest
            )
        merge_keepalive(self._keepalive, callees.keepalive)
        return self.digest is not None

    def _lower_module(self) -> LoweredModule:
        return self._call.lower(
            _jax.extend_lowering_parameters(self._call.parameters, aliases=self._aliases)
        )

    def _get_validated_module(self) -> ir.Module:
        with self._lock:
            if self._lowered_module is None:
                lowered = self._lower_module()
                self.module_text = format_module(lowered.module, elide_constants=True)
                lowering_reason = lowering_checks.find_lowering_side_effect(
                    self.module_text, self._call
                )
                if find_record(lowered.keepalive).inlines_subfunction:
                    lowering_reason = Reason(
                        RetraceKind.LOWERING_REQUIRED, "a subfunction inside it is inlined"
                    )
                self._validate_lowering(lowered, lowering_reason)
                merge_keepalive(self._keepalive, lowered.keepalive)
                self._host_callbacks[:] = lowered.host_callbacks
                self._lowered_module = lowered.module
        return self._lowered_module

    def _validate_lowering(self, lowered: LoweredModule, lowering_reason: Reason | None) -> None:
        """Discard the structural digest unless it fully describes `lowered`.

        The digest covers no callbacks, and only the callees that `CalleeHasher` lowered as stubs.
        """
        has_extra_dependencies = lowered.host_callbacks or self._has_unknown_dependencies(lowered)
        if (
            lowering_reason
            or has_extra_dependencies
            or lowering_checks.may_embed_const_args(self.module_text, self._call.list_const_args())
        ):
            self.digest = None

    def _has_unknown_dependencies(self, lowered: LoweredModule) -> bool:
        """Return whether `lowered` has a dependency that the stubs of its callees do not have."""
        expected = find_record(self._keepalive)
        actual = find_record(lowered.keepalive)
        if actual.reads_compiler_options and not expected.reads_compiler_options:
            return True
        known_ids = set(map(id, [*expected.programs, *list_foreign_objects(self._keepalive)]))
        required = [*actual.programs, *list_foreign_objects(lowered.keepalive)]
        return not known_ids.issuperset(map(id, required))
