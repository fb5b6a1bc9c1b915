"""Implements `bench --tiles`, which finds the tile size that runs a program fastest."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from cachekit import _settings
from cachekit._errors import CachekitError
from cachekit._tools.bench import comparison
from cachekit._tools.bench.measurement import BenchmarkProcess, ProgramSource, measure_interleaved
from cachekit._tools.tables import format_table

_TILE_SIZES = 0, 32, 64, 128, 256


@dataclass(frozen=True)
class TileComparison:
    run_time_ratios: dict[int, float]
    """The run time relative to inline, by tile size. Size 0 means split without tiling."""
    best: int

    def __str__(self) -> str:
        rows = [
            (f"tile={size}" if size else "no tiles", f"{ratio:.2f} times inline")
            for size, ratio in self.run_time_ratios.items()
        ]
        advice = f"Pass tile={self.best}." if self.best else "It runs fastest with no tiles."
        return "\n".join([format_table(rows), "", advice])


def compare_tile_sizes(
    program_source: ProgramSource,
    platform: str | None,
    report_progress: Callable[[str, float], None],
) -> TileComparison:
    env = comparison.get_platform_environment(platform)
    with (
        comparison.create_scratch_directory() as scratch_directory,
        contextlib.ExitStack() as stack,
    ):
        processes = []
        for index, size in enumerate(_TILE_SIZES):
            report_progress(f"tile={size}", index / (len(_TILE_SIZES) + 2))
            process = BenchmarkProcess(
                program_source, scratch_directory, None, env | {_settings.TILE.variable: str(size)}
            )
            processes.append(stack.enter_context(process))
            comparison.require_subfunction(process.startup_metrics)
            if size and not process.startup_metrics.compiles:
                raise CachekitError(
                    f"tile={size} changes no program. Either no subfunction is under a vmap, "
                    "or it cannot be tiled, or its decorator already sets tile=."
                )
        report_progress("inline", len(_TILE_SIZES) / (len(_TILE_SIZES) + 2))
        processes.append(
            stack.enter_context(
                BenchmarkProcess(
                    program_source, scratch_directory, None, env | {_settings.DISABLE.variable: "1"}
                )
            )
        )
        timers = [process.time_call for process in processes]
        *split_samples, inline_samples = measure_interleaved(
            timers, comparison.ROUND_COUNT, comparison.ROUND_SECONDS
        )
    ratios = {
        size: statistics.median(
            split / inline for split, inline in zip(samples, inline_samples, strict=True)
        )
        for size, samples in zip(_TILE_SIZES, split_samples, strict=True)
    }
    return TileComparison(ratios, min(ratios, key=ratios.__getitem__))
