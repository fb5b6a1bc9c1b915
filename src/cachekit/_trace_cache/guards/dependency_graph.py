"""Finds everything that a function could read while it is traced, without running it.

The traversal follows the whole state of each object, and the variables that code names. It
therefore covers untaken branches, custom derivative rules that have not run yet, and helpers whose
results are memoized.

The origin of an object determines what is assumed about it:

- The *framework* is JAX, NumPy, SciPy, pandas and the standard library. Its
  definitions are identified by name and are not traversed.
- *Third-party* code can be patched and has context state, so it is traversed. Its
  private native state is assumed to be determined by its version.
- Everything else is *user* code. If any of its state is *opaque*, which means that it cannot be
  read, the trace is uncacheable.

A `library` parameter is the name of a third-party package, or "" for user code.
"""

import collections
import contextlib
import functools
import importlib.util
import sys
import types
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from types import LazyImportType
from typing import Any

from cachekit._code_origin import CodeOrigin
from cachekit._trace_cache.guards import (
    bytecode,
    lazy_imports,
    metadata,
    origins,
    python_readers,
    state_readers,
)
from cachekit._trace_cache.guards.bytecode import AttributeChain, NameUsage
from cachekit._trace_cache.guards.lazy_imports import peek_target
from cachekit._trace_cache.guards.metadata import METADATA_ATTRIBUTES
from cachekit._trace_cache.guards.object_state import (
    MAX_OBJECTS,
    ObjectState,
    ReadStateFunction,
    is_plain_data,
    is_same_value,
)
from cachekit._trace_cache.guards.python_readers import StateProbe

# Code that uses one of these names can read state that the graph does not contain.
_UNTRACKABLE_GLOBALS = {"eval", "exec", "globals", "__import__", "__lazy_import__", "import_module"}
_UNTRACKABLE_ATTRIBUTES = {
    *("import_module", "__globals__", "__builtins__", "__subclasses__", "get_type_hints"),
    *("f_globals", "f_locals", "f_builtins", "f_lineno"),
}
_UNTRACKABLE_FUNCTIONS = {"inspect.getmodule", "typing.get_type_hints"}
_UNTRACKABLE_KEYWORDS = {"eval_str"}
# These cells of `singledispatch` only cache the contents of its registry.
_IGNORED_CELLS = {("functools", "dispatch_cache"), ("functools", "cache_token")}
# Executing a program writes these variables, and only error messages read them.
_IGNORED_VARIABLES = {("equinox._jit", "last_error_info")}
_MISSING = sentinel("_MISSING")


@dataclass(eq=False, slots=True)
class DependencyNode:
    """A reachable object, and its state at the time of the traversal."""

    value: Any
    read: ReadStateFunction
    state: ObjectState
    library: str
    """The third-party package that owns the object, or "" for a user object."""
    location: str
    """A user-facing description of where the object was found."""
    label: str = ""
    """A unique name, which is equal in all processes that build the same graph."""
    may_grow: bool = False
    """Whether this is a non-user table or namespace, to which a trace may add cache entries."""
    is_non_user_cell: bool = False
    """Whether this is a closure cell of a framework or third-party function."""
    linked_nodes: list[DependencyNode] = field(default_factory=list)
    """The variables, cells and imports of a function, or the variables of a module."""
    attribute_prefix: str | None = None
    """The prefix of the attribute names, if each attribute has a location of its own."""

    @property
    def short_location(self) -> str:
        return self.location.removeprefix("value ").removeprefix("code of ")

    @property
    def is_module_variables(self) -> bool:
        return type(self.value) is ModuleVariables

    @property
    def identity(self) -> int:
        """A key that is equal for the nodes of the same object in different graphs."""
        return id(self.value.namespace if self.is_module_variables else self.value)

    @property
    def can_change(self) -> bool:
        return (
            not self.state.opaque_description
            and id(self.state.cls) not in python_readers.IMMUTABLE_TYPE_IDS
        )

    def get_change_location(self) -> str:
        """Return the name of the first changed attribute, or else the location of the node."""
        if self.attribute_prefix is None:
            return self.short_location
        old = self.state.attributes
        new = self.read(self.value).attributes
        for name in old | new:
            if old.get(name, _MISSING) is not new.get(name, _MISSING):
                return f"{self.attribute_prefix}{name}"
        return self.short_location

    def has_changed(self) -> bool:
        old = self.state
        new = self.read(self.value)
        if old.has_copied_items and old.has_same_structure(new):
            return not state_readers.are_equivalent(old.list_children(), new.list_children())
        return not old.is_same_as(new)

    def has_only_filled_caches(self) -> bool:
        """Return whether the object has changed only by gaining recomputable cache entries."""
        if type(self.value) is python_readers.CACHED_FUNCTION_TYPE:
            return True
        if self.is_non_user_cell:  # For example `n = float(n)`, which is idempotent.
            numbers = [*self.state.items, *self.read(self.value).items]
            if len(numbers) == 2 and {*map(type, numbers)} == {int, float}:
                return bool(numbers[0] == numbers[1])
        old = self.state.to_dict()
        new = self.read(self.value).to_dict()
        if not all(
            key in new and _is_same_or_resolved(value, new[key]) for key, value in old.items()
        ):
            return False
        added_keys = new.keys() - old.keys()
        if self.may_grow:
            return all(category != "index" for category, _ in added_keys)
        class_namespaces = [vars(base) for base in type(self.value).__mro__]
        return all(
            any(
                type(namespace.get(name)) is functools.cached_property
                for namespace in class_namespaces
            )
            for _, name in added_keys
        )


