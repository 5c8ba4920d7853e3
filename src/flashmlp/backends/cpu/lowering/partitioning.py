"""The cost model, which splits work into a static partition for each worker, and those into stealable tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from flashmlp.backends.cpu.kernels import quantization, zero_skipping_gemm
from flashmlp.backends.cpu.lowering.buffer_layout import Span
from flashmlp.backends.cpu.lowering.gemm_selection import GemmSelector, is_vectorized_over_rows
from flashmlp.ir.plan import Buffer, Chain, Compute, ScatterAdd, Stage, get_written_buffers

ROW_ALIGNMENT = 16  # The largest lane count: a single column may only be split between vectors.
MAX_WEIGHT_BLOCK_BYTES = 1 << 19  # A block is updated, then packed while it is in the cache.
# Costs are in vector multiply-adds.
CALL_COST, MIN_TASK_COST = 50, 12_000
TASKS_PER_PARTITION = 12
MIN_COSTED_ROW_COUNT = 8  # Fewer rows take as long, since loading the weights dominates.


class WorkItem(NamedTuple):
    chain: Chain
    rows: Span


def split_evenly(span: Span, part_count: int, alignment: int) -> list[Span]:
    """Return nearly equal parts that start at multiples of `alignment`. Some may be empty."""
    starts = [
        min(span.size, round(span.size * index / part_count / alignment) * alignment) for index in range(part_count)
    ]
    return [Span(span.start + start, stop - start) for start, stop in pairwise([*starts, span.size])]


def split_into_blocks(span: Span, target_size: int) -> list[Span]:
    """Return nonempty blocks that start at both a vector and a tile boundary."""
    if not span.size:
        return []
    alignment = 3 * ROW_ALIGNMENT
    block_count = -(-span.size // max(target_size, alignment))
    return [block for block in split_evenly(span, block_count, alignment) if block.size]


def get_chain_row_count(chain: Chain) -> int:
    return (chain[0].row_count if isinstance(chain[0], Compute) else chain[0].out.row_count) or 0


def get_chain_outputs(chain: Chain) -> list[Buffer]:
    return [buffer for op in chain for buffer in get_written_buffers(op)]


@dataclass(frozen=True)
class WorkPartitioner:
    selector: GemmSelector
    worker_count: int

    def estimate_cost(self, chain: Chain, batch_size: int) -> float:
        cost, row_count, lane_count = 0.0, get_chain_row_count(chain), self.selector.lane_count
        for op in chain:
            if not isinstance(op, Compute):
                continue
            is_transposed = is_vectorized_over_rows(op)
            vector_count = row_count / lane_count if is_transposed else row_count * -(-op.width // lane_count)
            matmul_cost = 0
            if op.matmul:
                matmul_cost = op.matmul.k_size or batch_size
                if (relative_speed := self.selector.select_strategy(op).relative_speed) > 1:
                    matmul_cost //= relative_speed
                elif is_transposed or row_count == 1:  # A GEMV is bound by loads.
                    matmul_cost *= 3
            cost += CALL_COST + vector_count * (matmul_cost + len(op.formula.nodes))
        return cost

    def partition_stage(self, stage: Stage, batch_size: int) -> list[list[WorkItem]]:
        """Concatenate the chains' rows, and return a contiguous partition of equal cost for each worker."""
        costs = [self.estimate_cost(chain, batch_size) for chain in stage]
        cost_boundaries = [sum(costs) * index / self.worker_count for index in range(1, self.worker_count)]
        partitions: list[list[WorkItem]] = [[] for _ in range(self.worker_count)]
        for chain, cost, cumulative_cost in zip(stage, costs, accumulate(costs), strict=True):
            row_count = get_chain_row_count(chain)
            needs_alignment = any(
                self.selector.packings.get(buffer) or buffer.width == 1 for buffer in get_chain_outputs(chain)
            )
            alignment = ROW_ALIGNMENT if needs_alignment else 2
            max_fraction = 1 - min(alignment / row_count, 1) / 2  # A later boundary rounds up to the chain's end.
            fractions = [(boundary - cumulative_cost + cost) / cost for boundary in cost_boundaries]
            row_boundaries = [
                row_count if fraction > max_fraction else max(0, round(fraction * row_count / alignment) * alignment)
                for fraction in fractions
            ]
            for partition, (start, stop) in zip(partitions, pairwise([0, *row_boundaries, row_count]), strict=True):
                if stop > start:
                    partition.append(WorkItem(chain, Span(start, stop - start)))
        return partitions

    def split_into_tasks(self, partition: Sequence[WorkItem], batch_size: int) -> list[list[WorkItem]]:
        """The cheapest tasks come last, so that workers finish together."""
        row_costs = [self.estimate_cost(chain, batch_size) / get_chain_row_count(chain) for chain, _ in partition]
        total_cost = sum(row_cost * item.rows.size for row_cost, item in zip(row_costs, partition, strict=True))
        is_stealable = self.worker_count > 1 and total_cost > 4 * MIN_TASK_COST
        costed_items: list[tuple[float, WorkItem]] = []
        for row_cost, (chain, rows) in zip(row_costs, partition, strict=True):
            row_bytes = max(buffer.width for buffer in get_chain_outputs(chain)) * self.selector.itemsize
            block_size = MAX_WEIGHT_BLOCK_BYTES // row_bytes
            if isinstance(chain[min(1, len(chain) - 1)], ScatterAdd):
                block_size = max(block_size, rows.size // 16)  # Each block scans the whole batch.
            elif is_stealable:
                block_size = min(block_size, int(max(MIN_TASK_COST, total_cost / TASKS_PER_PARTITION) / row_cost))
            costed_items += [
                (row_cost * block.size, WorkItem(chain, block)) for block in split_into_blocks(rows, block_size)
            ]
        if not is_stealable:
            return [[item for _, item in costed_items]]
        return [[item] for _, item in sorted(costed_items, key=lambda costed_item: -costed_item[0])]

    def split_columns(self, op: Compute, part_count: int, tile_width: int = 0) -> list[Span]:
        alignment = tile_width or self.selector.machine.panel_row_bytes // self.selector.itemsize
        return [columns for columns in split_evenly(Span(0, op.width), part_count, alignment) if columns.size]

    def split_gemm_into_tasks(self, op: Compute, row_count: int) -> list[Span]:
        """Return the columns of each task, for a GEMM on `row_count` rows of the batch."""
        assert op.matmul
        selector = self.selector
        row_cost = (
            op.width * (op.matmul.k_size or 0) // selector.lane_count // selector.select_strategy(op).relative_speed
        )
        max_task_count = max(TASKS_PER_PARTITION, self.worker_count) if self.worker_count > 1 else 1
        task_count = max(1, min(row_cost * max(row_count, MIN_COSTED_ROW_COUNT) // MIN_TASK_COST, max_task_count))
        tile_width = selector.machine.max_nr_vectors * selector.lane_count
        if selector.select_strategy(op).uses_int16:
            tile_width = quantization.PANEL_WIDTH
        elif selector.may_skip_zeros(op):
            tile_width = zero_skipping_gemm.NR_VECTORS * selector.lane_count
        return self.split_columns(op, task_count, tile_width)
