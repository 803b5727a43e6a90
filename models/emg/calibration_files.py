"""A calibration as bytes, for the database, for export and for FALCON bundles: safetensors, no pickle."""

import json
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from cortexserve.errors import ConflictError, InputError
from models.emg.calibration import Report
from models.emg.decoder import Calibration, Decoder, Layout, Readout
from models.emg.matching import Rig
from models.emg.scaling import UnitStatistics

FORMAT_VERSION = 1
# Far above any fit to EMG that a calibration accepts, and low enough that decoding cannot overflow float32.
LARGEST_VALUE = 1e25


def dump_calibration(decoder: Decoder, calibration: Calibration, report: Report, made_at: float) -> bytes:
    """`made_at` is in seconds since the epoch."""
    facts = {
        "format_version": FORMAT_VERSION,
        "fingerprint": decoder.fingerprint,
        "made_at": made_at,
        "layout": asdict(calibration.layout),
        "width": calibration.width,
        "report": asdict(report),
    }
    arrays = {**vars(calibration.statistics), **vars(calibration.readout)}
    if calibration.columns is not None:
        arrays["columns"] = calibration.columns.astype(np.int64)
    arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    return save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def load_calibration(decoder: Decoder, data: bytes) -> tuple[Calibration, Report, float]:
    """The inverse of `dump_calibration`. Refuses a damaged file, and one made for other weights."""
    try:
        arrays = load(data)
        facts = json.loads(arrays.pop("facts").tobytes())
        if facts["format_version"] != FORMAT_VERSION:
            raise InputError("This calibration comes from a later release: upgrade cortexserve.")
        if facts["fingerprint"] != decoder.fingerprint:
            raise ConflictError(
                "This calibration was made for other weights: serve those, or calibrate again.", "wrong_model"
            )
        statistics = UnitStatistics(*(arrays[field.name] for field in fields(UnitStatistics)))
        readout = Readout(*(arrays[field.name] for field in fields(Readout)))
        layout, report = Layout.from_json(facts["layout"]), Report(**facts["report"])
        calibration = Calibration(
            layout, statistics, decoder.scaling(statistics), readout, facts["width"], arrays.get("columns")
        )
        if not _is_sound(decoder, calibration):
            raise ValueError
        return calibration, report, float(facts["made_at"])
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError("This is not a calibration that cortexserve exported, or it is damaged.") from None


def _is_sound(decoder: Decoder, calibration: Calibration) -> bool:
    layout, columns = calibration.layout, calibration.columns
    muscles = len(layout.muscles)
    if decoder.uncalibrated:
        expected, features = decoder.uncalibrated.layout, len(decoder.uncalibrated.readout.weights)
    else:
        expected = Rig(layout.units, muscles, layout.muscles, layout.unit_ids, layout.bin_size_s).own_layout()
        features = decoder.start(layout).size
    shapes: dict[str, Any] = dict.fromkeys(vars(calibration.statistics), (layout.units,))
    shapes |= dict.fromkeys(vars(calibration.readout), (muscles,)) | {"weights": (features, muscles)}
    arrays = {**vars(calibration.statistics), **vars(calibration.readout)}
    if columns is None:
        fits = calibration.width == layout.units
    else:
        in_range = ((columns >= -1) & (columns < calibration.width)).all()
        fits = columns.shape == (layout.units,) and columns.dtype == np.int64 and bool(in_range)
    return (
        fits
        and layout == expected
        and all(array.shape == shapes[name] and array.dtype == np.float32 for name, array in arrays.items())
        and all((np.abs(array) < LARGEST_VALUE).all() for array in arrays.values())
        and all((array >= 0).all() for array in vars(calibration.statistics).values())
    )
