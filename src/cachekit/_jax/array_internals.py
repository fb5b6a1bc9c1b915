"""Reads the private attributes of JAX's arrays and shardings."""

from typing import Any

from jax.core import ShapedArray

from cachekit._jax.private_api import find_private_symbol

_TypedNdArray = find_private_symbol("literals.TypedNdArray")


def get_prng_key_data(keys: Any) -> object:
    """Return the integer array that underlies the PRNG `keys`, without running a computation."""
    return keys._base_array


def get_sharding_components(sharding: Any) -> list[object] | None:
    """Return the values that identify `sharding`, or `None` if its class is unknown."""
    match type(sharding).__name__:
        case "NamedSharding":
            components = [sharding.mesh, sharding.spec, sharding._logical_device_ids]
        case "SingleDeviceSharding":
            components = [*sharding.device_set]
        case "GSPMDSharding":
            components = [sharding._hlo_sharding.to_proto().SerializeToString()]
            components += sharding._device_assignment
        case _:
            return None
    return [*components, sharding.memory_kind]


def is_typed_array(value: object) -> bool:
    """Return whether `value` is a `TypedNdArray` constant, whose aval pickling would lose."""
    return type(value) is _TypedNdArray


def make_typed_array(array: object, aval: ShapedArray) -> object:
    return _TypedNdArray(array, aval)
