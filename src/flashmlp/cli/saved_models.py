"""flashmlp info and flashmlp export: the commands that need only a model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flashmlp.cli import options
from flashmlp.cli.output_checks import check_output_path
from flashmlp.cli.summaries import print_scores, print_table_summary, summarize_model
from flashmlp.cli.terminal import format_count, print_json, print_line


def describe_model(model_path: options.ModelPath, as_json: options.AsJson = False) -> None:
    """Describe a saved model."""
    from flashmlp.inference.model_file.tabular_models import load_fitted_model
    from flashmlp.inference.tabular_model import TabularModel

    estimator_name, model = load_fitted_model(model_path)
    if isinstance(model, TabularModel):
        architecture, summary = model.ensemble.architecture, summarize_model(model)
    else:
        architecture = model.architecture
        summary = {"inputs": architecture.input_count, "outputs": architecture.output_count}
        summary |= {"networks": 1, "parameters": architecture.parameter_count}
    if as_json:
        print_json({"kind": estimator_name, **summary, "layers": architecture.layer_widths})
        return
    size = f"{format_count(summary['networks'], 'network')} with {format_count(summary['parameters'], 'parameter')}"
    print_line(f"{estimator_name}: {size}{', of which this is the first' if summary['networks'] > 1 else ''}", "bold")
    for line in architecture.format_summary().splitlines():
        print_line(f"  {line}")
    if isinstance(model, TabularModel):
        print_line()
        print_table_summary(model, lists_every_column=True)
        print_line()
        print_scores(summary)


def export_saved_model(
    model_path: options.ModelPath,
    output_path: Annotated[str, Option("--output", "-o", metavar="FILE", help="The .onnx or .c file to write.")],
    as_json: options.AsJson = False,
) -> None:
    """Write a model as ONNX, or as C with its header."""
    from flashmlp.estimators.persistence import load

    estimator = load(model_path)
    check_output_path(output_path, model_path)
    if Path(output_path).suffix.lower() == ".c":
        check_output_path(str(Path(output_path).with_suffix(".h")), model_path)
    byte_counts = {str(path): byte_count for path, byte_count in estimator.export(output_path).items()}
    if as_json:
        print_json({"bytes": byte_counts})
        return
    for path, byte_count in byte_counts.items():
        print_line(f"Wrote {path}: {format_count(byte_count, 'byte')}")
