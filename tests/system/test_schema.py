"""schemathesis on the OpenAPI spec. With CORTEXSERVE_FUZZ=long it goes on for minutes, from a new seed."""

import json
import os
import subprocess
import sys

import pytest

from cortexserve.simulate.cohorts import simulate_cohort
from models.connectome.loading import save_connectome_model
from models.connectome.tangent.fit import fit_tangent
from tests.support.decoders import tiny_checkpoint
from tests.support.processes import forked

LONG = os.environ.get("CORTEXSERVE_FUZZ") == "long"
QUICK_RUN = "--phases examples,fuzzing --max-examples 8 --seed 0"
LONG_RUN = "--phases examples,fuzzing --max-time 90"
# Only a number that must be there can fail the response's schema by being null, which is how NaN is written.
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.parametrize("models", ["built-in", "trained"] if LONG else ["trained"])
def test_no_request_causes_a_500_a_hang_or_nan(tmp_path, models):
    flags = []
    if models == "trained":
        # A small atlas keeps the examples that schemathesis varies short.
        save_connectome_model(tmp_path / "tangent", fit_tangent(simulate_cohort(60, parcels=12)), {}, "#")
        flags = [
            "--connectome",
            tmp_path / "tangent",
            "--decoder",
            tiny_checkpoint(tmp_path / "stream", "stream"),
        ]
    with forked(tmp_path, *flags) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += (LONG_RUN if LONG else QUICK_RUN).split()
        command += ["--checks", CHECKS, "--request-timeout", "60", "--max-redirects", "0", "--no-color"]
        command += ["--generation-database", "none", "--suppress-health-check", "all", "--warnings", "off"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-8000:] + result.stderr
        lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert not [line for line in lines if line["level"] == "error"]
    print(result.stdout[result.stdout.index("SUMMARY") :])
