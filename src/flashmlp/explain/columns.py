"""Global explanations: permutation importance and partial dependence."""

from numbers import Integral
from typing import NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.explain.context import (
    MULTIPLY_ADD_BUDGET,
    ExplanationContext,
    compute_error_metric,
    estimate_prediction_cost,
    get_output_names,
)
from flashmlp.tables import Table

_MAX_IMPORTANCE_ROW_COUNT, _MIN_IMPORTANCE_ROW_COUNT = 5000, 100
_MAX_DEPENDENCE_ROW_COUNT, _MIN_DEPENDENCE_ROW_COUNT = 500, 30
_MIN_PERMUTED_COLUMN_COUNT = 100
_GRID_POINT_COUNT = 20


class Dependence(NamedTuple):
    """The mean prediction when `column` is set to each of `values` in every row."""

    column: str
    values: Array  # Numbers in the column's units, datetime64, or levels.
    mean: Array  # (values, outputs)
    outputs: tuple[str, ...]


def compute_importance(context: ExplanationContext) -> dict[str, float]:
    """Return the increase in log-loss, or the decrease in R^2, when each column is permuted, largest first.

    One pass for each column takes time quadratic in the column count. So in a wide table, the columns that
    `select_influential_inputs` omits are permuted together, and each gets an equal part of the increase.
    """
    model, rng = context.model, np.random.default_rng(0)
    schema = model.schema
    max_column_count = max(
        _MIN_PERMUTED_COLUMN_COUNT,
        int(MULTIPLY_ADD_BUDGET / (_MIN_IMPORTANCE_ROW_COUNT * estimate_prediction_cost(model))),
    )
    selected_indices = select_influential_inputs(context, max_column_count)
    groups = [[index] for index in selected_indices] + [sorted(schema.feature_indices.keys() - selected_indices)]
    pass_count = len(selected_indices) / 2
    context = context.sample_rows(_MAX_IMPORTANCE_ROW_COUNT, pass_count, _MIN_IMPORTANCE_ROW_COUNT)
    repeat_count = int(np.clip(context.count_rows_within_budget(2000, pass_count) // len(context.x), 1, 10))
    x, y = np.concatenate([context.x] * repeat_count), np.concatenate([context.y_true] * repeat_count)
    baseline_error, increases = (
        compute_error_metric(model.compute_scores(y, context.predict(x))),
        np.zeros(len(schema.inputs)),
    )
    for group in filter(None, groups):
        feature_indices = [index for input_index in group for index in schema.feature_indices[input_index]]
        original_features = x[:, feature_indices]
        x[:, feature_indices] = rng.permutation(original_features)
        increases[group] = (compute_error_metric(model.compute_scores(y, context.predict(x))) - baseline_error) / len(
            group
        )
        x[:, feature_indices] = original_features
    return {schema.inputs[index].name: float(increases[index]) for index in np.argsort(-increases, kind="stable")}


def select_influential_inputs(context: ExplanationContext, count: int) -> list[int]:
    """Return the `count` inputs with the largest gradient times standard deviation, and all that have no gradient."""
    schema, ensemble, x = context.model.schema, context.model.ensemble, context.sample_rows(200).x
    feature_indices = schema.feature_indices
    if len(feature_indices) <= count:
        return list(feature_indices)
    grad_output = np.random.default_rng(0).normal(size=(len(x), len(ensemble.offset)))
    (gradients,) = ensemble.compute_vjps(x, [grad_output], context.thread_count)
    sensitivities = np.abs(gradients).mean(axis=0) * x.std(axis=0)
    embedded_inputs = sorted(set(schema.encoder.lookup_block.input_indices))
    numeric_inputs = sorted(
        feature_indices.keys() - embedded_inputs, key=lambda index: -sensitivities[feature_indices[index]].sum()
    )
    return [*numeric_inputs[:count], *embedded_inputs]


def compute_partial_dependence(context: ExplanationContext, column: str | int, curve_count: int = 1) -> Dependence:
    """Evaluate at quantiles of the rows, or at their most frequent levels. `curve_count` calls share one budget."""
    schema, names = context.model.schema, tuple(get_output_names(context.model))
    if not isinstance(column, str | Integral):
        raise FlashMLPError(f"column must be the name or position of one column, not {column!r}.")
    input_index = Table(schema.names, (), np.arange(0), origin="the model's inputs").get_column_index(column)
    spec, feature_indices = schema.inputs[input_index], schema.feature_indices.get(input_index)
    if feature_indices is None:
        raise FlashMLPError(f"The model does not use the column {spec.name!r} ({spec.description}).")
    grid, values = spec.select_dependence_grid(context.sample_rows(20_000, 0).x[:, feature_indices], _GRID_POINT_COUNT)
    x = context.sample_rows(_MAX_DEPENDENCE_ROW_COUNT, curve_count * len(grid), _MIN_DEPENDENCE_ROW_COUNT).x.copy()
    mean = np.empty((len(grid), len(names)))
    for point_index, features in enumerate(grid):
        x[:, feature_indices] = features
        mean[point_index] = context.predict(x).mean(axis=0)
    return Dependence(spec.name, values, mean, names)
