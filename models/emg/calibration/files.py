"""A calibration as bytes, for the database, for export and for FALCON bundles: safetensors, no pickle."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from cortexserve.counts import MAX_COUNT
from cortexserve.errors import ConflictError, InputError
from cortexserve.wire.decoding import CalibrationReport
from models.emg.calibration.matching import BIN_SIZES_S, MAX_MUSCLES, MAX_UNITS
from models.emg.decoder import Calibration, Decoder, Layout, Readout
from models.emg.scaling import UnitStatistics

FORMAT_VERSION = 1
# Far above any fit to EMG that a calibration accepts, and low enough that decoding cannot overflow float32.
LARGEST_VALUE = 1e25
LARGEST_VARIANCE = (MAX_COUNT / BIN_SIZES_S[0]) ** 2
LATEST_TIME = 2**34


class Fit(NamedTuple):
    """A session's own calibration. `made_at` is in seconds since the epoch."""

    calibration: Calibration
    report: CalibrationReport
    made_at: float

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


def dump_calibration(decoder: Decoder, fit: Fit) -> bytes:
    calibration, report, made_at = fit
    layout, width = calibration.layout, calibration.width
    facts = _Facts(FORMAT_VERSION, decoder.fingerprint, made_at, layout, width, report)
    arrays = {**vars(calibration.statistics), **vars(calibration.readout)}
    if calibration.columns is not None:
        arrays["columns"] = calibration.columns.astype(np.int64)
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
    except (SafetensorError, msgspec.MsgspecError, ValueError, KeyError, TypeError, RecursionError):
        raise InputError("This is not a calibration that cortexserve exported, or it is damaged.") from None
    # An idle session is smaller with the checkpoint's own layout, and without safetensors' buffers.
    layout = own.layout if own else facts.layout
    statistics = UnitStatistics(*(arrays[field.name].copy() for field in fields(UnitStatistics)))
    readout = Readout(*(arrays[field.name].copy() for field in fields(Readout)))
    scaling, columns = decoder.scaling(statistics), arrays.get("columns")
    calibration = Calibration(layout, statistics, scaling, readout, facts.width, columns)
    return Fit(calibration, replace(facts.report, muscles=layout.muscles), facts.made_at)


def checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """safetensors has none, and one changed byte in a weight would drive a muscle wrongly."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(name.encode() + array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _are_plausible(facts: _Facts) -> bool:
    layout, report = facts.layout, facts.report
    return (
        0 <= facts.made_at < LATEST_TIME
        and 1 <= facts.width <= max(MAX_UNITS, layout.units)
        and (layout.unit_ids is None or len(layout.unit_ids) == layout.units)
        and report.muscles == layout.muscles
        and (report.r2_per_muscle is None or len(report.r2_per_muscle) == len(layout.muscles))
        and all(0 <= unit < facts.width for unit in report.silent_units)
    )


def _fit_together(decoder: Decoder, facts: _Facts, arrays: Mapping[str, np.ndarray]) -> bool:
    layout, columns = facts.layout, arrays.get("columns")
    units, muscles = layout.units, len(layout.muscles)
    if decoder.uncalibrated:
        features = len(decoder.uncalibrated.readout.weights)
    elif 1 <= units <= MAX_UNITS and 1 <= muscles <= MAX_MUSCLES:
        features = decoder.start(layout).size
    else:
        return False

    def holds(name: str, shape: tuple[int, ...], low: float, high: float, dtype: Any = np.float32) -> bool:
        array = arrays[name]
        return array.shape == shape and array.dtype == dtype and low <= array.min() <= array.max() <= high

    any_value = -LARGEST_VALUE, LARGEST_VALUE
    return (
        (decoder.uncalibrated is not None or BIN_SIZES_S[0] <= layout.bin_size_s <= BIN_SIZES_S[1])
        and (
            facts.width == units if columns is None else holds("columns", (units,), -1, facts.width - 1, "i8")
        )
        and all(holds(name, (units,), 0, MAX_COUNT) for name in ("rate", "root_mean", "root_deviation"))
        and holds("second_variance", (units,), 0, LARGEST_VARIANCE)
        and all(holds(name, (muscles,), *any_value) for name in ("scale", "bias", "low", "high"))
        and holds("weights", (features, muscles), *any_value)
    )
