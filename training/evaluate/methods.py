"""The ways of adapting a decoder that are compared, each run in a `Session`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from cortexserve.errors import InputError, TrainingError
from cortexserve.recording import Recording
from cortexserve.recording.arrays import runs
from models.emg.calibration.files import Fit
from models.emg.calibration.fitting import MIN_BINS
from models.emg.calibration.ridge import fit_ridge
from models.emg.decoder import Decoder, Readout
from models.emg.decoders.loading import DecoderModel, TrainedDecoder
from models.emg.decoding import features_of
from models.emg.session import Session
from training.emg.outputs import labels
from training.evaluate.days import TRAINING_DAYS, Day, calibrate_on, labelled
from training.evaluate.decoders import Remembering, WienerDecoder
from training.evaluate.masked import bits_per_spike, reconstruct_hidden
from training.evaluate.setup import model_of
from training.evaluate.tuning import fine_tune, tunable

TUNINGS = ("head_tuning", "layernorm_tuning")
NEED_WEIGHTS = ("zero_shot", "spikes_only", "bits_per_spike", *TUNINGS)
# Bounds the memory of the Wiener filter's fit, which takes the latest bins before the scored ones.
WIENER_BINS = 40_000
FEEDBACK_S = 1.0
CURVE_POINT = "affine_{}_bins"


@dataclass
class Outcome:
    """One day's results: decoded EMG by method or point of the curve. `refused` gives reasons."""

    day: Day
    estimates: dict[str, np.ndarray] = field(default_factory=dict)
    bits_per_spike: float | None = None
    refused: dict[str, str] = field(default_factory=dict)


def not_applicable(model: DecoderModel | None, method: str) -> str | None:
    """Why a model lacks a method, or None if it has it. `model` is None for `linear`."""
    if model is None:
        return "linear has no weights" if method in NEED_WEIGHTS else None
    if method == "bits_per_spike" and model.kind != "cortexfm":
        return f"{model.kind} does not predict Poisson rates"
    if method == "layernorm_tuning" and not tunable(model.network, method):
        return f"{model.kind} has no LayerNorm"
    return None


def curve_lengths(day: Day) -> dict[int, int]:
    """400 bins with EMG, doubling, and the whole calibration; each with the first bins that hold them."""
    ends = np.flatnonzero(labelled(day.calibration)) + 1
    doubled = [MIN_BINS << power for power in range(len(ends).bit_length())]
    lengths = {bins: int(ends[bins - 1]) for bins in doubled if bins < len(ends)}
    return lengths | {day.calibration_bins: day.calibration_bins}


def curve_points(day: Day) -> dict[str, Day]:
    lengths = curve_lengths(day).items()
    return {CURVE_POINT.format(length): replace(day, calibration_bins=bins) for length, bins in lengths}


def decode_observed(session: Session, recording: Recording, learn: bool = False) -> np.ndarray:
    """An outage is passed over, and its output is missing. With `learn`, the session is given each second's
    EMG once it has decoded it."""
    emg, truth = np.full(recording.emg.shape, np.nan, np.float32), labels(recording)
    step = max(1, round(FEEDBACK_S / recording.bin_size_s)) if learn else len(recording)
    for start, end in runs(recording.observed):
        for first in range(start, end, step):
            bins = slice(first, min(first + step, end))
            emg[bins] = session.decode(recording.spikes[bins])
            if learn and np.isfinite(truth[bins]).any():
                session.feedback(truth[bins], learn=True)
    return emg


