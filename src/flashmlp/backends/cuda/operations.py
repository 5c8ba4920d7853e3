"""Emit the CUDA statements of one plan operation, for a block's rows in [row_start, row_stop).

In the emitted code, m is the member's memory, n the batch size, t the thread index, and (r, c) an element's index.
"""

from dataclasses import dataclass
from typing import NamedTuple

from flashmlp.backends.cuda.arena import Arena
from flashmlp.backends.cuda.formulas import FormulaEmitter
from flashmlp.ir.plan import (
    Buffer,
    ColumnIndex,
    Compute,
    ComputeOperand,
    Matmul,
    MatmulResult,
    RepeatColumns,
    RowOperation,
    Scalar,
    ScatterAdd,
    SegmentSum,
    UniformRandom,
    View,
)
from flashmlp.symbolic import REDUCTIONS

TILE_HEIGHT = 4  # rows per block; prelude.cuh depends on it
MAX_K_SLICES = 64  # The padding of `partial_sums` in prelude.cuh depends on it.


class Gather(NamedTuple):
    """Copy the batch's rows from each input matrix."""

    inputs: tuple[Buffer, ...]


Operation = RowOperation | ScatterAdd | Gather


@dataclass(frozen=True)
class OperationEmitter:
    """If `splits_columns`, each tile of a row range has its own block, and `column_block` is its index."""

    arena: Arena
    thread_count: int
    splits_columns: bool

    def count_column_blocks(self, op: Operation) -> int:
        if self.splits_columns and isinstance(op, Compute) and not _has_reduction(op):
            return ceil_divide(op.width, self._get_tile_width(op))
        return 1

    def emit_operation(self, op: Operation) -> str:
        return f"{{\n{self._emit_compute(op) if isinstance(op, Compute) else self._emit_data_movement(op)}\n}}"

    def _format_element(self, buffer: Buffer, row: str = "r", column: str = "c") -> str:
        index = f"{0 if buffer.row_count == 1 else row} * {self.arena.get_stride(buffer)} + {column}"
        return f"({self._format_pointer(buffer)})[{index}]"

    def _format_pointer(self, buffer: Buffer) -> str:
        return f"m + {self.arena.get_offset(buffer)}"

    def _emit_element_loop(self, width: int, body: str, column_start: str = "0") -> str:
        index = f"const int r = row_start + e / {width}, c = {column_start} + e % {width};"
        loop = f"for (int e = t; e < {TILE_HEIGHT * width}; e += THREAD_COUNT)"
        return f"{loop} {{\n{index}\nif (r < row_stop) {{\n{body}\n}}\n}}"

    def _emit_data_movement(self, op: Operation) -> str:
        element, emit_loop = self._format_element, self._emit_element_loop
        match op:
            case Gather(inputs):
                row = "(long long)order[(order_offset + r) * gridDim.y + blockIdx.y]"
                return "\n".join(
                    emit_loop(buffer.width, f"{element(buffer)} = input{index}[{row} * {buffer.width} + c];")
                    for index, buffer in enumerate(inputs)
                )
            case RepeatColumns(source, out, table):
                repeats = out.width // source.width
                value = element(source, column=f"c / {repeats}")
                value = element(table, f"clamp_index({value}, {table.row_count})", f"c % {repeats}") if table else value
                return emit_loop(out.width, f"{element(out)} = {value};")
            case SegmentSum(source, out):
                length = source.width // out.width
                loop = f"for (int k = 0; k < {length}; k++) sum += {element(source, column=f'c * {length} + k')};"
                return emit_loop(out.width, f"real sum = 0;\n{loop}\n{element(out)} = sum;")
        assert isinstance(op, ScatterAdd) and op.codes, "TensorBackend rejects sparse input."
        buffers = op.out, op.codes, op.gradient
        sizes = op.out.row_count, op.out.width, op.codes.width, *map(self.arena.get_stride, buffers)
        pointers = ", ".join(map(self._format_pointer, buffers))
        return f"scatter_add<{', '.join(map(str, sizes))}>({pointers}, row_start, n);"

    def _emit_compute(self, op: Compute) -> str:
        formula = FormulaEmitter(op.formula, [self._format_source(source, op.width) for source in op.reads])
        formula.emit_reductions()
        body_start = len(formula.lines)
        for target, value in zip(op.writes, formula.emit_values(op.formula.results), strict=True):
            if isinstance(target, View):
                statement = f"{self._format_element(target.buffer, column=f'{target.start} + c')} = {value};"
            else:
                statement = f"loss += {value};"
            formula.lines.append(f"if (c < {target.width}) {statement}")
        reductions, body = "\n".join(formula.lines[:body_start]), "\n".join(formula.lines[body_start:])
        if reductions:  # One warp per row.
            row_guard = "if (const int r = row_start + t / 32; r < row_stop)"
            column_loop = f"for (int c = t % 32; c < {op.width}; c += 32)"
            return f"{row_guard} {{\n{reductions}\n__syncwarp();\n{column_loop} {{\n{body}\n}}\n}}"
        if not (op.matmul or self.splits_columns):
            return self._emit_element_loop(op.width, body)
        tile_width = self._get_tile_width(op)
        body = self._emit_element_loop(tile_width, f"if (c < {op.width}) {{\n{body}\n}}", "column_start")
        body = f"{self._emit_matmul(op.matmul, tile_width)}\n{body}" if op.matmul else body
        if self.splits_columns:
            return f"const int column_start = column_block * {tile_width};\n{body}"
        loop = f"for (int column_start = 0; column_start < {op.width}; column_start += {tile_width})"
        return f"{loop} {{\nif (column_start) __syncthreads();\n{body}\n}}"

    def _get_tile_width(self, op: Compute) -> int:
        is_column_sum = op.matmul and not op.matmul.left
        max_width = 32 if is_column_sum else self.thread_count // (TILE_HEIGHT if self.splits_columns else 1)
        return min(max(4, ceil_power_of_two(op.width)), max_width)

    def _emit_matmul(self, matmul: Matmul, tile_width: int) -> str:
        arena, left, right = self.arena, matmul.left, matmul.right
        k_vector_count = ceil_divide(matmul.k_size or arena.batch_size, 4)
        slice_count = min(4 * self.thread_count // tile_width, MAX_K_SLICES, ceil_power_of_two(k_vector_count))
        # A column sum is a matmul with a row of ones.
        a = self._format_pointer(left) if left else f"m + {arena.constant_one_offset}"
        a_strides = (arena.get_stride(left), 1) if left else (0, 0)
        a_strides = a_strides[::-1] if matmul.transpose_left else a_strides
        b_strides = (arena.get_stride(right), 1) if matmul.transpose_right else (1, arena.get_stride(right))
        operands = f"{a} + row_start * {a_strides[0]}, {self._format_pointer(right)} + column_start * {b_strides[0]}"
        strides = ", ".join(map(str, a_strides + b_strides))
        sizes = f"{matmul.width} - column_start, {matmul.k_size or 'n'}"
        tile = f"Tile<{tile_width}, {slice_count}>"
        return f"using tile = {tile};\ntile::multiply<{strides}>({operands}, {sizes});"

    def _format_source(self, source: ComputeOperand, op_width: int) -> tuple[str, int]:
        """Return the expression of `source` at (r, c), and its width."""
        if isinstance(source, Scalar):
            return f"scalars[{source.index}]", 1
        if isinstance(source, MatmulResult):
            return "tile::get_value(r - row_start, c - column_start)", op_width
        column = "c" if source.width == op_width else f"min(c, {source.width - 1})"
        if isinstance(source, UniformRandom):
            return f"generate_uniform(seed, global_step, {source.salt}, r * {source.width}u + {column})", source.width
        if isinstance(source, ColumnIndex):
            return f"real({column})", source.width
        return self._format_element(source.buffer, column=f"{source.start} + {column}"), source.width


def _has_reduction(op: Compute) -> bool:
    return any(node[0] in REDUCTIONS for node in op.formula.nodes)


def ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
