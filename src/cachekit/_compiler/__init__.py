"""Resolves a `CompileRequest` to a loaded executable, and builds the requests of subfunctions."""

from cachekit._calls import CallInfo, mode
from cachekit._compiler.bindings import AliasBinding
from cachekit._compiler.calling_convention import CallingConvention
from cachekit._compiler.cpu import CPU_COMPILER, CPU_TILE_COMPILER, TILE_CONVENTION_NAME
from cachekit._compiler.request import Executable, ProgramHandle
from cachekit._compiler.variants import (
    SubfunctionVariant,
    UnsupportedCallError,
    compile_or_get_variant,
    find_structural_digest,
)
from cachekit._trace_cache.manifests import CallJaxpr, materialize
