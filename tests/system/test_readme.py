import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.service import ROOT, served


def test_the_readmes_examples_run(tmp_path):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)
    printed = ""
    with served(tmp_path) as server:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "CORTEXSERVE_URL": server.url}
        for language, code in blocks:
            if not code.startswith("make"):
                command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
                done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
                printed += done.stdout if language == "python" else ""
    emg, embeddings = printed.split("]", 1)
    day = np.load(tmp_path / "demo/recordings/day1.npz")["emg"]
    assert np.abs(np.array(emg.strip("[").split(), float) - day[3000]).mean() < day.std()
    assert embeddings.split()[:2] == ["(10,", "205)"]
    assert (tmp_path / "demo/report/report.html").is_file()
    with served(tmp_path, "--decoder", tmp_path / "runs/stream") as server:
        assert '"decoder": "stream"' in server.log.read_text()
