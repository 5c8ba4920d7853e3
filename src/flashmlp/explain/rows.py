"""Local explanations: contributions and the Jacobian. A row's result does not depend on the other rows."""

from itertools import batched
from typing import NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.explain.context import estimate_prediction_cost, get_output_names
from flashmlp.inference.tabular_model import TabularModel

_MAX_MULTIPLY_ADDS_PER_ROW = 1e8
_MAX_PERMUTATION_PAIR_COUNT = 8
_CHUNK_CELL_COUNT = 250_000


class Contributions(NamedTuple):
    """prediction = baseline + values.sum(axis=2), with a column of the prediction for each target or class."""

    values: Array  # (rows, outputs, inputs)
    baseline: Array  # (outputs,): the prediction for the background row
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def compute_contributions(model: TabularModel, x: Array, thread_count: int = 1) -> Contributions:
    """Estimate the Shapley values of the encoded rows `x` against the model's background row.

    The inputs of the background row are replaced one at a time, in random orders, and each is attributed the change in
    the prediction. Each order is also reversed (antithetic sampling), which is exact for pairwise interactions.
    """
    feature_indices, background = model.schema.feature_indices, np.array([model.record.background_row], x.dtype)
    baseline, rng = model.predict_encoded(background)[0], np.random.default_rng(0)
    pair_cost = 2 * max(len(feature_indices), 1) * estimate_prediction_cost(model)
    pair_count = int(np.clip(_MAX_MULTIPLY_ADDS_PER_ROW / pair_cost, 1, _MAX_PERMUTATION_PAIR_COUNT))
    permutations = [rng.permutation(list(feature_indices)).tolist() for _ in range(pair_count)]
    orders = [permutation[::direction] for permutation in permutations for direction in (1, -1)]
    values = np.zeros((len(x), len(baseline), len(model.schema.inputs)))
    chunk_size = max(64, _CHUNK_CELL_COUNT // x.shape[1])
    for start in range(0, len(x), chunk_size):
        chunk, chunk_values = x[start : start + chunk_size], values[start : start + chunk_size]
        differing_rows = {
            input_index: np.flatnonzero((chunk[:, indices] != background[:, indices]).any(axis=1))
            for input_index, indices in feature_indices.items()
        }
        for order in orders:
            mixed_rows, previous = np.repeat(background, len(chunk), axis=0), np.tile(baseline, (len(chunk), 1))
            differing_inputs = [input_index for input_index in order if len(differing_rows[input_index])]
            # With few rows, one call predicts several replacements, which amortizes reading the weights.
            for input_indices in batched(differing_inputs, chunk_size // len(chunk), strict=False):
                snapshots = []
                for input_index in input_indices:
                    mixed_rows[:, feature_indices[input_index]] = chunk[:, feature_indices[input_index]]
                    snapshots.append(mixed_rows[differing_rows[input_index]])
                predictions = model.predict_encoded(np.concatenate(snapshots), thread_count)
                for input_index in input_indices:
                    row_indices = differing_rows[input_index]
                    current, predictions = predictions[: len(row_indices)], predictions[len(row_indices) :]
                    chunk_values[row_indices, :, input_index] += (current - previous[row_indices]) / len(orders)
                    previous[row_indices] = current
    return Contributions(values, baseline, model.schema.names, tuple(get_output_names(model)))


def compute_jacobian(model: TabularModel, x: Array, thread_count: int = 1) -> Array:
    """Return derivatives of shape (rows, outputs, inputs), by one unit of a number or one second of a date.

    They are 0 for categories, ignored columns and missing values.
    """
    schema, class_count, output_count = model.schema, len(model.task.classes), len(model.ensemble.offset)
    jacobian = np.zeros((len(x), max(class_count, output_count), len(schema.inputs)))
    if model.task.is_constant:
        return jacobian
    vjps = model.ensemble.compute_vjps(x, np.eye(output_count), thread_count)
    for output_index, gradients in enumerate(vjps, start=-output_count):
        for input_index, indices in schema.feature_indices.items():
            derivative = schema.inputs[input_index].compute_derivative(x[:, indices], gradients[:, indices])
            jacobian[:, output_index, input_index] = derivative
    if class_count > output_count:  # The one output is the probability of the second class.
        jacobian[:, 0] = -jacobian[:, 1]
    return jacobian
