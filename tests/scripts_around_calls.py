"""Generates random Python code around a call, and describes all the state that results.

A plan is plain data, so it can be sent to another process. Its integers are indices into the values
that exist at each step.
"""

import collections
import dataclasses
import enum
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import cachekit

Part = enum.Enum("Part", "LEG ARM HEAD")
Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_pytree_node_class
class LossyPytree:
    """A pytree whose flattening omits `note` and any attribute that is added later."""

    def __init__(self, value):
        self.value = value
        self.note = None

    def tree_flatten(self):
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Record:
    second: object
    first: object


class Plain:
    def __init__(self, first, second):
        self.first = first
        self.second = second


def make_lossy_pytree(value, note):
    tree = LossyPytree(value)
    tree.note = note
    return tree


PYTREE_FACTORIES = {
    "dict": lambda a, b: {"z": a, "a": b},
    "sorted dict": lambda a, b: {"a": a, "z": b},
    "unsortable dict": lambda a, b: {Part.HEAD: a, Part.LEG: b, 3: None},
    "ordered dict": lambda a, b: collections.OrderedDict(z=a, a=b),
    "default dict": lambda a, b: collections.defaultdict(list, z=a, a=b),
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b, jnp.float32(7)),
    "named tuple": Pair,
    "lossy pytree": make_lossy_pytree,
    "dataclass": Record,
}
NON_PYTREE_FACTORIES = {"plain": Plain, "deque": lambda a, b: collections.deque([a, b], 4)}
FACTORIES = PYTREE_FACTORIES | NON_PYTREE_FACTORIES
LEAK_TARGETS = ["list", "attribute", "deep"]

indices = st.integers(0, 30)
factory_names = st.sampled_from([*PYTREE_FACTORIES, *PYTREE_FACTORIES, *NON_PYTREE_FACTORIES])
new_statements = st.tuples(st.just("new"), factory_names, indices, indices)
set_statements = st.tuples(
    st.just("set"), indices, st.sampled_from(["a", "m", "note", "value"]), indices
)
statements = st.sampled_from(
    [
        *[new_statements, set_statements] * 4,
        st.tuples(st.just("delete"), indices),
        st.tuples(st.just("leak"), st.sampled_from(LEAK_TARGETS), indices),
        st.tuples(st.just("count")),
        st.tuples(st.just("add in place")),
        st.tuples(st.just("branch")),
    ]
).flatmap(lambda statement: statement)
plans = st.fixed_dictionaries(
    {
        "objects": st.lists(st.tuples(factory_names, indices, indices), min_size=1, max_size=5),
        "args": st.lists(indices, min_size=1, max_size=2),
        "kwargs": st.lists(st.tuples(st.sampled_from("zya"), indices), max_size=2),
        "body": st.lists(statements, max_size=5),
        "result": indices,
    }
)


def select_value(values, index):
    """Index from the end, so the small integers that Hypothesis favours select recent values."""
    return values[-1 - index % len(values)]


