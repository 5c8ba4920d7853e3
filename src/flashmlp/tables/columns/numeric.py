"""A column of numbers."""

from dataclasses import dataclass, replace

from flashmlp.array_types import Array
from flashmlp.tables.cells import Column, NumericColumn
from flashmlp.tables.columns.base import ColumnSpec, InferenceContext
from flashmlp.tables.columns.continuous import ContinuousSpec
from flashmlp.tables.columns.identifiers import is_numeric_identifier
from flashmlp.tables.columns.ignored import IgnoredSpec
from flashmlp.tables.parsing import ParseResult, parse_numbers, parse_numeric_column, require_parsed_values
from flashmlp.tables.table import DECIMALS, Table


@dataclass(frozen=True)
class NumericSpec(ContinuousSpec):
    kind = "number"
    value_formats = DECIMALS
    is_quantity = True

    @classmethod
    def infer(cls, context: InferenceContext) -> ColumnSpec | None:
        if context.is_categorical:
            return None
        if isinstance(context.column, NumericColumn):
            return cls.fit(context.name, context.column.values)
        return cls._infer_by_parsing(context)

    @classmethod
    def _parse_sample(cls, column: Column) -> ParseResult:
        return parse_numbers(column)

    @classmethod
    def _parse_training_column(cls, table: Table, name: str) -> ParseResult:
        result = parse_numeric_column(table, name, None)
        return replace(result, value_format=result.value_format or table.options.decimal)

    @classmethod
    def _find_reason_to_ignore(cls, name: str, values: Array) -> IgnoredSpec | None:
        if (values == values[0]).all():
            return IgnoredSpec.from_reason(name, "constant", NumericColumn(values[:1]).unique_strings)
        if is_numeric_identifier(name, values):
            return IgnoredSpec.from_reason(name, "an identifier or row number")
        return None

    def _list_notes(self) -> list[str]:
        return ["decimal comma"] if self.value_format == "comma" else []

    @property
    def decimal_separator(self) -> str:
        return self.value_format or "point"

    def read_values(self, table: Table, use_table_decimal: bool) -> Array:
        if isinstance(column := table[self.name], NumericColumn):
            return column.values
        result = parse_numeric_column(table, self.name, self.value_format, use_table_decimal)
        return require_parsed_values(result, table, self.name, self.kind)

    def _list_roundings(self, value: float) -> list[float]:
        return [0.0, *(float(f"{value:.{digit_count}e}") for digit_count in range(15))]
