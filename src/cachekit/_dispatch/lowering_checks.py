"""Detects whether lowering a whole program had side effects.

Lowering can warn, register a callback or initialize a library, and a process that only loads the
executable would skip that. A program is therefore checked when it is lowered. If it has a side
effect, it is keyed by its module, so that every process lowers it.
"""

import re
from collections.abc import Sequence

import jax

from cachekit import _jax
from cachekit._dispatch.interception import LoweringCall
from cachekit._reasons import Reason, RetraceKind

_CONSTANT_SHAPE_PATTERN = re.compile(
    r"stablehlo\.constant .*: tensor<([\dx]*)x[a-z][^>]*>+$", re.MULTILINE
)


def find_lowering_side_effect(module_text: str, call: LoweringCall) -> Reason | None:
    """Return why the module must be lowered in every process, or `None`."""
    for target in _jax.list_custom_call_targets(module_text):
        if not _jax.can_load_without_lowering(target, call.platforms[0]):
            return Reason(
                RetraceKind.LOWERING_REQUIRED,
                f"only lowering can prepare its custom call {target!r}",
            )
    # JAX warns about an unusable donation during lowering, and must do so in every run.
    if (
        module_text.count("tf.aliasing_output") + module_text.count("jax.buffer_donor")
        < call.num_donated
    ):
        return Reason(
            RetraceKind.LOWERING_REQUIRED, "it cannot use an argument that is donated to it"
        )
    return None


def may_embed_const_args(module_text: str, const_args: Sequence[object]) -> bool:
    """Return whether a lowering rule may have embedded one of `const_args` in the module.

    The structural digest covers only their types, so it would then be unsound.
    """
    shapes = {
        "x".join(map(str, _jax.physical_aval(jax.typeof(const_arg)).shape))
        for const_arg in const_args
    }
    return bool(shapes) and not shapes.isdisjoint(_CONSTANT_SHAPE_PATTERN.findall(module_text))
