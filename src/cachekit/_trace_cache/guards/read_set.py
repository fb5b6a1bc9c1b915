"""Derives from a `Recording` what a trace read beyond its dependency graph."""

import dis
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cachekit._code_origin import CodeOrigin, is_user_file
from cachekit._trace_cache.guards import (
    bytecode,
    call_allowlist,
    origins,
    python_readers,
)
from cachekit._trace_cache.guards.dependency_graph import DependencyGraph
from cachekit._trace_cache.guards.eager_guard import NamedDependencyGraph
from cachekit._trace_cache.guards.external_inputs import (
    ADDRESS_ORDER,
    COMMAND_LINE,
    HASH_SEED,
    ExternalInput,
)
from cachekit._trace_cache.guards.identity_analysis import (
    may_observe_address_order,
    may_observe_hash_order,
)
from cachekit._trace_cache.guards.recording import Recording

# When calls are not monitored, code that uses one of these names may read the file system.
_PATH_QUERY_NAMES = {
    *("exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink", "stat"),
    *("getsize", "getmtime", "getctime", "abspath", "realpath", "resolve", "absolute", "cwd"),
}
# These read the clock if their argument is "now" or "today".
_DATE_PARSER_NAMES = {"datetime64", "Timestamp", "to_datetime"}
# A nested subfunction runs these modules to look up and store its cache entries.
_INTERNAL_MODULE_PREFIXES = ("cachekit.", "filelock.", "fsspec.", "platformdirs.", "rich.")
_IMPORT_NAME_OPCODE = dis.opmap["IMPORT_NAME"]


@dataclass(frozen=True)
class ReadSet:
    """The dependencies of a trace that its dependency graph does not contain."""

    inputs: dict[ExternalInput, str]
    """The digest of each external input."""
    variables: dict[str, set[str]]
    """By module, the third-party variables that may have been read outside the graph."""
    untracked_code: list[types.CodeType]
    """The user code that ran and is not in the graph."""
    uncacheable_reason: str | None
    """Why a second trace could differ even if all dependencies are unchanged."""

    @classmethod
    def from_recording(
        cls, recording: Recording, graph: DependencyGraph, has_depends_on: bool
    ) -> ReadSet:
        executed_code = list(recording.executed_code.values())
        unknown_callees = dict(recording.unknown_callees)
        names: set[str] = set()
        if not recording.is_monitored:  # Assume that user code calls everything that it names.
            named_graph = NamedDependencyGraph(graph.roots)
            names |= named_graph.names
            unknown_callees |= _list_callees_needing_monitoring(named_graph)
        variables = {module: set(read_names) for module, read_names in recording.variables.items()}
        untracked_code = []
        stdlib_names: set[str] = set()
        # Installers add these import finders. They run on each import and do not affect the result.
        finder_modules = {
            finder.__module__ for finder in sys.meta_path if finder.__module__.startswith("_")
        }
        for code in executed_code:
            origin, module = _get_file_origin(code.co_filename, len(sys.modules))
            if f"{module}.".startswith(_INTERNAL_MODULE_PREFIXES) or module in finder_modules:
                continue
            # These run once per process, so their execution does not depend on the trace.
            if origin != CodeOrigin.USER and code.co_name in ("<module>", "__annotate__"):
                continue
            if origin != CodeOrigin.FRAMEWORK:
                names.update(code.co_names)
            elif module.partition(".")[0] in sys.stdlib_module_names:
                stdlib_names.update(code.co_names)
            if origin == CodeOrigin.USER:
                unknown_callees |= dict.fromkeys(_list_clock_readers(code))
            if origin == CodeOrigin.USER and id(code) not in graph.code_ids:
                untracked_code.append(code)
            elif origin == CodeOrigin.THIRD_PARTY:
                for source_module, read_names in _iter_untracked_variables(code, module, graph):
                    variables.setdefault(source_module, set()).update(read_names)
        inputs = dict(recording.inputs)
        if {"argv", "orig_argv"} & (names | stdlib_names):
            inputs[COMMAND_LINE] = recording.command_line
        user_code = [
            code
            for code in executed_code
            if id(code) in graph.user_code_ids and bytecode.is_handwritten(code)
        ]
        if may_observe_hash_order(graph, user_code):
            inputs[HASH_SEED] = HASH_SEED.read_digest()
            has_hashed_addresses = recording.hashing_log.may_have_hashed_addresses()
            if has_hashed_addresses or may_observe_address_order(graph, user_code):
                inputs[ADDRESS_ORDER] = ADDRESS_ORDER.read_digest()
        inputs |= {call: call.read_digest() for call in _iter_memoized_inputs(graph, names)}
        reason = recording.uncacheable_reason or _find_uncacheable_reason(
            unknown_callees, has_depends_on
        )
        return cls(inputs, variables, untracked_code, reason)

    def merge(self, other: ReadSet) -> ReadSet:
        modules = self.variables.keys() | other.variables.keys()
        variables = {
            module: {*self.variables.get(module, ()), *other.variables.get(module, ())}
            for module in modules
        }
        return ReadSet(
            self.inputs | other.inputs,
            variables,
            self.untracked_code + other.untracked_code,
            self.uncacheable_reason or other.uncacheable_reason,
        )


