"""Read the rows of a fit from memory, from files that may not fit in it, or from a cluster."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

import numpy as np

from flashmlp.concurrency import prefetch_items
from flashmlp.errors import FlashMLPError, TableError, emit_warning
from flashmlp.files import PathLike
from flashmlp.tables import ReadOptions, Table, estimate_row_count, read_batches, read_table, sample_table
from flashmlp.tabular.columns import FitColumns, PreprocessingOptions, list_verbatim_names, select_targets
from flashmlp.tabular.config import FitContext
from flashmlp.tabular.memory import STREAMING_PEAK_BYTES, compute_sample_row_count, estimate_peak_bytes
from flashmlp.tabular.table_source import BlockEncoder, TableSource, is_dask_collection, reject_in_memory_values
from flashmlp.training.members.records import OutOfCoreDataset, RecordBlock
from flashmlp.training.members.streaming import spill_records

MAX_SMALL_FILE_BYTES = 100_000


def read_source(X: Any, columns: FitColumns, options: PreprocessingOptions, context: FitContext) -> TableSource:
    if isinstance(X, str | os.PathLike):
        if (header := _read_header_if_large(X, options.read_options, context.memory_bytes)) is not None:
            return _sample_file(X, header, columns, options, context)
    elif context.cluster and is_dask_collection(X):
        return context.cluster.read_partitions(X, columns, options, context.memory_bytes)
    else:
        X, *values = (argument.compute() if is_dask_collection(argument) else argument for argument in (X, *columns))
        columns = FitColumns(*values)
    table = read_inputs(X, options.read_options, list_verbatim_names(columns, options))
    return TableSource(table, columns.resolve_names(table), options.resolve_names(table), len(table))


def read_inputs(X: Any, read_options: ReadOptions | None, verbatim_names: Iterable[str] = ()) -> Table:
    check_read_options(read_options)
    if isinstance(X, np.ndarray | list | tuple) and getattr(X, "ndim", 1) == 1 and len(X) and _is_scalar(X[0]):
        raise TableError("X has one dimension. Reshape your data: (-1, 1) for one column, or (1, -1) for one row.")
    return read_table(X, read_options, verbatim=list(verbatim_names))


def check_read_options(read_options: object) -> None:
    if not isinstance(read_options, ReadOptions | None):
        raise FlashMLPError(f"read_options must be a flashmlp.ReadOptions, not {read_options!r}.")


def _is_scalar(item: Any) -> bool:
    return item is None or (np.isscalar(item) and not isinstance(item, np.void))


def _read_header_if_large(path: PathLike, read_options: ReadOptions | None, memory_bytes: int) -> Table | None:
    """Return the columns without rows, or None if the table fits in memory or, like a pipe, has no known size."""
    if Path(path).is_file() and Path(path).stat().st_size < MAX_SMALL_FILE_BYTES:
        return None
    if not (row_count := estimate_row_count(path, read_options)):
        return None
    with closing(read_batches(path, read_options, 1)) as batches:
        header = next(batches).take(slice(0))
    fits_in_memory = estimate_peak_bytes(row_count, len(header.names)) <= memory_bytes
    return None if fits_in_memory or row_count <= compute_sample_row_count(memory_bytes, len(header.names)) else header


def _sample_file(
    path: PathLike, header: Table, columns: FitColumns, options: PreprocessingOptions, context: FitContext
) -> TableSource:
    memory_bytes, read_options = context.memory_bytes, options.read_options
    cause = f"{path} does not fit in {memory_bytes / 1e6:,.0f} MB of memory"
    if context.cluster:
        raise FlashMLPError(f"{cause}, so it can't be sent to the cluster. Allow more, or fit on a Dask DataFrame.")
    columns, options = columns.resolve_names(header), options.resolve_names(header)
    reject_in_memory_values(columns, header, lambda name: f"{cause}, so {name} must be the name of one of its columns.")
    if memory_bytes < STREAMING_PEAK_BYTES:
        emit_warning(f"{cause}. It is streamed, but even that takes up to about {STREAMING_PEAK_BYTES / 1e6:,.0f} MB.")
    verbatim_names = list_verbatim_names(columns, options)
    sample, row_count = sample_table(
        path,
        read_options,
        compute_sample_row_count(memory_bytes, len(header.names)),
        labels=select_targets(header, columns.y)[1][0],
        task=options.task_name,
        verbatim=verbatim_names,
    )

    def encode_blocks(encoder: BlockEncoder) -> Iterator[RecordBlock]:
        encoded_row_count = 0
        batches = read_batches(path, read_options, 2**31, verbatim=[*verbatim_names, *encoder.verbatim_column_names])
        with closing(prefetch_items(batches)) as prefetched_batches:
            for batch in prefetched_batches:
                yield encoder.encode_block(batch, encoded_row_count)
                encoded_row_count += len(batch)
        if encoded_row_count != row_count:
            raise TableError(f"{path} changed while it was read. Train again once it is complete.")

    def encode_all_rows(encoder: BlockEncoder) -> AbstractContextManager[OutOfCoreDataset]:
        return spill_records(encode_blocks(encoder), memory_bytes)

    return TableSource(sample, columns, options, row_count, encode_all_rows if len(sample) < row_count else None)
