import asyncio

import ezmsg.core as ez
import numpy as np
import pytest
from ezmsg.core.graphserver import GraphServer
from ezmsg.util.messages.axisarray import AxisArray
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from cortexserve.errors import InputError
from cortexserve.recording import read_recording
from models.emg import Session, load_decoder
from models.emg.ezmsg import Binner, DecoderUnit
from tests.support.decoders import BIN_SIZE_S, day
from tests.support.service import free_port

SPIKES = day().spikes[1200:1300]
# The model's bins of 50 ms, as five of 10 ms each.
FINE = np.random.default_rng(0).multinomial(SPIKES, [0.2] * 5).transpose(0, 2, 1).reshape(500, -1)


def message(values, first=0, step=0.01, dims=("time", "ch")):
    return AxisArray(values, list(dims), {"time": AxisArray.TimeAxis(1 / step, 7 + first * step)})


@given(st.sets(st.integers(1, 499), max_size=30), st.sampled_from(["counts", "rates", "turned", "sorted"]))
def test_any_chunks_of_any_form_make_the_same_bins(cuts, form):
    binner, bins = Binner(BIN_SIZE_S), []
    for first, part in zip([0, *sorted(cuts)], np.split(FINE, sorted(cuts)), strict=True):
        sorts = np.stack([part // 2, 0 * part, part - part // 2, *[0 * part] * 3, part + 1], axis=2)
        values, dims = {
            "counts": (part, ("time", "ch")),
            "rates": (part / 0.01, ("time", "ch")),
            "turned": (part.T, ("ch", "time")),
            "sorted": (sorts, ("time", "ch", "unit")),
        }[form]
        counts, first_s, lost = binner.add(message(values, first, dims=dims))
        assert lost == 0 and first_s == pytest.approx(7 + len(bins) * BIN_SIZE_S)
        bins += list(counts)
    np.testing.assert_array_equal(bins, SPIKES)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [(message(FINE, step=0.02), "not a whole number"), (message(FINE + 0.3), "smoothed or normalised")],
)
def test_a_stream_that_does_not_fit_is_refused(wrong, cause):
    with pytest.raises(InputError, match=cause):
        Binner(BIN_SIZE_S).add(wrong)


def test_it_decodes_in_a_real_graph_with_a_gap_feedback_and_a_record(tmp_path):
    session, start, answers = Session(load_decoder("linear")), day()[:1200], []
    session.calibrate(start.spikes, start.emg, bin_size_s=BIN_SIZE_S, muscles=start.muscles)
    session.export_calibration(tmp_path / "today")

    class Rig(ez.Unit):
        SPIKES = ez.OutputStream(AxisArray)
        TRUTH = ez.OutputStream(AxisArray)
        EMG = ez.InputStream(AxisArray)

        @ez.publisher(SPIKES)
        @ez.publisher(TRUTH)
        async def fire(self):
            for first in [*range(0, 204, 4), *range(300, 500, 4)]:
                yield self.SPIKES, message(FINE[first : first + 4], first)
                if first == 400:
                    while len(answers) < 60:
                        await asyncio.sleep(0.001)
                    yield self.TRUTH, message(day().emg[1230:1270], 30, BIN_SIZE_S)
                    await asyncio.sleep(0.1)

        @ez.subscriber(EMG)
        async def collect(self, answer):
            answers.append(answer)
            if len(answers) == 80:
                raise ez.NormalTermination

    rig, unit = Rig(), DecoderUnit(decoder="linear", calibration=tmp_path / "today", record=tmp_path)
    links = (rig.SPIKES, unit.INPUT_SIGNAL), (unit.OUTPUT_SIGNAL, rig.EMG), (rig.TRUTH, unit.INPUT_FEEDBACK)
    server, address = GraphServer(), ("127.0.0.1", free_port())
    server.start(address)
    try:
        ez.run(RIG=rig, DECODER=unit, connections=links, graph_address=address, force_single_process=True)
    finally:
        server.stop()

    numbers = np.r_[:40, 60:100]
    truth = [session.step(counts) for counts in SPIKES[numbers]]
    np.testing.assert_allclose(np.concatenate([answer.data for answer in answers]), truth, atol=1e-5)
    assert [answer.attrs["start"] for answer in answers] == numbers.tolist()
    np.testing.assert_allclose([answer.axes["time"].offset for answer in answers], 7 + numbers * BIN_SIZE_S)
    assert tuple(answers[0].axes["ch"].data) == start.muscles
    known, recorded = np.r_[30:40, 60:70], read_recording(*tmp_path.glob("*.record"))
    assert np.flatnonzero(np.isfinite(recorded.emg[:, 0])).tolist() == known.tolist()
    score = r2_score(day().emg[1200 + known], recorded.decoded[known], multioutput="variance_weighted")
    assert answers[-1].attrs["r2_live"] == pytest.approx(score, abs=1e-4)
