"""Records what a trace actually does: its reads outside the Python heap, and the code it runs.

Python's audit events report access to files, directories, sockets and processes from any caller.
Reads that raise no audit event are detected as calls through execution_monitor.py, as is each call
of a function that is not in call_allowlist.py. Nothing in the standard library is patched.
"""

import contextlib
import functools
import logging
import os
import random
import re
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np

from cachekit import _jax
from cachekit._code_origin import CodeOrigin, is_user_file
from cachekit._trace_cache.guards import call_allowlist, execution_monitor, origins
from cachekit._trace_cache.guards.address_order import HASHING_BUILTINS, HashingLog
from cachekit._trace_cache.guards.external_inputs import (
    COMMAND_LINE,
    GLOBAL_SETTING_INPUTS,
    NOT_REPEATABLE,
    ExternalInput,
)

# These modules read inputs for their own use, and the values do not reach the trace.
_INFRASTRUCTURE_MODULE_PREFIXES = (
    *("linecache.", "logging.", "warnings.", "_py_warnings."),
    *("inspect.", "traceback.", "jax._src.traceback_util.", "jax._src.source_info_util."),
    *("jax._src.compiler.", "jax._src.xla_bridge."),
    *("cachekit._cache.storage.", "cachekit._progress."),
    # These call into import finders, which may be third-party code.
    *("cachekit._runtime.cpu.library.", "cachekit._cache.keys.machine."),
)
# A frame in one of these modules means that a subfunction call is being transformed.
_TRANSFORM_MODULE_PREFIXES = ("cachekit._primitive.",)
_IMPORT_MODULE_PREFIXES = "importlib._bootstrap.", "_frozen_importlib."
_UNCACHEABLE_AUDIT_EVENTS = {
    **dict.fromkeys(
        ("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo"), "uses a socket"
    ),
    **dict.fromkeys(("socket.gethostname", "socket.gethostbyname"), "looks up a host"),
    "http.client.send": "uses a socket",  # The connection may predate the trace.
    **dict.fromkeys(
        ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"), "starts a process"
    ),
    "builtins.input": "asks for input",
    "os.chdir": "changes the working directory",
}
_AUDIT_EVENTS = frozenset({"open", "os.listdir", "os.scandir", *_UNCACHEABLE_AUDIT_EVENTS})
# Native calls from these modules are monitored, like those from third-party code.
_PATH_MODULES = {"genericpath", "glob", "os", "pathlib", "posixpath"}
_MONITORED_FRAMEWORK_PACKAGES = {"pandas", "scipy", *_PATH_MODULES}
_EXISTENCE_CHECK_PATTERN = re.compile(
    r"l?exists|is_?[a-z]+|_?(join)?realpath|resolve|select_exists"
)
_STAT_FUNCTIONS = {"posix.stat", "posix.lstat", "posix.readlink", "posix.getcwd", "posix.getcwdb"}
_STAT_WRAPPERS = {"stat", "lstat", "_stat"}
_NO_ARGUMENT = sys.monitoring.MISSING
_Environ: Any = type(os.environ)
# A call of one of these functions is a read of the given kind.
_READ_FUNCTIONS_BY_KIND: dict[str, list[Any]] = {
    "environment variable": [_Environ.__getitem__],
    "environment": [_Environ.__iter__, _Environ.__len__, _Environ.__repr__],
    "presence of the module": [sys.modules["_frozen_importlib"]._find_and_load],
    # NumPy calls these to seed a generator that is created without a seed.
    "seed": [getattr(random.SystemRandom, name) for name in ("getrandbits", "random", "randbytes")],
    "seed unless given": [random.Random.seed],
}
_READ_KIND_BY_CODE_ID = {
    id(function.__code__): kind
    for kind, functions in _READ_FUNCTIONS_BY_KIND.items()
    for function in functions
}


