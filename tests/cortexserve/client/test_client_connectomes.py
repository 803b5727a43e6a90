import httpx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from cortexserve import ConflictError, CortexServeError, InputError, LimitError
from cortexserve.atlas import to_matrices, to_vectors
from cortexserve.simulate.cohorts import simulate_cohort
from cortexserve.wire import limits
from tests.support.client import KEY, shared_service

COHORT = simulate_cohort(24, 2)


def by_json(route, **body):
    """The same request without the client."""
    url, headers = f"{shared_service().url}/abide/{route}", {"authorization": f"Bearer {KEY}"}
    return httpx.post(url, json=body, headers=headers, trust_env=False, verify=False, timeout=60).json()


def test_arrays_give_what_json_gives(client):
    matrices = to_matrices(np.tanh(COHORT.vectors[:4]), 1).astype(float)
    matrices[1, 7, :7] = matrices[1, :7, 7] = matrices[1, 7, 8:] = matrices[1, 8:, 7] = 0
    matrices[3] = matrices[2]
    ids = ["007", "NA", "same", "same"]
    result = client.embed(matrices=matrices, ids=ids, n_timepoints=200)
    answer = by_json("embed", matrices=matrices.tolist(), n_timepoints=200)["subjects"]
    assert result.ids == ids and result.checked_together and np.isnan(result.asd_score).all()
    assert_allclose(result.embeddings, [one["embedding"] for one in answer], atol=1e-5)
    assert result.read_as == [one["read_as"] for one in answer]
    assert result.flags == [one["qc"]["flags"] for one in answer]
    assert result.faulty_parcels == [one["qc"]["faulty_parcels"] for one in answer]
    assert "flat_parcel" in result.flags[1] and "duplicate" in result.flags[3]


def test_one_vector_and_time_series_of_unequal_length(client):
    series = [np.random.default_rng(length).standard_normal((length, 100)) for length in (120, 150)]
    vector = np.arctanh(to_vectors(np.corrcoef(series[1].T)))
    together = client.embed(timeseries=series, order="upper").embeddings
    assert_allclose(client.embed(vector, order="upper").embeddings, together[1:], atol=1e-4)


def test_qc_finds_duplicates_though_reconstructions_come_in_parts(client, monkeypatch):
    cohort = COHORT.take([*range(12), 0])
    facts = {"mean_fd": cohort.mean_fd.tolist(), "sites": cohort.sites, "reconstruction": True}
    answer = by_json("qc", vectors=cohort.vectors.tolist(), **facts)
    monkeypatch.setattr(limits, "RECONSTRUCTIONS", 5)
    result = client.qc(cohort, reconstruction=True)
    assert result.duplicates == [[0, 12]] and result.motion == pytest.approx(answer["motion"])
    assert_allclose(result.reconstruction, [one["reconstruction"] for one in answer["subjects"]], atol=1e-5)


def test_reconstructions_come_in_parts_that_fit_an_upload(client, monkeypatch):
    cohort = COHORT.take(slice(6))
    whole = client.qc(cohort, reconstruction=True)
    monkeypatch.setattr(limits, "RECONSTRUCTIONS", 5)
    monkeypatch.setattr(limits, "SUBJECTS", 4)
    assert_allclose(client.qc(cohort, reconstruction=True).reconstruction, whole.reconstruction, atol=1e-5)


def test_a_cohort_past_the_limit_goes_in_batches_and_says_so(client, monkeypatch, caplog):
    cohort = COHORT.take([0, 1, 2, 3, 4, 4, 0])
    whole = client.embed(cohort)
    assert caplog.messages == [whole.shared_fault] and "4 of 7 scans are flagged duplicate" in caplog.text
    monkeypatch.setattr(limits, "SUBJECTS", 4)
    result = client.embed(cohort)
    assert_allclose(result.embeddings, whole.embeddings, atol=1e-5)
    assert not result.checked_together and "duplicates are found only within a batch" in caplog.text
    assert client.qc(cohort).duplicates == [[4, 5]]
    with pytest.raises(LimitError, match="cortexserve cohort"):
        client.cluster(cohort)


def test_clusters_are_the_planted_subtypes(client):
    cohort = simulate_cohort(40, 1, subtypes=2, subtype_effect=0.8)
    found = client.cluster(cohort, max_clusters=2)
    assert found.clusters == 2 and found.ids == cohort.ids
    assert len(set(zip(found.labels, cohort.phenotype["subtype"], strict=True))) == 2


