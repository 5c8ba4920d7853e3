"""Pickles and copies of the estimators, and of users' subclasses."""

import copy
import io
import math
import pickle
import pickletools

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

import flashmlp
from flashmlp import (
    Activation,
    Dense,
    FlashMLPError,
    LayerNorm,
    MLPClassifier,
    MLPRegressor,
    Network,
    ReadOptions,
    TabularClassifier,
    TabularRegressor,
    load,
    output,
    unit,
)
from flashmlp.errors import ModelFileError
from flashmlp.estimators import persistence

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(60, 3))
Y, LABELS = X[:, 0] * X[:, 1], X.argmax(axis=1)
TABULAR_OPTIONS = {"preset": "fast", "hidden": (4,), "epochs": 1, "read_options": ReadOptions(decimal="comma")}
# Callables of the standard library, because pickle cannot import this module.
CALLABLES = {"schedule": math.cos, "callback": len, "progress": abs}
TRAINING_CALLABLES = {name: CALLABLES[name] for name in ("schedule", "callback")}
ESTIMATORS = [
    Network(
        [3, Dense(4, unit("maxout", pieces=3)), LayerNorm(), Activation(lambda z: z * z)],
        output("huber", delta=2),
        activation=unit(lambda z: z / (1 + abs(z))),
        dropout_schedule="cosine",
        epochs=1,
        **TRAINING_CALLABLES,
    ),
    MLPClassifier(
        (4, 3),
        [unit("elu", alpha=0.5), lambda z: z * z],
        loss=lambda z, y: np.maximum(1 - (2 * y - 1) * z, 0),
        max_iter=1,
        **TRAINING_CALLABLES,
    ),
    MLPRegressor(output(lambda z, y: abs(z - y)), (4,), max_iter=1, early_stopping=True, **TRAINING_CALLABLES),
    TabularClassifier(**TABULAR_OPTIONS, activation=unit("leaky_relu", slope=0.2), progress=CALLABLES["progress"]),
    TabularRegressor(**TABULAR_OPTIONS, loss=lambda z, y: abs(z - y), progress=CALLABLES["progress"]),
]


def fit_estimator(estimator):
    return estimator.fit(X, LABELS if hasattr(estimator, "predict_proba") else Y)


@pytest.fixture(scope="module", params=ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def model(request):
    return fit_estimator(clone(request.param))


def test_pickle_names_only_public_objects(model):
    # Protocol 3 is the last that writes the module and the name in one opcode.
    opcodes = pickletools.genops(pickle.dumps(model, protocol=3))
    names = {argument.replace(" ", ".") for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    public_names = {f"flashmlp.{name}" for name in flashmlp.__all__} | {"flashmlp.symbolic.Formula"}
    assert f"flashmlp.{type(model).__name__}" in names
    assert {name for name in names if name.startswith("flashmlp")} <= public_names


def round_trip_joblib(model):
    joblib.dump(model, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


def round_trip_pickle(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("round_trip", [round_trip_pickle, round_trip_joblib, copy.deepcopy])
def test_round_trip_keeps_predictions_schedules_and_callbacks(model, round_trip):
    restored = round_trip(model)
    assert_array_equal(restored.predict(X), model.predict(X), strict=True)
    names = model.get_params().keys() & {*CALLABLES, "dropout_schedule", "read_options", "layers"}
    assert {name: getattr(restored, name) for name in names} == {name: getattr(model, name) for name in names}


def test_pickle_with_a_newer_format_version_is_rejected(model, monkeypatch):
    monkeypatch.setattr(persistence, "FORMAT_VERSION", 2)
    with pytest.raises(ModelFileError, match="The pickle has format version 2, and this flashmlp reads up to 1"):
        round_trip_pickle(model)


def test_shallow_copy_shares_attributes_and_runs_no_pickle_hook(model, monkeypatch):
    for hook in "__getstate__", "__setstate__":
        monkeypatch.setattr(type(model), hook, lambda *arguments: pytest.fail("copy.copy ran a pickle hook"))
    duplicate = copy.copy(model)
    assert type(duplicate) is type(model) and vars(duplicate) is not vars(model)
    assert vars(duplicate).keys() == vars(model).keys()
    assert all(value is vars(model)[name] for name, value in vars(duplicate).items())


def test_mro_has_at_most_three_flashmlp_classes(model):
    assert 1 <= sum(base.__module__.partition(".")[0] == "flashmlp" for base in type(model).__mro__) <= 3


def test_subclass_may_have_the_name_of_another_estimator(tmp_path):
    subclass = type("Network", (MLPClassifier,), {})
    model = subclass((4,), loss="sigmoid", max_iter=1).fit(X, LABELS)
    model.save(tmp_path / "model")
    loaded, duplicate = load(tmp_path / "model"), copy.deepcopy(model)
    assert (type(loaded), type(duplicate)) == (MLPClassifier, subclass)
    for restored in loaded, duplicate:
        assert_array_equal(restored.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("class_name", ["Dense", "CustomDense"])
def test_layer_subclass_is_kept_in_the_pickle_state_and_rejected_by_save(class_name, tmp_path):
    subclass = type(class_name, (Dense,), {})
    network = Network([subclass(3)], epochs=1, warm_start=True).fit(X, Y)
    duplicate = copy.deepcopy(network)
    assert type(duplicate.layers[0]) is subclass
    assert_array_equal(duplicate.fit(X, Y).predict(X), network.fit(X, Y).predict(X))
    with pytest.raises(FlashMLPError, match=f"user-defined layer class {class_name}"):
        network.save(tmp_path / "model")
