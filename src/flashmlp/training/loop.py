"""The training loop that every estimator, ensemble member and device runs.

A solver advances the weights, and reports each loss to a monitor, which validates and decides when to stop.
The minibatch solver leaves the steps to a step runner, which knows where the rows are.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from flashmlp.training.optimizer import Optimizer
from flashmlp.training.progress import ProgressRange


class SolverResult(NamedTuple):
    is_unfinished: bool  # Whether it ended without converging, and without being stopped by the monitor.
    final_loss: float = math.nan  # Only a full-batch solver knows the loss of its final weights.
    message: str = ""


# LossT is a float for one network, and a sequence of floats for a group of ensemble members.
class TrainingMonitor[LossT](Protocol):
    def observe(self, loss: LossT, /) -> bool:
        """Record the training loss of an epoch, round or iteration. Return True to stop training."""

    def finish(self) -> None:
        """Restore the best weights, if any were kept."""


class Solver[LossT](Protocol):
    def solve(self, observe: Callable[[LossT], bool]) -> SolverResult:
        """Update the weights until `observe` returns True or the solver's own criteria are met."""

    def check_finite(self) -> None:
        """Raise DivergenceError if a weight is NaN or infinite."""


class StepRunner[LossT](Protocol):
    def run_steps(self, step_count: int, progress_range: ProgressRange) -> Iterable[LossT]:
        """Take the steps while the schedules move through `progress_range`. Return each loss to observe."""


def train[LossT](solver: Solver[LossT], monitor: TrainingMonitor[LossT]) -> SolverResult:
    result = solver.solve(monitor.observe)
    monitor.finish()
    solver.check_finite()  # No reported loss reflects the last update.
    return result


class Round(NamedTuple):
    """The steps between two returns from the step runner."""

    step_count: int
    progress_range: ProgressRange


@dataclass
class MinibatchSolver[LossT]:
    optimizers: Sequence[Optimizer]  # Those that `runner` advances.
    runner: StepRunner[LossT]
    rounds: Iterable[Round]

    def solve(self, observe: Callable[[LossT], bool]) -> SolverResult:
        for step_count, progress_range in self.rounds:
            for loss in self.runner.run_steps(step_count, progress_range):
                if observe(loss):
                    return SolverResult(is_unfinished=False)
        return SolverResult(is_unfinished=True)

    def check_finite(self) -> None:
        for optimizer in self.optimizers:
            optimizer.check_finite()


class PassiveMonitor:
    """Never stops the solver."""

    def observe(self, loss: float) -> bool:
        return False

    def finish(self) -> None:
        pass
