"""The Typer application and its commands."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

import flashmlp
from flashmlp.cli.demos import run_demo, show_lesson
from flashmlp.cli.evaluation import evaluate_model, write_model_report
from flashmlp.cli.options import expand_read_flags
from flashmlp.cli.prediction import write_predictions
from flashmlp.cli.saved_models import describe_model, export_saved_model
from flashmlp.cli.terminal import print_line
from flashmlp.cli.training import train_model

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "train": expand_read_flags(train_model),
    "predict": expand_read_flags(write_predictions),
    "evaluate": expand_read_flags(evaluate_model),
    "report": expand_read_flags(write_model_report),
    "info": describe_model,
    "export": export_saved_model,
    "lesson": show_lesson,
}

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
for name, command in COMMANDS.items():
    app.command(name)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_line(f"flashmlp {flashmlp.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train a neural network on a raw table, and use it. Start with 'flashmlp demo'."""


def run_command(arguments: list[str]) -> None:
    group = typer.main.get_command(app)
    with suppress(typer.Exit), group.make_context("flashmlp", arguments) as context:
        group.invoke(context)
