"""Fit a Network: initialize or resume its weights, then run the training loop."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import is_all_finite
from flashmlp.backends.thread_count import get_thread_count
from flashmlp.errors import FlashMLPError, check_integer, check_number
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.base import restore_attributes_on_error
from flashmlp.estimators.network.labels import convert_targets, create_dataset, find_classes
from flashmlp.estimators.network.monitor import NetworkMonitor
from flashmlp.estimators.network.options import build_architecture, create_optimizer_config
from flashmlp.formulas.losses import output
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.architecture import Architecture
from flashmlp.model.parameters import Parameters
from flashmlp.training.dataset import Dataset
from flashmlp.training.epochs import create_epoch_solver, create_row_order
from flashmlp.training.initialization import initialize_network
from flashmlp.training.loop import train
from flashmlp.training.objective import ConvergenceCriteria, Objective
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.precision import compute_low_precision_threshold, select_dtype
from flashmlp.training.solvers import create_full_batch_solver, is_full_batch_solver
from flashmlp.training.splitting import split_validation


def build_network(estimator: ArrayEstimator, input_count: int, output_count: int) -> None:
    min_output_count = 2 if output(estimator.loss).takes_class_indices else 1
    check_integer("outputs, one for each class or target,", output_count, min_output_count)
    with restore_attributes_on_error(estimator):
        for name in "feature_names_in_", "classes_", "_training_sketch":
            estimator.__dict__.pop(name, None)
        _initialize(estimator, build_architecture(estimator, input_count, output_count), None)
        estimator.n_features_in_, estimator._has_1d_target = input_count, output_count == 1
        estimator._trained_weights_checksum = None


def fit_network(estimator: ArrayEstimator, X: Any, y: Any, sample_weight: Any, validation: Any) -> None:
    epoch_count = check_integer("epochs", estimator.epochs)
    if validation is not None and not (isinstance(validation, tuple | list) and len(validation) == 2):
        raise FlashMLPError("validation must be a pair: (X, y).")
    is_resumed = estimator.__sklearn_is_fitted__() and (
        estimator.warm_start or estimator._trained_weights_checksum != _compute_checksum(estimator)
    )
    with _roll_back_on_error(estimator, is_resumed):
        dataset, validation_set = _prepare_fit(estimator, X, y, sample_weight, is_resumed), None
        training_indices = np.arange(dataset.row_count, dtype=np.int32)
        if validation is not None:
            validation_x = estimator._validate_training_inputs(validation[0], reset=False)
            validation_set = create_dataset(estimator, validation_x, validation[1])
        elif estimator.patience is not None:
            training_indices, validation_set = _split_validation(estimator, dataset)
        estimator._optimizer.total_weight = estimator._optimizer.total_row_count = 0
        _run_solver(estimator, dataset, training_indices, validation_set, epoch_count)


def fit_one_epoch(estimator: ArrayEstimator, X: Any, y: Any, classes: Any, sample_weight: Any) -> None:
    if create_optimizer_config(estimator, 1).has_schedule:
        raise FlashMLPError("partial_fit can't follow a schedule; set learning_rate between its calls.")
    is_resumed = estimator.__sklearn_is_fitted__()
    with _roll_back_on_error(estimator, is_resumed):
        dataset = _prepare_fit(estimator, X, y, sample_weight, is_resumed, classes)
        _run_solver(estimator, dataset, np.arange(dataset.row_count, dtype=np.int32), None, 1)


def evaluate_objective(estimator: ArrayEstimator, X: Any, y: Any, sample_weight: Any) -> tuple[float, Parameters]:
    network = estimator._get_network()
    dataset = create_dataset(estimator, estimator._validate_training_inputs(X, reset=False), y, sample_weight)
    config = create_optimizer_config(estimator, dataset.row_count)
    return Objective(network, config, dataset, get_thread_count(estimator.n_jobs)).evaluate()


def _run_solver(
    estimator: ArrayEstimator, dataset: Dataset, training_indices: Array, validation: Dataset | None, epoch_count: int
) -> None:
    optimizer: Optimizer = estimator._optimizer
    network, thread_count = optimizer.network, get_thread_count(estimator.n_jobs)
    optimizer.config = create_optimizer_config(estimator, len(training_indices))
    monitor = NetworkMonitor(estimator, optimizer, validation, thread_count)
    try:
        if is_full_batch_solver(estimator.optimizer):
            criteria = ConvergenceCriteria(epoch_count, 100 * epoch_count, 1e-10, 1e-14)
            solver = create_full_batch_solver(
                estimator.optimizer, network, optimizer.config, dataset.take(training_indices), thread_count, criteria
            )
        else:
            optimizer.low_precision_threshold = compute_low_precision_threshold(estimator.precision, network, dataset)
            optimizer.set_dataset(dataset, thread_count)
            row_order = create_row_order(optimizer, training_indices, estimator.shuffle)
            solver = create_epoch_solver(
                optimizer, row_order, len(training_indices), epoch_count, is_monitored=monitor.reads_weights
            )
        train(solver, monitor)
    finally:
        optimizer.release_workspace()


def _prepare_fit(
    estimator: ArrayEstimator, X: Any, y: Any, sample_weight: Any, is_resumed: bool, declared_classes: Any = None
) -> Dataset:
    loss, attributes = output(estimator.loss), estimator.__dict__
    x = estimator._validate_training_inputs(X, reset=not (is_resumed and estimator.loss_curve_))
    y = convert_targets(y, loss)
    if is_resumed:
        _resume(estimator, x)
    if not (is_resumed and loss.predicts_labels):
        attributes.pop("classes_", None)
    if "classes_" not in attributes:
        labels = convert_targets(declared_classes, loss) if declared_classes is not None and y.ndim == 1 else y
        classes = find_classes(labels, loss, estimator._get_network().architecture.output_count if is_resumed else None)
        if classes is not None:
            estimator.classes_ = classes
    estimator._has_1d_target, estimator._trained_weights_checksum = y.ndim == 1, None
    if not is_resumed:
        output_count = len(estimator.classes_) if loss.takes_class_indices else math.prod(y.shape[1:])
        _initialize(estimator, build_architecture(estimator, x.shape[1], output_count), x)
    return create_dataset(estimator, x, y, sample_weight)


def _initialize(estimator: ArrayEstimator, architecture: Architecture, x: Any) -> None:
    if not isinstance(estimator.random_state, np.random.Generator | np.random.RandomState | None):
        check_integer("random_state", estimator.random_state, 0)
    network = FittedNetwork.create_zeros(architecture, _select_dtype(estimator, architecture, x), estimator.device)
    rng = np.random.default_rng(estimator.random_state)
    initialize_network(network, rng, estimator.init, estimator.bias, x)
    estimator._optimizer = Optimizer(network, create_optimizer_config(estimator, 1), int(rng.integers(2**32)))
    estimator.loss_curve_, estimator.validation_curve_ = [], []


def _resume(estimator: ArrayEstimator, x: Any) -> None:
    """Apply the present options, such as another loss, activation, precision or device, to the present weights."""
    network, slots = estimator._get_network(), estimator._optimizer.slots
    architecture = build_architecture(estimator, x.shape[1], network.architecture.output_count)
    if architecture.parameters != network.architecture.parameters:
        raise FlashMLPError("The layers or X's columns no longer match the weights to start from; use a new Network.")
    if not is_all_finite(network.parameters.flat):
        raise FlashMLPError("The weights to start from hold NaN or infinity; set them again.")
    keeps_dtype = estimator.precision == "auto" and estimator.loss_curve_
    if not keeps_dtype and (dtype := _select_dtype(estimator, architecture, x)) != network.parameters.dtype:
        parameters, slots = network.parameters, {}
        network = FittedNetwork.create_zeros(architecture, dtype, estimator.device)
        network.parameters.assign(parameters)
    elif (architecture, estimator.device) != (network.architecture, network.device):
        network = FittedNetwork(architecture, network.parameters, estimator.device)
    # Copies, so that the originals are intact if the fit fails.
    estimator._optimizer = replace(estimator._optimizer, network=network, slots=slots)
    estimator.loss_curve_, estimator.validation_curve_ = estimator.loss_curve_[:], estimator.validation_curve_[:]


def _select_dtype(estimator: ArrayEstimator, architecture: Architecture, x: Any) -> np.dtype[Any]:
    input_dtype, row_count = (np.dtype(float), 0) if x is None else (x.dtype, x.shape[0])
    job_size = row_count * architecture.parameter_count
    return select_dtype(estimator.precision, input_dtype, job_size, is_full_batch_solver(estimator.optimizer))


def _split_validation(estimator: ArrayEstimator, dataset: Dataset) -> tuple[Array, Dataset]:
    fraction = check_number("validation_fraction", estimator.validation_fraction, 0, 1, exclude_minimum=True)
    rng, strata = (
        np.random.default_rng(estimator._optimizer.seed),
        dataset.y[:, 0] if hasattr(estimator, "classes_") else None,
    )
    training_indices, validation_indices = split_validation(rng, dataset.row_count, fraction, strata)
    validation = dataset.take(validation_indices)
    if not validation.total_weight:
        raise FlashMLPError(
            f"validation_fraction={fraction} of {dataset.row_count} rows gives no validation row with a nonzero "
            "sample_weight. Pass validation=(X, y), or set patience=None."
        )
    return training_indices, validation


@contextmanager
def _roll_back_on_error(estimator: ArrayEstimator, is_resumed: bool) -> Iterator[None]:
    """A fit that raises leaves the weights and the optimizer as they were. An interrupted one keeps its progress."""
    memory = list(estimator._optimizer.get_memory().values()) if is_resumed else []
    backups = [space.flat.copy() for space in memory]
    with restore_attributes_on_error(estimator):
        try:
            yield
        except Exception:
            for space, backup in zip(memory, backups, strict=True):
                space.flat[:] = backup
            raise
        finally:
            if estimator.__sklearn_is_fitted__():
                estimator._trained_weights_checksum = _compute_checksum(estimator)


def _compute_checksum(estimator: ArrayEstimator) -> int:
    return zlib.crc32(estimator._get_network().parameters.flat.data)
