"""Builds the `CompileRequest` for one variant of a subfunction.

A hit needs only the key, so the key is computed with as little work as possible. It is the hash of
the machine components, the calling convention, and a digest of the program. That digest comes from
the first available of:

1. The structural digest, read from the jaxpr or from its manifest. A program that has one refers
   to nothing in this process.
2. The `restored_linkage` argument, which comes from a manifest.
3. The lowered module. For a lazy jaxpr, this requires tracing the function.

The first two assume that JAX's version determines how its primitives are lowered. Once a custom
lowering rule is registered for any of them, only the module is used.

JAX's caches decide which helper functions a module shares, so one jaxpr can lower to modules with
different digests. A restored linkage is therefore used to load a program, never to store one.

Constructing a `SubfunctionVariant` does no work. Each value is computed on first use, which must be
on the caller's thread because it depends on thread-local JAX settings.
"""

import dataclasses
import functools
import weakref

from jax.interpreters.mlir import LoweringResult

from cachekit import _jax
from cachekit._cache import keys
from cachekit._cache.keys import machine
from cachekit._cache.keys.module import compute_module_digest, format_module
from cachekit._cache.keys.program import compute_structural_digest
from cachekit._cache.storage import CacheEntry, TieredStore
from cachekit._calls import CallInfo, mode
from cachekit._compiler import lookup, rewrite_patterns
from cachekit._compiler.calling_convention import CallingConvention
from cachekit._compiler.constants import make_description
from cachekit._compiler.linkage import Linkage, LinkageTransform, StoredLinkage, can_restore_linkage
from cachekit._compiler.lowering_record import find_record
from cachekit._compiler.request import (
    CompileJob,
    CompileRequest,
    CompilerOutput,
    Dependencies,
    KeyComponents,
    ProgramHandle,
)
from cachekit._errors import CachekitError
from cachekit._jax.keepalive import list_foreign_objects
from cachekit._jax.lowering_rules import get_lax_rules_digest, has_only_jax_lowering_rules
from cachekit._reasons import FallbackError, FallbackKind, Reason
from cachekit._trace_cache.manifests import CallJaxpr, LazyJaxpr, apply_transform, materialize

PROCESS_LOCAL_FFI_TARGETS: set[str] = set()
"""The FFI targets that were registered while a subfunction was traced."""


class UnsupportedCallError(FallbackError):
    """The call cannot cross the boundary, and must be inlined."""


