"""Predict on the compiled kernels."""

import time
from collections import defaultdict
from ctypes import addressof
from dataclasses import replace

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import NotFiniteError, PlanInputs, compute_constant_scalars, validate_inputs
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.backends.cpu.codegen.structs import Job
from flashmlp.backends.cpu.kernels import driver, thread_pool
from flashmlp.backends.cpu.lowering.scheduling import ProgramConfig, build_image, round_down_to_power_of_two
from flashmlp.backends.cpu.runtime import autotuning, launch
from flashmlp.ir.plan import PARAMETERS, Plan, get_written_buffers
from flashmlp.model.parameters import Parameters

CACHE_BYTES_PER_SECOND = 1e11  # The rate at which one core reads weights.
SMALL_BATCH_SIZE = 8
# Within these limits, copying rows to a staging array is measurably faster than getting their address.
MAX_STAGED_ROW_COUNT, MAX_STAGED_ELEMENT_COUNT, MAX_STAGED_MULTIPLY_ADD_COUNT = 256, 1 << 15, 10**8
MAX_ACTIVATION_COUNT = 1 << 23  # In all layers, for one batch.
_FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
_WorkspaceKey = tuple[int, int, int]  # Batch size, pool thread count and staged row count.


class _Workspace:
    """All the memory that one worker needs to predict, including staging arrays for the inputs and outputs."""

    def __init__(self, config: ProgramConfig, parameters: Parameters, scalars: Array, staged_row_count: int) -> None:
        plan = config.plan
        self.program = build_image(config, 1).link({PARAMETERS: parameters.flat})
        (self.driver_arguments,) = launch.create_driver_arguments(self.program)
        self.job = launch.create_job(config.machine, len(plan.inputs) + len(plan.outputs) + 1)
        self.job.batch_size, self.job.scalars = config.batch_size, scalars.ctypes.data
        self.job.stop_step = self.job.epoch_row_count = 1
        self.arguments_address, self.job_address = addressof(self.driver_arguments), addressof(self.job)
        self.driver_arguments.step_counter = self.step_counter_address = (
            self.job_address + Job.shared_step_counter.offset
        )
        self.staging_arrays = [np.zeros((staged_row_count, buffer.width)) for buffer in plan.inputs]
        self.staging_arrays += [np.zeros((staged_row_count, buffer.width), parameters.dtype) for buffer in plan.outputs]
        launch.set_job_arrays(self.job, self.staging_arrays)


