"""Lower one operation of a plan, on a range of its rows, to kernel calls."""

from collections.abc import Sequence

from flashmlp.backends.cpu.codegen.structs import CallList
from flashmlp.backends.cpu.kernels import elementwise, gather_scatter
from flashmlp.backends.cpu.kernels.packing import emit_pack
from flashmlp.backends.cpu.lowering.buffer_layout import (
    BatchBuffers,
    BufferLayout,
    Span,
    get_descriptor_arguments,
    get_extent_arguments,
)
from flashmlp.backends.cpu.lowering.gemm_lowering import GemmLowering
from flashmlp.backends.cpu.lowering.gemm_selection import GemmSelector
from flashmlp.backends.cpu.lowering.int16_lowering import Int16Lowering
from flashmlp.backends.cpu.lowering.program import ScratchRegion
from flashmlp.ir.plan import Buffer, Compute, RepeatColumns, RowOperation, ScatterAdd, SegmentSum, SparseMatmul
from flashmlp.model.parameters import round_up_to_cache_lines
from flashmlp.symbolic import REDUCTIONS

MAX_TRANSPOSED_OPERAND_COUNT = 12
SPARSE_INPUT_INDEX = 0  # Among the job's arrays.


class OpLowering:
    """`final_buffers` are those that no later operation writes, and that may therefore be packed."""

    def __init__(self, layout: BufferLayout, selector: GemmSelector) -> None:
        self._layout, self._selector, self._assembler = layout, selector, layout.assembler
        self._int16 = Int16Lowering(layout, selector)

    def lower_operation(
        self, op: RowOperation | ScatterAdd, batch: BatchBuffers, rows: Span, final_buffers: Sequence[Buffer] = ()
    ) -> CallList:
        match op:
            case Compute(matmul=None):
                return self._lower_elementwise(op, batch, rows)
            case Compute():
                calls = self.lower_a_quantization(op, batch, rows)
                return calls + self.lower_gemm(op, batch, rows, Span(0, op.width), final_buffers)
            case ScatterAdd():
                return self._lower_scatter_add(op, batch, rows)
            case SparseMatmul():
                return self._lower_sparse_matmul(op, batch, rows)
            case RepeatColumns() | SegmentSum():
                return self._lower_segment_operation(op, batch, rows)

    def lower_a_quantization(self, op: Compute, batch: BatchBuffers, rows: Span) -> CallList:
        """Return the calls that precede the GEMM's tasks."""
        return (
            self._int16.lower_a_quantization(op, batch, rows) if self._selector.select_strategy(op).uses_int16 else []
        )

    def lower_gemm(
        self, op: Compute, batch: BatchBuffers, rows: Span, columns: Span, final_buffers: Sequence[Buffer]
    ) -> CallList:
        """`columns` must start at a panel boundary."""
        if self._selector.select_strategy(op).uses_int16:
            return self._int16.lower_gemm(op, batch, rows, columns)
        return GemmLowering(self._layout, self._selector, op, batch, rows, columns, final_buffers).lower()

    def lower_gather(
        self, buffer: Buffer, array_index: int, batch: BatchBuffers, rows: Span, next_rows: Span
    ) -> CallList:
        """Fill `buffer` from one of the job's arrays, and prefetch `next_rows`, which may be in the next batch."""
        arguments = get_extent_arguments("m", rows, is_batch_axis=True) | get_descriptor_arguments(array_index)
        arguments |= self._layout.locate_matrix("out", buffer, batch, rows.start)
        next_batch_offset = next_rows.start + self._selector.batch_size * (next_rows.start <= rows.start)
        arguments |= {"n_size": buffer.width, "next_batch_offset": next_batch_offset, "next_row_count": next_rows.size}
        return self._assembler.assemble_call(gather_scatter.emit_gather, (), arguments)

    def lower_store_output(self, buffer: Buffer, array_index: int, batch: BatchBuffers, rows: Span) -> CallList:
        arguments = get_extent_arguments("m", rows, is_batch_axis=True) | get_descriptor_arguments(array_index)
        arguments |= self._layout.locate_matrix("source", buffer, batch, rows.start) | {"n_size": buffer.width}
        return self._assembler.assemble_call(gather_scatter.emit_store_output, (buffer.width == 1,), arguments)

    def lower_packing(
        self,
        buffers: Sequence[Buffer],
        batch: BatchBuffers,
        rows: Span,
        producer: RowOperation | ScatterAdd | None = None,
    ) -> CallList:
        """Refresh the packed copies of `buffers`, except those that are fused into `producer`."""
        fused_packings = (
            self._selector.select_fused_packings(producer, buffers) if isinstance(producer, Compute) else {}
        )
        calls: CallList = []
        for buffer in buffers:
            for packing in self._selector.packings.get(buffer, ()):
                if packing.is_int16:
                    calls += self._int16.lower_b_quantization(buffer, packing, batch, rows)
                elif (buffer, packing) not in fused_packings:
                    arguments = get_extent_arguments("m", rows, is_batch_axis=buffer.row_count is None)
                    arguments |= get_extent_arguments("n", Span(0, buffer.width))
                    arguments |= self._layout.locate_matrix("source", buffer, batch, rows.start)
                    arguments |= self._layout.locate_packed_copy("out", buffer, packing, batch, rows.start)
                    calls += self._assembler.assemble_call(emit_pack, (packing,), arguments)
        return calls

    def _lower_elementwise(self, op: Compute, batch: BatchBuffers, rows: Span) -> CallList:
        spec, arguments = self._layout.locate_formula_operands(op, batch, rows, Span(0, op.width))
        emit = elementwise.emit_elementwise
        if any(name in REDUCTIONS for name, *_ in op.formula.nodes):
            row_stride = round_up_to_cache_lines(op.width * self._layout.itemsize)
            byte_count = len(elementwise.find_spilled_nodes(op.formula)) * row_stride
            spill_buffer = ScratchRegion((id(op), batch.memory_key, rows.start), byte_count)
            arguments |= {
                "spill_buffer": self._assembler.get_address(spill_buffer),
                "spill_buffer_row_stride": row_stride,
            }
            if op.width <= self._layout.lane_count and len(op.reads) + len(op.writes) <= MAX_TRANSPOSED_OPERAND_COUNT:
                emit = elementwise.emit_transposed_reduction
        return self._assembler.assemble_call(emit, (spec,), arguments)

    def _lower_scatter_add(self, op: ScatterAdd, batch: BatchBuffers, out_rows: Span) -> CallList:
        arguments = get_extent_arguments("m", batch.rows, is_batch_axis=True) | get_descriptor_arguments(
            SPARSE_INPUT_INDEX
        )
        arguments |= self._layout.locate_matrix("out", op.out, batch)
        arguments |= self._layout.locate_matrix("gradient", op.gradient, batch, batch.rows.start)
        arguments |= {"segment_width": op.out.width, "table_row_count": op.out.row_count or 0}
        arguments |= {"out_start_row": out_rows.start, "out_stop_row": out_rows.stop}
        if op.codes:
            arguments |= self._layout.locate_matrix("codes", op.codes, batch, batch.rows.start) | {
                "n_size": op.codes.width
            }
        return self._assembler.assemble_call(
            gather_scatter.emit_scatter_add, (op.codes is None, op.out.width == 1), arguments
        )

    def _lower_sparse_matmul(self, op: SparseMatmul, batch: BatchBuffers, rows: Span) -> CallList:
        arguments = get_extent_arguments("m", rows, is_batch_axis=True) | get_descriptor_arguments(SPARSE_INPUT_INDEX)
        arguments |= self._layout.locate_matrix("out", op.out, batch, rows.start)
        arguments |= self._layout.locate_matrix("weights", op.weights, batch) | {"n_size": op.out.width}
        return self._assembler.assemble_call(gather_scatter.emit_sparse_matmul, (op.out.width == 1,), arguments)

    def _lower_segment_operation(self, op: RepeatColumns | SegmentSum, batch: BatchBuffers, rows: Span) -> CallList:
        segment_count, total_width = sorted((op.source.width, op.out.width))
        arguments = get_extent_arguments("m", rows, is_batch_axis=True)
        arguments |= self._layout.locate_matrix("out", op.out, batch, rows.start)
        arguments |= self._layout.locate_matrix("source", op.source, batch, rows.start)
        arguments |= {"n_size": segment_count, "segment_width": total_width // segment_count}
        if isinstance(op, SegmentSum):
            return self._assembler.assemble_call(gather_scatter.emit_segment_sum, (), arguments)
        if op.table:
            arguments |= self._layout.locate_matrix("table", op.table, batch) | {
                "table_row_count": op.table.row_count or 0
            }
        return self._assembler.assemble_call(gather_scatter.emit_repeat_columns, (op.table is not None,), arguments)
