"""Handles the special cases of MJX, Flax Linen and Flax NNX."""

from collections.abc import Iterable, Mapping
from typing import Any

from cachekit._reasons import FallbackKind, Reason

WARP_MODULE_PREFIX = "mujoco.mjx.warp."
WARP_FALLBACK_REASON = (
    "MJX's Warp back end is one foreign call, with no compile time to save. "
    'cachekit speeds up only impl="jax".'
)
LINEN_FALLBACK_REASON = (
    "a Flax Linen module keeps its variables in a scope, which cannot cross a boundary. "
    "Split a function that calls its `apply` instead."
)


def find_fallback_reason(
    classes: Iterable[type], constants: Iterable[Any], is_implicit_split: bool
) -> Reason | None:
    """Return the reason to inline a call whose arguments hold these `classes` and `constants`."""
    if any(cls.__module__.startswith(WARP_MODULE_PREFIX) for cls in classes):
        return Reason(FallbackKind.UNSUPPORTED_LIBRARY, WARP_FALLBACK_REASON)
    if is_implicit_split and any(
        is_linen_module(type(value)) and value.scope for value in constants
    ):
        return Reason(FallbackKind.UNSUPPORTED_LIBRARY, LINEN_FALLBACK_REASON)
    return None


def is_linen_module(cls: type) -> bool:
    return any(base.__module__ == "flax.linen.module" for base in cls.__mro__[1:-1])


def is_nnx_trace_state(value: object) -> bool:
    """Return whether `value` is an NNX `TraceState`, which copies of an object must not share."""
    return type(value).__module__ == "flax.nnx.tracers"


def check_nnx_mutation(target: object, attributes: Mapping[str, object]) -> None:
    """Let an NNX variable raise if `attributes` are assigned from an inner transformation."""
    if getattr(type(target).__setattr__, "__module__", "") == "flax.nnx.variablelib":
        for name, value in attributes.items():
            setattr(target, name, value)
