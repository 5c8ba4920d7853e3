"""A new loss with its own link is one class: no estimator, file format or exporter has to know it."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from exported import assert_close, run_exported
from oracles import assert_gradients, assert_jacobian
from sklearn.metrics import d2_tweedie_score, mean_gamma_deviance

from flashmlp import FlashMLPError, MLPRegressor, Network, TabularRegressor, load
from flashmlp.formulas.losses.base import LOSSES, Loss, TargetScaling, register_loss
from flashmlp.formulas.losses.links import Link
from flashmlp.symbolic import log, softplus

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@dataclass(frozen=True)
class SoftplusGammaLoss(Loss):
    """Half the Gamma deviance. No built-in loss has its link, so no code can special-case it."""

    name = "softplus_gamma"
    link = Link("softplus", softplus, lambda mean: mean + np.log(-np.expm1(-mean)))

    def compute(self, z, y, as_scalar):
        ratio = y / self.link.inverse(z)
        return ratio - log(ratio) - 1

    def check_targets(self, y):
        if y.min() <= 0:
            raise FlashMLPError(f"The loss {self.name} needs positive targets.")

    def fit_target_scaling(self, y):
        return TargetScaling(self, scale=tuple(y.astype(float).mean(axis=0).tolist()))


def create_gamma_data(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(500, 3))
    return x, 3 * np.exp(0.6 * x[:, 0] - 0.4 * np.abs(x[:, 1])) * rng.gamma(50, 1 / 50, len(x))


(X, Y), (X_TEST, Y_TEST) = create_gamma_data(0), create_gamma_data(1)
OPTIONS = {"loss": SoftplusGammaLoss.name, "random_state": 0}
ESTIMATORS = {
    "Network": lambda: Network([16], epochs=40, learning_rate=0.01, **OPTIONS),
    "MLPRegressor": lambda: MLPRegressor(hidden_layer_sizes=(16,), learning_rate_init=0.02, max_iter=100, **OPTIONS),
    "TabularRegressor": lambda: TabularRegressor("fast", hidden=(8,), **OPTIONS),
}


@pytest.fixture(scope="module", autouse=True)
def registered_loss():
    register_loss(SoftplusGammaLoss)
    yield
    del LOSSES[SoftplusGammaLoss.name]


@pytest.fixture(scope="module", params=ESTIMATORS)
def model(request):
    return ESTIMATORS[request.param]().fit(X, Y)


def test_objective_is_half_the_gamma_deviance():
    network = ESTIMATORS["Network"]().set_params(activation="tanh", precision="float64").fit(X, Y)
    assert network.objective(X, Y) == pytest.approx(mean_gamma_deviance(Y, network.predict(X)) / 2, rel=1e-9)
    assert_gradients(network, X, Y)
    assert_jacobian(network, X.copy())


def test_training_explains_the_deviance(model):
    assert d2_tweedie_score(Y_TEST, model.predict(X_TEST), power=2) > 0.9


def test_link_keeps_extrapolated_predictions_positive(model):
    assert (model.predict(3 * X_TEST) > 0).all()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_targets_outside_the_domain_are_rejected(name):
    with pytest.raises(FlashMLPError, match="needs positive targets"):
        ESTIMATORS[name]().fit(X, Y - Y.min())


def test_save_and_pickle_round_trip(model, tmp_path):
    model.save(tmp_path / "model")
    for restored in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(restored.predict(X_TEST), model.predict(X_TEST))


@pytest.mark.parametrize("file_name", ["model.onnx", "model.c"])
def test_export_matches_predict(model, file_name, tmp_path):
    if file_name.endswith(".onnx"):
        pytest.importorskip("onnx")
    model.export(tmp_path / file_name)
    inputs = X_TEST
    if isinstance(model, TabularRegressor):  # Its exports take named columns.
        inputs = {column.name: values for column, values in zip(model.model_.schema.inputs, X_TEST.T, strict=True)}
    assert_close(run_exported(tmp_path / file_name, inputs)["prediction"], model.predict(X_TEST)[:, None])
