from unittest import SkipTest

import numpy as np
from scipy import linalg
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator

from cortexserve.atlas import to_matrices, to_vectors
from cortexserve.simulate.cohorts import simulate_cohort
from models.connectome import Tangent


def test_tangent_is_the_logarithm_at_the_training_mean():
    vectors = simulate_cohort(8, parcels=6).vectors
    shrunk = 0.9 * to_matrices(np.tanh(vectors.astype(float)), 1) + 0.1 * np.eye(6)
    whitener = linalg.expm(-np.mean([linalg.logm(matrix) for matrix in shrunk[1:]], axis=0) / 2)
    expected = to_vectors(linalg.logm(whitener @ shrunk[0] @ whitener))
    np.testing.assert_allclose(Tangent(0.1).fit(vectors[1:]).transform(vectors[:1])[0], expected, atol=1e-4)


def test_tangent_works_in_a_pipeline_with_missing_edges():
    cohort = simulate_cohort(60, sites=1, effect=0.3, parcels=12)
    cohort.vectors[::7, 5] = np.nan
    assert cross_val_score(make_pipeline(Tangent(), Ridge()), cohort.vectors, cohort.labels).mean() > 0.5


def test_tangent_passes_each_estimator_check_whose_data_could_be_edges():
    passed, skipped = [], []
    for estimator, check in estimator_checks_generator(Tangent()):
        try:
            check(estimator)
            passed.append(check.func.__name__)
        except SkipTest:
            pass
        except (ValueError, AssertionError) as error:
            assert "No number of parcels gives" in f"{error} {error.__cause__} {error.__context__}", check
            skipped.append(check.func.__name__)
    print(len(passed), skipped)
    assert {"check_transformer_general", "check_estimators_pickle"} <= set(passed)
