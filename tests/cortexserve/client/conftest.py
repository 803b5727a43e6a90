import secrets

import pytest

from cortexserve import Client
from tests.support.client import KEY, Relay, shared_service


@pytest.fixture
def client():
    with Client(shared_service().url, KEY) as client:
        yield client


@pytest.fixture
def relay():
    relay = Relay(shared_service().port)
    yield relay
    relay.close()


@pytest.fixture
def relayed(relay):
    with Client(relay.url, KEY) as client:
        yield client


@pytest.fixture
def name():
    return secrets.token_hex(8)
