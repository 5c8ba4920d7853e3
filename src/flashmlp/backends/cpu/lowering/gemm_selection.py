"""Select each GEMM's kernel and packing from the plan's shapes, and never from the thread count."""

from collections.abc import Sequence
from typing import NamedTuple

from flashmlp.backends.base import MatmulFormat
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.backends.cpu.codegen.structs import QUANTIZED_BLOCK_SIZE
from flashmlp.backends.cpu.kernels.gather_scatter import PrefetchedArray
from flashmlp.backends.cpu.kernels.packing import Packing
from flashmlp.backends.cpu.kernels.quantization import GROUP_SIZE, PANEL_WIDTH
from flashmlp.ir.plan import (
    Buffer,
    ColumnIndex,
    Compute,
    LossAccumulator,
    Plan,
    View,
    get_read_buffers,
    get_written_buffers,
)

# Beyond these limits, an optimization costs more than it saves.
MAX_DOT_KERNEL_ROW_COUNT = 6  # The alternative is a transposed copy of the weights.
MIN_BF16_DIMENSION, MIN_BF16_WEIGHT_COUNT = 8, 512

MIN_SKIPPING_WEIGHT_VECTOR_COUNT, MIN_SKIPPING_K_SIZE, MIN_SKIPPING_VECTOR_COUNT = 512, 48, 6
MIN_PREFETCH_BATCH_SIZE, MIN_PREFETCH_WIDTH = 9, 32
RELU_DENSITY = 0.5

BF16_PANELS = Packing("rows", has_panels=True)
TRANSPOSED_BF16_PANELS = Packing("columns", is_transposed=True, has_panels=True)
TRANSPOSED_PANELS = Packing(None, is_transposed=True, has_panels=True)
INT16_PANELS = Packing(None, has_panels=True, is_int16=True)
TRANSPOSED_INT16_PANELS = INT16_PANELS._replace(is_transposed=True)


class GemmOperand(NamedTuple):
    buffer: Buffer | None  # None stands for a matrix of ones.
    is_k_along_rows: bool  # k indexes the buffer's rows.
    packing: Packing | None = None


class GemmStrategy(NamedTuple):
    a: GemmOperand
    b: GemmOperand
    uses_dot_kernel: bool = False
    uses_bf16_pairs: bool = False

    @property
    def uses_int16(self) -> bool:
        return self.b.packing is not None and self.b.packing.is_int16

    @property
    def relative_speed(self) -> int:
        """The approximate throughput relative to the native format."""
        return 2 if self.uses_bf16_pairs or self.uses_int16 else 1


def is_vectorized_over_rows(op: Compute) -> bool:
    """Return whether all operands are contiguous single columns, which kernels treat as single rows."""
    return op.width == 1 and not any(
        isinstance(operand, ColumnIndex) or (isinstance(operand, View) and not operand.is_whole)
        for operand in (*op.reads, *op.writes)
    )


