"""Selects the calls that are worth splitting by name. A name needs a function, so this uses frames.

Two kinds of region are profitable. A *stable* one is a large call that is unlikely to be edited,
such as a library's, so it compiles once for many edits of its caller. A *repeated* one is a block
that compiles once for all of its repetitions.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cachekit._passes.call_tree import CallTreeNode, iter_calls
from cachekit._passes.large_calls import MIN_REGION_EQUATIONS

# A block with fewer equations than this fuses with its neighbours into a few kernels.
_MIN_BLOCK_EQUATIONS = 40
# A callee is edited less often than its caller. So the regions inside a call are preferred to the
# call if they cover this fraction of its equations.
_MIN_INNER_COVERAGE = 0.7


class RegionCandidate(NamedTuple):
    call: CallTreeNode
    is_repeat: bool
    """True for a repeated region, and False for a stable one."""


def select_regions(
    calls: Sequence[CallTreeNode],
    can_split: Callable[[CallTreeNode], bool],
) -> list[RegionCandidate]:
    """Return the regions among `calls` and their descendants that are profitable to split.

    A user function is stable if other user code calls it.

    Args:
        calls: The roots of the call tree.
        can_split: Returns whether a call may be selected.
    """
    all_calls = [*iter_calls(calls)]
    user_call_count = sum(not call.package for call in all_calls)
    block_counts = collections.Counter(
        (id(block.code), block.structure_key)
        for call in all_calls
        for block in (call, *call.iterations)
        if block.equation_count >= _MIN_BLOCK_EQUATIONS
    )

    def select_repeated_regions(call: CallTreeNode) -> list[RegionCandidate]:
        """Select the iterations of `call` if they repeat, or else `call` if it has duplicates."""
        duplicate_count = _count_duplicate_equations(call.iterations)
        if duplicate_count >= max(MIN_REGION_EQUATIONS, call.equation_count / 3):
            blocks = [
                block for block in call.iterations if block.equation_count >= _MIN_BLOCK_EQUATIONS
            ]
        else:
            repeat_count = block_counts[id(call.code), call.structure_key] - 1
            blocks = [call] if call.equation_count * repeat_count >= MIN_REGION_EQUATIONS else []
        return [RegionCandidate(block, True) for block in blocks if can_split(block)]

    def is_split_profitable(call: CallTreeNode) -> bool:
        """Return whether there is user code outside `call`, after whose edit `call` is a hit.

        A split also saves the trace of a call into another library than the roots'.
        """
        inner_user_call_count = sum(not inner.package for inner in iter_calls([call]))
        is_other_library = all(root.package != call.package for root in calls)
        return user_call_count > inner_user_call_count or (
            is_other_library and not inner_user_call_count
        )

    def select_in_subtree(call: CallTreeNode, has_user_caller: bool) -> list[RegionCandidate]:
        if call.equation_count < _MIN_BLOCK_EQUATIONS:
            return []
        inner_regions = [
            region
            for child in call.children
            for region in select_in_subtree(child, has_user_caller or not call.package)
        ]
        library_equation_count = sum(
            region.call.equation_count
            for region in inner_regions
            if not region.is_repeat and region.call.package
        )
        is_covered = library_equation_count >= _MIN_INNER_COVERAGE * call.equation_count
        repeated_regions = [] if is_covered else select_repeated_regions(call)
        is_stable = call.package or has_user_caller
        if (
            is_stable
            and call.equation_count >= MIN_REGION_EQUATIONS
            and is_split_profitable(call)
            and not _should_descend(call, repeated_regions or inner_regions)
            and can_split(call)
        ):
            return [RegionCandidate(call, False)]
        return repeated_regions or inner_regions

    return [region for call in calls for region in select_in_subtree(call, False)]


def _count_duplicate_equations(blocks: Iterable[CallTreeNode]) -> int:
    """Count the equations of the `blocks` that repeat an earlier one, and need no compilation."""
    counts = collections.Counter(
        (block.equation_count, block.structure_key)
        for block in blocks
        if block.equation_count >= _MIN_BLOCK_EQUATIONS
    )
    return sum(size * (count - 1) for (size, _), count in counts.items())


def _should_descend(call: CallTreeNode, inner_regions: Sequence[RegionCandidate]) -> bool:
    """Return whether splitting `inner_regions` is more profitable than splitting all of `call`."""
    repeated_calls = (region.call for region in inner_regions if region.is_repeat)
    if _count_duplicate_equations(repeated_calls) >= call.equation_count / 3:
        return True
    stable_calls = [region.call for region in inner_regions if not region.is_repeat]
    library_call_sizes = (
        inner.equation_count
        for inner in stable_calls
        if inner.package and not inner.has_user_callee
    )
    has_user_code = call.has_user_callee or not call.package
    if has_user_code and max(library_call_sizes, default=0) >= 2 * MIN_REGION_EQUATIONS:
        return True  # An edit to the user code must not recompile the library call inside it.
    if "." in call.code.co_qualname or not call.package:
        # User code may be edited, and a method or closure has settings, such as a reward's weight.
        separable_calls = stable_calls
    else:
        # A library function's calls into its own library are implementation details, also if they
        # pass through another library, such as one that provides a loop.
        separable_calls = [
            inner
            for inner in stable_calls
            if (inner.has_fixed_constants and call.is_or_wraps_method)
            or all(descendant.package != call.package for descendant in iter_calls([inner]))
        ]
    separable_equation_count = sum(inner.equation_count for inner in separable_calls)
    return separable_equation_count >= _MIN_INNER_COVERAGE * call.equation_count
