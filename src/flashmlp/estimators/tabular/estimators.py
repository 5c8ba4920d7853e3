"""The public classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sklearn.base import ClassifierMixin, RegressorMixin

from flashmlp.array_types import Array
from flashmlp.estimators.tabular.base import TabularEstimator
from flashmlp.estimators.tabular.fitting import run_fit
from flashmlp.files import PathLike
from flashmlp.formulas.activations import ActivationLike
from flashmlp.formulas.losses import LossLike
from flashmlp.public import mark_public
from flashmlp.tables import ReadOptions
from flashmlp.tables.tasks import Classification, Regression
from flashmlp.tabular.columns import FitColumns
from flashmlp.tabular.table_source import is_dask_collection


@mark_public
class TabularClassifier(ClassifierMixin, TabularEstimator):
    """Classifies the rows of a table as it is: text, missing values and dates included."""

    _task_name = Classification.name
    score = TabularEstimator.score  # The mixin's does not accept column names.

    def __init__(
        self,
        preset: str = "balanced",
        *,
        time_limit: float | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        hidden: Sequence[int] | None = None,
        activation: ActivationLike | None = None,
        dropout: float | None = None,
        epochs: int | None = None,
        categorical: Sequence[str | int] | None = None,
        drop: Sequence[str | int] | None = None,
        read_options: ReadOptions | None = None,
        progress: Callable[[float], None] | None = None,
        random_state: int | None = None,
        precision: str = "auto",
        device: str = "cpu",
        n_jobs: int | None = None,
        memory: str | int | None = None,
        checkpoint: PathLike | None = None,
        cluster: Any = None,
    ) -> None:
        self._store_arguments(locals())

    def predict_proba(self, X: Any) -> Array:
        """Return calibrated probabilities: a column for each of `classes_`, or for each label."""
        return self._predict_partitions("predict_proba", X) if is_dask_collection(X) else self._compute_predictions(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@mark_public
class TabularRegressor(RegressorMixin, TabularEstimator):
    """Predicts one or more numbers for the rows of a table as it is: text, missing values and dates included."""

    _task_name = Regression.name
    score = TabularEstimator.score

    def __init__(
        self,
        preset: str = "balanced",
        *,
        time_limit: float | None = None,
        loss: LossLike = "squared_error",
        quantile: float | None = None,
        hidden: Sequence[int] | None = None,
        activation: ActivationLike | None = None,
        dropout: float | None = None,
        epochs: int | None = None,
        categorical: Sequence[str | int] | None = None,
        drop: Sequence[str | int] | None = None,
        read_options: ReadOptions | None = None,
        progress: Callable[[float], None] | None = None,
        random_state: int | None = None,
        precision: str = "auto",
        device: str = "cpu",
        n_jobs: int | None = None,
        memory: str | int | None = None,
        checkpoint: PathLike | None = None,
        cluster: Any = None,
    ) -> None:
        self._store_arguments(locals())

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Return lower and upper bounds, shaped as `predict`'s result, that contain `coverage` of the targets."""
        context = self.view(X)
        lower, upper = context.model.predict_interval(context.x, context.predictions, coverage, context.thread_count)
        return (lower[:, 0], upper[:, 0]) if lower.shape[1] == 1 else (lower, upper)


def fit_tabular_estimator(
    X: Any, columns: FitColumns, task_name: str | None, arguments: Mapping[str, Any], start_time: float
) -> TabularEstimator:
    """Return a fitted classifier or regressor. If `task_name` is None, the fit chooses from the target.

    `start_time` is the value of time.monotonic from which `time_limit` counts.
    """
    fit = run_fit(TabularRegressor(**arguments), X, columns, task_name, start_time)
    estimator_class = TabularClassifier if fit.model.task.predicts_probabilities else TabularRegressor
    estimator = estimator_class(**{**arguments, "drop": fit.options.drop, "categorical": fit.options.categorical})
    estimator._set_fitted_attributes(fit)
    return estimator
