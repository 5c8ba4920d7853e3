"""Validate a tabular estimator's options, before any data is read, and pass them to `fit_table`."""

import math
import os
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from flashmlp.backends import get_backend
from flashmlp.backends.thread_count import get_thread_count
from flashmlp.cluster import connect_cluster
from flashmlp.errors import FlashMLPError, check_integer, check_number, look_up_option
from flashmlp.estimators.base import Estimator
from flashmlp.formulas.activations import unit
from flashmlp.formulas.losses import Loss, QuantileLoss, SquaredError, output
from flashmlp.tabular.columns import FitColumns, PreprocessingOptions, list_columns
from flashmlp.tabular.config import FitContext, TabularConfig
from flashmlp.tabular.fit import TabularFit, fit_table
from flashmlp.tabular.memory import resolve_memory_budget
from flashmlp.tabular.presets import PRESETS
from flashmlp.tabular.sources import check_read_options
from flashmlp.training.members.checkpoint import Checkpoint
from flashmlp.training.precision import PRECISIONS
from flashmlp.training.progress import ignore_progress


def run_fit(estimator: Estimator, X: Any, columns: FitColumns, task_name: str | None, start_time: float) -> TabularFit:
    """Fit with the options of `estimator`, without changing it."""
    config, options = _create_config(estimator), _create_preprocessing_options(estimator, task_name)
    context = _create_context(estimator, start_time)
    with connect_cluster(estimator.cluster, X) as cluster:
        return fit_table(X, columns, options, config, context._replace(cluster=cluster))


def _create_config(estimator: Estimator) -> TabularConfig:
    look_up_option("preset", estimator.preset, PRESETS)
    look_up_option("precision", estimator.precision, PRECISIONS)
    get_backend(estimator.device)
    hidden = estimator.hidden
    if hidden is not None:
        hidden = tuple(check_integer("A hidden width", width) for width in (hidden if np.ndim(hidden) else [hidden]))
        check_integer("The number of hidden layers", len(hidden))
    return TabularConfig(
        preset=estimator.preset,
        regression_loss=_create_regression_loss(
            getattr(estimator, "loss", SquaredError()), getattr(estimator, "quantile", None)
        ),
        hidden=hidden,
        activation=None if estimator.activation is None else unit(estimator.activation),
        dropout=None if estimator.dropout is None else check_number("dropout", estimator.dropout, 0, 1),
        epoch_count=None if estimator.epochs is None else check_integer("epochs", estimator.epochs),
        precision=estimator.precision,
        device=estimator.device,
    )


def _create_regression_loss(loss_option: Any, quantile: float | None) -> Loss:
    loss = output(loss_option)
    if quantile is not None:
        if not isinstance(loss, SquaredError | QuantileLoss):
            raise FlashMLPError(f"A quantile has a loss of its own; leave out the loss {loss.name}.")
        return QuantileLoss(quantile)
    if loss.predicts_probabilities:
        raise FlashMLPError(f"The loss {loss.name} is for classes, not for a regression.")
    return loss


def _create_preprocessing_options(estimator: Estimator, task_name: str | None) -> PreprocessingOptions:
    check_read_options(estimator.read_options)
    for name in "categorical", "drop":
        list_columns(name, getattr(estimator, name))
    class_weight = getattr(estimator, "class_weight", None)
    return PreprocessingOptions(task_name, estimator.categorical, estimator.drop, class_weight, estimator.read_options)


def _create_context(estimator: Estimator, start_time: float) -> FitContext:
    time_limit, progress, path = estimator.time_limit, estimator.progress, estimator.checkpoint
    deadline = (
        math.inf if time_limit is None else start_time + check_number("time_limit", time_limit, exclude_minimum=True)
    )
    if not (progress is None or callable(progress)):
        raise FlashMLPError(f"progress must be a function of the completed fraction, not {progress!r}.")
    if not isinstance(path, str | os.PathLike | None):
        raise FlashMLPError(f"checkpoint must be the path of a file, not {path!r}.")
    seed, memory_bytes = _draw_seed(estimator.random_state), resolve_memory_budget(estimator.memory)
    checkpoint = None if path is None else Checkpoint(path)
    if checkpoint and checkpoint.identity:  # A resumed fit keeps the defaults that it began with.
        seed = checkpoint.identity.seed if estimator.random_state is None else seed
        memory_bytes = checkpoint.identity.memory_bytes if estimator.memory is None else memory_bytes
    thread_count = get_thread_count(estimator.n_jobs)
    return FitContext(seed, thread_count, memory_bytes, deadline, None, checkpoint, progress or ignore_progress)


def _draw_seed(random_state: Any) -> int:
    if not isinstance(random_state, np.random.RandomState | None):
        random_state = np.random.RandomState(check_integer("random_state", random_state, 0) % 2**32)
    return int(check_random_state(random_state).randint(2**31))
