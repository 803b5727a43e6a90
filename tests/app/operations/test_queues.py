"""Each line of waiting work, at its stated length and one past it."""

import asyncio
from copy import copy

import pytest

from app.decoding import bulk
from app.decoding.queries import LiveQuery
from cortexserve.errors import OverloadedError
from cortexserve.wire import limits
from tests.support.service import in_process
from tests.support.streams import SPIKES, calibrated, is_close, offline


@pytest.fixture
def client(tmp_path):
    with in_process(tmp_path) as client:
        calibrated(client, "s")
        yield client


def all_at_once(client, work, count):
    async def together():
        return await asyncio.gather(*map(work, range(count)), return_exceptions=True)

    return client.portal.call(together)


def test_the_requests_that_wait_in_one_session(client):
    decoding, taken = client.app.state.service.sessions, 1 + limits.WAITING_PER_SESSION
    *answers, last = all_at_once(
        client,
        lambda number: decoding.decode(LiveQuery(session_id="s"), SPIKES[[number]], number, copy),
        taken + 1,
    )
    assert isinstance(last, OverloadedError)
    assert is_close([answer.emg[0] for answer in answers], offline(SPIKES[:taken]))


def test_the_work_that_waits_in_the_background(client):
    workers, taken = client.app.state.service.sessions.workers, bulk.PROCESSES + limits.WAITING_IN_BACKGROUND
    *answers, last = all_at_once(client, lambda number: workers.run(bulk.call, int, number), taken + 1)
    assert isinstance(last, OverloadedError) and answers == list(range(taken))
