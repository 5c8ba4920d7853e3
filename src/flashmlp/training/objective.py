"""The objective and its gradient over all rows, for full-batch solvers and for inspection."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flashmlp.formulas.optimizers import ACCUMULATE_RULE
from flashmlp.formulas.schedules import constant
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.parameters import Parameters
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.optimizer import Optimizer

BLOCK_ROW_COUNT = 512


class ConvergenceCriteria(NamedTuple):
    """When a full-batch solver ends. The defaults are SciPy's."""

    max_iteration_count: int
    max_evaluation_count: int = 15_000
    gradient_tolerance: float = 1e-5
    relative_loss_tolerance: float = 1e7 * float(np.finfo(float).eps)


class Objective:
    """The mean loss without dropout, plus the penalties of `config`."""

    def __init__(self, network: FittedNetwork, config: OptimizerConfig, dataset: Dataset, thread_count: int) -> None:
        accumulating_config = replace(
            config,
            rule=ACCUMULATE_RULE,
            batch_size=BLOCK_ROW_COUNT,
            l2=config.l2 / dataset.total_weight if config.is_l2_per_batch else config.l2,
            is_l2_per_batch=False,
            clip_norm=0,
            weight_decay=0,
            use_dropout=False,
            schedule=constant,
        )
        self.network, self._optimizer = network, Optimizer(network, accumulating_config)
        self.set_dataset(dataset, thread_count)

    def set_dataset(self, dataset: Dataset, thread_count: int) -> None:
        self._optimizer.set_dataset(dataset, thread_count)
        self._row_indices = np.arange(dataset.row_count, dtype=np.int32)[None]

    def evaluate(self) -> tuple[float, Parameters]:
        """Return the value at the network's present parameters, and the gradient, which the next call overwrites."""
        (gradient,) = self._optimizer.slots.values()
        gradient.flat[:] = 0
        (value,) = self._optimizer.run_batches(self._row_indices)
        gradient.flat /= self._row_indices.size
        return float(value), gradient

    def check_finite(self) -> None:
        self._optimizer.check_finite()