class Evaluation:
    """Fits what all days share when it is made; `run` then gives each day's outcome.

    `announce` is told of each stage and its bins, if known, and `on_bins` of the bins decoded since.
    """

    def __init__(
        self,
        decoder: Decoder,
        days: Sequence[Day],
        methods: Sequence[str],
        steps: int,
        device: torch.device,
        announce: Callable[[str, int | None], None] = lambda stage, bins: None,
        on_bins: Callable[[int], None] = lambda bins: None,
    ) -> None:
        self._decoder, self._model, self._device = Remembering(decoder, on_bins), model_of(decoder), device
        self._announce, self._methods = announce, methods
        self.tuned: dict[str, Remembering] = {}
        self._refused: dict[str, str] = {}
        for method in (name for name in methods if name == "ridge_probe" or name in TUNINGS):
            announce(f"Fitting {method}", None)
            try:
                usable = self._scaled_days(days)
                if method == "ridge_probe":
                    self._probe = self._fit_probe(*usable)
                elif self._model:
                    model = fine_tune(self._model, method, *usable, steps, device)
                    self.tuned[method] = Remembering(TrainedDecoder(model, device), on_bins)
            except (InputError, TrainingError) as error:
                self._refused[method] = str(error)

    def run(self, day: Day) -> Outcome:
        outcome = Outcome(day, refused=dict(self._refused))
        shared = dict(self._decoder.memory)
        if "recorded" in self._methods and day.scored.decoded is not None:
            outcome.estimates["recorded"] = day.scored.decoded
        for method in (name for name in self._methods if name not in [*self._refused, "recorded"]):
            for name, trial in (curve_points(day) if method == "curve" else {method: day}).items():
                self._announce(f"{day.recording.name}: {method}", len(day.scored))
                try:
                    if method == "bits_per_spike":
                        outcome.bits_per_spike = self._bits_per_spike(day)
                    else:
                        session = self._adapted(method, trial)
                        outcome.estimates[name] = decode_observed(session, day.scored, method == "feedback")
                except InputError as error:
                    outcome.refused[name] = str(error)
        self._decoder.memory = shared
        for decoder in self.tuned.values():
            decoder.memory.clear()
        return outcome

    def _adapted(self, method: str, day: Day) -> Session:
        """A fit is scored even if a rig's session would not apply it, so that no bad day drops out."""
        decoder = self._decoder
        if method == "zero_shot" and decoder.uncalibrated:
            return Session(decoder, uncalibrated=True)
        if method in ("affine", "feedback", "curve"):
            return Session(decoder, calibrate_on(decoder, [day.calibration]), reuse=True)
        if method == "wiener":
            seen = day.recording[max(0, day.start - WIENER_BINS) : day.start]
            return Session(WienerDecoder(), calibrate_on(WienerDecoder(), [seen]), reuse=True)
        fit = self._own_scaling(day)
        if method == "ridge_probe":
            fit = fit._replace(calibration=replace(fit.calibration, readout=self._probe))
        return Session(self.tuned.get(method, decoder), fit, reuse=True)

    def _own_scaling(self, day: Day) -> Fit:
        """A checkpoint's own readout, with the scaling of the part trained on or else of the calibration."""
        part = day.recording[: day.start] if day.group == TRAINING_DAYS else day.calibration
        return calibrate_on(self._decoder, [part], with_emg=not self._model)

    def _inputs(self, day: Day, part: Recording) -> np.ndarray:
        return self._own_scaling(day).calibration.scaling(part.spikes) * part.observed[:, None]

    def _scaled_days(self, days: Sequence[Day]) -> tuple[list[Day], list[np.ndarray]]:
        """The days that can be calibrated, and the scaled spikes of their calibration bins."""
        usable, inputs, errors = [], [], []
        for day in days:
            try:
                inputs.append(self._inputs(day, day.calibration))
                usable.append(day)
            except InputError as error:  # `run` meets it again, and reports it for that day
                errors.append(error)
        if not usable:
            raise errors[0]
        return usable, inputs

    def _fit_probe(self, days: Sequence[Day], inputs: Sequence[np.ndarray]) -> Readout:
        """One ridge for all days, from the frozen features alone."""
        layout = self._own_scaling(days[0]).calibration.layout
        features = np.concatenate([features_of(self._decoder, layout, one)[0] for one in inputs])
        emg = np.concatenate([labels(day.calibration) for day in days])
        emg[:, np.isnan(emg).all(axis=0)] = 0  # a muscle that no recording has
        whole = np.isfinite(emg).all(axis=1)
        if whole.sum() < MIN_BINS:
            raise InputError(f"The probe needs {MIN_BINS} calibration bins with EMG of every muscle.")
        return fit_ridge(features[whole], np.zeros_like(emg[whole]), emg[whole], layout.bin_size_s)[0]

    def _bits_per_spike(self, day: Day) -> float | None:
        assert self._model
        inputs = self._inputs(day, day.scored)
        log_rates, _ = reconstruct_hidden(self._model, inputs, day.scored, self._device)
        whole = day.scored[: len(log_rates)]
        return bits_per_spike(whole.spikes[whole.mask], log_rates[whole.mask])
