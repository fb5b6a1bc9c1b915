"""The functions that a stored trace may call although the fingerprint does not cover their code.

User and third-party Python code is fingerprinted. The results of JAX and NumPy depend only on their
arguments and settings. Any other native or standard library function must be listed here. A listed
function is pure, or only produces output, or has its reads captured by a `Recording`. A trace that
calls any other function is not reused.
"""

import builtins
import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from cachekit._trace_cache.guards.address_order import HASHING_BUILTINS
from cachekit._trace_cache.guards.object_state import get_qualname

# Each name is also a prefix: it matches all names that continue with a dot.
_PURE_FUNCTIONS = """
    abc array ast base64 binascii bisect builtins cmath codecs collections configparser contextlib
    contextvars copy copyreg csv dataclasses datetime decimal difflib dis encodings enum fnmatch
    fractions functools graphlib gzip hashlib heapq itertools json keyword math numbers operator
    pickle pprint random re reprlib shlex stat statistics string struct textwrap tomllib types
    typing unicodedata urllib.parse weakref xml zipfile zlib blake2 sha2 sre elementtree pyexpat
    collections_abc weakrefset py_abc strptime annotationlib compression bz2 lzma zstd hmac
    md5 sha1 sha3
    inspect.signature inspect.Signature inspect.Parameter inspect.BoundArguments inspect.unwrap
    inspect.getfullargspec inspect.getattr_static inspect.getmembers inspect.getmro inspect.getdoc
    inspect.getmodule inspect.currentframe inspect.cleandoc inspect.isabstract inspect.isbuiltin
    inspect.isclass inspect.iscoroutinefunction inspect.isfunction inspect.isgeneratorfunction
    inspect.ismethod inspect.ismodule inspect.isroutine inspect.isdatadescriptor inspect.ispackage
    sys._getframe sys._getframemodulename sys.getdefaultencoding sys.getfilesystemencoding
    sys.exc_info sys.intern threading.RLock threading._RLock gc.collect
    thread.RLock thread.lock thread.allocate_lock thread._local thread.get_ident
    jax jaxlib ml_dtypes numpy scipy pandas optree markupsafe yaml msgpack pybind11_builtins
    mujoco._enums mujoco._structs mujoco._functions.mj_name2id mujoco._functions.mj_id2name
"""
_OUTPUT_ONLY_FUNCTIONS = """
    logging warnings py_warnings traceback inspect.stack sys.audit time.sleep
    posix.close posix.fsync posix.mkdir posix.write
"""
_RECORDED_FUNCTIONS = """
    argparse genericpath glob io pathlib posixpath
    importlib._bootstrap importlib.import_module os._check_bytes os.fdopen os.getenvb
    os._Environ os._create_environ_mapping os._fscodec os._fspath os.getenv os.makedirs os.walk
    posix._path_normpath posix._path_splitroot_ex posix.fspath posix.listdir posix.open
    posix.scandir posix.ScandirIterator posix.DirEntry.is_dir posix.DirEntry.is_file
    posix.DirEntry.is_symlink posix.DirEntry.is_junction
"""
_ALLOWED_PREFIXES = frozenset(
    (_PURE_FUNCTIONS + _OUTPUT_ONLY_FUNCTIONS + _RECORDED_FUNCTIONS).split()
)
# These match an allowed prefix, but read the clock, user input, a file or module variables.
_DENIED_NAMES = frozenset(
    {"now", "today", "utcnow", "astimezone", "fromtimestamp", "timestamp", "input", "breakpoint"}
    | {"get_type_hints", "evaluate", "evaluate_forward_ref"}
    | {"from_xml_path", "from_xml_string", "from_binary_path"}
)
_NATIVE_METHOD_TYPES = (
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType),
    staticmethod,
)
# Substitutes for the method name in the result of `get_callee_identity`.
_CONSTRUCTOR = "<constructor>"
_INSTANCE_CALL = "<instance>"
HIGHER_ORDER_FUNCTIONS = {
    *("builtins.map", "builtins.filter", "builtins.iter", "collections.defaultdict"),
    *("_functools.reduce", "itertools.starmap", "_operator.call"),
}
# Functions with output side effects, which no guard can detect.
_OUTPUT_FUNCTION_PATTERN = re.compile(
    r"builtins\.print|_?io\.\w+\.(write|writelines|truncate)|posix\.(write|mkdir)"
)
# Equinox tags each jitted call with random bytes, which only its error messages use.
ALLOWED_CALLER_CALLEE_PAIRS = {("equinox._jit", "posix.urandom")}
# `depends_on` can declare the files that these packages, or any third-party native code, read.
_FILE_READING_PACKAGES = "sqlite3", "ctypes", "mmap"


