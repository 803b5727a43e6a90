import itertools
import sys
import threading
from types import SimpleNamespace

import numpy as np
import redis
from hypothesis import given
from hypothesis import strategies as st

from cortexserve.brand import bridge as brand
from cortexserve.brand.bridge import Bridge, Summer
from cortexserve.brand.format import Format


@given(st.integers(1, 5), st.integers(0, 2**63), st.sets(st.integers(1, 59)))
def test_only_whole_bins_come_out_and_the_rest_are_counted(factor, origin, lost):
    fine = np.random.default_rng(0).integers(0, 128, (60, 3), np.uint8)
    summer, number, found = Summer(factor), -1, {}
    for row in sorted(set(range(60)) - lost):
        if summed := summer.add(origin + row, fine[row]):
            number += 1 + summed[1]
            found[number] = summed[0].tolist()
    sums = np.minimum(fine.reshape(-1, factor, 3).sum(axis=1), 255).tolist()
    assert found == {n: sums[n] for n in set(range(len(sums))) - {row // factor for row in lost}}


def test_a_rig_that_starts_again_mixes_no_old_counts_in():
    summer, one = Summer(2), np.ones(1, np.uint8)
    assert summer.add(7, 50 * one) is None and summer.add(0, one) is None
    counts, missed = summer.add(1, 2 * one)
    assert (counts.tolist(), missed) == ([3], 0)


def test_a_stop_at_any_line_of_an_outage_ends_the_run(monkeypatch):
    """A signal's handler runs between two steps of the thread that it interrupts, as this tracer does."""
    monkeypatch.setattr(brand, "RECONNECT_S", 1e-4)

    def away(**_):
        raise redis.ConnectionError("away")

    def run(stop_at):
        server = SimpleNamespace(xrevrange=lambda *_, **__: [], pipeline=away)
        bridge, steps = Bridge(SimpleNamespace(bin_size_s=0.02), server, Format(10)), itertools.count()

        def trace(*_):
            if next(steps) == stop_at:
                bridge.stop()
            return trace

        sys.settrace(trace)
        bridge.run()

    monkeypatch.setattr(brand.logger, "disabled", True)
    for stop_at in range(150):
        thread = threading.Thread(target=run, args=[stop_at], daemon=True)
        thread.start()
        thread.join(30)
        assert not thread.is_alive(), stop_at
