"""Kernels that copy from and to the caller's arrays, look up rows by index, and read CSR matrices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from flashmlp.backends.cpu.codegen.ir_builder import F32, F64, I32, I64, Register, Type
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.structs import CsrDescriptor, DenseDescriptor, Job, Step
from flashmlp.backends.cpu.kernels.packing import emit_transpose_in_place
from flashmlp.model.parameters import CACHE_LINE_BYTES

PREFETCH_DISTANCE_LINES = 96
PrefetchedArray = Literal["input", "output"]


class PrefetchRange(NamedTuple):
    address: Register
    k_stride: Register  # Bytes to advance in each iteration of the k loop.


def _load_descriptor(builder: KernelBuilder) -> Register:
    return builder.load_job() + builder.get_argument("descriptor_offset")


def _load_dense_fields(builder: KernelBuilder) -> list[Register]:
    """Return the address, row stride, column stride and item size of the caller's array."""
    fields = (
        DenseDescriptor.address,
        DenseDescriptor.row_stride,
        DenseDescriptor.column_stride,
        DenseDescriptor.itemsize,
    )
    return list(map(_load_descriptor(builder).load_field, fields))


def _load_row_index(builder: KernelBuilder, position: Register) -> Register:
    """Return `job.row_indices[position]`, or `position` if the job has no row indices."""
    row_indices, row_index = builder.load_job().load_field(Job.row_indices), builder.create_variable(position)
    with builder.if_then(row_indices.not_equals(0)):
        position = position.clamp_max(builder.load_job().load_field(Job.row_index_count) - 1)
        row_index.set((row_indices + position * I32.element_bytes).load(I32).cast("i64"))
    return row_index.get()


def _load_first_position(builder: KernelBuilder) -> Register:
    """Return the position of this call's first row in the job's sequence of rows."""
    return builder.step.load_field(Step.batch_start) + builder.get_argument("m_batch_offset")


def _load_source_row(builder: KernelBuilder, row: Register) -> Register:
    """Map a row of this call to a row of the caller's array."""
    return _load_row_index(builder, _load_first_position(builder) + row)


def _emit_float_or(left: Register, right: Register) -> Register:
    """A bitwise OR propagates NaN, with a lower latency than an addition."""
    return (left.bitcast(left.type.integer_type) | right.bitcast(left.type.integer_type)).bitcast(left.type)


