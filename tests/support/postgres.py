"""A PostgreSQL server of the tests' own, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.processes import wait_until
from tests.support.service import free_port


class Postgres:
    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        # The server refuses to run as root.
        self._user = {"user": "postgres"} if os.geteuid() == 0 else {}
        if self._user:
            shutil.chown(folder, **self._user)
        assert self._run("initdb", "--auth=trust", "--username=tests", "--no-sync", "-E", "UTF8").wait() == 0
        self.start()

    def _run(self, program, *arguments):
        folders = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1]), os.environ["PATH"]]
        found = shutil.which(program, path=os.pathsep.join(folders))
        assert found, "install PostgreSQL"
        command = [found, "-D", self._folder, *arguments]
        return subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL, **self._user)

    def _url(self, database):
        return f"postgresql://tests@127.0.0.1:{self._port}/{database}"

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
            return True

    def start(self):
        self._process = self._run("postgres", "-h", "127.0.0.1", "-p", str(self._port), "-k", "")
        wait_until(self._answers)

    def stop(self):
        """As in a crash: with no checkpoint, so that the next start has to recover."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers on them."""
        parent = psutil.Process(self._process.pid)
        parent.suspend()
        children = parent.children()
        try:
            _signal(children, signal.SIGSTOP)
            yield
        finally:
            _signal([*children, parent], signal.SIGCONT)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def running_postgres():
    # Not under pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="cortexserve-postgres-") as folder:
        server = Postgres(folder)
        try:
            yield server
        finally:
            server.stop()
