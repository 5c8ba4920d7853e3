"""The plan, which back ends and exporters translate. It is plain data, independent of the layers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from flashmlp.errors import FlashMLPError
from flashmlp.symbolic import Formula

WORKSPACE, PARAMETERS = "work", "parameters"


class Buffer(NamedTuple):
    """A matrix. `row_count` is None if it has one row for each row of the batch.

    `space` is WORKSPACE, PARAMETERS or the name of an optimizer state, which has the layout of the parameters.
    """

    name: str
    row_count: int | None
    width: int
    space: str = WORKSPACE

    @property
    def view(self) -> View:
        return View(self, 0, self.width)


class View(NamedTuple):
    """A range of a buffer's columns. A single row or column is broadcast to a formula's shape."""

    buffer: Buffer
    start: int
    width: int

    @property
    def is_whole(self) -> bool:
        return self.width == self.buffer.width

    def slice_columns(self, start: int, width: int) -> View:
        if not (start >= 0 and width > 0 and start + width <= self.width):
            raise FlashMLPError(f"Columns {start} to {start + width} are outside a layer of width {self.width}.")
        return View(self.buffer, self.start + start, width)


@dataclass(frozen=True)
class Scalar:
    """One of the plan's scalars, which are constant during a step."""

    index: int


@dataclass(frozen=True)
class UniformRandom:
    """Uniform in [0, 1): a hash of the seed, the step, `salt`, and row * width + column."""

    salt: int
    width: int


@dataclass(frozen=True)
class ColumnIndex:
    """The index of each column."""

    width: int


@dataclass(frozen=True)
class MatmulResult:
    """The result of the operation's `matmul`."""


@dataclass(frozen=True)
class LossAccumulator:
    """A destination whose elements are all added to the epoch's loss."""

    width: int


ComputeOperand = View | Scalar | UniformRandom | ColumnIndex | MatmulResult


class Matmul(NamedTuple):
    """left @ right, with optional transposes. If `left` is None, the column sums of `right`."""

    left: Buffer | None
    right: Buffer
    transpose_left: bool = False
    transpose_right: bool = False

    @property
    def width(self) -> int:
        return self.right.row_count or 0 if self.transpose_right else self.right.width

    @property
    def k_size(self) -> int | None:
        """The size of the contracted dimension, or None if it is the batch size."""
        return self.right.width if self.transpose_right else self.right.row_count


@dataclass(frozen=True)
class Compute:
    """writes = formula(reads), over `row_count` by `width` elements. All reads precede all writes.

    A formula with a `matmul` has no row reduction.
    """

    formula: Formula
    reads: tuple[ComputeOperand, ...]
    writes: tuple[View | LossAccumulator, ...]
    matmul: Matmul | None
    row_count: int | None
    width: int


@dataclass(frozen=True)
class RepeatColumns:
    """Expand each column of `source` to a segment of consecutive columns of `out`.

    The segment repeats the value or, with a `table`, is the table's row at that index, clamped to its bounds.
    """

    source: Buffer
    out: Buffer
    table: Buffer | None = None


@dataclass(frozen=True)
class SegmentSum:
    """Each column of `out` is the sum of a segment of consecutive columns of `source`."""

    source: Buffer
    out: Buffer


@dataclass(frozen=True)
class SparseMatmul:
    """out = the batch's sparse input rows @ weights."""

    weights: Buffer
    out: Buffer


@dataclass(frozen=True)
class ScatterAdd:
    """Add `gradient` to the rows of `out` that a lookup of `codes` read or, if None, that a SparseMatmul read."""

    gradient: Buffer
    out: Buffer
    codes: Buffer | None = None


RowOperation = Compute | RepeatColumns | SegmentSum | SparseMatmul
# The operations of a chain write the same number of rows, and row i of one needs only row i of the others.
Chain = tuple[Compute | ScatterAdd, ...]
Stage = tuple[Chain, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """One step on one batch.

    `inputs` are filled from the data of the same name, and `outputs` are returned by name. `setup_stages` run first,
    and read only parameters. `row_operations` process each row independently. `update_stages` reduce over the rows and
    update the parameters. The chains of one stage are independent of each other.

    `scalars` computes each Scalar from `settings`. `sparse_width` is set if "x" is a sparse matrix.
    """

    inputs: tuple[Buffer, ...]
    setup_stages: tuple[Stage, ...]
    row_operations: tuple[RowOperation, ...]
    update_stages: tuple[Stage, ...]
    outputs: tuple[Buffer, ...]
    scalars: Formula
    settings: tuple[str | float, ...]  # The name of a setting, or a literal value.
    sparse_width: int | None = None

    @cached_property
    def operations(self) -> tuple[RowOperation | ScatterAdd, ...]:
        """All operations, in a valid order for one thread."""
        setup_operations, update_operations = (
            [op for stage in stages for chain in stage for op in chain]
            for stages in (self.setup_stages, self.update_stages)
        )
        return (*setup_operations, *self.row_operations, *update_operations)

    @cached_property
    def multiply_add_count(self) -> int:
        """The estimated cost of one row, including the elementwise operations."""
        compute_operations = [op for op in self.operations if isinstance(op, Compute)]
        return 8 * sum(buffer.width for buffer in self.inputs) + sum(
            op.width * (4 + (op.matmul.k_size or op.row_count or 0 if op.matmul else 0))
            for op in compute_operations
            if op.row_count is None or (op.matmul and op.matmul.k_size is None)
        )


def get_read_buffers(op: RowOperation | ScatterAdd) -> list[Buffer]:
    """Return the buffers that `op` reads, except the operands of its `matmul`."""
    if isinstance(op, Compute):
        return [source.buffer for source in op.reads if isinstance(source, View)]
    return [buffer for name, buffer in vars(op).items() if buffer and name != "out"]


def get_written_buffers(op: RowOperation | ScatterAdd) -> list[Buffer]:
    if isinstance(op, Compute):
        return [destination.buffer for destination in op.writes if isinstance(destination, View)]
    return [op.out]