@dataclass(eq=False)
class Recording:
    """The reads, calls and side effects of one thread while a trace runs."""

    thread_id: int = field(default_factory=threading.get_ident)
    inputs: dict[ExternalInput, str] = field(default_factory=dict)
    """The digest of each input at its first read."""
    command_line: str = ""
    """The digest of `sys.argv` at the start of the recording."""
    executed_code: dict[int, CodeType] = field(default_factory=dict)
    """The code objects that have run, by id."""
    is_monitored: bool = False
    """Whether `executed_code` and `unknown_callees` are complete."""
    unknown_callees: dict[str, None] = field(default_factory=dict)
    """The names of the called functions that are not on the allowlist."""
    hashing_log: HashingLog = field(default_factory=HashingLog)
    variables: dict[str, set[str]] = field(default_factory=dict)
    """By module, the third-party variables that a nested subfunction read outside its graph."""
    preloaded_modules: frozenset[str] = frozenset()
    """The modules that were imported before the recording started."""
    dependencies: list[tuple[str, object]] = field(default_factory=list)
    """The name of each called subfunction, paired with each item of its `depends_on`."""
    uncacheable_reason: str | None = None
    """Why a second trace could differ even if all dependencies are unchanged."""
    output_effect: str | None = None
    """A description of the last write to a stream, a file or a logger, or `None`."""

    def should_monitor_calls(self, frame: FrameType) -> bool:
        return _is_monitored_frame(frame)

    def on_code_start(self, frame: FrameType) -> bool:
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        self.executed_code[id(code)] = code
        if code is logging.Logger.handle.__code__:
            logger_name = frame.f_locals["record"].name
            if logger_name.partition(".")[0] not in ("cachekit", "jax"):
                self.output_effect = f"writes to the logger {logger_name!r}"
            return True
        if kind := _READ_KIND_BY_CODE_ID.get(id(code)):
            self._record_read_call(kind, frame)
            return True
        if module.partition(".")[0] not in sys.stdlib_module_names or is_user_file(
            code.co_filename
        ):
            return False
        name = f"{module}.{code.co_qualname}"
        if call_allowlist.is_allowlisted(name):
            return False
        caller = frame.f_back
        if caller and _is_monitored_frame(caller) and _is_called_by_traced_code(caller):
            self.unknown_callees[name] = None
        return True

    def on_native_call(self, frame: FrameType, callee: object, first_argument: object) -> bool:
        if type(callee) in call_allowlist.COMMON_CALLABLE_TYPES and callee in HASHING_BUILTINS:
            # The result of `__hash__` only orders sets, whose items are checked.
            is_relevant = frame.f_code.co_name != "__hash__" and first_argument is not _NO_ARGUMENT
            if is_relevant and _is_user_frame(frame):
                self.hashing_log.record_call(callee, first_argument)
            return True
        # Higher-order functions such as `map` call their first argument without a call event.
        names = [*call_allowlist.iter_native_names(callee)]
        is_higher_order = not call_allowlist.HIGHER_ORDER_FUNCTIONS.isdisjoint(names)
        if is_higher_order and callable(first_argument):
            names += call_allowlist.iter_native_names(first_argument)
        for name in filter(call_allowlist.writes_output, names):
            self.output_effect = f"calls {call_allowlist.format_function_name(name)}"
        module = frame.f_globals.get("__name__")
        unknown_names = [
            name
            for name in names
            if not call_allowlist.is_allowlisted(name)
            and (module, name) not in call_allowlist.ALLOWED_CALLER_CALLEE_PAIRS
        ]
        if unknown_names and _is_called_by_traced_code(frame):
            for name in unknown_names:
                if (
                    name not in _STAT_FUNCTIONS
                    or is_higher_order
                    or not self._record_stat_call(name, frame, first_argument)
                ):
                    self.unknown_callees[name] = None
        return is_higher_order or not all(map(call_allowlist.is_allowlisted, names))

    def on_set_display(self, frame: FrameType, value: object) -> None:
        if _is_user_frame(frame):
            self.hashing_log.record_items(value)

    def _record_read_call(self, kind: str, frame: FrameType) -> None:
        if kind == "environment variable":
            # cachekit's variables count too, since they determine how a nested subfunction is
            # traced.
            if isinstance(name := frame.f_locals["key"], str | bytes):
                _record_input([self], kind, name)
        elif kind == "presence of the module":
            name = frame.f_locals["name"]
            callers = (
                caller
                for caller in _iter_stack_frames(frame)
                if "importlib" not in caller.f_code.co_filename
            )
            if "." not in name and _is_called_by_traced_code(next(callers)):
                _record_input([self], kind, name)
        elif _is_called_by_traced_code(frame.f_back):
            if kind == "environment":
                _record_input([self], kind)
            elif kind == "seed" or frame.f_locals["a"] is None:
                _set_uncacheable_reason([self], "draws an unseeded number")

    def _record_stat_call(self, name: str, frame: FrameType, path: object) -> bool:
        """Record a call of `name`, one of `_STAT_FUNCTIONS`. Return whether that succeeded.

        Most callers only check that `path` exists. Its size and timestamps are an input only if the
        caller may read them.
        """
        if "getcwd" in name:
            _record_input([self], "working directory")
            return True
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        callers = _iter_stack_frames(frame)
        caller = next(outer for outer in callers if outer.f_code.co_name not in _STAT_WRAPPERS)
        is_existence_check = _is_path_module_frame(caller) and _EXISTENCE_CHECK_PATTERN.fullmatch(
            caller.f_code.co_name
        )
        kind = "presence of" if is_existence_check or "link" in name else "size or time of"
        _record_input([self], kind, path)
        return True


