from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split

from cortexserve.atlas import schaefer100
from cortexserve.cohort import Cohort
from cortexserve.errors import ConflictError, InputError
from cortexserve.simulate.cohorts import planted_edges, simulate_cohort
from models.connectome import analyse
from models.connectome.accuracy import auc
from models.connectome.clusters import associations, covariates, find_clusters
from models.connectome.cortex.model import CortexModel
from models.connectome.cortex.network import Cortex, CortexConfig
from models.connectome.explain import explain
from models.connectome.fitting.splits import fold_numbers, hold_out
from models.connectome.networks import Networks
from models.connectome.out_of_fold import out_of_fold
from models.connectome.qc import assess


def test_splits_are_scikit_learns(everyone):
    splits = StratifiedKFold(5, shuffle=True, random_state=42).split(everyone.vectors, everyone.labels)
    folds = fold_numbers(everyone)
    for number, (_, held) in enumerate(splits):
        np.testing.assert_array_equal(np.flatnonzero(folds == number), held)
    _, held = train_test_split(everyone.ids, test_size=0.2, stratify=everyone.labels, random_state=42)
    assert hold_out(everyone, 0.2)[1].ids == sorted(held)


@pytest.mark.parametrize("copies", [1, 40])
def test_a_subjects_scans_and_copies_share_a_fold(everyone, copies):
    cohort = everyone.take([*range(200), *range(copies)])
    cohort.ids[200:] = [f"copy-{number}" for number in range(copies)]
    cohort.ids[100:150] = cohort.ids[50:100]
    folds = fold_numbers(cohort)
    np.testing.assert_array_equal(folds[200:], folds[:copies])
    np.testing.assert_array_equal(folds[100:150], folds[50:100])


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5)), max_size=20))
def test_auc_agrees_with_scikit_learn(pairs):
    labels, scores = np.array([(0, 2), (1, 3), *pairs]).T
    assert auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores))


def test_a_subjects_own_label_never_moves_its_out_of_fold_score():
    cohort = simulate_cohort(60, sites=2, effect=0.2, parcels=16)
    flipped = replace(cohort, labels=np.where(np.arange(60) == 0, 1, cohort.labels))
    first, second = (analyse(one).tables["subjects"]["score"] for one in (cohort, flipped))
    assert first[0] == pytest.approx(second[0], abs=1e-5) and not np.allclose(first, second, atol=1e-3)
    assert roc_auc_score(cohort.labels, first) > 0.9


def test_shuffled_labels_give_chance_and_scores_near_the_base_rate():
    cohort = simulate_cohort(400, effect=0.2, parcels=16)
    cohort.labels = np.random.default_rng(0).permutation(cohort.labels)
    scores = np.array([result.asd_score for result in out_of_fold(cohort).assessments])
    assert roc_auc_score(cohort.labels, scores) == pytest.approx(0.5, abs=0.08)
    assert scores.std() < 0.08


@pytest.mark.parametrize("labelled", [0, 6, 12])
def test_a_dozen_subjects_with_a_lone_site_and_dead_edges(labelled):
    cohort = simulate_cohort(12, sites=1, parcels=40)
    cohort.labels[labelled:], cohort.sites[0] = np.nan, "alone"
    cohort.vectors[:, 0], cohort.vectors[:, 1] = 0.3, np.nan
    results = out_of_fold(cohort).assessments
    assert [result.asd_score is not None for result in results] == [labelled == 12] * 12
    assert all(len(result.embedding) == 256 and abs(result.z) < 3 for result in results)
    assert [result.flags for result in results] == [["missing_edges", "unknown_site"]] + [
        ["missing_edges"]
    ] * 11


def test_too_few_subjects_are_refused(everyone):
    with pytest.raises(InputError, match="at least 10"):
        out_of_fold(everyone.take(slice(9)))


