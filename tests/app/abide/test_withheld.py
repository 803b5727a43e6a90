"""Withheld predictions and broken scans, as the routes answer them."""

import numpy as np
import pytest

from cortexserve.wire.flags import FLAGS
from tests.support.abide import answer, post, refusal
from tests.support.connectome import global_signal_regressed


@pytest.fixture
def vectors(unseen):
    """Twelve sound scans after a constant one."""
    return np.vstack([np.full(4950, 0.8), unseen.vectors[:12]])


@pytest.mark.parametrize("route", ["embed", "qc"])
def test_an_answer_says_what_is_predicted_and_why_not(client, vectors, route):
    found = answer(post(client, route, vectors=vectors[:3], mean_fd=[0.1, 0.9, 0.1]))
    broken, moved, sound = found["subjects"]
    assert found["target"] == {"name": "diagnosis", "kind": "groups", "groups": ["ASD", "control"]}
    assert broken["prediction"] is broken["asd_score"] is None
    assert broken["withheld"].startswith("constant_edges: All edges are one number.")
    assert sound["withheld"] is None and 0 < sound["prediction"] == sound["asd_score"] < 1
    assert [one["qc"]["severity"] for one in (broken, moved, sound)] == ["broken", "warning", None]
    assert found["flag_severities"]["high_motion"] == "warning" and found["shared_fault"] is None
    assert found["flag_advice"]["high_motion"] == FLAGS["high_motion"].advice


def test_naming_a_training_site_brings_no_score_and_no_explanation(client, unseen):
    body = {"vectors": global_signal_regressed(unseen.take(slice(4))).vectors, "site": "site-1"}
    found = answer(post(client, "embed", **body))
    assert [one["prediction"] for one in found["subjects"]] == [None] * 4
    assert found["shared_fault"].startswith("4 of 4 scans are flagged unlike_training")
    assert refusal(post(client, "explain", **body)) == (422, "withheld")


def test_a_broken_scan_changes_no_explanation_cluster_or_offset(client, vectors):
    def with_and_without(route, **body):
        return [answer(post(client, route, vectors=scans, **body)) for scans in (vectors, vectors[1:])]

    given, clean = with_and_without("explain")
    assert given["edges"] == clean["edges"] and given["withheld"] == {"constant_edges": 1}
    given, clean = with_and_without("cluster")
    assert given["subjects"][0]["cluster"] is given["subjects"][0]["coordinates"] is None
    places = [[one["coordinates"] for one in each["subjects"][-12:]] for each in (given, clean)]
    np.testing.assert_allclose(*places, atol=1e-4)
    given, clean = with_and_without("sites", site="new", replace=True)
    assert given["shrinkage"] == pytest.approx(clean["shrinkage"]) and given["left_out"] == [0]
    assert refusal(post(client, "cluster", vectors=vectors[:10])) == (422, "too_few_subjects")


def test_a_saved_checkpoint_knows_its_training_scans(client, everyone):
    found = answer(post(client, "qc", vectors=everyone.vectors[[0, 1, 120]].round(3)))
    assert [one["qc"]["flags"] for one in found["subjects"]] == [["training_scan"], ["training_scan"], []]
    assert found["shared_fault"].startswith("2 of 3 scans are flagged training_scan")


def test_the_table_of_flags_has_the_gravest_first():
    severities = [flag.severity for flag in FLAGS.values()]
    assert severities == sorted(severities, key=["broken", "warning", "note"].index)
