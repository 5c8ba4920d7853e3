"""Infer the task from the cells of the target columns."""

from collections.abc import Sequence
from string.templatelib import Template
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import MAX_CLASS_COUNT, TableError
from flashmlp.tables.cells import Column, NumericColumn, format_cell, get_level_name
from flashmlp.tables.option_hints import OptionHint, OptionHintError
from flashmlp.tables.parsing import MISSING_MARKERS, is_mostly_parsed, parse_numbers, parse_numeric_column
from flashmlp.tables.table import Table
from flashmlp.tables.tasks.base import Label, Task
from flashmlp.tables.tasks.classification import Classification
from flashmlp.tables.tasks.multilabel import MultilabelClassification
from flashmlp.tables.tasks.regression import Regression
from flashmlp.tables.vocabulary import get_natural_sort_key


def infer_target(table: Table, names: Sequence[str | int] | None = None, task: str | None = None) -> Task:
    """Return the task of predicting the columns `names`, by default all.

    `task` is "classify", "regress", or None to infer it. Several columns to classify are a multilabel target.
    """
    if task not in (None, Classification.name, Regression.name):
        raise TableError(f"task must be classify or regress, not {task!r}.")
    targets = table if names is None else table.select(names)
    if not len(targets) or not targets.names:
        raise TableError(f"There are no {'target columns' if len(targets) else 'rows'} in {table.origin}.")
    is_regression = (task or choose_task(targets)) == Regression.name
    inferred: Task
    if is_regression or len(targets.names) > 1:
        decimal = parse_numeric_column(table, targets.names[0], None).value_format or table.options.decimal
        inferred = (Regression if is_regression else MultilabelClassification)(targets.names, decimal=decimal)
    else:
        inferred = Classification(targets.names, _find_classes(table, targets.names[0]))
    if not inferred.has_target(inferred.encode(table)).any():
        raise TableError(f"No row of {table.origin} has a value for {', '.join(map(repr, inferred.names))}.")
    return inferred


def choose_task(targets: Table) -> str:
    """Return "classify" or "regress", whichever suits the cells of `targets`."""
    numeric_values = [extract_numbers(column) for column in targets.columns]
    if len(numeric_values) == 1:
        has_labels = numeric_values[0] is None or _are_class_codes(numeric_values[0])
    else:
        has_labels = all(values is None or np.isin(values, (0, 1)).all() for values in numeric_values)
    return Classification.name if has_labels else Regression.name


def extract_numbers(column: Column) -> Array | None:
    """Return the non-missing values of a numeric column, or None if it holds labels."""
    if column.is_categorical or column.is_boolean:
        return None
    parsed = parse_numbers(column)
    values: Array = parsed.values[~np.isnan(parsed.values)]
    return values if len(values) and not parsed.has_leading_zeros and is_mostly_parsed(column, parsed) else None


def _are_class_codes(values: Array) -> bool:
    """Whether the values are a few repeated integers, or up to 30 consecutive ones from 0 or 1."""
    unique_values, counts = np.unique(values, return_counts=True)
    unique_values, unique_count = unique_values.astype(float), len(unique_values)
    if unique_count > 30 or (unique_values != np.rint(unique_values)).any():
        return False
    is_consecutive = unique_values[0] in (0, 1) and unique_values[-1] - unique_values[0] == unique_count - 1
    # A count has a thin tail, whereas every class has several rows.
    has_no_rare_value = counts.min() >= max(3, len(values) / unique_count / 200)
    has_few_values = unique_count <= 2 or (unique_count <= 5 and len(values) >= 2 * unique_count)
    return bool(has_few_values or (is_consecutive and has_no_rare_value))


def _find_classes(table: Table, name: str) -> tuple[Label, ...]:
    column = table[name]
    unique_values = column.dictionary_encoding[1]
    option = OptionHint("TabularRegressor", "--task regress")
    hint = t"Is {name!r} an identifier? If it is a quantity, use {option}."
    if len(unique_values) > 2 * MAX_CLASS_COUNT:  # Rejected before any work for each value.
        _check_class_count(len(unique_values), hint)
    # Outside a text file, labels that are all strings were meant as strings, "none" and "NA" included.
    is_text = not table.separator and all(isinstance(value, str) or not format_cell(value) for value in unique_values)
    is_numeric = not is_text and extract_numbers(column) is not None
    labels: dict[str, Any] = {}
    for text, value in zip(column.unique_strings, unique_values, strict=True):
        if text and not (is_numeric and text.lower() in MISSING_MARKERS):
            labels.setdefault(get_level_name(text), _convert_to_label(value, text))
    _check_class_count(len(labels), hint)
    if len(labels) >= max(50, 0.95 * len(column)):
        raise OptionHintError(t"Nearly every row has a class of its own. {hint}")
    if is_numeric and isinstance(column, NumericColumn):
        table.reject_cells(name, np.isinf(column.values), "a target must be finite")
    # Integers become floats beside a missing value, and strings in a text file.
    are_integers = all(key.removeprefix("-").isdecimal() and key == format_cell(label) for key, label in labels.items())
    if is_numeric and are_integers and (table.separator or len(labels) < len(unique_values)):
        labels = {key: int(key) for key in labels}
    return tuple(labels[key] for key in sorted(labels, key=get_natural_sort_key))


def _check_class_count(class_count: int, hint: Template) -> None:
    if class_count > MAX_CLASS_COUNT:
        raise OptionHintError(t"Too many classes: {class_count:,}, and the limit is {MAX_CLASS_COUNT:,}. {hint}")


def _convert_to_label(value: Any, text: str) -> Any:
    if isinstance(value, np.integer | np.bool | np.float64):
        return value.item()
    if isinstance(value, np.floating):  # Widening a float32 would add digits that nobody typed.
        return float(text)
    return value if type(value) in (int, float, bool) else format_cell(value).strip()
