from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from nilearn.mass_univariate import permuted_ols
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import mean_absolute_error, r2_score, recall_score
from statsmodels.stats.multitest import multipletests

from cortexserve.atlas import edge_parcels
from cortexserve.simulate.cohorts import simulate_cohort
from models.connectome.accuracy import classification, regression, within_sites
from models.connectome.covariates import code, terms_of
from models.connectome.fitting import ridge as ours
from models.connectome.fitting.offsets import fit_offsets
from models.connectome.fitting.sample import Sample
from models.connectome.fitting.score import fit_score
from models.connectome.statistics.effects import find_effects
from models.connectome.statistics.permutations import Shuffles, deal_folds, interval
from models.connectome.statistics.prediction import cross_validated
from models.connectome.target import AUTISM, Target

COVARIATES = ["age", "mean_fd", "sex"]


def refitted(features, design, values, training, penalty):
    """Scores of all rows, and weights, by scikit-learn from the `training` rows alone."""
    both = np.column_stack([features, values])
    both -= LinearRegression(fit_intercept=False).fit(design[training], both[training]).predict(design)
    weights = Ridge(penalty, fit_intercept=False).fit(both[training, :-1], both[training, -1]).coef_
    return both[:, :-1] @ weights, weights


@pytest.mark.parametrize("width", [12, 90])
def test_one_factorisation_equals_refitting_everything_in_each_fold(width):
    random, sites = np.random.default_rng(0), np.arange(40) % 3
    design = np.column_stack([np.eye(3)[sites], random.normal(size=40)])
    features, values = random.normal(size=(40, width)) + design[:, -1:], random.normal(size=(40, 2))
    left = features - design @ np.linalg.lstsq(design, features)[0]
    penalty, (folds,) = ours.PENALTY * np.square(left).sum() / 36, deal_folds(sites, 5, 1, 0)
    ridge = ours.Ridge(features.astype(np.float32), design)
    for truth, scores in zip(values.T, ridge.held_out(values, folds[None])[0].T, strict=True):
        for fold in range(5):
            expected = refitted(features, design, truth, folds != fold, penalty)[0]
            np.testing.assert_allclose(scores[folds == fold], expected[folds == fold], atol=1e-4)
    alone = refitted(features, design, truth, np.arange(40) != 7, penalty)[0][7]
    assert ridge.leave_one_out(truth)[7] == pytest.approx(alone, abs=1e-4)
    whole = refitted(features, design, truth, slice(None), penalty)[1]
    np.testing.assert_allclose(ridge.weights(truth), whole, atol=1e-5)


def test_someone_alone_at_a_site_gets_no_score_and_moves_no_other():
    random, sites = np.random.default_rng(0), np.minimum(np.arange(21), 1)
    features, values = random.standard_normal((21, 30), np.float32), random.normal(size=(21, 1))
    folds = deal_folds(sites, 5, 1, 0)
    (scores,) = ours.Ridge(features.copy(), np.eye(2)[sites]).held_out(values, folds)
    (others,) = ours.Ridge(features[1:], np.ones((20, 1))).held_out(values[1:], folds[:, 1:])
    np.testing.assert_allclose(scores, [[0], *others], atol=1e-4)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1), st.integers(0, 4)), max_size=20))
def test_measures_within_sites_compare_only_people_of_one_site(rows):
    rows = [(0, 0, 1), (0, 1, 2), *rows]
    sites, labels, scores = np.array(rows).T
    pairs = [np.sign(a[2] - b[2]) / 2 + 0.5 for a in rows for b in rows if a[0] == b[0] and a[1] > b[1]]
    assert within_sites(labels[:, None], scores[:, None], sites, "auc")[0] == pytest.approx(np.mean(pairs))
    frame = pd.DataFrame({"label": labels, "score": scores})
    r = (frame - frame.groupby(sites).transform("mean")).corr().iloc[0, 1]
    assert within_sites(labels[:, None], scores[:, None], sites, "r")[0] == pytest.approx(r, abs=1e-9)


@settings(max_examples=40)
@given(st.lists(st.integers(0, 3), min_size=5, max_size=30), st.integers(0, 99))
def test_shuffles_stay_within_sites_and_folds_spread_them(sites, seed):
    sites = np.array(sites)
    (orders,) = Shuffles(sites, 5, seed).of(np.arange(len(sites)))
    assert (sites[orders] == sites[:, None]).all() and (np.arange(len(sites)) == np.sort(orders, 0).T).all()
    for folds in deal_folds(sites, 5, 2, seed):
        assert all(np.ptp(np.bincount(folds[sites == site], minlength=5)) <= 1 for site in set(sites))


@pytest.mark.parametrize("target", [AUTISM, Target("age")])
def test_each_shuffle_is_a_whole_analysis_of_the_shuffled_target(target):
    cohort = simulate_cohort(30, sites=2, parcels=8)
    sample = Sample.of(cohort, target)
    shuffles, folds = Shuffles(sample.sites, 3, 0), deal_folds(sample.sites, 5, 2, 0)

    def analysed(sample):
        return cross_validated(
            fit_score(cohort.vectors, sample, terms_of(cohort, ["mean_fd"]), True), folds, shuffles
        )

    each = [analysed(replace(sample, values=values)).value for values in next(shuffles.of(sample.values)).T]
    np.testing.assert_allclose(analysed(sample).null, each, atol=1e-5)


