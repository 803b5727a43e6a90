"""Jobs for worker processes, which must be able to import them."""

import os
import time
from pathlib import Path

from cortexserve.errors import InputError


def refuse(*_):
    raise InputError("No such thing: pass", "no_thing", option="thing", value=3, expected=4)


def pid(loaded):
    return os.getpid()


def join(loaded, *others):
    return loaded, *others


def hang(loaded, note):
    Path(f"{note}.part").write_text(str(os.getpid()))
    Path(f"{note}.part").rename(note)
    time.sleep(600)


def exhaust(loaded):
    return bytearray(2**60)
