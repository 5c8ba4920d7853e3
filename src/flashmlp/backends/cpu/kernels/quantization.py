"""Convert the operands of `emit_int16_gemm` to Q15 fixed point, in AVX2.

B has a scale for each row of its source, and is packed in panels. A has a scale for each block of a row, chosen so that
the block's absolute values sum to less than 1. A block's dot product with a column of B then can't overflow.
A NaN or an infinity makes its scale non-finite, and thereby every result that depends on it.
"""

from ctypes import sizeof
from functools import reduce
from itertools import batched
from operator import add, or_

from flashmlp.backends.cpu.codegen.ir_builder import Register, Type
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.structs import QUANTIZED_BLOCK_SIZE, QuantizedBlock
from flashmlp.backends.cpu.codegen.vector_math import emit_horizontal_reduction
from flashmlp.backends.cpu.kernels.packing import emit_transpose

INT16_VECTOR, INT32_VECTOR = Type("i16", 16), Type("i32", 8)
GROUP_SIZE = INT16_VECTOR.lane_count  # 32-bit lane i of a vector of B holds columns i and i + 8 of its group.
PANEL_VECTORS = 8
PANEL_WIDTH, PANEL_ROW_BYTES = PANEL_VECTORS * GROUP_SIZE, PANEL_VECTORS * GROUP_SIZE * 2
MAX_B_VALUE = 2**15 - 1
MAX_A_SUM = MAX_B_VALUE - QUANTIZED_BLOCK_SIZE  # Rounding may increase each value.
_MIN_MAGNITUDE = 1e-30  # Keeps the reciprocal of a scale finite.


def _emit_round_to_int32(builder: KernelBuilder, x: Register) -> Register:
    return builder.call(INT32_VECTOR, "llvm.x86.avx.cvt.ps2dq.256", x)


def _emit_interleaved_int16(builder: KernelBuilder, low: Register, high: Register) -> Register:
    """Round two vectors into the low and high halves of each 32-bit lane."""
    halves = (
        _emit_round_to_int32(builder, low).bitcast(INT16_VECTOR),
        (_emit_round_to_int32(builder, high) << 16).bitcast(INT16_VECTOR),
    )
    lanes = [lane + lane % 2 * GROUP_SIZE for lane in range(GROUP_SIZE)]
    return halves[0].shuffle(halves[1], lanes).bitcast(builder.vector_type)


def _emit_row_maximum(builder: KernelBuilder, row: Register, column_count: Register) -> Register:
    """Absolute values are compared as integers, so that a NaN is the largest."""

    def emit_maximum(left: Register, right: Register) -> Register:
        return left.call_intrinsic("smax", right)

    maximum = builder.create_variable(0, INT32_VECTOR)
    with builder.for_range(column_count, GROUP_SIZE) as column:
        low, high = (
            builder.get_element_address("source", row, column + offset).load(INT32_VECTOR) & 2**31 - 1
            for offset in (0, builder.lane_count)
        )
        maximum.set(emit_maximum(maximum.get(), emit_maximum(low, high)))
    return emit_horizontal_reduction(maximum.get(), emit_maximum).bitcast(builder.vector_type).extract_first_lane()


