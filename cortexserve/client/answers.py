"""What the service says about a session, as typed values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CalibrationReport:
    """`r2_after` is cross-validated, and `r2_per_muscle` follows `muscles`. Without EMG they are None.

    `silent_units` are the columns that never fired; `absent_units` are the decoder's that the rig lacks.
    """

    bins: int
    muscles: tuple[str, ...]
    r2_before: float | None
    r2_after: float | None
    r2_per_muscle: list[float | None] | None
    silent_units: list[int]
    absent_units: list[str]


@dataclass(frozen=True)
class Drift:
    """How the firing compares with the calibration's. `shift` is the share of units whose rate has moved."""

    recalibrate: bool = False
    reason: str | None = None
    shift: float | None = None
    silent_units: tuple[int, ...] = ()
    noisy_units: tuple[int, ...] = ()


@dataclass(frozen=True)
class Status:
    """A session as last heard of. It has no layout while the decoder waits for a calibration to give one."""

    units: int | None = None
    muscles: tuple[str, ...] | None = None
    bin_size_s: float | None = None
    calibrated: bool = False
    drift: Drift = Drift()
