"""Executors, which train a list of members within a time limit."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from flashmlp.backends.base import BatchingBackend
from flashmlp.concurrency import ThreadPool, raise_if_cancelled
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.batched import BatchedStepRunner
from flashmlp.training.members.checkpoint import Checkpoint
from flashmlp.training.members.member import Member
from flashmlp.training.members.rounds import (
    InMemoryStepRunner,
    MemberMonitor,
    StepRunnerFactory,
    train_group,
    train_member,
)
from flashmlp.training.members.specs import MemberResult, MemberSpec
from flashmlp.training.progress import ProgressCallback

PROGRESS_INTERVAL_SECONDS = 0.1


class MemberExecutor(Protocol):
    def train_members(
        self, specs: Sequence[MemberSpec], time_limit: float, report_progress: ProgressCallback
    ) -> list[MemberResult]:
        """Return the results in the order of `specs`. `time_limit` is in seconds, and may be infinite."""


@dataclass
class ThreadMemberExecutor:
    """One member on each thread, which needs no barrier. Spare threads parallelize the members' steps."""

    dataset: Dataset
    thread_count: int
    create_runner: StepRunnerFactory = InMemoryStepRunner
    checkpoint: Checkpoint | None = None

    def train_members(
        self, specs: Sequence[MemberSpec], time_limit: float, report_progress: ProgressCallback
    ) -> list[MemberResult]:
        deadline, worker_count = time.monotonic() + time_limit, min(self.thread_count, len(specs))
        costs, progress = np.array([spec.cost for spec in specs]), np.zeros(len(specs))

        def record_progress(index: int, fraction: float) -> None:
            progress[index] = fraction
            raise_if_cancelled()

        def run_member(index: int) -> MemberResult:
            raise_if_cancelled()
            # The last wave may have fewer members than workers, which leaves cores free.
            wave_size = min(worker_count, len(specs) - index // worker_count * worker_count)
            time_fraction = min(1.0, costs[index] * worker_count / (costs @ (1 - progress)))
            return train_member(
                specs[index],
                self.dataset,
                self.thread_count // wave_size,
                (deadline - time.monotonic()) * time_fraction,
                partial(record_progress, index),
                self.create_runner,
                self.checkpoint,
            )

        with ThreadPool(worker_count) as pool:
            futures = [pool.submit(run_member, index) for index in range(len(specs))]
            while (state := wait(futures, PROGRESS_INTERVAL_SECONDS, FIRST_EXCEPTION)).not_done:
                for future in state.done:
                    future.result()
                report_progress(float(costs @ progress / costs.sum()))
            return [future.result() for future in futures]


@dataclass
class GpuMemberExecutor:
    """Members of one architecture take each step together. The threads initialize, shuffle and validate."""

    backend: BatchingBackend
    dataset: Dataset
    thread_count: int

    def train_members(
        self, specs: Sequence[MemberSpec], time_limit: float, report_progress: ProgressCallback
    ) -> list[MemberResult]:
        groups = defaultdict[Hashable, list[MemberSpec]](list)
        for spec in specs:
            groups[_get_group_key(spec)].append(spec)
        deadline, total_cost, finished_cost = time.monotonic() + time_limit, sum(spec.cost for spec in specs), 0.0
        results: dict[MemberSpec, MemberResult] = {}

        def report_group_progress(fraction: float) -> None:
            report_progress(min(1.0, (finished_cost + fraction * group_cost) / total_cost))

        with ThreadPool(self.thread_count) as pool:
            for group in groups.values():
                start_time, group_cost = time.monotonic(), sum(spec.cost for spec in group)
                group_deadline = start_time + (deadline - start_time) * group_cost / (total_cost - finished_cost)
                group_results = self._train_group(group, pool, group_deadline, report_group_progress)
                results.update(zip(group, group_results, strict=True))
                finished_cost += group_cost
        return [results[spec] for spec in specs]

    def _train_group(
        self, specs: Sequence[MemberSpec], pool: ThreadPool, deadline: float, report_progress: ProgressCallback
    ) -> list[MemberResult]:
        members = list(pool.map(partial(Member, dataset=self.dataset), specs))
        runner = BatchedStepRunner(self.backend, members, pool.map, report_progress)
        train_group(runner, MemberMonitor(members, pool.map), deadline)
        return list(pool.map(Member.create_result, members))


def _get_group_key(spec: MemberSpec) -> Hashable:
    """Members can share kernels if they differ only in seed, rows and the numeric values of hyperparameters."""
    step_config = spec.candidate.optimizer_config.to_step_config(is_weighted=False)
    return replace(spec.candidate, optimizer_config=OptimizerConfig(batch_size=spec.batch_size)), step_config


@dataclass
class CheckpointedExecutor:
    """Passes on to `executor` only the members that `checkpoint` does not hold as finished."""

    executor: MemberExecutor
    checkpoint: Checkpoint
    dataset: Dataset
    thread_count: int

    def train_members(
        self, specs: Sequence[MemberSpec], time_limit: float, report_progress: ProgressCallback
    ) -> list[MemberResult]:
        results = {
            spec: result
            for spec in specs
            if (result := self.checkpoint.load_result(spec, self.dataset, self.thread_count))
        }
        if remaining_specs := [spec for spec in specs if spec not in results]:
            remaining_fraction = math.fsum(s.cost for s in remaining_specs) / math.fsum(s.cost for s in specs)
            try:
                new_results = self.executor.train_members(
                    remaining_specs,
                    time_limit,
                    lambda fraction: report_progress(1 - remaining_fraction * (1 - fraction)),
                )
                for spec, result in zip(remaining_specs, new_results, strict=True):
                    results[spec] = result
                    self.checkpoint.save_result(spec, result)
            finally:
                self.checkpoint.write_file()
        return [results[spec] for spec in specs]
