"""The cells of one column, as they were read. There is one class for each storage format."""

import datetime as dt
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import TableError

MAX_EXACT_INTEGER = 2**53  # In float64.
_NULL_TYPE_NAMES = {"NoneType", "NAType", "NaTType", "MaskedConstant"}
_INTEGER_WITH_POINT = re.compile(r"(-?\d+)\.0+")


def factorize(cells: Sequence[Any]) -> tuple[Array, list[Any]]:
    """Return a code for each cell, and the unique values in order of appearance."""
    dictionary = list(dict.fromkeys(cells))
    if len(dictionary) == len(cells):
        return np.arange(len(cells)), dictionary
    code_by_value = dict(zip(dictionary, range(len(dictionary)), strict=True))
    return np.fromiter(map(code_by_value.__getitem__, cells), np.intp, len(cells)), dictionary


def format_cell(cell: Any) -> str:
    """Return `cell` as a string: empty if it is missing, and without ".0" if it is an integer."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if type(cell).__name__ in _NULL_TYPE_NAMES or cell != cell:
        return ""
    return str(cell).removesuffix(".0")


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split()))


def get_level_name(text: str) -> str:
    """Return the category level of `text`: 1.0 is 1 and TRUE is true, but 007 is not 7."""
    if text.endswith("0") and (match := _INTEGER_WITH_POINT.fullmatch(text)):
        return match[1]
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text


@dataclass(frozen=True, eq=False)
class Column(ABC):
    """A NumericColumn, a DatetimeColumn or a DictionaryColumn."""

    is_categorical: bool = field(default=False, kw_only=True)  # By the dtype of the source frame.

    @staticmethod
    def from_cells(cells: Any) -> Column:
        """Convert a one-dimensional array or a list."""
        if isinstance(cells, np.ndarray):
            return _convert_array(cells)
        if isinstance(cells, Column):
            return cells
        try:
            return Column.from_codes(*factorize(cells))
        except TypeError:  # A cell is unhashable, such as a list.
            return Column.from_codes(*factorize([cell if cell is None else str(cell) for cell in cells]))

    @staticmethod
    def from_codes(codes: Array, dictionary: list[Any]) -> Column:
        """Return a NumericColumn if every value of `dictionary` is a number, and else a DictionaryColumn."""
        if any(isinstance(value, str) and value for value in dictionary):
            return DictionaryColumn(codes, dictionary)
        values = [None if not format_cell(value) else value for value in dictionary]
        values = [value.total_seconds() if isinstance(value, dt.timedelta) else value for value in values]
        scalars = np.array([value for value in values if value is not None and np.isscalar(value)])
        kind, missing_count = scalars.dtype.kind, values.count(None)
        if kind in "fiub" and len(scalars) + missing_count == len(values):
            if not missing_count:
                return NumericColumn(scalars[codes])
            # Conversion to float would lose the boolean type, and digits of a long identifier.
            if kind == "f" or (kind != "b" and np.abs(scalars).max() < MAX_EXACT_INTEGER):
                return NumericColumn(np.array(values, float)[codes])
        return DictionaryColumn(codes, values)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Array | slice) -> Column: ...

    @abstractmethod
    def to_cells(self) -> Array:
        """Return every cell as it was given."""

    @property
    @abstractmethod
    def dictionary_encoding(self) -> tuple[Array, list[Any]]:
        """A code for each row, and the unique values."""

    @property
    @abstractmethod
    def is_boolean(self) -> bool: ...

    def find_non_blank_rows(self) -> Array:
        return self.expand_to_rows(list(map(bool, self.unique_strings)), bool)

    def map_strings(self, function: Callable[[str], str]) -> Column:
        """Return the column with `function` applied to each cell that is a string."""
        return self

    def expand_to_rows(self, values: Sequence[Any], dtype: type) -> Array:
        """Return an element for each row, given one for each unique value."""
        expanded: Array = np.array(values, dtype)[self.dictionary_encoding[0]]
        return expanded

    @cached_property
    def unique_strings(self) -> list[str]:
        """The unique values as normalized text."""
        return [normalize_text(format_cell(value)) for value in self.dictionary_encoding[1]]

    @cached_property
    def levels(self) -> tuple[Array, list[str]]:
        """A code for each row, and the level names. A missing value has the empty name."""
        level_codes, names = factorize([get_level_name(text) for text in self.unique_strings])
        return level_codes[self.dictionary_encoding[0]], names


@dataclass(frozen=True, eq=False)
class PrimitiveColumn(Column):
    """Cells in one NumPy array, with NaN or NaT for a missing value."""

    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array | slice) -> Column:
        return type(self)(self.values[rows], is_categorical=self.is_categorical)

    def to_cells(self) -> Array:
        return self.values

    @property
    def is_boolean(self) -> bool:
        return self.values.dtype.kind == "b"

    def find_non_blank_rows(self) -> Array:
        mask: Array = self.values == self.values
        return mask


class NumericColumn(PrimitiveColumn):
    """Floats, integers or booleans."""

    @cached_property
    def dictionary_encoding(self) -> tuple[Array, list[Any]]:
        dictionary, codes = np.unique(self.values, return_inverse=True)
        # Widening float16 or float32 to a Python float would add digits to its string form.
        return codes, list(dictionary) if dictionary.dtype.char in "ef" else dictionary.tolist()


class DatetimeColumn(PrimitiveColumn):
    @cached_property
    def dictionary_encoding(self) -> tuple[Array, list[Any]]:
        dictionary, codes = np.unique(self.values, return_inverse=True)
        return codes, dictionary.astype("datetime64[us]").tolist()


@dataclass(frozen=True, eq=False)
class DictionaryColumn(Column):
    """Strings and other Python objects, as indices into `dictionary`."""

    codes: Array
    dictionary: list[Any]

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: Array | slice) -> Column:
        used_codes, codes = np.unique(self.codes[rows], return_inverse=True)
        dictionary = [self.dictionary[code] for code in used_codes.tolist()]
        return DictionaryColumn(codes, dictionary, is_categorical=self.is_categorical)

    def to_cells(self) -> Array:
        cells: Array = np.fromiter(self.dictionary, object, len(self.dictionary))[self.codes]
        return cells

    @property
    def dictionary_encoding(self) -> tuple[Array, list[Any]]:
        return self.codes, self.dictionary

    @property
    def is_boolean(self) -> bool:
        return len(self.dictionary) < 10 and any(text.lower() in ("true", "false") for text in self.unique_strings)

    def map_strings(self, function: Callable[[str], str]) -> Column:
        dictionary = [function(value) if isinstance(value, str) else value for value in self.dictionary]
        return DictionaryColumn(self.codes, dictionary, is_categorical=self.is_categorical)


def _convert_array(array: Array) -> Column:
    kind = array.dtype.kind
    if isinstance(array, np.ma.MaskedArray):
        if kind in "fM":
            array = array.filled(np.nan if kind == "f" else np.datetime64("NaT", "s"))
        elif np.ma.is_masked(array):
            return Column.from_cells(array.tolist())
        else:
            array = array.data
    if kind in "fiub":
        return NumericColumn(array)
    if kind == "M":
        return DatetimeColumn(array)
    if kind == "m":
        return NumericColumn(array / np.timedelta64(1, "s"))
    if kind == "c":
        raise TableError("Complex data not supported: pass the real and imaginary parts as columns.")
    return Column.from_cells(array.tolist())


def join_columns(parts: Sequence[Column]) -> Column:
    kinds = {part.values.dtype.kind if isinstance(part, PrimitiveColumn) else "O" for part in parts}
    if kinds <= set("fiu") or kinds in ({"b"}, {"M"}):
        return Column.from_cells(np.concatenate([part.to_cells() for part in parts]))
    encodings = [part.dictionary_encoding for part in parts]
    merged_codes, dictionary = factorize([value for _, values in encodings for value in values])
    offsets = np.cumsum([0, *(len(values) for _, values in encodings[:-1])])
    part_codes = [merged_codes[offset + codes] for offset, (codes, _) in zip(offsets, encodings, strict=True)]
    return Column.from_codes(np.concatenate(part_codes), dictionary)
