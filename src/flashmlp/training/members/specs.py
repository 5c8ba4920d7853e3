"""The description of a member to train, and its result."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from flashmlp.array_types import Array
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.tabular_model import LossCurves
from flashmlp.model.architecture import Architecture
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset

ROUND_COUNT = 16  # A member is validated after each round, and keeps its best weights.


@dataclass(frozen=True)
class Candidate:
    """An architecture with its hyperparameters. It learns (y - center) / scale."""

    architecture: Architecture
    optimizer_config: OptimizerConfig
    epoch_count: float
    center: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    precision: str = "auto"
    device: str = "cpu"

    @property
    def cost_per_row(self) -> float:
        """Of the whole training, roughly in multiply-adds of the forward pass."""
        update_overhead = 16 / self.optimizer_config.batch_size
        return self.epoch_count * (1 + update_overhead) * (self.architecture.parameter_count + 2000)

    def standardize_targets(self, dataset: Dataset) -> Dataset:
        if (self.center, self.scale) == ((0,), (1,)):
            return dataset
        return dataset._replace(y=(dataset.y - self.center) / self.scale)


class MemberResult(NamedTuple):
    network: FittedNetwork
    predictions: Array  # For the validation rows, in the target's own units.
    loss_curves: LossCurves


@dataclass(frozen=True, eq=False)
class MemberSpec:
    """A candidate on one fold."""

    candidate: Candidate
    training_indices: Array  # int32
    validation_indices: Array
    seed: int
    fold_index: int = 0
    inverse_sampling_rate: float = 1.0  # Rows of the table for each row in memory.

    @property
    def training_row_count(self) -> float:
        """In the whole table."""
        return len(self.training_indices) * self.inverse_sampling_rate

    @property
    def batch_size(self) -> int:
        return min(self.candidate.optimizer_config.batch_size, len(self.training_indices))

    @property
    def step_count(self) -> int:
        return math.ceil(self.candidate.epoch_count * self.training_row_count / self.batch_size)

    @property
    def cost(self) -> float:
        return self.training_row_count * self.candidate.cost_per_row

    def create_result(
        self, network: FittedNetwork, x: Array, loss_curves: LossCurves, thread_count: int
    ) -> MemberResult:
        outputs = network.predict(x[self.validation_indices], thread_count)
        # A new FittedNetwork is on the CPU, and holds none of the predictors' working memory.
        cpu_network = FittedNetwork(network.architecture, network.parameters)
        return MemberResult(cpu_network, outputs * self.candidate.scale + self.candidate.center, loss_curves)
