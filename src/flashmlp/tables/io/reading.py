"""Detect the format of a source, and read it at once or in batches."""

import os
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flashmlp.errors import TableError
from flashmlp.files import PathLike
from flashmlp.tables.cells import DictionaryColumn
from flashmlp.tables.io.delimited import read_delimited
from flashmlp.tables.io.frames import convert_to_table
from flashmlp.tables.io.json_lines import is_json_lines, read_json_lines
from flashmlp.tables.io.parquet import count_parquet_rows, read_parquet
from flashmlp.tables.io.text import open_text
from flashmlp.tables.io.workbook import read_workbook
from flashmlp.tables.table import ReadOptions, Table, join_tables

_DEFAULT_OPTIONS = ReadOptions()
_TABLE_FILE_NAME = re.compile(r"[^._].*\.(parquet|pq|(csv|tsv|jsonl|ndjson)(\.gz)?)", re.IGNORECASE)
_FORMAT_BY_SIGNATURE = {b"PAR1": "parquet", b"PK\x03\x04": "workbook", b"\xd0\xcf\x11\xe0": "workbook"}


def read_table(source: Any, options: ReadOptions | None = None, *, verbatim: Sequence[str] = ()) -> Table:
    """Read a file, a directory, "-" (standard input), an array, a list, a dict of columns or a data frame.

    The table may have no rows. In a text file, a column of plain numbers is converted unless it is named in
    `verbatim`, which preserves spellings such as 1.50.
    """
    blocks = list(read_blocks(source, options, verbatim))
    table = join_tables([block for block in blocks if len(block)] or blocks[:1])
    if table.origin != blocks[-1].origin:
        return replace(table, origin=str(source), row_numbers=np.arange(len(table)) + 1)
    return table


def read_batches(
    source: Any, options: ReadOptions | None = None, rows: int = 65_536, *, verbatim: Sequence[str] = ()
) -> Generator[Table]:
    """Yield the rows of `read_table` in constant memory: at least one table, each of at most `rows` rows."""
    is_empty = True
    for block in read_blocks(source, options, verbatim):
        for start in range(0, len(block), rows):
            is_empty = False
            yield block if len(block) <= rows else block.take(slice(start, start + rows))
    if is_empty:
        yield block


def read_blocks(source: Any, options: ReadOptions | None, verbatim: Sequence[str] = ()) -> Iterator[Table]:
    """Yield at least one table. Each has a bounded size if `source` is a path."""
    if not isinstance(source, str | os.PathLike):
        table = source if isinstance(source, Table) else convert_to_table(source)
        yield table if options is None else replace(table, options=options)
        return
    options = options or _DEFAULT_OPTIONS
    first_origin, names = None, tuple[str, ...]()  # Later files must have the columns of the first.
    for path in list_table_files(source):
        origin, row_offset = "standard input" if str(path) == "-" else str(path), 0
        # A partitioned table stores a column in directory names of the form key=value.
        partition = dict(part.split("=", 1) for part in path.relative_to(source).parts[:-1] if "=" in part)
        for block in _read_file_blocks(path, origin, options, verbatim):
            partition_columns = {
                name: DictionaryColumn(np.zeros(len(block), int), [value])
                for name, value in partition.items()
                if name not in block
            }
            block = replace(
                block,
                names=(*block.names, *partition_columns),
                columns=(*block.columns, *partition_columns.values()),
                row_numbers=np.arange(len(block)) + row_offset + 1,
                origin=origin,
                options=options,
            )
            row_offset += len(block)
            if first_origin in (None, origin):
                first_origin, names = origin, block.names
            else:
                block = replace(block.select(names), names=names)
            yield block
        if first_origin is None:
            raise TableError(f"{origin} is empty.")


def list_table_files(source: PathLike) -> list[Path]:
    """Return `source` itself, or the table files under it if it is a directory."""
    path = Path(source)
    if re.match(r"\w\w+://", str(source)):
        raise TableError(f"{source} is a URL, and flashmlp reads only local files. Download it first.")
    if str(source) != "-" and not path.exists():
        raise TableError(f"The file {source} does not exist.")
    if str(source) == "-" or not path.is_dir():
        return [path]
    files = [file for file in sorted(path.rglob("*")) if _TABLE_FILE_NAME.fullmatch(file.name) and file.is_file()]
    files = [file for file in files if not any(part[0] in "._" for part in file.relative_to(path).parts)]
    if not files:
        raise TableError(f"The directory {source} holds no CSV, Parquet or JSON Lines file.")
    # Natural order: part 10 comes after part 9.
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def estimate_row_count(source: PathLike, options: ReadOptions | None = None) -> int:
    """Extrapolate the row count of a file or directory from a sample. Return 0 for a pipe or a workbook."""
    files = [file for file in list_table_files(source) if str(file) != "-" and file.is_file()]
    sampled_files = files[:: len(files) // 8 + 1]
    row_count = 0.0
    for path in sampled_files:
        if (file_format := _detect_format(path)) == "parquet":
            row_count += count_parquet_rows(path)
        elif file_format == "text":
            with open_text(path, str(path), (options or _DEFAULT_OPTIONS).encoding) as (stream, raw_file):
                row_count += stream.read(1 << 22).count("\n") * path.stat().st_size / max(raw_file.tell(), 1)
    total_size, sampled_size = (sum(path.stat().st_size for path in paths) for paths in (files, sampled_files))
    return round(row_count * total_size / max(sampled_size, 1))


def _detect_format(path: Path) -> str:
    if str(path) == "-" or not path.is_file():  # A pipe can be read only once.
        return "text"
    with path.open("rb") as file:
        return _FORMAT_BY_SIGNATURE.get(file.read(4), "text")


def _read_file_blocks(path: Path, origin: str, options: ReadOptions, verbatim: Sequence[str]) -> Iterator[Table]:
    if (file_format := _detect_format(path)) == "parquet":
        yield from read_parquet(path, origin)
    elif file_format == "workbook":
        yield read_workbook(path, origin, options)
    else:
        with open_text(path, origin, options.encoding) as (stream, raw_file):
            if raw_file.peek(1) and is_json_lines(path, stream.buffer):
                yield from read_json_lines(stream, origin)
            else:
                yield from read_delimited(stream, origin, options, verbatim)
