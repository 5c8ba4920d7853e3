"""The step runner for members of one architecture that share every kernel launch on a GPU."""

from collections.abc import Sequence

import numpy as np

from flashmlp.backends.base import BatchingBackend, MatmulFormat
from flashmlp.training.members.member import Member
from flashmlp.training.members.rounds import ParallelMap
from flashmlp.training.progress import ProgressCallback, ProgressRange, split_steps


class BatchedStepRunner:
    def __init__(
        self,
        backend: BatchingBackend,
        members: Sequence[Member],
        parallel_map: ParallelMap,
        report_progress: ProgressCallback,
    ) -> None:
        self._backend, self._members = backend, members
        self._parallel_map, self._report_progress = parallel_map, report_progress
        self._optimizers = [member.optimizer for member in members]
        self._plan, *_ = [member.optimizer.prepare_plan(member.dataset) for member in members]
        self._batch_size = members[0].spec.batch_size
        self._create_trainer()

    def _create_trainer(self) -> None:
        formats = {optimizer.matmul_format for optimizer in self._optimizers}
        self._matmul_format: MatmulFormat = formats.pop() if len(formats) == 1 else "native"
        memories = [optimizer.get_memory() for optimizer in self._optimizers]
        self._trainer = self._backend.create_members_trainer(
            self._plan, memories, self._batch_size, self._matmul_format
        )
        self._trainer.load_data(self._members[0].dataset.to_plan_inputs())

    def run_steps(self, step_count: int, progress_range: ProgressRange) -> list[list[float]]:
        members, optimizers = self._members, self._optimizers
        first_step, loss_sums = optimizers[0].step_count, np.zeros(len(members))
        max_step_count = max(1, optimizers[0].get_max_step_count() // len(members))
        for chunk_size, chunk_range in split_steps(step_count, max_step_count, progress_range):
            row_indices = self._parallel_map(Member.draw_row_indices, members, [chunk_size] * len(members))
            steps = [
                optimizer.create_steps(indices, chunk_range)
                for optimizer, indices in zip(optimizers, row_indices, strict=True)
            ]
            loss_sums += self._trainer.run_members(steps)[:, 0]
            for index in np.flatnonzero(~np.isfinite(loss_sums)):
                raise optimizers[index].create_divergence_error()
            self._report_progress(chunk_range[1])
        self._trainer.fetch_parameters()
        losses: list[float] = (loss_sums / (step_count * self._batch_size)).tolist()
        if self._matmul_format != "native":
            self._update_precision(losses, first_step)
        return [losses]

    def _update_precision(self, losses: Sequence[float], first_step: int) -> None:
        """The members share their kernels, so all fall back to float32 when one does."""
        optimizers = self._optimizers
        list(
            self._parallel_map(lambda optimizer, loss: optimizer.update_precision(loss, first_step), optimizers, losses)
        )
        if not all(optimizer.uses_low_precision for optimizer in optimizers):
            self._create_trainer()
