"""The Cluster protocol of a tabular fit, implemented on Dask."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from flashmlp.cluster.client import open_client
from flashmlp.cluster.executor import DaskMemberExecutor
from flashmlp.cluster.partitions import Partitions, TablesByName
from flashmlp.cluster.shards import distribute_records
from flashmlp.tables.tasks import Regression
from flashmlp.tabular.columns import FitColumns, PreprocessingOptions, select_targets
from flashmlp.tabular.memory import compute_sample_row_count
from flashmlp.tabular.table_source import BlockEncoder, TableSource, is_dask_collection, reject_in_memory_values
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.checkpoint import Checkpoint
from flashmlp.training.members.records import OutOfCoreDataset, RecordBlock


@contextmanager
def connect_cluster(cluster: Any, X: Any) -> Iterator[DaskCluster | None]:
    """Without the option `cluster`, the current client is used only if X is a Dask collection."""
    with open_client(cluster) if cluster is not None or is_dask_collection(X) else nullcontext() as client:
        yield DaskCluster(client) if client else None


@dataclass(frozen=True)
class DaskCluster:
    client: Any

    def create_executor(self, dataset: Dataset, checkpoint: Checkpoint | None) -> DaskMemberExecutor:
        return DaskMemberExecutor(self.client, dataset, checkpoint)

    def read_partitions(
        self, X: Any, columns: FitColumns, options: PreprocessingOptions, memory_bytes: int
    ) -> TableSource:
        collections = {name: argument for name, argument in columns._asdict().items() if is_dask_collection(argument)}
        partitions = Partitions(self.client, {"X": X, **collections}, options.read_options)
        header = partitions.read_header()
        message = "X is a Dask collection, so {} must be one too, or the name of one of its columns."
        reject_in_memory_values(columns, header, message.format)
        first_target = ("y", 0) if "y" in collections else ("X", select_targets(header, columns.y)[1][0])
        sample, row_counts = partitions.sample_rows(
            compute_sample_row_count(memory_bytes, len(header.names)),
            None if options.task_name == Regression.name else first_target,
        )
        table, row_count = sample.pop("X"), sum(row_counts)
        first_row_indices = (np.cumsum(row_counts) - row_counts).tolist()

        def encode_all_rows(encoder: BlockEncoder) -> AbstractContextManager[OutOfCoreDataset]:
            blocks = partitions.map_tables(partial(_encode_partition, encoder), first_row_indices)
            return nullcontext(distribute_records(self.client, blocks))

        is_sampled = len(table) < row_count
        return TableSource(
            table, columns._replace(**sample), options, row_count, encode_all_rows if is_sampled else None
        )


def _encode_partition(encoder: BlockEncoder, tables: TablesByName, first_row_index: int) -> RecordBlock:
    values = {name: table for name, table in tables.items() if name != "X"}
    return encoder.encode_block(tables["X"], first_row_index, **values)
