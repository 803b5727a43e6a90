"""What is recognisably wrong with some bins, whether they come as a calibration or as feedback."""

from collections.abc import Collection

import numpy as np

from cortexserve.wire.decoding import Problem
from models.emg.calibration.bins import Bins
from models.emg.calibration.fitting import OTHER_UNIT, size_ratio
from models.emg.decoder import Calibration, Evidence
from models.emg.scaling import UnitStatistics
from models.emg.scores import moments, standard

# Lags are tried this far each way. The units lead their muscles by up to `LEAD_S`, and a decoder's output may
# be off by `SLACK_S` with no one at fault.
FARTHEST_S, LEAD_S, SLACK_S = 2.0, 0.25, 0.1
# Slow swings agree at any lag, so the mean over this long is taken out first.
SLOW_S = 1.0
# The EMG is out of step if, in step, it agrees with the units or the output by under this share of its best.
IN_STEP_WITH_UNITS, IN_STEP_WITH_OUTPUT = 0.5, 0.7
# The best lag must stand this far above chance: for the units as a share of it, for an output as a
# correlation.
CLEAR_COUPLING, CLEAR_CORRELATION = 0.25, 0.35
# A unit is dead at under this share of its usual rate, if that would have given it `FEWEST_SPIKES`.
DEAD_RATE, FEWEST_SPIKES = 0.1, 10
# With this share of the units dead, the array is at fault. EMG shows what the rest can do, so it allows more.
MOSTLY_DEAD, MOSTLY_DEAD_WITH_EMG = 0.5, 0.65
# Bins hold too little movement if their output and their EMG have under these shares of the usual variance.
STILL, STILL_EMG = 0.25, 0.1
# With nothing to compare with, they do if they fit under this R² and their EMG does not even double.
POOR_FIT = 0.45
# An electrode is off if its EMG varies this much less than it should, beside the other muscles'.
FLAT, FLAT_ALONE = 0.1, 0.015
# EMG that is further from the output than a constant would be must agree this well, as a drifted level does.
TRUST_IF_FAR = 0.85
# Correlations at which EMG plainly follows an output, and plainly does not.
FOLLOWS, UNRELATED = 0.65, 0.15


TOO_STILL = Problem("too_little_movement", "These bins hold little but rest: record every movement.")
REST_OR_NOISE = Problem(
    TOO_STILL.code, "The EMG holds little but rest or noise: check its recording, and record every movement."
)


def dead_array(bins: Bins, usual: UnitStatistics, most: float) -> Problem | None:
    """Whether over the share `most` of the units that should fire hardly do. Absent ones do not count."""
    expected = usual.rate * bins.live.sum() >= FEWEST_SPIKES
    if bins.columns is not None:
        expected &= bins.columns >= 0
    dead = (bins.statistics.rate < DEAD_RATE * usual.rate)[expected]
    if dead.sum() <= most * len(dead):
        return None
    return Problem(
        "array_silent", f"{dead.mean():.0%} of the units have all but stopped firing: check the array."
    )


def lag_behind_units(bins: Bins, r2: float) -> Problem | None:
    """Needs no decoder: whatever their tuning, units vary with the EMG most at a short lead.

    Regular trials can mimic a lag. EMG that fits well, by its cross-validated `r2`, is at least not early.
    """
    assert bins.emg is not None
    bin_size_s = bins.layout.bin_size_s
    counts = np.where(bins.live[:, None], np.sqrt(bins.spikes.clip(max=15), dtype=np.float32), np.nan)
    # Summed to about 50 ms, which leaves less noise and less work.
    size = max(1, round(0.05 / bin_size_s))
    step_s, whole = size * bin_size_s, len(counts) // size * size
    parts = (standard(part)[:whole].reshape(-1, size, part.shape[1]) for part in (counts, bins.emg))
    units, emg = (_quick(part.sum(axis=1), step_s) for part in parts)
    lags = _lags(len(emg), step_s)
    pairs = _shifted(units, emg, lags)
    coupling = np.array([((early.T @ late) ** 2).sum() / len(late) for early, late in pairs])
    chance = np.median(coupling)
    # With few pairs of a unit and a muscle, chance itself varies more from lag to lag.
    clear = chance * max(CLEAR_COUPLING, 7 * np.sqrt(2 / (units.shape[1] * emg.shape[1])))
    coupling = np.where((lags < 0) & (r2 > POOR_FIT), chance, coupling)
    return _out_of_step(coupling - chance, lags * size * bin_size_s, LEAD_S, clear, IN_STEP_WITH_UNITS)


