"""The types of a table's input columns, and the layout of the matrix that encodes them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import TableError
from flashmlp.tables.columns import COLUMN_TYPES, ColumnSpec, IgnoredSpec, InferenceContext
from flashmlp.tables.encoder import Encoder, Feature, Section, Transform
from flashmlp.tables.table import Table

_PLACEHOLDER_FEATURE = Feature("(no usable column)", -1, "zero")


@dataclass(frozen=True)
class Schema:
    """The inputs in training order, ignored ones included."""

    inputs: tuple[ColumnSpec, ...]
    unnamed_column_count: int = 0  # The training source's column count, if it had no names.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.inputs)

    @cached_property
    def verbatim_column_names(self) -> tuple[str, ...]:
        """The columns that a reader of text files must not convert to numbers."""
        return tuple(column.name for column in self.inputs if column.is_verbatim)

    @cached_property
    def _transforms_by_input(self) -> list[list[Transform]]:
        return [column.create_transforms(index) for index, column in enumerate(self.inputs)]

    @cached_property
    def _transforms(self) -> list[Transform]:
        """In the order of the matrix."""
        transforms = (transform for transforms in self._transforms_by_input for transform in transforms)
        return sorted(transforms, key=lambda transform: (transform.section, transform.code_count))

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.from_transforms(self._transforms)

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The matrix's columns: values, cycles, missing-value indicators, then categories by level count."""
        features = tuple(feature for transform in self._transforms for feature in transform.features)
        return features or (_PLACEHOLDER_FEATURE,)

    @cached_property
    def feature_indices(self) -> dict[int, list[int]]:
        """For the index of each input in use, its columns of the matrix, in the order of its transforms."""
        index_by_feature = {feature: index for index, feature in enumerate(self.features)}
        return {
            input_index: [index_by_feature[feature] for transform in transforms for feature in transform.features]
            for input_index, transforms in enumerate(self._transforms_by_input)
            if transforms
        }

    @cached_property
    def level_counts(self) -> tuple[int, ...]:
        """The embedding table size of each categorical feature, code 0 included."""
        return tuple(transform.code_count for transform in self._transforms if transform.code_count)

    @property
    def numeric_feature_count(self) -> int:
        return len(self.features) - len(self.level_counts)

    @property
    def value_feature_count(self) -> int:
        """The number of leading features that are scaled values."""
        return sum(len(transform.features) for transform in self._transforms if transform.section is Section.VALUES)

    @cached_property
    def _has_uniform_decimal(self) -> bool:
        return len({column.decimal_separator for column in self.inputs} - {None}) == 1

    def align(self, table: Table) -> Table:
        """Return `table` with the inputs' names, if its columns match them by position."""
        has_same_layout = table.unnamed_column_count == self.unnamed_column_count
        if has_same_layout and (not self.unnamed_column_count or all(name in table for name in self.names)):
            return table
        if len(table.names) != len(self.inputs):
            raise TableError(
                f"Columns without names go by position: the model takes {len(self.inputs)}, "
                f"but {table.origin} has {len(table.names)}."
            )
        return replace(table, names=self.names)

    def numbers(self, table: Table, index: int) -> Array:
        """Return input `index` of an aligned table as numbers: in its own units or seconds, and NaN if missing.

        For a categorical input, they are the indices of its levels.
        """
        return self.inputs[index].read_values(table, self._has_uniform_decimal)

    def encode(self, table: Table) -> Array:
        """Return a finite, C-contiguous float32 matrix, with one column for each of `features`."""
        table, encoder = self.align(table), self.encoder
        numbers = {index: self.numbers(table, index) for index in encoder.numeric_input_indices}
        lookup_columns = [table[self.inputs[index].name] for index in encoder.lookup_block.input_indices]
        return encoder.encode(numbers, lookup_columns, len(table))

    def unfamiliar(self, table: Table) -> Array:
        """Return an object array with the name of each row's first out-of-distribution column, or ""."""
        table, names = self.align(table), np.full(len(table), "", object)
        masks = [column.find_out_of_distribution_rows(table, self._has_uniform_decimal) for column in self.inputs]
        for column, mask in zip(reversed(self.inputs), reversed(masks), strict=True):
            names[mask] = column.name
        return names


def infer_schema(
    table: Table, categorical: Iterable[str | int] = (), ignored: Mapping[str, str] | None = None
) -> Schema:
    """Infer the type of each column of `table`, and fit it.

    `categorical` names numeric columns that hold codes. `ignored` maps each column to ignore to the reason.
    """
    if not len(table):
        raise TableError(f"There are no rows in {table.origin}.")
    categorical_indices = set(map(table.get_column_index, categorical))
    inputs = tuple(
        IgnoredSpec.from_reason(name, ignored[name])
        if ignored and name in ignored
        else _infer_column(InferenceContext(table, name, index in categorical_indices))
        for index, name in enumerate(table.names)
    )
    return Schema(inputs, table.unnamed_column_count)


def _infer_column(context: InferenceContext) -> ColumnSpec:
    return next(filter(None, (column_type.infer(context) for column_type in COLUMN_TYPES)))
