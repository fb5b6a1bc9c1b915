"""The linkage of a program: its digest, and what it needs from the process that loads it.

Most programs are self-contained, and are keyed by the structural digest of their jaxpr. A program
with external calls has no such digest. It is keyed by the digest of its module, and needs the
Python callbacks and the subfunctions that it calls. Its *linkage* is the digest plus those two.

Lowering the program yields its linkage. To avoid lowering a cached trace, a manifest can store the
linkage as data: a tree with one node for each subfunction that the program transitively calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr

from cachekit._calls import CallInfo, CallLabel
from cachekit._compiler.request import Dependencies
from cachekit._jax import CompilerOverrides
from cachekit._jax.keepalive import LoweringRecord
from cachekit._trace_cache.manifests import (
    CallJaxpr,
    JaxprTransform,
    TransformKind,
    TransformResult,
)


class Linkage(NamedTuple):
    digest: str
    host_callbacks: Sequence[object] = ()
    dependencies: Dependencies = Dependencies()


@dataclass(frozen=True)
class StoredLinkage(TransformResult):
    """The storable form of a `Linkage`, whose callees are not loaded yet."""

    digest: str | None
    """`None` if the program needs something that only lowering can provide."""
    host_callbacks: Sequence[object] = ()
    callees: Sequence[StoredCallee] = ()
    uncacheable_reason: str = ""
    """Why a whole program has no digest."""


@dataclass(frozen=True)
class LinkageTransform(JaxprTransform[StoredLinkage]):
    """Lowers a program to compute its linkage. The requester retains the module for a compile."""

    kind = TransformKind("link", has_compilable_output=True)
    options_digest: str
    """A digest of all inputs to lowering other than the jaxpr."""
    compute_linkage: Callable[[], StoredLinkage] = field(repr=False)

    def apply(self, jaxpr: Jaxpr) -> StoredLinkage:
        return self.compute_linkage()


@dataclass(frozen=True)
class StoredCallee(TransformResult):
    """A subfunction that a program calls through the native CPU boundary."""

    alias: bytes
    jaxpr: CallJaxpr
    linkage: StoredLinkage
    label_fields: tuple[str, str, tuple[str, ...]]
    """The `name`, `qualified_name` and `transformations` of its `CallLabel`."""
    compiler_options: CompilerOverrides
    invariant_operands: frozenset[int]
    is_tile: bool
    constants: Sequence[np.ndarray]
    """The values of the jaxpr's leading inputs, if its constants have been hoisted."""

    def make_call_info(self, caller_info: CallInfo) -> CallInfo:
        options = replace(caller_info.options, compiler_options=self.compiler_options)
        return CallInfo(
            CallLabel(*self.label_fields),
            options,
            self.invariant_operands,
            self.is_tile,
            origin=caller_info.origin,
            should_warn_if_traced=caller_info.should_warn_if_traced,
            subfunction_state=caller_info.subfunction_state,
        )


def can_restore_linkage(
    record: LoweringRecord, callees: Sequence[StoredCallee], info: CallInfo
) -> bool:
    """Return whether `callees` covers all calls in `record`, and can be loaded without lowering."""
    programs = set(record.programs)
    return (
        not record.inlines_subfunction
        and len(callees) == len(programs)  # Only native-boundary callees are listed.
        and all(program.store_config == info.options.store for program in programs)
        and all(callee.linkage.digest for callee in callees)
    )
