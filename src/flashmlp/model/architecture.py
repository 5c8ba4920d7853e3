"""The immutable description of a network."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from flashmlp.errors import (
    MAX_FORMULA_COUNT,
    MAX_LAYER_COUNT,
    MAX_PARAMETER_COUNT,
    FlashMLPError,
    check_integer,
    check_limit,
)
from flashmlp.formulas.activations import ActivationFunction
from flashmlp.formulas.losses import Loss, LossLike, output
from flashmlp.ir.plan import Buffer
from flashmlp.ir.tape import Parameter, Tape
from flashmlp.model.layers import LAYERS, Add, Dense, Layer
from flashmlp.symbolic.formula import check_formula_size

INPUT_LAYER, OUTPUT_LAYER = "input", "output"
BASE_UNIT_LIMIT = 500_000  # The limit on units, before the allowance for each parameter.


@dataclass(frozen=True)
class Architecture:
    """Layers with their names and inputs resolved. The last one, named "output", computes the logits.

    `output_count` is the number of columns of the prediction: one for each class of a softmax.
    """

    input_count: int
    layers: tuple[Layer, ...]
    loss: Loss
    output_count: int

    @staticmethod
    def build(input_count: int, hidden_layers: Iterable[Layer], loss: LossLike, output_count: int) -> Architecture:
        """Name and connect the hidden layers, and add the output layer."""
        input_count = check_integer("The number of inputs", input_count)
        output_count = check_integer("The number of targets", output_count)
        resolved_loss = output(loss)
        layers = [*hidden_layers, Dense(resolved_loss.count_logits(output_count), "identity", name=OUTPUT_LAYER)]
        check_limit("layers", len(layers), MAX_LAYER_COUNT)
        names = [INPUT_LAYER]
        for index, layer in enumerate(layers):
            if not isinstance(layer, Layer):
                raise FlashMLPError(f"{layer!r} is not a layer; use one of {', '.join(LAYERS)}.")
            name = layer.name or f"{type(layer).__name__.lower()}{index + 1}"
            if name in names:
                raise FlashMLPError(f"The layer name {name!r} is already taken.")
            for input_name in set(layer.inputs) - set(names):
                raise FlashMLPError(f"{name!r} reads {input_name!r}, which is not among the earlier layers {names}.")
            layers[index] = replace(layer, name=name, inputs=layer.inputs or names[-1:])
            names.append(name)
        for name in set(names[1:-1]).difference(*(layer.inputs for layer in layers)):
            raise FlashMLPError(f"No layer reads {name!r}; connect it with Add or Concat, or remove it.")
        architecture = Architecture(input_count, tuple(layers), resolved_loss, output_count)
        check_formulas([architecture])
        parameter_count, hint = architecture.parameter_count, "Use narrower layers."
        check_limit("parameters", parameter_count, MAX_PARAMETER_COUNT, hint)
        # Layers without parameters add nothing to a model file's size, but need working memory.
        unit_count, unit_limit = sum(architecture.layer_widths.values()), BASE_UNIT_LIMIT + 4 * parameter_count
        check_limit(f"units for {parameter_count:,} parameters", unit_count, unit_limit, hint)
        return architecture

    def record_forward(self, *, is_training: bool = False, is_sparse: bool = False) -> tuple[Tape, dict[str, Buffer]]:
        """Return the tape of the forward pass, and each layer's output buffer by name."""
        layer_outputs = {INPUT_LAYER: Buffer("x", None, self.input_count)}
        tape = Tape(is_training, layer_outputs[INPUT_LAYER] if is_sparse else None)
        for layer in self.layers:
            tape.scope = layer.name
            layer_outputs[layer.name] = layer.forward(tape, *(layer_outputs[name] for name in layer.inputs))
        return tape, layer_outputs

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return _trace_shapes(self)[0]

    @property
    def layer_widths(self) -> dict[str, int]:
        return _trace_shapes(self)[1]

    @property
    def parameter_count(self) -> int:
        return sum(_count_elements(parameter) for parameter in self.parameters)

    @property
    def feature_layer_name(self) -> str:
        """The name of the output layer's input."""
        return self.layers[-1].inputs[0]

    def format_summary(self) -> str:
        rows = [("layer", "kind", "reads", "width", "parameters"), (INPUT_LAYER, "", "", str(self.input_count), "")]
        trainable = [parameter for parameter in self.parameters if parameter.role != "fixed"]
        for layer in self.layers:
            layer_parameters = [parameter for parameter in trainable if get_layer_name(parameter) == layer.name]
            activation = self.loss if layer.name == OUTPUT_LAYER else getattr(layer, "activation", None)
            kind = type(layer).__name__ + (f" {activation.name}" if activation else "")
            formatted_count = f"{sum(map(_count_elements, layer_parameters)):,}"
            rows.append(
                (layer.name, kind, ", ".join(layer.inputs), str(self.layer_widths[layer.name]), formatted_count)
            )
        rows.append(("total", "", "", "", f"{sum(map(_count_elements, trainable)):,}"))
        column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        row_format = "  ".join(
            f"{{:{alignment}{width}}}" for alignment, width in zip("<<<>>", column_widths, strict=True)
        )
        return "\n".join(row_format.format(*row).rstrip() for row in rows)


def check_formulas(architectures: Iterable[Architecture]) -> None:
    """Limit the compile time of one model: each unique formula, maxout size or Add arity is a kernel."""
    unique_formulas = set[tuple[tuple[Any, ...], ...]]()
    for architecture in architectures:
        for component in (architecture.loss, *(getattr(layer, "activation", layer) for layer in architecture.layers)):
            if isinstance(component, ActivationFunction | Loss) and component.formula:
                unique_formulas.add(component.formula.nodes)
            elif isinstance(component, ActivationFunction):
                unique_formulas.add((("maximum",),) * (component.pieces - 1))
            elif isinstance(component, Add):
                unique_formulas.add((("add",),) * (len(component.inputs) - 1))
    check_limit("different formulas in a model", len(unique_formulas - {()}), MAX_FORMULA_COUNT)
    check_formula_size([node for nodes in unique_formulas for node in nodes], "a model's formulas", limit_factor=2)


def get_layer_name(parameter: Parameter) -> str:
    return parameter.buffer.name.rpartition(".")[0]


def _count_elements(parameter: Parameter) -> int:
    return (parameter.buffer.row_count or 0) * parameter.buffer.width


@lru_cache(maxsize=64)
def _trace_shapes(architecture: Architecture) -> tuple[tuple[Parameter, ...], dict[str, int]]:
    """Return the parameters, and each layer's width by name."""
    tape, layer_outputs = architecture.record_forward()
    return tuple(tape.parameters), {name: buffer.width for name, buffer in layer_outputs.items()}
