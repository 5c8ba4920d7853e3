"""Summaries of a model and its scores: as data, which --json prints, and as text."""

import shlex
from typing import TYPE_CHECKING, Any

from flashmlp.cli.terminal import format_count, format_list, print_line, print_rows

if TYPE_CHECKING:
    from flashmlp.inference.tabular_model import TabularModel

type Summary = dict[str, Any]

_METRIC_LABELS = {"rmse": "RMSE", "mae": "MAE", "r2": "R2"}
_PERCENTAGE_METRICS = ("accuracy", "label_accuracy", "share_below")
_MAX_UNGROUPED_COLUMN_COUNT = 50


def summarize_model(model: TabularModel) -> Summary:
    record = model.record
    return {
        "task": model.task.name,
        "target": model.task.names,
        "classes": model.task.classes,
        "loss": {"name": model.loss.name, **model.loss.settings},
        "columns": [
            {"name": column.name, "kind": column.kind, "description": column.description}
            for column in model.schema.inputs
        ],
        "rows": record.row_count,
        "rows_without_target": record.skipped,
        "leaks": record.leaks,
        "networks": len(model.ensemble.members),
        "parameters": sum(member.architecture.parameter_count for member in model.ensemble.members),
        "scores": record.scores,
        "guessing": record.guessing,
    }


def print_table_summary(model: TabularModel, lists_every_column: bool = False) -> None:
    """Print the columns, task, row count and leaks. By default a wide table's columns are grouped by description."""
    summary = summarize_model(model)
    print_line("Columns", "bold")
    rows = [(column["name"], column["description"]) for column in summary["columns"]]
    if len(rows) > _MAX_UNGROUPED_COLUMN_COUNT and not lists_every_column:
        names_by_description: dict[str, list[str]] = {}
        for name, description in rows:
            names_by_description.setdefault(description, []).append(name)
        rows = [(format_list(names, 3), description) for description, names in names_by_description.items()]
    print_rows(rows)
    print_line()
    print_line(f"Task: {_format_task(model)}", "bold")
    print_line(f"Rows: {summary['rows']:,}{format_skipped_rows(summary)}")
    leaks = summary["leaks"]
    for message in dict.fromkeys(leaks.values()):
        names = shlex.quote(",".join(name for name in leaks if leaks[name] == message))
        print_line(f"Possible leak: {message} If unknown when you predict, train with --drop {names}", "yellow")


def format_skipped_rows(summary: Summary) -> str:
    skipped_count = summary["rows_without_target"]
    return f", and {skipped_count:,} more with no target, left out" if skipped_count else ""


def _format_task(model: TabularModel) -> str:
    task, loss = model.task, model.loss
    return task.description_template.format(
        targets=format_list(list(map(repr, task.names))),
        classes=format_list(list(map(str, task.classes))),
        class_count=format_count(len(task.classes), "class"),
        loss=" ".join(map(str, [loss.name, *loss.settings.values()])),
    )


def print_scores(summary: Summary, title: str = "Scores on rows held out from training") -> None:
    print_line(title, "bold")
    rows = [("", "model", "guessing")]
    for metric, score in summary["scores"].items():
        label = _METRIC_LABELS.get(metric, metric.replace("_", " "))
        rows.append((label, _format_score(metric, score), _format_score(metric, summary["guessing"][metric])))
    print_rows(rows)


def _format_score(metric: str, score: float) -> str:
    if metric in _PERCENTAGE_METRICS:
        return f"{score:.2%}"
    if metric == "r2":
        return f"{score:z.4f}"
    return f"{score:,.0f}" if 1000 <= score < 1e12 else f"{score:.4g}"
