"""The public class. docs/network.md describes every option."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags
from sklearn.utils.metaestimators import available_if

from flashmlp.array_types import Array
from flashmlp.estimators.arguments import Epoch, ScheduleLike
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.network import fitting
from flashmlp.estimators.network.codec import NetworkCodec
from flashmlp.estimators.network.labels import get_labels
from flashmlp.formulas.activations import ActivationLike
from flashmlp.formulas.losses import LOSSES, Loss, LossLike, output
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.layers import Layer
from flashmlp.model.parameters import Parameters
from flashmlp.public import mark_public
from flashmlp.tables.tasks import ArgMax, Decision, Identity, Threshold
from flashmlp.training.optimizer import Optimizer


def _check_predicts_probabilities(estimator: Network) -> bool:
    if not output(estimator.loss).predicts_probabilities:
        raise AttributeError("This loss predicts numbers, not probabilities; use predict.")
    return True


@mark_public
class Network(ArrayEstimator):
    """A feedforward network: hidden `layers`, then an output layer that suits the `loss` and the targets.

    An integer among the layers is a Dense layer with `activation` and `dropout`. The objective is the
    mean loss + l1 * sum |w| + l2 / 2 * sum w^2. docs/network.md describes every option.
    """

    _codec = NetworkCodec()
    _optimizer: Optimizer  # Holds the network.
    _has_1d_target: bool
    _trained_weights_checksum: int | None  # A mismatch means that the user has edited the weights since.

    def __init__(
        self,
        layers: Sequence[int | Layer] = (100,),
        loss: LossLike = "squared_error",
        *,
        activation: ActivationLike | Sequence[ActivationLike] = "relu",
        dropout: float | Sequence[float] = 0.0,
        init: str = "glorot",
        bias: float | str = 0.0,
        optimizer: str = "adam",
        learning_rate: float = 1e-3,
        schedule: ScheduleLike = "constant",
        epochs: int = 100,
        batch_size: int | None = 32,
        shuffle: bool = True,
        momentum: float | None = None,
        beta_1: float = 0.9,
        beta_2: float | None = None,
        epsilon: float = 1e-8,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        label_smoothing: float = 0.0,
        dropout_schedule: ScheduleLike = "constant",
        decay_schedule: ScheduleLike = "constant",
        class_weight: Mapping[Any, float] | str | None = None,
        patience: int | None = None,
        validation_fraction: float = 0.1,
        callback: Callable[[Epoch], bool | None] | None = None,
        warm_start: bool = False,
        random_state: int | None = None,
        precision: str = "auto",
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> None:
        self._store_arguments(locals())

    def build(self, inputs: int, outputs: int = 1) -> Self:
        """Initialize the weights without data, to inspect or to set. The next `fit` starts from them."""
        fitting.build_network(self, inputs, outputs)
        return self

    @property
    def weights(self) -> Parameters:
        """Each parameter by name, such as "dense1.weight". Edits take effect at once, and `fit` starts from them."""
        return self._get_network().parameters

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> Self:
        """Set some or all parameters. The next `fit` starts from them."""
        self.weights.assign(weights)
        self._trained_weights_checksum = None
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, Any] | None = None) -> Self:
        """Train for `epochs`.

        With `patience`, stop once the validation loss has not decreased for that many epochs, and keep the best
        weights. The validation rows are then split from X, unless `validation` gives them.
        """
        fitting.fit_network(self, X, y, sample_weight, validation)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch, keeping the optimizer's state. Pass all `classes` if the first batch lacks some."""
        fitting.fit_one_epoch(self, X, y, classes, sample_weight)
        return self

    def predict(self, X: Any) -> Array:
        """Return labels for the losses softmax and sigmoid; otherwise the mean, median or quantile."""
        outputs, loss = self._compute_outputs(X), self._get_loss()
        if loss.takes_class_indices:
            return np.asarray(get_labels(self)[outputs.argmax(axis=1)])
        if loss.predicts_labels:
            outputs = get_labels(self)[Threshold().apply(outputs)]
        return outputs[:, 0] if self._has_1d_target else outputs

    @available_if(_check_predicts_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Return a column for each class, or for each label of a multilabel target."""
        outputs = self._compute_outputs(X)
        is_binary = self._has_1d_target and not self._get_loss().takes_class_indices
        return np.hstack([1 - outputs, outputs]) if is_binary else outputs

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy for labels, and R^2 for numbers."""
        compute_score = accuracy_score if self._get_loss().predicts_labels else r2_score
        return float(compute_score(y, self.predict(X), sample_weight=sample_weight))

    def objective(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean loss plus the penalties, without dropout."""
        return fitting.evaluate_objective(self, X, y, sample_weight)[0]

    def gradients(self, X: Any, y: Any, sample_weight: Any = None) -> dict[str, Array]:
        """Return the gradient of `objective` for every trained parameter, by name."""
        gradient = fitting.evaluate_objective(self, X, y, sample_weight)[1]
        parameters = self._get_network().architecture.parameters
        return {buffer.name: gradient[buffer.name].copy() for buffer, role in parameters if role != "fixed"}

    def __sklearn_is_fitted__(self) -> bool:
        return "_optimizer" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # Tags are read before the arguments are validated.
        name = getattr(self.loss, "name", self.loss)
        loss_class = LOSSES.get(name, Loss) if isinstance(name, str) else Loss
        tags.target_tags.required = tags.input_tags.sparse = True
        tags.target_tags.multi_output = not loss_class.takes_class_indices
        if loss_class.predicts_labels:
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags(multi_class=loss_class.takes_class_indices)
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def _get_network(self) -> FittedNetwork:
        if "_optimizer" not in self.__dict__:
            raise NotFittedError("This Network has no weights yet: call fit, or build(inputs, outputs).")
        return self._optimizer.network

    def _get_loss(self) -> Loss:
        return self._get_network().architecture.loss

    def _get_decision(self) -> Decision:
        loss = self._get_loss()
        if loss.takes_class_indices or (loss.predicts_labels and self._has_1d_target):
            return ArgMax(get_labels(self))
        return Threshold() if loss.predicts_labels else Identity()
