"""Plots a `Comparison` with matplotlib."""

from pathlib import Path

import numpy as np

from cachekit._errors import CachekitError
from cachekit._tools.bench.comparison import Comparison


def check_plot_support(path: Path) -> None:
    """Raise `CachekitError` if no plot can be saved to `path`, before minutes of benchmarking."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise CachekitError("Plots need matplotlib, which is in the extra `plot`.") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CachekitError(f"The --plot path must end in .png, .svg or .pdf, not {path.name!r}.")


def plot_comparison(result: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    phase_axes, total_axes = figure.subplots(1, 2)
    startups = result.inline_first, result.inline_restart, result.split_first, result.split_restart
    left = np.zeros(len(startups))
    for phase in ("trace", "lower", "compile", "load"):
        seconds = [getattr(startup, phase) for startup in startups]
        phase_axes.barh(result.format_rows()[0][1:], seconds, left=left, label=phase)
        left += seconds
    phase_axes.invert_yaxis()
    phase_axes.set(xlabel="seconds before the first call runs")
    call_counts = np.geomspace(1, 10 * max(result.break_even_calls or 1000, 10), 200)
    for label, startup, timing in [
        ("inline", result.inline_first, result.inline_run),
        ("split", result.split_restart, result.split_run),
    ]:
        total_axes.loglog(
            call_counts, startup.total + (call_counts - 1) * timing.median, label=label
        )
    total_axes.set(xlabel="calls of the outer after an edit", ylabel="seconds in all")
    phase_axes.legend(frameon=False)
    total_axes.legend(frameon=False)
    figure.suptitle(result.verdict)
    figure.savefig(path, dpi=120)
