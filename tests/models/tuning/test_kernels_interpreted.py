import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux alone")
def test_each_configuration_agrees_with_the_plain_pass_in_the_interpreter():
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.interpreter"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results) == 9
    for case, errors in results.items():
        assert all(1e-6 < error < 1e-2 for error in errors), (case, errors)
