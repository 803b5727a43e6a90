import logging
from types import SimpleNamespace

import pytest

from app import cli


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run `cortexserve ARGUMENTS` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.lastResort, "formatter", None)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["cortexserve", *map(str, arguments)])
        status = 0
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
