"""The key component that identifies a computation. It excludes names, line numbers and paths.

The structural digest hashes the jaxpr, and fails on any unsupported value. The exact digest is the
same, but for a jaxpr that may still be transformed. module.py hashes the lowered module, which is
slower to obtain but is exactly the compiler's input.
"""

import contextlib
import dataclasses
import enum
import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.extend.random
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cachekit import _jax
from cachekit._cache.keys import compute_digest
from cachekit._jax.constant_passing import constant_p

# Parameters that lowering ignores: names, and rules that only a later transformation would use.
IGNORED_PARAMS = {
    "jit": {"name"},
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "custom_vmap_call": {"rule", "in_tree", "out_tree"},
    "checkpoint": {"policy"},
    "remat2": {"policy"},
}
_BUILT_IN_PRNGS = (
    jax.extend.random.threefry_prng_impl,
    jax.extend.random.rbg_prng_impl,
    jax.extend.random.unsafe_rbg_prng_impl,
)


class UnhashableJaxprError(Exception):
    """A jaxpr contains a value whose semantics only the lowered module determines."""


@_jax.memoize
def compute_structural_digest(jaxpr: Jaxpr) -> str | None:
    """Return the digest of `jaxpr`, or `None` if it must be keyed by its lowered module."""
    return _try_compute_digest(_SingleDeviceJaxprHasher(), jaxpr)


def compute_exact_digest(jaxpr: Jaxpr) -> str | None:
    """Return the digest of a `jaxpr` that may still be transformed. It includes all shardings."""
    return _try_compute_digest(_HijaxJaxprHasher(), jaxpr)


def _try_compute_digest(hasher: JaxprHasher, jaxpr: Jaxpr) -> str | None:
    try:
        return hasher.describe(jaxpr)
    except UnhashableJaxprError:
        return None


def has_python_callback(jaxpr: Jaxpr) -> bool:
    if compute_structural_digest(jaxpr) is not None:
        return False
    hasher = JaxprHasher(lenient=True)
    hasher.describe(jaxpr)
    return "callback" in (hasher.foreign_primitive_name or "")