def _is_same_or_resolved(old: object, new: object) -> bool:
    """Return whether `new` is `old`, or the value that Python computes for it on first use."""
    if is_same_value(old, new) or lazy_imports.is_resolved_non_user_import(old, new):
        return True
    return metadata.is_annotate_function(old) and type(new) is dict


class ModuleVariables(StateProbe):
    """The tracked variables of a module: those in `names`, or all if `tracks_all_names`."""

    def __init__(self, namespace: Mapping[str, object]) -> None:
        self.namespace = namespace
        self.names: dict[str, None] = {}
        self.tracks_all_names = False
        self.shared_names: Set[str] = frozenset()
        """Further names, tracked if the module gains them. All escaped modules share one set."""

    def list_new_shared_names(self) -> list[str]:
        """Return the variables of the module that are in `shared_names` and not in `names`."""
        names = (self.namespace.keys() & self.shared_names) - METADATA_ATTRIBUTES
        return sorted(name for name in names if name not in self.names)

    def read(self) -> ObjectState:  # type: ignore[override]
        namespace = self.namespace
        variables = {name: namespace[name] for name in self.names if name in namespace}
        if self.tracks_all_names:
            variables = {
                name: value
                for name, value in list(namespace.items())
                if name not in METADATA_ATTRIBUTES
            } | variables
        elif self.shared_names:
            variables |= {name: namespace[name] for name in self.list_new_shared_names()}
        for name, value in variables.items():
            if type(value) is LazyImportType:
                variables[name] = peek_target(value)
        return ObjectState(attributes=variables)


def _read_metadata(owners: list[object], name: str) -> ObjectState:
    return ObjectState(items=[metadata.get_metadata(owner, name) for owner in owners])