class GemmSelector:
    def __init__(
        self, plan: Plan, machine: Machine, itemsize: int, batch_size: int, matmul_format: MatmulFormat
    ) -> None:
        self.machine, self.itemsize, self.lane_count = machine, itemsize, machine.vector_bytes // itemsize
        self.batch_size, self._matmul_format = batch_size, matmul_format
        self._zero_heavy_results = _find_zero_heavy_results(plan)
        self._zero_heavy_buffers = self._zero_heavy_results.union(plan.inputs)  # An input may be one-hot.
        self._loss_buffers = _find_loss_buffers(plan)
        self.array_prefetches = _select_array_prefetches(plan) if batch_size >= MIN_PREFETCH_BATCH_SIZE else {}
        self.packings: dict[Buffer, dict[Packing, None]] = {}  # Each value is an ordered set.
        gemms = [op for op in plan.operations if isinstance(op, Compute) and op.matmul]
        for operand in self._list_operands(gemms):
            if operand.buffer and operand.packing:
                self.packings.setdefault(operand.buffer, {})[operand.packing] = None
        # These must be stored, since they are not only read through fused packings.
        self.materialized_buffers = {
            *plan.outputs,
            *(buffer for op in plan.operations for buffer in get_read_buffers(op)),
            *(
                operand.buffer
                for operand in self._list_operands(gemms)
                if not (operand.packing and operand.packing.is_fusable)
            ),
        }

    def _list_operands(self, gemms: Sequence[Compute]) -> list[GemmOperand]:
        return [operand for strategy in map(self.select_strategy, gemms) for operand in (strategy.a, strategy.b)]

    def select_strategy(self, op: Compute) -> GemmStrategy:
        assert op.matmul
        left, right, transpose_left, transpose_right = op.matmul
        a, b = GemmOperand(left, transpose_left or not left), GemmOperand(right, not transpose_right)
        m_size, n_size, k_size = op.row_count or self.batch_size, op.width, op.matmul.k_size or self.batch_size
        if left is None:
            # A bias gradient is summed from the bfloat16 copy, if the weight gradient needs that copy anyway.
            has_bf16_copy = BF16_PANELS in self.packings.get(right, ())
            b = b._replace(packing=BF16_PANELS if has_bf16_copy else None)
            return GemmStrategy(a, b, uses_dot_kernel=n_size == 1, uses_bf16_pairs=has_bf16_copy)
        if is_vectorized_over_rows(op):
            # The transposed GEMV swaps the operands.
            return GemmStrategy(b, a, uses_dot_kernel=not a.is_k_along_rows and left.width > 1)
        weight_count = (op.row_count or k_size) * n_size
        if (
            self._matmul_format == "bfloat16"
            and min(m_size, n_size, k_size) >= MIN_BF16_DIMENSION
            and weight_count >= MIN_BF16_WEIGHT_COUNT
        ):
            a = a._replace(packing=Packing("rows" if a.is_k_along_rows else "columns"))
            b = b._replace(packing=BF16_PANELS if b.is_k_along_rows else TRANSPOSED_BF16_PANELS)
            return GemmStrategy(a, b, uses_bf16_pairs=True)
        # The columns of an int16 result share a scale, but targets and probabilities differ widely in magnitude.
        if self._matmul_format == "int16" and self._loss_buffers.isdisjoint([right, *get_written_buffers(op)]):
            density = RELU_DENSITY if left in self._zero_heavy_results else 1
            if _is_int16_faster(m_size, n_size, k_size, density):
                packing = INT16_PANELS if b.is_k_along_rows else TRANSPOSED_INT16_PANELS
                return GemmStrategy(a, b._replace(packing=packing))
        if b.is_k_along_rows or right.width == 1:
            return GemmStrategy(a, b)
        if m_size <= MAX_DOT_KERNEL_ROW_COUNT:
            return GemmStrategy(a, b, uses_dot_kernel=True)
        return GemmStrategy(a, b._replace(packing=TRANSPOSED_PANELS))

    def may_skip_zeros(self, op: Compute) -> bool:
        """Zero skipping compiles one more kernel, and is slower than the 16-bit formats."""
        assert op.matmul
        strategy, k_size = self.select_strategy(op), op.matmul.k_size or self.batch_size
        is_wide = op.width > (MIN_SKIPPING_VECTOR_COUNT - 1) * self.lane_count
        is_large = is_wide and (op.row_count or k_size) * op.width >= MIN_SKIPPING_WEIGHT_VECTOR_COUNT * self.lane_count
        if self.batch_size == 1 and op.row_count is None:
            return is_large
        is_promising = strategy.a.buffer in self._zero_heavy_buffers and self.machine.zero_skipping_mr > 0
        return is_large and is_promising and k_size >= MIN_SKIPPING_K_SIZE and strategy.relative_speed == 1

    def select_fused_packings(self, op: Compute, final_buffers: Sequence[Buffer]) -> dict[tuple[Buffer, Packing], int]:
        """Return the copies of `final_buffers` that `op` packs tile by tile, each with the index of its result."""
        if (
            not op.matmul
            or is_vectorized_over_rows(op)
            or self.select_strategy(op).uses_dot_kernel
            or self.select_strategy(op).uses_int16
            or self.may_skip_zeros(op)
        ):
            return {}
        return {
            (view.buffer, packing): result_index
            for result_index, view in enumerate(op.writes)
            if isinstance(view, View) and view.is_whole and view.buffer in final_buffers
            for packing in self.packings.get(view.buffer, ())
            if packing.is_fusable
        }


