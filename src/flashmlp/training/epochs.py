"""The step runner that takes whole epochs over rows in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.shuffling import shuffle_indices
from flashmlp.training.loop import MinibatchSolver, Round
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.progress import ProgressRange

MAX_EPOCHS_PER_ROUND = 1024
MAX_PARAMETER_EPOCHS_PER_ROUND = 2**20

type RowOrder = Callable[[int], Array]  # Returns int32 indices of shape (epochs, rows) for the next epochs.


def create_row_order(optimizer: Optimizer, row_indices: Array, shuffle: bool) -> RowOrder:
    if shuffle:
        return lambda epoch_count: shuffle_indices(row_indices, optimizer.seed, optimizer.epoch_count, epoch_count)
    return lambda epoch_count: np.tile(row_indices, (epoch_count, 1))


def create_epoch_solver(
    optimizer: Optimizer, row_order: RowOrder, row_count: int, epoch_count: int, *, is_monitored: bool = True
) -> MinibatchSolver[float]:
    """Unless the weights are monitored after each epoch, one call to the back end runs many short epochs."""
    runner = EpochRunner(optimizer, row_order, -(-row_count // optimizer.config.batch_size))
    return MinibatchSolver([optimizer], runner, runner.plan_rounds(epoch_count, is_monitored))


@dataclass
class EpochRunner:
    optimizer: Optimizer
    row_order: RowOrder
    steps_per_epoch: int

    def run_steps(self, step_count: int, progress_range: ProgressRange) -> list[float]:
        row_indices = self.row_order(step_count // self.steps_per_epoch)
        losses: list[float] = self.optimizer.run_batches(row_indices, progress_range).tolist()
        return losses

    def plan_rounds(self, epoch_count: int, is_monitored: bool) -> Iterator[Round]:
        epochs_per_round = 1 if is_monitored or self.optimizer.uses_low_precision else self._get_max_epoch_count()
        for start in range(0, epoch_count, epochs_per_round):
            stop = min(start + epochs_per_round, epoch_count)
            yield Round((stop - start) * self.steps_per_epoch, (start / epoch_count, stop / epoch_count))

    def _get_max_epoch_count(self) -> int:
        optimizer = self.optimizer
        by_steps = optimizer.get_max_step_count() // self.steps_per_epoch
        by_size = MAX_PARAMETER_EPOCHS_PER_ROUND * optimizer.device_speedup // len(optimizer.network.parameters.flat)
        return max(1, min(by_steps, by_size, MAX_EPOCHS_PER_ROUND))
