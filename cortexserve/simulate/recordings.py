"""A simulated animal: trials of movement drive Poisson units and, a moment later, its muscles."""

import numpy as np

from cortexserve.counts import MAX_COUNT
from cortexserve.errors import InputError
from cortexserve.recording import Recording

M1_MUSCLES = (
    *("APL", "BCPs", "DLTa", "DLTp", "ECRB", "ECU", "EDC", "FCR"),
    *("FCU", "FDI", "FDPr", "FDPu", "Hypoth", "PECmaj", "TCPlat", "Thenar"),
)
SYNERGIES = 5
TARGETS = 8
SLOT_S = 1.25  # each slot holds one movement
LEAD_S = 0.1  # how far the units run ahead of the muscles
RETUNED_SHARE = 0.1


def simulate_recording(
    *,
    seconds: float = 120.0,
    units: int = 64,
    muscles: int = 16,
    bin_size_s: float = 0.02,
    day: int = 0,
    seed: int = 0,
) -> Recording:
    """One day's recording. `seed` fixes the animal; `day` changes its movements, gains, baselines and the
    tuning of a few units. A longer recording of the same day begins with the shorter one.
    """
    if not 0 < bin_size_s <= seconds < np.inf or min(units, muscles) < 1 or min(day, seed) < 0:
        raise InputError("Simulate at least one bin, unit and muscle, with a day and a seed of 0 or more.")
    animal, body = np.random.default_rng([seed, 0]).spawn(2)
    drift, task, firing, noise = np.random.default_rng([seed, 1, day]).spawn(4)

    targets = body.normal(size=(TARGETS, 2, SYNERGIES))
    pull = _directions(body, muscles)
    tuning = _directions(animal, units)
    resting_hz = animal.lognormal(np.log(11), 0.5, units)

    retuned = drift.random(units) < RETUNED_SHARE
    tuning = np.where(retuned, 0.6 * tuning + 0.8 * _directions(drift, units), tuning)
    tuning *= drift.lognormal(np.log(0.75), 0.15, units)
    resting_hz *= drift.lognormal(0, 0.25, units)

    times = np.arange(round(seconds / bin_size_s)) * bin_size_s
    trials = task.normal(size=(int((times[-1] + LEAD_S) / SLOT_S) + 1, TARGETS + 2 + 2 * SYNERGIES))
    rates_hz = resting_hz * _softplus(2 * _synergies(times + LEAD_S, trials, targets) @ tuning + 0.5)
    emg = 0.25 * _softplus(2 * _synergies(times, trials, targets) @ pull)
    emg *= noise.lognormal(0, 0.1, emg.shape)
    return Recording(
        name=f"simulated_{seed}_day{day}",
        spikes=firing.poisson(rates_hz * bin_size_s).clip(max=MAX_COUNT).astype(np.uint8),
        emg=emg.astype(np.float32),
        mask=np.ones(len(times), bool),
        muscles=M1_MUSCLES if muscles == len(M1_MUSCLES) else tuple(f"muscle{i}" for i in range(muscles)),
        bin_size_s=bin_size_s,
        unit_ids=tuple(map(str, range(units))),
    )


def _synergies(times: np.ndarray, trials: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Activity (times, synergies): in each slot a reach that blends into a grasp, with rest around them.

    A row of `trials` holds the normal draws that set one slot's target, timing and variation.
    """
    shapes = targets[trials[:, :TARGETS].argmax(axis=1)]
    shapes += 0.4 * trials[:, TARGETS + 2 :].reshape(shapes.shape)
    start, stop = (np.array([0.1, 0.9]) + 0.1 * np.tanh(trials[:, TARGETS : TARGETS + 2])).T
    slot = (times / SLOT_S).astype(int)
    phase = ((times / SLOT_S - slot - start[slot]) / (stop - start)[slot]).clip(0, 1)[:, None]
    return 2 * np.sin(np.pi * phase) ** 2 * ((1 - phase) * shapes[slot, 0] + phase * shapes[slot, 1])


def _directions(generator: np.random.Generator, count: int) -> np.ndarray:
    vectors = generator.normal(size=(SYNERGIES, count))
    return vectors / np.linalg.norm(vectors, axis=0)


def _softplus(values: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, values)
