"""What fails on Windows and `mypy --platform win32` cannot see."""

import ast

import pytest

from tests.support.service import ROOT

FAILING = {
    "symlink": "needs a special right",
    "symlink_to": "needs a special right",
    "AsyncConnection": "refuses the default event loop",
    "add_signal_handler": "is not in the default event loop",
    "add_reader": "is not in the default event loop",
    "NamedTemporaryFile": "cannot be opened a second time",
}
# The place of the encoding among the arguments. Without one, Windows takes a code page.
TEXT_CALLS = {"read_text": 0, "write_text": 1, "open": 2}
BINARY_OPENERS = {"gzip", "os", "Image"}


def faults(source):
    for node in ast.walk(ast.parse(source)):
        name = getattr(node, "attr", getattr(node, "id", None))
        if name in FAILING:
            yield f"{node.lineno}: {name} {FAILING[name]}"
        if isinstance(node, ast.Call) and _guesses_an_encoding(node):
            yield f"{node.lineno}: text needs an encoding"


def _guesses_an_encoding(call):
    *owner, name = ast.unparse(call.func).split(".")
    if name not in TEXT_CALLS or BINARY_OPENERS & set(owner):
        return False
    arguments = call.args if owner else call.args[1:]
    binary = name == "open" and arguments and "b" in ast.unparse(arguments[0])
    return not (binary or len(arguments) > TEXT_CALLS[name] or "encoding" in {k.arg for k in call.keywords})


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("path.symlink_to(other); psycopg.AsyncConnection.connect()", 2),
        ("path.read_text(); path.write_text(text); path.open('w'); open('b.txt')", 4),
        ("path.read_text('utf-8'); path.open(encoding='utf-8'); open(path, 'rb'); gzip.open(path)", 0),
    ],
)
def test_the_scan_tells_faults_from_sound_calls(source, count):
    assert len(list(faults(source))) == count


@pytest.mark.parametrize("package", ["app", "cortexserve", "models", "training"])
def test_the_source_makes_no_call_that_fails_on_windows(package):
    files = sorted((ROOT / package).rglob("*.py"))
    assert files and [f"{file}:{fault}" for file in files for fault in faults(file.read_bytes())] == []