def test_the_interval_misses_chance_only_outside_the_middle_of_the_shuffles():
    null = np.random.default_rng(0).normal(0.46, 0.1, 1000)
    ends = np.array([interval(value, null, "auc") for value in null])
    assert np.mean((ends[:, 0] > 0.5 + 1e-9) | (ends[:, 1] < 0.5 - 1e-9)) == pytest.approx(0.05, abs=0.003)
    assert 0.9 < interval(1.0, null, "auc")[0] < interval(1.0, null, "auc")[1] == 1


def test_the_figures_agree_with_scikit_learn_and_count_people():
    random, people = np.random.default_rng(0), np.arange(50)
    labels, outputs, twice = (people < 35) * 1.0, random.normal(0.5, 1, 50), [*people, 0, 0, 0]
    found = classification(labels[twice], outputs[twice], people[twice])
    assert (found["scans"], found["people"], found["majority_rate"]) == (53, 50, 0.7)
    assert [found["specificity"], found["sensitivity"]] == pytest.approx(
        recall_score(labels, outputs > 0, average=None)
    )
    found = regression(people * 1.0, people + 9 * outputs, people)
    expected = [measure(people, people + 9 * outputs) for measure in (r2_score, mean_absolute_error)]
    assert [found["r2"], found["mae"]] == pytest.approx(expected)


@pytest.mark.parametrize(("target", "column"), [(AUTISM, "asd"), (Target("iq"), "iq")])
def test_effects_agree_with_statsmodels(target, column):
    cohort = simulate_cohort(60, sites=3)
    cohort.phenotype["iq"] = 100 + 40 * cohort.vectors[:, 7].astype(float) + cohort.phenotype["age"] % 7
    cohort.vectors[:9, 1], cohort.vectors[::3, 2], cohort.vectors[:, 3], cohort.mean_fd[5] = (
        np.nan,
        np.nan,
        0.3,
        np.nan,
    )
    sample = Sample.of(cohort, target)
    found = find_effects(sample, COVARIATES, Shuffles(sample.sites, 99, 0))
    table = pd.DataFrame(
        {**cohort.phenotype, "asd": cohort.labels, "site": cohort.sites, "fd": cohort.mean_fd}
    )
    joined = [
        {cohort.atlas.networks[parcel] for parcel in ends} for ends in zip(*edge_parcels(100), strict=True)
    ]
    block = cohort.vectors[:, [ends == {"Vis", "Default"} for ends in joined]].mean(axis=1)
    cases = [(found.edges, edge, cohort.vectors[:, edge]) for edge in (0, 1, 2, 7)]
    for tests, row, data in [*cases, (found.networks, found.pairs.index(("Vis", "Default")), block)]:
        rows = table.assign(edge=data.astype(float)).dropna()
        fit = smf.ols(f"edge ~ {column} + site + age + sex + fd + np.log(fd)", rows).fit()
        t = fit.tvalues[column]
        size = fit.params[column] / fit.scale**0.5 if target.groups else t / (t**2 + fit.df_resid) ** 0.5
        expected = [fit.params[column], *fit.conf_int().loc[column], size, t, fit.pvalues[column]]
        names = ("effect", "effect_low", "effect_high", "effect_size", "t", "p")
        assert [tests[name][row] for name in names] == pytest.approx(expected, rel=1e-3)
    p, q = (np.delete(found.edges[name], 3) for name in ("p", "q_fdr"))
    np.testing.assert_allclose(q, multipletests(p, method="fdr_bh")[1])
    assert np.isnan([found.edges[name][3] for name in ("t", "q_fdr", "p_fwe")]).all()


def test_family_wise_p_agrees_with_nilearn_at_one_site():
    cohort = simulate_cohort(40, sites=1, effect=0.15, parcels=12)
    sample = Sample.of(cohort, AUTISM)
    found = find_effects(sample, ["age"], Shuffles(sample.sites, 4000, 0)).edges["p_fwe"]
    oracle = permuted_ols(
        cohort.labels[:, None], cohort.vectors, cohort.phenotype["age"][:, None], n_perm=4000, random_state=0
    )
    np.testing.assert_allclose(found, 10 ** -oracle["logp_max_t"][0], atol=0.04)
    assert found.min() < 0.01


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_offsets_preserve_covariates_as_neuroharmonize_does():
    from neuroHarmonize import harmonizationLearn

    cohort = simulate_cohort(150, sites=3, parcels=14)
    sites = np.arange(150) % 3
    cohort.phenotype["age"] = age = cohort.phenotype["age"] + 30 * sites
    cohort.vectors += (age[:, None] * np.random.default_rng(0).normal(0, 0.004, 91)).astype(np.float32)
    combat, _ = harmonizationLearn(cohort.vectors.astype(float), pd.DataFrame({"SITE": sites, "age": age}))

    def offsets(names, shrink):
        found = fit_offsets(
            cohort.vectors[:, None], cohort, "all", shrink, code(cohort, terms_of(cohort, names))
        )
        return np.array([site["offset"][0] for site in found.values()])

    plain, shrunk = (
        np.asarray(combat[name]) * np.sqrt(combat["var_pooled"].T) for name in ("gamma_hat", "gamma_star")
    )
    np.testing.assert_allclose(offsets(["age"], False), plain, atol=1e-4)
    assert np.linalg.norm(offsets(["age"], True) - shrunk) < 0.2 * np.linalg.norm(shrunk)
    assert np.linalg.norm(offsets([], True) - shrunk) > np.linalg.norm(shrunk)
