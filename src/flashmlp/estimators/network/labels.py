"""Network's targets: find the classes, if they are labels, and create a dataset."""

from numbers import Number
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.formulas.losses import Loss
from flashmlp.training.dataset import Dataset
from flashmlp.training.targets import check_class_count, combine_weights, encode_labels, validate_numeric_targets


def get_labels(estimator: ArrayEstimator) -> Array:
    """Return `classes_`, or the indices of the classes if there is none, as after `build`."""
    return getattr(estimator, "classes_", np.arange(max(2, estimator._get_network().architecture.output_count)))


def convert_targets(y: Any, loss: Loss) -> Array:
    """Return `y` as an array, with one dimension if it is a single column of class labels."""
    if y is None:
        raise FlashMLPError("Network requires y to be passed, but the target y is None.")
    targets = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
    if targets.dtype == object and not all(isinstance(value, str) for value in targets.flat):
        if not all(isinstance(value, Number | np.bool_) for value in targets.flat):
            raise FlashMLPError("y has missing values, or mixes text and numbers; drop or correct those rows.")
        targets = np.array(targets.tolist())
    return targets[:, 0] if loss.takes_class_indices and targets.shape[1:] == (1,) else targets


def find_classes(y: Array, loss: Loss, output_count: int | None) -> Array | None:
    """Return the sorted classes, or None if `y` holds numbers. `output_count` is given if the network exists."""
    if loss.takes_class_indices:
        return _find_multiple_classes(y, loss, output_count)
    if not loss.predicts_labels or y.ndim != 1 or not y.size:
        return None
    classes = np.unique(y)
    if y.dtype.kind in "bfiu" and not (classes[0] < 0 or classes[-1] > 1):
        return np.array([0, 1], y.dtype) if np.isin(classes, (0, 1)).all() else None
    if len(classes) != 2:
        raise FlashMLPError(f"The loss {loss.name} needs two classes, but y has {len(classes)}; use softmax.")
    return classes


def _find_multiple_classes(y: Array, loss: Loss, output_count: int | None) -> Array:
    requirement = f"The loss {loss.name} needs one label for each row"
    if y.ndim != 1:
        raise FlashMLPError(
            f"{requirement}, but y has the shape {y.shape}. "
            "For one-hot rows pass y.argmax(axis=1); for several labels a row use the loss sigmoid."
        )
    if y.dtype.kind == "f" and (y != y.round()).any():
        raise FlashMLPError(f"{requirement}: text or an integer, not a continuous value.")
    check_class_count(classes := np.unique(y))
    if output_count is not None and output_count != len(classes):
        if set(classes.tolist()) <= set(range(output_count)):
            return np.arange(output_count)
        raise FlashMLPError(f"The network has {output_count} outputs, but y has {len(classes)} classes.")
    if len(classes) < 2:
        raise FlashMLPError(f"The loss {loss.name} needs two or more classes, but y has one class.")
    return classes


def create_dataset(estimator: ArrayEstimator, x: Any, y: Any, sample_weight: Any = None) -> Dataset:
    loss = estimator._get_network().architecture.loss
    classes = get_labels(estimator) if loss.takes_class_indices else getattr(estimator, "classes_", None)
    y = convert_targets(y, loss)
    y = validate_numeric_targets(y, loss) if classes is None else encode_labels(classes, y.ravel())
    if len(y) != x.shape[0]:
        raise FlashMLPError(f"X has {x.shape[0]} rows, but y has {len(y)}.")
    return Dataset(x, y, combine_weights(sample_weight, estimator.class_weight, classes, y))
