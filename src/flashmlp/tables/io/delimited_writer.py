"""Write CSV and TSV."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from flashmlp.tables.cells import Column, DatetimeColumn, NumericColumn, PrimitiveColumn, format_cell

type Batch = Mapping[str, Any]

_SPREADSHEET_FORMULA = re.compile(
    r"[\t\r]|\s*[=@\uff1d\uff20]|\s*[-+\uff0b\uff0d](?![\d.,]*\d([eE][-+]?\d+)?%?\s*\Z|\s*\Z|inf\Z)"
)
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_SQL_TYPES = {"b": "BOOLEAN", "i": "BIGINT", "u": "UBIGINT", "f": "DOUBLE", "M": "TIMESTAMP"}


def write_delimited(batches: Iterable[Batch], file: Any, separator: str, for_spreadsheets: bool) -> dict[str, set[str]]:
    """Return the SQL types that each column had in its batches."""
    types_by_name: dict[str, set[str]] = {}
    for batch in batches:
        if not types_by_name:
            types_by_name = {name: set() for name in batch}
            header = [
                _escape_field(name, True) if for_spreadsheets else f"c{index}" for index, name in enumerate(batch)
            ]
            file.write((separator.join(header) + "\n").encode(errors="replace"))
        columns = [Column.from_cells(batch[name]) for name in types_by_name]
        for types, column in zip(types_by_name.values(), columns, strict=True):
            if not isinstance(column, PrimitiveColumn):
                types.add("VARCHAR")
            elif column.find_non_blank_rows().any():
                types.add(_SQL_TYPES[column.values.dtype.kind])
        rows = map(separator.join, zip(*(_format_fields(column, for_spreadsheets) for column in columns), strict=True))
        # A row of one blank cell would be an empty line, which readers skip.
        lines = [row or '""' for row in rows] if len(columns) == 1 else list(rows)
        file.write("\n".join([*lines, ""]).encode(errors="replace"))
    return types_by_name


def _format_fields(column: Column, for_spreadsheets: bool) -> list[str]:
    match column:
        case NumericColumn(values):
            # Only NumPy gives the shortest form of a float32; Python is faster for other types.
            fields = values.astype(str).tolist() if values.dtype.char in "ef" else list(map(str, values.tolist()))
            for row_index in np.flatnonzero(values != values).tolist():
                fields[row_index] = ""
            return list(fields)
        case DatetimeColumn(values):
            return list(np.where(np.isnat(values), "", np.datetime_as_string(values, "auto")).tolist())
        case _:
            strings = [_escape_field(format_cell(value), for_spreadsheets) for value in column.dictionary_encoding[1]]
            return list(column.expand_to_rows(strings, object).tolist())


def _escape_field(text: str, for_spreadsheets: bool) -> str:
    if for_spreadsheets and _SPREADSHEET_FORMULA.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
