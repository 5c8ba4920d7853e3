"""Calibrate probabilities by temperature scaling on out-of-fold predictions."""

import math
from dataclasses import replace

import numpy as np

from flashmlp.array_types import Array
from flashmlp.ensembles.evaluation import LossEvaluator
from flashmlp.formulas.losses import Loss
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.symbolic import Formula, create_leaf
from flashmlp.symbolic.array_primitives import NUMPY_PRIMITIVES

BLOCK_CELL_COUNT = 16_000


def calibrate_ensemble(ensemble: Ensemble, predictions: Array, evaluator: LossEvaluator) -> tuple[Ensemble, Array]:
    """Return the calibrated ensemble, and its out-of-fold `predictions` after the same calibration."""
    inverse_temperature, uniform_smoothing = fit_calibration(evaluator, predictions)
    return (
        replace(ensemble, inverse_temperature=inverse_temperature, uniform_smoothing=uniform_smoothing),
        apply_calibration(evaluator.loss, predictions, inverse_temperature, uniform_smoothing),
    )


def fit_calibration(evaluator: LossEvaluator, predictions: Array) -> tuple[float, float]:
    """Return the inverse temperature with the lowest log loss, and a uniform smoothing of half a pseudocount."""
    if not evaluator.loss.predicts_probabilities:
        return 1.0, 0.0
    from scipy.optimize import minimize_scalar

    uniform_smoothing = 0.5 / (len(predictions) + 1)
    evaluator, (predictions,) = evaluator.subsample([predictions])

    def compute_penalized_loss(log_inverse_temperature: float) -> float:
        calibrated = apply_calibration(
            evaluator.loss, predictions, math.exp(log_inverse_temperature), uniform_smoothing
        )
        # The penalty keeps the temperature near 1 when a few rows happen to be separable.
        return evaluator.compute_loss(calibrated) + uniform_smoothing * log_inverse_temperature**2

    result = minimize_scalar(compute_penalized_loss, bounds=(-2.5, 2), options={"xatol": 0.02})
    return math.exp(result.x), uniform_smoothing


def apply_calibration(
    loss: Loss, predictions: Array, inverse_temperature: float, uniform_smoothing: float = 0
) -> Array:
    value = loss.calibrate(create_leaf("blend", predictions.shape[1]), inverse_temperature, uniform_smoothing)
    formula = Formula.from_values([value], ["blend"])
    # In blocks, so that the formula's intermediate arrays stay in the cache.
    blocks = np.array_split(predictions, 1 + predictions.size // BLOCK_CELL_COUNT)
    return np.concatenate([formula.evaluate(NUMPY_PRIMITIVES, [block])[0] for block in blocks])
