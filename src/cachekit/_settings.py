"""The table of settings: the name, environment variable, parser, default and help of each.

The environment, `[tool.cachekit]`, the command line, `cachekit info` and `StoreConfig` all use
these rows. To add a setting, define it here, list it in `SETTINGS`, and add it to docs/settings.md.
"""

import functools
import numbers
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from cachekit import _run_context, _units
from cachekit._errors import CachekitError

TraceMode = Literal["always", "cached"]
ConstantsMode = Literal["static", "dynamic"]

TILE_FORMAT = "an integer number of rows, such as 128, or 0 for no tiles"
_MAX_TIMEOUT_SECONDS = 86400


@dataclass(frozen=True, eq=False, slots=True)
class Setting[T]:
    """One row of the table."""

    name: str
    variable: str
    """The environment variable, or "" if the environment cannot set it."""
    parse: Callable[[Any, str], T]
    """`parse(value, source)` raises a `CachekitError` that names `source` if `value` is invalid."""
    default: T
    help: str
    choices: tuple[str, ...] = ()
    toml_format: str = ""
    """The values that `[tool.cachekit]` accepts, for its error messages."""
    blank_is_unset: bool = False
    """Whether a variable that contains only whitespace selects `default`."""

    def read(self) -> T:
        """Return the parsed value of `variable`, or `default` if it is unset."""
        text = _run_context.get_env_setting(self.variable)
        if not text or (self.blank_is_unset and text.isspace()):
            return self.default
        return self.parse(text, self.variable)

    def read_text(self) -> str:
        """Return the unparsed value of `variable`, or "" if it is unset."""
        return _run_context.get_env_setting(self.variable)

    def read_with_source(self) -> tuple[T, str]:
        """Return the result of `read`, and its source: `variable` or "default"."""
        if self.read_text():
            return self.read(), self.variable
        return self.default, "default"

    def check_choice(self, argument: object) -> None:
        """Raise `ValueError` unless `argument` is `None` or one of `choices`."""
        if argument is not None and argument not in self.choices:
            raise ValueError(f"{self.name} must be one of {self.choices}, not {argument!r}.")


