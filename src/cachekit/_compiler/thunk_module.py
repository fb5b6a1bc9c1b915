"""A compiled CUDA program, in the form in which XLA can link it into another program.

Linking preserves the kernels and their order, but drops some of XLA's metadata. The compiled
program is therefore inspected first, and anything not known to be preserved causes a fallback.
"""

import itertools
import json
import re
from dataclasses import dataclass, field

from cachekit._jax import XlaExecutable, thunk_extraction

_DROPPED_REASON = "is dropped by the link"
_UNLINKABLE_OPERATIONS = {
    r"partition-id|replica-id": _DROPPED_REASON,
    r"(?:all-|collective-|ragged-all)[\w-]+|reduce-scatter": "involves other devices",
    r"infeed|outfeed|send|recv": "involves the host",
    r"rng-get-and-update-state": "keeps its state in the executable",
}
_UNLINKABLE_FUSIONS = {
    "__cudnn": "a cuDNN kernel, which the link rejects",
    "dynamic_slice_config": "a slice that counts the iterations of a loop with no trip count",
}
# Linking drops the operand layouts of a custom call, and any attribute of an unusual type. These
# targets of JAX and XLA read neither. Top-k compiles to a kernel thunk, which thunks.py checks.
# `AllocateBuffer`, which `jnp.empty` lowers to, is a no-op.
_LINKABLE_CALL_PATTERN = re.compile(
    r"__cublas\$.*|cu(solver|blas|sparse)?_\w+|(__|xla\.gpu\.ext\.)cub.*|__gpu\$TopK"
    r"|AllocateBuffer"
)


@dataclass(frozen=True)
class ThunkModule:
    fallback_reason: str | None = None
    """Why the program cannot be linked. If set, the other fields are empty."""
    buffer_sizes: list[int] = field(default_factory=list)
    """The sizes in bytes of the operands, then the results, then the scratch buffers."""
    constants: list[bytes] = field(default_factory=list)
    thunks: bytes = b""

    @classmethod
    def from_executable(cls, executable: XlaExecutable) -> ThunkModule:
        if fallback_reason := find_unlinkable_hlo(executable.hlo_modules()[0].to_string()):
            return cls(fallback_reason)
        try:
            return cls(None, *thunk_extraction.extract_thunks(executable.serialize()))
        except (RuntimeError, ValueError) as error:
            return cls(f"something that the link rejects ({error})")

    def serialize(self) -> bytes:
        header = [self.fallback_reason, self.buffer_sizes, list(map(len, self.constants))]
        return b"".join([json.dumps(header).encode(), b"\n", *self.constants, self.thunks])

    @classmethod
    def deserialize(cls, payload: bytes) -> ThunkModule:
        header, _, body = payload.partition(b"\n")
        fallback_reason, buffer_sizes, lengths = json.loads(header)
        offsets = [0, *itertools.accumulate(lengths)]
        constants = [body[start:end] for start, end in itertools.pairwise(offsets)]
        return cls(fallback_reason, buffer_sizes, constants, body[offsets[-1] :])


def find_unlinkable_hlo(hlo: str) -> str | None:
    """Describe the first construct in the HLO text `hlo` that cannot be linked, if any."""
    for pattern, description in _UNLINKABLE_OPERATIONS.items():
        if match := re.search(rf"[\]}})] ({pattern})\(", hlo):
            return f"the operation {match[1]}, which {description}"
    for marker, description in _UNLINKABLE_FUSIONS.items():
        if f'"{marker}' in hlo:
            return description
    for target in re.findall(r'custom_call_target="([^"]*)"', hlo):
        if not _LINKABLE_CALL_PATTERN.fullmatch(target):
            return f"the custom call {target!r}, whose layouts and attributes the link may change"
    layouts = re.search(r"entry_computation_layout=\{(.*?[\]})])\}(?:, \w|\n)", hlo)
    for minor_to_major in re.findall(r"\]\{([\d,]+)", layouts[1] if layouts else ""):
        axes = list(map(int, minor_to_major.split(",")))
        if axes != sorted(axes, reverse=True):
            return "an operand or result that is not in the default layout"
    return None
