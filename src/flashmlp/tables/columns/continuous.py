"""The base class of the column types whose cells parse to one real number."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from flashmlp.array_types import Array
from flashmlp.formulas.transforms import compute_bin_edges
from flashmlp.symbolic import clip
from flashmlp.tables.cells import Column, DictionaryColumn
from flashmlp.tables.columns.base import ColumnSpec, DependenceGrid, InferenceContext
from flashmlp.tables.columns.ignored import IgnoredSpec
from flashmlp.tables.encoder import BOUND, Feature, FormulaOperation, Section, Transform, create_formula
from flashmlp.tables.option_hints import OptionHint
from flashmlp.tables.parsing import ParseResult, is_mostly_parsed, require_parsed_values
from flashmlp.tables.table import Table

_SCALED_VALUE = create_formula(lambda x, center, scale: [clip((x - center) * scale, -BOUND, BOUND)], 2)
_MISSING_INDICATOR = FormulaOperation(create_formula(lambda x: [0]), missing_value=1.0)
_RANGE_MARGIN = 0.05  # Of the training range, which the extremes of another sample exceed slightly.


@dataclass(frozen=True)
class ContinuousSpec(ColumnSpec):
    """The first feature is the scaled value. If `has_missing`, the last is the missing-value indicator."""

    stored_keys: ClassVar[Mapping[str, str]] = {
        "gaps": "has_missing",
        "center": "center",
        "scale": "scale",
        "low": "minimum",
        "high": "maximum",
        "style": "value_format",
    }
    value_formats: ClassVar[tuple[str | None, ...]] = (None,)
    is_ordered = True

    has_missing: bool = False  # In training.
    center: float = 0.0
    scale: float = 1.0
    minimum: float = 0.0  # Of the finite values in training.
    maximum: float = 0.0
    value_format: str | None = None  # The decimal separator or date order in training.

    @classmethod
    @abstractmethod
    def _parse_sample(cls, column: Column) -> ParseResult:
        """Parse `column` without any option."""

    @classmethod
    @abstractmethod
    def _parse_training_column(cls, table: Table, name: str) -> ParseResult:
        """Return a result whose `value_format` is the one that was applied."""

    @abstractmethod
    def _list_roundings(self, value: float) -> list[float]:
        """Return `value` rounded to several precisions, the coarsest first."""

    @classmethod
    def _infer_by_parsing(cls, context: InferenceContext) -> ColumnSpec | None:
        table, name, column = context.table, context.name, context.column
        # Rejecting on a sample avoids parsing a million unique strings of free text.
        has_large_dictionary = isinstance(column, DictionaryColumn) and len(column.dictionary) >= 5000
        sample = cls._parse_sample(
            column.take(slice(None, None, len(column) // 2000)) if has_large_dictionary else column
        )
        if sample.invalid_mask is not None and sample.invalid_mask.sum() > 3 * np.isfinite(sample.values).sum():
            return None
        result = cls._parse_training_column(table, name)
        if result.has_leading_zeros:
            context.notes.append("codes with leading zeros")
        elif np.isnan(result.values).all():
            return None
        elif is_mostly_parsed(column, result):
            option = OptionHint(f"categorical=[{name!r}]", f"--categorical {name!r}")
            values = require_parsed_values(result, table, name, cls.kind, t", or pass {option}")
            return cls.fit(name, values, result.value_format)
        elif result.invalid_mask is not None and result.invalid_mask.mean() < 0.5:
            row_index = int(result.invalid_mask.argmax())
            text, row_number = (
                column.unique_strings[column.dictionary_encoding[0][row_index]],
                table.row_numbers[row_index],
            )
            context.notes.append(f"not {cls.kind}s, because of {text[:40]!r} in row {row_number} and others")
        return None

    @classmethod
    def fit(cls, name: str, values: Array, value_format: str | None = None) -> ColumnSpec:
        """Center `values` on their median, and scale them by their interquartile range."""
        values = values.astype(np.float64)
        missing_count = int(np.isnan(values).sum())
        if missing_count == len(values):
            return IgnoredSpec.from_reason(name, "empty")
        if ignored := cls._find_reason_to_ignore(name, values):
            return ignored
        finite_values = np.sort(values[np.isfinite(values)])
        if not len(finite_values):
            finite_values = np.zeros(1)
        minimum, lower_quartile, median, upper_quartile, maximum = _compute_quartiles(finite_values)
        iqr = upper_quartile - lower_quartile or maximum / 2 - minimum / 2 or 1.0
        scale = min(max(1 / iqr, 1e-308), 1e308)
        spec = cls(name, "", missing_count > 0, median, scale, minimum, maximum, value_format)
        spec = spec._fit_derived_features(finite_values)
        missing_notes = [f"{missing_count:,} missing"] if missing_count else []
        return replace(spec, description="; ".join([cls.kind, *spec._list_notes(), *missing_notes]))

    @classmethod
    def _find_reason_to_ignore(cls, name: str, values: Array) -> IgnoredSpec | None:
        return IgnoredSpec.from_reason(name, "constant") if (values == values[0]).all() else None

    def _fit_derived_features(self, finite_values: Array) -> Self:
        return self

    def _list_notes(self) -> list[str]:
        """Return the parts of the description that depend on the type."""
        return []

    def create_transforms(self, input_index: int) -> list[Transform]:
        scaling = FormulaOperation(_SCALED_VALUE, (self.center, self.scale))
        transforms = [Transform(Section.VALUES, scaling, (Feature(self.name, input_index, "value"),))]
        if self.has_missing:
            indicator = Feature(f"{self.name} (missing)", input_index, "gap")
            transforms.append(Transform(Section.INDICATORS, _MISSING_INDICATOR, (indicator,)))
        return transforms

    def find_out_of_distribution_rows(self, table: Table, use_table_decimal: bool) -> Array:
        values = self.read_values(table, use_table_decimal).astype(np.float64, copy=False)
        margin = _RANGE_MARGIN * self.maximum - _RANGE_MARGIN * self.minimum + 1e-7 * abs(self.center)
        is_out_of_range: Array = (values < self.minimum - margin) | (values > self.maximum + margin)
        return is_out_of_range if self.has_missing else is_out_of_range | np.isnan(values)

    def compute_background(self, features: Array) -> list[float]:
        """Return the features of the median."""
        return [float(np.median(features[:, 0])), *[0.0] * self.has_missing]

    def select_dependence_grid(self, features: Array, point_count: int) -> DependenceGrid:
        """Return quantiles that occur in `features`, so that derived features agree and integers stay integers."""
        if self.has_missing:
            features = features[features[:, -1] == 0]
        unique_values, row_indices = np.unique(features[:, 0], return_index=True)
        if len(row_indices) > 3 * point_count:  # Omits the extremes, which would dominate a plot's axis.
            quantiles = compute_bin_edges(features[:, 0], 3 * point_count - 1)[1::3]
            row_indices = row_indices[unique_values.searchsorted(quantiles)]
        grid = features[list(dict.fromkeys(row_indices))]
        return DependenceGrid(grid, np.array([self._decode_value(scaled_value) for scaled_value in grid[:, 0]]))

    def _decode_value(self, scaled_value: np.floating) -> float:
        """Return the coarsest rounding that encodes to `scaled_value`: 49, not 48.9999988."""
        value = float(scaled_value) / self.scale + self.center
        tolerance = abs(float(np.spacing(scaled_value))) / self.scale
        return next((rounded for rounded in self._list_roundings(value) if abs(rounded - value) <= tolerance), value)

    def compute_derivative(self, features: Array, feature_gradients: Array) -> Array:
        """The derivative at a missing value is 0."""
        derivative = self._apply_chain_rule(features, feature_gradients)
        return derivative * (1 - features[:, -1]) if self.has_missing else derivative

    def _apply_chain_rule(self, features: Array, feature_gradients: Array) -> Array:
        return feature_gradients[:, 0] * self.scale

    def is_valid(self) -> bool:
        statistics = self.center, self.scale, self.minimum, self.maximum
        return (
            super().is_valid()
            and all(type(value) in (int, float) and math.isfinite(value) for value in statistics)
            and type(self.has_missing) is bool
            and self.scale > 0
            and self.value_format in self.value_formats
        )


def _compute_quartiles(sorted_values: Array) -> list[float]:
    """Return quartiles 0 to 4. np.quantile subtracts adjacent values, which can overflow."""
    positions = np.linspace(0, len(sorted_values) - 1, 5)
    below, above = sorted_values[np.floor(positions).astype(int)], sorted_values[np.ceil(positions).astype(int)]
    fractions = positions % 1
    return list(np.where(below == above, below, below * (1 - fractions) + above * fractions).tolist())
