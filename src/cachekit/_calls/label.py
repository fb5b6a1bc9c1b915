"""The name and description of a call, for events, listings and miss explanations."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass

from cachekit._cache.storage import Header


@dataclass(frozen=True)
class CallLabel:
    """Describes one variant of one trace of a subfunction. No program's key includes it."""

    name: str
    qualified_name: str = ""
    """Distinguishes functions that have the same `name`."""
    transformations: tuple[str, ...] = ()
    """The transformations applied to the call, such as "vmap", in order of application."""
    arguments: tuple[tuple[str, str], ...] = ()
    """The path of each argument, with its type or static value."""
    operand_paths: tuple[str, ...] = ()
    """The path of each operand of the call, or "" for a closed-over one."""

    @property
    def variant(self) -> str:
        return " ".join(self.transformations)

    @property
    def display_name(self) -> str:
        """The name used in messages. A method's includes its class, as in `Block.__call__`."""
        qualified = self.qualified_name.rpartition("<locals>.")[2]
        return qualified if qualified.endswith(f".{self.name}") else self.name

    @property
    def title(self) -> str:
        """`display_name` with the variant, as in `Block.__call__ [vmap]`."""
        return f"{self.display_name} [{self.variant}]" if self.variant else self.display_name

    def with_transformation(
        self, transformation: str, argument_updates: Mapping[str, str]
    ) -> CallLabel:
        """Return a copy with `transformation` appended and `argument_updates` in `arguments`."""
        arguments = self.arguments
        if argument_updates:
            arguments = tuple({**dict(arguments), **argument_updates}.items())
        return dataclasses.replace(
            self, transformations=(*self.transformations, transformation), arguments=arguments
        )

    def make_header(self, key: str, kind: str) -> Header:
        """Return the header of a cache entry for this call."""
        types = dict(self.arguments)
        shapes = " ".join(types[path].removeprefix("weak ") for path in self.operand_paths if path)
        if len(shapes) > 60:
            shapes = shapes[:59].rpartition(" ")[0] + " …"
        return Header(key, kind, self.name[:1000], self.variant[:1000], shapes, created=time.time())
