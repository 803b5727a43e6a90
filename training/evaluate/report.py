"""Scores from decoded EMG, as JSON and as Markdown tables."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from models.emg.scores import r2, r2_per_muscle
from training.emg.outputs import labels
from training.evaluate.days import GROUPS, TRAINING_DAYS, labelled
from training.evaluate.methods import CURVE_POINT, Outcome, curve_lengths


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """`recordings` and `groups` of the report."""
    days = {outcome.day.recording.name: _day_scores(outcome) for outcome in outcomes}
    groups = {group: [one for one in outcomes if one.day.group == group] for group in GROUPS}
    return {
        "groups": {group: _group_scores(members, days) for group, members in groups.items() if members},
        "recordings": days,
    }


def _day_scores(outcome: Outcome) -> dict[str, Any]:
    day, truth, estimates = outcome.day, labels(outcome.day.scored), outcome.estimates
    return {
        "group": day.group,
        "calibration_bins": day.calibration_bins,
        "first_scored_bin": day.start,
        "scored_bins": int(labelled(day.scored).sum()),
        "r2": {method: r2(truth, emg) for method, emg in estimates.items()},
        "r2_per_muscle": {
            method: dict(zip(day.recording.muscles, r2_per_muscle(truth, emg), strict=True))
            for method, emg in estimates.items()
        },
        "bits_per_spike": outcome.bits_per_spike,
        "refused": outcome.refused,
    }


def _spread(values: Iterable[float | None]) -> dict[str, Any]:
    known = [value for value in values if value is not None]
    if not known:
        return {"mean": None, "std": None, "days": 0}
    return {"mean": float(np.mean(known)), "std": float(np.std(known)), "days": len(known)}


def _group_scores(outcomes: Sequence[Outcome], days: Mapping[str, Any]) -> dict[str, Any]:
    scores = {}
    for method in dict.fromkeys(name for outcome in outcomes for name in outcome.estimates):
        having = [outcome for outcome in outcomes if method in outcome.estimates]
        truth = np.concatenate([labels(outcome.day.scored) for outcome in having])
        pooled = r2(truth, np.concatenate([outcome.estimates[method] for outcome in having]))
        scores[method] = _spread(days[one.day.recording.name]["r2"][method] for one in having)
        scores[method]["pooled"] = pooled
    lengths = {bins for outcome in outcomes for bins in curve_lengths(outcome.day)}
    return {
        "recordings": [outcome.day.recording.name for outcome in outcomes],
        "headline": "spikes_only" if outcomes[0].day.group == TRAINING_DAYS else "affine",
        "r2": scores,
        "curve_bins": sorted(bins for bins in lengths if CURVE_POINT.format(bins) in scores),
        "bits_per_spike": _spread(outcome.bits_per_spike for outcome in outcomes),
    }


def markdown(report: Mapping[str, Any]) -> str:
    """One table for each group of days, and then all that was left out and why."""
    lines = [f"# {report['model']}: variance-weighted R²"]
    for group, scores in report["groups"].items():
        days = [report["recordings"][name] for name in scores["recordings"]]
        rows = [["Method", "Mean", "SD", "Pooled", *map(_text, scores["recordings"])]]
        for method, figures in scores["r2"].items():
            label = f"**{method}**" if method == scores["headline"] else method
            rows.append(_row(label, figures, [day["r2"].get(method) for day in days]))
        if (bits := scores["bits_per_spike"])["days"]:
            rows.append(_row("bits per spike", bits, [day["bits_per_spike"] for day in days]))
        rows.append(["bins scored", "", "", "", *(str(day["scored_bins"]) for day in days)])
        lines += ["", f"## {group.capitalize()}", "", *_table(rows)]
    lines += _differences(report["differences"])
    notes = [f"{method}: not applicable, since {why}." for method, why in report["not_applicable"].items()]
    notes += [f"{_text(name)} is not scored: {_text(why)}." for name, why in report["skipped"].items()]
    notes += [
        f"{_text(name)}, {method}: {why}"
        for name, day in report["recordings"].items()
        for method, why in day["refused"].items()
    ]
    return "\n".join([*lines, "", *(f"- {note}" for note in notes + report["warnings"])]).rstrip() + "\n"


def _row(label: str, figures: Mapping[str, Any], each_day: Sequence[float | None]) -> list[str]:
    return [label, *map(_number, [figures["mean"], figures["std"], figures.get("pooled"), *each_day])]


def comparison_markdown(report: Mapping[str, Any]) -> str:
    """The differences, and then each decoder's own tables."""
    head = ["# Decoders compared on the same bins", *_differences(report["differences"]), ""]
    own = (
        markdown(one | {"model": _text(name), "differences": []}) for name, one in report["decoders"].items()
    )
    return "\n".join([*head, *own])


def _differences(differences: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = []
    for group, members in groupby(differences, itemgetter("group")):
        rows = [["Method", "First", "Second", "R²", "Difference", "95% interval", "Days ahead", "Better"]]
        for one in members:
            first, second, (low, high) = _text(one["first"]), _text(one["second"]), one["interval"] or (0, 0)
            rows.append(
                [
                    one["method"],
                    first,
                    second,
                    ", ".join(map(_number, one["r2"])),
                    f"{one['difference']:+.3f}",
                    f"{low:+.3f} to {high:+.3f}" if one["interval"] else "needs two days",
                    f"{one['days_ahead']} of {one['days']}",
                    first if low > 0 else second if high < 0 else "unclear",
                ]
            )
        lines += ["", f"## Differences on {group}", "", *_table(rows)]
    return lines


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [rows[0], ["---"] + ["---:"] * (len(rows[0]) - 1), *rows[1:]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])] for name, *cells in rows)
    return [f"| {' | '.join(cells)} |" for cells in padded]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _text(name: str) -> str:
    """A file's name stays text in Markdown."""
    return re.sub(r"[\\|<>\[\]*`]", r"\\\g<0>", " ".join(name.split()))