def is_valid_tile_size(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _parse_text(value: Any, source: str) -> str:
    return os.fsdecode(value)


def _parse_url(value: Any, source: str) -> str:
    text = os.fsdecode(value)
    is_relative = text and ":" not in text and not text.startswith("~")
    return os.path.join(_run_context.current.working_directory, text) if is_relative else text


def _parse_size_limit(value: object, source: str) -> int | None:
    if str(value).strip().lower() in ("none", "unlimited"):
        return None
    return _units.parse_size(value, source) or None


def _parse_timeout(value: object, source: str) -> float:
    seconds = _units.parse_duration(value, source, default_to_seconds=True)
    if not seconds:
        raise CachekitError(f"{source} must be greater than zero.")
    return min(seconds, _MAX_TIMEOUT_SECONDS)


def _parse_choice(choices: Sequence[str], value: object, source: str) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise CachekitError(f"{source} must be {' or '.join(choices)}, not {value!r}.")
    return choice


def _parse_true_or_false(value: object, source: str) -> bool:
    return _parse_choice(("true", "false"), value, source) == "true"


def _parse_tile(value: Any, source: str) -> int:
    is_valid = value.strip().isdecimal() if isinstance(value, str) else is_valid_tile_size(value)
    if is_valid:
        return int(value)
    raise CachekitError(f"{source} must be {TILE_FORMAT}, not {value!r}.")


def _parse_string_list(value: object, source: str) -> Sequence[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise CachekitError(f"{source} must be a list of strings, not {value!r}.")
    return items


def _define_boolean(name: str, variable: str, help: str, default: bool = False) -> Setting[bool]:
    return Setting(name, variable, _units.parse_bool, default, help)


def _define_choice(
    name: str, variable: str, choices: tuple[str, ...], default: str, help: str
) -> Setting[str]:
    parse = functools.partial(_parse_choice, choices)
    toml_format = " or ".join(f'"{choice}"' for choice in choices)
    return Setting(name, variable, parse, default, help, choices, toml_format, blank_is_unset=True)


# `StoreConfig` makes this path absolute, and computes the default.
DIRECTORY = Setting("directory", "CACHEKIT_DIR", _parse_text, "", "The cache to use.")
MAX_SIZE = Setting[int | None](
    "max_size", "CACHEKIT_MAX_SIZE", _parse_size_limit, 5 << 30, "The size limit of the cache."
)
READ_ONLY = _define_boolean("read_only", "CACHEKIT_READ_ONLY", "Write nothing to the cache.")
SECRET = Setting("secret", "CACHEKIT_SECRET", _parse_text, "", "The key that signs entries.")
ALLOW_WORLD_WRITABLE = _define_boolean(
    "allow_world_writable", "CACHEKIT_ALLOW_WORLD_WRITABLE", "Accept a world-writable directory."
)
REMOTE = Setting("remote", "CACHEKIT_REMOTE", _parse_url, "", "The fsspec URL of a shared store.")
REMOTE_READ_ONLY = _define_boolean(
    "remote_read_only", "CACHEKIT_REMOTE_READ_ONLY", "Upload nothing to the remote."
)
REMOTE_TIMEOUT = Setting(
    "remote_timeout", "CACHEKIT_REMOTE_TIMEOUT", _parse_timeout, 5.0, "The timeout of a request."
)
DISABLE = _define_boolean("disable", "CACHEKIT_DISABLE", "Run the program as plain JAX.")
STRICT = _define_boolean("strict", "CACHEKIT_STRICT", "Raise an error instead of falling back.")
VERIFY = _define_boolean("verify", "CACHEKIT_VERIFY", "Compare each split call with an inline one.")
LOG = _define_boolean("log", "CACHEKIT_LOG", "Log hits, misses and fallbacks to stderr.")
ALLOW_UNTUNED = _define_boolean(
    "allow_untuned", "CACHEKIT_ALLOW_UNTUNED", "Load GPU programs that were not autotuned."
)
PROGRESS = _define_boolean(
    "progress", "CACHEKIT_PROGRESS", "Show the progress of long operations.", default=True
)
SELF_TEST = _define_boolean(
    "self_test", "CACHEKIT_SELF_TEST", "Test the boundary before its first use.", default=True
)
TRACE = _define_choice(
    "trace",
    "CACHEKIT_TRACE",
    get_args(TraceMode),
    "always",
    "With cached, tracing is skipped too while nothing that a function reads has changed.",
)
TARGET = Setting(
    "target",
    "CACHEKIT_TARGET",
    _parse_text,
    "",
    "Compile for a GPU that is not attached: a name such as h100, or a target description file.",
)
TILE = Setting(
    "tile",
    "CACHEKIT_TILE",
    _parse_tile,
    0,
    "Under vmap, compile for this many rows, and run any batch as tiles of them.",
    toml_format=TILE_FORMAT,
    blank_is_unset=True,
)
# `default` is empty because the effective default varies: `cachekit run` hoists constants.
CONSTANTS = _define_choice(
    "constants",
    "CACHEKIT_CONSTANTS",
    get_args(ConstantsMode),
    "",
    "With dynamic, a new floating-point number or closed-over array compiles nothing.",
)
SPLIT = Setting[Sequence[str]](
    "split",
    "",
    _parse_string_list,
    (),
    "A function to split. Can be repeated. The default is [tool.cachekit] in pyproject.toml.",
    toml_format='a list of names, such as ["mujoco.mjx:step"]',
)
DEPENDS_ON = Setting[Sequence[str]](
    "depends_on",
    "",
    _parse_string_list,
    (),
    "Files whose contents a cached trace depends on.",
    toml_format='a list of paths, such as ["robot.xml"]',
)
EXACT = Setting(
    "exact",
    "",
    _parse_true_or_false,
    False,
    "Match plain JAX bit for bit: no automatic splitting or constant hoisting.",
    toml_format="true or false",
)


def _index_by_name(*settings: Setting[Any]) -> dict[str, Setting[Any]]:
    return {setting.name: setting for setting in settings}


STORE_SETTINGS = _index_by_name(
    MAX_SIZE, READ_ONLY, SECRET, ALLOW_WORLD_WRITABLE, REMOTE, REMOTE_READ_ONLY, REMOTE_TIMEOUT
)
"""The keyword arguments of `Cache`."""
PROCESS_SETTINGS = _index_by_name(
    DISABLE, STRICT, VERIFY, LOG, ALLOW_UNTUNED, PROGRESS, SELF_TEST, TARGET
)
"""The settings that apply to the whole process, and have no keyword argument."""
DEFAULT_HASH_SEED = "1667326824"
"""The `PYTHONHASHSEED` of a script that runs with cached traces, unless the user sets one."""
HAS_DEFAULT_HASH_SEED = os.environ.get("PYTHONHASHSEED") == DEFAULT_HASH_SEED

SUBFUNCTION_SETTINGS = _index_by_name(TRACE, TILE, CONSTANTS)
"""The subfunction options that have both an environment variable and an option of `run`."""
PYPROJECT_SETTINGS = _index_by_name(SPLIT, TRACE, DEPENDS_ON, TILE, CONSTANTS, EXACT)
"""The keys of `[tool.cachekit]`."""
SETTINGS = (
    _index_by_name(DIRECTORY)
    | STORE_SETTINGS
    | PROCESS_SETTINGS
    | SUBFUNCTION_SETTINGS
    | PYPROJECT_SETTINGS
)
