"""Encode and decode a network and its components. Decoding validates every field, as for a user's arguments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flashmlp.errors import FlashMLPError, look_up_option
from flashmlp.formulas.activations import ActivationFunction, unit
from flashmlp.formulas.losses import CustomBinaryLoss, Loss, output
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.model_file.container import ArrayDict
from flashmlp.inference.model_file.keys import ACTIVATION_KIND, LAYER_KEYS, LOSS_KIND, decode_fields, encode_fields
from flashmlp.model.architecture import Architecture
from flashmlp.model.layers import LAYERS, Layer
from flashmlp.symbolic import parse_formula

type Component = Layer | ActivationFunction | Loss


def encode_component(component: Component) -> dict[str, Any]:
    """A user's function is stored as its expression."""
    if isinstance(component, Layer):
        kind = type(component).__name__
        if not _is_built_in(component):
            raise FlashMLPError(f"A model file can't hold the user-defined layer class {kind}; use pickle.")
        fields = encode_fields(component, LAYER_KEYS[kind])
        activations = {key: value for key, value in fields.items() if isinstance(value, ActivationFunction)}
        return {"kind": kind} | fields | {key: encode_component(value) for key, value in activations.items()}
    nodes = component.formula and component.formula.nodes
    stored = {"name": component.name, "settings": dict(component.settings), "formula": nodes}
    if isinstance(component, Loss):
        return {"kind": LOSS_KIND} | stored
    return {"kind": ACTIVATION_KIND} | stored | {"pieces": component.pieces, "parametric": component.parametric}


def decode_component(stored: Mapping[str, Any]) -> Any:
    if stored["kind"] == LOSS_KIND:
        return decode_loss(stored)
    if stored["kind"] == ACTIVATION_KIND:
        name, nodes = stored["name"], stored["formula"]
        activation = parse_formula(nodes, 1) if nodes else name
        function = unit(activation, pieces=stored["pieces"], parametric=stored["parametric"], **stored["settings"])
        _check_settings(function, stored)
        return function
    fields = decode_fields(stored, look_up_option("layer", stored["kind"], LAYER_KEYS))
    activations = {name: decode_component(value) for name, value in fields.items() if isinstance(value, dict)}
    return LAYERS[stored["kind"]](**fields | activations)


def decode_loss(stored: Mapping[str, Any]) -> Loss:
    if stored["kind"] != LOSS_KIND:
        raise FlashMLPError(f"a loss must have the kind {LOSS_KIND!r}, not {stored['kind']!r}.")
    loss = output(parse_formula(stored["formula"], 2) if stored["formula"] else stored["name"], **stored["settings"])
    _check_settings(loss, stored)
    return CustomBinaryLoss(loss.formula) if loss.formula and stored["name"] == CustomBinaryLoss.name else loss


def _check_settings(component: ActivationFunction | Loss, stored: Mapping[str, Any]) -> None:
    """A default in place of an absent setting would change the predictions."""
    if absent_keys := dict(component.settings).keys() - stored["settings"].keys():
        raise FlashMLPError(f"the required setting {min(absent_keys)!r} of {component.name} is absent.")


def encode_layer(layer: Layer) -> dict[str, Any] | Layer:
    """An instance of a user's subclass stays an object, which only a pickle can hold."""
    return encode_component(layer) if _is_built_in(layer) else layer


def _is_built_in(layer: Layer) -> bool:
    return LAYERS.get(type(layer).__name__) is type(layer)


def encode_architecture(architecture: Architecture) -> dict[str, Any]:
    return {
        "inputs": architecture.input_count,
        "layers": [encode_layer(layer) for layer in architecture.layers[:-1]],
        "output": encode_component(architecture.loss),
        "targets": architecture.output_count,
    }


def decode_architecture(stored: Mapping[str, Any]) -> Architecture:
    hidden_layers = [layer if isinstance(layer, Layer) else decode_component(layer) for layer in stored["layers"]]
    return Architecture.build(stored["inputs"], hidden_layers, decode_loss(stored["output"]), stored["targets"])


def encode_network(network: FittedNetwork, arrays: ArrayDict, prefix: str = "network") -> dict[str, Any]:
    """Add the parameters to `arrays` under `prefix`, and return the description."""
    arrays.update({f"{prefix}/{name}": values for name, values in network.parameters.items()})
    return {"architecture": encode_architecture(network.architecture), "arrays": prefix}


def decode_network(stored: Mapping[str, Any], arrays: ArrayDict) -> FittedNetwork:
    architecture = decode_architecture(stored["architecture"])
    buffers = [parameter.buffer for parameter in architecture.parameters]
    values = {buffer.name: arrays[f"{stored['arrays']}/{buffer.name}"] for buffer in buffers}
    # Checked before any allocation, so that a file cannot claim more memory than it holds.
    for buffer in buffers:
        matrix = values[buffer.name]
        if matrix.shape != (buffer.row_count, buffer.width) or matrix.dtype not in (np.float32, np.float64):
            raise FlashMLPError(f"{buffer.name} should be {buffer.row_count} by {buffer.width} floats.")
    network = FittedNetwork.create_zeros(architecture, np.result_type(*{matrix.dtype for matrix in values.values()}))
    network.parameters.assign(values)
    return network
