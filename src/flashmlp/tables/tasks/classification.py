"""Predict one class for each row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import MAX_CLASS_COUNT, FlashMLPError
from flashmlp.formulas.losses import Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy
from flashmlp.tables.cells import format_cell, get_level_name, normalize_text
from flashmlp.tables.parsing import find_missing_rows
from flashmlp.tables.table import Table
from flashmlp.tables.tasks.base import Label, Task
from flashmlp.tables.tasks.decisions import ArgMax
from flashmlp.tables.tasks.metrics import MetricAccumulator, compute_log_loss
from flashmlp.tables.vocabulary import Vocabulary

NO_LABEL, UNSEEN_LABEL = Vocabulary.MISSING, Vocabulary.UNSEEN


@dataclass(frozen=True)
class Classification(Task):
    """The encoded target is a vector of class indices, NO_LABEL and UNSEEN_LABEL.

    For two classes a network has one output: the probability of the second.
    """

    name = "classify"
    headline_metric = "accuracy"
    predicts_probabilities = True
    reads_targets_verbatim = True
    description_template = "classify {targets} into {class_count}: {classes}"
    plot_names = ("confusion", "calibration")

    @cached_property
    def decision(self) -> ArgMax:
        label_types = set(map(type, self.classes))
        return ArgMax(np.array(self.classes, object if str in label_types or len(label_types) > 1 else None))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary([_get_class_name(label) for label in self.classes])

    @property
    def output_count(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def output_names(self) -> tuple[Label, ...]:
        return self.classes

    @property
    def is_constant(self) -> bool:
        return len(self.classes) == 1

    @property
    def is_plausibly_regression(self) -> bool:
        return len(self.classes) > 2 and all(type(label) is int for label in self.classes)

    def create_metric_accumulator(self, loss: Loss) -> MetricAccumulator:
        return MetricAccumulator(_compute_row_metrics)

    def _encode_columns(self, table: Table) -> Array:
        column = table[self.names[0]]
        indices = self._vocabulary.find_indices(column)
        return np.where(find_missing_rows(column) & (indices == UNSEEN_LABEL), NO_LABEL, indices)

    def has_target(self, y: Array) -> Array:
        return np.asarray(y != NO_LABEL)

    def is_learnable(self, y: Array) -> Array:
        return np.asarray(y >= 0)

    def check_targets(self, y: Array) -> None:
        # Labels in another spelling, such as 1 for "yes", would all count as wrong.
        if len(y) and y.max() < 0:
            raise FlashMLPError(f"y holds none of the model's classes, such as {self.classes[0]!r}.")

    def to_training_targets(self, y: Array) -> Array:
        return y[:, None].astype(np.float32)

    def to_member_targets(self, y: Array, loss: Loss, center: Array, scale: Array) -> Array:
        output_count = len(center)
        is_one_hot = output_count > 1 and not loss.takes_class_indices
        targets: Array = y[:, None] == np.arange(output_count) if is_one_hot else y[:, None]
        return targets.astype(float)

    def compute_target_magnitude(self, member_targets: Array) -> float:
        return 1.0

    def select_loss(self, regression_loss: Loss) -> Loss:
        return SoftmaxCrossEntropy() if self.output_count > 1 else SigmoidCrossEntropy()

    def expand_outputs(self, outputs: Array) -> Array:
        if self.is_constant:
            return np.ones((len(outputs), 1))
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def select_decided_outputs(self, predictions: Array) -> Array:
        indices: Array = predictions.argmax(axis=1, keepdims=True)
        return indices

    def select_calibration_pairs(self, y: Array, predictions: Array) -> tuple[Array, Array]:
        """Use the second of two classes, or else each row's most probable class."""
        indices = np.ones(len(y), int) if len(self.classes) == 2 else predictions.argmax(axis=1)
        return predictions[np.arange(len(y)), indices], y == indices

    def select_first_target(self, y: Array) -> tuple[Array, tuple[Label, ...]]:
        return y, self.classes

    def compute_baseline(self, y: Array, sample_weight: Array | None, loss: Loss) -> Array:
        total_weight = len(y) if sample_weight is None else sample_weight.sum()
        frequencies: Array = np.bincount(y, sample_weight, len(self.classes)) / total_weight
        return frequencies

    def _has_valid_classes(self) -> bool:
        return (
            isinstance(self.classes, tuple)
            and len(self.names) == 1
            and set(map(type, self.classes)) <= {str, int, float, bool}
            and 0 < len(set(map(_get_class_name, self.classes)) - {""}) == len(self.classes) <= MAX_CLASS_COUNT
        )


def _get_class_name(label: Label) -> str:
    return get_level_name(normalize_text(format_cell(label)))


def _compute_row_metrics(y: Array, predictions: Array) -> dict[str, Array]:
    """A class that training did not have counts as wrong, with probability 0."""
    true_class_probabilities = predictions[np.arange(len(y)), np.maximum(y, 0)] * (y >= 0)
    return {"accuracy": predictions.argmax(axis=1) == y, "log_loss": compute_log_loss(true_class_probabilities)}
