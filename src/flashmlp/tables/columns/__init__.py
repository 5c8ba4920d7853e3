"""Column types, one class each: how a kind of input column is inferred, encoded, explained and stored."""

from flashmlp.tables.columns.base import ColumnSpec, InferenceContext
from flashmlp.tables.columns.categorical import CategoricalSpec
from flashmlp.tables.columns.date import DateSpec
from flashmlp.tables.columns.ignored import IgnoredSpec
from flashmlp.tables.columns.numeric import NumericSpec

# Inference takes the first type that accepts a column. CategoricalSpec accepts any.
COLUMN_TYPES: list[type[ColumnSpec]] = [NumericSpec, DateSpec, CategoricalSpec, IgnoredSpec]

__all__ = [
    "COLUMN_TYPES",
    "CategoricalSpec",
    "ColumnSpec",
    "DateSpec",
    "IgnoredSpec",
    "InferenceContext",
    "NumericSpec",
]
