"""Bridge a BRAND rig: read bins from a Redis stream and write EMG to another, until Ctrl-C."""

import json
import os
import signal
import sys
from argparse import Namespace
from contextlib import nullcontext
from importlib.util import find_spec

from cortexserve.commandline import Parser
from cortexserve.errors import ConflictError, InputError

# Short enough that the bridge goes on reading, and says so, while the service is away.
STEP_TIMEOUT_S = 2.0

RIG_FORMAT = {
    "input_stream": "binned_spikes",
    "input_field": "samples",
    "input_dtype": "int8",
    "output_stream": "decoded_emg",
    "output_field": "samples",
    "output_dtype": "float32",
    "index_field": "i",
    "time_field": "ts",
    "sync_field": "sync",
    "feedback_field": "samples",
    "feedback_dtype": "float32",
}


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--session", required=True, help="the session to decode in; calibrate it first")
    add("--decoder", metavar="NAME", help="refuse to run unless the session is on this decoder")
    add("--input-bin-ms", type=float, required=True, help="the rig's bins, which are summed to the model's")
    add(
        "--redis-url",
        default=os.environ.get("CORTEXSERVE_REDIS_URL") or "redis://127.0.0.1:6379",
        help="redis://host:port or unix:///path.sock; CORTEXSERVE_REDIS_URL, or else this machine's",
    )
    parser.add_url()
    add("--max-lag-s", type=float, default=0.5, help="EMG older than this is dropped, not written (0.5)")
    parser.add_flag("--reuse", "start even on a calibration over 12 hours old")
    parser.add_flag("--uncalibrated", "decode with a checkpoint and no calibration")
    add("--feedback-stream", metavar="NAME", help="a stream of the true EMG, to score the session by")
    parser.add_flag("--learn", "let the readout follow the feedback")
    parser.add_json()
    add = parser.add_argument_group("the rig's format").add_argument
    for name, default in RIG_FORMAT.items():
        add(f"--{name.replace('_', '-')}", default=default, metavar="NAME", help=f"{default} by default")


def run(options: Namespace) -> None:
    if find_spec("redis") is None:
        raise InputError("The bridge needs redis: run `pip install 'cortexserve[brand]'`.")
    from cortexserve import Client
    from cortexserve.brand import Bridge, Format, connect
    from cortexserve.brand_feedback import Feeder
    from cortexserve.client.transport import check_seconds

    session, input_bin_ms = options.session, options.input_bin_ms
    check_seconds(**{"--max-lag-s": options.max_lag_s})
    form = Format(
        input_bin_ms / 1000, **{name: getattr(options, name) for name in (*RIG_FORMAT, "feedback_stream")}
    )
    if options.learn and not form.feedback_stream:
        raise InputError("--learn needs the true EMG: name its stream with --feedback-stream.")
    with Client(options.url) as client, connect(options.redis_url) as server:
        decoding = client.session(
            session,
            decoder=options.decoder,
            reuse=options.reuse,
            uncalibrated=options.uncalibrated,
            step_timeout_s=STEP_TIMEOUT_S,
        )
        bridge = Bridge(decoding, server, form, options.max_lag_s)
        if not (decoding.calibrated or options.uncalibrated):
            raise ConflictError(
                f"Session {session} has no calibration, so it would decode poorly. Calibrate it, or pass",
                "not_calibrated",
                option="uncalibrated",
            )
        feeder = Feeder(bridge, decoding, server, form, options.learn) if form.feedback_stream else None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: bridge.stop())
        print(
            f"Decoding {options.input_stream} ({decoding.units} units, {bridge.factor} × {input_bin_ms:g} ms "
            f"a bin) with {decoding.status().decoder} to {options.output_stream}: "
            f"{', '.join(decoding.muscles)}. Ctrl-C stops.",
            file=sys.stderr,
        )
        with feeder or nullcontext():
            bridge.run()
    tally = vars(bridge.tally) | {"recoveries": decoding.recoveries} | (feeder.tally if feeder else {})
    words = (f"{name.replace('_', ' ')} {round(value, 3):,}" for name, value in tally.items())
    print(json.dumps(tally) if options.json else ", ".join(words))
