from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from cortexserve.atlas import schaefer100
from cortexserve.errors import InputError
from cortexserve.simulate.cohorts import simulate_cohort
from models.connectome.fitting.offsets import fit_offsets, site_confounding
from models.connectome.networks import Networks
from models.connectome.out_of_fold import out_of_fold
from models.connectome.qc import assess
from models.connectome.sites import estimate_site
from tests.support.connectome import at_site, flagged, global_signal_regressed, logits, permuted


def mean_embedding(results):
    return np.mean([result.embedding for result in results], axis=0)


def test_an_unknown_site_is_flagged_and_not_guessed(tangent, new_site):
    subjects = new_site.take(slice(4))
    named, unnamed = assess(tangent, subjects), assess(tangent, at_site(subjects, None))
    assert flagged(named, "unknown_site").all() and not flagged(unnamed, "unknown_site").any()
    np.testing.assert_array_equal(logits(named), logits(unnamed))


def test_a_new_scanner_is_moved_to_the_training_subjects_and_keeps_its_signal(tangent, new_site):
    sites, later = (
        {"site-4": estimate_site(tangent, new_site.take(slice(30)))},
        new_site.take(slice(30, None)),
    )
    before, after = assess(tangent, later), assess(tangent, later, sites)
    assert np.linalg.norm(mean_embedding(after)) < 0.6 * np.linalg.norm(mean_embedding(before))
    assert roc_auc_score(later.labels, logits(after)) > 0.85
    assert abs(np.median([result.z for result in after])) < 0.5
    assert not any(result.flags for result in after)


def test_networks_brings_two_sites_together(everyone):
    model, parts = Networks(schaefer100()), [everyone.take(slice(start, 160, 4)) for start in (0, 1)]
    sites = {part.sites[0]: estimate_site(model, part) for part in parts}
    before, after = (
        np.linalg.norm(np.subtract(*(mean_embedding(assess(model, part, given)) for part in parts)))
        for given in ({}, sites)
    )
    assert after < 0.2 * before


def test_an_offset_brings_back_the_scores_of_a_site_with_global_signal_regression(tangent, new_site):
    regressed = global_signal_regressed(new_site)
    sites, later = (
        {"site-4": estimate_site(tangent, regressed.take(slice(30)))},
        regressed.take(slice(30, None)),
    )
    results = assess(tangent, later, sites)
    assert not flagged(results, "unlike_training").any()
    assert 0.3 < np.mean([result.asd_score > 0.5 for result in results]) < 0.7
    assert roc_auc_score(later.labels, logits(results)) > 0.85


def test_a_reference_group_keeps_the_signal_of_a_site_of_mostly_patients(tangent, new_site):
    site = new_site.take((new_site.labels == 1) | (np.arange(len(new_site)) < 24))
    patients = site.take(site.labels == 1)
    from_all, from_controls = (
        logits(assess(tangent, patients, {"site-4": estimate_site(tangent, site, group)})).mean()
        for group in (None, site.labels == 0)
    )
    assert from_controls > max(0, 1.3 * from_all)


def test_a_site_needs_ten_sound_and_different_subjects(tangent, new_site):
    ten = new_site.take(slice(10))
    assert estimate_site(tangent, ten)["subjects"] == [10]
    copies = replace(ten, vectors=ten.vectors[[0] * 10])
    for cohort, group in [
        (ten.take(slice(9)), None),
        (copies, None),
        (permuted(ten), None),
        (ten, ten.labels == 0),
    ]:
        with pytest.raises(InputError, match="at least 10 different subjects"):
            estimate_site(tangent, cohort, group)


def test_shrinkage_keeps_a_real_offset_and_drops_sampling_noise(training):
    features = np.random.default_rng(0).standard_normal((len(training), 2, 500), np.float32)
    features[::3, 0] += 3
    offset = fit_offsets(features, training, "all")["site-1"]["offset"]
    assert offset[0].mean() == pytest.approx(2, abs=0.05)  # 3, less the grand mean of 1
    assert np.abs(offset[1]).max() < 0.02


@pytest.mark.parametrize(
    ("counts", "confounded"),
    [
        ([(20, 0), (0, 20)], True),
        ([(6, 0), (0, 6)], True),
        ([(17, 3), (3, 17)], True),
        ([(20, 20)] * 9 + [(0, 25)], True),
        ([(20, 20)] * 9 + [(0, 3), (1, 0)], False),
        ([(12, 8), (8, 12)], False),
        ([(20, 0), (20, 0)], False),
        ([(20, 5)], False),
    ],
)
def test_confounding_is_detected(counts, confounded):
    labels = np.concatenate([np.repeat([0.0, 1.0], pair) for pair in counts])
    sites = [f"site{number}" for number, pair in enumerate(counts) for _ in range(sum(pair))]
    assert (site_confounding(labels, sites) is not None) == confounded


def test_sites_of_one_diagnosis_are_refused_with_the_reason_and_a_way_on():
    cohort = simulate_cohort(60, sites=1, effect=0.3, parcels=20)
    cohort.sites = ["clinic" if label else "campus" for label in cohort.labels]
    with pytest.raises(InputError, match=r"confounded.*clinic has 30 of 30.*offsets=.none.") as refusal:
        out_of_fold(cohort)
    assert refusal.value.code == "sites_confounded"
    assert not out_of_fold(cohort, "controls").model.scored  # No site holds both groups.
    assert roc_auc_score(cohort.labels, logits(out_of_fold(cohort, "none").assessments)) > 0.9
