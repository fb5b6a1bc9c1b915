"""Generates the source of random object graphs, with a function that sums their numbers."""

import sys
import types

from hypothesis import strategies as st

_PRELUDE = """
import collections, contextvars, dataclasses, enum, functools, threading, types
import numpy as np

def instantiate_subclass(base, *args, **attributes):
    return type("Subclass", (base,), attributes)(*args)

def set_payload(container, value):
    container.payload = value
    return container

def make_closure(value):
    def get(): return value
    return get

def make_variable(value):
    (container := contextvars.ContextVar("payload")).set(value)
    return container

class Slots: __slots__ = ("payload",)
class MoreSlots(Slots): __slots__ = ("other",)
class Property:
    def __init__(self, value): self._value = value
    payload = property(lambda self: self._value, lambda self, value: setattr(self, "_value", value))
class Forwarder:
    def __init__(self, value): self.values = {"payload": value}
    def __getattr__(self, name): return self.values[name]
"""

_ATTRIBUTE = "{0}.payload", "{0}.payload = {1}"
_ITEM = "{0}[0]", "{0}[0] = {1}"
# Templates that create a container of a value, read the value, and replace it in place.
CONTAINERS = {
    "list": ("[{0}, None]", *_ITEM),
    "dict": ("{{0: {0}, 'other': 1}}", *_ITEM),
    "deque": ("collections.deque([{0}])", *_ITEM),
    "defaultdict": ("collections.defaultdict(list, {{0: {0}}})", *_ITEM),
    "UserDict": ("collections.UserDict({{0: {0}}})", *_ITEM),
    "list subclass": ("instantiate_subclass(list, [{0}])", *_ITEM),
    "dict subclass": ("instantiate_subclass(dict, {{0: {0}}})", *_ITEM),
    "tuple": ("({0}, 1)", "{0}[0]", None),
    "namedtuple": ("collections.namedtuple('Pair', 'payload')({0})", "{0}.payload", None),
    "namespace": ("types.SimpleNamespace(payload={0})", *_ATTRIBUTE),
    "dataclass": ("dataclasses.make_dataclass('Data', ['payload'])({0})", *_ATTRIBUTE),
    "slot": ("set_payload(MoreSlots(), {0})", *_ATTRIBUTE),
    "property": ("Property({0})", *_ATTRIBUTE),
    "__getattr__": ("Forwarder({0})", "{0}.payload", "{0}.values['payload'] = {1}"),
    "class": ("type('Class', (), {{'payload': [{0}]}})", "{0}.payload[0]", "{0}.payload = [{1}]"),
    "class default": (
        "instantiate_subclass(object, payload=[{0}])",
        "{0}.payload[0]",
        "{0}.payload = [{1}]",
    ),
    "closure": ("make_closure({0})", "{0}()", "{0}.__closure__[0].cell_contents = {1}"),
    "default": ("(lambda value={0}: value)", "{0}()", "{0}.__defaults__ = ({1},)"),
    "method": ("{{0: {0}}}.get", "{0}(0)", "{0}.__self__[0] = {1}"),
    "partial": ("functools.partial(dict, k={0})", "{0}()['k']", "{0}.keywords['k'] = {1}"),
    "context variable": ("make_variable({0})", "{0}.get()", "{0}.set({1})"),
    **{
        f"attribute of {container}": (f"set_payload({container}, {{0}})", *_ATTRIBUTE)
        for container in [
            *(
                f"instantiate_subclass({base})"
                for base in ("int", "str", "tuple", "set", "ValueError")
            ),
            *("make_closure(0)", "threading.local()", "enum.Enum('Kind', 'ONE').ONE"),
            "np.zeros(1).view(type('Signal', (np.ndarray,), dict()))",
        ]
    },
}
# Templates that create a number, read it, and change it in place.
NUMBERS = [
    ("{0}", "{0}", None),
    ("np.float32({0})", "{0}", None),
    ("'{0}'", "int({0})", None),
    ("instantiate_subclass(float, {0})", "float({0})", None),
    ("np.full(2000, {0}, np.int32)", "{0}[-1]", "{0}[-1] = {1}"),
    ("{{{0}}}", "max({0})", "{0}.add({1})"),
]


@st.composite
def draw_graph(draw):
    """Return the source of `f`, and a statement that increases `f(1.0)` by one."""
    lines = []
    paths = []
    for _ in range(draw(st.integers(1, 3))):
        make, read, write = draw(st.sampled_from(NUMBERS))
        containers = draw(st.lists(st.sampled_from(sorted(CONTAINERS)), max_size=5))
        old_value = make.format(1)
        new_value = make.format(2)
        path = f"root{len(paths)}"
        changes = [(path, None)]
        for container in containers:
            changes.append((path, container))
            path = CONTAINERS[container][1].format(path)
        statements = [write.format(path, 2)] if write else []
        for target, container in reversed(changes):  # From the number outwards.
            if container is None:
                statements.append(f"{target} = {new_value}")
                break
            wrap, _, replace = CONTAINERS[container]
            if replace:
                statements.append(replace.format(target, new_value))
            old_value = wrap.format(old_value)
            new_value = wrap.format(new_value)
        lines.append(f"root{len(paths)} = {old_value}")
        paths.append((read.format(path), statements))
    if draw(st.booleans()):  # A cycle, and objects that can be reached in two ways.
        lines.append(f"cycle = [{', '.join(f'root{i}' for i in range(len(paths)))}]")
        lines.append("cycle.append(cycle)")
        paths.append(("0 * len(cycle)", []))
    lines.append(f"def f(x): return x * float({' + '.join(read for read, _ in paths)})")
    change = draw(
        st.sampled_from([statement for _, statements in paths for statement in statements])
    )
    return "\n".join(lines), change


def execute_source(source):
    """Run `source` in a new module, and return the variables of that module."""
    module = sys.modules["graph"] = types.ModuleType("graph")
    exec(_PRELUDE + source, vars(module))
    return vars(module)
