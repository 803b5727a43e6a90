"""A stand-in for the Hugging Face Hub on loopback, for the real client."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.heads, self.private = {}, {}, {}

    def publish(self, repository, files):
        """Commit {name: bytes} to main, and return the commit's hash."""
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[repository, commit], self.heads[repository] = files, commit
        return commit

    def publish_folder(self, repository, folder):
        return self.publish(repository, {p.name: p.read_bytes() for p in folder.iterdir() if p.is_file()})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        repository, _, rest = self.path.strip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        if repository not in self.server.heads:
            return self._answer(404, X_Error_Code="RepoNotFound")
        commit = self.server.heads[repository] if revision == "main" else revision
        files = self.server.commits.get((repository, commit))
        if files is None or name not in files:
            return self._answer(404, X_Error_Code="RevisionNotFound" if files is None else "EntryNotFound")
        etag = f'"{hashlib.sha256(files[name]).hexdigest()}"'
        return self._answer(200, files[name], X_Repo_Commit=commit, ETag=etag)

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answer = {}
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repository = f"{request['organization']}/{request['name']}"
            self.server.private[repository] = request.get("private") or request.get("visibility") == "private"
            answer = {"url": f"{self.server.url}/{repository}"}
        elif "/preupload/" in self.path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": file["path"], **regular} for file in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            repository = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            entries = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            commit = self.server.publish(
                repository, {e["path"]: base64.b64decode(e["content"]) for e in entries}
            )
            answer = {"commitOid": commit, "commitUrl": f"{self.server.url}/{repository}/commit/{commit}"}
        self._answer(200, json.dumps(answer).encode())


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def hub_environment(hub, folder):
    """For another process, which reads these as it imports the client."""
    return {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder), "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_XET": "1"}
