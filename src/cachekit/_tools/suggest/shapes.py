"""Detects functions that are compiled for many axis lengths, and computes padding buckets."""

import collections

from jax.extend.core import Jaxpr

from cachekit import _jax

_MIN_DISTINCT_LENGTHS = 6


class AxisLengthTracker:
    def __init__(self) -> None:
        self._lengths_by_function: dict[str, dict[str, set[int]]] = collections.defaultdict(dict)
        """For each function, the lengths of each axis of its arguments."""

    def record_shapes(self, jaxpr: Jaxpr) -> None:
        if not _jax.is_single_jax_operation(jaxpr):
            axes = self._lengths_by_function[_jax.describe_function_location(jaxpr)]
            for name, aval in zip(_jax.get_argument_names(jaxpr), jaxpr.in_avals, strict=True):
                for axis, length in enumerate(getattr(aval, "shape", ())):
                    axes.setdefault(f"axis {axis} of {name or 'an argument'}", set()).add(length)

    def list_padding_advice(self) -> list[str]:
        lines = []
        for function, axes in self._lengths_by_function.items():
            axis, lengths = max(axes.items(), key=lambda item: len(item[1]), default=("", set()))
            if len(lengths) < _MIN_DISTINCT_LENGTHS:
                continue
            bucket_sizes = _compute_bucket_sizes(lengths)
            if len(bucket_sizes) <= len(lengths) / 2:
                lines.append(
                    f"{function} was compiled for {len(lengths)} shapes: the length of {axis} goes "
                    f"from {min(lengths)} to {max(lengths)}. Pad it to "
                    f"{' or '.join(map(str, bucket_sizes))}, and mask the padding."
                )
        return lines


def _compute_bucket_sizes(lengths: set[int]) -> list[int]:
    """Round `lengths` up to powers of two, capped at the maximum. Padding is at most 2x."""
    return sorted({min(1 << max(length - 1, 0).bit_length(), max(lengths)) for length in lengths})
