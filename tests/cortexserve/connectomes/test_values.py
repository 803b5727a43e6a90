import numpy as np
import pytest
from nilearn.connectome import ConnectivityMeasure

from cortexserve.atlas import to_matrices
from cortexserve.connectomes.conventions import standardise
from cortexserve.connectomes.values import value_flag
from cortexserve.errors import InputError
from tests.support.connectome_files import ATLAS, UPPER, r_matrix, series_of, true_z, z_of


def by_nilearn(kind):
    return ConnectivityMeasure(kind=kind).fit_transform([series_of()])[0]


def without_a_parcel(z):
    return np.where((UPPER[0] == 30) | (UPPER[1] == 30), np.nan, z)


@pytest.mark.parametrize("blank", [lambda z: z, without_a_parcel])
@pytest.mark.parametrize(
    ("spoil", "flag"),
    [
        (lambda z: np.full(4950, 0.3), "constant_edges"),
        (lambda z: z * (np.abs(z) > 0.1), "thresholded"),
        (lambda z: z * (z > np.quantile(z, 0.9)), "thresholded"),
        (lambda z: np.maximum(z, 0), "thresholded"),
        (lambda z: (z > 0.2) * 1.0, "thresholded"),
        (lambda z: np.abs(z - z.mean()), "thresholded"),
        (lambda z: np.arctanh(by_nilearn("partial correlation")[UPPER]), "partial_correlation"),
        (lambda z: z * 147**0.5, "scaled_values"),
        (lambda z: z * 2, "scaled_values"),
        (lambda z: z / 2, "scaled_values"),
        (lambda z: z / 100, "scaled_values"),
        (lambda z: np.cov(series_of().T * 2)[UPPER], "scaled_values"),
        (lambda z: z, None),
        (lambda z: z.round(2), None),
        (lambda z: z.astype(np.float16).astype(float), None),
        (lambda z: np.arctanh(by_nilearn("correlation")[UPPER]), None),
        (lambda z: z_of(series_of(length=30)), None),
        (lambda z: z_of(series_of() - series_of().mean(axis=1, keepdims=True)), None),
        (lambda z: z - true_z(1) / 2 + true_z(2) / 2, None),
    ],
)
def test_values_that_are_not_pearsons_are_named(spoil, flag, blank):
    z = blank(spoil(true_z()))
    assert value_flag(z) == flag
    for given in ({"vectors": [z]}, {"matrices": [to_matrices(z)], "values": "z"}):
        flags = set(standardise(**given, atlas=ATLAS).flags[0])
        assert flags - {"unknown_order", "missing_parcel", "flat_parcel"} == ({flag} - {None})


@pytest.mark.parametrize("values", [None, "r", "z"])
@pytest.mark.parametrize("scale", [np.linspace(0.5, 3, 100), 0.5, 300])
@pytest.mark.parametrize("shape", [lambda matrix: matrix, np.triu, np.linalg.inv])
def test_a_covariance_is_refused_whatever_it_is_called(values, scale, shape):
    with pytest.raises(InputError, match="covariance"):
        standardise(matrices=[shape(np.cov((series_of() * scale).T))], atlas=ATLAS, values=values)


def test_the_diagonal_outranks_a_hint():
    z = to_matrices(true_z(), np.inf)
    for matrix, hint in ((z, "r"), (r_matrix(), "z"), (r_matrix() - np.eye(100), "r")):
        cohort = standardise(matrices=[matrix], atlas=ATLAS, hint=hint)
        np.testing.assert_allclose(cohort.vectors[0], true_z(), atol=1e-6)


def test_real_studies_are_flagged_only_where_they_are_broken(real_data):
    vectors = np.load(real_data / "parkinson/connectomes.npz")["X"].astype(np.float32)
    expected = ["constant_edges" if len(set(vector)) == 1 else None for vector in vectors]
    assert list(map(value_flag, vectors)) == expected
    assert expected.count("constant_edges") == 14
    abide = np.load(real_data / "abide/cohort.npz")
    vectors, sites = abide["X"].astype(np.float32), abide["site"]
    for site in ("NYU", "OHSU"):
        harmonised = vectors[sites == site] - vectors[sites == site].mean(axis=0) + vectors.mean(axis=0)
        assert set(map(value_flag, [*vectors[sites == site], *harmonised])) == {None}
