"""Timing a call, and printing the results as rows of one table."""

import time
from collections.abc import Callable, Sequence

import numpy as np


def timings(
    call: Callable[[], object], seconds: float = 1.0, least: int = 5, warm_up: int = 3
) -> list[float]:
    for _ in range(warm_up):
        call()
    times, began = [], time.perf_counter()
    while len(times) < least or time.perf_counter() - began < seconds:
        before = time.perf_counter()
        call()
        times.append(time.perf_counter() - before)
    return times


def heading(title: str) -> None:
    print(f"\n{title:<62}{'p50 ms':>11}{'p99 ms':>11}{'items/s':>11}{'peak MB':>9}", flush=True)


def row(name: str, times: Sequence[float], items: int = 1, peak_mb: float | None = None) -> None:
    """`items` are the bins, windows or subjects in one timed call, or 0 where a rate means nothing."""
    p50, p99 = np.quantile(times, [0.5, 0.99])
    memory = "" if peak_mb is None else f"{peak_mb:.0f}"
    rate = f"{items / np.mean(times):,.0f}" if items else ""
    print(f"  {name:<60}{p50 * 1e3:>11.3f}{p99 * 1e3:>11.3f}{rate:>11}{memory:>9}", flush=True)
