"""Simulated inputs at FALCON M1's and ABIDE's sizes, and checkpoints to serve them with."""

import json
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from benchmarks.stock import random_model
from cortexserve.cohort import Cohort, write_cohort
from cortexserve.recording import Recording, write_recording
from cortexserve.simulate.cohorts import simulate_cohort
from cortexserve.simulate.recordings import simulate_recording


class Inputs:
    """Each is made in `folder` when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def recording(self) -> Recording:
        """20 minutes of 64 units and 16 muscles in 20 ms bins."""
        return simulate_recording(seconds=1200)

    @cached_property
    def cohort(self) -> Cohort:
        return simulate_cohort(subjects=1000, sites=8)

    def recording_file(self, seconds: int) -> Path:
        path = self.folder / f"recording-{seconds}.npz"
        if not path.exists():
            write_recording(path, self.recording[: seconds * 50])
        return path

    def cohort_file(self, subjects: int) -> Path:
        path = self.folder / f"cohort-{subjects}.npz"
        if not path.exists():
            write_cohort(path, self.cohort if subjects == 1000 else simulate_cohort(subjects, sites=4))
        return path

    def checkpoint(self, kind: str) -> Path:
        path = self.folder / kind
        if not path.exists() and kind == "tangent":
            options = ["--model", kind, "--data", str(self.cohort_file(1000)), "--out", str(path)]
            subprocess.run(
                [sys.executable, "-m", "training.abide", *options], check=True, capture_output=True
            )
        elif not path.exists():
            random_model(kind).save(path, {}, "Random weights, for timing.")
        return path


def calibration_json(recording: Recording) -> bytes:
    window = {"spikes": recording.spikes.tolist(), "emg": recording.emg.tolist()}
    return json.dumps({"windows": [window], "bin_size_s": recording.bin_size_s}).encode()
