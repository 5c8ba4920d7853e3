"""Initialize a network's parameters, layer by layer."""

import math
from functools import partial
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import is_sparse
from flashmlp.errors import FlashMLPError, check_number, look_up_option
from flashmlp.formulas.activations import unit
from flashmlp.formulas.initializers import BIAS_INITIALIZERS, WEIGHT_INITIALIZERS, compute_data_dependent_init
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.sampling import compute_strided_slice
from flashmlp.model.architecture import OUTPUT_LAYER, get_layer_name
from flashmlp.model.layers import Dense

DATA_DEPENDENT_INIT = "data"
MAX_SAMPLE_ROW_COUNT, DENSE_SAMPLE_ROW_COUNT = 8192, 512


def initialize_network(network: FittedNetwork, rng: np.random.Generator, init: str, bias: float | str, x: Any) -> None:
    """`init` is a key of WEIGHT_INITIALIZERS, or DATA_DEPENDENT_INIT.

    `bias` is a constant for the hidden layers, or a key of BIAS_INITIALIZERS.
    `x` is the training rows, and may be None if no layer needs them.
    """
    draw_weights = look_up_option(
        "init", init, WEIGHT_INITIALIZERS | {DATA_DEPENDENT_INIT: WEIGHT_INITIALIZERS["lecun"]}
    )
    has_dense_rows = x is not None and not is_sparse(x)
    if has_dense_rows and len(x) > MAX_SAMPLE_ROW_COUNT:
        x = x[np.linspace(0, len(x) - 1, MAX_SAMPLE_ROW_COUNT).astype(int)]

    def sample_layer_output(name: str, max_row_count: int = MAX_SAMPLE_ROW_COUNT) -> Array:
        if not has_dense_rows:
            raise FlashMLPError(
                "This network is initialized from its training rows, which must be given, and be dense."
            )
        return network.compute_layer_outputs(x[compute_strided_slice(len(x), max_row_count)], [name])[name]

    for layer in network.architecture.layers:
        parameters = {
            parameter.buffer.name.rpartition(".")[2]: network.parameters[parameter.buffer.name]
            for parameter in network.architecture.parameters
            if get_layer_name(parameter) == layer.name
        }
        sample_inputs = partial(sample_layer_output, layer.inputs[0])
        for name, values in layer.initialize_parameters(parameters, rng, sample_inputs).items():
            parameters[name][...] = values
        if not isinstance(layer, Dense):
            continue
        weights, biases = parameters["weight"], parameters["bias"]
        weights[...] = draw_weights(rng, weights.shape)
        if isinstance(bias, str):
            biases[...] = look_up_option("bias", bias, BIAS_INITIALIZERS)(rng, biases.shape)
        elif layer.name != OUTPUT_LAYER:
            biases[...] = check_number("bias", bias, -math.inf, exclude_minimum=True)
        is_radial = unit(layer.activation).definition.is_radial
        # Small random weights would put the center of every radial unit at the origin.
        if init == DATA_DEPENDENT_INIT or (is_radial and has_dense_rows):
            inputs = sample_inputs(DENSE_SAMPLE_ROW_COUNT)
            if is_radial:
                weights[...] = inputs[rng.integers(len(inputs), size=layer.width)].T
            else:
                # einsum does not call BLAS, whose idle threads would spin during the fit.
                factors, biases[...] = compute_data_dependent_init(rng, np.einsum("ri,ij->rj", inputs, weights))
                weights *= factors
