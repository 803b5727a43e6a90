"""R², time per bin and time to train of our decoders and of others, on one core.

python -m benchmarks.field --train DAY... --later DAY... --stream runs/stream --budget 70
"""

import argparse
import time
from importlib import import_module
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.field.protocol import CALIBRATION_S, bins, later_day, trained_part, training_day
from benchmarks.field.sessions import ours
from benchmarks.table import timings
from cortexserve.recording import read_recordings

PEERS = ("kalman", "adaptive", "lstm", "poyo")
PARTS = ("accuracy", "feedback", "speed")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.field", description=__doc__)
    add = parser.add_argument
    add("--train", type=Path, nargs="+", required=True, help="the training days")
    add("--later", type=Path, nargs="+", required=True, help="the later days")
    add("--stream", nargs="*", default=[], help="checkpoints that were trained on the training days")
    add("--others", nargs="*", choices=["linear", *PEERS], default=["linear", *PEERS])
    add("--budget", type=float, default=70, help="core-seconds of training for the LSTM and for POYO")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    days, later = read_recordings(options.train), read_recordings(options.later)
    if not all(day.mask.all() and np.isfinite(day.emg).all() for day in days + later):
        parser.error("the others' decoders need days with no masked or missing bins")

    for name in [*options.stream, *options.others]:
        make = getattr(import_module(f"benchmarks.field.{name}"), name) if name in PEERS else ours(name)
        with threadpool_limits(1):
            contender = make([trained_part(day) for day in days], options.budget)
            print(f"\n{name} {contender.note}", flush=True)
            if "accuracy" in options.parts:
                show("training days", [training_day(contender, day) for day in days])
                show("later days", [later_day(contender.on_later_day, day, False) for day in later])
            if "feedback" in options.parts:
                show("with feedback", [later_day(contender.on_later_day, day, True) for day in later])
            if "speed" in options.parts:
                began = time.perf_counter()
                live = contender.on_later_day(later[0][: bins(later[0], CALIBRATION_S)])
                calibrating_s, rows = time.perf_counter() - began, cycle(later[0].spikes[:, None])
                step_s = np.median(timings(lambda live=live, rows=rows: live.decode(next(rows)), 0.5))
                print(f"  {step_s * 1e3:.3f} ms a bin, {calibrating_s:.2f} s to calibrate", flush=True)


def show(name: str, scores: list[float]) -> None:
    print(f"  R² {name:<14}{np.mean(scores):7.3f}  ({' '.join(f'{s:.3f}' for s in scores)})", flush=True)


if __name__ == "__main__":
    main()
