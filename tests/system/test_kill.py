"""kill -9 during calibrations. CORTEXSERVE_KILL_ROUNDS sets how often."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx
import pytest

from tests.support.processes import connect, forked
from tests.support.streams import SPIKES, calibrated, decoded, is_close, offline, post_bins

ROUNDS = int(os.environ.get("CORTEXSERVE_KILL_ROUNDS", 6))
WRITERS, DAYS, BINS = 4, 5, SPIKES[:10]


def keep_calibrating(url, name, stored, files):
    """Alternate between replacing one session's calibration and making a new session, until the server dies.

    An import follows the same path as a fit and takes less time, so more kills fall on a commit.
    Returns how many were acknowledged, and the one under way.
    """
    with connect(url) as client, suppress(httpx.TransportError):
        for done in count():
            session = f"{name}-{done}" if done % 2 else name.partition("-")[0]
            number = (stored.get(session, done) + 1) % DAYS
            if done % 3:
                client.put(f"/sessions/{session}/calibration", content=files[number]).raise_for_status()
            else:
                calibrated(client, session, number)
            stored[session] = number
    return done, session, number


def day_served(client, session):
    """Which day's calibration a session has, by both its output and its report. None if it has none."""
    if post_bins(client, session, BINS[:, :1]).json()["code"] == "not_calibrated":
        return None
    emg, report = decoded(client, session, BINS), client.get(f"/sessions/{session}").json()["calibration"]
    (number,) = [number for number in range(DAYS) if is_close(emg, offline(BINS, number))]
    own = client.get(f"/sessions/day{number}").json()["calibration"]
    assert report["r2_per_muscle"] == pytest.approx(own["r2_per_muscle"])
    client.post(f"/sessions/{session}/reset")
    return number


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_no_acknowledged_calibration_is_lost_and_none_is_half_applied(tmp_path, request, kind):
    database = request.getfixturevalue("postgres").new_database() if kind == "postgresql" else None
    stored, checked, under_way, tally, chance = {}, {}, {}, Counter(), random.Random(0)
    for round_ in range(ROUNDS + 1):
        with forked(tmp_path, "--max-sessions", 100_000, database=database) as server:
            if round_ == 0:
                for number in range(DAYS):
                    calibrated(server.client, f"day{number}", number)
                files = [server.client.get(f"/sessions/day{n}/calibration").content for n in range(DAYS)]
            for session, number in under_way.items():
                found = day_served(server.client, session)
                assert found in (stored.get(session), number)
                tally["cut off and stored" if found == number else "cut off and not stored"] += 1
                if found == number:
                    stored[session] = number
            for session, number in stored.items() - (checked.items() if round_ < ROUNDS else set()):
                assert day_served(server.client, session) == number
            if round_ == ROUNDS:
                break
            checked = dict(stored)
            with ThreadPoolExecutor(WRITERS) as pool:
                names = [f"writer{writer}-{round_}" for writer in range(WRITERS)]
                writers = [pool.submit(keep_calibrating, server.url, name, stored, files) for name in names]
                while stored == checked and not any(writer.done() for writer in writers):
                    time.sleep(0.002)
                time.sleep(chance.uniform(0, 0.08))
                server.process.kill()
            under_way = {session: number for _, session, number in (writer.result() for writer in writers)}
            tally["acknowledged"] += sum(writer.result()[0] for writer in writers)
    assert tally["acknowledged"] >= ROUNDS
    print(f"\n{kind}, {ROUNDS} kills: {dict(tally)}")
