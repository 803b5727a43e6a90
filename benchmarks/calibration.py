"""Accuracy after calibration and with feedback, and what careless calibrations cost, on real recordings.

    python -m benchmarks.calibration accuracy --decoder runs/stream --data DAY.npz...
    python -m benchmarks.calibration careless --decoder runs/stream --data DAY.npz...

Give days that the checkpoints were not trained on. Each figure is the mean R² over the days, and with
several checkpoints the range over them follows.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.errors import InputError
from cortexserve.recording import Recording, read_recording
from models.emg import Session, load_decoder
from models.emg.decoder import Decoder
from models.emg.scores import r2

Figures = Iterator[tuple[str, float]]
Sent = dict[str, Any]


def turned_over(day: Recording) -> Recording:
    """Every third unit takes the place of the next such."""
    spikes = day.spikes.copy()
    spikes[:, ::3] = np.roll(spikes[:, ::3], 1, axis=1)
    return replace(day, spikes=spikes)


def part(day: Recording, start_s: float, end_s: float | None = None) -> Recording:
    return day[round(start_s / day.bin_size_s) : None if end_s is None else round(end_s / day.bin_size_s)]


def sent(bins: Recording, **changes: Any) -> Sent:
    return {"spikes": bins.spikes, "emg": bins.emg, "bin_size_s": bins.bin_size_s} | changes


def outcome(session: Session, request: Sent) -> str:
    try:
        return session.calibrate(**request).action
    except InputError as error:
        return error.fields["problems"][0]["code"] if "problems" in error.fields else error.code


def score(session: Session, rest: Recording, feedback: np.ndarray | None = None) -> float:
    session.reset()
    if feedback is None:
        return r2(rest.emg, session.decode(rest.spikes)) or 0
    second, parts = round(1 / rest.bin_size_s), []
    for first in range(0, len(rest), second):
        parts.append(session.decode(rest.spikes[first : first + second]))
        session.feedback(feedback[first : first + second], learn=True)
    return r2(rest.emg, np.vstack(parts)) or 0


def accuracy(decoder: Decoder, day: Recording, tally: Counter[str]) -> Figures:
    for name, version in (("as recorded", day), ("turned over", turned_over(day))):
        first, rest, session = part(version, 0, 60), part(version, 60), Session(decoder)
        began = time.perf_counter()
        tally[f"60 s: {outcome(session, sent(first))}"] += 1
        yield "seconds to calibrate", time.perf_counter() - began
        if not session.fit:
            session.calibrate(**sent(first, force=True))
        yield f"{name}, 60 s", score(session, rest)
        yield f"{name}, with feedback", score(session, rest, rest.emg)
        if decoder.uncalibrated:
            session = Session(decoder)
            session.calibrate(first.spikes)
            emg = session.decode(rest.spikes).astype(float)
            yield f"{name}, no labels", r2(rest.emg, emg) or 0
            pairs = zip(emg.T, rest.emg.T, strict=True)
            best = [np.polyval(np.polyfit(own, true, 1), own) if own.std() else own for own, true in pairs]
            yield f"{name}, no labels, best gain and offset", r2(rest.emg, np.transpose(best)) or 0


def bad_labels(bins: Recording, later: Recording) -> dict[str, np.ndarray]:
    """Ways of getting the EMG wrong, in a calibration or in feedback."""
    lag, random = round(0.8 / bins.bin_size_s), np.random.default_rng(0)
    emg, busiest = bins.emg, np.arange(bins.emg.shape[1]) == bins.emg.var(axis=0).argmax()
    noise = random.normal(size=emg.shape)
    return {
        "EMG 0.8 s late": np.roll(emg, lag, axis=0),
        "EMG 0.8 s early": np.roll(emg, -lag, axis=0),
        "EMG 0.3 s late": np.roll(emg, lag * 3 // 8, axis=0),
        "EMG of other bins": np.roll(later.emg, len(later) // 3, axis=0)[: len(emg)],
        "a channel flat": np.where(busiest, 0, emg),
        "a channel flat, with noise": np.where(busiest, 1e-3 * noise * emg.std(), emg),
        "a channel railed": np.where(busiest, 5 * emg.max(), emg),
        "a channel of noise": np.where(busiest, np.abs(noise) * emg.std(), emg),
        "a channel missing, the rest in volts": np.where(busiest, np.nan, emg * 1e-4),
        "columns reversed": emg[:, ::-1],
        "artefacts": np.where(random.random((len(emg), 1)) < 0.003, 300 * emg.max(), emg),
    }


def careless_requests(day: Recording) -> dict[str, Sent]:
    bins, long = part(day, 120, 180), part(day, 0, 180)
    effort, units = long.emg.sum(axis=1), np.arange(day.spikes.shape[1])
    rest, busiest = effort < np.quantile(effort, 0.35), long.emg[:, long.emg.var(axis=0).argmax()]
    return {name: sent(bins, emg=emg) for name, emg in bad_labels(bins, part(day, 300)).items()} | {
        "rest only": sent(long, spikes=long.spikes[rest], emg=long.emg[rest]),
        "rest only, by a mask": sent(long, mask=rest),
        "rest only, spikes alone": sent(long, spikes=long.spikes[rest], emg=None),
        "one movement only": sent(long, mask=busiest > np.quantile(busiest, 0.8)),
        "a mostly dead array": sent(bins, spikes=bins.spikes * (units % 5 == 0)),
        "a mostly dead array, spikes alone": sent(bins, spikes=bins.spikes * (units % 5 == 0), emg=None),
        "unit_ids from 1": sent(bins, unit_ids=units + 1),
    }


def careless(decoder: Decoder, day: Recording, tally: Counter[str]) -> Figures:
    """Changes in R² on all after 180 s, against a calibration on the first 120 s."""
    good, rest = Session(decoder), part(day, 180)
    good.calibrate(**sent(part(day, 0, 120), force=True))
    before = score(good, rest)

    def after(name: str, request: Sent, scored: Recording = rest, base: float = before) -> tuple[str, float]:
        session = Session(decoder, good.fit)
        tally[f"{name}: {outcome(session, request)}"] += 1
        return name, 0 if session.fit is good.fit and scored is rest else score(session, scored) - base

    for name, request in careless_requests(day).items():
        yield after(name, request)
        tally[f"{name}, as the first: {outcome(Session(decoder), request)}"] += 1
    for seconds in (2, 20, 60):
        yield after(f"honest {seconds} s", sent(part(day, 120, 120 + seconds)))
    yield after("honest spikes alone", sent(part(day, 120, 140), emg=None))
    changed = turned_over(day)
    stale = score(good, part(changed, 180))
    for seconds in (20, 60):
        yield after(
            f"turned over, {seconds} s", sent(part(changed, 120, 120 + seconds)), part(changed, 180), stale
        )
    short, before_short = part(rest, 0, 120), score(good, part(rest, 120))
    for name, emg in bad_labels(short, part(day, 400)).items():
        session = Session(decoder, good.fit)
        score(session, short, emg)
        yield f"2 minutes of feedback: {name}", score(session, part(rest, 120)) - before_short


def honest(decoder: Decoder, day: Recording, tally: Counter[str]) -> Figures:
    """Stretches of the day, as a first calibration and over one on its first minute."""
    good = Session(decoder)
    good.calibrate(**sent(part(day, 0, 60), force=True))
    for start_s in range(60, round(len(day) * day.bin_size_s) - 60, 150):
        for seconds in (2, 5, 20, 60):
            request = sent(part(day, start_s, start_s + seconds))
            for place, fit in (("first", None), ("later", good.fit))[seconds < 20 :]:
                result = outcome(Session(decoder, fit), request)
                tally[f"{place}, {seconds} s: {result}"] += 1
                yield f"share taken: {place}, {seconds} s", result in ("added", "replaced")


def main() -> None:
    runs: dict[str, Callable[[Decoder, Recording, Counter[str]], Figures]]
    runs = {run.__name__: run for run in (accuracy, careless, honest)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--decoder", nargs="+", required=True)
    parser.add_argument("--data", nargs="+", type=Path, required=True)
    options = parser.parse_args()
    days, tally = [read_recording(path) for path in options.data], Counter[str]()
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for source in options.decoder:
        decoder = load_decoder(source, "cpu")
        for day in days:
            for name, value in runs[options.run](decoder, day, tally):
                figures[name][source].append(value)
    for name, by_source in figures.items():
        values = np.array(list(by_source.values()), float)
        means = values.mean(axis=1)
        spread = f" ({means.min():.3f} to {means.max():.3f})" if len(means) > 1 else ""
        print(f"{name:58} {means.mean():6.3f}{spread}, least {values.min():.3f}")
    for name, count in sorted(tally.items()):
        print(f"{count:4} × {name}")


if __name__ == "__main__":
    main()
