"""scikit-learn's MLPClassifier."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin

from flashmlp.array_types import Array
from flashmlp.backends.thread_count import get_thread_count
from flashmlp.errors import FlashMLPError
from flashmlp.estimators.arguments import Epoch, ScheduleLike
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.mlp.binding import convert_sklearn_mlp, get_network
from flashmlp.estimators.mlp.codec import MlpCodec
from flashmlp.estimators.mlp.fitting import fit_mlp
from flashmlp.estimators.mlp.options import hide_for_full_batch_solvers
from flashmlp.estimators.mlp.targets import ClassTargets, decode_outputs
from flashmlp.formulas.activations import ActivationLike
from flashmlp.formulas.losses import LossLike
from flashmlp.model.architecture import OUTPUT_LAYER
from flashmlp.public import mark_public
from flashmlp.tables.tasks import ArgMax, Decision, Threshold


@mark_public
class MLPClassifier(ClassifierMixin, ArrayEstimator):
    """A multi-layer perceptron for classes or for several binary labels.

    The parameters up to `max_fun`, the methods and the fitted attributes are scikit-learn's.
    """

    _codec = MlpCodec()
    _get_network = get_network
    _is_one_vs_rest = False  # Whether each of several classes has a binary output of its own.
    _has_sparse_labels = False

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: ActivationLike | Sequence[ActivationLike] = "relu",
        *,
        solver: str = "adam",
        alpha: float = 1e-4,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 1e-3,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        loss: LossLike = "log_loss",
        class_weight: Mapping[Any, float] | str | None = None,
        label_smoothing: float = 0.0,
        dropout: float | Sequence[float] = 0.0,
        input_dropout: float = 0.0,
        init: str | None = None,
        bias: float | None = None,
        schedule: ScheduleLike = "constant",
        l1: float = 0.0,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        scoring: str | Callable[..., float] | None = None,
        callback: Callable[[Epoch], bool | None] | None = None,
        precision: str = "auto",
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> None:
        self._store_arguments(locals())

    @classmethod
    def from_sklearn(cls, fitted: Any) -> Self:
        """Return a copy of a fitted scikit-learn MLPClassifier, without its optimizer's state."""
        return convert_sklearn_mlp(cls, fitted)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, ...] | None = None) -> Self:
        """Train for at most `max_iter` epochs.

        `validation` is (X, y) or (X, y, sample_weight). Its loss is recorded in `validation_curve_`, and
        `early_stopping` uses it instead of splitting X.
        """
        fit_mlp(self, ClassTargets, X, y, sample_weight, validation)
        return self

    @hide_for_full_batch_solvers
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one more epoch. The first call needs all the `classes`."""
        if self.class_weight == "balanced":
            raise FlashMLPError("partial_fit can't balance classes that it has not seen; give class_weight a dict.")
        has_positional_classes = classes is None and sample_weight is not None and self._are_classes(sample_weight, y)
        if has_positional_classes:
            classes, sample_weight = sample_weight, None
        fit_mlp(
            self, partial(ClassTargets, declared_classes=classes, is_partial=True), X, y, sample_weight, is_partial=True
        )
        self._warm_start_state.has_positional_classes |= has_positional_classes
        return self

    def _are_classes(self, third_argument: Any, y: Any) -> bool:
        """Programs for earlier scikit-learn releases pass the classes in the position of `sample_weight`."""
        if not hasattr(self, "classes_"):
            is_unique = np.ndim(third_argument) == 1 and len(set(third_argument)) == len(third_argument)
            return is_unique and bool(np.isin(y, third_argument).all())
        if np.shape(third_argument) != self.classes_.shape or set(third_argument) != set(self.classes_):
            return False
        state = self.__dict__.get("_warm_start_state")
        return len(third_argument) != np.shape(y)[0] or bool(state and state.has_positional_classes)

    def predict(self, X: Any) -> Array:
        """Return a label for each row, or a row of 0 and 1 for a multilabel target."""
        decoded = decode_outputs(self, self._compute_outputs(X))
        if decoded.ndim == 2:
            return csr_array(decoded) if self._has_sparse_labels else decoded
        labels: Array = np.asarray(self.classes_).take(decoded, mode="clip")
        return labels

    def predict_proba(self, X: Any) -> Array:
        """Return a column for each class, or for each label of a multilabel target."""
        outputs = self._compute_outputs(X)
        if self.out_activation_ == "softmax":
            return outputs
        if outputs.shape[1] > 1:
            if self.out_activation_ != "identity":
                limits = np.finfo(outputs.dtype)
                outputs.clip(limits.tiny, 1 - limits.epsneg, out=outputs)
            return outputs / outputs.sum(axis=1, keepdims=True) if self._is_one_vs_rest else outputs
        if len(getattr(self, "classes_", ())) == 1:
            return np.ones_like(outputs)
        if len(outputs) == 1:  # Several times as fast as np.hstack.
            return np.array([[1 - outputs.item(), outputs.item()]], outputs.dtype)
        return np.hstack([1 - outputs, outputs])

    def predict_log_proba(self, X: Any) -> Array:
        """Return finite logarithms, even where a probability underflows."""
        probabilities = self.predict_proba(X)
        min_probability = np.finfo(probabilities.dtype).tiny
        log_probabilities: Array = np.log(probabilities.clip(min_probability))
        compute_log = {"softmax": partial(log_softmax, axis=1), "logistic": log_expit}.get(self.out_activation_)
        if (probabilities > min_probability).all() or self._is_one_vs_rest or not compute_log:
            return log_probabilities
        x, thread_count = self._validate_inputs(X), get_thread_count(self.n_jobs)
        logits = self._get_network().compute_layer_outputs(x, [OUTPUT_LAYER], thread_count)[OUTPUT_LAYER]
        logits = np.hstack([-logits, logits]) if logits.shape[1] == 1 else logits
        return np.where(probabilities > min_probability, log_probabilities, compute_log(logits))

    def __sklearn_is_fitted__(self) -> bool:
        return "coefs_" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        return tags

    def _get_decision(self) -> Decision:
        output_count = self._get_network().architecture.output_count
        if output_count > 1 and self.out_activation_ != "softmax" and not self._is_one_vs_rest:
            return Threshold()
        return ArgMax(np.asarray(getattr(self, "classes_", range(max(2, output_count)))))
