"""The rows that a network is trained or validated on."""

from typing import Any, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import PlanInputs


class Dataset(NamedTuple):
    """`x` is finite, and may be sparse. `y` is a float matrix, which for a softmax is one column of class indices."""

    x: Any
    y: Array
    sample_weight: Array | None = None

    @property
    def row_count(self) -> int:
        return len(self.y)

    @property
    def total_weight(self) -> float:
        return self.row_count if self.sample_weight is None else float(self.sample_weight.sum())

    def take(self, indices: Array) -> Dataset:
        return Dataset(self.x[indices], self.y[indices], self.take_weights(indices))

    def take_weights(self, indices: Array | slice) -> Array | None:
        return None if self.sample_weight is None else self.sample_weight[indices]

    def compute_weighted_mean(self, row_values: Array) -> float:
        return float(np.average(row_values.astype(np.float64), weights=self.sample_weight))

    def to_plan_inputs(self) -> PlanInputs:
        return {"x": self.x, "y": self.y, "weight": None if self.sample_weight is None else self.sample_weight[:, None]}
