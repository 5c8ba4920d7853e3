"""What the MLP estimators offer beyond scikit-learn's."""

import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import f1_score, log_loss

from flashmlp import FlashMLPError, MLPClassifier, MLPRegressor, load, output, unit
from flashmlp.formulas.activations import ACTIVATIONS
from flashmlp.formulas.losses import LOSSES

FAST_OPTIONS = {
    "hidden_layer_sizes": (12, 12),
    "max_iter": 40,
    "batch_size": 20,
    "learning_rate_init": 0.02,
    "random_state": 0,
}


def assert_round_trip(model, X, y, tmp_path):
    """Saving, and replacing the weights by copies, change no prediction, and training can resume after either."""
    method_name = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    expected = getattr(model, method_name)(X)
    model.save(tmp_path / "model")
    model.coefs_ = [weights.copy() for weights in model.coefs_]
    for restored in (load(tmp_path / "model"), model):
        assert_array_equal(getattr(restored, method_name)(X), expected)
        assert restored.set_params(learning_rate_init=1e-9).partial_fit(X, y).t_ > len(X)
        assert_allclose(getattr(restored, method_name)(X), expected, atol=1e-5)


@pytest.mark.parametrize(
    "activation", [*ACTIVATIONS, unit("maxout", pieces=3), ["tanh", "prelu"], lambda z: z / (1 + abs(z))]
)
def test_every_activation_learns(X, activation, tmp_path):
    model = MLPRegressor(activation=activation, **FAST_OPTIONS).fit(X, X[:, 0])
    assert model.score(X, X[:, 0]) > 0.8
    assert_round_trip(model, X, X[:, 0], tmp_path)


@pytest.mark.parametrize(
    "loss", [*sorted(LOSSES.keys() - {"softmax"}), output("huber", delta=0.1), lambda z, y: (z - y) ** 2]
)
def test_every_regression_loss_learns(X, loss, tmp_path):
    y = 1 / (1 + np.exp(X[:, :2]))
    model = MLPRegressor(loss, activation="tanh", **FAST_OPTIONS).fit(X, y)
    assert model.score(X, y) > 0.7
    assert_round_trip(model, X, y, tmp_path)


@pytest.mark.parametrize("target_type", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize(
    "loss", ["log_loss", "softmax", "sigmoid", "sigmoid_squared_error", lambda z, y: np.maximum(1 - (2 * y - 1) * z, 0)]
)
def test_every_classification_loss_learns(X, targets, target_type, loss, tmp_path):
    model, y = MLPClassifier(loss=loss, **FAST_OPTIONS), targets[target_type]
    if (loss, target_type) == ("softmax", "multilabel"):
        with pytest.raises(FlashMLPError, match="does not suit"):
            model.fit(X, y)
        return
    probabilities = model.fit(X, y).predict_proba(X)
    assert model.score(X, y) > 0.9
    assert_array_equal(
        model.predict(X), probabilities > 0.5 if target_type == "multilabel" else probabilities.argmax(axis=1)
    )
    assert target_type == "multilabel" or np.allclose(probabilities.sum(axis=1), 1)
    assert_round_trip(model, X, y, tmp_path)


@pytest.mark.parametrize(
    ("options", "quantile"), [({"loss": "absolute_error"}, 0.5), ({"loss": "quantile", "quantile": 0.8}, 0.8)]
)
def test_medians_and_quantiles_ignore_outliers(options, quantile):
    X, y = np.zeros((100, 1)), np.r_[np.linspace(0, 1, 90), np.full(10, 1000)]
    model = MLPRegressor(tol=0, random_state=0, **options).fit(X, y)
    assert model.predict(X[:1]) == pytest.approx(np.quantile(y, quantile), abs=0.03)


OPTION_VALUES = {
    "dropout": [0.2, [0, 0.2]],
    "input_dropout": [0.2],
    "init": ["he", "normal"],
    "bias": [0.1],
    "solver": ["rmsprop", "adamw"],
    "schedule": ["cosine", lambda progress: 1 - progress],
    "l1": [0.01],
    "weight_decay": [0.1],
    "clip_norm": [0.01],
    "label_smoothing": [0.1],
    "class_weight": ["balanced"],
    "precision": ["float32"],
    "callback": [lambda epoch: epoch.number == 2],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in OPTION_VALUES.items() for value in values]
)
def test_every_option_changes_the_result(X, targets, name, value, tmp_path):
    baseline, changed = (
        MLPClassifier(**FAST_OPTIONS | options).fit(X, targets["multiclass"]) for options in ({}, {name: value})
    )
    assert changed.loss_curve_[-1] < changed.loss_curve_[0]
    assert not np.array_equal(baseline.predict_proba(X), changed.predict_proba(X))
    changed.set_params(n_iter_no_change=np.inf).save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict_proba(X), changed.predict_proba(X))


