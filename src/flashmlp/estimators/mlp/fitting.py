"""Fit an MLP by scikit-learn's rules."""

from collections.abc import Callable
from typing import Any

from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning

from flashmlp.array_types import Array
from flashmlp.backends.thread_count import get_thread_count
from flashmlp.errors import DivergenceError, FlashMLPError, emit_warning
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.base import restore_attributes_on_error
from flashmlp.estimators.mlp.binding import infer_loss, is_binding_current
from flashmlp.estimators.mlp.initialization import prepare_network
from flashmlp.estimators.mlp.monitors import IterationMonitor, PlateauMonitor, ScoringData
from flashmlp.estimators.mlp.options import validate_options
from flashmlp.estimators.mlp.targets import MlpTargets, validate_target_array
from flashmlp.estimators.mlp.warm_start import WarmStartState
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.epochs import create_epoch_solver
from flashmlp.training.loop import train
from flashmlp.training.objective import ConvergenceCriteria
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.precision import compute_low_precision_threshold
from flashmlp.training.solvers import create_full_batch_solver, is_full_batch_solver

MAX_RETAINED_BATCH_CELL_COUNT = 1_000_000  # `partial_fit` keeps its trainer, and so its last batch, up to this size.
# Programs match on scikit-learn's wording.
NON_FINITE_MESSAGE = (
    "Solver produced non-finite parameter weights. The input data may contain large values and need to be preprocessed."
)


def fit_mlp(
    estimator: ArrayEstimator,
    create_targets: Callable[[ArrayEstimator, Any, bool], MlpTargets],
    X: Any,
    y: Any,
    sample_weight: Any,
    validation: tuple[Any, ...] | None = None,
    is_partial: bool = False,
) -> None:
    attributes = estimator.__dict__
    is_resumed = "coefs_" in attributes and (is_partial or estimator.warm_start)
    with restore_attributes_on_error(estimator):
        previous_options, state = attributes.get("_validated_options"), attributes.get("_warm_start_state")
        estimator._validated_options = options = validate_options(estimator, previous_options)
        config = options.config
        if state and previous_options and config.learning_rate != previous_options.config.learning_rate:
            state.rate_reduction_count = 0
        if is_partial and (estimator.early_stopping or config.has_schedule):
            option = "early_stopping=True" if estimator.early_stopping else "a schedule"
            raise FlashMLPError(f"partial_fit does not support {option}; use fit.")

        x = estimator._validate_training_inputs(X, reset=not is_resumed)
        y_array = validate_target_array(estimator, y, x.shape[0])
        targets = create_targets(estimator, y if issparse(y) else y_array, is_resumed)
        training = ScoringData(targets.create_dataset(x, y_array, sample_weight), X, y_array)

        is_unchanged = is_resumed and options is previous_options and state and is_binding_current(estimator)
        if not (is_unchanged and targets.loss == infer_loss(estimator)):
            prepare_network(estimator, training.dataset, targets, is_resumed)
        if targets.output_count != estimator.n_outputs_:
            raise FlashMLPError(f"y needs {targets.output_count} outputs, but the network has {estimator.n_outputs_}.")
        validation_data = None if validation is None else _read_validation(estimator, targets, *validation)
        _run_solver(estimator, config, targets, training, validation_data, is_resumed, is_partial)


def _read_validation(
    estimator: ArrayEstimator, targets: MlpTargets, X: Any, y: Any, sample_weight: Any = None
) -> ScoringData:
    x = estimator._validate_training_inputs(X, reset=False)
    y = validate_target_array(estimator, y, x.shape[0])
    return ScoringData(targets.create_dataset(x, y, sample_weight), X, y)


