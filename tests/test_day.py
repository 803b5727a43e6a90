"""docs/day.md, with a shorter training. Its commands run in this process, to start quickly."""

import json
import re
import shlex
from contextlib import ExitStack
from importlib import import_module

import numpy as np
from sklearn.metrics import r2_score

from app.commands import serve
from cortexserve.commandline import Parser
from tests.support.client import in_thread
from tests.support.decoders import day, pretrain_arguments
from tests.support.matlab import lab_struct, save_matlab
from tests.support.service import ROOT, free_port


def test_a_rigs_day(tmp_path, monkeypatch):
    monday = day(seconds=150.0)
    save_matlab(tmp_path / "monday.mat", {"binnedData": lab_struct(monday)}, "7.3")
    shorter = pretrain_arguments(tmp_path / "unused", "stream", 150)[-4:]
    quick = {"training.pretrain": shorter, "training.evaluate": ["--methods", "recorded", "ridge_probe"]}
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CORTEXSERVE_API_KEY", raising=False)
    serve.add_options(parser := Parser("cortexserve serve"))
    page, names = (ROOT / "docs" / "day.md").read_text("utf-8"), {}
    with ExitStack() as service:
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.S):
            words = shlex.split(code.replace("\\\n", " ")) if language == "sh" else []
            if language == "python":
                exec(code, names)
                service.close()
            elif words[:2] == ["cortexserve", "serve"]:
                flags = parser.parse_args(words[2:])
                settings = {"decoder": flags.decoder or "linear", "record": flags.record}
                monkeypatch.setenv(
                    "CORTEXSERVE_URL", service.enter_context(in_thread(tmp_path, free_port(), **settings))
                )
            else:
                assert words[:2] == ["python", "-m"]
                module = import_module(name if (name := words[2]).endswith("pretrain") else f"{name}.command")
                module.main([*words[3:], *quick.get(name, [])])

    np.testing.assert_array_equal(names["day"].spikes, monday.spikes)
    assert names["heard"].r2_live > 0.5 and names["heard"].learned_bins > 1000
    assert list(json.loads((tmp_path / "runs/scores/results.json").read_text("utf-8"))["decoders"]) == [
        "linear",
        "stream",
    ]
    assert r2_score(monday.emg[-360:], names["emg"][-360:], multioutput="variance_weighted") > 0.5
    assert len(list((tmp_path / "records").iterdir())) == 4