def test_class_weight_equals_the_matching_sample_weight(X, targets):
    y = targets["binary"]
    by_class = MLPClassifier(class_weight={1: 5}, **FAST_OPTIONS).fit(X, y)
    by_row = MLPClassifier(**FAST_OPTIONS).fit(X, y, 1 + 4 * y)
    assert_array_equal(by_class.predict_proba(X), by_row.predict_proba(X))


def test_early_stopping_on_the_loss_continues_while_accuracy_is_constant():
    X = np.random.default_rng(0).normal(size=(400, 2))
    y = (X[:, 0] > np.quantile(X[:, 0], 0.95)).astype(int)
    by_accuracy, by_loss = (
        MLPClassifier(early_stopping=True, scoring=scoring, random_state=0).fit(X, y) for scoring in (None, "loss")
    )
    assert by_loss.n_iter_ > 3 * by_accuracy.n_iter_
    assert by_loss.best_validation_score_ == -min(by_loss.validation_curve_)


@pytest.mark.parametrize("scoring", ["loss", "f1"])
def test_early_stopping_uses_the_given_validation_set(X, targets, scoring):
    y = targets["binary"] ^ (np.arange(60) % 5 == 0)
    model = MLPClassifier(early_stopping=True, scoring=scoring, **FAST_OPTIONS).fit(
        X[:40], y[:40], validation=(X[40:], y[40:])
    )
    expected_score = (
        -log_loss(y[40:], model.predict_proba(X[40:])) if scoring == "loss" else f1_score(y[40:], model.predict(X[40:]))
    )
    assert model.best_validation_score_ == pytest.approx(expected_score) == max(model.validation_scores_)
    assert model.t_ == 40 * model.n_iter_ < 40 * 40


def test_scorer_receives_the_data_frame(X, targets, recwarn):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abc"))
    model = MLPClassifier(early_stopping=True, scoring="roc_auc", **FAST_OPTIONS).fit(frame, targets["binary"])
    assert model.best_validation_score_ > 0.9 and not recwarn


def test_callback_that_returns_an_integer_does_not_stop_the_fit(X):
    log = io.StringIO()
    model = MLPRegressor(max_iter=3, callback=lambda epoch: log.write(f"{epoch.number} ")).fit(X, X[:, 0])
    assert (model.n_iter_, log.getvalue()) == (3, "1 2 3 ")


def test_callback_that_sets_the_rate_equals_a_piecewise_schedule(X):
    def reduce_rate(epoch):
        epoch.network.learning_rate_init = 0.002

    options = FAST_OPTIONS | {"max_iter": 2, "precision": "float64"}
    by_callback = MLPRegressor(**options, callback=reduce_rate).fit(X, X[:, 0])
    by_schedule = MLPRegressor(**options, schedule=lambda progress: 1 if progress < 0.5 else 0.1).fit(X, X[:, 0])
    assert_allclose(by_callback.predict(X), by_schedule.predict(X))


def test_removed_callback_is_not_pickled(X):
    model = MLPRegressor(callback=lambda epoch: True).fit(X, X[:, 0]).set_params(callback=None)
    assert pickle.loads(pickle.dumps(model)).n_iter_ == 1


@pytest.mark.parametrize("options", [{"schedule": "cosine"}, {"class_weight": "balanced"}])
def test_partial_fit_rejects_options_that_need_the_full_dataset(X, targets, options):
    with pytest.raises(FlashMLPError, match="partial_fit"):
        MLPClassifier(**options).partial_fit(X, targets["binary"], classes=[0, 1])


def test_hidden_features_and_jacobian_match_their_formulas(X):
    model = MLPRegressor(hidden_layer_sizes=5, activation="tanh", max_iter=2).fit(X, X[:, 0])
    hidden = np.tanh(X @ model.coefs_[0] + model.intercepts_[0])
    assert_allclose(model.hidden_features(X), hidden)
    assert_allclose(model.jacobian(X)[:, 0], (1 - hidden**2) * model.coefs_[1].T @ model.coefs_[0].T)
