"""Each training problem is induced, then detected, then fixed by applying the finding's change."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris, make_classification, make_friedman1
from sklearn.metrics import mean_poisson_deviance
from sklearn.preprocessing import scale

from flashmlp import MLPClassifier, MLPRegressor, Network, TabularClassifier, TabularRegressor
from flashmlp.explain import diagnosis, layer_statistics
from flashmlp.explain.context import get_primary_member
from flashmlp.inference.fitted_ensemble import Ensemble

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def split_in_half(X, y):
    permutation = np.random.default_rng(0).permutation(len(y))
    return [(scale(X)[indices], y[indices]) for indices in np.array_split(permutation, 2)]


X, y = make_friedman1(2000, noise=0.5, random_state=0)
REGRESSION_SPLITS = split_in_half(X, scale(y))
CLASSIFICATION_SPLITS = split_in_half(*make_classification(2000, 10, n_informative=5, random_state=0))
NOISY_SPLITS = split_in_half(*make_classification(400, 40, n_informative=3, flip_y=0.3, random_state=0))
X = np.random.default_rng(0).uniform(-1, 1, (4000, 2))
OSCILLATING_SPLITS = split_in_half(X, np.sin(15 * X[:, 0]) * np.sin(15 * X[:, 1]))

PROBLEM_CASES = [
    ("dead units", MLPRegressor(bias=-4.0), REGRESSION_SPLITS),
    ("dead units", Network(bias=-4.0), REGRESSION_SPLITS),
    ("saturated units", Network([50, 50], activation="tanh", bias=6.0, optimizer="sgd", epochs=30), REGRESSION_SPLITS),
    ("saturated units", MLPRegressor(activation="logistic", bias=12.0), REGRESSION_SPLITS),
    ("vanishing gradients", MLPClassifier([20] * 10, "logistic", max_iter=30), CLASSIFICATION_SPLITS),
    (
        "vanishing gradients",
        Network([20] * 6, activation="tanh", init="normal", optimizer="sgd", epochs=40),
        REGRESSION_SPLITS,
    ),
    ("exploding gradients", Network([20] * 6, init="uniform", learning_rate=1e-4, epochs=20), REGRESSION_SPLITS),
    ("learning rate too high", MLPRegressor((50, 50), "tanh", learning_rate_init=0.5), REGRESSION_SPLITS),
    ("learning rate too high", Network([50, 50], "sigmoid", learning_rate=0.5), CLASSIFICATION_SPLITS),
    ("learning rate too low", MLPClassifier(learning_rate_init=1e-6), CLASSIFICATION_SPLITS),
    ("learning rate too low", Network(learning_rate=1e-6), REGRESSION_SPLITS),
    ("overfitting", MLPClassifier((200, 200)), NOISY_SPLITS),
    ("overfitting", Network([200], "sigmoid"), NOISY_SPLITS),
    ("overfitting", TabularClassifier("fast", hidden=[64, 64], epochs=200, dropout=0.0), NOISY_SPLITS),
    ("stopped too soon", MLPRegressor(max_iter=5), REGRESSION_SPLITS),
    ("stopped too soon", Network(loss="softmax", epochs=3), CLASSIFICATION_SPLITS),
    ("stopped too soon", MLPClassifier(tol=0.1, n_iter_no_change=2), CLASSIFICATION_SPLITS),
    ("stopped too soon", TabularRegressor("fast", epochs=1), OSCILLATING_SPLITS),
]


def get_findings_by_name(model, split):
    return {finding.name: finding for finding in model.diagnose(*split)}


@pytest.mark.parametrize(
    ("name", "model", "splits"),
    PROBLEM_CASES,
    ids=[f"{name}, {type(model).__name__}" for name, model, _ in PROBLEM_CASES],
)
def test_a_problem_is_detected_and_its_change_fixes_it(name, model, splits):
    faulty_model = clone(model).set_params(random_state=0).fit(*splits[0])
    finding = get_findings_by_name(faulty_model, splits[1])[name]
    assert all(f"{parameter}=" in str(finding) for parameter in finding.change)
    fixed_model = clone(faulty_model).set_params(**finding.change).fit(*splits[0])
    assert name not in get_findings_by_name(fixed_model, splits[1])
    faulty_scores, fixed_scores = (
        context.model.compute_scores(context.y, context.predictions)
        for context in (faulty_model.view(*splits[1]), fixed_model.view(*splits[1]))
    )
    metric = "rmse" if "rmse" in faulty_scores else "log_loss"
    assert fixed_scores[metric] < faulty_scores[metric]


def test_unscaled_inputs_are_detected_and_scaling_fixes_them():
    (X, y), (X_new, y_new) = REGRESSION_SPLITS
    factors = np.array([1, 1, 1, 5000, 1, 1, 1, 1, 1, 1])
    faulty_model, fixed_model = (MLPRegressor(random_state=0).fit(inputs, y) for inputs in (X * factors, X))
    assert "'x3'" in get_findings_by_name(faulty_model, (X_new * factors, y_new))["unscaled inputs"].evidence
    assert not fixed_model.diagnose(X_new, y_new)
    assert fixed_model.score(X_new, y_new) > faulty_model.score(X_new * factors, y_new)


@pytest.mark.parametrize("factor", [1e4, 1e-5])
def test_unscaled_targets_are_detected_and_scaling_fixes_them(factor):
    X, y = REGRESSION_SPLITS[0]
    faulty_model, fixed_model = (
        Network([20], activation="tanh", random_state=0).fit(X, np.c_[y, y * multiplier]) for multiplier in (factor, 1)
    )
    assert "'y2'" in get_findings_by_name(faulty_model, (X, np.c_[y, y * factor]))["unscaled targets"].evidence
    assert "unscaled targets" not in get_findings_by_name(fixed_model, (X, np.c_[y, y]))


def test_a_leak_is_detected():
    X, y = REGRESSION_SPLITS[0]
    X = np.c_[X, 2 * y]
    model = TabularRegressor("fast", random_state=0).fit(X, y)
    assert get_findings_by_name(model, (X, y))["leak"].change == {"drop": ["11"]}


def test_the_change_for_a_leak_includes_the_dropped_columns():
    X, y = REGRESSION_SPLITS[0]
    X = np.c_[X, 2 * y, -y]
    model = TabularRegressor("fast", epochs=1, drop=["11"], random_state=0).fit(X, y)
    assert get_findings_by_name(model, (X, y))["leak"].change == {"drop": ["11", "12"]}


@pytest.mark.parametrize("weights", [(0.6, 0.4), (0.4, 0.6)])
def test_the_primary_member_has_the_largest_weight(weights):
    networks = [Network([4], epochs=1).fit(*REGRESSION_SPLITS[0]) for _ in weights]
    ensemble = Ensemble(tuple(network._get_network() for network in networks), np.array(weights)[:, None], np.zeros(1))
    model = replace(networks[0].view(*REGRESSION_SPLITS[0]).model, ensemble=ensemble)
    assert get_primary_member(model) is ensemble.members[np.argmax(weights)]


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_the_primary_member_is_evaluated_on_its_scaled_targets(loss):
    X, y = REGRESSION_SPLITS[0][0], np.exp(3 + 0.3 * REGRESSION_SPLITS[0][1])
    context = TabularRegressor("fast", loss=loss, random_state=0).fit(X, y).view(X, y)
    scaled_targets = y / y.mean() if loss == "poisson" else scale(y)
    baseline_loss = mean_poisson_deviance(scaled_targets, np.ones(len(y))) / 2 if loss == "poisson" else 0.5
    assert layer_statistics.create_member_dataset(context).y[:, 0] == pytest.approx(scaled_targets, abs=1e-4)
    assert diagnosis._compute_baseline_loss(context) == pytest.approx(baseline_loss, rel=1e-4)
    assert (
        np.square(get_primary_member(context.model).predict(context.x)[:, 0] - scaled_targets).mean()
        < 0.1 * scaled_targets.var()
    )


WELL_TRAINED_CASES = [
    *(
        (model, REGRESSION_SPLITS)
        for model in (MLPRegressor(), Network(), TabularRegressor(), MLPRegressor(solver="lbfgs"))
    ),
    *((model, CLASSIFICATION_SPLITS) for model in (MLPClassifier(), Network(loss="sigmoid"), TabularClassifier())),
    (MLPClassifier(early_stopping=True), split_in_half(*load_digits(return_X_y=True))),
    (MLPClassifier(), split_in_half(*load_iris(return_X_y=True))),
]


@pytest.mark.parametrize(("model", "splits"), WELL_TRAINED_CASES, ids=[repr(model) for model, _ in WELL_TRAINED_CASES])
def test_a_well_trained_model_has_no_findings(model, splits):
    model = clone(model).set_params(random_state=0).fit(*splits[0])
    assert [str(finding) for split in splits for finding in model.diagnose(*split)] == []
