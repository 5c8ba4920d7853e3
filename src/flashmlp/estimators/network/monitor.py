"""Network's training monitor: the curves, the callback and `patience`."""

from dataclasses import replace

from flashmlp.errors import check_integer
from flashmlp.estimators.arguments import Epoch, run_callback
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.training.dataset import Dataset
from flashmlp.training.early_stopping import EarlyStopping
from flashmlp.training.optimizer import Optimizer


class NetworkMonitor:
    def __init__(
        self, estimator: ArrayEstimator, optimizer: Optimizer, validation: Dataset | None, thread_count: int
    ) -> None:
        self._estimator, self._optimizer = estimator, optimizer
        self._validation, self._thread_count = validation, thread_count
        self._patience = None if estimator.patience is None else check_integer("patience", estimator.patience)
        self._early_stopping = EarlyStopping(optimizer.network.parameters)

    @property
    def reads_weights(self) -> bool:
        """Whether the weights must be up to date at each call of `observe`."""
        return bool(self._validation or self._estimator.callback)

    def observe(self, loss: float) -> bool:
        estimator, optimizer = self._estimator, self._optimizer
        estimator.loss_curve_.append(loss)
        validation_loss = self._validate(self._validation) if self._validation else None
        if estimator.callback:
            if run_callback(estimator.callback, Epoch(len(estimator.loss_curve_), loss, validation_loss, estimator)):
                return True
            optimizer.config = replace(optimizer.config, learning_rate=estimator.learning_rate)
        return self._patience is not None and self._early_stopping.no_improvement_count >= self._patience

    def finish(self) -> None:
        self._early_stopping.restore_best_weights()

    def _validate(self, validation: Dataset) -> float:
        row_losses = self._optimizer.network.compute_losses(validation.x, validation.y, self._thread_count)
        loss = validation.compute_weighted_mean(row_losses)
        self._estimator.validation_curve_.append(loss)
        if self._patience is not None:
            self._early_stopping.update(loss)
        return loss
