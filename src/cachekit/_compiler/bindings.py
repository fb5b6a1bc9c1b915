"""Binds the aliases in a caller's module to loaded programs, while it is compiled or loaded.

One key can correspond to several loaded programs, each with its own Python callbacks. A caller's
module must not identify one of them. Otherwise the module would depend on what else the process
had loaded, and so would its key, both in cachekit's store and in JAX's cache. A module therefore
refers to a callee by an *alias*, which ends in an index that is local to that module:

    KEY-N       The caller is a subfunction.
    KEY.N       The caller is a `jax.jit` that is keyed by its module, as in JAX's own cache.
    @LABEL.N    The caller is a whole program whose key excludes its callees.

`AliasTable` assigns all three. Aliases appear in stored modules and their digests, so changing a
format invalidates entries.

XLA resolves an alias once, while it compiles or loads the caller, and the alias is bound for that
duration. Two callers that bind one alias to different programs are mutually exclusive.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cachekit._cache.keys import compute_digest
from cachekit._compiler.linkage import StoredCallee


@dataclass(frozen=True)
class AliasBinding:
    """Maps `alias`, in one caller's module, to the program that is registered as `name`."""

    alias: bytes
    name: bytes
    set_alias: Callable[[bytes, bytes | None], None]
    """Binds an alias to a name, or unbinds it if the name is `None`."""


type BindingFactory = Callable[[bytes], AliasBinding]
"""Returns the binding of one program to the given alias."""

_bindings_changed = threading.Condition()
_active_bindings: list[AliasBinding] = []


@contextlib.contextmanager
def bind_aliases(bindings: Sequence[AliasBinding]) -> Iterator[None]:
    """Bind the alias of each of `bindings`, while the block runs."""
    names_by_alias = {binding.alias: binding.name for binding in bindings}

    def has_no_conflict() -> bool:
        return all(
            names_by_alias.get(active.alias, active.name) == active.name
            for active in _active_bindings
        )

    with _bindings_changed:
        _bindings_changed.wait_for(has_no_conflict)
        _active_bindings.extend(bindings)
        for binding in bindings:
            binding.set_alias(binding.alias, binding.name)
    try:
        yield
    finally:
        with _bindings_changed:
            for binding in bindings:
                _active_bindings.remove(binding)
                if binding not in _active_bindings:
                    binding.set_alias(binding.alias, None)
            _bindings_changed.notify_all()


class AliasTable:
    """The aliases of one caller's callees, which are numbered by first use."""

    def __init__(self, bindings: list[AliasBinding] | None = None) -> None:
        """Create a table that appends to `bindings`, such as those of a `LoweringRecord`."""
        self._bindings = [] if bindings is None else bindings
        self._callees: dict[bytes, StoredCallee] = {}

    @property
    def bindings(self) -> list[AliasBinding]:
        return list(self._bindings)

    @property
    def callees(self) -> list[StoredCallee]:
        """The data that a manifest stores in order to load the callees again."""
        return list(self._callees.values())

    def record_callee(self, callee: StoredCallee) -> None:
        self._callees.setdefault(callee.alias, callee)

    def assign_keyed_alias(
        self, name: bytes, key: str, make_binding: BindingFactory, *, is_caller_subfunction: bool
    ) -> bytes:
        """Return the alias `KEY-N` or `KEY.N` of the program `name`. Each `key` counts from 0."""
        prefix = f"{key}-" if is_caller_subfunction else f"{key}."
        return self._assign_alias(name, prefix, make_binding, counted_prefix=prefix)

    def assign_labeled_alias(self, name: bytes, label: str, make_binding: BindingFactory) -> bytes:
        """Return the alias `@LABEL.N` of the program `name`. All labels share one count.

        The caller's key is then independent of a callee's body, and survives an edit to it. `label`
        gives unrelated callers distinct aliases, so that they can compile concurrently. The `@`
        tells native.cc that the operands are in the jaxpr's order.
        """
        prefix = f"@{compute_digest(label)[:12]}."
        return self._assign_alias(name, prefix, make_binding, counted_prefix="@")

    def _assign_alias(
        self, name: bytes, prefix: str, make_binding: BindingFactory, counted_prefix: str
    ) -> bytes:
        aliases = {
            binding.name: binding.alias
            for binding in self._bindings
            if binding.alias.startswith(counted_prefix.encode())
        }
        if name not in aliases:
            aliases[name] = f"{prefix}{len(aliases)}".encode()
            self._bindings.append(make_binding(aliases[name]))
        return aliases[name]
