"""flashmlp evaluate and flashmlp report: the commands that need the target columns."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flashmlp.cli import options
from flashmlp.cli.batches import BatchEncoder
from flashmlp.cli.options import parse_column_names
from flashmlp.cli.output_checks import check_output_path
from flashmlp.cli.summaries import format_skipped_rows, print_scores
from flashmlp.cli.terminal import format_count, print_json, print_line, print_notice, show_progress
from flashmlp.errors import TableError

if TYPE_CHECKING:
    from flashmlp.inference.tabular_model import TabularModel
    from flashmlp.tables import Table
    from flashmlp.tables.name_lists import CommaSeparatedNames


def evaluate_model(
    model_path: options.ModelPath,
    data_path: options.DataPath,
    *,
    target_columns: options.TargetColumns = None,
    weight_column: options.WeightColumn = None,
    job_count: options.JobCount = None,
    read_flags: options.ReadFlags,
    as_json: options.AsJson = False,
) -> None:
    """Score a model on a table that has the target columns."""
    import numpy as np

    from flashmlp.inference.model_file.tabular_models import load_tabular_model
    from flashmlp.tables import read_weights

    model, target_names = load_tabular_model(model_path), parse_column_names(target_columns)
    task, encoder = model.task, BatchEncoder(model, job_count)
    read_options = read_flags.to_read_options(model.schema)
    model_metrics, baseline_metrics = (task.create_metric_accumulator(model.loss) for _ in range(2))
    skipped_count = unseen_count = 0
    with closing(encoder.read_batches(data_path, read_options, _list_verbatim_targets(model, target_names))) as batches:
        for table in batches:
            inputs, targets = _split_targets(model, table, target_names)
            y = task.encode(targets)
            has_target = task.has_target(y)
            skipped_count += int((~has_target).sum())
            if has_target.any():
                x, y = encoder.encode_batch(inputs if has_target.all() else inputs.take(has_target)), y[has_target]
                predictions = model.predict_encoded(x, encoder.thread_count)
                baseline_predictions = np.broadcast_to(model.record.baseline_prediction, predictions.shape)
                sample_weight = read_weights(table.select([weight_column]).take(has_target)) if weight_column else None
                model_metrics.add_batch(y, predictions, sample_weight)
                baseline_metrics.add_batch(y, baseline_predictions, sample_weight)
                unseen_count += int((~task.is_learnable(y)).sum())
    summary = encoder.create_summary() | {"rows_without_target": skipped_count, "rows_of_unseen_classes": unseen_count}
    summary |= {"scores": model_metrics.compute_scores(), "guessing": baseline_metrics.compute_scores()}
    if as_json:
        print_json(summary)
        return
    print_scores(summary, f"Scores on {format_count(encoder.row_count, 'row')}{format_skipped_rows(summary)}")
    if unseen_count:
        unseen_rows = format_count(unseen_count, "row")
        print_notice(f"Counted as wrong: {unseen_rows} of a class that training never saw.", "yellow")
    encoder.print_out_of_distribution_notice()


def write_model_report(
    model_path: options.ModelPath,
    data_path: options.DataPath,
    *,
    output_path: Annotated[str, Option("--output", "-o", metavar="FILE", help="The HTML file to write.")],
    target_columns: options.TargetColumns = None,
    job_count: options.JobCount = None,
    read_flags: options.ReadFlags,
) -> None:
    """Write an HTML report on a model's quality and what it learned."""
    from flashmlp.estimators.persistence import load
    from flashmlp.inference.model_file.tabular_models import load_tabular_model
    from flashmlp.tables import read_table

    model, target_names = load_tabular_model(model_path), parse_column_names(target_columns)
    check_output_path(output_path, data_path, model_path)
    read_options = read_flags.to_read_options(model.schema)
    with show_progress("Analyzing the model"):
        verbatim = [*_list_verbatim_targets(model, target_names), *model.schema.verbatim_column_names]
        table = read_table(data_path, read_options, verbatim=verbatim)
        estimator = load(model_path).set_params(read_options=read_options, n_jobs=job_count)
        estimator.report(output_path, *_split_targets(model, table, target_names))
    print_line(f"Wrote {output_path}")


def _list_verbatim_targets(model: TabularModel, target_names: CommaSeparatedNames) -> list[str]:
    return (list(target_names) or list(model.task.names)) if model.task.reads_targets_verbatim else []


def _split_targets(model: TabularModel, table: Table, target_names: CommaSeparatedNames) -> tuple[Table, Table]:
    """Return the inputs and the targets."""
    expected_names = model.task.names
    try:
        targets = table.select(target_names.resolve(table) or expected_names)
    except TableError as error:
        raise TableError(f"{error} Name the target columns with --target.") from None
    if len(targets.names) != len(expected_names):
        expected_columns = format_count(len(expected_names), "column")
        raise TableError(f"The model predicts {expected_columns}, but --target names {len(targets.names):,}.")
    is_positional = table.unnamed_column_count or model.schema.unnamed_column_count
    return table.drop(targets.names) if is_positional else table, targets
