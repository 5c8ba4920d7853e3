"""A table of named columns, and the options for reading one."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import MAX_COLUMN_COUNT, TableError, check_limit
from flashmlp.public import mark_public
from flashmlp.tables.cells import Column, NumericColumn, format_cell, join_columns, normalize_text
from flashmlp.tables.option_hints import OptionHint, OptionHintError

DECIMALS = (None, "point", "comma")
DATE_ORDERS = (None, "day-first", "month-first")
OPTION_CHOICES = {"decimal": DECIMALS, "dates": DATE_ORDERS}


@mark_public
@dataclass(frozen=True)
class ReadOptions:
    """The format of a file. An option that is None is inferred from the contents; ambiguous contents are an error."""

    encoding: str = "utf-8"
    header: bool | None = None
    decimal: str | None = None  # "point" or "comma"
    dates: str | None = None  # "day-first" or "month-first"
    sheet: str | None = None  # Of a workbook; by default the first with at least two rows and columns.

    def __post_init__(self) -> None:
        for name, choices in OPTION_CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                option = OptionHint(name, f"--{name}")
                raise OptionHintError(t"{option} must be {choices[1]} or {choices[2]}, not {value!r}.")
        try:
            "a".encode(self.encoding)
        except LookupError:
            option = OptionHint("encoding", "--encoding")
            raise OptionHintError(t"{option} {self.encoding!r} is unknown; try cp1252, gbk or utf-16.") from None


def normalize_name(name: str) -> str:
    """Return the key by which column names match: without case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_]|(?<=[^\W\d])-(?=\w)", "", normalize_text(name)).casefold()


def check_column_count(column_count: int) -> None:
    check_limit("columns", column_count, MAX_COLUMN_COUNT, "Is the table transposed?")


def create_column_names(header: Sequence[Any]) -> tuple[str, ...]:
    """Return normalized, unique names. Blank and duplicate ones are named as pandas names them."""
    check_column_count(len(header))
    names: dict[str, None] = {}
    duplicate_counts: dict[str, int] = {}
    for index, cell in enumerate(header):
        name = stem = normalize_text(format_cell(cell)) or f"Unnamed: {index}"
        while name in names:
            duplicate_counts[stem] = duplicate_counts.get(stem, 0) + 1
            name = f"{stem}.{duplicate_counts[stem]}"
        names[name] = None
    return tuple(names)


def create_positional_names(column_count: int) -> tuple[str, ...]:
    check_column_count(column_count)
    return tuple(map(str, range(1, column_count + 1)))


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of equal length. A parameter that takes a name also takes a zero-based index.

    The columns of a source without names are called "1", "2" and so on.
    """

    names: tuple[str, ...]
    columns: tuple[Column, ...]
    row_numbers: Array  # One-based positions in the source, for messages.
    unnamed_column_count: int = 0  # The source's column count, if it had no names.
    origin: str = "the table"
    separator: str = ""  # Of a delimited file.
    options: ReadOptions = ReadOptions()
    dropped_columns: tuple[Column, ...] = ()  # By `select`. They still determine the source's decimal separator.

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, name: str | int) -> Column:
        return self.columns[self.get_column_index(name)]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find_index(name) is not None

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _index_by_normalized_name(self) -> dict[str, int | None]:
        """None for a key that several columns share."""
        indices: dict[str, int | None] = {}
        for index, key in enumerate(map(normalize_name, self.names)):
            indices[key] = None if key in indices else index
        return indices

    def _find_index(self, name: str) -> int | None:
        index = self._index_by_name.get(name)
        return self._index_by_normalized_name.get(normalize_name(name)) if index is None else index

    def get_column_index(self, name: str | int) -> int:
        """Return the index of the column `name`, ignoring case, spaces, underscores and hyphens."""
        if isinstance(name, str):
            if (index := self._find_index(name)) is not None:
                return index
        elif -len(self.names) <= name < len(self.names):
            return int(name) % len(self.names)
        raise TableError(f"Column {name!r} is missing from {self.origin}; {self._suggest_column(str(name))}.")

    def _suggest_column(self, missing_name: str) -> str:
        if self.unnamed_column_count:
            return f"its columns have no names, and are numbered from 1 to {self.unnamed_column_count}"
        if len(self.names) == 1 and self.names[0].isdecimal():  # A pandas row is a series, named after its index.
            return f"its one column is {self.names[0]!r}. If it is a row of a frame, pass frame.iloc[[row]]"
        name_by_key = {normalize_name(name): name for name in self.names}
        if closest_keys := difflib.get_close_matches(normalize_name(missing_name), name_by_key, 1, 0.4):
            return f"the closest is {name_by_key[closest_keys[0]]!r}"
        return f"its columns are {', '.join(map(repr, self.names[:8]))}{', ...' * (len(self.names) > 8)}"

    def take(self, rows: Array | Sequence[int] | slice) -> Table:
        """Return the rows selected by indices, a boolean mask or a slice."""
        index = rows if isinstance(rows, slice | np.ndarray) else np.array(rows, None if rows else int)
        columns = tuple(column.take(index) for column in self.columns)
        return replace(self, columns=columns, row_numbers=self.row_numbers[index])

    def select(self, names: Iterable[str | int]) -> Table:
        selected = {index: self.columns[index] for index in map(self.get_column_index, names)}
        unselected = [column for index, column in enumerate(self.columns) if index not in selected]
        return replace(
            self,
            names=tuple(self.names[index] for index in selected),
            columns=tuple(selected.values()),
            dropped_columns=(*self.dropped_columns, *unselected),
        )

    def drop(self, names: Iterable[str | int]) -> Table:
        dropped_indices = set(map(self.get_column_index, names))
        return self.select(index for index in range(len(self.names)) if index not in dropped_indices)

    def describe_cell(self, name: str, row_index: int) -> str:
        """Return a cell's column, value and row number, for a message."""
        cell = self[name].take(slice(row_index, row_index + 1)).unique_strings[0]
        return f"Column {name!r} of {self.origin} has {cell[:40]!r} in row {self.row_numbers[row_index]}"

    def reject_cells(self, name: str, invalid_mask: Array, requirement: str) -> None:
        """Raise TableError for the first cell of column `name` that `invalid_mask` marks, if any."""
        if invalid_mask.any():
            raise TableError(f"{self.describe_cell(name, int(invalid_mask.argmax()))}, but {requirement}.")


def create_table(names: Sequence[Any] | None, column_cells: Iterable[Any], row_count: int = 0) -> Table:
    """Return a table of the given columns. `row_count` is used only if there is none."""
    columns = tuple(map(Column.from_cells, column_cells))
    if len(lengths := set(map(len, columns)) or {row_count}) > 1:
        raise TableError(f"The columns differ in length, from {min(lengths):,} to {max(lengths):,} rows.")
    row_numbers = np.arange(1, lengths.pop() + 1)
    if names is None:
        return Table(create_positional_names(len(columns)), columns, row_numbers, len(columns))
    return Table(create_column_names(names), columns, row_numbers)


def join_tables(parts: Sequence[Table]) -> Table:
    """Concatenate the rows of `parts`. A column that a part lacks has missing values there."""
    if len(parts) == 1:
        return parts[0]
    names = tuple(dict.fromkeys(name for part in parts for name in part.names))
    columns = tuple(
        join_columns(
            [part[name] if name in part.names else NumericColumn(np.full(len(part), np.nan)) for part in parts]
        )
        for name in names
    )
    row_numbers = np.concatenate([part.row_numbers for part in parts])
    return replace(parts[0], names=names, columns=columns, row_numbers=row_numbers)
