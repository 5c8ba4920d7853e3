"""A column of dates or times, as seconds since 1970 (UTC)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from flashmlp.array_types import Array
from flashmlp.symbolic import cos, sin
from flashmlp.tables.cells import Column
from flashmlp.tables.columns.base import ColumnSpec, DependenceGrid, InferenceContext
from flashmlp.tables.columns.continuous import ContinuousSpec
from flashmlp.tables.encoder import Feature, FormulaOperation, Section, Transform, create_formula
from flashmlp.tables.parsing import ParseResult, parse_dates, require_parsed_values
from flashmlp.tables.table import DATE_ORDERS, Table

_DAY, _WEEK, _YEAR = 86_400, 604_800, 31_556_952  # In seconds.
_PERIOD_NAMES = {_DAY: "day", _WEEK: "week", _YEAR: "year"}
_SINE_AND_COSINE = create_formula(lambda x, frequency: [sin(x * frequency), cos(x * frequency)], 1)


@dataclass(frozen=True)
class DateSpec(ContinuousSpec):
    """After the scaled value come the sine and the cosine of the phase in each of `periods`."""

    kind = "date"
    stored_keys: ClassVar[Mapping[str, str]] = {**ContinuousSpec.stored_keys, "periods": "periods"}
    value_formats = DATE_ORDERS

    periods: tuple[int, ...] = ()

    @classmethod
    def infer(cls, context: InferenceContext) -> ColumnSpec | None:
        return None if context.is_categorical else cls._infer_by_parsing(context)

    @classmethod
    def _parse_sample(cls, column: Column) -> ParseResult:
        return parse_dates(column)

    @classmethod
    def _parse_training_column(cls, table: Table, name: str) -> ParseResult:
        result = parse_dates(table[name], table.options.dates)
        return replace(result, value_format=result.value_format or table.options.dates)

    def _fit_derived_features(self, finite_values: Array) -> Self:
        """Select the periods of which the dates span at least half, at more than one phase."""
        # The phases of monthly dates in a week, and of yearly dates in a mean year, are calendar artifacts.
        is_spurious = {_WEEK: _are_unit_starts(finite_values, "M"), _YEAR: _are_unit_starts(finite_values, "Y")}
        span = np.ptp(finite_values)
        periods = tuple(
            period
            for period in _PERIOD_NAMES
            if span >= period / 2 and np.ptp(finite_values % period) > 0 and not is_spurious.get(period)
        )
        return replace(self, periods=periods)

    def _list_notes(self) -> list[str]:
        notes = [self.value_format] if self.value_format else []
        if self.periods:
            notes.append("cycles: " + ", ".join(_PERIOD_NAMES[period] for period in self.periods))
        return notes

    def create_transforms(self, input_index: int) -> list[Transform]:
        value, *indicator = super().create_transforms(input_index)
        return [value, *(self._create_cycle_transform(input_index, period) for period in self.periods), *indicator]

    def _create_cycle_transform(self, input_index: int, period: int) -> Transform:
        features = tuple(
            Feature(f"{self.name} ({role} {_PERIOD_NAMES[period]})", input_index, role, period)
            for role in ("sin", "cos")
        )
        return Transform(Section.DERIVED, FormulaOperation(_SINE_AND_COSINE, (2 * math.pi / period,), period), features)

    def read_values(self, table: Table, use_table_decimal: bool) -> Array:
        result = parse_dates(table[self.name], table.options.dates or self.value_format)
        return require_parsed_values(result, table, self.name, self.kind)

    def compute_background(self, features: Array) -> list[float]:
        median, *indicator = super().compute_background(features)
        seconds = self.center + median / self.scale
        angles = [2 * math.pi * (seconds % period / period) for period in self.periods]
        return [median, *(function(angle) for angle in angles for function in (math.sin, math.cos)), *indicator]

    def select_dependence_grid(self, features: Array, point_count: int) -> DependenceGrid:
        grid = super().select_dependence_grid(features, point_count)
        return grid._replace(values=grid.values.round().astype("datetime64[s]"))

    def _list_roundings(self, value: float) -> list[float]:
        return [float(round(value / seconds) * seconds) for seconds in (_DAY, 3600, 60)]

    def _apply_chain_rule(self, features: Array, feature_gradients: Array) -> Array:
        derivative = super()._apply_chain_rule(features, feature_gradients)
        for index, period in enumerate(self.periods):
            pair = slice(1 + 2 * index, 3 + 2 * index)
            (sine, cosine), (sine_gradient, cosine_gradient) = features[:, pair].T, feature_gradients[:, pair].T
            derivative += (sine_gradient * cosine - cosine_gradient * sine) * (2 * math.pi / period)
        return derivative

    def is_valid(self) -> bool:
        has_unique_periods = type(self.periods) is tuple and len(set(self.periods)) == len(self.periods)
        return super().is_valid() and has_unique_periods and set(self.periods) <= _PERIOD_NAMES.keys()


def _are_unit_starts(seconds: Array, unit: str) -> bool:
    """Whether every time is the start of a datetime64 `unit`, such as "M"."""
    truncated = seconds.astype("datetime64[s]").astype(f"datetime64[{unit}]")
    return bool((truncated.astype("datetime64[s]").astype(float) == seconds).all())
