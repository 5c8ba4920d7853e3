"""Statistics of the primary member's layers: their activations, and the gradient that reaches each."""

import math
from typing import NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import DivergenceError
from flashmlp.explain.context import ExplanationContext, get_primary_member
from flashmlp.formulas.activations import unit
from flashmlp.model.architecture import OUTPUT_LAYER
from flashmlp.model.layers import Activation, Dense
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.objective import Objective

ACTIVATION_ROW_COUNT, GRADIENT_ROW_COUNT = 1000, 16
_BOUNDED_ACTIVATION_RANGES = {"tanh": (-1, 1), "logistic": (0, 1), "sigmoid": (0, 1)}


class ActivationStatistics(NamedTuple):
    activation_name: str
    quantiles: Array  # 5%, 25%, 50%, 75% and 95%, over rows and units.
    dead_fraction: float  # Of the units: those that output 0 for every row.
    saturated_fraction: float  # Of a bounded activation's values: those within 1% of an end of its range.


def compute_activation_statistics(context: ExplanationContext) -> dict[str, ActivationStatistics]:
    """Return the statistics of each hidden layer that has an activation."""
    member = get_primary_member(context.model)
    activation_names = {
        layer.name: unit(layer.activation).name
        for layer in member.architecture.layers[:-1]
        if isinstance(layer, Dense | Activation)
    }
    if not activation_names:
        return {}
    x = context.sample_rows(ACTIVATION_ROW_COUNT).x
    layer_outputs = member.compute_layer_outputs(x, list(activation_names), context.thread_count)
    return {name: _summarize_activations(activation_names[name], values) for name, values in layer_outputs.items()}


def _summarize_activations(activation_name: str, values: Array) -> ActivationStatistics:
    dead_fraction = saturated_fraction = 0.0
    if activation_name in _BOUNDED_ACTIVATION_RANGES:
        low, high = _BOUNDED_ACTIVATION_RANGES[activation_name]
        saturated_fraction = float((np.minimum(values - low, high - values) < 0.01 * (high - low)).mean())
    else:
        max_magnitudes = np.abs(values).max(axis=0)
        dead_fraction = float((max_magnitudes <= 1e-6 * max_magnitudes.max()).mean())
    quantiles = np.quantile(values[:: max(1, values.size // 50_000)], [0.05, 0.25, 0.5, 0.75, 0.95])
    return ActivationStatistics(activation_name, quantiles, dead_fraction, saturated_fraction)


def create_member_dataset(context: ExplanationContext) -> Dataset:
    """Return the learnable rows, with the targets in the form that the primary member was trained on."""
    task, ensemble, y = context.model.task, context.model.ensemble, context.y_true
    is_learnable = task.is_learnable(y)
    scale = ensemble.factors.sum(axis=0)  # The members' weights sum to 1.
    targets = task.to_member_targets(y[is_learnable], ensemble.architecture.loss, ensemble.offset, scale)
    return Dataset(context.x[is_learnable], targets)


def compute_gradient_norms(context: ExplanationContext) -> dict[str, float]:
    """Return the mean norm of one row's gradient at each dense layer, before its activation.

    Rows are evaluated one at a time, because their gradients cancel at a minimum.
    """
    member, dataset = get_primary_member(context.model), create_member_dataset(context.sample_rows(GRADIENT_ROW_COUNT))
    norms = {layer.name: 0.0 for layer in member.architecture.layers if isinstance(layer, Dense)}
    if not dataset.row_count:
        return norms
    objective = Objective(member, OptimizerConfig(), dataset.take(np.array([0])), 1)
    for row_index in range(dataset.row_count):
        objective.set_dataset(dataset.take(np.array([row_index])), 1)
        try:
            gradient = objective.evaluate()[1]
        except DivergenceError:
            return dict.fromkeys(norms, math.inf) | {OUTPUT_LAYER: 1.0}
        for name in norms:
            norms[name] += math.hypot(*gradient[f"{name}.bias"][0]) / dataset.row_count
    return norms
