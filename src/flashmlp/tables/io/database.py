"""A DuckDB connection that loads no extensions and raises TableError."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flashmlp.concurrency import import_uninterrupted
from flashmlp.errors import TableError
from flashmlp.resources import get_cpu_limit


def quote_string(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def quote_path(path: Path) -> str:
    """Return an SQL literal that is absolute, so not a URL, and escaped, so not a glob pattern."""
    return quote_string(re.sub(r"[*?\[]", r"[\g<0>]", str(path.absolute())))


def fetch_scalar(connection: Any, query: str) -> Any:
    return connection.execute(query).fetchall()[0][0]


@contextmanager
def open_database(error_prefix: str) -> Iterator[tuple[Any, Path]]:
    """Yield a connection and a private temporary directory. `error_prefix` starts the message of any error."""
    duckdb = import_uninterrupted("duckdb")
    with tempfile.TemporaryDirectory(prefix="flashmlp-") as directory:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": directory,
            "enable_external_file_cache": False,
            "threads": get_cpu_limit(),
        }
        try:
            with duckdb.connect(config=config) as connection:
                connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
                # Otherwise an interrupted query waits until each worker thread has finished its whole task.
                connection.execute("SET scheduler_process_partial = true")
                yield connection, Path(directory)
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB raises this instead of the signal handler's exception.
                raise KeyboardInterrupt from None
            raise
        except duckdb.Error as error:
            # DuckDB's suggestions and line numbers refer to our query and temporary file, not to the user's.
            cause = re.sub(r"^[\w ]*Error: (CSV Error on Line: \d+)?", "", str(error))
            cause = re.split(r"Possible|LINE \d|\n\n", cause.strip())[0]
            raise TableError(f"{error_prefix}: {ascii(' '.join(cause.split())[:300])[1:-1]}") from None
