"""A full-batch solver is one class and one entry of FULL_BATCH_SOLVERS."""

from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from flashmlp import FlashMLPError, MLPClassifier, MLPRegressor, Network
from flashmlp.training.loop import SolverResult
from flashmlp.training.objective import ConvergenceCriteria, Objective
from flashmlp.training.solvers import FULL_BATCH_SOLVERS

X = np.random.default_rng(0).normal(size=(60, 3))
Y = X @ [1, -2, 0.5] + 3


@dataclass
class GradientDescentSolver:
    objective: Objective
    criteria: ConvergenceCriteria

    def solve(self, observe):
        for _ in range(self.criteria.max_iteration_count):
            loss, gradient = self.objective.evaluate()
            if observe(loss) or abs(gradient.flat).max() < self.criteria.gradient_tolerance:
                return SolverResult(is_unfinished=False, final_loss=loss)
            self.objective.network.parameters.flat[:] -= 0.5 * gradient.flat
        return SolverResult(is_unfinished=True, final_loss=self.objective.evaluate()[0], message="iteration limit")

    def check_finite(self):
        self.objective.check_finite()


@pytest.fixture(autouse=True)
def register_solver(monkeypatch):
    monkeypatch.setitem(FULL_BATCH_SOLVERS, "descent", GradientDescentSolver)


def test_network_runs_a_registered_solver():
    network = Network([], optimizer="descent", epochs=200, random_state=0).fit(X, Y)
    np.testing.assert_allclose(network.predict(X), Y, atol=1e-8)
    assert len(network.set_params(callback=lambda epoch: epoch.number == 3).fit(X, Y).loss_curve_) == 3
    with pytest.raises(FlashMLPError, match="The solver descent chooses its own steps"):
        network.set_params(schedule="cosine").fit(X, Y)


def test_mlp_regressor_runs_a_registered_solver():
    model = MLPRegressor(hidden_layer_sizes=(), solver="descent", alpha=0, tol=1e-9, random_state=0).fit(X, Y)
    np.testing.assert_allclose(model.predict(X), Y, atol=1e-7)
    assert model.n_iter_ < model.max_iter and not hasattr(model, "partial_fit")


def test_mlp_classifier_runs_a_registered_solver():
    model = MLPClassifier((8,), solver="descent", max_iter=50, random_state=0)
    with pytest.warns(ConvergenceWarning, match=r"descent failed to converge in 50 iterations \(iteration limit\)"):
        model.fit(X, X.argmax(axis=1))
    assert model.score(X, X.argmax(axis=1)) > 0.9
