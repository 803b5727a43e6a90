"""NWB files for tests: FALCON M1's layout, a whole dandiset of it, and other labs' layouts."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from hdmf.common import VectorData, VectorIndex
from pynwb import NWBHDF5IO, NWBFile, TimeSeries
from pynwb.behavior import BehavioralTimeSeries
from pynwb.misc import Units

from cortexserve.simulate.recordings import simulate_recording

HELD_IN_DATES = ("20120924", "20120926", "20120927", "20120928")
HELD_OUT_DATES = ("20121004", "20121017", "20121024")


@contextmanager
def new_nwb(path, spike_times=None, unit_ids=None):
    """Yield an NWB file with these units, to add series to; it is written when the block ends."""
    file = NWBFile("simulated", path.stem, datetime(2012, 9, 24, tzinfo=UTC))
    if spike_times is not None:
        times = VectorData(name="spike_times", description="seconds", data=np.concatenate(spike_times))
        ends = np.cumsum([len(train) for train in spike_times]).astype(np.uint32)
        index = VectorIndex(name="spike_times_index", data=ends, target=times)
        ids = [int(unit) for unit in unit_ids or range(len(spike_times))]
        file.units = Units(name="units", id=ids, columns=[times, index])
    yield file
    path.parent.mkdir(parents=True, exist_ok=True)
    with NWBHDF5IO(path, "w") as io:
        io.write(file)


def add_series(file, name, data, **timing):
    """`timing` is `timestamps`, or `rate` and `starting_time`; other TimeSeries options pass through too."""
    file.add_acquisition(TimeSeries(name=name, data=data, unit="mV", **timing))


def add_falcon_emg(file, emg, muscles, timestamps, mask):
    container = BehavioralTimeSeries(name="preprocessed_emg")
    for name, column in zip(muscles, emg.T, strict=True):
        container.create_timeseries(name=name, data=column.astype(float), unit="mV", timestamps=timestamps)
    file.add_acquisition(container)
    add_series(file, "eval_mask", mask, timestamps=timestamps)
    file.add_trial(start_time=float(timestamps[0]), stop_time=float(timestamps[-1]))


def spike_times_of(counts, ends, bin_size_s):
    """One array of times per unit, which gives `counts` in the bins that end at `ends`."""
    random = np.random.default_rng(0)
    return [
        np.sort(np.repeat(ends, column) - bin_size_s * random.uniform(0.01, 0.99, column.sum()))
        for column in counts.T
    ]


def write_falcon_nwb(path, recording):
    """Write `recording` as FALCON M1 does. Muscles come back in alphabetical order."""
    ends = (np.arange(len(recording)) * recording.bin_size_s).round(4)
    with new_nwb(
        path, spike_times_of(recording.spikes, ends, recording.bin_size_s), recording.unit_ids
    ) as file:
        add_falcon_emg(file, recording.emg, recording.muscles, ends, recording.mask)
    return path


def falcon_day(date, seconds, seed=0):
    """The simulated animal on one of M1's dates, with a fifth of the bins outside the mask."""
    day = simulate_recording(seconds=seconds, day=(HELD_IN_DATES + HELD_OUT_DATES).index(date), seed=seed)
    return replace(day, mask=np.arange(len(day)) % 100 >= 20)


def write_dandiset(folder, *, calibration_s=30.0, minival_s=4.0, held_out_s=30.0, seed=0):
    """Lay out `folder/000941` as `dandi download` does, and return it.

    As in the real one, each minival file is the beginning of that day's calibration file.
    """
    root = folder / "000941"
    for split, dates, seconds in [
        ("held-in-calib", HELD_IN_DATES, calibration_s),
        ("held-in-minival", HELD_IN_DATES, minival_s),
        ("held-out-calib", HELD_OUT_DATES, held_out_s),
    ]:
        subject = f"sub-MonkeyL-{split}"
        for date in dates:
            path = root / subject / f"{subject}_ses-{date}_behavior+ecephys.nwb"
            write_falcon_nwb(path, falcon_day(date, seconds, seed))
    (root / "dandiset.yaml").write_text("identifier: DANDI:000941\n")
    return root


def write_test_phase(folder, *, after_s=30.0, seconds=4.0, seed=0):
    """Write the private split's `L_<date>_held_{in,out}_eval.nwb` files into `folder`, and return them.

    Each holds the `seconds` that follow the first `after_s` of its day, which calibration has not seen.
    """
    return [
        write_falcon_nwb(
            folder / f"L_{date}_held_{'in' if date in HELD_IN_DATES else 'out'}_eval.nwb",
            falcon_day(date, after_s + seconds, seed)[round(after_s / 0.02) :],
        )
        for date in HELD_IN_DATES + HELD_OUT_DATES
    ]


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
