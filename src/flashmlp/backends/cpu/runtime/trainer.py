"""Train on the compiled kernels."""

import time
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import InputMatrix, PlanInputs, StepSequence, validate_inputs
from flashmlp.backends.cpu.codegen.structs import DriverArguments
from flashmlp.backends.cpu.kernels import thread_pool
from flashmlp.backends.cpu.lowering.program import LinkedProgram
from flashmlp.backends.cpu.lowering.scheduling import ProgramConfig, build_image
from flashmlp.backends.cpu.runtime import autotuning, launch
from flashmlp.backends.cpu.runtime.autotuning import ThreadCountTuner
from flashmlp.backends.cpu.runtime.predictor import CpuPredictor
from flashmlp.ir.plan import PARAMETERS
from flashmlp.model.parameters import Parameters, allocate_aligned_zeros
from flashmlp.planning.plans import build_copy_plan

SECONDS_PER_PARAMETER_UPDATE = 1e-10
BARRIER_SPIN_SECONDS = 3e-4  # In addition to the duration of a step.


@lru_cache(maxsize=64)
def _get_tuner(config: ProgramConfig, thread_count: int, min_step_seconds: float) -> ThreadCountTuner:
    """Shared between fits of one shape, so that short ones do not repeat the trials."""
    return ThreadCountTuner(thread_count, min_step_seconds)


class CpuTrainer:
    def __init__(self, config: ProgramConfig, memory: Mapping[str, Parameters], thread_count: int) -> None:
        self._config, self._memory = config, {space: values.flat for space, values in memory.items()}
        self._dtype = memory[PARAMETERS].dtype
        update_seconds = len(memory[PARAMETERS].flat) * SECONDS_PER_PARAMETER_UPDATE
        self._min_step_seconds = config.estimate_min_seconds(config.batch_size) + update_seconds
        thread_count = min(thread_count, int(self._min_step_seconds / autotuning.MIN_STEP_SECONDS_PER_THREAD))
        self._thread_count = max(1, min(thread_count, config.shard_count) if config.shard_count > 1 else thread_count)
        self._tuner = _get_tuner(config, self._thread_count, self._min_step_seconds)
        self._programs: dict[int, tuple[LinkedProgram, list[DriverArguments]]] = {}  # By worker count.
        self._loss_accumulator_bytes = build_image(config, 1).loss_accumulator_bytes
        self._job = launch.create_job(config.machine, len(config.plan.inputs) + 1)
        self._job.batch_size, self._job.loss_accumulator_stride = config.batch_size, self._loss_accumulator_bytes
        self._job.spin_limit = int((BARRIER_SPIN_SECONDS + self._min_step_seconds) / thread_pool.SECONDS_PER_SPIN)
        self._inputs: list[InputMatrix] = []

    def load_data(self, data: PlanInputs) -> None:
        self._inputs = list(map(self._to_row_major, validate_inputs(self._config.plan, data, self._dtype)))
        launch.set_job_arrays(self._job, self._inputs)

    def _to_row_major(self, matrix: InputMatrix) -> InputMatrix:
        """Rows are gathered in random order, so each should be contiguous. NumPy's copy is five times slower."""
        if not isinstance(matrix, np.ndarray) or matrix.shape[1] == 1 or matrix.strides[1] == matrix.itemsize:
            return matrix
        copy_matrix = CpuPredictor(self._config.machine, build_copy_plan(matrix.shape[1]), Parameters((), self._dtype))
        return copy_matrix({"x": matrix}, self._thread_count)[0]

    def run_steps(self, steps: StepSequence) -> Array:
        job, (epoch_count, row_count) = self._job, steps.row_indices.shape
        steps.check_bounds(len(self._inputs[0]), self._config.batch_size, self._config.plan)
        row_indices = np.ascontiguousarray(steps.row_indices, np.int32)
        scalars = np.ascontiguousarray(steps.scalars, self._dtype)
        loss_accumulators = allocate_aligned_zeros(epoch_count * self._loss_accumulator_bytes).view(self._dtype)
        job.row_indices, job.row_index_count, job.epoch_row_count = row_indices.ctypes.data, row_indices.size, row_count
        job.scalars, job.scalar_stride = scalars.ctypes.data, scalars.shape[1] * scalars.itemsize
        job.loss_accumulators, job.seed, job.first_step = loss_accumulators.ctypes.data, steps.seed, steps.first_step
        next_step = 0
        while next_step < len(scalars):
            next_step = self._run_chunk(next_step, len(scalars))
        loss_sums: Array = np.add.reduce(loss_accumulators.reshape(epoch_count, -1), axis=1, dtype=np.float64)
        return loss_sums

    def fetch_parameters(self) -> None:
        """The kernels update the caller's memory in place."""

    def _run_chunk(self, start: int, stop: int) -> int:
        """Run steps from `start`, and return the first that was not run. Workers stop early if one is preempted."""
        remaining_seconds = (stop - start) * self._min_step_seconds
        max_worker_count = min(self._thread_count, int(remaining_seconds / autotuning.MIN_SECONDS_PER_NEW_THREAD))
        is_tuned = max_worker_count > 1
        worker_count, step_count = (
            self._tuner.select_launch(time.perf_counter(), max_worker_count) if is_tuned else (1, stop)
        )
        if worker_count not in self._programs:
            program = build_image(self._config, worker_count).link(self._memory)
            self._programs[worker_count] = program, launch.create_driver_arguments(program)
        job, (_, worker_arguments) = self._job, self._programs[worker_count]
        job.stop_step = chunk_stop = stop if start + 1.5 * step_count > stop else start + step_count
        job.worker_count, job.arrival_count = worker_count, 0
        for arguments in worker_arguments:
            arguments.private_step_counter = start
        start_time = time.perf_counter()
        estimated_seconds = (chunk_stop - start) * self._min_step_seconds / worker_count
        launch.run_workers(self._config.machine, worker_arguments, job, estimated_seconds, idle_spin_count=0)
        next_step: int = job.stop_step
        if is_tuned:
            now = time.perf_counter()
            self._tuner.record_launch(worker_count, next_step - start, now - start_time, now, next_step < chunk_stop)
        return next_step
