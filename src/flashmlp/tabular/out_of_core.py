"""Encode all rows of a sampled table, block by block, consistently with its sample."""

import zlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from flashmlp.array_types import Array
from flashmlp.ensembles.folds import Folds
from flashmlp.errors import TableError
from flashmlp.formulas.losses import Loss
from flashmlp.tables import Schema, Table, read_times
from flashmlp.tables.tasks import Task
from flashmlp.tabular.columns import FitColumns, select_sample_weight, select_single_column
from flashmlp.tabular.table_source import TableSource
from flashmlp.tabular.targets import TrainingTargets
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.records import OutOfCoreDataset, RecordBlock, pack_records
from flashmlp.training.targets import validate_numeric_targets


def open_out_of_core_dataset(
    source: TableSource, schema: Schema, targets: TrainingTargets, folds: Folds
) -> AbstractContextManager[OutOfCoreDataset | None]:
    """The context yields None if the source is wholly in memory. It holds no reference to `source.table`."""
    if source.encode_all_rows is None:
        return nullcontext()
    named_columns = FitColumns(*(None if isinstance(argument, Table) else argument for argument in source.columns))
    weight_factors, assigner = _compute_weight_factors(source, targets), _create_fold_assigner(source, targets, folds)
    return source.encode_all_rows(
        _BlockEncoder(schema, targets.task, targets.loss, named_columns, weight_factors, assigner)
    )


@dataclass(frozen=True, eq=False)
class _FoldAssigner:
    """A sampled row keeps its fold, and so does its group or period, so no member trains on its validation rows."""

    fold_count: int
    sampled_row_indices: Array  # In the whole table.
    sampled_fold_indices: Array
    group_folds: dict[str, int]
    fold_start_times: Array  # Of each fold but the first.

    def assign_folds(self, table: Table, columns: FitColumns, first_row_index: int, row_indices: Array) -> Array:
        if columns.time is not None:
            times = read_times(select_single_column(table, "time", columns.time, row_indices))
            return self.fold_start_times.searchsorted(times, "right")
        global_indices = first_row_index + row_indices
        positions = self.sampled_row_indices.searchsorted(global_indices).clip(max=len(self.sampled_row_indices) - 1)
        is_sampled = self.sampled_row_indices[positions] == global_indices
        hashed_folds = (global_indices.astype(np.uint64) * 0x9E3779B97F4A7C15 >> 40).astype(int) % self.fold_count
        row_folds: Array = np.where(is_sampled, self.sampled_fold_indices[positions], hashed_folds)
        if columns.groups is None:
            return row_folds
        codes, group_names = select_single_column(table, "groups", columns.groups, row_indices)[0].levels
        group_folds = np.array([self._get_group_fold(name) for name in group_names], int)[codes]
        return np.where(group_folds < 0, row_folds, group_folds)

    def _get_group_fold(self, name: str) -> int:
        """Return -1 for a blank, since each such row is a group of its own."""
        return self.group_folds.get(name, zlib.crc32(name.encode()) % self.fold_count) if name else -1


def _create_fold_assigner(source: TableSource, targets: TrainingTargets, folds: Folds) -> _FoldAssigner:
    fold_indices, group_folds = folds.get_fold_indices(len(targets.y)), {}
    if source.columns.groups is not None:
        codes, names = select_single_column(source.table, "groups", source.columns.groups, targets.row_indices)[
            0
        ].levels
        group_folds = {names[code]: fold for code, fold in zip(codes.tolist(), fold_indices.tolist(), strict=True)}
    times = targets.times
    start_times = np.array([] if times is None else [times[indices].min() for indices in folds.validation_indices[1:]])
    row_indices = source.table.row_numbers[targets.row_indices] - 1
    return _FoldAssigner(folds.fold_count, row_indices, fold_indices, group_folds, start_times)


def _compute_weight_factors(source: TableSource, targets: TrainingTargets) -> Array | None:
    """Return the factor from a row's `sample_weight` to its training weight: one for each class, or one in all."""
    if targets.sample_weight is None:
        return None
    given_weights = select_sample_weight(source.table, source.columns.sample_weight, targets.row_indices)
    row_factors = targets.sample_weight / (1 if given_weights is None else given_weights)
    factors = np.full(len(targets.task.classes) or 1, row_factors.max() if source.options.class_weight is None else 0.0)
    factors[_get_class_indices(targets.y)] = row_factors
    return factors


def _get_class_indices(y: Array) -> Array:
    return y if y.ndim == 1 else np.zeros(len(y), int)


@dataclass(frozen=True, eq=False)
class _BlockEncoder:
    schema: Schema
    task: Task
    loss: Loss
    named_columns: FitColumns
    weight_factors: Array | None
    fold_assigner: _FoldAssigner

    @property
    def verbatim_column_names(self) -> tuple[str, ...]:
        return self.schema.verbatim_column_names

    def encode_block(self, table: Table, first_row_index: int, **values: Table) -> RecordBlock:
        columns, task = self.named_columns._replace(**values), self.task
        y = task.encode(values.get("y", table))
        row_indices = np.flatnonzero(task.has_target(y))
        y, skipped_row_count, sample_weight = y[row_indices], len(table) - len(row_indices), None
        if not task.is_learnable(y).all():  # The sample had every class.
            raise TableError(f"{table.origin} changed while it was read. Train again once it is complete.")
        if self.weight_factors is not None:
            given_weights = select_sample_weight(table, columns.sample_weight, row_indices)
            sample_weight = self.weight_factors[_get_class_indices(y)] * (1 if given_weights is None else given_weights)
            is_used = sample_weight > 0
            row_indices, y, sample_weight = row_indices[is_used], y[is_used], sample_weight[is_used]
        training_y = task.to_training_targets(y)
        if len(y):
            validate_numeric_targets(training_y, self.loss)
        inputs = table if "y" in values else table.drop(task.names)
        x = self.schema.encode(inputs if len(row_indices) == len(table) else inputs.take(row_indices))
        fold_indices = self.fold_assigner.assign_folds(table, columns, first_row_index, row_indices)
        return RecordBlock(pack_records(Dataset(x, training_y, sample_weight), fold_indices), skipped_row_count)
