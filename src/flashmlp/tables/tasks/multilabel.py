"""Predict several binary labels for each row."""

from dataclasses import dataclass

import numpy as np

from flashmlp.array_types import Array
from flashmlp.formulas.losses import Loss, SigmoidCrossEntropy
from flashmlp.tables.table import Table
from flashmlp.tables.tasks.base import Task
from flashmlp.tables.tasks.decisions import Threshold
from flashmlp.tables.tasks.metrics import MetricAccumulator, compute_log_loss


@dataclass(frozen=True)
class MultilabelClassification(Task):
    """The encoded target is a float64 matrix of 0 and 1, with NaN where a label is missing."""

    name = "multilabel"
    headline_metric = "accuracy"
    predicts_probabilities = True
    description_template = "classify each of {targets} as 0 or 1"
    plot_names = ("calibration",)

    @property
    def decision(self) -> Threshold:
        return Threshold()

    def create_metric_accumulator(self, loss: Loss) -> MetricAccumulator:
        return MetricAccumulator(self._compute_row_metrics)

    def _compute_row_metrics(self, y: Array, predictions: Array) -> dict[str, Array]:
        is_correct = self.decision.apply(predictions) == y
        log_losses = compute_log_loss(np.where(y == 1, predictions, 1 - predictions))
        return {"accuracy": is_correct.all(axis=1), "label_accuracy": is_correct, "log_loss": log_losses}

    def _encode_columns(self, table: Table) -> Array:
        columns = [self._parse_numbers(table, name) for name in self.names]
        for name, values in zip(self.names, columns, strict=True):
            invalid_mask = (values != 0) & (values != 1) & ~np.isnan(values)
            table.reject_cells(name, invalid_mask, "several columns of labels must each hold 0 or 1")
        return np.stack(columns, axis=1)

    def select_loss(self, regression_loss: Loss) -> Loss:
        return SigmoidCrossEntropy()
