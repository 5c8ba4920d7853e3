"""What the tabular estimators share."""

import copy
from pathlib import Path
from time import monotonic
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from flashmlp import explain
from flashmlp.array_types import Array
from flashmlp.backends.thread_count import get_prediction_thread_count
from flashmlp.cluster import map_partitions
from flashmlp.errors import TableError
from flashmlp.estimators.base import Estimator
from flashmlp.estimators.tabular.codec import TabularCodec
from flashmlp.estimators.tabular.fitting import run_fit
from flashmlp.export import export_model
from flashmlp.files import PathLike
from flashmlp.inference.tabular_model import TabularModel
from flashmlp.tables import Table
from flashmlp.tables.tasks import ArgMax
from flashmlp.tabular.columns import FitColumns, select_sample_weight, select_targets
from flashmlp.tabular.fit import TabularFit
from flashmlp.tabular.sources import read_inputs
from flashmlp.tabular.table_source import is_dask_collection


class TabularEstimator(Estimator):
    _task_name: ClassVar[str]
    _codec = TabularCodec()
    model_: TabularModel
    classes_: Array

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, time: Any = None) -> Self:
        """Train on X, which is a data frame, an array, a path or a Dask collection.

        Each other argument is its values, or the name of a column of X.
        Validation keeps the rows of each of `groups` in one fold, or splits by `time`.
        """
        columns = FitColumns(y, sample_weight, groups, time)
        self._set_fitted_attributes(run_fit(self, X, columns, self._task_name, monotonic()))
        return self

    def predict(self, X: Any) -> Array:
        """Return a label or a number for each row; with several targets, a column for each."""
        if is_dask_collection(X):
            return self._predict_partitions("predict", X)
        predictions, decision = self._compute_predictions(X), self.model_.task.decision
        # `classes_` has the dtype in which the labels were given.
        decoded = (ArgMax(self.classes_) if isinstance(decision, ArgMax) else decision).apply(predictions)
        return decoded[:, 0] if decoded.shape[1] == 1 else decoded

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy or R^2 on the rows that have a target. The arguments are as for `fit`."""
        table, task = self._read_table(X), self.model_.task
        y = task.encode(select_targets(table, y)[0])
        indices = np.flatnonzero(task.has_target(y))
        task.check_targets(y[indices])
        weights = select_sample_weight(table, sample_weight, indices)
        scores = task.compute_scores(y[indices], self._compute_predictions(table)[indices], self.model_.loss, weights)
        return scores[task.headline_metric]

    def unfamiliar(self, X: Any) -> Array:
        """Return, for each row, the name of the first column with a value unlike any in training, or ""."""
        table = self._read_table(X)
        return self.model_.schema.unfamiliar(table)

    def jacobian(self, X: Any) -> Array:
        """Return the derivative of each prediction or probability by each raw column: (rows, outputs, inputs)."""
        context = self.view(X)
        return explain.compute_jacobian(context.model, context.x, context.thread_count)

    def hidden_features(self, X: Any) -> Array:
        """Return the learned representation: the input of the output layer, in the member with the most weight."""
        context = self.view(X)
        return explain.compute_hidden_features(context.model, context.x, context.thread_count)

    def view(self, X: Any, y: Any = None) -> explain.ExplanationContext:
        table = self._read_table(X)
        targets = None if y is None else select_targets(table, y)[0]
        thread_count = get_prediction_thread_count(self.n_jobs, len(table))
        return explain.ExplanationContext.from_table(self.model_, table, targets, thread_count)

    def export(self, path: PathLike) -> dict[Path, int]:
        check_is_fitted(self)
        return export_model(self.model_, path)

    @property
    def oof_score_(self) -> float:
        """`score` on the training rows, each predicted by members that did not train on it."""
        check_is_fitted(self)
        return self.model_.record.scores[self.model_.task.headline_metric]

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.multi_output = True
        return tags

    def _set_fitted_attributes(self, fit: TabularFit) -> None:
        """The only step of `fit` that changes the estimator, so that a failure leaves an earlier fit intact."""
        schema, task = fit.model.schema, fit.model.task
        self.__dict__.pop("feature_names_in_", None)
        self.model_, self.n_features_in_ = fit.model, len(schema.inputs)
        if not schema.unnamed_column_count:
            self.feature_names_in_ = np.array(schema.names, object)
        if task.predicts_probabilities:
            self.classes_ = np.arange(len(task.output_names)) if fit.classes is None else fit.classes

    def _read_table(self, X: Any) -> Table:
        check_is_fitted(self)
        schema = self.model_.schema
        table = read_inputs(X, self.read_options, schema.verbatim_column_names)
        if table.unnamed_column_count not in (0, schema.unnamed_column_count, len(schema.inputs)):
            raise TableError(
                f"X has {table.unnamed_column_count} features, but {type(self).__name__} is expecting "
                f"{len(schema.inputs)} features as input."
            )
        return table

    def _compute_predictions(self, X: Any) -> Array:
        table = self._read_table(X)
        return self.model_.predict(table, get_prediction_thread_count(self.n_jobs, len(table)))

    def _predict_partitions(self, method_name: str, X: Any) -> Array:
        """Return a lazy collection of X's type."""
        check_is_fitted(self)
        task, is_decoded = self.model_.task, method_name == "predict"
        names = list(self.classes_ if task.classes and not is_decoded else task.names)
        dtype = self.classes_.dtype if is_decoded and task.predicts_probabilities else np.dtype(float)
        # Dask already has a thread for each core.
        predict = getattr(copy.copy(self).set_params(n_jobs=1, progress=None, cluster=None), method_name)
        collection: Array = map_partitions(predict, X, names, dtype, is_decoded and len(names) == 1)
        return collection
