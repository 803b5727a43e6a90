"""Scoring a replay, and saving its predictions and its plot."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from app.commands.replay_run import Run
from cortexserve.files import replacing
from cortexserve.recording import match_names
from models.emg.scores import r2, r2_per_muscle

PLOTTED_S = 20.0
ROWS = 8


def summarise(run: Run) -> dict[str, Any]:
    mask, bin_size_s = run.streamed.mask, run.streamed.bin_size_s
    truth, estimate = _recorded(run)[mask], run.emg[mask]
    latencies = np.quantile(run.latencies_s * 1000, [0.5, 0.99, 1]).round(4).tolist()
    return {
        "calibration": asdict(run.calibration),
        "bin_size_s": bin_size_s,
        "first_bin": run.first_bin,
        "bins": len(run.emg),
        "scored_bins": int(np.isfinite(truth).any(axis=1).sum()),
        "r2": r2(truth, estimate),
        "r2_per_muscle": dict(zip(run.calibration.muscles, r2_per_muscle(truth, estimate), strict=True)),
        "latency_ms": dict(zip(("median", "p99", "max"), latencies, strict=True)),
        "late_bins": int((run.delays_s > bin_size_s).sum()),
        "drift": run.drift,
        "feedback": asdict(run.feedback) if run.feedback else None,
        "recoveries": run.recoveries,
        "interrupted": run.interrupted,
    }


def save_results(paths: list[Path], run: Run, summary: dict[str, Any]) -> None:
    predictions, plot, facts = paths
    with replacing(predictions) as scratch:
        np.savez(
            scratch,
            predicted=run.emg,
            recorded=_recorded(run),
            mask=run.streamed.mask,
            muscles=np.array(run.calibration.muscles),
            bin=run.first_bin + np.arange(len(run.emg)),
            bin_size_s=run.streamed.bin_size_s,
            latency_ms=run.latencies_s * 1000,
        )
    with replacing(facts) as scratch:
        scratch.write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
    with replacing(plot) as scratch:
        _plot(scratch, run, summary)


def _recorded(run: Run) -> np.ndarray:
    """The recording's EMG in the decoder's order of muscles, NaN for one that it lacks."""
    columns = match_names(run.streamed.muscles, run.calibration.muscles)
    return np.pad(run.streamed.emg, ((0, 0), (0, 1)), constant_values=np.nan)[:, columns]


def _plot(path: Path, run: Run, summary: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    def score(value: float | None) -> str:
        return "not scored" if value is None else f"R² {value:.2f}"

    bins = min(len(run.emg), round(PLOTTED_S / run.streamed.bin_size_s))
    times = (run.first_bin + np.arange(bins)) * run.streamed.bin_size_s
    recorded, muscles = _recorded(run), run.calibration.muscles
    columns = min(4, -(-len(muscles) // ROWS))
    rows = -(-len(muscles) // columns)
    width, height = max(9, 6.5 * columns), 1.1 * rows + 1.2
    figure = Figure((width, height))
    # Fixed margins, in inches: a layout engine takes longer than the whole replay.
    margins = {
        "left": 0.6 / width,
        "right": 1 - 0.2 / width,
        "bottom": 0.55 / height,
        "top": 1 - 0.9 / height,
    }
    grid = figure.add_gridspec(rows, columns, hspace=0.45, wspace=0.1, **margins)
    for number, name in enumerate(muscles):
        axes = figure.add_subplot(grid[number % rows, number // rows])
        axes.plot(times, recorded[:bins, number], color="0.65", linewidth=1, label="recorded")
        axes.plot(times, run.emg[:bins, number], color="#0b62c4", linewidth=1.1, label="decoded")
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
        f"{run.streamed.name}, decoded by {summary['decoder']}: {score(summary['r2'])}\n"
        f"The first {bins * run.streamed.bin_size_s:g} s after calibration. "
        f"Scores are for all {summary['bins'] * run.streamed.bin_size_s:g} s."
    )
    figure.text(margins["left"], 1 - 0.15 / height, heading, va="top", fontsize=11, parse_math=False)
    figure.savefig(path, dpi=110)
