"""Draws a results file: ``python -m benchmarks.compare.chart RESULTS.json CHART.png``."""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.patches import Patch

OURS, PEER, UNLIKE = "#0b6fb8", "#9aa3ad", "#d5d9de"


def draw(results, path):
    rows = list(results["rows"].values())
    columns = min(2, len(rows))
    lines = [rows[at : at + columns] for at in range(0, len(rows), columns)]
    heights = [1.2 + max(len(row["contenders"]) for row in line) for line in lines]
    figure = Figure(figsize=(6 * columns, 0.9 + 0.31 * sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(lines), columns, height_ratios=heights, hspace=0.08)
    for index, row in enumerate(rows):
        _draw_row(figure.add_subplot(grid[divmod(index, columns)]), row)
    figure.suptitle("Wall time: median and range. Shorter is better; each panel has its own scale.")
    key = {"noetic-otel, traced": OURS, "peer, untraced": PEER, "not the same work": UNLIKE}
    patches = [Patch(color=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _draw_row(axes, row):
    contenders = row["contenders"]
    longest = max(max(who["wall"]) for who in contenders)
    scale, unit = (1e3, "ms") if longest > 1e5 else (1, "µs")
    for place, who in enumerate(contenders):
        times = [time / scale for time in who["wall"]]
        middle = median(times)
        axes.barh(
            place, middle, 0.7, color=OURS if who["ours"] else PEER if who["counts"] else UNLIKE
        )
        axes.hlines(place, min(times), max(times), color="black", linewidth=1)
        text = f"  {middle:,.{0 if middle >= 100 else 1}f}"
        axes.text(max(times), place, text, va="center", fontsize=9)
    axes.set_title(f"{row['title']} ({unit} per {row['unit']})", loc="left", fontsize=10)
    axes.set_yticks(range(len(contenders)), [who["label"] for who in contenders], fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.15 * longest / scale), ylim=(len(contenders) - 0.4, -0.6))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