def _is_user_frame(frame: FrameType) -> bool:
    return origins.get_namespace_origin(frame.f_globals) == CodeOrigin.USER


def _is_path_module_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PATH_MODULES


def _is_monitored_frame(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return (
        package in _MONITORED_FRAMEWORK_PACKAGES
        or origins.get_namespace_origin(frame.f_globals) != CodeOrigin.FRAMEWORK
    )


_lock = threading.Lock()
_active_recordings: list[Recording] = []
_deferred_recordings: weakref.WeakKeyDictionary[Recording, set[int]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def record_reads() -> Iterator[Recording]:
    """Yield a `Recording` of what this thread reads in the block."""
    recording = Recording(
        inputs={setting: setting.read_digest() for setting in GLOBAL_SETTING_INPUTS},
        command_line=COMMAND_LINE.read_digest(),
        preloaded_modules=frozenset(sys.modules),
    )
    rng_state = _get_global_rng_state()
    with _lock:
        _add_audit_hook()
        _active_recordings.append(recording)
    try:
        with execution_monitor.monitor_execution(recording) as recording.is_monitored:
            yield recording
    finally:
        with _lock:
            _active_recordings.remove(recording)
    if rng_state != _get_global_rng_state():
        recording.uncacheable_reason = (
            recording.uncacheable_reason or "it draws from a global random number generator"
        )


def record_deferred_reads(code_ids: set[int]) -> Recording:
    """Return a `Recording` of what the code in `code_ids` reads under later transformations.

    A custom derivative rule runs at that time, and JAX caches its result with the trace. Recording
    continues for as long as the returned `Recording` is referenced.
    """
    recording = Recording()
    with _lock:
        _deferred_recordings[recording] = code_ids
    return recording


def record_dependencies(name: str, depends_on: Iterable[object]) -> None:
    """Add the `depends_on` of the subfunction `name` to the recordings of this thread."""
    for recording in _list_thread_recordings():
        recording.dependencies += ((name, value) for value in depends_on)


def mark_uncacheable(action: str) -> None:
    """Mark the traces of this thread as uncacheable, with the reason "it {action}"."""
    _set_uncacheable_reason(_list_thread_recordings(), action)


def record_trace_reuse(
    inputs: Mapping[ExternalInput, str], variables: Mapping[str, Iterable[str]]
) -> None:
    """Add the `inputs` and `variables` of a reused trace to the recordings of this thread."""
    for recording in _list_thread_recordings():
        recording.inputs = {**inputs, **recording.inputs}
        for module, names in variables.items():
            recording.variables.setdefault(module, set()).update(names)


def get_innermost_recording() -> Recording:
    """Return the recording that this thread has started last."""
    return _list_thread_recordings()[-1]


def _list_thread_recordings() -> list[Recording]:
    return [
        recording
        for recording in _active_recordings[:]
        if recording.thread_id == threading.get_ident()
    ]


def _get_global_rng_state() -> object:
    numpy_state: Any = np.random.get_state(legacy=False)
    bit_generator_state = {
        name: np.asarray(value).tolist() for name, value in numpy_state.pop("state").items()
    }
    return random.getstate(), numpy_state, bit_generator_state


def _iter_stack_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _list_affected_recordings(
    frame: FrameType | None, is_open_event: bool = False
) -> list[Recording]:
    """Return the recordings of the traces on whose behalf `frame` runs."""
    recordings = _list_thread_recordings()
    may_be_deferred = _deferred_recordings and not _jax.is_eager()
    # `inspect.stack()` stats the file of every module, so this rejection must be fast.
    if not (recordings or may_be_deferred) or not _is_called_by_traced_code(frame, is_open_event):
        return []
    if may_be_deferred and (running_code_ids := _get_code_ids_under_transform(frame)):
        for reference in _deferred_recordings.keyrefs():
            recording = reference()
            if recording is None:
                continue
            if not running_code_ids.isdisjoint(_deferred_recordings.get(recording, ())):
                recordings.append(recording)
    return recordings


def _get_code_ids_under_transform(frame: FrameType | None) -> set[int]:
    """Return the ids of the code on the stack between `frame` and a rule of the call primitive.

    Return an empty set if no such rule is on the stack.
    """
    code_ids: set[int] = set()
    for caller in _iter_stack_frames(frame):
        if str(caller.f_globals.get("__name__")).startswith(_TRANSFORM_MODULE_PREFIXES):
            return code_ids
        code_ids.add(id(caller.f_code))
    return set()


def _is_called_by_traced_code(frame: FrameType | None, is_open_event: bool = False) -> bool:
    """Return whether `frame` runs for user or third-party code, not imports, logs or cachekit."""
    has_third_party_frame = False
    for caller in _iter_stack_frames(frame):
        module = f"{caller.f_globals.get('__name__')}."
        # Third-party code may read its configuration files while it is imported.
        if module.startswith(_IMPORT_MODULE_PREFIXES):
            return has_third_party_frame and is_open_event
        if module.startswith(_INFRASTRUCTURE_MODULE_PREFIXES):
            return False
        if module.startswith("cachekit."):
            return has_third_party_frame
        if (origin := origins.get_namespace_origin(caller.f_globals)) == CodeOrigin.USER:
            return True
        has_third_party_frame |= origin == CodeOrigin.THIRD_PARTY
    return has_third_party_frame


def _record_input(recordings: list[Recording], kind: str, name: Any = "") -> None:
    # An integer is a file descriptor. If the trace opened the file, it is already recorded.
    if isinstance(name, int):
        return
    external_input = ExternalInput(kind, os.fsdecode(name))
    if recordings := [
        recording for recording in recordings if external_input not in recording.inputs
    ]:
        digest = external_input.read_digest()
        for recording in recordings:
            recording.inputs[external_input] = digest
        if digest == NOT_REPEATABLE:
            _set_uncacheable_reason(
                recordings, f"reads {external_input.name}, which is not a regular file"
            )


def _set_uncacheable_reason(recordings: list[Recording], action: str) -> None:
    for recording in recordings:
        recording.uncacheable_reason = recording.uncacheable_reason or f"it {action}"


def _on_audit_event(
    event: str, arguments: tuple[Any, ...], events: frozenset[str] = _AUDIT_EVENTS
) -> None:
    """Record the file access or uncacheable operation that `event` reports.

    Python calls this hook for every `id()` in the process, so it must return quickly. It also runs
    while modules are torn down, so `events` is bound as a default and not read as a global.
    """
    if event not in events or not (_active_recordings or _deferred_recordings):
        return
    if not (recordings := _list_affected_recordings(sys._getframe().f_back, event == "open")):
        return
    if event in _UNCACHEABLE_AUDIT_EVENTS:
        _set_uncacheable_reason(recordings, _UNCACHEABLE_AUDIT_EVENTS[event])
    elif event != "open":
        _record_input(recordings, "directory", "." if arguments[0] is None else arguments[0])
    elif arguments[2] & os.O_ACCMODE != os.O_WRONLY and not arguments[2] & os.O_TRUNC:
        _record_input(recordings, "file", arguments[0])
    if event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY:
        for recording in recordings:
            recording.output_effect = f"writes to {arguments[0]}"


@functools.cache
def _add_audit_hook() -> None:
    """Add the hook once, since Python cannot remove it."""
    sys.addaudithook(_on_audit_event)
