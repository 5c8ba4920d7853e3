import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from flashmlp import TabularClassifier, TabularRegressor

SMALL_OPTIONS = {"preset": "fast", "hidden": (16,), "epochs": 30, "n_jobs": 1}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows fall into other folds and batches."
}


@pytest.mark.filterwarnings("ignore:.*is the same as y")
@parametrize_with_checks(
    [TabularClassifier(**SMALL_OPTIONS), TabularRegressor(**SMALL_OPTIONS)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_estimator_checks(estimator, check):
    check(estimator)
