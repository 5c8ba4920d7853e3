"""Detect problems in a model's training. Each finding has its evidence, and the parameters to change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.explain.context import ExplanationContext, get_primary_member, get_primary_member_index
from flashmlp.explain.layer_statistics import (
    compute_activation_statistics,
    compute_gradient_norms,
    create_member_dataset,
)
from flashmlp.inference.summaries import compute_sketch
from flashmlp.model.architecture import INPUT_LAYER, OUTPUT_LAYER
from flashmlp.model.layers import Dense

type EstimatorParams = Mapping[str, Any]  # From `get_params`, so that the advice uses the estimator's own names.

DEFAULT_TABULAR_PARAMS: EstimatorParams = {"preset": None, "epochs": None, "dropout": None}
DEFAULT_LEARNING_RATE, HIGH_LEARNING_RATE = 1e-3, 0.03
MIN_MAGNITUDE, MAX_MAGNITUDE = 0.005, 30  # Inputs and targets outside this range count as unscaled.
MIN_ROW_COUNT = 30  # A fraction or a mean loss over fewer distinct rows is too noisy.


@dataclass(frozen=True)
class Finding:
    name: str
    evidence: str
    remedy: str
    change: dict[str, Any] = field(default_factory=dict)  # For `set_params`.

    @property
    def advice(self) -> str:
        settings = " and ".join(f"{name}={value!r}" for name, value in self.change.items())
        return f"{self.remedy}: try {settings}." if settings else f"{self.remedy}."

    def __str__(self) -> str:
        return f"{self.name.capitalize()}. {self.evidence} {self.advice}"


def diagnose_training(context: ExplanationContext, params: EstimatorParams = DEFAULT_TABULAR_PARAMS) -> list[Finding]:
    """Return the findings, with causes before their effects."""
    leak_findings = list(_check_leaks(context))
    if context.model.task.is_constant:
        return leak_findings
    activation_findings = list(_check_activations(context))
    return [
        *leak_findings,
        *_check_input_scale(context, params),
        *_check_target_scale(context, params),
        *_check_loss_history(context, params),
        *activation_findings,
        *_check_gradients(context, params, bool(activation_findings)),
    ]


def _find_param_name(params: EstimatorParams, *names: str) -> str:
    """Return the first of `names` that the estimator has, or ""."""
    return next((name for name in names if name in params), "")


def _is_tabular(params: EstimatorParams) -> bool:
    return "preset" in params


def _check_leaks(context: ExplanationContext) -> Iterator[Finding]:
    # The change replaces `drop`, so it must include the columns that were already dropped.
    dropped_names = [column.name for column in context.model.schema.inputs if column.description == "ignored: dropped"]
    remedy = "If it is not known at the time of prediction, leave it out"
    for name, message in context.model.record.leaks.items():
        yield Finding("leak", message, remedy, {"drop": [*dropped_names, name]})


def _check_input_scale(context: ExplanationContext, params: EstimatorParams) -> Iterator[Finding]:
    layers = context.model.ensemble.architecture.layers
    if _is_tabular(params) or not any(isinstance(layer, Dense) and INPUT_LAYER in layer.inputs for layer in layers):
        return
    column_rms = np.sqrt(np.square(context.sample_rows(1000).x, dtype=float).mean(axis=0))
    max_rms = column_rms.max()
    if max_rms > MAX_MAGNITUDE or 0 < max_rms < MIN_MAGNITUDE:
        name = context.model.schema.names[int(column_rms.argmax())]
        evidence = f"The largest column, {name!r}, has a typical size of {max_rms:.3g}; a network expects about 1."
        remedy = "Put StandardScaler before the model"
        if "layers" in params:
            remedy += ", or start its layers with RobustScale()"
        yield Finding("unscaled inputs", evidence, remedy)


def _check_target_scale(context: ExplanationContext, params: EstimatorParams) -> Iterator[Finding]:
    if _is_tabular(params) or not context.model.ensemble.architecture.loss.expects_standardized_targets:
        return
    context = context.sample_rows(1000)
    mean, std = context.y_true.mean(axis=0), context.y_true.std(axis=0)
    is_underfit = np.square(context.y_true - context.predictions).mean(axis=0) > std**2 / 2
    is_unscaled = (np.hypot(mean, std) > MAX_MAGNITUDE) | (std < MIN_MAGNITUDE)
    for index in np.flatnonzero(is_underfit & is_unscaled & (std > 0))[:1]:
        evidence = f"The target {context.model.task.names[index]!r} is fitted badly. It has a mean of "
        evidence += f"{mean[index]:.3g} and a standard deviation of {std[index]:.3g}; a network expects 0 and 1."
        yield Finding("unscaled targets", evidence, "Standardise y, or use TabularRegressor, which does")


def _check_activations(context: ExplanationContext) -> Iterator[Finding]:
    if compute_sketch(context.x)[-1] < MIN_ROW_COUNT or not (statistics := compute_activation_statistics(context)):
        return
    name, layer = max(statistics.items(), key=lambda item: item[1].dead_fraction)
    if layer.dead_fraction > 0.6:
        evidence = f"{layer.dead_fraction:.0%} of the units of {name} are off for every row, so they no longer learn."
        yield Finding("dead units", evidence, "Use units that always pass a gradient", {"activation": "leaky_relu"})
    name, layer = max(statistics.items(), key=lambda item: item[1].saturated_fraction)
    if layer.saturated_fraction > 0.7:
        evidence = f"{layer.saturated_fraction:.0%} of the {layer.activation_name} activations of {name} "
        evidence += "are on its flat ends."
        yield Finding("saturated units", evidence, "Use units without a ceiling", {"activation": "relu"})


def _check_gradients(
    context: ExplanationContext, params: EstimatorParams, has_inactive_units: bool
) -> Iterator[Finding]:
    norms = compute_gradient_norms(context)
    first_layer = next(iter(norms))
    # Dead or saturated units already explain a zero gradient.
    if not norms[OUTPUT_LAYER] or (has_inactive_units and not norms[first_layer]):
        return
    # With two dense layers, the ratio only measures the output layer's weights.
    if len(norms) <= 2:
        return
    ratio = norms[first_layer] / norms[OUTPUT_LAYER]
    evidence = f"The gradient that reaches {first_layer} is {ratio:.2g} times the size of that at the output."
    init_change = {"init": "he"} if "init" in params else {}
    if ratio < 1e-3:
        remedy = "Use fewer layers, or ones that keep its size"
        yield Finding("vanishing gradients", evidence, remedy, {"activation": "relu", **init_change})
    elif ratio > 1e3 * max(1, _compute_target_magnitude(context)):
        remedy = "Use fewer layers, or smaller first weights" if init_change else "Use fewer layers"
        yield Finding("exploding gradients", evidence, remedy, init_change)


def _compute_target_magnitude(context: ExplanationContext) -> float:
    return context.model.task.compute_target_magnitude(create_member_dataset(context.sample_rows(1000)).y)


def _compute_baseline_loss(context: ExplanationContext) -> float:
    """Return the primary member's loss for the best constant prediction, or 0 if its loss does not give one."""
    member = get_primary_member(context.model)
    loss = member.architecture.loss
    # A network with one output for two classes predicts the second.
    baseline = context.model.record.baseline_prediction[-member.architecture.output_count :]
    if (entropy := loss.compute_entropy(np.clip(baseline, 1e-9, 1 - 1e-9))) is not None:
        return max(entropy, 0.05)
    y = create_member_dataset(context.sample_rows(5000)).y
    logits = loss.compute_baseline_logits(y)
    if logits is None or not np.ptp(y, axis=0).any():
        return 0
    return float(member.compute_losses_from_logits(np.tile(logits, (len(y), 1)), y).mean())


