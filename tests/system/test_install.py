"""The Dockerfile's own commands build the wheel and install it afresh. It is used from an empty folder."""

import shutil
import subprocess
import zipfile

import pytest

from tests.support.decoders import pretrain_arguments
from tests.support.dockerfile import build, instructions
from tests.support.installed import started, use_both_services_and_the_console
from tests.support.service import ROOT, free_port
from tests.support.streams import SPIKES, decoded, is_close, offline


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    root, port = tmp_path_factory.mktemp("image"), free_port()
    image = build(root, port)
    image.root, image.port = root, port
    shutil.rmtree(root / "opt" / "source")
    assert not any(image.folder.iterdir())
    yield image
    shutil.rmtree(root / "opt")


def run(image, *command):
    return subprocess.run(command, cwd=image.folder, env=image.environment, capture_output=True, text=True)


def serving(image, *flags):
    return started([*image.command, *flags], image.folder, image.environment, image.port)


def test_the_image_does_not_run_as_root():
    assert [text for word, text in instructions() if word == "USER"] == ["10001"]


def test_the_wheel_holds_every_file_of_the_packages(image):
    (wheel,) = (image.root / "opt" / "wheel").iterdir()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [
        file
        for package in ("app", "cortexserve", "models", "training")
        for file in (ROOT / package).rglob("*")
    ]
    wanted = [file for file in files if file.is_file() and "__pycache__" not in file.parts]
    assert packed == {file.relative_to(ROOT).as_posix() for file in wanted}
    assert run(image, "pip", "check").returncode == 0
    found = run(image, "python", "-c", "import app, psycopg; print(app.__file__)")
    assert found.stdout.startswith(str(image.root / "opt" / "environment"))


def test_it_serves_passes_its_health_check_and_keeps_calibrations_in_its_volume(image):
    assert run(image, *image.health_check).returncode == 1
    with serving(image) as client:
        assert run(image, *image.health_check).returncode == 0
        use_both_services_and_the_console(client)
    assert (image.folder / "cortexserve.db").is_file()
    with serving(image) as client:
        assert is_close(decoded(client, "s", SPIKES[:10]), offline(SPIKES[:10]))


def test_it_trains_a_decoder_and_serves_that(image, tmp_path):
    trained = run(image, "python", "-m", "training.pretrain", *pretrain_arguments(tmp_path, "cortexfm", 20))
    assert trained.returncode == 0, trained.stderr
    with serving(image, "--decoder", tmp_path / "out") as client:
        assert client.get("/models").json()["decoder"]["name"] == "cortexfm"
        assert decoded(client, "new", SPIKES[:100], uncalibrated=True).std(axis=0).all()
