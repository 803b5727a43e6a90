"""Which scans get a prediction, which are broken, and which a model has seen."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from cortexserve.atlas import schaefer100, to_matrices, to_vectors
from cortexserve.cohort import read_cohort
from cortexserve.simulate.cohorts import simulate_cohort
from cortexserve.wire.flags import FLAGS, headline
from models.connectome.findings import site_findings
from models.connectome.networks import Networks
from models.connectome.qc import assess, likeness, usable
from models.connectome.sites import estimate_site
from models.connectome.tangent.fit import fit_tangent
from tests.support import connectome as inject


def scored(model, cohort, sites=None):
    return np.array([one.prediction is not None for one in assess(model, cohort, sites)])


def of_format_1(model):
    old = copy.copy(model)
    old.reference = inject.of_format_1(model.reference)
    return old


def smoothed(cohort):
    """The same people through a pipeline that mixes each parcel's signal with those near it."""
    places = schaefer100().centroids
    mixing = np.exp(-((np.linalg.norm(places[:, None] - places, axis=2) / 26) ** 2))
    covariances = mixing @ to_matrices(np.tanh(cohort.vectors), 1) @ mixing.T
    scale = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    correlations = to_vectors(covariances / scale[:, :, None] / scale[:, None])
    return replace(cohort, vectors=np.arctanh(correlations).astype(np.float32))


@pytest.fixture(scope="module")
def of_smoothed(training):
    return fit_tangent(smoothed(training.take(slice(60))), width=16)


@pytest.fixture
def with_broken(unseen):
    """Twenty scans, of which the first five are broken, each in its own way."""
    cohort = unseen.take(slice(20))
    cohort.vectors[0] = 0.8
    cohort.vectors[1] = inject.permuted(cohort.take([1])).vectors
    cohort.vectors[2] *= to_vectors(np.outer(*[np.arange(100) >= 25] * 2))
    cohort.n_timepoints[3] = 20
    cohort.vectors[4][cohort.vectors[4] < 0.2] = 0
    return cohort


def test_sound_scans_get_the_probability_of_their_logit(tangent, unseen):
    results = assess(tangent, unseen)
    assert [one.prediction for one in results] == pytest.approx(expit(inject.logits(results)))
    assert all(one.asd_score == one.prediction and one.withheld is None for one in results)
    assert all(one.trained_on is False for one in results)


@pytest.mark.parametrize("site", [None, "site-1", "elsewhere"])
def test_another_pipeline_is_withheld_whatever_site_it_claims(tangent, of_smoothed, unseen, site):
    plain = inject.at_site(unseen.take(slice(20)), site)
    for model, other in [(of_smoothed, plain), (of_format_1(of_smoothed), plain), (tangent, smoothed(plain))]:
        results = assess(model, other)
        assert all(one.prediction is one.asd_score is None for one in results)
        assert all(one.withheld.startswith("unlike_training") and one.usable for one in results)
    assert scored(of_smoothed, smoothed(plain)).all()
    assert scored(of_format_1(of_smoothed), smoothed(plain)).all()


@pytest.mark.parametrize("stored", [dict, inject.of_format_1])
def test_an_added_site_scores_its_own_kind_of_scan_only(of_smoothed, new_site, stored):
    sites = {"site-4": stored(estimate_site(of_smoothed, new_site.take(slice(15))))}
    later = new_site.take(slice(15, 35))
    assert scored(of_smoothed, later, sites).all()
    assert not scored(of_smoothed, smoothed(later), sites).any()
    assert not scored(of_smoothed, inject.at_site(later, None), sites).any()


def test_a_training_site_of_another_pipeline_keeps_its_scores(training, unseen):
    def mixed(cohort):
        odd = np.array(cohort.sites)[:, None] == "site-3"
        return replace(
            cohort, vectors=np.where(odd, inject.global_signal_regressed(cohort).vectors, cohort.vectors)
        )

    assert scored(fit_tangent(mixed(training.take(slice(60))), width=16), mixed(unseen)).all()


def test_detail_is_a_ratio_of_variances_along_the_modes_of_the_mean(training):
    mean = training.vectors.mean(axis=0)
    modes = np.linalg.eigh(to_matrices(np.tanh(mean.astype(float)), 1))[1]

    def contrast(vector):
        variances = np.diag(modes.T @ to_matrices(np.tanh(vector), 1) @ modes)
        return np.log((variances[:25].mean() + 0.02) / (variances[50:90].mean() + 0.02))

    expected = [contrast(vector) - contrast(mean) for vector in training.vectors[:3]]
    assert likeness.detail(mean, training.vectors[:3], mean) == pytest.approx(expected, abs=1e-5)


