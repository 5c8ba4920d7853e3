"""Read and sample a Dask DataFrame or array on the workers that hold its partitions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.cluster.client import gather_results, submit_value
from flashmlp.errors import MAX_CLASS_COUNT, TableError
from flashmlp.tables import ReadOptions, Table, join_tables, read_table

type TablesByName = dict[str, Table]  # The same rows of several collections.
type ColumnReference = tuple[str, str | int]  # A collection's name, and one of its columns.


class Partitions:
    """Of collections with the same rows. The first collection is the inputs."""

    def __init__(self, client: Any, collections: Mapping[str, Any], read_options: ReadOptions | None) -> None:
        inputs, *_ = collections.values()
        row_chunks = inputs.chunks[0] if is_dask_array(inputs) and not np.isnan(inputs.shape[0]) else None
        delayed = {name: _list_delayed_partitions(collection, row_chunks) for name, collection in collections.items()}
        if len(set(map(len, delayed.values()))) > 1:
            counts = ", ".join(f"{name} has {len(partitions)}" for name, partitions in delayed.items())
            raise TableError(f"The Dask collections must have the same partitions, but {counts}.")
        futures = zip(*(client.compute(partitions) for partitions in delayed.values()), strict=True)
        self._client = client
        # The names are joined, because Dask would treat a list or tuple as part of the graph.
        self._tables = [client.submit(_read_tables, " ".join(delayed), read_options, *parts) for parts in futures]

    def map_tables(self, function: Callable[[TablesByName, Any], Any], arguments: Sequence[Any]) -> list[Any]:
        """Return futures of function(tables, argument), with one of `arguments` for each partition."""
        return list(self._client.map(_call, self._tables, arguments, function=submit_value(self._client, function)))

    def read_header(self) -> Table:
        """Return the inputs' columns, without rows."""
        future = self._client.submit(_take_rows, self._tables[0], slice(0))
        tables: TablesByName = gather_results(self._client, [future])[0]
        return next(iter(tables.values()))

    def sample_rows(self, row_count: int, label_column: ColumnReference | None) -> tuple[TablesByName, list[int]]:
        """Return a uniform sample that includes every class of `label_column`, and each partition's row count."""
        futures = self.map_tables(_count_rows_and_find_classes, [label_column] * len(self._tables))
        row_counts, class_rows = zip(*gather_results(self._client, futures), strict=True)
        *offsets, total_row_count = np.cumsum([0, *row_counts]).tolist()
        row_of_class = {
            name: offset + row for offset, rows in zip(offsets, class_rows, strict=True) for name, row in rows.items()
        }
        indices = np.random.default_rng(0).choice(total_row_count, min(row_count, total_row_count), replace=False)
        indices = np.union1d(indices, np.array(list(row_of_class.values())[: MAX_CLASS_COUNT + 1], int))
        global_indices = np.split(indices, indices.searchsorted(offsets[1:]))
        local_indices = [part - offset for part, offset in zip(global_indices, offsets, strict=True)]
        samples = gather_results(self._client, self.map_tables(_take_rows, local_indices))
        return {name: _join_samples([s[name] for s in samples], indices) for name in samples[0]}, list(row_counts)


def is_dask_array(collection: Any) -> bool:
    return hasattr(collection, "chunks") and hasattr(type(collection), "rechunk")


def rechunk_by_rows(array: Any, row_chunks: Any = None) -> Any:
    """Return `array` with whole rows in each chunk, and with `row_chunks` if their total matches."""
    if array.ndim > 2:
        raise TableError(f"Expected rows and columns, but the Dask array has {array.ndim} dimensions.")
    if row_chunks and array.shape[0] == sum(row_chunks):
        array = array.rechunk({0: row_chunks})
    return array.rechunk({1: -1}) if array.ndim == 2 and array.numblocks[1] > 1 else array


def _list_delayed_partitions(collection: Any, row_chunks: Any) -> list[Any]:
    if is_dask_array(collection):
        return list(rechunk_by_rows(collection, row_chunks).to_delayed().ravel())
    return list(collection.to_delayed())


def _read_tables(names: str, read_options: ReadOptions | None, *partitions: Any) -> TablesByName:
    tables = {name: read_table(part, read_options) for name, part in zip(names.split(), partitions, strict=True)}
    if len(set(map(len, tables.values()))) > 1:
        counts = ", ".join(f"{name} has {len(table):,}" for name, table in tables.items())
        raise TableError(f"The Dask collections must have the same rows in each partition, but in one {counts}.")
    return tables


def _call(tables: TablesByName, argument: Any, function: Callable[[TablesByName, Any], Any]) -> Any:
    return function(tables, argument)


def _take_rows(tables: TablesByName, indices: Array | slice) -> TablesByName:
    return {name: table.take(indices) for name, table in tables.items()}


def _count_rows_and_find_classes(
    tables: TablesByName, label_column: ColumnReference | None
) -> tuple[int, dict[str, int]]:
    """Return the row count, and the index of one row of each class."""
    row_count = len(next(iter(tables.values())))
    if label_column is None:
        return row_count, {}
    codes, names = tables[label_column[0]][label_column[1]].levels
    first_rows = np.unique(codes, return_index=True)[1][: MAX_CLASS_COUNT + 1].tolist()
    return row_count, {names[codes[row]]: row for row in first_rows}


def _join_samples(samples: list[Table], row_indices: Array) -> Table:
    samples = [sample for sample in samples if len(sample)] or samples[:1]
    table = join_tables(samples)
    columns = tuple(
        replace(column, is_categorical=original.is_categorical)
        for column, original in zip(table.columns, samples[0].columns, strict=True)
    )
    return replace(table, columns=columns, row_numbers=row_indices + 1)
