"""Experiments from the textbook, each a short script on the public API.

A lesson is a module whose `run_experiment(figure)` prints, plots and returns its measurements.
"""

from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import Any

from flashmlp.errors import FlashMLPError, look_up_option
from flashmlp.files import PathLike, write_bytes

LESSONS = {
    "xor": "No linear model computes XOR; two ReLU units do, in a space that they learn",
    "features": "Generic, designed and learned features, compared on unseen data",
    "mean-median": "Squared error learns the conditional mean, absolute error the median",
    "saturation": "A confidently wrong output recovers quickly only under cross-entropy",
    "activations": "Each unit with its derivative; maxout as its pieces grow; tanh against sigmoid",
    "gradients": "Vanishing and exploding gradients, by unit and initialisation",
    "dead-units": "A high rate kills ReLUs; leaky and parametric ones recover",
    "approximation": "Width brings a network to a function and its derivative; depth against width",
    "backprop": "One step of standard back-propagation with every value, then training to the end",
    "dropout": "Overfitting, with and without dropout",
}
_RC_PARAMS: Any = {"font.size": 9, "axes.titlesize": 10, "axes.spines.top": False, "axes.spines.right": False}


def run_lesson(name: str, figure_path: PathLike) -> dict[str, Any]:
    """Print and return the lesson's measurements, and write its figure as PNG, SVG or PDF."""
    look_up_option("lesson", name, LESSONS)
    suffix = Path(figure_path).suffix.lower()
    if suffix not in (".png", ".svg", ".pdf"):
        raise FlashMLPError(f"Can't write a figure to {figure_path}: the suffix must be .png, .svg or .pdf.")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_RC_PARAMS):
        figure, buffer = Figure(figsize=(9, 3.2), dpi=100, layout="constrained"), BytesIO()
        measurements: dict[str, Any] = import_module(f"{__name__}.{name.replace('-', '_')}").run_experiment(figure)
        figure.savefig(buffer, format=suffix[1:])
    write_bytes(figure_path, buffer.getvalue())
    return measurements
