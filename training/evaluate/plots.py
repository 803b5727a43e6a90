"""The evaluation's three pictures: traces, R² per muscle, and R² against the calibration's length."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from cortexserve.files import replacing
from training.emg.outputs import labels
from training.evaluate.days import labelled
from training.evaluate.methods import CURVE_POINT, Outcome

TRACE_SECONDS, TRACE_MUSCLES, TRACE_DAYS = 15.0, 4, 12
LOWEST_R2 = -1.0  # one failure far below zero would flatten everything else
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
COLOURS = {
    "zero_shot": "C3",
    "spikes_only": "C2",
    "affine": "C0",
    "ridge_probe": "C4",
    "head_tuning": "C5",
    "layernorm_tuning": "C6",
    "wiener": "C1",
    "feedback": "C9",
    "recorded": "C7",
}


def write_plots(folder: Path, outcomes: Sequence[Outcome], report: Mapping[str, Any]) -> None:
    """Write each picture for which the chosen methods gave something to show."""
    with rc_context(STYLE):
        traces = _traces(outcomes, report)
        figures = {"traces": traces, "muscles": _muscles(report), "calibration": _curve(report)}
        for name, figure in figures.items():
            if figure:
                with replacing(folder / f"{name}.png") as scratch:
                    figure.savefig(scratch, dpi=110)


def _panels(rows: int, columns: int, width: float, height: float, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def _traces(outcomes: Sequence[Outcome], report: Mapping[str, Any]) -> Figure | None:
    """The first scored seconds of the muscles that vary most, which are chosen without regard to the fit."""
    shown = [outcome for outcome in outcomes if outcome.estimates.keys() & COLOURS][:TRACE_DAYS]
    if not shown:
        return None
    figure, panels = _panels(len(shown), 1, 11, 2.4 * len(shown))
    for axes, outcome in zip(panels[:, 0], shown, strict=True):
        day, method = outcome.day, report["groups"][outcome.day.group]["headline"]
        method = method if method in outcome.estimates else next(iter(outcome.estimates))
        first, bin_size_s = int(labelled(day.scored).argmax()), day.recording.bin_size_s
        bins = np.arange(first, min(len(day.scored), first + round(TRACE_SECONDS / bin_size_s)))
        truth = np.ma.masked_invalid(labels(day.scored))
        muscles = np.argsort(-truth.var(axis=0).filled(0))[
            : min(TRACE_MUSCLES, truth.count(axis=0).astype(bool).sum())
        ]
        truth, estimate = truth[bins][:, muscles], outcome.estimates[method][bins][:, muscles]
        offsets = -np.arange(len(muscles)) * (np.ptp(truth.compressed()) or 1.0)
        seconds = (day.start + bins) * bin_size_s
        recorded = axes.plot(seconds, truth + offsets, color="0.25", linewidth=0.8)
        decoded = axes.plot(seconds, estimate + offsets, color=COLOURS[method], linewidth=1)
        axes.set_yticks(offsets + truth.mean(axis=0).filled(0), [day.recording.muscles[m] for m in muscles])
        axes.set_title(f"{day.recording.name} ({day.group})", loc="left")
        axes.legend([recorded[0], decoded[0]], ["recorded", method], loc="upper left", bbox_to_anchor=(1, 1))
        axes.margins(x=0)
    panels[-1, 0].set_xlabel("Seconds into the recording")
    return figure


def _muscles(report: Mapping[str, Any]) -> Figure | None:
    groups, muscles = report["groups"], report["muscles"]
    if not any(method in COLOURS for scores in groups.values() for method in scores["r2"]):
        return None
    figure, panels = _panels(len(groups), 1, max(7, 2.5 + 0.6 * len(muscles)), 3.2 * len(groups))
    for axes, (group, scores) in zip(panels[:, 0], groups.items(), strict=True):
        days = [report["recordings"][name]["r2_per_muscle"] for name in scores["recordings"]]
        methods = [method for method in COLOURS if method in scores["r2"]]
        for place, method in enumerate(methods):
            values = np.array([list(day[method].values()) for day in days if method in day], float)
            means = np.ma.masked_invalid(values).mean(axis=0).filled(np.nan).clip(LOWEST_R2)
            width = 0.8 / len(methods)
            positions = np.arange(len(muscles)) - 0.4 + (place + 0.5) * width
            axes.bar(positions, means, width, color=COLOURS[method], label=method)
        axes.axhline(0, color="0.25", linewidth=0.8)
        axes.set_xticks(range(len(muscles)), muscles, rotation=45, ha="right")
        axes.set(title=group.capitalize(), ylabel="Mean R², cut off at −1", ylim=(None, 1))
        if methods:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _curve(report: Mapping[str, Any]) -> Figure | None:
    groups = {group: scores for group, scores in report["groups"].items() if scores["curve_bins"]}
    if not groups:
        return None
    figure, panels = _panels(1, len(groups), 2.5 + 4 * len(groups), 3.8, sharey=True)
    for axes, (group, scores) in zip(panels[0], groups.items(), strict=True):
        lengths = scores["curve_bins"]
        rows = [CURVE_POINT.format(bins) for bins in lengths]
        days = [[report["recordings"][name]["r2"].get(row) for name in scores["recordings"]] for row in rows]
        axes.plot(lengths, np.array(days, float).clip(LOWEST_R2), ".-", color="0.75")[0].set_label("each day")
        means = np.array([scores["r2"][row]["mean"] for row in rows], float).clip(LOWEST_R2)
        axes.plot(lengths, means, "o-", color=COLOURS["affine"], label="affine, mean")
        for method in ("spikes_only", "wiener"):
            if (mean := scores["r2"].get(method, {}).get("mean")) is not None:
                axes.axhline(max(mean, LOWEST_R2), color=COLOURS[method], linestyle="--", label=method)
        axes.set_xticks(lengths, [f"{bins}\n{bins * report['bin_size_s']:g} s" for bins in lengths])
        axes.set(title=group.capitalize(), xlabel="Calibration bins")
    panels[0, -1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    panels[0, 0].set_ylabel("R², cut off at −1")
    return figure
