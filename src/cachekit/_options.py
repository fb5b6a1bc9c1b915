"""Defines `Options`, and how its layers combine. This module must not import JAX.

The decorator, `split`, `jit`, `enable`, `[tool.cachekit]` and the command line each produce an
`Options`. A function's own options take precedence, then those of `enable` and `configure`, then
the environment, and last the defaults in `_settings.py`.
"""

from dataclasses import dataclass, field
from typing import Any

from cachekit import _settings
from cachekit._cache.storage import StoreConfig, get_default_store_config

FUNCTION_OPTION_NAMES = (
    *("name", "cache", "boundary", "trace"),
    *("depends_on", "compiler_options", "tile", "constants"),
)
"""The fields of `Options` that are keyword arguments of the decorator and of `split`."""


@dataclass(frozen=True)
class Options:
    """One layer of validated options. An unset field is `None`, or empty if it is a tuple."""

    name: str | None = None
    cache: StoreConfig | None = None
    boundary: str | None = None
    trace: str | None = None
    depends_on: tuple[object, ...] = field(default=(), compare=False)
    """Its items are excluded from comparisons because they may be unhashable."""
    compiler_options: tuple[tuple[str, bool | int | float | str], ...] = ()
    tile: int | None = None
    constants: str | None = None
    strict: bool | None = None
    verify: bool | None = None
    exact: bool | None = None
    """Whether automatic partitioning is disabled. It applies to a process, not to a function."""
    split: tuple[str, ...] = ()
    """The names of the functions that a command splits with these options."""

    def get_effective_value(self, setting: _settings.Setting[Any]) -> Any:
        """Return `setting` from this layer, else the latest `enable`, else the environment."""
        for layer in (self, *reversed(enable_layers)):
            if (value := getattr(layer, setting.name)) is not None:
                return value
        return setting.read()

    def resolve(self, store_override: StoreConfig | None = None) -> Options:
        """Return the options of a call that is made now, with every layer applied.

        The result is part of the key of in-memory traces. It therefore omits `name`, `exact` and
        `split`, which do not affect a call.

        Args:
            store_override: The store to use instead of `store`.
        """
        store = store_override or self.store
        return Options(
            cache=StoreConfig(store.directory, store.chosen),
            boundary=self.boundary or "auto",
            trace=self.get_effective_value(_settings.TRACE),
            depends_on=self.depends_on,
            compiler_options=self.compiler_options,
            tile=self.get_effective_value(_settings.TILE),
            constants=self.get_effective_value(_settings.CONSTANTS) or "static",
            strict=self.get_effective_value(_settings.STRICT),
            verify=self.get_effective_value(_settings.VERIFY),
        )

    @property
    def store(self) -> StoreConfig:
        """The value of `cache`, or else the store that `configure` set."""
        return self.cache or get_default_store_config()

    @property
    def tile_size(self) -> int:
        """The number of rows that a batched call is compiled for, or 0 for the whole batch."""
        return self.tile or 0

    @property
    def should_hoist_constants(self) -> bool:
        return self.constants == "dynamic"

    @property
    def active_dependencies(self) -> tuple[object, ...]:
        """The entries of `depends_on` that apply. Only a cached trace has any."""
        return self.depends_on if self.trace == "cached" else ()


enable_layers: list[Options] = []
"""The options of the calls of `enable` that have not been undone, oldest first."""
_UNSET_OPTIONS = Options()


def remove_enable_layer(options: Options) -> None:
    """Remove `options` by identity, because an equal layer may belong to another call."""
    enable_layers[:] = [layer for layer in enable_layers if layer is not options]


def is_auto_partitioning_enabled() -> bool:
    """Return whether the latest `enable` allows automatic partitioning and constant hoisting."""
    return bool(enable_layers) and not enable_layers[-1].exact


def should_hoist_constants(*, default: bool = False) -> bool:
    """Return whether `enable` or the environment selects "dynamic", or `default` if it is unset."""
    constants = _UNSET_OPTIONS.get_effective_value(_settings.CONSTANTS)
    return constants == "dynamic" if constants else default
