"""Candidate selection, blending and calibration."""

import numpy as np
import pytest
from scipy.special import expit, logit

from flashmlp import TabularClassifier, TabularRegressor, load, output
from flashmlp.ensembles.calibration import fit_calibration
from flashmlp.ensembles.evaluation import LossEvaluator, select_blend_weights
from flashmlp.ensembles.folds import create_folds


@pytest.mark.parametrize("noise_std", [0, 0.1])
def test_linear_function_extrapolates(noise_std):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (1000, 2))
    model = TabularRegressor("fast", random_state=0).fit(x, 3 * x[:, 0] + x[:, 1] + noise_std * rng.normal(size=1000))
    assert model.predict([[2, 0.5], [-1, 0.5]]) == pytest.approx([6.5, -2.5], abs=0.15)


def test_nonlinear_function_is_not_clamped_to_the_training_range():
    x = np.random.default_rng(0).uniform(0, 1, (1000, 1))
    assert TabularRegressor("fast", random_state=0).fit(x, x[:, 0] ** 2).predict([[1.3]])[0] > 1.2


def test_blend_weights_are_equal_for_independent_errors_and_zero_for_a_biased_candidate():
    rng = np.random.default_rng(0)
    evaluator = LossEvaluator(output("squared_error"), (1.0,), np.zeros((4000, 1)), None)
    predictions = [rng.normal(size=(4000, 1)), rng.normal(size=(4000, 1)), np.full((4000, 1), 5.0)]
    assert select_blend_weights(evaluator, predictions, 3).tolist() == [0.5, 0.5, 0]
    assert np.count_nonzero(select_blend_weights(evaluator, predictions, 1)) == 1


def test_calibration_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    probability = rng.uniform(0.02, 0.98, (20_000, 1))
    evaluator = LossEvaluator(output("sigmoid"), (1.0,), 1.0 * (rng.random(probability.shape) < probability), None)
    assert fit_calibration(evaluator, expit(3 * logit(probability)))[0] == pytest.approx(1 / 3, rel=0.05)


def test_probabilities_are_close_to_the_true_ones():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 3))
    probability = expit(2 * np.sin(2 * x[:, 0]) + x[:, 1])
    model = TabularClassifier("fast", random_state=0).fit(x[:4000], rng.random(4000) < probability[:4000])
    assert np.abs(model.predict_proba(x[4000:])[:, 1] - probability[4000:]).mean() < 0.05  # 0.03 to 0.04, by seed.


@pytest.mark.parametrize("loss", [output("huber", delta=100), lambda z, y: np.where(y > z, 9, 1) * abs(y - z)])
def test_scale_dependent_loss_uses_the_units_of_the_target(loss):
    """With a constant input, the prediction is the constant that minimizes the loss."""
    y = np.random.default_rng(0).lognormal(6, 1, 3000)
    grid = np.linspace(100, 3000, 300)[:, None]
    residuals = np.abs(y - grid)
    losses = loss(grid, y) if callable(loss) else np.where(residuals < 100, residuals**2 / 2, 100 * (residuals - 50))
    model = TabularRegressor("fast", loss=loss, random_state=0).fit(np.ones((3000, 1)), y)
    assert model.predict([[1]])[0] == pytest.approx(grid[losses.mean(axis=1).argmin(), 0], rel=0.12)


def test_model_stores_the_requested_loss_not_that_of_its_members(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 2))
    for loss in (output("squared_error"), output("huber", delta=50)):
        TabularRegressor("fast", loss=loss, random_state=0).fit(x, 100 * np.exp(x.sum(axis=1))).save(tmp_path / "model")
        assert load(tmp_path / "model").model_.loss == loss


def test_subsampled_folds_keep_their_training_rows():
    folds = create_folds(np.random.default_rng(0), 4, np.zeros(1000), None, None)
    subsampled = folds.subsample_validation(100)
    assert (
        subsampled.training_indices is folds.training_indices
        and [len(indices) for indices in subsampled.validation_indices] == [25] * 4
    )
    assert subsampled.scored_indices.tolist() == sorted(np.concatenate(subsampled.validation_indices))
    assert folds.subsample_validation(1000).scored_indices.tolist() == folds.scored_indices.tolist()


def test_score_rejects_labels_that_match_no_class():
    x = np.arange(40.0)[:, None]
    model = TabularClassifier("fast", epochs=1).fit(x, np.where(x[:, 0] > 20, "yes", "no"))
    with pytest.raises(ValueError, match="none of the model's classes"):
        model.score(x, (x[:, 0] > 20).astype(int))
