"""A whole program whose root call is lazy, so that its jaxpr is not materialized.

The first process lowers it, and stores its linkage in a manifest: the digest of the module, and the
callbacks and subfunctions that the module calls. That manifest is derived from the trace's, and its
key covers all the other inputs of lowering. A later process reads it instead of lowering.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from cachekit import _jax
from cachekit._cache import keys
from cachekit._cache.keys.module import (
    compute_call_graph_digest,
    strip_single_device_shardings,
)
from cachekit._cache.keys.program import UnhashableJaxprError
from cachekit._calls import PRIMITIVE_NAME, CallInfo
from cachekit._compiler import AliasBinding
from cachekit._compiler.bindings import AliasTable
from cachekit._compiler.linkage import LinkageTransform, StoredLinkage, can_restore_linkage
from cachekit._compiler.lowering_record import attach_record, find_record
from cachekit._dispatch import digests, interception
from cachekit._dispatch.interception import LoweredModule, LoweringCall
from cachekit._dispatch.program import TracedProgram
from cachekit._jax.keepalive import list_foreign_objects
from cachekit._reasons import Reason, RetraceKind
from cachekit._runtime.cpu import registry
from cachekit._trace_cache.manifests import apply_transform, materialize


class LazyWholeProgram(TracedProgram):
    def __init__(self, call: LoweringCall, root: JaxprEqn) -> None:
        super().__init__(call)
        self._root = root
        self._info: CallInfo = root.params["info"]
        self._restored_bindings: list[AliasBinding] = []
        self._linkage = StoredLinkage(None)

    @property
    def bindings(self) -> Sequence[AliasBinding]:
        return self._restored_bindings or self._aliases.bindings

    @property
    def diagnostic_jaxpr(self) -> Jaxpr:
        return materialize(self._root.params["call_jaxpr"])

    def _try_defer_lowering(self) -> bool:
        call_digest = digests.compute_lowering_call_digest(self._call, self._describe_call)
        if call_digest is None:
            self._info.reporter.report_uncacheable_trace(
                Reason(RetraceKind.LOWERING_REQUIRED, "its key cannot be made without lowering it")
            )
            return False
        options = repr(_jax.get_compiler_overrides(self._call.parameters))
        options_digest = keys.compute_cache_key(
            {"around": call_digest, "options": options, **self.settings}
        )
        transform = LinkageTransform(options_digest, self._compute_stored_linkage)
        linkage = apply_transform(self._root.params["call_jaxpr"], self._info, transform)
        if linkage.uncacheable_reason:
            self._info.reporter.report_uncacheable_trace(
                Reason(RetraceKind.LOWERING_REQUIRED, linkage.uncacheable_reason)
            )
        if self._lowered_module is None and (
            linkage.uncacheable_reason or not self._restore_linkage(linkage)
        ):
            self._get_validated_module()
        return True

    def _describe_call(self, eqn: JaxprEqn) -> str:
        if eqn is not self._root:
            raise UnhashableJaxprError
        return "root"

    def _restore_linkage(self, linkage: StoredLinkage) -> bool:
        """Load the callees of `linkage`. Return `False` if one is no longer stored."""
        for callee in linkage.callees:
            loaded = registry.load_callee(callee, self._info)
            if not loaded:
                return False
            handle, binding = loaded
            record = attach_record(self._keepalive)
            record.programs.append(handle)
            record.reads_compiler_options = True
            self._restored_bindings.append(binding)
        self.digest = linkage.digest
        self._host_callbacks[:] = linkage.host_callbacks
        return True

    def _lower_module(self) -> LoweredModule:
        """Discard the restored bindings and lower, which assigns new aliases to the callees."""
        self._aliases = AliasTable()
        self._restored_bindings = []
        return super()._lower_module()

    def _compute_stored_linkage(self) -> StoredLinkage:
        self._get_validated_module()
        return self._linkage

    def _validate_lowering(self, lowered: LoweredModule, lowering_reason: Reason | None) -> None:
        callees = self._aliases.callees
        record = find_record(lowered.keepalive)
        if (
            list_foreign_objects(lowered.keepalive)
            or not can_restore_linkage(record, callees, self._info)
            or self._requires_consensus()
        ):
            lowering_reason = lowering_reason or Reason(
                RetraceKind.LOWERING_REQUIRED, "it calls something that only lowering can load"
            )
        if lowering_reason:
            self.digest = None
            self._linkage = StoredLinkage(None, uncacheable_reason=lowering_reason.detail)
            return
        text = interception.format_module_without_locations(lowered.module)
        if self._call.num_devices == 1:
            text = strip_single_device_shardings(text)
        self.digest = compute_call_graph_digest(text)
        callbacks = [*lowered.host_callbacks]
        self._linkage = StoredLinkage(self.digest, callbacks, callees)

    def _requires_consensus(self) -> bool:
        """Return whether lowering runs the multi-process GPU consensus for a subfunction."""
        primitive_names = map(_jax.get_primitive_name, _jax.iter_equations(self.diagnostic_jaxpr))
        is_multiprocess_gpu_job = self._call.platforms != ("cpu",) and jax.process_count() > 1
        return is_multiprocess_gpu_job and PRIMITIVE_NAME in primitive_names
