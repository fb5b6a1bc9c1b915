"""Reconstructs the tree of Python calls that produced the equations of a jaxpr.

Each equation keeps its traceback, also under `vmap` and `grad`, and the equations of one call are
consecutive. So a range of equations whose tracebacks share a prefix is a call. The iterations of a
Python loop have equal tracebacks, and are separated where the bytecode offset jumps back.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from cachekit import _jax
from cachekit._code_origin import find_package_name
from cachekit._jax import constant_passing

type _CallStack = tuple[tuple[CodeType, int], ...]
"""The code and bytecode offset of each frame of user or library code, outermost first."""

# A child is dominant if it has more than this fraction of its parent's equations.
_DOMINANT_FRACTION = 0.9


@dataclass(eq=False)
class CallTreeNode:
    """One call of the function `code`, which produced the equations `jaxpr.eqns[start:stop]`."""

    code: CodeType
    jaxpr: Jaxpr
    start: int
    stop: int
    equation_count: int
    """The number of its equations, including those in sub-jaxprs."""
    has_user_callee: bool
    """Whether it calls user code, directly or transitively."""
    call_site: tuple[CodeType, int] | None
    """The caller's code and bytecode offset, or `None` if they are unknown."""
    children: Sequence[CallTreeNode] = ()
    iterations: Sequence[CallTreeNode] = ()
    """One node per iteration, if the function has a Python loop or is called consecutively."""
    is_nested_jit: bool = False
    """Whether it is the whole body of a `jit` inside the program."""

    @property
    def package(self) -> str:
        """The library that defines the function, or "" for user code."""
        return find_package_name(self.code.co_filename) or ""

    @property
    def has_fixed_constants(self) -> bool:
        """Whether a library defines its constants. Those of a method or closure may be settings."""
        return bool(self.package) and self.is_plain_function and not self.has_user_callee

    @property
    def is_plain_function(self) -> bool:
        """Whether it is a module's function, which has no object or closure with settings."""
        return "." not in self.code.co_qualname and not self.is_or_wraps_method

    @property
    def is_method(self) -> bool:
        return "." in self.code.co_qualname.rpartition("<locals>.")[2]

    @property
    def is_or_wraps_method(self) -> bool:
        """Whether it is a method or has one as a dominant child, as `step(env)` has `env.step`."""
        return self.is_method or any(child.is_or_wraps_method for child in self.dominant_children)

    @property
    def display_code(self) -> CodeType:
        """The code whose name is reported: `code`, or what it wraps if it is a library wrapper."""
        children = self.dominant_children
        return children[0].display_code if children and _is_wrapper(self.code) else self.code

    @property
    def bounds(self) -> range:
        return range(self.start, self.stop)

    @property
    def eqns(self) -> Sequence[JaxprEqn]:
        return self.jaxpr.eqns[self.start : self.stop]

    @functools.cached_property
    def structure_key(self) -> tuple[object, ...]:
        """Its primitives and result types. Calls with equal keys are probably the same program."""
        return self.equation_count, *(
            (eqn.primitive, *(var.aval for var in eqn.outvars)) for eqn in self.eqns
        )

    @property
    def dominant_children(self) -> list[CallTreeNode]:
        threshold = _DOMINANT_FRACTION * self.equation_count
        return [child for child in self.children if child.equation_count > threshold]


class _Operation(NamedTuple):
    """An equation, with its call stack relative to the jaxpr that contains it."""

    eqn_index: int
    stack: _CallStack
    is_backward: bool
    equation_count: int
    body_calls: list[CallTreeNode]
    """The outermost calls in its bodies."""


def build_call_tree(jaxpr: Jaxpr) -> list[CallTreeNode]:
    """Return the roots of the call tree of `jaxpr`."""
    return _build_subtrees(jaxpr, (), {})


def iter_calls(calls: Sequence[CallTreeNode]) -> Iterator[CallTreeNode]:
    """Yield `calls` and their descendants, in preorder."""
    for call in calls:
        yield call
        yield from iter_calls(call.children)


