"""The suite's results, as Markdown and as a plot."""

import json
from pathlib import Path
from typing import Any

from cachekit._units import format_duration, format_size

Results = list[list[dict[str, Any]]]

_HEADINGS = ["Workload", "Method", "First run", "After an edit", "Memory", "Run time"]
_MARKERS = {"split": "o", "split, cached trace": "*", "noinline": "s", "pure_callback": "^"}
_PLOTTED = ("humanoid", "MJX", "Diffrax", "transformer")


def load_latest_results(path: Path) -> Results:
    """Return the last measurement of each row for each core count."""
    rows = map(json.loads, path.read_text().splitlines())
    return list({(records[0]["cores"], records[0]["row"]): records for records in rows}.values())


def format_markdown(results: Results) -> str:
    lines = []
    for cores in sorted({records[0]["cores"] for records in results}, reverse=True):
        table = [_HEADINGS, ["---"] * len(_HEADINGS)]
        for records in (x for x in results if x[0]["cores"] == cores):
            for i, record in enumerate(records):
                label = record["row"] if i == 0 else ""
                table.append([label, record["peer"], *_format_cells(record, i == 0)])
        lines += [f"Cores: {cores}", "", *(f"| {' | '.join(row)} |" for row in table), ""]
    return "\n".join(lines)


def _format_cells(record: dict[str, Any], is_baseline: bool) -> list[str]:
    if "failure" in record:
        return ["", "", "", record["failure"]]
    first, edited = (f"{record[start]['total']:.2f} s" for start in ("first", "edited"))
    if is_baseline:
        edited += f" ({record['unedited']['total']:.2f} s unedited)"
    ratio = record["ratio"]
    run = f"{ratio['median']:.2f} ({ratio['low']:.2f} to {ratio['high']:.2f})"
    run = format_duration(record["run"]) if is_baseline else run
    inlined = " (inlined)" if record["edited"]["fallbacks"] else ""
    return [first, edited, format_size(record["edited"]["peak_memory"]), run + inlined]


def draw_plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    axes = figure.subplots()
    cores = max(records[0]["cores"] for records in results)
    rows = [x for x in results if x[0]["cores"] == cores and x[0]["row"].startswith(_PLOTTED)]
    legend = [Line2D([], [], color="k", ls="", marker=m, label=k) for k, m in _MARKERS.items()]
    colors: dict[str, str] = {}
    for baseline, *peers in (x for x in rows if len(x) > 2):
        color = colors.setdefault(baseline["row"], f"C{len(colors)}")
        for record in (x for x in peers if x["peer"] in _MARKERS and "failure" not in x):
            speedup = baseline["edited"]["total"] / record["edited"]["total"]
            style = {"marker": _MARKERS[record["peer"]], "color": color, "markersize": 9}
            axes.plot(speedup, record["ratio"]["median"], **style)
    legend += [Line2D([], [], color=c, linewidth=6, label=name) for name, c in colors.items()]
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", yscale="log", ylabel="run time, times inline (lower is better)")
    axes.set(xlabel="first result after an edit, times sooner than inline (higher is better)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
