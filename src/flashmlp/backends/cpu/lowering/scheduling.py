"""Schedule a plan as one program for each worker.

Workers split the batch by rows, then the parameters by rows, so the order of a sum never depends on the worker count.
"""

from ctypes import sizeof
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import pairwise
from operator import add

from flashmlp.backends.base import MatmulFormat
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.backends.cpu.codegen.structs import END_MARKER, CallList, TaskQueue, encode_task
from flashmlp.backends.cpu.kernels import driver, thread_pool, work_stealing
from flashmlp.backends.cpu.lowering.buffer_layout import BatchBuffers, BufferLayout, Span
from flashmlp.backends.cpu.lowering.gemm_selection import GemmSelector
from flashmlp.backends.cpu.lowering.op_lowering import OpLowering
from flashmlp.backends.cpu.lowering.partitioning import (
    ROW_ALIGNMENT,
    WorkItem,
    WorkPartitioner,
    get_chain_outputs,
    get_chain_row_count,
    split_evenly,
    split_into_blocks,
)
from flashmlp.backends.cpu.lowering.program import Assembler, ProgramImage, ScratchRegion, WorkerProgram
from flashmlp.ir.plan import PARAMETERS, Buffer, Compute, MatmulResult, Plan, ScatterAdd, Stage, get_written_buffers
from flashmlp.ir.tape import read_buffer, read_matmul
from flashmlp.model.parameters import compute_layout
from flashmlp.symbolic import NUMPY_FUNCTIONS, Formula, create_leaf, find_leaf_sources, to_value

ROW_BLOCK_SIZE = 288  # Rows of the batch that pass through all layers together.
MIN_SHARD_ROW_COUNT, MAX_SHARD_COUNT = 48, 16
MIN_FORK_JOIN_WEIGHT_COUNT = 1 << 15  # A smaller GEMM does not amortize the handoff to pool threads.

Phase = list[CallList]  # The calls of each worker, up to a barrier.


