import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from cortexserve.wire import limits
from models.connectome.qc import assess
from models.connectome.sites import estimate_site
from tests.support.abide import answer, column, post, post_npy, refusal
from tests.support.service import in_process


def flags(response):
    return {flag for qc in column(response, "qc") for flag in qc["flags"]}


def test_a_site_is_applied_shared_kept_and_deleted(tmp_path, checkpoint, model, new_site):
    fitted, later, name = new_site.take(slice(20)), new_site.take(slice(20, 24)), "site-4"
    body = {"vectors": later.vectors, "sites": later.sites, "n_timepoints": later.n_timepoints}
    with (
        in_process(tmp_path, connectome=checkpoint) as one,
        in_process(tmp_path, connectome=checkpoint) as other,
    ):
        assert "unknown_site" in flags(post(other, "embed", **body))
        added = answer(
            post(one, "sites", vectors=fitted.vectors, site=name, n_timepoints=fitted.n_timepoints)
        )
        assert (added["site"], added["subjects"], added["replaced"]) == (name, 20, False)
        expected = assess(model, later, {name: estimate_site(model, fitted)})
        response = post(other, "embed", **body)
        assert "unknown_site" not in flags(response)
        np.testing.assert_allclose(column(response, "embedding"), [e.embedding for e in expected], atol=1e-4)
        np.testing.assert_allclose(
            [qc["z"] for qc in column(response, "qc")], [e.z for e in expected], atol=1e-3
        )
    with in_process(tmp_path) as another_model:
        assert answer(another_model.get("/abide/sites"))["stored"] == []
        assert refusal(another_model.delete(f"/abide/sites/{name}")) == (404, "not_found")
    with in_process(tmp_path, connectome=checkpoint) as restarted:
        listed = answer(restarted.get("/abide/sites"))
        assert (listed["stored"], listed["trained"]) == ([name], ["site-1", "site-2", "site-3"])
        assert restarted.delete(f"/abide/sites/{name}").status_code == 204
        assert "unknown_site" in flags(post(restarted, "embed", **body))


def test_a_site_is_replaced_only_on_request(client, new_site):
    name = "Zürich / 3T"

    def add(start, **query):
        return post_npy(client, "sites", new_site.vectors[start : start + 10], site=name, **query)

    def embedding():
        return column(post(client, "embed", vectors=new_site.vectors[-1:], site=name), "embedding")

    with ThreadPoolExecutor(3) as threads:
        assert sorted(response.status_code for response in threads.map(add, (0, 5, 10))) == [200, 409, 409]
    before = embedding()
    assert refusal(add(20)) == (409, "site_exists") and embedding() == before
    assert answer(add(20, replace=True))["replaced"] and embedding() != before
    assert client.delete(f"/abide/sites/{name}").status_code == 204


def test_a_reference_group_alone_sets_the_offset(client, model, new_site):
    controls = new_site.labels == 0
    expected = assess(model, new_site.take([0]), {"site-4": estimate_site(model, new_site, controls)})
    for choice in ({"reference": controls}, {"reference": "controls", "labels": new_site.labels.astype(int)}):
        added = answer(post(client, "sites", vectors=new_site.vectors, site="group", replace=True, **choice))
        found = column(post(client, "embed", vectors=new_site.vectors[:1], site="group"), "embedding")
        assert added["subjects"] == 20
        np.testing.assert_allclose(found[0], expected[0].embedding, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "body", "expected"),
    [
        (range(9), {"site": "x"}, (422, "too_few_subjects")),
        ([0] * 10, {"site": "x"}, (422, "too_few_subjects")),
        (range(10), {}, (422, "invalid_input")),
        (range(10), {"sites": ["x", "y"] * 5}, (422, "invalid_input")),
        (range(10), {"site": "x\0"}, (422, "invalid_input")),
        (range(10), {"site": "x", "reference": [True]}, (422, "invalid_input")),
        (range(10), {"site": "x", "labels": [1] * 10}, (422, "sites_confounded")),
        (range(10), {"site": "site-1", "replace": True}, (409, "training_site")),
    ],
)
def test_a_refused_site_is_not_stored(client, new_site, rows, body, expected):
    before = answer(client.get("/abide/sites"))
    assert refusal(post(client, "sites", vectors=new_site.vectors[list(rows)], **body)) == expected
    assert answer(client.get("/abide/sites")) == before


def test_the_number_of_sites_is_limited(built_in, new_site, monkeypatch):
    monkeypatch.setattr(limits, "STORED_SITES", 1)
    statuses = [
        post_npy(built_in, "sites", new_site.vectors, site=n, replace=True).status_code for n in "aba"
    ]
    assert statuses == [200, 413, 200]


def test_with_the_database_down_only_other_sites_fail(tmp_path, checkpoint, new_site):
    with in_process(tmp_path, connectome=checkpoint) as client:
        with closing(sqlite3.connect(tmp_path / "test.db")) as database:
            database.execute("DROP TABLE sites")
        assert post(client, "embed", vectors=new_site.vectors[:2], sites=[None, "site-1"]).status_code == 200
        for route in ("embed", "sites"):
            assert refusal(post_npy(client, route, new_site.vectors, site="new")) == (
                503,
                "store_unavailable",
            )
