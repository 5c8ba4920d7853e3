"""Read and write Parquet through DuckDB."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from flashmlp.tables.io.database import fetch_scalar, open_database, quote_path, quote_string
from flashmlp.tables.io.delimited_writer import Batch, write_delimited
from flashmlp.tables.table import Table, check_column_count, create_table

_BLOCK_CELL_COUNT = 3_000_000


def read_parquet(path: Path, origin: str) -> Iterator[Table]:
    with open_database(f"Can't read {origin} as Parquet") as (connection, _):
        scan = f"read_parquet({quote_path(path)}, hive_partitioning = false)"
        names = connection.sql(f"FROM {scan}").columns
        check_column_count(len(names))
        connection.execute("SET disable_parquet_prefetching = true")  # It would hold several row groups in memory.
        row_count = fetch_scalar(connection, f"SELECT count(*) FROM {scan}")
        block_size = _BLOCK_CELL_COUNT // len(names) + 1
        # DuckDB streams only into pandas or Arrow, so query one range of rows at a time.
        for start in range(0, row_count or 1, block_size):
            condition = f"file_row_number >= {start} AND file_row_number < {start + block_size}"
            table = create_table(names, connection.sql(f"FROM {scan} WHERE {condition}").fetchnumpy().values())
            yield table.drop(name for name in names if name.startswith("__index_level_"))


def count_parquet_rows(path: Path) -> int:
    with open_database(f"Can't read {path} as Parquet") as (connection, _):
        return int(fetch_scalar(connection, f"SELECT count(*) FROM read_parquet({quote_path(path)})"))


def write_parquet(batches: Iterable[Batch], path: Path, display_name: str) -> None:
    # The rows go through a temporary CSV file, because a column's type is known only after the last batch.
    with open_database(f"Can't write {display_name}") as (connection, directory):
        csv_path = directory / "rows.csv"
        with csv_path.open("wb") as file:
            types_by_name = write_delimited(batches, file, ",", for_spreadsheets=False)
        declarations, aliases = [], []
        for index, (name, types) in enumerate(types_by_name.items()):
            sql_type = (
                next(iter(types)) if len(types) == 1 else "DOUBLE" if types <= {"BIGINT", "DOUBLE"} else "VARCHAR"
            )
            declarations.append(f"c{index}: '{sql_type}'")
            aliases.append(f'c{index} AS "' + name.replace('"', '""') + '"')
        connection.execute(
            f"""COPY (SELECT {", ".join(aliases)} FROM read_csv({quote_path(csv_path)},
            columns = {{{", ".join(declarations)}}}, auto_detect = false, header = true, delim = ',', quote = '"',
            escape = '"', new_line = '\\n', hive_partitioning = false))
            TO {quote_string(path.absolute())} (FORMAT parquet, USE_TMP_FILE false)"""
        )
