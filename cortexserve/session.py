"""What a session offers, whether it decodes in this process or through the service."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.binning import bin_spikes
from cortexserve.counts import as_counts
from cortexserve.envelope import bin_with_emg
from cortexserve.errors import ConflictError, InputError
from cortexserve.files import replacing
from cortexserve.wire.decoding import (
    CalibrationReport,
    CalibrationRequest,
    Drift,
    FeedbackReport,
    HistoryEntry,
    Mode,
    Status,
    Window,
)


class BaseSession(ABC):
    #: The number of the next bin.
    next: int

    @property
    def muscles(self) -> tuple[str, ...]:
        """The names of the EMG's columns. With a checkpoint they are in its order, not the calibration's."""
        return self._layout("muscles")

    @property
    def units(self) -> int:
        """How many counts a bin holds."""
        return self._layout("units")

    @property
    def bin_size_s(self) -> float:
        return self._layout("bin_size_s")

    @property
    def calibrated(self) -> bool:
        return self.status().calibrated

    @property
    @abstractmethod
    def drift(self) -> Drift:
        """The drift as of the last bin."""

    def calibrate(
        self,
        spikes: ArrayLike | Sequence[ArrayLike],
        emg: ArrayLike | Sequence[ArrayLike] | None = None,
        *,
        mask: ArrayLike | Sequence[ArrayLike] | None = None,
        bin_size_s: float | None = None,
        muscles: Iterable[str] | None = None,
        unit_ids: Iterable[str | int] | None = None,
        mode: Mode = "auto",
        dry_run: bool = False,
        force: bool = False,
    ) -> CalibrationReport:
        """Fit the session to counts (bins, units) and the EMG envelope (bins, muscles), NaN where missing.

        `mask` is true for the bins to fit on. For separate trials, give three lists of arrays.
        `mode` says whether the bins are added to the calibration in force or replace it; by default,
        whichever is better. Raises InputError with the code `calibration_not_applied` if they would do harm.
        A `dry_run` only reports what would happen.
        """
        request = CalibrationRequest(
            _windows(spikes, emg, mask),
            None if muscles is None else [str(name) for name in muscles],
            None if unit_ids is None else [str(name) for name in unit_ids],
            None if bin_size_s is None else float(bin_size_s),
            bool(force),
            mode,
            bool(dry_run),
        )
        report = self._calibrate(request)
        if not (report.applied or dry_run):
            raise InputError(
                f"The calibration was not applied. {report.reason} The session is as it was.",
                "calibration_not_applied",
                **asdict(report),
            )
        return report

    def calibrate_raw(
        self,
        spike_times: Iterable[ArrayLike],
        raw_emg: ArrayLike,
        rate_hz: float,
        *,
        start_s: float = 0.0,
        bin_size_s: float | None = None,
        **options: Any,
    ) -> CalibrationReport:
        """`calibrate` from one array of seconds per unit, and raw EMG (samples, muscles) that begins at
        `start_s` on the same clock. `bin_size_s` is the session's or the checkpoint's by default."""
        bin_size_s = self.bin_size_s if bin_size_s is None else bin_size_s
        spikes, emg = bin_with_emg(spike_times, raw_emg, rate_hz, bin_size_s, start_s=start_s)
        return self.calibrate(spikes, emg, bin_size_s=bin_size_s, **options)

    @abstractmethod
    def step(self, spikes: ArrayLike) -> np.ndarray:
        """Decode live: counts (units,) to float32 EMG (muscles,), or a few rows of one to the other."""

    def step_times(self, spike_times: Iterable[ArrayLike], start_s: float) -> np.ndarray:
        """`step` on the bin from `start_s`, given one array of seconds per unit. Other spikes are ignored."""
        # A last bin also holds its end, and a spike there would count again in the next step.
        return self.step(bin_spikes(spike_times, self.bin_size_s, 2 * self.bin_size_s, start_s=start_s)[0])

    def skip(self, bins: int = 1) -> None:
        """Say that the rig lost so many bins. Decoding carries on, and they count as missed."""
        if not isinstance(bins, int | np.integer) or not 0 <= bins < 2**40:
            raise InputError("The bins to skip must be a whole number, from 0 to 2^40.")
        self._skip(int(bins))

    @abstractmethod
    def decode(self, spikes: ArrayLike, progress: Callable[[int], object] | None = None) -> np.ndarray:
        """Decode counts (bins, units) of any length to float32 EMG (bins, muscles), going on from the bins
        before. `progress` is called with the number of bins in each chunk that is done."""

    def decode_times(
        self, spike_times: Iterable[ArrayLike], duration_s: float, *, start_s: float = 0.0
    ) -> np.ndarray:
        """`decode` the `duration_s` seconds from `start_s`, given one array of seconds per unit."""
        return self.decode(bin_spikes(spike_times, self.bin_size_s, duration_s, start_s=start_s))

    def feedback(
        self,
        emg: ArrayLike,
        start: int | None = None,
        *,
        learn: bool = False,
        muscles: Iterable[str] | None = None,
    ) -> FeedbackReport:
        """Give the true EMG (bins, muscles) of bins decoded in the last 10 s, NaN where it is missing.

        `start` is the number of its first bin; by default it ends with the last bin decoded. Its columns are
        the output's, unless `muscles` names them. With `learn`, the readout follows it.
        """
        try:
            rows = np.array(emg, float, ndmin=1)
            rows = rows.reshape(-1, 1) if rows.ndim == 1 and len(self.muscles) == 1 else np.atleast_2d(rows)
        except (TypeError, ValueError):
            rows = np.empty(0)
        if rows.ndim != 2 or not rows.size or np.isinf(rows).any():
            raise InputError("emg must be finite numbers, shaped bins × muscles. Mark missing EMG with NaN.")
        start = max(0, self.next - len(rows)) if start is None else start
        if not isinstance(start, int | np.integer) or start < 0:
            raise InputError("start must be the number of a bin, counted from 0.")
        names = None if muscles is None else [str(name) for name in muscles]
        return self._feedback(int(start), rows, names, bool(learn))

    @abstractmethod
    def calibrations(self) -> list[HistoryEntry]:
        """The last ten, newest first. A run of learning is one of them."""

    @abstractmethod
    def undo(self) -> HistoryEntry:
        """Go back to the calibration before the one in force, and give its entry."""

    @abstractmethod
    def reset(self) -> None:
        """Begin again at bin 0, from a fresh state. The calibration stays."""

    @abstractmethod
    def delete(self) -> None:
        """Forget the calibration too."""

    @abstractmethod
    def status(self) -> Status:
        """What the session takes and gives."""

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """The session as `GET /sessions/{id}` shows it."""

    def export_calibration(self, path: Path | str, *, overwrite: bool = False) -> None:
        """Save the calibration as a file, which holds fitted weights and no recorded bins."""
        if Path(path).exists() and not overwrite:
            raise InputError(f"{path} exists already. Choose another name, or pass", option="overwrite")
        content = self._export()
        try:
            with replacing(Path(path)) as scratch:
                scratch.write_bytes(content)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error

    def import_calibration(self, path: Path | str) -> None:
        """Replace the calibration with a saved one, made for the same weights. It keeps its age."""
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        self._import(content)

    @abstractmethod
    def _calibrate(self, request: CalibrationRequest) -> CalibrationReport: ...

    @abstractmethod
    def _feedback(
        self, start: int, emg: np.ndarray, muscles: list[str] | None, learn: bool
    ) -> FeedbackReport: ...

    @abstractmethod
    def _skip(self, bins: int) -> None: ...

    @abstractmethod
    def _export(self) -> bytes: ...

    @abstractmethod
    def _import(self, content: bytes) -> None: ...

    def _layout(self, name: str) -> Any:
        if (value := getattr(self.status(), name)) is None:
            raise ConflictError(
                f"This session has no {name} yet: its decoder takes that from a calibration. "
                "Calibrate first, and give bin_size_s.",
                "not_calibrated",
            )
        return value


def _windows(spikes: Any, emg: Any, mask: Any) -> list[Window]:
    try:
        if not (len(spikes) and np.ndim(next(iter(spikes))) == 2):
            return [_window(spikes, emg, mask)]
        others = [[None] * len(spikes) if part is None else part for part in (emg, mask)]
        return [_window(*trial) for trial in zip(spikes, *others, strict=True)]
    except (TypeError, ValueError):
        raise InputError(
            "spikes, emg and mask must be arrays of numbers with a row per bin, or equal lists of them."
        ) from None


def _window(spikes: Any, emg: Any, mask: Any) -> Window:
    counts = as_counts(spikes)
    if emg is not None:
        emg = np.asarray(emg, float)
        if np.isinf(emg).any():
            raise InputError("The EMG holds infinite values. Mark missing EMG with NaN.")
        if len(emg) != len(counts):
            raise InputError(
                f"spikes has {len(counts)} rows and emg {len(emg)}, but both need one per bin. "
                "For raw EMG, use calibrate_raw()."
            )
        emg = emg[:, None] if emg.ndim == 1 else emg
    if mask is not None and not np.isin(mask, (0, 1)).all():
        raise InputError("mask must hold true or false for each bin.")
    return Window(counts, emg, None if mask is None else np.asarray(mask, bool))