def list_children(value):
    """Return the key and the value of each child of `value`, or `None` if it is a leaf."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(value))
    has_attributes = isinstance(value, LossyPytree | Record | Plain | types.SimpleNamespace)
    return list(vars(value).items()) if has_attributes else None


def describe_graph(root, is_exact):
    """Return the structure of `root` as tokens, with order and aliasing, its numbers and
    containers.

    A decorated function receives numbers and NumPy arrays as JAX arrays, so they are distinguished
    only if `is_exact`.
    """
    tokens = []
    numbers = []
    seen = {}

    def visit(value):
        is_container = list_children(value) is not None
        if id(value) in seen:
            return tokens.append(f"again {list(seen).index(id(value))}")
        if is_container or (is_exact and isinstance(value, np.ndarray)):
            seen[id(value)] = value
        if is_container:
            tokens.append(f"{type(value).__name__} of {len(list_children(value))}")
            for key, child in list_children(value):
                tokens.append(repr(key))
                visit(child)
        elif isinstance(value, jax.Array) or (
            not is_exact and np.asarray(value).dtype.kind in "if"
        ):
            tokens.append("array")
            numbers.append(jnp.float32(value))
        else:
            tokens.append(repr(value))

    visit(root)
    return tokens, numbers, [value for value in seen.values() if list_children(value) is not None]


def store_value(target, key, value):
    if isinstance(target, dict):
        target[key] = value
    elif isinstance(target, list | collections.deque):
        if key == "a" or not target:
            target.append(value)
        else:
            target[0] = value
    elif list_children(target) is not None and not isinstance(target, tuple):
        setattr(target, key, value)


def delete_first_item(target):
    if isinstance(target, dict) and target:
        del target[next(iter(target))]
    elif isinstance(target, list) and target:
        del target[0]


def make_function(plan, global_state, is_exact):
    def function(*args, **kwargs):
        tokens, numbers, containers = describe_graph([args, kwargs], is_exact)
        # `total` depends on every order, alias and attribute that the function can observe.
        total = jnp.float32(sum(i * sum(token.encode()) for i, token in enumerate(tokens)) % 101)
        total += sum((i + 1) * number for i, number in enumerate(numbers))
        containers = containers[1:]
        values = [np.float32(1.5), "text", 3, *containers, total]
        for operation, *operands in plan["body"]:
            if operation == "new":
                values.append(
                    FACTORIES[operands[0]](*(select_value(values, index) for index in operands[1:]))
                )
            elif operation == "set":
                store_value(
                    select_value(containers, operands[0]),
                    operands[1],
                    select_value(values, operands[2]),
                )
            elif operation == "delete":
                delete_first_item(select_value(containers, operands[0]))
            elif operation == "leak":
                leak_targets = {
                    "list": global_state.log,
                    "attribute": global_state,
                    "deep": global_state.deep[0].first,
                }
                store_value(leak_targets[operands[0]], "a", (select_value(values, operands[1]),))
            elif operation == "count":
                global_state.count += 1
            elif operation == "add in place" and is_exact:
                for _, child in (
                    pair for container in containers for pair in list_children(container)
                ):
                    if isinstance(child, np.ndarray):
                        child += 1
            elif operation == "branch" and is_exact and float(args[-1]) > 0:
                values.append(-total)
        return select_value(values, plan["result"]), total

    return function


def run_plan(plan, mode, trace):
    """Return the tokens and the numbers that a jitted caller observes after two calls.

    `mode` is "decorator", "by name", or "plain, as " followed by one of those.
    """
    is_exact = mode.endswith("by name")
    global_state = types.SimpleNamespace(log=[], count=0, deep=(Plain({}, None),))
    module = sys.modules["generated"] = types.ModuleType("generated")
    module.function = make_function(plan, global_state, is_exact)
    observed_tokens = []
    if mode == "decorator":
        module.function = cachekit.cached_subfunction(module.function, trace=trace)
    elif mode == "by name":
        cachekit.split("generated:function", trace=trace)
    concrete = jnp.float32(1)

    def caller(x):
        timestamp = 1_700_000_000_001.0 if is_exact else 0.25
        values = [None, "word", 2, np.array(timestamp), x * 3, x + 1, x]
        for factory_name, *children in plan["objects"]:
            values.append(FACTORIES[factory_name](*(select_value(values, i) for i in children)))
        args = [*(select_value(values, i) for i in plan["args"]), concrete]
        kwargs = {name: select_value(values, i) for name, i in plan["kwargs"]}
        first = module.function(*args, **kwargs)
        store_value(first[0], "m", x * 5)  # A second call must not return the same object.
        second = module.function(*args, **kwargs)
        tokens, numbers, _ = describe_graph([first, second, values, global_state], is_exact)
        observed_tokens.extend(tokens)
        return numbers

    numbers = np.array(jax.jit(caller)(np.float32(0.5)))
    del sys.modules["generated"]
    return observed_tokens, numbers


def check_plan(plan, mode, trace):
    """Assert that `plan` has the same result as with the plain function, and return the log."""
    expected_tokens, expected_numbers = run_plan(plan, f"plain, as {mode}", trace)
    with warnings.catch_warnings(), cachekit.record() as log:
        warnings.simplefilter("ignore", cachekit.CachekitWarning)
        actual_tokens, actual_numbers = run_plan(plan, mode, trace)
    assert actual_tokens == expected_tokens, (plan, log)
    np.testing.assert_allclose(actual_numbers, expected_numbers, rtol=1e-5)
    return log
