"""Safe defaults. Other machines are played by ASGI scopes and headers: nothing here leaves loopback."""

import re
from contextlib import contextmanager

import pytest
from starlette.testclient import TestClient, WebSocketDenialResponse

from app.cli import dispatch
from app.main import create_app
from app.settings import Settings, read_settings
from cortexserve.errors import InputError
from tests.support.streams import refusal

KEY = "correct-horse"
STREAM = "ws://localhost:8000/decode/stream?session_id=s"


@contextmanager
def serving(**settings):
    """Yields a function that makes a client with a given address, for a server on 127.0.0.1:8000."""
    app = create_app(Settings(database_url="sqlite://", device="cpu", **settings))

    async def on_loopback(scope, receive, send):
        await app(scope | {"server": ("127.0.0.1", 8000)}, receive, send)

    with TestClient(app):
        yield lambda peer="127.0.0.1": TestClient(on_loopback, "http://localhost:8000", client=(peer, 50000))


@pytest.fixture(scope="module")
def keyless():
    with serving() as client_at:
        yield client_at


@pytest.fixture(scope="module")
def keyed():
    with serving(api_key=KEY) as client_at:
        yield client_at


def stream_refusal(client, headers=()):
    with (
        pytest.raises(WebSocketDenialResponse) as denial,
        client.websocket_connect(STREAM, headers=dict(headers)),
    ):
        pass
    return refusal(denial.value)


@pytest.fixture
def started(monkeypatch):
    """What `cortexserve serve` would listen on."""
    calls = []
    monkeypatch.setattr("app.main.serve", lambda settings, host, port: calls.append((host, port)))
    return calls


def test_it_binds_to_loopback_by_default(started):
    dispatch(["serve"])
    assert started == [("127.0.0.1", 8000)]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.7", "rig.example", "localhost.example"])
def test_any_other_address_needs_a_key_or_a_proxy(started, host, monkeypatch):
    command = ["serve", "--host", host]
    for key in ("", " \n"):
        monkeypatch.setenv("CORTEXSERVE_API_KEY", key)
        with pytest.raises(InputError, match="CORTEXSERVE_API_KEY"):
            dispatch(command)
    monkeypatch.delenv("CORTEXSERVE_API_KEY")
    with pytest.raises(InputError, match="CORTEXSERVE_API_KEY"):
        dispatch(command)
    assert started == []
    dispatch([*command, "--proxy-authenticates"])
    monkeypatch.setenv("CORTEXSERVE_API_KEY", KEY)
    dispatch(command)
    assert started == [(host, 8000)] * 2


def test_there_is_no_workers_option(started):
    with pytest.raises(InputError, match="--workers"):
        dispatch(["serve", "--workers", "2"])
    assert started == []


def test_secrets_stay_out_of_messages():
    settings = read_settings(api_key=f"{KEY}\n", database_url="postgresql://me:hunter2@127.0.0.1/db")
    assert settings.api_key.get_secret_value() == KEY
    assert KEY not in repr(settings) and "hunter2" not in repr(settings)
    with pytest.raises(InputError, match="ASCII") as error:
        read_settings(api_key="geheim-schlüssel")
    assert "geheim" not in error.value.detail


@pytest.mark.parametrize("peer", ["192.0.2.7", "2001:db8::7", "::ffff:192.0.2.7", "172.17.0.1"])
def test_without_a_key_other_machines_are_refused(keyless, peer):
    client = keyless(peer)
    for answer in (client.get("/sessions"), client.get("/"), client.post("/decode?session_id=s")):
        assert refusal(answer) == (403, "forbidden")
    assert stream_refusal(client) == (403, "forbidden")
    assert client.get("/healthz").status_code == client.get("/readyz").status_code == 200


@pytest.mark.parametrize("peer", ["127.0.0.1", "127.0.0.2", "::1", "::ffff:127.0.0.1"])
@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1:9000", "[::1]:8000"])
def test_without_a_key_this_machine_is_served(keyless, peer, host):
    assert keyless(peer).get("/sessions", headers={"host": host}).json() == {"sessions": []}


