"""The interface of a task. The defaults suit a matrix of numeric targets, with one output for each column."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from flashmlp.array_types import Array
from flashmlp.formulas.losses import Loss
from flashmlp.tables.parsing import parse_numeric_column, require_parsed_values
from flashmlp.tables.table import DECIMALS, Table
from flashmlp.tables.tasks.decisions import Decision
from flashmlp.tables.tasks.metrics import MetricAccumulator

type Label = str | int | float | bool


@dataclass(frozen=True)
class Task(ABC):
    """What a model predicts. `y` is always a result of `encode`, and `predictions` one of `expand_outputs`."""

    name: ClassVar[str]  # Model files store it, so a released name never changes.
    headline_metric: ClassVar[str]  # The one that scikit-learn's `score` returns.
    predicts_probabilities: ClassVar[bool]
    reads_targets_verbatim: ClassVar[bool] = False  # Whether a target cell such as 007 must stay text.
    description_template: ClassVar[str]  # For `str.format`, with `targets`, `classes`, `class_count` and `loss`.
    plot_names: ClassVar[tuple[str, ...]]  # The functions of `flashmlp.explain.plots` that show the quality of a fit.

    names: tuple[str, ...]  # Of the target columns.
    classes: tuple[Label, ...] = ()  # As typed, in the order of the prediction's columns.
    decimal: str | None = None  # The decimal separator of the targets in training.

    @property
    @abstractmethod
    def decision(self) -> Decision:
        """The operation that decodes predictions."""

    @abstractmethod
    def create_metric_accumulator(self, loss: Loss) -> MetricAccumulator: ...

    @abstractmethod
    def _encode_columns(self, table: Table) -> Array: ...

    @property
    def output_count(self) -> int:
        """The width of a network's prediction."""
        return len(self.names)

    @property
    def output_names(self) -> tuple[Label, ...]:
        """One for each column of `expand_outputs`."""
        return self.names

    @property
    def is_constant(self) -> bool:
        """Whether the prediction is known without any network."""
        return False

    @property
    def is_plausibly_regression(self) -> bool:
        """Whether an inferred task may be a misreading of numeric targets."""
        return False

    def encode(self, table: Table) -> Array:
        """Encode the target columns of `table`. If it has only those, they may have other names."""
        if len(table.names) == len(self.names) and not all(name in table for name in self.names):
            table = replace(table, names=self.names)
        return self._encode_columns(table)

    def _parse_numbers(self, table: Table, name: str) -> Array:
        parsed = parse_numeric_column(table, name, self.decimal)
        return require_parsed_values(parsed, table, name, "number").astype(float)

    def has_target(self, y: Array) -> Array:
        """Return a mask of the rows that have a value in every target column."""
        return np.asarray(~np.isnan(y).any(axis=1))

    def is_learnable(self, y: Array) -> Array:
        """Return a mask of the rows whose target a model of this task can predict."""
        return self.has_target(y)

    def check_targets(self, y: Array) -> None:  # noqa: B027
        """Raise FlashMLPError if scores on `y` would be meaningless."""

    def to_training_targets(self, y: Array) -> Array:
        """Return the matrix that a network is trained on."""
        return y.astype(np.float64)

    def to_member_targets(self, y: Array, loss: Loss, center: Array, scale: Array) -> Array:
        """Return the targets of a member with this `loss`. `center` and `scale` have one value for each output."""
        targets: Array = (loss.clip_targets(y) - center) / scale
        return targets

    def compute_target_magnitude(self, member_targets: Array) -> float:
        """Return the order of magnitude of an untrained network's residuals."""
        return float(np.abs(member_targets).mean())

    def select_loss(self, regression_loss: Loss) -> Loss:
        """Return the loss to train with."""
        return regression_loss

    def expand_outputs(self, outputs: Array) -> Array:
        """Return an ensemble's outputs with one column for each of `output_names`."""
        return outputs

    def select_decided_outputs(self, predictions: Array) -> Array:
        """Return, for each row and target, the index of the output that `decision` reports."""
        return np.broadcast_to(np.arange(predictions.shape[1]), predictions.shape)

    def select_calibration_pairs(self, y: Array, predictions: Array) -> tuple[Array, Array]:
        """Return a vector of predictions, and a vector of the outcomes whose mean they estimate."""
        return predictions.ravel(), y.ravel()

    def select_first_target(self, y: Array) -> tuple[Array, tuple[Label, ...]]:
        """Return the values of the first target, and the labels that they index; no labels for quantities."""
        return y[:, 0], ()

    def compute_baseline(self, y: Array, sample_weight: Array | None, loss: Loss) -> Array:
        """Return the best constant prediction."""
        return loss.compute_baseline(y, sample_weight)

    def compute_scores(
        self, y: Array, predictions: Array, loss: Loss, sample_weight: Array | None = None
    ) -> dict[str, float]:
        accumulator = self.create_metric_accumulator(loss)
        accumulator.add_batch(y, predictions, sample_weight)
        return accumulator.compute_scores()

    def is_valid(self) -> bool:
        """Check fields that were read from a model file."""
        has_names = isinstance(self.names, tuple) and set(map(type, self.names)) == {str}
        return has_names and self.decimal in DECIMALS and self._has_valid_classes()

    def _has_valid_classes(self) -> bool:
        return self.classes == ()
