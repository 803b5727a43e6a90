"""What is recognisably wrong with some bins, whether they come as a calibration or as feedback."""

import numpy as np

from cortexserve.wire.decoding import Problem
from models.emg.calibration.bins import Bins
from models.emg.calibration.fitting import OTHER_UNIT, size_ratio
from models.emg.calibration.updating import moments
from models.emg.decoder import Evidence
from models.emg.scaling import UnitStatistics

# Lags are tried this far each way. The units lead their muscles by up to `LEAD_S`, and a decoder's output
# may be off by `SLACK_S` with no one at fault.
FARTHEST_S, LEAD_S, SLACK_S = 2.0, 0.3, 0.1
# The EMG is out of step if, in step, it agrees with the units or the output by under this share of its best.
IN_STEP = 0.75
# Chance alone makes a best lag this many times better than the median one.
CLEAR_PEAK = 1.6
# A unit is dead at under this share of its usual rate, if that would have given it `FEWEST_SPIKES`.
DEAD_RATE, FEWEST_SPIKES = 0.1, 10
# A muscle's lead is off if its EMG varies this much less than the output, beside the other muscles'.
FLAT = 0.1


def dead_share(bins: Bins, usual: UnitStatistics) -> float:
    """The share of the units that should fire in these bins and hardly do. Absent ones do not count."""
    expected = usual.rate * bins.live.sum() >= FEWEST_SPIKES
    if bins.columns is not None:
        expected &= bins.columns >= 0
    dead = bins.statistics.rate < DEAD_RATE * usual.rate
    return float(dead[expected].mean()) if expected.any() else 0.0


def dead_array(share: float) -> Problem:
    return Problem("array_silent", f"{share:.0%} of the units have all but stopped firing: check the array.")


def lag_behind_units(bins: Bins) -> Problem | None:
    """Needs no decoder: whatever their tuning, units vary with the EMG most at a short lead."""
    assert bins.emg is not None
    bin_size_s = bins.layout.bin_size_s
    inputs = _standard(np.where(bins.live[:, None], np.sqrt(bins.spikes.clip(max=15)), np.nan))
    # Summed to about 50 ms, which leaves less noise and less work.
    size = max(1, round(0.05 / bin_size_s))
    units, emg = (
        part[: len(part) // size * size].reshape(-1, size, part.shape[1]).sum(axis=1)
        for part in (inputs, _standard(bins.emg))
    )
    lags = _lags(len(emg), size * bin_size_s)
    coupling = np.array([((early.T @ late) ** 2).sum() for early, late in _shifted(units, emg, lags)])
    return _out_of_step(
        np.sqrt(coupling), lags * size * bin_size_s, LEAD_S, CLEAR_PEAK * np.median(coupling) ** 0.5
    )


def lag_behind_output(bins: Bins, output: np.ndarray) -> Problem | None:
    """`output` is a decoder's for the fitted bins. It shows a lag in far fewer bins than the units do."""
    assert bins.emg is not None
    decoded = np.full(bins.emg.shape, np.nan)
    decoded[bins.fitted] = np.where(np.isfinite(bins.labels), output, np.nan)
    decoded, emg = _centred(decoded), _centred(bins.emg)
    lags = _lags(len(bins), bins.layout.bin_size_s)
    agreement = np.array([np.vdot(early, late) for early, late in _shifted(decoded, emg, lags)])
    whole = np.sqrt(np.vdot(decoded, decoded) * np.vdot(emg, emg))
    return _out_of_step(agreement, lags * bins.layout.bin_size_s, SLACK_S, 0.4 * whole)


def other_unit(bins: Bins, output: np.ndarray) -> Problem | None:
    ratio = size_ratio(bins.labels, output)
    if 1 / OTHER_UNIT < ratio < OTHER_UNIT:
        return None
    return Problem(
        "emg_unit_changed",
        f"The EMG is {ratio:.2g} times the size of the session's output. Send it in the same unit, or "
        "calibrate with mode=replace to change the output's unit.",
    )


def faulty_muscles(bins: Bins, output: np.ndarray, usual: Evidence | None) -> np.ndarray:
    """Those whose EMG, beside the other muscles', is far too still, too large or too small for the output."""
    emg = bins.labels
    counts, mean, variance = moments(emg)
    _, own_mean, own_variance = moments(np.where(np.isfinite(emg), output, np.nan))
    judged = (counts > 1) & (own_variance > 0) & (variance > 0)
    if judged.sum() < 2:
        return np.zeros(len(mean), bool)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = np.sqrt(variance / own_variance)
        size = np.sqrt((variance + mean**2) / (own_variance + own_mean**2))
        spread, size = spread / np.median(spread[judged]), size / np.median(size[judged])
    return judged & ((spread < FLAT) | (size > OTHER_UNIT))


def unused(bins: Bins, muscles: np.ndarray) -> list[Problem]:
    """Name the muscles whose EMG is left out: these, those that were stuck, and those that had none."""
    missing = ~np.isfinite(bins.labels).any(axis=0) & ~bins.stuck & ~muscles
    causes = {
        "emg_channel_faulty": (
            bins.stuck | muscles,
            "is flat, railed or far out of scale: check the electrode",
        ),
        "emg_channel_missing": (missing, "is missing"),
    }
    return [
        Problem(
            code,
            f"The EMG of {', '.join(np.compress(chosen, bins.layout.muscles))} {cause}. It was not fitted.",
        )
        for code, (chosen, cause) in causes.items()
        if chosen.any()
    ]


def agreement(emg: np.ndarray, output: np.ndarray) -> float:
    """The correlation over all muscles, each about its own mean."""
    emg, output = _centred(emg), _centred(np.where(np.isfinite(emg), output, np.nan))
    return float(np.vdot(emg, output) / (np.sqrt(np.vdot(emg, emg) * np.vdot(output, output)) + 1e-300))


def _out_of_step(agreement: np.ndarray, lags_s: np.ndarray, lead_s: float, clear: float) -> Problem | None:
    best = int(agreement.argmax())
    in_step = agreement[(lags_s >= -SLACK_S - 1e-9) & (lags_s <= lead_s + 1e-9)].max()
    if agreement[best] <= clear or in_step >= IN_STEP * agreement[best]:
        return None
    lag_s = lags_s[best] - (lead_s - SLACK_S) / 2
    return Problem(
        "emg_misaligned",
        f"The EMG is about {abs(lag_s):.1f} s {'late' if lag_s > 0 else 'early'} against the spikes: put "
        "both on one clock.",
    )


def _lags(bins: int, bin_size_s: float) -> np.ndarray:
    farthest = min(round(FARTHEST_S / bin_size_s), bins // 2)
    step = max(1, farthest // 40)
    return np.arange(-(farthest // step), farthest // step + 1) * step


def _shifted(first: np.ndarray, second: np.ndarray, lags: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each lag, the rows of `first`, and those of `second` so many bins later."""
    bins = len(first)
    return [
        (first[max(0, -lag) : bins - max(0, lag)], second[max(0, lag) : bins + min(0, lag)]) for lag in lags
    ]


def _centred(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values - moments(values)[1])


def _standard(values: np.ndarray) -> np.ndarray:
    _, mean, variance = moments(values)
    return np.nan_to_num((values - mean) / np.sqrt(np.where(variance > 0, variance, 1))).astype(np.float32)
