"""Pickles the contents of a manifest, with no code.

An object in the fingerprint's dependency graph, or a definition in a library, is pickled as a
reference. An object that the trace created is pickled as data, or by a reducer from reducers.py.

A persistent id is either a reference, as JSON, or a tuple of a tag and a loader's arguments.
"""

import dataclasses
import io
import json
import pickle
from collections.abc import Callable, Container, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
from jax.extend.core import Jaxpr

from cachekit._code_origin import is_framework_module
from cachekit._trace_cache.guards import are_equivalent
from cachekit._trace_cache.guards.references import ObjectReference, ReferenceTable
from cachekit._trace_cache.manifests import reducers
from cachekit._trace_cache.manifests.jaxpr_transform import CallJaxpr, TransformResult

type PersistentId = str | tuple[object, ...]
type Loaders = Mapping[str, Callable[..., object]]


class ReferencePickler(pickle.Pickler):
    """Pickles each object that has a reference in `references` as that reference."""

    by_value_types: ClassVar[Container[type]]
    """The types whose instances never have a persistent id."""

    def __init__(self, references: ReferenceTable) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.references = references
        self.used_references: list[ObjectReference] = []
        # This references each value, so that its id is not reused.
        self._persistent_ids: dict[int, tuple[object, PersistentId | None]] = {}

    def serialize(self, value: object) -> bytes:
        """Return the pickle of `value`. Each pickler serializes one value."""
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> PersistentId | None:
        if type(value) in self.by_value_types:
            return None
        if id(value) not in self._persistent_ids:
            self._persistent_ids[id(value)] = value, self.find_persistent_id(value)
        return self._persistent_ids[id(value)][1]

    def find_persistent_id(self, value: Any) -> PersistentId | None:
        by_name = type(value) not in (list, dict)
        if not (reference := self.references.find_reference(value, by_name=by_name)):
            return None
        self.used_references.append(reference)
        return json.dumps(reference)


class ReferenceUnpickler(pickle.Unpickler):
    """Loads the output of a `ReferencePickler`. `loaders` has a function for each tag."""

    def __init__(self, data: bytes, references: ReferenceTable, loaders: Loaders) -> None:
        super().__init__(io.BytesIO(data))
        self._references = references
        self._loaders: Loaders = {"frozenset": frozenset, **loaders}
        self._resolved_objects: dict[str, object] = {}

    def persistent_load(self, persistent_id: Any) -> object:
        if type(persistent_id) is tuple:
            tag, *arguments = persistent_id
            return self._loaders[tag](*arguments)
        if persistent_id not in self._resolved_objects:
            reference = json.loads(persistent_id)
            self._resolved_objects[persistent_id] = self._references.resolve_reference(reference)
        return self._resolved_objects[persistent_id]

    def find_class(self, module: str, name: str) -> Any:
        """Allow only globals that the key's versions determine. Any other needs a reference."""
        if not is_framework_module(module):
            raise pickle.UnpicklingError(f"A manifest cannot refer to the global {module}.{name}.")
        return super().find_class(module, name)


class _JaxprField(NamedTuple):
    """Distinguishes a field of a `TransformResult` from a jaxpr inside a user's value."""

    jaxpr: CallJaxpr


class ResultPickler(ReferencePickler):
    """Pickles a `TransformResult` or a callback. It rejects mutable and lossy objects.

    The output is canonical, since it is hashed into the keys of later manifests and compared with
    that of a new trace. It depends neither on object identity nor on hash order.
    """

    by_value_types = frozenset({type(None), bool, tuple, jax.tree_util.PyTreeDef})

    def __init__(
        self,
        references: ReferenceTable,
        nested_jaxprs: list[Jaxpr],
        describe_field: Callable[[CallJaxpr], object] | None = None,
    ) -> None:
        """Create a pickler that stores no jaxpr's equations.

        A jaxpr in a field is stored as "jaxpr field", with the plain data from `describe_field`.
        Any other is added to `nested_jaxprs`, and stored as "nested jaxpr" with its index there.
        """
        super().__init__(references)
        self.fast = True  # Disables the memo, which records object identity.
        self._nested_jaxprs = nested_jaxprs
        self._describe_field = describe_field

    def serialize(self, value: object) -> bytes:
        """Return the pickle of `value`. Raise `UncacheableTraceError` if it cannot be restored."""
        try:
            return super().serialize(value)
        except (RecursionError, ValueError) as error:
            if isinstance(error, ValueError) and "cyclic" not in str(error):
                raise
            raise reducers.UnserializableValueError("value that refers to itself") from None

    def find_persistent_id(self, value: Any) -> PersistentId | None:
        cls = type(value)
        if cls is _JaxprField and self._describe_field:
            return "jaxpr field", self._describe_field(value.jaxpr)
        if reference := super().find_persistent_id(value):
            return reference
        if cls is Jaxpr:
            if value not in self._nested_jaxprs:
                self._nested_jaxprs.append(value)
            return "nested jaxpr", self._nested_jaxprs.index(value)
        # Pickle does not pass these types to `reducer_override`.
        if cls is frozenset:
            return "frozenset", sorted(value, key=self._compute_sort_key)
        if cls in (set, bytearray, pickle.PickleBuffer):
            raise reducers.UnserializableValueError(cls.__name__)
        if reducers.is_replaceable(value):
            for instance in self.references.list_instances(cls):
                if are_equivalent(instance, value):
                    return super().find_persistent_id(instance)
        return None

    def _compute_sort_key(self, value: object) -> bytes:
        return ResultPickler(self.references, self._nested_jaxprs).serialize(value)

    def reducer_override(self, value: Any) -> reducers.ReduceValue:
        if issubclass(type(value), TransformResult):
            fields = (getattr(value, field.name) for field in dataclasses.fields(value))
            return type(value), tuple(
                _JaxprField(field) if isinstance(field, CallJaxpr) else field for field in fields
            )
        return reducers.reduce_value(value, self.references)
