import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nilearn.connectome import sym_matrix_to_vec

from cortexserve.atlas import atlas_for, to_matrices
from cortexserve.connectomes.conventions import standardise
from cortexserve.errors import InputError
from tests.support.connectome_files import (
    ATLAS,
    LOWER,
    SEVENTEEN,
    UPPER,
    moved,
    r_matrix,
    series_of,
    true_z,
    z_of,
)


def one(**arguments):
    kind = next(iter(arguments))
    return standardise(**{**arguments, kind: [arguments[kind]]}, atlas=ATLAS)


def in_four_orders(vectors):
    seven = to_matrices(vectors)
    seventeen = seven[:, SEVENTEEN][:, :, SEVENTEEN]
    return [matrices[:, rows, columns] for matrices in (seven, seventeen) for rows, columns in (UPPER, LOWER)]


@pytest.mark.parametrize("parcels", [np.arange(100), SEVENTEEN], ids=["7", "17"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda r: {"vectors": np.arctanh(r[UPPER])},
        lambda r: {"vectors": np.arctanh(sym_matrix_to_vec(r, discard_diagonal=True))},
        lambda r: {"vectors": sym_matrix_to_vec(r, discard_diagonal=True), "values": "r"},
        lambda r: {"vectors": sym_matrix_to_vec(r)},
        lambda r: {"vectors": r[np.triu_indices(100)]},
        lambda r: {"matrices": r.tolist()},
        lambda r: {"matrices": np.triu(r)},
        lambda r: {"matrices": np.tril(r)},
        lambda r: {"matrices": to_matrices(np.arctanh(r[UPPER]), np.inf)},
        lambda r: {"matrices": np.arctanh(np.clip(r, -0.999, 0.999))},
        lambda r: {"matrices": r - np.eye(100), "values": "r"},
        lambda r: {"matrices": r - np.diag(np.linspace(0.3, 0.7, 100))},
    ],
)
def test_every_convention_gives_the_same_vector(convert, parcels):
    cohort = one(**convert(moved(r_matrix(), parcels)))
    np.testing.assert_allclose(cohort.vectors[0], true_z(), atol=1e-6)
    assert cohort.flags == [[]]
    assert ("17-network" in cohort.read_as[0]) == (parcels is SEVENTEEN)


def test_time_series_give_pearsons_r():
    series = series_of()
    censored = np.insert(series, [3, 50], np.nan, axis=0)
    cohort = standardise(timeseries=[series[:, SEVENTEEN], censored, 1e4 + series[:90]], atlas=ATLAS)
    np.testing.assert_allclose(cohort.vectors, [z_of(series), z_of(series), z_of(series[:90])], atol=1e-6)
    assert list(cohort.n_timepoints) == [150, 150, 90]


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 3), st.integers(0, 8)), min_size=1, max_size=6))
def test_a_subject_does_not_depend_on_the_others(choices):
    sent, expected = [], []
    for subject, order, lost in choices:
        matrix = to_matrices(true_z(subject))
        matrix[20 : 20 + lost] = matrix[:, 20 : 20 + lost] = np.nan
        expected.append(matrix[UPPER])
        sent.append(in_four_orders(matrix[UPPER][None])[order][0])
    together = standardise(vectors=sent, atlas=ATLAS)
    np.testing.assert_array_equal(together.vectors, expected)
    assert together.read_as == [one(vectors=vector).read_as[0] for vector in sent]


def test_every_real_subject_in_every_order(real_data):
    vectors = np.load(real_data / "abide/cohort.npz")["X"].astype(np.float32)
    for sent in in_four_orders(vectors):
        cohort = standardise(vectors=sent, atlas=ATLAS)
        np.testing.assert_array_equal(np.nan_to_num(cohort.vectors), vectors)
        assert {flag for flags in cohort.flags for flag in flags} == {"flat_parcel"}
    shuffled = np.random.default_rng(0).permuted(vectors, axis=1)
    assert all("unknown_order" in flags for flags in standardise(vectors=shuffled, atlas=ATLAS).flags)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda z: np.random.default_rng(0).permutation(z),
        lambda z: moved(to_matrices(z), np.random.default_rng(0).permutation(100))[UPPER],
        lambda z: moved(to_matrices(z), np.roll(np.arange(100), 50))[UPPER],
        lambda z: moved(to_matrices(z), np.argsort(ATLAS.parcels))[UPPER],
    ],
)
def test_what_fits_no_order_is_flagged_and_left(spoil):
    cohort = one(vectors=spoil(true_z()))
    np.testing.assert_array_equal(cohort.vectors[0], spoil(true_z()))
    assert cohort.flags == [["unknown_order"]]