class SubfunctionVariant:
    def __init__(
        self,
        jaxpr: CallJaxpr,
        convention: CallingConvention,
        info: CallInfo,
        restored_linkage: Linkage | None = None,
    ) -> None:
        self.calling_convention = convention
        self._jaxpr = jaxpr
        self._info = info
        self._restored_linkage = restored_linkage
        self._lowered: LoweringResult | None = None
        self._module_text = ""

    @property
    def is_lowered(self) -> bool:
        return self._lowered is not None

    def make_request(self) -> CompileRequest:
        info = self._info
        compiler = self.calling_convention.compiler
        linkage = self._get_linkage()
        store = TieredStore(info.options.store, read_only=mode.get_current_mode().is_dry_run)
        key_components = {
            "program": linkage.digest,
            "form": self.calling_convention.name,
            **self._machine_key_components,
        }
        callbacks = linkage.host_callbacks
        callees = linkage.dependencies.programs
        nesting_level = linkage.dependencies.get_nesting_level(callbacks)
        # One key can correspond to many Python closures, and each needs its own executable, so
        # `memory_cache_key` includes the identity of the jaxpr. A lazy jaxpr is the same object
        # whether its trace ran or was skipped, so a caller has the same number of such executables,
        # and the same module, in every run.
        calls_python = bool(callbacks) or any(callee.has_callbacks for callee in callees)
        targets = PROCESS_LOCAL_FFI_TARGETS & {*_jax.list_custom_call_targets(self._module_text)}
        uncacheable_reason = ""
        if targets:
            uncacheable_reason = (
                f"it calls the FFI target {min(targets)!r}, registered while tracing"
            )
        return CompileRequest(
            key_components,
            store,
            info.reporter,
            callbacks,
            linkage.dependencies,
            load=lambda payload: compiler.load(payload, nesting_level, callbacks),
            make_compile_job=lambda: self._make_compile_job(key_components, linkage),
            accept_entry=self._accept_entry,
            memory_cache_key=(
                compiler,
                get_lax_rules_digest("cpu"),
                calls_python and weakref.ref(self._jaxpr),
                *callees,
            ),
            is_tile=info.is_tile,
            uncacheable_reason=uncacheable_reason,
        )

    def get_stored_linkage(self) -> StoredLinkage:
        """Return the storable linkage. Lower the program if no digest or manifest provides it."""
        if digest := find_structural_digest(self._jaxpr):
            return StoredLinkage(digest)
        if not has_only_jax_lowering_rules():
            return StoredLinkage(None)
        options_digest = keys.compute_cache_key(self._machine_key_components)
        transform = LinkageTransform(options_digest, self._compute_stored_linkage)
        return apply_transform(self._jaxpr, self._info, transform)

    def _lower_module(self) -> LoweringResult:
        """Lower the program to a standalone module, and cache the result."""
        if self._lowered is None:
            jaxpr = rewrite_patterns.preserve_patterns(materialize(self._jaxpr))
            overrides = self._info.options.compiler_options
            try:
                self._lowered = self.calling_convention.compiler.lower(jaxpr, overrides)
            except (NotImplementedError, TypeError, ValueError, AssertionError, KeyError) as error:
                cause = f"{type(error).__name__}: {error}"
                detail = f"it cannot be lowered by itself ({cause})."
                raise UnsupportedCallError(Reason(FallbackKind.LOWERING_ERROR, detail)) from error
            self._module_text = format_module(self._lowered.module)
            restored = None if find_structural_digest(self._jaxpr) else self._restored_linkage
            if restored and compute_module_digest(self._module_text) != restored.digest:
                raise CachekitError(
                    f"The stored trace of {self._info!r} differs from a new trace. "
                    f"`cachekit clean {self._info.label.name}` deletes it."
                )
        return self._lowered

    def _get_linkage(self) -> Linkage:
        if digest := find_structural_digest(self._jaxpr):
            return Linkage(digest)
        if self._restored_linkage:
            return self._restored_linkage
        lowered = self._lower_module()
        record = find_record(lowered.keepalive)
        foreign_objects = list_foreign_objects(lowered.keepalive)
        # `record.callees` is excluded, since an executable must not keep their jaxprs alive.
        dependencies = Dependencies(record.programs, record.bindings, foreign_objects)
        return Linkage(
            compute_module_digest(self._module_text), [*lowered.host_callbacks], dependencies
        )

    def _accept_entry(self, entry: CacheEntry) -> bool:
        """Prepare the custom calls of `entry`. Return `False` if its lowering rules differ.

        The structural digest does not detect that one of JAX's rules was replaced by another.
        """
        header = entry.header
        has_other_rules = header.rules not in ("", get_lax_rules_digest("cpu"))
        if has_other_rules and find_structural_digest(self._jaxpr):
            return False
        if not all(
            _jax.can_load_without_lowering(target, header.platform)
            for target in header.custom_calls
        ):
            self._lower_module()  # Only its lowering rule can initialize such a custom call.
        return True

    def _make_compile_job(self, key_components: KeyComponents, linkage: Linkage) -> CompileJob:
        convention = self.calling_convention
        info = self._info
        module = self._lower_module().module
        header = dataclasses.replace(
            info.label.make_header(keys.compute_cache_key(key_components), "program"),
            platform=key_components["platform"],
            custom_calls=_jax.list_custom_call_targets(self._module_text),
            rules=get_lax_rules_digest("cpu"),
        )
        overrides = info.options.compiler_options
        jaxpr = materialize(self._jaxpr)

        def compile_module() -> CompilerOutput:
            convention.adapt_module(module, jaxpr)
            _jax.set_module_name(module, info.label.qualified_name or info.label.name)
            nesting_level = linkage.dependencies.get_nesting_level(linkage.host_callbacks)
            with convention.make_compile_context():
                loaded = convention.compiler.compile(
                    module, nesting_level, linkage.host_callbacks, overrides
                )
            serialize = functools.partial(convention.compiler.serialize, loaded)
            return CompilerOutput(loaded, serialize, convention.is_reusable(loaded))

        return CompileJob(
            header, lambda: make_description(key_components, info.label, jaxpr, {}), compile_module
        )

    def _compute_stored_linkage(self) -> StoredLinkage:
        """Return the linkage, with a digest only if its calls can be restored without lowering."""
        record = find_record(self._lower_module().keepalive)
        callees = list({callee.alias: callee for callee in record.callees}.values())
        targets = _jax.list_custom_call_targets(self._module_text)
        linkage = self._get_linkage()
        can_restore_calls = all(map(_jax.can_restore_custom_call, targets))
        if can_restore_calls and can_restore_linkage(record, callees, self._info):
            return StoredLinkage(linkage.digest, linkage.host_callbacks, callees)
        return StoredLinkage(None)

    @functools.cached_property
    def _machine_key_components(self) -> dict[str, str]:
        options = self._info.options.compiler_options
        return self.calling_convention.compiler.get_key_components() | {
            f"compiler option {name}": repr(value)
            for name, value in options
            if name not in machine.AUTOTUNE_CACHE_OPTIONS
        }


def compile_or_get_variant(
    jaxpr: CallJaxpr, convention: CallingConvention, info: CallInfo
) -> ProgramHandle:
    return lookup.compile_or_get_cached(SubfunctionVariant(jaxpr, convention, info).make_request())


def find_structural_digest(jaxpr: CallJaxpr) -> str | None:
    """Return the structural digest, or `None` if only the lowered module identifies the program."""
    if not has_only_jax_lowering_rules():
        return None
    if isinstance(jaxpr, LazyJaxpr):
        return jaxpr.digest
    return compute_structural_digest(materialize(jaxpr))
