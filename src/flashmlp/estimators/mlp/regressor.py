"""scikit-learn's MLPRegressor."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from flashmlp.array_types import Array
from flashmlp.estimators.arguments import Epoch, ScheduleLike
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.mlp.binding import convert_sklearn_mlp, get_network
from flashmlp.estimators.mlp.codec import MlpCodec
from flashmlp.estimators.mlp.fitting import fit_mlp
from flashmlp.estimators.mlp.options import hide_for_full_batch_solvers
from flashmlp.estimators.mlp.targets import NumericTargets
from flashmlp.formulas.activations import ActivationLike
from flashmlp.formulas.losses import LossLike
from flashmlp.public import mark_public
from flashmlp.tables.tasks import Decision, Identity


@mark_public
class MLPRegressor(RegressorMixin, ArrayEstimator):
    """A multi-layer perceptron for one or several numbers.

    The parameters up to `max_fun`, the methods and the fitted attributes are scikit-learn's.
    """

    _codec = MlpCodec()
    _get_network = get_network

    def __init__(
        self,
        loss: LossLike = "squared_error",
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
        quantile: float = 0.5,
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
        """Return a copy of a fitted scikit-learn MLPRegressor, without its optimizer's state."""
        return convert_sklearn_mlp(cls, fitted)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, ...] | None = None) -> Self:
        """Train for at most `max_iter` epochs. `validation` is as for `MLPClassifier.fit`."""
        fit_mlp(self, NumericTargets, X, y, sample_weight, validation)
        return self

    @hide_for_full_batch_solvers
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch."""
        fit_mlp(self, NumericTargets, X, y, sample_weight, is_partial=True)
        return self

    def predict(self, X: Any) -> Array:
        """Return the mean, or the median or quantile that the loss estimates."""
        outputs = self._compute_outputs(X)
        return outputs.ravel() if outputs.shape[1] == 1 else outputs

    def __sklearn_is_fitted__(self) -> bool:
        return "coefs_" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _get_decision(self) -> Decision:
        return Identity()