def test_an_ambiguous_order_is_refused_until_told():
    orders = in_four_orders(true_z()[None])
    blend = (orders[0][0] + orders[1][0]) / 2
    with pytest.raises(InputError, match="order='upper'"):
        one(vectors=blend)
    assert one(vectors=blend, order="lower").flags == [[]]


def test_a_wrong_order_is_obeyed_but_flagged():
    cohort = one(vectors=true_z(), order="lower")
    assert cohort.flags == [["unknown_order"]]
    np.testing.assert_array_equal(to_matrices(cohort.vectors[0])[LOWER], true_z())


@pytest.mark.parametrize(("blank", "flag"), [(np.nan, "missing_parcel"), (0, "flat_parcel")])
def test_a_blank_parcel_is_named_and_never_zeros(blank, flag):
    matrix = r_matrix()
    matrix[30] = matrix[:, 30] = blank
    cohort = one(matrices=moved(matrix, SEVENTEEN))
    assert cohort.flags == [[flag]]
    assert cohort.read_as[0].endswith(": LH_Limbic_OFC_1")
    np.testing.assert_array_equal(np.isnan(cohort.vectors[0]), (UPPER[0] == 30) | (UPPER[1] == 30))


def test_a_flat_time_series_is_a_missing_parcel():
    series = series_of()
    series[:, 0] = 0.1
    cohort = one(timeseries=series)
    assert "flat_parcel" in cohort.flags[0]
    assert np.isnan(cohort.vectors[0]).sum() == 99


def test_a_fifth_of_the_edges_may_be_missing():
    vector = true_z().tolist()
    vector[::5] = [None] * 990
    assert one(vectors=vector).flags == [["missing_edges"]]
    vector[1] = None
    with pytest.raises(InputError, match="at most 20%"):
        one(vectors=vector)


def spoilt(array, place, value):
    array = np.array(array, float)
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("kind", "bad", "code"),
    [
        ("vectors", spoilt(true_z(), 3, np.inf), "bad_values"),
        ("vectors", spoilt(true_z(), 3, 1e300), "bad_values"),
        ("vectors", true_z()[1:], "wrong_shape"),
        ("vectors", ["text"] * 4950, "wrong_shape"),
        ("matrices", spoilt(r_matrix(), (4, 2), -0.9), "asymmetric"),
        ("matrices", spoilt(r_matrix(), ([4, 2], [2, 4]), np.inf), "bad_values"),
        ("matrices", r_matrix() - np.eye(100), "ambiguous_values"),
        ("matrices", np.cov(series_of().T * np.linspace(0.2, 0.8, 100)[:, None]), "covariance"),
        ("matrices", [[1, 2], [3]], "wrong_shape"),
        ("timeseries", series_of()[:5], "too_short"),
        ("timeseries", series_of()[:, 1:], "wrong_shape"),
        ("timeseries", spoilt(series_of(), (0, 0), 1e300), "bad_values"),
    ],
)
def test_refusals_name_the_subject(kind, bad, code):
    good = {"vectors": true_z(), "matrices": r_matrix(), "timeseries": series_of()}[kind]
    with pytest.raises(InputError, match=r"^Subject 2: ") as refusal:
        standardise(**{kind: [good, bad]}, atlas=ATLAS)
    assert refusal.value.code == code


def test_another_atlas_is_taken_in_the_order_given():
    matrix = r_matrix()[:20, :20]
    cohort = standardise(vectors=[sym_matrix_to_vec(matrix)], atlas=atlas_for(20))
    np.testing.assert_allclose(np.tanh(cohort.vectors[0]), matrix[np.triu_indices(20, 1)], atol=1e-6)
    assert "not checked" in cohort.read_as[0]
