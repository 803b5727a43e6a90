"""One rig's session: calibrating it, and decoding its bins live or in bulk."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from cortexserve.binning import bin_spikes
from cortexserve.client.answers import CalibrationReport, Drift, Status
from cortexserve.client.recovery import REPEAT_BINS, Stream
from cortexserve.client.transport import Transport, check_seconds
from cortexserve.counts import as_counts
from cortexserve.envelope import bin_with_emg
from cortexserve.errors import ConflictError, InputError, LimitError, NotFoundError
from cortexserve.files import replacing

# Within the service's limits at its widest: 1,024 units in, and 128 muscles out.
MAX_CHUNK_BINS = 65_536
# Decoders differ a thousandfold in speed, so chunks grow only while they take less than this.
QUICK_CHUNK_S = 0.5


class Session:
    """Made by `Client.session`. One thread may decode in it, while another calibrates."""

    def __init__(self, transport: Transport, session_id: str, reuse: bool, step_timeout_s: float) -> None:
        if not isinstance(session_id, str) or not re.fullmatch(r"(?!\.\.?$)[A-Za-z0-9._-]{1,64}", session_id):
            raise InputError("A session id is 1 to 64 letters, digits, '.', '_' or '-'.")
        check_seconds(step_timeout_s=step_timeout_s)
        self.id = session_id
        self._transport, self._step_timeout_s = transport, step_timeout_s
        self._path = f"/sessions/{session_id}"
        self._stream = Stream(transport, session_id, reuse)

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
        if self._stream.status.units is None:
            self._stream.look()
        return self._stream.status.calibrated

    @property
    def drift(self) -> Drift:
        """The drift as of the last answer."""
        return self._stream.status.drift

    @property
    def recoveries(self) -> int:
        """How often the service had lost its place, and was sent the recent bins again."""
        return self._stream.recoveries

    def calibrate(
        self,
        spikes: ArrayLike | Sequence[ArrayLike],
        emg: ArrayLike | Sequence[ArrayLike] | None = None,
        *,
        mask: ArrayLike | Sequence[ArrayLike] | None = None,
        bin_size_s: float | None = None,
        muscles: Iterable[str] | None = None,
        unit_ids: Iterable[str | int] | None = None,
        force: bool = False,
    ) -> CalibrationReport:
        """Fit the session to counts (bins, units) and the EMG envelope (bins, muscles), NaN where missing.

        `mask` is true for the bins to fit on. For separate trials, give three lists of arrays.
        Raises InputError with the code `calibration_not_applied` if the fit is no better than a constant.
        """
        body = {
            "windows": _windows(spikes, emg, mask),
            "bin_size_s": None if bin_size_s is None else float(bin_size_s),
            "muscles": None if muscles is None else [str(name) for name in muscles],
            "unit_ids": None if unit_ids is None else [str(name) for name in unit_ids],
            "force": bool(force),
        }
        answer = self._transport.json("POST", "/calibrate", body, params={"session_id": self.id})
        if not answer["applied"]:
            raise InputError(
                f"The calibration was not applied: its cross-validated R² is {answer['r2_after']:.2f}, no "
                "better than a constant. Check that spikes and EMG line up in time, or record for longer. "
                "The session is as it was.",
                "calibration_not_applied",
                **answer,
            )
        self._stream.hear(self.info())
        return msgspec.convert(answer, CalibrationReport)

    def calibrate_raw(
        self,
        spike_times: Iterable[ArrayLike],
        raw_emg: ArrayLike,
        rate_hz: float,
        *,
        start_s: float = 0.0,
        bin_size_s: float | None = None,
        muscles: Iterable[str] | None = None,
        unit_ids: Iterable[str | int] | None = None,
        force: bool = False,
    ) -> CalibrationReport:
        """`calibrate` from one array of seconds per unit, and raw EMG (samples, muscles) that begins at
        `start_s` on the same clock. `bin_size_s` is the session's or the checkpoint's by default."""
        bin_size_s = self.bin_size_s if bin_size_s is None else bin_size_s
        spikes, emg = bin_with_emg(spike_times, raw_emg, rate_hz, bin_size_s, start_s=start_s)
        return self.calibrate(
            spikes, emg, bin_size_s=bin_size_s, muscles=muscles, unit_ids=unit_ids, force=force
        )

    def step(self, spikes: ArrayLike) -> np.ndarray:
        """Decode live: counts (units,) to float32 EMG (muscles,), or up to 256 rows of one to the other.

        After UnavailableError or OverloadedError go on with the next bin: this one is sent along with it.
        """
        counts = as_counts(spikes)
        if len(counts) > REPEAT_BINS:
            raise LimitError(f"A step holds at most {REPEAT_BINS} bins: use decode() for more.")
        emg = self._stream.send(self._stream.live, counts, self._step_timeout_s)
        return emg if np.ndim(spikes) == 2 else emg[0]

    def step_times(self, spike_times: Iterable[ArrayLike], start_s: float) -> np.ndarray:
        """`step` on the bin from `start_s`, given one array of seconds per unit. Other spikes are ignored."""
        # A last bin also holds its end, and a spike there would count again in the next step.
        return self.step(bin_spikes(spike_times, self.bin_size_s, 2 * self.bin_size_s, start_s=start_s)[0])

    def skip(self, bins: int = 1) -> None:
        """Say that the rig lost so many bins. Decoding carries on, and the service counts them as missed."""
        if not isinstance(bins, int | np.integer) or not 0 <= bins < 2**40:
            raise InputError("The bins to skip must be a whole number, from 0 to 2^40.")
        self._stream.skip(int(bins))

    def decode(self, spikes: ArrayLike, progress: Callable[[int], object] | None = None) -> np.ndarray:
        """Decode counts (bins, units) of any length to float32 EMG (bins, muscles), going on from the bins
        before. `progress` is called with the number of bins in each chunk that is done."""
        counts, parts = as_counts(spikes), []
        first, size = 0, REPEAT_BINS
        while first < len(counts):
            began = time.monotonic()
            chunk = counts[first : first + size]
            parts.append(self._stream.send(self._stream.bulk, chunk, self._transport.retry_s))
            first += len(chunk)
            if time.monotonic() - began < QUICK_CHUNK_S:
                size = min(4 * size, MAX_CHUNK_BINS)
            if progress:
                progress(len(chunk))
        return np.concatenate(parts)

    def decode_times(
        self, spike_times: Iterable[ArrayLike], duration_s: float, *, start_s: float = 0.0
    ) -> np.ndarray:
        """`decode` the `duration_s` seconds from `start_s`, given one array of seconds per unit."""
        return self.decode(bin_spikes(spike_times, self.bin_size_s, duration_s, start_s=start_s))

    def info(self) -> dict[str, Any]:
        """The session as `GET /sessions/{id}` shows it."""
        return self._transport.json("GET", self._path)

    def reset(self) -> None:
        """Begin a new stream at bin 0, from a fresh state. The calibration stays."""
        self._stream.forget()
        try:
            self._transport.request("POST", f"{self._path}/reset")
        except NotFoundError as error:
            if error.code != "no_session":
                raise

    def delete(self) -> None:
        """Make the service forget the session and its stored calibration."""
        self._stream.forget()
        self._stream.status = Status()
        self._transport.request("DELETE", self._path)

    def export_calibration(self, path: Path | str, *, overwrite: bool = False) -> None:
        """Save the calibration as a file, which holds fitted weights and no recorded bins."""
        if Path(path).exists() and not overwrite:
            raise InputError(f"{path} exists already. Choose another name, or pass overwrite=True.")
        content = self._transport.request("GET", f"{self._path}/calibration").content
        try:
            with replacing(Path(path)) as scratch:
                scratch.write_bytes(content)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error

    def import_calibration(self, path: Path | str) -> None:
        """Replace the calibration with a saved one, made for the same decoder. It keeps its age."""
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        options: dict[str, Any] = {
            "content": content,
            "headers": {"content-type": "application/octet-stream"},
        }
        self._stream.hear(self._transport.json("PUT", f"{self._path}/calibration", **options))

    def close(self) -> None:
        """Close the socket. The service keeps the session, and another step opens a new one."""
        self._stream.disconnect()

    def _layout(self, name: str) -> Any:
        if getattr(self._stream.status, name) is None:
            self._stream.look()
        if (value := getattr(self._stream.status, name)) is None:
            raise ConflictError(
                f"Session {self.id} has no {name} yet: this decoder takes it from a calibration. "
                "Calibrate first, and give bin_size_s.",
                "not_calibrated",
            )
        return value


def _windows(spikes: Any, emg: Any, mask: Any) -> list[dict[str, Any]]:
    try:
        if not (len(spikes) and np.ndim(next(iter(spikes))) == 2):
            return [_window(spikes, emg, mask)]
        others = [[None] * len(spikes) if part is None else part for part in (emg, mask)]
        return [_window(*trial) for trial in zip(spikes, *others, strict=True)]
    except (TypeError, ValueError):
        raise InputError(
            "spikes, emg and mask must be arrays of numbers with a row per bin, or equal lists of them."
        ) from None


def _window(spikes: Any, emg: Any, mask: Any) -> dict[str, Any]:
    window = {"spikes": as_counts(spikes).tolist()}
    if emg is not None:
        labels = np.asarray(emg, float)
        if np.isinf(labels).any():
            raise InputError("The EMG holds infinite values. Mark missing EMG with NaN.")
        if len(labels) != len(window["spikes"]):
            raise InputError(
                f"spikes has {len(window['spikes'])} rows and emg {len(labels)}, but both need one per bin. "
                "For raw EMG, use calibrate_raw()."
            )
        window["emg"] = (labels[:, None] if labels.ndim == 1 else labels).tolist()
    if mask is not None:
        if not np.isin(mask, (0, 1)).all():
            raise InputError("mask must hold true or false for each bin.")
        window["mask"] = np.asarray(mask, bool).tolist()
    return window
