"""flashmlp predict"""

import sys
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from flashmlp.cli import options
from flashmlp.cli.batches import BatchEncoder
from flashmlp.cli.options import parse_column_names
from flashmlp.cli.output_checks import check_output_path
from flashmlp.cli.terminal import escape_control_characters, format_count, print_json, print_notice
from flashmlp.errors import FlashMLPError

if TYPE_CHECKING:
    from flashmlp.array_types import Array
    from flashmlp.inference.tabular_model import TabularModel
    from flashmlp.tables import Table
    from flashmlp.tables.tasks import Task

type OutputColumns = dict[str, Any]


def write_predictions(
    model_path: options.ModelPath,
    data_path: options.DataPath,
    *,
    output_path: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="CSV, TSV or Parquet; - is stdout.")
    ] = "-",
    keep: Annotated[list[str] | None, Option(metavar="COLUMNS", help="Columns to copy to the output.")] = None,
    probabilities: Annotated[bool, Option(help="Add a column for each class.")] = True,
    coverage: Annotated[
        float | None, Option("--interval", metavar="COVERAGE", help="Add bounds with this coverage, such as 0.9.")
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Add each column's contribution.")] = False,
    job_count: options.JobCount = None,
    read_flags: options.ReadFlags,
    as_json: options.AsJson = False,
) -> None:
    """Write a prediction for each row of a table."""
    from flashmlp.inference.model_file.tabular_models import load_tabular_model
    from flashmlp.tables import write_table

    model, passthrough_names = load_tabular_model(model_path), parse_column_names(keep)
    check_output_path(output_path, data_path, model_path, allows_stdout=True)
    read_options = read_flags.to_read_options(model.schema)
    encoder, is_stdout = BatchEncoder(model, job_count, explain), output_path == "-"
    is_terminal = is_stdout and sys.stdout.isatty()

    def predict_batch(table: Table) -> OutputColumns:
        x = encoder.encode_batch(table)
        predictions = model.predict_encoded(x, encoder.thread_count)
        columns = _create_prediction_columns(model.task, predictions, probabilities)
        if coverage is not None:
            low, high = model.predict_interval(x, predictions, coverage, encoder.thread_count)
            columns.update([*_split_by_target("low", model.task, low), *_split_by_target("high", model.task, high)])
        if explain:
            columns.update(_compute_contribution_columns(model, x, predictions, encoder.thread_count))
        columns = _prepend_columns(table.select(passthrough_names.resolve(table)), columns)
        return _escape_columns(columns) if is_terminal else columns

    # Standard output may reach the terminal even through a pipe, where a progress bar would corrupt it.
    with closing(encoder.read_batches(data_path, read_options, passthrough_names, not is_stdout)) as batches:
        write_table(map(predict_batch, batches), output_path)
    if as_json:
        print_json(encoder.create_summary() | {"output": output_path}, sys.stderr if is_stdout else None)
        return
    if not is_stdout:
        print_notice(f"Wrote {format_count(encoder.row_count, 'row')} to {output_path}")
    encoder.print_out_of_distribution_notice()


def _split_by_target(prefix: str, task: Task, values: Array) -> Iterator[tuple[str, Array]]:
    names = [f"{prefix}_{name}" for name in task.names] if len(task.names) > 1 else [prefix]
    return zip(names, values.T, strict=True)


def _create_prediction_columns(task: Task, predictions: Array, includes_probabilities: bool) -> OutputColumns:
    columns = dict(_split_by_target("prediction", task, task.decision.apply(predictions)))
    if includes_probabilities and task.predicts_probabilities:
        names = (f"probability_{name}" for name in task.output_names)
        columns.update(zip(names, predictions.astype("float32").T, strict=True))
    return columns


def _compute_contribution_columns(
    model: TabularModel, x: Array, predictions: Array, thread_count: int
) -> Iterator[tuple[str, Array]]:
    """A row's columns sum to the output that its prediction reports, such as the predicted class's probability."""
    import numpy as np

    from flashmlp.explain import compute_contributions

    contributions = compute_contributions(model, x, thread_count)
    output_indices = model.task.select_decided_outputs(predictions)
    values = contributions.values[np.arange(len(x))[:, None], output_indices]
    yield from _split_by_target("baseline", model.task, contributions.baseline[output_indices])
    for index, column in enumerate(model.schema.inputs):
        if index in model.schema.feature_indices:
            yield from _split_by_target(f"contribution_{column.name}", model.task, values[:, :, index])


def _prepend_columns(table: Table, columns: OutputColumns) -> OutputColumns:
    for name in columns.keys() & table.names:
        raise FlashMLPError(f"Can't --keep {name!r}: the output has a column of that name. Rename it first.")
    return dict(zip(table.names, table.columns, strict=True)) | columns


def _escape_columns(columns: OutputColumns) -> OutputColumns:
    from flashmlp.tables import Column

    return {
        escape_control_characters(name): Column.from_cells(cells).map_strings(escape_control_characters)
        for name, cells in columns.items()
    }
