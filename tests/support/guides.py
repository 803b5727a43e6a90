"""Follows a page of the manual as a reader would. Our commands run in this process, to start quickly."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from app.cli import dispatch
from app.commands import serve
from cortexserve.commandline import Parser
from tests.support.client import in_thread
from tests.support.service import ROOT, free_port


class Reader:
    """Works in the current folder. `names` are those that the Python blocks defined, and `answers` hold
    what each shell command printed. A service listens on a free loopback port, whatever the page says."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.service = monkeypatch, ExitStack()
        self.names, self.answers = {}, []

    def follow(self, page, until=None, quicker=None):
        """Run the blocks above the heading `until`. `quicker` adds arguments to each module that it names."""
        text = (ROOT / page).read_text("utf-8")
        text = text[: text.index(f"\n## {until}\n")] if until else text
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.S):
            if language == "python":
                exec(code, self.names)
            else:
                for command in re.split(r"\n(?=\S)", code.replace("\\\n", " ").strip()):
                    self._run(command, quicker or {})
        self.service.close()

    def serve(self, *arguments):
        self.service.close()
        serve.add_options(parser := Parser("cortexserve serve"))
        flags = vars(parser.parse_args(arguments))
        settings = {name: flags[name] for name in flags.keys() - {"host", "port"} if flags[name] is not None}
        url = self.service.enter_context(in_thread(Path.cwd(), free_port(), **settings))
        self.monkeypatch.setenv("CORTEXSERVE_URL", url)

    def _run(self, command, quicker):
        if assignment := re.fullmatch(r"(?:export )?(\w+)=.*", command):
            self.monkeypatch.setenv(assignment[1], _shell(f'{command}; printf %s "${assignment[1]}"'))
            return
        match shlex.split(command, comments=True):
            case ["make", "run"]:
                self.serve()
            case ["make", "test"]:
                pass
            case ["cortexserve", "serve", *arguments]:
                self.serve(*arguments)
            case ["cortexserve", *arguments]:
                dispatch(arguments)
            case ["python", "-m", name, *arguments]:
                module = import_module(name if name == "training.pretrain" else f"{name}.command")
                module.main([*arguments, *quicker.get(name, [])])
            case ["curl", *_]:
                self.answers.append(_shell(command.replace("localhost:8000", os.environ["CORTEXSERVE_URL"])))
            case _:
                raise AssertionError(f"A guide's command that the test cannot run: {command}")


def _shell(command):
    done = subprocess.run(["sh", "-ec", command], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout
