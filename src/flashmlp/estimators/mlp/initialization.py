"""Give an MLP a network to train: a new one, or for a warm start one that reflects the user's edits."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from flashmlp.errors import check_integer, check_number
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.estimators.mlp import weights
from flashmlp.estimators.mlp.binding import bind_network, get_bound_network, is_binding_current
from flashmlp.estimators.mlp.options import get_sizes_and_activation
from flashmlp.estimators.mlp.targets import MlpTargets
from flashmlp.estimators.mlp.warm_start import WarmStartState, create_generators
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.training.dataset import Dataset
from flashmlp.training.initialization import initialize_network
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.precision import MAX_SMALL_JOB_SIZE, select_dtype
from flashmlp.training.solvers import is_full_batch_solver

CURVE_ATTRIBUTES = ("loss_curve_", "best_loss_", "validation_curve_", "validation_scores_", "best_validation_score_")


def prepare_network(estimator: ArrayEstimator, dataset: Dataset, targets: MlpTargets, is_resumed: bool) -> None:
    """Set the estimator's weights, binding and warm start state."""
    hidden_sizes, activation = get_sizes_and_activation(estimator)
    if is_resumed:
        sizes = weights.infer_sizes(estimator.coefs_, estimator.intercepts_, targets.loss)
    else:
        widths = hidden_sizes if np.iterable(hidden_sizes) else [hidden_sizes]
        widths = [check_integer("Each of hidden_layer_sizes", width) for width in widths]
        sizes = [dataset.x.shape[1], *widths, targets.output_count]
    architecture = weights.build_architecture(
        sizes, activation, targets.loss, estimator.dropout, estimator.input_dropout
    )
    job_size = dataset.row_count * architecture.parameter_count
    dtype = select_dtype(estimator.precision, dataset.x.dtype, job_size, is_full_batch_solver(estimator.solver))
    if is_resumed and estimator.precision == "auto":
        dtype = weights.infer_dtype(estimator.coefs_)

    network = previous = get_bound_network(estimator)
    previous_layout = previous and (previous.architecture, previous.parameters.dtype, previous.device)
    is_reusable = (
        is_resumed and is_binding_current(estimator) and previous_layout == (architecture, dtype, estimator.device)
    )
    if network is None or not is_reusable:
        network = weights.allocate_network(architecture, dtype, estimator.device)
        if is_resumed:
            weights.copy_weights(network, estimator.coefs_, estimator.intercepts_, previous)

    state: WarmStartState | None = estimator.__dict__.get("_warm_start_state") if is_resumed else None
    if state is None:
        matches_sklearn = dtype == np.float64 or job_size <= MAX_SMALL_JOB_SIZE
        random_state, rng = create_generators(estimator.random_state, matches_sklearn)
        state = WarmStartState(Optimizer(network, seed=int(rng.integers(2**32))), random_state)
        if not is_resumed:
            _initialize_weights(estimator, network, dataset.x, random_state, rng)
    elif network is not state.optimizer.network:
        state = replace(state, optimizer=state.optimizer.move_to(network))

    for name in () if is_resumed else CURVE_ATTRIBUTES:
        estimator.__dict__.pop(name, None)
    estimator.t_ = getattr(estimator, "t_", 0) if is_resumed else 0
    estimator._warm_start_state, estimator.out_activation_ = state, targets.loss.link.name
    bind_network(estimator, network)


def _initialize_weights(
    estimator: ArrayEstimator, network: FittedNetwork, x: Any, random_state: Any, rng: np.random.Generator
) -> None:
    if estimator.init is None:
        weights.draw_glorot_weights(network, random_state or rng, get_sizes_and_activation(estimator)[1])
    else:
        initialize_network(network, rng, estimator.init, 0.0, x)
    if estimator.bias is not None:
        for biases in weights.get_weight_views(network)[1][:-1]:
            biases[:] = check_number("bias", estimator.bias, -math.inf, exclude_minimum=True)
