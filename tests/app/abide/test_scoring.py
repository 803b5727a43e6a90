import io
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortexserve.atlas import schaefer100, to_matrices, to_vectors
from cortexserve.simulate.cohorts import planted_edges, simulate_cohort
from cortexserve.wire import limits
from cortexserve.wire.frames import FIELDS_HEADER, NPY_TYPE
from models.connectome.explain import explain
from models.connectome.qc import assess
from tests.support.abide import answer, column, post, post_npy, r_matrix, refusal

PARCELS = schaefer100().parcels


def test_embed_gives_what_the_model_gives_offline(client, model, unseen):
    facts = {"ids": unseen.ids, "sites": unseen.sites, "n_timepoints": unseen.n_timepoints}
    found = answer(post(client, "embed", vectors=unseen.vectors, **facts))
    assert found["model"] == "tangent" and "not a diagnosis" in found["notice"]
    for subject, expected in zip(found["subjects"], assess(model, unseen), strict=True):
        assert (subject["id"], subject["qc"]["flags"]) == (expected.id, expected.flags)
        np.testing.assert_allclose(subject["embedding"], expected.embedding, atol=1e-4)
        np.testing.assert_allclose(
            [subject["asd_score"], subject["qc"]["z"], subject["qc"]["reconstruction_mse"]],
            [expected.asd_score, expected.z, expected.reconstruction_mse],
            atol=1e-4,
        )


def test_the_built_in_embeds_parcel_means_and_has_no_score(built_in, unseen):
    (subject,) = answer(post(built_in, "embed", vectors=unseen.vectors[0]))["subjects"]
    strengths = to_matrices(unseen.vectors[0]).sum(axis=1) / 99
    np.testing.assert_allclose(subject["embedding"][:100], strengths, atol=1e-5)
    assert (subject["asd_score"], subject["qc"]["z"]) == (None, None)
    assert refusal(post(built_in, "explain", vectors=unseen.vectors[:1])) == (409, "no_score")


def test_a_result_does_not_depend_on_the_company(client, unseen):
    together = column(post(client, "embed", vectors=unseen.vectors[:20]), "asd_score")
    alone = column(post(client, "embed", vectors=unseen.vectors[17:18]), "asd_score")
    assert together[17] == pytest.approx(alone[0], abs=1e-5)


def test_every_form_of_a_connectome_gives_one_embedding(client):
    series = np.random.default_rng(0).normal(size=(2, 120, 100)) + np.linspace(-1, 1, 120)[:, None]
    matrices = np.array([np.corrcoef(one.T) for one in series])
    vectors = np.arctanh(to_vectors(matrices))
    expected = column(post(client, "embed", vectors=vectors), "embedding")
    lower = matrices[:, *np.tril_indices(100, -1)]
    for body in (
        {"timeseries": series},
        {"matrices": matrices},
        {"vectors": lower, "values": "r", "order": "lower"},
    ):
        np.testing.assert_allclose(column(post(client, "embed", **body), "embedding"), expected, atol=1e-4)
    for array in (series, matrices, vectors, np.asfortranarray(vectors), vectors.astype(">f4")):
        np.testing.assert_allclose(
            np.load(io.BytesIO(post_npy(client, "embed", array).content)), expected, atol=1e-4
        )


def test_npy_answers_count_the_flags_and_follow_accept(client, unseen):
    vectors = unseen.vectors[[0, 1, 0]]
    response = post_npy(client, "embed", vectors, site="elsewhere")
    assert response.headers["content-type"] == NPY_TYPE
    assert json.loads(response.headers[FIELDS_HEADER])["flagged"] == {"unknown_site": 3, "duplicate": 2}
    as_json = post_npy(client, "embed", vectors, "application/json", site="site-1", n_timepoints=90)
    assert answer(as_json) == answer(
        post(client, "embed", vectors=vectors, site="site-1", n_timepoints=[90] * 3)
    )


