"""Matrix multiplication, C[i, j] = sum over k of A[i, k] B[k, j], with a formula fused in as the epilogue.

Every element is summed in order of k, whichever tile it is in. So results do not depend on the thread count, and a
row's prediction does not depend on its batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from flashmlp.backends.cpu.codegen.ir_builder import I64, Register, RegisterLike, Type
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.kernels.elementwise import ElementwiseSpec, FormulaEmitter
from flashmlp.backends.cpu.kernels.gather_scatter import PrefetchedArray, emit_prefetch_range
from flashmlp.backends.cpu.kernels.packing import FusedPackings, emit_tile_packing
from flashmlp.model.parameters import CACHE_LINE_BYTES

MAX_UNROLLED_NODE_COUNT = 8  # A larger epilogue runs in a loop over the tile's rows.
B_PREFETCH_DISTANCE = 12  # In steps of k.


def emit_multiply_add(
    builder: KernelBuilder, a: Register, b: Register, addend: Register, uses_bf16_pairs: bool
) -> Register:
    if not uses_bf16_pairs:
        return a.multiply_add(b, addend)
    pair_type = Type("bfloat", 2 * builder.lane_count)
    return builder.call(
        builder.vector_type, "llvm.x86.avx512bf16.dpbf16ps.512", addend, b.bitcast(pair_type), a.bitcast(pair_type)
    )


class TileConfig(NamedTuple):
    nr_vectors: int
    uses_bf16_pairs: bool  # Each 32 bits of A and B hold two bfloat16 values that are adjacent in k.
    is_a_column_major: bool
    prefetches_operands: bool
    prefetched_array: PrefetchedArray | None


def _emit_tile(
    builder: KernelBuilder,
    config: TileConfig,
    mr: int,
    first_row: Register,
    first_column: Register,
    b_panel: Register,
    k_size: Register,
    prefetch_epilogue_row: Callable[[Register], None],
) -> list[list[Register]]:
    """Return `mr` rows of C, in registers."""
    accumulators = [[builder.create_variable(builder.zero_vector) for _ in range(config.nr_vectors)] for _ in range(mr)]
    a_tile = builder.get_element_address("a", first_row)
    a_row_stride = builder.itemsize if config.is_a_column_major else builder.get_argument("a_row_stride")
    a_rows = [a_tile + a_row_stride * row for row in range(mr)]
    a_k_stride = builder.get_argument("a_k_stride") if config.is_a_column_major else builder.itemsize
    prefetch_range = config.prefetched_array and emit_prefetch_range(
        builder, config.prefetched_array, first_row, first_column, mr, config.nr_vectors, k_size
    )

    # A narrow tile takes one line from each row of B, at a stride too long for the hardware's prefetcher.
    is_narrow = config.nr_vectors * builder.vector_bytes <= CACHE_LINE_BYTES
    prefetches_b = config.prefetches_operands and is_narrow and not config.is_a_column_major

    def emit_k_loop(start: RegisterLike, stop: Register) -> None:
        with builder.for_range(stop, start=start) as k:
            b_vectors = [
                (b_panel + (builder.get_argument("b_k_stride") * k + index * builder.vector_bytes)).load(
                    builder.vector_type
                )
                for index in range(config.nr_vectors)
            ]
            if prefetches_b:
                (b_panel + builder.get_argument("b_k_stride") * (k + B_PREFETCH_DISTANCE)).prefetch(cache_level=1)
            if prefetch_range:
                (prefetch_range.address + k * prefetch_range.k_stride).prefetch(cache_level=2)
            if config.prefetches_operands and config.is_a_column_major:
                (a_tile + (a_k_stride * k + 2 * CACHE_LINE_BYTES)).prefetch(cache_level=2)
            for a_row, row_accumulators in zip(a_rows, accumulators, strict=True):
                a = builder.load_broadcast(a_row + a_k_stride * k)
                for b, accumulator in zip(b_vectors, row_accumulators, strict=True):
                    accumulator.set(emit_multiply_add(builder, a, b, accumulator.get(), config.uses_bf16_pairs))

    if config.prefetches_operands:
        # The k loop is split so that the epilogue's prefetches are issued one row at a time.
        chunk_size = (k_size + (mr - 1)) // mr
        with builder.for_range(mr) as row:
            prefetch_epilogue_row(first_row + row)
            emit_k_loop(row * chunk_size, (row * chunk_size + chunk_size).clamp_max(k_size))
    else:
        emit_k_loop(0, k_size)
    return [[accumulator.get() for accumulator in row_accumulators] for row_accumulators in accumulators]


def emit_tiled_gemm(builder: KernelBuilder, spec: ElementwiseSpec, config: TileConfig, packings: FusedPackings) -> None:
    """B is row-major, in panels as wide as the tile. Each block of `row_block_size` rows visits all panels."""
    m_size, n_size, k_size = map(builder.load_extent, "mnk")
    emitter = FormulaEmitter(builder, spec)
    if config.uses_bf16_pairs:
        k_size = (k_size + 1) >> 1
    nr_vectors, nr = config.nr_vectors, config.nr_vectors * builder.lane_count
    mr_choices = builder.machine.get_mr_choices(nr_vectors, config.is_a_column_major)
    is_unrolled = len(spec.formula.nodes) <= MAX_UNROLLED_NODE_COUNT
    spill_buffer = builder.allocate_stack(mr_choices[0] * nr_vectors * builder.vector_bytes)
    row_block_size = builder.get_argument("row_block_size")

    def get_spill_address(tile_row: RegisterLike, vector_index: int) -> Register:
        return spill_buffer + (tile_row * nr_vectors + vector_index) * builder.vector_bytes

    with builder.for_range(m_size, row_block_size) as block_start, builder.for_range(n_size, nr) as column:
        block_stop = (block_start + row_block_size).clamp_max(m_size)
        b_panel = builder.get_pointer_argument("b") + builder.get_argument("b_panel_stride") * (column // nr)
        last_mask = builder.create_mask(n_size - column - (nr - builder.lane_count))
        next_row = builder.create_variable(block_start)
        prefetch_epilogue_row = partial(emitter.prefetch_operands, column, nr_vectors)
        with builder.while_loop(lambda: next_row.get() < block_stop):
            row, selected_mr = next_row.get(), builder.to_register(1, I64)
            for mr in reversed(mr_choices):
                selected_mr = (block_stop - row >= mr).select(builder.to_register(mr, I64), selected_mr)
            spilled_row_count = builder.create_variable(selected_mr)
            for mr in mr_choices:
                with builder.if_then(selected_mr.equals(mr)):
                    tile = _emit_tile(builder, config, mr, row, column, b_panel, k_size, prefetch_epilogue_row)
                    for tile_row, vectors in enumerate(tile):
                        if is_unrolled and mr == mr_choices[0]:
                            emitter.emit_epilogue(row + tile_row, column, vectors, last_mask)
                            spilled_row_count.set(0)
                        else:
                            for index, vector in enumerate(vectors):
                                get_spill_address(tile_row, index).store(vector)
            with builder.for_range(spilled_row_count.get()) as spilled_row:
                vectors = [
                    get_spill_address(spilled_row, index).load(builder.vector_type) for index in range(nr_vectors)
                ]
                emitter.emit_epilogue(row + spilled_row, column, vectors, last_mask)
            emit_tile_packing(
                builder, packings, emitter.get_result_address, m_size, row, row + selected_mr, column, nr_vectors
            )
            next_row.set(row + selected_mr)


def _emit_pairwise_sums(vectors: Sequence[Register]) -> list[Register]:
    """Return half as many vectors, each holding the sums of adjacent lanes of two."""
    even_lanes = range(0, 2 * vectors[0].type.lane_count, 2)
    odd_lanes = [lane + 1 for lane in even_lanes]
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return [left.shuffle(right, even_lanes) + left.shuffle(right, odd_lanes) for left, right in pairs]


def emit_dot_gemm(builder: KernelBuilder, spec: ElementwiseSpec) -> None:
    """A and B are both contiguous along k: the matrix `b` has a row for each column of C.

    It serves a single output unit without padding, and tiny batches without a transposed copy of B.
    """
    m_size, n_size, k_size = map(builder.load_extent, "mnk")
    emitter, group_size = FormulaEmitter(builder, spec), min(builder.lane_count, 8)
    with builder.for_each_vector(n_size) as column, builder.for_range(m_size) as row:
        partial_sums: list[Register] = []
        for group_start in range(0, builder.lane_count, group_size):
            b_columns = [
                builder.get_element_address("b", (column + group_start + offset).clamp_max(n_size - 1))
                for offset in range(group_size)
            ]
            accumulators = [builder.create_variable(builder.zero_vector) for _ in b_columns]
            with builder.for_each_vector(k_size) as k:
                mask = builder.create_mask(k_size - k)
                a_address = builder.get_element_address("a", row) + builder.get_argument("a_k_stride") * k
                a = mask.select(a_address.load(builder.vector_type), 0)
                for b_column, accumulator in zip(b_columns, accumulators, strict=True):
                    b = (b_column + k * builder.itemsize).load(builder.vector_type)
                    accumulator.set(a.multiply_add(b, accumulator.get()))
            partial_sums += _emit_pairwise_sums([accumulator.get() for accumulator in accumulators])
        while len(partial_sums) > 1:
            partial_sums = _emit_pairwise_sums(partial_sums)
        emitter.emit_epilogue(row, column, partial_sums, builder.create_mask(n_size - column))