def find_common_function(eqns: Sequence[JaxprEqn]) -> CodeType | None:
    """Return the innermost function, other than a wrapper, that traced most of `eqns`."""
    stacks = [_get_call_stack(eqn, {}) for eqn in eqns[:: len(eqns) // 32 + 1]]
    common_code = None
    remaining = stacks
    for depth in itertools.count():
        frames = collections.Counter(
            (stack[depth - 1 : depth], stack[depth][0]) for stack in remaining if len(stack) > depth
        )
        if not frames or frames.most_common(1)[0][1] < 0.7 * len(stacks):
            break
        _, code = frames.most_common(1)[0][0]
        remaining = [stack for stack in remaining if len(stack) > depth and stack[depth][0] is code]
        common_code = code if common_code is None or not _is_wrapper(code) else common_code
    return common_code


def _is_wrapper(code: CodeType) -> bool:
    """Return whether `code` is a closure or a private function of a library."""
    is_private = code.co_name.startswith("_") and not code.co_name.endswith("__")
    is_internal = "<locals>" in code.co_qualname or code.co_qualname.startswith("_") or is_private
    return is_internal and bool(find_package_name(code.co_filename))


@_jax.memoize
def count_equations(jaxpr: Jaxpr) -> int:
    """Count the equations at any depth. XLA inlines calls, so a sub-jaxpr counts once per call."""
    return sum(map(count_inlined_equations, jaxpr.eqns))


def count_inlined_equations(eqn: JaxprEqn) -> int:
    """Count the equations that `eqn` expands to. A subfunction is not inlined, so it counts 1."""
    if _jax.get_primitive_name(eqn) == "cachekit_call":
        return 1
    return sum(map(count_equations, _jax.jaxprs_in_params(eqn.params))) or 1


def iter_bodies(eqn: JaxprEqn) -> Iterator[Any]:
    """Yield the sub-jaxprs of `eqn` that have a `SubJaxprSpec`, except JAX's own functions."""
    is_jax_function = _jax.get_primitive_name(eqn) == "jit" and _jax.is_single_jax_operation(
        eqn.params["jaxpr"]
    )
    for spec in () if is_jax_function else constant_passing.list_sub_jaxpr_specs(eqn):
        param = eqn.params[spec.param_name]
        yield from param if isinstance(param, tuple) else [param]


def _build_subtrees(
    jaxpr: Jaxpr,
    outer_stack: _CallStack,
    stack_cache: dict[int, _CallStack],
) -> list[CallTreeNode]:
    """Return the outermost calls in `jaxpr`, the body of an equation with `outer_stack`."""
    operations = []
    for index, eqn in enumerate(jaxpr.eqns):
        stack = _get_call_stack(eqn, stack_cache)
        # A stack inside a body starts either at the body's function or with `outer_stack`.
        frame_matches = map(tuple.__eq__, stack, outer_stack, strict=False)
        prefix_length = sum(1 for _ in itertools.takewhile(bool, frame_matches))
        body_calls = [
            call for body in iter_bodies(eqn) for call in _build_subtrees(body, stack, stack_cache)
        ]
        if eqn.primitive.name == "jit" and len(body_calls) == 1:
            call = body_calls[0]
            while call.jaxpr is eqn.params["jaxpr"] and len(call.bounds) == len(call.jaxpr.eqns):
                if len(call.children) != 1 or not _is_wrapper(call.code):
                    call.is_nested_jit = True
                    break
                call = call.children[0]
        operations.append(
            _Operation(
                index,
                stack[prefix_length:],
                _jax.is_transposed(eqn),
                count_inlined_equations(eqn),
                body_calls,
            )
        )
    return _group_by_call(jaxpr, operations, 0)


def _get_call_stack(eqn: JaxprEqn, stack_cache: dict[int, _CallStack]) -> _CallStack:
    if (key := id(eqn.source_info.traceback)) not in stack_cache:
        frames = _jax.iter_traceback_frames(eqn)
        stack_cache[key] = tuple(
            [frame for frame in frames if find_package_name(frame[0].co_filename) is not None]
        )
    return stack_cache[key]


def _group_by_call(
    jaxpr: Jaxpr, operations: Sequence[_Operation], depth: int
) -> list[CallTreeNode]:
    """Return the calls that a function makes. Its own `operations` have `depth` frames."""

    def get_call_key(operation: _Operation) -> object:
        stack = operation.stack
        if len(stack) <= depth:
            return None
        return id(stack[depth][0]), depth and stack[depth - 1][1], operation.is_backward

    def make_node(group: Sequence[_Operation], has_user_callee: bool) -> CallTreeNode:
        return CallTreeNode(
            code=group[0].stack[depth][0],
            jaxpr=jaxpr,
            start=group[0].eqn_index,
            stop=group[-1].eqn_index + 1,
            equation_count=sum(operation.equation_count for operation in group),
            has_user_callee=has_user_callee,
            call_site=group[0].stack[depth - 1] if depth else None,
        )

    calls: list[CallTreeNode] = []
    for key, members in itertools.groupby(operations, get_call_key):
        group = list(members)
        if key is None:
            calls += (call for operation in group for call in operation.body_calls)
            continue
        children = _group_by_call(jaxpr, group, depth + 1)
        has_user_callee = any(child.has_user_callee or not child.package for child in children)
        call = make_node(group, has_user_callee)
        call.children = children
        call.iterations = [
            make_node(iteration, has_user_callee) for iteration in _split_iterations(group, depth)
        ]
        calls.append(call)
    return calls


def _split_iterations(operations: Sequence[_Operation], depth: int) -> list[Sequence[_Operation]]:
    """Split `operations` where the bytecode offset of the frame at `depth` jumps back.

    A backward pass visits the offsets in reverse, so there they are negated.
    """
    sign = -1 if operations[0].is_backward else 1
    offsets = [sign * operation.stack[depth][1] for operation in operations]
    jumps = [i for i in range(1, len(operations)) if offsets[i] < offsets[i - 1]]
    if not jumps:
        return []
    # A nested loop also jumps back, but the outermost one has the widest range of offsets.
    first_offset = min(offsets[i] for i in jumps)
    last_offset = max(offsets[i - 1] for i in jumps)
    jumps_to_first = [i for i in jumps if offsets[i] == first_offset]
    jumps_from_last = [i for i in jumps if offsets[i - 1] == last_offset]
    outer_jumps = min(jumps_to_first, jumps_from_last, key=len)
    loop_indices = [i for i, offset in enumerate(offsets) if first_offset <= offset <= last_offset]
    bounds = [loop_indices[0], *outer_jumps, loop_indices[-1] + 1]
    return [operations[start:stop] for start, stop in itertools.pairwise(bounds) if start < stop]
