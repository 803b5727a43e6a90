from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cortexserve.atlas import schaefer100, to_matrices, to_vectors
from cortexserve.cohort import Cohort, read_cohort
from cortexserve.connectomes.conventions import standardise
from models.connectome.duplicates import find_duplicates, flag_duplicates
from models.connectome.findings import motion_effect, site_findings
from models.connectome.networks import Networks
from models.connectome.qc import assess
from tests.support import connectome as inject

ATLAS = schaefer100()


@pytest.fixture(params=["networks", "tangent"])
def model(request, tangent):
    return tangent if request.param == "tangent" else Networks(ATLAS)


@pytest.fixture
def subjects(unseen):
    return inject.at_site(unseen.take(slice(20)), None)


def test_sound_subjects_get_no_flags(model, unseen):
    subjects = unseen if model.sites else inject.at_site(unseen, None)
    assert [result.flags for result in assess(model, subjects)] == [[]] * len(subjects)


def test_z_is_standard_on_new_subjects(tangent, unseen):
    z = np.array([result.z for result in assess(tangent, unseen)])
    assert abs(z.mean()) < 0.5 and 0.3 < z.std() < 1.5


def test_the_review_score_ranks_a_broad_fault_first_and_ignores_the_site(tangent, unseen):
    cohort = unseen.take(slice(20))
    weaker = np.where(np.arange(100) % 50 < 12, 0.4, 1)  # the back of the brain, poorly covered
    cohort.vectors[7] *= to_vectors(np.outer(weaker, weaker))
    named, blind = (
        [r.review_score for r in assess(tangent, c)] for c in (cohort, inject.at_site(cohort, None))
    )
    assert np.argmax(named) == 7 and named == blind


def test_z_allows_for_scan_length(tangent, unseen):
    def dependence(cohort):
        return np.corrcoef([result.z for result in assess(tangent, cohort)], unseen.n_timepoints)[0, 1]

    assert dependence(replace(unseen, n_timepoints=np.full(len(unseen), np.nan))) < -0.8
    assert abs(dependence(unseen)) < 0.5


@pytest.mark.parametrize(
    ("edges", "flag"),
    [(inject.zeros, "flat_parcel"), (inject.missing, "missing_parcel"), (inject.white_noise, "noise_parcel")],
)
def test_a_faulty_parcel_is_named(model, unseen, edges, flag):
    faulty, parcels = inject.with_parcel(unseen, edges)
    named = [result.faulty_parcels for result in assess(model, faulty)]
    right = [found == {flag: [ATLAS.parcels[p]]} for found, p in zip(named, parcels, strict=True)]
    assert np.mean(right) >= (0.9 if flag == "noise_parcel" else 1)


def test_a_flat_parcel_that_the_reader_blanked_keeps_its_name(model, subjects):
    faulty, parcels = inject.with_parcel(subjects.take([0]), inject.zeros)
    (result,) = assess(model, standardise(vectors=faulty.vectors, atlas=ATLAS))
    assert (result.flags, result.faulty_parcels) == (
        ["flat_parcel"],
        {"flat_parcel": [ATLAS.parcels[parcels[0]]]},
    )


def test_the_worst_parcel_is_the_damaged_one(model, subjects):
    faulty, parcels = inject.with_parcel(subjects, lambda _, length, random: random.normal(0.3, 0.5, 100))
    worst = [result.worst_parcels[0]["parcel"] for result in assess(model, faulty)]
    assert worst == [ATLAS.parcels[parcel] for parcel in parcels]


def test_the_error_leaves_out_missing_edges(model, unseen):
    gappy = inject.with_missing_edges(unseen.take([0]), 0.1)
    (result,) = assess(model, gappy, reconstructions=True)
    assert "missing_edges" in result.flags
    assert result.reconstruction_mse == pytest.approx(
        np.nanmean((result.reconstruction - gappy.vectors) ** 2), 1e-4
    )


@pytest.mark.parametrize("fault", [inject.permuted, inject.other_atlas])
def test_edges_out_of_place_are_flagged(model, subjects, fault):
    assert inject.flagged(assess(model, fault(subjects)), "shuffled_edges").all()


def test_data_unlike_the_training_data_gets_no_score(tangent, subjects):
    results = assess(tangent, inject.global_signal_regressed(subjects))
    assert all({"unlike_training", "global_signal_regression"} <= set(result.flags) for result in results)
    assert all(result.asd_score is None for result in results)