@pytest.mark.parametrize("header", ["x-forwarded-for", "x-real-ip", "forwarded"])
@pytest.mark.parametrize("value", ["192.0.2.7", "127.0.0.1", "unknown"])
def test_without_a_key_a_local_proxy_opens_nothing(keyless, header, value):
    assert refusal(keyless().get("/sessions", headers={header: value})) == (403, "forbidden")


@pytest.mark.parametrize(
    "host", ["site.example:8000", "localhost.site.example", "127.0.0.1.example", "[", ""]
)
def test_a_domain_that_points_at_this_machine_is_refused(keyless, host):
    headers = {"host": host, "origin": f"http://{host}"}
    assert refusal(keyless().get("/sessions", headers=headers)) == (403, "wrong_host")
    assert stream_refusal(keyless(), headers) == (403, "wrong_host")


@pytest.mark.parametrize("origin", ["https://site.example", "http://localhost:8888", "null"])
def test_a_page_from_another_origin_is_refused(keyless, keyed, origin):
    headers = {"origin": origin, "content-type": "text/plain", "authorization": f"Bearer {KEY}"}
    for client in (keyless(), keyed()):
        for method in ("POST", "OPTIONS"):
            answer = client.request(method, "/sessions/s/reset", headers=headers)
            assert refusal(answer) == (403, "cross_origin")
            assert "access-control-allow-origin" not in answer.headers
        assert stream_refusal(client, headers) == (403, "cross_origin")


def test_the_services_own_pages_are_served(keyless):
    headers = {"origin": "http://localhost:8000"}
    assert keyless().get("/sessions", headers=headers).status_code == 200
    with keyless().websocket_connect(STREAM, headers=headers) as socket:
        assert socket.receive_json()["next"] == 0


def test_the_key_covers_all_but_the_probes_and_the_consoles_files(keyed):
    client = keyed()
    paths = client.get("/openapi.json", headers={"authorization": f"Bearer {KEY}"}).json()["paths"]
    assert {"/decode", "/metrics", "/abide/embed"} < set(paths)
    open_to_all = {
        (method, path)
        for path in [*paths, "/", "/console/main.js", "/docs", "/openapi.json", "/healthz/", "/nowhere"]
        for method in ("GET", "POST", "PUT", "DELETE")
        if client.request(method, re.sub(r"{.*}", "s", path), follow_redirects=False).status_code
        not in (401, 405)
    }
    assert open_to_all == {
        ("GET", path) for path in ("/healthz", "/readyz", "/", "/docs", "/console/main.js")
    }
    assert stream_refusal(client) == (401, "unauthorized")
    for path in ("/console/%2e%2e/sessions", "/console/%2e%2e/settings.py"):
        assert refusal(client.get(path)) == (404, "not_found")


@pytest.mark.parametrize(
    "sent", ["Bearer", "Bearer correct", f"Bearer {KEY}s", f"Basic {KEY}", KEY, "Bearer é"]
)
def test_a_wrong_key_is_refused(keyed, sent):
    answer = keyed().get("/sessions", headers={"authorization": sent.encode()})
    assert refusal(answer) == (401, "unauthorized") and answer.headers["www-authenticate"] == "Bearer"


def test_with_the_key_other_machines_are_served(keyed):
    client, headers = keyed("192.0.2.7"), {"authorization": f"bearer {KEY}", "host": "rig.example"}
    assert client.get("/sessions", headers=headers).status_code == 200
    with client.websocket_connect(STREAM, headers=headers) as socket:
        assert socket.receive_json()["next"] == 0


def test_a_proxy_that_authenticates_needs_no_key_but_origins_still_count():
    with serving(proxy_authenticates=True) as client_at:
        client, headers = client_at("192.0.2.7"), {"host": "rig.example", "x-forwarded-for": "192.0.2.8"}
        assert client.get("/sessions", headers=headers).status_code == 200
        answer = client.get("/sessions", headers=headers | {"origin": "https://site.example"})
        assert refusal(answer) == (403, "cross_origin")
