import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cortexserve import __version__
from cortexserve.cohort import read_cohort
from cortexserve.recording import read_recording
from cortexserve.simulate.recordings import simulate_recording
from tests.support.service import ROOT

SMALL = "--days", 2, "--seconds", 2, "--subjects", 4


def test_version_and_help(run):
    assert run("--version").out == f"cortexserve {__version__}\n"
    shown = run()
    assert shown.status == 0 and all(
        name in shown.out for name in ("serve", "simulate", "replay", "cohort", "brand")
    )


def test_the_command_starts_light():
    program = "import sys, app.cli; assert not {'torch', 'numpy', 'fastapi', 'httpx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["simulat"], 2, "simulate"),
        (["simulate"], 2, "FOLDER"),
        (["simulate", "x", "--days", "many"], 2, "--days"),
        (["simulate", "x", "--units", 0], 2, "from 1 to 1,024"),
        (["simulate", "x", "--day", 1], 2, "--day"),
        (["simulate", "x", "--seconds", "nan"], 1, "at least one bin"),
        (["simulate", "x", "--seconds", "1e9"], 1, "--seconds"),
        (["simulate", "x", "--days", 0, "--subjects", 0], 1, "nothing to write"),
        (["simulate", "file", *SMALL], 1, "file"),
        (["replay", "x.npz", "--calibration-s", 0], 1, "--calibration-s"),
        (["replay", "x.npz", "--out", "file/results"], 1, "must be a folder"),
        (["brand", "--session", "a"], 2, "--input-bin-ms"),
        (["brand", "--session", "a", "--input-bin-ms", 10, "--input-dtype", "text"], 1, "dtype"),
        (["brand", "--session", "a", "--input-bin-ms", 10, "--output-stream", "binned_spikes"], 1, "differ"),
    ],
)
def test_errors_take_one_line(run, arguments, status, words):
    Path("file").touch()
    result = run(*arguments)
    assert (result.status, result.out) == (status, "")
    assert result.err.startswith("error: ") and result.err.count("\n") == 1 and words in result.err
    assert words in json.loads(run(*arguments, "--json").out)["detail"]


def test_files_may_be_patterns_and_stand_on_both_sides_of_an_option(run, monkeypatch):
    for name in ("b.csv", "a.csv", "c[1].txt", "c1.txt"):
        Path(name).touch()
    monkeypatch.setattr("app.commands.cohort.run", lambda options: print(*options.files))
    assert run("cohort", "*.csv", "--out", "x", "c[1].txt", "*.mat").out == "a.csv b.csv c[1].txt *.mat\n"


def test_simulate_writes_days_and_a_cohort_and_overwrites_nothing(run):
    written = json.loads(run("simulate", "demo", *SMALL, "--json").out)
    assert len(written["recordings"]) == 2 and len(read_cohort(written["cohort"])) == 4
    second = Path(written["recordings"][1])
    assert np.array_equal(read_recording(second).spikes, simulate_recording(seconds=2, day=1).spikes)

    before = second.read_bytes()
    Path(written["recordings"][0]).unlink()
    assert "--overwrite" in run("simulate", "demo", *SMALL, "--seed", 1).err
    assert second.read_bytes() == before and not Path(written["recordings"][0]).exists()
    assert "cortexserve replay" in run("simulate", "demo", *SMALL, "--seed", 1, "--overwrite").out
    assert second.read_bytes() != before


def test_a_falcon_submission_can_be_rehearsed_and_real_files_are_safe(run, capsys):
    from training.falcon.command import main as falcon

    advice = run("simulate", "m1-demo", "--falcon", "--seconds", 30).out
    bundle, rehearse = (line.split()[3:] for line in advice.splitlines()[-2:])
    falcon(bundle)
    capsys.readouterr()
    falcon(rehearse)
    assert json.loads(capsys.readouterr().out)["Held Out R2 Mean"] > 0.4
    Path("m1-demo/000941/SIMULATED").unlink()
    assert "may hold real data" in run("simulate", "m1-demo", "--falcon", "--overwrite").err
