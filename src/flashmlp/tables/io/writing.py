"""Write a table in batches, in the format that its path names."""

import gzip
import sys
from collections.abc import Iterable
from pathlib import Path

from flashmlp.errors import TableError
from flashmlp.files import PathLike, replace_atomically
from flashmlp.tables.io.delimited_writer import Batch, write_delimited
from flashmlp.tables.io.parquet import write_parquet


def write_table(batches: Iterable[Batch], path: PathLike) -> None:
    """Write dicts of equally long Columns, arrays or lists: Parquet, TSV or CSV by suffix; "-" is standard output.

    A file is replaced atomically. In text, a cell that a spreadsheet would evaluate gets a leading apostrophe.
    """
    name = Path(path).name.lower()
    if str(path) == "-":
        sys.stdout.flush()
        write_delimited(batches, sys.stdout.buffer, ",", for_spreadsheets=True)
        sys.stdout.buffer.flush()
        return
    if name.removesuffix(".gz").endswith((".xlsx", ".xls", ".json", ".jsonl", ".ndjson")):
        raise TableError(f"Can't write {path}: name the output .csv, .tsv, .csv.gz or .parquet.")
    with replace_atomically(path) as temporary_path:
        if name.endswith((".parquet", ".pq")):
            write_parquet(batches, temporary_path, str(path))
            return
        with gzip.open(temporary_path, "wb", 3) if name.endswith(".gz") else temporary_path.open("wb") as file:
            write_delimited(batches, file, "\t" if name.endswith((".tsv", ".tsv.gz")) else ",", for_spreadsheets=True)
