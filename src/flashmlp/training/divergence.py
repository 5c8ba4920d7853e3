"""Explain a loss that is no longer finite."""

from flashmlp.errors import DivergenceError
from flashmlp.model.architecture import Architecture
from flashmlp.training.dataset import Dataset

SAMPLE_ROW_COUNT = 1000
MAX_WELL_SCALED_VALUE = 50


def create_divergence_error(architecture: Architecture, dataset: Dataset, learning_rate: float) -> DivergenceError:
    matrices = {"inputs": dataset.x} | ({} if architecture.loss.takes_class_indices else {"targets": dataset.y})
    magnitudes = {name: float(abs(matrix[:SAMPLE_ROW_COUNT]).max()) for name, matrix in matrices.items()}
    causes = [
        f"the {name} reach {magnitude:.3g}: scale them"
        for name, magnitude in magnitudes.items()
        if magnitude > MAX_WELL_SCALED_VALUE
    ]
    functions = [architecture.loss, *(getattr(layer, "activation", None) for layer in architecture.layers)]
    if any(function and function.formula for function in functions):
        causes.append("your own formula is not defined everywhere, as log is not below 0: check it")
    causes.append(f"the learning rate of {learning_rate:g} may be too high: lower it")
    return DivergenceError(f"Training diverged: the loss is no longer finite. Likely, {'; or '.join(causes)}.")
