"""Recordings for tests: other labs' NWB series, and raw EMG."""

import numpy as np
from pynwb import TimeSeries


def add_series(file, name, data, **timing):
    """`timing` is `timestamps`, or `rate` and `starting_time`; other TimeSeries options pass through too."""
    file.add_acquisition(TimeSeries(name=name, data=data, unit="mV", **timing))


def assert_same_recording(one, other):
    for field in ("spikes", "emg", "mask"):
        np.testing.assert_array_equal(getattr(one, field), getattr(other, field), strict=True)
    assert (one.muscles, one.bin_size_s, one.unit_ids) == (other.muscles, other.bin_size_s, other.unit_ids)


def raw_emg(seconds, rate_hz, muscles=2, seed=0):
    """Noise whose size swells once a second, with mains hum and an offset, and that size in each sample."""
    times = np.arange(round(seconds * rate_hz))[:, None] / rate_hz
    size = 0.2 + np.sin(np.pi * times + np.arange(muscles)) ** 4
    noise = np.random.default_rng(seed).normal(size=size.shape)
    return size * noise + 0.5 * np.sin(2 * np.pi * 60 * times) + 3, size


def falcon_envelope(raw, rate_hz):
    """The eight stages, by the filters that FALCON's own files were made with."""
    from preproc import filtering

    notched = filtering.apply_notch_filt(raw.copy(), rate_hz, [60, 180, 200, 300, 400], [2] * 5)
    rectified = filtering.rectify(filtering.apply_butter_filt(notched, rate_hz, "high", 65))
    scaled = filtering.apply_scaling(filtering.apply_clipping(rectified, 0.99), 0.95)
    return filtering.apply_butter_filt(np.abs(filtering.resample_column(scaled, 50, rate_hz)), 50, "low", 10)
