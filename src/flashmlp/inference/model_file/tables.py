"""Encode and decode a table's schema and task."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from flashmlp.errors import MAX_COLUMN_COUNT, FlashMLPError
from flashmlp.inference.model_file.keys import COLUMN_KEY_DEFAULTS, COLUMN_KEYS, TASK_KEYS, decode_fields, encode_fields
from flashmlp.tables import ColumnSpec, Schema
from flashmlp.tables.columns import COLUMN_TYPES
from flashmlp.tables.tasks import TASKS, Task

_MALFORMED_VALUE_ERRORS = TypeError, KeyError, IndexError, AttributeError, OverflowError
_DAMAGED_SCHEMA_MESSAGE = "the description of its input columns is damaged."


def encode_schema(schema: Schema) -> dict[str, Any]:
    return {"inputs": list(map(_encode_column, schema.inputs)), "unnamed_width": schema.unnamed_column_count}


def decode_schema(stored: Mapping[str, Any]) -> Schema:
    with suppress(*_MALFORMED_VALUE_ERRORS):
        columns = tuple(map(_decode_column, stored["inputs"]))
        schema = Schema(columns, stored["unnamed_width"])
        if type(schema.unnamed_column_count) is int and len(set(schema.names)) == len(columns) <= MAX_COLUMN_COUNT:
            return schema
    raise FlashMLPError(_DAMAGED_SCHEMA_MESSAGE)


def _encode_column(column: ColumnSpec) -> dict[str, Any]:
    common_fields = {"name": column.name, "kind": column.kind} | encode_fields(column, COLUMN_KEYS)
    return {**common_fields, **COLUMN_KEY_DEFAULTS, **encode_fields(column, column.stored_keys)}


def _decode_column(stored: Mapping[str, Any]) -> ColumnSpec:
    stored = _freeze_lists(stored)
    column_type = {column_type.kind: column_type for column_type in COLUMN_TYPES}[stored["kind"]]
    column = column_type(**decode_fields(stored, {**COLUMN_KEYS, **column_type.stored_keys}))
    unused_keys = COLUMN_KEY_DEFAULTS.keys() - column_type.stored_keys.keys()
    if not column.is_valid() or any(stored[key] != COLUMN_KEY_DEFAULTS[key] for key in unused_keys):
        raise FlashMLPError(_DAMAGED_SCHEMA_MESSAGE)
    return column


def encode_task(task: Task) -> dict[str, Any]:
    return {"task": task.name} | encode_fields(task, TASK_KEYS)


def decode_task(stored: Mapping[str, Any]) -> Task:
    with suppress(*_MALFORMED_VALUE_ERRORS):
        task = TASKS[stored["task"]](**_freeze_lists(decode_fields(stored, TASK_KEYS)))
        if task.is_valid():
            return task
    raise FlashMLPError("the description of its target is damaged.")


def _freeze_lists(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