class _LossHistory(NamedTuple):
    """The primary member's loss curves."""

    training_losses: Array
    validation_losses: Array
    epoch_count: float
    baseline_loss: float  # Every threshold is relative to it.


def _check_loss_history(context: ExplanationContext, params: EstimatorParams) -> Iterator[Finding]:
    """Yield at most one finding, since each problem also triggers the later checks."""
    curves = context.model.record.loss_curves[get_primary_member_index(context.model.ensemble)]
    if not curves["training"]:
        return
    training_losses = np.array(curves["training"])
    baseline_loss = _compute_baseline_loss(context) or abs(training_losses[0]) or 1.0
    history = _LossHistory(training_losses, np.array(curves["validation"]), curves["epoch"][-1], baseline_loss)
    if finding := (
        _check_learning_rate(context, history, params)
        or _check_overfitting(context, history, params)
        or _check_convergence(history, params)
    ):
        yield finding


def _check_learning_rate(context: ExplanationContext, history: _LossHistory, params: EstimatorParams) -> Finding | None:
    losses, _, epoch_count, baseline_loss = history
    rate_name = _find_param_name(params, "learning_rate_init", "learning_rate")
    if not rate_name or "lbfgs" in (params.get("solver"), params.get("optimizer")) or len(losses) < 7:
        return None
    rate, late_losses = params[rate_name], losses[(len(losses) - 1) // 2 :]
    # A network that predicts 0 starts near the baseline loss, plus the loss from the targets' mean.
    has_diverged = rate > HIGH_LEARNING_RATE and losses.max() > 4 * max(
        baseline_loss, _compute_target_magnitude(context) ** 2 / 2
    )
    if has_diverged or np.diff(late_losses).clip(0).mean() > 0.03 * baseline_loss:
        evidence = f"The loss reached {losses.max():.3g}, and late in training it moved between "
        evidence += f"{late_losses.min():.3g} and {late_losses.max():.3g}; guessing gives {baseline_loss:.3g}."
        lower_rate = float(f"{min(rate, HIGH_LEARNING_RATE) / 10:.1g}")
        return Finding("learning rate too high", evidence, "Take smaller steps", {rate_name: lower_rate})
    falls_linearly = late_losses[0] - losses[-1] > 0.6 * (losses[0] - late_losses[0]) > 0
    if falls_linearly and rate <= DEFAULT_LEARNING_RATE and losses[-1] > 0.7 * max(losses[0], baseline_loss):
        evidence = f"In {epoch_count:.0f} epochs the loss fell only from {losses[0]:.4g} to {losses[-1]:.4g}, "
        evidence += "at a constant rate."
        higher_rate = float(f"{max(10 * rate, DEFAULT_LEARNING_RATE):.1g}")
        return Finding("learning rate too low", evidence, "Take larger steps", {rate_name: higher_rate})
    return None


def _check_overfitting(context: ExplanationContext, history: _LossHistory, params: EstimatorParams) -> Finding | None:
    if _is_tabular(params):
        return _check_tabular_overfitting(history, params)
    training_losses, validation_losses, _, baseline_loss = history
    stops_early = params.get("early_stopping") or params.get("patience")
    # The epoch of the final weights, counted from the end.
    index = int(validation_losses.argmin()) - len(validation_losses) if stops_early and len(validation_losses) else -1
    training_loss = training_losses[index]
    if len(validation_losses):
        validation_loss = float(validation_losses[index])
    elif (
        context.seen_fraction or (dataset := create_member_dataset(context.sample_rows(5000))).row_count < MIN_ROW_COUNT
    ):
        return None
    else:
        member = get_primary_member(context.model)
        validation_loss = float(np.mean(member.compute_losses(dataset.x, dataset.y, context.thread_count)))
    if validation_loss - training_loss < 0.4 * baseline_loss or validation_loss < 2 * training_loss:
        return None
    evidence = f"The loss is {training_loss:.3g} on the training rows but {validation_loss:.3g} on others; "
    evidence += f"guessing gives {baseline_loss:.3g}."
    penalty_name = _find_param_name(params, "alpha", "l2")
    change: dict[str, Any] = {penalty_name: max(10 * params[penalty_name], {"alpha": 1.0, "l2": 0.01}[penalty_name])}
    if not stops_early:
        change |= {"early_stopping": True} if "early_stopping" in params else {"patience": 10}
    return Finding("overfitting", evidence, "Get more rows, or regularise the network", change)


def _check_tabular_overfitting(history: _LossHistory, params: EstimatorParams) -> Finding | None:
    """Each member keeps its best weights, so overfitting appears as a schedule that is far too long."""
    training_losses, validation_losses, _, baseline_loss = history
    early_loss = training_losses[len(training_losses) // 4]
    change = {name: None for name in ("epochs", "dropout", "hidden") if params.get(name) is not None}
    if not change or early_loss > 0.01 * baseline_loss or validation_losses.min() < 0.5 * baseline_loss:
        return None
    evidence = f"A quarter of the way in, the loss on the training rows was {early_loss:.2g}, but on others "
    evidence += f"it never fell below {validation_losses.min():.3g}; guessing gives {baseline_loss:.3g}."
    return Finding("overfitting", evidence, "Leave these to the preset", change)


def _check_convergence(history: _LossHistory, params: EstimatorParams) -> Finding | None:
    training_losses, validation_losses, epoch_count, baseline_loss = history
    limit_name = _find_param_name(params, "max_iter", "epochs")
    losses = validation_losses if len(validation_losses) else training_losses
    earlier_loss, final_loss = losses[(len(losses) - 1) * 3 // 4], losses[-1]
    is_falling = earlier_loss - final_loss > 0.02 * baseline_loss and 0.25 * baseline_loss < final_loss <= losses.min()
    # A schedule flattens the end of any curve, and two points show no trend.
    has_limit = params[limit_name] or params.get("time_limit")
    is_truncated = epoch_count < 2.5 and final_loss > 0.5 * baseline_loss and has_limit
    if not (is_falling or is_truncated):
        return None
    evidence = f"At epoch {epoch_count:.3g} the loss was {final_loss:.3g}, where guessing gives {baseline_loss:.3g}"
    evidence += f", and it had just fallen from {earlier_loss:.3g}." if is_falling else "."
    change: dict[str, Any] = {}
    # After a stopping rule or a timeout, more epochs would change nothing.
    if epoch_count < (params[limit_name] or np.inf) - 0.5:
        relaxed_rules = {"time_limit": None, "patience": 50, "n_iter_no_change": 50, "tol": 1e-6}
        change = {name: value for name, value in relaxed_rules.items() if params.get(name) not in (None, value)}
    change = change or {limit_name: max(50, round(5 * epoch_count))}
    return Finding("stopped too soon", evidence, "Train for longer", change)
