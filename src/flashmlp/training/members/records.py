"""A dataset as one structured array, in which a row's inputs, targets, weight and fold are contiguous."""

from typing import NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.rounds import StepRunnerFactory


class RecordBlock(NamedTuple):
    records: Array
    skipped_row_count: int  # Rows of the source block that have no target.


class OutOfCoreDataset(NamedTuple):
    """All rows of a table that is on disk or on a cluster."""

    create_runner: StepRunnerFactory
    row_count: int
    skipped_row_count: int
    digest: str
    max_concurrency: int  # The most members that may train at once.


def pack_records(dataset: Dataset, fold_indices: Array) -> Array:
    fields = {name: array for name, array in dataset._asdict().items() if array is not None}
    fields["fold"] = fold_indices.astype(np.int8)
    dtype = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in fields.items()], align=True)
    records = np.zeros(dataset.row_count, dtype)
    for name, array in fields.items():
        records[name] = array
    return records


def unpack_records(records: Array) -> Dataset:
    return Dataset(*(records[name] for name in Dataset._fields if name in (records.dtype.names or ())))


def find_training_indices(records: Array, fold_index: int) -> Array:
    return np.flatnonzero(records["fold"] != fold_index)


def view_as_bytes(records: Array) -> Array:
    """Return a view with one opaque item for each row, which NumPy copies whole instead of field by field."""
    return records.view(f"V{records.itemsize}")