def _is_int16_faster(m_size: int, n_size: int, k_size: int, density: float) -> bool:
    """Compare estimates in cycles, assuming two loads and two multiplies per cycle. The constants were fitted on Zen 3.

    `density` is the fraction of A that is not zero.
    """
    vector_count, panel_count = -(-n_size // GROUP_SIZE), -(-n_size // PANEL_WIDTH)
    term_cycles = max(2, (vector_count + panel_count) / 2) * 1.1
    block_cycles = 25 + 25 * panel_count + 2.5 * vector_count  # Quantization, mispredictions and widening.
    row_cycles = density * k_size * term_cycles + -(-k_size // QUANTIZED_BLOCK_SIZE) * block_cycles
    quantize_b_cycles = k_size * (4 * vector_count + 10)
    return m_size * row_cycles + quantize_b_cycles < m_size * k_size * -(-n_size // 8) / 2


def _select_array_prefetches(plan: Plan) -> dict[Compute, tuple[PrefetchedArray, int]]:
    """Return the GEMMs of a prediction that prefetch one of the caller's arrays, each with the array's index."""
    gemms = [
        op for op in plan.row_operations if isinstance(op, Compute) and op.matmul and not is_vectorized_over_rows(op)
    ]
    prefetches: dict[Compute, tuple[PrefetchedArray, int]] = {}
    if gemms and plan.outputs and plan.sparse_width is None:
        first_gemm, last_gemm, x = gemms[0], gemms[-1], plan.inputs[0]
        if last_gemm.width == plan.outputs[0].width >= MIN_PREFETCH_WIDTH:
            prefetches[last_gemm] = "output", len(plan.inputs)
        if first_gemm.matmul and first_gemm.matmul.left == x and x.width >= MIN_PREFETCH_WIDTH:
            prefetches[first_gemm] = "input", 0
    return prefetches


def _find_loss_buffers(plan: Plan) -> set[Buffer]:
    """Return the operands of the loss, among them the logits and their gradient."""
    return {
        buffer
        for op in plan.row_operations
        if isinstance(op, Compute) and any(isinstance(target, LossAccumulator) for target in op.writes)
        for buffer in (*get_read_buffers(op), *get_written_buffers(op))
    }


def _find_zero_heavy_results(plan: Plan) -> set[Buffer]:
    """Return the buffers that often have many zeros: results of a ReLU, its derivative or dropout."""
    buffers: set[Buffer] = set()
    for op in plan.row_operations:
        if not isinstance(op, Compute):
            continue
        nodes, is_zero_heavy = op.formula.nodes, list[bool]()
        for name, *arguments in nodes:
            if name == "input":
                is_zero_heavy.append(isinstance(source := op.reads[arguments[0]], View) and source.buffer in buffers)
            elif name in ("maximum", "where"):
                is_zero_heavy.append(any(nodes[argument] == ("constant", 0) for argument in arguments))
            else:
                is_zero_heavy.append(name == "multiply" and any(is_zero_heavy[argument] for argument in arguments))
        results = zip(op.writes, op.formula.results, strict=True)
        buffers.update(view.buffer for view, node in results if is_zero_heavy[node] and isinstance(view, View))
    return buffers