@functools.lru_cache(maxsize=8192)
def is_allowlisted(name: str) -> bool:
    components = name.lstrip("_").split(".")  # `_operator` is the native part of `operator`.
    prefixes = (".".join(components[: i + 1]) for i in range(len(components)))
    return components[-1] not in _DENIED_NAMES and not _ALLOWED_PREFIXES.isdisjoint(prefixes)


def writes_output(name: str) -> bool:
    return bool(_OUTPUT_FUNCTION_PATTERN.fullmatch(name))


def may_only_read_files(name: str) -> bool:
    """Return whether `depends_on` can declare everything that the function `name` reads."""
    package = name.lstrip("_").partition(".")[0]
    return package in _FILE_READING_PACKAGES or package not in sys.stdlib_module_names


def format_function_name(name: str) -> str:
    return name.replace("posix.", "os.").lstrip("_")


def get_callee_identity(callee: Any) -> tuple[type | None, str]:
    """Return the class and method name that a call of `callee` runs, or `None` and a full name.

    The result references no instance, so it can be retained as a key for all callees that run the
    same code.
    """
    while True:
        cls = type(callee)
        if issubclass(cls, types.BuiltinFunctionType):  # Some native methods use a subclass.
            receiver = callee.__self__
            if callee.__module__ or receiver is None:
                return None, f"{callee.__module__ or 'builtins'}.{callee.__name__}"
            owner = receiver if issubclass(type(receiver), type) else type(receiver)
            return owner, callee.__name__
        if cls is functools.partial:
            callee = callee.func
        elif cls is types.MethodType or cls is staticmethod or cls.__name__ == "instancemethod":
            callee = callee.__func__
        else:
            break
    if issubclass(cls, type):
        return callee, _CONSTRUCTOR
    if cls.__module__ == "builtins" and hasattr(cls, "__objclass__"):
        return callee.__objclass__, callee.__name__
    if "cython_function" in cls.__name__ or cls.__module__ == "nanobind":
        return None, f"{callee.__module__}.{callee.__qualname__}"
    return cls, _INSTANCE_CALL


def iter_native_names(callee: object) -> Iterator[str]:
    """Yield the full name of each native function that a call of `callee` enters directly."""
    owner, name = get_callee_identity(callee)
    if owner is None:
        yield name
    elif name == _CONSTRUCTOR:
        for method in ("__new__", "__init__"):
            base = next(cls for cls in owner.__mro__ if method in vars(cls))
            implementation = vars(base)[method]
            if type(getattr(implementation, "__func__", implementation)) is not types.FunctionType:
                yield f"{base.__module__}.{get_qualname(base)}"
    elif name != _INSTANCE_CALL:  # A method belongs to the class that defines it.
        bases = *owner.__mro__, *type(owner).__mro__
        base = next(
            (cls for cls in bases if type(vars(cls).get(name)) in _NATIVE_METHOD_TYPES), owner
        )
        yield f"{base.__module__}.{get_qualname(base)}.{name}"
    elif owner is not types.FunctionType:
        base = next((cls for cls in owner.__mro__ if "__call__" in vars(cls)), object)
        if type(vars(base).get("__call__")) is types.WrapperDescriptorType:
            yield f"{base.__module__}.{get_qualname(base)}"


COMMON_CALLABLE_TYPES = type, types.BuiltinFunctionType, types.MethodDescriptorType
"""The callable types whose instances are hashed without running Python code."""
ALLOWED_BUILTINS = frozenset(
    member
    for owner in (builtins, dict, frozendict, list, object, set, str, tuple)
    for member in vars(owner).values()
    if type(member) in COMMON_CALLABLE_TYPES
    and member not in HASHING_BUILTINS
    and all(
        is_allowlisted(name) and name not in HIGHER_ORDER_FUNCTIONS and not writes_output(name)
        for name in iter_native_names(member)
    )
)
"""The built-in functions and methods that need no check. This is the fast path for most calls."""
