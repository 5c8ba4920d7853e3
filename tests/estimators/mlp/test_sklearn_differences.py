"""Cases in which scikit-learn's MLPs give a wrong result or crash, and these estimators do not."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from flashmlp import DivergenceError, FlashMLPError, MLPClassifier, MLPRegressor
from flashmlp.estimators.mlp.warm_start import WarmStartState

SGD_WITHOUT_MOMENTUM = {"solver": "sgd", "momentum": 0, "random_state": 0}


def flatten_weights(model):
    return np.concatenate([values.ravel() for values in model.coefs_ + model.intercepts_])


@pytest.fixture(scope="module")
def large_dataset():
    X = np.random.default_rng(0).standard_normal((3000, 40), np.float32)
    return X, X[:, :3].argmax(axis=1)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_reported_loss_is_the_optimized_objective(X, loss):
    model = MLPRegressor(loss, 4, "tanh", learning_rate_init=1e-7, alpha=0.1, **SGD_WITHOUT_MOMENTUM).partial_fit(
        X, X**2
    )
    initial_weights, initial_loss = flatten_weights(model), model.partial_fit(X, X**2).loss_
    update = flatten_weights(model) - initial_weights
    assert initial_loss - model.partial_fit(X, X**2).loss_ == pytest.approx(update @ update / 1e-7, rel=1e-4)


@pytest.mark.parametrize("size", ["small", "large", "one step", "multilabel"])
@pytest.mark.parametrize("options", [{"dropout": 0.2}, {"solver": "sgd", "learning_rate": "invscaling"}], ids=str)
def test_resuming_equals_an_uninterrupted_fit(X, targets, large_dataset, size, options):
    X, y = large_dataset if size == "large" else (X, targets["multilabel" if size == "multilabel" else "multiclass"])
    uninterrupted = MLPClassifier(batch_size=60 if size == "one step" else 25, max_iter=3, random_state=0, **options)
    warm_started, incremental = clone(uninterrupted).set_params(max_iter=1, warm_start=True), clone(uninterrupted)
    for _ in range(3):
        warm_started.fit(X, y)
        incremental = pickle.loads(pickle.dumps(incremental.partial_fit(X, y, classes=[0, 1, 2])))
    for model in (warm_started, incremental):
        assert_array_equal(flatten_weights(model), flatten_weights(uninterrupted.fit(X, y)))
        assert (model.loss_curve_, model.t_, model.n_iter_) == (uninterrupted.loss_curve_, 3 * len(X), 1)


@pytest.mark.parametrize("row_count", [60, 3000])
def test_warm_start_never_validates_on_training_rows(large_dataset, row_count):
    X, validation_targets = large_dataset[0][:row_count], []
    model = MLPRegressor(
        max_iter=1, early_stopping=True, warm_start=True, scoring=lambda model, X, y: validation_targets.append(y) or 0
    )
    model.fit(X, X[:, 0]).fit(X, X[:, 0])
    assert len(validation_targets[0]) == row_count // 10
    assert_array_equal(validation_targets[0], validation_targets[-1])


def test_warm_start_on_new_data_resets_the_best_score(X):
    model = MLPRegressor(early_stopping=True, warm_start=True, learning_rate_init=0.02, n_iter_no_change=np.inf)
    model.set_params(max_iter=60, random_state=0).fit(X, X[:, 0])
    assert model.set_params(max_iter=10).fit(X, X[:, 1]).score(X, X[:, 1]) > 0.5


def test_options_may_change_between_warm_fits(X, targets):
    model = MLPClassifier(max_iter=2, warm_start=True, solver="lbfgs", random_state=0).fit(X, targets["binary"])
    changes = [{"solver": "adam"}, {"early_stopping": True}, {"early_stopping": False}, {"solver": "sgd"}]
    for change in [*changes, {"dropout": 0.1}, {"precision": "float32"}]:
        assert model.set_params(**change).fit(X, targets["binary"]).score(X, targets["binary"]) > 0.8
    assert model.best_loss_ <= model.loss_ and model.coefs_[0].dtype == np.float32


def test_rejected_partial_fit_leaves_the_model_unchanged(X, targets):
    model = MLPClassifier(early_stopping=True, max_iter=2).fit(X, targets["binary"])
    initial_weights = flatten_weights(model)
    with pytest.raises(FlashMLPError, match="early_stopping"):
        model.partial_fit(X, targets["binary"])
    for labels in (targets["multiclass"], np.full(60, "text"), np.full(60, "text", object)):
        with pytest.raises(FlashMLPError, match="classes not in"):
            model.set_params(early_stopping=False).partial_fit(X, labels)
    assert_array_equal(flatten_weights(model), initial_weights)
    assert len(model.partial_fit(X, targets["binary"]).loss_curve_) == 3


@pytest.mark.parametrize("warm_start", [False, True])
def test_batch_may_lack_classes(X, warm_start):
    model = MLPClassifier(warm_start=warm_start).partial_fit(X[:3], list("abc"), classes=list("abcd"))
    assert model.partial_fit(X[:1], ["d"]).predict_proba(X).shape == (60, 4)


@pytest.mark.parametrize("row_count", [3, 60])
def test_partial_fit_accepts_classes_as_the_third_argument(X, row_count):
    positional, keyword, y = MLPClassifier(random_state=0), MLPClassifier(random_state=0), np.arange(row_count) % 3
    for _ in range(2):
        positional.partial_fit(X[:row_count], y, [0, 1, 2])
        keyword.partial_fit(X[:row_count], y, classes=[0, 1, 2])
    assert_array_equal(flatten_weights(positional), flatten_weights(keyword))


def test_regressor_accepts_hidden_sizes_as_the_first_argument(X):
    expected = MLPRegressor(hidden_layer_sizes=(5,), activation="tanh", random_state=0).partial_fit(X, X[:, 0])
    for model in (MLPRegressor((5,), "tanh"), MLPRegressor(5, activation="tanh")):
        assert_array_equal(
            clone(model).set_params(random_state=0).partial_fit(X, X[:, 0]).predict(X), expected.predict(X)
        )


def test_new_learning_rate_applies_to_the_next_partial_fit(X):
    model = MLPRegressor().partial_fit(X, X[:, 0])
    initial_weights = flatten_weights(model)
    assert_allclose(
        flatten_weights(model.set_params(learning_rate_init=1e-12).partial_fit(X, X[:, 0])), initial_weights, atol=1e-11
    )


@pytest.mark.parametrize("early_stopping", [False, True])
def test_divergence_raises_and_restores_the_weights(X, early_stopping):
    model = MLPRegressor(solver="sgd", early_stopping=early_stopping, warm_start=True, max_iter=1, random_state=0)
    initial_weights = flatten_weights(model.fit(X, X[:, 0]))
    with pytest.raises(DivergenceError, match="inputs reach"):
        model.set_params(max_iter=200, activation="identity").fit(X * 1e10, X[:, 0] * 1e10)
    assert_array_equal(flatten_weights(model), initial_weights)
    assert len(model.set_params(max_iter=1).fit(X, X[:, 0]).loss_curve_) == 2


@pytest.mark.parametrize("class_sizes", [(50, 8, 2), (59, 1), (57, 1, 2)])
def test_validation_split_keeps_every_class_in_training(X, class_sizes):
    y, validation_targets = np.repeat(range(len(class_sizes)), class_sizes), []
    model = MLPClassifier(
        early_stopping=True, validation_fraction=0.5, scoring=lambda model, X, y: validation_targets.append(y) or 0
    )
    for seed in range(10):
        model.set_params(max_iter=1, random_state=seed).fit(X, y)
        validation_counts = np.bincount(validation_targets[-1], minlength=len(class_sizes))
        assert (validation_counts < class_sizes).all() and (
            abs(validation_counts - np.divide(class_sizes, 2)) <= 1.5
        ).all()


def test_sample_weights_apply_across_batches():
    model = MLPRegressor(batch_size=1, learning_rate_init=0.005, tol=0, **SGD_WITHOUT_MOMENTUM)
    assert model.fit([[1], [1]], [0, 1], [1, 99]).predict([[1]]) == pytest.approx(0.99, abs=0.005)


def test_zero_weight_batch_has_no_effect_and_negative_weights_are_rejected(X):
    sample_weight, y = np.arange(60) >= 30, np.where(np.arange(60) >= 30, 1.0, 1e3)
    model = MLPRegressor(batch_size=10, shuffle=False, learning_rate_init=0.01, random_state=0).fit(X, y, sample_weight)
    assert_allclose(model.predict(X[30:]), 1, atol=0.2)
    with pytest.raises(FlashMLPError, match="Negative"):
        model.fit(X, y, sample_weight - 0.5)


@pytest.mark.parametrize("batch_size", [10, 50])
def test_l2_penalty_is_divided_by_the_batch_size(batch_size):
    X, model = np.zeros((batch_size, 3)), MLPRegressor(alpha=2, learning_rate_init=0.1, **SGD_WITHOUT_MOMENTUM)
    initial_weights = model.partial_fit(X, X[:, 0]).coefs_[0].copy()
    assert_allclose(model.partial_fit(X, X[:, 0]).coefs_[0], initial_weights * (1 - 0.1 * 2 / batch_size))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_weights_are_independent_of_the_thread_count(large_dataset, solver):
    serial, parallel = (
        MLPClassifier(solver=solver, max_iter=3, random_state=0, n_jobs=count).fit(*large_dataset) for count in (1, 2)
    )
    assert flatten_weights(serial).tobytes() == flatten_weights(parallel).tobytes()


def test_one_outlier_epoch_causes_one_rate_reduction():
    state = WarmStartState(optimizer=None, random_state=None)
    for loss in [0.13, *np.linspace(0.36, 0.19, 30)]:
        if state.update_plateau(loss, 1e-4, "loss") > 2:
            state.reduce_rate(loss)
    assert state.rate_reduction_count == 1


def test_keyboard_interrupt_propagates_and_leaves_a_fitted_model(X):
    def raise_interrupt(epoch):
        if epoch.number == 3:
            raise KeyboardInterrupt

    model = MLPRegressor(callback=raise_interrupt, random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X[:, 0])
    assert_array_equal(model.predict(X), MLPRegressor(max_iter=3, random_state=0).fit(X, X[:, 0]).predict(X))


def test_pickle_size_is_independent_of_the_row_count(large_dataset):
    X, y = large_dataset
    small_size, large_size = (
        len(pickle.dumps(MLPClassifier().partial_fit(X[:count], y[:count], classes=[0, 1, 2])))
        for count in (1000, 3000)
    )
    assert abs(small_size - large_size) < 1000  # Larger counts take more digits; one byte for each row would be 2,000.


def test_default_fit_is_silent(X, targets, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        MLPClassifier(max_iter=5000, random_state=0).fit(X, targets["binary"]).predict(X)
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_one_class_has_one_probability(X):
    model = MLPClassifier(max_iter=1).fit(X, ["only"] * 60)
    assert_array_equal(model.predict_proba(X), np.ones((60, 1)), strict=True)
    assert set(model.predict(X * 100)) == {"only"}


@pytest.mark.parametrize("target_type", ["binary", "multiclass", "multilabel"])
def test_log_probabilities_stay_finite(X, targets, target_type):
    model = MLPClassifier(max_iter=20, random_state=0).fit(X, targets[target_type])
    log_probabilities = model.predict_log_proba(X * 1e5)
    assert np.isfinite(log_probabilities).all() and log_probabilities.min() < -1000
    assert_allclose(np.exp(log_probabilities), model.predict_proba(X * 1e5), atol=1e-15)


def test_poisson_rejects_negative_targets_and_sparse_targets_equal_dense(X):
    with pytest.raises(FlashMLPError, match="negative"):
        MLPRegressor("poisson").fit(X, X[:, 0])
    dense_model, sparse_model = (MLPRegressor(random_state=0).partial_fit(X, y) for y in (X, sparse.csr_array(X)))
    assert_array_equal(flatten_weights(dense_model), flatten_weights(sparse_model))


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_lbfgs_hides_partial_fit(estimator_class):
    assert hasattr(estimator_class(), "partial_fit") and not hasattr(estimator_class(solver="lbfgs"), "partial_fit")


def test_interrupted_early_stopping_restores_the_best_weights(X):
    weights_by_epoch = []

    def raise_interrupt(epoch):
        weights_by_epoch.append(flatten_weights(epoch.network))
        if epoch.number == 3:
            raise KeyboardInterrupt

    scores = iter([0.1, 0.9, 0.5])
    model = MLPRegressor(early_stopping=True, scoring=lambda model, X, y: next(scores), callback=raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X[:, 0])
    assert_array_equal(flatten_weights(model), weights_by_epoch[1])
