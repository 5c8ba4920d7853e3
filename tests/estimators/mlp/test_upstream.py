"""scikit-learn's estimator checks, and its own MLP tests with our classes substituted."""

import subprocess
import sys
from pathlib import Path

import pytest
import sklearn.neural_network
from sklearn.utils.estimator_checks import parametrize_with_checks

from flashmlp import MLPClassifier, MLPRegressor

DESELECTED_TESTS = {
    "test_gradient": "calls the private _loss_grad_lbfgs",
    "test_learning_rate_warmstart": "reads the private _optimizer",
    "test_adaptive_learning_rate": "reads the private _optimizer",
    "test_n_iter_no_change": "reads the private _no_improvement_count",
    "test_n_iter_no_change_inf": "reads the private _no_improvement_count",
    "test_early_stopping_stratified": "asserts a bug: early stopping rejects a class of one row",
    "test_mlp_diverging_loss": "asserts a bug: a diverged model is returned without an error",
}

PYTEST_SCRIPT = """
import sys, flashmlp, pytest, sklearn.neural_network as sklearn_mlp

class DeselectionPlugin:
    def pytest_collection_modifyitems(self, items):
        assert {item.module.MLPClassifier for item in items} == {flashmlp.MLPClassifier}
        assert set(sys.argv[2:]) <= {item.originalname for item in items}
        items[:] = [item for item in items if item.originalname not in sys.argv[2:]]

sklearn_mlp.MLPClassifier, sklearn_mlp.MLPRegressor = flashmlp.MLPClassifier, flashmlp.MLPRegressor
sys.exit(pytest.main([sys.argv[1], "-q", "--tb=short", "-p", "no:cacheprovider"], [DeselectionPlugin()]))
"""


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([MLPClassifier(), MLPRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_sklearn_mlp_tests_pass(tmp_path):
    test_path = Path(sklearn.neural_network.__file__).parent / "tests" / "test_mlp.py"
    command = [sys.executable, "-c", PYTEST_SCRIPT, test_path, *DESELECTED_TESTS]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-20000:] + process.stderr
