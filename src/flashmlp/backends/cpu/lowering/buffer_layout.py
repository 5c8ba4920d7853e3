"""Compute the addresses and strides of an operation's operands: buffers, packed copies and loss accumulators."""

from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from flashmlp.backends.cpu.codegen.kernel_builder import NO_BATCH_LIMIT
from flashmlp.backends.cpu.codegen.structs import get_descriptor_offset
from flashmlp.backends.cpu.kernels.elementwise import ElementwiseSpec, ReadMode, WriteMode
from flashmlp.backends.cpu.kernels.packing import Packing
from flashmlp.backends.cpu.lowering.gemm_selection import GemmOperand, GemmStrategy, is_vectorized_over_rows
from flashmlp.backends.cpu.lowering.program import Assembler, ConstantVector, ScratchRegion
from flashmlp.ir.plan import (
    WORKSPACE,
    Buffer,
    ColumnIndex,
    Compute,
    ComputeOperand,
    LossAccumulator,
    Matmul,
    Scalar,
    UniformRandom,
    View,
)
from flashmlp.model.parameters import CACHE_LINE_BYTES, compute_row_stride, round_up_to_cache_lines

KernelArguments = dict[str, int]
BF16_PAIR_OF_ONES = 1 + 0x3F80 / 2**23  # The float32 whose halves are both 1 in bfloat16.


class Span(NamedTuple):
    """A range of rows or columns."""

    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size


class BatchBuffers(NamedTuple):
    """The scratch buffers that hold `rows` of the batch. Instances with equal `memory_key` share their memory."""

    memory_key: Hashable
    rows: Span

    def get_first_row(self, buffer: Buffer) -> int:
        """Return the row that is stored at the start of `buffer`."""
        return self.rows.start if buffer.row_count is None else 0


class _PackedLayout(NamedTuple):
    address: int
    row_stride: int
    panel_stride: int


def get_extent_arguments(axis: str, span: Span, is_batch_axis: bool = False) -> KernelArguments:
    """Return what `KernelBuilder.load_extent` reads."""
    return {f"{axis}_size": span.size, f"{axis}_batch_offset": span.start if is_batch_axis else NO_BATCH_LIMIT}


def get_k_extent_arguments(matmul: Matmul, batch: BatchBuffers) -> KernelArguments:
    """A matmul without a fixed `k_size` sums over the rows of the batch."""
    span = Span(0, matmul.k_size) if matmul.k_size else batch.rows
    return get_extent_arguments("k", span, is_batch_axis=not matmul.k_size)


def get_descriptor_arguments(array_index: int) -> KernelArguments:
    return {"descriptor_offset": get_descriptor_offset(array_index)}


