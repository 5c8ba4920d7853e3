"""Predict one or more numbers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.formulas.losses import Loss
from flashmlp.tables.table import Table
from flashmlp.tables.tasks.base import Task
from flashmlp.tables.tasks.decisions import Identity
from flashmlp.tables.tasks.metrics import MetricAccumulator, compute_weighted_sum


@dataclass(frozen=True)
class Regression(Task):
    """The encoded target is a float64 matrix, with NaN where a value is missing."""

    name = "regress"
    headline_metric = "r2"
    predicts_probabilities = False
    description_template = "regress on {targets}, with the loss {loss}"
    plot_names = ("residuals", "coverage")

    @property
    def decision(self) -> Identity:
        return Identity()

    def create_metric_accumulator(self, loss: Loss) -> MetricAccumulator:
        return _RegressionMetricAccumulator(partial(_compute_row_metrics, loss))

    def _encode_columns(self, table: Table) -> Array:
        columns = [self._parse_numbers(table, name) for name in self.names]
        for name, values in zip(self.names, columns, strict=True):
            table.reject_cells(name, np.abs(values) > 1e100, "a target must be finite, and at most 1e100")
        return np.stack(columns, axis=1)


def _compute_row_metrics(loss: Loss, y: Array, predictions: Array) -> dict[str, Array]:
    residuals = y - predictions
    return loss.compute_row_metrics(y, predictions) | {"rmse": residuals**2, "mae": np.abs(residuals)}


class _RegressionMetricAccumulator(MetricAccumulator):
    """Also tracks each target's variance, for R^2."""

    _mean: Any = 0.0
    _sum_squared_deviations: Any = 0.0

    def _accumulate(self, y: Array, predictions: Array, sample_weight: Array, batch_weight: float) -> None:
        super()._accumulate(y, predictions, sample_weight, batch_weight)
        # Chan's parallel update keeps its precision when the mean is far larger than the deviations.
        batch_mean = y[0] + compute_weighted_sum(sample_weight, y - y[0]) / batch_weight
        mean_shift, fraction = batch_mean - self._mean, batch_weight / self._total_weight
        within_batch = compute_weighted_sum(sample_weight, (y - batch_mean) ** 2)
        self._sum_squared_deviations += within_batch + batch_weight * (1 - fraction) * mean_shift**2
        self._mean += mean_shift * fraction

    def compute_scores(self) -> dict[str, float]:
        scores = super().compute_scores()
        squared_errors, has_variance = self._sums["rmse"], self._sum_squared_deviations > 0
        unexplained = squared_errors / np.where(has_variance, self._sum_squared_deviations, 1)
        r2 = np.where(has_variance, 1 - unexplained, squared_errors == 0)
        return scores | {"rmse": scores["rmse"] ** 0.5, "r2": float(r2.mean())}
