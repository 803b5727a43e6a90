"""nginx on loopback, from the shipped file with only its addresses and paths changed."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.processes import answers, wait_until
from tests.support.service import ROOT, free_port

SHIPPED = (ROOT / "docker" / "nginx.conf").read_text()


@contextmanager
def running_nginx(folder, replica_ports):
    """Yields its `url`, `port`, `log` path, and the `folder` where it could write bodies."""
    port, own = free_port(), folder / "nginx"
    own.mkdir()
    log, text = own / "log", SHIPPED
    changes = {"/tmp/": f"{own}/", "/dev/stdout": str(log), "listen 8080": f"listen 127.0.0.1:{port}"}
    changes |= {f"replica-{n}:8000": f"127.0.0.1:{each}" for n, each in enumerate(replica_ports, 1)}
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    (own / "nginx.conf").write_text(text)
    program = shutil.which("nginx", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    assert program, "install nginx"
    command = [program, "-e", "stderr", "-p", own, "-c", own / "nginx.conf", "-g", "daemon off;"]
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: process.poll() is not None or answers(url))
        assert process.poll() is None, log.read_text()
        yield SimpleNamespace(url=url, port=port, log=log, folder=own)
    finally:
        process.terminate()
        process.wait()
