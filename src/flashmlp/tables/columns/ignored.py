"""A column that has no features, and may be absent at prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from flashmlp.array_types import Array
from flashmlp.tables.columns.base import ColumnSpec, InferenceContext
from flashmlp.tables.encoder import Transform
from flashmlp.tables.table import Table
from flashmlp.tables.vocabulary import Vocabulary, are_valid_levels


@dataclass(frozen=True)
class IgnoredSpec(ColumnSpec):
    kind = "ignored"
    stored_keys: ClassVar[Mapping[str, str]] = {"levels": "levels"}

    levels: tuple[str, ...] = ()  # The value of a constant column.

    @staticmethod
    def from_reason(name: str, reason: str, levels: Sequence[str] = ()) -> IgnoredSpec:
        return IgnoredSpec(name, f"ignored: {reason}", tuple(levels))

    @classmethod
    def infer(cls, context: InferenceContext) -> None:
        """The type that accepts a column decides whether to ignore it."""

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.levels)

    def create_transforms(self, input_index: int) -> list[Transform]:
        return []

    def read_values(self, table: Table, use_table_decimal: bool) -> Array:
        """Return 0, or a negative number where the column is present and differs from its constant."""
        if self.levels and self.name in table:
            return self._vocabulary.find_indices(table[self.name])
        return np.zeros(len(table), np.int8)

    def find_out_of_distribution_rows(self, table: Table, use_table_decimal: bool) -> Array:
        return self.read_values(table, use_table_decimal) < 0

    def compute_background(self, features: Array) -> list[float]:
        return []

    def is_valid(self) -> bool:
        return super().is_valid() and are_valid_levels(self.levels)