@pytest.mark.parametrize("value", [0.0, 0.3, 3.8, -3.8])
def test_a_constant_connectome_is_flagged_and_gives_finite_results(model, value):
    (result,) = assess(model, Cohort(["a"], np.full((1, 4950), value, np.float32)), reconstructions=True)
    numbers = [
        result.reconstruction_mse,
        result.z or 0,
        result.logit or 0,
        *result.embedding,
        *result.reconstruction,
    ]
    assert np.isfinite(numbers).all()
    assert result.flags == ["constant_edges"] and result.withheld.startswith("constant_edges")


@given(st.lists(st.integers(0, 7), max_size=14))
def test_duplicates_are_the_rows_of_one_origin(origins):
    random = np.random.default_rng(0)
    vectors = random.normal(0.3, 0.05, (8, 190))[origins] + random.normal(0, 0.005, (len(origins), 190))
    groups = ([row for row, origin in enumerate(origins) if origin == one] for one in dict.fromkeys(origins))
    assert find_duplicates(vectors.astype(np.float32)) == [group for group in groups if len(group) > 1]


def test_what_a_whole_site_shares_is_reported_once(tangent, unseen):
    cohort = unseen.take([*range(30), 1])
    matrices = to_matrices(cohort.vectors)
    matrices[0:30:3, 7] = matrices[0:30:3, :, 7] = np.nan  # all of site-1
    matrices[3, 50] = matrices[3, :, 50] = np.nan
    cohort.vectors = to_vectors(matrices)
    results = assess(tangent, cohort)
    assert flag_duplicates(results, cohort.vectors) == [[1, 30]]
    findings, remaining = site_findings(results, cohort.sites)
    assert [(f.site, f.flag, f.parcel, f.subjects, f.of) for f in findings] == [
        ("site-1", "missing_parcel", ATLAS.parcels[7], 10, 10)
    ]
    flags = {row: result.flags for row, result in enumerate(remaining) if result.flags}
    assert flags == {1: ["duplicate"], 3: ["missing_parcel"], 30: ["duplicate"]}
    assert remaining[3].faulty_parcels == {"missing_parcel": [ATLAS.parcels[50]]}


def test_a_noisy_site_does_not_bury_its_worst_subject(tangent, subjects):
    noise = np.random.default_rng(0).normal(0, 0.1, subjects.vectors.shape).astype(np.float32)
    noise[4] *= 3
    findings, remaining = site_findings(
        assess(tangent, replace(subjects, vectors=subjects.vectors + noise)), subjects.sites
    )
    assert (None, "high_error") in [(finding.site, finding.flag) for finding in findings]
    assert np.flatnonzero(inject.flagged(remaining, "high_error")).tolist() == [4]


def test_qc_fc_is_the_correlation_with_motion_within_sites(everyone):
    effect, sites = motion_effect(everyone), np.array(everyone.sites)

    def within(values):
        return values - np.array([values[sites == site].mean() for site in sites])

    expected = stats.pearsonr(within(everyone.vectors[:, 5]), within(everyone.mean_fd)).statistic
    assert effect.correlations[5] == pytest.approx(expected, abs=1e-5)
    assert effect.distance_dependence < -0.1  # simulated motion joins near parcels
    assert motion_effect(replace(everyone, mean_fd=np.full(len(everyone), np.nan))) is None


def test_networks_catches_faults_in_real_subjects_and_passes_sound_ones(real_data):
    cohort = read_cohort(real_data / "abide" / "cohort.npz")
    verdicts = [cohort.phenotype[name] for name in ("qc_rater_1", "qc_func_rater_2", "qc_func_rater_3")]
    sound = inject.at_site(cohort.take(np.flatnonzero((np.array(verdicts) == "OK").all(axis=0))[::4]), None)
    model = Networks(ATLAS)
    assert (
        np.mean([bool(set(one.flags) - {"high_motion", "short_scan"}) for one in assess(model, sound)])
        <= 0.05
    )
    noisy = inject.with_parcel(sound, inject.white_noise)[0]
    assert inject.flagged(assess(model, noisy), "noise_parcel").mean() >= 0.95


def test_the_weak_limbic_parcels_of_true_schaefer_matrices_are_not_noise(real_data):
    files = ["brainspace_HCP_899885_median_schaefer_100.csv", "hansen_haemodynamic_connectivity.npy"]
    cohort = read_cohort([real_data / "connectomes" / name for name in files])
    assert [result.flags for result in assess(Networks(ATLAS), cohort)] == [[], []]
