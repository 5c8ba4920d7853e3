"""Resolve the arguments that either name columns of a table or hold their values."""

from collections.abc import Iterable, Set
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError, TableError
from flashmlp.tables import ReadOptions, Table, read_table, read_weights
from flashmlp.tables.name_lists import CommaSeparatedNames
from flashmlp.tables.tasks import Regression


class FitColumns(NamedTuple):
    """Each is its values, the name of a column of X, or None."""

    y: Any
    sample_weight: Any = None
    groups: Any = None
    time: Any = None

    def resolve_names(self, table: Table) -> FitColumns:
        if not isinstance(self.y, CommaSeparatedNames):
            return self
        return self._replace(y=table.select(self.y.resolve(table) or self.y.values).names)


class PreprocessingOptions(NamedTuple):
    task_name: str | None  # "classify", "regress", or None to infer it.
    categorical: Any = None
    drop: Any = None
    class_weight: Any = None
    read_options: ReadOptions | None = None

    def resolve_names(self, table: Table) -> PreprocessingOptions:
        def resolve(names: Any) -> Any:
            return (names.resolve(table) or None) if isinstance(names, CommaSeparatedNames) else names

        return self._replace(categorical=resolve(self.categorical), drop=resolve(self.drop))


def list_verbatim_names(columns: FitColumns, options: PreprocessingOptions) -> list[str]:
    """Return the columns of a text file that must keep their spelling, instead of being parsed as numbers."""
    names = [*list_columns("categorical", options.categorical), columns.groups]
    if options.task_name != Regression.name:
        y = columns.y
        names += y if isinstance(y, CommaSeparatedNames) else y[:1] if isinstance(y, list | tuple) else [y]
    return [name for name in names if isinstance(name, str)]


def list_columns(option_name: str, columns: Any) -> list[Any]:
    """Return an option that names columns as a list of names and positions."""
    is_collection = isinstance(columns, Iterable) and not isinstance(columns, str)
    items = list(columns) if is_collection else [] if columns is None else [columns]
    if not all(isinstance(item, str | Integral) and not isinstance(item, bool) for item in items):
        raise FlashMLPError(f"{option_name} must be a list of column names or positions, not {columns!r}.")
    return sorted(items, key=str) if isinstance(columns, Set) else items


def select_columns(table: Table, option_name: str, columns: Any) -> Table:
    """An integer is a position, unless a data frame has a column with that label."""
    labels = set() if table.unnamed_column_count else set(table.names)
    return table.select(str(item) if str(item) in labels else item for item in list_columns(option_name, columns))


def are_column_names(y: Any, table: Table) -> bool:
    """A list of strings is either the names of several targets, or a label for each row."""
    if isinstance(y, str | Integral):
        return True
    if not (isinstance(y, list | tuple) or getattr(y, "ndim", 0) == 1) or not 0 < len(y) <= len(table.names):
        return False
    if not all(isinstance(name, str) for name in y) or len(set(y)) < len(y):
        return False
    return len(y) != len(table) or all(name in table.names for name in y)


def select_targets(table: Table, y: Any) -> tuple[Table, tuple[str, ...]]:
    """Return the target columns, and their names if they are columns of `table`."""
    if y is None:
        raise FlashMLPError("This estimator requires y to be passed, but the target y is None.")
    if are_column_names(y, table):
        targets = select_columns(table, "y", y)
        return targets, targets.names
    targets = _read_values(table, "y", y)
    if count := targets.unnamed_column_count:
        targets = replace(targets, names=tuple(f"y{index + 1}" for index in range(count)) if count > 1 else ("y",))
    return targets, ()


def select_single_column(table: Table, argument_name: str, argument: Any, row_indices: Array) -> Table:
    column = table.select([argument]) if isinstance(argument, str) else _read_values(table, argument_name, argument)
    if len(column.names) != 1:
        raise TableError(f"{argument_name} must be one column, but has {len(column.names)}.")
    return column.take(row_indices)


def select_sample_weight(table: Table, sample_weight: Any, row_indices: Array) -> Array | None:
    if sample_weight is None:
        return None
    if not isinstance(sample_weight, str) and np.isscalar(sample_weight):
        sample_weight = np.full(len(table), sample_weight)
    return read_weights(select_single_column(table, "sample_weight", sample_weight, row_indices))


def _read_values(table: Table, argument_name: str, values: Any) -> Table:
    columns = replace(read_table(values, table.options), origin=argument_name)
    if len(columns) != len(table):
        raise TableError(f"X has {len(table):,} rows, but {argument_name} has {len(columns):,}.")
    return columns
