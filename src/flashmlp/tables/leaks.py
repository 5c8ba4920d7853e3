"""Find input columns that leak the target."""

import numpy as np

from flashmlp.array_types import Array
from flashmlp.tables.input_schema import Schema
from flashmlp.tables.table import Table
from flashmlp.tables.tasks import Task

_MAX_ROW_COUNT = 4_000
_MIN_ROW_COUNT = 20
_MAX_LEAST_SQUARES_COLUMN_COUNT = 300


def find_leaks(schema: Schema, table: Table, target: Task, encoded: Array) -> dict[str, str]:
    """Return a message for each input that leaks the target. `encoded` is `target.encode` of the rows of `table`."""
    row_indices = np.random.default_rng(0).permutation(np.flatnonzero(target.has_target(encoded)))[:_MAX_ROW_COUNT]
    if len(row_indices) < _MIN_ROW_COUNT:
        return {}
    table = schema.align(table).take(row_indices)
    values = {index: schema.numbers(table, index).astype(float) for index in schema.feature_indices}
    quantity_indices = [index for index in values if schema.inputs[index].is_quantity]
    messages: dict[str, str] = {}
    with np.errstate(all="ignore"):
        for target_name, y in zip(target.names, encoded[row_indices].reshape(len(table), -1).T, strict=True):
            if not target.predicts_probabilities and quantity_indices:
                terms = _find_linear_terms(np.stack([values[index] for index in quantity_indices], axis=1), y)
                names = [schema.inputs[quantity_indices[term]].name for term in terms]
                name_list = ", ".join(map(repr, names[:6])) + ", ..." * (len(names) > 6)
                messages |= dict.fromkeys(names, f"{target_name!r} is an exact linear function of {name_list}.")
            for index, x in values.items():
                column = schema.inputs[index]
                if _determines_target(x, y, column.is_ordered, target.predicts_probabilities):
                    messages.setdefault(
                        column.name, f"{column.name!r} alone predicts {target_name!r} almost perfectly."
                    )
    return messages


def _determines_target(x: Array, y: Array, is_x_ordered: bool, is_y_discrete: bool) -> bool:
    """Whether `y` differs far less between rows that are adjacent in `x` than between random rows."""
    order = np.argsort(x, kind="stable")
    x, y = x[order], y[order]
    pair_mask = np.ones(len(x) - 1, bool) if is_x_ordered else x[1:] == x[:-1]
    if pair_mask.sum() < len(x) / 2:
        return False
    if not is_y_discrete:
        return bool(np.mean(np.diff(y)[pair_mask] ** 2) < 1e-3 * 2 * y.var())
    class_counts = np.unique(y, return_counts=True)[1]
    expected_change_count = pair_mask.sum() * (1 - np.sum((class_counts / len(y)) ** 2))
    change_count = np.count_nonzero(np.diff(y)[pair_mask]) - (len(class_counts) - 1 if is_x_ordered else 0)
    return bool(expected_change_count >= 8 and change_count <= 0.01 * expected_change_count)


def _find_linear_terms(numbers: Array, y: Array) -> Array:
    """Return the indices of the columns of which `y` is a linear combination, if it is one."""
    is_finite = np.isfinite(numbers).all(axis=0)
    if 0 < is_finite.sum() <= min(_MAX_LEAST_SQUARES_COLUMN_COUNT, len(y) / 2 - 5):
        x = numbers[:, is_finite] - numbers[:, is_finite].mean(axis=0)
        x, y = x / np.maximum(x.std(axis=0), 1e-300), (y - y.mean()) / y.std()
        if np.isfinite(x).all() and np.isfinite(y).all():
            weights = np.linalg.lstsq(x, y, rcond=1e-7)[0]
            if np.std(y - x @ weights) < 1e-4:
                return np.compress(np.abs(weights) > 1e-3, np.flatnonzero(is_finite))
    return np.empty(0, int)
