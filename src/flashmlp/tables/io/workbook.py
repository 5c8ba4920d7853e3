"""Read one sheet of a workbook."""

import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flashmlp.errors import MAX_WORKBOOK_BYTES, TableError, check_limit
from flashmlp.tables.cells import MAX_EXACT_INTEGER, Column, NumericColumn
from flashmlp.tables.io.layout import HEAD_ROW_COUNT, find_header, select_data_rows
from flashmlp.tables.option_hints import OptionHint, OptionHintError
from flashmlp.tables.table import ReadOptions, Table, create_table, normalize_name

_MAX_SHEET_CELL_COUNT = 50_000_000
_CELL_REFERENCE = re.compile(rb""" r=["']([A-Za-z]{1,7})(\d{1,12})["']""")


def read_workbook(path: Path, origin: str, options: ReadOptions) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            _check_workbook_size(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            rows = _read_sheet_rows(workbook, origin, options.sheet)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise TableError(f"Can't read {origin} as a workbook: {error}.") from None
    first_data_index, header = find_header(rows[:HEAD_ROW_COUNT], origin, options.header)
    column_cells = list(zip(*rows[first_data_index:], strict=True)) or [()] * len(rows[0])
    columns = [_restore_integers(Column.from_cells(cells)) for cells in column_cells]
    return select_data_rows(replace(create_table(header, columns), origin=origin))


def _read_sheet_rows(workbook: Any, origin: str, sheet_name: str | None) -> list[list[Any]]:
    """Return the rows of the first matching sheet with two rows and two columns, or else of the longest."""
    names = [
        name
        for name in workbook.sheet_names
        if sheet_name is None or normalize_name(name) == normalize_name(sheet_name)
    ]
    if not names:
        option = OptionHint("ReadOptions(sheet=...)", "--sheet")
        raise OptionHintError(t"{origin} has no sheet {sheet_name!r}; {option} takes one of {workbook.sheet_names}.")
    longest_rows: list[list[Any]] = []
    for name in names:
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python()
        if len(rows) > 1 and len(rows[0]) > 1:
            return list(rows)
        longest_rows = max(longest_rows, rows, key=len)
    return longest_rows


def _restore_integers(column: Column) -> Column:
    """A workbook stores 1 as 1.0."""
    if not isinstance(column, NumericColumn) or (values := column.values).dtype.kind != "f":
        return column
    is_integral = (np.abs(values) < MAX_EXACT_INTEGER).all() and (values == np.rint(values)).all()
    return NumericColumn(values.astype(np.int64)) if is_integral else column


def _check_workbook_size(path: Path) -> None:
    """Calamine allocates each sheet's bounding rectangle, and aborts the process if the allocation fails."""
    advice = "Save the table as CSV."
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        byte_count = sum(entry.file_size for entry in entries)
        check_limit("bytes in the unpacked workbook", byte_count, MAX_WORKBOOK_BYTES, advice)
        for entry in entries:
            row_count, column_count, overlap = 0, 0, b""
            with archive.open(entry) as file:  # Reading also detects an entry whose declared size is false.
                while chunk := file.read(1 << 22):
                    references, overlap = _CELL_REFERENCE.findall(overlap + chunk), chunk[-32:]
                    row_count = max([row_count, *map(int, {digits for _, digits in references})])
                    column_count = max(
                        [column_count, *map(_parse_column_number, {letters for letters, _ in references})]
                    )
                    check_limit("cells in a sheet's rectangle", row_count * column_count, _MAX_SHEET_CELL_COUNT, advice)


def _parse_column_number(letters: bytes) -> int:
    """A is 1, and AA is 27."""
    return int(sum((letter % 32) * 26**exponent for exponent, letter in enumerate(reversed(letters))))
