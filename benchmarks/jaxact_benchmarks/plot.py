"""Bandwidth against width."""

import collections
from collections.abc import Sequence

from matplotlib.figure import Figure

from jaxact_benchmarks.report import Record, device_name

_LABELS = {
    "peer": "jax.nn or optax",
    "peer, cast up": "optax on float32",
    "pallas": "jaxact kernel",
}


def bandwidth(records: Sequence[Record]) -> Figure:
    """A row of panels for each function, and a column for each dtype and pass."""
    timed = [record for record in records if "ms" in record]
    lines = collections.defaultdict(list)
    for r in timed:
        point = r["shape"][r["axis"]], r["GB/s"]
        lines[r["function"], (r["dtype"], r["direction"]), r["contender"]].append(point)
    functions, columns, contenders = (
        list(dict.fromkeys(keys)) for keys in zip(*lines, strict=True)
    )

    figure = Figure(
        figsize=(3.4 * max(3, len(columns)), 2.2 * len(functions) + 1.2), layout="constrained"
    )
    panels = figure.subplots(len(functions), len(columns), squeeze=False, sharex=True)
    legend = {}
    for (function, column, contender), points in lines.items():
        panel = panels[functions.index(function), columns.index(column)]
        style = "--" if contender == "copy" else "o-"
        colour = f"C{contenders.index(contender)}"
        (line,) = panel.semilogx(
            *zip(*sorted(points), strict=True), style, color=colour, markersize=3
        )
        legend[_LABELS.get(contender, contender)] = line
        panel.set_title(f"{function}\n{', '.join(column)}", fontsize=9)
    for panel in panels.flat:
        panel.set_ylim(bottom=0)
        panel.set_visible(panel.has_data())
    figure.supylabel(f"useful GB/s on {device_name()}")
    figure.supxlabel("columns")
    figure.legend(legend.values(), map(str, legend), loc="outside upper center", ncols=4)
    return figure
