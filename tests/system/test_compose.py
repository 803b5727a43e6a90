"""The Compose files, as Compose itself reads them. This needs no Docker engine."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from app.http.launcher import LAST_RESORT_S
from app.settings import Settings
from cortexserve.wire import limits
from tests.support.nginx import SHIPPED
from tests.support.service import ROOT

SECRETS = {"CORTEXSERVE_API_KEY": "correct-horse", "POSTGRES_PASSWORD": "battery@staple"}


def configure(*files, secrets=SECRETS):
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    flags = [word for file in ("compose.yaml", *files) for word in ("-f", ROOT / "docker" / file)]
    # An empty file, in place of any .env that holds this machine's own secrets.
    with tempfile.NamedTemporaryFile() as empty:
        command = [*program, "--env-file", empty.name, *flags, "config"]
        environment = {"PATH": os.environ["PATH"], **secrets}
        return subprocess.run(command, env=environment, capture_output=True, text=True)


def services(*files):
    result = configure(*files)
    assert result.returncode == 0, result.stderr
    found = yaml.safe_load(result.stdout)["services"]
    return found, [found[name] for name in re.findall(r"server ([\w-]+):8000", SHIPPED)]


def test_no_secret_has_a_default():
    for name in SECRETS:
        result = configure(secrets=SECRETS | {name: ""})
        assert result.returncode != 0 and name in result.stderr


def test_only_the_proxy_is_published_and_only_on_loopback():
    found, _ = services("compose.gpu.yaml")
    (published,) = [str(port) for service in found.values() for port in service.get("ports", [])]
    assert "127.0.0.1" in published and re.search(r"listen (\d+)", SHIPPED)[1] in published


def test_the_proxys_replicas_have_the_key_and_time_to_shut_down():
    found, replicas = services()
    assert len(replicas) == len(found) - 2 == 2
    for replica in replicas:
        names = {
            name.removeprefix("CORTEXSERVE_").lower() for name in replica["environment"] if "CORTEX" in name
        }
        assert {"api_key", "database_url"} <= names <= set(Settings.model_fields)
        assert replica["environment"]["PGPASSWORD"] == found["database"]["environment"]["POSTGRES_PASSWORD"]
        assert int(replica["stop_grace_period"].removesuffix("s")) > limits.SHUTDOWN_S + LAST_RESORT_S
        assert replica["build"]["args"] == {"VARIANT": "cpu"}


def test_no_two_builds_share_a_tag_and_docker_creates_no_folder():
    for found, replicas in (services(), services("compose.gpu.yaml")):
        tags = [service.get("image", name) for name, service in found.items() if "build" in service]
        assert len(set(tags)) == len(tags) == 2
        for (mount,) in (replica["volumes"] for replica in replicas):
            assert mount["type"] == "bind" and not mount.get("bind", {}).get("create_host_path")
            assert mount["read_only"] and Path(mount["source"], ".gitkeep").is_file()


def test_the_gpu_override_gives_each_replica_its_own():
    for number, replica in enumerate(services("compose.gpu.yaml")[1]):
        (device,) = replica["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [str(number)]
        assert replica["build"]["args"] == {"VARIANT": "cuda", "CUDA": "13.0"}
        environment = replica["environment"]
        assert environment["CORTEXSERVE_DEVICE"] == "cuda" and environment["CORTEXSERVE_API_KEY"]
