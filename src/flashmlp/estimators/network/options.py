"""Convert Network's options to an architecture and an optimizer's configuration."""

from collections.abc import Iterable
from numbers import Number
from typing import Any

from flashmlp.errors import FlashMLPError, look_up_option
from flashmlp.estimators.arguments import (
    broadcast_to_layers,
    check_callback,
    resolve_clip_norm,
    resolve_schedule,
    resolve_weight_decay,
)
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.formulas.losses import output
from flashmlp.model.architecture import Architecture
from flashmlp.model.layers import Dense, Layer
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.solvers import FULL_BATCH_SOLVERS, MINIBATCH_SOLVER_NAMES


def build_architecture(estimator: ArrayEstimator, input_count: int, output_count: int) -> Architecture:
    layers = _build_hidden_layers(estimator.layers, estimator.activation, estimator.dropout)
    return Architecture.build(input_count, layers, estimator.loss, output_count)


def _build_hidden_layers(specs: Any, activation: Any, dropout: Any) -> list[Layer]:
    """Each width becomes a Dense layer. `activation` and `dropout` are for all of those, or lists with one for each."""
    layers = list(specs) if isinstance(specs, Iterable) and not isinstance(specs, str) else [specs]
    width_indices = [index for index, layer in enumerate(layers) if isinstance(layer, Number)]
    if not width_indices and any(isinstance(layer, Dense) for layer in layers) and (activation != "relu" or dropout):
        raise FlashMLPError(
            "activation and dropout are for layers given as widths, and there is none; "
            "write Dense(width, activation, dropout)."
        )
    activations = broadcast_to_layers("activation", activation, len(width_indices))
    dropout_rates = broadcast_to_layers("dropout", dropout, len(width_indices))
    for index, layer_activation, dropout_rate in zip(width_indices, activations, dropout_rates, strict=True):
        layers[index] = Dense(layers[index], layer_activation, dropout_rate)
    return layers


def create_optimizer_config(estimator: ArrayEstimator, row_count: int) -> OptimizerConfig:
    """`row_count` is the batch size of full-batch training."""
    if estimator.label_smoothing and not output(estimator.loss).predicts_probabilities:
        raise FlashMLPError("label_smoothing needs the loss softmax or sigmoid.")
    check_callback(estimator.callback)
    name = estimator.optimizer
    look_up_option("optimizer", name, dict.fromkeys([*MINIBATCH_SOLVER_NAMES, *FULL_BATCH_SOLVERS]))
    # RMSProp has no bias correction, so a long average would inflate its first steps.
    default_beta_2 = 0.9 if name == "rmsprop" else 0.999
    return OptimizerConfig(
        rule="momentum" if name == "sgd" and estimator.momentum else name,
        learning_rate=estimator.learning_rate,
        batch_size=row_count if estimator.batch_size is None else estimator.batch_size,
        momentum=0.9 if estimator.momentum is None else estimator.momentum,
        beta_1=estimator.beta_1,
        beta_2=default_beta_2 if estimator.beta_2 is None else estimator.beta_2,
        epsilon=estimator.epsilon,
        l1=estimator.l1,
        l2=estimator.l2,
        weight_decay=resolve_weight_decay(estimator.weight_decay, name),
        clip_norm=resolve_clip_norm(estimator.clip_norm),
        label_smoothing=estimator.label_smoothing,
        schedule=resolve_schedule("schedule", estimator.schedule),
        dropout_schedule=resolve_schedule("dropout_schedule", estimator.dropout_schedule),
        decay_schedule=resolve_schedule("decay_schedule", estimator.decay_schedule),
    )
