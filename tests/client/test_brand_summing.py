import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cortexserve.brand import Summer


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