def test_planted_subtypes_are_found_and_named(tangent):
    cohort = simulate_cohort(120, sites=1, subtypes=3)
    found = find_clusters(
        tangent.run(tangent.features(cohort.vectors)).embeddings, covariates(cohort), most=4
    )
    assert found.clusters == 3 and adjusted_rand_score(cohort.phenotype["subtype"], found.labels) > 0.9
    assert found.stability > found.null_stability
    assert found.associations[0]["variable"] == "subtype"


@pytest.mark.parametrize("shape", ["long", "skewed", "outlier", "constant"])
def test_one_cloud_has_no_subtypes(shape):
    """A long cloud splits in two very stably, which is why stability cannot choose the number."""
    random = np.random.default_rng(0)
    points = random.standard_normal((150, 6)) * (shape != "constant")
    points[:, 0] = 8 * (random.gamma(3, size=150) if shape == "skewed" else points[:, 0])
    points[0] += 500 * (shape == "outlier")
    found = find_clusters(points, most=3)
    assert found.clusters == 1 and not found.labels.any() and found.finding.startswith("No subtypes")


def test_groups_apart_on_a_short_axis_are_found_beside_a_long_one():
    truth = np.arange(200) % 2
    points = np.random.default_rng(0).standard_normal((200, 5)) * [20, 4, 1, 1, 1]
    points[:, 3] += 5 * truth
    found = find_clusters(points, most=3)
    assert found.clusters == 2 and adjusted_rand_score(truth, found.labels) > 0.9


def test_clusters_that_follow_the_site_are_called_out_and_an_outlier_does_not_hide_them():
    sites = np.repeat(["a", "b"], 30)
    points = np.random.default_rng(0).standard_normal((60, 5)) + 5 * (sites == "a")[:, None]
    points[0, 0] = 1000
    found = find_clusters(points, {"site": sites}, most=3)
    assert found.clusters == 2 and "They follow site" in found.finding


def test_associations_skip_unknown_values_and_names():
    labels = np.repeat([0, 1], 10)
    variables = {
        "same": np.array(["", *"aaaaaaaaa", *"b" * 10]),
        "unrelated": np.tile([1.0, 2, 3, 4, np.nan], 4),
        "name": np.arange(20).astype(str),
        "constant": np.ones(20),
    }
    found = [(a["variable"], round(a["effect"], 6), a["subjects"]) for a in associations(labels, variables)]
    assert found == [("same", 1, 19), ("unrelated", 0, 16)]


def test_explain_recovers_the_planted_edges(tangent, unseen):
    found = explain(tangent, unseen)
    planted = [edge for edge in found.edges if edge["edge"] in planted_edges()]
    assert len(planted) >= 16 and all(edge["direction"] == 1 for edge in planted)
    assert found.completeness_error < 1e-4


def test_one_subjects_attributions_add_up_to_its_score(tangent, unseen):
    subject = unseen.take([0])
    with torch.inference_mode():  # as a server's worker may be
        found = explain(tangent, subject, top=1)
    assert found.attributions.sum() == pytest.approx(
        assess(tangent, subject)[0].logit - tangent.weights[-1], 1e-3
    )
    ends = [ends[found.edges[0]["edge"]] for ends in np.triu_indices(100, 1)]
    assert found.edges[0]["parcels"] == [schaefer100().parcels[end] for end in ends]


def test_explaining_cortex_is_complete_in_batches_of_bounded_size(unseen):
    torch.manual_seed(0)
    network = Cortex(
        CortexConfig(stem=16, tokens=2, width=16, layers=1, heads=2, feedforward=16, reconstructor=8)
    )
    model, batches = CortexModel(schaefer100(), unseen.vectors[-1:], network.eval(), scale=0.1), []
    network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    found = explain(model, unseen.take(slice(2)), steps=64)
    assert max(batches) == model.explain_batch
    assert found.completeness_error < 0.01 * found.importances.sum() / 4950**0.5


def test_a_model_without_a_score_has_nothing_to_explain():
    with pytest.raises(ConflictError, match="no score to explain"):
        explain(Networks(schaefer100()), Cohort(["a"], np.zeros((1, 4950), np.float32)))
