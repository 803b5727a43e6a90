"""Following the Dockerfile with no Docker engine: its own commands, in a folder that stands for the image."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template
from types import SimpleNamespace

from tests.support.service import ROOT

# These would change the machine itself.
NOT_RUN = ("apt-get", "useradd")


def instructions():
    text = re.sub(r"^#.*|\\\n", "", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    return [tuple(line.split(maxsplit=1)) for line in text.splitlines() if line.strip()]


def build(root, port, **arguments):
    """Returns the image's `folder`, `environment`, `command` and `health_check`, moved to loopback."""

    def moved(text):
        text = re.sub(r"(?<![\w.])/(opt|data)\b", lambda path: f"{root}{path[0]}", text)
        return text.replace("0.0.0.0", "127.0.0.1").replace("8000", str(port))

    hidden = ("PYTHON", "CORTEXSERVE_", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    environment["PATH"] = os.defpath
    image = SimpleNamespace(folder=root, environment=environment)
    for word, text in instructions():
        text = moved(text)
        if word in ("ARG", "ENV"):
            name, _, value = text.partition("=")
            environment[name] = arguments.get(name) or Template(value).substitute(environment)
        elif word == "WORKDIR":
            image.folder = Path(text)
            image.folder.mkdir(parents=True)
        elif word == "COPY":
            _copy(*text.split(), into=image.folder)
        elif word == "RUN" and not any(program in text for program in NOT_RUN):
            script = f'python() {{ "{sys.executable}" "$@"; }}; {text}'
            subprocess.run(["sh", "-c", script], cwd=image.folder, env=environment, check=True)
        elif word == "CMD":
            image.command = json.loads(text)
        elif word == "HEALTHCHECK":
            image.health_check = json.loads(text.partition(" CMD ")[2])
    return image


def _copy(*paths, into):
    *patterns, target = paths
    for pattern in patterns:
        for source in ROOT.glob(pattern) if "*" in pattern else [ROOT / pattern]:
            if source.is_dir():
                shutil.copytree(source, into / target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, into / target)
