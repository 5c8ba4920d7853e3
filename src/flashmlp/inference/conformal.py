"""Normalized conformal intervals: a prediction, plus and minus its residual scale times a quantile."""

import math
from dataclasses import dataclass

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError, check_number
from flashmlp.inference.fitted_ensemble import Ensemble

QUANTILE_COUNT = 256


def compute_quantile_ranks(row_count: int) -> Array:
    """Return the ranks, from 1 to `row_count`, of the stored quantiles. They are densest at the largest errors."""
    return row_count + 1 - np.geomspace(row_count, 1, QUANTILE_COUNT)


def build_residual_model_inputs(x: Array, standardized_predictions: Array) -> Array:
    return np.hstack([standardized_predictions.clip(-1e6, 1e6), x], dtype=np.float32)


def clip_residual_scales(residual_scales: Array) -> Array:
    """The scales are multiples of the mean absolute error. No row's error is assumed to be zero or unbounded."""
    return residual_scales.clip(0.02, 50)


@dataclass(frozen=True, eq=False)
class Intervals:
    """half width = quantile * residual scale ^ exponent, for each output."""

    residual_scale_model: Ensemble | None  # None if every exponent is 0.
    prediction_center: Array
    prediction_scale: Array
    exponent: Array  # From 0, a constant width, to 1.
    is_non_negative: Array  # 1 for an output without negative training targets, whose intervals stop at 0.
    quantiles: Array  # (QUANTILE_COUNT, outputs): of absolute error / residual scale ^ exponent.
    calibration_row_count: int

    def compute_bounds(
        self, x: Array, predictions: Array, coverage: float, thread_count: int = 1
    ) -> tuple[Array, Array]:
        row_count = self.calibration_row_count
        # The finite-sample correction counts the new row among the calibration rows.
        rank = math.ceil((row_count + 1) * check_number("coverage", coverage, 0, 1, exclude_minimum=True) - 1e-9)
        if rank > row_count:
            max_coverage = math.floor(1e6 * row_count / (row_count + 1)) / 1e6
            raise FlashMLPError(
                f"{row_count:,} validation rows support a coverage of at most {max_coverage:g}, not {coverage:g}."
            )
        ranks = compute_quantile_ranks(row_count)
        half_width = np.array([np.interp(rank, ranks, column) for column in self.quantiles.T])
        if self.residual_scale_model:
            inputs = build_residual_model_inputs(x, (predictions - self.prediction_center) / self.prediction_scale)
            residual_scales = clip_residual_scales(self.residual_scale_model.predict(inputs, thread_count))
            half_width = half_width * residual_scales**self.exponent
        min_bound = np.where(self.is_non_negative, np.minimum(predictions, 0), -np.inf)
        return np.maximum(predictions - half_width, min_bound), predictions + half_width