@dataclass(frozen=True)
class ProgramConfig:
    """All that a program depends on, except the worker count."""

    plan: Plan
    parameter_buffers: tuple[Buffer, ...]
    machine: Machine
    itemsize: int
    batch_size: int
    matmul_format: MatmulFormat = "native"
    pool_thread_count: int = 0  # Threads to which a single worker posts columns of large GEMMs.

    def estimate_min_seconds(self, row_count: int) -> float:
        """Assumes one core that does two vector multiply-adds per cycle, at 4 GHz."""
        lane_count = self.machine.vector_bytes // self.itemsize * (1 if self.matmul_format == "native" else 2)
        return row_count * self.plan.multiply_add_count / (lane_count * 2 * 4e9)

    @property
    def shard_count(self) -> int:
        """The batch is split into this many shards, each with a partial gradient.

        If the parameters are small relative to the activations, partial gradients are cheaper to move between cores.
        """
        if not self.plan.update_stages or any(isinstance(op, ScatterAdd) for op in self.plan.operations):
            return 1
        parameter_count = sum((buffer.row_count or 0) * buffer.width for buffer in self.parameter_buffers)
        total_width = sum(buffer.width for buffer in self.parameter_buffers)
        shard_row_count = max(MIN_SHARD_ROW_COUNT, 2 * parameter_count // total_width)
        return min(MAX_SHARD_COUNT, round_down_to_power_of_two(max(self.batch_size // shard_row_count, 1)))


def round_down_to_power_of_two(count: int) -> int:
    return 1 << count.bit_length() - 1


def _shard_gemm(op: Compute, shard_count: int) -> tuple[list[Compute], Compute]:
    """Return a GEMM for each shard that stores a partial result, and the operation that consumes their sum."""
    assert op.matmul
    name = get_written_buffers(op)[0].name
    partial_results = [Buffer(f"{name} shard {index}", op.row_count, op.width) for index in range(shard_count)]
    identity = Formula.from_values([read_matmul(op.matmul)], [MatmulResult()])
    shard_gemms = [
        replace(op, formula=identity, reads=(MatmulResult(),), writes=(buffer.view,)) for buffer in partial_results
    ]
    inputs = [
        reduce(add, map(read_buffer, partial_results)) if source == MatmulResult() else create_leaf(source)
        for source in op.reads
    ]
    values = op.formula.evaluate({**NUMPY_FUNCTIONS, "constant": to_value}, inputs)
    reads = tuple(find_leaf_sources(*values))
    return shard_gemms, replace(op, formula=Formula.from_values(values, reads), reads=reads, matmul=None)


class _Scheduler:
    def __init__(self, config: ProgramConfig, worker_count: int) -> None:
        self._config, self._plan, self._worker_count = config, config.plan, worker_count
        self._assembler = Assembler(config.machine, config.itemsize)
        parameter_offsets, _ = compute_layout(config.parameter_buffers, config.itemsize)
        self._layout = BufferLayout(self._assembler, parameter_offsets)
        self._selector = GemmSelector(
            config.plan, config.machine, config.itemsize, config.batch_size, config.matmul_format
        )
        self._lowering = OpLowering(self._layout, self._selector)
        self._partitioner = WorkPartitioner(self._selector, worker_count)
        self._whole_batch = BatchBuffers("batch", Span(0, config.batch_size))
        # The memory key is the worker's index, so that its shards reuse buffers that are already in its cache.
        shard_rows = split_evenly(self._whole_batch.rows, config.shard_count, alignment=2)
        self._shards = [
            BatchBuffers(index * worker_count // len(shard_rows), rows) for index, rows in enumerate(shard_rows)
        ]

    def build_image(self) -> ProgramImage:
        update_stages, shard_gemms = (
            self._shard_update_stages() if len(self._shards) > 1 else (self._plan.update_stages, [])
        )
        row_phase = self._schedule_shards(shard_gemms) if shard_gemms else self._schedule_whole_batch()
        phases = [
            *map(self._schedule_stage, self._plan.setup_stages),
            row_phase,
            *map(self._schedule_stage, update_stages),
        ]
        programs = []
        for worker_index, packing_calls in enumerate(self._schedule_parameter_packing()):
            body: CallList = []
            for phase in phases:
                # Other workers may have left the last barrier and started the next step.
                body += phase[worker_index] + self._lower_barrier(
                    worker_index, stop_delay_steps=2 if phase is phases[-1] else 1
                )
            programs.append(WorkerProgram(packing_calls + self._lower_barrier(worker_index, stop_delay_steps=0), body))
        return self._assembler.create_image(programs, self._layout.loss_accumulator_bytes)

    def _schedule_parameter_packing(self) -> Phase:
        """The caller may have changed the parameters since the last launch."""
        phase: Phase = [[] for _ in range(self._worker_count)]
        for buffer in self._selector.packings:
            if buffer.space == PARAMETERS:
                worker_rows = split_evenly(Span(0, buffer.row_count or 0), self._worker_count, ROW_ALIGNMENT)
                for calls, rows in zip(phase, worker_rows, strict=True):
                    calls += self._lowering.lower_packing([buffer], self._whole_batch, rows)
        return phase

    def _shard_update_stages(self) -> tuple[list[Stage], list[list[Compute]]]:
        """Split each GEMM that sums over the batch. Return the new stages, and each GEMM's version for each shard."""
        shard_gemms: list[list[Compute]] = []

        def shard_operation(op: Compute | ScatterAdd) -> Compute | ScatterAdd:
            if not (isinstance(op, Compute) and op.matmul and op.matmul.k_size is None):
                return op
            gemms, reduction = _shard_gemm(op, len(self._shards))
            shard_gemms.append(gemms)
            return reduction

        stages = [tuple(tuple(map(shard_operation, chain)) for chain in stage) for stage in self._plan.update_stages]
        return stages, shard_gemms

    def _schedule_shards(self, shard_gemms: list[list[Compute]]) -> Phase:
        phase: Phase = [[] for _ in range(self._worker_count)]
        for worker_index, calls in enumerate(phase):
            shards = [shard for shard in self._shards if shard.memory_key == worker_index]
            for shard, next_shard in pairwise([*shards, *shards[:1]]):
                chains = [(gemms[self._shards.index(shard)],) for gemms in shard_gemms]
                partition = [WorkItem(chain, Span(0, get_chain_row_count(chain))) for chain in chains]
                calls += self._lower_row_operations(worker_index, shard, shard.rows, next_shard.rows)
                calls += self._lower_partition(worker_index, shard, partition)
        return phase

    def _schedule_whole_batch(self) -> Phase:
        """Workers that get no rows of a small batch steal tasks from its large GEMMs."""
        active_count = min(self._worker_count, max(1, self._config.batch_size // ROW_ALIGNMENT))
        worker_rows = split_evenly(self._whole_batch.rows, active_count, ROW_ALIGNMENT)
        phase = [
            self._lower_row_operations(index, self._whole_batch, rows, rows) for index, rows in enumerate(worker_rows)
        ]
        return phase + [[] for _ in range(self._worker_count - active_count)]

    def _schedule_stage(self, stage: Stage) -> Phase:
        partitions = self._partitioner.partition_stage(stage, self._config.batch_size)
        return [
            self._lower_partition(index, self._whole_batch, partition) for index, partition in enumerate(partitions)
        ]

    def _lower_row_operations(self, worker_index: int, batch: BatchBuffers, rows: Span, next_rows: Span) -> CallList:
        """Gather `rows`, run the forward and backward passes, and store the outputs. `next_rows` are prefetched."""
        plan, lowering, calls = self._plan, self._lowering, CallList()
        last_writers = {buffer: op for op in plan.row_operations for buffer in get_written_buffers(op)}
        first_dense_index = int(plan.sparse_width is not None)  # The job's arrays are a CSR input, inputs, outputs.
        blocks = [*split_into_blocks(rows, ROW_BLOCK_SIZE), *split_into_blocks(next_rows, ROW_BLOCK_SIZE)[:1]]
        for block, next_block in pairwise(blocks):
            for array_index, buffer in enumerate(plan.inputs, first_dense_index):
                calls += lowering.lower_gather(buffer, array_index, batch, block, next_block)
                calls += lowering.lower_packing([buffer], batch, block)
            for op in plan.row_operations:
                final_buffers = [buffer for buffer in get_written_buffers(op) if last_writers[buffer] is op]
                if isinstance(op, Compute) and op.matmul:
                    task_columns = self._split_gemm_columns(op, block.size)
                    tasks = [lowering.lower_gemm(op, batch, block, columns, final_buffers) for columns in task_columns]
                    calls += lowering.lower_a_quantization(op, batch, block)
                    calls += self._lower_parallel_tasks(worker_index, tasks)
                else:
                    calls += lowering.lower_operation(op, batch, block)
                calls += lowering.lower_packing(final_buffers, batch, block, op)
            for array_index, buffer in enumerate(plan.outputs, first_dense_index + len(plan.inputs)):
                calls += lowering.lower_store_output(buffer, array_index, batch, block)
        return calls

    def _split_gemm_columns(self, op: Compute, row_count: int) -> list[Span]:
        assert op.matmul
        if self._config.pool_thread_count and op.width * (op.matmul.k_size or 0) >= MIN_FORK_JOIN_WEIGHT_COUNT:
            return self._partitioner.split_columns(op, 1 + self._config.pool_thread_count)
        return self._partitioner.split_gemm_into_tasks(op, row_count)

    def _lower_partition(self, worker_index: int, batch: BatchBuffers, partition: list[WorkItem]) -> CallList:
        """Run a stage's chains on some rows of the parameters, summing over the rows of `batch`."""
        tasks: list[CallList] = []
        for items in self._partitioner.split_into_tasks(partition, batch.rows.size):
            tasks.append(calls := [])
            for chain, rows in items:
                outputs = get_chain_outputs(chain)
                for op in chain:
                    calls += self._lowering.lower_operation(op, batch, rows, outputs)
                calls += self._lowering.lower_packing(outputs, batch, rows, chain[-1])
        return self._lower_parallel_tasks(worker_index, tasks)

    def _lower_parallel_tasks(self, worker_index: int, tasks: list[CallList]) -> CallList:
        """`tasks` must be independent. They are posted to pool threads, or else on the worker's task queue."""
        if len(tasks) == 1:
            return tasks[0]
        assemble_call, payload = self._assembler.assemble_call, list[int]()
        if self._config.pool_thread_count:
            *posted_tasks, own_task = tasks
            for task in posted_tasks:
                payload += assemble_call(driver.emit_call_group, (), {}, [*task, END_MARKER])
            arguments = {"posted_call_count": len(posted_tasks), "idle_spin_count": thread_pool.IDLE_SPIN_COUNT}
            return assemble_call(thread_pool.emit_fork_join, (), arguments, [*payload, *own_task, END_MARKER])
        for task in tasks:
            payload += encode_task(task)
        arguments = {"queue": self._get_queue_address(worker_index)}
        return assemble_call(work_stealing.emit_run_tasks, (), arguments, [*payload, END_MARKER])

    def _lower_barrier(self, worker_index: int, stop_delay_steps: int) -> CallList:
        if self._worker_count == 1:
            return []
        arguments = {
            "queues": self._get_queue_address(0),
            "queue_count": self._worker_count,
            "worker_index": worker_index,
            "stop_delay_steps": stop_delay_steps,
        }
        return self._assembler.assemble_call(work_stealing.emit_barrier, (), arguments)

    def _get_queue_address(self, worker_index: int) -> int:
        queues = ScratchRegion("task queues", self._worker_count * sizeof(TaskQueue))
        return self._assembler.get_address(queues) + worker_index * sizeof(TaskQueue)


@lru_cache(maxsize=64)
def build_image(config: ProgramConfig, worker_count: int) -> ProgramImage:
    return _Scheduler(config, worker_count).build_image()