@pytest.mark.parametrize("site", ["St. Mary/3T #2", "007", "NA"])
def test_a_site_is_stored_used_and_deleted(client, site):
    vectors = COHORT.vectors[::2]
    assert client.add_site(vectors, site=site)["site"] == site
    assert site in client.sites()["stored"]
    answer = by_json("embed", vectors=vectors[:1].tolist(), site=site)
    assert_allclose(
        client.embed(vectors[0], site=site).embeddings[0], answer["subjects"][0]["embedding"], 1e-5
    )
    with pytest.raises(ConflictError):
        client.add_site(vectors, site=site)
    assert client.add_site(vectors, site=site, replace=True)["replaced"]
    client.delete_site(site)
    assert site not in client.sites()["stored"]


def test_explain_passes_on_the_refusal_of_a_model_without_scores(client):
    with pytest.raises(CortexServeError) as caught:
        client.explain(COHORT.vectors[0], top=3)
    assert caught.value.as_json() == by_json("explain", vectors=COHORT.vectors[:1].tolist())


def test_read_a_folder(client, tmp_path, caplog):
    for number, matrix in enumerate(to_matrices(np.tanh(COHORT.vectors[:2]), 1), 1):
        np.savetxt(tmp_path / f"sub-0{number}.csv", matrix, delimiter=",")
    (tmp_path / "sub-03.npy").write_bytes(b"cut short")
    (tmp_path / "people.csv").write_text("subject,site,age,sex\nsub-01,A,20,M\nsub-02,B,,F\n")
    files = client.read(tmp_path, phenotype=tmp_path / "people.csv")
    assert (files.cohort.ids, files.cohort.sites) == (["sub-01", "sub-02"], ["A", "B"])
    assert_allclose(files.cohort.vectors, COHORT.vectors[:2], atol=1e-5)
    assert_allclose(files.cohort.phenotype["age"], [20, np.nan])
    assert [name.rpartition("/")[2] for name in files.unreadable] == [
        "sub-03.npy"
    ] and "unreadable" in caplog.text
    assert_allclose(
        client.embed(files.cohort).embeddings, client.embed(COHORT.vectors[:2]).embeddings, atol=1e-3
    )


def test_read_selects_files_and_accounts_for_those_that_it_does_not_send(client, tmp_path):
    paths = [tmp_path / f"sub-1_reg-{reg}_relmat.csv" for reg in "ab"]
    for path, matrix in zip(paths, to_matrices(np.tanh(COHORT.vectors[:2]), 1), strict=True):
        np.savetxt(path, matrix, delimiter=",")
    (table := tmp_path / "people.csv").write_text("Nr,Ort\n1,Ulm\n")
    files = client.read(tmp_path, select="reg=b", id_column="Nr", site_column="Ort")
    assert_allclose(files.cohort.vectors, COHORT.vectors[1:2], atol=1e-5)
    assert (files.cohort.files, files.columns) == ([[str(paths[1])]], {"id": "Nr", "site": "Ort"})
    fates = {use.file: use.status for use in files.account}
    assert fates == {str(paths[0]): "passed_over", str(paths[1]): "used", str(table): "used"}
    assert len(client.read(tmp_path, select=["reg=a", "reg=b"]).cohort) == 2


def test_bad_input(client, tmp_path):
    two = COHORT.vectors[:2]
    for data, options in [
        *((data, {}) for data in (None, [], 3, "a folder", two[:, :99], COHORT.take([]))),
        *((two, options) for options in ({"ids": ["a"]}, {"sites": "AB"}, {"labels": [1, 2]}, {"stie": "A"})),
        (COHORT, {"values": "r"}),
    ]:
        with pytest.raises(InputError):
            client.embed(data, **options)
    for path in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(InputError):
            client.read(path)


def test_broken_scans_are_withheld_and_in_no_cluster_even_if_only_the_reader_knew(client):
    cohort = COHORT.take(slice(13))
    cohort.vectors[0], cohort.flags[1] = 0.8, ["unknown_order"]
    result = client.qc(cohort)
    causes = [reason.split(":")[0] for reason in result.withheld[:3]]
    assert causes == ["constant_edges", "unknown_order", "no_target"] and result.target is None
    assert result.severity[:2] == ["broken"] * 2 and result.flag_severities["unknown_order"] == "broken"
    clusters = client.cluster(cohort)
    assert clusters.labels[:3].tolist() == [-1, -1, 0] and np.isnan(clusters.coordinates[:2]).all()
