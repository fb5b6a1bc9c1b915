"""The types of a compile request and of its result.

A subfunction, a whole program and the root call of a `cachekit.jit` differ only in how their
request is built. lookup.py treats all requests alike.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cachekit._cache.keys import compute_cache_key
from cachekit._cache.storage import CacheEntry, Description, Header, StoreConfig, TieredStore
from cachekit._calls.reporter import CallReporter

if TYPE_CHECKING:
    from cachekit._compiler.bindings import AliasBinding

type KeyComponents = dict[str, str]


class CompilerOutput(NamedTuple):
    loaded: Any
    serialize: Callable[[], bytes]
    is_reusable: bool = True
    original_compile_seconds: float | None = None
    """The duration of the original compile, if the executable came from JAX's own cache."""


class CompileJob(NamedTuple):
    """A lowered program that missed the cache. `describe` and `compile` may run on any thread."""

    header: Header
    describe: Callable[[], Description]
    compile: Callable[[], CompilerOutput]


@dataclass(frozen=True)
class Dependencies:
    """The objects of this process that an executable needs, apart from its host callbacks."""

    programs: Sequence[ProgramHandle] = ()
    """The compiled subfunctions that it calls."""
    bindings: Sequence[AliasBinding] = ()
    """The aliases by which it calls them."""
    foreign_objects: Sequence[object] = ()
    """The keepalive objects of lowering rules other than cachekit's."""

    def get_nesting_level(self, host_callbacks: Sequence[object]) -> int:
        """Return the maximum depth of the executable's callees. A callback counts as 1."""
        levels = (program.nesting_level + 1 for program in self.programs)
        return max(levels, default=1 if host_callbacks else 0)


@dataclass(frozen=True)
class Executable:
    loaded: Any
    is_reusable: bool
    dependencies: Dependencies
    get_payload: Callable[[], bytes]
    """Returns the bytes from the original compile. XLA cannot reserialize a loaded executable."""
    seconds_saved: float | None = None
    """`None` unless the executable was loaded from a cache."""
    store_error: str = ""
    """The warning message, if the executable could not be stored."""

    @functools.cached_property
    def scratch_bytes(self) -> int:
        return self.loaded.get_compiled_memory_stats().temp_size_in_bytes


@dataclass(frozen=True, eq=False)
class ProgramHandle:
    """A program that is loaded or being compiled. It stays in memory while it is referenced."""

    key: str
    store_config: StoreConfig
    nesting_level: int
    has_callbacks: bool
    is_tile: bool
    executable: Future[Executable]
    constants: Sequence[np.ndarray] = ()
    """The values of its hoisted constants."""
    base_program: ProgramHandle | None = None
    """The handle without `constants`, whose executable all sets of values share."""


@dataclass(eq=False)
class CompileRequest:
    key_components: KeyComponents
    """The named components from which `key` is computed."""
    store: TieredStore
    reporter: CallReporter
    host_callbacks: Sequence[object]
    dependencies: Dependencies
    load: Callable[[bytes], Any]
    make_compile_job: Callable[[], CompileJob]
    accept_entry: Callable[[CacheEntry], bool]
    """Prepares to load an entry. Returns `False` to reject it."""
    memory_cache_key: tuple[object, ...] | None = None
    """Distinguishes in-memory programs with the same `key`. `None` disables the memory cache."""
    is_tile: bool = False
    is_synchronous: bool = False
    """Whether to load or compile on the calling thread, because it has no other work."""
    should_lock: bool = True
    can_use_prefetched: bool = True
    """Whether the program runs on the devices onto which prefetch.py loads it."""
    uncacheable_reason: str = ""
    """Why the program must not be loaded or stored. Loading and storing may set it too."""
    corruption_error: str = ""
    """The path of the stored entry and its error, if it failed to load."""

    @functools.cached_property
    def key(self) -> str:
        return compute_cache_key(self.key_components)

    def make_program_handle(self, executable: Future[Executable]) -> ProgramHandle:
        callees = self.dependencies.programs
        has_callbacks = bool(self.host_callbacks) or any(callee.has_callbacks for callee in callees)
        nesting_level = self.dependencies.get_nesting_level(self.host_callbacks)
        return ProgramHandle(
            self.key, self.store.config, nesting_level, has_callbacks, self.is_tile, executable
        )
