"""A calibration as bytes, for the database, for export and for FALCON bundles: safetensors, no pickle."""

import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from cortexserve.counts import MAX_COUNT
from cortexserve.errors import ConflictError, InputError
from cortexserve.wire.decoding import CalibrationReport, HistoryEntry
from cortexserve.wire.limits import LAST_START, STALE_AFTER_S
from models.emg.calibration.matching import BIN_SIZES_S, MAX_MUSCLES, MAX_UNITS
from models.emg.decoder import Calibration, Decoder, Evidence, Layout, Readout
from models.emg.scaling import UnitStatistics

FORMAT_VERSION = 2
# Far above any fit to EMG that a calibration accepts, and low enough that decoding cannot overflow float32.
LARGEST_VALUE, LARGEST_MIX = 1e25, 100
LARGEST_VARIANCE = (MAX_COUNT / BIN_SIZES_S[0]) ** 2
LATEST_TIME = 2**34
EVIDENCE_FIGURES = ("bins", "penalty", "spare")
OPTIONAL = ("columns", "rest", "watched_rate")


class Fit(NamedTuple):
    """A session's own calibration. Times are in seconds since the epoch: `made_at` is that of this change,
    and `readout_at` that of the EMG which the readout rests on, if some of it is older."""

    calibration: Calibration
    report: CalibrationReport
    made_at: float
    readout_at: float | None = None

    @property
    def calibrated_at(self) -> float:
        return self.made_at if self.readout_at is None else self.readout_at

    @property
    def is_stale(self) -> bool:
        return time.time() - self.calibrated_at > STALE_AFTER_S

    @property
    def has_seen_emg(self) -> bool:
        return self.readout_at is not None or bool(self.calibration.readout.weights.any())

    @property
    def learned_bins(self) -> int:
        return self.report.bins if self.report.action == "learned" else 0

    def continues(self, earlier: "Fit | None") -> bool:
        """Whether it takes the place of `earlier` in the history, where a run of learning is one entry."""
        return bool(earlier and 0 < earlier.learned_bins < self.learned_bins)

    def shares_input_with(self, other: "Fit") -> bool:
        """Whether one grew out of the other by added bins, so that a stream can go on between them."""
        ours, theirs = self.calibration, other.calibration
        return (
            {self.report.action, other.report.action} != {"replaced"}
            and (ours.layout, ours.width) == (theirs.layout, theirs.width)
            and np.array_equal(ours.scaling.offset, theirs.scaling.offset)
            and np.array_equal(ours.statistics.rate, theirs.statistics.rate)
            and np.array_equal(np.asarray(ours.columns), np.asarray(theirs.columns))
        )

    def lean(self) -> "Fit":
        """Enough to decode with and to score, without the bulk of the evidence that adding bins needs."""
        if (evidence := self.calibration.evidence) is None:
            return self
        evidence = replace(evidence, axes=evidence.axes[:0].copy())
        return self._replace(calibration=replace(self.calibration, evidence=evidence))

    def entry(self) -> HistoryEntry:
        made_at, calibrated_at = (
            datetime.fromtimestamp(at, UTC) for at in (self.made_at, self.calibrated_at)
        )
        return HistoryEntry(**vars(self.report), made_at=made_at, calibrated_at=calibrated_at)

    def on(self, decoder: str) -> "Fit":
        """In force on the decoder of this name."""
        return self._replace(report=replace(self.report, decoder=decoder, applied=True))


@dataclass(frozen=True)
class _Facts:
    format_version: int
    fingerprint: str
    made_at: float
    layout: Layout
    width: int
    report: CalibrationReport
    readout_at: float | None = None
    emg_names: tuple[str, ...] | None = None
    evidence: tuple[float, float, float] | None = None


def dump_calibration(decoder: Decoder, fit: Fit) -> bytes:
    calibration, report, made_at, readout_at = fit
    evidence = dict(vars(calibration.evidence)) if calibration.evidence else {}
    figures: Any = tuple(evidence.pop(name) for name in EVIDENCE_FIGURES) if evidence else None
    since_format_2 = readout_at, calibration.emg_names, figures
    layout, width = calibration.layout, calibration.width
    facts = _Facts(FORMAT_VERSION, decoder.fingerprint, made_at, layout, width, report, *since_format_2)
    arrays = {**vars(calibration.statistics), **vars(calibration.readout), **evidence}
    arrays |= {name: getattr(calibration, name) for name in OPTIONAL}
    arrays["adapter"] = calibration.scaling.adapter
    arrays = {name: array for name, array in arrays.items() if array is not None}
    if "columns" in arrays:
        arrays["columns"] = arrays["columns"].astype(np.int64)
    arrays["facts"] = np.frombuffer(json.dumps(asdict(facts)).encode(), np.uint8)
    arrays["checksum"] = checksum(arrays)
    return save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def load_calibration(decoder: Decoder, data: bytes) -> Fit:
    """The inverse of `dump_calibration`. Refuses a damaged file, and one made for other weights."""
    import msgspec

    try:
        arrays = load(data)
        if arrays.pop("checksum").tobytes() != checksum(arrays).tobytes():
            raise ValueError
        stated = msgspec.json.decode(arrays["facts"].tobytes())
        if stated["format_version"] > FORMAT_VERSION:
            raise InputError("This calibration comes from a later release: upgrade cortexserve.")
        facts, own = msgspec.convert(stated, _Facts), decoder.uncalibrated
        if facts.fingerprint != decoder.fingerprint or (own and facts.layout != own.layout):
            raise ConflictError(
                "This calibration was made for other weights: serve those, or calibrate again.", "wrong_model"
            )
        if not (_are_plausible(facts) and _fit_together(decoder, facts, arrays)):
            raise ValueError
        # An idle session is smaller with the checkpoint's own layout, and without safetensors' buffers.
        return _gather(decoder, facts, {name: array.copy() for name, array in arrays.items()})
    except (SafetensorError, msgspec.MsgspecError, ValueError, KeyError, TypeError, RecursionError):
        raise InputError("This is not a calibration that cortexserve exported, or it is damaged.") from None


