"""flashmlp demo and flashmlp lesson: the commands that need no input file."""

import shlex
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from flashmlp.cli.output_checks import check_output_path
from flashmlp.cli.terminal import print_line, print_rows
from flashmlp.errors import FlashMLPError

_DEMO_COMMANDS = (
    "train wines.csv --target cultivar -o wines.flashmlp",
    "evaluate wines.flashmlp new-wines.csv",
    "predict wines.flashmlp new-wines.csv --keep id -o predictions.csv",
)


def run_demo(
    context: Context,
    output_directory: Annotated[
        str | None, Option("--output", "-o", metavar="DIRECTORY", help="Keep the files here.")
    ] = None,
) -> None:
    """Train, evaluate and predict on a small table of wines."""
    group = context.find_root().command
    with ExitStack() as stack:
        directory = Path(output_directory or stack.enter_context(tempfile.TemporaryDirectory(prefix="flashmlp-")))
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise FlashMLPError(f"The directory {directory} is not empty. Name a new one with -o.")
        stack.enter_context(chdir(directory))
        _write_wine_tables()
        print_line(
            "Which of three cultivars is a wine from? The data are the UCI wine table, as scikit-learn bundles it."
        )
        for command_line in _DEMO_COMMANDS:
            print_line()
            print_line(f"$ flashmlp {command_line}", "cyan")
            with group.make_context("flashmlp", shlex.split(command_line)) as command_context:
                group.invoke(command_context)
        for line in Path("predictions.csv").read_text(encoding="utf-8").splitlines()[:4]:
            print_line(f"  {line}")
    print_line()
    print_line("Now try a table of your own: flashmlp train DATA --target COLUMN -o MODEL")


def show_lesson(
    name: Annotated[str | None, Argument(metavar="NAME", help="Omit it to list the lessons.")] = None,
    output_path: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The figure; by default NAME.png.")
    ] = None,
) -> None:
    """Run a textbook experiment, and plot it."""
    from flashmlp.lessons import LESSONS, run_lesson

    if name is None:
        print_line("Run one with: flashmlp lesson NAME")
        print_rows(list(LESSONS.items()))
        return
    figure_path = output_path or f"{name}.png"
    check_output_path(figure_path)
    run_lesson(name, figure_path)
    print_line(f"Wrote {figure_path}")


def _write_wine_tables() -> None:
    """Every fourth row goes to the test table."""
    import numpy as np
    from sklearn.datasets import load_wine

    from flashmlp.tables import write_table

    wines = load_wine()
    ids, cultivars = np.arange(1, len(wines.data) + 1), np.array(list("ABC"))[wines.target]
    columns = {"id": ids, **dict(zip(wines.feature_names, wines.data.T, strict=True)), "cultivar": cultivars}
    for path, row_mask in ("wines.csv", ids % 4 > 0), ("new-wines.csv", ids % 4 == 0):
        write_table([{name: cells[row_mask] for name, cells in columns.items()}], path)
