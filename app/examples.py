"""The examples at `/docs`. They fit the models served, and each runs as it stands."""

import copy
from collections.abc import Mapping
from typing import Any

from app.decoding.runner import Runner
from app.decoding.simulated import calibration_bins, layout_for, simulated_day
from app.service import Service

NEW_SITE = {"site": "example", "replace": True}
# Real bodies hold thousands of numbers, so these ask the service to simulate them.
CONNECTOMES: dict[str, dict[str, Any]] = {
    "/abide/embed": {"simulated": 1},
    "/abide/qc": {"simulated": 3},
    "/abide/explain": {"simulated": 1},
    "/abide/cluster": {"simulated": 30},
    "/abide/sites": {"simulated": 20, **NEW_SITE},
    "/abide/read": {"simulated": 1},
    "/abide/variables": {"simulated": 40},
    "/abide/report": {"simulated": 40},
}


def with_examples(bare: dict[str, Any], service: Service) -> dict[str, Any]:
    """A copy of the OpenAPI description. Several decoders each get examples and a session of their own."""
    spec, runners = copy.deepcopy(bare), service.sessions.runners
    sessions = {name: f"example-{name}"[:64] if len(runners) > 1 else "example" for name in runners}
    bodies = {name: _decoding(runner) for name, runner in runners.items()}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            for parameter in operation.get("parameters", []):
                if parameter["name"] == "session_id":
                    _give(parameter, sessions)
                elif parameter["name"] == "decoder":
                    parameter["schema"] = {"type": "string", "enum": list(runners)}
                    if path == "/calibrate" and len(runners) > 1:
                        _give(parameter, {name: name for name in runners})
                elif path.startswith("/abide/sites") and parameter["name"] in NEW_SITE:
                    parameter["example"] = NEW_SITE[parameter["name"]]
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            if content and path in CONNECTOMES:
                content["example"] = CONNECTOMES[path]
            elif content:
                _give(content, {name: own[path] for name, own in bodies.items()})
    return spec


def _decoding(runner: Runner) -> dict[str, Any]:
    day = simulated_day(layout_for(runner.decoder), 1)
    return {
        "/calibrate": {"simulated": calibration_bins(runner.decoder, runner.describe()["real_time"])},
        "/decode": {"spikes": day.spikes.tolist()},
        "/feedback": {"start": 0, "emg": day.emg.astype(float).round(2).tolist()},
    }


def _give(holder: dict[str, Any], by_decoder: Mapping[str, Any]) -> None:
    if len(by_decoder) == 1:
        [holder["example"]] = by_decoder.values()
    else:
        holder["examples"] = {name: {"value": value} for name, value in by_decoder.items()}
