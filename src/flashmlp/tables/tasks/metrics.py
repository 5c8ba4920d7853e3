"""Accumulate weighted metrics over any number of batches."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError

type RowMetrics = Callable[[Array, Array], dict[str, Array]]  # From encoded targets and predictions.


def compute_log_loss(true_label_probabilities: Array) -> Array:
    log_losses: Array = -np.log(np.maximum(true_label_probabilities, 1e-15))
    return log_losses


def compute_weighted_sum(sample_weight: Array, values: Array) -> Any:
    # Not a matrix product, whose rounding depends on the thread count.
    return (sample_weight * values.T).sum(axis=-1)


class MetricAccumulator:
    """The mean of each row metric over rows and targets."""

    def __init__(self, compute_row_metrics: RowMetrics) -> None:
        self._compute_row_metrics = compute_row_metrics
        self._total_weight = 0.0
        self._sums: dict[str, Any] = {}  # Over the rows, for each target.

    def add_batch(self, y: Array, predictions: Array, sample_weight: Array | None = None) -> None:
        sample_weight = np.ones(len(y)) if sample_weight is None else sample_weight
        if batch_weight := float(sample_weight.sum()):
            self._total_weight += batch_weight
            self._accumulate(y, predictions, sample_weight, batch_weight)

    def _accumulate(self, y: Array, predictions: Array, sample_weight: Array, batch_weight: float) -> None:
        for name, values in self._compute_row_metrics(y, predictions).items():
            self._sums[name] = self._sums.get(name, 0) + compute_weighted_sum(sample_weight, values)

    def compute_scores(self) -> dict[str, float]:
        if not self._total_weight:
            raise FlashMLPError("There is nothing to score: no row has both a target and a nonzero weight.")
        return {name: float(np.mean(total)) / self._total_weight for name, total in self._sums.items()}
