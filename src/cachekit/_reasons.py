"""The reasons for a fallback and for a retrace.

A check returns a `Reason`, or `None` if it passes. Code reads the fields of a `Reason`, and never
parses a message. A pickled `Event` can hold one, so the names and values here are stored data.
"""

from dataclasses import dataclass
from enum import StrEnum, auto


class FallbackKind(StrEnum):
    """Why a call is inlined, not tiled or not partitioned, or uses a slower boundary."""

    # Detected in the Python arguments, result or side effects.
    UNSUPPORTED_ARGUMENT = auto()
    UNSUPPORTED_RESULT = auto()
    UNSUPPORTED_LIBRARY = auto()
    ARGUMENT_MUTATION = auto()
    ARGUMENT_ALIASING = auto()
    LEAKED_TRACER = auto()
    TRACING_ERROR = auto()

    # Detected in the jaxpr or in the compiled program.
    MUTABLE_REF = auto()
    CHECKIFY = auto()
    UNSUPPORTED_TYPE = auto()
    COLLECTIVE = auto()
    SIDE_EFFECT = auto()
    ALGEBRAIC_SIMPLIFICATION = auto()
    LOWERING_ERROR = auto()
    UNLINKABLE_PROGRAM = auto()

    # Detected in the caller or in the process.
    EXPORT = auto()
    HLO_PASS = auto()
    AUTOMATIC_SHARDING = auto()
    NESTED_GPU_CALL = auto()
    INCOMPATIBLE_JAX = auto()
    UNSUPPORTED_PLATFORM = auto()
    NATIVE_LIBRARY_UNAVAILABLE = auto()

    # These apply only to tiling.
    DEPENDENT_ROWS = auto()
    CUSTOM_DERIVATIVE = auto()
    CHECKPOINTED_DERIVATIVE = auto()
    BROADCAST_TOO_LARGE = auto()


class RetraceKind(StrEnum):
    """Why a function is traced, instead of reusing a trace from memory or from the store."""

    # The new trace can be reused.
    FIRST_TRACE = auto()
    ARGUMENTS_CHANGED = auto()
    STATIC_DATA_CHANGED = auto()
    ATTRIBUTE_ORDER_CHANGED = auto()
    DEPENDENCY_CHANGED = auto()
    CONTEXT_CHANGED = auto()
    MANIFEST_MISSING = auto()
    VARIANT_MISSING = auto()
    VERIFICATION = auto()

    # The new trace cannot be reused either.
    UNTRACKED_DEPENDENCY = auto()
    FINGERPRINT_FAILED = auto()
    UNSTORABLE_TRACE = auto()
    LOWERING_REQUIRED = auto()


@dataclass(frozen=True)
class Reason:
    """The cause of one fallback or retrace."""

    kind: FallbackKind | RetraceKind
    detail: str
    """The text that a message shows for this instance of `kind`."""


class FallbackError(Exception):
    """The base of the internal exceptions that request a fallback for `reason`."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason.detail
