"""Read CSV and other delimited text: detect the separator and the header, then split each block in DuckDB."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import TableError
from flashmlp.tables.cells import MAX_EXACT_INTEGER, Column, NumericColumn
from flashmlp.tables.io.database import fetch_scalar, open_database, quote_path, quote_string
from flashmlp.tables.io.layout import HEAD_ROW_COUNT, find_header, select_data_rows
from flashmlp.tables.io.text import BLOCK_CHARACTER_COUNT
from flashmlp.tables.option_hints import OptionHintError, create_read_option_hint
from flashmlp.tables.table import (
    ReadOptions,
    Table,
    create_column_names,
    create_positional_names,
    create_table,
    normalize_name,
)

_SENTINEL = "end of block"
_COUNT_ROWS = "SELECT count(*) FROM block"
# NaN for a blank, and NULL where conversion would lose information: 007, +44, 2020_01.
_CAST_TO_DOUBLE = """CASE WHEN COLUMNS(*) IS NULL THEN 'nan'::DOUBLE
    WHEN NOT (COLUMNS(*) BETWEEN '00' AND '0:' OR COLUMNS(*) BETWEEN ' 00' AND ' 0:'
        OR starts_with(COLUMNS(*), '+') OR contains(COLUMNS(*), '_'))
    THEN try_cast(COLUMNS(*) AS DOUBLE) END"""


class _Head(NamedTuple):
    """The first lines of a file, split at `separator`."""

    separator: str
    rows: list[list[str]]
    line_offsets: list[int]  # The index of each row's first line, and then the index after the last row.


def read_delimited(stream: TextIO, origin: str, options: ReadOptions, verbatim: Sequence[str]) -> Iterator[Table]:
    lines = list(islice(stream, HEAD_ROW_COUNT))
    if lines and re.fullmatch(r'"?sep=."?\s*', lines[0]):
        del lines[0]
    if lines and "\0" in lines[0]:
        option = create_read_option_hint("encoding", "utf-16")
        raise OptionHintError(t"{origin} is not {options.encoding} text. If it is a table, try {option}.")
    # The comma may be a decimal separator, so it comes last and loses a tie.
    separator, head_rows, line_offsets = max((_split_head(lines, symbol) for symbol in "\t;|,"), key=_score_separator)
    first_data_index, header = find_header(head_rows, origin, options.header)
    column_count = len(head_rows[first_data_index] if header is None else header)
    names = create_positional_names(column_count) if header is None else create_column_names(header)
    verbatim_keys = set(map(normalize_name, verbatim))
    castable_indices = [index for index, name in enumerate(names) if normalize_name(name) not in verbatim_keys]
    has_decimal_point = separator == "," and options.decimal != "comma"
    with open_database(f"Can't read {origin} as a table of {column_count} columns") as (connection, directory):
        block, row_offset = _read_block(stream, "".join(lines[line_offsets[first_data_index] :])), 0
        while True:
            if not _load_block(connection, directory / "block.csv", block, separator, column_count):
                row_number = max(row_offset + fetch_scalar(connection, _COUNT_ROWS), 1)
                raise TableError(f"A quote opens near row {row_number} of {origin} and is never closed.")
            *columns, overflow = _fetch_columns(
                connection, column_count + 1, [*castable_indices, column_count], has_decimal_point
            )
            if any(overflow.unique_strings):
                row_number = row_offset + 1 + overflow.find_non_blank_rows().argmax()
                raise TableError(
                    f"Row {row_number} of {origin} has more than {column_count} cells. "
                    f"Quote text that has {separator!r}."
                )
            row_offset += len(overflow)
            yield select_data_rows(replace(create_table(header, columns), origin=origin, separator=separator))
            last_line = block.rstrip("\n").rpartition("\n")[2]
            if not (block := _read_block(stream)):
                break
    if column_count > 2 and last_line.strip() and separator not in last_line and '"' not in last_line:
        raise TableError(f"The last line of {origin}, {last_line[:40]!r}, is a note or a truncated row. Delete it.")


def _split_head(lines: list[str], separator: str) -> _Head:
    reader = csv.reader((line[:10_000_000] for line in lines), delimiter=separator, skipinitialspace=True)
    rows, line_offsets = [], [0]
    try:
        for row in reader:
            rows.append(row)
            line_offsets.append(reader.line_num)
    except csv.Error:  # A cell exceeds the csv module's size limit. The earlier rows are sufficient.
        pass
    return _Head(separator, rows, line_offsets)


def _score_separator(head: _Head) -> float:
    """Return the fraction of rows that have the modal length. If that length is 1, the comma is the default."""
    length_counts = Counter(len(row) for row in reversed(head.rows) if any(row))
    length, row_count = length_counts.most_common(1)[0] if length_counts else (0, 0)
    return row_count / length_counts.total() if length > 1 else 0.3 * (head.separator == ",")


def _read_block(stream: TextIO, prefix: str = "") -> str:
    """Return the next lines, ending outside quotes. The search is bounded, since an inch mark is never closed."""
    parts = [prefix, stream.read(BLOCK_CHARACTER_COUNT), stream.readline()]
    quote_count = sum(part.count('"') for part in parts)
    while quote_count % 2 and parts[-1] and len(parts) < 10_000:
        parts.append(stream.readline())
        quote_count += parts[-1].count('"')
    return "".join(parts)


def _load_block(connection: Any, path: Path, block: str, separator: str, column_count: int) -> bool:
    """Create the table `block`, with an extra column to detect long rows. Return whether every quote was closed."""
    # DuckDB reports no error for an unclosed quote, which then consumes the sentinel row.
    sentinel_row = "\n" * (not block.endswith("\n")) + separator * column_count + _SENTINEL
    path.write_bytes(f"header\n{block}{sentinel_row}\n".encode())
    declarations = ", ".join(f"c{index}: 'VARCHAR'" for index in range(column_count + 1))
    connection.execute(
        f"""CREATE OR REPLACE TEMP TABLE block AS FROM read_csv({quote_path(path)},
        columns = {{{declarations}}}, auto_detect = false, header = false, skip = 1, new_line = '\\n',
        delim = {quote_string(separator)}, quote = '"', escape = '"', null_padding = true,
        parallel = {'"' not in block}, hive_partitioning = false)"""
    )
    return bool(fetch_scalar(connection, f"DELETE FROM block WHERE c{column_count} = '{_SENTINEL}'"))


def _fetch_columns(
    connection: Any, column_count: int, castable_indices: list[int], has_decimal_point: bool
) -> list[Column]:
    """Return the block's columns: as numbers where the cast is allowed and lossless, and else as text."""
    if fetch_scalar(connection, _COUNT_ROWS) > 10_000:  # A failing cast is slow, so try a few rows first.
        castable_indices = list(_cast_columns(connection, castable_indices, "LIMIT 100"))
    columns: dict[int, Column] = {}
    for index, values in _cast_columns(connection, castable_indices).items():
        magnitudes = np.abs(values[np.isfinite(values)])
        has_fractions, max_magnitude = (magnitudes != np.rint(magnitudes)).any(), magnitudes.max(initial=0)
        if not has_fractions and max_magnitude >= MAX_EXACT_INTEGER:
            continue
        if not has_decimal_point and max_magnitude < 1000:  # 1.000 may be one or a thousand.
            is_ambiguous = f"bool_and(regexp_full_match(c{index}, ' *-?[1-9]\\d?\\d?\\.\\d\\d\\d *'))"
            if fetch_scalar(connection, f"SELECT {is_ambiguous} FROM block WHERE contains(c{index}, '.')"):
                continue
        is_integral = len(magnitudes) == len(values) and not has_fractions
        columns[index] = NumericColumn(values.astype(np.int64) if is_integral else values)
    if text_indices := [index for index in range(column_count) if index not in columns]:
        arrays = connection.sql(_create_select(text_indices)).fetchnumpy().values()
        columns.update(zip(text_indices, map(Column.from_cells, arrays), strict=True))
    return [columns[index] for index in range(column_count)]


def _cast_columns(connection: Any, indices: list[int], limit_clause: str = "") -> dict[int, Array]:
    """Return the columns among `indices` in which every cell casts to a number."""
    numbers: dict[int, Array] = {}
    for batch in batched(indices, 100, strict=False):  # Planning a query takes time quadratic in its column count.
        query = f"SELECT {_CAST_TO_DOUBLE} FROM ({_create_select(batch)} {limit_clause})"
        for index, array in zip(batch, connection.execute(query).fetchnumpy().values(), strict=True):
            if not np.ma.is_masked(array):
                numbers[index] = np.ma.getdata(array)
    return numbers


def _create_select(indices: Sequence[int]) -> str:
    return f"SELECT {', '.join(f'c{index}' for index in indices)} FROM block"
