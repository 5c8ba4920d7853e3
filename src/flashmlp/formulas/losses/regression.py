"""Losses whose prediction is one number for each target."""

from dataclasses import dataclass

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError, check_number
from flashmlp.formulas.losses.base import Loss, ScalarFactory, TargetScaling, register_loss
from flashmlp.formulas.losses.links import LOG
from flashmlp.symbolic import Value, log, maximum, minimum, where


def compute_half_squared_error(prediction: Value, y: Value) -> Value:
    return 0.5 * (prediction - y) ** 2


def _compute_quantile(y: Array, quantile: float, sample_weight: Array | None) -> Array:
    values: Array = np.quantile(y, quantile, axis=0, method="inverted_cdf", weights=sample_weight)
    return values


@register_loss
@dataclass(frozen=True)
class SquaredError(Loss):
    """The Gaussian likelihood with a fixed variance. It learns the mean."""

    name = "squared_error"

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        return compute_half_squared_error(z, y)

    def compute_low_precision_threshold(self, y: Array) -> float:
        # Rounding adds about 0.3% of noise to a prediction, which matters once the error approaches it.
        return 2e-3 * float(np.square(y, dtype=float).sum(axis=1).mean()) / 2


@register_loss
@dataclass(frozen=True)
class AbsoluteError(Loss):
    """It learns the median."""

    name = "absolute_error"

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        return abs(z - y)

    def compute_baseline(self, y: Array, sample_weight: Array | None) -> Array:
        return _compute_quantile(y, 0.5, sample_weight)


@register_loss
@dataclass(frozen=True)
class QuantileLoss(Loss):
    """The pinball loss."""

    name = "quantile"
    quantile: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantile", check_number("quantile", self.quantile, 0, 1, exclude_minimum=True))

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        quantile = as_scalar(self.quantile)
        return where(y > z, quantile, quantile - 1) * (y - z)

    def compute_baseline(self, y: Array, sample_weight: Array | None) -> Array:
        return _compute_quantile(y, self.quantile, sample_weight)

    def compute_row_metrics(self, y: Array, predictions: Array) -> dict[str, Array]:
        residuals = y - predictions
        return {"quantile_loss": (self.quantile - (residuals < 0)) * residuals, "share_below": residuals <= 0}


@register_loss
@dataclass(frozen=True)
class HuberLoss(Loss):
    """Quadratic within `delta` of the target, and linear beyond it."""

    name = "huber"
    is_scale_invariant = False
    delta: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", check_number("delta", self.delta, exclude_minimum=True))

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        error = abs(z - y)
        clipped_error = minimum(error, as_scalar(self.delta))
        return clipped_error * (error - 0.5 * clipped_error)

    def rescale(self, center: float, scale: float) -> Loss:
        return HuberLoss(self.delta / scale)


@register_loss
@dataclass(frozen=True)
class PoissonLoss(Loss):
    """Half the Poisson deviance."""

    name = "poisson"
    link = LOG

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        return self.link.inverse(z) - y * z + y * (log(maximum(y, 1e-30)) - 1)

    def clip_targets(self, y: Array) -> Array:
        return y.clip(0)

    def check_targets(self, y: Array) -> None:
        if y.min() < 0:
            raise FlashMLPError(f"The loss {self.name} is for counts, but y has negative values.")

    def fit_target_scaling(self, y: Array) -> TargetScaling:
        mean = y.astype(float).mean(axis=0)
        return TargetScaling(self, scale=tuple(np.where(mean > 0, mean, 1).tolist()))