class JaxprHasher:
    """Serializes values to text, such that values that may lower differently get different text.

    An unsupported value raises `UnhashableJaxprError`. With `lenient`, it is described by its type
    name instead, which suits diagnostics but not keys.
    """

    def __init__(self, *, lenient: bool = False) -> None:
        self._is_lenient = lenient
        self.foreign_primitive_name: str | None = None
        """A primitive whose semantics depend on Python code or on the state of this process."""
        # This references each value, so that its id is not reused.
        self._descriptions_by_id: dict[int, tuple[object, str]] = {}

    def describe(self, value: object) -> str:
        if value is None or type(value) in (bool, int, str, bytes):
            return repr(value)
        if id(value) not in self._descriptions_by_id:
            try:
                self._descriptions_by_id[id(value)] = value, self._describe_uncached(value)
            except UnhashableJaxprError:
                if not self._is_lenient:
                    raise
                return type(value).__name__
        return self._descriptions_by_id[id(value)][1]

    def _describe_uncached(self, value: Any) -> str:
        type_name = type(value).__name__
        if isinstance(value, Jaxpr):
            return self._describe_jaxpr(value)
        if isinstance(value, jax.core.ShapedArray):
            fields = [value.shape, value.dtype, value.weak_type, value.sharding]
            fields += [value.manual_axis_type, value.memory_space]
            return self._describe_fields("aval", [*fields, str(getattr(value, "layout", ""))])
        if isinstance(value, jax.sharding.ManualAxisType):
            return self._describe_fields(
                type_name, [self._get_varying_axes(value), value.unreduced, value.reduced]
            )
        if isinstance(value, enum.Enum):
            return f"{type_name}.{value.name}"
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._describe_array(value)
        if isinstance(value, int | float | complex):  # The bits distinguish -0.0 and NaNs.
            real = value.real
            bits = int(real) if isinstance(real, int) else struct.pack("dd", real, value.imag)
            return self._describe_fields(type_name, [bits, getattr(value, "dtype", None)])
        if any(value is prng for prng in _BUILT_IN_PRNGS):
            return f"prng({value.name})"
        if isinstance(value, tuple | list):
            return self._describe_fields(type_name, value)
        if isinstance(value, frozenset):
            return self._describe_fields(type_name, sorted(map(self.describe, value)))
        if isinstance(value, Mapping):
            return self._describe_fields(type_name, sorted(map(self.describe, value.items())))
        if isinstance(value, np.dtype) and value.fields is None:
            return value.name
        return self._describe_jax_object(value, type_name)

    def _describe_jax_object(self, value: Any, type_name: str) -> str:
        if not type(value).__module__.startswith(("jax.", "jaxlib.")):
            raise UnhashableJaxprError
        if type(value) is type(_jax.UNSPECIFIED):
            return type_name
        if type_name == "KeyTy":
            return self._describe_fields(type_name, [_jax.get_prng_impl(value)])
        if isinstance(value, jax.sharding.NamedSharding):
            return self._describe_fields(
                type_name, [value.mesh, repr(value.spec), value.memory_kind]
            )
        if isinstance(value, jax.sharding.AbstractMesh | jax.sharding.Mesh):
            if isinstance(value, jax.sharding.Mesh) and not value.empty:
                raise UnhashableJaxprError
            return self._describe_fields(
                "mesh", [value.axis_names, value.axis_sizes, value.axis_types]
            )
        if type(value).__module__.endswith(".flattree"):
            with contextlib.suppress(TypeError):  # How `scan` groups constants, carry and inputs.
                return self._describe_fields("groups", list(map(len, value.unpack())))
            raise UnhashableJaxprError
        if dataclasses.is_dataclass(value):
            return self._describe_fields(
                type_name, [getattr(value, field.name) for field in dataclasses.fields(value)]
            )
        raise UnhashableJaxprError

    def _describe_fields(self, tag: str, values: Iterable[object]) -> str:
        return f"{tag}({','.join(map(self.describe, values))})"

    def _describe_array(self, value: Any) -> str:
        if isinstance(value, jax.core.Tracer) or not isinstance(value.dtype, np.dtype):
            raise UnhashableJaxprError
        array = _jax.to_numpy(value)
        if array.dtype.hasobject:
            raise UnhashableJaxprError
        weak_type = getattr(value, "weak_type", False)
        return self._describe_fields(
            "array", [array.dtype, array.shape, weak_type, compute_digest(array.tobytes())]
        )

    def _describe_jaxpr(self, jaxpr: Jaxpr) -> str:
        if not (self._is_lenient or self._supports_effects(jaxpr)):
            raise UnhashableJaxprError
        consts = self._describe_fields("consts", jaxpr.consts)
        return compute_digest("\n".join([consts, *self.list_jaxpr_lines(jaxpr)]))

    def list_jaxpr_lines(self, jaxpr: Jaxpr) -> list[str]:
        """Return one line for the inputs, one for each equation, and one for the outputs."""
        variable_names: dict[Var, str] = {}
        counter = itertools.count()

        def define_variables(variables: Sequence[Var]) -> str:
            for var in variables:
                variable_names[var] = f"%{next(counter)}"
            return ",".join([self.describe(var.aval) for var in variables])

        def describe_atoms(atoms: Sequence[_jax.Atom]) -> str:
            descriptions = [
                self._describe_fields("", [atom.val, atom.aval])
                if isinstance(atom, Literal)
                else variable_names[atom]
                for atom in atoms
            ]
            return ",".join(descriptions)

        lines = [f"{define_variables(jaxpr.constvars)};{define_variables(jaxpr.invars)}"]
        for eqn in jaxpr.eqns:
            if self._is_identity(eqn):
                variable_names[eqn.outvars[0]] = describe_atoms(eqn.invars)
            else:
                operation = self._describe_operation(eqn)
                operands = describe_atoms(eqn.invars)
                lines.append(f"{operation};{operands};{define_variables(eqn.outvars)}")
        return [*lines, describe_atoms(jaxpr.outvars)]

    def _supports_effects(self, jaxpr: Jaxpr) -> bool:
        return not jaxpr.effects

    def _get_varying_axes(self, axes: Any) -> frozenset[object]:
        return axes.varying

    def _is_identity(self, eqn: JaxprEqn) -> bool:
        return False

    def _describe_parameter(self, value: object) -> str:
        return self.describe(value)

    def _describe_operation(self, eqn: JaxprEqn) -> str:
        name = eqn.primitive.name
        # The lowering rule of a third-party primitive can change while its name does not. The
        # target of an FFI call may be registered only in this process.
        is_foreign = name == "ffi_call" or not _has_known_lowering(eqn)
        if is_foreign or "callback" in name:
            if "callback" not in (self.foreign_primitive_name or ""):
                self.foreign_primitive_name = name
            if not self._is_lenient:
                raise UnhashableJaxprError
        ignored_params = IGNORED_PARAMS.get(name, ())
        params = [
            f"{key}={self._describe_parameter(value)}"
            for key, value in eqn.params.items()
            if key not in ignored_params
        ]
        if id(eqn.ctx) not in self._descriptions_by_id:
            context = self._describe_fields("", _jax.get_equation_context_values(eqn.ctx))
            self._descriptions_by_id[id(eqn.ctx)] = eqn.ctx, context
        return f"{name}[{','.join(sorted(params))}]{self._descriptions_by_id[id(eqn.ctx)][1]}"


