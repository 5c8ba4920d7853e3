"""The weighted loss of out-of-fold predictions, and the greedy search for the blend that minimizes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flashmlp.array_types import Array
from flashmlp.formulas.losses import Loss
from flashmlp.training.dataset import Dataset

MAX_EVALUATED_CELL_COUNT, MIN_EVALUATED_ROW_COUNT = 400_000, 2000
SELECTION_ROUND_COUNT = 10


@dataclass(frozen=True)
class LossEvaluator:
    loss: Loss  # In the target's own units.
    target_scale: tuple[float, ...]  # Divides each target, so that all count equally.
    y: Array
    sample_weight: Array | None

    @staticmethod
    def for_rows(loss: Loss, target_scale: tuple[float, ...], dataset: Dataset, indices: Array) -> LossEvaluator:
        return LossEvaluator(loss, target_scale, dataset.y[indices], dataset.take_weights(indices))

    def compute_loss(self, predictions: Array) -> float:
        losses = self.loss.compute_prediction_losses(predictions, self.y, self.target_scale)
        return float(np.average(losses.sum(axis=1), weights=self.sample_weight))

    def subsample(self, predictions: Sequence[Array]) -> tuple[LossEvaluator, list[Array]]:
        """Return an evaluator and the `predictions` for evenly spaced rows, if there are very many."""
        stride = max(1, min(predictions[0].size // MAX_EVALUATED_CELL_COUNT, len(self.y) // MIN_EVALUATED_ROW_COUNT))
        sample_weight = None if self.sample_weight is None else self.sample_weight[::stride]
        return replace(self, y=self.y[::stride], sample_weight=sample_weight), [p[::stride] for p in predictions]


def select_blend_weights(evaluator: LossEvaluator, predictions: Sequence[Array], max_nonzero_count: int) -> Array:
    """Greedy forward selection with replacement: add whichever prediction most lowers the loss of the average."""
    evaluator, predictions = evaluator.subsample(predictions)
    counts, total = np.zeros(len(predictions)), np.zeros_like(predictions[0])
    for selected_count in range(1, SELECTION_ROUND_COUNT + 1):
        eligible = np.flatnonzero(counts) if np.count_nonzero(counts) == max_nonzero_count else np.arange(len(counts))
        losses = [evaluator.compute_loss((total + predictions[index]) / selected_count) for index in eligible]
        best_index = eligible[np.argmin(losses)]
        counts[best_index] += 1
        total += predictions[best_index]
    return counts / SELECTION_ROUND_COUNT
