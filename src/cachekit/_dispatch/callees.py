"""Hashes the subfunction calls of a whole program, without lowering the program.

Each call is lowered separately, as a *stub*: a module that contains only that call. Lowering it
loads the callee or starts its compilation, and emits the same operations as in the caller's module.
They refer to the callee by an alias, so they depend on the callee's interface and not on its body.
"""

from collections.abc import Hashable

from jax.extend.core import JaxprEqn

from cachekit import _jax
from cachekit._cache.keys.module import compute_module_digest, format_module
from cachekit._cache.keys.program import UnhashableJaxprError
from cachekit._compiler.bindings import AliasTable
from cachekit._compiler.lowering_record import find_record
from cachekit._dispatch.interception import LoweringCall
from cachekit._jax.keepalive import merge_keepalive


class CalleeHasher:
    def __init__(self, call: LoweringCall, aliases: AliasTable) -> None:
        self.keepalive: list[object] = []
        self._call = call
        self._aliases = aliases
        self._digests: dict[Hashable, str] = {}

    def compute_call_digest(self, eqn: JaxprEqn) -> str:
        """Return the digest of the stub for the subfunction call `eqn`.

        Raise `UnhashableJaxprError` if a stub cannot reproduce how the caller lowers `eqn`.
        """
        options = eqn.params["info"].options
        # A stub is for one CPU device, and a call with effects needs its caller's tokens or axes.
        is_single_cpu = self._call.platforms == ("cpu",) and self._call.num_devices == 1
        if not is_single_cpu or eqn.effects or options.verify or options.boundary == "callback":
            raise UnhashableJaxprError
        callee_key = id(eqn.params["call_jaxpr"]), eqn.params["info"]
        if callee_key not in self._digests:
            self._digests[callee_key] = self._compute_stub_digest(eqn)
        return self._digests[callee_key]

    def _compute_stub_digest(self, eqn: JaxprEqn) -> str:
        parameters = _jax.extend_lowering_parameters(self._call.parameters, aliases=self._aliases)
        try:
            stub = _jax.lower_stub(eqn, self._call.backend, parameters)
        except Exception:  # A user error is raised again when the caller is lowered.
            raise UnhashableJaxprError from None
        merge_keepalive(self.keepalive, stub.keepalive)
        if stub.host_callbacks or find_record(stub.keepalive).inlines_subfunction:
            raise UnhashableJaxprError
        return compute_module_digest(format_module(stub.module))
