"""Locate the header and the data rows in a delimited file or a worksheet."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from flashmlp.errors import TableError
from flashmlp.tables.cells import DictionaryColumn, NumericColumn, format_cell
from flashmlp.tables.option_hints import OptionHintError, create_read_option_hint
from flashmlp.tables.table import Table

HEAD_ROW_COUNT = 60  # The header must be among these first rows.
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_TOTAL_LABEL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt|合计|总计", re.IGNORECASE)


def find_header(head: Sequence[Sequence[Any]], origin: str, has_header: bool | None) -> tuple[int, list[str] | None]:
    """Return the index of the first data row in `head`, and the column names if there are any."""
    rows = [[format_cell(cell).strip() for cell in row] for row in head]
    if not (non_blank_rows := [row for row in rows if any(row)]):
        raise TableError(f"{origin} is empty.")
    modal_length = Counter(map(len, reversed(non_blank_rows))).most_common(1)[0][0]
    width = max(
        index + 1 for row in non_blank_rows if len(row) == modal_length for index, cell in enumerate(row) if cell
    )
    full_row_indices = [index for index, row in enumerate(rows) if any(row) and len(row) >= width]
    first_full_index = full_row_indices[0]
    if has_header is False:
        return first_full_index, None
    used_column_count = sum(any(row[index] for row in non_blank_rows if index < len(row)) for index in range(width))

    def is_mostly_filled(row: list[str], is_index_allowed: bool) -> bool:
        """A saved frame has a blank name above its index."""
        return any(row) and 2 * (sum(map(bool, row)) + (is_index_allowed and not row[0])) > used_column_count

    header_index = next((index for index, row in enumerate(rows) if is_mostly_filled(row, True)), first_full_index)
    # A short row above the table holds metadata, such as the date of an export.
    if header_index < first_full_index and (first_full_index > header_index + 1 or len(rows[header_index]) <= 2):
        header_index = next(
            (index for index in full_row_indices if is_mostly_filled(rows[index], False)), first_full_index
        )
    names, later_rows = rows[header_index], rows[header_index + 1 :]
    next_row = next(filter(any, later_rows), names)
    if has_header is None:
        _reject_numeric_header(names, next_row, origin)
    has_dashed_line = later_rows[:1] == [next_row] and len(next_row) > 1 and set("".join(next_row)) == {"-"}
    return header_index + 1 + has_dashed_line, names


def _reject_numeric_header(names: list[str], next_row: list[str], origin: str) -> None:
    numeric_column_names = [
        name for name, cell in zip(names, next_row, strict=False) if name and _NUMBER.fullmatch(cell)
    ]
    count = len(numeric_column_names)
    are_default_names = count > 2 and numeric_column_names == list(map(str, range(count)))
    if count and all(map(_NUMBER.fullmatch, numeric_column_names)) and not are_default_names:
        no_header, header = create_read_option_hint("header", False), create_read_option_hint("header", True)
        raise OptionHintError(
            t"The first row of {origin} looks like data ({numeric_column_names[0]!r}), not column names. "
            t"Pass {no_header} if it is data, or {header} if those are the names."
        )


def select_data_rows(table: Table) -> Table:
    """Drop blank rows, and raise TableError if the last row holds totals."""
    is_non_blank = np.zeros(len(table), bool)
    # Dictionary columns are the slowest to test, so they come last.
    for column in sorted(table.columns, key=lambda column: isinstance(column, DictionaryColumn)):
        if is_non_blank.all():
            break
        is_non_blank |= column.find_non_blank_rows()
    table = table if is_non_blank.all() else table.take(is_non_blank)
    if len(table) > 3 and _ends_with_totals(table):
        raise TableError(f"The last row of {table.origin} holds totals, not data. Delete it.")
    return table


def _ends_with_totals(table: Table) -> bool:
    labels = (column.dictionary[column.codes[-1]] for column in table.columns if isinstance(column, DictionaryColumn))
    arrays = (column.values for column in table.columns if isinstance(column, NumericColumn))
    return any(_TOTAL_LABEL.fullmatch(format_cell(label).strip()) for label in labels) and any(
        values.dtype.kind in "fi" and values[-1] and np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-4)
        for values in arrays
    )
