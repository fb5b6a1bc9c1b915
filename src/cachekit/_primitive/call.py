"""Defines `call_p`. `call_p.bind(*operands, call_jaxpr=jaxpr, info=info)` evaluates `jaxpr`.

Each transformation rule transforms the jaxpr and binds `call_p` again. Nothing is compiled until
the call is lowered, so only the variants that run are built. The jaxpr may be an `OpaqueJaxpr`.
"""

from collections.abc import Iterable

import jax
from jax.extend.core import Primitive

from cachekit import _jax
from cachekit._calls import PRIMITIVE_NAME, CallInfo
from cachekit._compiler.gpu_targets import has_multiple_gpus
from cachekit._trace_cache.manifests import CallJaxpr

call_p = Primitive(PRIMITIVE_NAME)
call_p.multiple_results = True


def bind_call(jaxpr: CallJaxpr, info: CallInfo, operands: Iterable[jax.Array]) -> list[jax.Array]:
    # Require devices only with several GPUs, since that prevents lowering for an abstract mesh.
    if _jax.backends_are_initialized() and has_multiple_gpus():
        _jax.require_devices_during_lowering(call_p)
    return list(call_p.bind(*operands, call_jaxpr=jaxpr, info=info))
