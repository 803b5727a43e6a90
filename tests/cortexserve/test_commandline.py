import json
import subprocess
import sys

import pytest

from cortexserve.commandline import run
from cortexserve.errors import InputError
from tests.support.service import ROOT

TRAINERS = ["pretrain", "abide", "evaluate", "falcon", "import_checkpoint", "prepare"]


@pytest.mark.parametrize("module", ["app.cli", *(f"training.{name}" for name in TRAINERS)])
def test_every_command_helps_and_refuses_alike_without_the_large_libraries(module):
    program = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['numpy', 'torch', 'rich', 'fastapi'])); "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    helped, refused = (
        subprocess.run([sys.executable, "-c", program, flag], cwd=ROOT, capture_output=True, text=True)
        for flag in ("--help", "--no-such-option")
    )
    assert (helped.returncode, helped.stderr) == (0, "") and helped.stdout.startswith("usage: ")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert refused.stderr.startswith("error: ") and refused.stderr.count("\n") == 1


def test_an_error_names_its_option_as_a_flag_and_lists_its_notes(monkeypatch, capsys):
    def fail():
        error = InputError("It is\nunclear. Pass", option="atlas_image", value="FILE")
        error.add_note("first\n  second")
        raise error

    monkeypatch.setattr("sys.argv", ["command", "--json"])
    with pytest.raises(SystemExit) as stop:
        run(fail)
    out, err = capsys.readouterr()
    assert (stop.value.code, err) == (1, "error: It is unclear. Pass --atlas-image FILE.\nfirst\n  second\n")
    assert json.loads(out)["detail"].endswith("Pass --atlas-image FILE.")
