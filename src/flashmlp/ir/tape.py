"""The tape that layers record their forward steps on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flashmlp.errors import MAX_PARAMETER_COUNT, FlashMLPError, check_limit
from flashmlp.formulas import transforms
from flashmlp.ir.plan import (
    PARAMETERS,
    Buffer,
    LossAccumulator,
    Matmul,
    MatmulResult,
    RepeatColumns,
    SegmentSum,
    SparseMatmul,
    UniformRandom,
    View,
)
from flashmlp.symbolic import Value, create_leaf, find_leaf_sources, to_value


class Parameter(NamedTuple):
    """`role` selects the penalty and the learning rate factor. The role "fixed" is not trained."""

    buffer: Buffer
    role: str


@dataclass(frozen=True)
class Setting:
    """A named scalar, or a number that is passed at run time so that kernels don't depend on it."""

    source: str | float


@dataclass
class Assign:
    """A Compute that is still symbolic."""

    stores: list[tuple[View | LossAccumulator, Value]]
    matmul: Matmul | None = None


Step = Assign | RepeatColumns | SegmentSum | SparseMatmul


def read_buffer(source: Buffer | View) -> Value:
    return create_leaf(source.view if isinstance(source, Buffer) else source, source.width)


def read_setting(source: str | float) -> Value:
    return create_leaf(Setting(source))


def read_matmul(matmul: Matmul) -> Value:
    return create_leaf(MatmulResult(), matmul.width)


@dataclass
class Tape:
    is_training: bool = False
    sparse_input: Buffer | None = None  # None if the input is dense.
    scope: str = ""  # The name of the layer that is being recorded.
    steps: list[Step] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    norm_terms: dict[Buffer, Buffer] = field(default_factory=dict)  # By weight matrix; see `create_norm_term`.
    has_dropout: bool = False
    _buffer_count: int = 0

    def create_buffer(self, width: int, row_count: int | None = None) -> Buffer:
        check_limit("units in a layer", width, MAX_PARAMETER_COUNT // 100)
        self._buffer_count += 1
        return Buffer(f"{self.scope}#{self._buffer_count}", row_count, width)

    def create_parameter(self, name: str, width: int, role: str, row_count: int = 1) -> Buffer:
        buffer = Buffer(f"{self.scope}.{name}", row_count, width, PARAMETERS)
        self.parameters.append(Parameter(buffer, role))
        return buffer

    def assign_buffer(self, value: Value, matmul: Matmul | None = None, width: int | None = None) -> Buffer:
        out = self.create_buffer(width or value.width)
        self.store_value(out.view, value, matmul)
        return out

    def store_value(self, view: View, value: Value, matmul: Matmul | None = None) -> None:
        self._reject_sparse_input([source.buffer for source in find_leaf_sources(value) if isinstance(source, View)])
        self.steps.append(Assign([(view, to_value(value))], matmul))

    def concatenate_values(self, values: Sequence[Value], out: Buffer | None = None) -> Buffer:
        """Concatenate `values` along the columns."""
        out, start = out or self.create_buffer(sum(value.width for value in values)), 0
        for value in values:
            self.store_value(out.view.slice_columns(start, value.width), value)
            start += value.width
        return out

    def record_matmul(self, x: Buffer, weights: Buffer) -> tuple[Value, Matmul | None]:
        """Return x @ weights, and the Matmul to pass to the `assign_buffer` that consumes it."""
        if x == self.sparse_input:
            self.steps.append(SparseMatmul(weights, out := self.create_buffer(weights.width)))
            return read_buffer(out), None
        return read_matmul(Matmul(x, weights)), Matmul(x, weights)

    def repeat_columns(self, x: Buffer, repeat_count: int, table: Buffer | None = None) -> Buffer:
        self._reject_sparse_input([x])
        self.steps.append(RepeatColumns(x, out := self.create_buffer(x.width * repeat_count), table))
        return out

    def create_norm_term(self, weights: Buffer) -> Value:
        """Return -|w|^2 / 2 for each column w of `weights`."""
        self.norm_terms[weights] = self.create_buffer(weights.width, row_count=1)
        return read_buffer(self.norm_terms[weights])

    def apply_dropout(self, value: Value, rate: float, width: int) -> Value:
        if not (self.is_training and rate):
            return value
        uniform_random, self.has_dropout = create_leaf(UniformRandom(len(self.steps), width), width), True
        return transforms.dropout(value, uniform_random, read_setting(rate) * read_setting("dropout_factor"))

    def _reject_sparse_input(self, buffers: Sequence[Buffer]) -> None:
        if self.sparse_input in buffers:
            raise FlashMLPError(
                f"Layer {self.scope!r} can't read a sparse input: only a dense layer can, without input "
                "dropout or rbf units. Pass X.toarray()."
            )
