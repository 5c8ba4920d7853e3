"""Losses whose predictions are probabilities."""

from dataclasses import dataclass

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.formulas.losses.base import Loss, ScalarFactory, TargetScaling, register_loss
from flashmlp.formulas.losses.links import CLIPPED, LOGIT, MULTINOMIAL_LOGIT
from flashmlp.formulas.losses.regression import compute_half_squared_error
from flashmlp.symbolic import Value, log, log_softmax, maximum, sigmoid, softmax, softplus

FLOAT32_RESOLUTION = 1e-7  # The distance from 1 below which a float32 probability carries no information.
LOG_LOSS_EPSILON = 1e-9


@dataclass(frozen=True)
class BinaryLoss(Loss):
    """Each output is the probability of its own target, which is in [0, 1]."""

    link = LOGIT
    predicts_probabilities = True

    def check_targets(self, y: Array) -> None:
        if not 0 <= y.min() <= y.max() <= 1:
            raise FlashMLPError(f"The loss {self.name} needs targets from 0 to 1; for several classes use softmax.")

    def fit_target_scaling(self, y: Array) -> TargetScaling:
        return TargetScaling(self)

    def compute_prediction_losses(self, predictions: Array, y: Array, scale: tuple[float, ...]) -> Array:
        log_losses: Array = -np.log(np.where(y > 0.5, predictions, 1 - predictions) + LOG_LOSS_EPSILON)
        return log_losses

    def calibrate(self, blend: Value, inverse_temperature: float, uniform_smoothing: float) -> Value:
        odds = maximum(blend, FLOAT32_RESOLUTION) / maximum(1 - blend, FLOAT32_RESOLUTION)
        return sigmoid(inverse_temperature * log(odds)) * (1 - uniform_smoothing) + uniform_smoothing / 2


@register_loss
@dataclass(frozen=True)
class SigmoidCrossEntropy(BinaryLoss):
    """softplus((1 - 2y) z), in a form that also holds for a y between 0 and 1."""

    name = "sigmoid"
    predicts_labels = True

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        return y * softplus(-z) + (1 - y) * softplus(z)

    def compute_entropy(self, probabilities: Array) -> float:
        return float(-probabilities @ np.log(probabilities) - (1 - probabilities) @ np.log(1 - probabilities))

    def compute_low_precision_threshold(self, y: Array) -> float:
        return 0.0


@register_loss
@dataclass(frozen=True)
class SoftmaxCrossEntropy(Loss):
    name = "softmax"
    link = MULTINOMIAL_LOGIT
    predicts_probabilities = True
    predicts_labels = True
    takes_class_indices = True

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        return -(y * log_softmax(z))

    def compute_entropy(self, probabilities: Array) -> float:
        return float(-probabilities @ np.log(probabilities))

    def fit_target_scaling(self, y: Array) -> TargetScaling:
        return TargetScaling(self)

    def compute_prediction_losses(self, predictions: Array, y: Array, scale: tuple[float, ...]) -> Array:
        log_losses: Array = -np.log(np.take_along_axis(predictions, y.astype(int), axis=1) + LOG_LOSS_EPSILON)
        return log_losses

    def calibrate(self, blend: Value, inverse_temperature: float, uniform_smoothing: float) -> Value:
        scaled = softmax(inverse_temperature * log(maximum(blend, 1e-30)))
        return scaled * (1 - uniform_smoothing) + uniform_smoothing / blend.width

    def compute_low_precision_threshold(self, y: Array) -> float:
        return 0.0


@register_loss
@dataclass(frozen=True)
class SigmoidSquaredError(BinaryLoss):
    name = "sigmoid_squared_error"

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        return compute_half_squared_error(self.link.inverse(z), y)


@register_loss
@dataclass(frozen=True)
class ClippedSquaredError(BinaryLoss):
    name = "clipped_linear"
    link = CLIPPED

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        return compute_half_squared_error(self.link.inverse(z), y)
