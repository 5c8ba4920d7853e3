"""flashmlp train"""

import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from flashmlp.cli import options
from flashmlp.cli.options import omit_none_values, parse_column_names
from flashmlp.cli.output_checks import check_output_path
from flashmlp.cli.summaries import print_scores, print_table_summary, summarize_model
from flashmlp.cli.terminal import format_count, print_json, print_line, show_progress
from flashmlp.errors import FlashMLPError


def train_model(
    data_path: options.DataPath,
    *,
    target_columns: Annotated[list[str], Option("--target", "-t", metavar="COLUMNS", help="The columns to predict.")],
    output_path: Annotated[str, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    task_name: Annotated[
        Literal["classify", "regress"] | None, Option("--task", help="By default, inferred from the target.")
    ] = None,
    drop: Annotated[list[str] | None, Option(metavar="COLUMNS", help="Columns to ignore.")] = None,
    categorical: Annotated[list[str] | None, Option(metavar="COLUMNS", help="Numbers to read as categories.")] = None,
    weight_column: options.WeightColumn = None,
    group_column: Annotated[
        str | None, Option("--group", metavar="COLUMN", help="Validate on groups that were not trained on.")
    ] = None,
    time_column: Annotated[str | None, Option("--time", metavar="COLUMN", help="Score on the latest rows.")] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="fast, balanced or best.")] = None,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="For reading and training together.")] = None,
    hidden: Annotated[str | None, Option(metavar="WIDTHS", help="Of the hidden layers, such as 256,128.")] = None,
    activation: Annotated[str | None, Option(metavar="NAME", help="Such as relu, silu or tanh.")] = None,
    loss: Annotated[str | None, Option(metavar="NAME", help="Of a regression: absolute_error, poisson...")] = None,
    quantile: Annotated[float | None, Option(metavar="FRACTION", help="Predict this quantile, such as 0.9.")] = None,
    dropout: Annotated[float | None, Option(metavar="FRACTION", help="The dropout rate of hidden units.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="The number of epochs.")] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed gives the same model.")] = 0,
    job_count: options.JobCount = None,
    device: Annotated[str | None, Option(metavar="NAME", help="The training device; by default cpu.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Such as 1GB; a larger table is streamed.")] = None,
    checkpoint: Annotated[str | None, Option(metavar="FILE", help="Save progress here, and resume from it.")] = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Of a Dask scheduler to train on.")] = None,
    read_flags: options.ReadFlags,
    as_json: options.AsJson = False,
) -> None:
    """Train a model on a table, and score it on held-out rows.

    For several COLUMNS, repeat the option or separate them with commas.
    """
    start_time = time.monotonic()
    check_output_path(output_path, data_path)
    if checkpoint is not None and Path(checkpoint).resolve() == Path(output_path).resolve():
        raise FlashMLPError("The model would overwrite the checkpoint. Give --checkpoint a path of its own.")
    regression_arguments = omit_none_values(loss=loss, quantile=quantile)
    if regression_arguments:
        if task_name == "classify":
            flag = f"--{next(iter(regression_arguments))}"
            raise FlashMLPError(f"{flag} is for regression. Omit it, or pass --task regress.")
        task_name = "regress"
    arguments = regression_arguments | omit_none_values(
        preset=preset,
        hidden=_parse_widths(hidden),
        activation=activation,
        dropout=dropout,
        epochs=epochs,
        time_limit=time_limit,
        random_state=seed,
        n_jobs=job_count,
        device=device,
        memory=memory,
        checkpoint=checkpoint,
        cluster=cluster,
        read_options=read_flags.to_read_options(),
        drop=parse_column_names(drop),
        categorical=parse_column_names(categorical),
    )

    with show_progress("Training") as report_progress:
        from flashmlp.estimators.tabular import fit_tabular_estimator
        from flashmlp.tabular.columns import FitColumns

        columns = FitColumns(parse_column_names(target_columns), weight_column, group_column, time_column)
        arguments["progress"] = report_progress
        estimator = fit_tabular_estimator(data_path, columns, task_name, arguments, start_time)
    estimator.save(output_path)

    model, seconds = estimator.model_, round(time.monotonic() - start_time, 2)
    summary = summarize_model(model)
    summary.update(model=output_path, seconds=seconds)
    if as_json:
        print_json(summary)
        return
    print_table_summary(model)
    if task_name is None and model.task.is_plausibly_regression:
        print_line("If these classes are quantities, train with --task regress.")
    print_line()
    print_line(f"Trained {format_count(summary['networks'], 'network')} in {seconds:.1f} s, and saved {output_path}")
    print_scores(summary)


def _parse_widths(text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(map(int, text.split(",")))
    except ValueError:
        raise FlashMLPError(f"--hidden takes comma-separated integers, such as 256,128, not {text!r}.") from None
