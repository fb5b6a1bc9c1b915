"""Validates the keyword arguments of the decorator, `split` and `jit`, without importing JAX."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from cachekit import _settings
from cachekit._api.management.cache import CacheLike, get_store_config
from cachekit._options import Options
from cachekit._settings import ConstantsMode, TraceMode

BoundaryOption = Literal["auto", "native", "callback", "inline"]
CompilerOptions = Mapping[str, bool | int | float | str] | None


def parse_options(
    name: str | None = None,
    cache: CacheLike = None,
    boundary: BoundaryOption = "auto",
    trace: TraceMode | None = None,
    depends_on: Any = (),
    compiler_options: CompilerOptions = None,
    tile: int | None = None,
    constants: ConstantsMode | None = None,
) -> Options:
    """Validate the keyword arguments, and return them normalized."""
    _settings.TRACE.check_choice(trace)
    if boundary not in get_args(BoundaryOption):
        raise ValueError(f"boundary must be one of {get_args(BoundaryOption)}, not {boundary!r}.")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}.")
    is_collection = isinstance(depends_on, list | tuple | Iterator)
    dependencies = tuple(depends_on) if is_collection else (depends_on,)
    store_config = None if cache is None else get_store_config(cache)
    if tile is not None and not _settings.is_valid_tile_size(tile):
        error_type = TypeError if isinstance(tile, str | bool | float) else ValueError
        raise error_type(f"tile must be {_settings.TILE_FORMAT}, not {tile!r}.")
    overrides = _validate_compiler_options(compiler_options or {})
    _settings.CONSTANTS.check_choice(constants)
    tile = None if tile is None else int(tile)
    return Options(
        name or None, store_config, boundary, trace, dependencies, overrides, tile, constants
    )


def _validate_compiler_options(options: object) -> tuple[tuple[str, bool | int | float | str], ...]:
    if not isinstance(options, Mapping):
        raise TypeError(f"compiler_options must be a dictionary, as for jax.jit, not {options!r}.")
    for name, value in options.items():
        if not isinstance(name, str) or type(value) not in (bool, int, float, str):
            raise TypeError(
                "compiler_options must map each name to a number, a bool or a string, "
                f"but it maps {name!r} to {value!r}."
            )
    return tuple(sorted(options.items()))