def emit_quantize_b(builder: KernelBuilder, is_transposed: bool) -> None:
    """Pack m rows of `source`, whose first is row `first_row` of the whole matrix, into `out` and `scales`.

    A transposed copy must start at a multiple of GROUP_SIZE. The source's padding must be zero.
    """
    m_size, n_size, lane_count = builder.load_extent("m"), builder.load_extent("n"), builder.lane_count
    first_row, factors = builder.get_argument("first_row"), builder.allocate_stack(GROUP_SIZE * builder.itemsize)

    def load_scaled(group_start: Register, offset: Register | int, column: Register) -> Register:
        address = builder.get_element_address("source", (group_start + offset).clamp_max(m_size - 1), column)
        return address.load(builder.vector_type) * builder.load_broadcast(factors + offset * builder.itemsize)

    def get_out_address(k: Register, column: Register) -> Register:
        panel = builder.get_pointer_argument("out") + builder.get_argument("out_panel_stride") * (column // PANEL_WIDTH)
        return panel + (k * PANEL_ROW_BYTES + (column & PANEL_WIDTH - 1) * 2)

    with builder.for_range(m_size, GROUP_SIZE) as start:
        row_count = (m_size - start).clamp_max(GROUP_SIZE)
        with builder.for_range(GROUP_SIZE if is_transposed else row_count) as offset:
            maximum = _emit_row_maximum(builder, (start + offset).clamp_max(m_size - 1), n_size)
            (builder.get_pointer_argument("scales") + (first_row + start + offset) * builder.itemsize).store(maximum)
            (factors + offset * builder.itemsize).store(MAX_B_VALUE / maximum.clamp_min(_MIN_MAGNITUDE))
        if is_transposed:
            with builder.for_each_vector(n_size) as column:
                vectors = [
                    _emit_interleaved_int16(
                        builder, *(load_scaled(start, lane + half, column) for half in (0, lane_count))
                    )
                    for lane in range(lane_count)
                ]
                address = get_out_address(column, first_row + start)
                for lane, vector in enumerate(emit_transpose(vectors)):
                    (address + lane * PANEL_ROW_BYTES).store(vector)
        else:
            with builder.for_range(row_count) as offset, builder.for_range(n_size, GROUP_SIZE) as column:
                halves = (load_scaled(start, offset, column + half) for half in (0, lane_count))
                get_out_address(first_row + start + offset, column).store(_emit_interleaved_int16(builder, *halves))


def _emit_block_scale(
    builder: KernelBuilder, vectors: list[Register], k_scales: list[Register], block: Register
) -> Register:
    """Store the block's scale, and return the factor that quantizes it."""
    sums = [builder.zero_vector] * 2
    for x, scale in zip(vectors, k_scales, strict=True):
        sums = [sums[1], abs(x).multiply_add(scale, sums[0])]
    total = emit_horizontal_reduction(sums[0] + sums[1], add).extract_first_lane()
    # A Q15 product drops 15 bits, and the GEMM reads its sums from the high half of a 32-bit lane.
    block.get_field_address(QuantizedBlock.scale).store(total * (2**15 / MAX_A_SUM / MAX_B_VALUE / 2**16))
    return MAX_A_SUM / total.clamp_min(_MIN_MAGNITUDE)


def _emit_saturating_pack(builder: KernelBuilder, instruction: str, low: Register, high: Register) -> Register:
    """Concatenate two vectors, saturating each integer to half its bits."""
    narrow_type = Type(f"i{low.type.element_bits // 2}", 2 * low.type.lane_count)
    quadwords = builder.call(narrow_type, f"llvm.x86.avx2.{instruction}", low, high).bitcast(Type("i64", 4))
    return quadwords.shuffle(quadwords, [0, 2, 1, 3]).bitcast(narrow_type)


def _emit_block_values(builder: KernelBuilder, vectors: list[Register], block: Register) -> None:
    integers = [_emit_round_to_int32(builder, x) for x in vectors]
    groups = [_emit_saturating_pack(builder, "packssdw", *pair) for pair in batched(integers, 2, strict=True)]
    for index, group in enumerate(groups):
        (block.get_field_address(QuantizedBlock.values) + index * builder.vector_bytes).store(group)
    groups += [builder.to_register(0, INT16_VECTOR)] * (len(groups) % 2)
    bitmasks = [
        _emit_saturating_pack(builder, "packsswb", *pair).not_equals(0).to_bitmask() << index * 2 * GROUP_SIZE
        for index, pair in enumerate(batched(groups, 2, strict=True))
    ]
    block.store_field(QuantizedBlock.nonzero_bitmask, reduce(or_, bitmasks))


def emit_quantize_a(builder: KernelBuilder, group_count: int, is_a_column_major: bool, has_k_scales: bool) -> None:
    """Write a QuantizedBlock for each k block and each of the m rows. A block has at most `group_count` groups.

    If B's `scales` run along k, they are folded into A.
    """
    m_size, k_size, lane_count = builder.load_extent("m"), builder.load_extent("k"), builder.lane_count
    vector_type, vector_bytes, vector_count = builder.vector_type, builder.vector_bytes, 2 * group_count
    transposed_rows = builder.allocate_stack(lane_count * vector_count * vector_bytes)
    factors = builder.allocate_stack(vector_bytes)
    last_k = (k_size - 1).clamp_min(0)  # A shard of the last batch may be empty.
    with builder.for_range(last_k + 1, QUANTIZED_BLOCK_SIZE) as k_start:
        # Loads past `k_size` repeat the last vector or row, and have a scale of zero.
        k_indices = [k_start + index * lane_count for index in range(vector_count)]
        loaded_k_indices = [k.clamp_max(last_k & -lane_count) for k in k_indices]
        k_scales = [builder.to_register(1, vector_type)] * vector_count
        if has_k_scales:
            scales = builder.get_pointer_argument("scales")
            k_scales = [(scales + k * builder.itemsize).load(vector_type) for k in loaded_k_indices]
        k_scales = [builder.create_mask(k_size - k).select(s, 0) for k, s in zip(k_indices, k_scales, strict=True)]

        def load_row(offset: Register) -> list[Register]:
            if is_a_column_major:
                row = transposed_rows + offset * (vector_count * vector_bytes)
                return [(row + index * vector_bytes).load(vector_type) for index in range(vector_count)]
            return [builder.get_element_address("a", first_row + offset, k).load(vector_type) for k in loaded_k_indices]

        with builder.for_each_vector(m_size) as first_row:
            if is_a_column_major:
                a_columns, k_stride = builder.get_element_address("a", first_row), builder.get_argument("a_k_stride")
                with builder.for_range(vector_count) as index:
                    k_range = [(k_start + index * lane_count + lane).clamp_max(last_k) for lane in range(lane_count)]
                    vectors = [(a_columns + k * k_stride).load(vector_type) for k in k_range]
                    for lane, vector in enumerate(emit_transpose(vectors)):
                        (transposed_rows + (index + lane * vector_count) * vector_bytes).store(vector)
            row_count, block_bytes = (m_size - first_row).clamp_max(lane_count), sizeof(QuantizedBlock)
            blocks = builder.get_element_address("blocks", k_start // QUANTIZED_BLOCK_SIZE) + first_row * block_bytes
            # Two loops, so that the latencies of the rows' sums and divisions overlap.
            with builder.for_range(row_count) as offset:
                factor = _emit_block_scale(builder, load_row(offset), k_scales, blocks + offset * block_bytes)
                (factors + offset * builder.itemsize).store(factor)
            with builder.for_range(row_count) as offset:
                factor = builder.load_broadcast(factors + offset * builder.itemsize)
                vectors = [x * scale * factor for x, scale in zip(load_row(offset), k_scales, strict=True)]
                _emit_block_values(builder, vectors, blocks + offset * block_bytes)