class CpuPredictor:
    """Each batch of rows passes through all layers while it is in the cache. Calls are thread-safe.

    Pool thread counts are rounded to few values, since each needs its own workspace.
    """

    def __init__(self, machine: Machine, plan: Plan, parameters: Parameters) -> None:
        self._plan, self._parameters = plan, parameters
        self._run_driver = launch.load_control_function(machine, driver.emit_driver)
        self._scalars = np.ascontiguousarray(compute_constant_scalars(plan), parameters.dtype)
        row_buffers = {*plan.inputs, *(buffer for op in plan.row_operations for buffer in get_written_buffers(op))}
        # Weights that exceed a cache level are reloaded for each batch, so larger batches amortize that.
        batch_size = 48 << sum(parameters.flat.nbytes > cache_bytes for cache_bytes in (1 << 18, 1 << 24))
        max_batch_size = MAX_ACTIVATION_COUNT // sum(buffer.width for buffer in row_buffers)
        batch_size = max(SMALL_BATCH_SIZE, min(batch_size, max_batch_size))
        self._config = ProgramConfig(plan, parameters.buffers, machine, parameters.dtype.itemsize, batch_size)
        self._idle_workspaces = defaultdict[_WorkspaceKey, list[_Workspace]](list)
        self._input_width = plan.inputs[0].width if plan.inputs else 0
        self._weight_load_seconds = parameters.flat.nbytes * (plan.sparse_width is None) / CACHE_BYTES_PER_SECOND
        self._seconds_per_row, self._last_call_time = self._config.estimate_min_seconds(1), 0.0
        staged_row_count = min(
            MAX_STAGED_ROW_COUNT,
            MAX_STAGED_ELEMENT_COUNT // sum(buffer.width for buffer in (*plan.inputs, *plan.outputs)),
            MAX_STAGED_MULTIPLY_ADD_COUNT // (plan.multiply_add_count + 1),
        )
        self._staged_row_count = max(SMALL_BATCH_SIZE, staged_row_count)

    def _acquire_workspace(self, key: _WorkspaceKey) -> _Workspace:
        try:
            return self._idle_workspaces[key].pop()
        except IndexError:
            batch_size, pool_thread_count, staged_row_count = key
            config = replace(self._config, batch_size=batch_size, pool_thread_count=pool_thread_count)
            return _Workspace(config, self._parameters, self._scalars, staged_row_count)

    def _select_thread_count(self, row_count: int, max_thread_count: int) -> int:
        """A short call only gains from pool threads that are still running after the previous call."""
        seconds, now = row_count * self._seconds_per_row, time.perf_counter()
        is_pool_warm, self._last_call_time = now - self._last_call_time < thread_pool.IDLE_TIMEOUT_SECONDS, now
        seconds_per_thread = (
            autotuning.MIN_SECONDS_PER_WARM_THREAD if is_pool_warm else autotuning.MIN_SECONDS_PER_NEW_THREAD
        )
        # Calls to min and max would add 5% to the latency of one row.
        useful_count = (
            seconds if seconds > self._weight_load_seconds else self._weight_load_seconds
        ) / seconds_per_thread
        return max_thread_count if useful_count >= max_thread_count else int(useful_count) or 1

    def __call__(self, data: PlanInputs, thread_count: int = 1) -> list[Array]:
        plan, dtype, batch_size = self._plan, self._parameters.dtype, self._config.batch_size
        inputs = validate_inputs(plan, data, dtype)
        row_count = len(inputs[0])
        outputs = [np.empty((row_count, buffer.width), dtype) for buffer in plan.outputs]
        if not row_count:
            return outputs
        thread_count = self._select_thread_count(row_count, thread_count)
        # Threads that get no batch of their own take columns of the workers' GEMMs.
        worker_count = min(thread_count, max(1, row_count // batch_size))
        key = batch_size, round_down_to_power_of_two(thread_count // worker_count) - 1, 0
        workspaces = [self._acquire_workspace(key) for _ in range(worker_count)]
        job = workspaces[0].job
        launch.set_job_arrays(job, [*inputs, *outputs])
        job.stop_step, job.epoch_row_count, job.worker_count = -(-row_count // batch_size), row_count, worker_count
        job.has_non_finite_input = job.shared_step_counter = 0
        worker_arguments = [workspace.driver_arguments for workspace in workspaces]
        for arguments in worker_arguments:
            arguments.step_counter = workspaces[0].step_counter_address
        estimated_seconds = row_count * self._seconds_per_row / thread_count
        launch.run_workers(self._config.machine, worker_arguments, job, estimated_seconds, thread_pool.IDLE_SPIN_COUNT)
        has_non_finite_input = job.has_non_finite_input  # Read before another thread can acquire the workspace.
        self._idle_workspaces[key] += workspaces
        if has_non_finite_input:
            raise NotFiniteError(dtype)
        return outputs

    def predict_matrix(self, x: Array, thread_count: int = 1) -> Array:
        """The low-latency path, for a plan with one input and one output."""
        row_count = len(x) if type(x) is np.ndarray and x.ndim == 2 and x.dtype in _FLOAT_DTYPES else 0
        if not 0 < row_count <= self._staged_row_count or x.shape[1] != self._input_width:
            return self({"x": x}, thread_count)[0]
        pool_thread_count = (
            thread_count > 1 and round_down_to_power_of_two(self._select_thread_count(row_count, thread_count)) - 1
        )
        if row_count == 1:  # Its staging arrays have one row, since slicing would add 10% to the latency.
            workspace = self._acquire_workspace(key := (1, pool_thread_count, 1))
            job, (staged_input, staged_output) = workspace.job, workspace.staging_arrays
        else:
            batch_size = SMALL_BATCH_SIZE if row_count <= SMALL_BATCH_SIZE else self._config.batch_size
            workspace = self._acquire_workspace(key := (batch_size, pool_thread_count, self._staged_row_count))
            job, (staged_input, staged_output) = workspace.job, workspace.staging_arrays
            staged_input, staged_output = staged_input[:row_count], staged_output[:row_count]
            job.stop_step, job.epoch_row_count = -(-row_count // batch_size), row_count
        staged_input[...], job.shared_step_counter = x, 0
        self._run_driver(workspace.arguments_address, workspace.job_address)
        # A workspace is dropped after an error, so its flags need no reset.
        if pool_thread_count:
            launch.raise_if_aborted(job)
        if job.has_non_finite_input:
            raise NotFiniteError(staged_output.dtype)
        output = staged_output.copy()
        self._idle_workspaces[key].append(workspace)
        return output