def _list_clock_readers(code: types.CodeType) -> list[str]:
    """Return the date parsers that `code` names, if it may pass them "now" or "today"."""
    if {"now", "today"}.isdisjoint(bytecode.analyze_name_usage(code).strings):
        return []
    return [f"datetime.{name}" for name in code.co_names if name in _DATE_PARSER_NAMES]


def _list_callees_needing_monitoring(graph: NamedDependencyGraph) -> dict[str, None]:
    """Return the functions named in `graph` that are safe only if their calls are monitored."""
    callees = [*graph.callees]
    native_names = (name for callee in callees for name in call_allowlist.iter_native_names(callee))
    random_functions = (
        name for name in native_names if name.startswith(("numpy.random.", "_random."))
    )
    path_queries = (f"os.path.{name}" for name in sorted(graph.names & _PATH_QUERY_NAMES))
    return _list_unknown_callees(callees) | dict.fromkeys([*path_queries, *random_functions])


def describe_untracked_code(
    untracked_code: list[types.CodeType], *graphs: DependencyGraph
) -> str | None:
    """Return an uncacheable reason for the first of `untracked_code` that is in no graph."""
    for code in untracked_code:
        if not any(id(code) in graph.code_ids for graph in graphs):
            location = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
            return f"it runs {code.co_qualname} ({location}), which it does not refer to by name"
    return None


def _iter_untracked_variables(
    code: types.CodeType, module: str, graph: DependencyGraph
) -> Iterator[tuple[str, set[str]]]:
    """Yield each module, and the names in it, that the third-party `code` reads outside `graph`.

    The graph follows neither the imports inside a third-party function nor computed names.
    """
    if id(code) not in graph.code_ids:
        yield module, {code.co_qualname.partition(".")[0], *code.co_names}
    if _IMPORT_NAME_OPCODE in code.co_code[::2]:
        package = origins.get_namespace_by_name(module).get("__package__")
        for level, name, members in bytecode.analyze_name_usage(code).imports:
            if package or not level:
                name = importlib.util.resolve_name("." * level + name, package)
                if origins.is_third_party_module(name):
                    yield name, {*members, *code.co_names}


@functools.lru_cache(maxsize=4096)
def _get_file_origin(file: str, module_count: int) -> tuple[str, str]:
    """Return the origin and the module name of `file`. `module_count` invalidates the cache."""
    # Generated code, such as a dataclass's `__init__`, is determined by its class.
    if file.startswith(("<string>", "<generated", "<frozen")):
        return CodeOrigin.FRAMEWORK, ""
    if (module := _index_modules_by_file(module_count).get(file)) is None:
        return CodeOrigin.USER if is_user_file(file) else CodeOrigin.FRAMEWORK, ""
    return origins.get_namespace_origin(origins.get_namespace_by_name(module)), module


@functools.lru_cache(maxsize=1)
def _index_modules_by_file(_module_count: int) -> dict[str, str]:
    files = (
        (origins.get_namespace_by_name(name).get("__file__"), name) for name in list(sys.modules)
    )
    return {file: name for file, name in reversed(list(files)) if type(file) is str}


def _list_unknown_callees(callees: Iterable[Any]) -> dict[str, None]:
    names: list[str] = []
    for callee in callees:
        names += call_allowlist.iter_native_names(callee)
        if type(callee) is types.FunctionType or issubclass(type(callee), type):
            module, origin = origins.get_module_and_origin(callee)
            if origin == CodeOrigin.FRAMEWORK and not module.startswith("cachekit"):
                names.append(f"{module}.{callee.__qualname__}")
    return dict.fromkeys(name for name in names if not call_allowlist.is_allowlisted(name))


def _iter_memoized_inputs(graph: DependencyGraph, names: set[str]) -> Iterator[ExternalInput]:
    """Yield an input for each entry of the third-party `functools.cache` functions in `names`.

    A cache hit runs no code that could be recorded, so the result is validated by calling again.
    """
    for node in graph.nodes:
        function = node.value
        if node.library and type(function) is python_readers.CACHED_FUNCTION_TYPE:
            module = getattr(function, "__module__", "")
            name = getattr(function, "__qualname__", "")
            if (
                name.rpartition(".")[2] in names
                and origins.resolve_qualified_name(module, name) is function
            ):
                for arguments in python_readers.list_cached_arguments(function):
                    yield ExternalInput("remembered answer of", repr((module, name, arguments)))


def _find_uncacheable_reason(unknown_callees: Iterable[str], has_depends_on: bool) -> str | None:
    for name in unknown_callees:
        display_name = call_allowlist.format_function_name(name)
        if not call_allowlist.may_only_read_files(name):
            return f"it calls {display_name}, which may be nondeterministic"
        if not has_depends_on:
            return f"it calls {display_name}, which is native code, and it has no depends_on"
    return None
