"""Read a table, infer the type of each column, encode it, and write results.

Training:

    table = read_table(source, options)
    task = infer_target(table, ["price"])
    y = task.encode(table)
    has_target = task.has_target(y)
    inputs, y = table.drop(task.names).take(has_target), y[has_target]
    schema = infer_schema(inputs)
    x = schema.encode(inputs)

Prediction:

    batches = read_batches(source, options, verbatim=["id"])
    write_table(({"id": b["id"], "prediction": predict(schema.encode(b))} for b in batches), "out.csv")

A table stores the options that it was read with, so later steps take none.
"""

from flashmlp.tables.cells import Column
from flashmlp.tables.columns import ColumnSpec
from flashmlp.tables.encoder import BOUND, Feature
from flashmlp.tables.input_schema import Schema, infer_schema
from flashmlp.tables.io.reading import estimate_row_count, list_table_files, read_batches, read_table
from flashmlp.tables.io.sampling import sample_table
from flashmlp.tables.io.writing import write_table
from flashmlp.tables.leaks import find_leaks
from flashmlp.tables.row_metadata import read_groups, read_times, read_weights
from flashmlp.tables.table import ReadOptions, Table, join_tables
from flashmlp.tables.tasks import NO_LABEL, UNSEEN_LABEL, Task, choose_task, infer_target

__all__ = [
    "BOUND",
    "NO_LABEL",
    "UNSEEN_LABEL",
    "Column",
    "ColumnSpec",
    "Feature",
    "ReadOptions",
    "Schema",
    "Table",
    "Task",
    "choose_task",
    "estimate_row_count",
    "find_leaks",
    "infer_schema",
    "infer_target",
    "join_tables",
    "list_table_files",
    "read_batches",
    "read_groups",
    "read_table",
    "read_times",
    "read_weights",
    "sample_table",
    "write_table",
]
