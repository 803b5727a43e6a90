"""Raw EMG to its envelope, by the eight stages of FALCON M1 and the CortexFM card.

Every filter is zero-phase and the scale comes from the whole signal, so this makes labels from a finished
recording. It is not for a live stream.
"""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.binning import bin_spikes, check_bin_size
from cortexserve.errors import InputError

NOTCHES_HZ = (60, 180, 200, 300, 400)
NOTCH_WIDTH_HZ = 2
HIGH_PASS_HZ = 65
LOW_PASS_HZ = 10
ORDER = 4
CLIP_QUANTILE = 0.99
SCALE_QUANTILE = 0.95
MIN_RATE_HZ = 150  # any slower, and the high-pass leaves almost nothing
MIN_BINS = 3 * (ORDER + 1) + 1  # one more than the low-pass pads with
MISSING_SHARE = 0.1


def emg_envelope(raw: ArrayLike, rate_hz: float, bin_size_s: float) -> np.ndarray:
    """The envelope, float32 (bins, muscles), of `raw` (samples, muscles); a flat array is one muscle.

    Row k is the envelope k × `bin_size_s` after the first sample. 1 is the 0.95 quantile of all muscles'
    rectified samples. NaN samples are missing: the bins around a run of them are NaN, and no others.
    """
    samples = _check(raw, rate_hz, bin_size_s)
    missing = np.isnan(samples.T)
    rectified = np.empty(missing.shape, np.float32)
    for muscle, gaps in enumerate(missing):
        rectified[muscle] = _rectify(samples[:, muscle].astype(np.float64), gaps, rate_hz)

    present = rectified[~missing]
    scale, ceiling = np.quantile(present, [SCALE_QUANTILE, CLIP_QUANTILE], overwrite_input=True)
    if scale == 0:
        raise InputError("The raw EMG is flat, so it has no envelope. Check that it holds the signal.")
    columns = [
        _smooth(np.minimum(row, ceiling, dtype=np.float64) / scale, gaps, rate_hz, bin_size_s)
        for row, gaps in zip(rectified, missing, strict=True)
    ]
    return np.stack(columns, axis=1, dtype=np.float32)


def bin_with_emg(
    spike_times: Iterable[ArrayLike],
    raw: ArrayLike,
    rate_hz: float,
    bin_size_s: float,
    *,
    start_s: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Counts and envelope on one time axis. `start_s` is the time of `raw`'s first sample.

    As in FALCON, each row pairs the envelope at one moment with the spikes of the bin that ends then.
    """
    emg = emg_envelope(raw, rate_hz, bin_size_s)
    return bin_spikes(spike_times, bin_size_s, len(emg) * bin_size_s, start_s=start_s - bin_size_s), emg


def _check(raw: ArrayLike, rate_hz: float, bin_size_s: float) -> np.ndarray:
    check_bin_size(bin_size_s)
    if not MIN_RATE_HZ <= rate_hz < math.inf:
        raise InputError(
            f"Raw EMG needs at least {MIN_RATE_HZ} samples a second for its {HIGH_PASS_HZ} Hz high-pass, and "
            f"this has {rate_hz:g}. Give the rate in hertz; if it is an envelope already, use it as it is."
        )
    if rate_hz * bin_size_s < 1 - 1e-6:
        raise InputError(f"Bins of {bin_size_s:g} s are shorter than one sample of the EMG: use larger bins.")
    try:
        samples = np.asarray(raw)
    except ValueError:
        raise InputError("The rows of raw EMG differ in length: give each one value per muscle.") from None
    if samples.ndim not in (1, 2) or samples.size == 0 or samples.dtype.kind not in "iuf":
        raise InputError("Raw EMG must hold numbers, shaped samples × muscles.")
    samples = samples.reshape(len(samples), -1)
    if samples.shape[1] > len(samples):
        raise InputError(f"Raw EMG must be shaped samples × muscles, not {samples.shape}: transpose it.")
    if (len(samples) - 1) / (rate_hz * bin_size_s) < MIN_BINS - 1 - 1e-6:
        raise InputError(
            f"The raw EMG lasts {len(samples) / rate_hz:g} s, which is too short to filter: "
            f"give at least {MIN_BINS * bin_size_s:g} s."
        )
    if np.isinf(samples).any():
        raise InputError("The raw EMG holds infinite values. Mark missing samples with NaN.")
    if np.isnan(samples).all():
        raise InputError("Every sample of the raw EMG is NaN. Check that it holds the signal.")
    return samples


def _rectify(values: np.ndarray, gaps: np.ndarray, rate_hz: float) -> np.ndarray:
    from scipy import signal

    values = _bridge(values, gaps)
    if np.ptp(values) == 0:  # filtering a constant leaves rounding noise, which scaling would blow up
        return np.zeros_like(values)
    for hertz in NOTCHES_HZ:
        if hertz + NOTCH_WIDTH_HZ / 2 < rate_hz / 2:
            values = signal.filtfilt(*signal.iirnotch(hertz, hertz / NOTCH_WIDTH_HZ, fs=rate_hz), values)
    # Second-order sections stay stable at 30 kHz, where one polynomial loses its precision.
    high_pass = signal.butter(ORDER, HIGH_PASS_HZ, "highpass", fs=rate_hz, output="sos")
    return np.abs(signal.sosfiltfilt(high_pass, values))


def _smooth(values: np.ndarray, gaps: np.ndarray, rate_hz: float, bin_size_s: float) -> np.ndarray:
    from scipy import ndimage, signal

    per_bin = rate_hz * bin_size_s
    envelope = np.abs(_resample(_bridge(values, gaps), per_bin))
    if LOW_PASS_HZ * bin_size_s < 0.49:  # from 50 ms on, resampling has removed all above 10 Hz
        low_pass = signal.butter(ORDER, LOW_PASS_HZ, fs=1 / bin_size_s, output="sos")
        envelope = signal.sosfiltfilt(low_pass, envelope)
    if gaps.any():
        reach = round(max(2 * per_bin, rate_hz / (2 * LOW_PASS_HZ)))
        share = ndimage.uniform_filter1d(gaps.astype(np.float32), 2 * reach + 1)
        centres = (np.arange(len(envelope)) * per_bin).astype(int).clip(max=len(gaps) - 1)
        envelope[share[centres] > MISSING_SHARE] = np.nan
    return envelope


def _resample(values: np.ndarray, per_bin: float) -> np.ndarray:
    from scipy import signal

    bins = math.ceil(len(values) / per_bin - 1e-6)
    ratio = Fraction(per_bin).limit_denominator(100)
    if abs(ratio / per_bin - 1) * len(values) > 0.01 * per_bin:
        # A near fraction would let the envelope slide against the spikes, so move to a rate that is exact.
        ratio = Fraction(math.ceil(per_bin))
        places = np.arange(0, len(values) - 0.5, per_bin / ratio.numerator)
        values = np.interp(places, np.arange(len(values)), values)
    return signal.resample_poly(values, ratio.denominator, ratio.numerator)[:bins]


def _bridge(values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Draw straight lines across the gaps, in place, so that the filters carry no NaN."""
    if gaps.all():
        values[:] = 0
    elif gaps.any():
        values[gaps] = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), values[~gaps])
    return values
