"""Serializes a function and its arguments for a worker process, along with JAX's config."""

import contextlib
import io
import pickle
import pkgutil
import sys
from typing import Any

import cloudpickle
import jax

from cachekit import _jax
from cachekit._cache.storage import get_default_store_config, set_default_store_config
from cachekit._errors import CachekitError
from cachekit._trace_cache.manifests import reducers

# These options select paths and devices, which the worker's environment determines.
_EXCLUDED_CONFIG_SUBSTRINGS = ("cache", "platform", "dump")


class _WorkerPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.pytree_registrations: dict[type, object] = {}

    def reducer_override(self, value: object) -> object:
        if isinstance(value, type) and (functions := _jax.find_pytree_functions(value)):
            module_attribute = getattr(sys.modules.get(value.__module__), value.__name__, None)
            if value.__module__ == "__main__" or module_attribute is not value:
                self.pytree_registrations[value] = functions
        if callable(value) and (name := _find_import_name(value)):
            return pkgutil.resolve_name, (name,)
        if isinstance(value, jax.Device):
            return reducers.get_device_by_id, (value.platform, value.id)
        if isinstance(value, jax.Array) and value.committed and value.is_fully_addressable:
            return jax.device_put, (jax.device_get(value), value.sharding)
        return super().reducer_override(value)


def _find_import_name(value: Any) -> str | None:
    """Return the `module:name` of a decorated function, or `None`.

    Pickled by value, such a function would lose its module's globals.
    """
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        module = sys.modules[value.__module__]
        is_imported = module.__name__ != "__main__" and module.__spec__ and module.__spec__.origin
        if is_imported and hasattr(value, "__wrapped__") and vars(module)[value.__name__] is value:
            return f"{value.__module__}:{value.__name__}"
    return None


def serialize_with_config(value: object) -> bytes:
    """Pickle `value` with JAX's config, the current mesh and the default store."""
    settings = {
        name: setting
        for name, setting in jax.config.values.items()
        if type(setting) in (bool, int, str)
        and not any(substring in name for substring in _EXCLUDED_CONFIG_SUBSTRINGS)
    }
    file = io.BytesIO()
    pickler = _WorkerPickler(file)
    try:
        pickler.dump((value, get_default_store_config(), jax.sharding.get_mesh()))
        pickler.dump(list(pickler.pytree_registrations.items()))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise CachekitError(
            f"The function or its arguments cannot be sent to a new process: {error}. "
            "Build them in a function, and give that to the command line as script.py:name."
        ) from error
    return pickle.dumps(settings) + file.getvalue()


def deserialize_with_config(data: bytes) -> Any:
    """Apply the config, mesh and store in `data` to this process, and return the value."""
    file = io.BytesIO(data)
    for name, setting in pickle.load(file).items():
        if jax.config.values.get(name, setting) != setting:
            jax.config.update(name, setting)
    unpickler = pickle.Unpickler(file)
    value, store, mesh = unpickler.load()
    jax.set_mesh(mesh)  # Even an empty mesh, because a reused worker may have another.
    set_default_store_config(store)
    # A class that was pickled by value has lost its pytree registration.
    for cls, functions in unpickler.load():
        if not _jax.is_tree_node(cls):
            jax.tree_util.register_pytree_node(cls, *functions)
    return value
