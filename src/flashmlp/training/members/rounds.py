"""Run the training loop on ensemble members, in rounds that fit a deadline."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from flashmlp.training.dataset import Dataset
from flashmlp.training.loop import MinibatchSolver, Round, StepRunner, train
from flashmlp.training.members.checkpoint import Checkpoint
from flashmlp.training.members.member import Member
from flashmlp.training.members.specs import ROUND_COUNT, MemberResult, MemberSpec
from flashmlp.training.progress import ProgressCallback, ProgressRange, ignore_progress, split_steps

MAX_SHUFFLED_ROW_COUNT = 1 << 21  # At a time, however many epochs a round has.
TIMING_STEP_COUNT = 8  # In the first round under a deadline, before the time of a step is known.
MIN_ROUND_SECONDS = 1e-6  # A coarse clock can measure a short round as 0.

type MemberStepRunner = StepRunner[Sequence[float]]  # Reports a loss for each member of its group.
type StepRunnerFactory = Callable[[Member, ProgressCallback], MemberStepRunner]
type ParallelMap = Callable[..., Iterator[Any]]


@dataclass
class InMemoryStepRunner:
    member: Member
    report_progress: ProgressCallback

    def run_steps(self, step_count: int, progress_range: ProgressRange) -> list[list[float]]:
        member, loss_sum = self.member, 0.0
        max_step_count = max(1, MAX_SHUFFLED_ROW_COUNT // member.spec.batch_size)
        for chunk_size, chunk_range in split_steps(step_count, max_step_count, progress_range):
            (loss,) = member.optimizer.run_batches(
                member.draw_row_indices(chunk_size), chunk_range, self.report_progress
            )
            loss_sum += chunk_size * loss
        return [[loss_sum / step_count]]


@dataclass
class MemberMonitor:
    """Validates each member after every round. It never stops early, because the schedule ends at a rate of 0."""

    members: Sequence[Member]
    parallel_map: ParallelMap = map
    checkpoint: Checkpoint | None = None
    last_validation_seconds: float = 0.0

    def observe(self, losses: Sequence[float]) -> bool:
        start_time = time.monotonic()
        list(self.parallel_map(Member.validate, self.members, losses))
        if self.checkpoint:
            for member in self.members:
                self.checkpoint.save_member(member)
        self.last_validation_seconds = time.monotonic() - start_time
        return False

    def finish(self) -> None:
        for member in self.members:
            member.early_stopping.restore_best_weights()


def train_member(
    spec: MemberSpec,
    dataset: Dataset,
    thread_count: int = 1,
    time_limit: float = math.inf,
    report_progress: ProgressCallback = ignore_progress,
    create_runner: StepRunnerFactory = InMemoryStepRunner,
    checkpoint: Checkpoint | None = None,
) -> MemberResult:
    deadline, member = time.monotonic() + time_limit, Member(spec, dataset, thread_count)
    if checkpoint:
        checkpoint.restore_member(member)
    member.optimizer.set_dataset(member.dataset, thread_count)
    train_group(create_runner(member, report_progress), MemberMonitor([member], checkpoint=checkpoint), deadline)
    result = member.create_result()
    if checkpoint:
        checkpoint.save_result(spec, result)
    return result


def train_group(runner: MemberStepRunner, monitor: MemberMonitor, deadline: float) -> None:
    """Train the members of `monitor`, which `runner` advances together."""
    optimizers = [member.optimizer for member in monitor.members]
    train(MinibatchSolver(optimizers, runner, _plan_rounds(monitor, deadline)), monitor)


def _plan_rounds(monitor: MemberMonitor, deadline: float) -> Iterator[Round]:
    """With too little time, the rounds take fewer steps through the same schedule."""
    member = max(monitor.members, key=lambda member: member.spec.step_count)
    full_step_count, seconds_per_step = -(-member.spec.step_count // ROUND_COUNT), None
    validation_sample_ratio = len(member.spec.validation_indices) / member.validation_sample.row_count
    for round_index in range(member.round_count, ROUND_COUNT):
        start_time, validation_seconds = time.monotonic(), monitor.last_validation_seconds
        step_count = full_step_count
        if deadline < math.inf:
            if round_index and start_time + validation_seconds > deadline:
                return
            # The final prediction covers every validation row, not only the sample.
            remaining_seconds = deadline - start_time - validation_seconds * validation_sample_ratio
            step_seconds = remaining_seconds / (ROUND_COUNT - round_index) - validation_seconds
            affordable_count = step_seconds / seconds_per_step if seconds_per_step else TIMING_STEP_COUNT
            step_count = max(1, int(min(full_step_count, affordable_count)))
        yield Round(step_count, (round_index / ROUND_COUNT, (round_index + 1) / ROUND_COUNT))
        training_seconds = time.monotonic() - start_time - monitor.last_validation_seconds
        seconds_per_step = max(training_seconds, MIN_ROUND_SECONDS) / step_count
