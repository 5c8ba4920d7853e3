"""The encoder: operations on blocks of columns, which turn a table into a matrix of features.

A column type states its features as operations. This module runs them in NumPy, and each export target translates
them, so none of the three depends on a column type.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.symbolic import Formula, Operand, create_leaf, to_value
from flashmlp.tables.cells import Column
from flashmlp.tables.in_place import InPlaceEvaluator
from flashmlp.tables.vocabulary import Vocabulary

BOUND = 1e6  # The maximum magnitude of a scaled value.
_CHUNK_CELL_COUNT = 60_000  # A chunk of the matrix stays in the cache while each block writes its columns.


class FormulaOperation(NamedTuple):
    """A feature for each result of `formula(x, *constants)`, in float64. The results must be finite.

    With a `modulus`, x is first replaced by a remainder. If x is negative, the remainder's sign depends on the target,
    so the formula must have `modulus` as a period.
    """

    formula: Formula
    constants: tuple[float, ...] = ()
    modulus: float | None = None
    missing_value: float = 0.0  # Of every feature, where x is NaN.


class LookupOperation(NamedTuple):
    """One feature for an embedding: 1 + the index of the cell in `vocabulary`, or 0 if it is unseen."""

    vocabulary: Vocabulary
    missing_code: int = 0

    def compute_codes(self, column: Column) -> Array:
        indices = self.vocabulary.find_indices(column)
        codes: Array = np.maximum(indices + 1, 0)
        if self.missing_code:
            codes[indices == Vocabulary.MISSING] = self.missing_code
        return codes


def create_formula(function: Callable[..., Sequence[Operand]], constant_count: int = 0) -> Formula:
    """Trace `function(x, *constants)`, which returns one value for each feature."""
    sources = range(1 + constant_count)
    return Formula.from_values([to_value(result) for result in function(*map(create_leaf, sources))], sources)


class Section(IntEnum):
    """The parts of the matrix, in order."""

    VALUES = 0  # The presets give these their numeric embeddings.
    DERIVED = 1
    INDICATORS = 2
    CODES = 3  # Every LookupOperation, and nothing else.


class Feature(NamedTuple):
    """One column of the encoded matrix."""

    name: str
    input: int  # An index into `Schema.inputs`, or -1 for the placeholder of a schema that uses no column.
    role: str  # A label, such as "value", "sin", "cos", "gap", "category" or "zero".
    period: int = 0


class Transform(NamedTuple):
    """An operation on one input column, and the adjacent features that it produces."""

    section: Section
    operation: FormulaOperation | LookupOperation
    features: tuple[Feature, ...]

    @property
    def input_index(self) -> int:
        return self.features[0].input

    @property
    def code_count(self) -> int:
        """The row count of the feature's embedding table, or 0 for numeric features."""
        return len(self.operation.vocabulary.levels) + 1 if isinstance(self.operation, LookupOperation) else 0


@dataclass(frozen=True, eq=False)
class FormulaBlock:
    """FormulaOperations that differ only in their constants. Each input's features are adjacent."""

    start: int  # The index of the first feature.
    input_indices: tuple[int, ...]
    formula: Formula
    constants: Array  # (constants, inputs, 1)
    moduli: Array | None  # (inputs, 1)
    missing_value: float

    @cached_property
    def _evaluator(self) -> InPlaceEvaluator:
        return InPlaceEvaluator(self.formula, list(self.constants))

    def write_features(self, numbers: Mapping[int, Array], rows: slice, matrix: Array) -> None:
        values = np.array([numbers[index][rows] for index in self.input_indices], np.float64)
        missing_mask = np.isnan(values)
        if self.moduli is not None:
            values %= self.moduli
        results = self._evaluator.evaluate(values, missing_mask, self.missing_value)
        stop = self.start + len(results) * len(values)
        for offset, result in enumerate(results):
            matrix[rows, self.start + offset : stop : len(results)] = result.T


@dataclass(frozen=True, eq=False)
class LookupBlock:
    start: int  # The index of the first feature.
    input_indices: tuple[int, ...]
    lookups: tuple[LookupOperation, ...]

    def write_features(self, codes: Mapping[int, Array], rows: slice, matrix: Array) -> None:
        """`codes` is keyed by feature index."""
        stop = self.start + len(self.lookups)
        matrix[rows, self.start : stop] = np.array([codes[index][rows] for index in range(self.start, stop)]).T


@dataclass(frozen=True, eq=False)
class Encoder:
    """The features of `formula_blocks`, followed by those of `lookup_block`."""

    formula_blocks: tuple[FormulaBlock, ...]
    lookup_block: LookupBlock

    @staticmethod
    def from_transforms(transforms: Iterable[Transform]) -> Encoder:
        """Merge adjacent operations into blocks. `transforms` is in the order of the matrix."""
        formulas, lookups = list[tuple[int, FormulaOperation]](), list[tuple[int, LookupOperation]]()
        for transform in transforms:
            if isinstance(transform.operation, LookupOperation):
                lookups.append((transform.input_index, transform.operation))
            else:
                formulas.append((transform.input_index, transform.operation))
        blocks, start = [], 0
        for (formula, has_modulus, missing_value), group in groupby(formulas, lambda pair: _get_block_key(pair[1])):
            input_indices, operations = zip(*group, strict=True)
            constants = np.array([operation.constants for operation in operations], float).T[:, :, None].copy()
            moduli = np.array([[operation.modulus] for operation in operations], float) if has_modulus else None
            blocks.append(FormulaBlock(start, input_indices, formula, constants, moduli, missing_value))
            start += len(formula.results) * len(operations)
        lookup_block = LookupBlock(start, tuple(index for index, _ in lookups), tuple(lookup for _, lookup in lookups))
        return Encoder(tuple(blocks), lookup_block)

    @cached_property
    def numeric_input_indices(self) -> tuple[int, ...]:
        """The inputs that a formula reads."""
        return tuple(dict.fromkeys(index for block in self.formula_blocks for index in block.input_indices))

    def encode(self, numbers: Mapping[int, Array], lookup_columns: Sequence[Column], row_count: int) -> Array:
        """`numbers` has each of `numeric_input_indices`, and `lookup_columns` each input of `lookup_block`."""
        start, lookups = self.lookup_block.start, self.lookup_block.lookups
        if not (feature_count := start + len(lookups)):
            return np.zeros((row_count, 1), np.float32)  # A network needs an input.
        codes = dict(enumerate(map(LookupOperation.compute_codes, lookups, lookup_columns, strict=True), start))
        matrix = np.empty((row_count, feature_count), np.float32)
        chunk_size = max(_CHUNK_CELL_COUNT // feature_count, 256)
        with np.errstate(over="ignore"):
            for offset in range(0, row_count, chunk_size):
                rows = slice(offset, offset + chunk_size)
                for block in self.formula_blocks:
                    block.write_features(numbers, rows, matrix)
                if codes:
                    self.lookup_block.write_features(codes, rows, matrix)
        return matrix


def _get_block_key(operation: FormulaOperation) -> tuple[Formula, bool, float]:
    return operation.formula, operation.modulus is not None, operation.missing_value