class DependencyGraph:
    """The objects that are reachable from `roots`, which maps locations to objects."""

    max_objects: float = MAX_OBJECTS

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._initialize(roots)
        for location, value in roots.items():
            self._add_dependencies([value], "", location)
        self._traverse()

    def build_extension(self, variables: Mapping[str, Iterable[str]]) -> DependencyGraph:
        """Return a graph of the objects that `variables` reach and that this graph lacks.

        `variables` maps the name of a third-party module to names of its variables.
        """
        extension = DependencyGraph({})
        extension.labels = dict(self.labels)
        extension._label_counts = self._label_counts.copy()
        extension._seen_user_objects = dict(self._seen_user_objects)
        extension._seen_third_party_objects = dict(self._seen_third_party_objects)
        for module, names in sorted(variables.items()):
            if namespace := origins.get_namespace_by_name(module):
                extension._follow_names(namespace, set(names), module.partition(".")[0])
        extension._traverse()
        return extension

    def _initialize(self, roots: Mapping[str, object]) -> None:
        self.roots = roots
        self.nodes: list[DependencyNode] = []
        self.labels: dict[int, str] = {}
        """The label of each node's object and of each framework object, by object id."""
        self.objects: dict[str, Any] = {}
        """The inverse of `labels`: each object by its label."""
        self.user_code_ids: set[int] = set()
        """The ids of the user's code objects."""
        self.code_ids: set[int] = set()
        """The ids of all code objects, both user and third-party."""
        self.uncacheable_reason: str | None = None
        """Why the graph may be incomplete, or `None` if it is complete."""
        self.lazy_submodules: set[str] = set()
        """The submodules that the code names, and that `lazy import a.b` has not yet imported."""
        self._queue: collections.deque[tuple[object, str, str, bool]] = collections.deque()
        self._seen_user_objects: dict[int, object] = {}
        self._seen_third_party_objects: dict[int, object] = {}
        self._label_counts: collections.Counter[str] = collections.Counter()
        self._variables_nodes: dict[tuple[int, bool], DependencyNode] = {}
        # The modules that user code uses as values, and not only to read an attribute.
        self._escaped_modules: list[types.ModuleType] = []
        self._attribute_names: set[str] = set()
        self._framework_names: set[str] = set()  # The framework definitions that user code reaches.
        # `_attribute_names`, without the names in generated code.
        self._handwritten_names: set[str] = set()
        self._checked_node_counts: dict[str, int] = {}  # By the name of a metadata attribute.
        self._uses_reflection = False
        self._first_user_module = ""
        # By id, each module that an object references, and the names already followed in it.
        self._referenced_modules: dict[int, tuple[types.ModuleType, set[str]]] = {}
        self._third_party_names: set[str] = set()

    def _traverse(self) -> None:
        while (self._queue or self._expand_frontier()) and len(self.nodes) <= self.max_objects:
            value, library, location, may_grow = self._queue.popleft()
            try:
                self._visit_object(value, library, location, may_grow)
            except Exception as error:  # An arbitrary object can raise any exception.
                self.uncacheable_reason = (
                    self.uncacheable_reason
                    or f"{location} cannot be inspected: {type(error).__name__}"
                )
        if self._queue:
            self._mark_uncacheable(f"reaches over {self.max_objects:,} objects", self.nodes[-1])
        for node in self._variables_nodes.values():
            node.state = node.read(node.value)

    def _add_dependencies(
        self, values: Iterable[object], library: str, location: str, may_grow: bool = False
    ) -> None:
        values = list(values)
        for module in (value for value in values if issubclass(type(value), types.ModuleType)):
            self._referenced_modules.setdefault(id(module), (module, set()))  # type: ignore[arg-type]
        self._enqueue_unseen(values, library, location, may_grow)

    def _enqueue_unseen(
        self, values: Iterable[object], library: str, location: str, may_grow: bool
    ) -> None:
        user_objects = self._seen_user_objects
        seen = self._seen_third_party_objects if library else user_objects
        for value in values:
            if not is_plain_data(value) and id(value) not in seen and id(value) not in user_objects:
                seen[id(value)] = value
                self._queue.append((value, library, location, may_grow))

    def _visit_object(self, value: object, library: str, location: str, may_grow: bool) -> None:
        if name := origins.find_framework_name(value):
            if not library:
                self._framework_names.add(name)
                if name in _UNTRACKABLE_FUNCTIONS:
                    self.uncacheable_reason = self.uncacheable_reason or f"it uses {name}"
            return self._register_framework_object(value, name)
        library, module, name = origins.get_library_and_name(value, library)
        display_name = ""
        if module:
            module_label = module if library else self._get_module_label(module)
            display_name = f"{module_label}{name}".lstrip(".") or "the script"
        if library and id(value) in self.labels:
            return None
        node = self._add_node(value, library, location, display_name)
        node.may_grow = bool(library and (may_grow or display_name))
        cls = type(value)
        if node.state.opaque_description and not library:
            self._mark_uncacheable(f"holds {node.state.opaque_description}", node)
        if node.state.process_local_description and library:
            # For example a random number generator that each process seeds differently. A trace
            # that draws from it changes its state, and is therefore not stored.
            return None
        if issubclass(cls, types.ModuleType):
            return self._visit_module(node)
        if display_name and not library:
            # A wrapper that the trace creates may evaluate the annotations in the state again.
            annotate = metadata.get_annotate_function(value)
            if type(annotate) is types.FunctionType:
                self.code_ids.update(map(id, bytecode.iter_code_objects(annotate.__code__)))
        if cls is types.FunctionType:
            self._visit_function(node)
        return self._follow_children(node)

    def _get_module_label(self, module: str) -> str:
        """Return the label of `module`, which is "" for `__main__` and the first user module.

        A function therefore has the same labels whether its file is imported or run as a script.
        """
        if origins.get_namespace_origin(origins.get_namespace_by_name(module)) == CodeOrigin.USER:
            self._first_user_module = self._first_user_module or module
        return "" if module in (self._first_user_module, "__main__") else module

    def _register_framework_object(self, value: object, name: str) -> None:
        self.labels[id(value)] = name
        self.objects[name] = value

    def _add_node(
        self, value: object, library: str, location: str, display_name: str = ""
    ) -> DependencyNode:
        """Add and return a node for `value`.

        Only functions, classes and modules have a `display_name`. Those that the user defines get a
        location of their own.
        """
        label = self._make_unique_label(display_name or f"@{library or location}")
        if library:
            location = f"library {library}"
        elif display_name:
            location = f"code of {label}"
        read = self._get_reader(library)
        node = DependencyNode(value, read, read(value), library, location, label)
        node.attribute_prefix = f"{label}." if display_name and not library else None
        self.nodes.append(node)
        self.labels[id(value)] = label
        self.objects[label] = value
        return node

    def _get_reader(self, library: str) -> ReadStateFunction:
        return state_readers.THIRD_PARTY_READER if library else state_readers.USER_READER

    def _make_unique_label(self, label: str) -> str:
        self._label_counts[label] += 1
        return label if self._label_counts[label] == 1 else f"{label} #{self._label_counts[label]}"

    def _mark_uncacheable(self, reason: str, node: DependencyNode) -> None:
        self.uncacheable_reason = self.uncacheable_reason or f"{node.short_location} {reason}"

    def _follow_children(self, node: DependencyNode) -> None:
        """Enqueue the class, items and attributes of the object of `node`."""
        self._add_dependencies([node.state.cls, *node.state.items], node.library, node.location)
        self._follow_attributes(node, node.state.attributes)

    def _follow_attributes(self, node: DependencyNode, attributes: Mapping[str, object]) -> None:
        if node.attribute_prefix is None:
            is_class = issubclass(type(node.value), type)
            self._add_dependencies(attributes.values(), node.library, node.location, is_class)
        else:
            for name, value in attributes.items():
                self._add_dependencies([value], "", f"value {node.attribute_prefix}{name}")

    def _visit_function(self, node: DependencyNode) -> None:
        function = node.value
        module, origin = origins.get_module_and_origin(function)
        self.code_ids.update(map(id, bytecode.iter_code_objects(function.__code__)))
        usage = (
            bytecode.analyze_name_usage(function.__code__) if origin == CodeOrigin.USER else None
        )
        if usage:
            self._visit_user_code(node, usage)
        elif origin == CodeOrigin.THIRD_PARTY:
            self._visit_third_party_code(node, module.partition(".")[0])
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name == "__classdict__":
                self._follow_class_scope(node, cell.cell_contents)
            elif (module, name) not in _IGNORED_CELLS:
                self._follow_cell(node, name, cell, usage)

    def _follow_class_scope(
        self, function_node: DependencyNode, namespace: Mapping[str, object]
    ) -> None:
        """Follow the class variables that a deferred annotation or a `type` alias names."""
        code = function_node.value.__code__
        names = sorted(bytecode.get_referenced_names(code).union(code.co_freevars))
        probe = StateProbe(
            lambda: ObjectState(
                attributes={name: namespace[name] for name in names if name in namespace}
            )
        )
        node = self._add_node(probe, function_node.library, function_node.location)
        function_node.linked_nodes.append(node)
        self._follow_attributes(node, node.state.attributes)

    def _visit_user_code(self, node: DependencyNode, usage: NameUsage) -> None:
        function = node.value
        namespace = function.__globals__
        self.user_code_ids.update(map(id, bytecode.iter_code_objects(function.__code__)))
        self._record_name_usage(node, usage)
        node.linked_nodes.append(self._get_variables_node(namespace, ""))
        for chain in sorted(usage.globals):
            if not usage.is_write_only_accumulator(chain[0], namespace.get(chain[0])):
                self._follow_chain(namespace, chain)
                if chain[0] not in namespace:
                    self._follow_chain(function.__builtins__, chain)
        for level, name, members in sorted(usage.imports):
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
                self._follow_import(node, name, members)

    def _record_name_usage(self, node: DependencyNode, usage: NameUsage) -> None:
        """Record the attribute names that the user function of `node` may read from any object."""
        self._attribute_names |= usage.attributes | usage.strings
        if bytecode.is_handwritten(node.value.__code__):
            self._handwritten_names |= usage.attributes | usage.strings
        self._uses_reflection |= usage.uses_reflection
        variables = {chain[0] for chain in usage.globals}
        untrackable = variables & _UNTRACKABLE_GLOBALS or usage.attributes & _UNTRACKABLE_ATTRIBUTES
        untrackable |= usage.keywords & _UNTRACKABLE_KEYWORDS
        if untrackable or ("modules" in usage.attributes and "sys" in variables):
            self._mark_uncacheable(f"uses {min(untrackable or ['sys.modules'])}", node)

    def _follow_cell(
        self,
        function_node: DependencyNode,
        name: str,
        cell: types.CellType,
        usage: NameUsage | None,
    ) -> None:
        contents = state_readers.USER_READER(cell).items
        if usage and contents and usage.is_write_only_accumulator(name, contents[0]):
            return
        node = self._add_node(cell, function_node.library, f"value {name} in {function_node.label}")
        node.is_non_user_cell = usage is None
        function_node.linked_nodes.append(node)
        if usage and contents:
            chains = sorted(chain for chain in usage.cells if chain[0] == name)
            for chain in chains or [(name,)]:
                self._follow_value(contents[0], chain, node.location)
        else:
            self._add_dependencies(contents, node.library, node.location)

    def _follow_import(
        self, function_node: DependencyNode, name: str, members: AttributeChain
    ) -> None:
        """Follow an import of `members` from `name`. A failed or pending import is state too."""
        location = f"code imported as {name}"
        packages = name.split(".")
        modules = [".".join(packages[: i + 1]) for i in range(len(packages))]
        if not members:
            self._add_dependencies(map(sys.modules.get, modules), "", location)
        elif name in sys.modules:
            modules += [f"{name}.{member}" for member in members]
            for member in members:
                self._follow_value(sys.modules[name], (name, member), location)
        for module in modules:
            function_node.linked_nodes.append(
                self._add_node(self._make_import_probe(module), "", location)
            )
            function_node.linked_nodes[-1].may_grow = True

    def _make_import_probe(self, module: str) -> StateProbe:
        return StateProbe(lambda: origins.read_import_state(module))

    def _follow_chain(self, namespace: Mapping[str, object], chain: AttributeChain) -> None:
        node = self._get_variables_node(namespace, "")
        node.value.names[chain[0]] = None
        if (value := namespace.get(chain[0], _MISSING)) is not _MISSING:
            self._follow_value(
                peek_target(value), chain, f"value {node.attribute_prefix}{chain[0]}"
            )
        elif (submodule := f"{namespace.get('__name__')}.{chain[0]}") in sys.lazy_modules:
            self.lazy_submodules.add(submodule)

    def _follow_value(self, value: Any, chain: AttributeChain, location: str) -> None:
        """Follow `value`, the head of `chain`. If it is a module, follow only `chain[1]`."""
        if len(chain) == 1 or not issubclass(type(value), types.ModuleType):
            return self._add_dependencies([value], "", location)
        namespace = origins.get_namespace(value)
        self.labels.setdefault(id(value), self._get_variables_node(namespace, "").label)
        if chain[1] in ("__dict__", "__annotations__") or type(value) is not types.ModuleType:
            self._add_dependencies([value], "", location)
        elif (
            chain[1] not in namespace and origins.get_module_and_origin(value)[1] == CodeOrigin.USER
        ):
            self._follow_chain(namespace, ("__getattr__",))
        return self._follow_chain(namespace, chain[1:])

    def _get_variables_node(self, namespace: Mapping[str, object], library: str) -> DependencyNode:
        key = id(namespace), bool(library)
        if key not in self._variables_nodes:
            name = str(namespace.get("__name__"))
            if not library:
                name = self._get_module_label(name) or "the script"
            node = self._add_node(ModuleVariables(namespace), library, "", f"variables of {name}")
            self._variables_nodes[key] = node
            name = node.label.removeprefix("variables of ")
            node.attribute_prefix = None if library else f"{name}.".removeprefix("the script.")
            node.may_grow = origins.get_namespace_origin(namespace) != CodeOrigin.USER
        return self._variables_nodes[key]

    def _visit_module(self, node: DependencyNode) -> None:
        """Visit a module that is used as a value, so any code may read any of its attributes."""
        self._add_dependencies([node.state.cls], node.library, node.location)
        if not node.library:
            node.linked_nodes.append(
                self._get_variables_node(origins.get_namespace(node.value), "")
            )
            self._escaped_modules.append(node.value)

    def _expand_frontier(self) -> bool:
        """Enqueue what the code visited so far may read. Return whether the queue is nonempty."""
        lazy_names_by_package = collections.defaultdict(list)
        for submodule in list(sys.lazy_modules):
            package, _, name = submodule.rpartition(".")
            lazy_names_by_package[package].append(name)
        for module in self._escaped_modules:
            namespace = origins.get_namespace(module)
            variables = self._get_variables_node(namespace, "").value
            variables.tracks_all_names = self._should_read_all_variables(module)
            if variables.tracks_all_names:
                names = list(namespace.keys() - METADATA_ATTRIBUTES - variables.names.keys())
            else:
                variables.shared_names = self._attribute_names
                lazy_names = lazy_names_by_package[str(namespace.get("__name__"))]
                names = variables.list_new_shared_names()
                names += self._attribute_names.intersection(lazy_names) - namespace.keys()
            for name in sorted(names):
                self._follow_chain(namespace, (name,))
        self._expand_referenced_modules()
        self._expand_metadata()
        return bool(self._queue)

    def _expand_metadata(self) -> None:
        """Follow each attribute that `ObjectState` omits, once user code is able to read it."""
        for name in sorted(
            metadata.select_metadata(self._handwritten_names | self._framework_names)
        ):
            nodes = self.nodes[self._checked_node_counts.get(name, 0) :]
            self._checked_node_counts[name] = len(self.nodes)
            owners = [
                candidate.value
                for candidate in nodes
                if not candidate.library and metadata.may_have_metadata(candidate.value, name)
            ]
            if owners:
                probe = StateProbe(functools.partial(_read_metadata, owners, name))
                node = self._add_node(probe, "", f"value {name} of an object")
                self._add_dependencies(node.state.items, "", node.location)

    def _expand_referenced_modules(self) -> None:
        """Follow third-party names in each referenced module, since any code may receive it."""
        visited_ids: set[int] = set()
        for module, followed_names in list(self._referenced_modules.values()):
            name, origin = origins.get_module_and_origin(module)
            if origin == CodeOrigin.FRAMEWORK:
                continue
            namespace = origins.get_namespace(module)
            if new_names := (namespace.keys() & self._third_party_names) - followed_names:
                followed_names |= new_names
                library = name.partition(".")[0]
                self._follow_names(namespace, self._third_party_names, library, visited_ids)

    def _should_read_all_variables(self, module: types.ModuleType) -> bool:
        origin = origins.get_module_and_origin(module)[1]
        return origin == CodeOrigin.USER or (
            origin == CodeOrigin.THIRD_PARTY and self._uses_reflection
        )

    def _visit_third_party_code(self, node: DependencyNode, library: str) -> None:
        """Follow a third-party function, assuming that it may read each name from any module."""
        names = bytecode.get_referenced_names(node.value.__code__) - METADATA_ATTRIBUTES
        self._third_party_names |= names
        node.linked_nodes.append(self._get_variables_node(node.value.__globals__, library))
        self._follow_names(node.value.__globals__, names, library)

    def _follow_names(
        self,
        root_namespace: Mapping[str, Any],
        names: set[str],
        library: str,
        visited_ids: set[int] | None = None,
    ) -> None:
        """Follow `names` in `root_namespace`, and recursively in the modules that they bind.

        `visited_ids` has the ids of the namespaces in which `names` have already been followed.
        """
        namespaces = [root_namespace]
        visited_ids = set() if visited_ids is None else visited_ids
        for namespace in namespaces:
            if id(namespace) in visited_ids:
                continue
            visited_ids.add(id(namespace))
            variables = self._get_variables_node(namespace, library)
            for name in sorted((namespace.keys() & names) - METADATA_ATTRIBUTES):
                if (namespace.get("__name__"), name) in _IGNORED_VARIABLES:
                    continue
                variables.value.names[name] = None
                if type(value := namespace[name]) is LazyImportType:
                    value = peek_target(value)
                if not python_readers.is_excluded_registry(value):
                    self._enqueue_unseen([value], library, variables.location, True)
                if (
                    issubclass(type(value), types.ModuleType)
                    and origins.get_module_and_origin(value)[1] != CodeOrigin.FRAMEWORK
                ):
                    namespaces.append(origins.get_namespace(value))
