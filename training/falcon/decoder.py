"""Any of our decoders behind FALCON's interface, and FALCON's own evaluator run on it."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
from falcon_challenge.config import FalconConfig, FalconTask
from falcon_challenge.interface import BCIDecoder

from cortexserve.counts import as_counts
from cortexserve.errors import InputError
from cortexserve.simulate.falcon import DANDISET
from models.emg.calibration.files import Fit
from models.emg.session import Session, step_together
from training.falcon.bundle import M1_DAYS, day_of, read_bundle


class CortexFMFalconDecoder(BCIDecoder):
    """Decodes each row of a batch in a session of its own, with the calibration of its own day."""

    def __init__(
        self,
        bundle: str | Path,
        task_config: FalconConfig | None = None,
        batch_size: int = 4,
        device: str = "auto",
    ) -> None:
        task_config = task_config or FalconConfig(task=FalconTask.m1)
        if task_config.task != FalconTask.m1:
            raise InputError("This decoder is for FALCON M1: give FalconConfig(task=FalconTask.m1).")
        super().__init__(task_config, batch_size)
        self.decoder, self.calibrations = read_bundle(Path(bundle), device)
        self._sessions: list[Session] = []

    def calibration_for(self, tag: str | Path) -> Fit:
        day = day_of(tag)
        if day not in self.calibrations:
            raise InputError(
                f"The bundle has no calibration for {day}, only for {', '.join(self.calibrations)}. "
                "Bundle again with that day's calibration file.",
                "unknown_day",
            )
        return self.calibrations[day]

    def reset(self, dataset_tags: Sequence[str | Path] = ()) -> None:
        """Start afresh on these files or dates, one for each row of the batch."""
        self._sessions = []  # a refused reset must not leave the previous days in force
        self._sessions = [
            Session(self.decoder, self.calibration_for(tag), reuse=True) for tag in dataset_tags
        ]
        if self._sessions:
            # FALCON's files hold the muscles in alphabetical order, whatever the checkpoint's is.
            self._muscles = np.argsort([name.casefold() for name in self._sessions[0].muscles])

    def predict(self, neural_observations: np.ndarray) -> np.ndarray:
        """One bin of counts (rows, units) to a new array of EMG (rows, muscles)."""
        counts = as_counts(neural_observations)
        if len(counts) != len(self._sessions):
            raise InputError(f"Call reset with one tag for each of the {len(counts)} rows before predict.")
        return np.concatenate(step_together(self._sessions, list(counts[:, None])))[:, self._muscles]

    def on_done(self, dones: np.ndarray) -> None:
        """M1 is decoded continuously, so the end of a trial changes nothing."""


def run_evaluator(
    decoder: CortexFMFalconDecoder, data: Path, phase: str, remote: bool = False
) -> dict[str, float]:
    """FALCON's metrics for a phase. A remote run writes its predictions to $PREDICTION_PATH and has none.

    `data` is the dandiset, or the folder that holds it as `m1` or `000941`.
    """
    from falcon_challenge.evaluator import FalconEvaluator  # sets up the root logger

    files = _phase_files(data, phase)
    _check_days(decoder, files, phase)
    if remote and not os.environ.get("PREDICTION_PATH"):
        raise InputError("A remote run needs PREDICTION_PATH, which docker/falcon.Dockerfile sets.")
    evaluator = FalconEvaluator(eval_remote=remote, split="m1", dataloader_workers=0)
    evaluator.get_eval_files = lambda phase: files
    # The evaluator takes these paths from the environment alone, and unpickles the files that it writes.
    with tempfile.TemporaryDirectory() as scratch:
        paths = {"PREDICTION_PATH_LOCAL": f"{scratch}/prediction.pkl", "GT_PATH": f"{scratch}/truth.pkl"}
        with patch.dict(os.environ, paths), redirect_stdout(sys.stderr):
            result = evaluator.evaluate(decoder, phase)
    metrics = result["submission_result"][f"{phase}_split_m1"] if result else {}
    return {name: float(value) for name, value in metrics.items()}


def _phase_files(data: Path, phase: str) -> list[Path]:
    pattern = "eval" if phase == "test" else "*minival"
    for root in (data / "m1", data / DANDISET, data):
        for folder in sorted(root.glob(pattern)):
            if files := sorted(folder.glob("*val*.nwb")):
                return files
    remedy = (
        "Only EvalAI has the test files." if phase == "test" else f"Give the folder {DANDISET} as --data."
    )
    raise InputError(f"{data} has no folder {pattern} with NWB files. {remedy}")


def _check_days(decoder: CortexFMFalconDecoder, files: Sequence[Path], phase: str) -> None:
    """Refuse at once what the evaluator would only fail on after decoding."""
    for file in files:
        decoder.calibration_for(file)
    days = {day_of(file) for file in files}
    groups = [name for name, group in M1_DAYS.items() if days & set(group)]
    needed = {day for name in groups + ["held-out"] * (phase == "test") for day in M1_DAYS[name]}
    if days != needed or len(files) != len(days):
        raise InputError(
            f"FALCON scores whole groups of M1's days, one file each. This phase has {len(files)} files of "
            f"{', '.join(sorted(days))}, but needs {', '.join(sorted(needed)) or 'those of M1'}. "
            "Score other recordings with python -m training.evaluate."
        )
