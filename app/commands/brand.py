"""`cortexserve brand`."""

import json
import signal
import sys
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from app.commands.output import JsonFlag, UrlOption
from cortexserve.errors import InputError

# Short enough that the bridge goes on reading, and says so, while the service is away.
STEP_TIMEOUT_S = 2.0

Name = Annotated[str, Option(rich_help_panel="The rig's format")]


def brand(
    session: Annotated[str, Option(help="The session to decode in. Calibrate it first.")],
    input_bin_ms: Annotated[
        float, Option(help="The size of the rig's bins, which are summed to the model's.")
    ],
    redis_url: Annotated[
        str, Option(envvar="CORTEXSERVE_REDIS_URL", help="redis://host:port, or unix:///path.sock.")
    ] = "redis://127.0.0.1:6379",
    url: UrlOption = None,
    max_lag_s: Annotated[float, Option(help="EMG older than this is dropped, not written.")] = 0.5,
    reuse: Annotated[bool, Option("--reuse", help="Start even on a calibration over 12 hours old.")] = False,
    input_stream: Name = "binned_spikes",
    input_field: Name = "samples",
    input_dtype: Name = "int8",
    output_stream: Name = "decoded_emg",
    output_field: Name = "samples",
    output_dtype: Name = "float32",
    index_field: Name = "i",
    time_field: Name = "ts",
    sync_field: Name = "sync",
    as_json: JsonFlag = False,
) -> None:
    """Bridge a BRAND rig: read bins from a Redis stream and write EMG to another, until Ctrl-C."""
    if find_spec("redis") is None:
        raise InputError("The bridge needs redis: run `pip install 'cortexserve[brand]'`.")
    from cortexserve import Client
    from cortexserve.brand import Bridge, Format, connect
    from cortexserve.client.transport import check_seconds

    check_seconds(**{"--max-lag-s": max_lag_s})
    form = Format(
        input_bin_ms / 1000,
        *(input_stream, input_field, input_dtype),
        *(output_stream, output_field, output_dtype),
        *(index_field, time_field, sync_field),
    )
    with Client(url) as client, connect(redis_url) as server:
        decoding = client.session(session, reuse=reuse, step_timeout_s=STEP_TIMEOUT_S)
        bridge = Bridge(decoding, server, form, max_lag_s)
        if not decoding.calibrated:
            print(
                f"warning: Session {session} has no calibration, so it will decode poorly.", file=sys.stderr
            )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: bridge.stop())
        print(
            f"Decoding {input_stream} ({decoding.units} units, {bridge.factor} × {input_bin_ms:g} ms a bin) "
            f"to {output_stream}: {', '.join(decoding.muscles)}. Ctrl-C stops.",
            file=sys.stderr,
        )
        bridge.run()
    tally = vars(bridge.tally) | {"recoveries": decoding.recoveries}
    words = (f"{name.replace('_', ' ')} {round(value, 3):,}" for name, value in tally.items())
    print(json.dumps(tally) if as_json else ", ".join(words))
