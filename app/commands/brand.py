"""Bridge a BRAND rig: read bins from a Redis stream and write EMG to another, until Ctrl-C."""

import json
import os
import signal
import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import fields
from importlib.util import find_spec

from cortexserve.brand.format import Format
from cortexserve.commandline import Parser
from cortexserve.errors import ConflictError, InputError, as_flag

# Short enough that the bridge goes on reading, and says so, while the service is away.
STEP_TIMEOUT_S = 2.0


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
    for field in (field for field in fields(Format) if isinstance(field.default, str)):
        add(as_flag(field.name, True), default=field.default, metavar="NAME", help="%(default)s by default")


def run(options: Namespace) -> None:
    if find_spec("redis") is None:
        raise InputError("The bridge needs redis: run `pip install 'cortexserve[brand]'`.")
    from cortexserve import Client
    from cortexserve.brand.bridge import Bridge, connect
    from cortexserve.brand.feedback import Feeder
    from cortexserve.client.transport import check_seconds

    check_seconds(**{"--max-lag-s": options.max_lag_s})
    form = Format(**{field.name: getattr(options, field.name) for field in fields(Format)})
    if options.learn and not form.feedback_stream:
        raise InputError("--learn needs the true EMG: name its stream with --feedback-stream.")
    with Client(options.url) as client, connect(options.redis_url) as server:
        session = client.session(
            options.session,
            decoder=options.decoder,
            reuse=options.reuse,
            uncalibrated=options.uncalibrated,
            step_timeout_s=STEP_TIMEOUT_S,
        )
        bridge = Bridge(session, server, form, options.max_lag_s)
        if not (session.calibrated or options.uncalibrated):
            raise ConflictError(
                f"Session {session.id} has no calibration, so it would decode poorly. Calibrate it, or pass",
                "not_calibrated",
                option="uncalibrated",
            )
        feeder = Feeder(bridge, options.learn) if form.feedback_stream else None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: bridge.stop())
        print(
            f"Decoding {form.input_stream} ({session.units} units, {bridge.factor} × {form.input_bin_ms:g} "
            f"ms a bin) with {session.status().decoder} to {form.output_stream}: "
            f"{', '.join(session.muscles)}. Ctrl-C stops.",
            file=sys.stderr,
        )
        with feeder or nullcontext():
            bridge.run()
    tally = vars(bridge.tally) | {"recoveries": session.recoveries} | (feeder.tally if feeder else {})
    words = (f"{name.replace('_', ' ')} {round(value, 3):,}" for name, value in tally.items())
    print(json.dumps(tally) if options.json else ", ".join(words))
