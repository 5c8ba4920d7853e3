"""Lower an int16 GEMM, and the quantization of its operands, to kernel calls."""

from ctypes import sizeof
from dataclasses import dataclass

from flashmlp.backends.cpu.codegen.structs import QUANTIZED_BLOCK_SIZE, CallList, QuantizedBlock
from flashmlp.backends.cpu.kernels import int16_gemm
from flashmlp.backends.cpu.kernels.packing import Packing
from flashmlp.backends.cpu.kernels.quantization import (
    GROUP_SIZE,
    PANEL_ROW_BYTES,
    PANEL_VECTORS,
    PANEL_WIDTH,
    emit_quantize_a,
    emit_quantize_b,
)
from flashmlp.backends.cpu.lowering.buffer_layout import (
    BatchBuffers,
    BufferLayout,
    KernelArguments,
    Span,
    get_extent_arguments,
    get_k_extent_arguments,
)
from flashmlp.backends.cpu.lowering.gemm_lowering import MIN_PREFETCH_BYTES, split_edge_tile
from flashmlp.backends.cpu.lowering.gemm_selection import GemmSelector
from flashmlp.backends.cpu.lowering.program import ScratchRegion
from flashmlp.ir.plan import Buffer, Compute
from flashmlp.model.parameters import CACHE_LINE_BYTES


def _count_blocks(size: int, block_size: int) -> int:
    return -(-size // block_size)


@dataclass(frozen=True)
class Int16Lowering:
    layout: BufferLayout
    selector: GemmSelector

    def lower_b_quantization(self, buffer: Buffer, packing: Packing, batch: BatchBuffers, rows: Span) -> CallList:
        panels, panel_stride, scales = self._locate_b(buffer, packing, batch)
        arguments = get_extent_arguments("m", rows, is_batch_axis=buffer.row_count is None)
        arguments |= get_extent_arguments("n", Span(0, buffer.width))
        arguments |= self.layout.locate_matrix("source", buffer, batch, rows.start)
        arguments |= {"out": panels, "out_panel_stride": panel_stride, "scales": scales}
        arguments["first_row"] = rows.start - batch.get_first_row(buffer)
        return self.layout.assembler.assemble_call(emit_quantize_b, (packing.is_transposed,), arguments)

    def lower_a_quantization(self, op: Compute, batch: BatchBuffers, rows: Span) -> CallList:
        """These calls must run after B's quantization, and before `lower_gemm` on these rows."""
        strategy, arguments = self.selector.select_strategy(op), self._locate_a(op, batch, rows)
        assert strategy.b.buffer and strategy.b.packing
        _, _, scales = self._locate_b(strategy.b.buffer, strategy.b.packing, batch)
        arguments |= self.layout.locate_a(strategy, batch, rows.start) | {"scales": scales}
        group_count = _count_blocks(min(arguments["k_size"], QUANTIZED_BLOCK_SIZE), GROUP_SIZE)
        options = group_count, strategy.a.is_k_along_rows, strategy.b.is_k_along_rows
        return self.layout.assembler.assemble_call(emit_quantize_a, options, arguments)

    def lower_gemm(self, op: Compute, batch: BatchBuffers, rows: Span, columns: Span) -> CallList:
        """`columns` must start at a multiple of PANEL_WIDTH."""
        b, itemsize, calls = self.selector.select_strategy(op).b, self.layout.itemsize, CallList()
        assert b.buffer and b.packing
        panels, panel_stride, scales = self._locate_b(b.buffer, b.packing, batch)
        a_arguments = self._locate_a(op, batch, rows)
        prefetches_operands = max(op.row_count or 0, a_arguments["k_size"]) * op.width * itemsize >= MIN_PREFETCH_BYTES
        row_block_size = _count_blocks(rows.size, _count_blocks(rows.size, int16_gemm.MAX_ROW_BLOCK_SIZE))
        for span, nr_vectors in split_edge_tile(columns, PANEL_VECTORS, GROUP_SIZE):
            spec, arguments = self.layout.locate_formula_operands(op, batch, rows, span)
            arguments |= a_arguments | {
                "b": panels + span.start // PANEL_WIDTH * panel_stride,
                "b_panel_stride": panel_stride,
                "scales": scales + span.start * itemsize,
                "row_block_size": row_block_size,
            }
            has_partial_vector = span.size % self.layout.lane_count > 0
            options = spec, nr_vectors, b.packing.is_transposed, prefetches_operands, has_partial_vector
            calls += self.layout.assembler.assemble_call(int16_gemm.emit_int16_gemm, options, arguments)
        return calls

    def _locate_a(self, op: Compute, batch: BatchBuffers, rows: Span) -> KernelArguments:
        """Each range of rows has its own blocks, so that tasks may run on any worker."""
        assert op.matmul
        k_arguments = get_k_extent_arguments(op.matmul, batch)
        row_stride = rows.size * sizeof(QuantizedBlock)
        byte_count = _count_blocks(k_arguments["k_size"], QUANTIZED_BLOCK_SIZE) * row_stride
        # One worker's GEMMs on rows of the batch run one after another, so those of equal size share memory.
        key = "quantized blocks", batch.memory_key, rows.start, id(op) if op.row_count else None
        return (
            {
                "blocks": self.layout.assembler.get_address(ScratchRegion(key, byte_count)),
                "blocks_row_stride": row_stride,
            }
            | get_extent_arguments("m", rows, is_batch_axis=op.row_count is None)
            | k_arguments
        )

    def _locate_b(self, buffer: Buffer, packing: Packing, batch: BatchBuffers) -> tuple[int, int, int]:
        """Return the address of the panels, their stride, and the address of the scales."""
        row_count = buffer.row_count or batch.rows.size
        k_size, n_size = (buffer.width, row_count) if packing.is_transposed else (row_count, buffer.width)
        panel_stride = _count_blocks(k_size, GROUP_SIZE) * GROUP_SIZE * PANEL_ROW_BYTES + CACHE_LINE_BYTES
        panel_bytes = _count_blocks(n_size, PANEL_WIDTH) * panel_stride
        scale_bytes = _count_blocks(row_count, GROUP_SIZE) * GROUP_SIZE * self.layout.itemsize
        panels = self.layout.get_scratch_address(buffer, batch, packing, panel_bytes + scale_bytes)
        return panels, panel_stride, panels + panel_bytes
