"""Select the input columns of a fit, and infer their schema."""

from flashmlp.tables import Schema, Table, infer_schema
from flashmlp.tabular.columns import select_columns, select_targets
from flashmlp.tabular.data_checks import find_target_copies
from flashmlp.tabular.table_source import TableSource
from flashmlp.tabular.targets import TrainingTargets


def select_inputs(source: TableSource, targets: TrainingTargets) -> tuple[Table, dict[str, str]]:
    """Return the training rows without the target columns, and the reason for each column that is to be ignored."""
    table, columns = source.table, source.columns
    inputs = table.drop(targets.column_names)
    ignore_reasons = dict.fromkeys(select_columns(table, "drop", source.options.drop).names, "dropped")
    for name, reason in (columns.sample_weight, "the rows' weights"), (columns.groups, "the rows' groups"):
        if isinstance(name, str):
            ignore_reasons[table.names[table.get_column_index(name)]] = reason
    if not targets.column_names:
        copies = find_target_copies(inputs.drop(ignore_reasons), select_targets(table, columns.y)[0])
        ignore_reasons |= dict.fromkeys(copies, "the target itself")
    return inputs if len(targets.row_indices) == len(table) else inputs.take(targets.row_indices), ignore_reasons


def infer_input_schema(source: TableSource, inputs: Table, ignore_reasons: dict[str, str]) -> Schema:
    categorical_names = select_columns(source.table, "categorical", source.options.categorical).names
    return infer_schema(inputs, set(categorical_names) & set(inputs.names), ignore_reasons)
