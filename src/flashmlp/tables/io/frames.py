"""Convert arrays, lists and data frames to tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flashmlp.errors import TableError
from flashmlp.tables.cells import Column, DatetimeColumn, NumericColumn
from flashmlp.tables.table import Table, check_column_count, create_table


def convert_to_table(source: Any) -> Table:
    """A one-dimensional array, list or series becomes a table of one column."""
    if hasattr(type(source), "toarray"):
        raise TableError("A table can't be sparse. Convert it with .toarray(), or use MLPClassifier or MLPRegressor.")
    if isinstance(source, Mapping):
        columns = ([value] if value is None or np.isscalar(value) else value for value in source.values())
        return create_table(
            list(source), (cells if isinstance(cells, Column) else convert_to_table(cells)[0] for cells in columns)
        )
    if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
        return convert_records(source)
    if isinstance(source, np.ndarray | list | tuple):
        return _convert_array(source)
    # Narwhals rejects duplicate names, and would triple the time for a pandas frame of one row.
    if hasattr(source, "iloc") and hasattr(source, "to_numpy"):
        if source.ndim == 1:
            return create_table(None if source.name is None else [source.name], [_convert_pandas_series(source)])
        columns = (_convert_pandas_series(series) for _, series in source.items())
        return create_table(source.columns.tolist(), columns, len(source))
    import narwhals.stable.v2 as nw

    frame = nw.from_native(source, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.Series):
        return create_table([frame.name] if frame.name else None, [_convert_narwhals_series(frame)])
    if isinstance(frame, nw.DataFrame):
        return create_table(frame.columns, map(_convert_narwhals_series, frame.iter_columns()), len(frame))
    return _convert_array(source)


def convert_records(records: Sequence[Mapping[str, Any]], leading_names: tuple[str, ...] = ()) -> Table:
    names = list(dict.fromkeys([*leading_names, *(key for record in records for key in record)]))
    check_column_count(len(names))
    return create_table(names, ([record.get(name) for record in records] for name in names), len(records))


def _convert_array(source: Any) -> Table:
    array = np.asanyarray(source, object if isinstance(source, list | tuple) else None)
    if isinstance(array, np.matrix):
        array = np.asarray(array)
    if array.dtype.names:
        return create_table(array.dtype.names, [array[name] for name in array.dtype.names])
    if array.ndim not in (1, 2):
        raise TableError(
            f"Expected a path, a data frame or a dense array of rows and columns, but got a "
            f"{type(source).__name__} with {array.ndim} dimensions."
        )
    if array.ndim == 1:
        if array.dtype == object and len(array) and isinstance(array[0], list | tuple | np.ndarray):
            raise TableError("The rows differ in length. Fill the short ones with None.")
        array = array[:, None]
    check_column_count(array.shape[1])  # Before any column is converted.
    return create_table(None, array.T, len(array))


def _convert_pandas_series(series: Any) -> Column:
    dtype = series.dtype
    if len(series) > 1000 and dtype.name in ("str", "string", "category"):
        codes, dictionary = series.factorize(use_na_sentinel=False)
        return replace(Column.from_codes(codes, dictionary.tolist()), is_categorical=dtype.name == "category")
    if isinstance(dtype, np.dtype) or dtype.name in ("str", "string"):
        return Column.from_cells(np.asarray(series.array))
    if dtype.kind == "M":
        return DatetimeColumn(series.to_numpy("datetime64[us]", na_value=np.datetime64("NaT", "us")))
    if dtype.kind == "f":
        return NumericColumn(series.to_numpy(getattr(dtype, "numpy_dtype", float), na_value=np.nan))
    return replace(Column.from_cells(series.to_numpy(object)), is_categorical=dtype.name == "category")


def _convert_narwhals_series(series: Any) -> Column:
    import narwhals.stable.v2 as nw

    dtype = series.dtype
    has_nan_for_null = dtype.is_float() or dtype in (nw.Datetime, nw.Date, nw.Duration)
    if has_nan_for_null or ((dtype.is_integer() or dtype == nw.Boolean) and not series.null_count()):
        return Column.from_cells(series.to_numpy())
    return replace(Column.from_cells(series.to_list()), is_categorical=dtype in (nw.Categorical, nw.Enum))