def emit_gather(builder: KernelBuilder) -> None:
    """Fill `out` from a float32 or float64 array of any strides, and set `job.has_non_finite_input`.

    The worker's next block has `next_row_count` rows, and starts `next_batch_offset` rows after the batch's start.
    """
    vector_type, lane_count, vector_bytes = builder.vector_type, builder.lane_count, builder.vector_bytes
    m_size, n_size = builder.load_extent("m"), builder.get_argument("n_size")
    source, row_stride, column_stride, itemsize = _load_dense_fields(builder)
    # These collect x - x, which is 0 only for a finite x.
    scalar_flags, vector_flags = (
        builder.create_variable(0, vector_type.scalar_type),
        builder.create_variable(0, vector_type),
    )
    is_row_major = column_stride.equals(itemsize) & (n_size > 1)
    is_shuffled = builder.load_job().load_field(Job.row_indices).not_equals(0)
    is_column_major = row_stride.equals(itemsize) & (n_size > 1) & (is_row_major | is_shuffled).equals(0)
    lines_per_row = n_size * itemsize // CACHE_LINE_BYTES + 1
    prefetch_distance = builder.to_register(PREFETCH_DISTANCE_LINES, I64) // lines_per_row
    prefetch_distance = prefetch_distance.clamp_min(2).clamp_max(builder.get_argument("next_row_count"))

    def store_vector(row: Register, column: Register, vector: Register) -> None:
        builder.get_element_address("out", row, column).store(vector)
        vector_flags.set(_emit_float_or(vector_flags.get(), vector - vector))

    def load_vector(address: Register, source_type: Type, element_count: Register) -> Register:
        mask = builder.create_mask(element_count)
        return address.load(vector_type.with_element(source_type.element), mask).cast(vector_type.element)

    def get_prefetch_address(row: Register) -> Register:
        """Each shuffled row misses the cache, so it is prefetched `prefetch_distance` rows before it is read."""
        row += prefetch_distance
        batch_offset = (row < m_size).select(
            row + builder.get_argument("m_batch_offset"), row - m_size + builder.get_argument("next_batch_offset")
        )
        return source + _load_row_index(builder, builder.step.load_field(Step.batch_start) + batch_offset) * row_stride

    type_conditions = {source_type: itemsize.equals(source_type.element_bytes) for source_type in (F32, F64)}
    for source_type, has_type in type_conditions.items():
        with builder.if_then(has_type & is_row_major), builder.for_range(m_size) as row:
            source_row, prefetch_row = source + _load_source_row(builder, row) * row_stride, get_prefetch_address(row)
            # A masked load fetches the cache lines of all its lanes.
            (prefetch_row + ((n_size + (lane_count - 1) & -lane_count) * column_stride - 1)).prefetch(cache_level=1)
            with builder.for_each_vector(n_size) as column:
                for offset in range(0, lane_count * source_type.element_bytes, CACHE_LINE_BYTES):
                    (prefetch_row + (column * column_stride + offset)).prefetch(cache_level=1)
                store_vector(
                    row, column, load_vector(source_row + column * column_stride, source_type, n_size - column)
                )
        with builder.if_then(has_type & (is_row_major | is_column_major).equals(0)), builder.for_range(m_size) as row:
            source_row = source + _load_source_row(builder, row) * row_stride
            get_prefetch_address(row).prefetch(cache_level=1)
            with builder.for_range(n_size) as column:
                value = (source_row + column * column_stride).load(source_type).cast(vector_type.element)
                builder.get_element_address("out", row, column).store(value)
                scalar_flags.set(_emit_float_or(scalar_flags.get(), value - value))
    block = builder.allocate_stack(lane_count * vector_bytes)
    # A data frame's values are column-major.
    with (
        builder.if_then(is_column_major),
        builder.for_each_vector(n_size) as column,
        builder.for_each_vector(m_size) as row,
    ):
        source_block = source + (_load_source_row(builder, row) * row_stride + column * column_stride)
        for source_type, has_type in type_conditions.items():
            with builder.if_then(has_type), builder.for_range((n_size - column).clamp_max(lane_count)) as lane:
                (block + lane * vector_bytes).store(
                    load_vector(source_block + lane * column_stride, source_type, m_size - row)
                )
        emit_transpose_in_place(builder, block)
        with builder.for_range((m_size - row).clamp_max(lane_count)) as lane:
            mask = builder.create_mask(n_size - column)
            store_vector(row + lane, column, mask.select((block + lane * vector_bytes).load(vector_type), 0))
    flags = _emit_float_or(vector_flags.get(), builder.to_register(scalar_flags.get(), vector_type))
    with builder.if_then(flags.not_equals(0).to_bitmask().not_equals(0)):
        builder.load_job().store_field(Job.has_non_finite_input, 1)


