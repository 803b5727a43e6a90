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
        with pytest.raises(SystemExit) as caught:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=caught.value.code or 0, out=out, err=err)

    return run
