"""A column of unordered levels."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from flashmlp.array_types import Array
from flashmlp.tables.columns.base import ColumnSpec, DependenceGrid, InferenceContext
from flashmlp.tables.columns.identifiers import IDENTIFIER_NAME
from flashmlp.tables.columns.ignored import IgnoredSpec
from flashmlp.tables.encoder import Feature, LookupOperation, Section, Transform
from flashmlp.tables.parsing import find_missing_rows
from flashmlp.tables.table import Table
from flashmlp.tables.vocabulary import Vocabulary, are_valid_levels, get_natural_sort_key

_MAX_UNPOOLED_LEVEL_COUNT = 1_000
_MAX_LEVEL_COUNT = 250_000
_PANDAS_MISSING_MARKERS = {"NA", "N/A", "n/a", "None", "null", "NULL", "NaN", "nan", "#N/A", "<NA>"}


@dataclass(frozen=True)
class CategoricalSpec(ColumnSpec):
    """One feature: 1 + the index in `levels`, 0 for an unseen value, or `missing_code`."""

    kind = "category"
    stored_keys: ClassVar[Mapping[str, str]] = {"gaps": "has_missing", "levels": "levels", "gap_code": "missing_code"}
    is_verbatim = True

    levels: tuple[str, ...]
    has_missing: bool = False  # In training.
    missing_code: int = 0

    @classmethod
    def infer(cls, context: InferenceContext) -> ColumnSpec:
        name, is_declared, notes = context.name, context.is_declared_categorical, list(context.notes)
        codes, level_names = context.column.levels
        counts = dict(zip(level_names, np.bincount(codes, minlength=len(level_names)).tolist(), strict=True))
        missing_count = counts.pop("", 0)
        present_count = len(codes) - missing_count
        if not counts:
            return IgnoredSpec.from_reason(name, "empty")
        if len(counts) == 1 and not missing_count:
            return IgnoredSpec.from_reason(name, "constant", list(counts))
        min_identifier_count = 5 if IDENTIFIER_NAME.search(name) else 20
        if not is_declared and len(counts) >= 0.95 * present_count and present_count >= min_identifier_count:
            return IgnoredSpec.from_reason(name, "an identifier or free text, different in nearly every row")
        levels = sorted(counts, key=get_natural_sort_key)
        if len(levels) > _MAX_UNPOOLED_LEVEL_COUNT:
            frequent_levels = set(sorted(levels, key=counts.__getitem__, reverse=True)[:_MAX_LEVEL_COUNT])
            levels = [level for level in levels if level in frequent_levels and (is_declared or counts[level] > 1)]
            if len(levels) < len(counts):
                notes.append(f"{len(counts) - len(levels):,} rare levels pooled")
        elif similar_levels := _find_similar_levels(levels):
            notes.append(f"{similar_levels[0]!r} and {similar_levels[1]!r} look alike, but are kept apart")
        if missing_count:
            notes.append(f"{missing_count:,} missing")
        # pandas reads such a level as missing, so a missing value must get that level's code.
        marker_codes = [code for code, level in enumerate(levels, 1) if level in _PANDAS_MISSING_MARKERS]
        missing_code = marker_codes[0] if len(marker_codes) == 1 and not missing_count else 0
        description = "; ".join([f"category of {len(levels):,}", *notes])
        return cls(name, description, tuple(levels), missing_count > 0, missing_code)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.levels)

    def create_transforms(self, input_index: int) -> list[Transform]:
        lookup = LookupOperation(self._vocabulary, self.missing_code)
        return [Transform(Section.CODES, lookup, (Feature(self.name, input_index, "category"),))]

    def read_values(self, table: Table, use_table_decimal: bool) -> Array:
        return self._vocabulary.find_indices(table[self.name])

    def find_out_of_distribution_rows(self, table: Table, use_table_decimal: bool) -> Array:
        if not self.levels:  # Every level was pooled.
            return np.zeros(len(table), bool)
        mask: Array = self.read_values(table, use_table_decimal) < 0
        if self.has_missing or self.missing_code:  # NA is missing in a pandas frame, and a string in a file.
            mask &= ~find_missing_rows(table[self.name])
        return mask

    def compute_background(self, features: Array) -> list[float]:
        """Return the most frequent code."""
        return [float(np.bincount(features[:, 0].astype(int)).argmax())]

    def select_dependence_grid(self, features: Array, point_count: int) -> DependenceGrid:
        """Return the most frequent levels."""
        counts = np.bincount(features[:, 0].astype(int))
        codes = np.sort(np.argsort(-counts, kind="stable")[: min(point_count, int(np.count_nonzero(counts)))])
        return DependenceGrid(codes[:, None], np.array(["(other or missing)", *self.levels], object)[codes])

    def is_valid(self) -> bool:
        return (
            super().is_valid()
            and are_valid_levels(self.levels)
            and (type(self.has_missing), type(self.missing_code)) == (bool, int)
            and 0 <= self.missing_code <= len(self.levels)
        )


def _find_similar_levels(levels: list[str]) -> tuple[str, str] | None:
    """Return the first two levels that differ only in case, character width or a trailing period."""
    level_by_key: dict[str, str] = {}
    for level in levels:
        earlier_level = level_by_key.setdefault(unicodedata.normalize("NFKC", level).casefold().rstrip("."), level)
        if earlier_level != level:
            return earlier_level, level
    return None
