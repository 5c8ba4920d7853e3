"""The interface of a column type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.tables.cells import Column
from flashmlp.tables.encoder import Transform
from flashmlp.tables.table import Table


@dataclass(frozen=True)
class InferenceContext:
    """A training column whose type is to be inferred."""

    table: Table
    name: str
    is_declared_categorical: bool = False
    notes: list[str] = field(default_factory=list)  # Why earlier types rejected it, for its description.

    @cached_property
    def column(self) -> Column:
        return self.table[self.name]

    @cached_property
    def is_categorical(self) -> bool:
        """Whether the user or the dtype has determined the type."""
        return self.is_declared_categorical or self.column.is_categorical or self.column.is_boolean


class DependenceGrid(NamedTuple):
    features: Array  # (points, the column's features)
    values: Array  # (points,), as a user would write them


@dataclass(frozen=True)
class ColumnSpec(ABC):
    """A fitted input column. `features` is always its columns of an encoded matrix, in the order of its transforms.

    `use_table_decimal` says whether a table's other columns may determine this one's decimal separator.
    """

    kind: ClassVar[str]  # Model files store it, so a released kind never changes.
    stored_keys: ClassVar[Mapping[str, str]]  # From model file key to field, for the fields that a subclass adds.
    is_verbatim: ClassVar[bool] = False  # Whether a reader of text files must keep the spelling of its numbers.
    is_ordered: ClassVar[bool] = False  # Whether close results of `read_values` are similar values.
    is_quantity: ClassVar[bool] = False  # Whether a target may be a linear combination of such columns.

    name: str
    description: str

    @classmethod
    @abstractmethod
    def infer(cls, context: InferenceContext) -> ColumnSpec | None:
        """Return the fitted column, an IgnoredSpec if it is uninformative, or None if it is not of this type."""

    @abstractmethod
    def create_transforms(self, input_index: int) -> list[Transform]:
        """Return the operations that encode the column."""

    @abstractmethod
    def read_values(self, table: Table, use_table_decimal: bool) -> Array:
        """Return a number for each row. A FormulaOperation takes it as x, and the check for leaks compares it."""

    @abstractmethod
    def find_out_of_distribution_rows(self, table: Table, use_table_decimal: bool) -> Array:
        """Return a mask of the rows whose value is unlike any in training."""

    @abstractmethod
    def compute_background(self, features: Array) -> list[float]:
        """Return the features of a central value, against which contributions are measured."""

    def select_dependence_grid(self, features: Array, point_count: int) -> DependenceGrid:
        """Return about `point_count` representative values for a partial dependence curve."""
        raise FlashMLPError(f"The column {self.name!r} ({self.description}) has no partial dependence.")

    def compute_derivative(self, features: Array, feature_gradients: Array) -> Array:
        """Return each row's derivative by one unit of the column, given those by its features."""
        return np.zeros(len(features))

    @property
    def decimal_separator(self) -> str | None:
        """That of training, if the column is parsed as numbers."""
        return None

    def is_valid(self) -> bool:
        """Check fields that were read from a model file."""
        return isinstance(self.name, str) and isinstance(self.description, str)