def lag_behind_output(bins: Bins, output: np.ndarray) -> Problem | None:
    """`output` is a decoder's for the fitted bins. It shows a lag in far fewer bins than the units do."""
    assert bins.emg is not None
    bin_size_s, decoded = bins.layout.bin_size_s, np.full(bins.emg.shape, np.nan)
    decoded[bins.fitted] = np.where(np.isfinite(bins.labels), output, np.nan)
    decoded, emg = (_quick(_centred(part), bin_size_s) for part in (decoded, bins.emg))
    lags = _lags(len(bins), bin_size_s)
    products = np.array([np.vdot(early, late) for early, late in _shifted(decoded, emg, lags)])
    whole = np.sqrt(np.vdot(decoded, decoded)) * np.sqrt(np.vdot(emg, emg))
    return _out_of_step(products, lags * bin_size_s, SLACK_S, CLEAR_CORRELATION * whole, IN_STEP_WITH_OUTPUT)


def swapped_muscles(bins: Bins, output: np.ndarray) -> Problem | None:
    """Columns that follow each other's output and not their own. A fit would hide it, and drive the wrong
    ones."""
    correlations = standard(bins.labels).T @ standard(output) / len(output)
    own, best = correlations.diagonal(), correlations.argmax(axis=1)
    astray = (correlations.max(axis=1) > FOLLOWS) & (own < correlations.max(axis=1) - FOLLOWS / 2)
    # Crosstalk makes one column follow its neighbour. In a swap, the neighbour's column is astray too.
    if not (swapped := astray & astray[best]).any():
        return None
    names = tuple(np.compress(swapped, bins.layout.muscles).tolist())
    detail = f"The EMG of {', '.join(names)} fits other muscles: name its columns with muscles."
    return Problem("emg_columns_swapped", detail, names)


def is_still(emg: np.ndarray | None, output: np.ndarray, usual: Evidence) -> bool:
    """Weaker electrodes leave the output as lively as it was, and changed units leave the EMG so."""
    shares = ((output, STILL), (emg, STILL_EMG))
    return all(
        part is None or moments(part)[2].sum() < share * usual.emg_variance.sum() for part, share in shares
    )


def is_still_alone(emg: np.ndarray, r2: float) -> bool:
    totals = np.where(np.isfinite(emg), emg, moments(emg)[1]).sum(axis=1)
    low, high = np.quantile(totals, [0.05, 0.95])
    return bool(r2 < POOR_FIT and (high < 2 * low if low > 0 else 2 * high < low))


def screen(
    bins: Bins, output: np.ndarray, current: Calibration, trust: float, suspects: Collection[str] = ()
) -> tuple[list[Problem], np.ndarray]:
    """What bars these bins from joining the calibration that gave this `output`, and the muscles to leave
    out.

    They must agree with it by the share `trust` of what its own bins did. A muscle among the `suspects` is
    left out until it follows its output again.
    """
    usual, emg = current.evidence, bins.labels
    assert usual
    broken, unrelated = _faulty_muscles(emg, output, usual, np.isin(bins.layout.muscles, list(suspects)))
    faulty, sound = broken | unrelated, np.where(broken, np.nan, emg)
    if fault := dead_array(bins, current.statistics, MOSTLY_DEAD_WITH_EMG) or other_unit(bins, output):
        return [fault], faulty
    if not np.isfinite(sound).any():
        return unused(bins, faulty), faulty
    if is_still(sound, output, usual):
        return [TOO_STILL], faulty
    expected = np.sqrt(max(0, 1 - usual.error.sum() / (usual.emg_variance.sum() + 1e-30)))
    # With many muscles unrelated to their output, the fault is not in single electrodes.
    many = unrelated.any() and faulty.sum() > max(1, np.isfinite(emg).any(axis=0).sum() / 3)
    found = agreement(sound if many else np.where(faulty, np.nan, emg), output)
    if found < 0.9 * expected and (fault := lag_behind_output(bins, output)):
        return [fault], faulty
    if agreement(sound, output) < 0.9 * expected and (fault := swapped_muscles(bins, output)):
        return [fault], faulty
    error = moments((sound - output) ** 2)[1][~faulty].sum()
    if error > max(moments(sound)[2].sum(), usual.emg_variance.sum()):
        trust = max(trust, TRUST_IF_FAR)
    detail = "The EMG has little to do with what the session decodes: check that it belongs to these spikes."
    return [Problem("emg_unrelated", detail)] if many or found < trust * expected else [], faulty


