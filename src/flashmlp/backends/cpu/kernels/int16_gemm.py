"""A GEMM in 16-bit fixed point, for training with AVX2. quantization.py describes its operands.

`vpmulhrsw` multiplies 16 pairs, twice as many as a float32 instruction. Unlike `vpmaddwd`, it needs no pairs of terms
that are adjacent in k, so each zero of A is skipped. Terms are summed in int16 within a block, and blocks in float32.
"""

from ctypes import sizeof
from functools import partial

from flashmlp.backends.cpu.codegen.ir_builder import Register
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.structs import QUANTIZED_BLOCK_SIZE, QuantizedBlock
from flashmlp.backends.cpu.kernels.elementwise import ElementwiseSpec, FormulaEmitter
from flashmlp.backends.cpu.kernels.quantization import GROUP_SIZE, INT16_VECTOR, INT32_VECTOR, PANEL_ROW_BYTES
from flashmlp.model.parameters import CACHE_LINE_BYTES

MAX_ROW_BLOCK_SIZE = 64  # Rows that use a block of B while it is in L1.
B_BLOCK_BYTES = QUANTIZED_BLOCK_SIZE * PANEL_ROW_BYTES
PREFETCHED_LINES_PER_ROW, EPILOGUE_PREFETCH_DISTANCE = 6, 2


def _emit_block_product(
    builder: KernelBuilder, a_block: Register, b_block: Register, nr_vectors: int
) -> list[Register]:
    """Return the unscaled sums, as two float32 vectors for each vector of B."""
    accumulators = [builder.create_variable(0, INT16_VECTOR) for _ in range(nr_vectors)]
    remaining_bits = builder.create_variable(a_block.load_field(QuantizedBlock.nonzero_bitmask))
    with builder.while_loop(lambda: remaining_bits.get().not_equals(0)):
        k = remaining_bits.get().count_trailing_zeros()
        remaining_bits.set(remaining_bits.get() & (remaining_bits.get() - 1))
        a_address = a_block.get_field_address(QuantizedBlock.values) + k * INT16_VECTOR.element_bytes
        a = builder.to_register(a_address.load(INT16_VECTOR.scalar_type), INT16_VECTOR)
        for index, accumulator in enumerate(accumulators):
            b = (b_block + k * PANEL_ROW_BYTES + index * builder.vector_bytes).load(INT16_VECTOR)
            accumulator.set(accumulator.get() + builder.call(INT16_VECTOR, "llvm.x86.avx2.pmul.hr.sw", a, b))
    pairs = [accumulator.get().bitcast(INT32_VECTOR) for accumulator in accumulators]
    return [half.cast("float") for pair in pairs for half in (pair << 16, pair & -(1 << 16))]


def emit_int16_gemm(
    builder: KernelBuilder,
    spec: ElementwiseSpec,
    nr_vectors: int,
    has_column_scales: bool,
    prefetches_operands: bool,
    has_partial_vector: bool,
) -> None:
    """The matrix `blocks` has a row of QuantizedBlocks for each k block. `nr_vectors` is the used width of a panel."""
    m_size, n_size, k_size = map(builder.load_extent, "mnk")
    emitter, vector_type, itemsize = FormulaEmitter(builder, spec), builder.vector_type, builder.itemsize
    nr, row_block_size = nr_vectors * GROUP_SIZE, builder.get_argument("row_block_size")
    # A row of zeros, which the first k block adds to, then the sums of each row.
    partial_sums = builder.allocate_stack((1 + MAX_ROW_BLOCK_SIZE) * nr * itemsize)
    for index in range(2 * nr_vectors):
        (partial_sums + index * builder.vector_bytes).store(builder.zero_vector)
    with (
        builder.for_range(n_size, nr) as first_column,
        builder.for_range(m_size, row_block_size) as block_start,
        builder.for_range(k_size.clamp_min(1), QUANTIZED_BLOCK_SIZE) as k_start,
    ):
        b_panel = builder.get_pointer_argument("b") + builder.get_argument("b_panel_stride") * (first_column // nr)
        b_block, is_last_block = b_panel + k_start * PANEL_ROW_BYTES, k_size - k_start <= QUANTIZED_BLOCK_SIZE
        next_b_block = is_last_block.select(b_panel, b_block + B_BLOCK_BYTES)
        a_blocks = builder.get_element_address("blocks", k_start // QUANTIZED_BLOCK_SIZE)
        previous_stride = k_start.clamp_max(1) * (nr * itemsize)
        with builder.for_range((m_size - block_start).clamp_max(row_block_size)) as offset:
            row, sums = block_start + offset, partial_sums + (offset + 1) * (nr * itemsize)
            if prefetches_operands:
                first_line = offset * PREFETCHED_LINES_PER_ROW
                with builder.if_then(first_line < B_BLOCK_BYTES // CACHE_LINE_BYTES):
                    for line in range(PREFETCHED_LINES_PER_ROW):
                        (next_b_block + (first_line + line) * CACHE_LINE_BYTES).prefetch(cache_level=2)
                with builder.if_then(is_last_block):
                    emitter.prefetch_operands(first_column, 2 * nr_vectors, row + EPILOGUE_PREFETCH_DISTANCE)
            a_block, previous_sums = (
                a_blocks + row * sizeof(QuantizedBlock),
                partial_sums + (offset + 1) * previous_stride,
            )
            products = _emit_block_product(builder, a_block, b_block, nr_vectors)
            scale = builder.load_broadcast(a_block.get_field_address(QuantizedBlock.scale))
            for index, product in enumerate(products):
                previous = (previous_sums + index * builder.vector_bytes).load(vector_type)
                (sums + index * builder.vector_bytes).store(product.multiply_add(scale, previous))

            def emit_results(column: Register) -> list[Register]:
                product = (sums + (column - first_column) * itemsize).load(vector_type)
                if has_column_scales:
                    product *= (builder.get_pointer_argument("scales") + column * itemsize).load(vector_type)
                return emitter.evaluate_nodes(
                    spec.formula.results, partial(emitter.load_input, product, row, column), {}
                )

            with builder.if_then(is_last_block):
                column_loop = builder.for_range((first_column + nr).clamp_max(n_size), builder.lane_count, first_column)
                emitter.emit_row(row, column_loop, emit_results, n_size if has_partial_vector else None)
