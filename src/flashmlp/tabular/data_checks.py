"""Detect input columns that contain the target."""

from typing import Any

from flashmlp.errors import TableError, emit_warning
from flashmlp.tables import Column, Schema, Table, find_leaks
from flashmlp.tabular.targets import TrainingTargets

MIN_MATCHING_ROW_COUNT = 20  # On fewer rows, an input may equal the target by chance.


def find_target_copies(inputs: Table, target_table: Table) -> list[str]:
    """Return the inputs that have a target's name and values. A copy under another name is an error or a warning."""
    copies = []
    for target_name, target in zip(target_table.names, target_table.columns, strict=True):
        first_cells = _list_cells(target, MIN_MATCHING_ROW_COUNT)
        for name, column in zip(inputs.names, inputs.columns, strict=True):
            if _list_cells(column, MIN_MATCHING_ROW_COUNT) != first_cells or _list_cells(column) != _list_cells(target):
                continue
            if name == target_name:
                copies.append(name)
            elif len(inputs) >= MIN_MATCHING_ROW_COUNT and len(target.unique_strings) > 1:
                if not inputs.unnamed_column_count:
                    raise TableError(f"Column {name!r} of X is the same as y. Pass y={name!r}, or drop=[{name!r}].")
                # For an array this may be a deliberate toy problem.
                emit_warning(f"X[:, {int(name) - 1}] is the same as y. Is the target still in X?")
    return copies


def check_for_leaks(schema: Schema, inputs: Table, targets: TrainingTargets) -> dict[str, str]:
    """Return a message for each input that leaks the target, and warn of one that also has the target's name."""
    leaks = find_leaks(schema, inputs, targets.task, targets.y)
    for name in leaks.keys() & targets.task.names:
        emit_warning(f"y seems to be made from column {name!r} of X. If so, pass drop=[{name!r}].")
    return leaks


def _list_cells(column: Column, row_count: int | None = None) -> list[Any]:
    """NaN becomes None, so that missing values compare as equal."""
    cells = column.take(slice(row_count)).to_cells().tolist()
    return [None if isinstance(cell, float) and cell != cell else cell for cell in cells]
