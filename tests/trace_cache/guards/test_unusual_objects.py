"""The dependency graph accepts every object that `jax.jit` does, and runs no user code."""

import ctypes
import gc
import itertools
import mmap
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skipping import expect_trace_warning

from cachekit import cached_subfunction

HOOK_CALLS = []


def record_and_raise(*args):
    HOOK_CALLS.append(args[1:])
    raise RuntimeError("The guards must not call this method.")


def make_raising_class(*names, base=object):
    return type("Raising", (base,), dict.fromkeys(names, record_and_raise))


def make_deleted_array():
    array = jnp.ones(3)
    array.delete()
    return array


def make_closed_mmap():
    mapping = mmap.mmap(-1, 1)
    mapping.close()
    return mapping


OBJECTS = {
    "attributes": lambda: make_raising_class("__getattribute__", "__getattr__", "__dir__")(),
    "comparisons": lambda: make_raising_class(
        "__eq__", "__hash__", "__bool__", "__repr__", "__len__"
    )(),
    "pickling": lambda: make_raising_class("__reduce_ex__", "__reduce__", "__getstate__")(),
    "dict": lambda: make_raising_class("items", "keys", "__iter__", "__len__", base=dict)(a=1),
    "list": lambda: make_raising_class("__iter__", "__len__", "__getitem__", base=list)([1]),
    "module": lambda: make_raising_class("__getattr__", base=types.ModuleType)("lazy"),
    "false class": lambda: type("Proxy", (), {"__class__": property(record_and_raise)})(),
    "false dictionary": lambda: type("Proxy", (), {"__dict__": property(record_and_raise)})(),
    "unhashable class": lambda: type("Meta", (type,), {"__hash__": None})("Odd", (), {})(),
    "dead proxy": lambda: weakref.proxy(type("Gone", (), {})()),
    "odd keys": lambda: {float("nan"): 1, (): 2, None: 3, "\ud800": 10**5000},
    "odd names": lambda: type("Odd", (), {"__module__": None, "\udc80": 1})(),
    "records": lambda: np.zeros(2, [("a", object), ("b", "M8[s]")]),
    "strings": lambda: np.array(["a" * 5000], np.dtypes.StringDType()),
    "broadcast": lambda: np.broadcast_to(np.zeros(1), (1 << 20, 1 << 20)),
    "empty": lambda: np.zeros((0, 3)),
    "dates": lambda: np.zeros(2000, "M8[s]"),
    "deleted array": make_deleted_array,
    "closed map": make_closed_mmap,
    "pointer": lambda: ctypes.pointer(ctypes.c_int()),
    "iterator": itertools.count,
    "empty cell": types.CellType,
}
UNREADABLE = {
    *("false dictionary", "unhashable class", "dead proxy", "broadcast", "deleted array"),
    *("closed map", "pointer", "iterator"),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_closure_over_unusual_object_is_correct_and_calls_no_hook(name):
    captured = OBJECTS[name]()
    gc.collect(0)
    HOOK_CALLS.clear()
    cached = cached_subfunction(lambda x: x + (captured is not None), trace="cached")
    with expect_trace_warning(name in UNREADABLE):
        assert cached(1.0) == cached(1.0) == jax.jit(lambda x: cached(x))(1.0) == 2
    assert not HOOK_CALLS
