"""The targets of one call of an MLP's `fit`: their loss, their encoding and their default score."""

from functools import cache
from typing import Any, Protocol

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics import r2_score
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import unique_labels

from flashmlp.array_types import Array
from flashmlp.errors import MAX_CLASS_COUNT, FlashMLPError
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.mlp.options import has_sizes_as_loss
from flashmlp.formulas.losses import CustomBinaryLoss, Loss, QuantileLoss, output
from flashmlp.training.dataset import Dataset
from flashmlp.training.targets import check_class_count, combine_weights, encode_labels, validate_numeric_targets

_get_named_loss = cache(output)


class MlpTargets(Protocol):
    loss: Loss
    output_count: int

    def create_dataset(self, x: Any, y: Array, sample_weight: Any) -> Dataset: ...

    def get_strata(self, dataset: Dataset) -> Array | None:
        """Return each row's class, if it has exactly one."""

    def compute_default_score(self, outputs: Array, dataset: Dataset) -> float: ...


def validate_target_array(estimator: ArrayEstimator, y: Any, row_count: int) -> Array:
    if y is None:
        raise FlashMLPError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    if type(y) is not np.ndarray or y.dtype.kind not in "biuf" or y.ndim not in (1, 2):
        y = check_array(y.toarray() if issparse(y) else y, ensure_2d=False, dtype=None, input_name="y")
    if len(y) != row_count:
        raise FlashMLPError(f"X and y have inconsistent numbers of samples: {row_count} and {len(y)}.")
    targets: Array = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
    return targets


class NumericTargets:
    def __init__(self, estimator: ArrayEstimator, y: Any, is_resumed: bool) -> None:
        loss = "squared_error" if has_sizes_as_loss(estimator) else estimator.loss
        if loss == QuantileLoss.name:
            loss = QuantileLoss(estimator.quantile)
        self.loss = _get_named_loss(loss) if isinstance(loss, str) else output(loss)
        if self.loss.takes_class_indices:
            raise FlashMLPError(f"The loss {self.loss.name} is for classes; use MLPClassifier.")
        self.output_count: int = y.shape[1] if y.ndim == 2 else 1

    def create_dataset(self, x: Any, y: Array, sample_weight: Any) -> Dataset:
        y = validate_numeric_targets(y, self.loss)
        return Dataset(x, y, combine_weights(sample_weight, None, None, y))

    def get_strata(self, dataset: Dataset) -> None:
        return None

    def compute_default_score(self, outputs: Array, dataset: Dataset) -> float:
        return float(r2_score(dataset.y, outputs, sample_weight=dataset.sample_weight))


class ClassTargets:
    """Creating one sets the estimator's `classes_`, and the attributes that `predict` decodes its outputs by."""

    def __init__(
        self,
        estimator: ArrayEstimator,
        y: Any,
        is_resumed: bool,
        declared_classes: Any = None,
        is_partial: bool = False,
    ) -> None:
        previous_classes = getattr(estimator, "classes_", None) if is_resumed or is_partial else None
        if is_partial:
            classes = _check_declared_classes(declared_classes, previous_classes)
        else:
            classes = _find_classes(y.toarray() if issparse(y) else y, previous_classes)
        is_multilabel = y.ndim == 2
        if is_multilabel and y.shape[1] != len(classes):
            raise FlashMLPError(f"y has {y.shape[1]} labels, but the classes are {classes}.")
        is_multiclass = not is_multilabel and len(classes) > 2
        if estimator.loss == "log_loss":
            loss = _get_named_loss("softmax" if is_multiclass else "sigmoid")
        else:
            loss = output(estimator.loss)
            loss = CustomBinaryLoss(loss.formula) if loss.formula else loss
        if not loss.predicts_probabilities or (loss.takes_class_indices and is_multilabel):
            raise FlashMLPError(f"The loss {loss.name} does not suit these labels; use log_loss.")
        self._estimator, self.loss = estimator, loss
        self.output_count = len(classes) if is_multiclass or is_multilabel or loss.takes_class_indices else 1
        estimator.classes_, estimator._has_sparse_labels = np.asarray(classes), issparse(y)
        estimator._is_one_vs_rest = is_multiclass and not loss.takes_class_indices

    def create_dataset(self, x: Any, y: Array, sample_weight: Any) -> Dataset:
        estimator = self._estimator
        if y.ndim == 2:
            y = validate_numeric_targets(y, self.loss)
            return Dataset(x, y, combine_weights(sample_weight, estimator.class_weight, None, y))
        y = encode_labels(estimator.classes_, y)
        sample_weight = combine_weights(sample_weight, estimator.class_weight, estimator.classes_, y)
        if estimator._is_one_vs_rest:
            y = (y == np.arange(len(estimator.classes_))).astype(np.float32)
        return Dataset(x, y, sample_weight)

    def get_strata(self, dataset: Dataset) -> Array | None:
        y = dataset.y
        return y.argmax(axis=1) if self._estimator._is_one_vs_rest else y[:, 0] if y.shape[1] == 1 else None

    def compute_default_score(self, outputs: Array, dataset: Dataset) -> float:
        class_indices, decoded = self.get_strata(dataset), decode_outputs(self._estimator, outputs)
        is_correct = (decoded == dataset.y).all(axis=1) if class_indices is None else decoded == class_indices
        return dataset.compute_weighted_mean(is_correct)


def decode_outputs(classifier: ArrayEstimator, outputs: Array) -> Array:
    """Return a class index for each row, or a matrix of 0 and 1 for a multilabel target."""
    if classifier.out_activation_ == "softmax" or classifier._is_one_vs_rest:
        return outputs.argmax(axis=1)
    is_positive = outputs > 0.5
    return is_positive.ravel() if is_positive.shape[1] == 1 else is_positive.astype(int)


def _check_declared_classes(declared_classes: Any, previous_classes: Any) -> Any:
    if previous_classes is None:
        if declared_classes is None:
            raise FlashMLPError("classes must be passed on the first call to partial_fit.")
        return unique_labels(declared_classes)
    if not (
        declared_classes is None
        or np.array_equal(declared_classes, previous_classes)
        or np.array_equal(unique_labels(declared_classes), previous_classes)
    ):
        raise FlashMLPError(
            f"`classes={declared_classes}` is not the same as on last call to partial_fit: {previous_classes}."
        )
    return previous_classes


def _find_classes(y: Array, previous_classes: Any) -> Array:
    classes = _count_small_integers(y)
    if classes is None:
        check_class_count(classes := unique_labels(y))
    if previous_classes is not None and not np.array_equal(classes, previous_classes):
        raise FlashMLPError(
            "warm_start can only be used where `y` has the same classes as in the previous call to fit. "
            f"Previously got {previous_classes}, `y` has {classes}"
        )
    return np.asarray(classes)


def _count_small_integers(y: Array) -> Array | None:
    """Return the classes by counting, which is much faster than sorting; None if scikit-learn has to check them."""
    if not (y.ndim == 1 and y.dtype.kind in "biuf" and y.min() >= 0 and y.max() < MAX_CLASS_COUNT):
        return None
    integers = y.astype(np.intp, copy=False)
    classes = np.flatnonzero(np.bincount(integers))
    is_mostly_unique, has_fractions = 2 * len(classes) > len(y), y.dtype.kind == "f" and (integers != y).any()
    return None if is_mostly_unique or has_fractions else classes.astype(y.dtype)
