"""The MLPs' training monitors: scikit-learn's attributes, messages, learning rate rules and stopping rule."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer

from flashmlp.array_types import Array
from flashmlp.estimators.arguments import Epoch, run_callback
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.mlp.targets import MlpTargets
from flashmlp.estimators.mlp.warm_start import WarmStartState
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.early_stopping import EarlyStopping

MIN_LEARNING_RATE, RATE_REDUCTION_FACTOR = 1e-6, 5


class ScoringData(NamedTuple):
    """A dataset with the X and y that it was created from, which a scorer needs."""

    dataset: Dataset
    X: Any
    y: Array


class IterationMonitor:
    """Counts iterations, prints them and runs the callback. A full-batch solver needs no more."""

    def __init__(self, estimator: ArrayEstimator) -> None:
        self._estimator, estimator.n_iter_ = estimator, 0

    def observe(self, loss: float, validation_loss: float | None = None) -> bool:
        estimator = self._estimator
        estimator.n_iter_, estimator.loss_ = estimator.n_iter_ + 1, loss
        if estimator.verbose:
            print(f"Iteration {estimator.n_iter_}, loss = {loss:.8f}")
        if not estimator.callback:
            return False
        return run_callback(estimator.callback, Epoch(estimator.n_iter_, loss, validation_loss, estimator))

    def finish(self) -> None:
        pass


class PlateauMonitor:
    """Stops, or reduces the learning rate, after `n_iter_no_change` epochs without an improvement of `tol`."""

    def __init__(
        self,
        estimator: ArrayEstimator,
        config: OptimizerConfig,
        targets: MlpTargets,
        validation: ScoringData | None,
        training_row_count: int,
        thread_count: int,
        is_partial: bool,
    ) -> None:
        self._estimator, self._config, self._targets, self._validation = estimator, config, targets, validation
        self._training_row_count, self._thread_count, self._is_partial = training_row_count, thread_count, is_partial
        self._state: WarmStartState = estimator._warm_start_state
        self._optimizer = self._state.optimizer
        self._iteration_monitor = IterationMonitor(estimator)
        self._early_stopping = EarlyStopping(self._optimizer.network.parameters)
        self._initialize_curves()
        self._update_learning_rate()

    def score_initial_weights(self) -> None:
        """Lets a warm start keep the weights that it started from, if no epoch improves on them."""
        if self._validation and self._estimator.early_stopping:
            self._early_stopping.update(-self._compute_score(self._validation))

    def observe(self, loss: float) -> bool:
        estimator, validation = self._estimator, self._validation
        estimator.t_ += self._training_row_count
        estimator.loss_curve_.append(loss)
        monitored_value, validation_loss = loss, None
        if validation:
            estimator.validation_curve_.append(validation_loss := self._compute_loss(validation.dataset))
        if validation and estimator.early_stopping:
            uses_loss = estimator.scoring == "loss"
            monitored_value = estimator.validation_curve_[-1] if uses_loss else -self._compute_score(validation)
            self._early_stopping.update(monitored_value)
            estimator.validation_scores_.append(-monitored_value)
            estimator.best_validation_score_ = -self._early_stopping.best_loss
        else:
            estimator.best_loss_ = min(estimator.best_loss_, loss)
        is_stopped = self._iteration_monitor.observe(loss, validation_loss)
        if estimator.callback:  # It may have set the rate.
            self._config = replace(self._config, learning_rate=estimator.learning_rate_init)
        if estimator.verbose and estimator.early_stopping:
            print(f"Validation score: {-monitored_value:f}")
        if self._has_converged(monitored_value) or is_stopped:
            return True
        self._update_learning_rate()
        return False

    def finish(self) -> None:
        self._early_stopping.restore_best_weights()

    def _has_converged(self, monitored_value: float) -> bool:
        """On a plateau, learning_rate="adaptive" reduces the rate instead, until it reaches its minimum."""
        estimator, state = self._estimator, self._state
        metric = estimator.early_stopping and str(getattr(estimator.scoring, "__name__", estimator.scoring))
        if state.update_plateau(monitored_value, estimator.tol, metric) <= estimator.n_iter_no_change:
            return False
        is_adaptive = estimator.solver == "sgd" and estimator.learning_rate == "adaptive"
        reduces_rate = is_adaptive and self._optimizer.config.learning_rate > MIN_LEARNING_RATE
        if estimator.verbose:
            action = "lowering the rate" if reduces_rate else "stopping"
            print(f"No gain of tol={estimator.tol:g} in {state.no_improvement_count} epochs: {action}.")
        if reduces_rate:
            state.reduce_rate(monitored_value)
        elif not self._is_partial:
            state.rate_reduction_count = 0  # A later warm start begins at the full rate.
        return not reduces_rate

    def _update_learning_rate(self) -> None:
        estimator, config = self._estimator, self._config
        if estimator.solver == "sgd" and estimator.learning_rate != "constant":
            if estimator.learning_rate == "invscaling":
                divisor = (estimator.t_ + 1) ** estimator.power_t
            else:
                divisor = RATE_REDUCTION_FACTOR**self._state.rate_reduction_count
            config = replace(config, learning_rate=config.learning_rate / divisor)
        self._optimizer.config = config

    def _initialize_curves(self) -> None:
        """An earlier fit may have used other options, or another solver."""
        estimator, attributes = self._estimator, self._estimator.__dict__
        attributes.setdefault("loss_curve_", [])
        estimator.validation_curve_ = [*(attributes.get("validation_curve_") or ())] if self._validation else None
        if estimator.early_stopping:
            estimator.best_loss_, estimator.validation_scores_ = None, [*(attributes.get("validation_scores_") or ())]
        else:
            estimator.validation_scores_ = estimator.best_validation_score_ = None
            if attributes.get("best_loss_") is None:
                estimator.best_loss_ = math.inf

    def _compute_loss(self, dataset: Dataset) -> float:
        row_losses = self._optimizer.network.compute_losses(dataset.x, dataset.y, self._thread_count)
        if not math.isfinite(loss := dataset.compute_weighted_mean(row_losses)):
            raise self._optimizer.create_divergence_error()
        return loss

    def _compute_score(self, validation: ScoringData) -> float:
        scoring, dataset = self._estimator.scoring, validation.dataset
        if scoring == "loss":
            return -self._compute_loss(dataset)
        if scoring is None:
            outputs = self._optimizer.network.predict(dataset.x, self._thread_count)
            with np.errstate(over="ignore"):
                return self._targets.compute_default_score(outputs, dataset)
        weights = {} if dataset.sample_weight is None else {"sample_weight": dataset.sample_weight}
        return float(get_scorer(scoring)(self._estimator, validation.X, validation.y, **weights))