def _run_solver(
    estimator: ArrayEstimator,
    config: OptimizerConfig,
    targets: MlpTargets,
    training: ScoringData,
    validation: ScoringData | None,
    is_resumed: bool,
    is_partial: bool,
) -> None:
    """If training diverges, the weights and the loss curve of an earlier fit are restored."""
    optimizer: Optimizer = estimator._warm_start_state.optimizer
    flat_parameters = optimizer.network.parameters.flat
    backup, curve_length = (
        flat_parameters.copy() if is_resumed else None,
        len(estimator.__dict__.get("loss_curve_", ())),
    )
    try:
        if not is_full_batch_solver(estimator.solver):
            _run_minibatch_solver(estimator, config, targets, training, validation, is_resumed, is_partial)
        elif validation:
            raise FlashMLPError(f"The solver {estimator.solver} takes no validation set; use adam, or Network.")
        else:
            _run_full_batch_solver(estimator, optimizer, config, training.dataset)
    except DivergenceError as error:
        if backup is not None:
            flat_parameters[:] = backup
            del estimator.__dict__.get("loss_curve_", [])[curve_length:]
        optimizer.slots.clear()
        optimizer.release_workspace()
        raise DivergenceError(f"{error} {NON_FINITE_MESSAGE}") from None
    finally:
        if not is_partial or training.dataset.x.size > MAX_RETAINED_BATCH_CELL_COUNT:
            optimizer.release_workspace()


def _run_full_batch_solver(
    estimator: ArrayEstimator, optimizer: Optimizer, config: OptimizerConfig, dataset: Dataset
) -> None:
    optimizer.slots = {}
    optimizer.release_workspace()
    criteria = ConvergenceCriteria(estimator.max_iter, estimator.max_fun, estimator.tol)
    thread_count = get_thread_count(estimator.n_jobs)
    solver = create_full_batch_solver(estimator.solver, optimizer.network, config, dataset, thread_count, criteria)
    result = train(solver, IterationMonitor(estimator))
    estimator.loss_ = result.final_loss
    if result.is_unfinished:
        emit_warning(
            f"{estimator.solver} failed to converge in {estimator.n_iter_} iterations ({result.message}). "
            "Raise max_iter or max_fun, or scale the data.",
            ConvergenceWarning,
        )


def _run_minibatch_solver(
    estimator: ArrayEstimator,
    config: OptimizerConfig,
    targets: MlpTargets,
    training: ScoringData,
    validation: ScoringData | None,
    is_resumed: bool,
    is_partial: bool,
) -> None:
    state: WarmStartState = estimator._warm_start_state
    optimizer, dataset, thread_count = state.optimizer, training.dataset, get_thread_count(estimator.n_jobs)
    if validation or not estimator.early_stopping:
        training_indices = state.split_rows(dataset.row_count, None, None)[0]
    else:
        strata = targets.get_strata(dataset)
        training_indices, validation_indices = state.split_rows(
            dataset.row_count, estimator.validation_fraction, strata
        )
        validation = _take_validation_rows(training, validation_indices)
    row_count = len(training_indices)
    if config.batch_size > row_count and estimator.batch_size != "auto":
        emit_warning(f"Got `batch_size` {estimator.batch_size} for {row_count} rows; it is clipped to that.")
    # Once precision="auto" has fallen back to float32, it stays there.
    if not optimizer.epoch_count or optimizer.uses_low_precision or estimator.precision != "auto":
        optimizer.low_precision_threshold = compute_low_precision_threshold(
            estimator.precision, optimizer.network, dataset
        )

    monitor = PlateauMonitor(estimator, config, targets, validation, row_count, thread_count, is_partial)
    optimizer.set_dataset(dataset, thread_count)
    if is_resumed:
        monitor.score_initial_weights()
    row_order = state.create_row_order(training_indices, estimator.shuffle)
    solver = create_epoch_solver(optimizer, row_order, row_count, 1 if is_partial else estimator.max_iter)
    try:
        result = train(solver, monitor)
    except BaseException:
        monitor.finish()  # After Ctrl-C too, the weights must match `best_validation_score_`.
        raise
    if result.is_unfinished and not is_partial:
        emit_warning(
            f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached before the fit converged. "
            "Raise max_iter, or scale the data.",
            ConvergenceWarning,
        )


def _take_validation_rows(training: ScoringData, indices: Array) -> ScoringData:
    dataset = training.dataset.take(indices)
    if not dataset.total_weight:
        raise FlashMLPError("Every row held out for validation has zero weight; drop such rows.")
    if not hasattr(training.X, "columns"):
        return ScoringData(dataset, dataset.x, training.y[indices])
    import narwhals.stable.v2 as nw

    # A scorer calls `predict`, which expects the feature names.
    return ScoringData(dataset, nw.from_native(training.X, eager_only=True)[indices].to_native(), training.y[indices])
