"""Read the columns that give each row its weight, group or time."""

import numpy as np

from flashmlp.array_types import Array
from flashmlp.tables.parsing import parse_dates, parse_numeric_column, require_parsed_values
from flashmlp.tables.table import Table
from flashmlp.tables.tasks.inference import extract_numbers


def read_weights(table: Table, name: str | int = 0) -> Array:
    """Return a column of sample weights as float64."""
    name = table.names[table.get_column_index(name)]
    weights = _read_numbers(table, name).astype(float)
    table.reject_cells(name, ~(np.isfinite(weights) & (weights >= 0)), "a weight must be a number, 0 or more")
    return weights


def read_groups(table: Table, name: str | int = 0) -> Array:
    """Return an integer code for each row's group. A row with a blank cell is a group of its own."""
    codes, level_names = table[name].levels
    if "" not in level_names:
        return codes
    return np.where(codes == level_names.index(""), len(level_names) + np.arange(len(codes)), codes)


def read_times(table: Table, name: str | int = 0) -> Array:
    """Return a column of numbers or dates as numbers with the same ordering."""
    name = table.names[table.get_column_index(name)]
    dates = parse_dates(table[name], table.options.dates) if extract_numbers(table[name]) is None else None
    if dates is None or np.isnan(dates.values).all():
        times = _read_numbers(table, name)
    else:
        times = require_parsed_values(dates, table, name, "date")
    table.reject_cells(name, np.isnan(times), "every row needs a time")
    return times


def _read_numbers(table: Table, name: str) -> Array:
    return require_parsed_values(parse_numeric_column(table, name, None), table, name, "number")
