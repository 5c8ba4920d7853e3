"""Lower one block of a matrix multiplication to kernel calls."""

from collections.abc import Sequence

from flashmlp.backends.cpu.codegen.structs import END_MARKER, WORD_BYTES, CallList
from flashmlp.backends.cpu.kernels import gemm, zero_skipping_gemm
from flashmlp.backends.cpu.kernels.elementwise import ElementwiseSpec
from flashmlp.backends.cpu.kernels.gather_scatter import PrefetchedArray
from flashmlp.backends.cpu.lowering.buffer_layout import (
    BatchBuffers,
    BufferLayout,
    KernelArguments,
    Span,
    get_descriptor_arguments,
    get_extent_arguments,
    get_k_extent_arguments,
)
from flashmlp.backends.cpu.lowering.gemm_selection import GemmSelector, is_vectorized_over_rows
from flashmlp.ir.plan import Buffer, Compute

MIN_PREFETCH_K_SIZE, MIN_PREFETCH_BYTES = 48, 1 << 17  # Smaller operands stay in the cache.
MAX_L1_RESIDENT_BYTES = 1 << 16


def split_edge_tile(n_span: Span, nr_vectors: int, lane_count: int) -> list[tuple[Span, int]]:
    """Return the columns that fill tiles of `nr_vectors`, then the remainder, each with its tile's vector count."""
    vector_count = -(-n_span.size // lane_count)
    edge_vectors = vector_count % nr_vectors
    interior = Span(n_span.start, min(n_span.size, (vector_count - edge_vectors) * lane_count))
    edge = Span(interior.stop, n_span.size - interior.size)
    return [(span, tile_vectors) for span, tile_vectors in ((interior, nr_vectors), (edge, edge_vectors)) if span.size]


class GemmLowering:
    """The kernels' m and n axes are the operation's rows and columns.

    A transposed GEMV is the exception: its single column becomes one row, so that its rows fill vectors along n.
    """

    def __init__(
        self,
        layout: BufferLayout,
        selector: GemmSelector,
        op: Compute,
        batch: BatchBuffers,
        rows: Span,
        columns: Span,
        final_buffers: Sequence[Buffer],
    ) -> None:
        assert op.matmul
        self._layout, self._selector, self._op, self._batch = layout, selector, op, batch
        self._assembler, self._machine = layout.assembler, selector.machine
        self._strategy, self._is_transposed_gemv = selector.select_strategy(op), is_vectorized_over_rows(op)
        self._m_span, self._n_span = (Span(0, 1), rows) if self._is_transposed_gemv else (rows, columns)
        self._k_size = op.matmul.k_size or selector.batch_size
        self._max_nr_vectors = 1 if self._is_transposed_gemv and op.row_count is None else self._machine.max_nr_vectors
        self._fused_packings = selector.select_fused_packings(op, final_buffers)
        packed_batch_buffers = {buffer for buffer, _ in self._fused_packings if buffer.row_count is None}
        self._elided_buffers = packed_batch_buffers - selector.materialized_buffers
        self._prefetched_array: PrefetchedArray | None
        self._prefetched_array, array_index = selector.array_prefetches.get(op, (None, 0))
        self._common_arguments = (
            get_k_extent_arguments(op.matmul, batch)
            | layout.locate_a(self._strategy, batch, self._m_span.start)
            | get_descriptor_arguments(array_index)
        )

    def lower(self) -> CallList:
        if self._strategy.uses_dot_kernel:
            spec, arguments = self._locate_operands(self._n_span, panel_vectors=0)
            return self._assembler.assemble_call(gemm.emit_dot_gemm, (spec,), arguments)
        row_block_size = self._selector.may_skip_zeros(self._op) and zero_skipping_gemm.compute_row_block_size(
            self._machine, self._m_span.size, self._k_size
        )
        if not row_block_size:
            return self._lower_dense(self._n_span)
        skipping_calls = self._lower_zero_skipping(row_block_size)
        if self._m_span.size == 1:  # One row is bound by loads of B, so skipping is no slower at any density.
            return skipping_calls
        return self._lower_density_dispatch(skipping_calls, self._lower_dense(self._n_span))

    def _lower_dense(self, n_span: Span) -> CallList:
        op, itemsize, is_a_column_major = self._op, self._layout.itemsize, self._strategy.a.is_k_along_rows
        operand_bytes = (op.row_count or self._batch.rows.size) * max(op.width, self._k_size) * itemsize
        prefetches_operands = self._k_size >= MIN_PREFETCH_K_SIZE and operand_bytes >= MIN_PREFETCH_BYTES
        # If all of B stays in L1, it is fastest to finish whole rows of C, one row of tiles at a time.
        is_b_resident = self._k_size * op.width * itemsize <= MAX_L1_RESIDENT_BYTES
        finishes_rows_first = is_b_resident and op.width > self._max_nr_vectors * self._layout.lane_count
        packings = tuple((result_index, packing) for (_, packing), result_index in self._fused_packings.items())
        calls: CallList = []
        for span, nr_vectors in split_edge_tile(n_span, self._max_nr_vectors, self._layout.lane_count):
            spec, arguments = self._locate_operands(span, nr_vectors)
            max_mr = self._machine.get_mr_choices(nr_vectors, is_a_column_major)[0]
            arguments |= {
                "row_block_size": max_mr if finishes_rows_first else self._m_span.size,
                "first_column": span.start,
            }
            for index, (buffer, packing) in enumerate(self._fused_packings):
                arguments |= self._layout.locate_packed_copy(
                    f"packed{index}", buffer, packing, self._batch, self._m_span.start, span.start
                )
            config = gemm.TileConfig(
                nr_vectors,
                self._strategy.uses_bf16_pairs,
                is_a_column_major,
                prefetches_operands,
                self._prefetched_array,
            )
            calls += self._assembler.assemble_call(gemm.emit_tiled_gemm, (spec, config, packings), arguments)
        return calls

    def _lower_zero_skipping(self, row_block_size: int) -> CallList:
        if self._m_span.size == 1:
            mr, max_nr_vectors = 1, self._machine.register_count // 2
        else:
            mr, max_nr_vectors = self._machine.zero_skipping_mr, zero_skipping_gemm.NR_VECTORS
        calls: CallList = []
        for span, nr_vectors in split_edge_tile(self._n_span, max_nr_vectors, self._layout.lane_count):
            if nr_vectors <= self._max_nr_vectors:
                calls += self._lower_dense(span)
                continue
            spec, arguments = self._locate_operands(span, self._max_nr_vectors)
            arguments["row_block_size"] = row_block_size
            options = spec, nr_vectors, mr, self._strategy.a.is_k_along_rows
            calls += self._assembler.assemble_call(zero_skipping_gemm.emit_zero_skipping_gemm, options, arguments)
        return calls

    def _lower_density_dispatch(self, skipping_calls: CallList, dense_calls: CallList) -> CallList:
        payload = [*skipping_calls, END_MARKER]
        arguments = self._common_arguments | get_extent_arguments("m", self._m_span, self._op.row_count is None)
        arguments["dense_calls_offset"] = WORD_BYTES * len(payload)
        payload += [*dense_calls, END_MARKER]
        options = (self._strategy.a.is_k_along_rows,)
        return self._assembler.assemble_call(zero_skipping_gemm.emit_density_dispatch, options, arguments, payload)

    def _locate_operands(self, n_span: Span, panel_vectors: int) -> tuple[ElementwiseSpec, KernelArguments]:
        rows, columns = (n_span, self._m_span) if self._is_transposed_gemv else (self._m_span, n_span)
        spec, arguments = self._layout.locate_formula_operands(
            self._op, self._batch, rows, columns, self._elided_buffers
        )
        b_arguments = self._layout.locate_b(self._strategy.b, self._batch, n_span.start, panel_vectors)
        return spec, arguments | self._common_arguments | b_arguments
