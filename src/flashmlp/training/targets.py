"""Validate arrays of targets and weights, and convert them to the form of a Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import MAX_CLASS_COUNT, FlashMLPError, check_limit
from flashmlp.formulas.losses import Loss


def check_class_count(classes: Array) -> None:
    check_limit("classes", len(classes), MAX_CLASS_COUNT, "Is the target an identifier, or a number to regress on?")


def encode_labels(classes: Array, labels: Array) -> Array:
    """Return each label's index in the sorted `classes`, as one float32 column."""
    are_indices = len(labels) > 500 and labels.dtype.kind in "iu" and np.array_equal(classes, np.arange(len(classes)))
    if are_indices and labels.min() >= 0 and labels.max() < len(classes):  # Skips the slow search.
        return labels.astype(np.float32)[:, None]
    try:
        indices = classes.searchsorted(labels)
    except TypeError as error:
        raise FlashMLPError(f"`y` has classes not in `self.classes_`, {classes}: {error}.") from error
    is_known = classes.take(indices, mode="clip") == labels
    if not is_known.all():
        unknown_labels = np.unique(labels[~is_known])
        raise FlashMLPError(f"`y` has classes not in `self.classes_`: {unknown_labels}, beside {classes}.")
    return indices.astype(np.float32)[:, None]


def validate_numeric_targets(y: Any, loss: Loss) -> Array:
    """Return `y` as a finite float matrix in the domain of `loss`."""
    try:
        values = np.asarray(y)
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
    except (TypeError, ValueError) as error:
        message = f"The loss {loss.name} needs numbers as targets ({error}); classes need softmax."
        raise FlashMLPError(message) from error
    if values.ndim not in (1, 2) or not values.size:
        raise FlashMLPError(f"y must have one or two dimensions and some values, but has shape {values.shape}.")
    if not np.isfinite(values).all():
        raise FlashMLPError("Input y contains NaN or infinity.")
    loss.check_targets(values)
    return values.reshape(len(values), -1)


def combine_weights(sample_weight: Any, class_weight: Any, classes: Array | None, y: Array) -> Array | None:
    """Return the product of both weights for each row, or None without either. `y` holds indices into `classes`."""
    if sample_weight is None and class_weight is None:
        return None
    weights = np.array(1.0 if sample_weight is None else sample_weight, np.float64)
    weights = np.full(len(y), weights) if weights.ndim == 0 else weights
    if weights.shape != (len(y),):
        raise FlashMLPError(f"sample_weight has shape {weights.shape}, expected {(len(y),)}.")
    if class_weight is not None:
        if classes is None or y.shape[1] > 1:
            raise FlashMLPError("class_weight needs one class for each row; use sample_weight.")
        indices = y[:, 0].astype(np.intp)
        weights *= _compute_class_weights(class_weight, classes, np.bincount(indices, weights, len(classes)))[indices]
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise FlashMLPError("Negative values, NaN and infinity are not allowed in sample_weight or class_weight.")
    if not weights.any():
        raise FlashMLPError("Sample weights must contain at least one non-zero number.")
    return weights


def _compute_class_weights(class_weight: Any, classes: Array, class_totals: Array) -> Array:
    if isinstance(class_weight, str) and class_weight == "balanced":
        mean_total = class_totals.sum() / np.count_nonzero(class_totals)
        weights: Array = mean_total / np.where(class_totals > 0, class_totals, 1)
        return weights
    if not isinstance(class_weight, Mapping):
        raise FlashMLPError(f"class_weight must be 'balanced' or a dict from class to weight, not {class_weight!r}.")
    labels = classes.tolist()
    unknown_labels = [label for label in class_weight if label not in labels]
    # A cross-validation fold may lack a class. That is an error only if another class has no weight.
    if unknown_labels and not all(label in class_weight for label in labels):
        raise FlashMLPError(f"class_weight names {unknown_labels[0]!r}, which is not among the classes {labels}.")
    return np.array([class_weight.get(label, 1.0) for label in labels], np.float64)
