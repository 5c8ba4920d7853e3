"""Copy a matrix into the layout that a GEMM kernel reads: transposed, in panels, or in bfloat16 pairs."""

from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import Literal, NamedTuple

from flashmlp.backends.cpu.codegen.ir_builder import Register, Type
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder


class Packing(NamedTuple):
    """Pairing comes first: it rounds the elements of two adjacent rows or columns to bfloat16, in one 32-bit word."""

    pair_axis: Literal["rows", "columns"] | None
    is_transposed: bool = False
    has_panels: bool = False
    is_int16: bool = False  # quantization.py writes such a copy.

    @property
    def is_fusable(self) -> bool:
        """Whether a GEMM can write this copy of its result tile by tile."""
        return not (self.is_transposed or self.is_int16)

    def get_paired_shape(self, row_count: int, column_count: int) -> tuple[int, int]:
        row_divisor, column_divisor = 1 + (self.pair_axis == "rows"), 1 + (self.pair_axis == "columns")
        return -(-row_count // row_divisor), -(-column_count // column_divisor)


AddressFunction = Callable[[Register, Register], Register]  # Takes a row and a column.
FusedPackings = tuple[tuple[int, Packing], ...]  # Each has the index of the formula's result that it packs.


def emit_transpose(vectors: list[Register]) -> list[Register]:
    """Shuffles move elements within 128-bit blocks, then whole blocks, so each is one instruction in AVX2 too."""
    lane_count = len(vectors)
    block_size = 128 // vectors[0].type.element_bits

    def interleave_rows(rows: list[Register], item_size: int, group_size: int) -> list[Register]:
        """Transpose the items of `item_size` lanes in each `group_size` lanes."""
        half_count = len(rows) // 2
        lanes = [
            start + item // 2 * item_size + item % 2 * lane_count + lane
            for start in range(0, lane_count, group_size)
            for item in range(group_size // item_size)
            for lane in range(item_size)
        ]
        for _ in range(half_count.bit_length()):
            rows = [
                rows[index].shuffle(rows[index + half_count], [lane + offset for lane in lanes])
                for index in range(half_count)
                for offset in (0, group_size // 2)
            ]
        return rows

    groups = [interleave_rows(list(group), 1, block_size) for group in batched(vectors, block_size, strict=True)]
    columns = [interleave_rows(list(rows), block_size, lane_count) for rows in zip(*groups, strict=True)]
    return [vector for rows in zip(*columns, strict=True) for vector in rows]


def emit_transpose_in_place(builder: KernelBuilder, block: Register) -> None:
    """`block` points to `lane_count` consecutive vectors."""
    addresses = [block + index * builder.vector_bytes for index in range(builder.lane_count)]
    vectors = emit_transpose([address.load(builder.vector_type) for address in addresses])
    for address, vector in zip(addresses, vectors, strict=True):
        address.store(vector)


def _emit_paired_load(
    builder: KernelBuilder,
    packing: Packing,
    get_source_address: AddressFunction,
    source_row_count: Register,
    row: Register,
    column: Register,
) -> Register:
    """Return the vector at `row` and `column` of the paired matrix."""
    vector_type, lane_count = builder.vector_type, builder.lane_count
    if packing.pair_axis is None:
        return get_source_address(row, column).load(vector_type)
    if packing.pair_axis == "columns":
        low, high = (get_source_address(row, 2 * column + offset).load(vector_type) for offset in (0, lane_count))
    else:
        low = get_source_address(2 * row, column).load(vector_type)
        second_row_mask = builder.create_mask((source_row_count - 2 * row - 1).clamp_max(1) * lane_count)
        second_row = (2 * row + 1).clamp_max(source_row_count - 1)
        high = get_source_address(second_row, column).load(vector_type, second_row_mask)
    rounded = builder.call(Type("bfloat", 2 * lane_count), "llvm.x86.avx512bf16.cvtne2ps2bf16.512", high, low)
    if packing.pair_axis == "rows":
        rounded = rounded.bitcast(rounded.type.integer_type)
        rounded = rounded.shuffle(rounded, [lane // 2 + lane % 2 * lane_count for lane in range(2 * lane_count)])
    return rounded.bitcast(vector_type)


def _get_packed_address(
    builder: KernelBuilder, packing: Packing, name: str, row: Register, column: Register
) -> Register:
    if not packing.has_panels:
        return builder.get_element_address(name, row, column)
    panel_width = builder.machine.panel_row_bytes // builder.itemsize
    address = builder.get_element_address(name, row, column & panel_width - 1)
    return address + builder.get_argument(f"{name}_panel_stride") * (column // panel_width)


def emit_pack(builder: KernelBuilder, packing: Packing) -> None:
    """Pack m rows by n columns of `source` into `out`. A transposed copy starts at column `out_first_column`."""
    m_size, n_size = builder.load_extent("m"), builder.load_extent("n")
    row_count = (m_size + 1) >> 1 if packing.pair_axis == "rows" else m_size
    column_count = (n_size + 1) >> 1 if packing.pair_axis == "columns" else n_size
    load_vector = partial(_emit_paired_load, builder, packing, partial(builder.get_element_address, "source"), m_size)
    get_out_address = partial(_get_packed_address, builder, packing, "out")
    if packing.is_transposed:
        with builder.for_each_vector(row_count) as row, builder.for_each_vector(column_count) as column:
            block = [load_vector((row + lane).clamp_max(row_count - 1), column) for lane in range(builder.lane_count)]
            for lane, vector in enumerate(emit_transpose(block)):
                get_out_address(column + lane, builder.get_argument("out_first_column") + row).store(vector)
    else:
        with builder.for_range(row_count) as row, builder.for_each_vector(column_count) as column:
            get_out_address(row, column).store(load_vector(row, column))


def emit_tile_packing(
    builder: KernelBuilder,
    packings: FusedPackings,
    get_result_address: Callable[[int, Register, Register], Register],
    m_size: Register,
    start_row: Register,
    stop_row: Register,
    column: Register,
    nr_vectors: int,
) -> None:
    """Pack a tile into `packed0`, `packed1`, ... while it is in L1. `start_row` is even; `column` starts a panel."""
    for index, (result_index, packing) in enumerate(packings):
        row_shift, column_shift = packing.pair_axis == "rows", packing.pair_axis == "columns"
        load_vector = partial(_emit_paired_load, builder, packing, partial(get_result_address, result_index), m_size)
        with builder.for_range((stop_row + row_shift) >> row_shift, start=start_row >> row_shift) as row:
            packed_row = _get_packed_address(builder, packing, f"packed{index}", row, column >> column_shift)
            for vector_index in range((nr_vectors + column_shift) >> column_shift):
                vector = load_vector(row, (column >> column_shift) + vector_index * builder.lane_count)
                (packed_row + vector_index * builder.vector_bytes).store(vector)
