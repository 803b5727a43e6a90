import json
import re
import shlex

from app.cli import dispatch
from tests.support.service import ROOT


def test_the_guide_runs_from_files_to_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide, names = (ROOT / "docs/cohort.md").read_text("utf-8").partition("## The routes")[0], {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", guide, re.S):
        if language == "python":
            exec(code, names)
        else:
            dispatch(shlex.split(code)[1:])
    summary = json.loads((tmp_path / "results/summary.json").read_text("utf-8"))
    assert summary["result"]["people"] == 39 and summary["result"]["p"] < 0.05
    assert summary["result"] == names["results"].summary["result"]
