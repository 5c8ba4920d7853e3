"""The rows of a fit, wherever they are."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from flashmlp.errors import FlashMLPError
from flashmlp.tables import Table
from flashmlp.tabular.columns import FitColumns, PreprocessingOptions, are_column_names
from flashmlp.training.members.records import OutOfCoreDataset, RecordBlock


class BlockEncoder(Protocol):
    @property
    def verbatim_column_names(self) -> tuple[str, ...]: ...

    def encode_block(self, table: Table, first_row_index: int, **values: Table) -> RecordBlock:
        """`values` holds the same rows of those FitColumns that are not columns of `table`."""


class TableSource(NamedTuple):
    table: Table  # All rows, or a uniform sample whose `row_numbers` refer to the whole table.
    columns: FitColumns
    options: PreprocessingOptions
    row_count: int  # Of the whole table.
    # Encodes all rows for training. None if `table` has them all.
    encode_all_rows: Callable[[BlockEncoder], AbstractContextManager[OutOfCoreDataset]] | None = None


def is_dask_collection(source: Any) -> bool:
    return hasattr(type(source), "__dask_graph__") and hasattr(source, "to_delayed")


def reject_in_memory_values(columns: FitColumns, header: Table, format_message: Callable[[str], str]) -> None:
    """Values in memory cannot be aligned with a table that is never read whole."""
    for name, argument in columns._asdict().items():
        if not (argument is None or is_dask_collection(argument) or are_column_names(argument, header)):
            raise FlashMLPError(format_message(name))
