"""Binds the type parameters of `LoweringRecord`, which `_jax` cannot import."""

from collections.abc import Callable, Iterable

from cachekit._compiler.bindings import AliasBinding
from cachekit._compiler.linkage import StoredCallee
from cachekit._compiler.request import ProgramHandle
from cachekit._jax import keepalive

type TypedLoweringRecord = keepalive.LoweringRecord[ProgramHandle, AliasBinding, StoredCallee]

find_record: Callable[[Iterable[object] | None], TypedLoweringRecord] = keepalive.find_record
attach_record: Callable[[list[object]], TypedLoweringRecord] = keepalive.attach_record
