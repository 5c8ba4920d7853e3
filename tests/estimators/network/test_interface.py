"""Network's public interface: setting weights, resuming, labels, scikit-learn's tools and invalid input."""

import pickle

import numpy as np
import pytest
from oracles import copy_weights, create_problem
from sklearn.base import is_classifier, is_regressor
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from flashmlp import Activation, Add, Columns, Dense, FlashMLPError, Network, load, output, unit

X, Y = create_problem()
LABELS = np.array(["ant", "bee", "cat"] * 4)


def create_network(loss="squared_error", **options):
    return Network(**{"layers": [5], "loss": loss, "epochs": 3, "random_state": 0} | options)


def edit_with_set_weights(network):
    network.set_weights({"output.bias": [7, 7]})


def edit_by_name(network):
    network.weights["output.bias"] = [7, 7]


def edit_in_place(network):
    network.weights["output.bias"][...] = 7


@pytest.mark.parametrize("edit", [edit_with_set_weights, edit_by_name, edit_in_place])
@pytest.mark.parametrize("origin", ["built", "fitted", "saved", "pickled"])
def test_fit_starts_from_edited_weights(edit, origin, tmp_path):
    network = create_network().build(3, 2) if origin == "built" else create_network().fit(X, Y)
    edit(network)
    network.save(tmp_path / "model")
    network = {"saved": load(tmp_path / "model"), "pickled": pickle.loads(pickle.dumps(network))}.get(origin, network)
    np.testing.assert_allclose(network.fit(X, Y).weights["output.bias"], 7, atol=0.01)
    np.testing.assert_array_equal(network.fit(X, Y).predict(X), create_network().fit(X, Y).predict(X))


def test_fit_reinitializes_a_loaded_network(tmp_path):
    create_network().fit(X, -Y).save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").fit(X, Y).predict(X), create_network().fit(X, Y).predict(X))


def test_interrupted_fit_keeps_its_weights_and_the_next_fit_reinitializes():
    def raise_interrupt(epoch):
        raise KeyboardInterrupt

    network = create_network(callback=raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        network.fit(X, Y)
    np.testing.assert_array_equal(network.predict(X), create_network(epochs=1).fit(X, Y).predict(X))
    np.testing.assert_array_equal(
        network.set_params(callback=None).fit(X, Y).predict(X), create_network().fit(X, Y).predict(X)
    )


def test_invalid_weights_change_nothing():
    network = create_network().build(3, 2)
    expected = copy_weights(network)
    for invalid_weights in ({"dense1.weight": np.ones((5, 3))}, {"dense9.weight": 1}):
        with pytest.raises(FlashMLPError):
            network.set_weights({"output.bias": [1, 1]} | invalid_weights)
    np.testing.assert_equal(copy_weights(network), expected)


def test_resuming_continues_the_same_run():
    uninterrupted = create_network(dropout=0.2, batch_size=5).fit(X, Y)
    resumed = create_network(dropout=0.2, batch_size=5, warm_start=True)
    resumed = pickle.loads(pickle.dumps(resumed.partial_fit(X, Y))).set_params(epochs=2).fit(X, Y)
    np.testing.assert_array_equal(resumed.weights.flat, uninterrupted.weights.flat)
    assert resumed.loss_curve_ == pytest.approx(uninterrupted.loss_curve_)


def test_resuming_applies_changed_options():
    network = (
        create_network(warm_start=True, learning_rate=0).fit(X, Y).set_params(loss="absolute_error", activation="tanh")
    )
    assert network.fit(X, Y).loss_curve_[-1] == pytest.approx(np.abs(network.predict(X) - Y).sum(axis=1).mean())
    assert network.hidden_features(X).min() < 0
    with pytest.raises(FlashMLPError, match="no longer match"):
        network.set_params(layers=[6]).fit(X, Y)


def test_built_network_takes_dtype_and_feature_names_from_its_first_fit():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "b", "c"], dtype="float32")
    network = create_network(learning_rate=0, warm_start=True).build(3, 2)
    expected = network.predict(X)
    np.testing.assert_allclose(network.fit(frame, Y).predict(frame), expected, atol=1e-6)
    assert network.weights.dtype == np.float32
    assert network.set_params(precision="float64").fit(frame, Y).weights.dtype == np.float64
    with pytest.raises(ValueError, match="feature names"):
        network.predict(frame[["c", "b", "a"]])


