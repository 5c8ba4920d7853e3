"""Present a network on arrays in the form that `flashmlp.explain` takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import is_sparse
from flashmlp.errors import FlashMLPError
from flashmlp.explain import ExplanationContext
from flashmlp.explain.context import wrap_network
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.tabular_model import TrainingSummary
from flashmlp.model.architecture import Architecture
from flashmlp.tables.tasks import (
    UNSEEN_LABEL,
    ArgMax,
    Classification,
    Decision,
    MultilabelClassification,
    Regression,
    Task,
)
from flashmlp.training.targets import validate_numeric_targets


def create_array_context(
    network: FittedNetwork, decision: Decision, attributes: Mapping[str, Any], x: Any, y: Any, thread_count: int
) -> ExplanationContext:
    """`attributes` are the fitted estimator's."""
    architecture = network.architecture
    if y is not None:
        y = np.asarray(y.toarray() if is_sparse(y) else y)
        if y.shape[:1] != x.shape[:1]:
            raise FlashMLPError(f"X has {x.shape[0]:,} rows, but y has the shape {y.shape}.")
    task, y = _encode_labels(decision.labels, y) if isinstance(decision, ArgMax) else _encode_numbers(architecture, y)
    baseline = [] if y is None else task.compute_baseline(y[task.is_learnable(y)], None, architecture.loss).tolist()
    training_losses, validation_losses = (attributes.get(name) or [] for name in ("loss_curve_", "validation_curve_"))
    epochs = np.arange(1.0, len(training_losses) + 1).tolist()
    summary = TrainingSummary(
        row_count=0,
        skipped=0,
        baseline_prediction=baseline,
        scores={},
        guessing={},
        loss_curves=[{"epoch": epochs, "training": training_losses, "validation": validation_losses}],
        leaks={},
        sketch=attributes.get("_training_sketch", []),
    )
    names = attributes.get("feature_names_in_", [f"x{index}" for index in range(architecture.input_count)])
    return ExplanationContext(wrap_network(network, list(names), task, summary), x, y, thread_count)


def _encode_labels(classes: Array, y: Array | None) -> tuple[Task, Array | None]:
    task = Classification(("y",), tuple(classes.tolist()))
    if y is None:
        return task, None
    class_indices = {label: index for index, label in enumerate(task.classes)}
    indices = np.array([class_indices.get(label, UNSEEN_LABEL) for label in y.ravel().tolist()])
    if len(indices) != len(y) or indices.max() < 0:
        raise FlashMLPError(f"y must hold one of the model's classes, such as {task.classes[0]!r}, for each row.")
    return task, indices


def _encode_numbers(architecture: Architecture, y: Array | None) -> tuple[Task, Array | None]:
    output_count = architecture.output_count
    names = ("y",) if output_count == 1 else tuple(f"y{index + 1}" for index in range(output_count))
    if y is None:
        return Regression(names), None
    y = validate_numeric_targets(y, architecture.loss)
    if y.shape[1] != output_count:
        raise FlashMLPError(f"y has {y.shape[1]} columns, but the model predicts {output_count}.")
    is_multilabel = architecture.loss.predicts_probabilities and np.isin(y, (0, 1)).all()
    return (MultilabelClassification if is_multilabel else Regression)(names), y
