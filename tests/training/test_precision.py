"""The default precision uses 16-bit matmuls only while they do not increase the error."""

import numpy as np
import pytest

from flashmlp import MLPClassifier, MLPRegressor
from flashmlp.backends import get_backend

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
RNG = np.random.default_rng(0)
X, X_TEST = RNG.uniform(0, 2, (2, 30_000, 30))
OPTIONS = {"max_iter": 100, "tol": 0, "schedule": "cosine", "learning_rate_init": 0.01, "random_state": 0}


@pytest.fixture(autouse=True)
def enable_16bit_format(monkeypatch):
    """A format that the processor lacks runs as float32, but the rules that select it still apply."""
    matmul_format = "bfloat16" if get_backend("cpu").machine.has_bf16 else "int16"
    monkeypatch.setattr(type(get_backend("cpu")), "fastest_matmul_format", matmul_format)


def uses_low_precision(model):
    return model._warm_start_state.optimizer.uses_low_precision


def compute_steep_sigmoid(X):
    return np.tanh(50 * (X[:, 0] - X[:, 1]))


def test_transition_narrower_than_bfloat16_resolution_is_learned_as_in_float32():
    auto_model, float32_model = (
        MLPRegressor(precision=precision, **OPTIONS).fit(X, compute_steep_sigmoid(X))
        for precision in ("auto", "float32")
    )
    assert not uses_low_precision(auto_model)
    assert np.std(auto_model.predict(X_TEST) - compute_steep_sigmoid(X_TEST)) < 1.1 * np.std(
        float32_model.predict(X_TEST) - compute_steep_sigmoid(X_TEST)
    )


@pytest.mark.parametrize("is_weighted", [False, True])
def test_noisy_targets_keep_16_bits(is_weighted):
    y, sample_weight = X[:, 0] * X[:, 1] + np.sin(1000 * X[:, 2]), X[:, 3] > 1 if is_weighted else None
    assert uses_low_precision(MLPRegressor(max_iter=20, tol=0, random_state=0).fit(X, y, sample_weight))
    assert uses_low_precision(MLPClassifier(max_iter=20, tol=0, random_state=0).fit(X, y > 1, sample_weight))


def test_explicit_bfloat16_never_falls_back():
    assert uses_low_precision(MLPRegressor(precision="bfloat16", **OPTIONS).fit(X, compute_steep_sigmoid(X)))


def test_noise_free_regression_falls_back_to_float32():
    model = MLPRegressor(max_iter=5, learning_rate_init=0.01, random_state=0).fit(X, X.sum(axis=1))
    assert not uses_low_precision(model)


@pytest.mark.parametrize("column", [2019 + X[:, 0], 1000 * X[:, 0]])
def test_unscaled_inputs_never_use_16_bits(column):
    assert not uses_low_precision(MLPClassifier(max_iter=1).fit(np.c_[column, X], X[:, 0] > 1))
