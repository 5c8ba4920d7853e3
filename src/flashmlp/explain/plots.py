"""The report's plots. Each draws on `ax`, or on new axes, and returns them.

`context` is the result of an estimator's `view(X, y)`, and `output` is the index of one of its targets.
"""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import PercentFormatter

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.explain.columns import Dependence
from flashmlp.explain.context import ExplanationContext, compute_hidden_features, get_output_names, get_primary_member
from flashmlp.explain.layer_statistics import compute_activation_statistics, compute_gradient_norms
from flashmlp.explain.linear_baseline import build_design_matrix
from flashmlp.explain.plot_style import (
    BLUE,
    GRAY,
    ORANGE,
    add_legend,
    format_label,
    prepare_axes,
    set_log_scale,
    set_row_labels,
)
from flashmlp.formulas.activations import unit
from flashmlp.inference.sampling import compute_strided_slice
from flashmlp.model.architecture import INPUT_LAYER, OUTPUT_LAYER
from flashmlp.model.layers import Dense

MAX_POINT_COUNT, MAX_BAR_COUNT, MAX_LINE_COUNT = 1000, 15, 5
MAX_CLASS_COUNT, MAX_UNIT_COUNT, MAX_LAYER_COUNT = 26, 10, 20


def _check_plot_supported(context: ExplanationContext, plot_name: str) -> None:
    task = context.model.task
    if plot_name not in task.plot_names:
        alternatives = " or ".join(task.plot_names)
        raise FlashMLPError(f"The {plot_name} plot is not for a model whose task is {task.name!r}; try {alternatives}.")


