"""Differences between decoders that were scored on the same bins, with their intervals over days."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy import stats

from training.evaluate import METHODS
from training.evaluate.days import GROUPS

MIXED_DAYS = "days that only some were fitted on"
# What was recorded and the Wiener filter are the same for every decoder, and the curve would fill the table.
COMPARED = [method for method in METHODS if method not in ("recorded", "wiener", "curve")]
LIVE, LIKE_LIVE = "recorded", ("affine", "feedback")
CONFIDENCE = 0.95


def paired(first: Sequence[float], second: Sequence[float]) -> dict[str, Any]:
    """First minus second, day by day. Bins of one day are far from independent, so days are the sample."""
    differences = np.subtract(first, second)
    days, mean, interval = len(differences), float(differences.mean()), None
    if days > 1:
        reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, days - 1) * stats.sem(differences))
        interval = [mean - reach, mean + reach]
    return {
        "r2": [float(np.mean(first)), float(np.mean(second))],
        "difference": mean,
        "interval": interval,
        "days": days,
        "days_ahead": int((differences > 0).sum()),
    }


def differences(reports: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each pair of decoders by each method, and each decoder against what recorded sessions gave live."""
    pairs = [(a, method, b, method) for method in COMPARED for a, b in combinations(reports, 2)]
    pairs += [(name, method, name, LIVE) for method in LIKE_LIVE for name in reports]
    rows = []
    for first, method, second, other_method in pairs:
        by_group: dict[str, list[tuple[float, float]]] = {}
        for name, day in reports[first]["recordings"].items():
            other = reports[second]["recordings"][name]
            scores = day["r2"].get(method), other["r2"].get(other_method)
            if None not in scores:
                group = day["group"] if day["group"] == other["group"] else MIXED_DAYS
                by_group.setdefault(group, []).append(scores)
        names = {"method": method, "first": first, "second": LIVE if other_method == LIVE else second}
        rows += [
            {"group": group, **names, **paired(*zip(*days, strict=True))} for group, days in by_group.items()
        ]
    order = [*GROUPS, MIXED_DAYS]
    return sorted(rows, key=lambda row: order.index(row["group"]))