def other_unit(bins: Bins, output: np.ndarray) -> Problem | None:
    ratio = size_ratio(bins.labels, output)
    if 1 / OTHER_UNIT < ratio < OTHER_UNIT:
        return None
    return Problem(
        "emg_unit_changed",
        f"The EMG is {ratio:.2g} times the size of the session's output. Send it in the same unit, or "
        "calibrate with mode=replace to change the output's unit.",
    )


def _faulty_muscles(
    emg: np.ndarray, output: np.ndarray, usual: Evidence, suspects: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Those whose EMG is far too still or too large for the output, and those that have stopped following
    it."""
    output = np.where(np.isfinite(emg), output, np.nan)
    (counts, mean, variance), own_variance = moments(emg), moments(output)[2]
    if not (judged := (counts > 1) & (own_variance > 0)).any():
        return judged, judged
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = np.sqrt(variance / np.minimum(own_variance, usual.emg_variance))
        size = np.sqrt((variance + mean**2) / (usual.emg_variance + usual.emg_mean**2))
    follows = (standard(emg) * standard(output)).sum(axis=0) / np.maximum(counts, 1)
    # A muscle that should be quiet in these bins shows nothing by being so, nor one that never followed well.
    active, followed = own_variance > STILL * usual.emg_variance, usual.error < usual.emg_variance / 2
    flat = spread < FLAT * min(1, np.nanmedian(spread[judged]))
    broken = judged & ((size > OTHER_UNIT) | (flat & (active | suspects)))
    unrelated = np.where(suspects, follows < FOLLOWS * 2 / 3, active & (follows < UNRELATED))
    return broken, judged & followed & unrelated & ~broken


def faulty_alone(bins: Bins, r2_per_muscle: list[float | None]) -> np.ndarray:
    """Those whose EMG both varies far less than the other muscles' and cannot be fitted."""
    counts, _, variance = moments(bins.labels)
    unfitted = np.array([score is not None and score < 0.05 for score in r2_per_muscle])
    return unfitted & (variance < FLAT_ALONE**2 * np.median(variance[counts > 0]))


def unused(bins: Bins, muscles: np.ndarray) -> list[Problem]:
    """Name the muscles whose EMG is left out: these, those that were stuck, and those that had none."""
    missing = ~np.isfinite(bins.labels).any(axis=0) & ~bins.stuck & ~muscles
    causes = {
        "emg_channel_faulty": (bins.stuck | muscles, "is flat, railed or noise: check the electrode"),
        "emg_channel_missing": (missing, "is missing"),
    }
    return [
        Problem(code, f"The EMG of {', '.join(names)} {cause}. It was not fitted.", names)
        for code, (chosen, cause) in causes.items()
        if (names := tuple(np.compress(chosen, bins.layout.muscles).tolist()))
    ]


def agreement(emg: np.ndarray, output: np.ndarray) -> float:
    """The correlation over all muscles, each about its own mean."""
    emg, output = _centred(emg), _centred(np.where(np.isfinite(emg), output, np.nan))
    return float(np.vdot(emg, output) / (np.sqrt(np.vdot(emg, emg) * np.vdot(output, output)) + 1e-300))


def _out_of_step(
    agreement: np.ndarray, lags_s: np.ndarray, lead_s: float, clear: float, share: float
) -> Problem | None:
    best = int(agreement.argmax())
    in_step = agreement[(lags_s >= -SLACK_S - 1e-9) & (lags_s <= lead_s + 1e-9)].max()
    if agreement[best] <= clear or in_step >= share * agreement[best]:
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


def _quick(values: np.ndarray, bin_size_s: float) -> np.ndarray:
    half = max(1, round(SLOW_S / bin_size_s / 2))
    sums = np.pad(values, ((half + 1, half), (0, 0))).cumsum(axis=0, dtype=float)
    return values - ((sums[2 * half + 1 :] - sums[: -2 * half - 1]) / (2 * half + 1)).astype(values.dtype)


def _centred(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values - moments(values)[1])