@pytest.mark.parametrize(("loss", "classes"), [("softmax", ["cat", "ant", "bee"]), ("sigmoid", ["bee", "ant"])])
def test_partial_fit_accepts_declared_classes(loss, classes):
    network = create_network(loss, learning_rate=0.1).partial_fit(X[:1], ["ant"], classes=classes)
    for _ in range(20):
        network.partial_fit(X[:1], ["bee"])
    assert list(network.classes_) == sorted(classes)
    assert network.predict(X[:1]) == ["bee"]
    with pytest.raises(FlashMLPError, match="dog"):
        network.partial_fit(X[:1], ["dog"])


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        ("softmax", LABELS),
        ("softmax", LABELS.astype(object)),
        ("softmax", np.array([-1, 5, 9] * 4)),
        ("sigmoid", np.where(LABELS == "ant", "yes", "no")),
        ("sigmoid", LABELS == "ant"),
        ("sigmoid", np.where(LABELS == "ant", 1, -1)),
        ("sigmoid", 1 * (Y > 0)),
    ],
)
def test_predicted_labels_keep_their_dtype(loss, y, tmp_path):
    network = Network([30], loss, optimizer="lbfgs", random_state=0).fit(X, y)
    network.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict(X), y, strict=True)
    assert network.score(X, y) == 1


def test_sklearn_meta_estimators_accept_a_network():
    x, y = load_iris(return_X_y=True)  # Sorted by class, so three folds must be stratified.
    model = make_pipeline(StandardScaler(), Network([8], "softmax", learning_rate=0.01, epochs=40, random_state=0))
    assert is_classifier(model)
    assert cross_val_score(model, x, y, cv=3).min() > 0.9
    assert cross_val_score(model, x, y, cv=3, scoring="roc_auc_ovr").min() > 0.9
    regressor = Network([Dense(8, np.tanh)], output("huber"), epochs=50, random_state=0)
    assert is_regressor(regressor)
    assert not hasattr(regressor, "predict_proba")
    search = GridSearchCV(regressor, {"learning_rate": [0, 0.01]}, error_score="raise").fit(x[:, :3], x[:, 3])
    assert search.best_params_ == {"learning_rate": 0.01}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [0]}, "width"),
        ({"layers": [2.5]}, "width"),
        ({"layers": "big"}, "'big' is not a layer"),
        ({"layers": None}, "not a layer"),
        ({"layers": [10**9]}, "Too many"),
        ({"layers": [Dense(3, inputs="later")]}, "not among the earlier"),
        ({"layers": [3, Dense(3, inputs="input")]}, "No layer reads"),
        ({"layers": [4, Add(inputs=["input", "dense1"])]}, "one width"),
        ({"layers": [Dense(3, name="output")]}, "taken"),
        ({"layers": [Columns(2, 9)]}, "outside"),
        ({"activation": "rleu"}, "choose from .*relu"),
        ({"activation": ["relu", "tanh"]}, "2 entries"),
        ({"dropout": 1}, "dropout"),
        ({"loss": "mse"}, "choose from .*squared_error"),
        ({"loss": "poisson"}, "negative"),
        ({"loss": "sigmoid"}, "from 0 to 1"),
        ({"loss": "softmax"}, "one label for each row"),
        ({"init": "xavier"}, "glorot"),
        ({"bias": np.nan}, "bias"),
        ({"optimizer": "newton"}, "lbfgs"),
        ({"optimizer": "lbfgs", "dropout": 0.5}, "can't use dropout"),
        ({"optimizer": "lbfgs", "schedule": "step"}, "own steps"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"schedule": lambda progress: -1}, "schedule"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"clip_norm": 0}, "clip_norm"),
        ({"label_smoothing": 0.1}, "softmax or sigmoid"),
        ({"class_weight": "balanced"}, "one class for each row"),
        ({"patience": 0}, "patience"),
        ({"patience": 1, "validation_fraction": 1}, "validation_fraction"),
        ({"random_state": -1}, "random_state"),
        ({"callback": 3}, "callback"),
        ({"loss": lambda prediction, y: y}, "ignores"),
        ({"precision": "half"}, "float32"),
        ({"device": "abacus"}, "numpy"),
    ],
)
def test_invalid_option_raises_a_one_line_error_and_fits_nothing(options, message):
    network = create_network(**options)
    with pytest.raises(FlashMLPError, match=message) as error_info:
        network.fit(X, Y)
    assert "\n" not in str(error_info.value)
    with pytest.raises(NotFittedError):
        network.predict(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda network: network.fit(X, Y[:5]), "12 rows"),
        (lambda network: network.fit(X, None), "requires y"),
        (lambda network: network.fit(X, Y * np.nan), "NaN"),
        (lambda network: network.fit(X * np.inf, Y), "infinity"),
        (lambda network: network.fit(X, LABELS), "needs numbers"),
        (lambda network: network.fit(X[:0], Y[:0]), "0 sample"),
        (lambda network: network.fit(X, Y, -np.ones(12)), "Negative"),
        (lambda network: network.fit(X, Y, validation=X), "pair"),
        (lambda network: network.fit(X, Y, validation=(X[:, :2], Y)), "features"),
        (lambda network: network.partial_fit(X, Y[:, 0]), "shape"),
        (lambda network: network.build(0), "inputs"),
        (lambda network: network.predict(X[:, :2]), "features"),
        (lambda _: create_network("softmax").build(3), "outputs"),
        (lambda _: create_network().build(2, 2).fit(X, Y), "columns"),
        (lambda _: create_network().build(3, 2).set_weights({"output.bias": [0, np.nan]}).fit(X, Y), "NaN"),
        (lambda network: network.predict_distribution(X), "gaussian or mixture"),
        (lambda network: network.set_params(schedule="cosine").partial_fit(X, Y), "can't follow a schedule"),
        (lambda network: network.set_params(loss="softmax").fit(X, ["a", None] * 6), "missing values"),
        (lambda network: network.set_params(loss="softmax").fit(X, [0, np.nan] * 6), "an integer"),
        (lambda network: network.set_params(loss="softmax").fit(X, ["a"] * 12), "one class"),
        (lambda network: network.set_params(loss="sigmoid").fit(X, LABELS), "use softmax"),
        (lambda _: unit("relu", slope=1), "no setting"),
        (lambda _: unit(unit("relu"), slope=1), "no setting"),
        (lambda _: output("quantile", quantile=1), "quantile"),
        (lambda _: Activation("maxout"), "use Dense"),
    ],
)
def test_invalid_input_leaves_a_fitted_network_unchanged(call, message):
    network = create_network().fit(X, Y)
    expected = network.predict(X)
    with pytest.raises(ValueError, match=message):
        call(network)
    np.testing.assert_array_equal(network.predict(X), expected)


