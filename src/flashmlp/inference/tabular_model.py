"""A fitted model of a table: its schema, task and ensemble, and the statistics of its fit."""

from dataclasses import dataclass, field

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.formulas.losses import Loss
from flashmlp.inference.conformal import Intervals
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.tables import Schema, Table
from flashmlp.tables.tasks import Task

type LossCurves = dict[str, list[float]]  # "epoch", and the "training" and "validation" loss at each.


@dataclass(frozen=True)
class TrainingSummary:
    """Statistics of a fit, without any training row. `skipped`, `scores`, `guessing` and `leaks` are public."""

    row_count: int
    skipped: int  # The number of rows without a target.
    baseline_prediction: list[float]  # The best constant: the mean, a quantile or the class frequencies.
    scores: dict[str, float]  # Out of fold.
    guessing: dict[str, float]  # The scores of `baseline_prediction`.
    loss_curves: list[LossCurves]  # One for each member.
    leaks: dict[str, str]  # A message for each column that leaks the target.
    background_row: list[float] = field(default_factory=list)  # Encoded; contributions are relative to it.
    sketch: list[int] = field(default_factory=list)  # Of the training rows, to recognize them later.


@dataclass(frozen=True, eq=False)
class TabularModel:
    schema: Schema
    task: Task
    ensemble: Ensemble
    loss: Loss  # In the target's own units. A member's loss is for standardized targets.
    record: TrainingSummary
    intervals: Intervals | None = None  # Only a regression has them.

    def predict(self, table: Table, thread_count: int = 1) -> Array:
        """Return a column for each of `task.output_names`."""
        return self.predict_encoded(self.schema.encode(table), thread_count)

    def predict_encoded(self, x: Array, thread_count: int = 1) -> Array:
        return self.task.expand_outputs(self.ensemble.predict(x, thread_count))

    def predict_interval(
        self, x: Array, predictions: Array, coverage: float, thread_count: int = 1
    ) -> tuple[Array, Array]:
        """Return the lower and upper bounds around `predictions`, which is `predict_encoded(x)`."""
        if self.intervals is None:
            raise FlashMLPError("Intervals are for a regression; this model predicts classes, with probabilities.")
        return self.intervals.compute_bounds(x, predictions, coverage, thread_count)

    def compute_scores(self, y: Array, predictions: Array | None = None) -> dict[str, float]:
        """Score `predictions`, by default the baseline's, against the encoded targets `y`."""
        if predictions is None:
            predictions = np.tile(self.record.baseline_prediction, (len(y), 1))
        return self.task.compute_scores(y, predictions, self.loss)