def emit_prefetch_range(
    builder: KernelBuilder,
    array: PrefetchedArray,
    row: Register,
    column: Register,
    mr: int,
    nr_vectors: int,
    k_size: Register,
) -> PrefetchRange:
    """Return what a prediction's tile prefetches: its rows of the next input block, or its part of this output block.

    The prefetches are distributed over the k loop, since a burst of them from main memory stalls the core.
    """
    address, row_stride, column_stride, itemsize = _load_dense_fields(builder)
    position = _load_first_position(builder) + row
    if array == "input":
        position += builder.load_job().load_field(Job.batch_size)
        k_stride = column_stride.equals(itemsize).select(itemsize * mr, column_stride)
        return PrefetchRange(address + position * row_stride, k_stride)
    offset = position * row_stride + (builder.get_argument("first_column") + column) * (builder.itemsize * mr)
    return PrefetchRange(address + offset, (k_size + (mr * nr_vectors * builder.vector_bytes - 1)) // k_size)


def emit_store_output(builder: KernelBuilder, is_single_column: bool) -> None:
    """Copy `source` to the caller's C-contiguous array. A single column is copied as one row."""
    m_size, n_size, descriptor = builder.load_extent("m"), builder.get_argument("n_size"), _load_descriptor(builder)
    row_stride = descriptor.load_field(DenseDescriptor.row_stride)
    out = descriptor.load_field(DenseDescriptor.address) + _load_first_position(builder) * row_stride
    row_count, column_count = (1, m_size) if is_single_column else (m_size, n_size)
    with builder.for_range(row_count) as row, builder.for_each_vector(column_count) as column:
        vector = builder.get_element_address("source", row, column).load(builder.vector_type)
        (out + (row * row_stride + column * builder.itemsize)).store(vector, builder.create_mask(column_count - column))


def _load_table_index(builder: KernelBuilder, address: Register) -> Register:
    """Load a float code, and clamp it to the table's rows. NaN fails the first comparison and becomes 0."""
    code = address.load(builder.vector_type.scalar_type)
    return (
        (code > 0).select(code, 0).clamp_max(2**31).cast("i64").clamp_max(builder.get_argument("table_row_count") - 1)
    )


def emit_repeat_columns(builder: KernelBuilder, has_table: bool) -> None:
    """Expand each of n columns to `segment_width` columns: copies of its value, or that row of `table`."""
    segment_width = builder.get_argument("segment_width")
    with (
        builder.for_range(builder.load_extent("m")) as row,
        builder.for_range(builder.get_argument("n_size")) as column,
    ):
        source = builder.get_element_address("source", row, column)
        table_row = builder.get_element_address("table", _load_table_index(builder, source)) if has_table else None
        with builder.for_each_vector(segment_width) as offset:
            if table_row:
                vector = (table_row + offset * builder.itemsize).load(builder.vector_type)
            else:
                vector = builder.load_broadcast(source)
            out = builder.get_element_address("out", row, column * segment_width + offset)
            out.store(vector, builder.create_mask(segment_width - offset))


def emit_segment_sum(builder: KernelBuilder) -> None:
    segment_width, scalar_type = builder.get_argument("segment_width"), builder.vector_type.scalar_type
    with (
        builder.for_range(builder.load_extent("m")) as row,
        builder.for_range(builder.get_argument("n_size")) as column,
    ):
        total = builder.create_variable(0, scalar_type)
        with builder.for_range(segment_width) as offset:
            total.set(
                total.get()
                + builder.get_element_address("source", row, column * segment_width + offset).load(scalar_type)
            )
        builder.get_element_address("out", row, column).store(total.get())


@contextmanager
def _for_each_csr_entry(builder: KernelBuilder, row: Register) -> Iterator[tuple[Register, Register]]:
    """Yield each entry's column index and its broadcast value."""
    fields = CsrDescriptor.row_offsets, CsrDescriptor.column_indices, CsrDescriptor.values
    row_offsets, column_indices, values = map(_load_descriptor(builder).load_field, fields)
    row_bounds = row_offsets + _load_source_row(builder, row) * I64.element_bytes
    with builder.for_range((row_bounds + I64.element_bytes).load(I64), start=row_bounds.load(I64)) as entry:
        column = (column_indices + entry * I32.element_bytes).load(I32).cast("i64")
        yield column, builder.load_broadcast(values + entry * builder.itemsize)


def _emit_axpy(
    builder: KernelBuilder, out: Register, source: Register, factor: Register, width: Register, is_single_column: bool
) -> None:
    """out += factor * source. A single column has no padding, so it takes a scalar store."""
    vector_type, scalar_type = builder.vector_type, builder.vector_type.scalar_type
    if is_single_column:
        out.store(out.load(scalar_type) + source.load(scalar_type) * factor.extract_first_lane())
        return
    with builder.for_each_vector(width) as column:
        offset = column * builder.itemsize
        vector = builder.create_mask(width - column).select((source + offset).load(vector_type), 0)
        (out + offset).store(vector.multiply_add(factor, (out + offset).load(vector_type)))


def emit_sparse_matmul(builder: KernelBuilder, is_single_column: bool) -> None:
    n_size, zero = builder.get_argument("n_size"), builder.zero_vector
    with builder.for_range(builder.load_extent("m")) as row:
        with builder.for_each_vector(n_size) as column:
            builder.get_element_address("out", row, column).store(
                zero.extract_first_lane() if is_single_column else zero
            )
        with _for_each_csr_entry(builder, row) as (input_index, value):
            out, weights = builder.get_element_address("out", row), builder.get_element_address("weights", input_index)
            _emit_axpy(builder, out, weights, value, n_size, is_single_column)


def emit_scatter_add(builder: KernelBuilder, has_sparse_input: bool, is_single_column: bool) -> None:
    """Add the rows of `gradient`, in batch order, to the rows of `out` in [`out_start_row`, `out_stop_row`)."""
    segment_width = builder.get_argument("segment_width")

    def add_to_row(out_row: Register, source: Register, factor: Register) -> None:
        with builder.if_then(
            (out_row >= builder.get_argument("out_start_row")) & (out_row < builder.get_argument("out_stop_row"))
        ):
            _emit_axpy(
                builder, builder.get_element_address("out", out_row), source, factor, segment_width, is_single_column
            )

    with builder.for_range(builder.load_extent("m")) as row:
        if has_sparse_input:
            with _for_each_csr_entry(builder, row) as (input_index, value):
                add_to_row(input_index, builder.get_element_address("gradient", row), value)
        else:
            with builder.for_range(builder.get_argument("n_size")) as column:
                table_index = _load_table_index(builder, builder.get_element_address("codes", row, column))
                gradient = builder.get_element_address("gradient", row, column * segment_width)
                add_to_row(table_index, gradient, builder.zero_vector.coerce(1))