def _has_known_lowering(eqn: JaxprEqn) -> bool:
    return eqn.primitive is constant_p or _jax.is_jax_primitive(eqn.primitive)


class _HijaxJaxprHasher(JaxprHasher):
    """Also supports the hijax operations of `jax.numpy`, which are expanded before lowering."""

    def _describe_jax_object(self, value: Any, type_name: str) -> str:
        if _jax.is_jax_numpy_hijax_operation(value):
            return self._describe_fields(f"{type(value).__module__}.{type_name}", [value.params])
        return super()._describe_jax_object(value, type_name)


class _SingleDeviceJaxprHasher(JaxprHasher):
    """Ignores shardings that only describe the placement of the caller's arrays.

    A subfunction runs on one device. If each axis of a mesh has size one or is manual, a type on
    that mesh has the per-device shape, and every sharding on it is fully replicated. `pvary` and
    `reshard` are then identities. An operation that does use an axis has an effect, and is
    unsupported.
    """

    def _get_varying_axes(self, axes: object) -> frozenset[object]:
        return frozenset()

    def _describe_jax_object(self, value: object, type_name: str) -> str:
        if _is_trivial_mesh(value):
            return self._describe_fields("mesh", [(), (), ()])
        if isinstance(value, jax.sharding.NamedSharding) and _is_trivial_mesh(value.mesh):
            spec = value.spec.update(partitions=[None] * len(value.spec))
            return self._describe_fields(type_name, [value.mesh, repr(spec), value.memory_kind])
        return super()._describe_jax_object(value, type_name)

    def _is_identity(self, eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        return (
            name in ("pvary", "reshard")
            and _jax.is_jax_primitive(eqn.primitive)
            and eqn.params.get("concrete_mesh") is None
            and self.describe(eqn.invars[0].aval) == self.describe(eqn.outvars[0].aval)
        )

    def _describe_parameter(self, value: object) -> str:
        is_trivial_sharding = (
            isinstance(value, jax.sharding.NamedSharding)
            and _is_trivial_mesh(value.mesh)
            and not (value.memory_kind or value.spec.unreduced or value.spec.reduced)
        )
        return self.describe(None if is_trivial_sharding else value)


def _is_trivial_mesh(mesh: object) -> bool:
    """Return whether `mesh` is abstract, has string axis names, and partitions no array."""
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return False
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    manual = jax.sharding.AxisType.Manual
    return all(
        type(name) is str and (size == 1 or axis_type == manual) for name, size, axis_type in axes
    )
