"""Saving a replay's predictions, summary and plot."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.files import replacing

PLOTTED_S = 20.0
ROWS = 8


def save_results(paths: list[Path], predictions: dict[str, Any], summary: dict[str, Any]) -> None:
    arrays, plot, facts = paths
    with replacing(arrays) as scratch:
        np.savez(scratch, **predictions)
    with replacing(facts) as scratch:
        scratch.write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
    with replacing(plot) as scratch:
        _plot(scratch, predictions, summary)


def _plot(path: Path, predictions: dict[str, Any], summary: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    def score(value: float | None) -> str:
        return "not scored" if value is None else f"R² {value:.2f}"

    bin_size_s, muscles = predictions["bin_size_s"], predictions["muscles"]
    bins = min(summary["bins"], round(PLOTTED_S / bin_size_s))
    numbers, recorded, predicted = (predictions[name][:bins] for name in ("bin", "recorded", "predicted"))
    columns = min(4, -(-len(muscles) // ROWS))
    rows = -(-len(muscles) // columns)
    width, height = max(9, 6.5 * columns), 1.1 * rows + 1.2
    figure = Figure((width, height))
    # Fixed margins, in inches: a layout engine takes longer than the whole replay.
    left, right, bottom, top = 0.6 / width, 1 - 0.2 / width, 0.55 / height, 1 - 0.9 / height
    figure.subplots_adjust(left, bottom, right, top, wspace=0.1, hspace=0.45)
    grid = figure.add_gridspec(rows, columns)
    for number, name in enumerate(muscles):
        axes = figure.add_subplot(grid[number % rows, number // rows])
        axes.plot(numbers * bin_size_s, recorded[:, number], color="0.65", linewidth=1, label="recorded")
        axes.plot(numbers * bin_size_s, predicted[:, number], color="#0b62c4", linewidth=1.1, label="decoded")
        title = f"{name}   {score(summary['r2_per_muscle'][name])}"
        axes.set_title(title, loc="left", fontsize=9, pad=2, y=1, parse_math=False)
        lowest = number % rows == rows - 1 or number == len(muscles) - 1
        axes.set_xlabel("Time in the recording (s)" if lowest else "", fontsize=9)
        axes.tick_params(labelsize=8, labelbottom=lowest)
        axes.locator_params("y", nbins=3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0)
    corner = 1, 1 - 0.1 / height
    figure.legend(handles=axes.lines, loc="upper right", bbox_to_anchor=corner, ncols=2, frameon=False)
    heading = (
        f"{Path(summary['recording']).stem}, decoded by {summary['decoder']}: {score(summary['r2'])}\n"
        f"The first {bins * bin_size_s:g} s after calibration. "
        f"Scores are for all {summary['bins'] * bin_size_s:g} s."
    )
    figure.text(left, 1 - 0.15 / height, heading, va="top", fontsize=11, parse_math=False)
    figure.savefig(path, dpi=110)