def _gather(decoder: Decoder, facts: _Facts, arrays: dict[str, np.ndarray]) -> Fit:
    layout = decoder.uncalibrated.layout if decoder.uncalibrated else facts.layout
    parts = arrays | dict(zip(EVIDENCE_FIGURES, facts.evidence or (), strict=False))

    def gathered(kind: Any) -> Any:
        return kind(*(parts[field.name] for field in fields(kind)))

    statistics, evidence = gathered(UnitStatistics), gathered(Evidence) if facts.evidence else None
    scaling = replace(decoder.scaling(statistics), adapter=arrays.get("adapter"))
    optional: Any = {name: arrays.get(name) for name in OPTIONAL}
    optional |= {"evidence": evidence, "emg_names": facts.emg_names}
    calibration = Calibration(layout, statistics, scaling, gathered(Readout), facts.width, **optional)
    return Fit(calibration, replace(facts.report, muscles=layout.muscles), facts.made_at, facts.readout_at)


def checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """safetensors has none, and one changed byte in a weight would drive a muscle wrongly."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(name.encode() + array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _are_plausible(facts: _Facts) -> bool:
    layout, report = facts.layout, facts.report
    bins, penalty, spare = facts.evidence or (1, 1, 0)
    return (
        0 <= facts.made_at < LATEST_TIME
        and 0 <= (facts.readout_at or 0) < LATEST_TIME
        and 0 <= report.bins <= LAST_START
        and min(bins, penalty) > 0
        and spare >= 0
        and max(bins, penalty, spare) < LARGEST_VALUE
        and 1 <= facts.width <= max(MAX_UNITS, layout.units)
        and (layout.unit_ids is None or len(layout.unit_ids) == layout.units)
        and report.muscles == layout.muscles
        and (report.r2_per_muscle is None or len(report.r2_per_muscle) == len(layout.muscles))
        and all(0 <= unit < facts.width for unit in report.silent_units)
    )


def _fit_together(decoder: Decoder, facts: _Facts, arrays: Mapping[str, np.ndarray]) -> bool:
    layout, units, muscles = facts.layout, facts.layout.units, len(facts.layout.muscles)
    sized = 1 <= units <= MAX_UNITS and 1 <= muscles <= MAX_MUSCLES
    if decoder.uncalibrated:
        features = len(decoder.uncalibrated.readout.weights)
    elif sized and BIN_SIZES_S[0] <= layout.bin_size_s <= BIN_SIZES_S[1]:
        features = decoder.start(layout).size
    else:
        return False
    # Each array's shape and range. `_gather` fails if one that is needed is absent.
    signed = -LARGEST_VALUE, LARGEST_VALUE
    rules: dict[tuple[str, ...], tuple[tuple[int, ...], float, float]] = {
        ("columns",): ((units,), -1, facts.width - 1),
        ("rate", "root_mean", "root_deviation", "watched_rate"): ((units,), 0, MAX_COUNT),
        ("second_variance",): ((units,), 0, LARGEST_VARIANCE),
        ("adapter",): ((units, units), -LARGEST_MIX, LARGEST_MIX),
        ("scale", "bias", "low", "high", "rest", "emg_mean"): ((muscles,), *signed),
        ("emg_variance", "error"): ((muscles,), 0, LARGEST_VALUE),
        ("weights",): ((features, muscles), *signed),
        ("mean",): ((features,), *signed),
        ("axes",): ((min(len(arrays.get("axes", ())), features), features), *signed),
    }
    for names, (shape, low, high) in rules.items():
        for name in arrays.keys() & names:
            array, dtype = arrays[name], np.int64 if name == "columns" else np.float32
            if array.shape != shape or array.dtype != dtype or not ((low <= array) & (array <= high)).all():
                return False
    return "columns" in arrays or facts.width == units