def test_qc_names_faults_and_reports_sites_and_motion(client, unseen):
    matrices = to_matrices(unseen.vectors[[*range(11), 0]])
    matrices[:, 7] = matrices[:, :, 7] = np.nan
    matrices[3, 40] = matrices[3, :, 40] = 0
    vectors = to_vectors(matrices)
    found = answer(post(client, "qc", vectors=vectors, mean_fd=unseen.mean_fd[:12], reconstruction=True))
    subject = found["subjects"][3]
    assert "embedding" not in subject and found["duplicates"] == [[0, 11]]
    assert {PARCELS[7], PARCELS[40]} == {
        n for names in subject["qc"]["faulty_parcels"].values() for n in names
    }
    assert [(f["flag"], f["parcel"]) for f in found["site_findings"]] == [("missing_parcel", PARCELS[7])]
    first = found["subjects"][1]
    error = np.nanmean(np.square(vectors[1] - first["reconstruction"]))
    assert first["qc"]["reconstruction_mse"] == pytest.approx(error, rel=1e-3)
    assert first["qc"]["worst_parcels"][0]["parcel"] in PARCELS and found["motion"]["subjects"] == 11


def test_explain_equals_the_librarys_and_finds_planted_edges(client, model, unseen):
    found = answer(post(client, "explain", vectors=unseen.vectors, sites=unseen.sites, top=10))
    whole = explain(model, unseen, top=10)
    for key in ("edge", "direction", "attribution", "importance"):
        assert [e[key] for e in found["edges"]] == pytest.approx([e[key] for e in whole.edges], abs=1e-6)
    assert found["logit_change"] == pytest.approx(whole.logit_change, abs=1e-5)
    assert len({edge["edge"] for edge in found["edges"]} & set(planted_edges())) >= 8
    assert found["subjects"] == 30 and found["completeness_error"] < 1e-3


def test_cluster_finds_planted_groups_and_none_in_one_cloud(client, unseen):
    groups = np.arange(80) % 2
    points = np.random.default_rng(0).normal(size=(80, 3)) + 10 * groups[:, None]
    columns = {"arm": ["ab"[group] for group in groups], "age": [None, *range(79)]}
    found = answer(post(client, "cluster", embeddings=points, phenotype=columns, max_clusters=3))
    assert found["sizes"] == [40, 40] and len({s["cluster"] for s in found["subjects"][::2]}) == 1
    assert found["associations"][0]["variable"] == "arm"
    found = answer(post(client, "cluster", vectors=unseen.vectors, sites=unseen.sites, max_clusters=2))
    assert (found["clusters"], found["sizes"]) == (1, [30]) and "No subtypes" in found["finding"]


def test_the_documented_examples_work(client):
    paths = client.get("/openapi.json").json()["paths"]
    for route in ("embed", "qc", "explain", "cluster", "sites"):
        example = paths[f"/abide/{route}"]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert answer(post(client, route, **example))["model"] == "tangent"
    assert answer(post(client, "read", simulated=2))["ids"] == ["simulated-1", "simulated-2"]
    assert "not both" in post(client, "embed", simulated=1, vectors=[ROW]).json()["detail"]


ROW = [0.1] * 4950


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("embed", {}, "exactly one"),
        ("embed", {"vectors": []}, "exactly one"),
        ("embed", {"vectors": [ROW], "matrices": [[[1]]]}, "exactly one"),
        ("embed", {"vectors": [ROW[1:]]}, "4,950"),
        ("embed", {"vectors": [ROW, ROW[1:]]}, "differ in length"),
        ("embed", {"vectors": [ROW, None]}, "missing"),
        ("embed", {"vectors": [[None] * 1000 + ROW[1000:]]}, "20%"),
        ("embed", {"vectors": [[1e300] * 4950]}, "neither r nor z"),
        ("embed", {"vectors": [["SECRET"] * 4950]}, "numbers"),
        ("embed", {"vectors": [ROW], "order": "SECRET"}, "order"),
        ("embed", {"vectors": [ROW], "SECRET": 1}, "unknown field"),
        ("embed", {"vectors": [ROW], "ids": ["SECRET", "b"]}, "ids has 2"),
        ("embed", {"vectors": [ROW], "mean_fd": [-1]}, "mean_fd"),
        ("embed", {"vectors": [ROW], "site": "SECRET", "sites": ["b"]}, "disagree"),
        ("embed", {"vectors": [ROW], "phenotype": {"SECRET": [[1]]}}, "phenotype"),
        ("qc", {"matrices": [ROW]}, "list of numbers"),
        ("qc", {"matrices": [5]}, "list of rows"),
        ("qc", {"matrices": [[]]}, "empty"),
        ("qc", {"timeseries": [[ROW[:100]] * 3]}, "time points"),
        ("explain", {"vectors": [ROW], "steps": 513}, "steps"),
        ("cluster", {"vectors": [ROW]}, "at least 10"),
        ("cluster", {"embeddings": []}, "empty"),
        ("cluster", {"embeddings": [[1, None]] * 10}, "Each embedding"),
        ("cluster", {"embeddings": [[1, 2]] * 10, "phenotype": {"SECRET": [1]}}, "phenotype column"),
    ],
)
def test_bad_input_is_refused_by_its_cause_and_never_repeated(client, route, body, cause):
    response = post(client, route, **body)
    assert response.status_code == 422 and cause in response.json()["detail"]
    assert "SECRET" not in response.text and len(response.text) < 400