@dataclass
class BufferLayout:
    """Rows are counted from the start of the batch, and strides are in bytes."""

    assembler: Assembler
    parameter_offsets: dict[str, int]
    loss_accumulator_bytes: int = 0
    _loss_accumulator_offsets: dict[Hashable, int] = field(default_factory=dict)

    @property
    def itemsize(self) -> int:
        return self.assembler.itemsize

    @property
    def lane_count(self) -> int:
        return self.assembler.machine.vector_bytes // self.itemsize

    def locate_matrix(
        self, name: str, buffer: Buffer, batch: BatchBuffers, row: int = 0, column: int = 0
    ) -> KernelArguments:
        """A buffer of one row is broadcast."""
        row_stride = 0 if buffer.row_count == 1 else compute_row_stride(buffer.width, self.itemsize)
        offset = (row - batch.get_first_row(buffer)) * row_stride + column * self.itemsize
        return {name: self._get_base_address(buffer, batch) + offset, f"{name}_row_stride": row_stride}

    def _get_base_address(self, buffer: Buffer, batch: BatchBuffers) -> int:
        if buffer.space != WORKSPACE:
            return self.assembler.get_address(buffer.space) + self.parameter_offsets[buffer.name]
        byte_count = (buffer.row_count or batch.rows.size) * compute_row_stride(buffer.width, self.itemsize)
        return self.get_scratch_address(buffer, batch, None, byte_count)

    def get_scratch_address(self, buffer: Buffer, batch: BatchBuffers, packing: Packing | None, byte_count: int) -> int:
        key = buffer, packing, batch.memory_key if buffer.row_count is None else None
        return self.assembler.get_address(ScratchRegion(key, byte_count))

    def _get_packed_layout(self, buffer: Buffer, packing: Packing, batch: BatchBuffers) -> _PackedLayout:
        row_count, column_count = packing.get_paired_shape(buffer.row_count or batch.rows.size, buffer.width)
        if packing.is_transposed:
            row_count, column_count = -(-column_count // self.lane_count) * self.lane_count, row_count
        if packing.has_panels:
            row_stride = self.assembler.machine.panel_row_bytes
            panel_stride = row_count * row_stride + CACHE_LINE_BYTES
            byte_count = -(-column_count * self.itemsize // row_stride) * panel_stride
        else:
            row_stride, panel_stride = compute_row_stride(max(column_count, 2), self.itemsize), 0
            byte_count = row_count * row_stride
        return _PackedLayout(self.get_scratch_address(buffer, batch, packing, byte_count), row_stride, panel_stride)

    def locate_packed_copy(
        self, name: str, buffer: Buffer, packing: Packing, batch: BatchBuffers, row: int, column: int = 0
    ) -> KernelArguments:
        """`row` must be even, and `column` must start a panel."""
        address, row_stride, panel_stride = self._get_packed_layout(buffer, packing, batch)
        row, column = packing.get_paired_shape(row - batch.get_first_row(buffer), column)
        address += column * self.itemsize // row_stride * panel_stride if packing.has_panels else column * self.itemsize
        return {
            name: address if packing.is_transposed else address + row * row_stride,
            f"{name}_row_stride": row_stride,
            f"{name}_panel_stride": panel_stride,
            f"{name}_first_column": row,  # Of a transposed copy.
        }

    def _locate_gemm_operand(self, name: str, operand: GemmOperand, batch: BatchBuffers, index: int) -> KernelArguments:
        """`index` is a row of A or a column of B, and `{name}_row_stride` steps to the next one."""
        buffer = operand.buffer
        assert buffer
        if operand.packing:
            address, row_stride, _ = self._get_packed_layout(buffer, operand.packing, batch)
        else:
            address, row_stride = self._get_base_address(buffer, batch), compute_row_stride(buffer.width, self.itemsize)
        if operand.is_k_along_rows:
            index_stride, k_stride = self.itemsize, row_stride
        else:
            index, index_stride, k_stride = index - batch.get_first_row(buffer), row_stride, self.itemsize
        return {name: address + index * index_stride, f"{name}_row_stride": index_stride, f"{name}_k_stride": k_stride}

    def locate_a(self, strategy: GemmStrategy, batch: BatchBuffers, row: int) -> KernelArguments:
        if strategy.a.buffer is None:
            ones = ConstantVector(BF16_PAIR_OF_ONES if strategy.uses_bf16_pairs else 1)
            return {"a": self.assembler.get_address(ones), "a_row_stride": 0, "a_k_stride": 0}
        return self._locate_gemm_operand("a", strategy.a, batch, row)

    def locate_b(self, b: GemmOperand, batch: BatchBuffers, column: int, panel_vectors: int) -> KernelArguments:
        """An unpacked B is read as panels of `panel_vectors` vectors."""
        if b.buffer and b.packing:
            address, row_stride, panel_stride = self._get_packed_layout(b.buffer, b.packing, batch)
            panel_index, offset = divmod(column * self.itemsize, row_stride)
            return {
                "b": address + panel_index * panel_stride + offset,
                "b_k_stride": row_stride,
                "b_panel_stride": panel_stride,
            }
        panel_stride = panel_vectors * self.assembler.machine.vector_bytes
        return self._locate_gemm_operand("b", b, batch, column) | {"b_panel_stride": panel_stride}

    def locate_formula_operands(
        self, op: Compute, batch: BatchBuffers, rows: Span, columns: Span, elided_buffers: Container[Buffer] = ()
    ) -> tuple[ElementwiseSpec, KernelArguments]:
        """No memory is allocated for `elided_buffers`."""
        row_axis, column_axis = ("n", "m") if is_vectorized_over_rows(op) else ("m", "n")
        arguments = get_extent_arguments(row_axis, rows, op.row_count is None) | get_extent_arguments(
            column_axis, columns
        )
        read_modes, write_modes = [], []
        for index, source in enumerate(op.reads):
            read_mode, input_arguments = self._locate_input(
                f"input{index}", source, op, batch, rows.start, columns.start
            )
            read_modes.append(read_mode)
            arguments |= input_arguments
        for index, target in enumerate(op.writes):
            if isinstance(target, View) and target.buffer in elided_buffers:
                write_modes.append(WriteMode.ELIDED)
                continue
            write_mode, output_arguments = self._locate_output(
                f"output{index}", target, op, batch, rows.start, columns.start
            )
            write_modes.append(write_mode)
            arguments |= output_arguments
        return ElementwiseSpec(op.formula, tuple(read_modes), tuple(write_modes)), arguments

    def _locate_input(
        self, name: str, source: ComputeOperand, op: Compute, batch: BatchBuffers, row: int, column: int
    ) -> tuple[ReadMode, KernelArguments]:
        if isinstance(source, View):
            varies_by_lane = source.buffer.row_count != 1 if is_vectorized_over_rows(op) else source.width > 1
            arguments = self.locate_matrix(name, source.buffer, batch, row, source.start + column * varies_by_lane)
            return ReadMode.VECTOR if varies_by_lane else ReadMode.ROW_BROADCAST, arguments
        if isinstance(source, Scalar):
            return ReadMode.SCALAR, {name: source.index * self.itemsize}
        if isinstance(source, UniformRandom):
            counter = row * source.width + column
            return ReadMode.RANDOM, {name: counter, f"{name}_row_stride": source.width, f"{name}_salt": source.salt}
        if isinstance(source, ColumnIndex):
            return ReadMode.COLUMN_INDEX, {name: column}
        return ReadMode.MATMUL_RESULT, {}

    def _locate_output(
        self, name: str, target: View | LossAccumulator, op: Compute, batch: BatchBuffers, row: int, column: int
    ) -> tuple[WriteMode, KernelArguments]:
        is_transposed = is_vectorized_over_rows(op)
        if isinstance(target, View):
            if target.width == 1 and not is_transposed:
                mode = WriteMode.FIRST_LANE
            else:
                mode = WriteMode.PADDED if target.is_whole else WriteMode.MASKED
            return mode, self.locate_matrix(name, target.buffer, batch, row, target.start + column)
        if is_transposed:
            mode, row_stride = WriteMode.LANE_LOSS, self.itemsize
        else:
            mode = WriteMode.ROW_LOSS if target.width > 1 else WriteMode.FIRST_LANE_LOSS
            row_stride = self.assembler.machine.vector_bytes
        # Each row has its own accumulator, so that the total does not depend on how the rows are partitioned.
        first_row = batch.rows.start if op.row_count is None else 0
        if (key := (id(op), first_row)) not in self._loss_accumulator_offsets:
            self._loss_accumulator_offsets[key] = self.loss_accumulator_bytes
            self.loss_accumulator_bytes += round_up_to_cache_lines((op.row_count or batch.rows.size) * row_stride)
        return mode, {name: self._loss_accumulator_offsets[key] + (row - first_row) * row_stride}
