"""Calibrate on the start of a recording, stream the rest bin by bin, and score it."""

import json
import logging
from argparse import BooleanOptionalAction, Namespace
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cortexserve.commandline import Parser, check_outputs
from cortexserve.errors import InputError

if TYPE_CHECKING:
    from cortexserve.recording import Recording

FILES = ("predictions.npz", "emg.png", "summary.json")


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    add("recording", type=Path, metavar="RECORDING", help="a .npz, .nwb, .zarr or .record file")
    add("--calibration-s", type=float, default=60.0, help="calibrate on so many seconds from the start (60)")
    add("--labels", action=BooleanOptionalAction, default=True, help="calibrate on the EMG too (default)")
    parser.add_flag("--feedback", "send each second's EMG once it is decoded, and learn from it")
    add("--seconds", type=float, help="stream only this much of the rest")
    parser.add_flag("--real-time", "stream at real speed, not flat out")
    add("--out", type=Path, help="the folder to write; a new NAME-replay by default")
    parser.add_flag("--overwrite", "replace earlier results in --out")
    add("--decoder", metavar="NAME", help="which of the service's decoders; its first by default")
    add("--session", metavar="ID", help="a new session's name, to watch it in the console; random by default")
    parser.add_url()
    parser.add_json()


def run(options: Namespace) -> None:
    from app.commands.replay_results import save_results
    from app.commands.replay_run import calibrate, stream, temporary_session
    from cortexserve import Client
    from cortexserve.client.transport import check_seconds
    from cortexserve.recording import read_recording

    recording, calibration_s, seconds = options.recording, options.calibration_s, options.seconds
    check_seconds(**{"--calibration-s": calibration_s, "--seconds": 1 if seconds is None else seconds})
    names = (Path(f"{recording.stem}-replay{f'-{n}' if n > 1 else ''}") for n in count(1))
    out = options.out or next(name for name in names if not name.exists())
    outputs = [out / name for name in FILES]
    check_outputs(outputs, [recording], options.overwrite)
    with Client(options.url, retry_s=5) as client:
        served = client.models()["decoders"]
        if (decoder := served.get(options.decoder or next(iter(served)))) is None:
            raise InputError(
                f"--decoder must be one of those served: {', '.join(served)}.", "unknown_decoder"
            )
        if decoder["needs_calibration"] and not options.labels:
            raise InputError(f"{decoder['name']} has no weights, so it needs the EMG: leave out --no-labels.")
        if "warning" in decoder:
            logging.getLogger("cortexserve").warning(decoder["warning"])
        # Only NWB holds the spike times, to bin at the size that a checkpoint takes.
        bin_size_s = decoder.get("bin_size_s") if recording.suffix.lower() == ".nwb" else None
        start, rest = _split(read_recording(recording, bin_size_s=bin_size_s), calibration_s, seconds)
        if options.labels and not start.labelled:
            raise InputError(f"{recording} has no EMG to calibrate on. Pass", option="labels", value=False)
        if options.feedback and not rest.muscles:
            raise InputError("The recording has no EMG to send: leave out --feedback.")
        with temporary_session(client, options.session, decoder["name"]) as session:
            report = calibrate(session, start, options.labels)
            rest = rest.with_muscles(report.muscles)
            predictions, scores = stream(session, rest, len(start), options.real_time, options.feedback)
    inputs = {"recording": str(recording), "decoder": decoder["name"], "calibration": asdict(report)}
    summary = inputs | scores | {"out": str(out)}
    save_results(outputs, predictions, summary)
    if options.json:
        print(json.dumps(summary))
    else:
        _show(summary)


def _split(day: "Recording", calibration_s: float, seconds: float | None) -> tuple["Recording", "Recording"]:
    first = max(1, round(min(calibration_s / day.bin_size_s, len(day))))
    if first >= len(day):
        raise InputError(
            f"The recording lasts {len(day) * day.bin_size_s:g} s, so calibrating on {calibration_s:g} s "
            "leaves nothing to score. Lower --calibration-s."
        )
    bins = len(day) if seconds is None else max(1, round(min(seconds / day.bin_size_s, len(day))))
    return day[:first], day[first : first + bins]


def _show(summary: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    def figure(value: float | None) -> str:
        return "none" if value is None else f"{value:.2f}"

    latency, calibration, bin_size_s = summary["latency_ms"], summary["calibration"], summary["bin_size_s"]
    r2_after = calibration["r2_after"]
    fit = "spikes alone" if r2_after is None else f"R² {r2_after:.2f} cross-validated"
    rows = {
        "Decoder": summary["decoder"],
        "Calibrated on": f"the first {summary['first_bin'] * bin_size_s:g} s ({fit})",
        "Streamed": f"the next {summary['bins'] * bin_size_s:g} s: {summary['bins']:,} bins of "
        f"{bin_size_s * 1000:g} ms" + (", until interrupted" if summary["interrupted"] else ""),
        "R²": f"{figure(summary['r2'])}, variance-weighted, on {summary['scored_bins']:,} unseen bins",
        "Feedback": summary["feedback"]
        and f"learned from {summary['feedback']['learned_bins']:,} bins, each after it was scored",
        "Problems": " ".join(problem["detail"] for problem in calibration["problems"]),
        "Per muscle": "  ".join(f"{name}={figure(r2)}" for name, r2 in summary["r2_per_muscle"].items()),
        "Round trip": f"median {latency['median']:.2f} ms, 99th percentile {latency['p99']:.2f} ms, "
        f"longest {latency['max']:.1f} ms",
        "Late": f"{summary['late_bins']:,} bins were answered over a bin after they were due",
        "Drift": summary["drift"],
        "Recoveries": summary["recoveries"],
        "Saved": f"{summary['out']}: {', '.join(FILES)}",
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, text in rows.items():
        if text:
            table.add_row(name, str(text))
    Console(markup=False, emoji=False, highlight=False).print(table)
