"""Hoists a subfunction's dynamic constants, and records constants for miss diagnostics."""

import contextlib
import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.core import Jaxpr

from cachekit import _jax
from cachekit._cache.diagnostics import constants
from cachekit._cache.diagnostics.argument_trees import format_static_value
from cachekit._cache.diagnostics.outline import make_outline
from cachekit._cache.keys.program import JaxprHasher
from cachekit._cache.storage import Description
from cachekit._calls import CallInfo, CallLabel
from cachekit._passes.constant_hoisting import ConstantSite, hoist_constants
from cachekit._trace_cache.manifests import (
    CallJaxpr,
    JaxprTransform,
    TransformKind,
    TransformResult,
    apply_transform,
    materialize,
)


@dataclass(frozen=True)
class HoistedConstants(TransformResult):
    jaxpr: CallJaxpr | None
    """Takes `arrays` before its other operands. `None` if there is no constant to hoist."""
    arrays: Sequence[np.ndarray] = ()


@dataclass(frozen=True)
class _HoistTransform(JaxprTransform[HoistedConstants]):
    kind = TransformKind("lift", is_pure=True, has_compilable_output=True)

    def apply(self, jaxpr: Jaxpr) -> HoistedConstants:
        return _hoist_constants_cached(jaxpr, None)


@_jax.memoize
def _hoist_constants_cached(jaxpr: Jaxpr, excluded_code: tuple[()] | None) -> HoistedConstants:
    hoisted = hoist_constants(jaxpr, (), excluded_code)
    return HoistedConstants(hoisted.jaxpr, hoisted.arrays) if hoisted else HoistedConstants(None)


def hoist_call_constants(
    jaxpr: CallJaxpr, info: CallInfo
) -> tuple[CallJaxpr, Sequence[np.ndarray]]:
    """Return `jaxpr` with its constants hoisted to inputs, and their values. Call it after DCE."""
    if not info.options.should_hoist_constants:
        return jaxpr, ()
    if info.origin == "cut":  # A region from automatic partitioning.
        hoisted = _hoist_constants_cached(materialize(jaxpr), ())
    else:
        hoisted = apply_transform(jaxpr, info, _HoistTransform())
    return (jaxpr if hoisted.jaxpr is None else hoisted.jaxpr), hoisted.arrays


def make_description(
    key_components: dict[str, str], label: CallLabel, jaxpr: Jaxpr | None, notes: dict[str, str]
) -> Description:
    """Return the description that is stored with an entry, and compared on a later miss."""
    operations: list[str] = []
    sources: dict[str, str] = {}
    with contextlib.suppress(Exception):  # Diagnostics must not fail a compile.
        if jaxpr:
            outline = make_outline(jaxpr)
            notes = notes | _make_constant_notes(jaxpr)
            operations, sources = outline
    return Description(
        key_components, label.qualified_name, dict(label.arguments), sources, operations, notes
    )


def _make_constant_notes(jaxpr: Jaxpr) -> dict[str, str]:
    hoisted = hoist_constants(jaxpr)
    if hoisted is None:
        return {}
    structure_digest = JaxprHasher(lenient=True).describe(hoisted.jaxpr)
    descriptions = map(_describe_constant, hoisted.sites)
    return constants.make_constant_notes(structure_digest, descriptions)


def _describe_constant(site: ConstantSite) -> tuple[str, str]:
    """Return the source location and the formatted value of the constant at `site`."""
    location = ""
    if frame := site.eqn and _jax.find_user_frame(site.eqn):
        location = f" at {os.path.basename(frame.file_name)}:{frame.start_line}"
        if line := linecache.getline(frame.file_name, frame.start_line).strip()[:100]:
            location += f" `{line}`"
    return location, format_static_value(site.value) if site.value.ndim else str(site.value)
