import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import squareform

from cortexserve.atlas import atlas_for, parcel_count, schaefer_table, to_matrices, to_vectors
from cortexserve.cohort import Cohort, read_cohort, write_cohort
from cortexserve.connectomes.cohort import concatenate
from cortexserve.errors import InputError
from cortexserve.simulate.cohorts import planted_edges, simulate_cohort
from tests.support.connectome_files import ATLAS, true_z


@given(st.integers(2, 30))
def test_edge_order_is_scipys(parcels):
    vector = np.arange(parcels * (parcels - 1) / 2) + 1
    assert parcel_count(len(vector)) == parcels == atlas_for(parcels).n_parcels
    np.testing.assert_array_equal(to_matrices(vector), squareform(vector))
    np.testing.assert_array_equal(to_vectors(to_matrices(vector[None], 7))[0], vector)


def test_impossible_edge_count_is_refused():
    with pytest.raises(InputError, match="4,949 edges"):
        parcel_count(4949)


def test_table_agrees_with_the_published_atlas(real_data):
    ours = pd.DataFrame(schaefer_table())
    theirs = pd.read_csv(real_data / "atlas/atlas-4S156Parcels_dseg.tsv", sep="\t")[:100]
    assert list(ATLAS.parcels) == list(theirs.label)
    assert list(ATLAS.networks) == list(theirs.network_label)
    assert list(ours.index_17.astype(int)) == list(theirs.index_17network)
    centroids = pd.read_csv(real_data / "atlas/schaefer100_centroids_computed.csv")[["R", "A", "S"]]
    np.testing.assert_allclose(ATLAS.centroids, centroids, atol=0.6)


def test_cohort_survives_writing_and_reading(tmp_path):
    cohort = simulate_cohort(8, sites=2)
    cohort.labels[1], cohort.sites[2], cohort.vectors[3, 7], cohort.ids[4] = np.nan, None, np.nan, "007"
    cohort.phenotype["sex"] = np.array(["1", "2"] * 4)
    for name in ("X", "DX_GROUP", "phenotype_y", "second_site", "participant_id"):
        cohort.phenotype[name] = np.arange(8.0)
    write_cohort(tmp_path / "cohort.npz", cohort)
    again = read_cohort(tmp_path / "cohort.npz")
    assert (again.ids, again.sites) == (cohort.ids, cohort.sites)
    for name in ("vectors", "labels", "n_timepoints", "mean_fd"):
        np.testing.assert_array_equal(getattr(again, name), getattr(cohort, name))
    np.testing.assert_equal(again.phenotype, cohort.phenotype)


@pytest.mark.parametrize(("kind", "sites"), [(str, ["NYU", "Yale", "NYU"]), (object, ["1", "0", "1"])])
def test_the_cards_training_file(tmp_path, kind, sites):
    vectors = np.array([true_z(subject) for subject in range(3)])
    names = np.array(["Yale", "NYU"], kind)
    np.savez(tmp_path / "a.npz", X=vectors, y=[1, 0, 1], age=[9, 8, 7], site_idx=[1, 0, 1], site_names=names)
    cohort = read_cohort([tmp_path / "a.npz"])
    assert (cohort.sites, list(cohort.labels), list(cohort.phenotype["age"])) == (sites, [1, 0, 1], [9, 8, 7])
    np.testing.assert_array_equal(cohort.vectors, vectors)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": [1, 2]}, "which code means ASD"),
        ({"y": [1, 0, 1]}, "3 values"),
        ({"site": ["a"] * 5}, "5 values"),
    ],
)
def test_a_cohort_with_unusable_facts_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", X=[true_z(0), true_z(1)], **arrays)
    with pytest.raises(InputError, match=message):
        read_cohort(tmp_path / "a.npz")


def test_training_stops_at_an_unreadable_file(tmp_path):
    np.save(tmp_path / "good.npy", true_z())
    (tmp_path / "bad.npy").write_text("no array")
    with pytest.raises(InputError, match=r"bad\.npy"):
        read_cohort(tmp_path)


def test_take_and_concatenate_keep_rows_together():
    cohort = simulate_cohort(6)
    joined = concatenate([cohort.take([4, 1]), Cohort(["new"], cohort.vectors[:1])])
    assert joined.ids == ["sub-0005", "sub-0002", "new"]
    assert joined.sites == [cohort.sites[4], cohort.sites[1], None]
    np.testing.assert_array_equal(joined.vectors, cohort.vectors[[4, 1, 0]])
    np.testing.assert_array_equal(joined.phenotype["age"], [*cohort.phenotype["age"][[4, 1]], np.nan])
    assert list(joined.phenotype["sex"]) == [*cohort.phenotype["sex"][[4, 1]], ""]


def test_simulated_cohort_has_its_planted_truth():
    cohort = simulate_cohort(200, effect=0.15)
    assert np.linalg.eigvalsh(to_matrices(np.tanh(cohort.vectors[:30]), 1)).min() > 0
    t = stats.ttest_ind(cohort.vectors[cohort.labels == 1], cohort.vectors[cohort.labels == 0]).statistic
    assert set(np.argsort(-t)[:20]) == set(planted_edges())
    np.testing.assert_array_equal(simulate_cohort(3, seed=2).vectors, simulate_cohort(3, seed=2).vectors)


def test_reading_an_npz_loads_no_heavy_library(tmp_path):
    write_cohort(tmp_path / "a.npz", simulate_cohort(2))
    script = (
        "import sys; from cortexserve.cohort import read_cohort; read_cohort(sys.argv[1]);"
        "print(*{'nilearn', 'nibabel', 'pandas', 'scipy', 'openpyxl', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.npz"]).strip() == b""