def test_the_query_is_never_ignored(client, unseen):
    body = {"vectors": np.tanh(unseen.vectors[:1]).tolist()}
    assert "vector of r" in column(client.post("/abide/embed?values=r", json=body), "read_as")[0]
    for query in ("values=z", "ids=1", "order=sideways", "n_timepoints=nan"):
        assert client.post(f"/abide/embed?{query}", json=body | {"values": "r"}).status_code == 422


@pytest.mark.usefixtures("inline")
def test_limits_hold_at_and_past_their_value(client, unseen, monkeypatch):
    for name, value in {"SUBJECTS": 3, "RECONSTRUCTIONS": 2, "TIME_POINTS": 100}.items():
        monkeypatch.setattr(limits, name, value)
    series = np.random.default_rng(0).normal(size=(1, 101, 100))
    for past, status in ((0, 200), (1, 413)):
        assert post(client, "embed", vectors=unseen.vectors[: 3 + past]).status_code == status
        assert post_npy(client, "embed", unseen.vectors[: 3 + past]).status_code == status
        assert post_npy(client, "qc", unseen.vectors[: 2 + past], reconstruction=True).status_code == status
        assert post(client, "qc", timeseries=series[:, : 100 + past]).status_code == status
        assert post_npy(client, "qc", series[:, : 100 + past], kind="timeseries").status_code == status


@given(
    route=st.sampled_from(["embed", "qc", "explain"]),
    shape=st.sampled_from(
        [(), (0, 4950), (4950,), (2, 4950), (1, 5050), (100, 100), (1, 20, 100), (1, 1, 1, 4950)]
    ),
    dtype=st.sampled_from(["f2", "f4", "f8", "i1"]),
    scale=st.sampled_from([0, 1e-30, 0.3, 19, 1e300, np.nan, np.inf]),
    constant=st.booleans(),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_array_causes_a_500_or_a_missing_number(client, route, shape, dtype, scale, constant):
    array = np.asarray(
        scale * (np.ones(shape) if constant else np.random.default_rng(0).uniform(-1, 1, shape))
    )
    response = post_npy(client, route, array.astype(dtype), "application/json")
    assert response.status_code in (200, 422)
    if response.status_code == 200:
        may_be_null = {b"asd_score", b"prediction", b"withheld", b"severity", b"shared_fault", b"motion"}
        assert set(re.findall(rb'(\w*)"?[:,[]null', response.content)) <= may_be_null
        for subject in answer(response).get("subjects", []) if route != "explain" else []:
            assert (subject["prediction"] is None) != (subject["withheld"] is None)


def test_an_r_matrix_says_how_it_was_read(client, unseen):
    assert "matrix of r" in column(post(client, "qc", matrices=[r_matrix(unseen.vectors[0])]), "read_as")[0]


@pytest.mark.parametrize(("subjects", "planted", "effect"), [(60, 2, 0.8), (120, 4, 0.4)])
def test_distinct_subtypes_are_not_cut_further(built_in, subjects, planted, effect):
    people = simulate_cohort(subjects, sites=1, subtypes=planted, subtype_effect=effect)
    found = answer(post(built_in, "cluster", embeddings=people.vectors[:, ::5], max_clusters=5))
    assert found["sizes"] == [30] * planted
