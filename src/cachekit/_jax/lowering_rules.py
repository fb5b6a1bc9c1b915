"""Describes the lowering rules of primitives for cache keys, since any code can replace one."""

import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterable, Iterator

import jax
import jaxlib
from jax.extend.core import Primitive

from cachekit._code_origin import CodeOrigin, get_code_origin, is_user_file
from cachekit._jax.jaxprs import is_jax_primitive
from cachekit._jax.private_api import find_whole_program_symbol

_common_rules = find_whole_program_symbol("interpreters.mlir._lowerings")
_platform_rules = find_whole_program_symbol("interpreters.mlir._platform_specific_lowerings")
_JAX_SOURCE_DIRECTORIES = tuple(
    os.path.dirname(package.__file__ or "") + os.sep for package in (jax, jaxlib)
)


class _ForeignRuleError(Exception):
    """A rule runs code outside JAX, which can change without a change of JAX's version."""


class _LoweringRuleSnapshot:
    """The lowering rules of JAX's primitives on one platform, at the time of construction."""

    def __init__(self, platform: str) -> None:
        self.tables = dict(_common_rules), dict(_platform_rules.get(platform, {}))
        self.descriptions_by_primitive: dict[Primitive, str] = {}
        self.lax_description: str | None = None
        """The rules of `jax.lax`. Any rule may call them, even if no jaxpr has their primitives.

        This is `None` if a JAX primitive has a rule from outside JAX.
        """
        self.lax_digest = ""
        entries = (self.tables[0] | self.tables[1]).items()
        try:
            for primitive, entry in entries:
                if is_jax_primitive(primitive):
                    self.descriptions_by_primitive[primitive] = " ".join(
                        _iter_function_names(entry.rule, set())
                    )
        except _ForeignRuleError:
            return
        modules = [
            module for name, module in list(sys.modules.items()) if name.startswith("jax._src.lax.")
        ]
        values = (value for module in modules for value in vars(module).values())
        self.lax_description = self.describe_rules(
            value for value in values if isinstance(value, Primitive)
        )
        self.lax_digest = hashlib.sha256(self.lax_description.encode()).hexdigest()[:16]

    def describe_rules(self, primitives: Iterable[Primitive]) -> str:
        descriptions = self.descriptions_by_primitive
        lines = {f"{primitive.name}: {descriptions.get(primitive)}" for primitive in primitives}
        return "\n".join(sorted(lines))


_snapshots_by_platform: dict[str, _LoweringRuleSnapshot] = {}


def describe_lowering_rules(
    primitives: Iterable[Primitive], platform: str
) -> tuple[str, str] | None:
    """Describe the rules of `jax.lax` and of `primitives`. Return `None` if any is not JAX's."""
    snapshot = _get_current_snapshot(platform)
    if snapshot.lax_description is None:
        return None
    return snapshot.lax_description, snapshot.describe_rules(primitives)


def get_lax_rules_digest(platform: str) -> str:
    """Return a digest of the lowering rules of `jax.lax` on `platform`."""
    return _get_current_snapshot(platform).lax_digest


def has_only_jax_lowering_rules() -> bool:
    """Return whether JAX's primitives have only JAX's rules, for both the CPU and CUDA."""
    if _common_rules is None or _platform_rules is None:
        return False
    return all(
        _get_current_snapshot(platform).lax_description is not None for platform in ("cpu", "cuda")
    )


def describe_third_party_rules(primitive_name: str) -> list[str] | None:
    """Describe the rules of `primitive_name`, or return `None` if one is user code."""
    tables = {"": _common_rules, **_platform_rules}
    try:
        return sorted(
            " ".join([platform, *_iter_function_names(entry.rule, set(), allow_third_party=True)])
            for platform, table in tables.items()
            for primitive, entry in list(table.items())
            if primitive.name == primitive_name
        )
    except _ForeignRuleError:
        return None


def _get_current_snapshot(platform: str) -> _LoweringRuleSnapshot:
    snapshot = _snapshots_by_platform.get(platform)
    if snapshot is None or snapshot.tables != (_common_rules, _platform_rules.get(platform, {})):
        snapshot = _snapshots_by_platform[platform] = _LoweringRuleSnapshot(platform)
    return snapshot


def _iter_function_names(
    value: object, visited_ids: set[int], allow_third_party: bool = False
) -> Iterator[str]:
    """Yield the name of the callable `value`, and of each one that it wraps or closes over.

    Raise `_ForeignRuleError` for user code, and for third-party code unless `allow_third_party`.
    """
    if isinstance(value, str | int | float):
        yield repr(value)
    if not callable(value) or id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    referents: list[object] = []
    if isinstance(value, functools.partial):
        referents = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType):
        filename = value.__code__.co_filename
        if allow_third_party:
            is_foreign = is_user_file(filename)
        else:
            is_foreign = not filename.startswith(_JAX_SOURCE_DIRECTORIES)
        if is_foreign:
            raise _ForeignRuleError
        yield f"{value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
        referents = [
            cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()
        ]
    elif isinstance(value, types.MethodType):
        yield getattr(value.__self__, "name", "")  # As in `sin_p.bind`.
        referents = [value.__func__]
    elif hasattr(value, "__wrapped__"):  # A jitted or memoized function.
        referents = [value.__wrapped__]
    else:
        module = getattr(value, "__module__", None) or type(value).__module__
        is_framework = module.partition(".")[0] in (
            "jax",
            "jaxlib",
            "builtins",
            "_operator",
            "numpy",
        )
        filename = getattr(sys.modules.get(module), "__file__", None)
        if not is_framework and (
            not allow_third_party or get_code_origin(module, filename) == CodeOrigin.USER
        ):
            raise _ForeignRuleError
        yield getattr(value, "__name__", type(value).__name__)
    for referent in referents:
        yield from _iter_function_names(referent, visited_ids, allow_third_party)
