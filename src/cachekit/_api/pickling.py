"""Pickles a subfunction as plain data, with no reference to a private name of cachekit."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import cloudpickle

from cachekit._api.static_arguments import StaticArguments
from cachekit._cache.storage import StoreConfig
from cachekit._options import FUNCTION_OPTION_NAMES, Options


def can_pickle_by_reference(
    subfunction: object, fun: Callable[..., object], pickler_frame: FrameType
) -> bool:
    """Return whether the pickler in `pickler_frame` would pickle a plain function by name."""
    module = inspect.getmodule(fun)
    resolved: object = module
    for name in getattr(subfunction, "__qualname__", "").split("."):
        resolved = getattr(resolved, name, None)
    if module is None or resolved is not subfunction:
        return False
    # cloudpickle and dill pickle a script's functions by value, because the receiver runs another
    # script. Joblib and Ray vendor cloudpickle, so there is no single class to test for.
    pickler_bases = type(pickler_frame.f_locals.get("self")).__mro__
    if not any({"cloudpickle", "dill"} & set(cls.__module__.split(".")) for cls in pickler_bases):
        return True
    by_value_modules = cloudpickle.list_registry_pickle_by_value()
    is_by_value = any(f"{module.__name__}.".startswith(f"{name}.") for name in by_value_modules)
    return module is not sys.modules.get("__main__") and not is_by_value


def serialize_options(static_arguments: StaticArguments, options: Options) -> dict[str, object]:
    values = {name: getattr(options, name) for name in FUNCTION_OPTION_NAMES}
    store_config = options.cache
    return values | {
        "cache": store_config and (store_config.path, store_config.chosen),
        "static_argnums": sorted(static_arguments.numbers),
        "static_argnames": sorted(static_arguments.names),
    }


def deserialize_options(data: dict[str, Any]) -> tuple[StaticArguments, Options]:
    options: dict[str, Any] = data | {"cache": data["cache"] and StoreConfig(*data["cache"])}
    static_argnums = options.pop("static_argnums")
    static_argnames = options.pop("static_argnames")
    return StaticArguments(static_argnums, static_argnames), Options(**options)