def test_settings_override_those_of_an_existing_component():
    assert unit(unit("leaky_relu", slope=0.2), parametric=True) == unit("leaky_relu", slope=0.2, parametric=True)
    assert output(output("huber"), delta=2) == output("huber", delta=2)


@pytest.mark.parametrize("option", [{"activation": "maxout"}, {"dropout": 0.5}])
def test_option_that_dense_layers_would_ignore_is_rejected(option):
    with pytest.raises(FlashMLPError, match="layers given as widths"):
        create_network(layers=[Dense(5)], **option).fit(X, Y)
    assert create_network(layers=[], **option).fit(X, Y).loss_curve_  # A grid search may include the linear model.


def test_error_for_misshapen_labels_names_the_expected_form():
    with pytest.raises(FlashMLPError, match="argmax"):
        create_network("softmax").fit(X, LABELS[:, None] == np.unique(LABELS))
    with pytest.raises(FlashMLPError, match="classes need softmax"):
        create_network().fit(X, LABELS)


def test_interrupted_fit_with_patience_keeps_the_last_weights():
    def raise_interrupt(epoch):
        if epoch.number == 8:
            raise KeyboardInterrupt

    network = create_network(epochs=20, learning_rate=0.05, patience=20, callback=raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        network.fit(X, Y, validation=(X, -Y))
    assert network.objective(X, -Y) == pytest.approx(network.validation_curve_[-1])
    assert network.validation_curve_[-1] > min(network.validation_curve_)
