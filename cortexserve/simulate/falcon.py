"""The simulated animal in the files of FALCON M1, to rehearse a submission on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.files import replacing
from cortexserve.recording import Recording
from cortexserve.recording.files import import_extra
from cortexserve.simulate.recordings import simulate_recording

DANDISET = "000941"
HELD_IN_DATES = ("20120924", "20120926", "20120927", "20120928")
HELD_OUT_DATES = ("20121004", "20121017", "20121024")
BIN_SIZE_S = 0.02


def write_dandiset(
    folder: Path, *, calibration_s: float, minival_s: float, held_out_s: float, seed: int = 0
) -> list[Path]:
    """Lay out `folder/000941` as `dandi download` does, and return its files.

    As in the real one, each minival file is the beginning of that day's calibration file.
    """
    return [
        write_falcon_nwb(
            folder / DANDISET / subject / f"{subject}_ses-{date}_behavior+ecephys.nwb",
            falcon_day(date, seconds, seed),
        )
        for subject, dates, seconds in [
            ("sub-MonkeyL-held-in-calib", HELD_IN_DATES, calibration_s),
            ("sub-MonkeyL-held-in-minival", HELD_IN_DATES, minival_s),
            ("sub-MonkeyL-held-out-calib", HELD_OUT_DATES, held_out_s),
        ]
        for date in dates
    ]


def write_test_phase(folder: Path, *, after_s: float, seconds: float, seed: int = 0) -> list[Path]:
    """Write the private split into `folder`: the `seconds` that follow the first `after_s` of each day."""
    return [
        write_falcon_nwb(
            folder / f"L_{date}_held_{'in' if date in HELD_IN_DATES else 'out'}_eval.nwb",
            falcon_day(date, after_s + seconds, seed)[round(after_s / BIN_SIZE_S) :],
        )
        for date in HELD_IN_DATES + HELD_OUT_DATES
    ]


def falcon_day(date: str, seconds: float, seed: int = 0) -> Recording:
    """One of M1's dates, with a fifth of the bins outside the mask."""
    day = simulate_recording(seconds=seconds, day=(HELD_IN_DATES + HELD_OUT_DATES).index(date), seed=seed)
    return replace(day, mask=np.arange(len(day)) % 100 >= 20)


def write_falcon_nwb(path: Path, recording: Recording) -> Path:
    """Its muscles are read back in alphabetical order."""
    ends = (np.arange(len(recording)) * recording.bin_size_s).round(4)
    trains = spike_times_of(recording.spikes, ends, recording.bin_size_s)
    with new_nwb(path, trains, recording.unit_ids) as file:
        add_falcon_emg(file, recording.emg, recording.muscles, ends, recording.mask)
    return path


def spike_times_of(counts: np.ndarray, ends: np.ndarray, bin_size_s: float) -> list[np.ndarray]:
    """One array of times per unit, which gives `counts` in the bins that end at `ends`."""
    random = np.random.default_rng(0)
    return [
        np.sort(np.repeat(ends, column) - bin_size_s * random.uniform(0.01, 0.99, column.sum()))
        for column in counts.T
    ]


@contextmanager
def new_nwb(
    path: Path, spike_times: Sequence[np.ndarray] | None = None, unit_ids: Sequence[str] | None = None
) -> Iterator[Any]:
    """Yield an NWB file with these units, to add series to. It is written when the block ends."""
    pynwb = import_extra("pynwb")
    from hdmf.common import VectorData, VectorIndex

    file = pynwb.NWBFile("simulated", path.stem, datetime(2012, 9, 24, tzinfo=UTC))
    if spike_times is not None:
        times = VectorData(name="spike_times", description="seconds", data=np.concatenate(spike_times))
        ends = np.cumsum([len(train) for train in spike_times]).astype(np.uint32)
        index = VectorIndex(name="spike_times_index", data=ends, target=times)
        ids = [int(unit) for unit in unit_ids] if unit_ids else list(range(len(spike_times)))
        file.units = pynwb.misc.Units(name="units", id=ids, columns=[times, index])
    yield file
    with replacing(path) as scratch, pynwb.NWBHDF5IO(scratch, "w") as io:
        io.write(file)


def add_falcon_emg(
    file: Any, emg: np.ndarray, muscles: Sequence[str], timestamps: np.ndarray, mask: np.ndarray
) -> None:
    pynwb = import_extra("pynwb")
    container = pynwb.behavior.BehavioralTimeSeries(name="preprocessed_emg")
    for name, column in zip(muscles, emg.T, strict=True):
        container.create_timeseries(name=name, data=column.astype(float), unit="mV", timestamps=timestamps)
    file.add_acquisition(container)
    file.add_acquisition(pynwb.TimeSeries(name="eval_mask", data=mask, unit="n/a", timestamps=timestamps))
    file.add_trial(start_time=float(timestamps[0]), stop_time=float(timestamps[-1]))