def test_broken_scans_are_named_and_get_no_prediction_with_any_model(tangent, with_broken):
    causes = ["constant_edges", "shuffled_edges", "too_many_missing", "too_short", "thresholded"]
    assert usable(with_broken).tolist() == [False] * 5 + [True] * 15
    for model in (tangent, Networks(schaefer100())):
        results = assess(model, with_broken)
        assert [one.withheld.split(":")[0] for one in results[:5]] == causes
        assert all(one.prediction is one.logit is None and one.severity == "broken" for one in results[:5])
        assert [one.usable for one in results] == usable(with_broken).tolist()
        errors = [one.reconstruction_mse for one in results]
        assert errors[0] > np.median(errors[5:])
        assert set(np.argsort([-(one.review_score or 0) for one in results])[:5]) == set(range(5))
    assert results[5].withheld.startswith("no_target")


def test_broken_scans_have_no_part_in_an_offset(tangent, with_broken):
    site, clean = (estimate_site(tangent, scans) for scans in (with_broken, with_broken.take(slice(5, None))))
    assert site["subjects"] == [15]
    for name, array in clean.items():
        np.testing.assert_allclose(site[name], array, atol=1e-5)


def test_another_atlas_is_judged_by_the_pattern_that_its_cohort_shares():
    cohort = simulate_cohort(30, sites=1, parcels=60)
    assert usable(inject.permuted(cohort)).all()  # Nothing shows what such scans should look like.
    cohort.vectors[3] = inject.permuted(cohort.take([3])).vectors
    assert np.flatnonzero(~usable(cohort)).tolist() == [3]


@pytest.mark.parametrize(
    ("mean_fd", "length", "flags"),
    [(0.5, 100, []), (np.nan, np.nan, []), (0.51, 200, ["high_motion"]), (0.1, 99, ["short_scan"])],
)
def test_motion_and_short_scans_are_warned_of_and_keep_their_score(tangent, unseen, mean_fd, length, flags):
    (result,) = assess(tangent, replace(unseen.take([0]), mean_fd=[mean_fd], n_timepoints=[length]))
    assert result.prediction is not None and result.trained_on is False
    assert result.flags == flags and result.severity == ("warning" if flags else None)


@pytest.mark.parametrize("resave", inject.RESAVED.values(), ids=inject.RESAVED)
def test_training_scans_are_recognised_however_they_were_saved(tangent, training, resave):
    scans = training.take(slice(30))
    scans = replace(scans, ids=["x"] * 30, sites=[], vectors=resave(scans.vectors).astype(np.float32))
    results = assess(tangent, scans)
    assert all(one.trained_on and "training_scan" in one.flags for one in results)


def test_the_digest_does_not_lead_to_a_person(tangent, training):
    """Not even another scan of a training subject matches, and the hashes keep no order of scans."""
    scans, random = training.take(slice(30)), np.random.default_rng(0)
    roots = np.linalg.cholesky(to_matrices(np.tanh(scans.vectors), 1))
    again = [np.arctanh(to_vectors(np.corrcoef(root @ random.normal(size=(100, 150))))) for root in roots]
    assert not any(one.trained_on for one in assess(tangent, replace(scans, vectors=np.float32(again))))
    digest = tangent.reference["digest"]
    assert (digest[1:] > digest[:-1]).all()
    assert np.unpackbits(digest.view(np.uint8)).reshape(-1, 64).mean(axis=0) == pytest.approx(0.5, abs=0.04)


def test_a_checkpoint_without_a_digest_counts_only_scans_of_other_sites(tangent, training):
    scans = replace(training.take(slice(3)), sites=["site-1", None, "elsewhere"])
    results = assess(of_format_1(tangent), scans)
    assert [one.trained_on for one in results] == [None, None, False]
    assert all(one.prediction is not None for one in results)


@pytest.mark.parametrize(
    ("scans", "start"),
    [
        ([["high_motion"], []], None),
        ([["unknown_site"]] * 3, None),
        ([["training_scan", "short_scan"]] * 2 + [[]], "2 of 3 scans are flagged short_scan."),
        ([["short_scan", "unlike_training"]] * 3, "3 of 3 scans are flagged unlike_training."),
        (
            [["too_short"]] * 2 + [["thresholded"], [], []],
            "3 of 5 scans get no prediction, 2 of them for too_",
        ),
    ],
)
def test_the_headline_is_the_gravest_fault_of_most_scans(scans, start):
    assert headline(scans) is None if start is None else headline(scans).startswith(start)


def test_a_site_of_broken_scans_keeps_their_flags(tangent, unseen):
    results = assess(tangent, inject.permuted(unseen.take(slice(15))))
    assert headline([one.flags for one in results]).endswith(FLAGS["shuffled_edges"].advice)
    assert not any(one.usable for one in site_findings(results, unseen.sites[:15])[1])


def test_a_model_of_abide_scores_its_other_sites_and_not_another_study(real_data):
    abide = read_cohort(real_data / "abide" / "cohort.npz")
    other = read_cohort(real_data / "parkinson" / "connectomes.npz")
    model = fit_tangent(abide.take(slice(0, 500, 5)), width=16)
    assert scored(model, abide.take(slice(600, None, 5))).mean() >= 0.9
    results = assess(model, inject.at_site(other, abide.sites[0]))
    assert np.mean([one.prediction is not None for one in results]) <= 0.05
    assert sum(not one.usable for one in results) == 14
    assert inject.flagged(results, "noise_parcel").mean() < 0.05
