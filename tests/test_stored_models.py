"""Model files and pickles of each release still load, with the same predictions. Never regenerate one."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from flashmlp import Dense, ReadOptions, load, output, unit

STORED_DIRECTORY = Path(__file__).parent / "stored"
MODEL_FILES = sorted(STORED_DIRECTORY.glob("*.flashmlp"))
PICKLES = sorted(path for path in STORED_DIRECTORY.glob("*.pickle") if path.with_suffix(".json").exists())
TRAINING_STATES = STORED_DIRECTORY / "v1-training-states.pickle"

# The pipeline's scaler was pickled by one release of scikit-learn.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def load_stored(path):
    return load(path) if path.suffix == ".flashmlp" else pickle.loads(path.read_bytes())


def read_expected(path):
    return json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))


def assert_expected_predictions(model, expected):
    for method in expected.keys() & {"predict", "predict_proba", "predict_interval"}:
        actual = getattr(model, method)(expected["rows"])
        if np.asarray(expected[method]).dtype.kind == "U":
            assert actual.tolist() == expected[method]
        else:
            actual = actual.toarray() if hasattr(actual, "toarray") else actual
            np.testing.assert_allclose(actual, expected[method], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("path", MODEL_FILES + PICKLES, ids=lambda path: path.name)
def test_stored_model_keeps_its_predictions_through_load_save_and_pickle(path, tmp_path):
    model, expected = load_stored(path), read_expected(path)
    assert_expected_predictions(model, expected)
    assert_expected_predictions(pickle.loads(pickle.dumps(model)), expected)
    if hasattr(model, "save"):
        model.save(tmp_path / "copy.flashmlp")
        assert_expected_predictions(load(tmp_path / "copy.flashmlp"), expected)


@pytest.mark.parametrize("path", [path for path in PICKLES if "partial-fit" in path.name], ids=lambda path: path.name)
def test_partial_fit_continues_from_a_stored_pickle(path):
    expected = read_expected(path)
    batch = expected["partial_fit"]
    model = load_stored(path).partial_fit(np.array(batch["X"]), np.array(batch["y"]))
    actual = getattr(model, "predict_proba", model.predict)(expected["rows"])
    np.testing.assert_allclose(actual, batch["outputs"], rtol=1e-7)


def test_unfitted_estimators_keep_their_arguments():
    network, classifier, regressor, tabular_classifier, tabular_regressor = load_stored(
        STORED_DIRECTORY / "v1-unfitted.pickle"
    )
    assert (network.layers, network.loss) == ([Dense(3, unit("elu", alpha=0.5))], output("quantile", quantile=0.9))
    assert (classifier.hidden_layer_sizes, regressor.alpha, tabular_regressor.quantile) == ((7,), 0.5, 0.3)
    assert tabular_classifier.read_options == ReadOptions(decimal="comma")


@pytest.mark.parametrize("paths", [MODEL_FILES, PICKLES], ids=["files", "pickles"])
def test_every_estimator_has_a_stored_model(paths):
    class_names = {type(load_stored(path)).__name__ for path in paths}
    assert class_names >= {"Network", "MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"}


def test_activations_and_losses_outside_an_estimator_are_migrated():
    assert load_stored(TRAINING_STATES)["grid"] == {
        "activation": [unit("elu", alpha=0.5), unit("maxout", pieces=3), unit(lambda z: z * z)],
        "loss": [output("huber", delta=2), output(lambda z, y: (z - y) ** 2)],
    }


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_every_stored_training_state_predicts_and_resumes_as_in_its_release(subtests):
    """Each schedule and optimizer, and models that were interrupted, loaded or edited before they were pickled."""
    stored = load_stored(TRAINING_STATES)
    X, y = np.array(stored["X"]), np.array(stored["y"])
    assert {"schedule-warmup_cosine", "optimizer-rmsprop", "mlp-interrupted"} < stored["states"].keys()
    for name, (model, expected, expected_after_fit) in stored["states"].items():
        with subtests.test(name):
            np.testing.assert_allclose(model.predict(X[:4]), expected, rtol=1e-7)
            np.testing.assert_allclose(model.fit(X, y).predict(X[:4]), expected_after_fit, rtol=1e-7)
