"""A simulated day that fits a decoder, for the console and the examples at `/docs`."""

from dataclasses import replace

from cortexserve.recording import Recording
from cortexserve.simulate.recordings import M1_MUSCLES, simulate_recording
from models.emg.calibration.fitting import MIN_BINS
from models.emg.decoder import Decoder, Layout

# For a decoder that takes its layout from each calibration.
OWN_LAYOUT = Layout(64, M1_MUSCLES[:8], 0.02)
CALIBRATION_BINS = 2500


def layout_for(decoder: Decoder) -> Layout:
    return decoder.uncalibrated.layout if decoder.uncalibrated else OWN_LAYOUT


def calibration_bins(decoder: Decoder, real_time: bool) -> int:
    """A decoder that is slower than its bins would take minutes over a long calibration."""
    return MIN_BINS if decoder.uncalibrated and not real_time else CALIBRATION_BINS


def simulated_day(layout: Layout, bins: int) -> Recording:
    sizes = {"units": layout.units, "muscles": len(layout.muscles)}
    day = simulate_recording(seconds=(bins + 1) * layout.bin_size_s, bin_size_s=layout.bin_size_s, **sizes)
    return replace(day[:bins], muscles=layout.muscles)
