"""Infer the task of a fit, and select the rows that have a target and a nonzero weight."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import TableError
from flashmlp.formulas.losses import Loss
from flashmlp.tables import Table, infer_target, read_groups, read_times
from flashmlp.tables.tasks import ArgMax, Classification, Task
from flashmlp.tabular.columns import select_sample_weight, select_single_column, select_targets
from flashmlp.tabular.table_source import TableSource
from flashmlp.training.targets import combine_weights, validate_numeric_targets


@dataclass(frozen=True, eq=False)
class TrainingTargets:
    """Every array but `classes` has one entry for each of `row_indices`."""

    task: Task
    loss: Loss  # In the target's own units.
    classes: Array | None  # `task.classes`, in the dtype in which y was given.
    column_names: tuple[str, ...]  # Of the targets, if they are columns of X.
    row_indices: Array  # In the source's table.
    y: Array  # As `task.encode` returns it.
    training_y: Array
    sample_weight: Array | None  # Includes the class weights. The largest is 1.
    groups: Array | None
    times: Array | None
    skipped_row_count: int  # Rows without a target.


def read_targets(source: TableSource, regression_loss: Loss) -> TrainingTargets:
    table, columns, options = source.table, source.columns, source.options
    if not len(table):
        raise TableError(f"There are no rows in {table.origin}.")
    target_table, column_names = select_targets(table, columns.y)
    if len(column_names) == len(table.names):
        shape = f"0 feature(s) (shape=({len(table)}, 0)) while a minimum of 1 is required"
        raise TableError(f"There is no column to predict from in {table.origin}: {shape}.")
    if options.task_name == Classification.name and not column_names:
        _reject_continuous_labels(target_table)
    task = infer_target(target_table, task=options.task_name)
    task, classes = _match_sklearn_classes(task, target_table, None if column_names else columns.y)

    y = task.encode(target_table)
    row_indices = np.flatnonzero(task.has_target(y))
    skipped_row_count, training_y = len(table) - len(row_indices), task.to_training_targets(y[row_indices])
    sample_weight = select_sample_weight(table, columns.sample_weight, row_indices)
    sample_weight = combine_weights(sample_weight, options.class_weight, classes, training_y)
    if sample_weight is not None:
        is_used = sample_weight > 0
        row_indices, training_y = row_indices[is_used], training_y[is_used]
        sample_weight = sample_weight[is_used] / sample_weight.max()
    loss = task.select_loss(regression_loss)
    validate_numeric_targets(training_y, loss)

    groups = times = None
    if columns.groups is not None:
        groups = read_groups(select_single_column(table, "groups", columns.groups, row_indices))
    if columns.time is not None:
        times = read_times(select_single_column(table, "time", columns.time, row_indices))
    return TrainingTargets(
        task=task,
        loss=loss,
        classes=classes,
        column_names=column_names,
        row_indices=row_indices,
        y=y[row_indices],
        training_y=training_y,
        sample_weight=sample_weight,
        groups=groups,
        times=times,
        skipped_row_count=skipped_row_count,
    )


def _reject_continuous_labels(target_table: Table) -> None:
    for values in (cells for column in target_table.columns if (cells := column.to_cells()).dtype.kind == "f"):
        if (np.modf(values)[0] != 0)[np.isfinite(values)].any():
            raise TableError("y holds continuous values, not classes. Use TabularRegressor, or labels as text.")


def _match_sklearn_classes(task: Task, target_table: Table, y_values: Any) -> tuple[Task, Array | None]:
    """Give classes that did not come from a text file the dtype and order that scikit-learn would."""
    if not isinstance(task.decision, ArgMax):
        return task, None
    if target_table.separator:
        return task, task.decision.labels
    class_indices, first_rows = np.unique(task.encode(target_table), return_index=True)
    classes = target_table[0].take(first_rows[class_indices >= 0]).to_cells()
    label_types = set(map(type, classes))
    if len(label_types) > 1:
        return task, classes
    if classes.dtype == object and label_types <= {bool, int}:
        classes = np.array(classes.tolist())
    elif classes.dtype == object and not isinstance(y_values, Table):
        given_dtype = np.asarray(y_values).dtype
        classes = classes.astype(given_dtype) if given_dtype.kind in "US" else classes
    order = np.argsort(classes, kind="stable")
    return replace(task, classes=tuple(task.classes[index] for index in order)), classes[order]
