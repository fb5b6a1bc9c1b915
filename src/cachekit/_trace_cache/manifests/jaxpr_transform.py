"""Jaxpr transforms, and the opaque jaxprs that they can be applied to.

A transformation rule of the call primitive does two things. It derives new jaxprs from the old one,
and it binds new calls to the caller's values. The first part is a `JaxprTransform`. It is slow, and
needs the jaxpr's equations. The second part needs only the `TransformResult`: the types of the new
jaxprs, and plain data such as which tangents are zero.

A rule therefore never runs a transform directly. It calls `apply_transform`, which lets an
`OpaqueJaxpr`, of which JAX sees only the types, compute the result in a cheaper way. There are two
implementations: a lazy jaxpr reads the result from a manifest, and a tiled one transforms one row.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeGuard

from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from cachekit import _jax
from cachekit._calls import CallInfo


@dataclass(frozen=True, eq=False)
class TransformResult:
    """The base class of transform results. A field holds a jaxpr, plain data, or nested results."""


@dataclass(frozen=True)
class TransformKind:
    """The properties of a transform class that determine how its results are cached."""

    name: str
    is_pure: bool = False
    """The transform runs no user code, so changes to the user's state cannot affect it."""
    runs_custom_rules: bool = False
    """The transform may run custom rules. JAX runs each once, and later transforms reuse that."""
    has_pruned_output: bool = False
    """The jaxprs of the result have no dead code."""
    has_compilable_output: bool = False
    """The jaxprs of the result are ready to be compiled, so their digests are stored too."""


class JaxprTransform[Result: TransformResult](abc.ABC):
    """Transforms a jaxpr. A subclass is a frozen dataclass of the transform's other inputs."""

    kind: ClassVar[TransformKind]

    @abc.abstractmethod
    def apply(self, jaxpr: Jaxpr) -> Result: ...

    def get_key(self) -> str:
        """Return a string that identifies this transform and its parameters across processes."""
        return repr(self)


class OpaqueJaxpr(abc.ABC):
    """A substitute for a call's jaxpr, with input and output types but no equations."""

    in_avals: Sequence[ShapedArray]
    out_avals: Sequence[ShapedArray]
    effects: frozenset[_jax.Effect]
    is_pruned: bool
    consts: ClassVar[tuple[()]] = ()  # Its constants never become operands.

    def __init_subclass__(cls) -> None:
        _jax.register_weak_cache_key_type(cls)

    @abc.abstractmethod
    def materialize(self) -> Jaxpr:
        """Return the equivalent plain jaxpr. This may trace the user's function."""

    @abc.abstractmethod
    def apply_transform[Result: TransformResult](
        self, info: CallInfo, transform: JaxprTransform[Result], /
    ) -> Result:
        """Return a result equivalent to `transform.apply(self.materialize())`."""

    def without_manifests(self) -> CallJaxpr:
        """Return an equivalent jaxpr that uses no manifest, for a transform with no stable key."""
        return self.materialize()


CallJaxpr = Jaxpr | OpaqueJaxpr


def is_materialized(jaxpr: CallJaxpr) -> TypeGuard[Jaxpr]:
    """Return whether `jaxpr` has equations, so that JAX's own rules can be applied to it."""
    return not isinstance(jaxpr, OpaqueJaxpr)


def materialize(jaxpr: CallJaxpr) -> Jaxpr:
    return jaxpr.materialize() if isinstance(jaxpr, OpaqueJaxpr) else jaxpr


def apply_transform[Result: TransformResult](
    jaxpr: CallJaxpr, info: CallInfo, transform: JaxprTransform[Result]
) -> Result:
    """Apply `transform` to `jaxpr`. If `jaxpr` is opaque, the result's jaxprs may be too."""
    if isinstance(jaxpr, OpaqueJaxpr):
        return jaxpr.apply_transform(info, transform)
    return transform.apply(jaxpr)