def learning_curves(context: ExplanationContext, ax: Axes | None = None) -> Axes:
    ax, member_curves = prepare_axes(ax, "Learning curves", "epoch", "loss"), context.model.record.loss_curves
    for split, color in ("training", BLUE), ("validation", ORANGE):
        for index, curves in enumerate(curves for curves in member_curves if curves[split]):
            stride = -(-len(curves[split]) // 500)
            epochs, losses = curves["epoch"][-len(curves[split]) :: stride], curves[split][::stride]
            style = "-" if len(losses) > 1 else "o"
            ax.plot(epochs, losses, style, c=color, lw=1.2, alpha=0.7, label=None if index else split)
    if ax.lines:
        add_legend(ax)
        if 0 < 5 * ax.dataLim.ymin < ax.dataLim.ymax:
            set_log_scale(ax, "y")
    return ax


def confusion(context: ExplanationContext, ax: Axes | None = None) -> Axes:
    """Plot the counts of the most frequent classes, shaded by their fraction of the true class."""
    _check_plot_supported(context, "confusion")
    names, y, predicted_indices = get_output_names(context.model), context.y_true, context.predictions.argmax(axis=1)
    class_counts = np.bincount(y[context.model.task.is_learnable(y)], minlength=len(names))
    class_indices = np.sort(np.argsort(-class_counts, kind="stable")[:MAX_CLASS_COUNT])
    counts = np.array([np.bincount(predicted_indices[y == index], minlength=len(names)) for index in class_indices])
    fractions, counts = (counts / counts.sum(axis=1, keepdims=True).clip(1))[:, class_indices], counts[:, class_indices]
    title = "Confusion" + f" ({MAX_CLASS_COUNT} commonest)" * (len(names) > MAX_CLASS_COUNT)
    ax, edges = prepare_axes(ax, title, "predicted", "true"), np.arange(len(counts) + 1) - 0.5
    ax.pcolormesh(edges, edges, fractions**0.5, cmap="Blues", vmin=0, vmax=1, rasterized=True)
    set_row_labels(ax, [names[index] for index in class_indices], 14)
    labels = [tick.get_text() for tick in ax.get_yticklabels()]
    rotation = 90 if max(map(len, labels)) * len(labels) > 28 else 0
    ax.set_xticks(range(len(labels)), labels, rotation=rotation, size=9 if len(labels) < 16 else 7.5)
    for (row, column), count in np.ndenumerate(counts if len(counts) <= 10 else []):
        color = "white" if fractions[row, column] > 0.35 else "black"
        ax.text(column, row, f"{count:,}", ha="center", va="center", color=color, size=min(10, 65 / len(counts)))
    return ax


def calibration(context: ExplanationContext, ax: Axes | None = None) -> Axes:
    """Plot the reliability of the second of two classes, the most probable of more, or all labels together."""
    _check_plot_supported(context, "calibration")
    probabilities, outcomes = context.model.task.select_calibration_pairs(context.y_true, context.predictions)
    bin_indices = np.minimum(probabilities * 10, 9).astype(int)
    counts, probability_sums, outcome_sums = (
        np.bincount(bin_indices, weights, 10) for weights in (None, probabilities, outcomes)
    )
    bin_mask = counts >= min(5, counts.max())
    points = probability_sums[bin_mask] / counts[bin_mask], outcome_sums[bin_mask] / counts[bin_mask]
    ax = prepare_axes(ax, "Calibration (larger dots hold more rows)", "stated probability", "how often it came true")
    ax.plot([0, 1], [0, 1], "--", c=GRAY, lw=1)
    ax.plot(*points, c=BLUE, lw=1)
    ax.scatter(*points, s=8 + 90 * np.sqrt(counts[bin_mask] / counts.max()), c=BLUE)
    return ax


def residuals(context: ExplanationContext, output: int = 0, ax: Axes | None = None) -> Axes:
    _check_plot_supported(context, "residuals")
    row_slice = compute_strided_slice(len(context.y_true), 2 * MAX_POINT_COUNT)
    predictions, y = context.predictions[row_slice, output], context.y_true[row_slice, output]
    title = f"Errors in {format_label(context.model.task.names[output])}"
    ax = prepare_axes(ax, title, "predicted", "true minus predicted")
    ax.scatter(predictions, y - predictions, s=7, c=BLUE, alpha=0.4, lw=0, rasterized=True)
    ax.axhline(0, ls="--", c=GRAY, lw=1)
    return ax


def coverage(context: ExplanationContext, output: int = 0, ax: Axes | None = None) -> Axes:
    _check_plot_supported(context, "coverage")
    model, y = context.model, context.y_true[:, output]
    max_coverage = 1 - 1 / (model.intervals.calibration_row_count + 1) if model.intervals else 1
    nominal_coverages = [level for level in (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99) if level <= max_coverage]
    empirical_coverages = []
    for level in nominal_coverages:
        low, high = model.predict_interval(context.x, context.predictions, level, context.thread_count)
        empirical_coverages.append(np.mean((low[:, output] <= y) & (y <= high[:, output])))
    title = f"Intervals for {format_label(model.task.names[output])}"
    ax = prepare_axes(ax, title, "coverage asked for", "rows covered")
    ax.plot([0.5, 1], [0.5, 1], "--", c=GRAY, lw=1)
    ax.plot(nominal_coverages, empirical_coverages, "o-", c=BLUE)
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return ax


def importance(importances: Mapping[str, float], ax: Axes | None = None) -> Axes:
    """Plot the result of an estimator's `importance`."""
    names = list(importances)[:MAX_BAR_COUNT]
    title = "Importance" + f" (top {MAX_BAR_COUNT})" * (len(importances) > MAX_BAR_COUNT)
    ax = prepare_axes(ax, title, "harm from shuffling")
    ax.barh(range(len(names)), [importances[name] for name in names], color=BLUE)
    set_row_labels(ax, names or [""])
    ax.locator_params("x", nbins=3)
    return ax


def dependence(partial_dependence: Dependence, ax: Axes | None = None) -> Axes:
    """Plot the result of an estimator's `partial_dependence`, for the outputs that vary most."""
    column_name, values, means, names = partial_dependence
    output_indices = np.sort(np.argsort(-np.ptp(means, axis=0))[:MAX_LINE_COUNT]) if len(values) else np.arange(0)
    if len(names) == 2 and np.allclose(means.sum(axis=1), 1):
        output_indices = output_indices[1:]
    axis_label = format_label(names[output_indices[0]], 20) if len(output_indices) == 1 else "prediction"
    axis_label = f"probability of {axis_label}" if len(output_indices) == 1 < len(names) else f"mean {axis_label}"
    if values.dtype == object:
        ax = prepare_axes(ax, format_label(column_name, 28), x_label=axis_label)
        for index in output_indices:
            ax.plot(means[:, index], range(len(values)), "o", ms=5, label=format_label(names[index], 12))
        set_row_labels(ax, list(values), 20)
        ax.grid(axis="y", lw=0.3)
        ax.locator_params("x", nbins=2)
    else:
        ax = prepare_axes(ax, format_label(column_name, 40), y_label=axis_label)
        for index in output_indices:
            ax.plot(values, means[:, index], ".-", ms=5, label=format_label(names[index], 12))
    if values.dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    if len(output_indices) > 1:
        add_legend(ax, loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
    return ax


def network(context: ExplanationContext, ax: Axes | None = None) -> Axes:
    """Draw the first units of each of the primary member's layers. Positive weights are blue, negative ones orange."""
    member = get_primary_member(context.model)
    architecture, ax = member.architecture, prepare_axes(ax, "The network")
    layers = {layer.name: layer for layer in _omit_middle_layers(list(architecture.layers))}
    y_positions = {name: index for index, name in enumerate([INPUT_LAYER, *layers])}
    unit_counts = {name: min(architecture.layer_widths[name], MAX_UNIT_COUNT) for name in y_positions}
    x_positions = {name: np.arange(count) - (count - 1) / 2 for name, count in unit_counts.items()}
    labels, half_width = [f"input ({architecture.input_count:,})"], MAX_UNIT_COUNT / 2
    for name, layer in layers.items():
        kind = unit(layer.activation).name if hasattr(layer, "activation") else type(layer).__name__
        kind = architecture.loss.name if name == OUTPUT_LAYER else kind
        prefix = "" if name.startswith(kind.lower()) else f"{name}: "
        labels.append(f"{prefix}{kind} ({architecture.layer_widths[name]:,})")
        for source in filter(y_positions.__contains__, layer.inputs):
            top, bottom = y_positions[source], y_positions[name]
            if bottom - top > 1:  # A skip connection.
                ax.hlines([top, bottom], [x_positions[source][-1], x_positions[name][-1]], half_width, GRAY, lw=1)
                endpoints = (half_width, top), (half_width, bottom)
                arc = FancyArrowPatch(
                    *endpoints, arrowstyle="-", connectionstyle="arc3,rad=-0.4", color=GRAY, shrinkA=0, shrinkB=0
                )
                ax.add_patch(arc)
            elif isinstance(layer, Dense):
                weights = member.parameters[f"{name}.weight"][: unit_counts[source], : unit_counts[name]].ravel()
                lines = [[(start, top), (end, bottom)] for start in x_positions[source] for end in x_positions[name]]
                widths = 1.2 * np.abs(weights) / (np.abs(weights).max() or 1)
                ax.add_collection(LineCollection(lines, colors=np.where(weights > 0, BLUE, ORANGE), linewidths=widths))
            else:
                ax.annotate("", (0, bottom - 0.2), (0, top + 0.2), arrowprops={"arrowstyle": "->", "color": GRAY})
    for name, y_position in y_positions.items():
        ax.scatter(x_positions[name], [y_position] * unit_counts[name], s=40, c="white", edgecolors="#333", zorder=3)
    set_row_labels(ax, labels, 30)
    ax.set(xlim=(-half_width, half_width + 2), xticks=[], frame_on=False)
    ax.tick_params(length=0)
    return ax


def _omit_middle_layers[T](layers: list[T]) -> list[T]:
    if len(layers) <= MAX_LAYER_COUNT:
        return layers
    return layers[: MAX_LAYER_COUNT // 2] + layers[-MAX_LAYER_COUNT // 2 :]


def activations(context: ExplanationContext, ax: Axes | None = None) -> Axes:
    ax, labels = prepare_axes(ax, "Activations", "median, quartiles, 5% and 95%"), []
    layers = _omit_middle_layers(list(compute_activation_statistics(context).items()))
    for index, (name, statistics) in enumerate(layers):
        ax.hlines([index] * 2, statistics.quantiles[:2], statistics.quantiles[:2:-1], BLUE, linewidths=[1, 7])
        ax.plot(statistics.quantiles[2], index, "o", c=ORANGE)
        fraction, state = max((statistics.dead_fraction, "dead"), (statistics.saturated_fraction, "saturated"))
        labels.append(f"{name}, {fraction:.0%} {state}" if fraction >= 0.005 else name)
    set_row_labels(ax, labels or ["no hidden units"])
    return ax


def gradients(context: ExplanationContext, ax: Axes | None = None) -> Axes:
    ax = prepare_axes(ax, "Gradients", "length for one row")
    norms_by_layer = dict(_omit_middle_layers(list(compute_gradient_norms(context).items())))
    norms = np.clip(list(norms_by_layer.values()), 1e-30, 1e30)
    ax.plot(norms, range(len(norms)), "o-", c=BLUE)
    ax.set_xlim(norms.min() / 5, norms.max() * 5)
    set_log_scale(ax, "x")
    set_row_labels(ax, list(norms_by_layer))
    return ax


def input_space(context: ExplanationContext, ax: Axes | None = None) -> Axes:
    context = context.sample_rows(MAX_POINT_COUNT)
    return _plot_projection(context, build_design_matrix(context), prepare_axes(ax, "The rows as they come in"))


def learned_space(context: ExplanationContext, ax: Axes | None = None) -> Axes:
    context = context.sample_rows(MAX_POINT_COUNT)
    features = compute_hidden_features(context.model, context.x)
    return _plot_projection(context, features, prepare_axes(ax, "The rows in the last hidden layer"))


def _compute_principal_components(features: Array) -> Array:
    """Return each row's first two principal components, with shape (rows, 2)."""
    features = features.clip(*np.quantile(features, [0.02, 0.98], axis=0))
    centered = features - features.mean(axis=0)
    basis = np.random.default_rng(0).normal(size=(len(features), 6))
    for _ in range(8):  # Power iteration, since a full SVD of wide rows takes seconds.
        basis = np.linalg.qr(centered @ (centered.T @ basis))[0]
    components = basis @ np.linalg.svd(basis.T @ centered, full_matrices=False)[0]
    return np.pad(components, ((0, 0), (0, 1)))[:, :2]  # One feature has only one component.


def _plot_projection(context: ExplanationContext, features: Array, ax: Axes) -> Axes:
    """Plot the first two principal components, colored by the first target."""
    task, (first, second) = context.model.task, _compute_principal_components(features).T
    y, labels = task.select_first_target(context.y_true)
    ax.set(xticks=[], yticks=[])
    if not labels:
        low, high = np.quantile(y, [0.02, 0.98])
        collection = ax.scatter(first, second, s=8, c=y, vmin=low, vmax=high, lw=0, rasterized=True)
        prepare_axes(ax.figure.colorbar(collection).ax, "", y_label=format_label(task.names[0]))
        return ax
    label_indices, counts = np.unique(y[task.is_learnable(context.y_true)], return_counts=True)
    frequent_indices = np.sort(label_indices[np.argsort(-counts, kind="stable")[:10]])
    if (is_other := ~np.isin(y, frequent_indices)).any():
        ax.scatter(first[is_other], second[is_other], s=8, c="#d5d8dc", lw=0, rasterized=True, label="others")
    for index in frequent_indices:
        row_mask, label = y == index, format_label(labels[index], 12)
        ax.scatter(first[row_mask], second[row_mask], s=8, alpha=0.8, lw=0, rasterized=True, label=label)
    add_legend(ax, loc="center left", bbox_to_anchor=(1, 0.5), handletextpad=0, markerscale=2)
    return ax
