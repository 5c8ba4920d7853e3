"""A chain of dense layers in scikit-learn's form: lists of weights and biases, initialized by its rule."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.estimators.arguments import broadcast_to_layers
from flashmlp.formulas.activations import unit
from flashmlp.formulas.losses import Loss
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.architecture import Architecture
from flashmlp.model.layers import Dense, Dropout, Layer


def build_architecture(
    sizes: Sequence[int], activation: Any, loss: Loss, dropout: Any = 0.0, input_dropout: float = 0.0
) -> Architecture:
    """`sizes` runs from the inputs to the outputs. `activation` and `dropout` are one value, or one for each layer."""
    input_count, *widths, output_count = sizes
    activations = broadcast_to_layers("activation", activation, len(widths))
    dropout_rates = broadcast_to_layers("dropout", dropout, len(widths))
    layers: list[Layer] = [Dropout(input_dropout)] if input_dropout else []
    for number, arguments in enumerate(zip(widths, activations, dropout_rates, strict=True), 1):
        layers.append(Dense(*arguments, name=f"dense{number}"))
    return Architecture.build(input_count, layers, loss, output_count)


def allocate_network(architecture: Architecture, dtype: Any, device: str) -> FittedNetwork:
    """The weights and biases are zero, and the activations' own parameters have their initial values."""
    network = FittedNetwork.create_zeros(architecture, dtype, device)
    for layer in _list_dense_layers(network):
        for name, value in unit(layer.activation).learned_parameters.items():
            network.parameters[f"{layer.name}.{name}"][...] = value
    return network


def get_weight_views(network: FittedNetwork) -> tuple[list[Array], list[Array]]:
    """Return `coefs_` and `intercepts_` as views of the network's memory."""
    names, parameters = [layer.name for layer in _list_dense_layers(network)], network.parameters
    return [parameters[f"{name}.weight"] for name in names], [parameters[f"{name}.bias"][0] for name in names]


def draw_glorot_weights(
    network: FittedNetwork, rng: np.random.RandomState | np.random.Generator, activation: Any
) -> None:
    """Weights and biases are uniform within Glorot's bound, which is narrower for logistic activations."""
    names = [unit(layer.activation).name for layer in _list_dense_layers(network)[:-1]]
    names.append(names[-1] if names else activation)
    for name, weights, biases in zip(names, *get_weight_views(network), strict=True):
        bound = math.sqrt((2 if name in ("logistic", "sigmoid") else 6) / sum(weights.shape))
        for values in weights, biases:
            if isinstance(rng, np.random.RandomState):
                values[...] = rng.uniform(-bound, bound, values.shape)
            else:
                bits = rng.bit_generator.random_raw((values.size + 1) // 2).view(np.int32)[: values.size]
                np.multiply(bits.reshape(values.shape), bound / 2**31, out=values, dtype=values.dtype)


def infer_sizes(coefs: Any, intercepts: Any, loss: Loss) -> list[int]:
    """Return the `sizes` of the architecture that has these weights."""
    shapes = [np.shape(weights) for weights in coefs]
    if not shapes or len(shapes) != len(intercepts) or any(len(shape) != 2 for shape in shapes):
        raise FlashMLPError("coefs_ must hold a matrix for each layer, and intercepts_ a vector for each.")
    logits_per_output = loss.count_logits(2) - loss.count_logits(1)
    return [*(shape[0] for shape in shapes), 1 + (shapes[-1][1] - loss.count_logits(1)) // logits_per_output]


def infer_dtype(coefs: Any) -> np.dtype[Any]:
    return np.dtype(
        np.float32 if all(getattr(weights, "dtype", None) == np.float32 for weights in coefs) else np.float64
    )


def copy_weights(network: FittedNetwork, coefs: Any, intercepts: Any, previous: FittedNetwork | None) -> None:
    """Copy the lists into `network`, and the activations' own parameters from the `previous` one."""
    lists = {"coefs_": coefs, "intercepts_": intercepts}
    for (name, sources), views in zip(lists.items(), get_weight_views(network), strict=True):
        for index, (values, view) in enumerate(zip(sources, views, strict=True)):
            if np.shape(values) not in (view.shape, (1, *view.shape)):
                raise FlashMLPError(f"{name}[{index}] has shape {np.shape(values)}, but the layers need {view.shape}.")
            view[...] = values
    for name, values in previous.parameters.items() if previous else ():
        if not name.endswith((".weight", ".bias")) and np.shape(network.parameters.get(name, ())) == values.shape:
            network.parameters[name][...] = values


def _list_dense_layers(network: FittedNetwork) -> list[Dense]:
    return [layer for layer in network.architecture.layers if isinstance(layer, Dense)]
