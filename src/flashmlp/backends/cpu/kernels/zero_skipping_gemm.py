"""A GEMM that skips the zeros of A: half of a ReLU layer, and most of a one-hot input.

The remaining terms are summed in the same order as in `emit_tiled_gemm`, so both kernels give the same result.
"""

from functools import reduce
from operator import or_

from flashmlp.backends.cpu.codegen.ir_builder import I64, Register, Type, Variable
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.backends.cpu.codegen.structs import WORD_BYTES
from flashmlp.backends.cpu.kernels.driver import emit_call_list
from flashmlp.backends.cpu.kernels.elementwise import ElementwiseSpec, FormulaEmitter

NR_VECTORS = 8  # Enough independent accumulators to hide the latency of a multiply-add.
# Limits of a row block, whose partial sums and bitmasks are on the stack.
MIN_ROW_BLOCK_SIZE, MAX_ROW_BLOCK_SIZE, MAX_BITMASK_COUNT = 48, 96, 4096
BITMASK_BITS = 64
B_BLOCK_BYTES = 24 << 10  # Fits the smallest L1 cache, with room for the other operands.
SAMPLE_COUNT, MAX_DENSITY = 32, 0.7


def _get_k_block_size(machine: Machine) -> int:
    return min(BITMASK_BITS, B_BLOCK_BYTES // (NR_VECTORS * machine.vector_bytes))


def compute_row_block_size(machine: Machine, m_size: int, k_size: int) -> int:
    """Return a multiple of every lane count, or 0 if the bitmasks for `k_size` do not fit the stack."""
    k_block_count = -(-k_size // _get_k_block_size(machine))
    max_size = min(MAX_ROW_BLOCK_SIZE, MAX_BITMASK_COUNT // k_block_count // MIN_ROW_BLOCK_SIZE * MIN_ROW_BLOCK_SIZE)
    if not max_size:
        return 0
    block_count = -(-m_size // max_size)
    return -(-m_size // (block_count * 16)) * 16


def _emit_nonzero_bitmasks(
    builder: KernelBuilder,
    is_a_column_major: bool,
    first_row: Register,
    row_count: Register,
    k_size: Register,
    bitmasks: Register,
) -> None:
    """Fill `bitmasks[k block, row]` with a bit for each nonzero element of A."""
    k_block_size, vector_type = _get_k_block_size(builder.machine), builder.vector_type
    with builder.for_range(k_size, k_block_size) as k_start:
        block_bitmasks = bitmasks + k_start // k_block_size * builder.get_argument("row_block_size") * WORD_BYTES
        term_count = (k_size - k_start).clamp_max(k_block_size)
        with builder.for_range(row_count, builder.lane_count if is_a_column_major else 1) as row:
            bitmask = builder.create_variable(0, Type("i64", builder.lane_count * is_a_column_major))
            if is_a_column_major:
                with builder.for_range(term_count) as k:
                    a_row = builder.get_element_address("a", first_row + row)
                    is_nonzero = (
                        (a_row + builder.get_argument("a_k_stride") * (k_start + k)).load(vector_type).not_equals(0)
                    )
                    bitmask.set(is_nonzero.select(bitmask.get() | (k.coerce(1) << k), bitmask.get()))
            else:
                with builder.for_each_vector(term_count) as k:
                    is_nonzero = (
                        builder.get_element_address("a", first_row + row, k_start + k).load(vector_type).not_equals(0)
                    )
                    bitmask.set(bitmask.get() | (is_nonzero.to_bitmask() << k))
            address = block_bitmasks + row * WORD_BYTES
            address.store(bitmask.get() & (term_count.coerce(-1) >> (BITMASK_BITS - term_count)))


def emit_zero_skipping_gemm(
    builder: KernelBuilder, spec: ElementwiseSpec, nr_vectors: int, mr: int, is_a_column_major: bool
) -> None:
    """Skip a term if it is zero in all `mr` rows of the tile.

    A small `mr` needs many loads, so a block of B stays in L1 while `row_block_size` rows use it. The arguments and
    the epilogue's groups of vectors are those of a full-width `emit_tiled_gemm`.
    """
    m_size, n_size, k_size = map(builder.load_extent, "mnk")
    emitter = FormulaEmitter(builder, spec)
    vector_bytes, vector_type, lane_count = builder.vector_bytes, builder.vector_type, builder.lane_count
    panel_vectors, k_block_size = builder.machine.max_nr_vectors, _get_k_block_size(builder.machine)
    row_block_size = builder.get_argument("row_block_size")
    bitmasks = builder.allocate_stack(MAX_BITMASK_COUNT * WORD_BYTES)
    spill_buffer = builder.allocate_stack(MAX_ROW_BLOCK_SIZE * nr_vectors * vector_bytes)
    a_k_stride = builder.get_argument("a_k_stride") if is_a_column_major else builder.itemsize

    def emit_nonzero_terms(
        accumulators: list[Variable], a_rows: list[Register], b_block: Register, bitmask: Register
    ) -> None:
        remaining_bits = builder.create_variable(bitmask)
        b_panels = [
            b_block + builder.get_argument("b_panel_stride") * (index // panel_vectors) for index in range(nr_vectors)
        ]
        with builder.while_loop(lambda: remaining_bits.get().not_equals(0)):
            k = remaining_bits.get().count_trailing_zeros()
            remaining_bits.set(remaining_bits.get() & (remaining_bits.get() - 1))
            a_values = [builder.load_broadcast(a_row + a_k_stride * k) for a_row in a_rows]
            b_offset = builder.get_argument("b_k_stride") * k
            for index, b_panel in enumerate(b_panels):
                b = (b_panel + b_offset + index % panel_vectors * vector_bytes).load(vector_type)
                for a, accumulator in zip(a_values, accumulators[index::nr_vectors], strict=True):
                    accumulator.set(a.multiply_add(b, accumulator.get()))

    with builder.for_range(m_size, row_block_size) as block_start:
        row_count = (m_size - block_start).clamp_max(row_block_size)
        _emit_nonzero_bitmasks(builder, is_a_column_major, block_start, row_count, k_size, bitmasks)
        with (
            builder.for_range(n_size, nr_vectors * lane_count) as column,
            builder.for_range(k_size.clamp_min(1), k_block_size) as k_start,
            builder.for_range(row_count, mr) as tile_start,
        ):
            rows = [(tile_start + offset).clamp_max(row_count - 1) for offset in range(mr)]
            remaining_k_size = k_size - k_start
            if is_a_column_major:  # Prefetch during the last k block but one.
                with builder.if_then((remaining_k_size > k_block_size) & (remaining_k_size <= 2 * k_block_size)):
                    for row in rows:
                        emitter.prefetch_operands(column, nr_vectors, block_start + row)
            accumulators = [builder.create_variable(builder.zero_vector) for _ in range(mr * nr_vectors)]
            partial_sums = spill_buffer + tile_start * (nr_vectors * vector_bytes)
            with builder.if_then(k_start > 0):
                for index, accumulator in enumerate(accumulators):
                    accumulator.set((partial_sums + index * vector_bytes).load(vector_type))
            bitmask = reduce(
                or_,
                ((bitmasks + (k_start // k_block_size * row_block_size + row) * WORD_BYTES).load(I64) for row in rows),
            )
            b_block = builder.get_pointer_argument("b") + (
                builder.get_argument("b_panel_stride") * (column // (panel_vectors * lane_count))
                + builder.get_argument("b_k_stride") * k_start
            )
            a_rows = [builder.get_element_address("a", block_start + row) + a_k_stride * k_start for row in rows]
            emit_nonzero_terms(accumulators, a_rows, b_block, (remaining_k_size > 0).select(bitmask, 0))
            for index, accumulator in enumerate(accumulators):
                (partial_sums + index * vector_bytes).store(accumulator.get())
            with (
                builder.if_then(remaining_k_size <= k_block_size),
                builder.for_range((row_count - tile_start).clamp_max(mr)) as tile_row,
            ):
                for first_index in range(0, nr_vectors, panel_vectors):
                    indices = range(first_index, min(first_index + panel_vectors, nr_vectors))
                    vectors = [
                        (partial_sums + (tile_row * nr_vectors + index) * vector_bytes).load(vector_type)
                        for index in indices
                    ]
                    row, first_column = block_start + tile_start + tile_row, column + first_index * lane_count
                    emitter.emit_epilogue(
                        row, first_column, vectors, builder.create_mask(n_size - column - indices[-1] * lane_count)
                    )


def emit_density_dispatch(builder: KernelBuilder, is_a_column_major: bool) -> None:
    """Sample A, and run the zero-skipping calls at the payload's start or the dense calls at `dense_calls_offset`."""
    m_size, k_size, lane_count = builder.load_extent("m"), builder.load_extent("k"), builder.lane_count
    nonzero_count = builder.create_variable(0)
    if is_a_column_major:
        row_count, column_count, row_stride = k_size, m_size, builder.get_argument("a_k_stride")
    else:
        row_count, column_count, row_stride = m_size, k_size, builder.get_argument("a_row_stride")
    with builder.for_range(SAMPLE_COUNT) as sample_index:
        # 13 is near the golden section of SAMPLE_COUNT, which decorrelates the sampled columns from the rows.
        column = (sample_index * 13 & SAMPLE_COUNT - 1) * (column_count // lane_count) // SAMPLE_COUNT * lane_count
        row = sample_index * row_count // SAMPLE_COUNT
        vector = (builder.get_pointer_argument("a") + (row * row_stride + column * builder.itemsize)).load(
            builder.vector_type
        )
        nonzero_count.set(nonzero_count.get() + vector.not_equals(0).to_bitmask().call_intrinsic("ctpop"))
    is_dense = nonzero_count.get() > int(MAX_DENSITY * SAMPLE_COUNT * lane_count)
    offset = is_dense.select(builder.get_argument("dense_calls_offset"), 0)
    emit_call_list(builder, builder.get_payload_address() + offset)
